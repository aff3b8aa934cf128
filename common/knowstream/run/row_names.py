"""Which cells of a table have been measured on which cases."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableSet
from typing import Any

from knowstream.cases.case import KEY_COLUMNS

SPLIT = len(KEY_COLUMNS)


class RowNames(MutableSet):
    """A set of tuples, each a case's key followed by a cell's values. A large table has millions,
    so each case is held once, with a number that has one bit for each cell."""

    def __init__(self) -> None:
        self.bits: dict[tuple, int] = {}  # by cell
        self.cases: dict[tuple, int] = {}

    def __contains__(self, name: Any) -> bool:
        return bool(self.cases.get(name[:SPLIT], 0) & self.bits.get(name[SPLIT:], 0))

    def __iter__(self) -> Iterator[tuple]:
        return (key + cell for key in self.cases for cell in self.bits if key + cell in self)

    def __len__(self) -> int:
        return sum(bits.bit_count() for bits in self.cases.values())

    def add(self, name: tuple) -> None:
        bit = self.bits.setdefault(name[SPLIT:], 1 << len(self.bits))
        self.cases[name[:SPLIT]] = self.cases.get(name[:SPLIT], 0) | bit

    def discard(self, name: tuple) -> None:
        if name in self:
            self.cases[name[:SPLIT]] ^= self.bits[name[SPLIT:]]

    def update(self, names: Iterable[tuple]) -> None:
        for name in names:
            self.add(name)
