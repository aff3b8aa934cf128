"""How a script reads the run's tables: without the rows that are out of date."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from knowstream.errors import warn
from knowstream.files.chunks import Chunks
from knowstream.run import record as kinds
from knowstream.run.experiment import Experiment
from knowstream.run.fingerprint import version
from knowstream.run.made_from import Code
from knowstream.run.measuring import Measurer
from knowstream.run.record import Scopes, Source, cause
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
        self.measurer.derived.note(kinds.FILE, self.run.path / f"{name}.parquet")
        others = [experiment for experiment in self.unfinished if experiment.table != name]
        self.unfinished[:] = others + unfinished(self.run, name)
        return self.unused(name)

    def unused(self, name: str) -> Scopes:
        """A table that this command measures has been checked already. Another one of the same step
        may be left from before an edit."""
        changed = self.run.ledger.outdated(name)
        if name in self.measurer.tables:
            return Scopes(changed)
        step = self.run.info.get("steps", {}).get(self.measurer.journal.name, {})
        if f"{name}.parquet" in step.get("tables", []):
            record, _ = self.run.ledger.record(name)
            changed += filter(self.is_edited, record.of_kind(kinds.CODE, kinds.OPENED))
        if changed and name not in self.warned and (self.run.path / f"{name}.parquet").exists():
            self.warned.add(name)
            warn(
                f"{name}.parquet {cause(changed)}. Those rows are not used, until you give the "
                "command that measures them again."
            )
        return Scopes(changed)

    def is_edited(self, source: Source) -> bool:
        if source.kind == kinds.OPENED:
            return source.hash != self.run.ledger.file_hash(Path(source.name))
        code = Code.named(source.name, self.script, self.spans) if source.name else None
        if code:
            return not code.has_measured(source.hash)
        # The functions are not known, so only released code can be told from an edited one.
        codes = self.measurer.codes
        return not version(source.hash) and bool(codes) and all(version(c.hash) for c in codes)

    def has_unfinished(self, experiments: list[Experiment], suffix: str) -> bool:
        asked = [(experiment.table + suffix, experiment.columns) for experiment in experiments]
        return any((some.table, some.cell) in asked for some in self.unfinished)
