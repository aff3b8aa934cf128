"""`step.measure`: a script's `variants`, `trace` and `rows`."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import Any

from knowstream.files.twins import with_twins
from knowstream.model.tokens import Skip, Tokens
from knowstream.model.variant import Variant, hand_out
from knowstream.run.engine import Engine
from knowstream.run.experiment import Experiment, Method, Row, skipped, with_columns
from knowstream.run.reads import Reads
from knowstream.run.record import Cell
from knowstream.run.tables import Request

Planned = tuple[str, Experiment, list[Variant]]  # a table's name, and what a case has for it


class Measurement(Method):
    """`how` goes to `model.measure.run`."""

    def __init__(
        self,
        engine: Engine,
        variants: Callable[..., Iterable[Variant]],
        trace: Callable,
        rows: Callable[..., Iterable[Row]] | None = None,
        instead: str = "",
        spans: dict[str, Callable[[Tokens], Iterable[int]]] | None = None,
        reads: Reads | None = None,
        script: str = "",
        **how: Any,
    ) -> None:
        flags = sorted(name for name in how if how[name] is True)
        super().__init__(engine, [variants, trace, rows], flags, spans, reads, script)
        self.variants, self.make_rows = variants, rows
        self.settings, self.instead = {"trace": trace, **how}, instead
        self.new_tokens = how.get("new_tokens", 0)
        self.planned: dict[Tokens, list[Planned]] = {}

    def plan(self, request: Request, case: Tokens, cell: Cell) -> str | None:
        name, model = json.dumps([request.table, cell]), self.engine.loaded.model
        try:
            variants = list(self.variants(model, case, self.experiments[name]))
        except Skip as reason:
            return str(reason)
        for variant in variants:
            variant.experiment = name
            if any(w.start < 0 or w.stop > model.layers for w in variant.windows):
                raise ValueError(f"A window has to lie within range({model.layers}), the layers.")
        if variants:
            case.variants += variants
            planned = request.table, self.experiments[name], variants
            self.planned.setdefault(case, []).append(planned)
        return None if variants else "nothing to measure"

    def task(self, name: str, **settings: Any) -> Any:
        from knowstream.model import jobs, measure
        from knowstream.model.workload import slow_workload, workload

        layers = self.engine.loaded.model.layers
        first_order = self.settings.get("first_order", False)
        gradients = first_order or self.settings.get("gradients", False)
        together = self.settings.get("windows_together", True)
        options = self.engine.options
        how = self.new_tokens, gradients, first_order, not options.remote, together
        unchanged = self.settings.get("unchanged", True)
        load = cache(lambda case: workload(case, layers, *how, options.batch_tokens, unchanged))
        slow_load = cache(lambda case: slow_workload(case, layers, *how[:3]))
        fast = jobs.Task(
            name,
            measure.measure_sums if settings else measure.measure,
            self.settings | settings,
            gradients=gradients,
            reduce=measure.add_up if settings else None,
            instead=self.instead or "another method",
            size=lambda case, _: load(case).share,
            cost=lambda case, _: (load(case).passes, load(case).tokens),
            handed=lambda case: load(case).handed,
            names=self.code.attributes,
            code=self.job_name(),
            in_portions=not (settings or first_order),
            generates=bool(self.new_tokens),
        )
        slow = replace(
            fast,
            settings=fast.settings | {"alone": True},
            alone=True,
            size=None,
            cost=lambda case, _: (slow_load(case).passes, slow_load(case).tokens),
            handed=lambda case: slow_load(case).handed,
        )
        return slow if self.settings.get("alone") else replace(fast, proof=self.proof, slowly=slow)

    def give_results(self, name: str, cases: list[Tokens]) -> None:
        """Measure the cases' variants, for a caller that stores nothing."""
        by_key = {case.key: case for case in cases}
        measured_fast = []
        for done, rows in self.engine.runner.map(self.task(name), [(case, []) for case in cases]):
            for row in rows:
                hand_out(row["results"], by_key[row["case"]].variants)
            if not self.proof.why_slow:
                measured_fast += [by_key[key] for key in done]
        if measured_fast and self.proof.differs:
            self.give_results(name, measured_fast)

    def rows(self, case: Tokens, returned: list[Row]) -> list[tuple[str, Row]]:
        results = returned[0]["results"]
        planned = self.planned.pop(case)
        usual = self.rows_by_experiment(case, planned, results)
        if len(results[0]) > 3:
            twins = self.rows_by_experiment(case, planned, [measured[3] for measured in results])
            usual = [*map(with_twins, usual, twins + [[]] * len(usual))]
        case.variants = []
        by_table = zip(planned, usual, strict=False)  # A result that is not finite has one row.
        return [(table, row) for (table, *_), rows in by_table for row in rows]

    def rows_by_experiment(
        self, case: Tokens, planned: list[Planned], results: list[Any]
    ) -> list[list[Row]]:
        hand_out(results, case.variants)
        for variant in case.variants if self.new_tokens else ():
            response = variant.result["response"]
            if response is None:
                return [[{"logits": float("nan")}]]  # which makes the case a counted skip
            variant.result["response"] = self.engine.loaded.encoder.decode(response)
        return [self.rows_of(case, experiment, variants) for _, experiment, variants in planned]

    def rows_of(self, case: Tokens, experiment: Experiment, variants: list[Variant]) -> list[Row]:
        assert self.make_rows is not None
        try:
            rows = [*self.make_rows(case, experiment, variants)]
        except Skip as reason:
            return skipped(experiment, str(reason))
        return with_columns(experiment, rows) or skipped(experiment, "`rows` gave no row")
