"""Puts the charts of `results.charts` on the page.

Altair is too slow to draw each of a page's thousands of figures. So figures of one kind share a
chart, and the page's script swaps its data. A figure is a dict with these entries:

    chart    the Altair chart
    rows     its data. To save space, a row stands for several if its cells are lists
    params   the values of the chart's Vega-Lite parameters, such as the `limits` of its scale
    title    and a `note`, for its caption
    unread   for the logit lens: how many of the first layers its numbers mark as not readable
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import altair as alt
import pandas as pd
from jinja2.utils import htmlsafe_json_dumps

from knowstream.results import charts, stages

Figure = dict[str, Any]
LEGEND = {"orient": "top", "columns": 3, "labelLimit": 0, "title": None, "gradientThickness": 6}
LAYOUT = {
    "width": "container",
    "autosize": {"type": "fit-x", "contains": "padding"},
    "config": {
        **charts.STYLE,
        "legend": charts.STYLE["legend"] | LEGEND,
        "axisXBand": {"labelExpr": "split(datum.label, ' ')"},  # a word on each line
    },
}


def rounded(values: Iterable[float | None], digits: int = 6) -> list[float | None]:
    """To some significant digits. JSON has no NaN and no infinity, so those become None."""
    return [None if v is None or not math.isfinite(v) else float(f"{v:.{digits}g}") for v in values]


def figure(chart: Any, rows: list[dict[str, Any]], title: str, note: str = "") -> Figure:
    return {"chart": chart, "rows": rows, "params": {}, "title": title, "note": note}


def share_scale(figures: list[Figure], *held: float, is_signed: bool = False) -> None:
    """Give these figures one scale, which holds all their values and those that are `held`.
    A signed scale is a heatmap's: it reaches equally far below and above zero."""
    values = list(held)
    for figure in figures:
        for row in figure["rows"]:
            values += row["mean"] + row.get("low", []) + row.get("high", [])
    values = [value for value in values if value is not None and math.isfinite(value)]
    reach = max(map(abs, values)) or 1
    for figure in figures:
        figure["params"]["limits"] = [-reach, 0, reach] if is_signed else [min(values), max(values)]


def over_layers(
    shade: alt.Color, y_title: str, layers: int, x_title: str = "Layer", columns: Iterable[str] = ()
) -> Any:
    """The steps' lines over the quarters of the depth, for rows with these further `columns`. Dots
    show the layers between two gaps."""
    bands = charts.shading(layers, stages.quarters(layers), x_title)
    x = charts.layer_axis(layers, x_title)
    return charts.lines(
        pd.DataFrame(columns=[*columns]), x, shade, y_title, bands, point={"size": 14}
    )


def strips(encoding: dict[str, Any]) -> dict[str, Any]:
    """An invisible strip across a chart at each layer, group of bars or test, so that a tooltip
    needs no aim. `encoding` is that of the chart's marks."""
    channel = "y" if encoding["x"]["field"] == "mean" else "x"
    axis = encoding[channel]
    width = f"bandwidth('{channel}')"
    if axis["type"] == "quantitative":
        width = "scale('x', 1) - scale('x', 0)"
    mark = {"type": "rule", "opacity": 0, "strokeWidth": {"expr": width}, "aria": False}
    tooltip = [{"field": axis["field"]}]
    return {"name": "strips", "mark": mark, "encoding": {channel: axis, "tooltip": tooltip}}


def specification(chart: Any) -> dict[str, Any]:
    """A layered chart in Vega-Lite, without its rows. The scale of its means follows the parameter
    `limits`, and it is as wide as its place on the page."""
    chart = chart.copy(deep=False)
    chart.data = alt.NamedData("rows")
    spec = chart.to_dict(validate=False) | LAYOUT
    for layer in spec["layer"]:
        for channel in layer["encoding"].values():
            if channel.get("field") == "mean":
                channel.setdefault("scale", {}).update(domain={"expr": "limits"}, nice=True)
    spec["layer"].append(strips(spec["layer"][-1]["encoding"]))
    return spec


def as_json(data: dict[str, Any]) -> dict[str, str]:
    """The page's data and its charts, as JSON that is safe inside a script element. Each chart is
    written once, and a figure holds its number."""
    numbers: dict[int, int] = {}
    specifications: list[dict[str, Any]] = []

    def number_of(chart: Any) -> int:
        if id(chart) not in numbers:
            numbers[id(chart)] = len(specifications)
            specifications.append(specification(chart))
        return numbers[id(chart)]

    compact: dict[str, Any] = {"separators": (",", ":"), "allow_nan": False}
    text = htmlsafe_json_dumps(data, default=number_of, **compact)
    return {"data": text, "charts": htmlsafe_json_dumps(specifications, **compact)}
