"""A per-case table that experiments add to.

A cell is a dict of the column values that name an experiment, such as
`{"edge": "key>query", "control": False}`. For each case, a cell is measured, skipped or to do.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from knowstream.cases.case import KEY_COLUMNS, Case
from knowstream.errors import UserError, gist, warn
from knowstream.files.chunk_files import (
    WIDENING,
    joint_schema,
    newest_rows,
    schema_of,
    write_chunks,
    write_tables,
)
from knowstream.files.storage import read_about, read_parquet, write_parquet
from knowstream.hashing import digest
from knowstream.run import record as kinds
from knowstream.run.contents import KEY, Contents, Key, Skips, stored_record_and_skips
from knowstream.run.folder import Run
from knowstream.run.made_from import MadeFrom
from knowstream.run.parts import Parts
from knowstream.run.record import Cell, Record, Scopes, Source, cause, scope_of


class Table:
    def __init__(self, run: Run, name: str, made_from: MadeFrom, attempt: str = "") -> None:
        """An `attempt` names rows that are to replace stored ones. Only they count as measured."""
        self.run = run
        self.name = name
        self.made_from = made_from
        self.attempt = attempt
        self.cell_columns = list(made_from.data[0].cell)
        self.file = run.path / f"{name}.parquet"
        self.parts = Parts(run, f"{name}-{attempt}" if attempt else name)
        self.new: list[dict[str, Any]] = []
        self.new_skips: Skips = {}
        self.flushed: set[Source] = set()  # what this command's parts have recorded
        self.schema: pa.Schema | None = None  # of the rows that new ones will be merged with
        self.refresh()

    def refresh(self) -> None:
        """Take in what other commands have measured, and stop if any of it is out of date."""
        with self.run.locked():
            self.contents = Contents(self.cell_columns)
            self.record = Record()
            if not self.attempt:
                self.record, self.contents.skips = stored_record_and_skips(self.run, self.name)
                self.contents.add_stored(self.run, self.name)
            for _, rows, about in self.parts.each(self.contents.columns):
                self.contents.add(self.contents.names_in(rows))
                self.contents.skips |= skips_in(about)
                self.record.add(Record.stated_in(about))
            changed = self.made_from.changed(self.record)
            if changed and self.attempt:  # An earlier attempt has stopped.
                self.parts.clear()
                self.contents = Contents(self.cell_columns)
            elif changed:
                self.refuse(changed)
                self.contents.skips = skips_outside(self.contents.skips, Scopes(changed))
                self.save()  # which forgets those skips
            if self.attempt:
                self.made_from.recall_checks(self.replaced_record(), is_replaced=True)
            if not changed:
                self.made_from.recall_checks(self.record)

    def replaced_record(self) -> Record:
        """To --overwrite, a damaged table is as good as none."""
        try:
            return self.run.ledger.record(self.name)[0]
        except UserError:
            return Record()

    def refuse(self, changed: list[Source]) -> None:
        """Stop if there are rows that were made from one of these sources."""
        if self.contents.has_rows_in(Scopes(changed)):
            raise outdated(self.file, changed)

    def has(self, key: Key, cell: Cell) -> bool:
        return self.contents.has(key, cell)

    def reason(self, key: Key, cell: Cell) -> str | None:
        return self.contents.reason(key, cell)

    def skip(self, key: Key, cell: Cell, reason: str) -> None:
        name = (*key, json.dumps(cell))
        self.contents.skips[name] = reason
        self.new_skips[name] = reason

    def add(self, rows: list[dict[str, Any]]) -> None:
        self.new += rows
        self.contents.add(tuple(row[name] for name in self.contents.columns) for row in rows)

    def flush(self, begun: Iterable[Request] = ()) -> None:
        """Put what is new into a part. That takes no longer as the table grows."""
        requests = [{"cells": r.cells, "cases": [list(c.key) for c in r.cases]} for r in begun]
        if not (self.new or self.new_skips or requests):
            return
        rows = pd.DataFrame(self.new)
        self.refuse_other_types(rows)
        # A measure that no row has, such as F1 without answers, is still a column of numbers.
        rows = rows.astype({name: float for name in rows if rows[name].isna().all()})
        ids = {row["id"] for row in self.new} | {name[0] for name in self.new_skips}
        sources = self.made_from.present(ids) | (self.made_from.own_data() if self.new else set())
        record = Record(sources - self.flushed, begun=requests)
        skips = [[*name, why] for name, why in self.new_skips.items()]
        self.parts.add(rows, record.as_about() | {"skips": skips})
        self.flushed |= record.sources
        self.new = []
        self.new_skips = {}

    def refuse_other_types(self, rows: pd.DataFrame) -> None:
        """Once they were in a part, such rows would stop every merge."""
        if rows.empty:
            return
        if self.schema is None:
            files = [file for file, stored, _ in self.parts.each(KEY_COLUMNS) if len(stored)]
            if self.file.exists() and not self.attempt:
                files.append(self.file)
            self.schema = pa.unify_schemas([pa.schema([]), *map(schema_of, files)], **WIDENING)
        for name, values in rows.dropna(axis=1, how="all").items():
            try:
                column = pa.schema([(name, pa.array(values, from_pandas=True).type)])
                self.schema = pa.unify_schemas([self.schema, column], **WIDENING)
            except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
                self.new = []
                raise UserError(
                    f"The column `{name}` of {self.file.name} cannot hold these values "
                    f"({gist(error)}). Give it only numbers, only texts or only vectors."
                ) from None

    def save(self, marks: Collection[Source] = ()) -> None:
        """Merge the parts into the table. Of rows with the same case and cell, the newest stay.
        `marks` are added to its record. The table is written before its skips, which name the
        table that they belong to."""
        self.flush()
        if self.run.is_dry:
            return
        with self.run.locked():
            stored, skips = stored_record_and_skips(self.run, self.name)
            waiting = Parts(self.run, self.name)
            record = Record(stored.sources.union(marks), stored.edition, list(stored.begun))
            earlier = merged(waiting, record, skips)
            changed = self.made_from.changed(record)
            if self.attempt:
                changed += self.made_from.faults(record)
                changed += self.made_from.faults(record, kinds.UNCHECKED)
                changed += self.made_from.doubted(record)
                changed += [source for source in marks if source.kind == kinds.DROPPED]
            else:
                self.refuse(changed)
            gone = Scopes(changed)
            record.remove(gone)
            record.sources -= set(changed)
            skips = skips_outside(skips, gone)
            attempted = merged(self.parts, record, skips) if self.attempt else []
            self.complete(record)
            if waiting.files() or self.attempt or changed:
                self.write(earlier, attempted, gone, record)
            elif record == stored or not (self.file.exists() or skips):
                return
            listed = [(*name, why) for name, why in skips.items()]
            rows = pd.DataFrame(listed, columns=[*KEY_COLUMNS, "cell", "reason"])
            about = record.as_about() | {"table": digest(read_about(self.file))}
            write_parquet(self.run.skipped_file(self.name), rows, about)
            waiting.clear()  # An attempt's parts stay until their command has finished.
            self.flushed = set()

    def complete(self, record: Record) -> None:
        """Rows that have no record of their data or their cases count as made from today's."""
        recorded = {source.scope for source in record.of_kind(kinds.DATA, kinds.QUESTION)}
        for data in self.made_from.data:
            has_rows = tuple(data.cell.values()) in self.contents.bits
            if has_rows and scope_of(data.cell) not in recorded:
                data.note_all()
                if data.given and self.made_from.script:
                    warn(
                        f"{self.file.name} has no record of the data from which {data.cell} was "
                        "measured. If you have changed that since, add --overwrite."
                    )
        ids = {key[0] for key in self.contents.cases}
        unrecorded = [name for name in ids if scope_of({"id": name}) not in recorded]
        record.sources |= self.made_from.present(unrecorded)
        self.made_from.renew(record)
        if not self.attempt:
            record.begun = [request for request in record.begun if not self.is_done(request)]

    def is_done(self, request: dict[str, Any]) -> bool:
        keys = [tuple(key) for key in request["cases"]]
        return all(self.contents.count_done(keys, cell) == len(keys) for cell in request["cells"])

    def write(
        self, earlier: list[Path], attempted: list[Path], gone: Scopes, record: Record
    ) -> None:
        """The stored rows and the `earlier` parts without those that are `gone`, and then the
        parts of this attempt."""
        is_stored = self.is_readable()
        if self.attempt or not is_stored:
            record.edition = uuid.uuid4().hex[:16]
        old = [*([self.file] if is_stored else []), *earlier]
        chunks: Iterable[pd.DataFrame] = self.run.stored(self.name) if is_stored else []

        def kept(rows: pd.DataFrame) -> pd.DataFrame:
            return self.without_skipped(gone.removed_from(rows))

        if self.attempt and gone and old:
            self.keep_lost_rows(chunks, earlier, gone, joint_schema(old))
            if not any(len(kept(rows)) for rows in chain(chunks, rows_in(earlier))):
                old, chunks, earlier = [], [], []  # so that their columns and types go too
        if not (old or attempted):
            self.run.discard(self.file.name)
            return
        try:
            schema = joint_schema([*old, *attempted])
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            raise UserError(
                f"The new rows do not fit the others of {self.file.name} ({gist(error)}). Give "
                "them a table of their own with --as NAME."
            ) from None
        parts = chain(map(kept, rows_in(earlier)), rows_in(attempted))
        spill = self.run.state / "sorting"
        rows = newest_rows(map(kept, chunks), parts, schema, KEY_COLUMNS, self.cell_columns, spill)
        if not write_tables(self.file, rows, schema, record.as_about()):
            self.run.discard(self.file.name)

    def is_readable(self) -> bool:
        """To --overwrite, a damaged table is as good as none."""
        try:
            for _ in self.run.stored(self.name) if self.attempt else ():
                pass
        except UserError:
            return False
        return self.file.exists()

    def without_skipped(self, rows: pd.DataFrame) -> pd.DataFrame:
        """In --overwrite, a skip replaces a row too."""
        if not (self.attempt and self.contents.skips and len(rows)):
            return rows
        columns = self.contents.columns
        names = rows.reindex(columns=columns)
        numbers = names.groupby(columns, dropna=False, observed=True).ngroup()
        firsts = numbers.drop_duplicates()
        gone = []
        for cell in names.loc[firsts.index].to_dict("records"):
            key = [cell.pop(column) for column in KEY_COLUMNS]
            gone.append((*key, json.dumps(cell)) in self.contents.skips)
        return rows.drop(numbers.index[numbers.isin(firsts[gone])])

    def keep_lost_rows(
        self, chunks: Iterable[pd.DataFrame], parts: list[Path], gone: Scopes, schema: pa.Schema
    ) -> None:
        """Copy the outdated rows aside, unless all of them have been measured again."""

        def old() -> Iterator[pd.DataFrame]:
            for rows in chain(chunks, rows_in(parts)):
                yield rows.drop(gone.removed_from(rows).index)

        def is_replaced(name: tuple) -> bool:
            return self.has(name[:KEY], dict(zip(self.cell_columns, name[KEY:], strict=True)))

        if all(is_replaced(name) for rows in old() for name in self.contents.names_in(rows)):
            return
        copy = self.run.replaced / f"{self.name}-{uuid.uuid4().hex[:8]}.parquet"
        write_chunks(copy, old(), schema, {})
        warn(f"{self.file.name} loses old rows that were not measured again. They are in {copy}.")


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


def outdated(file: Path, changed: list[Source]) -> UserError:
    advice = "Add --overwrite to replace the old rows, or --as NAME to keep both versions."
    if all(source.kind == kinds.DATA for source in changed):
        advice += " If it has only grown with --limit, give it as a dict by `case.key`."
    return UserError(f"{file} {cause(changed)}. {advice}")


def merged(parts: Parts, record: Record, skips: Skips) -> list[Path]:
    """Add what the parts record and have skipped to these two. Returns those that have rows."""
    files = []
    for file, rows, about in parts.each():
        record.add(Record.stated_in(about))
        skips |= skips_in(about)
        if len(rows):
            files.append(file)
    return files


def rows_in(files: list[Path]) -> Iterator[pd.DataFrame]:
    return (read_parquet(file)[0] for file in files)


def skips_in(about: dict[str, Any]) -> Skips:
    return {tuple(name): reason for *name, reason in about["skips"]}


def skips_outside(skips: Skips, gone: Scopes) -> Skips:
    if not gone:
        return skips
    return {
        name: why for name, why in skips.items() if not gone.cover(name[0], json.loads(name[-1]))
    }
