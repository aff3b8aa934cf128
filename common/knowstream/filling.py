"""Find what tables lack, measure it, and store each job's rows as they come."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from knowstream.cases.case import KEY_COLUMNS, Case
from knowstream.run.tables import Cell, Key, Table

if TYPE_CHECKING:
    from knowstream.model.tokens import Tokens
    from knowstream.step import Step


@dataclass
class Wanted:
    """These cells of a table, on these cases. `lacks` says why a cell cannot be measured, if so."""

    table: str
    cases: list[Case]
    cells: list[Cell]
    lacks: Callable[[Tokens, Cell], str | None]

    def left(self, table: Table, case: Case) -> list[Cell]:
        return [c for c in self.cells if not (table.has(case.key, c) or table.reason(case.key, c))]

    def is_in(self, table: Table) -> bool:
        return not any(self.left(table, case) for case in self.cases)


def plan(
    step: Step, asked: list[tuple[Wanted, Table]], ids: set[str], new_tokens: int
) -> list[tuple[Tokens, list[Cell]]]:
    """What is left to measure on these ids. If nothing is, the model is not loaded."""
    items: dict[Key, tuple[Tokens, list[Cell]]] = {}
    for wanted, table in asked:
        for case in wanted.cases:
            if case.id not in ids or not (left := wanted.left(table, case)):
                continue
            step.changed = True
            encoder = step.engine.loaded.encoder
            if case.key not in items:
                items[case.key] = encoder.encode(case), []
            tokens, possible = items[case.key]
            for cell in left:
                if reason := encoder.too_long(tokens, new_tokens) or wanted.lacks(tokens, cell):
                    table.skip(case.key, cell, reason)
                else:
                    possible.append(cell)
    return [item for item in items.values() if item[1]]


def compute(
    step: Step,
    tables: list[Table],
    items: list[tuple[Tokens, list[Cell]]],
    measure: Callable[..., list[dict[str, Any]]],
    annotate: Callable[[Case, dict[str, Any]], None] | None,
    task: dict[str, Any],
) -> None:
    if not items:
        return
    from knowstream.model.jobs import Task

    def table_of(row: dict[str, Any]) -> Table:
        fitting = (t for t in tables if row.keys() >= set(t.columns[len(KEY_COLUMNS) :]))
        return max(fitting, key=lambda table: len(table.columns))

    cases = {case.key: case for case in step.run.cases}
    asked = {tokens.key: cells for tokens, cells in items}
    for done, rows in step.engine.runner.map(Task(tables[0].name, measure, **task), items):
        by_case: dict[Key, list[dict[str, Any]]] = {key: [] for key in done}
        for row in rows:
            by_case[row.pop("case")].append(row)
        for key, own in by_case.items():
            if not all(math.isfinite(v) for r in own for v in r.values() if type(v) is float):
                for cell in asked[key]:
                    table_of(cell).skip(key, cell, "a value was not finite")
                continue
            for row in own if annotate else ():
                annotate(cases[key], row)  # type: ignore[misc]
            named, ran = dict(zip(KEY_COLUMNS, key, strict=True)), step.engine.ran()
            for table in tables:  # all at once, so that Ctrl-C cannot leave half a cell
                mine = own if len(tables) == 1 else [r for r in own if table_of(r) is table]
                table.add([{**named, **row, **ran} for row in mine])
        for table in tables:
            table.flush()
