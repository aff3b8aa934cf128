"""One layer's attention inside a running trace. Travels to the server.

Under sdpa the model never makes the attention weights, so rows of them are rebuilt from the
queries, keys, mask and scale that the kernel receives. Models that sdpa cannot run are eager, and
their weights are read. Both are reached inside transformers' attention function, not at its call:
that call's first argument is the attention module, which NDIF's sandbox would copy, weights and
all, at every access.
"""

from __future__ import annotations

import copy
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
    """The operations of the attention function that this attention module calls. GPT-J has a
    method `_attn` in its place."""
    source = module.source  # once, since each `.source` is a round trip in NDIF's sandbox
    is_usual = any("attention_interface" in name for name in source.names)
    return operation(source, "attention_interface" if is_usual else "self__attn").source


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on this device. A plain `.to` would wait until a GPU has finished its work."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def product(left: Tensor, right: Tensor) -> Tensor:
    """A matrix product in float32, also under the autocast that NDIF puts around a job."""
    with torch.autocast(left.device.type, enabled=False):
        return left.float() @ right.to(left.device).float()


def grouped_product(by_head: Tensor, by_key_head: Tensor) -> Tensor:
    """(row, head, n, m) times (row, key head, m, k). Neighbouring heads share a key head."""
    rows, heads, length, _ = by_head.shape
    together = by_head.reshape(rows, by_key_head.shape[1], -1, by_head.shape[3])
    return product(together, by_key_head).view(rows, heads, length, -1)


def share_keys(module: Any) -> None:
    """Let the kernel read grouped keys and values where they lie.

    Given a mask, transformers copies them once per head, as CUDA's fast kernels need. The CPU's
    does not, and where a pass has few queries, that copy takes longer than the attention.
    """
    source = inside(module)
    if any("use_gqa_in_sdpa" in name for name in source.names):
        operation(source, "use_gqa_in_sdpa").skip(True)


class Kernel:
    """A layer's call of sdpa, with its `queries` and its `mask` as (row, head, query, ...).

    They need not arrive so. For a single query, transformers 5.23 and later pass the heads that
    share keys as if they were several queries of one head.
    """

    def __init__(self, module: Any, heads: int) -> None:
        self.call = operation(inside(module), "scaled_dot_product_attention")
        (self.queries, self.keys, self.values), self.options = self.call.inputs
        self.given = rows, given_heads, given_width, size = self.queries.shape
        if given_heads * given_width == heads:
            self.queries = self.queries.reshape(rows, heads, 1, size)
        self.scale = self.options["scale"] or size**-0.5
        self.mask = self.options["attn_mask"]  # None where causality will do
        if self.mask is not None:
            self.mask = self.mask.reshape(len(self.mask), -1, self.width, self.keys.shape[2])

    @property
    def width(self) -> int:
        return self.queries.shape[2]

    def visible(self, queries: Tensor) -> Tensor:
        """The mask for some queries, which `queries` names as (row or 1, query)."""
        queries = queries.to(self.keys.device)[:, None, :, None]
        if self.mask is not None:
            return self.mask.to(queries.device).take_along_dim(queries, 2)
        keys = torch.arange(self.keys.shape[2], device=queries.device)
        return keys <= len(keys) - self.width + queries

    def whole_mask(self) -> Tensor:
        if self.mask is not None:
            return self.mask
        return self.visible(torch.arange(self.width, device=self.keys.device)[None])

    def put_mask(self, mask: Tensor) -> None:
        """The options change in place, since to set them would send all inputs once more."""
        if mask.shape[1] > 1:
            mask = mask.reshape(len(mask), *self.given[1:3], -1)
        self.options.update(attn_mask=mask, is_causal=False)


def without(mask: Tensor, edges: Tensor) -> Tensor:
    """The mask, which hides these edges too."""
    return torch.where(edges.to(mask.device), mask.is_floating_point() and -torch.inf, mask)


def cut(module: Any, eager: bool, heads: int, edges: Tensor) -> None:
    """Put minus infinity on `edges`, (batch, 1 or head, query, key), before the softmax."""
    if eager:
        softmax = operation(inside(module), "softmax")
        scores = softmax.input
        sinks = scores.shape[-1] - edges.shape[-1]  # gpt-oss adds a column that is no token's
        edges = torch.nn.functional.pad(edges, (0, sinks))
        softmax.input = scores.masked_fill(edges.to(scores.device), -torch.inf)
        return
    kernel = Kernel(module, heads)
    kernel.put_mask(without(kernel.whole_mask(), edges))


def cut_in_mask(module: Any, edges: Tensor) -> None:
    """The same as `cut`, for a pass that was given a whole mask. Only the layer's input then
    crosses a sandbox's socket, which is a third of its queries, keys and values."""
    _, options = module.inputs
    options["attention_mask"] = without(options["attention_mask"], edges)


