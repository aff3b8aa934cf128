"""Greedy decoding of one line, free or held to runs of a passage. Travels to the server.

A run is `(tokens, stops)`: the tokens of the passage from the start of one word on, and the
lengths at which they end with a whole word.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

# What `generate` is told, whatever the checkpoint's own generation settings say.
GREEDY: dict[str, Any] = {"do_sample": False, "num_beams": 1, "use_cache": True}
GREEDY |= {"return_dict_in_generate": False, "min_length": 0, "no_repeat_ngram_size": 0}
SWITCHED_OFF = """bad_words_ids begin_suppress_tokens cache_implementation guidance_scale max_time
    encoder_no_repeat_ngram_size encoder_repetition_penalty exponential_decay_length_penalty
    forced_bos_token_id forced_eos_token_id min_new_tokens remove_invalid_values repetition_penalty
    sequence_bias stop_strings suppress_tokens watermarking_config"""
GREEDY |= dict.fromkeys(SWITCHED_OFF.split())
Mix = Callable[[Tensor], Tensor]  # from logits (line, vocabulary) to scores of the same shape


class Line:
    """One response as it is written."""

    def __init__(
        self,
        runs: list[tuple[list[int], list[int]]] | None,
        ends: list[int],
        longest: int | None = None,
        blanks: Collection[int] = (),
    ) -> None:
        """`blanks` are the tokens of white space. At the start, they do not end the line."""
        self.runs, self.ends, self.longest, self.blanks = runs, ends, longest, blanks
        self.begun = False
        self.tokens: list[int] = []
        self.ended = False
        self.finite = True
        self.choices: list[tuple[int, float]] = []  # each token, and its lead over the mean logit

    @property
    def response(self) -> list[int] | None:
        """Its tokens; or None if the logits were not finite."""
        return self.tokens if self.finite else None

    def allowed(self) -> list[int] | None:
        """The tokens that may come next; None if any may."""
        if self.runs is None or self.ended:
            return None
        written = len(self.tokens)
        allowed = sorted({tokens[written] for tokens, _ in self.runs if len(tokens) > written})
        may_end = any(written in stops for _, stops in self.runs)
        return allowed + self.ends if may_end else allowed

    def take(self, token: int) -> int:
        """Write a token, or -1 if the logits were not finite. Returns what the model reads."""
        if self.ended:
            return self.ends[0]
        self.finite, written = token >= 0, len(self.tokens)
        self.begun |= token not in self.blanks
        self.ended = (self.begun and token in self.ends) or not self.finite
        if self.runs is not None:
            self.runs = [pair for pair in self.runs if pair[0][written : written + 1] == [token]]
        if self.runs is None or not self.ended:  # a free line's last token can hold text: ".\n"
            self.tokens.append(token)
        self.ended |= len(self.tokens) == self.longest
        return self.ends[0] if self.ended else token


def likeliest(lines: list[Line], logits: Tensor, mix: Mix | None = None) -> list[int]:
    """Each line's likeliest allowed token, or -1, from logits (line, vocabulary) in one fetch."""
    logits = mix(logits) if mix else logits
    finite = logits.abs().amax(1).isfinite()
    means = logits.mean(1, dtype=torch.float32)
    allowed = [line.allowed() for line in lines]
    if pairs := [(row, token) for row, tokens in enumerate(allowed) for token in tokens or ()]:
        rows, tokens = torch.tensor(pairs, device=logits.device).T
        kept = logits[rows, tokens]
        held = torch.tensor([*{row for row, _ in pairs}]).to(rows.device)
        logits = logits.index_fill(0, held, -torch.inf).index_put_((rows, tokens), kept)
    best = logits.max(1)
    chosen = torch.where(finite, best.indices, -1)
    fetched = torch.stack([chosen.float(), best.values - means], 1).tolist()
    for line, (token, lead) in zip(lines, fetched, strict=True):
        if not line.ended:
            line.choices.append((int(token), lead))
    return [int(token) for token, _ in fetched]


def steer(logits: Tensor, tokens: list[int]) -> None:
    """Change a step's logits (line, 1, vocabulary) so that `generate` goes on with these tokens."""
    index = torch.tensor(tokens, device=logits.device)[:, None, None]
    logits.fill_(-torch.inf).scatter_(2, index, 0)
