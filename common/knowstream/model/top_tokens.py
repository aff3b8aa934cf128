"""The likeliest tokens under the logit lens. Travels to the server."""

from __future__ import annotations

import nnsight
import torch
from torch import Tensor

from knowstream.model.trace_batch import Batch
from knowstream.model.traced import Model

TOP = 5


def trace(model: Model, batch: Batch) -> Tensor:
    """(variant, layer, TOP, 2): token ids and their log-probabilities. Each variant has one
    position. With `final=True`, the variants are read in the last layer alone."""
    first = (model.layers - 1) * batch.variants[0].final
    with model.trace(batch):
        states = [model.output(batch.component, n)[batch.positions] for n in batch.layers]
        readings = nnsight.save([])
        for logits in model.lens(states[first:]):
            logprobs, tokens = logits.log_softmax(-1).topk(TOP)
            readings.append(torch.stack([tokens.float(), logprobs], -1))
    return torch.stack(readings, 1)
