"""Tokens that the model has read already, and the tokens of the next trace. Travels to the server.

Every row of a batch lies in one piece, so that causal masks and sliding windows need no help:

    padding | past tokens | traced tokens | padding
    ------- keys -----------------------------------
                          | ------ queries ---------
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from knowstream.model.attention import upload

Layers = list[tuple[Tensor, Tensor]]


def taken(layers: Layers, rows: Tensor, slots: Tensor) -> Layers:
    """Keys and values at `slots` (row, key) of these rows, copied a whole vector at a time."""

    indices: dict[tuple, Tensor] = {}  # all layers on one device use the same

    def take(states: Tensor) -> Tensor:
        _, heads, keys, size = states.shape
        if (kind := (heads, keys, states.device)) not in indices:
            starts = (rows[:, None, None] * heads + torch.arange(heads)[:, None]) * keys
            indices[kind] = upload(starts + slots[:, None], states.device)
        flat = states.reshape(-1, size).index_select(0, indices[kind].flatten())
        return flat.view(*indices[kind].shape, size)

    return [(take(keys), take(values)) for keys, values in layers]


def without_last(sequences: list[list[int]], count: int) -> list[list[int]]:
    return [ids[: len(ids) - count] for ids in sequences]


def joined(pasts: list[Past], rows: list[list[int]]) -> Past:
    """One past, in which each of these takes the given rows."""
    lengths = [0] * sum(map(len, rows))
    for past, at in zip(pasts, rows, strict=True):
        for row, length in zip(at, past.lengths, strict=True):
            lengths[row] = length
    width, filled = max(lengths), [(p, at) for p, at in zip(pasts, rows, strict=True) if p.width]

    places: dict[tuple, Tensor] = {}

    def join(layer: int, part: int) -> Tensor:
        like = filled[0][0].layers[layer][part]
        whole = like.new_zeros(len(lengths), like.shape[1], width, like.shape[3])
        for index, (past, at) in enumerate(filled):
            if (index, like.device) not in places:
                places[index, like.device] = upload(torch.tensor(at), like.device)
            whole[places[index, like.device], :, width - past.width :] = past.layers[layer][part]
        return whole

    return Past([(join(i, 0), join(i, 1)) for i in range(len(filled[0][0].layers))], lengths)


class Past:
    """The keys and values of each row's first `lengths[row]` tokens."""

    def __init__(self, layers: Layers, lengths: list[int]) -> None:
        self.layers = layers  # per layer, two of (batch, kv head, key, d_head), padded on the left
        self.lengths = lengths
        self.width = max(lengths)

    def rows(self, rows: list[int]) -> Past:
        """The past of these rows, in this order. One row that is repeated is not copied."""
        if rows == list(range(len(self.lengths))):
            return self
        lengths = [self.lengths[row] for row in rows]
        start = self.width - max(lengths)
        one = slice(rows[0], rows[0] + 1) if len(set(rows)) == 1 else None
        devices = {keys.device for keys, _ in self.layers}
        indices = {device: one or upload(torch.tensor(rows), device) for device in devices}

        def take(states: Tensor) -> Tensor:
            return states[indices[states.device], :, start:].expand(len(rows), -1, -1, -1)

        return Past([(take(keys), take(values)) for keys, values in self.layers], lengths)

    def beside(self, other: Past) -> Past:
        """These rows, and then the other's."""
        rows = [*range(len(self.lengths) + len(other.lengths))]
        return joined([self, other], [rows[: len(self.lengths)], rows[len(self.lengths) :]])

    def without_last(self, count: int) -> Past:
        """The past before each row's last tokens. Nothing is copied."""
        width = self.width - count
        layers = [(keys[:, :, :width], values[:, :, :width]) for keys, values in self.layers]
        return Past(layers, [length - count for length in self.lengths])

    def gathered(self, rows: list[int], slots: list[list[int]]) -> Past:
        """These keys of these rows. The padding is on the right, and for the caller to mask."""
        width = max(map(len, slots))
        index = torch.tensor([row + [0] * (width - len(row)) for row in slots], dtype=torch.long)
        layers = taken(self.layers, torch.tensor(rows), index)
        return Past(layers, [width] * len(rows))

    def then(self, sequences: list[list[int]]) -> Continuation:
        """A batch of what is left of these whole sequences, which begin with this past."""
        return Continuation(self, [ids[n:] for ids, n in zip(sequences, self.lengths, strict=True)])

    def then_filled(self, cache: Any, added: int) -> Past:
        """The past in a cache of this one, to each row of which `added` tokens were written."""
        layers = [(layer.keys, layer.values) for layer in cache.layers]
        return Past(layers, [length + added for length in self.lengths])

    def cache(self) -> Any:
        """A new transformers cache over the same tensors. Running the model leaves them alone."""
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(self.layers if self.width else []):
            cache.update(keys[:, :, :0], values[:, :, :0], layer)
            cache.layers[layer].keys, cache.layers[layer].values = keys, values
        return cache


class Continuation:
    """The tokens of one trace. Positions count from the start of a row's whole sequence."""

    def __init__(self, past: Past, rows: list[list[int]]) -> None:
        self.past = past
        self.lengths = [len(ids) for ids in rows]
        self.width = max(self.lengths)
        self.ids = torch.tensor([ids + [0] * (self.width - len(ids)) for ids in rows])
        before, steps = torch.tensor(past.lengths)[:, None], torch.arange(self.width)
        self.real = steps < torch.tensor(self.lengths)[:, None]  # (batch, query)
        self.positions = (before + steps) * self.real
        self.mask = (torch.arange(past.width + self.width) >= past.width - before).long()
        self.ends = list(enumerate(self.lengths))  # each sequence's row, and where it ends there
        self.followed = False  # by another piece of its sequence, which `Model.keep` gives:
        self.after: Past | None = None
        self.beyond: dict[int, Tensor] = {}  # the model applies sliding windows itself; see `Fork`

    def inputs(self) -> dict[str, Any]:
        return {
            "input_ids": self.ids,
            "position_ids": self.positions,
            "attention_mask": self.mask,
            "past_key_values": self.past.cache(),
            "use_cache": True,
        }

    def absorbed(self, cache: Any) -> Past:
        """The past after this batch, from the cache that its trace filled."""
        lengths = [a + b for a, b in zip(self.past.lengths, self.lengths, strict=True)]
        layers = [(layer.keys, layer.values) for layer in cache.layers]
        if min(self.lengths) < self.width:  # move each row's right padding to its left
            ends = self.past.width + torch.tensor(self.lengths)[:, None]
            index = (ends + torch.arange(-max(lengths), 0)).clamp(min=0)
            layers = taken(layers, torch.arange(len(lengths)), index)
        return Past(layers, lengths)


class NoPast(Past):
    """Nothing has been read, and nothing will be kept."""

    def __init__(self, rows: int) -> None:
        Past.__init__(self, [], [0] * rows)  # super() fails in code that was sent to a server

    def rows(self, rows: list[int]) -> Past:
        return NoPast(len(rows))

    def then(self, sequences: list[list[int]]) -> Continuation:
        return WholeRows(self, sequences)


class WholeRows(Continuation):
    """One whole sequence in each row. The padding comes last, so no mask is needed."""

    def inputs(self) -> dict[str, Any]:
        return {"input_ids": self.ids, "use_cache": False}
