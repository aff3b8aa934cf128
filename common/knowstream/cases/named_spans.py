"""The spans that a row of --cases names, as character ranges of its passage and its question."""

from __future__ import annotations

import re
import unicodedata
from typing import Any

from knowstream.cases.case import Case
from knowstream.cases.passages import passage_rows
from knowstream.cases.rows import Row, filled
from knowstream.cases.text import Range, mentions, tidy

RESERVED = re.compile(  # the names of the built-in spans and of the answers
    "context|query|key|subject|context_subject|answer_prompt|body|last|passage_.*|"
    "target|internal|external|planted|response"
)


def span_entries(row: Row) -> dict[str, Any] | None:
    """The row's `spans` by name. None if that column holds something else, such as a list."""
    spans = row.get("spans") or {}
    if isinstance(spans, str) and spans.lstrip().startswith("{"):
        spans = row.structure("spans")
    if not isinstance(spans, dict):
        return None
    if {"start", "end"} <= spans.keys() and not isinstance(spans["start"], str):
        return None  # offsets, as annotation tools write them
    return {str(name): value for name, value in spans.items() if filled(value)}


def add_named_spans(case: Case, row: Row, from_run: bool) -> None:
    """`from_run` says that the row is a line of a run's cases.jsonl, whose spans are located."""
    entries = span_entries(row) or {}
    passages = case.passages or [*filter(None, [case.passage])]
    if from_run:
        for field in ("passage_spans", "question_spans"):
            stored = row.structure(field) or {}
            setattr(case, field, {n: [*map(tuple, at)] for n, at in stored.items() if at})
        located = {*case.passage_spans, *case.question_spans}
        parts = entries.get("context", []) + entries.get("query", [])
        if located and [row.get("prompt")[a:b] for a, b in parts] != [*passages, case.question]:
            raise row.error("its text was edited, so its spans are off; edit the original file")
        entries = {n: v for n, v in entries.items() if not (n in located or RESERVED.fullmatch(n))}
    starts = [sum(len(text) + 1 for text in passages[:index]) for index in range(len(passages))]
    for name, value in entries.items():
        if RESERVED.fullmatch(name):
            raise row.error(f"{name!r} is the name of a built-in span or answer; rename your span")
        if not re.fullmatch(r"[^>,\s]+", name):
            raise row.error(f"--edge cannot take the span {name!r}; name it without > , or spaces")
        for part in value if isinstance(value, list | tuple) and not is_range(value) else [value]:
            if isinstance(part, str):
                by_passage = [mentions(text, [tidy(part)]) for text in passages]
            elif is_range(part):
                by_passage = tidied_ranges(row, name, part, passages)
            else:
                raise row.error(f"the span {name!r} has {part!r}; give a text or [start, end]")
            shifted = zip(starts, by_passage, strict=True)
            spans = case.passage_spans
            ranges = [(start + a, start + b) for start, inside in shifted for a, b in inside]
            if not ranges and isinstance(part, str):
                spans, ranges = case.question_spans, mentions(case.question, [tidy(part)])
            if not ranges:
                raise row.error(
                    f"{part!r} of the span {name!r} matches nothing in the passage or the "
                    "question; copy whole words from there"
                )
            spans[name] = sorted({*spans.get(name, []), *ranges})


def is_range(value: Any) -> bool:
    return isinstance(value, list | tuple) and [*map(type, value)] == [int, int]


def tidied_ranges(row: Row, name: str, given: Range, passages: list[str]) -> list[list[Range]]:
    """For each tidied passage, what it has of a range that counts the characters as written."""
    written = [entry.get("text") for entry in passage_rows(row)[: len(passages)]]
    if not written or not all(isinstance(text, str) for text in written):
        raise row.error(f"the range of the span {name!r} needs a passage's `text`; give its words")
    (start, end), length = given, len("\n".join(written))
    if not 0 <= start < end <= length:
        raise row.error(f"the span {name!r} has {given}; give 0 <= start < end <= {length}")
    by_passage = []
    for text, passage in zip(written, passages, strict=True):
        # Both have the same letters. They are paired from the end, as a title may stand in front.
        pairs = zip(letter_positions(text)[::-1], letter_positions(passage)[::-1], strict=False)
        covered = [after for before, after in pairs if start <= before < end]
        by_passage.append([(min(covered), max(covered) + 1)] if covered else [])
        start, end = start - len(text) - 1, end - len(text) - 1
    return by_passage


def letter_positions(text: str) -> list[int]:
    """Where each visible character stands. An accent counts as a character, however written."""
    return [
        at for at, letter in enumerate(text) for _ in unicodedata.normalize("NFD", tidy(letter))
    ]
