"""One layer's attention inside a running trace. Travels to the server.

Under sdpa the model never makes the attention weights, so rows of them are rebuilt from the
queries, keys, mask and scale that the kernel receives. Models with a soft cap run eagerly, and
there the weights are read. Both are reached inside transformers' attention function, not at its
call: that call's first argument is the attention module, which NDIF's sandbox would copy, weights
and all, at every access.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

CHUNK = 256  # rows of an attention matrix that are held at a time


def operation(source: Any, name: str) -> Any:
    """The last operation of a function whose generated name holds `name`."""
    matching = [candidate for candidate in source.names if name in candidate]
    if not matching:
        raise LookupError(f"its attention has no `{name}` operation")
    return getattr(source, matching[-1])


def inside(module: Any) -> Any:
    """The operations of the attention function that this attention module calls."""
    return operation(module.source, "attention_interface").source


def product(left: Tensor, right: Tensor) -> Tensor:
    """A matrix product in float32, also under the autocast that NDIF puts around a job."""
    with torch.autocast(left.device.type, enabled=False):
        return left.float() @ right.to(left.device).float()


def share_keys(module: Any) -> None:
    """Let the kernel read grouped keys and values where they lie.

    Given a mask, transformers copies them once per head, as CUDA's fast kernels need. The CPU's
    does not, and where a pass has few queries, that copy takes longer than the attention.
    """
    source = inside(module)
    if any("use_gqa_in_sdpa" in name for name in source.names):
        operation(source, "use_gqa_in_sdpa").skip(True)


def cut(module: Any, eager: bool, edges: Tensor) -> None:
    """Put minus infinity on `edges` before the softmax. They are (batch, query, key) for all
    heads, or (batch, head, query, key)."""
    edges = edges[:, None] if edges.ndim == 3 else edges
    if eager:
        softmax = operation(inside(module), "softmax")
        scores = softmax.input
        softmax.input = scores.masked_fill(edges.to(scores.device), -torch.inf)
        return
    kernel = operation(inside(module), "scaled_dot_product_attention")
    (queries, keys, values), options = kernel.inputs
    allowed = visible(options, queries, keys, slice(None)) & ~edges.to(queries.device)
    kernel.inputs = (queries, keys, values), {**options, "attn_mask": allowed, "is_causal": False}


def visible(options: dict[str, Any], queries: Tensor, keys: Tensor, rows: Any) -> Tensor:
    """The kernel's mask as booleans (batch, 1, query, key). It has none where causality will do."""
    if options["attn_mask"] is not None:
        return options["attn_mask"][:, :, rows].to(queries.device)
    index = torch.arange(keys.shape[2], device=queries.device)
    causal = index <= index[-queries.shape[2] :][rows, None]
    return causal.expand(len(queries), 1, -1, -1)


class Attention:
    """Made when the model reaches a layer's attention. `weights` and `values` stay usable later."""

    def __init__(self, module: Any, eager: bool, layer: int | None = None) -> None:
        self.eager, self.layer = eager, layer
        if eager:
            self.kernel = operation(inside(module), "matmul")
            (self.probabilities, self.value_states), _ = self.kernel.inputs
        else:
            self.kernel = operation(inside(module), "scaled_dot_product_attention")
            (self.queries, self.keys, self.value_states), self.options = self.kernel.inputs
        self.heads = (self.probabilities if eager else self.queries).shape[1]

    @property
    def output(self) -> Tensor:
        """What the heads have gathered, before W_O: (batch, head, query, d_head)."""
        return self.kernel.output

    @output.setter
    def output(self, value: Tensor) -> None:
        self.kernel.output = value

    def weights(self, row: int, queries: slice | Tensor) -> Tensor:
        """A[head, query, key] of one row, in float32."""
        if self.eager:
            return self.probabilities[row][:, queries].detach().float()
        asking, keys = self.queries[row][:, queries].detach(), self.keys[row].detach()
        # Neighbouring heads share a key head, so their queries go into one product.
        together = asking.unflatten(0, (len(keys), -1)).flatten(1, 2)
        scores = product(together, keys.transpose(1, 2)).view(*asking.shape[:2], keys.shape[1])
        scores *= self.options["scale"] or keys.shape[2] ** -0.5
        allowed = visible(self.options, self.queries, self.keys, queries)[row]
        return scores.add_(torch.where(allowed, 0.0, -torch.inf)).softmax(-1)

    def remove(self, edges: Tensor) -> None:
        """Set the weights on `edges`, booleans (row, head, query, key), to zero after the softmax.
        The other weights stay as they are."""
        gathered = self.output.to(torch.float32, copy=True)
        for row, of_row in enumerate(edges):
            for queries in of_row.any(0).any(1).nonzero()[:, 0].split(CHUNK):
                weights = self.weights(row, queries)
                removed = weights * of_row[:, queries].to(weights.device)
                gathered[row, :, queries] -= self.gather(removed, row)
        self.output = gathered.to(self.value_states.dtype)

    def values(self, row: int) -> Tensor:
        """v[head, key, d_head] of one row, in float32."""
        return self.per_head(self.value_states[row])

    def gather(self, weights: Tensor, row: int) -> Tensor:
        """What the heads gather with these weights (head, query, key): (head, query, d_head)."""
        return product(weights, self.values(row))

    def sensitivity(self, gradient: Tensor, row: int) -> Tensor:
        """dL/dA[head, query, key], from dL/d`output` of the same queries (head, query, d_head)."""
        return product(gradient, self.values(row).transpose(1, 2))

    def per_head(self, states: Tensor) -> Tensor:
        """Under grouped-query attention, neighbouring heads share a key and value head."""
        states, group = states.detach().float(), self.heads // len(states)
        return states.repeat_interleave(group, dim=0) if group > 1 else states


class EdgeWeights:
    """One layer's attention from a variant's destinations to its sources, in float32."""

    def __init__(
        self, attention: Attention, row: int, queries: Tensor, keys: Tensor, earlier: Tensor
    ) -> None:
        self.attention, self.row, self.queries, self.keys = attention, row, queries, keys
        pieces = [attention.weights(row, some)[..., keys] for some in queries.split(CHUNK)]
        self.weights = torch.cat(pieces, 1)  # A[head, destination, source]
        self.earlier = earlier.to(self.weights.device)  # whether the source comes first

    @property
    def values(self) -> Tensor:
        """v[head, source, d_head]."""
        return self.attention.per_head(self.attention.value_states[self.row][:, self.keys])

    def gradient(self, at_output: Tensor) -> Tensor:
        """dL/dA[head, destination, source], from the gradient at the attention's `output`. It is
        the gradient at what a head gathered for the destination, dotted with the source's value."""
        return product(at_output[self.row][:, self.queries], self.values.transpose(1, 2))
