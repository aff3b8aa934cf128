"""A user's --cases file: their own questions and passages, with no step 01."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from knowstream.cases.answers import holds_answer, read_answers, read_parts, read_planted
from knowstream.cases.case import CONDITIONS, Case
from knowstream.cases.inputs import Input
from knowstream.cases.logs import check_log
from knowstream.cases.named_spans import add_named_spans, span_entries
from knowstream.cases.passages import (
    TRAINING_LISTS,
    listed_in,
    marked_rows,
    passage_rows,
    read_passage,
)
from knowstream.cases.records import cloze_prompt, no_question, read_subject
from knowstream.cases.rows import FIELDS, Columns, OddRow, OddRows, Row, shared_columns
from knowstream.cases.served import SUMMARISE, Served, read_served, texts_of, without_documents
from knowstream.cases.text import contains, stated
from knowstream.errors import warn
from knowstream.hashing import digest


def read_cases(
    path: Path, columns: Columns | None = None, serves: bool = True, is_log: bool = False
) -> dict[str, list[Case]]:
    """The cases of each id, closed book first. The model has yet to answer them. Without `serves`,
    every row goes into the template, even one that has a prompt of its own. With `is_log`, the
    file's responses are to be explained, so they and their documents have to be found."""
    by_id: dict[str, list[Case]] = {}
    rows_by_id: dict[str, list[Case]] = {}  # as read, with repeated and closed-book rows
    doubts: dict[str, str] = {}  # each warning, and the first row that it is about
    place, columns = Input(path), columns or Columns()
    for row, case in readable_cases(place, columns, serves, is_log):
        for meant in get_close_matches(case.condition, CONDITIONS, 1, 0.75):
            if meant != case.condition:
                doubt = f"{case.condition!r} counts as a new condition. Did you mean {meant}?"
                doubts.setdefault(doubt, row.where)
        if span_entries(row) is None:
            doubts.setdefault('`spans` is not like {"name": "words"}, so it names none.', row.where)
        twin = Case(case.id, case.dataset, "closed_book", case.question, case.answers, case.kind)
        twin.answer_parts = case.answer_parts
        twin.served = case.served and without_documents(case.served)
        cases = by_id.setdefault(case.id, [replace(twin, subject=case.subject)])
        if cases[0] != replace(twin, subject=case.subject, question_spans=cases[0].question_spans):
            raise row.error(
                f"an earlier row with the id {case.id} has another question, answers or "
                f"{'prompt' if case.served else 'subject'}; give each question its own id"
            )
        for name, ranges in case.question_spans.items():
            if cases[0].question_spans.setdefault(name, ranges) != ranges:
                raise row.error(
                    f"an earlier row with the id {case.id} has the span {name!r} on other words "
                    "of the question; give the two spans different names"
                )
        rows_by_id.setdefault(case.id, []).append(case)
        if case.passage is None:
            continue  # the closed-book twin stands for this row
        same = [other for other in cases if other.condition == case.condition]
        repeated = [
            o for o in same if replace(o, variant=case.variant, columns=case.columns) == case
        ]
        if repeated and (not case.served or repeated[0].columns == case.columns):
            repeated[0].columns = shared_columns(repeated[0].columns, case.columns)
            continue
        if same and not case.variant:
            case.variant = str(len(same) + 1)
        if any(other.variant == case.variant for other in same):
            raise row.error(f"{case.id} already has a {case.condition} variant {case.variant}")
        cases.append(case)
    for name, rows in rows_by_id.items():
        closed_rows = [case for case in rows if case.passage is None]
        by_id[name][0].columns = shared_columns(*(case.columns for case in closed_rows or rows))
    for doubt, where in doubts.items():
        warn(f"{where}: {doubt}")
    columns.check(*FIELDS)
    return by_id


def readable_cases(
    place: Input, columns: Columns, serves: bool, is_log: bool
) -> list[tuple[Row, Case]]:
    odd, read = OddRows(), 0
    found = []
    for read, row in enumerate(place.rows(columns, *columns.header_words()), 1):
        try:
            case = read_case(row, place.name, read_served(row) if serves else None)
            found += [(row, one) for one in (case, *labelled_cases(case, row))]
        except OddRow as error:
            odd.add(error, read)
    if found and is_log and serves and not found[0][0].is_stored_case:
        columns.check(*FIELDS)
        check_log([row for row, _ in found], [case for _, case in found])
        found = with_responses(found, odd)
    odd.report(read)
    return found


def with_responses(found: list[tuple[Row, Case]], odd: OddRows) -> list[tuple[Row, Case]]:
    """The rows that have a response. If none has, the model is to answer them all."""
    answered = [(row, case) for row, case in found if case.served.get("response") is not None]
    if not answered:
        return found
    for row, case in found:
        if case.served.get("response") is None:
            odd.add(row.error("it has no response, though other rows have one"), 0)
    return answered


