"""One case's own curves, for the viewer. `case_lens` has its logit lens."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import altair as alt
import numpy as np

from knowstream.cases.case import KEY_COLUMNS
from knowstream.results import charts
from knowstream.run.folder import Run
from knowstream.tools.report import embedding
from knowstream.tools.report.embedding import Figure
from knowstream.tools.report.evidence import papers_table

DIGITS = 4  # most of the page's size is these numbers


class Curve(NamedTuple):
    title: str  # after a colon, it names the y axis
    table: str
    where: dict[str, Any]  # which rows to take
    labels: list[str]  # the columns that tell its lines apart
    value: str  # what is drawn, as an expression of columns


CURVES = [
    Curve("Attention flow", "attention_flow", {}, ["flow"], "value"),
    Curve("Saliency", "saliency", {"method": "gradient"}, ["flow"], "value"),
    Curve("Ablation: change in loss", "saliency", {"method": "ablation"}, ["flow"], "value"),
    Curve("Contribution per token", "attention_contribution", {}, ["source"], "value"),
    Curve(
        "Knockout: change in log p",
        "knockout",
        {"control": False, "stage": "", "target": "external"},
        ["edge", "sweep"],
        "logp_cut - logp_clean",
    ),
    Curve(
        "Restoring the last subject token: indirect effect",
        "causal_tracing",
        {"role": "last_subject", "method": "exact"},
        ["component", "samples", "noise", "corrupt_context", "seed"],
        "p_restored - p_corrupt",
    ),
]


def lines_by_case(run: Run, ids: set[str], curve: Curve) -> dict[tuple, dict[str, np.ndarray]]:
    """For each case and label a value per layer, which is NaN where the table has no row."""
    rows = papers_table(run, curve.table, {"id": tuple(ids), **curve.where})
    if rows.empty:
        return {}
    label = rows[curve.labels[0]]
    for column in curve.labels[1:]:
        if rows[column].nunique() > 1:
            label = label + f", {column} " + rows[column].astype(str)
    wide = rows.assign(label=label, value=rows.eval(curve.value))
    wide = wide.pivot_table("value", [*KEY_COLUMNS, "label"], "layer")
    wide = wide.reindex(columns=range(run.info["layers"]))
    lines: dict[tuple, dict[str, np.ndarray]] = {}
    for (*key, name), values in zip(wide.index, wide.to_numpy(float), strict=True):
        lines.setdefault(tuple(key), {})[name] = values
    return lines


@cache
def chart_of(y_title: str, layers: int, colours: tuple[str, ...], columns: int) -> Any:
    """A chart whose lines take these colours in turn, with a legend of so many `columns`."""
    legend = alt.Legend(symbolType="square", columns=columns)
    shade = alt.Color("curve:N", sort=None, scale=alt.Scale(range=colours), legend=legend)
    return embedding.over_layers(shade, y_title, layers)


def figure(chart: Any, lines: dict[str, np.ndarray], title: str, note: str = "") -> Figure:
    rows = [
        {"curve": name, "layer": list(range(len(means))), "mean": embedding.rounded(means, DIGITS)}
        for name, means in lines.items()
    ]
    made = embedding.figure(chart, rows, title, note)
    embedding.share_scale([made], 0)
    return made


def figures_by_case(run: Run, ids: set[str]) -> Iterator[tuple[tuple, Figure]]:
    for curve in CURVES:
        by_case = lines_by_case(run, ids, curve)
        if not by_case:
            continue
        names = max((list(lines) for lines in by_case.values()), key=len)  # the longest legend
        columns = 4 if sum(map(len, names)) < 40 else 1  # long names get a line each
        y_title = curve.title.split(": ")[-1].capitalize()
        chart = chart_of(y_title, run.info["layers"], tuple(charts.shades(names, "curve")), columns)
        for key, lines in by_case.items():
            yield key, figure(chart, lines, curve.title)
