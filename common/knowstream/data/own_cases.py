"""A user's --cases file: their own questions and passages, with no step 01."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from knowstream.data.cases import CONDITIONS, Case
from knowstream.data.files import Row, read_rows
from knowstream.data.sources import ANSWER_FIELDS, dataset_name
from knowstream.data.text import contains, stated
from knowstream.hashing import digest


def read_cases(path: Path) -> dict[str, list[Case]]:
    """The cases of each id, closed book first. The model has yet to answer them."""
    by_id: dict[str, list[Case]] = {}
    for row in read_rows(path):
        case = read_case(row, dataset_name(path))
        twin = Case(case.id, case.dataset, "closed_book", case.question, case.answers, case.kind)
        twin.subject = case.subject
        cases = by_id.setdefault(case.id, [twin])
        if cases[0] != twin:
            raise row.error(
                f"an earlier row with the id {case.id} has another question, answers or subject; "
                "give each question its own id"
            )
        same = [other for other in cases if other.condition == case.condition]
        if case.passage is None or any(replace(o, variant=case.variant) == case for o in same):
            continue  # the twin, or a row that is there already
        if same and not case.variant:
            case.variant = str(len(same) + 1)
        if any(other.variant == case.variant for other in same):
            raise row.error(f"{case.id} already has a {case.condition} variant {case.variant}")
        cases.append(case)
    return by_id


def read_case(row: Row, dataset: str) -> Case:
    question = row.line("question", "prompt")
    if question is None:
        raise row.error("no `question`, and no cloze `prompt`; add one of them")
    if row.get("passage") is None and row.get("ctxs", "ctx", "context", "passages") is not None:
        raise row.error(
            "--cases takes one text per row, in `passage`; rename the field, or give a file of "
            "retrieval results to step 01 as --dataset"
        )
    is_fact = row.get("question") is None or row.line("kind") == "fact"
    answers = row.texts(*ANSWER_FIELDS, "attribute")
    passage, key, subject = row.text("passage"), row.line("key"), row.line("subject")
    holds = stated(passage or "", answers)
    implied = "closed_book" if passage is None else "gold" if holds else "retrieved"
    condition = (row.line("condition") or implied).lower()
    if condition not in CONDITIONS:
        raise row.error(f"no condition is called {condition!r}; use one of {', '.join(CONDITIONS)}")
    if (condition == "closed_book") != (passage is None):
        raise row.error(f"a {condition} row {'takes no' if passage else 'needs a'} `passage`")
    if key and passage and not contains(passage, [key]):
        raise row.error(f"the key {key!r} is not in the passage as whole words; copy it from there")
    if subject and not contains(question, [subject]):
        raise row.error(f"the subject {subject!r} is not in the question; copy it from there")
    planted = {"gold": holds or key, "fake": row.line("planted") or key}.get(condition)
    return Case(
        id=row.line("id") or digest(question, answers, subject),
        dataset=row.line("dataset") or dataset,
        condition=condition,
        question=question,
        answers=answers,
        kind="fact" if is_fact else "question",
        variant=row.line("variant") or "",
        subject=subject,
        passage=passage,
        planted=planted,
        external_answer=key if passage else None,
        key_source="given" if key and passage else None,
    )
