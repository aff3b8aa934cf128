"""From a case's text and character spans to tokens, by the tokenizer's offsets."""

from __future__ import annotations

import re
from typing import Any

from knowstream.cases.case import Case
from knowstream.data.text import Range, mentions, words
from knowstream.errors import UserError
from knowstream.hashing import number
from knowstream.model.tokens import Tokens

LINE_BREAK = re.compile(r"[\r\n]")


class Encoder:
    def __init__(self, tokenizer: Any, longest: int) -> None:
        if not tokenizer.is_fast:
            raise UserError(
                "This model's tokenizer gives no character offsets, which spans need. "
                "Use a copy of the model that has a tokenizer.json."
            )
        self.tokenizer = tokenizer
        self.longest = longest
        self.special = set(tokenizer.all_special_ids) | {
            token for token, added in tokenizer.added_tokens_decoder.items() if added.special
        }
        # What the tokenizer puts before a text. What it puts after one would end the prompt.
        marked = tokenizer("a")["input_ids"]
        self.opening: list[int] = marked[: marked.index(self.split("a")[0][0])]

    def split(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Token ids and their character ranges, with no special token added."""
        encoding = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        return encoding["input_ids"], encoding["offset_mapping"]

    def count(self, text: str) -> int:
        return len(self.split(text)[0])

    def encode(self, case: Case) -> Tokens:
        ids, offsets = self.split(case.prompt)
        # A chat template writes its own special tokens, and a user's template may.
        opening = [] if case.chat or ids[: len(self.opening)] == self.opening else self.opening
        tokens = Tokens(case.key, opening + ids)
        tokens.dataset, tokens.salt = case.dataset, number(case.name, *case.key[1:])
        tokens.text, tokens.tokenizer = case, self.tokenizer
        tokens.form = f"{case.kind} {case.passage is not None}"
        for name, ranges in {"planted": planted_ranges(case), **case.spans}.items():
            positions = [
                len(opening) + index
                for index, (start, end) in enumerate(offsets)
                if ids[index] not in self.special and any(start < b and a < end for a, b in ranges)
            ]
            if positions:
                tokens.spans[name] = positions
        for name, answer in case.scored_answers().items():
            whole, _ = self.split(case.prompt + joint(case.prompt) + answer)
            # An answer that merges with the prompt's last token cannot be forced after it.
            if whole[: len(ids)] == ids and (added := whole[len(ids) :]):
                tokens.answers[name] = added
                filled = (i for i, t in enumerate(added) if self.tokenizer.decode([t]).strip())
                tokens.blanks[name] = next(filled, 0)
        return tokens

    def too_long(self, tokens: Tokens, new_tokens: int = 0) -> str | None:
        needed = len(tokens.prompt) + max([new_tokens, *map(len, tokens.answers.values())])
        return f"longer than the model's {self.longest} tokens" if needed > self.longest else None

    def decode(self, ids: list[int]) -> str:
        """A response: the text up to the first line break."""
        text = self.tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return LINE_BREAK.split(text)[0].strip()

    def line_ends(self, eos: list[int]) -> list[int]:
        """The tokens that end a response: the ends of text, and those that hold a line break."""
        size = len(self.tokenizer)
        texts = self.tokenizer.batch_decode([[token] for token in range(size)])
        breaks = [token for token, text in enumerate(texts) if LINE_BREAK.search(text)]
        ends = [self.tokenizer.eos_token_id, *eos]
        return sorted({token for token in ends if token is not None and token < size} | {*breaks})

    def runs(self, case: Case, max_new_tokens: int) -> list[tuple[list[int], list[int]]]:
        """What constrained decoding may write: the passage from each word on (see generate.py)."""
        passage = case.passage or ""
        all_words = words(passage)
        ends = {word.end for word in all_words}
        # The cue stands in front, so that each run is tokenised as it would be in the response.
        cue = case.prompt[-32:]
        lead, skipped = cue + joint(cue), self.count(cue)
        stretches = []
        for index, word in enumerate(all_words):
            if not word.text[:1].isalnum():
                continue
            until = all_words[min(index + max_new_tokens, len(all_words) - 1)].end
            ids, offsets = self.split(lead + LINE_BREAK.split(passage[word.start : until])[0])
            # One character can take several tokens, which then share its range.
            reached = [word.start + end - len(lead) for _, end in offsets[skipped:]]
            stops = [
                length
                for length, end in enumerate(reached[:max_new_tokens], 1)
                if end in ends and end > word.start and reached[length : length + 1] != [end]
            ]
            if stops:
                stretches.append((ids[skipped : skipped + stops[-1]], stops))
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


def joint(prompt: str) -> str:
    """What stands between a prompt and its answer."""
    return "" if prompt[-1:].isspace() else " "
