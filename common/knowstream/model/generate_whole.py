"""Generate in a remote job, whose cache stays with the model. Travels to the server."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from knowstream.model.line import GREEDY, Line, Mix, likeliest, steer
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
    model: Model,
    cases: list[Tokens],
    max_new_tokens: int,
    during: Callable[[], None] | None = None,
    mix: Mix | None = None,
) -> list[Line]:
    """Each case's finished line. `during` is called at every step, the first of which reads the
    whole prompts. `mix` changes the unfinished lines' logits."""
    lines = [model.line(case, max_new_tokens) for case in cases]
    model.beyond, model.has_mask = {}, False
    free = [row for row, case in enumerate(cases) if case.runs is None and not (during or mix)]
    if free:  # nothing has to cross a sandbox's socket until these are done
        arguments, written = whole_prompts(model, [cases[r] for r in free], max_new_tokens), []
        ends = lines[free[0]].ends
        with model.net.generate(**arguments, eos_token_id=ends) as tracer:
            written.extend(tracer.result[:, arguments["input_ids"].shape[1] :].tolist())
        for row, tokens in zip(free, written, strict=True):
            for token in tokens:
                lines[row].take(token)
                if token in ends:
                    break
            # A line break at the start has stopped `generate`, but not the line. And logits that
            # are not finite give token 0 too. Such lines are written again, step by step.
            if not lines[row].ended or 0 in lines[row].tokens:
                lines[row] = model.line(cases[row], max_new_tokens)
    if rows := [row for row, line in enumerate(lines) if not line.ended]:
        arguments = whole_prompts(model, [cases[row] for row in rows], max_new_tokens)
        write_whole(model, arguments, [lines[row] for row in rows], during, mix)
    return lines


def write_whole(
    model: Model,
    arguments: dict[str, Any],
    lines: list[Line],
    during: Callable[[], None] | None,
    mix: Mix | None = None,
) -> None:
    """Choose each token here, and put it in at the embedding. After the first step only the
    unfinished lines are unembedded, since logits are the largest thing that a step sends.

    `generate` itself only learns whether to go on (token 0) or to end (token 1). `tracer.stop()`
    would be shorter, but in ndif 0.1.2 it breaks the job's later traces.
    """
    chosen = model.line_ends[:1] * len(lines)
    with model.net.generate(**arguments, eos_token_id=1) as tracer:
        for step in tracer.iter[: arguments["max_new_tokens"]]:
            if step:
                model.embedding.input = model.index(chosen)[:, None]
            if during is not None:
                during()
            going = [row for row, line in enumerate(lines) if not line.ended]
            logits = (
                model.head(model.norm.output[model.index(going)]) if step else model.head.output
            )
            tokens = likeliest([lines[row] for row in going], logits[:, -1], mix)
            for row, token in zip(going, tokens, strict=True):
                chosen[row] = lines[row].take(token)
            ended = all(line.ended for line in lines)
            signal = logits.new_empty(len(lines), 1, 2) if step else logits
            steer(signal, [int(ended)] * len(lines))
            if step:
                model.head.skip(signal)
            if ended:
                break
