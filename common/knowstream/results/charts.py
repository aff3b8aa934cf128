"""Altair figures of summaries, in one colour-blind-safe palette (Okabe and Ito, 2008)."""

from __future__ import annotations

import itertools
import json
import math
import mmap
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import altair as alt
import pandas as pd
import vl_convert

from knowstream.cases.case import CONDITIONS
from knowstream.errors import warn
from knowstream.results import stages
from knowstream.results.rounding import ROUNDING, is_below
from knowstream.results.stats import count_range, ordered_conditions

BLUE, RED, GREEN, ORANGE = "#0072B2", "#D55E00", "#009E73", "#E69F00"
SKY, PINK, GREY, BLACK = "#56B4E9", "#CC79A7", "#999999", "#444444"
PALETTE = [BLUE, RED, GREEN, ORANGE, SKY, PINK, GREY, BLACK]
# For the user's conditions, and wherever the palette is too short (from Paul Tol's "muted").
MORE_COLOURS = ["#332288", "#999933", "#882255", "#44AA99", "#CC6677", "#117733", "#AA4499"]
# What a colour stands for stays the same in every figure. Legends keep this order.
COLOURS = {
    "closed_book": BLACK,
    "gold": BLUE,
    "fake": RED,
    "hard": GREEN,
    "hard_minus": PINK,
    "random": ORANGE,
    "retrieved": SKY,
    "internal": RED,
    "external": BLUE,
    "planted": GREEN,
    "ik": RED,
    "ek": BLUE,
    "normal": GREY,
    "no_ik": RED,
    "random_ik": ORANGE,
    "no_ek": BLUE,
    "random_ek": SKY,
    "passage": BLUE,
    "memory": RED,
}
VERDICT_COLOURS = {"holds": BLUE, "fails": RED, "undecided": GREY}
IS_BELOW = f"abs(datum.mean) < datum.{ROUNDING}"  # as Vega writes it
CIRCLED = "a grey circle is a mean below its rounding"
UNREADABLE = "not readable"
FORMATS = ("vl.json", "svg", "png", "pdf")
DRAWING_BYTES = 72 * 2**30  # of address space; vl-convert reserves 65 GB, and uses little of it
# In a page, this stands in for Vega where vl-convert cannot give that.
NO_VEGA = """window.vegaEmbed = async (holder) => {
  holder.textContent = "No chart: this page was written under ulimit -v. Write it again elsewhere.";
};"""
WIDTH, HEIGHT = 270, 170
STYLE: dict[str, Any] = {
    "view": {"stroke": None},
    "axis": {"gridColor": "#EEEEEE", "titleFontWeight": "normal", "titleFontSize": 11},
    "axisX": {"grid": False},
    "title": {"subtitleColor": "#555555"},
    "legend": {"titleFontWeight": "normal", "symbolOpacity": 1, "labelLimit": 240},
}


def in_order(values: pd.Series) -> list[Any]:
    """A column's distinct values, in the order of COLOURS if it has them all."""
    names = list(dict.fromkeys(values))
    if getattr(values, "name", None) == "condition":
        return ordered_conditions(names)
    return sorted(names, key=list(COLOURS).index) if set(names) <= set(COLOURS) else names


def shades(domain: list[Any], field: str) -> list[str]:
    """A colour for each of a column's values: its fixed one, or else one that is still free."""
    named = CONDITIONS if field == "condition" else COLOURS
    fixed = {name: COLOURS[name] for name in named if name in domain}
    unused = [shade for shade in PALETTE if shade not in fixed.values() and field != "condition"]
    hues = (f"hsl({turn * 137.5 % 360}, 65%, 55%)" for turn in itertools.count())  # golden angle
    free = itertools.chain(unused, MORE_COLOURS, hues)
    return [fixed.get(name) or next(free) for name in domain]


def colour(rows: pd.DataFrame, field: str) -> alt.Color:
    domain = in_order(rows[field])
    scale = alt.Scale(domain=domain, range=shades(domain, field))
    return alt.Color(f"{field}:N", title=label(field), scale=scale)


