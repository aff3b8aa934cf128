"""The page's charts as Vega-Lite specifications without data, made of the marks in `charts`.

One template serves every chart of its kind. The page's script fills in these named data sets:

    rows     a row per place and series, with `mean`, `low` and `high`; null where not measured
    places   a row per place: a layer, a group of bars, a column of cells or a test
    events   rows with a `layer` and a `text`, each marked by a line

It also sets the parameters `place_names`, `series_names`, `ends` (the least and the greatest value
that the axis has to hold) and, for a heatmap, `reach`. So a template holds no text from a user.
"""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import altair as alt
import pandas as pd

from knowstream.results import charts, stages

ROWS, PLACES, EVENTS = (alt.NamedData(name) for name in ("rows", "places", "events"))
PLACE_NAMES, SERIES_NAMES = alt.ExprRef("place_names"), alt.ExprRef("series_names")
HEIGHT = 250  # with axes and legend, so that the page can keep a chart's space before it is drawn
VERDICT_COLOURS = {"holds": charts.BLUE, "fails": charts.RED, "undecided": charts.BLACK}
# Altair is slow, so each kind of chart is built once, with this where the name of its measure goes.
MEASURE = "{measure}"
VALUES = alt.Y("mean:Q", title=MEASURE).scale(domain=alt.ExprRef("ends"), zero=True, nice=True)


@dataclass(eq=False)
class Template:
    spec: dict[str, Any]


def layered(marks: list[Any], place: str, series: str, **properties: Any) -> str:
    """A kind of chart, as JSON. `place` and `series` name those columns of its rows."""
    spec = alt.layer(*marks, **properties).to_dict(validate=False)
    spec["params"] += [{"name": name} for name in ("place_names", "series_names", "ends", "reach")]
    size = {"width": "container", "autosize": {"type": "fit", "contains": "padding"}}
    return json.dumps(spec | size | {"usermeta": {"place": place, "series": series}})


@cache
def template(
    kind: str, measure: str, colours: tuple[str, ...] = (), columns: int = 3, height: int = HEIGHT
) -> Template:
    """One of the kinds below, with its series' colours and a legend of so many `columns`."""
    spec = json.loads(kind.replace(json.dumps(MEASURE), json.dumps(measure)))
    legend = charts.STYLE["legend"] | {"orient": "top", "columns": columns, "labelLimit": 0}
    config = charts.STYLE | {"legend": legend, "range": {"category": [*colours]}}
    for_legend = 14 * max(math.ceil(len(colours) / columns) - 2, 0)
    return Template(spec | {"config": config, "height": height + for_legend})


def pointer_strips(place: str, **position: Any) -> alt.Chart:
    """A strip across the chart at each place, so that a tooltip needs no aim."""
    pointed = alt.selection_point("pointed", on="pointerover", clear="pointerout", empty=False)
    opacity = alt.when(pointed).then(alt.value(0.12)).otherwise(alt.value(0))
    strips = alt.Chart(PLACES).mark_rect(color="black", aria=False).add_params(pointed)
    return strips.encode(**position, opacity=opacity, tooltip=[alt.Tooltip(f"{place}:N")])


def series_colour(series: str) -> alt.Color:
    legend = alt.Legend(title=None, symbolType="square", offset=16)
    return alt.Color(f"{series}:N", scale=alt.Scale(domain=SERIES_NAMES), legend=legend)


def named_axis(place: str, padding: float) -> alt.X:
    """Names such as "2 elicitation" take two lines. Layers are labelled where there is room."""
    axis = alt.Axis(labelAngle=0, labelExpr="split(datum.label, ' ')")
    if place == "layer":
        axis = alt.Axis(labelAngle=0, labelOverlap=True, labelSeparation=4)
    scale = alt.Scale(domain=PLACE_NAMES, paddingInner=padding)
    return alt.X(f"{place}:O", title=charts.label(place), axis=axis, scale=scale)


