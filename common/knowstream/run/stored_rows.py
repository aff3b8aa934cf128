"""How a script reads the run's tables: without the rows that are out of date."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from knowstream.cases.case import Case
from knowstream.errors import warn
from knowstream.files.chunks import Chunks
from knowstream.run import record as kinds
from knowstream.run.contents import Contents, Key
from knowstream.run.experiment import Experiment
from knowstream.run.fingerprint import version
from knowstream.run.made_from import Code
from knowstream.run.measuring import Measurer
from knowstream.run.record import Record, Scopes, Source, cause, scope_of, scope_of_case
from knowstream.run.unfinished import Unfinished, unfinished


class StoredRows:
    def __init__(
        self, measurer: Measurer, script: Mapping[str, Any], spans: Mapping[str, Callable]
    ) -> None:
        """`script` has the script's functions by their names."""
        self.measurer, self.script, self.spans = measurer, script, spans
        self.run = measurer.run
        self.unfinished: list[Unfinished] = []  # in the tables that were read for summaries
        self.warned: set[str] = set()
        self.offered: list[list[Case]] = []  # what `step.cases` has given, each time

    def table(self, name: str) -> pd.DataFrame:
        return self.run.table(name, self.for_summaries(name))

    def chunks(self, name: str) -> Chunks:
        return self.run.stored(name).map(self.for_summaries(name).removed_from)

    def gathered(self, name: str) -> pd.DataFrame:
        """For a script that picks its own rows. What it makes of them stays right if others are
        added. It gets none of another command's unfinished experiment."""
        self.measurer.derived.note(kinds.EDITION, self.run.path / f"{name}.parquet")
        if name in self.measurer.tables:
            return self.run.table(name, Scopes())
        unused = self.unused(name)
        unused.cells += [experiment.cell for experiment in unfinished(self.run, name)]
        return self.run.table(name, unused)

    def for_summaries(self, name: str) -> Scopes:
        if name in self.measurer.tables:
            self.mark_dropped(name)
        self.measurer.derived.note(kinds.FILE, self.run.path / f"{name}.parquet")
        others = [experiment for experiment in self.unfinished if experiment.table != name]
        self.unfinished[:] = others + unfinished(self.run, name)
        return self.unused(name)

    def mark_dropped(self, name: str) -> None:
        """An experiment's rows are those of its cases. Rows of further cases stay in use only if
        it is the command's options, such as --limit, that have left those cases out."""
        table = self.measurer.tables[name]
        taken: dict[str, set[Key]] = {}  # by experiment
        for request, _ in self.measurer.asked:
            keys = {case.key for case in request.cases}
            for cell in request.cells if request.table == name else ():
                scope = json.dumps(cell)
                taken[scope] = taken[scope] | keys if scope in taken else keys
        passed_over = {scope: self.offered_with(keys) - keys for scope, keys in taken.items()}
        if not any(passed_over.values()):
            return
        contents = Contents(table.cell_columns)
        contents.add_stored(self.run, name)
        marks = set()
        for scope, keys in passed_over.items():
            cell = json.loads(scope)
            for key in (key for key in keys if contents.has(key, cell)):
                marks.add(Source(kinds.DROPPED, "", "", scope_of_case(key, cell)))
                if script := table.made_from.script:
                    marks.add(Source(kinds.OWN_DATA, "", script, scope_of(cell)))
        if marks - self.run.ledger.record(name)[0].sources:
            if not table.attempt:
                warn(f"{name}.parquet {cause(marks)}. They are not used; --overwrite removes them.")
            table.save(marks)
            self.measurer.derived.renew(table.file)

    def offered_with(self, keys: set[Key]) -> set[Key]:
        """The cases among which the script has chosen these."""
        offers = ({case.key for case in cases} for cases in self.offered)
        lists = [offered for offered in offers if keys <= offered]
        if lists:
            return set.intersection(*lists)
        options = self.measurer.engine.options
        is_narrowed = options.limit or options.conditions or options.kind
        return set() if is_narrowed else {case.key for case in self.run.cases}

    def unused(self, name: str) -> Scopes:
        """The experiments that this command asks for have been checked already. The step's other
        experiments and tables may be left from before a change."""
        record, _ = self.run.ledger.record(name)
        outdated = self.run.ledger.outdated(name)
        if name in self.measurer.tables:
            changed = list(filter(self.is_edited, record.of_kind(kinds.OPENED)))
            self.warn_of_unchecked(name, record)
        else:
            changed = [source for source in outdated if source.kind != kinds.DROPPED]
            step = self.run.info.get("steps", {}).get(self.measurer.journal.name, {})
            if f"{name}.parquet" in step.get("tables", []):
                changed += filter(self.is_edited, record.of_kind(kinds.CODE, kinds.OPENED))
        if changed and name not in self.warned and (self.run.path / f"{name}.parquet").exists():
            self.warned.add(name)
            warn(
                f"{name}.parquet {cause(changed)}. Those rows are not used, until you give the "
                "command that measures them again."
            )
        return Scopes(outdated + changed)

    def warn_of_unchecked(self, name: str, record: Record) -> None:
        """Only a command that asks for an experiment makes its data, and so can check it."""
        script = self.measurer.tables[name].made_from.script
        scopes = sorted(s.scope for s in record.of_kind(kinds.OWN_DATA) if s.hash != script)
        if scopes and f"{name}, unchecked" not in self.warned:
            self.warned.add(f"{name}, unchecked")
            warn(
                f"{name}.parquet also holds experiments such as {scopes[0]}, whose data came from "
                "another version of the script or of its files. Give their commands again, to see "
                "whether that data is still the same."
            )

    def is_edited(self, source: Source) -> bool:
        if source.kind == kinds.OPENED:
            return source.hash != self.run.ledger.file_hash(Path(source.name))
        code = Code.named(source.name, self.script, self.spans) if source.name else None
        if code:
            return not code.has_measured(source.hash)
        # The functions are not known, so only released code can be told from an edited one.
        codes = {table.made_from.code for _, table in self.measurer.asked}
        return not version(source.hash) and bool(codes) and all(version(c.hash) for c in codes)

    def has_unfinished(self, experiments: list[Experiment], suffix: str) -> bool:
        asked = [(e.table + suffix, e.columns) for e in experiments if e.cases]
        return any((some.table, some.cell) in asked for some in self.unfinished)