def label(field: str) -> str:
    return field.replace("_", " ").capitalize()


def layer_axis(layers: int, title: str = "Layer") -> alt.X:
    scale = alt.Scale(domain=[-0.5, layers - 0.5], nice=False, zero=False)
    return alt.X("layer:Q", title=title, scale=scale, axis=alt.Axis(tickMinStep=1, format="d"))


def shading(layers: int, cuts: list[int], x_title: str) -> list[Any]:
    """Alternating bands for the stages, with their names."""
    bands = pd.DataFrame(
        {"stage": name, "layer": first - 0.5, "end": last + 0.5, "opacity": 0.09 * (index % 2)}
        for index, (name, (first, last)) in enumerate(stages.layer_ranges(cuts, layers).items())
    )
    x = layer_axis(layers, x_title)
    fill = alt.Opacity("opacity:Q", scale=None, legend=None)
    names = alt.Chart(bands.assign(layer=(bands.layer + bands.end) / 2))
    return [
        alt.Chart(bands).mark_rect(color="#555555").encode(x, alt.X2("end:Q"), fill),
        names.mark_text(y=-6, fontSize=9, color="#666666").encode(x, alt.Text("stage:N")),
    ]


def veil(layers: int, unread: int, x_title: str = "Layer") -> list[Any]:
    """Marks that fade the first `unread` layers, in which a measure means nothing."""
    if not unread:
        return []
    x = layer_axis(layers, x_title)
    faded = alt.Chart(pd.DataFrame({"layer": [-0.5], "end": [unread - 0.5]})).encode(x)
    border = alt.Chart(pd.DataFrame({"layer": [unread - 0.5]})).encode(x)
    return [
        faded.mark_rect(color="white", opacity=0.72).encode(alt.X2("end:Q")),
        border.mark_rule(color=BLACK),
        faded.mark_text(text=UNREADABLE, align="left", dx=3, y=8, fontSize=10, color=BLACK),
    ]


def panels(rows: pd.DataFrame, **columns: Any) -> list[tuple[tuple, pd.DataFrame]]:
    """The rows of each combination of some columns' values, in the order given (None: any)."""
    parts = dict(list(rows.groupby([*columns], observed=True)))
    orders = (order or in_order(rows[name]) for name, order in columns.items())
    return [(values, parts[values]) for values in itertools.product(*orders) if values in parts]


def with_numbers(rows: pd.DataFrame, *labels: str) -> pd.DataFrame:
    """The columns that a chart needs."""
    numbers = rows.filter(["mean", "low", "high", ROUNDING]).astype(float)
    return rows.filter([*dict.fromkeys(labels)]).assign(**numbers)


def circles(base: Any, rows: Any, **place: Any) -> list[Any]:
    """In 16 bits, a layer that marks the means which are below their rounding."""
    if ROUNDING not in rows:
        return []
    below = base.transform_filter(IS_BELOW)
    return [below.mark_point(size=22, fill="white", stroke=GREY, opacity=1).encode(**place)]


def lines(
    rows: pd.DataFrame,
    x: alt.X,
    shade: alt.Color,
    y_title: str,
    behind: list[Any],
    point: Any = False,
) -> Any:
    """One panel of means as lines over their interval bands, in front of the marks `behind`."""
    base = alt.Chart().encode(x, shade)
    band = base.mark_area(opacity=0.16).encode(alt.Y("low:Q", title=y_title), alt.Y2("high:Q"))
    line = base.mark_line(strokeWidth=1.8, point=point).encode(alt.Y("mean:Q", title=y_title))
    below = circles(alt.Chart(), rows, x=x, y=alt.Y("mean:Q", title=y_title))
    return alt.layer(*behind, band, line, *below, data=rows, width=WIDTH, height=HEIGHT)


