"""A row's answers: the aliases of the right one, its parts, and the wrong one that it plants."""

from __future__ import annotations

import re
from typing import Any

from knowstream.cases.layouts import RGB
from knowstream.cases.rows import Row, filled
from knowstream.cases.text import contains, tidy, words

MOST_ALIASES = 2000  # in one row


def read_answers(row: Row) -> list[str]:
    """Every alias of the answer. Where it has several parts, those of all parts."""
    is_false = row.plants_its_answers or ("planted" in row.mapped and not row.names("answers"))
    return [] if is_false else written_answers(row)


def written_answers(row: Row) -> list[str]:
    # In an evaluation file, `answer` can be a model's and `ground_truth` the right one.
    by_column = {name: aliases_in(row, name) for name in row.names("answers")}
    answers = max(by_column.values(), key=len, default=[])
    if any(not set(others) <= set(answers) for others in by_column.values()):
        raise row.rivals("answers", [name for name, texts in by_column.items() if texts])
    answers = answers + aliases_in(row, "answer_aliases") + aliases_in(row, "aliases")
    return list(dict.fromkeys(answers + words_at_answer_start(row, answers)))


def read_parts(row: Row) -> list[list[str]]:
    """The aliases of each part, for an answer such as [["copper", "Cu"], ["tin"]]. Else empty."""
    if row.plants_its_answers:
        return []
    for name in (*row.names("answer_parts"), *row.names("answers")):
        value = row.column(name, "answers")
        if not isinstance(value, list | tuple):
            continue
        # In RGB, the entries of a flat list are parts too.
        if row.fields.keys() >= RGB or any(isinstance(part, list | tuple) for part in value):
            parts = [aliases for part in value if (aliases := texts_in(row, part))]
            return parts if len({*map(frozenset, parts)}) > 1 else []
    return []


def read_planted(row: Row) -> list[str]:
    """The spellings of the wrong answer that the row plants."""
    if row.plants_its_answers:
        return written_answers(row)
    return [text for name in row.names("planted") for text in aliases_in(row, name, "planted")]


def holds_answer(text: str, aliases: list[str], parts: list[list[str]]) -> bool:
    return all(contains(text, part) for part in parts or [aliases])


def aliases_in(row: Row, name: str, field: str = "answers") -> list[str]:
    written: Any = row.fields.get(name)
    if not filled(written):
        return []
    value = row.column(name, field)
    if row.has_cells and re.fullmatch(r"\s*[12]\d{3}\.0\s*", written):
        value = float(written)  # pandas writes 1815 as 1815.0 in a column with a gap
    elif row.has_cells and re.fullmatch(r"\s*\d+\.0\s*", written):
        row.warn_once(
            "decimal",
            f"the answer {written} stays as written. If a program added the .0, save the column "
            "as text or as whole numbers",
        )
    texts = texts_in(row, value)
    if row.has_cells and isinstance(value, list) and texts and not re.search("['\"]", written):
        row.warn_once(
            "brackets",
            f"{written[:40]} is read as a list of {len(texts)} aliases. To keep such cells whole, "
            f"add --columns {field}={name}:text",
        )
    return texts


def texts_in(row: Row, value: Any) -> list[str]:
    def flatten(value: Any) -> list[Any]:
        if isinstance(value, dict):  # SQuAD has `text`; TriviaQA a `value` and `aliases`
            named = row.entry(value).fields
            if parts := [named[name] for name in ("text", "value", "aliases") if name in named]:
                return flatten(parts)
        if isinstance(value, list | tuple):
            return [answer for part in value for answer in flatten(part)]
        if isinstance(value, float) and filled(value) and str(value) in str(row.get("passages")):
            return [str(value)]  # the number 3.0 is "3", unless the passage writes "3.0"
        return [value] if filled(value) else []

    if len(aliases := flatten(value)) > MOST_ALIASES:
        raise row.refusal(
            f"it has {len(aliases):,} aliases, and a row may have {MOST_ALIASES:,}; give fewer"
        )
    texts = (row.as_text(alias, "answers") for alias in aliases)
    return [" ".join(text.split()) for text in texts if text]


def words_at_answer_start(row: Row, answers: list[str]) -> list[str]:
    """SQuAD says where an answer starts. If it is only part of a word there, as 1950 is of
    "1950s", the whole words become an alias, so that the passage counts as stating it."""
    given = row.get("answers")
    if isinstance(given, list) and given:
        given = given[0]
    start = given.get("answer_start") if isinstance(given, dict) else row.get("answer_start")
    start = str(start[0] if isinstance(start, list) and start else start)
    if not (answers and re.fullmatch(r"[0-9]{1,9}", start)):
        return []
    passage = row.get("passages")
    if not isinstance(passage, str) or contains(tidy(passage), answers):
        return []
    first, last = int(start), int(start) + len(answers[0])
    if tidy(passage[first:last]) != answers[0]:
        return []
    touched = [word for word in words(passage) if word.start < last and first < word.end]
    return [" ".join(tidy(passage[touched[0].start : touched[-1].end]).split())] if touched else []
