"""`knowstream.filling`: a `measure(model, cases, cells)` that packs its own batches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from knowstream.cases.case import Case
from knowstream.errors import warn
from knowstream.legacy.fingerprint import code_of
from knowstream.model.tokens import Tokens
from knowstream.run.engine import Engine
from knowstream.run.measuring import Item, Row, table_of
from knowstream.run.tables import Cell, Request, Table


@dataclass
class Wanted(Request):
    """`lacks` says why a cell cannot be measured, if so."""

    lacks: Callable[[Tokens, Cell], str | None]


class CellMethod:
    """The `measuring.Method` of such a function. `tables` gives those that its rows go into."""

    def __init__(
        self,
        engine: Engine,
        tables: Callable[[], list[Table]],
        measure: Any,
        annotate: Any,
        new_tokens: int,
        task: dict[str, Any],
    ) -> None:
        self.engine, self.tables, self.measure, self.annotate = engine, tables, measure, annotate
        self.new_tokens, self.task_fields, self.code = new_tokens, task, code_of(measure)

    def meet_unmarked(self, file: Path) -> None:
        warn(
            f"{file.name} is older than fingerprints, so its rows are taken for this script's. If "
            "other code measured them, add --overwrite or --as NAME."
        )

    def encode(self, case: Case) -> Tokens:
        return self.engine.loaded.encoder.encode(
            replace(case, lead="") if self.new_tokens else case
        )

    def plan(self, request: Any, case: Tokens, cell: Cell) -> str | None:
        return request.lacks(case, cell)

    def task(self, name: str) -> Any:
        from knowstream.model.jobs import Task

        return Task(name, self.measure, code=self.code, **self.task_fields)

    def rows(self, case: Tokens, returned: list[Row]) -> list[tuple[str, Row]]:
        for row in returned if self.annotate else ():
            self.annotate(case.text, row)
        tables = self.tables()
        return [((table_of(tables, r) if tables[1:] else tables[0]).name, r) for r in returned]


def plan(step: Any, asked: list[tuple[Any, Table]], ids: set[str], new_tokens: int) -> list[Item]:
    return step.measurer.plan(asked, ids, CellMethod(step.engine, list, None, None, new_tokens, {}))


def compute(
    step: Any, tables: list[Table], items: list[Item], measure: Any, annotate: Any, task: dict
) -> None:
    cases = {case.key: case for case in step.run.cases}
    for tokens, _ in items:
        tokens.text = cases[tokens.key]
    method = CellMethod(step.engine, lambda: tables, measure, annotate, 0, task)
    step.measurer.compute({table.name: table for table in tables}, items, method)