def curves(
    panels: dict[str, pd.DataFrame],
    y_title: str,
    layers: int | None,
    *,
    columns: int,
    cuts: list[int] | None = None,
    x_title: str = "Layer",
    same_y: bool = False,
    colour_by: str | alt.Color = "condition",
    unread: int = 0,
) -> Any:
    """A panel for each title that has rows, with a line and an interval band for each value of the
    column `colour_by`. Without `layers`, x is the column `depth`, from 0 to 1. The first
    `unread` layers are faded."""
    panels = {title: rows for title, rows in panels.items() if len(rows)}
    if isinstance(colour_by, str):  # one scale for all panels, since some lack a value
        colour_by = colour(pd.concat(panels.values()), colour_by).legend(symbolType="square")
    series = str(colour_by["shorthand"]).removesuffix(":N")
    place = "layer" if layers else "depth"
    depth = alt.X("depth:Q", title="Relative depth", scale=alt.Scale(domain=[0, 1]))
    x = layer_axis(layers, x_title) if layers else depth
    bands = shading(layers, cuts, x_title) if layers and cuts else []
    drawn = {}
    for title, rows in panels.items():
        if rows.duplicated([place, series]).any() and series != "condition":
            raise ValueError(f"`{title}` has several rows for one {place} and {series}.")
        drawn[title] = lines(with_numbers(rows, place, series), x, colour_by, y_title, bands)
        drawn[title].layer += veil(layers or 0, unread, x_title)
    return grid(drawn, columns, same_y=same_y)


def bars(rows: pd.DataFrame, x: str, series: str, y_title: str) -> Any:
    """Means as grouped bars, with their intervals. A bar without a mean says so."""
    base = alt.Chart(with_numbers(rows, x, series)).encode(
        alt.X(f"{x}:N", title=label(x), sort=in_order(rows[x]), axis=alt.Axis(labelAngle=0)),
    )
    if series != x:
        base = base.encode(alt.XOffset(f"{series}:N", sort=in_order(rows[series])))
    bar = base.mark_bar().encode(alt.Y("mean:Q", title=y_title), colour(rows, series))
    whisker = base.mark_rule(color="black").encode(alt.Y("low:Q", title=y_title), alt.Y2("high:Q"))
    lacking = base.transform_filter("!isValid(datum.mean)")
    note = lacking.mark_text(text="not measured", angle=270, align="left", y=HEIGHT - 4, fontSize=9)
    for_labels = 5 * rows[x].nunique() * max((len(str(name)) for name in rows[x]), default=0)
    below = circles(base, rows, y=alt.Y("mean:Q", title=y_title))
    return alt.layer(bar, whisker, *below, note, width=max(WIDTH + 30, for_labels), height=HEIGHT)


def intervals(rows: pd.DataFrame, y: str, x_title: str, shade: alt.Color, blank: str = "") -> Any:
    """A lying bar for each value of a column, with its interval; `blank` where it has no mean."""
    names = alt.Y(f"{y}:N", title=None, sort=in_order(rows[y]))
    base = alt.Chart(with_numbers(rows, y)).encode(names)
    bar = base.mark_bar().encode(alt.X("mean:Q", title=x_title), shade)
    whisker = base.mark_rule(color="black").encode(alt.X("low:Q", title=x_title), alt.X2("high:Q"))
    lacking = base.transform_filter("!isValid(datum.mean)")
    note = lacking.mark_text(text=blank, align="left", dx=4, color=GREY).encode(x=alt.datum(0))
    below = circles(base, rows, x=alt.X("mean:Q", title=x_title))
    return alt.layer(bar, whisker, *below, note, width=WIDTH, height=HEIGHT)


def points(
    rows: pd.DataFrame,
    x: str,
    x_title: str,
    y_title: str,
    series: str = "condition",
    log_x: bool = False,
) -> Any:
    """Means at a few values of x, joined by lines and with their interval bands."""
    axis = alt.Axis(values=sorted(rows[x].unique().tolist()), format=".4~g")
    scale = alt.Scale(nice=False, padding=10, type="log" if log_x else alt.Undefined)
    along = alt.X(f"{x}:Q", title=x_title, axis=axis, scale=scale)
    shade = colour(rows, series).legend(symbolType="square")
    return lines(with_numbers(rows, x, series), along, shade, y_title, [], point=True)


