"""One case's logit lens, with each answer's words and the layer at which one overtakes another."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import altair as alt
import numpy as np

from knowstream.cases.case import KEY_COLUMNS, Case
from knowstream.cases.metrics import normalise
from knowstream.results import charts
from knowstream.run.folder import Run
from knowstream.tools.report import case_curves
from knowstream.tools.report.embedding import Figure
from knowstream.tools.report.evidence import RUN_AGAIN, Readable, papers_table, readable_by_group

TITLE = "Logit lens"
TARGETS = ("internal", "external", "planted")


@dataclass
class Reading:
    """The lens on one token of an answer."""

    targets: list[str]  # several, if their curves are one and the same
    answer: str
    token: int
    token_text: str | None  # older runs did not record it
    offset: int  # the token's place in the answer
    differ: bool  # whether the internal and the external answer differ in some token
    logprobs: np.ndarray  # by layer; NaN where not measured

    @property
    def name(self) -> str:
        return f"{quoted(self.answer)} ({' = '.join(self.targets)})"

    @property
    def label(self) -> str:
        token = f"no. {self.token}" if self.token_text is None else f"\u201c{self.token_text}\u201d"
        return f"{self.name}, token {token}"

    def coincides_with(self, other: Reading) -> bool:
        return (self.token, self.offset) == (other.token, other.offset) and np.allclose(
            self.logprobs, other.logprobs, atol=1e-3, equal_nan=True
        )

    def competes_with(self, internal: Reading) -> bool:
        """Whether the two are different answers, whose tokens were read after the same text."""
        parted = self.differ and "external" in self.targets
        return (
            self.offset == internal.offset
            and (self.offset == 0 or parted)
            and self.token != internal.token
            and normalise(self.answer) != normalise(internal.answer)
        )


def quoted(answer: str) -> str:
    words = " ".join(answer.split())
    return f"\u201c{words if len(words) <= 24 else words[:23] + chr(0x2026)}\u201d"


def contest(one: Reading, other: Reading, first: int) -> tuple[str, int | None]:
    """Which answer ends ahead, in words, and the layer from which it stays so if it was not
    always. Only layers from `first` on count, and only if both were measured there."""
    margins = one.logprobs - other.logprobs
    layers = np.flatnonzero(np.isfinite(margins))
    layers = layers[layers >= first]
    if not len(layers) or margins[layers[-1]] == 0:
        return "", None
    winner, loser = (one, other) if margins[layers[-1]] > 0 else (other, one)
    behind = layers[margins[layers] * np.sign(margins[layers[-1]]) <= 0]
    every = "every layer" if len(layers) == len(margins) - first else "every measured layer"
    if not len(behind):
        where = f"{every} from {first} on" if first else every
        where = f"layer {layers[0]}" if len(layers) == 1 else where
        return f"{winner.name} is ahead of {loser.name} at {where}.", None
    layer = int(layers[layers > behind[-1]][0])
    when = "at" if layer == behind[-1] + 1 else "by"  # it may have happened in a gap
    stays = f", and is ahead at {every} from there on" if layer < layers[-1] else ""
    changes = np.count_nonzero(np.diff(margins[layers] > 0))
    last = f" That is the last of {changes} changes of the lead." if changes > 1 else ""
    return f"{winner.name} overtakes {loser.name} {when} layer {layer}{stays}.{last}", layer


@cache
def chart_of(layers: int, colours: tuple[str, ...], unread: int) -> Any:
    """A case's curves, with a dashed line at each layer in the parameter `overtaken`, and
    the first `unread` layers faded. The chart without those marks is shared, so this is a copy."""
    chart = case_curves.chart_of("Log-probability", layers, colours, 1)
    dashes = alt.Chart().mark_rule(strokeDash=[4, 3]).encode(charts.layer_axis(layers))
    marked = chart + dashes.transform_filter("indexof(overtaken, datum.layer) >= 0")
    marked.layer += charts.veil(layers, unread)
    return marked


def why_faded(readable: int | None, layers: int) -> str:
    if readable is None:
        return RUN_AGAIN
    if not readable:
        return ""
    faded = "All layers" if readable == layers else f"The layers below {readable}"
    return f"{faded} are faded: on average or in this case, the lens only guesses there."


def figure(readings: list[Reading], layers: int, readable: int | None) -> Figure:
    """The lens can be read from the layer `readable` on. If that is not known, only the last
    layer is certain."""
    unread = layers - 1 if readable is None else readable
    lines: list[Reading] = []
    for reading in readings:
        if twin := next((line for line in lines if line.coincides_with(reading)), None):
            twin.targets += reading.targets
        else:
            lines.append(reading)
    first, *others = lines
    rivals = [r for r in others if "internal" in first.targets and r.competes_with(first)]
    contests = [contest(rival, first, unread) for rival in rivals]
    note = " ".join(sentence for sentence, _ in contests).strip()
    if "internal" in first.targets and not rivals:
        note = "No contest: the other answers agree with the internal one, or are read elsewhere."
    note = f"{note} {why_faded(readable, layers)}".strip()
    labels = [line.label for line in lines]
    if len({line.offset for line in lines}) > 1:  # the same token can stand at two places
        labels = [f"{line.label} at position {line.offset + 1}" for line in lines]
        note = f"{note} Positions count an answer's tokens, with any leading space.".strip()
    colours = tuple(charts.COLOURS[line.targets[0]] for line in lines)
    chart = chart_of(layers, colours, unread)
    curves = {label: line.logprobs for label, line in zip(labels, lines, strict=True)}
    made = case_curves.figure(chart, curves, TITLE, note)
    made["params"]["overtaken"] = sorted({layer for _, layer in contests if layer is not None})
    return made | {"unread": unread}


def readable_from(readings: list[Reading], of_group: Readable | None) -> int | None:
    """The layer from which on the lens beats guessing, both in the mean of the case's group and
    for one of this case's answers."""
    if of_group is None:
        return None
    best = np.fmax.reduce([reading.logprobs for reading in readings])
    guessing = np.flatnonzero(best <= of_group.guess)
    return int(max([of_group.first_layer, *(guessing + 1)]))


