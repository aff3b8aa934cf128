"""Measure again with other rounding. Travels to the server.

A tiny change of the embeddings makes the model round every later number anew. The result then
differs from the usual one by about as much as either differs from the exact one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from knowstream.model.attention import upload
from knowstream.model.traced import Model

SMALLEST_JITTER = 1e-5  # float32 rounds far more finely, which one jitter might not stir


def jittered(states: Tensor, seed: int) -> Tensor:
    """Each number moves at random, by about the smallest step that its precision has. Equal tokens
    move alike, wherever they stand."""
    size = max(torch.finfo(states.dtype).eps / 2, SMALLEST_JITTER)
    noise = torch.randn(states.shape[-1], generator=torch.Generator().manual_seed(seed))
    return (states * upload(1 + size * noise, states.device)).to(states.dtype)


def with_jitter(model: Model, measure: Callable[[], Any], seed: int = 0) -> Any:
    """Call `measure`, with a jitter in every trace that it opens."""
    edits, opening = [*model.net._edits], model.opening
    model.opening = None  # The job's cached prefix has no jitter.
    with model.net.edit(inplace=True):
        model.embedding.output = jittered(model.embedding.output, seed)
    try:
        return measure()
    finally:
        model.net._edits[:], model.opening = edits, opening
