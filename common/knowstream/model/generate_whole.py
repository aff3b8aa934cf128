"""Generate in a remote job, whose cache stays with the model. Travels to the server."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from knowstream.model.line import GREEDY, Line, likeliest
from knowstream.model.tokens import Tokens
from knowstream.model.traced import Model


def whole_prompts(model: Model, cases: list[Tokens], max_new_tokens: int) -> dict[str, Any]:
    """The arguments with which `generate` reads the prompts itself, into a cache that it keeps."""
    width, end = max(len(case.prompt) for case in cases), model.line_ends[0]
    ids = [[end] * (width - len(case.prompt)) + case.prompt for case in cases]
    mask = torch.arange(width) >= torch.tensor([[width - len(case.prompt)] for case in cases])
    inputs = {"input_ids": torch.tensor(ids), "attention_mask": mask.byte()}
    return {**inputs, **GREEDY, "max_new_tokens": max_new_tokens, "pad_token_id": end}


def generate_whole(
    model: Model, cases: list[Tokens], max_new_tokens: int, during: Callable[[], None] | None = None
) -> list[list[int] | None]:
    """Each case's response, or None where its logits were not finite. `during` is called at every
    step, the first of which reads the whole prompts."""
    lines = [Line(case.runs, model.line_ends, max_new_tokens) for case in cases]
    model.beyond, model.in_tree = {}, False
    free = [row for row, case in enumerate(cases) if case.runs is None and during is None]
    if free:  # nothing has to cross a sandbox's socket until these are done
        arguments, written = whole_prompts(model, [cases[r] for r in free], max_new_tokens), []
        with model.net.generate(**arguments, eos_token_id=model.line_ends) as tracer:
            written.extend(tracer.result[:, arguments["input_ids"].shape[1] :].tolist())
            tracer.stop()  # or the result would be sent twice more
        for row, tokens in zip(free, written, strict=True):
            for token in tokens:
                lines[row].take(token)
            if 0 in lines[row].tokens:  # logits that are not finite give token 0 too, so look
                lines[row] = Line(None, model.line_ends, max_new_tokens)
    if rows := [row for row, line in enumerate(lines) if not line.ended]:
        arguments = whole_prompts(model, [cases[row] for row in rows], max_new_tokens)
        write_whole(model, arguments, [lines[row] for row in rows], during)
    return [line.tokens if line.finite else None for line in lines]


def write_whole(
    model: Model, arguments: dict[str, Any], lines: list[Line], during: Callable[[], None] | None
) -> None:
    """Choose each token here, and put it in at the embedding. After the first step only the
    unfinished lines are unembedded, since logits are the largest thing that a step sends."""
    chosen = model.line_ends[:1] * len(lines)
    with model.net.generate(**arguments, eos_token_id=None) as tracer:
        for step in tracer.iter[: arguments["max_new_tokens"]]:
            if step:
                model.embedding.input = model.index(chosen)[:, None]
            if during is not None:
                during()
            going = [row for row, line in enumerate(lines) if not line.ended]
            if step:
                states = model.norm.output
                logits = model.head(states[model.index(going), -1])
            else:
                logits = model.head.output[:, -1]
            for row, token in zip(going, likeliest([lines[r] for r in going], logits), strict=True):
                chosen[row] = lines[row].take(token)
            if all(line.ended for line in lines):
                tracer.stop()
            if step:
                model.head.skip(states.new_zeros(len(lines), 1, 1))  # a vocabulary of one token
