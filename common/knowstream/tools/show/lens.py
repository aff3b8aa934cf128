"""The logit lens: each layer's likeliest next token, and some answers through the layers."""

from __future__ import annotations

import math
from itertools import product
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from knowstream.errors import UserError
from knowstream.model.tokens import Tokens
from knowstream.model.variant import Variant
from knowstream.results import charts
from knowstream.tools.show import drawing, labels
from knowstream.tools.show.picture import Picture
from knowstream.tools.show.prompt import Prompt, Span

POSITIONS, FOLLOWED = 12, 3  # by default: the prompt's last tokens, and its likeliest next ones
CELL, CELL_LETTERS = 72, 12
COLOURS = [charts.RED, charts.GREEN, charts.ORANGE, charts.PINK, *charts.MORE_COLOURS]
ROLES = {
    "internal": "the closed-book answer",
    "external": "the key",
    "planted": "the passage's answer",
}


def top_tokens(
    prompt: Prompt, tokens: Tokens, positions: list[int], component: str
) -> pd.DataFrame:
    from knowstream.model.top_tokens import trace

    variants = [Variant(tokens, positions=[p], component=component, final=False) for p in positions]
    prompt.measure(tokens, variants, trace)
    texts = prompt.texts(tokens.prompt)
    table = pd.DataFrame(
        {"position": position, "token": texts[position], "layer": layer, "rank": rank}
        | {"predicted_id": int(token), "p": math.exp(logprob)}
        for position, variant in zip(positions, variants, strict=True)
        for layer, top in enumerate(variant.result)
        for rank, (token, logprob) in enumerate(top, 1)
    )
    names = {n: labels.text_of(prompt.encoder, int(n)) for n in table.predicted_id.unique()}
    return table.assign(predicted=table.predicted_id.map(names))


def chosen_answers(prompt: Prompt, tokens: Tokens, texts: Any) -> dict[str, list[int]]:
    """The answers to follow, by their names in the legend: the user's, or else the case's."""
    if texts is not None:
        answers = map(prompt.answer, texts if isinstance(texts, list | tuple) else [texts])
        return {labels.quoted(prompt.encoder, answer, 200): answer for answer in answers}
    roles: dict[tuple[int, ...], list[str]] = {}
    names = ROLES | ({"external": "the key with a passage"} if prompt.case.passage is None else {})
    for name in (name for name in names if name in tokens.answers):
        roles.setdefault(tuple(tokens.answers[name]), []).append(names[name])
    return {
        f"{labels.quoted(prompt.encoder, [*answer], 30)} ({' and '.join(held)})": [*answer]
        for answer, held in roles.items()
    }


def follow(
    prompt: Prompt, tokens: Tokens, answers: dict[str, list[int]], component: str
) -> pd.DataFrame:
    """Every token of each answer in every layer, after the tokens before it. By 08's trace."""
    script, last = prompt.script("logit-lens"), len(tokens.prompt) - 1
    variants = [
        Variant(tokens, answer=answer[: index + 1], positions=[last + index], name=name)
        for name, answer in answers.items()
        for index in range(len(answer))
    ]
    prompt.measure(tokens, variants, script.trace)
    places = [*product(range(prompt.model.layers), script.COMPONENTS)]
    texts = {name: prompt.texts(tokens.prompt + answer) for name, answer in answers.items()}
    return pd.DataFrame(
        {"position": position, "token": texts[v.name][position], "layer": layer, "rank": int(rank)}
        | {"predicted_id": v.answer[-1], "p": math.exp(logp)}
        | {"predicted": texts[v.name][position + 1], "answer": v.name}
        for v in variants
        for position in v.positions
        for (layer, name), (_, logp, rank) in zip(places, v.result, strict=True)
        if name == component
    )


def whole_answers(followed: pd.DataFrame) -> pd.DataFrame:
    """One token would mislead: after "New", "York" is likely however unlikely "New" was."""
    by_layer = followed.groupby(["answer", "layer"], sort=False, as_index=False)
    return by_layer.agg(p=("p", "prod"), rank=("rank", "max"), tokens=("p", "size"))