def labelled_cases(case: Case, row: Row) -> Iterator[Case]:
    """A row's `fake` column gives a further case, and so do its `negatives`."""
    planted = read_planted(row)
    for field, condition in (("fake", "fake"), ("negatives", "hard")):
        texts = [str(text) for entry in listed_in(row, field) if (text := read_passage(entry))]
        if texts and case.served:
            row.warn_once(field, f"a served prompt is kept as it is, so `{field}` is not used")
        if not texts or case.served:
            continue
        passage, several = "\n".join(texts), texts if len(texts) > 1 else []
        if holds_answer(passage, case.answers, case.answer_parts):
            warn(f"{row.where}: this {condition} passage holds an answer.")
        wrong = stated(passage, planted) or next(iter(planted), None) if field == "fake" else None
        places = [index for index, text in enumerate(several) if contains(text, [wrong or ""])]
        key = row.line("key") if case.passage is None else None  # else it is that passage's
        key = key if key and contains(passage, [key]) else None
        yield replace(
            case,
            condition=condition,
            passage=passage,
            passages=several,
            planted=wrong,
            gold_position=places[0] if len(places) == 1 else None,
            external_answer=key,
            key_source="given" if key else None,
            passage_spans={},
        )


def implied_condition(row: Row, passage: str | None, answers: list[str]) -> str:
    """The condition of a row that names none."""
    if passage is None:
        return "closed_book"
    if holds_answer(passage, answers, read_parts(row)):
        marked = marked_rows(row, TRAINING_LISTS)
        ruled_out = [is_relevant is False for _, is_relevant in marked]
        rest = [read_passage(entry) for entry, is_relevant in marked if is_relevant is not False]
        can_be_gold = not any(ruled_out) or any(p and contains(str(p), answers) for p in rest)
        return "gold" if can_be_gold else "retrieved"
    return "fake" if not row.get("fake") and contains(passage, read_planted(row)) else "retrieved"


def read_case(row: Row, dataset: str, served: Served | None = None) -> Case:
    question = texts_of(served, "query")[0] if served else row.line("question") or cloze_prompt(row)
    if question is None:
        raise no_question(row)
    is_fact = not served and (row.get("question") is None or row.line("kind") == "fact")
    answers = read_answers(row) or [*filter(None, [row.line("attribute")])]
    passages = texts_of(served, "context") if served else passage_texts(row)
    key, subject = row.line("key"), read_subject(row, question)
    # A served response is explained even if nothing was retrieved for it.
    passage = "\n".join(passages) or ("" if served and served["response"] is not None else None)
    implied = implied_condition(row, passage, answers)
    holds = stated(passage or "", answers)
    condition = (row.line("condition") or implied).lower()
    spans = span_entries(row)
    from_run = row.is_stored_case and "query" in (spans or {})
    if (condition == "closed_book") != (passage is None):
        fix = "takes no `passage`" if passage else "needs a `passage`; or call it closed_book"
        raise row.error(f"a {condition} row {fix}")
    if key and passage and not contains(passage, [key]):
        raise row.error(f"the key {key!r} is not in the passage as whole words; copy it from there")
    # A user's condition takes `planted` as `fake` does, or else is like `gold` or `retrieved`.
    given = [] if row.get("fake") else read_planted(row)
    wrong = next((text for text in given if contains(passage or "", [text])), None)
    like = condition if condition in CONDITIONS else "fake" if given else implied
    planted = {"gold": holds or key, "fake": wrong or next(iter(given), key)}.get(like)
    if planted and not from_run and not contains(passage or "", [planted]):
        raise row.error(f"the planted answer {planted!r} is not in the passage; copy it from there")
    if given and passage is None:
        row.warn_once(
            "planted",
            "a row without a passage cannot plant its wrong answer. To have "
            "passages made, give the file to step 01 as --dataset",
        )
    surprising = condition in CONDITIONS and condition not in ("closed_book", "retrieved", implied)
    if answers and surprising and bool(holds) != (condition == "gold"):
        warn(f"{row.where}: this {condition} passage {'holds an' if holds else 'holds no'} answer.")
    several = passages if len(passages) > 1 else []
    stating = [*filter(None, [planted]), *answers * (like == "gold")]
    places = [index for index, text in enumerate(several) if contains(text, stating)]
    asked = without_documents(served) if served else question
    case = Case(
        id=row.line("id") or digest(passage if question == SUMMARISE else asked, answers, subject),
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
        answer_parts=read_parts(row),
        served=served or {},
    )
    add_named_spans(case, row, from_run)
    read = ["key", "condition", "variant", "planted", "dataset"]
    if spans is not None:
        read.append("spans")
    if served:
        read += ["messages", "prompt", "response"]
    if row.line("kind") == case.kind:
        read.append("kind")
    case.columns = row.further_columns(case.id, *(vars(case) if from_run else read))
    if from_run:
        stored = row.structure("columns") or {}
        case.columns |= {name: value for name, value in stored.items() if value is not None}
    return case


def passage_texts(row: Row) -> list[str]:
    texts = []
    for entry in passage_rows(row):
        untitled = entry.get("title") is None and entry.names("text")
        texts.append(entry.text("text") if untitled else read_passage(entry))  # with line breaks
    if any(texts) and not all(texts[: max(i for i, text in enumerate(texts) if text)]):
        raise row.error("a passage is empty, which would shift the others' numbers; remove it")
    return [str(text) for text in texts if text]
