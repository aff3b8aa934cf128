"""Lays a stored Vega-Lite figure out again, for a width on paper. One of its pixels is one point.

Shrinking a picture would shrink its text. So the text keeps its size here, and the panels give way.
"""

from __future__ import annotations

import json
import math
import re
import textwrap
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import vl_convert

from knowstream.errors import UserError
from knowstream.results import charts
from knowstream.tools.printing.labels import Labels

Spec = dict[str, Any]
GRIDS = ("concat", "hconcat", "vconcat")
LEGENDS = ("color", "fill", "stroke", "shape", "size")
LETTER = 0.52  # a letter's usual width, as a share of the font's size
NARROWEST = 8  # a panel's width, in font sizes. With less room, a row gets fewer panels
SHAPE = 0.65  # a panel's height over its width
TALLEST = 105  # points, for a panel whose rows need no more


def within(node: Spec, *kinds: str) -> Iterator[Spec]:
    """The node and all that it holds under these keys, at any depth."""
    yield node
    for kind in kinds:
        for part in node.get(kind, []):
            yield from within(part, *kinds)


def panels(spec: Spec) -> list[Spec]:
    return [node for node in within(spec, *GRIDS) if not node.keys() & {*GRIDS}]


def lines_of(title: Any) -> list[str]:
    return [title] if isinstance(title, str) else list(title or [])


def title_of(panel: Spec) -> str:
    title = panel.get("title")
    return " ".join(lines_of(title["text"] if isinstance(title, dict) else title))


def size_of(svg: str, side: str) -> float:
    return float(re.findall(rf'\b{side}="([\d.]+)"', svg)[0])


def y_channels(panel: Spec) -> list[Spec]:
    channels = (layer.get("encoding", {}).get("y", {}) for layer in within(panel, "layer"))
    return [channel for channel in channels if "field" in channel]


def drop_repeated_titles(grid: Spec) -> None:
    """A y axis needs no title if the panel to its left has the same one."""
    titles = [[y.get("title") for y in y_channels(panel)] for panel in grid["concat"]]
    for index, panel in enumerate(grid["concat"]):
        if index % grid["columns"] and titles[index] == titles[index - 1]:
            for channel in y_channels(panel):
                channel["title"] = None


