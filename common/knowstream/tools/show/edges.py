"""Attention, saliency and knockout between a span and each other token, painted on the prompt.

A token before the span is a source that the span reads. One after it is a destination that reads
the span. Each gets a variant, which goes through the trace of 02, 03 or 04.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from knowstream.errors import UserError, warn
from knowstream.model.variant import Variant
from knowstream.tools.show import drawing, labels
from knowstream.tools.show.picture import Picture
from knowstream.tools.show.prompt import Layers, Prompt, Span

SIDES = {"source": "What the span reads", "destination": "What reads the span"}
STRONGEST = 10  # the tokens of each side that are also shown by layer


@dataclass
class Edges:
    """The options that the three analyses share, and what follows from them."""

    prompt: Prompt
    span: Span
    answer: str | None
    layers: Layers
    head: int | None

    def __post_init__(self) -> None:
        prompt, heads = self.prompt, self.prompt.model.heads
        if self.head is not None and self.head >= heads:
            raise UserError(f"The heads are 0 to {heads - 1}. Give one of them.")
        self.tokens, self.window = prompt.encode(), prompt.layers(self.layers)
        prompt.positions(self.tokens, self.span)  # a wrong span fails before the model runs
        self.target = prompt.answer(self.answer)
        self.positions = prompt.positions(self.tokens, self.span, self.target)
        self.texts = prompt.texts(self.tokens.prompt + self.target[:-1])
        self.said = labels.quoted(prompt.encoder, self.target)
        if self.span == "last" and prompt.mentioned(self.tokens, "last"):
            warn("the span `last` is the prompt's end. For the word, give its position.")
        if len(self.texts) < 2:
            raise UserError("The prompt is one token, which has no other to attend to. Add words.")

    def variant(self, side: str, position: int, **more: Any) -> Variant:
        """The edges between the span and one token."""
        ends = ([position], self.positions) if side == "source" else (self.positions, [position])
        layers = range(self.prompt.model.layers)
        heads = None if self.head is None else [(layer, self.head) for layer in layers]
        about = {"side": side, "place": position, **more}
        return Variant(self.tokens, edges=ends, answer=self.target, heads=heads, **about)

    def variants(self, **more: Any) -> list[Variant]:
        """For each side, every token that has an edge with the span."""
        first, last = self.positions[0], self.positions[-1]
        later = [p for p in range(first + 1, len(self.texts)) if p not in self.positions]
        variants = [self.variant("source", position, **more) for position in range(last)]
        return variants + [self.variant("destination", position, **more) for position in later]

    def rows(self, variants: list[Variant], values: Callable[[Variant], Any]) -> pd.DataFrame:
        """A row for each variant and layer."""
        return pd.DataFrame(
            {"side": v.side, "position": v.place, "token": self.texts[v.place]}
            | {"layer": layer, "value": value}
            for v in variants
            for layer, value in enumerate(values(v))
        )

    def over_layers(self, by_layer: pd.DataFrame) -> pd.DataFrame:
        chosen = by_layer[by_layer.layer.isin(self.window)]
        return chosen.groupby(["side", "position", "token"], as_index=False).value.mean()

    def picture(
        self,
        title: str,
        legend: str,
        meaning: str,
        painted: pd.DataFrame,
        by_layer: pd.DataFrame,
        across: str = "Layer",
        parks: bool = False,
    ) -> Picture:
        """`painted` has a value for each side and token, and `by_layer` those that are drawn so.
        With `parks`, the attention that heads park on the first token sets no colour scale."""
        names = [*map(drawing.axis_label, range(len(self.texts)), self.texts)]
        pieces = pd.DataFrame({"text": self.texts, "label": names})
        pieces["ends_line"] = ["\n" in text for text in self.texts]
        pieces["marked"] = pieces.index.isin(self.positions)
        panels, findings = [], []
        for side in (side for side in SIDES if side in painted.side.to_numpy()):
            values = painted[painted.side == side].set_index("position").value
            scaled_by = past_first(values) if parks else values
            # Nothing can read the span before it, so the lines above it are left out.
            above = pieces.index[pieces.ends_line & (pieces.index < self.positions[0])]
            start = above[-1] + 1 if side == "destination" and len(above) else 0
            text = drawing.painted(pieces.assign(value=values)[start:], legend, scaled_by)
            rows = by_layer[(by_layer.side == side) & by_layer.position.isin(strongest(scaled_by))]
            rows = rows.assign(label=[names[position] for position in rows.position])
            grid = drawing.token_grid(rows, legend, across).properties(width=500)
            panels += [drawing.titled(text, SIDES[side])]
            panels += [drawing.titled(grid, "Its strongest tokens, by layer")]
            best = scaled_by.idxmax()
            findings.append(
                f"{SIDES[side]}: the highest value is {values[best]:.2g}, at {names[best]}."
            )
            if values.abs().idxmax() == 0 and len(values) > 1:
                findings[-1] += (
                    f" The first token has {values[0]:.2g}. Heads park unused attention there, so "
                    + ("it sets no colour scale." if parks else "that need not be about its word.")
                )
        first, last = self.window[0], self.window[-1]
        where = f"Layer {first}" if first == last else f"Layers {first} to {last}"
        where += ", all heads" if self.head is None else f", head {self.head}"
        span = labels.quoted(
            self.prompt.encoder, [(self.tokens.prompt + self.target)[p] for p in self.positions]
        )
        caption = [f"{self.prompt.origin} {where}. The span {span} is boxed. {meaning}"]
        if len(self.target) > 1:
            caption[0] += (
                f" After the prompt, the model reads all but the last token of {self.said}."
            )
        table = pd.concat([painted.assign(layer=None), by_layer], ignore_index=True)
        chart = alt.vconcat(*panels, spacing=24).resolve_scale(color="independent")
        return Picture(chart, table.astype({"layer": "Int64"}), title, caption + findings)


def past_first(values: pd.Series) -> pd.Series:
    """The values by position, without the first token's if that outweighs all others."""
    return values.drop(0) if values.idxmax() == 0 and len(values) > 1 else values


