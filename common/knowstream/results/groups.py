"""Splitting results by a column of the cases (--by), as in "questions, topic = history"."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd

from knowstream.cases.case import Case
from knowstream.cases.conflicts import followed, gives
from knowstream.errors import UserError
from knowstream.run.reads import note_column, unwatched

MOST_TEXTS, MOST_NUMBERS = 20, 8  # more distinct texts are refused, and more numbers are binned
NO_VALUE = "(no value)"
SUGGESTED = ("right", "follows", "dataset", "key_source", "answer_type", "gold_position")
SPLIT = re.compile(r"((?:questions|(?:known )?facts)(?:, retrieved)?), .+? = (.*)", re.DOTALL)


def key_sources(cases: list[Case]) -> list[str | None]:
    """Each case's key source. A case without a key takes its question's gold or retrieved one."""
    first = {(case.id, case.condition): case for case in reversed(cases)}
    sources = []
    for case in cases:
        twin = first.get((case.id, "gold")) or first.get((case.id, "retrieved")) or case
        sources.append(case.key_source or twin.key_source)
    return sources


def values_of(cases: list[Case], by: str) -> list[Any]:
    """Each case's value. A user's column wins over any other of the same name."""
    by = by.lower()
    note_column(by)  # Only the columns of that name count as read.
    given = [
        [c.columns[name] for name in unwatched(c.columns) if name.lower() == by] for c in cases
    ]
    if any(len(values) > 1 for values in given):
        raise UserError(f"--by {by} matches two columns, which differ only in case. Rename one.")
    if any(given):
        return [values[0] if values else None for values in given]
    if by == "right":
        return [is_right(case) for case in cases]
    if by == "follows":
        return follows(cases)
    values = key_sources(cases) if by == "key_source" else [vars(case).get(by) for case in cases]
    return [None if isinstance(value, list | dict) else value for value in values]


def is_right(case: Case) -> bool | None:
    if case.kind == "fact" and case.answers and case.response is not None:
        return gives(case, case.response, case.answers)
    return None if case.cem is None else bool(case.cem)


def follows(cases: list[Case]) -> list[str | None]:
    """Whom each case's question follows under its fake passage. Of several fakes, a case takes the
    one with its own variant, or else the first."""
    whom = followed(cases)
    first = {name: source for (name, _, _), source in reversed(whom.items())}
    return [whom.get((case.id, "fake", case.variant), first.get(case.id)) for case in cases]


def as_label(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return NO_VALUE if np.isnan(value) else str(value).removesuffix(".0")
    return NO_VALUE if value is None or not str(value).strip() else str(value)


def labels(cases: list[Case], by: str) -> list[str]:
    """Each case's value as text, or the range of its quartile if there are many numbers. A text
    among those, such as "n/a", is a group of its own."""
    texts = [as_label(value) for value in values_of(cases, by)]
    # A question counts once for each value that it has, however many conditions it has.
    pairs = {(case.id, text) for case, text in zip(cases, texts, strict=True)}
    given = pd.Series([text for _, text in pairs if text != NO_VALUE], dtype=object)
    numbers = pd.to_numeric(given, errors="coerce")
    if numbers.nunique() > MOST_NUMBERS and given[numbers.isna()].nunique() <= MOST_TEXTS:
        ranges = dict(zip(given[numbers.notna()], quartiles(numbers.dropna()), strict=True))
        return [ranges.get(text, text) for text in texts]
    if not 0 < given.nunique() <= MOST_TEXTS:
        problem = f"has {given.nunique()} different texts, and a split takes {MOST_TEXTS} at most"
        names = [*sorted({name for case in cases for name in case.columns}), *SUGGESTED]
        usable = [name for name in names if any(v is not None for v in values_of(cases, name))]
        raise UserError(
            f"--by {by}: {f'that column {problem}' if len(given) else 'no case has that column'}. "
            f"The columns are: {', '.join(dict.fromkeys(usable))}."
        )
    return texts


def quartiles(numbers: pd.Series) -> pd.Series:
    """For each number, "smallest to largest" of its bin. Equal numbers always share a bin."""
    borders = np.quantile(numbers, [0.25, 0.5, 0.75], method="inverted_cdf")
    # If most numbers equal the largest one, it gets a bin to itself, so that there are two.
    bins = np.searchsorted(np.minimum(borders, np.unique(numbers)[-2]), numbers)
    ends = numbers.groupby(bins).agg(["min", "max"])
    for digits in range(4, 18):  # as few digits as keep the bins' ends apart and in order
        rounded = ends.map(lambda x, d=digits: x if x % 1 == 0 else float(f"{x:.{d}g}"))
        if rounded.stack().rank().equals(ends.stack().rank()):
            break
    return rounded.map(as_label).apply(lambda pair: " to ".join(pair.unique()), axis=1).loc[bins]


def check(cases: list[Case], by: str) -> None:
    """Raise a `UserError` that lists the columns, unless the cases can be split by `by`."""
    labels(cases, by)


def unsplit(group: str) -> str:
    """The group that --by has split: "questions" for "questions, topic = history"."""
    match = SPLIT.fullmatch(group)
    return match[1] if match else group


def sort_key(group: str) -> tuple[str, bool, float, str]:
    """Numbers and ranges go by size, then texts by the alphabet, then the cases with no value."""
    match = SPLIT.fullmatch(group)
    value = match[2] if match else ""
    number = pd.to_numeric(value.split(" to ")[0], errors="coerce")
    return unsplit(group), value == NO_VALUE, np.inf if pd.isna(number) else number, value.lower()
