"""From a case's text and character spans to tokens, by the tokenizer's offsets."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate
from typing import Any

from knowstream.cases.case import Case
from knowstream.cases.keys import bare, is_content, stop_words_of
from knowstream.cases.prompts import joint
from knowstream.cases.text import Range, mentions, words
from knowstream.errors import UserError
from knowstream.hashing import number
from knowstream.model.controls import Controls
from knowstream.model.tokens import Tokens

LINE_BREAK = re.compile(r"[\r\n]")
ANCHORS = ("\n", "0")  # a text is tokenised apart from at least one of these in front of it


class Encoder:
    def __init__(self, tokenizer: Any, longest: int, eos: Iterable[int] = ()) -> None:
        """`eos` are the tokens that end a text, beside the tokenizer's."""
        if not tokenizer.is_fast:
            raise UserError(
                "This model's tokenizer gives no character offsets, which spans need. "
                "Use a copy of the model that has a tokenizer.json."
            )
        self.tokenizer = tokenizer
        self.longest = longest
        self.eos = {tokenizer.eos_token_id, *eos} - {None}
        self.controls = Controls(tokenizer, self.eos)
        self.special = set(tokenizer.all_special_ids) | {
            token for token, added in tokenizer.added_tokens_decoder.items() if added.special
        }
        # What the tokenizer puts before a text. What it puts after one would end the prompt.
        marked = tokenizer("a")["input_ids"]
        self.opening: list[int] = marked[: marked.index(self.split("a")[0][0])]

    def split(self, text: str, users: Iterable[Range] = ()) -> tuple[list[int], list[Range]]:
        """Token ids and their character ranges, with no special token added. The ranges `users`
        hold a user's text, in which `<s>` is three characters and no control token."""
        return self.controls.split(text, [*users])

    def text_ids(self, text: str) -> list[int]:
        """The tokens of a user's text that stands alone."""
        return self.split(text, [(0, len(text))])[0]

    def count(self, text: str) -> int:
        return len(self.text_ids(text))

    def is_blank(self, token: int) -> bool:
        return not self.tokenizer.decode([token]).strip()

    def split_prompt(self, case: Case) -> tuple[list[int], list[Range]]:
        """As `split`. A token that stands for none of the prompt's characters has no range."""
        ids, offsets = self.split(case.prompt, users_ranges(case))
        if ids and self.is_blank(ids[0]) and not case.prompt[0].isspace():
            offsets[0] = (0, 0)  # the space that SentencePiece puts before a text
        return ids, [(0, 0) if t in self.special else r for t, r in zip(ids, offsets, strict=True)]

    def encode(self, case: Case) -> Tokens:
        """The prompt's tokens go on with the case's `lead`, so the last predicts its answers."""
        (ids, offsets), prompt, users = self.split_prompt(case), case.prompt, users_ranges(case)
        # A chat template writes its own special tokens, and a user's template may.
        opening = [] if case.chat or ids[: len(self.opening)] == self.opening else self.opening
        tokens, space = Tokens(case.key, opening + ids), gap(case)
        if lead := case.lead.rstrip():
            tokens.prompt += self.after(prompt, ids, space + lead, users)[0]
            users.append((len(prompt), len(prompt := prompt + space + lead)))
            ids, space = self.split(prompt, users)[0], case.lead[len(lead) :]
        tokens.dataset, tokens.salt = case.dataset, number(case.name, *case.key[1:])
        tokens.text, tokens.tokenizer, tokens.encoder = case, self.tokenizer, self
        tokens.form = f"{case.kind} {case.passage is not None}"
        in_prompt = Offsets(offsets)
        for name, ranges in {"planted": planted_ranges(case), **case.spans}.items():
            if positions := [len(opening) + index for index in in_prompt.overlapping(*ranges)]:
                tokens.spans[name] = positions
        for name, answer in case.scored_answers().items():
            # With a rival, the case is of a run whose keys have no article. So neither has this.
            answer = bare(answer) if name == "planted" and (lead or case.rival) else answer
            if added := self.after(prompt, ids, space + answer, users)[0]:
                tokens.answers[name] = added
                filled = (index for index, token in enumerate(added) if not self.is_blank(token))
                tokens.blanks[name] = next(filled, 0)
        return tokens

    def after(
        self, prompt: str, ids: list[int], text: str, users: Iterable[Range] = ()
    ) -> tuple[list[int], list[int]]:
        """A text's tokens as they follow a prompt, whose tokens are `ids`, and where each ends in
        the text. If the two would share a token, the text begins a new one, as the model must."""
        fronts = [(prompt, ids, users), *((a, self.anchors[a], ()) for a in ANCHORS)]
        for front, before, ranges in fronts:
            whole, offsets = self.split(front + text, [*ranges, (len(front), len(front + text))])
            if whole[: len(before)] == before:
                return whole[len(before) :], [end - len(front) for _, end in offsets[len(before) :]]
        return [], []

    @cached_property
    def anchors(self) -> dict[str, list[int]]:
        return {anchor: self.split(anchor)[0] for anchor in ANCHORS}

    def query_ids(self, case: Case) -> list[int]:
        ids, offsets = self.split_prompt(case)
        return [ids[index] for index in Offsets(offsets).overlapping(*case.spans.get("query", []))]

    def too_long(self, tokens: Tokens, new_tokens: int = 0) -> str | None:
        needed = len(tokens.prompt) + max([new_tokens, *map(len, tokens.answers.values())])
        return f"longer than the model's {self.longest} tokens" if needed > self.longest else None

    def written(self, ids: list[int]) -> str:
        """What the model wrote with these tokens, with any white space at the start."""
        front = self.anchors["0"]  # at the start of a text, SentencePiece drops a space
        before, whole = (
            self.tokenizer.decode(
                some, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            for some in (front, front + [token for token in ids if token not in self.eos])
        )
        return whole[len(before) :]

    def decode(self, ids: list[int]) -> str:
        """A response: the first line that has any text."""
        return LINE_BREAK.split(self.written(ids).lstrip())[0].strip()

    @cached_property
    def vocabulary(self) -> list[str]:
        decode = self.tokenizer.backend_tokenizer.decode  # ten times as fast as the wrapper's
        return [decode([token], skip_special_tokens=False) for token in range(len(self.tokenizer))]

    def blanks(self) -> list[int]:
        """The tokens that are white space only. They do not end a response that has not begun."""
        return [
            t for t, text in enumerate(self.vocabulary) if not text.strip() and t not in self.eos
        ]

    def line_ends(self, eos: Iterable[int] = ()) -> list[int]:
        """The tokens that end a response: the ends of text, then those that hold a line break."""
        ends = sorted(token for token in {*self.eos, *eos} if token < len(self.vocabulary))
        breaks = [token for token, text in enumerate(self.vocabulary) if LINE_BREAK.search(text)]
        return [*dict.fromkeys(ends + breaks)]

    def runs(self, case: Case, max_new_tokens: int) -> list[tuple[list[int], list[int]]]:
        """What constrained decoding may write: the passage from each word on (see generate.py)."""
        passage = case.passage or ""
        all_words = words(passage)
        ends = {word.end for word in all_words}
        # The cue stands in front, so that each run is tokenised as it would be in the response.
        cue = case.prompt[-32:]
        cue_ids, lead = self.split(cue)[0], gap(case)
        stop, stretches = stop_words_of(case), []
        for index, word in enumerate(all_words):
            if not word.text[:1].isalnum():
                continue
            following = all_words[index : index + max_new_tokens + 1]
            # A key needs a content word, so a run cannot stop before the end of its first one.
            content = (other.end for other in following if is_content(other, stop))
            least = next(content, len(passage) + 1)
            until = following[-1].end
            line = LINE_BREAK.split(passage[word.start : until])[0]
            ids, token_ends = self.after(cue, cue_ids, lead + line)
            # One character can take several tokens, which then share its range.
            reached = [word.start + end - len(lead) for end in token_ends]
            stops = [
                length
                for length, end in enumerate(reached[:max_new_tokens], 1)
                if end in ends and end >= least and reached[length : length + 1] != [end]
            ]
            if stops:
                stretches.append((ids[: stops[-1]], stops))
        return stretches


def planted_ranges(case: Case) -> list[Range]:
    """Where the passage states its answer. If that is not known, the key stands in."""
    if not case.planted:
        return case.spans.get("key", [])
    return [
        (start + a, start + b)
        for start, end in case.spans.get("context", [])
        for a, b in mentions(case.prompt[start:end], [case.planted])
    ]


class Offsets:
    """Tokens' character ranges, sorted so that a range's tokens are found by bisection."""

    def __init__(self, offsets: list[Range]) -> None:
        self.offsets = offsets
        self.order = sorted(range(len(offsets)), key=offsets.__getitem__)
        self.starts = [offsets[index][0] for index in self.order]
        self.furthest_ends = [*accumulate((offsets[index][1] for index in self.order), max)]

    def overlapping(self, *ranges: Range) -> list[int]:
        """The indices of the tokens that share a character with one of the ranges."""
        found: set[int] = set()
        for start, end in ranges:
            first = bisect_right(self.furthest_ends, start)
            nearby = self.order[first : bisect_left(self.starts, end)]
            found.update(index for index in nearby if start < self.offsets[index][1])
        return sorted(found)


def users_ranges(case: Case) -> list[Range]:
    """In a served chat, all that the messages say is the user's text."""
    names = ["body"] if case.served and case.chat else ["context", "query"]
    return [place for name in names for place in case.spans.get(name, [])]


def gap(case: Case) -> str:
    """What stands between a case's prompt and each answer that is scored after it."""
    return joint(case.prompt) if case.gap is None else case.gap
