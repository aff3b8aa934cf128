"""The attention on many variants' edges, read for all of them at once. Travels to the server."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from knowstream.model.attention import CHUNK, Attention, grouped_product, upload


def totals(values: Tensor, owners: Tensor, count: int) -> Tensor:
    """`count` sums, in float32. `owners` says to which of them each value belongs."""
    sums = values.new_zeros(count, *values.shape[1:], dtype=torch.float32)
    return sums.index_add_(0, owners.to(values.device), values.float())


class EdgeList:
    """Every pair of a destination and a source, variant after variant.

    `ends` has a variant's row, its destinations as queries and its sources as keys. `heads` is
    booleans (layer, variant, head), if some variant is limited to certain heads.
    """

    def __init__(
        self,
        ends: list[tuple[int, Tensor, Tensor]],
        shape: torch.Size,
        before: int,
        heads: Tensor | None,
        device: torch.device,
    ) -> None:
        self.counts = [len(queries) * len(keys) for _, queries, keys in ends]
        owners = torch.arange(len(ends)).repeat_interleave(torch.tensor(self.counts))
        rows = torch.tensor([row for row, _, _ in ends])[owners]
        queries, keys = torch.cat([torch.cartesian_prod(q, k) for _, q, k in ends]).T
        # Attention is rebuilt only for queries that are a destination, a few of each row at a time.
        needed = torch.zeros(shape, dtype=torch.bool)
        needed[rows, queries] = True
        ordered = needed.logical_not().argsort(dim=1, stable=True)[:, : int(needed.sum(1).max())]
        ranks = (needed.cumsum(1) - 1)[rows, queries]
        self.chunks = []  # the queries (row, query), and then where the edges lie in their result
        for first in range(0, ordered.shape[1], CHUNK):
            edges = ((first <= ranks) & (ranks < first + CHUNK)).nonzero()[:, 0]
            places = edges, rows[edges], ranks[edges] - first, keys[edges]
            chunk = ordered[:, first : first + CHUNK], *places
            self.chunks.append([upload(part, device) for part in chunk])
        self.earlier = upload(keys < queries + before, device)
        self.owners, self.rows, self.keys = (upload(part, device) for part in (owners, rows, keys))
        self.heads = None if heads is None else upload(heads, device)


class EdgeWeights:
    """One layer's attention on those edges, in float32."""

    def __init__(self, attention: Attention, edges: EdgeList) -> None:
        self.attention, self.edges = attention, edges
        self.weights = self.on_edges(attention.weights_of)  # A[edge, head]
        if edges.heads is not None:
            self.weights *= edges.heads[attention.layer][edges.owners].to(self.weights.device)
        self.earlier = edges.earlier.to(self.weights.device)  # whether the source comes first

    def on_edges(self, matrix_of: Callable[[Tensor], Tensor]) -> Tensor:
        """(edge, head), from a function that gives (row, head, query, key) for some queries."""
        shape = len(self.edges.owners), self.attention.heads
        taken = self.attention.value_states.new_zeros(shape, dtype=torch.float32)
        for queries, edges, rows, ranks, keys in self.edges.chunks:
            taken[edges] = matrix_of(queries)[rows, :, ranks, keys].to(taken.device)
        return taken

    @property
    def values(self) -> Tensor:
        """The source's value, v[edge, head, d_head]."""
        values = self.attention.value_states.detach()[self.edges.rows, :, self.edges.keys].float()
        group = self.attention.heads // values.shape[1]
        return values[:, :, None].expand(-1, -1, group, -1).flatten(1, 2)

    def gradient(self, at_output: Tensor) -> Tensor:
        """dL/dA[edge, head], from the gradient at the attention's `output`. It is the gradient at
        what a head gathered for the destination, dotted with the source's value."""
        values, picked = self.attention.value_states.detach().mT, self.attention.picked
        return self.on_edges(lambda queries: grouped_product(picked(at_output, queries), values))

    def total(self, values: Tensor) -> Tensor:
        """From a value for each edge, each variant's sum: (variant, ...)."""
        return totals(values, self.edges.owners, len(self.edges.counts))

    def split(self, values: Tensor) -> tuple[Tensor, ...]:
        """The same values, as a tensor for each variant."""
        return values.split(self.edges.counts)
