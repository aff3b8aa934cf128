"""Keep a control token, such as `<s>` or a turn marker, from being read out of a user's text.

A tokenizer finds its control tokens anywhere in a text. So a copy of it gets other names for
them, and only the markers that a template wrote are renamed to match.
"""

from __future__ import annotations

import json
import re
from functools import cached_property
from typing import Any

from knowstream.cases.text import Range

PRIVATE_USE = 0x100000  # the first of 65,534 characters that no script uses


class Controls:
    """The special tokens, the added ones that the chat template writes, and these ends of text."""

    def __init__(self, tokenizer: Any, eos: set[int]) -> None:
        self.tokenizer, template = tokenizer, str(tokenizer.chat_template or "")
        named = {*tokenizer.all_special_ids, *eos}
        texts = [
            added.content
            for token, added in tokenizer.added_tokens_decoder.items()
            if added.content.strip()
            and (added.special or token in named or added.content in template)
        ]
        # A new name is as long as the old one, so character offsets stay true.
        self.names = {text: chr(PRIVATE_USE + n) * len(text) for n, text in enumerate(texts)}
        longest_first = sorted(texts, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def renamed(self) -> tuple[Any, dict[int, int]]:
        """The copy, and the true id of each of its added tokens."""
        backend = self.tokenizer.backend_tokenizer
        state = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
        for added in state["added_tokens"]:
            added["content"] = self.names.get(added["content"], added["content"])
        copy = backend.from_str(json.dumps(state))
        return copy, {copy.token_to_id(a["content"]): a["id"] for a in state["added_tokens"]}

    def split(self, text: str, users: list[Range]) -> tuple[list[int], list[Range]]:
        """Token ids and their character ranges. No control token is read in the ranges `users`."""

        def is_users(match: re.Match[str]) -> bool:
            return any(match.start() < end and start < match.end() for start, end in users)

        if not any(map(is_users, self.pattern.finditer(text))):
            encoding = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
            return encoding["input_ids"], encoding["offset_mapping"]
        copy, true_ids = self.renamed
        text = self.pattern.sub(lambda m: m[0] if is_users(m) else self.names[m[0]], text)
        encoding = copy.encode(text, add_special_tokens=False)
        return [true_ids.get(token, token) for token in encoding.ids], encoding.offsets
