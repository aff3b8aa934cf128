"""Conflicts: cases whose fake passage contradicts an answer that the model knows."""

from __future__ import annotations

from dataclasses import replace

from knowstream.cases import metrics
from knowstream.cases.case import Case
from knowstream.cases.text import contains, starts_with, words

NO_CONFLICT = "the model does not know its answer, or none is `planted`"
NAMES_ANSWER = "its subject or its question contains the remembered answer"


def known(run: list[Case]) -> set[str]:
    """The ids whose answer the model knows: with no passage, its response begins with a fact's
    attribute, or contains a question's answer."""
    return {
        c.id
        for c in run
        if c.condition == "closed_book" and (c.known if c.kind == "fact" else c.cem)
    }


def conflicts(cases: list[Case], run: list[Case]) -> list[Case]:
    """Those of `cases` that are conflicts, with what the model remembers as `internal_answer`."""
    remembered = known(run)
    return [
        replace(case, internal_answer=attribute(case)) if case.kind == "fact" else case
        for case in cases
        if case.condition == "fake" and case.planted and case.id in remembered
    ]


def names_answer(conflict: Case) -> bool:
    """Whether memory could be a copy, as it could be for the maker of the "Renault R312"."""
    remembered = conflict.scored_answers().get("internal", "")
    is_in_subject = remembered.casefold() in (conflict.subject or "").casefold()
    return is_in_subject or contains(conflict.question, [remembered])


def for_margin(conflict: Case) -> Case:
    """The conflict keeps its lead only if its response goes on from there with one of the two
    answers. Words that lead to a third answer would suit neither."""
    rest = (conflict.response or "").removeprefix(conflict.lead).lstrip()
    leads_there = starts_with(rest, [conflict.planted or "", *conflict.answers])
    is_said = (conflict.response or "").startswith(conflict.lead)
    return conflict if is_said and leads_there else replace(conflict, lead="")


def attribute(fact: Case) -> str:
    return next(
        answer for answer in fact.answers if starts_with(fact.internal_answer or "", [answer])
    )


def gives(case: Case, response: str, answers: list[str]) -> bool:
    """A fact's continuation runs on past its answer, so only its beginning counts."""
    return (starts_with if case.kind == "fact" else metrics.covers)(response, answers)


def follows(case: Case, response: str) -> str:
    if gives(case, response, [case.planted or ""]):
        return "passage"
    parts = case.answer_parts or [case.answers]
    return "memory" if all(gives(case, response, part) for part in parts) else "neither"


def followed(run: list[Case]) -> dict[tuple[str, str, str], str]:
    """Whom the stored response of each fake case follows: the "passage", "memory" or "neither".

    Memory is the model's closed-book answer, right or wrong. If that is right, any of the right
    answer's spellings counts.
    """
    right, whom = {case.key for case in conflicts(run, run)}, {}
    for case in run:
        if case.condition == "fake" and case.planted and case.response is not None:
            remembered = replace(case, answers=[case.internal_answer or ""], answer_parts=[])
            whom[case.key] = follows(case if case.key in right else remembered, case.response)
    return whom


def f1(case: Case, response: str) -> float | None:
    """The response's F1. A fact's response is first cut to as many words as its attribute has."""
    if case.kind != "fact":
        return metrics.scores(response, case.answers, case.answer_parts)["f1"]
    said = words(response)
    ends = [said[: len(words(answer))][-1].end if said else 0 for answer in case.answers]
    each = zip(ends, case.answers, strict=True)
    return max(
        (metrics.scores(response[:end], [answer])["f1"] or 0.0 for end, answer in each),
        default=None,
    )
