"""The sources of a table's rows that only a running script knows: its code and its data."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from knowstream.cases.case import Case
from knowstream.run import record as kinds
from knowstream.run.checks import Checks
from knowstream.run.fingerprint import Description, version
from knowstream.run.folder import Run
from knowstream.run.ledger import INPUTS, OF_CASES, fields_of
from knowstream.run.migrate import OldDescription
from knowstream.run.reads import ANY, EVERY, Reads, Watched
from knowstream.run.record import ABSENT, Cell, Record, Source, overlap, scope_of, scope_of_case

OWN = "list of cases"  # the name under which a script's own cases count as data


class Code:
    """The functions that measure, the `flags` that they run with, and the spans that they get."""

    def __init__(
        self, functions: list[Any], flags: list[str], spans: Mapping[str, Callable]
    ) -> None:
        self.parts = [*functions, *flags, *spans.items()]
        description = Description()
        self.hash = description.hash(*self.parts)
        self.files = description.files()
        self.caches = description.caches
        self.attributes = description.attributes
        names = [name_in_script(function) for function in functions]
        self.name = json.dumps([names, flags]) if all(names) else ""

    @classmethod
    def named(
        cls, name: str, script: Mapping[str, Any], spans: Mapping[str, Callable]
    ) -> Code | None:
        """The code that a script has under this `name` now; None if it has no such functions."""
        names, flags = json.loads(name)
        if not all(callable(script.get(name)) for name in names):
            return None
        return cls([script[name] for name in names], flags, spans)

    @cached_property
    def old_hash(self) -> str:
        return OldDescription().hash(*self.parts)

    def has_measured(self, stored: str) -> bool:
        """Whether rows with this fingerprint are what this code gives."""
        return version(stored) == version(self.hash) or version(stored) == version(self.old_hash)


def name_in_script(function: Any) -> str:
    """Empty for a function that does not stand at the top level of its file."""
    name = getattr(function, "__name__", "")
    return name if getattr(function, "__globals__", {}).get(name) is function else ""


def names_of(cases: Iterable[Case]) -> set[Any]:
    """What data can be keyed by, if it has an entry for each case, question or data set."""
    return {name for case in cases for name in (case.key, case.id, case.dataset)}


def as_path(*keys: Any) -> str:
    return json.dumps(keys, default=str)


class Hashes:
    """Of the data of some experiments, which often share one large value."""

    def __init__(self, cases: Iterable[Case]) -> None:
        """`cases` are the run's."""
        self.cases = cases
        self.found: dict[int, tuple[Any, str]] = {}  # by a value's id
        self.files: set[str] = set()

    @cached_property
    def names(self) -> set[Any]:
        return names_of(self.cases)

    def is_by_case(self, value: Any) -> bool:
        return type(value) is dict and all(key in self.names for key in value)

    def of(self, value: Any) -> str:
        if id(value) not in self.found:
            description = Description()
            self.found[id(value)] = value, description.hash(value)
            self.files |= description.files()
        return self.found[id(value)][1]


class Data:
    """One experiment's data, and a hash of each part that the script has read.

    A part is a named value. In a dict with an entry for each case, a part is one entry, so that
    the dict can grow with --limit.
    """

    def __init__(
        self, given: dict[str, Any], cell: Cell, cases: list[Case], hashes: Hashes, is_own: bool
    ) -> None:
        """If the script has changed some of the `cases`, that list `is_own`, and counts as data."""
        self.given, self.cell, self.cases, self.hashes = given, cell, cases, hashes
        own = {case.key: fields_of(case) for case in cases if is_own}
        self.values: dict[str, Any] = {**given, "cases": cases, "columns": sorted(cell)}
        self.values |= {EVERY: given, OWN: own}
        self.by_case = {OWN, *(name for name in given if hashes.is_by_case(given[name]))}
        self.read: dict[str, str] = {}  # the hash of each part, by its path
        self.note("columns")
        for key in [ANY, *own]:
            self.note(OWN, key)

    def watched(self) -> Watched:
        """The values, for the script to read."""
        names = self.by_case & self.given.keys()
        dicts = {name: Watched(self.given[name], partial(self.note, name)) for name in names}

        def note_value(name: str) -> None:
            if name not in dicts:
                self.note(name)

        return Watched(self.given | dicts, note_value)

    def note(self, name: str, key: Any = EVERY) -> None:
        path = as_path(name) if key is EVERY else as_path(name, key)
        self.read[path] = self.hash_of(path)

    def note_all(self) -> None:
        for name, value in self.given.items():
            for key in value if name in self.by_case else [EVERY]:
                self.note(name, key)

    @cached_property
    def parts(self) -> dict[str, Any]:
        parts = {as_path(name): value for name, value in self.values.items()}
        for name in self.by_case:
            parts[as_path(name, ANY)] = bool(self.values[name])
            parts |= {as_path(name, key): entry for key, entry in self.values[name].items()}
        return parts

    def hash_of(self, path: str) -> str:
        return self.hashes.of(self.parts[path]) if path in self.parts else ABSENT

    @cached_property
    def not_asked_for(self) -> set[str]:
        return {as_path(name) for name in self.hashes.names - names_of(self.cases)}

    def has_changed(self, source: Source) -> bool:
        """A smaller --limit leaves the entries of other cases out, which changes none of them."""
        now = self.hash_of(source.name)
        name, *key = json.loads(source.name)
        if now == ABSENT and name in self.by_case and as_path(*key) in self.not_asked_for:
            return False
        return now != source.hash


