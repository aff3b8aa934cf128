"""A chart for the page: a template from `chart_templates`, and the numbers that fill it.

    template   how it is drawn
    title      and a `note`, for its caption
    places     the values along the axis; a number n stands for the layers 0 to n - 1
    series     pairs of a name and its columns, such as `mean`, each with a value per place

A value that was not measured is None.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import pandas as pd
from jinja2.utils import htmlsafe_json_dumps

from knowstream.report import chart_templates
from knowstream.results import charts

Chart = dict[str, Any]


def as_json(data: dict[str, Any]) -> dict[str, str]:
    """The page's data and its charts' templates, as JSON that is safe inside a script element.
    Each template is written once, and a chart has its number."""
    used: dict[chart_templates.Template, int] = {}
    dump = partial(htmlsafe_json_dumps, separators=(",", ":"), allow_nan=False)
    text = dump(data, default=lambda template: used.setdefault(template, len(used)))
    return {"data": text, "templates": dump([template.spec for template in used])}


def numbers(values: Iterable[float | None], digits: int = 6) -> list[float | None]:
    """Rounded to some significant digits. JSON has no NaN and no infinity, so those are None."""
    return [None if v is None or not math.isfinite(v) else float(f"{v:.{digits}g}") for v in values]


def on_places(rows: pd.DataFrame, place: str, places: list[Any], series: str) -> list[Any]:
    """A summary's rows as a chart's `series`, in the order in which they first appear."""
    measures = ["mean", *(name for name in ("low", "high", "n") if rows[name].notna().any())]
    cells = zip(rows[series].tolist(), rows[place].tolist(), strict=True)
    row_of = {cell: index for index, cell in enumerate(cells)}
    columns = {name: [*rows[name].tolist(), None] for name in measures}  # row -1 is a gap
    lines = []
    for name in dict.fromkeys(rows[series]):
        indices = [row_of.get((name, at), -1) for at in places]
        lines.append((name, {m: numbers(columns[m][i] for i in indices) for m in measures}))
    return lines


def texts_of(drawn: Iterable[Chart]) -> Iterator[str]:
    """The captions and names that a reader meets in these charts."""
    for chart in drawn:
        names = [] if isinstance(chart["places"], int) else map(str, chart["places"])
        yield from (
            chart["title"],
            chart.get("note", ""),
            *names,
            *(name for name, _ in chart["series"]),
        )


def colours_of(lines: list[Any], series: str) -> tuple[str, ...]:
    return tuple(charts.shades([name for name, _ in lines], series))


def curves(rows: pd.DataFrame, series: str, y_title: str, layers: int, x_title: str) -> Chart:
    lines = on_places(rows, "layer", [*range(layers)], series)
    colours = colours_of(lines, series)
    template = chart_templates.template(
        chart_templates.curves(series, layers, x_title), y_title, colours
    )
    return {"template": template, "places": layers, "series": lines}


def bars(rows: pd.DataFrame, place: str, series: str, y_title: str) -> Chart:
    lines = on_places(rows, place, places := charts.in_order(rows[place]), series)
    kind = chart_templates.bars(place, series)
    template = chart_templates.template(kind, y_title, colours_of(lines, series))
    return {"template": template, "places": places, "series": lines}


def heatmap(
    rows: pd.DataFrame, place: str, places: list[Any], series: str, legend: str, reach: float
) -> Chart:
    """Its colours run from -reach to +reach."""
    template = chart_templates.template(chart_templates.heatmap(place, series), legend)
    chart = {"template": template, "places": places, "reach": numbers([reach])[0] or 1}
    return chart | {"series": on_places(rows, place, places, series)}
