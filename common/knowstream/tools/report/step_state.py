"""What the reader of a run has to be told about one of its steps."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from knowstream.run.fingerprint import version
from knowstream.run.folder import Run
from knowstream.run.journal import stopped_commands
from knowstream.run.record import CASES, CODE, OWN_DATA
from knowstream.run.unfinished import in_lines, unfinished
from knowstream.shipped import FILES


@dataclass
class StepState:
    has_stopped: bool  # A command has added rows, and has not finished.
    is_outdated: bool  # Some of its files are made from something that has changed.
    is_behind: bool  # Cases were added to the run after it had last run.
    is_edited: bool  # It has a released script's name, but other code has measured its rows.
    unfinished: list[str]  # a line on each such experiment

    @classmethod
    def of(cls, run: Run, name: str) -> StepState:
        ledger = run.ledger
        entry = run.info.get("steps", {}).get(name, {})
        outputs = entry.get("outputs", {})
        tables = [Path(file).stem for file in entry.get("tables", []) if file.endswith(".parquet")]
        sources = {source for file in outputs for source in ledger.sources_of(file)}
        counts = [json.loads(source.scope)["cases"] for source in sources if source.kind == CASES]
        codes = [
            code for table in tables for code in ledger.record(table)[0].of_kind(CODE, OWN_DATA)
        ]
        is_released = "-" not in name and name.replace("_", "-") in FILES
        return cls(
            has_stopped=bool(stopped_commands(entry)),
            is_outdated=bool(ledger.changed(sources)),
            is_behind=None not in counts and max(counts, default=len(run.cases)) < len(run.cases),
            is_edited=is_released and any(version(code.hash) for code in codes),
            unfinished=[line for table in tables for line in in_lines(unfinished(run, table))],
        )

    @property
    def needs_running(self) -> bool:
        return self.has_stopped or self.is_outdated or self.is_behind