@cache
def curves(series: str, layers: int, x_title: str = "Layer") -> str:
    """Lines over the layers. A null breaks its line and its band."""
    x = charts.layer_axis(layers, x_title)
    base, events = alt.Chart(ROWS).encode(x, series_colour(series)), alt.Chart(EVENTS).encode(x)
    neighbours = base.transform_window(before="lag(mean)", after="lead(mean)", groupby=[series])
    alone = neighbours.transform_filter("!isValid(datum.before) && !isValid(datum.after)")
    strips = pointer_strips("layer", x=alt.X("start:Q", title=x_title), x2="end:Q")
    side = alt.ExprRef(f"datum.layer < {layers / 2} ? 'left' : 'right'")
    beside = alt.ExprRef(f"datum.layer < {layers / 2} ? 4 : -4")
    labels = events.mark_text(align=side, dx=beside, y=alt.ExprRef("height - 8"), fontSize=10)
    marks = [
        *charts.shading(layers, stages.borders("quarters", layers, pd.DataFrame()), x_title),
        *charts.line_and_band(base, MEASURE),
        # A layer between two gaps is on no line, so it gets a dot and a whisker.
        alone.mark_circle(opacity=1, size=24).encode(VALUES),
        alone.mark_rule().encode(alt.Y("low:Q", title=MEASURE), y2="high:Q"),
        events.mark_rule(strokeDash=[4, 3]),
        labels.encode(text="text:N"),
        strips.transform_calculate(start="datum.layer - 0.5", end="datum.layer + 0.5"),
    ]
    return layered(marks, "layer", series)


@cache
def bars(place: str, series: str) -> str:
    x, offset = named_axis(place, 0.2), alt.XOffset(f"{series}:N").scale(domain=SERIES_NAMES)
    base = alt.Chart(ROWS).encode(x, offset)
    marks = charts.bar_and_whisker(base, MEASURE, series_colour(series))
    marks[0] = marks[0].encode(VALUES)
    upright: Any = {"angle": 270, "align": "left", "y": alt.ExprRef("height - 4"), "fontSize": 9}
    gaps = base.transform_filter("!isValid(datum.mean)").mark_text(color="#666666", **upright)
    marks.append(gaps.encode(text=alt.value("not measured")))  # or it would look like zero
    return layered([*marks, pointer_strips(place, x=x)], place, series)


@cache
def heatmap(place: str, series: str) -> str:
    """White is zero, so a cell that was not measured shows a grey background."""
    x, y = named_axis(place, 0), alt.Y(f"{series}:N", title=None).scale(domain=SERIES_NAMES)
    base = alt.Chart(ROWS).transform_filter("isValid(datum.mean)").encode(x, y)
    cells = charts.signed_cells(base, MEASURE, alt.ExprRef("[-reach, 0, reach]"))
    cells.encoding.color["legend"] = alt.Legend(gradientThickness=8, format=".2~g", tickCount=2)
    background = alt.ViewBackground(fill="#BBBBBB")
    return layered([cells, pointer_strips(place, x=x)], place, series, view=background)


@cache
def tests(low: float, high: float) -> str:
    """Values with their intervals, over a band that shades the range from `low` to `high`."""
    # Each test's name stands above its interval, where a narrow screen has room for it.
    names: Any = {"labelAlign": "left", "labelPadding": -4, "labelOffset": -11, "labelLimit": 0}
    axis = alt.Axis(title=None, ticks=False, domain=False, zindex=1, labelFontSize=11, **names)
    y = alt.Y("test:N", axis=axis, scale=alt.Scale(domain=PLACE_NAMES, paddingOuter=0.15))
    bounds = ", ".join(str(end) for end in (low, high) if math.isfinite(end))
    domain = alt.ExprRef(f"extent([ends[0], ends[1], {bounds}])")
    scale = alt.Scale(domain=domain, zero=False, nice=True, padding=16)
    ticks = alt.Axis(format=".3~g", tickCount=5)
    x = alt.X("mean:Q", title=MEASURE, scale=scale, axis=ticks)
    verdicts = alt.Scale(domain=[*VERDICT_COLOURS], range=[*VERDICT_COLOURS.values()])
    colour = alt.Color("verdict:N", scale=verdicts, legend=alt.Legend(title=None, offset=4))
    base = alt.Chart(ROWS).encode(y, colour)
    # Where the range is open, the band runs to the chart's edge.
    bound, edge = (high, 0) if math.isinf(low) else (low, "width")
    end = alt.value(edge) if math.isinf(high - low) else alt.X2Datum(high)
    band = alt.Chart(alt.InlineData([{}])).mark_rect(color=charts.SKY, opacity=0.22, aria=False)
    marks = [
        band.encode(x=alt.XDatum(bound, type="quantitative"), x2=end),
        base.mark_rule(strokeWidth=2).encode(alt.X("low:Q", title=MEASURE), x2="high:Q"),
        base.mark_circle(size=50, opacity=1).encode(x),
        pointer_strips("test", y=y),
    ]
    return layered(marks, "test", "dataset")
