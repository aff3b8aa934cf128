"""A per-case table that experiments add to.

A cell is a dict of the column values that name an experiment, such as
`{"edge": "key>query", "control": False}`. For each case, a cell is measured, skipped or to do.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import pandas as pd

from knowstream.cases.case import KEY_COLUMNS, Case
from knowstream.data.compact import alike
from knowstream.data.storage import write_parquet
from knowstream.errors import UserError, warn
from knowstream.run.fingerprint import version
from knowstream.run.folder import ADDED_COLUMNS, Run
from knowstream.run.parts import Parts, read_about

Key = tuple[str, str, str]
Cell = dict[str, Any]


class Table:
    def __init__(
        self,
        run: Run,
        name: str,
        columns: list[str],
        overwrite: bool,
        attempt: str = "",
        code: tuple[str, str] | None = None,
    ) -> None:
        """`columns` are those of the cells. With `overwrite`, an unreadable file counts as none.

        An `attempt` names rows that are to replace the stored ones. Only they count as measured.
        `code` is the value of the column `method` (or "") for the rows to come, and the fingerprint
        of the code that measures them. Each method's rows all have one fingerprint.
        """
        self.run, self.name, self.overwrite, self.attempt = run, name, overwrite, attempt
        self.columns = [*KEY_COLUMNS, *columns]
        self.file, self.code = run.path / f"{name}.parquet", dict([code] if code else [])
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
            parts = self.parts.read(columns, compact=True)
            stored = [] if self.attempt else [self.read(columns, compact=True)]
            self.skips = {} if self.attempt else self.stored_skips()
            if not self.attempt:
                self.refuse_other_code(parts)
        self.measured: set[tuple] = set()
        for rows in [*stored, *(rows for rows, _ in parts)]:
            self.measured.update(self.names(self.usual_rows(rows).drop_duplicates()))
        self.skips.update(skips_in(parts))

    def stored_code(self) -> dict[str, str]:
        """The fingerprint of each method. A table of an older release has none."""
        return self.run.skips(self.name)[1].get("code", {}) | read_about(self.file).get("code", {})

    def has_unmarked_rows(self) -> bool:
        """Whether the code is no released one, and its method has rows without a fingerprint."""
        ((method, code),) = self.code.items()
        if not version(code) or method in self.stored_code() or not self.file.exists():
            return False
        return not method or bool((self.read(["method"], compact=True).method == method).any())

    def is_other(self, code: dict[str, str]) -> bool:
        return any(version(code.get(m, ours)) != version(ours) for m, ours in self.code.items())

    def refuse_other_code(self, parts: list[tuple[pd.DataFrame, dict[str, Any]]]) -> None:
        if any(map(self.is_other, [self.stored_code(), *(a.get("code", {}) for _, a in parts)])):
            raise other_code(self.file)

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
        skipped, _ = self.run.skips(self.name)
        return {(r.id, r.condition, r.variant, r.cell): r.reason for r in skipped.itertuples()}

    def usual_rows(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The rows that a script may take for its own, if it does not know all columns."""
        for column, value in self.implied.items() if len(rows) else ():
            rows = rows[rows[column] == value]
        return rows

    own = usual_rows  # its name in release 89b75f4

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
            skips = [[*name, why] for name, why in self.new_skips.items()]
            self.parts.add(rows, {"skips": skips, "code": self.code})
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
            if not (parts := self.parts.read(compact=True)):
                return
            stored, stored_skips = self.read(compact=True), self.stored_skips()
            code = self.stored_code()
            if self.attempt:
                stored, stored_skips = self.without_other_code(stored, stored_skips)
            else:
                self.refuse_other_code(parts)
            for _, about in parts:
                code |= about.get("code", {})
            skips = skips_in(parts)
            if self.attempt and skips and len(stored):  # a skip replaces a row too
                named = stored[self.columns].to_dict("records")
                gone = [(*map(n.pop, KEY_COLUMNS), self.label(n)) in skips for n in named]
                stored = stored.drop(self.usual_rows(stored[gone]).index)
            listed = [(*name, why) for name, why in {**stored_skips, **skips}.items()]
            skipped = pd.DataFrame(listed, columns=[*KEY_COLUMNS, "cell", "reason"])
            # The table comes last: until it is there, a kill leaves it under its old fingerprint.
            write_parquet(self.run.skipped_file(self.name), skipped, {"code": code})
            if tables := [rows for rows in (stored, *(rows for rows, _ in parts)) if len(rows)]:
                del stored, parts
                write_parquet(self.file, self.merged(tables), {"code": code})
            elif self.attempt:
                self.run.discard(self.file.name)
            if not self.attempt:  # those stay until their command has finished
                self.parts.clear()

    def without_other_code(self, stored: pd.DataFrame, skips: dict) -> tuple[pd.DataFrame, dict]:
        """For --overwrite: what is left of the rows and skips if this method's code has changed."""
        for file in Parts(self.run, self.name).files():
            if self.is_other(read_about(file).get("code", {})):
                file.unlink()
        code = self.stored_code()
        # Rows without a fingerprint are taken for a released script's.
        comparable = self.code.keys() <= code.keys() or not any(map(version, self.code.values()))
        if comparable and not self.is_other(code):
            return stored, skips
        (method,) = self.code
        by_method = method and "method" in stored
        old = stored.method == method if by_method else pd.Series(True, stored.index)
        named = self.names(stored[old]) if set(self.columns) <= set(stored) else [()]
        if old.any() and not self.measured.issuperset(named):
            copy = self.run.state / "replaced" / f"{self.name}-{code.get(method, 'old')}.parquet"
            write_parquet(copy, stored[old])
            warn(
                f"{self.file.name} loses rows of the old code that were not measured again. "
                f"They are in {copy}."
            )
        kept = {
            name: why
            for name, why in skips.items()
            if json.loads(name[-1]).get("method", self.usual.get("method", "")) != method
        }
        return stored[~old], kept


@dataclass
class Request:
    """These cells of a table, on these cases."""

    table: str
    cases: list[Case]
    cells: list[Cell]

    def left(self, table: Table, case: Case) -> list[Cell]:
        return [c for c in self.cells if not (table.has(case.key, c) or table.reason(case.key, c))]

    def is_in(self, table: Table) -> bool:
        return not any(self.left(table, case) for case in self.cases)


def other_code(file: object) -> UserError:
    return UserError(
        f"{file} was measured by other code: the script was edited, or a method was corrected. "
        "Add --overwrite to replace all of that code's rows, or --as NAME to keep both versions."
    )


def skips_in(parts: list[tuple[pd.DataFrame, dict[str, Any]]]) -> dict[tuple, str]:
    return {tuple(name): reason for _, about in parts for *name, reason in about["skips"]}
