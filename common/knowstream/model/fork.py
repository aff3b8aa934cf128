"""Many variants of a sequence's end in one forward pass. Travels to the server.

An intervention at position p changes nothing before p. So each variant is a branch: a copy of the
tokens from p on, which attends to the past before p and to itself. Branches lie end to end in the
rows of a batch, and a mask keeps them apart:

    keys of the past | branch | branch | branch | padding
"""

from __future__ import annotations

from itertools import groupby
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from knowstream.model.past import Past
    from knowstream.model.traced import Model

WIDEST = 128  # tokens in a row, unless one branch is longer
# What costs as much as one more token in a row, as measured on a CPU:
KEYS_PER_TOKEN = 100  # handing the row so many keys
EDGES_PER_TOKEN = 1200  # and so many pairs of a query and a key, masked or not


class Branch:
    """The end of the sequence `ids`. The tokens before it lie in the slots `seen` of a past's row.

    `about` is for the caller, to tell its branches apart.
    """

    def __init__(self, row: int, seen: list[int], ids: list[int], about: Any = None) -> None:
        self.row, self.seen, self.ids, self.about = row, seen, ids, about
        self.start, self.length = len(seen), len(ids) - len(seen)


def branch(past: Past, row: int, ids: list[int], start: int, about: Any = None) -> Branch:
    """A branch of the sequence that a row of `past` begins, from position `start` on."""
    padding = past.width - past.lengths[row]
    return Branch(row, list(range(padding, padding + start)), ids, about)


def in_rows(branches: list[Branch]) -> list[list[Branch]]:
    """The cheapest way to lay the branches end to end, in order. A row continues one past row."""
    groups = [list(group) for _, group in groupby(branches, lambda part: part.row)]
    longest = max(part.length for part in branches)

    def laid(width: int) -> list[list[Branch]]:
        rows: list[list[Branch]] = []
        for group in groups:
            room = 0
            for part in group:
                if part.length > room:
                    rows.append([])
                    room = width
                rows[-1].append(part)
                room -= part.length
        return rows

    def cost(width: int) -> float:
        rows = laid(width)
        keys = width + len(slots(max(rows, key=len)))
        return len(rows) * (1 + width + keys / KEYS_PER_TOKEN + width * keys / EDGES_PER_TOKEN)

    return laid(min(range(longest, max(longest, WIDEST) + 1), key=cost))


def within(rows: list[list[Branch]], budget: int) -> list[list[list[Branch]]]:
    """The rows in even groups, each of which has about `budget` keys at most."""
    keys = max(len(slots(row)) + sum(part.length for part in row) for row in rows)
    groups = -(-len(rows) // max(budget // keys, 1))
    return [rows[len(rows) * i // groups : len(rows) * (i + 1) // groups] for i in range(groups)]


def slots(row: list[Branch]) -> list[int]:
    return sorted({slot for part in row for slot in part.seen})


def with_windows(
    model: Model, visible: Tensor, queries: Tensor, keys: Tensor
) -> tuple[Tensor, dict[int, Tensor]]:
    """The mask for `visible` (row, query, key), and the edges beyond each size of sliding window.
    `queries` and `keys` are positions.

    transformers takes such a mask as it is, so a sliding window has to be in it. Where only some
    layers have one, `Model.walk` cuts what lies beyond it.
    """
    import torch

    beyond = {
        window: queries[:, :, None] - window >= keys[:, None]
        for window in set(model.windows)
        if window and window <= keys.max()
    }
    if beyond and len(set(model.windows)) == 1:
        visible = visible & ~beyond.popitem()[1]
    return (torch.where(visible, 0.0, -torch.inf) if model.eager else visible)[:, None], beyond


class Fork:
    """A batch of branches, for `Model.trace`. Its trace must go through the layers with
    `Model.walk` or a `Sweep`. Positions count from the start of a sequence."""

    def __init__(self, model: Model, past: Past, rows: list[list[Branch]]) -> None:
        import torch

        taken = [slots(row) for row in rows]
        before = max(map(len, taken))
        self.width = max(sum(part.length for part in row) for row in rows)
        self.past = past.gathered([row[0].row for row in rows], taken)
        self.ids = torch.zeros(len(rows), self.width, dtype=torch.long)
        at = torch.zeros(len(rows), before + self.width, dtype=torch.long)  # each key's position
        itself = torch.arange(before + self.width) == before + torch.arange(self.width)[:, None]
        visible = itself.repeat(len(rows), 1, 1)  # padding attends to itself
        self.ends: list[tuple[int, int]] = []  # each branch's row, and where it ends there
        self.keys: list[list[int]] = []  # and the key of each of its positions
        for index, row in enumerate(rows):
            moved, end = {slot: key for key, slot in enumerate(taken[index])}, 0
            for part in row:
                first, end = end, end + part.length
                keys = [moved[slot] for slot in part.seen] + [*range(before + first, before + end)]
                positions = torch.arange(len(keys))
                self.ids[index, first:end] = torch.tensor(part.ids[part.start :])
                at[index, keys] = positions
                visible[index, first:end, keys] = positions <= positions[part.start :, None]
                self.ends.append((index, end))
                self.keys.append(keys)
        self.positions = at[:, before:]
        self.mask, self.beyond = with_windows(model, visible, self.positions, at)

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
        return self.past.then_filled(cache, self.width)
