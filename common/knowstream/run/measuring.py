"""Find what tables lack, measure it, and store each job's rows as they come."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np

from knowstream.cases.case import KEY_COLUMNS
from knowstream.errors import NothingToDo, UserError, warn
from knowstream.files.twins import JITTERED
from knowstream.hashing import digest
from knowstream.model.tokens import Tokens
from knowstream.run.answering import refuse_overflow, warn_of_unsuited_forms
from knowstream.run.contents import Key
from knowstream.run.derived import Derived
from knowstream.run.engine import Engine
from knowstream.run.experiment import SKIPPED, Method, Row
from knowstream.run.journal import Journal
from knowstream.run.made_from import MadeFrom
from knowstream.run.reads import watching
from knowstream.run.record import CODE, DATA, UNCHECKED, Cell, Record, cause
from knowstream.run.tables import Request, Table, outdated

Item = tuple[Tokens, list[Cell]]  # a case, and the cells to measure on it
TWINS = 8  # in 16 bits, the questions of each data set, condition and experiment that get one


class Measurer:
    def __init__(self, engine: Engine, journal: Journal, derived: Derived) -> None:
        self.engine, self.run, self.journal, self.derived = engine, engine.run, journal, derived
        self.tables: dict[str, Table] = {}
        self.asked: list[tuple[Request, Table]] = []  # all that this command has asked for
        self.unmerged: list[tuple[Request, Table]] = []
        self.checked = False

    def fill(self, requests: list[Request], method: Method, whole: bool = False) -> None:
        """Add to each table the rows that it lacks. `Turns.shares` says what `whole` means."""
        requests = [request for request in requests if request.cases and request.cells]
        if not requests:
            return
        with ExitStack() as locks, watching(method.reads):
            for name in dict.fromkeys(request.table for request in requests):
                locks.enter_context(self.engine.turns.claimed(name))
            is_replacing = self.engine.options.overwrite
            while True:  # It starts again once the trace turns out to need the slow way.
                why_slow = method.proof.why_slow
                tables = self.open_tables(requests, method, is_replacing)
                if not is_replacing and any(t.made_from.doubted(t.record) for t in tables.values()):
                    warn("what the fast way has measured with this trace is measured again.")
                    is_replacing = True
                elif method.proof.why_slow == why_slow:
                    self.fill_tables(requests, tables, method, whole)
                    if method.proof.why_slow == why_slow:
                        break
            for table in tables.values():
                warn_of_unchecked_rows(table)
            asked = [(request, tables[request.table]) for request in requests]
            self.asked += asked
            self.unmerged += asked
            if self.engine.turns.shard.count == 1 and not self.engine.options.dry_run:
                self.merge_all()

    def open_tables(
        self, requests: list[Request], method: Method, is_replacing: bool
    ) -> dict[str, Table]:
        listed = [(r.table, [case.key for case in r.cases], r.cells) for r in requests]
        way = ["slow"] if method.proof.differs else []
        attempt = digest(listed, method.code.hash, *way) if is_replacing else ""
        tables = {}
        for name in dict.fromkeys(request.table for request in requests):
            made_from = method.made_from(name, self.derived.inputs_of_rows())
            self.refuse_second_version(name, made_from)
            tables[name] = Table(self.run, name, made_from, attempt)
        self.tables |= tables
        self.journal.attempts += [table.parts for table in tables.values() if attempt]
        for request in requests:
            table = tables[request.table]
            faults = table.made_from.faults(table.record)
            if faults and not request.is_in(table):
                raise outdated(table.file, faults)
        return tables

    def fill_tables(
        self, requests: list[Request], tables: dict[str, Table], method: Method, whole: bool
    ) -> None:
        """This ends early if the trace leaves the fast way."""
        turns, why_slow = self.engine.turns, method.proof.why_slow
        asked = [(request, tables[request.table]) for request in requests]
        is_replacing = any(table.attempt for table in tables.values())
        for shard in turns.shares(requests[0].table, whole):
            if shard != turns.shard:
                for table in tables.values():
                    table.refresh()
            ids = shard.of(case.id for request in requests for case in request.cases)
            try:
                items = self.plan(asked, ids, method)
                if items and not is_replacing:
                    for name, table in tables.items():
                        table.flush(begun=[r for r in requests if r.table == name])
                self.compute(tables, items, method)
            except (UserError, KeyboardInterrupt):
                if not is_replacing and not self.engine.options.dry_run:
                    for table in tables.values():
                        self.merge(table)
                raise
            for table in tables.values():
                table.flush()
            if method.proof.why_slow != why_slow:
                return

    def refuse_second_version(self, name: str, made_from: MadeFrom) -> None:
        """With --overwrite, a script's second version of some rows would replace its first."""
        earlier = {table.made_from for _, table in self.asked if table.name == name}
        sources = {source for some in earlier for source in some.present(())}
        if any(map(made_from.has_changed, Record(sources).of_kind(CODE, DATA))):
            raise UserError(
                f"This script measures {name} twice under the same columns, but with other data or "
                "code. Tell the experiments apart by a column; for other code, by `method`."
            )

    def plan(self, asked: list[tuple[Request, Table]], ids: set[str], method: Method) -> list[Item]:
        """What is left to measure on these ids. If nothing is, the model is not loaded."""
        items: dict[Key, Item] = {}
        for request, table in asked:
            for case in request.cases:
                if case.id not in ids or not (left := request.left(table, case)):
                    continue
                self.journal.changed = True
                if case.key not in items:
                    items[case.key] = method.encode(case), []
                tokens, possible = items[case.key]
                too_long = self.engine.loaded.encoder.too_long(tokens, method.new_tokens)
                for cell in left:
                    if reason := too_long or method.plan(request, tokens, cell):
                        table.skip(case.key, cell, reason)
                    else:
                        possible.append(cell)
        return [item for item in items.values() if item[1]]

    def compute(self, tables: dict[str, Table], items: list[Item], method: Method) -> None:
        if not items:
            return
        asked = {item[0].key: item for item in items}
        why_slow = method.proof.why_slow
        if not self.checked and not self.journal.written:
            self.checked = True
            warn_of_unsuited_forms(self.engine, [c for c in self.run.cases if c.key in asked])
        is_rounded = method.has_twins and self.engine.runner.precision != "float32"
        if is_rounded:
            choose_twins(items)
        for done, returned in method.results(next(iter(tables)), items):
            by_case: dict[Key, list[Row]] = {key: [] for key in done}
            for row in returned:
                by_case[row.pop("case")].append(row)
            for key, of_case in by_case.items():
                tokens, cells = asked[key]
                rows = method.rows(tokens, of_case)
                if not is_finite([row for _, row in rows]):
                    refuse_overflow(self.engine, key)
                    for cell in cells:
                        table_of(tables.values(), cell).skip(key, cell, "a value was not finite")
                    continue
                for name, row in rows:
                    if SKIPPED in row:
                        tables[name].skip(key, *row[SKIPPED])
                rows = [(name, row) for name, row in rows if SKIPPED not in row]
                if is_rounded:
                    rows = [(name, row | {JITTERED: row.get(JITTERED, "")}) for name, row in rows]
                about = dict(zip(KEY_COLUMNS, key, strict=True)), self.engine.ran()
                for name, table in tables.items():  # all at once, so Ctrl-C leaves no half cell
                    table.add([about[0] | row | about[1] for of, row in rows if of == name])
            for table in tables.values():
                table.flush()
            if method.proof.why_slow != why_slow:
                return

    def merge(self, table: Table) -> None:
        with self.run.locked():
            table.flush()
            if table.parts.files():
                self.journal.changed = True
                self.journal.record_table(self.run, table.file.name)
            table.save()
            self.derived.renew(table.file)

    def merge_all(self) -> None:
        """Merge the parts into their tables, and count the cases that were skipped."""
        asked, self.unmerged, turns = self.unmerged, [], self.engine.turns
        tables = list({id(table): table for _, table in asked}.values())
        with self.run.locked():
            if turns.shard.count > 1:
                for table in tables:
                    table.refresh()
                if not all(request.is_in(table) for request, table in asked):
                    turns.stop_short()
            for table in tables:
                self.merge(table)
        self.count(asked)

    def end_dry_run(self) -> None:
        """Note it if no case has a result or could get one, which is where a real run stops."""
        if all(request.is_in(table) for request, table in self.asked):
            self.count(self.asked)
            try:
                self.journal.require_results(self.run)
            except NothingToDo as error:
                self.engine.options.caller.unusable.append(error.message)

    def count(self, asked: list[tuple[Request, Table]]) -> None:
        """Note in the journal whether any case has a result, and which were skipped."""
        for request, table in asked:
            for case in request.cases:
                self.journal.usable |= any(table.has(case.key, cell) for cell in request.cells)
                reasons = {table.reason(case.key, cell) for cell in request.cells}
                self.journal.skipped.update((case.condition, why) for why in reasons if why)


