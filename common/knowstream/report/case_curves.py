"""One case's own curves, for the viewer. `case_lens` has its logit lens."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from knowstream.cases.case import KEY_COLUMNS
from knowstream.data.compact import expanded
from knowstream.report import chart_data, chart_templates
from knowstream.report.evidence import papers_rows
from knowstream.run.folder import Run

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
    rows = expanded(papers_rows(run, curve.table, {"id": tuple(ids), **curve.where}).collect())
    if rows.empty:
        return {}
    label = rows[curve.labels[0]]
    for column in (column for column in curve.labels[1:] if rows[column].nunique() > 1):
        label = label + f", {column} " + rows[column].astype(str)
    wide = rows.assign(label=label, value=rows.eval(curve.value))
    wide = wide.pivot_table("value", [*KEY_COLUMNS, "label"], "layer")
    wide = wide.reindex(columns=range(run.info["layers"]))
    lines: dict[tuple, dict[str, np.ndarray]] = {}
    for (*key, name), values in zip(wide.index, wide.to_numpy(float), strict=True):
        lines.setdefault(tuple(key), {})[name] = values
    return lines


def charts_by_case(run: Run, ids: set[str]) -> Iterator[tuple[tuple, chart_data.Chart]]:
    layers = run.info["layers"]
    for curve in CURVES:
        y_title = curve.title.split(": ")[-1].capitalize()
        for key, lines in lines_by_case(run, ids, curve).items():
            means = [(name, {"mean": chart_data.numbers(v, DIGITS)}) for name, v in lines.items()]
            colours = chart_data.colours_of(means, "curve")
            columns = 4 if sum(map(len, lines)) < 40 else 1  # long labels get a line each
            kind = chart_templates.curves("curve", layers)
            template = chart_templates.template(kind, y_title, colours, columns)
            chart = {"template": template, "places": layers, "series": means}
            yield key, chart | {"title": curve.title}
