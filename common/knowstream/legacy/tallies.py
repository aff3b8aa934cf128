"""`knowstream.tallies`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pandas as pd

from knowstream.cases.case import Case
from knowstream.legacy.fingerprint import code_of
from knowstream.run.fingerprint import version
from knowstream.run.neurons import HALVES, KINDS, half_of
from knowstream.run.sums import Sums

TALLIES = [f"{kind}_{half}" for kind in KINDS for half in HALVES]


def tally_of(case: Case) -> str:
    return f"{'ik' if case.condition == 'closed_book' else 'ek'}_{HALVES[half_of(case.question)]}"


class Tallies(Sums):
    def __init__(self, step: Any, cases: list[Case], summed: str, **task: Any) -> None:
        self.step, self.summed, self.task = step, summed, task
        names = TALLIES if summed == "fired" else HALVES
        tallies = {name: [c for c in cases if self.tally_of(c) == name] for name in names}
        super().__init__(step.engine, step.journal, summed, tallies, task.get("settings"))

    def tally_of(self, case: Case) -> str:
        return tally_of(case) if self.summed == "fired" else HALVES[half_of(case.question)]

    def work(self, cases: list[Case], measure: Callable, add_up: Callable) -> tuple[Any, list]:
        from knowstream.model.jobs import Task

        encode = self.engine.loaded.encoder.encode
        items = [(encode(case), [{"tally": self.tally_of(case)}]) for case in cases]
        return Task("kape", measure, reduce=add_up, code=code_of(measure), **self.task), items

    def complete(self, measure: Callable, add_up: Callable) -> tuple[pd.DataFrame, dict[str, int]]:
        if edited := version(code_of(measure)):  # its sums must not join a released script's
            self.parts.folder = self.parts.folder.with_name(f"{self.parts.folder.name}-{edited}")
        return self.total(lambda cases: self.work(cases, measure, add_up))

    def count(self, cases: list[Case], measure: Callable, add_up: Callable) -> None:
        self.add(*self.work(cases, measure, add_up))
