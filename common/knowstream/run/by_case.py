"""`step.each`: one function that gets the nnsight model and a case, and returns rows."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from knowstream.errors import UserError, warn
from knowstream.files.twins import with_twins
from knowstream.model.tokens import Tokens
from knowstream.run.engine import Engine
from knowstream.run.experiment import Experiment, Method, Row, skipped, with_columns
from knowstream.run.record import Cell
from knowstream.run.tables import Request


class EachCase(Method):
    """It measures one experiment, whose data and columns are arguments of `measure`."""

    is_plain = True

    def __init__(
        self, engine: Engine, measure: Callable, attention_weights: bool, **sources: Any
    ) -> None:
        flags = ["attention_weights"] if attention_weights else []
        super().__init__(engine, [measure], flags, **sources)
        self.measure = measure
        self.attention_weights = attention_weights
        self.table = ""

    @property
    def experiment(self) -> Experiment:
        (experiment,) = self.experiments.values()
        return experiment

    def plan(self, request: Request, case: Tokens, cell: Cell) -> str | None:
        self.table = request.table
        self.take_along(case)
        return None

    def task(self, name: str) -> Any:
        from knowstream.model.each import measure_case
        from knowstream.model.jobs import Task

        if self.engine.options.dry_run:
            warn(f"{name} is counted as one pass for each case. Multiply by the traces it opens.")
        data = self.experiment.data
        arguments = {key: data[key] for key in dict.keys(data)} | self.experiment.columns
        try:
            inspect.signature(self.measure).bind("net", "case", **arguments)
        except TypeError as error:
            call = ", ".join(["net", "case", *arguments])
            raise UserError(f"The function of step.each has to take ({call}): {error}.") from None
        return Task(
            name,
            measure_case,
            {"measure": partial(self.measure, **arguments)},
            alone=True,
            cost=lambda case, _: (1, len(case.prompt)),
            code=self.job_name(),
            eager=self.attention_weights,
        )

    def rows(self, case: Tokens, returned: list[Row]) -> list[tuple[str, Row]]:
        (result,) = returned
        rows = [{name: stored(row[name]) for name in row} for row in result.get("rows", [])]
        for row in rows:
            for name, value in self.experiment.columns.items():
                if row.get(name, value) != value:
                    raise UserError(f"A row has its own `{name}`, beside step.each's. Rename one.")
        twins = with_columns(self.experiment, result.get("twins", []))
        rows = with_twins(with_columns(self.experiment, rows), twins)
        reason = result.get("skipped", "the function gave no row")
        return [(self.table, row) for row in rows or skipped(self.experiment, reason)]


def stored(value: Any) -> Any:
    """A value as a Parquet cell can hold it: an array with several axes becomes lists of arrays."""
    if isinstance(value, dict):
        return {name: stored(part) for name, part in value.items()}
    if isinstance(value, list):
        return [stored(part) for part in value]
    if not hasattr(value, "ndim"):
        return value
    array = np.asarray(value)
    if array.ndim > 1:
        return [stored(part) for part in array]
    return array if array.ndim else array.item()


def as_array(rows: pd.DataFrame, column: str) -> np.ndarray:
    """One column of a table as (row, ...). It is the reverse of `stored`."""

    def stacked(cells: Any) -> Any:
        is_nested = getattr(cells, "dtype", None) == np.dtype(object)
        return np.stack([stacked(cell) for cell in cells]) if is_nested else np.asarray(cells)

    if column not in rows:
        raise UserError(f"The rows have no column `{column}`. They have {', '.join(rows)}.")
    try:
        return stacked(rows[column].to_numpy())
    except ValueError:
        raise UserError(
            f"The values of `{column}` differ in length or are empty, so they make no array. "
            "Take them one by one from step.gathered."
        ) from None
