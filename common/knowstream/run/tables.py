"""A per-case table that experiments add to.

A cell is a dict of the column values that name an experiment, such as
`{"edge": "key>query", "control": False}`. For each case, a cell is measured, skipped or to do.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from knowstream.cases.case import KEY_COLUMNS, Case
from knowstream.errors import UserError, warn
from knowstream.files.chunk_files import joint_schema, newest_rows, write_chunks, write_tables
from knowstream.files.chunks import Chunks
from knowstream.files.storage import read_parquet, write_parquet
from knowstream.run.fingerprint import version
from knowstream.run.folder import Run
from knowstream.run.parts import Parts, read_about

Key = tuple[str, str, str]
Cell = dict[str, Any]
KEY = len(KEY_COLUMNS)


class RowNames:
    """A set of tuples, each a case's key followed by a cell's values. A large table has millions,
    so each case is held once, with a number that has one bit for each cell."""

    def __init__(self) -> None:
        self.bits: dict[tuple, int] = {}  # by cell
        self.cases: dict[tuple, int] = {}

    def __contains__(self, name: tuple) -> bool:
        return bool(self.cases.get(name[:KEY], 0) & self.bits.get(name[KEY:], 0))

    def update(self, names: Iterable[tuple]) -> None:
        for name in names:
            bit = self.bits.setdefault(name[KEY:], 1 << len(self.bits))
            self.cases[name[:KEY]] = self.cases.get(name[:KEY], 0) | bit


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
        self.run = run
        self.name = name
        self.overwrite = overwrite
        self.attempt = attempt
        self.columns = [*KEY_COLUMNS, *columns]
        self.file = run.path / f"{name}.parquet"
        self.code = dict([code] if code else [])
        self.parts = Parts(run, f"{name}-{attempt}" if attempt else name)
        self.new: list[dict[str, Any]] = []
        self.new_skips: dict[tuple, str] = {}
        self.refresh()

    def refresh(self) -> None:
        """Take in what other commands have measured. Only the names of rows are held."""
        self.measured = RowNames()
        self.skips: dict[tuple, str] = {}
        abouts = []
        with self.run.locked():
            for _, rows, about in self.parts.each(self.columns):
                self.measured.update(self.names(rows))
                abouts.append(about)
            if not self.attempt:
                if self.has_file():
                    for rows in self.run.chunks(self.name, self.columns):
                        self.measured.update(self.names(rows))
                self.skips = self.stored_skips()
                self.refuse_other_code(abouts)
        self.skips.update(skips_of(abouts))

    def has_file(self) -> bool:
        """With `overwrite`, the file is read through to see that it is whole."""
        if self.overwrite:
            try:
                for _ in self.run.chunks(self.name):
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
        codes = [self.stored_code(), *(about.get("code", {}) for about in abouts)]
        if any(map(self.is_other, codes)):
            raise other_code(self.file)

    def stored_skips(self) -> dict[tuple, str]:
        skipped, _ = self.run.skips(self.name)
        rows = skipped.reindex(columns=[*KEY_COLUMNS, "cell", "reason"]).itertuples(index=False)
        return {tuple(map(sys.intern, name)): sys.intern(reason) for *name, reason in rows}

    def names(self, rows: pd.DataFrame) -> Iterable[tuple]:
        """Each case and cell that these rows have, once."""
        distinct = rows.reindex(columns=self.columns).drop_duplicates()
        return zip(*(distinct[column].tolist() for column in self.columns), strict=True)

    def label(self, cell: Cell) -> str:
        """How a skip names its cell."""
        return json.dumps(cell)

    def has(self, key: Key, cell: Cell) -> bool:
        return (*key, *cell.values()) in self.measured

    def reason(self, key: Key, cell: Cell) -> str | None:
        return None if self.has(key, cell) else self.skips.get((*key, self.label(cell)))

    def skip(self, key: Key, cell: Cell, reason: str) -> None:
        name = (*key, self.label(cell))
        self.skips[name] = reason
        self.new_skips[name] = reason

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
            self.new = []
            self.new_skips = {}

    def save(self) -> None:
        """Merge the parts into the table. Of rows with the same case and cell, the newest stay."""
        self.flush()
        with self.run.locked():
            new = []
            abouts = []
            for file, rows, about in self.parts.each():
                abouts.append(about)
                if len(rows):
                    new.append(file)
            if not abouts:
                return
            if not self.attempt:
                self.refuse_other_code(abouts)
            stored = self.run.chunks(self.name) if self.has_file() else None
            stored_skips = self.stored_skips()
            skips = skips_of(abouts)
            if self.attempt and self.has_other_code():
                stored_skips = self.skips_of_other_methods(stored_skips)
                if stored is not None:
                    self.keep_copy_of_lost_rows()
                    stored = stored.map(lambda rows: rows[~self.is_of_method(rows)])
            if self.attempt and skips and stored is not None:
                stored = stored.map(lambda rows: self.without_skipped(rows, skips))
            code = self.stored_code()
            for about in abouts:
                code |= about.get("code", {})
            listed = [(*name, why) for name, why in (stored_skips | skips).items()]
            skipped = pd.DataFrame(listed, columns=[*KEY_COLUMNS, "cell", "reason"])
            # The table comes last: until it is there, a kill leaves it under its old fingerprint.
            write_parquet(self.run.skipped_file(self.name), skipped, {"code": code})
            if not self.write(stored, new, {"code": code}):
                self.run.discard(self.file.name)
            self.run.note(self.file)
            if not self.attempt:  # those stay until their command has finished
                self.parts.clear()

    def write(self, stored: Chunks | None, new: list[Path], about: dict[str, Any]) -> int:
        """Write the stored rows that stay and those of the new parts. Returns their number."""
        files = new if stored is None else [self.file, *new]
        if not files:
            return 0
        schema = joint_schema(files)
        chunks: Iterable[pd.DataFrame] = [] if stored is None else stored
        parts = (read_parquet(file)[0] for file in new)
        spill = self.run.state / "sorting"
        rows = newest_rows(chunks, parts, schema, KEY_COLUMNS, self.columns[KEY:], spill)
        return write_tables(self.file, rows, schema, about)

    def without_skipped(self, rows: pd.DataFrame, skips: dict[tuple, str]) -> pd.DataFrame:
        """For --overwrite, in which a skip replaces a row too."""
        names = rows[self.columns]
        numbers = names.groupby(self.columns, dropna=False, observed=True).ngroup()
        firsts = numbers.drop_duplicates()
        cells = names.loc[firsts.index].to_dict("records")
        gone = []
        for cell in cells:
            key = [cell.pop(column) for column in KEY_COLUMNS]
            gone.append((*key, self.label(cell)) in skips)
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
            return all(name in self.measured for name in self.names(rows))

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