def verdicts(rows: Any, y: alt.Y, x_title: Any, legend: str, claimed: tuple[float, float]) -> Any:
    """Means as dots with their intervals, in the colour of their `verdict`. The claimed range is
    shaded, up to the chart's edge where it is infinite."""
    names = list(VERDICT_COLOURS)
    scale = alt.Scale(domain=names, range=list(VERDICT_COLOURS.values()))
    shade = alt.Color("verdict:N", title=legend, scale=scale)
    shape = alt.Shape("verdict:N", title=legend, scale=alt.Scale(domain=names))
    apart: dict[str, Any] = {"labelFlush": False, "labelOverlap": True, "labelSeparation": 3}
    axis = alt.Axis(title=x_title, tickCount=4, format=".3~g", **apart)
    low, high = claimed
    start = alt.XDatum(low if math.isfinite(low) else high, type="quantitative")
    end: Any = alt.X2Datum(high)
    if math.isinf(high - low):
        end = alt.X2Value(0 if math.isinf(low) else "width")
    band = alt.Chart(alt.InlineData([{}])).mark_rect(color=SKY, opacity=0.22).encode(start, end)
    base = alt.Chart().encode(y, shade)
    whisker = base.mark_rule(strokeWidth=1.5).encode(alt.X("low:Q", axis=axis), alt.X2("high:Q"))
    dot = base.mark_point(filled=True, size=50, opacity=1)
    dot = dot.encode(alt.X("mean:Q", axis=axis, scale=alt.Scale(zero=False, padding=12)), shape)
    return alt.layer(band, whisker, dot, data=rows)


def heatmap(rows: pd.DataFrame, x: str, y: str, legend: str, reach: float, numbers: bool) -> Any:
    """Means from -reach (red) to +reach (blue); with `numbers`, each with its interval."""
    reach = reach or 1
    text = [
        f"{mean:.2g}" if pd.isna(low) else f"{mean:.2g}|[{low:.2g}, {high:.2g}]"
        for mean, low, high in zip(rows["mean"], rows["low"], rows["high"], strict=True)
    ]
    axis = alt.Axis(labelAngle=0, labelOverlap=not numbers, labelSeparation=4)
    base = alt.Chart(rows.filter([x, y, "mean", ROUNDING]).assign(interval=text)).encode(
        alt.X(f"{x}:O", title=label(x), axis=axis),
        alt.Y(f"{y}:N", title=label(y), sort=in_order(rows[y])),
    )
    scale = alt.Scale(domain=[-reach, 0, reach], range=[RED, "#FFFFFF", BLUE], interpolate="lab")
    shade = alt.Color("mean:Q", title=legend, scale=scale, legend=alt.Legend(format=".2~g"))
    marks = [base.mark_rect().encode(shade)]
    if ROUNDING in rows:  # A mean below it gets no colour.
        below = base.transform_filter(IS_BELOW)
        marks += [below.mark_rect(color="white"), *circles(base, rows, size=alt.value(8))]
        base = base.transform_filter(f"!({IS_BELOW})")
    if numbers:
        # altair 5 would write a numpy number into the figure as "np.float64(0.5)".
        dark = alt.when(abs(alt.datum.mean) > 0.65 * float(reach))
        ink = dark.then(alt.value("white")).otherwise(alt.value("black"))
        marks.append(
            base.mark_text(fontSize=9, lineBreak="|", dy=-4).encode(text="interval:N", color=ink)
        )
    return alt.layer(*marks, width=WIDTH + 110 if numbers else WIDTH, height=HEIGHT)


def encodings(chart: Any) -> Iterator[Any]:
    """The encoding of each of a chart's marks, however its panels and layers are nested."""
    if isinstance(encoding := getattr(chart, "encoding", None), alt.FacetedEncoding):
        yield encoding
    for kind in ("layer", "concat", "hconcat", "vconcat"):
        if isinstance(parts := getattr(chart, kind, None), list):
            yield from (encoding for part in parts for encoding in encodings(part))


