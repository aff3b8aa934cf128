"""`step.report`: from per-case rows to summaries, figures, a printed table and a sentence.

A label is a column whose values are never averaged together. The experiments' columns are labels,
and so are those that a script names in `by`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from knowstream.cases.case import CONDITIONS, KEY_COLUMNS
from knowstream.errors import UserError
from knowstream.files.chunks import Chunks, Rows, as_chunks
from knowstream.results import charts, findings, stages, stats
from knowstream.results.outputs import Outputs
from knowstream.run.experiment import Experiment

CASE = ["group", "dataset", *KEY_COLUMNS]


@dataclass
class Printed:
    """What a report adds to the end of a step, and the `summary` behind its sentences."""

    title: str
    table: pd.DataFrame
    sentences: list[str]
    summary: pd.DataFrame


@dataclass
class Reporter:
    outputs: Outputs
    layers: int
    experiments: list[Experiment]  # what the command has given to `step.measure`

    def report(
        self,
        name: str,
        title: str,
        rows: Rows,
        measures: str | dict[str, str],
        *,
        over: str = "layer",
        by: Sequence[str] = (),
        cuts: list[int] | None = None,
        minus: str | None = "gold",
        usual: dict[str, Any] | None = None,
        same_y: bool = True,
        first: dict[str, int] | None = None,
        printed: str | None = None,
    ) -> Printed:
        """Write the summaries and figures. docs/api.md explains the arguments."""
        chunks = as_chunks(rows)
        columns = next(([*chunk] for chunk in chunks), [])
        if not columns:
            return Printed(title, pd.DataFrame(), [], pd.DataFrame())
        if cuts and over != "layer":
            raise UserError("step.report takes `cuts` only over layers. Leave it or `over` out.")
        axes = {"value": measures} if isinstance(measures, str) else measures
        printed_measure = next(iter(axes))
        usual = usual or {}
        of_experiments = [column for column in self.experiment_columns() if column in columns]
        by = [by] if isinstance(by, str) else by
        apart_anyway = (over, "group", "dataset", "condition", "measure")
        labels = [*dict.fromkeys([*of_experiments, *by, *usual])]
        labels = [label for label in labels if label not in apart_anyway]
        kept = labels if over == "condition" else [*labels, over]
        check_columns(columns, [*CASE, *kept, *axes], [*of_experiments, *by], cuts)
        self.check_baseline(minus)
        check_labels(chunks, kept, [*axes])

        values = chunks.map(lambda chunk: as_values(chunk, kept, [*axes]))
        cell = kept
        numbers = axes[printed_measure]
        if len(axes) > 1:
            cell = ["measure", *kept]
            usual = {"measure": printed_measure} | usual
            numbers = " ".join(f"{column}: {axis}." for column, axis in axes.items())[:-1]
        stem = name.removesuffix("_summary")
        summary = stats.summarise(values, cell)
        self.outputs.summary(
            name, stages.marked(summary, first or {}), f"{title}, by {over}. {numbers}."
        )
        panels = [label for label in labels if label not in usual]
        plot = self.plot(axes, panels, over=over, cuts=cuts, same_y=same_y, first=first)
        self.outputs.figures(stem, title, summary, plot, usual)
        values = values.map(lambda chunk: stages.from_layer(chunk, first or {}))
        if (summary := stages.from_layer(summary, first or {})).empty:
            return Printed(title, pd.DataFrame(), [], pd.DataFrame())

        def to_print(means: pd.DataFrame, cell: list[str]) -> tuple[pd.DataFrame, list[str]]:
            """This command's means of the first measure, and the labels that name one."""
            if len(axes) > 1:
                means = means[means["measure"] == printed_measure]
                cell = cell[1:]
            if printed:
                means = means.query(printed)
            means = self.in_order(self.asked_for(means), cell)
            return means, [c for c in cell if c not in usual or (means[c] != usual[c]).any()]

        # A mean over layers would hide the one that matters, so a sentence takes single layers.
        unaveraged, named = to_print(summary, cell)
        sentences = [f"{title}. {said}" for said in findings.furthest(unaveraged, named)]

        # A mean for each layer is too much for a table, so there the layers are averaged.
        layers = "readable layers" if any((first or {}).values()) else "layers"
        if cuts:
            averaged = f", mean over a stage's {layers}"
            cell = [*cell[:-1], "stage"]
            summary, differences = by_stage(values, summary, cell, cuts, minus)
            self.outputs.summary(f"{stem}_stages", summary, f"{title}{averaged}. {numbers}.")
        elif over == "layer":
            averaged = f", mean over {layers}"
            cell = cell[:-1]
            summary = stats.summarise(values, cell)
            differences = paired(values, cell, minus)
            self.outputs.summary(f"{stem}_overall", summary, f"{title}{averaged}. {numbers}.")
        else:
            averaged = ""
            differences = paired(values, cell, minus)
        self.outputs.summary(
            f"{stem}_differences", differences, f"{title}{averaged}, minus {minus}. {numbers}."
        )
        heading = f"{title}\n{axes[printed_measure]}{averaged}"
        return Printed(heading, table_of(*to_print(summary, cell)), sentences, unaveraged)

    def plot(
        self,
        axes: str | dict[str, str],
        panels: Sequence[str],
        *,
        over: str = "layer",
        cuts: list[int] | None = None,
        same_y: bool = True,
        first: dict[str, int] | None = None,
    ) -> Callable[[pd.DataFrame], Any]:
        """A function that draws a summary's rows, as curves over layers or else as bars. It gives
        each combination of the columns `panels` a panel."""

        def draw(shown: pd.DataFrame) -> Any:
            y_title = axis_title(axes, shown)
            shown = self.in_order(shown, [*panels, over])
            parts = {"": shown}
            if panels:
                grouped = shown.groupby([*panels], sort=False, observed=True)
                parts = {panel_title(panels, values): part for values, part in grouped}
                if len(parts) < grouped.ngroups:  # no panel may take another's place
                    parts = {repr(values): part for values, part in grouped}
            columns = 2 if len(parts) == 4 else 3
            if over == "layer":
                how: dict[str, Any] = {"columns": columns, "cuts": cuts, "same_y": same_y}
                how["unread"] = (first or {}).get(shown["group"].iloc[0], 0)
                return charts.curves(parts, y_title, self.layers, **how)
            bars = {
                title: charts.bars(part, "condition", over, y_title)
                for title, part in parts.items()
            }
            return charts.grid(bars, columns, same_y=same_y)

        return draw

    def check_baseline(self, minus: str | None) -> None:
        if minus is None or minus in CONDITIONS:
            return
        held = sorted({case.condition for case in self.outputs.run.cases})
        if minus not in held:
            raise UserError(f"`minus={minus!r}` names no condition. Choose from {', '.join(held)}.")

    def experiment_columns(self) -> dict[str, list[Any]]:
        """Each column of the command's experiments, with its values in the script's order."""
        columns: dict[str, list[Any]] = {}
        for experiment in self.experiments:
            for column, value in experiment.columns.items():
                columns.setdefault(column, []).append(value)
        return columns

    def in_order(self, summary: pd.DataFrame, labels: list[str]) -> pd.DataFrame:
        """The rows in the order in which the script lists its experiments."""
        listed = self.experiment_columns()

        def place(column: pd.Series) -> pd.Series:
            if column.name not in listed:
                return stats.reading_order(column)
            values = dict.fromkeys([*listed[column.name], *sorted(column.unique())])
            return column.map({value: index for index, value in enumerate(values)}).astype(int)

        columns = [*dict.fromkeys(["group", *labels, "condition"])]
        return summary.sort_values(columns, key=place, kind="stable", ignore_index=True)

    def asked_for(self, summary: pd.DataFrame) -> pd.DataFrame:
        """The rows of this command's experiments. The files hold those of earlier commands too."""
        if not any(column in summary for column in self.experiment_columns()):
            return summary
        is_asked = pd.Series(False, summary.index)
        for experiment in self.experiments:
            matches = [
                summary[c] == value for c, value in experiment.columns.items() if c in summary
            ]
            if experiment.cases and not experiment.columns:
                return summary
            if experiment.cases and matches:
                is_asked |= pd.concat(matches, axis=1).all(axis=1)
        return summary[is_asked]


