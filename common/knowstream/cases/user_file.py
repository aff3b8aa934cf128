"""A user's --cases file: their own questions and passages, with no step 01."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from knowstream.cases.case import CONDITIONS, Case
from knowstream.data.inputs import Input
from knowstream.data.records import passage_rows, read_answers, read_passage, read_subject
from knowstream.data.rows import FIELDS, Columns, Row
from knowstream.data.text import contains, stated
from knowstream.errors import warn
from knowstream.hashing import digest


def read_cases(path: Path, columns: Columns | None = None) -> dict[str, list[Case]]:
    """The cases of each id, closed book first. The model has yet to answer them."""
    by_id: dict[str, list[Case]] = {}
    place, columns = Input(path), columns or Columns()
    for row in place.rows(columns, "question", "prompt"):
        case = read_case(row, place.name)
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
    columns.check(*FIELDS)
    return by_id


def read_case(row: Row, dataset: str) -> Case:
    question = row.line("question") or row.line("prompt")
    if question is None:
        raise row.error(
            "no `question`, and no cloze `prompt`; add one, or name yours with --columns"
        )
    is_fact = row.get("question") is None or row.line("kind") == "fact"
    answers = read_answers(row) or [*filter(None, [row.line("attribute")])]
    passages, key, subject = own_passages(row), row.line("key"), read_subject(row, question)
    passage = "\n".join(passages) or None
    holds = stated(passage or "", answers)
    implied = "closed_book" if passage is None else "gold" if holds else "retrieved"
    condition = (row.line("condition") or implied).lower()
    if condition not in CONDITIONS:
        raise row.error(f"no condition is called {condition!r}; use one of {', '.join(CONDITIONS)}")
    if (condition == "closed_book") != (passage is None):
        raise row.error(f"a {condition} row {'takes no' if passage else 'needs a'} `passage`")
    if key and passage and not contains(passage, [key]):
        raise row.error(f"the key {key!r} is not in the passage as whole words; copy it from there")
    planted = {"gold": holds or key, "fake": row.line("planted") or key}.get(condition)
    if planted and not contains(passage or "", [planted]):
        raise row.error(f"the planted answer {planted!r} is not in the passage; copy it from there")
    if (
        answers
        and condition not in ("closed_book", "retrieved", implied)
        and (holds or condition == "gold")
    ):
        warn(f"{row.where}: this {condition} passage {'holds an' if holds else 'holds no'} answer.")
    several = passages if len(passages) > 1 else []
    stating = [*filter(None, [planted]), *answers * (condition == "gold")]
    places = [index for index, own in enumerate(several) if contains(own, stating)]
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
        passages=several,
        gold_position=places[0] if len(places) == 1 else None,
    )


def own_passages(row: Row) -> list[str]:
    texts = []
    for entry in passage_rows(row):
        untitled = entry.get("title") is None and entry.names("text")
        texts.append(entry.text("text") if untitled else read_passage(entry))  # with line breaks
    if any(texts) and not all(texts[: max(i for i, text in enumerate(texts) if text)]):
        raise row.error("a passage is empty, which would shift the others' numbers; remove it")
    return [str(text) for text in texts if text]


def own_passage(row: Row) -> str | None:
    return "\n".join(own_passages(row)) or None
