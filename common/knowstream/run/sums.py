"""Values per neuron that are added up over cases, and kept as parts that add up too."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from knowstream.cases.case import Case
from knowstream.errors import NothingToDo
from knowstream.hashing import digest
from knowstream.run.answering import refuse_overflow
from knowstream.run.engine import Engine
from knowstream.run.journal import Journal
from knowstream.run.made_from import MadeFrom
from knowstream.run.parts import Parts
from knowstream.run.record import Record

Part = tuple[pd.DataFrame, dict[str, Any]]
WORK_PER_SAVE = 20  # after a save, work goes on for this many times as long as the save took


class Sums:
    """Each process keeps one part up to date: its sums so far, and the cases that are in them.

    `tallies` names the sums, and gives each one's cases. A sum's column is `SUMMED_TALLY`. Any
    command may use a part that was made from the same sources.
    """

    def __init__(
        self,
        engine: Engine,
        journal: Journal,
        summed: str,
        tallies: dict[str, list[Case]],
        made_from: MadeFrom,
    ) -> None:
        self.engine, self.journal, self.summed, self.names = engine, journal, summed, [*tallies]
        self.tally = {case.key: name for name, cases in tallies.items() for case in cases}
        self.cases = [case for cases in tallies.values() for case in cases]
        self.made_from = made_from
        self.parts = Parts(engine.run, name := f"sums-{digest(summed)}")
        if engine.options.overwrite:  # the old sums go too, or a larger --limit would find them
            journal.attempts.append(self.parts)
            self.parts = Parts(engine.run, f"{name}-{digest(sorted(self.tally))}")
            journal.attempts.append(self.parts)

    def usable(self) -> tuple[list[Part], list[Case]]:
        """Parts that count each wanted case at most once and no other; and the cases left."""
        left, chosen = {case.key: case for case in self.cases}, []
        parts = [(*part, Record.stated_in(part[1])) for part in self.parts.read()]
        parts = [part for part in parts if not self.made_from.changed(part[2])]
        for *_, record in parts:
            self.made_from.recall_checks(record)
        for counts, about, record in parts:
            keys = {tuple(key): tally for *key, tally in about["cases"]}
            is_wanted = keys.keys() <= left.keys() and keys.items() <= self.tally.items()
            if is_wanted and not self.made_from.doubted(record):
                chosen.append((counts, about))
                left = {key: case for key, case in left.items() if key not in keys}
        return chosen, list(left.values())

    def total(self, work: Callable[[list[Case]], tuple[Any, list]]) -> tuple[pd.DataFrame, dict]:
        """The sums per neuron, with where they were taken as `attrs`; and how many tokens each
        tally has. `work(cases)` gives the task and the items for cases that are in no part yet."""
        turns = self.engine.turns
        for shard in turns.shares("kape", whole=self.engine.options.caller.in_all):
            ids = shard.of(case.id for case in self.cases)
            while cases := [case for case in self.usable()[1] if case.id in ids]:
                why_slow = self.made_from.checks.proof.why_slow
                self.add(*work(cases))
                if self.made_from.checks.proof.why_slow == why_slow:
                    break
        chosen, left = self.usable()
        if left:
            turns.stop_short()
        bad = [key for _, about in chosen for key in about["bad"]]
        self.journal.skipped.update((key[1], "a value was not finite") for key in bad)
        tokens = {name: sum(about["tokens"][name] for _, about in chosen) for name in self.names}
        finite = self.tally.keys() - {*map(tuple, bad)}
        if {case.condition for case in self.cases} - {condition for _, condition, _ in finite}:
            raise NothingToDo(
                "No case of one condition has finite activations. Build the run with --dtype "
                "float32."
            )
        table, sums = chosen[0][0], [f"{self.summed}_{name}" for name in self.names]
        table[sums] = sum(counts[sums] for counts, _ in chosen)
        table.attrs = chosen[-1][1]["ran"]
        return table, tokens

    def add(self, task: Any, items: list[Any]) -> None:
        """A large model has millions of sums, so they are not saved after every job. An error or
        Ctrl-C loses no finished job, and a kill only those since the last save. This ends early
        if the trace leaves the fast way, since the sums so far may then be wrong."""
        proof = self.made_from.checks.proof
        why_slow = proof.why_slow
        self.journal.changed, file = True, None
        tallies: list[dict[str, Any]] = []
        counted: list[Any] = []
        saved, next_save = 0, time.monotonic()
        try:
            for done, rows in self.engine.runner.map(task, items):
                if proof.why_slow != why_slow:
                    saved = len(counted)  # What is not saved yet would pass for the slow way's.
                    return
                for key in (key for row in rows for key in row["bad"]):
                    refuse_overflow(self.engine, key)
                tallies, counted = task.reduce(tallies + rows), counted + done
                if (started := time.monotonic()) >= next_save:
                    file, saved = self.save(tallies, counted, file), len(counted)
                    next_save = (now := time.monotonic()) + WORK_PER_SAVE * (now - started)
        finally:
            if len(counted) > saved:
                self.save(tallies, counted, file)

    def save(self, tallies: list[dict[str, Any]], counted: list[Any], file: Path | None) -> Path:
        layer, neuron = np.indices(tallies[0][self.summed].shape).reshape(2, -1)
        counts = pd.DataFrame({"layer": layer, "neuron": neuron})
        tokens = dict.fromkeys(self.names, 0)
        counts[[f"{self.summed}_{name}" for name in self.names]] = 0
        for tally in tallies:
            sums = tally[self.summed].flatten()
            whole = (sums == sums.long()).all()  # counts are stored as whole numbers
            counts[f"{self.summed}_{tally['tally']}"] = (sums.long() if whole else sums).numpy()
            tokens[tally["tally"]] = tally["tokens"]
        bad = [key for tally in tallies for key in tally["bad"]]
        about = Record(self.made_from.present({key[0] for key in counted})).as_about()
        about["cases"] = [[*key, self.tally[tuple(key)]] for key in counted]
        about |= {"bad": bad, "tokens": tokens, "ran": self.engine.ran()}
        return self.parts.add(counts, about, file)