def check_columns(
    columns: list[str], needed: list[str], labels: list[str], cuts: list[int] | None
) -> None:
    if missing := [column for column in needed if column not in columns]:
        raise UserError(
            f"step.report needs a column `{missing[0]}`, and the rows have {', '.join(columns)}. "
            "Name the numbers in `measures`, and in `over` the column that they run over."
        )
    made = ["measure", "value", "stage"] if cuts else ["measure", "value"]
    if taken := [label for label in labels if label in made]:
        raise UserError(f"step.report makes a column `{taken[0]}` itself. Rename yours.")


def check_labels(chunks: Chunks, kept: list[str], measures: list[str]) -> None:
    """A row without a label would be in no mean. Two rows of one case in a mean are most likely
    two things that must not be averaged."""
    for chunk in chunks:
        for column in [*measures, *kept]:
            if len(chunk) and pd.api.types.is_list_like(chunk[column].iloc[0]):
                raise UserError(
                    f"`{column}` holds vectors, and step.report needs one value in each row. Give "
                    "each number a row of its own, or take `.item()` of a tensor that has only one."
                )
        if empty := [column for column in kept if chunk[column].isna().any()]:
            raise UserError(
                f"step.report keeps the values of `{empty[0]}` apart, and some rows have None "
                "there. Give those rows a value, such as 0 or 'none'."
            )
        if chunk.duplicated([*CASE, *kept]).any():
            raise UserError(
                f"step.report keeps {', '.join(['condition', *kept])} apart, and still a case has "
                "several rows for one mean. Name the column that tells them apart in `by`, or "
                "average them first."
            )


