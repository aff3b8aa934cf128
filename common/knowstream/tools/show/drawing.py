"""Charts whose marks are tokens: a grid of tokens and layers, and a text with painted tokens."""

from __future__ import annotations

import unicodedata
from typing import Any

import altair as alt
import pandas as pd

from knowstream.results.charts import BLUE, RED
from knowstream.tools.show.labels import printable, shortened, spelled

MONO = "DejaVu Sans Mono, Menlo, Consolas, Liberation Mono, monospace"
LETTER, LINE = 7.25, 19  # in pixels: a letter's width in that font at size 12, and a line's height
COLUMNS = 110  # letters in a line of painted text
GRID_WIDTH, ROW = 250, 16


def shades(legend: str, values: pd.Series, field: str = "value") -> alt.Color:
    """White is zero, blue is above and red below. The largest of `values` gets the full colour."""
    reach = float(values.abs().max()) or 1.0
    first = 0 if (values < 0).any() else 1
    domain, colours = [-reach, 0, reach][first:], [RED, "#FFFFFF", BLUE][first:]
    scale = alt.Scale(domain=domain, range=colours, interpolate="lab", clamp=True)
    layout = alt.Legend(
        orient="bottom", gradientLength=180, format=".2~g", titleLimit=0, values=domain
    )
    return alt.Color(f"{field}:Q", title=legend, scale=scale, legend=layout)


def ink(values: pd.Series, reach: float) -> pd.Series:
    """The colour of the letters on each shade."""
    return (values.abs() > 0.6 * (reach or 1)).map({True: "white", False: "black"})


def axis_label(position: int, token: str, mark: str = "") -> str:
    return f"{shortened(spelled(token), 24)}{mark} [{position}]"


def titled(chart: Any, title: str | list[str]) -> Any:
    heading = alt.Title(title, fontSize=12, fontWeight="normal", anchor="start", frame="group")
    return chart.properties(title=heading)


def token_grid(
    rows: pd.DataFrame, legend: str, layer_title: str = "Layer", named: bool = True
) -> Any:
    """`value` by `label` (down, in the order of `position`) and `layer` (across)."""
    step = 1 if rows.layer.max() < 12 else 5 if rows.layer.max() < 50 else 10
    ticks = alt.Axis(
        labelAngle=0,
        ticks=False,
        labelPadding=5,
        labelExpr=f"datum.value % {step} ? '' : datum.label",
    )
    names = alt.Axis(labels=named, ticks=False, domain=False, labelLimit=420, labelPadding=4)
    return (
        alt.Chart(rows[["position", "label", "layer", "value"]])
        .mark_rect()
        .encode(
            alt.X("layer:O", title=layer_title, axis=ticks),
            alt.Y("label:N", title=None, sort=alt.EncodingSortField("position", "min"), axis=names),
            shades(legend, rows.value),
            tooltip=["label:N", "layer:O", alt.Tooltip("value:Q", title=legend, format=".3~g")],
        )
        .properties(width=GRID_WIDTH, height=ROW * rows.label.nunique())
    )


def letters(text: str) -> int:
    """A Chinese character is as wide as two letters, and an accent takes no room."""
    return sum(
        0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF")
        for c in text
    )


def laid_out(pieces: pd.DataFrame) -> pd.DataFrame:
    """Where each piece of a running text stands, in pixels."""
    places, line, column = [], 0, 0
    for text, ends_line in zip(pieces.text, pieces.ends_line, strict=True):
        shown = shortened(printable(text), COLUMNS)
        width = max(letters(shown), 1)
        if column and column + width > COLUMNS:
            line, column = line + 1, 0
        box = {"left": column * LETTER, "right": (column + width) * LETTER}
        box |= {"top": line * LINE + 1, "bottom": (line + 1) * LINE - 1}
        indent = len(shown) - len(shown.lstrip())  # SVG would drop these spaces
        places.append({"shown": shown.strip(), "start": (column + indent) * LETTER, **box})
        line, column = (line + 1, 0) if ends_line else (line, column + width)
    return pd.DataFrame(places)


def painted(pieces: pd.DataFrame, legend: str, scaled_by: pd.Series) -> Any:
    """Pieces of `text`, painted by their `value`, and boxed if `marked`. One without a value is
    grey. `label` names a piece in its tooltip, and `ends_line` breaks the line after it. The
    colours reach as far as `scaled_by` does."""
    rows = pieces.reset_index(drop=True).join(laid_out(pieces))
    rows["ink"] = ink(rows.value, scaled_by.abs().max()).where(rows.value.notna(), "#777777")
    rows["ink"] = rows.ink.mask(rows.marked & rows.value.isna(), "black")

    def boxes(chosen: pd.Series, *more: str) -> Any:
        chart = alt.Chart(rows.loc[chosen, ["left", "right", "top", "bottom", *more]])
        return chart.encode(
            alt.X("left:Q", scale=None), alt.Y("top:Q", scale=None), x2="right:Q", y2="bottom:Q"
        )

    tooltip = ["label:N", alt.Tooltip("value:Q", title=legend, format=".3~g")]
    paint = boxes(rows.value.notna(), "label", "value").mark_rect()
    frames = boxes(rows.marked).mark_rect(filled=False, stroke="black", strokeWidth=1)
    words = alt.Chart(rows[["start", "top", "shown", "ink"]]).mark_text(
        align="left", baseline="middle", dy=LINE // 2, font=MONO, fontSize=12
    )
    words = words.encode(
        alt.X("start:Q", scale=None),
        alt.Y("top:Q", scale=None),
        alt.Fill("ink:N", scale=None),
        text="shown:N",
    )
    # The letters would hide a tooltip, so a clear copy of the boxes lies above them.
    hover = paint.mark_rect(opacity=0).encode(tooltip=tooltip)
    marks = paint.encode(shades(legend, scaled_by)), frames, words, hover
    return alt.layer(*marks, width=COLUMNS * LETTER, height=int(rows.bottom.max()))