class MadeFrom:
    """What a command measures one table from."""

    def __init__(
        self,
        run: Run,
        code: Code,
        data: list[Data],
        reads: Reads,
        checks: Checks,
        inputs: Iterable[Source] = (),
        script: str = "",
    ) -> None:
        """`inputs` are the run's files that the script has read before. `script` is a hash of the
        script, or empty for a released one."""
        self.script = script
        self.checks = checks
        self.run, self.code, self.data, self.reads, self.inputs = run, code, data, reads, [*inputs]
        # Each value of a column `method` may have its own code.
        self.methods = {scope_of(method_of(some.cell)) for some in data}
        self.opened: dict[str, str] = {}  # the hash of each file, when it was first read

    def is_of_our_method(self, source: Source) -> bool:
        return any(overlap(json.loads(source.scope), json.loads(m)) for m in self.methods)

    def data_of(self, source: Source) -> list[Data]:
        scope = json.loads(source.scope)
        return [some for some in self.data if overlap(scope, some.cell)]

    def has_changed(self, source: Source) -> bool:
        if source.kind == kinds.DATA:
            return any(some.has_changed(source) for some in self.data_of(source))
        if source.kind == kinds.CODE:
            return self.is_of_our_method(source) and not self.code.has_measured(source.hash)
        now = self.run.ledger.file_hash(Path(source.name))
        return source.hash != now and bool(self.data_of(source))

    def changed(self, record: Record) -> list[Source]:
        """The record's sources that are not what this command would measure from."""
        ours = filter(self.has_changed, record.of_kind(kinds.CODE, kinds.OPENED, kinds.DATA))
        return [*ours, *self.run.ledger.changed(record.of_kind(*OF_CASES))]

    def faults(self, record: Record, kind: str = kinds.FAULT) -> list[Source]:
        return list(filter(self.is_of_our_method, record.of_kind(kind)))

    def doubted(self, record: Record) -> list[Source]:
        """What stands for rows of a fast way that has turned out to be wrong for this trace."""
        proof = self.checks.proof
        doubted = self.faults(record, kinds.UNCHECKED) if proof.why_slow else []
        if proof.differs:
            doubted += [s for s in record.of_kind(kinds.COMPARED) if s.hash == self.checks.hash]
        return doubted

    def recall_checks(self, record: Record, is_replaced: bool = False) -> None:
        self.checks.recall(record, [some.cell for some in self.data], is_replaced)

    def present(self, ids: Iterable[str]) -> set[Source]:
        """The sources of this command's rows for these questions, as far as it has read them."""
        ledger = self.run.ledger
        sources = {ledger.source(kinds.MODEL)}
        sources |= self.checks.sources([some.cell for some in self.data], self.methods)
        for name in ids:
            sources.add(ledger.source(kinds.QUESTION, id=name))
            sources.update(ledger.source(kinds.COLUMN, c, id=name) for c in self.reads.columns)
        named = self.code.files.union(*(some.hashes.files for some in self.data))
        for file in self.reads.files | named:
            self.opened.setdefault(file, ledger.file_hash(Path(file)))
        for scope in self.methods:
            sources.add(Source(kinds.CODE, self.code.name, self.code.hash, scope))
        for some in self.data:
            scope = scope_of(some.cell)
            sources.update(Source(kinds.DATA, *part, scope) for part in some.read.items())
            sources.update(Source(kinds.OPENED, *file, scope) for file in self.opened.items())
            sources.update(source._replace(scope=scope) for source in self.inputs)
        return sources

    def own_data(self) -> set[Source]:
        """For new rows: the experiments whose data may not be what a released script gives."""
        given = [some for some in self.data if self.script and (some.given or some.values[OWN])]
        return {Source(kinds.OWN_DATA, "", self.script, scope_of(some.cell)) for some in given}

    def renew(self, record: Record) -> None:
        """Stored rows that have passed `changed` count as made from today's code and inputs."""
        record.sources -= {s for s in record.of_kind(kinds.CODE) if self.is_of_our_method(s)}
        record.sources -= {s for s in record.of_kind(*INPUTS) if self.data_of(s)}
        record.sources |= self.present(())
        for source in filter(self.data_of, record.of_kind(kinds.OWN_DATA)):
            record.sources.remove(source)
            if self.script:
                record.sources.add(source._replace(hash=self.script))
        if dropped := record.of_kind(kinds.DROPPED):
            taken = {scope_of_case(c.key, some.cell) for some in self.data for c in some.cases}
            record.sources -= {source for source in dropped if source.scope in taken}


def method_of(cell: Cell) -> Cell:
    return {"method": str(cell["method"])} if "method" in cell else {}
