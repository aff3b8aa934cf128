"""`step.fit`: steps of which each needs the rows of the one before.

Each step is an experiment like any other. But a job goes on to the later steps by itself, with a
copy of the optimiser, so that they need not wait in a server's queue one by one. Its results are
used only for the very data from which they were measured.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from knowstream.cases.case import Case
from knowstream.hashing import digest
from knowstream.model.proof import Proof
from knowstream.model.tokens import Tokens
from knowstream.run.by_variants import Measurement
from knowstream.run.experiment import Row
from knowstream.run.fingerprint import fingerprint
from knowstream.run.tables import Request


@dataclass
class Fit:
    """What the steps of one fit share."""

    optimiser: Any
    columns: dict[str, Any]
    draws: list[list[Case]]  # the cases of the present step, and of each later one
    proof: Proof = field(default_factory=Proof)
    ahead: dict[str, Row] = field(default_factory=dict)  # what jobs have returned, by `name_of`
    encoded: dict[tuple, Tokens] = field(default_factory=dict)

    def name_of(self, data: dict[str, Any], key: tuple) -> str:
        return digest(data, key, self.proof.why_slow)


class FitStep(Measurement):
    has_twins = False
    fit: Fit

    def results(self, name: str, items: list[Any]) -> Iterator[tuple[list[Any], list[Row]]]:
        fit, keys = self.fit, [case.key for case, _ in items]
        if not all(fit.name_of(fit.optimiser.data, key) in fit.ahead for key in keys):
            self.run_job(name)
        if not self.engine.options.dry_run:
            yield keys, [dict(fit.ahead[fit.name_of(fit.optimiser.data, key)]) for key in keys]

    def run_job(self, name: str) -> None:
        """Measure this step, and as many of the later ones as one job has time for."""
        fit, cases = self.fit, self.planned_cases(name)
        steps: dict[Tokens, list[Any]] = {}
        for draw in fit.draws:
            if some := [cases[case.key] for case in draw if case.key in cases]:
                step = copy.copy(max(some, key=lambda case: len(case.prompt)))
                step.key = f"{len(steps):09}", "", ""
                step.form = ""
                steps[step] = [(case, []) for case in some]
        task = self.task_of_steps(self.task(name), steps)
        fit.ahead = {}
        with closing(self.engine.runner.map(task, [(step, []) for step in steps])) as jobs:
            _, measured = next(jobs, ([], []))
        for of_step in measured:
            for row in of_step["returned"]:
                fit.ahead[fit.name_of(of_step["data"], row["case"])] = row

    def planned_cases(self, name: str) -> dict[tuple, Tokens]:
        """The cases that can be measured. Their variants show how large they are."""
        fit, (experiment,) = self.fit, self.experiments.values()
        planned = {}
        for case in {case.key: case for draw in fit.draws for case in draw}.values():
            if case.key not in fit.encoded:
                fit.encoded[case.key] = self.encode(case)
                self.take_along(fit.encoded[case.key])
            tokens = fit.encoded[case.key]
            tokens.variants = []
            is_too_long = self.engine.loaded.encoder.too_long(tokens)
            if not (is_too_long or self.plan(Request(name, [], []), tokens, experiment.columns)):
                planned[case.key] = tokens
        return planned

    def task_of_steps(self, task: Any, steps: dict[Tokens, list[Any]]) -> Any:
        """From the task that measures cases, the one that measures whole steps."""
        from knowstream.model.fit_steps import FitSteps
        from knowstream.model.jobs import in_order

        fit, runner, (name,) = self.fit, self.engine.runner, self.experiments
        assert self.make_rows is not None
        task = replace(task, in_portions=False)
        asked = digest([[(c.key, c.prompt, c.answers) for c, _ in some] for some in steps.values()])
        return replace(
            task,
            measure=FitSteps(self.variants, self.make_rows, fit.optimiser, fit.columns, name),
            size=lambda step, _: 1,
            cost=lambda step, _: runner.work_of(task, steps[step]),
            handed=lambda step: sum(task.handed(case) for case, _ in steps[step]),
            batches_of=lambda step: runner.batches(task, in_order(steps[step], task)),
            code=fingerprint(task.code, name, fit.optimiser, asked),
            slowly=task.slowly and self.task_of_steps(task.slowly, steps),
        )
