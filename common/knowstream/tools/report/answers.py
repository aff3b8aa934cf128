"""09's answers for the page: each response by sentence and word, and its documents by sentence."""

from __future__ import annotations

from pathlib import PureWindowsPath
from typing import Any

import numpy as np
import pandas as pd

from knowstream.cases.case import KEY_COLUMNS, Case
from knowstream.run.folder import Run

FULL_EFFECT = 5.0  # the nats that full colour needs, so that a weak best source stays pale
LABELS = ("changed", "neither", "memory", "both", "passage")  # the most doubtful first


def between(text: str, ranges: list[Any], start: int, end: int) -> list[tuple[str, int | None]]:
    """text[start:end] in pieces, each with the index of its range, or None between the ranges."""
    pieces: list[tuple[str, int | None]] = []
    for index, (a, b) in enumerate(ranges):
        if start <= a and b <= end:
            pieces += [(text[start:a], None), (text[a:b], index)]
            start = b
    return [*pieces, (text[start:end], None)]


def name_of(case: Case) -> str:
    return " ".join(filter(None, (case.id, case.variant) if case.served else case.key))


def paintings(scores: np.ndarray, is_sourced: list[bool]) -> list[list[tuple[float, float]]]:
    """Each source's score and its colour's strength from 0 to 1: first for the whole response, and
    then for each sentence. `scores` is by sentence and source. Even an invented sentence depends a
    little on the documents, so one that rests on none of them paints nothing."""
    scores = scores * np.array(is_sourced)[:, None]
    return [
        [(round(s, 1), round(max(s, 0) / max(FULL_EFFECT, *row), 2)) for s in row.tolist()]
        for row in (scores.sum(0), *scores)
    ]


def passage_names(case: Case) -> list[str]:
    """They count from 1, as citations do. The folder of a document's file is left out."""
    names = []
    origins = case.served.get("origins") or [{}] * len(case.spans.get("context", []))
    for number, origin in enumerate(origins, 1):
        parts = [f"Passage {number}", PureWindowsPath(origin.get("file", "")).name]
        parts.append(f"page {origin['page']}" if "page" in origin else "")
        names.append(", ".join(filter(None, parts)))
    return names


def quotations(row: dict[str, Any], texts: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Of all sources' `texts`, a sentence's best, or those that would each suffice."""
    sufficient = [*row.get("sufficient", [])]
    chosen: list[Any] = sufficient if len(sufficient) > 1 else [row.get("source")]
    return [texts[int(number)] for number in chosen if texts and not pd.isna(number)]


def answer(case: Case, support: pd.DataFrame, sources: pd.DataFrame) -> dict[str, Any]:
    """Earlier releases stored no `changes`, no `sufficient` sources and no `score`."""
    ranges = []
    # Tables of two releases can split the same response into other sentences.
    if len(sources) and ("score" in sources) == ("changes" in support):
        ranges = sources.groupby("source")[["start", "end"]].first().to_numpy().tolist()
    names = passage_names(case)
    passages = [between(case.prompt, ranges, *place) for place in case.spans.get("context", [])]
    named = list(zip(names, passages, strict=True))
    texts = [(name, text) for name, pieces in named for text, index in pieces if index is not None]
    sentences = support.sort_values("sentence").to_dict("records")
    for row in sentences:
        spans = row["unsupported_spans"]
        row["pieces"] = between(case.response or "", spans, row["start"], row["end"])
        row["changes"] = [c | {"place": names[c["passage"]]} for c in row.get("changes", [])]
        row["label"] = "changed" if row["changes"] else row["verdict"]
        row["is_sourced"] = row["label"] in ("changed", "passage", "both")
        row["quotations"] = [] if row["changes"] else quotations(row, texts)
    colours = []
    if ranges:
        scores = sources.pivot_table(
            "score" if "score" in sources else "effect", "sentence", "source"
        )
        colours = paintings(scores.to_numpy(), [row["is_sourced"] for row in sentences])
    labels = [row["label"] for row in sentences]
    return {
        "name": name_of(case),
        "question": case.question,
        "response": case.response,
        "sentences": sentences,
        "tally": {label: labels.count(label) for label in LABELS if label in labels},
        "marked": sum(len(row["unsupported_spans"]) for row in sentences),
        "passages": named,
        "paintings": colours,
    }


def answers(run: Run, limit: int) -> list[dict[str, Any]]:
    """At most `limit` responses. Those that change a source come first, and then those with the
    least supported sentence."""
    if (support := run.table("support")).empty:
        return []
    is_changed = support.changes.map(len) > 0 if "changes" in support else False
    order = ["is_changed", "unsupported"]
    worst = support.assign(is_changed=is_changed).groupby(KEY_COLUMNS)[order].max()
    keys = worst.sort_values(order, ascending=False, kind="stable").index[:limit]
    ids, cases = {name for name, _, _ in keys}, {case.key: case for case in run.cases}
    chunks = run.chunks("sources").map(lambda c: c[c.id.isin(ids) & (c.level == "sentence")])
    sources = dict(iter(chunks.collect().groupby(KEY_COLUMNS, observed=True))) if chunks else {}
    sentences = support.groupby(KEY_COLUMNS)
    return [
        answer(cases[key], sentences.get_group(key), sources.get(key, pd.DataFrame()))
        for key in keys
    ]
