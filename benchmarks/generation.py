"""Our generation beside transformers' batched `generate`, with responses of realistic lengths.

Random weights never end a line, which would hide the cost of a batch that waits for its longest
response. So the weights are given a countdown: after the token that stands for n comes the one for
n - 1, and after 1 the line ends. The last token of each prompt then sets its response's length.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from plain import Numbers, Plain
from works import LONGEST

from knowstream.model.tokens import Tokens

STRONG = 1e4  # an embedding of this size outweighs all that the layers add to it
RAMBLING = 10  # one response in so many runs on to the limit


def plant_countdown(plain: Plain) -> None:
    """It takes the vocabulary's last LONGEST tokens, which the tokenizer must not use."""
    embeddings, head = plain.embedding.weight, plain.head.weight
    for left in range(1, LONGEST + 1):
        following = -(left - 1) if left > 1 else plain.line_ends[0]
        embeddings[-left] = 0
        embeddings[-left, left] = STRONG
        head[following, left] = 1


def counting_down(cases: list[Tokens], vocabulary: int) -> list[Tokens]:
    """Copies whose responses are as long as their answers and a line break, or else ramble."""
    copies = [copy.copy(case) for case in cases]
    for number, case in enumerate(copies, 1):
        length = min(len(case.answer()) + 1, LONGEST) if number % RAMBLING else LONGEST
        case.prompt = [*case.prompt[:-1], vocabulary - length]
    return copies


def batched(plain: Plain, cases: list[Tokens], size: int) -> Numbers:
    """Each case's response. Prompts are sorted by length, so that a batch has little padding."""
    ordered, ends = sorted(cases, key=lambda case: len(case.prompt)), plain.line_ends
    responses: dict[Any, Any] = {}
    for first in range(0, len(ordered), size):
        batch = ordered[first : first + size]
        width, device = len(batch[-1].prompt), plain.model.device
        padded = torch.tensor([[-1] * (width - len(c.prompt)) + c.prompt for c in batch]).to(device)
        written = plain.model.generate(
            padded.clamp(min=0),
            attention_mask=(padded >= 0).long(),
            max_new_tokens=LONGEST,
            do_sample=False,
            eos_token_id=ends,
            pad_token_id=ends[0],
        )
        for case, tokens in zip(batch, written[:, width:].tolist(), strict=True):
            last = next((at for at, token in enumerate(tokens) if token in ends), LONGEST)
            responses[case.key, ()] = tokens[: last + 1]
    return responses
