"""Single questions for the page: each case's prompt, response, flipped answers and charts."""

from __future__ import annotations

import re
from itertools import chain, pairwise
from typing import Any

from knowstream.cases import conflicts
from knowstream.cases.case import Case
from knowstream.data.storage import read_csv
from knowstream.model.encode import planted_ranges
from knowstream.report import case_curves, case_lens
from knowstream.report.chart_data import texts_of
from knowstream.report.terms import terms_in
from knowstream.results.groups import is_right
from knowstream.run.building import sample
from knowstream.run.folder import Run

MARKED = ("key", "subject", "answer_prompt", "query", "context")  # earlier ones are drawn on top
UNMARKED = re.compile(r"body|passage_\d+|context_subject")  # the other built-in spans


def marked(case: Case) -> list[tuple[str, str, bool]]:
    """The prompt in pieces: a text, its span's name, and whether it is the planted answer.
    It is cut here, because JavaScript counts an emoji as two characters."""
    users = [name for name in case.spans if name not in MARKED and not UNMARKED.fullmatch(name)]
    ranges = [
        (name, a, b)
        for name in (*MARKED[:2], *users, *MARKED[2:])
        for a, b in case.spans.get(name, [])
    ]
    planted = planted_ranges(case) if case.planted else []
    edges = {0, len(case.prompt), *chain(*planted, *(ends for _, *ends in ranges))}
    return [
        (
            case.prompt[start:end],
            next((name for name, a, b in ranges if a <= start < b), ""),
            any(a <= start < b for a, b in planted),
        )
        for start, end in pairwise(sorted(edges))
    ]


def described(case: Case) -> dict[str, Any]:
    return {
        "name": f"{case.condition} {case.variant}".strip(),
        "condition": case.condition,
        "prompt": marked(case),
        "response": case.response,
        "key": case.external_answer and f"{case.external_answer} ({case.key_source})",
        "planted": case.planted,
        "right": is_right(case),
    }


def chosen_cases(run: Run, limit: int) -> list[Case]:
    """Those of at most `limit` questions per data set, picked as --limit would. Questions that an
    analysis has measured come first."""
    tables = {"logit_lens", *(curve.table for curve in case_curves.CURVES)}
    measured = {name for table in tables for name in run.chunks(table, ["id"]).unique("id")}
    cases = sorted(run.cases, key=lambda case: case.id not in measured)
    ids, seed = set(), run.info["seed"]
    for dataset in {case.dataset for case in cases}:
        of_dataset = [case for case in cases if case.dataset == dataset]
        some = sample([case for case in of_dataset if case.id in measured], limit, seed)
        rest = [case for case in of_dataset if case.id not in measured]
        ids |= some | sample(rest, limit - len(some), seed)
    return [case for case in cases if case.id in ids]


def flips_by_case(run: Run) -> dict[tuple, list[list[str]]]:
    """The responses that 07 changed: the neurons, the setting, and the text before and after."""
    flips: dict[tuple, list[list[str]]] = {}
    for row in read_csv(run.path / "deactivate_flips.csv").itertuples():
        flip = [row.neurons, row.setting, row.response_normal, row.response]
        flips.setdefault((row.id, row.condition, row.variant), []).append(flip)
    return flips


def terms(by_run: list[list[dict[str, Any]]]) -> dict[str, str]:
    """The terms that a reader meets in the viewer of these runs' `questions`."""
    cases = [case for of_run in by_run for question in of_run for case in question["cases"]]
    drawn = [
        chart for case in cases for chart in case["charts"] if chart["title"] != case_lens.TITLE
    ]
    settings = (flip[1] for case in cases for flip in case["flips"])
    key_sources = ((case["key"] or "").rpartition(" ")[2] for case in cases)
    always = [*MARKED, *case_lens.TARGETS, case_lens.TITLE, "condition", "flipped", "stage"]
    return terms_in(
        [*always, *(c["condition"] for c in cases), *settings, *key_sources, *texts_of(drawn)]
    )


def questions(run: Run, limit: int) -> list[dict[str, Any]]:
    cases, flips = chosen_cases(run, limit), flips_by_case(run)
    followed = conflicts.followed(run.cases)
    by_id: dict[str, dict[str, Any]] = {}
    entries: dict[tuple, dict[str, Any]] = {}
    for case in cases:
        entries[case.key] = described(case) | {"flips": flips.get(case.key, []), "charts": []}
        entries[case.key]["followed"] = followed.get(case.key)
        about = {"id": case.id, "question": case.question, "answers": case.answers}
        by_id.setdefault(case.id, about | {"cases": []})["cases"].append(entries[case.key])
    drawn = chain(case_lens.charts_by_case(run, cases), case_curves.charts_by_case(run, {*by_id}))
    for key, chart in drawn:
        entries[key]["charts"].append(chart)
    return [*by_id.values()]
