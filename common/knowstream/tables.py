"""A per-case table that experiments add to.

A cell is a dict of the column values that name one measurement on a case, such as
`{"edge": "key>query", "control": False}`. For each case, a cell is measured, skipped or to do.
"""

from __future__ import annotations

import json
from typing import Any

import pandas as pd

from knowstream.data.cases import KEY_COLUMNS
from knowstream.errors import UserError
from knowstream.results.run import Run
from knowstream.results.storage import write_parquet

Key = tuple[str, str, str]
Cell = dict[str, Any]


class Table:
    def __init__(self, run: Run, name: str, columns: list[str], overwrite: bool) -> None:
        """`columns` are those of the cells. With `overwrite`, an unreadable file counts as none."""
        self.run, self.name = run, name
        self.columns = [*KEY_COLUMNS, *columns]
        try:
            self.stored = run.table(name)
        except UserError:
            if not overwrite:
                raise
            self.stored = pd.DataFrame()
        skipped = run.read(run.skipped_file(name))
        self.skips = {
            (r.id, r.condition, r.variant, r.cell): r.reason for r in skipped.itertuples()
        }
        self.measured: set[tuple] = set(self.names(self.stored))
        self.new: list[dict[str, Any]] = []

    def names(self, rows: pd.DataFrame) -> list[tuple]:
        return list(rows[self.columns].itertuples(index=False, name=None)) if len(rows) else []

    def has(self, key: Key, cell: Cell) -> bool:
        return (*key, *cell.values()) in self.measured

    def reason(self, key: Key, cell: Cell) -> str | None:
        return None if self.has(key, cell) else self.skips.get((*key, json.dumps(cell)))

    def skip(self, key: Key, cell: Cell, reason: str) -> None:
        self.skips[(*key, json.dumps(cell))] = reason

    def add(self, rows: list[dict[str, Any]]) -> None:
        self.new += rows
        self.measured.update(tuple(row[column] for column in self.columns) for row in rows)

    def save(self) -> None:
        """New rows take the place of old rows of the same case and cell."""
        if self.new:
            new = pd.DataFrame(self.new)
            # A measure that no row has, such as F1 without answers, is still a column of numbers.
            new = new.astype({name: float for name in new if new[name].isna().all()})
            replaced = set(self.names(new))
            kept = [name not in replaced for name in self.names(self.stored)]
            rows = pd.concat([self.stored[kept], new]) if any(kept) else new
            self.stored = rows.sort_values(KEY_COLUMNS, kind="stable", ignore_index=True)
            write_parquet(self.run.path / f"{self.name}.parquet", self.stored)
            self.new = []
        skips = [(*name, reason) for name, reason in self.skips.items()]
        skipped = pd.DataFrame(skips, columns=[*KEY_COLUMNS, "cell", "reason"])
        write_parquet(self.run.skipped_file(self.name), skipped)
