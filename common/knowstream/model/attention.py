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


def cut(module: Any, eager: bool, edges: Tensor) -> None:
    """Put minus infinity on `edges` before the softmax. They are (batch, query, key) for all
    heads, or (batch, head, query, key)."""
    edges = edges[:, None] if edges.ndim == 3 else edges
    if eager:
        softmax = operation(inside(module), "softmax")
        scores = softmax.input
        sinks = scores.shape[-1] - edges.shape[-1]  # gpt-oss adds a column that is no token's
        edges = torch.nn.functional.pad(edges, (0, sinks))
        softmax.input = scores.masked_fill(edges.to(scores.device), -torch.inf)
        return
    kernel = operation(inside(module), "scaled_dot_product_attention")
    (queries, keys, values), options = kernel.inputs
    mask = visible(options, queries, keys, slice(None))
    mask = torch.where(edges.to(mask.device), mask.is_floating_point() and -torch.inf, mask)
    kernel.inputs = (queries, keys, values), {**options, "attn_mask": mask, "is_causal": False}


def scale_scores(module: Any, eager: bool, edges: Tensor, factor: float | Tensor) -> None:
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
    kernel = operation(inside(module), "scaled_dot_product_attention")
    (queries, keys, values), options = kernel.inputs
    scores = grouped_product(queries, keys.mT) * (options["scale"] or keys.shape[3] ** -0.5)
    added = scores * (torch.as_tensor(factor).to(scores) - 1) * edges.to(scores.device)
    mask = masked(added, visible(options, queries, keys, slice(None))).to(queries.dtype)
    kernel.inputs = (queries, keys, values), {**options, "attn_mask": mask, "is_causal": False}


def masked(scores: Tensor, mask: Tensor) -> Tensor:
    """Changes the scores in place. A mask says which may stay, or holds numbers to add."""
    return scores.add_(mask) if mask.is_floating_point() else scores.masked_fill_(~mask, -torch.inf)


def cut_in_mask(module: Any, edges: Tensor) -> None:
    """The same as `cut`, for a pass that was given a whole mask. Only the layer's input then
    crosses a sandbox's socket, which is a third of its queries, keys and values."""
    edges = edges[:, None] if edges.ndim == 3 else edges
    arguments, options = module.inputs
    mask = options["attention_mask"]
    mask = torch.where(edges.to(mask.device), mask.is_floating_point() and -torch.inf, mask)
    module.inputs = arguments, {**options, "attention_mask": mask}


def visible(options: dict[str, Any], queries: Tensor, keys: Tensor, rows: Any) -> Tensor:
    """The kernel's mask, (batch, 1 or head, query, key). It has none where causality will do."""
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
        rows, _, width, _ = (self.probabilities if self.eager else self.queries).shape
        alone = copy.copy(self)
        if self.eager:
            alone.probabilities = self.probabilities[row, None]
        else:
            alone.queries, alone.keys = self.queries[row, None], self.keys[row, None]
            if (mask := self.options["attn_mask"]) is not None:
                mask = mask.expand(rows, -1, -1, -1)[row, None]
                alone.options = {**self.options, "attn_mask": mask}
        return alone.weights_of(torch.arange(width)[None, queries])[0]

    def picked(self, states: Tensor, queries: Tensor) -> Tensor:
        """From (row, head, query, ...), the queries that `queries` (row, query) names."""
        index = queries.to(states.device)[:, None, :, None]
        return states.detach().take_along_dim(index, 2)

    def weights_of(self, queries: Tensor) -> Tensor:
        """A[row, head, query, key] for some queries of every row, in float32."""
        if self.eager:
            return self.picked(self.probabilities, queries).float()
        scores = grouped_product(self.picked(self.queries, queries), self.keys.detach().mT)
        scores *= self.options["scale"] or self.keys.shape[3] ** -0.5
        if (mask := self.options["attn_mask"]) is not None:
            allowed = self.picked(mask.to(scores.device), queries)
        else:
            keys = torch.arange(self.keys.shape[2], device=scores.device)
            before = len(keys) - self.queries.shape[2]
            allowed = keys <= before + queries.to(scores.device)[:, None, :, None]
        return masked(scores, allowed).softmax(-1)

    def remove(self, edges: Tensor) -> None:
        """Set the weights on `edges`, booleans (row, head, query, key), to zero after the softmax.
        The other weights stay as they are."""
        gathered = self.output.to(torch.float32, copy=True)
        rows, _, width, _ = gathered.shape
        every = torch.arange(width, device=gathered.device).expand(rows, -1)
        for first in range(0, width, CHUNK):
            some = slice(first, first + CHUNK)
            weights = self.weights_of(every[:, some])
            removed = weights * edges[:, :, some].to(weights.device)
            lost = grouped_product(removed, self.value_states.detach())
            gathered[:, :, some] -= lost.to(gathered.device)
        self.output = gathered.to(self.value_states.dtype)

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