@dataclass
class Layout:
    stored: Spec
    width: int
    font: float
    labels: Labels

    def caption(self) -> str:
        heading = self.stored["title"]
        notes = "; ".join(lines_of(heading.get("subtitle"))).split("; ")
        said = [" ".join(lines_of(heading["text"])), "; ".join(map(self.labels.name, notes))]
        if any(map(names_stages, within(self.stored, *GRIDS, "layer"))):
            stages = (f"{number} {name}" for number, name in enumerate(self.values("stage"), 1))
            said.append(f"The bands are the stages: {', '.join(stages)}")
        if charts.UNREADABLE in json.dumps(self.stored):
            said.append("In the faded layers, the lens on the residual stream only guesses")
        return " ".join(f"{self.labels.name(text).rstrip('.')}." for text in said if text)

    def keep(self, titles: tuple[str, ...]) -> None:
        """Leave out all panels but those with these titles."""
        by_title = {self.labels(title_of(panel)): panel for panel in panels(self.stored)}
        if unknown := [title for title in titles if self.labels(title) not in by_title]:
            listed = "; ".join(by_title)
            raise UserError(f"it has no panel {unknown[0]!r}. Give --panel one of: {listed}.")
        kept = [by_title[self.labels(title)] for title in titles]
        self.stored = {key: part for key, part in self.stored.items() if key not in GRIDS}
        self.stored |= {"concat": kept, "columns": 2 if len(kept) == 4 else 3}

    def values(self, field: str) -> list[Any]:
        rows = (row for rows in self.stored.get("datasets", {}).values() for row in rows)
        return [*dict.fromkeys(row[field] for row in rows if row.get(field) is not None)]

    def svg(self) -> str:
        """With as many panels in a row as the stored figure has, or else as there is room for."""
        most = max(node.get("columns", 1) for node in within(self.stored, *GRIDS))
        for columns in range(min(most, len(panels(self.stored))), 0, -1):
            panel = self.width / columns
            while panel >= NARROWEST * self.font:
                spec = self.laid_out(columns, panel)
                excess = size_of(vl_convert.vegalite_to_svg(json.dumps(spec)), "width") - self.width
                if excess <= 0:
                    spec["padding"] = {"left": -excess // 2, "right": math.ceil(-excess / 2)}
                    return vl_convert.vegalite_to_svg(json.dumps(spec))
                panel -= math.ceil(excess / columns)
        raise UserError("its labels leave no room for a panel. Give a larger --width.")

    def laid_out(self, columns: int, width: float) -> Spec:
        spec = deepcopy(self.stored)
        del spec["title"]
        spec |= {"padding": 0, "config": self.config(width)}
        for grid in (node for node in within(spec, *GRIDS) if node.keys() & {*GRIDS}):
            grid["spacing"] = self.font
            if "concat" in grid:
                count = len(grid["concat"])
                is_square = count == 4 and columns == 3
                grid["columns"] = 2 if is_square else min(columns, grid.get("columns", count))
                drop_repeated_titles(grid)
        shares_legend = len(panels(spec)) == 1 or not has_own_legends(spec)
        for panel in panels(spec):
            self.resize(panel, width, self.width - 5 * self.font if shares_legend else width)
        return spec

    def config(self, width: float) -> Spec:
        sizes = {"labelFontSize": self.font, "titleFontSize": self.font, "labelLimit": 0}
        axis = {"tickSize": 2, "titlePadding": 2, "labelPadding": 1.5, "tickCount": 4}
        legend = {"orient": "bottom", "direction": "horizontal", "offset": 4, "symbolSize": 30}
        legend |= {"titlePadding": 2, "gradientThickness": 5, "gradientLength": 0.9 * width}
        legend |= {"titleLimit": 0, "columnPadding": 6, "layout": {"direction": "vertical"}}
        return charts.STYLE | {
            "axis": charts.STYLE["axis"] | sizes | axis,
            "legend": charts.STYLE["legend"] | sizes | legend,
            "title": {"fontSize": self.font, "subtitleFontSize": self.font, "offset": 2},
        }

    def wrapped(self, title: Any, room: float) -> list[str]:
        letters = max(int(room / (LETTER * self.font)), 1)
        plain = map(self.labels, lines_of(title))
        return [
            part for line in plain for part in textwrap.wrap(line, letters, break_long_words=False)
        ]

    def resize(self, panel: Spec, width: float, legend_room: float) -> None:
        before = panel.get("width", charts.WIDTH), panel.get("height", charts.HEIGHT)
        layers = [*within(panel, "layer")]
        height = min(SHAPE * width, TALLEST)
        if rows := max((len(self.names(y)) for y in y_channels(panel)), default=0):
            height = self.font * (1.3 * rows + 1)
        rooms = {"x": width, "y": height} | dict.fromkeys(LEGENDS, legend_room)
        for layer in layers:
            layer.pop("width", None)
            layer.pop("height", None)
            for name, channel in layer.get("encoding", {}).items():
                if name in rooms and isinstance(channel, dict) and "field" in channel:
                    self.relabel(name, channel, rooms[name])
            if isinstance(mark := layer.get("mark"), dict):
                self.shrink(mark, width / before[0], height / before[1])
            if names_stages(layer):  # The caption has the stages' names.
                layer["transform"] = [{"window": [{"op": "row_number", "as": "stage"}]}]
        panel |= {"width": width, "height": height}
        if title := panel.get("title"):
            title = title if isinstance(title, dict) else {"text": title}
            texts = {part: self.wrapped(title.get(part), width) for part in ("text", "subtitle")}
            panel["title"] = {part: text for part, text in texts.items() if text}
            panel["title"] |= {"fontWeight": "normal", "anchor": "middle", "frame": "group"}

    def names(self, channel: Spec | None) -> list[str]:
        """The texts on an axis or in a legend; none if it has numbers."""
        if not channel or channel.get("type") not in ("nominal", "ordinal"):
            return []
        listed = (channel.get("scale") or {}).get("domain") or channel.get("sort")
        values = listed if isinstance(listed, list) else self.values(channel["field"])
        return [value for value in values if isinstance(value, str)]

    def relabel(self, name: str, channel: Spec, room: float) -> None:
        kind = "legend" if name in LEGENDS else "axis"
        if (guide := channel.setdefault(kind, {})) is None:
            return
        for holder in (channel, guide):
            if holder.get("title"):
                holder["title"] = self.wrapped(holder["title"], room)
        if not (names := self.names(channel)):
            guide |= {"labelOverlap": True, "labelSeparation": 2}
            return
        plain: dict[str, Any] = {text: self.labels(text) for text in names}
        longest_word = max(len(word) for text in plain.values() for word in text.split(" "))
        if name == "x" and longest_word * LETTER * self.font > room / len(names):
            guide["labelAngle"] = -40
        elif name == "x":
            plain = {text: self.wrapped(text, room / len(names)) for text in names}
        elif kind == "legend":
            entry = self.font * (2.5 + LETTER * max(map(len, plain.values())))
            guide["columns"] = max(int(room / entry), 1)
        guide["labelExpr"] = f"{json.dumps(plain)}[datum.label] || datum.label"

    def shrink(self, mark: Spec, across: float, down: float) -> None:
        if mark["type"] == "text":
            mark["fontSize"] = self.font
        if "strokeWidth" in mark:
            mark["strokeWidth"] *= 0.55
        if "size" in mark:
            mark["size"] *= across if mark["type"] == "bar" else 0.4
        if mark.get("point"):
            mark["point"] = {"size": 8}
        if isinstance(mark.get("y"), int | float):
            mark["y"] = mark["y"] * down if mark["y"] > 2 * self.font else 0.6 * mark["y"]


def names_stages(layer: Spec) -> bool:
    return layer.get("encoding", {}).get("text", {}).get("field") == "stage"


def has_own_legends(spec: Spec) -> bool:
    """Whether each panel has its own colours, and so its own legend."""
    resolved = (node.get("resolve", {}).get("scale", {}) for node in within(spec, *GRIDS))
    return any(scales.get("color") == "independent" for scales in resolved)
