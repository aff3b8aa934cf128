"""Logits in float32 from a model in 16 bits. Travels to the server.

The model's head rounds its logits to 16 bits, which near 20 is a step of 0.125 in bfloat16. So we
multiply by its matrix ourselves. A remote job cannot read weights, but it can call the head on the
rows of an identity matrix.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from knowstream.model.attention import product, upload

ROWS = 512  # of the identity matrix at a time
# The identity is scaled up so that the weights outweigh the head's bias. A power of two is exact.
SCALES = {torch.float32: 2.0**40, torch.bfloat16: 2.0**40, torch.float16: 2.0**10}


def multiplies_into_float32(device: torch.device) -> bool:
    """Whether 16-bit factors can give a float32 product. Before the A100, bfloat16 ones cannot."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


class Unembedding:
    """Made inside a trace. `like` is a state with the head's width, precision and device."""

    def __init__(self, head: Any, like: Tensor) -> None:
        width, self.dtype = like.shape[-1], like.dtype
        self.bias = head(like.new_zeros(1, width))[0].float()
        kept = self.dtype if multiplies_into_float32(self.bias.device) else torch.float32
        self.matrix = self.bias.new_empty(len(self.bias), width, dtype=kept).T
        scale = SCALES[self.dtype]
        identity = torch.diag(like.new_full((width,), scale))
        for first in range(0, width, ROWS):
            rows = identity[first : first + ROWS].clone()  # a view would be sent with all the rest
            scaled = head(rows).float() - self.bias
            self.matrix[first : first + ROWS] = (scaled / scale).to(self.dtype)

    def of_tokens(self, tokens: list[int]) -> tuple[Tensor, Tensor]:
        """Their vectors, (token, d_model), and their biases, in float32."""
        index = upload(torch.tensor(tokens), self.matrix.device)
        return self.matrix.T[index].float(), self.bias[index]

    def __call__(self, states: Tensor) -> Tensor:
        states = states.to(self.matrix.device)
        if self.matrix.dtype == torch.float32 or states.requires_grad:
            return product(states, self.matrix) + self.bias
        with torch.autocast("cuda", enabled=False):
            flat = states.reshape(-1, states.shape[-1]).to(self.dtype)
            logits = torch.mm(flat, self.matrix, out_dtype=torch.float32)
        return logits.view(*states.shape[:-1], -1).add_(self.bias)
