"""Generate the responses of a batch, over a key-value cache that we hold. Travels to the server."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from knowstream.model.fork import Fork, branch, in_rows
from knowstream.model.generate_whole import generate_whole
from knowstream.model.line import GREEDY, Line, Mix, likeliest, steer
from knowstream.model.tree import ROOM, Strand, Tree, in_trees

if TYPE_CHECKING:
    from knowstream.model.past import Continuation, Past
    from knowstream.model.tokens import Tokens
    from knowstream.model.traced import Model

DROP_SHARE = 0.25  # of a batch's lines. Dropping them copies the cache, so not one at a time


def generate(
    model: Model,
    past: Past,
    cases: list[Tokens],
    max_new_tokens: int,
    during: Callable[[], None] | None = None,
    mix: Mix | None = None,
) -> list[Line]:
    """Each case's finished line.

    `past` holds all of each prompt but its last token. `during` is called at every step,
    and `mix` changes the logits of the unfinished lines.
    """
    lines = Lines(model, cases, max_new_tokens)
    lines.begin(past)
    while lines.going:
        lines.advance(during, mix)
    return lines.lines


class Prompts:
    """What a script's trace is given if it generates: one experiment's variants."""

    def __init__(self, model: Model, variants: list[Any], max_new_tokens: int) -> None:
        self.model, self.members, self.longest = model, variants, max_new_tokens
        self.variants = variants  # as the trace sees them: see variant_views.py
        self.choices: list[list[Any]] = [[] for _ in variants]  # those of each variant's lines

    def traits(self) -> list[set[str]]:
        """For each variant, how its response was written otherwise than it is alone."""
        longest_prompt = max(len(variant.case.prompt) for variant in self.members)
        fewest_tokens = min(map(len, self.choices))
        traits = []
        for row, variant in enumerate(self.members):
            has = {
                "after another case": variant.case.key != self.members[0].case.key,
                "before another row": row < len(self.members) - 1,
                "with its tokens moved": len(variant.case.prompt) < longest_prompt,
                "after another response has ended": len(self.choices[row]) > fewest_tokens,
                "in pieces": len(variant.case.prompt) > self.model.piece,
            }
            traits.append({trait for trait in has if has[trait]})
        return traits

    def respond(self, change: Callable[[int], None], scored: tuple[str, ...] = ()) -> list[Any]:
        """Each variant's `response`, and the log-probability of each `scored` answer that its case
        has. `change(layer)` runs in every trace, at every token of the prompt and the response."""
        model, cases = self.model, [variant.case for variant in self.members]

        def during() -> None:
            for layer in model.walk():
                change(layer)

        past, lines = self.write(cases, during)
        results = self.responses(lines)
        asked = [(row, a) for row, case in enumerate(cases) for a in scored if a in case.answers]
        # A case's answers are branches off its prompt, and one pass scores many of them.
        strands = [(cases[row].forced(a), len(cases[row].prompt) - 1) for row, a in asked]
        for some, batch in self.scoring(past, [row for row, _ in asked], strands) if asked else ():
            these = [asked[n] for n in some]
            with model.trace(batch):
                during()
                logprobs = model.score(batch, [cases[row].answers[a] for row, a in these]).tolist()
                for (row, answer), logprob in zip(these, logprobs, strict=True):
                    results[row][answer] = logprob
        return results

    def scoring(self, past: Past | None, rows: list[int], strands: list[Strand]) -> Iterator[Any]:
        """The passes that score these sequences, each with the numbers of those that it holds."""
        if past is None:
            for some in in_trees(strands, ROOM):
                yield some, Tree(self.model, [strands[n] for n in some])
            return
        branches = [branch(past, row, *strand) for row, strand in zip(rows, strands, strict=True)]
        yield range(len(strands)), Fork(self.model, past, in_rows(branches))

    def responses(self, lines: list[Line]) -> list[dict[str, Any]]:
        for choices, line in zip(self.choices, lines, strict=True):
            choices += line.choices
        return [{"response": line.response} for line in lines]

    def contrast(self, combine: Callable[[Any, Any], Any]) -> list[Any]:
        """Each variant's `response`, written after its case and after its `contrast` at once.
        `combine` turns the log-probabilities after the two, (line, vocabulary), into the scores
        by which the next token is chosen."""
        # A pair's lines get the same tokens, so they end together and stay neighbours.
        cases = [case for variant in self.members for case in (variant.case, variant.contrast)]

        def mix(logits: Any) -> Any:
            logprobs = self.model.scaled(logits.float()).log_softmax(1)
            return combine(logprobs[::2], logprobs[1::2]).repeat_interleave(2, dim=0)

        def during() -> None:
            list(self.model.walk())

        _, lines = self.write(cases, during, mix)
        return self.responses(lines[::2])

    def write(
        self, cases: list[Tokens], during: Callable[[], None], mix: Mix | None = None
    ) -> tuple[Past | None, list[Line]]:
        """The cache of the prompts, if this job may hold one, and the responses."""
        model = self.model
        if not model.caches:
            return None, generate_whole(model, cases, self.longest, during, mix)
        past = model.read([case.prompt[:-1] for case in cases], during)
        return past, generate(model, past, cases, self.longest, during, mix)


class Lines:
    """The responses to some cases. `going` lists the unfinished ones, which may have begun at
    different times."""

    def __init__(self, model: Model, cases: list[Tokens], max_new_tokens: int) -> None:
        self.model, self.cases, self.longest = model, cases, max_new_tokens
        self.lines = [model.line(case, max_new_tokens) for case in cases]
        self.going: list[int] = []
        self.past: Past | None = None  # the keys and values of the responses that are going
        self.begun = 0

    def begin(self, past: Past) -> None:
        """Take in the next cases, of whose prompts `past` holds all but the last token."""
        self.past = self.past.beside(past) if self.past else past
        self.going += range(self.begun, self.begun + len(past.lengths))
        self.begun += len(past.lengths)

    def advance(self, during: Callable[[], None] | None = None, mix: Mix | None = None) -> None:
        """Write until some lines end, and drop those."""
        assert self.past is not None
        lines = [self.lines[row] for row in self.going]
        sequences = [self.cases[row].prompt + self.lines[row].tokens for row in self.going]
        steps = self.longest - max(len(line.tokens) for line in lines)
        self.past = write(self.model, self.past.then(sequences), lines, steps, during, mix)
        left = [index for index, line in enumerate(lines) if not line.ended]
        self.going = [self.going[index] for index in left]
        if self.past is not None:
            self.past = self.past.rows(left)

    def next_cases(self, batch_tokens: int) -> list[Tokens]:
        """The waiting cases that should begin now. With no `batch_tokens`, all of them."""
        waiting, fitting = self.cases[self.begun :], 0
        largest = max((generation_size(self.cases[r], self.longest) for r in self.going), default=1)
        for case in waiting:
            largest = max(largest, generation_size(case, self.longest))
            if batch_tokens and (len(self.going) + fitting + 1) * largest > batch_tokens:
                break
            fitting += 1
        if not self.going:
            return waiting[: max(fitting, 1)]
        # Joining copies the cache, so it waits for as many new cases as there are old ones.
        return waiting[:fitting] if fitting >= min(len(waiting), len(self.going)) else []


def write(
    model: Model,
    batch: Continuation,
    lines: list[Line],
    steps: int,
    during: Callable[[], None] | None,
    mix: Mix | None = None,
) -> Past | None:
    """Generate until the lines are done; or until enough have ended that the rest should go on
    without them, from the past that is then returned."""
    import torch

    past, pasts, model.beyond, model.has_mask = batch.past, [], {}, False
    with model.net.generate(
        input_ids=torch.nn.functional.pad(batch.ids, (past.width, 0)),  # the past is not read again
        attention_mask=batch.mask,
        past_key_values=past.cache(),
        max_new_tokens=steps,
        eos_token_id=model.line_ends[0],
        pad_token_id=model.line_ends[0],
        **GREEDY,
    ) as tracer:
        for step in tracer.iter[:steps]:
            if during is None:
                list(model.walk())
            else:
                during()
            logits = model.head.output
            chosen = [*map(Line.take, lines, likeliest(lines, logits[:, -1], mix))]
            ended = sum(line.ended for line in lines)
            stop = ended >= DROP_SHARE * len(lines) or step + 1 == steps
            steer(logits, model.line_ends[:1] * len(lines) if stop else chosen)
            if stop:  # the model stops at this step too
                if ended < len(lines):
                    cache = model.net.output.past_key_values
                    pasts.append(past.then_filled(cache, step + 1))
                break
    return pasts.pop() if pasts else None


def generation_cost(
    case: Tokens, cells: list[dict[str, Any]], max_new_tokens: int
) -> tuple[int, float]:
    """At most: a batch's passes, and the tokens that one case sends through the model."""
    return 1 + max_new_tokens, case.unshared_length() + max_new_tokens


def generation_size(case: Tokens, max_new_tokens: int) -> int:
    """A case's share of --batch-tokens. Half its tokens, since it holds only keys and values."""
    return max((len(case.prompt) + max_new_tokens) // 2, 1)


def respond(
    model: Model, cases: list[Tokens], cells: list[dict[str, Any]], max_new_tokens: int
) -> list[dict[str, Any]]:
    """The measurement that gives cases their answers. It begins as many as fit, and more as those
    end, so that a few long responses do not keep the model to themselves."""
    if model.caches:
        lines = Lines(model, cases, max_new_tokens)
        while lines.going or lines.begun < len(cases):
            if new := lines.next_cases(model.batch_tokens):
                lines.begin(model.read([case.prompt[:-1] for case in new]))
            lines.advance()
        written = lines.lines
    else:
        written = generate_whole(model, cases, max_new_tokens)
    pairs = zip(cases, written, strict=True)
    return [{"case": case.key, "tokens": line.response} for case, line in pairs]