def strongest(values: pd.Series) -> list[int]:
    return values.abs().nlargest(STRONGEST).index.tolist()


def attention(
    prompt: Prompt,
    *,
    span: Span = "last",
    answer: str | None = None,
    layers: Layers = None,
    head: int | None = None,
) -> Picture:
    edges = Edges(prompt, span, answer, layers, head)
    variants = edges.variants(is_flow=True)
    prompt.measure(edges.tokens, variants, prompt.script("attention-flow").trace, additive=True)
    heads = prompt.model.heads if head is None else 1
    by_layer = edges.rows(variants, lambda v: np.array(v.result) / heads / len(v.destinations))
    meaning = (
        "An earlier token is painted by its share of the span's attention, and a later one by the "
        "span's share of its attention. Both are means over those layers and heads."
    )
    painted = edges.over_layers(by_layer)
    return edges.picture("Attention", "Share of attention", meaning, painted, by_layer, parks=True)


def saliency(
    prompt: Prompt,
    *,
    span: Span = "last",
    answer: str | None = None,
    layers: Layers = None,
    head: int | None = None,
) -> Picture:
    edges = Edges(prompt, span, answer, layers, head)
    variants, trace = edges.variants(), prompt.script("saliency").trace_saliency
    prompt.measure(edges.tokens, variants, trace, additive=True, gradients=True, instead="knockout")
    by_layer = edges.rows(variants, lambda v: [value for value, _ in v.result])
    meaning = (
        f"A token is painted by |A \u00b7 dL/dA|, where A is the attention between it and the "
        f"span, and L the loss of {edges.said}. Heads are summed, and layers averaged."
    )
    return edges.picture("Saliency", "Saliency", meaning, edges.over_layers(by_layer), by_layer)


def knockout(
    prompt: Prompt,
    *,
    span: Span = "last",
    answer: str | None = None,
    layers: Layers = None,
    head: int | None = None,
) -> Picture:
    edges, script = Edges(prompt, span, answer, layers, head), prompt.script("knockout")

    def falls(variants: list[Variant]) -> pd.DataFrame:
        prompt.measure(
            edges.tokens, variants, script.trace, "take a shorter prompt or a later `span`"
        )
        return edges.rows(variants, lambda v: v.result - np.array(v.results))

    variants = edges.variants(windows=[edges.window])
    painted = falls(variants).drop(columns="layer")
    windows = script.windows(f"window {script.WINDOW}", prompt.model.layers).values()
    by_layer = falls(
        [
            edges.variant(side, position, windows=windows)
            for side, rows in painted.groupby("side")
            for position in strongest(rows.set_index("position").value)
        ]
    )
    meaning = (
        f"p({edges.said}) is {np.exp(variants[0].result):.2g}. A token is painted by the fall in "
        "log p when the attention between it and the span is cut in all those layers at once. "
        f"Orange is a rise. Below the text, {script.WINDOW} neighbouring layers are cut at a time."
    )
    across = f"Centre of the {script.WINDOW} layers that are cut"
    return edges.picture("Knockout", "Fall in log p (nats)", meaning, painted, by_layer, across)