def series_of(chart: Any) -> set[tuple[Any, ...]]:
    """The names in each of a chart's legends."""
    colours = (one.color for one in encodings(chart) if isinstance(one.color, alt.Color))
    named = (colour for colour in colours if str(colour["shorthand"]).endswith(":N"))
    return {tuple(colour["scale"]["domain"]) for colour in named}


def shows_intervals(chart: Any) -> bool:
    """As bands or whiskers, or in a heatmap's cells."""
    channels = (getattr(one, name) for one in encodings(chart) for name in ("x", "y", "text"))
    return any(getattr(c, "shorthand", None) in ("low:Q", "interval:N") for c in channels)


def grid(panels: dict[str, Any], columns: int, *, same_y: bool = False) -> Any:
    """Titled panels side by side. Panels with the same series share one legend."""
    titled = [
        chart.properties(title=alt.Title(title, fontSize=12, fontWeight="normal", anchor="middle"))
        for title, chart in panels.items()
    ]
    chart = alt.concat(*titled, columns=columns, spacing=22)
    if len({names for panel in titled for names in series_of(panel)}) > 1:
        # A shared scale would take all panels' names, but only the first one's colours.
        chart = chart.resolve_scale(color="independent")
    return chart.resolve_scale(y="shared") if same_y else chart


def finished(chart: Any, title: str, subtitle: str | list[str]) -> Any:
    heading = alt.Title(title, subtitle=subtitle, anchor="start", fontSize=15, offset=12)
    chart = chart.properties(title=heading, background="white", padding=12)
    for part, style in STYLE.items():  # one by one, so that a script's other settings stay
        chart = getattr(chart, f"configure_{part}")(**style)
    return chart


def sample_size(rows: pd.DataFrame, has_intervals: bool = True) -> str:
    group = rows["group"].iloc[0]
    circled = f"; {CIRCLED}" if is_below(rows).any() else ""
    if rows["n"].max() == 1:
        return f"{group}: n = 1, so no intervals{circled}"
    is_drawn = has_intervals and rows["low"].notna().any()
    intervals = " with 95% bootstrap intervals" if is_drawn else ""
    return f"n = {count_range(rows['n'])} {group}; means{intervals}{circled}"


@cache
def can_draw() -> bool:
    """vl-convert ends the whole process if it cannot reserve its addresses, so we try first."""
    try:
        if sys.platform == "linux":
            mmap.mmap(-1, DRAWING_BYTES, flags=mmap.MAP_PRIVATE, prot=0).close()
    except OSError:
        warn(
            "no picture can be drawn under this limit on virtual memory (ulimit -v). Figures are "
            "saved as .vl.json only, and a report has no charts. To draw them, run the same "
            "command where there is no such limit, or in Python there: "
            'altair.Chart.from_json(open("NAME.vl.json").read()).save("NAME.png")'
        )
        return False
    return True


def vega_script() -> str:
    """Vega, Vega-Lite and vegaEmbed, for a page that opens with no network."""
    return vega_bundle() if can_draw() else NO_VEGA


@cache
def vega_bundle() -> str:
    """This takes seconds."""
    return str(vl_convert.javascript_bundle())  # type: ignore[call-arg]


def spec_of(chart: Any) -> str:
    """The chart as Vega-Lite JSON, with its data."""
    with alt.data_transformers.disable_max_rows():
        return json.dumps(chart.to_dict())


def render(chart: Any) -> dict[str, str | bytes]:
    """The figure's file for each of `FORMATS` that can be made here. Each holds its data."""
    return render_spec(spec_of(chart))


def render_spec(spec: str) -> dict[str, str | bytes]:
    if not can_draw():
        return {"vl.json": spec}
    svg = vl_convert.vegalite_to_svg(spec)
    return {
        "vl.json": spec,
        "svg": svg,
        "png": vl_convert.svg_to_png(svg, scale=2),
        "pdf": vl_convert.svg_to_pdf(svg),
    }
