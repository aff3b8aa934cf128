"""A per-case table that experiments add to.

A cell is a dict of the column values that name one measurement on a case, such as
`{"edge": "key>query", "control": False}`. For each case, a cell is measured, skipped or to do.
"""

from __future__ import annotations

import json
from typing import Any

import pandas as pd

from knowstream.cases.case import KEY_COLUMNS
from knowstream.data.compact import alike
from knowstream.data.storage import write_parquet
from knowstream.errors import UserError
from knowstream.run.folder import ADDED_COLUMNS, Run
from knowstream.run.parts import Parts

Key = tuple[str, str, str]
Cell = dict[str, Any]


class Table:
    def __init__(
        self, run: Run, name: str, columns: list[str], overwrite: bool, attempt: str = ""
    ) -> None:
        """`columns` are those of the cells. With `overwrite`, an unreadable file counts as none.

        An `attempt` names rows that are to replace the stored ones. Only they count as measured.
        """
        self.run, self.name, self.overwrite, self.attempt = run, name, overwrite, attempt
        self.columns = [*KEY_COLUMNS, *columns]
        self.usual = ADDED_COLUMNS.get(name, {})
        # A script that does not know a column measures at its usual value.
        self.implied = {column: v for column, v in self.usual.items() if column not in columns}
        self.parts = Parts(run, f"{name}-{attempt}" if attempt else name)
        self.new: list[dict[str, Any]] = []
        self.new_skips: dict[tuple, str] = {}
        self.refresh()

    def refresh(self) -> None:
        """Take in what other commands have measured. Only the names of rows are held."""
        columns = [*self.columns, *self.implied]
        with self.run.locked():
            found = self.parts.read(columns, compact=True)
            stored = [] if self.attempt else [self.read(columns, compact=True)]
            self.skips = {} if self.attempt else self.stored_skips()
        self.measured: set[tuple] = set()
        for rows in [*stored, *(rows for rows, _ in found)]:
            self.measured.update(self.names(self.own(rows).drop_duplicates()))
        self.skips.update(skips_in(found))

    def read(self, columns: list[str] | None = None, compact: bool = False) -> pd.DataFrame:
        try:
            return self.run.table(self.name, columns, compact)
        except UserError:
            if not self.overwrite:
                raise
            return pd.DataFrame()

    @property
    def stored(self) -> pd.DataFrame:
        return self.read()

    def stored_skips(self) -> dict[tuple, str]:
        skipped = self.run.read(self.run.skipped_file(self.name))
        return {(r.id, r.condition, r.variant, r.cell): r.reason for r in skipped.itertuples()}

    def own(self, rows: pd.DataFrame) -> pd.DataFrame:
        for column, value in self.implied.items() if len(rows) else ():
            rows = rows[rows[column] == value]
        return rows

    def names(self, rows: pd.DataFrame) -> list[tuple]:
        return list(rows[self.columns].itertuples(index=False, name=None)) if len(rows) else []

    def label(self, cell: Cell) -> str:
        """How a skip names its cell: as it did before a column was added, at its usual value."""
        return json.dumps({c: v for c, v in cell.items() if (c, v) not in self.usual.items()})

    def has(self, key: Key, cell: Cell) -> bool:
        return (*key, *cell.values()) in self.measured

    def reason(self, key: Key, cell: Cell) -> str | None:
        return None if self.has(key, cell) else self.skips.get((*key, self.label(cell)))

    def skip(self, key: Key, cell: Cell, reason: str) -> None:
        self.skips[(*key, self.label(cell))] = self.new_skips[(*key, self.label(cell))] = reason

    def add(self, rows: list[dict[str, Any]]) -> None:
        self.new += [{**row, **self.implied} for row in rows]
        self.measured.update(tuple(row[column] for column in self.columns) for row in rows)

    def flush(self) -> None:
        """Put what is new into a part. That takes no longer as the table grows."""
        if self.new or self.new_skips:
            rows = pd.DataFrame(self.new)
            # A measure that no row has, such as F1 without answers, is still a column of numbers.
            rows = rows.astype({name: float for name in rows if rows[name].isna().all()})
            self.parts.add(rows, {"skips": [[*name, why] for name, why in self.new_skips.items()]})
            self.new, self.new_skips = [], {}

    def merged(self, tables: list[pd.DataFrame]) -> pd.DataFrame:
        """Empties the list, whose oldest table comes first."""
        rows = pd.concat(
            [t.assign(_part=i) for i, t in enumerate(alike(tables))], ignore_index=True
        )
        tables.clear()
        newest = rows.groupby([*self.columns, *self.implied], dropna=False)._part.transform("max")
        order = rows.loc[rows.pop("_part") == newest, KEY_COLUMNS]
        return rows.take(order.sort_values(KEY_COLUMNS, kind="stable").index)

    def save(self) -> None:
        """Merge the parts into the table. Of rows with the same case and cell, the newest stay."""
        self.flush()
        with self.run.locked():
            if not (found := self.parts.read(compact=True)):
                return
            stored, skips = self.read(compact=True), skips_in(found)
            if self.attempt and skips and len(stored):  # a skip replaces a row too
                named = stored[self.columns].to_dict("records")
                gone = [(*map(n.pop, KEY_COLUMNS), self.label(n)) in skips for n in named]
                stored = stored.drop(self.own(stored[gone]).index)
            if tables := [rows for rows in (stored, *(rows for rows, _ in found)) if len(rows)]:
                del stored, found
                write_parquet(self.run.path / f"{self.name}.parquet", self.merged(tables))
            elif self.attempt:
                self.run.discard(f"{self.name}.parquet")
            listed = [(*name, why) for name, why in {**self.stored_skips(), **skips}.items()]
            skipped = pd.DataFrame(listed, columns=[*KEY_COLUMNS, "cell", "reason"])
            write_parquet(self.run.skipped_file(self.name), skipped)
            if not self.attempt:  # those stay until their command has finished
                self.parts.clear()


def skips_in(parts: list[tuple[pd.DataFrame, dict[str, Any]]]) -> dict[tuple, str]:
    return {tuple(name): reason for _, about in parts for *name, reason in about["skips"]}