def scale_scores(
    module: Any, eager: bool, heads: int, edges: Tensor, factor: float | Tensor
) -> None:
    """Multiply the scores on `edges`, (batch, head, query, key), before the softmax."""
    if eager:
        softmax = operation(inside(module), "softmax")
        scores = softmax.input
        edges = torch.nn.functional.pad(edges, (0, scores.shape[-1] - edges.shape[-1]))
        is_open = scores > torch.finfo(torch.float16).min / 2  # hidden edges stay hidden
        scaled = scores * torch.as_tensor(factor).to(scores)
        softmax.input = torch.where(edges.to(scores.device) & is_open, scaled, scores)
        return
    # The kernel keeps its scores to itself, but adds a mask of numbers to them.
    kernel = Kernel(module, heads)
    scores = grouped_product(kernel.queries, kernel.keys.mT) * kernel.scale
    added = scores * (torch.as_tensor(factor).to(scores) - 1) * edges.to(scores.device)
    kernel.put_mask(masked(added, kernel.whole_mask()).to(kernel.queries.dtype))


def masked(scores: Tensor, mask: Tensor) -> Tensor:
    """Changes the scores in place. A mask says which may stay, or holds numbers to add."""
    return scores.add_(mask) if mask.is_floating_point() else scores.masked_fill_(~mask, -torch.inf)


class Attention:
    """Made when the model reaches a layer's attention. `weights` and `values` stay usable later."""

    def __init__(self, module: Any, eager: bool, heads: int, layer: int) -> None:
        self.eager, self.layer = eager, layer
        if eager:
            self.call = operation(inside(module), "matmul")
            (self.probabilities, self.value_states), _ = self.call.inputs
        else:
            self.kernel = Kernel(module, heads)
            self.call, self.value_states = self.kernel.call, self.kernel.values
        self.heads, self.width = (self.probabilities if eager else self.kernel.queries).shape[1:3]

    @property
    def output(self) -> Tensor:
        """What the heads have gathered, before W_O: (batch, head, query, d_head)."""
        output = self.call.output
        if output.shape[1] != self.heads:  # see `Kernel`
            self.output = output = output.reshape(len(output), self.heads, 1, -1)
        return output

    @output.setter
    def output(self, value: Tensor) -> None:
        self.call.output = value

    def weights(self, row: int, queries: slice | Tensor) -> Tensor:
        """A[head, query, key] of one row, in float32."""
        alone = copy.copy(self)
        if self.eager:
            alone.probabilities = self.probabilities[row, None]
        else:
            alone.kernel = kernel = copy.copy(self.kernel)
            if kernel.mask is not None:
                kernel.mask = kernel.mask.expand(len(kernel.keys), -1, -1, -1)[row, None]
            kernel.queries, kernel.keys = kernel.queries[row, None], kernel.keys[row, None]
        return alone.weights_of(torch.arange(self.width)[None, queries])[0]

    def picked(self, states: Tensor, queries: Tensor) -> Tensor:
        """From (row, head, query, ...), the queries that `queries` (row, query) names."""
        index = queries.to(states.device)[:, None, :, None]
        return states.detach().take_along_dim(index, 2)

    def weights_of(self, queries: Tensor) -> Tensor:
        """A[row, head, query, key] for some queries of every row, in float32."""
        if self.eager:
            return self.picked(self.probabilities, queries).float()
        kernel = self.kernel
        scores = grouped_product(self.picked(kernel.queries, queries), kernel.keys.detach().mT)
        scores *= kernel.scale
        return masked(scores, kernel.visible(queries)).softmax(-1)

    def remove(self, edges: Tensor) -> None:
        """Set the weights on `edges`, booleans (row, head, query, key), to zero after the softmax.
        The other weights stay as they are."""
        output = self.output
        # A change in place spares a sandbox one copy, but autograd needs the old numbers.
        gathered = output.clone() if output.requires_grad else output
        every = torch.arange(self.width, device=gathered.device).expand(len(gathered), -1)
        for first in range(0, self.width, CHUNK):
            some = slice(first, first + CHUNK)
            weights = self.weights_of(every[:, some])
            removed = weights * edges[:, :, some].to(weights.device)
            lost = grouped_product(removed, self.value_states.detach())
            gathered[:, :, some] -= lost.to(gathered.device)
        if gathered is not output:
            self.output = gathered

    def values(self, row: int) -> Tensor:
        """v[head, key, d_head] of one row, in float32."""
        return self.per_head(self.value_states[row])

    def gather(self, weights: Tensor, row: int) -> Tensor:
        """What the heads gather with these weights (head, query, key): (head, query, d_head)."""
        return product(weights, self.values(row))

    def per_head(self, states: Tensor) -> Tensor:
        """Under grouped-query attention, neighbouring heads share a key and value head."""
        states, group = states.detach().float(), self.heads // len(states)
        return states.repeat_interleave(group, dim=0) if group > 1 else states
