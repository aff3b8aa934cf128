"""Single questions for the page: each case's prompt, response, flipped answers and charts."""

from __future__ import annotations

import re
from itertools import chain, pairwise
from typing import Any

from knowstream.cases import conflicts
from knowstream.cases.case import Case
from knowstream.model.encode import planted_ranges
from knowstream.results.groups import is_right
from knowstream.run.building import sample
from knowstream.run.derived import read_summary
from knowstream.run.folder import Run
from knowstream.tools.report import answers, case_curves, case_lens
from knowstream.tools.report.terms import terms_in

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
        "is_served": case.served.get("response") is not None,
        "is_readers": bool(case.served) and case.passage is None,  # it was never served
        "answer": answers.name_of(case),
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
    ids = set()
    seed = run.info["seed"]
    for dataset in {case.dataset for case in cases}:
        of_dataset = [case for case in cases if case.dataset == dataset]
        some = sample([case for case in of_dataset if case.id in measured], limit, seed)
        rest = [case for case in of_dataset if case.id not in measured]
        ids |= some | sample(rest, limit - len(some), seed)
    return [case for case in cases if case.id in ids]


def flips_by_case(run: Run) -> dict[tuple, list[list[str]]]:
    """The responses that 07 changed: the neurons, the setting, and the text before and after."""
    flips: dict[tuple, list[list[str]]] = {}
    for row in read_summary(run, "deactivate_flips.csv").itertuples():
        flip = [row.neurons, row.setting, row.response_normal, row.response]
        flips.setdefault((row.id, row.condition, row.variant), []).append(flip)
    return flips


def terms(by_run: list[list[dict[str, Any]]]) -> dict[str, str]:
    """The terms that a reader meets in the viewer of these runs' `questions`."""
    cases = [case for of_run in by_run for question in of_run for case in question["cases"]]
    texts = [*MARKED, *case_lens.TARGETS, case_lens.TITLE, "condition", "flipped", "stage"]
    for case in cases:
        key_source = (case["key"] or "").rpartition(" ")[2]
        texts += [case["condition"], key_source]
        texts += [setting for _, setting, _, _ in case["flips"]]
        for figure in case["figures"]:
            if figure["title"] != case_lens.TITLE:  # the lens's lines are named after answers
                texts += [figure["title"], *(row["curve"] for row in figure["rows"])]
    return terms_in(texts)


def questions(run: Run, limit: int) -> list[dict[str, Any]]:
    cases = chosen_cases(run, limit)
    flips = flips_by_case(run)
    followed = conflicts.followed(run.cases)
    figures: dict[tuple, list[Any]] = {case.key: [] for case in cases}
    lenses = case_lens.figures_by_case(run, cases)
    curves = case_curves.figures_by_case(run, {case.id for case in cases})
    for key, figure in chain(lenses, curves):
        figures[key].append(figure)
    by_id: dict[str, dict[str, Any]] = {}
    for case in cases:
        entry = described(case)
        entry["flips"] = flips.get(case.key, [])
        entry["followed"] = followed.get(case.key)
        entry["figures"] = figures[case.key]
        question = {"id": case.id, "question": case.question, "answers": case.answers, "cases": []}
        by_id.setdefault(case.id, question)["cases"].append(entry)
    return list(by_id.values())
