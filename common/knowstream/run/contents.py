"""What a table holds, without its numbers."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable

import pandas as pd

from knowstream.cases.case import KEY_COLUMNS
from knowstream.run.folder import Run
from knowstream.run.record import Cell, Record, Scopes, overlap

Key = tuple[str, str, str]
Skips = dict[tuple, str]  # the reason, by a case's key and a cell's label
KEY = len(KEY_COLUMNS)


class Contents:
    """Which cases and cells a table has rows for, and which it has skipped.

    A large table has millions, so each case is held once, with one bit for each cell.
    """

    def __init__(self, columns: list[str]) -> None:
        """`columns` are those of the cells."""
        self.columns = [*KEY_COLUMNS, *columns]
        self.bits: dict[tuple, int] = {}  # by a cell's values
        self.cases: dict[tuple, int] = {}
        self.skips: Skips = {}

    def add(self, names: Iterable[tuple]) -> None:
        """Each name is a case's key, followed by a cell's values."""
        for name in names:
            bit = self.bits.setdefault(name[KEY:], 1 << len(self.bits))
            self.cases[name[:KEY]] = self.cases.get(name[:KEY], 0) | bit

    def names_in(self, rows: pd.DataFrame) -> Iterable[tuple]:
        distinct = rows.reindex(columns=self.columns).drop_duplicates()
        return zip(*(distinct[column].tolist() for column in self.columns), strict=True)

    def add_stored(self, run: Run, table: str) -> None:
        for rows in run.stored(table, self.columns):
            self.add(self.names_in(rows))

    def has(self, key: Key, cell: Cell) -> bool:
        return bool(self.cases.get(key, 0) & self.bits.get(tuple(cell.values()), 0))

    def reason(self, key: Key, cell: Cell) -> str | None:
        return None if self.has(key, cell) else self.skips.get((*key, json.dumps(cell)))

    def count_done(self, keys: Iterable[Key], cell: Cell) -> int:
        return sum(self.has(key, cell) or bool(self.reason(key, cell)) for key in keys)

    def has_rows_in(self, scopes: Scopes) -> bool:
        cells = [dict(zip(self.columns[KEY:], values, strict=True)) for values in self.bits]
        if any(overlap(scope, cell) for scope in scopes.cells for cell in cells):
            return True
        return any(key[0] in scopes.ids for key in self.cases)


def stored_record_and_skips(run: Run, table: str) -> tuple[Record, Skips]:
    record, has_skips = run.ledger.record(table)
    if not has_skips:
        return record, {}
    rows = run.skips(table)[0].reindex(columns=[*KEY_COLUMNS, "cell", "reason"])
    skips = rows.itertuples(index=False)
    return record, {tuple(map(sys.intern, name)): sys.intern(why) for *name, why in skips}
