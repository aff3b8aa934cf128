"""Passes that need no key-value cache, which a server may keep to itself. Travels to the server.

Sequences that begin alike lie in one row, where their common tokens stand once. A mask lets each
token see only its own sequence, so the row is a tree:

    instruction | case 1 | branch | branch | case 2 | branch | branch
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from knowstream.model.fork import with_windows
from knowstream.model.past import NoPast

if TYPE_CHECKING:
    from knowstream.model.traced import Model

ROOM = 1024  # tokens in a tree beside its first sequence; its mask grows with their square
Strand = tuple[list[int], int]  # a whole sequence, and how many of its tokens it may share


class Tree:
    """One row for `Model.trace`. As with a `Fork`, its trace has to go through `Model.walk`."""

    def __init__(self, model: Model, strands: list[Strand]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        shared: dict[tuple[int, int], int] = {}  # a token's column, by its parent's and its id
        self.keys: list[list[int]] = []  # the column of each position of each strand
        firsts = []  # each strand's first position that no earlier strand has
        for ids, start in strands:
            keys = [-1]
            for token in ids[:start]:
                if (keys[-1], token) not in shared:
                    break
                keys.append(shared[keys[-1], token])
            firsts.append(len(keys) - 1)
            for position in range(firsts[-1], len(ids)):
                if position < start:
                    shared[keys[-1], ids[position]] = len(tokens)
                keys.append(len(tokens))
                tokens.append(ids[position])
                positions.append(position)
            self.keys.append(keys[1:])

        visible = torch.zeros(1, len(tokens), len(tokens), dtype=torch.bool)
        for keys, first in zip(self.keys, firsts, strict=True):
            columns = torch.tensor(keys)
            visible[0, columns[first:, None], columns] = columns <= columns[first:, None]
        self.past, self.shared = NoPast(1), [*shared.values()]
        self.ids, self.positions = torch.tensor([tokens]), torch.tensor([positions])
        self.ends = [(0, keys[-1] + 1) for keys in self.keys]
        self.mask, self.beyond = with_windows(model, visible, self.positions, self.positions)

    def inputs(self) -> dict[str, Any]:
        return {
            "input_ids": self.ids,
            "position_ids": self.positions,
            "attention_mask": self.mask,
            "use_cache": False,
        }


def in_trees(strands: list[Strand], room: int, copies: int = 1) -> list[range]:
    """The strands' indices, by tree. A tree holds its first strand and about `room` more tokens.
    What a strand does not share counts `copies` times."""
    firsts, used = [0], 0
    for index in range(1, len(strands)):
        (before, its_start), (ids, start) = strands[index - 1], strands[index]
        both = min(start, its_start)
        common = next((n for n in range(both) if before[n] != ids[n]), both)
        used += start - common + copies * (len(ids) - start)
        if used > room:
            firsts.append(index)
            used = 0
    return [range(a, b) for a, b in zip(firsts, [*firsts[1:], len(strands)], strict=True)]