def forced_key(case: Case) -> str:
    return (
        f"The model answered {quoted(case.response or '')}. It never gave the external answer, "
        "which is what it writes when it is forced to copy from the passage."
    )


def figures_by_case(run: Run, cases: list[Case]) -> Iterator[tuple[tuple, Figure]]:
    where = {"id": tuple({case.id for case in cases}), "component": "residual"}
    rows = papers_table(run, "logit_lens", where)
    if rows.empty:
        return
    layers = run.info["layers"]
    readable = readable_by_group(run)
    curve = [*KEY_COLUMNS, "target"]
    wide = rows.pivot_table("logprob", curve, "layer").reindex(columns=range(layers))
    logprobs = dict(zip(wide.index, wide.to_numpy(float), strict=True))
    tokens: dict[tuple, Any] = rows.drop_duplicates(curve).set_index(curve).to_dict("index")
    for case in cases:
        readings = []
        for target in TARGETS:
            if (*case.key, target) not in logprobs:
                continue
            row = tokens[*case.key, target]
            answer = case.scored_answers().get(target, "")
            text = row["token_text"] if isinstance(row.get("token_text"), str) else None
            read = row["token"], text, row["offset"], row["differ"]
            readings.append(Reading([target], answer, *read, logprobs[*case.key, target]))
        if not readings:
            continue
        group = f"{case.kind}s" + (", retrieved" if case.condition == "retrieved" else "")
        made = figure(readings, layers, readable_from(readings, readable.get(group)))
        if case.key_source == "constrained":
            made["note"] = f"{forced_key(case)} {made['note']}".strip()
        yield case.key, made
