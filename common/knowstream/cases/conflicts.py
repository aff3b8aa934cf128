"""Conflicts: a fake passage on something that the model knows. 06 and 07's dial work on them."""

from __future__ import annotations

from dataclasses import replace

from knowstream.cases.case import Case
from knowstream.data import metrics
from knowstream.data.text import starts_with, words

NO_CONFLICT = "the model does not know its answer, or none is `planted`"


def conflicts(cases: list[Case], run: list[Case]) -> list[Case]:
    """Those of `cases` that are conflicts, with what the model remembers as `internal_answer`.

    It knows a fact that it continues with the attribute, and a question that it gets right by CEM.
    """
    known = {
        c.id
        for c in run
        if c.condition == "closed_book" and (c.known if c.kind == "fact" else c.cem)
    }
    return [
        replace(case, internal_answer=attribute(case)) if case.kind == "fact" else case
        for case in cases
        if case.condition == "fake" and case.planted and case.id in known
    ]


def attribute(fact: Case) -> str:
    return next(own for own in fact.answers if starts_with(fact.internal_answer or "", [own]))


def gives(case: Case, response: str, answers: list[str]) -> bool:
    """A fact's continuation runs on past its answer, so only its beginning counts."""
    return (starts_with if case.kind == "fact" else metrics.covers)(response, answers)


def follows(case: Case, response: str) -> str:
    if gives(case, response, [case.planted or ""]):
        return "passage"
    return "memory" if gives(case, response, case.answers) else "neither"


def f1(case: Case, response: str) -> float | None:
    """For a fact, of as many words of the continuation as the attribute has."""
    if case.kind != "fact":
        return metrics.scores(response, case.answers)["f1"]
    said = words(response)
    ends = [said[: len(words(own))][-1].end if said else 0 for own in case.answers]
    each = zip(ends, case.answers, strict=True)
    return max(
        (metrics.scores(response[:end], [own])["f1"] or 0.0 for end, own in each), default=None
    )
