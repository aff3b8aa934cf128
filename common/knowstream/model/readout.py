"""A norm as a linear map, which it is once its scale is frozen. Travels to the server.

A remote job cannot read a norm's weights, so they are found by calling it on three vectors.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

LARGE = 256  # Beside a vector of such numbers, a norm's epsilon does not count.


class FrozenNorm:
    """Made inside a trace. For each of `states`, (n, d_model), the norm gives `self(state) + bias`.
    Each part of a state takes the scale of the whole, so the parts' results add up."""

    def __init__(self, norm: Any, states: Tensor) -> None:
        ones = torch.ones_like(states[0])
        signs = ones.clone()  # Their mean is 0 and their variance 1, so a norm leaves them alone.
        signs[::2] = -1
        probes = torch.stack([0 * ones, LARGE * signs, LARGE * ones])
        results = norm(torch.cat([probes, states])).float()
        self.bias = results[0]
        of_signs, of_ones, of_states = (results[1:] - self.bias).split([1, 1, len(states)])
        weight = of_signs * signs.to(results)
        self.is_centring = of_ones.norm() < weight.norm() / 2  # LayerNorm is, and RMSNorm is not.
        unscaled = weight * self.centred(states.to(results))
        scales = of_states.norm(dim=1, keepdim=True) / unscaled.norm(dim=1, keepdim=True)
        self.gains = weight * scales

    def centred(self, vectors: Tensor) -> Tensor:
        return vectors - self.is_centring * vectors.mean(-1, keepdim=True)

    def __call__(self, parts: Tensor) -> Tensor:
        return self.gains * self.centred(parts.to(self.gains))

    def reading(self, vectors: Tensor) -> Tensor:
        """What reads from a part the same number as `vectors` read from its result."""
        return self.centred(self.gains * vectors.to(self.gains))
