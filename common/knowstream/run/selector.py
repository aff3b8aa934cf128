"""Make a neuron file: add up what is missing, let the script select, and name the file."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from knowstream.cases.case import Case
from knowstream.errors import UserError
from knowstream.files.storage import write_parquet
from knowstream.hashing import digest
from knowstream.model.identity import label_of
from knowstream.run.by_variants import Measurement
from knowstream.run.engine import Engine
from knowstream.run.experiment import Experiment
from knowstream.run.journal import Journal
from knowstream.run.made_from import MadeFrom
from knowstream.run.neurons import HALVES, Neurons, question_hash, read_neurons
from knowstream.run.reads import watching
from knowstream.run.record import Record
from knowstream.run.sums import Sums
from knowstream.run.tables import Request, outdated


class Selector:
    def __init__(
        self, engine: Engine, journal: Journal, method: Measurement, options: dict[str, Any]
    ) -> None:
        self.engine, self.run, self.journal = engine, engine.run, journal
        self.method, self.options, self.overwrite = method, options, engine.options.overwrite
        self.stem = options.get("select", "kape")

    def select(
        self, experiments: list[Experiment], select: Callable, name: str, set_aside: Iterable[Case]
    ) -> Neurons:
        keys = {case.key for experiment in experiments for case in experiment.cases}
        if len(keys) < sum(len(experiment.cases) for experiment in experiments):
            raise ValueError("A case can be added up in only one of the Experiments.")
        cases = [case for case in self.run.cases if case.key in keys]
        aside = sorted({question_hash(case.question) for case in set_aside})
        counted = digest([case.key for case in cases], self.options.get("tokens"), *aside)
        tallies = digest([[e.tally, [case.key for case in e.cases]] for e in experiments])
        requests = self.method.requests(experiments)
        made_from = self.method.made_from(experiments[0].table)
        with self.engine.turns.claimed("kape"), watching(self.method.reads):
            stored = self.stored()
            file = self.file_for(stored, name)
            if self.overwrite:
                stored = {}
            records = {other: self.run.ledger.record(other.stem)[0] for other in stored}
            if file in stored and (changed := made_from.changed(records[file])):
                raise outdated(file, changed)
            # Another selection from the same sums needs no model.
            same = [
                other
                for other, (_, about) in stored.items()
                if (about["counted"], about.get("tallies", tallies)) == (counted, tallies)
                if not made_from.changed(records[other])
            ]
            if same:
                source = file if file in same else same[0]
                (sums, about), record = stored[source], records[source]
            else:
                sums, tokens = self.add_up(experiments, requests, made_from)
                about = {
                    **vars(self.run.identity),
                    **sums.attrs,
                    "model": label_of(self.run.identity.model),
                }
                about |= {"counted": counted, "tallies": tallies, "tokens": tokens}
                about["questions"] = sorted({question_hash(case.question) for case in cases})
                about, sums.attrs = about | ({"set_aside": aside} if aside else {}), {}
                record = Record(made_from.present({case.id for case in cases}))
            table = select(sums, about["tokens"], HALVES, self.options)
            about = about | {"options": self.options}
            is_new = file not in same or stored[file][1] != about
            if (is_new or not stored[file][0].equals(table)) and not self.run.is_dry:
                self.journal.changed = True
                with self.run.locked():
                    self.journal.record_table(self.run, file.name)
                    write_parquet(file, table, about | record.as_about())
        return Neurons(file, table, about | {"layers": self.run.info["layers"]})

    def stored(self) -> dict[Path, tuple[pd.DataFrame, dict[str, Any]]]:
        stored = {}
        for file in sorted(self.run.path.glob(f"{self.stem}*.parquet")):
            with suppress(UserError) if self.overwrite else nullcontext():
                if file.name in self.run.table_files():
                    stored[file] = read_neurons(file)
        return stored

    def file_for(self, stored: dict[Path, Any], name: str) -> Path:
        """STEM.parquet if it is free or has these options; or else a file named by what differs."""

        def named(text: str) -> Path:
            plain = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")
            stem = f"{self.stem}-{plain}" if text else self.stem
            return self.run.path / f"{stem}.parquet"

        theirs = stored[named(name)][1]["options"] if named(name) in stored else self.options
        if theirs == self.options or (name and self.overwrite):
            return named(name)
        if name:
            raise UserError(
                f"{named(name)} holds another selection. Choose another name, or --overwrite."
            )
        return named(" ".join(f"{o} {v}" for o, v in self.options.items() if theirs.get(o) != v))

    def add_up(
        self, experiments: list[Experiment], requests: list[Request], made_from: MadeFrom
    ) -> tuple[pd.DataFrame, dict[str, int]]:
        """Each experiment is one tally, and its table's name says what is added up."""
        summed, method, items = experiments[0].table, self.method, {}
        for request in requests:
            for case in request.cases:
                tokens = method.encode(case)
                reason = self.engine.loaded.encoder.too_long(tokens)
                if reason := reason or method.plan(request, tokens, request.cells[0]):
                    self.journal.skipped[case.condition, reason] += 1
                else:
                    items[case.key] = tokens, request.cells
        self.journal.usable = bool(items)
        self.journal.require_results(self.run)
        tallies = {e.tally: [case for case in e.cases if case.key in items] for e in experiments}
        sums = Sums(self.engine, self.journal, summed, tallies, made_from)
        return sums.total(
            lambda left: (method.task("kape", summed=summed), [items[c.key] for c in left])
        )
