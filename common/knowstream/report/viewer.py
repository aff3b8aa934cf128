"""Single questions for the page: their prompts, answers, curves and flipped answers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from knowstream.cases.case import KEY_COLUMNS, Case
from knowstream.data.compact import expanded
from knowstream.data.storage import read_csv
from knowstream.report.evidence import papers_rows
from knowstream.run.building import sample
from knowstream.run.folder import Run

MARKED = ("key", "subject", "answer_prompt", "query", "context")  # earlier ones are drawn on top
UNMARKED = re.compile(r"body|passage_\d+|context_subject")  # the other built-in spans
# A title, the table, which rows to take, the columns that tell curves apart, and what is drawn.
CURVES: list[tuple[str, str, dict[str, Any], list[str], str]] = [
    ("Attention flow", "attention_flow", {}, ["flow"], "value"),
    ("Saliency", "saliency", {"method": "gradient"}, ["flow"], "value"),
    ("Ablation: change in loss", "saliency", {"method": "ablation"}, ["flow"], "value"),
    ("Contribution per token", "attention_contribution", {}, ["source"], "value"),
    (
        "Knockout: change in log p",
        "knockout",
        {"control": False, "stage": "", "target": "external"},
        ["edge", "sweep"],
        "logp_cut - logp_clean",
    ),
    (
        "Indirect effect at the last subject token",
        "causal_tracing",
        {"role": "last_subject", "method": "exact"},
        ["component", "samples", "noise", "corrupt_context", "seed"],
        "p_restored - p_corrupt",
    ),
    ("Logit lens: log-probability", "logit_lens", {"component": "residual"}, ["target"], "logprob"),
]


def marked(case: Case) -> list[tuple[str, str]]:
    """The prompt as (text, span name) pieces. It is cut here, as JavaScript counts emoji as two."""
    users = [name for name in case.spans if name not in MARKED and not UNMARKED.fullmatch(name)]
    ranges = [
        (name, a, b)
        for name in (*MARKED[:2], *users, *MARKED[2:])
        for a, b in case.spans.get(name, [])
    ]
    edges = sorted({0, len(case.prompt), *(edge for _, *ends in ranges for edge in ends)})
    return [
        (case.prompt[start:end], next((name for name, a, b in ranges if a <= start < b), ""))
        for start, end in pairwise(edges)
    ]


def curves(run: Run, ids: set[str]) -> Iterator[tuple[tuple, str, str, list[float]]]:
    """A case's key, a title, a label and a value per layer."""
    for title, name, where, columns, value in CURVES:
        rows = expanded(papers_rows(run, name, {"id": tuple(ids), **where}).collect())
        if rows.empty:
            continue
        label = rows[columns[0]]
        for column in (column for column in columns[1:] if rows[column].nunique() > 1):
            label = label + f", {column} " + rows[column].astype(str)
        wide = rows.assign(label=label, value=rows.eval(value))
        wide = wide.pivot_table("value", [*KEY_COLUMNS, "label"], "layer")
        for (*key, curve), values in zip(wide.index, wide.to_numpy(), strict=True):
            yield tuple(key), title, curve, [float(f"{v:.3g}") for v in np.nan_to_num(values)]


def questions(run: Run, limit: int) -> list[dict[str, Any]]:
    """At most `limit` questions of each data set, picked as --limit would, measured ones first."""
    tables = {curve[1] for curve in CURVES}
    measured = {name for table in tables for name in run.chunks(table, ["id"]).unique("id")}
    first = sorted(run.cases, key=lambda case: case.id not in measured)
    ids, seed = set(), run.info["seed"]
    for dataset in {case.dataset for case in run.cases}:
        of_dataset = [case for case in first if case.dataset == dataset]
        some = sample([case for case in of_dataset if case.id in measured], limit, seed)
        rest = [case for case in of_dataset if case.id not in measured]
        ids |= some | sample(rest, limit - len(some), seed)
    by_id: dict[str, dict[str, Any]] = {}
    cases: dict[tuple, dict[str, Any]] = {}
    for case in (case for case in first if case.id in ids):
        about = {"id": case.id, "question": case.question, "answers": case.answers}
        cases[case.key] = {
            "name": f"{case.condition} {case.variant}".strip(),
            "prompt": marked(case),
            "response": case.response,
            "key": case.external_answer and f"{case.external_answer} ({case.key_source})",
            "right": None if case.cem is None else bool(case.cem),
            "curves": {},
        }
        by_id.setdefault(case.id, {**about, "cases": [], "flips": []})["cases"].append(
            cases[case.key]
        )
    for key, title, label, values in curves(run, ids):
        cases[key]["curves"].setdefault(title, {})[label] = values
    flips = read_csv(run.path / "deactivate_flips.csv")
    for row in (pd.DataFrame() if flips.empty else flips[flips.id.isin(ids)]).itertuples():
        name = f"{row.condition} {row.variant}".strip()
        by_id[row.id]["flips"].append(
            [name, row.neurons, row.setting, row.response_normal, row.response]
        )
    return list(by_id.values())
