"""09's answers for the page: each response by sentence and word, and its documents by sentence."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from knowstream.cases.case import KEY_COLUMNS, Case
from knowstream.run.folder import Run

FULL_EFFECT = 5.0  # the nats that full colour needs, so that a weak best source stays pale


def between(text: str, ranges: list[Any], start: int, end: int) -> list[tuple[str, int | None]]:
    """text[start:end] in pieces, each with the index of its range, or None between the ranges."""
    pieces: list[tuple[str, int | None]] = []
    for index, (a, b) in enumerate(ranges):
        if start <= a and b <= end:
            pieces += [(text[start:a], None), (text[a:b], index)]
            start = b
    return [*pieces, (text[start:end], None)]


def paintings(effects: list[list[float]]) -> list[list[tuple[float, float]]]:
    """Each source's effect and its colour's strength from 0 to 1: first for the whole response,
    and then for each sentence. `effects` is by source and sentence."""
    by_sentence = np.array(effects).T
    return [
        [(round(e, 1), round(max(e, 0) / max(FULL_EFFECT, *row), 2)) for e in row.tolist()]
        for row in ([by_sentence.sum(0), *by_sentence] if effects else [])
    ]


def answer(case: Case, support: pd.DataFrame, sources: pd.DataFrame) -> dict[str, Any]:
    sentences = support.sort_values("sentence").to_dict("records")
    for row in sentences:
        row["pieces"] = between(
            case.response or "", row["unsupported_spans"], row["start"], row["end"]
        )
    ranges, effects = [], []
    if len(sources):
        ranges = sources.groupby("source")[["start", "end"]].first().to_numpy().tolist()
        wide = sources.pivot_table("effect", "source", "sentence")
        effects = wide.round(2).to_numpy().tolist()
    passages = [between(case.prompt, ranges, *place) for place in case.spans.get("context", [])]
    name = " ".join(filter(None, case.key if not case.served else (case.id, case.variant)))
    about = {"name": name, "question": case.question, "sentences": sentences}
    return about | {"passages": passages, "effects": effects, "paintings": paintings(effects)}


def answers(run: Run, limit: int) -> list[dict[str, Any]]:
    """At most `limit` responses, those with the least supported sentence first."""
    if (support := run.table("support")).empty:
        return []
    worst = support.groupby(KEY_COLUMNS).unsupported.max()
    keys = worst.sort_values(ascending=False, kind="stable").index[:limit]
    ids, cases = {name for name, _, _ in keys}, {case.key: case for case in run.cases}
    chunks = run.chunks("sources").map(lambda c: c[c.id.isin(ids) & (c.level == "sentence")])
    sources = dict(iter(chunks.collect().groupby(KEY_COLUMNS, observed=True))) if chunks else {}
    sentences = support.groupby(KEY_COLUMNS)
    return [
        answer(cases[key], sentences.get_group(key), sources.get(key, pd.DataFrame()))
        for key in keys
    ]