def as_values(rows: pd.DataFrame, kept: list[str], measures: list[str]) -> pd.DataFrame:
    """The rows with their number in `value`. Several measures are told apart by `measure`."""
    names = [*dict.fromkeys([*CASE, *kept])]
    if len(measures) == 1:
        return rows[names].assign(value=rows[measures[0]])
    return stats.long(rows[[*names, *measures]], measures)


def paired(values: Chunks, cell: list[str], minus: str | None) -> pd.DataFrame:
    if minus is None:
        return pd.DataFrame()
    return stats.differences(values, cell, "condition", minus)


def by_stage(
    values: Chunks, by_layer: pd.DataFrame, cell: list[str], cuts: list[int], minus: str | None
) -> list[pd.DataFrame]:
    """The means over each stage's layers, and their differences. `layers` names those layers."""
    staged = values.map(lambda chunk: stages.with_stage(chunk, cuts))
    measured = stages.with_stage(by_layer, cuts).groupby(["group", "stage"], observed=True)["layer"]
    names = {place: f"{layers.min()} to {layers.max()}" for place, layers in measured}
    tables = [stats.summarise(staged, cell), paired(staged, cell, minus)]
    for table in tables:
        if "stage" in table:
            table["layers"] = [*map(names.get, zip(table["group"], table["stage"], strict=True))]
    return tables


def table_of(summary: pd.DataFrame, labels: list[str]) -> pd.DataFrame:
    """The table for the terminal. Its columns are the stages, or else the conditions."""
    if "stage" not in labels:
        return stats.brief(summary, labels, "condition")
    others = [label for label in labels if label != "stage"]
    return stats.brief(summary, [*others, "condition"], "stage")


def axis_title(axes: str | dict[str, str], shown: pd.DataFrame) -> str:
    if isinstance(axes, str):
        return axes
    measure = shown["measure"].iloc[0] if len(axes) > 1 else next(iter(axes))
    return axes[measure]


def panel_title(columns: Sequence[str], values: tuple) -> str:
    """A text stands alone, a number follows its column's name, and True is that name."""
    words = []
    for column, value in zip(columns, values, strict=True):
        if isinstance(value, str):
            words.append(value)
        elif not pd.api.types.is_bool(value):
            words.append(f"{column} {value}")
        elif value:
            words.append(column)
    return ", ".join(dict.fromkeys(words))
