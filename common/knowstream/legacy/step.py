"""`knowstream.step`: today's step, with the methods and attributes that it once had."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import reduce
from typing import Any, NoReturn

import pandas as pd

from knowstream.cases.case import Case
from knowstream.cli import step
from knowstream.legacy import filling
from knowstream.legacy.begun import Begun
from knowstream.run import building
from knowstream.run.engine import Engine
from knowstream.run.options import Options
from knowstream.run.row_names import RowNames
from knowstream.run.shards import Shard
from knowstream.run.tables import Cell, Table

SAVE_EVERY_SECONDS = 0


def moved(path: str) -> Any:
    """A property that stands for an attribute of one of the step's parts."""
    *parts, name = path.split(".")
    return property(
        lambda self: getattr(reduce(getattr, parts, self), name),
        lambda self, value: setattr(reduce(getattr, parts, self), name, value),
    )


class Step(step.Step):
    changed, usable = moved("journal.changed"), moved("journal.usable")
    skipped, written = moved("journal.skipped"), moved("journal.written")
    attempts, held = moved("journal.attempts"), moved("journal.held")
    started, drawn_from = moved("journal.started"), moved("journal.drawn_from")
    tables, unsettled = moved("measurer.tables"), moved("measurer.unmerged")
    shard, replaces = moved("engine.turns.shard"), moved("engine.replaces")
    options, run = moved("engine.options"), moved("engine.run")
    own_options = moved("script_options")

    def __init__(self, name: str, options: Options, own_options: dict[str, Any]) -> None:
        super().__init__(name, options, own_options)

    @property
    def begun(self) -> Begun:
        return Begun(self.run, self.name)

    def start_anew(self) -> None:
        self.engine = Engine(self.options, self.run, anew=True)

    def stage(self, inputs: str) -> None:
        self.engine = building.staged(self.engine, inputs)

    def claimed(self, name: str) -> AbstractContextManager[None]:
        return self.engine.turns.claimed(name)

    def shares(self, name: str, whole: bool = False, wait: bool = False) -> Iterator[Shard]:
        return self.engine.turns.shares(name, whole, wait)

    def stop_short(self) -> NoReturn:
        self.engine.turns.stop_short()

    def fill(
        self,
        name: str,
        cases: list[Case],
        cells: list[Cell],
        measure: Callable,
        lacks: Callable,
        *,
        annotate: Callable | None = None,
        new_tokens: int = 0,
        **task: Any,
    ) -> None:
        wanted = [filling.Wanted(name, cases, cells, lacks)]
        self.fill_together(wanted, measure, annotate=annotate, new_tokens=new_tokens, **task)

    def fill_together(
        self,
        wanted: list[filling.Wanted],
        measure: Callable,
        *,
        annotate: Callable | None = None,
        new_tokens: int = 0,
        whole: bool = False,
        **task: Any,
    ) -> None:
        requests = [
            filling.Wanted(w.table + self.suffix, w.cases, w.cells, w.lacks) for w in wanted
        ]
        names, measurer = {r.table for r in requests if r.cases and r.cells}, self.measurer
        method = filling.CellMethod(
            self.engine,
            lambda: [measurer.tables[n] for n in names],
            measure,
            annotate,
            new_tokens,
            task,
        )
        measurer.fill([*requests], method, whole)

    def plan(
        self, table: Table, cases: list[Case], cells: list[Cell], lacks: Any, new_tokens: int
    ) -> list[Any]:
        if self.options.overwrite and not table.attempt:
            table.measured, table.skips = RowNames(), {}
        asked = [(filling.Wanted(table.name, cases, cells, lacks), table)]
        return filling.plan(self, asked, {case.id for case in cases}, new_tokens)

    def compute(self, table: Table, items: list, measure: Any, annotate: Any, task: dict) -> None:
        filling.compute(self, [table], items, measure, annotate, task)

    def merge(self, table: Table) -> None:
        self.measurer.merge(table)

    def take_stock(self) -> None:
        self.measurer.merge_all()

    def record_table(self, file: str) -> None:
        self.journal.record_table(self.run, file)

    def rows(self, name: str, compact: bool = False) -> pd.DataFrame:
        return super().rows(name, compact)

    def require_results(self) -> None:
        self.journal.require_results(self.run)