def choose_twins(items: list[Item]) -> None:
    """Mark the cases to measure twice: all of some questions, so that their conditions pair up."""
    ids: dict[tuple, set[str]] = {}
    for case, cells in items:
        for cell in cells:
            name, condition, _ = case.key
            ids.setdefault((case.dataset, condition, *cell.values()), set()).add(name)
    places = {name: digest(name) for name in set().union(*ids.values())}
    chosen = {
        name for some in ids.values() for name in sorted(some, key=places.__getitem__)[:TWINS]
    }
    for case, _ in items:
        case.is_measured_twice = case.key[0] in chosen


def table_of(tables: Iterable[Table], row: Row) -> Table:
    """The table whose cells have the most of this row's columns, and no others."""
    fitting = (t for t in tables if row.keys() >= set(t.cell_columns))
    return max(fitting, key=lambda table: len(table.cell_columns))


def warn_of_unchecked_rows(table: Table) -> None:
    if unchecked := table.made_from.faults(table.record, UNCHECKED):
        name = table.file.name
        warn(f"{name} {cause(unchecked)}. Add --overwrite once, to measure and check them.")


def is_finite(value: Any) -> bool:
    """Whether all numbers in some rows are."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return all(map(is_finite, value))
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return bool(np.isfinite(value).all())
    return not isinstance(value, float) or math.isfinite(value)
