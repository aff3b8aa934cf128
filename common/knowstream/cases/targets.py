"""What the analyses score in a case, where that depends on the question's other cases."""

from __future__ import annotations

from typing import Any

from knowstream.cases.case import CONDITIONS, Case
from knowstream.cases.keys import bare
from knowstream.cases.text import contains, stated


def choose_attribute(case: Case) -> None:
    """Set a fact's target and key: its attribute, or the wrong one that was planted."""
    if case.key_source is None:
        case.external_answer = case.planted or stated(case.passage or "", case.answers)
        case.key_source = "given" if case.external_answer else None
    if case.condition == "fake" and not case.external_answer:
        return  # the replacement is not known, so there is nothing to score
    said = (case.external_answer or case.answers[0]).casefold()
    spelled = (answer for answer in case.answers if answer.casefold() == said)
    case.target, case.target_source = next(spelled, case.external_answer), "attribute"


def borrow_target(closed: Case, others: list[Case]) -> None:
    """A closed-book case scores the target of the same question with a passage: under `gold`,
    else under `retrieved`, else under a user's condition that plants no wrong answer."""
    twins = [c for name in ("gold", "retrieved") for c in others if c.condition == name]
    truthful = (c for c in others if not c.planted or contains(c.planted, c.answers))
    twins += [c for c in truthful if c.condition not in CONDITIONS]
    if twins := [twin for twin in twins if twin.target]:
        vars(closed).update(scored_like(twins[0]), target_source=twins[0].target_source)
    elif closed.kind == "fact" and closed.answers:
        closed.target, closed.target_source = closed.answers[0], "attribute"
    elif closed.response:
        closed.target, closed.target_source = closed.internal_key or closed.response, "internal"


def scored_like(twin: Case) -> dict[str, Any]:
    """The fields with which another case scores this one's target, after the same words."""
    return {"target": twin.target} | ({"lead": twin.lead, "gap": twin.gap} if twin.lead else {})


def pair_with_gold(cases: list[Case]) -> None:
    """Among one question's cases with a passage: tell gold and fake each other's answer, and give
    `random` gold's target. A fact's `random` case has that anyway."""
    first = {case.condition: case for case in reversed(cases)}
    gold, fake = first.get("gold"), first.get("fake")
    for case in cases:
        if case.condition == "gold" and case.planted and fake and fake.planted:
            case.rival = bare(fake.planted)
        elif case.condition == "fake" and case.planted:
            true = (gold and gold.planted) or next(iter(case.answers), None)
            case.rival = bare(true) if true else None
        elif case.condition == "random" and case.kind == "question" and gold and gold.target:
            case.control = {"lead": "", **scored_like(gold)}
