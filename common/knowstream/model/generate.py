"""Greedy decoding of one line, free or held to runs of a passage. Travels to the server.

A run is `(tokens, stops)`: the tokens of the passage from the start of one word on, and the
lengths at which they end with a whole word.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from knowstream.model.fork import Fork, branch, in_rows
from knowstream.model.tree import ROOM, Tree, in_trees

if TYPE_CHECKING:
    from torch import Tensor

    from knowstream.model.past import Continuation, Past
    from knowstream.model.tokens import Tokens
    from knowstream.model.traced import Model

DROP_SHARE = 0.25  # of a batch's lines. Dropping them copies the cache, so not one at a time
# What `generate` is told, whatever the checkpoint's own generation settings say.
GREEDY: dict[str, Any] = {"do_sample": False, "num_beams": 1, "use_cache": True}
GREEDY |= {"return_dict_in_generate": False, "min_length": 0, "no_repeat_ngram_size": 0}
SWITCHED_OFF = """bad_words_ids begin_suppress_tokens cache_implementation guidance_scale max_time
    encoder_no_repeat_ngram_size encoder_repetition_penalty exponential_decay_length_penalty
    forced_bos_token_id forced_eos_token_id min_new_tokens remove_invalid_values repetition_penalty
    sequence_bias stop_strings suppress_tokens watermarking_config"""
GREEDY |= dict.fromkeys(SWITCHED_OFF.split())


class Line:
    """One response as it is written."""

    def __init__(
        self,
        runs: list[tuple[list[int], list[int]]] | None,
        ends: list[int],
        longest: int | None = None,
    ) -> None:
        self.runs, self.ends, self.longest = runs, ends, longest
        self.tokens: list[int] = []
        self.ended = False
        self.finite = True

    def allowed(self) -> list[int] | None:
        """The tokens that may come next; None if any may."""
        if self.runs is None or self.ended:
            return None
        written = len(self.tokens)
        allowed = sorted({tokens[written] for tokens, _ in self.runs if len(tokens) > written})
        return allowed + self.ends * any(written in stops for _, stops in self.runs)

    def take(self, token: int) -> int:
        """Write a token, or -1 if the logits were not finite. Returns what the model reads."""
        if self.ended:
            return self.ends[0]
        self.finite, written = token >= 0, len(self.tokens)
        self.ended = token in self.ends or not self.finite
        if self.runs is not None:
            self.runs = [pair for pair in self.runs if pair[0][written : written + 1] == [token]]
        if self.runs is None or not self.ended:  # a free line's last token can hold text: ".\n"
            self.tokens.append(token)
        self.ended |= len(self.tokens) == self.longest
        return self.ends[0] if self.ended else token

    def choose(self, logits: Tensor) -> int:
        """Take the likeliest token that is allowed, and return what the model should read next."""
        return self.take(likeliest([self], logits[None])[0])

    def follow(self, logits: Tensor, runs: list[tuple[list[int], list[int]]]) -> int:
        """Narrow `runs` down to those that go on with the likeliest of their tokens."""
        self.runs, written = runs, len(self.tokens)
        (token,) = likeliest([self], logits[None])
        self.runs = [pair for pair in runs if pair[0][written : written + 1] == [token]]
        return token


def likeliest(lines: list[Line], logits: Tensor) -> list[int]:
    """Each line's likeliest allowed token, or -1, from logits (line, vocabulary) in one fetch."""
    import torch

    finite = logits.abs().amax(1).isfinite()
    allowed = [line.allowed() for line in lines]
    if pairs := [(row, token) for row, tokens in enumerate(allowed) for token in tokens or ()]:
        rows, tokens = torch.tensor(pairs, device=logits.device).T
        kept = logits[rows, tokens]
        held = torch.tensor([*{row for row, _ in pairs}]).to(rows.device)
        logits = logits.index_fill(0, held, -torch.inf).index_put_((rows, tokens), kept)
    return torch.where(finite, logits.argmax(1), -1).tolist()


def steer(logits: Tensor, tokens: list[int]) -> None:
    """Change a step's logits (line, 1, vocabulary) so that `generate` goes on with these tokens."""
    import torch

    index = torch.tensor(tokens, device=logits.device)[:, None, None]
    logits.fill_(-torch.inf).scatter_(2, index, 0)


def generate(
    model: Model,
    past: Past,
    cases: list[Tokens],
    max_new_tokens: int,
    during: Callable[[], None] | None = None,
) -> list[list[int] | None]:
    """Each case's response, or None where its logits were not finite.

    `past` holds all of each prompt but its last token. `during` is called at every step.
    """
    lines = Lines(model, cases, max_new_tokens)
    lines.begin(past)
    while lines.going:
        lines.advance(during)
    return lines.responses()


