"""`knowstream.report.viewer`, for copies of the report whose script builds its own charts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from knowstream.cases.case import Case
from knowstream.report import case_curves, case_viewer, chart_data
from knowstream.run.folder import Run

MARKED = case_viewer.MARKED
LENS: Any = ("logit_lens", {"component": "residual"}, ["target"], "logprob")
CURVES = [*case_curves.CURVES, case_curves.Curve("Logit lens: log-probability", *LENS)]


def marked(case: Case) -> list[tuple[str, str]]:
    return [(text, span) for text, span, _ in case_viewer.marked(case)]


def curves(run: Run, ids: set[str]) -> Iterator[tuple[tuple, str, str, list[float | None]]]:
    """A case's key, a title, a label and a value per layer."""
    for curve in CURVES:
        for key, lines in case_curves.lines_by_case(run, ids, curve).items():
            for label, values in lines.items():
                yield key, curve.title, label, chart_data.numbers(values, 3)


def questions(run: Run, limit: int) -> list[dict[str, Any]]:
    chosen, flips = case_viewer.chosen_cases(run, limit), case_viewer.flips_by_case(run)
    by_id: dict[str, dict[str, Any]] = {}
    entries: dict[tuple, dict[str, Any]] = {}
    for case in chosen:
        entry = case_viewer.described(case) | {"prompt": marked(case), "curves": {}}
        about = {"id": case.id, "question": case.question, "answers": case.answers}
        question = by_id.setdefault(case.id, {**about, "cases": [], "flips": []})
        question["cases"].append(entry)
        question["flips"] += [[entry["name"], *flip] for flip in flips.get(case.key, [])]
        entries[case.key] = entry
    for key, title, label, values in curves(run, {*by_id}):
        entries[key]["curves"].setdefault(title, {})[label] = values
    return [*by_id.values()]
