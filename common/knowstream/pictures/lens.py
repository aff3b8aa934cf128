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
from knowstream.pictures import drawing, labels
from knowstream.pictures.picture import Picture
from knowstream.pictures.prompt import Prompt, Span
from knowstream.results import charts

POSITIONS, FOLLOWED = 12, 3  # by default: the prompt's last tokens, and its likeliest next ones
CELL, CELL_LETTERS = 72, 12
COLOURS = [charts.RED, charts.GREEN, charts.ORANGE, charts.PINK, *charts.MORE_COLOURS]
ROLES = {"internal": "from memory", "external": "from the passage", "planted": "stated there"}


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
    for name in ROLES.keys() & tokens.answers.keys():
        roles.setdefault(tuple(tokens.answers[name]), []).append(ROLES[name])
    return {
        f"{labels.quoted(prompt.encoder, [*answer], 30)} ({', '.join(sorted(names))})": [*answer]
        for answer, names in sorted(roles.items(), key=lambda item: min(item[1]))
    }


def telling_token(prompt: Prompt, answer: list[int], others: list[list[int]]) -> int:
    """The index of an answer's first token that is no white space, and at which it has parted from
    all the others. As in 08, an answer that begins another is not told from that one."""
    pairs = (enumerate(zip(answer, other, strict=False)) for other in others)
    partings = [next((index for index, (a, b) in pair if a != b), 0) for pair in pairs]
    blanks = next((i for i, token in enumerate(answer) if not prompt.encoder.is_blank(token)), 0)
    return max([blanks, *partings])


def follow(
    prompt: Prompt, tokens: Tokens, answers: dict[str, list[int]], component: str
) -> pd.DataFrame:
    """Each answer's telling token in every layer, by 08's trace."""
    script, variants = prompt.script("logit-lens"), []
    for name, answer in answers.items():
        index = telling_token(prompt, answer, [*answers.values()])
        if len(answer) > 1:
            name += f", at {labels.spelled(prompt.texts(answer)[index])}"
        place = [len(tokens.prompt) - 1 + index]
        variants.append(Variant(tokens, answer=answer[: index + 1], positions=place, name=name))
    prompt.measure(tokens, variants, script.trace)
    places = [*product(range(prompt.model.layers), script.COMPONENTS)]
    return pd.DataFrame(
        {"position": v.positions[0], "token": read[-2], "layer": layer, "rank": int(rank)}
        | {
            "predicted_id": v.answer[-1],
            "p": math.exp(logp),
            "predicted": read[-1],
            "answer": v.name,
        }
        for v in variants
        for read in [prompt.texts(tokens.prompt + v.answer)]
        for (layer, name), (_, logp, rank) in zip(places, v.result, strict=True)
        if name == component
    )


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
    hits = cells.merge(followed[["predicted_id", "answer"]].drop_duplicates())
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
    rank = alt.Y("rank:Q", title="Rank in the vocabulary", scale=scale, axis={"values": ranks})
    return lines.encode(alt.Y("p:Q", title="Probability")) | lines.encode(rank)


def finding(name: str, rows: pd.DataFrame) -> str:
    """Of one answer's rows, in the order of the layers."""
    last, behind = rows.iloc[-1], rows.layer[rows["rank"] > 1]
    if last["rank"] > 1:
        return f"{name} ends at rank {last['rank']:,} (p = {last.p:.2g})."
    since = behind.max() + 1 if len(behind) else 0
    return f"{name} is the top token from layer {since} on (p = {last.p:.2g} at the end)."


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
        answers = {f'"{labels.spelled(prompt.texts([n])[0])}"': [n] for n in likely}
    followed = follow(prompt, tokens, answers, component)

    names = [*dict.fromkeys(followed.answer)]
    colour = alt.Color(
        "answer:N",
        title="Answer",
        scale=alt.Scale(domain=names, range=COLOURS[: len(names)]),
        legend=alt.Legend(orient="bottom", direction="vertical", labelLimit=0),
    )
    chart = draw_grid(top, followed, colour) & draw_answers(followed, colour, prompt.model.layers)
    read = {"residual": "the stream after that layer"}.get(
        component, f"that layer's {component} output"
    )
    caption = [
        f"{prompt.origin} Each cell shows the next token that the model would choose if {read} "
        f"went straight to its output. {labels.SPACE} stands for a space."
        + f" {len(shown)} of the prompt's {length} tokens are shown."
        * (len(shown) < length),
        *(finding(name, followed[followed.answer == name]) for name in names),
    ]
    table = pd.concat([top.assign(answer=""), followed], ignore_index=True)
    return Picture(chart.resolve_scale(color="independent"), table, "Logit lens", caption)