class Prompts:
    """What a script's trace is given if it generates: one experiment's variants."""

    def __init__(self, model: Model, variants: list[Any], max_new_tokens: int) -> None:
        self.model, self.variants, self.longest = model, variants, max_new_tokens

    def respond(self, change: Callable[[int], None], scored: tuple[str, ...] = ()) -> list[Any]:
        """Each variant's `response`, and the log-probability of each `scored` answer that its case
        has. `change(layer)` runs in every trace, at every token of the prompt and the response."""
        model, cases = self.model, [variant.case for variant in self.variants]

        def during() -> None:
            for layer in model.walk():
                change(layer)

        if model.caches:
            prompts = [case.prompt[:-1] for case in cases]
            past = model.read(prompts, during, self.variants[0].experiment)
            lines = generate(model, past, cases, self.longest, during)
        else:
            lines = generate_whole(model, cases, self.longest, during)
        results: list[dict[str, Any]] = [{"response": line} for line in lines]
        asked = [(row, a) for row, case in enumerate(cases) for a in scored if a in case.answers]
        # A case's answers are branches off its prompt, and one pass scores many of them.
        strands = [(cases[row].forced(a), len(cases[row].prompt) - 1) for row, a in asked]
        passes = [range(len(asked))] if model.caches else in_trees(strands, ROOM)
        for some in passes if asked else ():
            batch: Fork | Tree
            if model.caches:
                branches = [branch(past, asked[n][0], *strands[n]) for n in some]
                batch = Fork(model, past, in_rows(branches))
            else:
                batch = Tree(model, [strands[n] for n in some])
            these = [asked[n] for n in some]
            with model.trace(batch):
                during()
                logprobs = model.score(batch, [cases[row].answers[a] for row, a in these]).tolist()
                for (row, answer), logprob in zip(these, logprobs, strict=True):
                    results[row][answer] = logprob
        return results


class Lines:
    """The responses to some cases. `going` lists the unfinished ones, which may have begun at
    different times."""

    def __init__(self, model: Model, cases: list[Tokens], max_new_tokens: int) -> None:
        self.model, self.cases, self.longest = model, cases, max_new_tokens
        self.lines = [Line(case.runs, model.line_ends, max_new_tokens) for case in cases]
        self.going: list[int] = []
        self.past: Past | None = None  # the keys and values of the responses that are going
        self.begun = 0

    def begin(self, past: Past) -> None:
        """Take in the next cases, of whose prompts `past` holds all but the last token."""
        self.past = self.past.beside(past) if self.past else past
        self.going += range(self.begun, self.begun + len(past.lengths))
        self.begun += len(past.lengths)

    def advance(self, during: Callable[[], None] | None = None) -> None:
        """Write until some lines end, and drop those."""
        assert self.past is not None
        lines = [self.lines[row] for row in self.going]
        sequences = [self.cases[row].prompt + self.lines[row].tokens for row in self.going]
        steps = self.longest - max(len(line.tokens) for line in lines)
        self.past = write(self.model, self.past.then(sequences), lines, steps, during)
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

    def responses(self) -> list[list[int] | None]:
        return [line.tokens if line.finite else None for line in self.lines]


def write(
    model: Model,
    batch: Continuation,
    lines: list[Line],
    steps: int,
    during: Callable[[], None] | None,
) -> Past | None:
    """Generate until the lines are done; or until enough have ended that the rest should go on
    without them, from the past that is then returned."""
    import torch

    past, pasts, model.beyond, model.in_tree = batch.past, [], {}, False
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
            chosen = [*map(Line.take, lines, likeliest(lines, logits[:, -1]))]
            ended = sum(line.ended for line in lines)
            stop = ended >= DROP_SHARE * len(lines) or step + 1 == steps
            steer(logits, model.line_ends[:1] * len(lines) if stop else chosen)
            if stop:  # the model stops at this step too
                if ended < len(lines):
                    cache = model.net.output.past_key_values
                    pasts.append(past.then_filled(cache, step + 1))
                break
    return pasts.pop() if pasts else None


def whole_prompts(model: Model, cases: list[Tokens], max_new_tokens: int) -> dict[str, Any]:
    """The arguments with which `generate` reads the prompts itself, into a cache that it keeps."""
    import torch

    width, end = max(len(case.prompt) for case in cases), model.line_ends[0]
    ids = [[end] * (width - len(case.prompt)) + case.prompt for case in cases]
    mask = torch.arange(width) >= torch.tensor([[width - len(case.prompt)] for case in cases])
    inputs = {"input_ids": torch.tensor(ids), "attention_mask": mask.long()}
    return {**inputs, **GREEDY, "max_new_tokens": max_new_tokens, "pad_token_id": end}


def generate_whole(
    model: Model, cases: list[Tokens], max_new_tokens: int, during: Callable[[], None] | None = None
) -> list[list[int] | None]:
    """As `generate`, for a job that can neither read a cache nor pass one in."""
    lines = [Line(case.runs, model.line_ends, max_new_tokens) for case in cases]
    model.beyond, model.in_tree = {}, False
    free = [row for row, case in enumerate(cases) if case.runs is None and during is None]
    if free:  # nothing has to cross a sandbox's socket until these are done
        arguments, written = whole_prompts(model, [cases[r] for r in free], max_new_tokens), []
        with model.net.generate(**arguments, eos_token_id=model.line_ends) as tracer:
            written.extend(tracer.result[:, arguments["input_ids"].shape[1] :].tolist())
        for row, tokens in zip(free, written, strict=True):
            for token in tokens:
                lines[row].take(token)
            if 0 in lines[row].tokens:  # logits that are not finite give token 0 too, so look
                lines[row] = Line(None, model.line_ends, max_new_tokens)
    if rows := [row for row, line in enumerate(lines) if not line.ended]:
        going = [lines[row] for row in rows]
        arguments = whole_prompts(model, [cases[row] for row in rows], max_new_tokens)
        with model.net.generate(**arguments, eos_token_id=model.line_ends[0]) as tracer:
            for _ in tracer.iter[:max_new_tokens]:
                if during is not None:
                    during()
                logits = model.head.output
                steer(logits, [*map(Line.take, going, likeliest(going, logits[:, -1]))])
                if all(line.ended for line in going):  # the model stops at this step too
                    break
    return [line.tokens if line.finite else None for line in lines]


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
        responses = lines.responses()
    else:
        responses = generate_whole(model, cases, max_new_tokens)
    pairs = zip(cases, responses, strict=True)
    return [{"case": case.key, "tokens": line} for case, line in pairs]
