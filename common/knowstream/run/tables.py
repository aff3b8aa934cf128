"""A per-case table that experiments add to.

A cell is a dict of the column values that name an experiment, such as
`{"edge": "key>query", "control": False}`. For each case, a cell is measured, skipped or to do.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from knowstream.cases.case import KEY_COLUMNS, Case
from knowstream.data import chunk_files
from knowstream.data.chunk_files import joint_schema, read_chunks, write_chunks
from knowstream.data.compact import alike
from knowstream.data.storage import write_parquet
from knowstream.errors import UserError, warn
from knowstream.run.fingerprint import version
from knowstream.run.folder import Run
from knowstream.run.parts import Parts, read_about
from knowstream.run.row_names import RowNames

Key = tuple[str, str, str]
Cell = dict[str, Any]
CHUNKS_SORTED_AT_ONCE = 3  # how many chunks' worth of new rows are held in memory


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
        self.file = run.path / f"{name}.parquet"
        self.code = dict([code] if code else [])
        self.parts = Parts(run, f"{name}-{attempt}" if attempt else name)
        self.new: list[dict[str, Any]] = []
        self.new_skips: dict[tuple, str] = {}
        self.refresh()

    def refresh(self) -> None:
        """Take in what other commands have measured. Only the names of rows are held."""
        self.measured, abouts = RowNames(), []
        with self.run.locked():
            is_stored = not self.attempt and self.has_file()
            for rows in self.run.chunks(self.name, self.columns) if is_stored else ():
                self.measured.update(self.names(rows.drop_duplicates()))
            for rows, about in self.parts.each(self.columns, compact=True):
                self.measured.update(self.names(rows.drop_duplicates()))
                abouts.append(about)
            self.skips = {} if self.attempt else self.stored_skips()
            if not self.attempt:
                self.refuse_other_code(abouts)
        self.skips.update(skips_of(abouts))

    def has_file(self) -> bool:
        """With `overwrite`, the file is read through to see that it is whole."""
        try:
            for _ in self.run.chunks(self.name) if self.overwrite else ():
                pass
        except UserError:
            return False
        return self.file.exists()

    def stored_code(self) -> dict[str, str]:
        """The fingerprint of each method."""
        return self.run.skips(self.name)[1].get("code", {}) | read_about(self.file).get("code", {})

    def is_other(self, code: dict[str, str]) -> bool:
        return any(version(code.get(m, ours)) != version(ours) for m, ours in self.code.items())

    def refuse_other_code(self, abouts: list[dict[str, Any]]) -> None:
        if any(map(self.is_other, [self.stored_code(), *(a.get("code", {}) for a in abouts)])):
            raise other_code(self.file)

    def stored_skips(self) -> dict[tuple, str]:
        skipped, _ = self.run.skips(self.name)
        rows = skipped.reindex(columns=[*KEY_COLUMNS, "cell", "reason"]).itertuples(index=False)
        return {tuple(map(sys.intern, name)): sys.intern(reason) for *name, reason in rows}

    def names(self, rows: pd.DataFrame) -> list[tuple]:
        return list(rows.reindex(columns=self.columns).itertuples(index=False, name=None))

    def label(self, cell: Cell) -> str:
        """How a skip names its cell."""
        return json.dumps(cell)

    def has(self, key: Key, cell: Cell) -> bool:
        return (*key, *cell.values()) in self.measured

    def reason(self, key: Key, cell: Cell) -> str | None:
        return None if self.has(key, cell) else self.skips.get((*key, self.label(cell)))

    def skip(self, key: Key, cell: Cell, reason: str) -> None:
        self.skips[(*key, self.label(cell))] = self.new_skips[(*key, self.label(cell))] = reason

    def add(self, rows: list[dict[str, Any]]) -> None:
        self.new += rows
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
        cells = rows.groupby(self.columns, dropna=False, observed=True)
        newest = cells._part.transform("max")
        order = rows.loc[rows.pop("_part") == newest, KEY_COLUMNS]
        return rows.take(order.sort_values(KEY_COLUMNS, kind="stable").index)

    def save(self) -> None:
        """Merge the parts into the table. Of rows with the same case and cell, the newest stay."""
        self.flush()
        with self.run.locked():
            new, abouts = self.sorted_parts()
            if not abouts:
                return
            stored = [self.file] if self.has_file() else []
            code, stored_skips, skips = self.stored_code(), self.stored_skips(), skips_of(abouts)
            is_outdated = bool(self.attempt) and self.has_other_code()
            if not self.attempt:
                self.refuse_other_code(abouts)
            elif is_outdated:
                stored_skips = self.skips_of_other_methods(stored_skips)
                if stored:
                    self.keep_copy_of_lost_rows()
            for about in abouts:
                code |= about.get("code", {})
            listed = [(*name, why) for name, why in {**stored_skips, **skips}.items()]
            skipped = pd.DataFrame(listed, columns=[*KEY_COLUMNS, "cell", "reason"])
            # The table comes last: until it is there, a kill leaves it under its old fingerprint.
            write_parquet(self.run.skipped_file(self.name), skipped, {"code": code})

            def kept(rows: pd.DataFrame) -> pd.DataFrame:
                rows = rows[~self.is_of_method(rows)] if is_outdated else rows
                return self.without_skipped(rows, skips) if self.attempt and skips else rows

            if files := stored + new:
                rows = self.merged_chunks(files, kept)
                if not write_chunks(self.file, rows, joint_schema(files), {"code": code}):
                    self.run.discard(self.file.name)
            elif self.attempt:
                self.run.discard(self.file.name)
            self.run.note(self.file)
            if not self.attempt:  # those stay until their command has finished
                self.parts.clear()

    def sorted_parts(self) -> tuple[list[Path], list[dict[str, Any]]]:
        """The parts' rows in a few sorted files, the oldest first; and what each part says about
        itself. The files lie among the parts, and go when those are cleared."""
        files: list[Path] = []
        waiting: list[pd.DataFrame] = []
        abouts = []

        def write_waiting() -> None:
            files.append(self.parts.folder / f"sorted-{len(files)}.parquet")
            write_parquet(files[-1], self.merged(waiting))

        for rows, about in self.parts.each(compact=True):
            abouts.append(about)
            waiting += [rows] if len(rows) else []
            if sum(map(len, waiting)) >= CHUNKS_SORTED_AT_ONCE * chunk_files.ROWS_PER_CHUNK:
                write_waiting()
        if waiting:
            write_waiting()
        return files, abouts

    def merged_chunks(self, files: list[Path], kept: Callable) -> Iterator[pd.DataFrame]:
        """The files' rows, merged. Of the table's stored rows, only `kept(rows)` are taken."""
        for tables in read_chunks(files):
            if files[0] == self.file and len(tables[0]):
                tables[0] = kept(tables[0])
            if tables := [rows for rows in tables if len(rows)]:
                yield self.merged(tables) if len(tables) > 1 else tables[0]

    def without_skipped(self, rows: pd.DataFrame, skips: dict[tuple, str]) -> pd.DataFrame:
        """For --overwrite, in which a skip replaces a row too."""
        names = rows[self.columns]
        numbers = names.groupby(self.columns, dropna=False, observed=True).ngroup()
        firsts = numbers.drop_duplicates()
        cells = names.loc[firsts.index].to_dict("records")
        gone = [(*map(cell.pop, KEY_COLUMNS), self.label(cell)) in skips for cell in cells]
        return rows.drop(numbers.index[numbers.isin(firsts[gone])])

    def has_other_code(self) -> bool:
        """For --overwrite: whether this method's code has changed. Parts of other code go now."""
        for file in Parts(self.run, self.name).files():
            if self.is_other(read_about(file).get("code", {})):
                file.unlink()
        return self.is_other(self.stored_code())

    def is_of_method(self, rows: pd.DataFrame) -> pd.Series:
        (method,) = self.code
        return rows.method == method if method and "method" in rows else pd.Series(True, rows.index)

    def skips_of_other_methods(self, skips: dict[tuple, str]) -> dict[tuple, str]:
        return {
            name: why
            for name, why in skips.items()
            if json.loads(name[-1]).get("method", "") not in self.code
        }

    def keep_copy_of_lost_rows(self) -> None:
        """Copy the old code's rows aside, unless all of them have been measured again."""

        def is_replaced(rows: pd.DataFrame) -> bool:
            if not set(self.columns) <= set(rows):
                return False
            return all(n in self.measured for n in self.names(rows[self.columns].drop_duplicates()))

        old = self.run.chunks(self.name).map(lambda rows: rows[self.is_of_method(rows)])
        if all(map(is_replaced, old)):
            return
        (method,) = self.code
        old_code = self.stored_code().get(method, "old")
        copy = self.run.state / "replaced" / f"{self.name}-{old_code}.parquet"
        write_chunks(copy, old, joint_schema([self.file]), {})
        warn(
            f"{self.file.name} loses rows of the old code that were not measured again. "
            f"They are in {copy}."
        )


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


def skips_of(abouts: list[dict[str, Any]]) -> dict[tuple, str]:
    return {tuple(name): reason for about in abouts for *name, reason in about["skips"]}