def draw_grid(top: pd.DataFrame, followed: pd.DataFrame, colour: alt.Color) -> Any:
    listed = top.predicted.map(labels.spelled) + top.p.map(" {:.2g}".format)
    five = listed.groupby([top.position, top.layer]).transform(", ".join)
    cells = top.assign(likeliest=five)[top["rank"] == 1]
    cells = cells.assign(
        label=[*map(drawing.axis_label, cells.position, cells.token)],
        shown=[labels.shortened(labels.spelled(text), CELL_LETTERS) for text in cells.predicted],
        ink=drawing.ink(cells.p, 1),
    )
    order = alt.EncodingSortField("position", "min")
    across = alt.Axis(labelAngle=-25, labelLimit=150)
    place = (
        alt.X("label:N", title="The token that is read [position]", sort=order, axis=across),
        alt.Y("layer:O", title="Layer", sort="descending"),
    )
    base = alt.Chart(cells[["position", "label", "layer", "p", "shown", "ink", "likeliest"]])
    base = base.encode(*place, tooltip=["label:N", "layer:O", "likeliest:N"])
    shade = drawing.shades("Probability of the token in the cell", pd.Series([1.0]), "p")
    firsts = followed[followed.predicted.str.strip() != ""]
    hits = cells.merge(firsts[["predicted_id", "answer"]].drop_duplicates("answer"))
    frames = alt.Chart(hits[["position", "label", "layer", "answer"]]).encode(
        *place, alt.Stroke("answer:N", scale=colour["scale"], legend=None)
    )
    return alt.layer(
        base.mark_rect().encode(shade),
        frames.mark_rect(filled=False, strokeWidth=1.5),
        base.mark_text(fontSize=10).encode(alt.Fill("ink:N", scale=None), text="shown:N"),
        width=CELL * cells.position.nunique(),
        height=drawing.ROW * cells.layer.nunique(),
    )


def draw_answers(followed: pd.DataFrame, colour: alt.Color, layers: int) -> Any:
    tooltip = ["answer:N", "layer:Q", alt.Tooltip("p:Q", format=".3~g"), "rank:Q"]
    lines = alt.Chart(followed[["answer", "layer", "p", "rank"]], width=330, height=170)
    lines = lines.mark_line(point={"size": 14}).encode(
        charts.layer_axis(layers), colour, tooltip=tooltip
    )
    ranks = [10**n for n in range(int(np.log10(followed["rank"].max())) + 2)]
    scale = alt.Scale(type="log", reverse=True, domain=[1, ranks[-1]])
    rank = alt.Y("rank:Q", title="Worst rank of its tokens", scale=scale, axis={"values": ranks})
    return lines.encode(alt.Y("p:Q", title="Probability of the whole answer")) | lines.encode(rank)


def finding(name: str, rows: pd.DataFrame) -> str:
    """Of one whole answer's rows, in the order of the layers."""
    last, behind = rows.iloc[-1], rows.layer[rows["rank"] > 1]
    ending = f"{name} has p = {last.p:.2g} in the last layer"
    if last["rank"] > 1:
        whose = "its rank" if last.tokens == 1 else f"the worst rank of its {last.tokens} tokens"
        return f"{ending}, where {whose} is {last['rank']:,}."
    which = "it" if last.tokens == 1 else f"each of its {last.tokens} tokens"
    return f"{ending}, and {which} ranks first from layer {max(behind, default=-1) + 1} on."


def lens(
    prompt: Prompt,
    *,
    answer: str | list[str] | None = None,
    span: Span | None = None,
    components: tuple[str, ...] = ("residual",),
) -> Picture:
    if len(components) > 1:
        raise UserError("The lens shows one component at a time: residual, mlp or attention.")
    tokens, (component,) = prompt.encode(), components
    length, answers = len(tokens.prompt), chosen_answers(prompt, tokens, answer)
    if len(answers) > len(COLOURS):
        raise UserError(f"The lens can follow {len(COLOURS)} answers at most. Give fewer.")
    shown = prompt.positions(tokens, range(length)[-POSITIONS:] if span is None else span)
    top = top_tokens(prompt, tokens, shown, component)
    if not answers:
        ends = top[(top.position == length - 1) & (top.layer == top.layer.max())]
        has_output = component == "residual" and len(ends)
        likely = ends.predicted_id.tolist()[:FOLLOWED] if has_output else prompt.likeliest()
        answers = {labels.quoted(prompt.encoder, [token]): [token] for token in likely}
    followed = follow(prompt, tokens, answers, component)

    names, wholes = [*answers], whole_answers(followed)
    colour = alt.Color(
        "answer:N",
        title="Answer",
        scale=alt.Scale(domain=names, range=COLOURS[: len(names)]),
        legend=alt.Legend(orient="bottom", direction="vertical", labelLimit=0),
    )
    chart = draw_grid(top, followed, colour) & draw_answers(wholes, colour, prompt.model.layers)
    read = {"residual": "the stream after that layer"}.get(
        component, f"that layer's {component} output"
    )
    caption = [
        f"{prompt.origin} Each cell shows the next token that the model would choose if {read} "
        f"went straight to its output. {labels.SPACE} stands for a space, and a frame marks "
        "the first token of an answer."
        + f" {len(shown)} of the prompt's {length} tokens are shown."
        * (len(shown) < length),
        *(finding(name, wholes[wholes.answer == name]) for name in names),
    ]
    table = pd.concat([top.assign(answer=""), followed], ignore_index=True)
    return Picture(chart.resolve_scale(color="independent"), table, "Logit lens", caption)
