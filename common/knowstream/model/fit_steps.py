"""A job's work for `step.fit`: one step after the other. Travels to the server."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import suppress
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

from knowstream.model.measure import measure
from knowstream.model.tokens import Skip, Tokens
from knowstream.model.traced import Model
from knowstream.model.variant import hand_out

Row = dict[str, Any]
KEY = ("id", "condition", "variant")


class FitSteps:
    """A measurement whose every batch is one step. It keeps an optimiser of its own up to date."""

    def __init__(
        self, variants: Callable, rows: Callable, optimiser: Any, columns: dict[str, Any], name: str
    ) -> None:
        self.variants, self.rows, self.columns, self.name = variants, rows, columns, name
        self.start = self.optimiser = optimiser

    def __call__(self, model: Model, steps: list[Tokens], batches: Any, **method: Any) -> list[Row]:
        """`steps` has one stand-in for the step, and `batches` has its cases."""
        (step,) = steps
        if not int(step.key[0]):  # the job's first, also if the job is tried again
            self.optimiser = copy.deepcopy(self.start)
        data = copy.deepcopy(self.optimiser.data)
        experiment = SimpleNamespace(**data, **self.columns)
        returned, rows = [], []
        for cases, _ in batches:
            cases = [case for case in cases if self.plan(model, case, experiment)]
            measured = measure(model, cases, [], **method) if cases else []
            for case, of_case in zip(cases, measured, strict=True):
                hand_out(of_case["results"], case.variants)
                named = dict(zip(KEY, case.key, strict=True))
                with suppress(Skip):
                    rows += [named | row for row in self.rows(case, experiment, case.variants)]
            returned += measured
        if rows:
            self.optimiser.update(sorted(rows, key=itemgetter(*KEY)))
        return [{"data": data, "returned": returned}]

    def plan(self, model: Model, case: Tokens, experiment: Any) -> bool:
        """Give the case its variants for this step. Returns whether it has any."""
        try:
            case.variants = list(self.variants(model, case, experiment))
        except Skip:
            return False
        for variant in case.variants:
            variant.experiment = self.name
        return bool(case.variants)
