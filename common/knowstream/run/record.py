"""The one rule of a run folder: everything in it records hashes of what it was made from, and is
not used once one of them differs.

This file has the form of that record. `ledger.py` finds the hashes that the folder has now, and
`made_from.py` those that only a running script knows.

A table's Parquet metadata has a JSON object under `knowstream`. Its list `made_from` has an entry
[kind, name, hash, scope] for each source. `scope` gives the column values of the rows concerned.
run.json has such a list for every summary, figure and export.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from knowstream.cases.case import KEY_COLUMNS

Cell = dict[str, Any]  # the values of the columns that name an experiment

# The kinds of sources that a table's rows have. For a change in these, they are measured again:
MODEL = "model"
QUESTION = "question"  # all cases of one question, without the input's further columns
COLUMN = "column"  # one of those columns, in one question's cases
CODE = "code"
OPENED = "opened"  # a file that the code has read
DATA = "data"  # a part of an experiment's data
FAULT = "fault"  # a known fault of the release that has measured them
# These stop nothing. They say what a reader of the rows has to know:
DROPPED = "dropped"  # The script no longer takes this case, so its rows are not used.
OWN_DATA = "own data"  # The data was given by another script than a released one.
UNCHECKED = "unchecked"  # An earlier release has run a user's trace the fast way, on trust.
COMPARED = "compared"  # what the fast way has been compared on: see checks.py
SLOW = "slow"  # why the trace goes on the slow way
# Both rows and derived files can be made from another file of the run:
EDITION = "edition"  # its content, unless it is a table to which rows were only added
# These are the further kinds that a summary, a figure or another derived file has:
FILE = "file"  # a file's content, to the last row
CASES = "cases"  # the run's first cases, so many as it had
CASES_COLUMN = "column of cases"
SCRIPT = "script"  # the code with which a step has run last

ABSENT = "absent"  # the hash of what is not there
UNPINNED = ""  # stands for the hash that a source has when an old folder is migrated


class Source(NamedTuple):
    kind: str
    name: str
    hash: str
    scope: str = "{}"  # as JSON, the values of the rows that were made from it


def scope_of(values: Cell) -> str:
    """Equal values give the same text, as they select the same rows."""
    same = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in values.items()
    }
    return json.dumps(same, sort_keys=True)


def scope_of_case(key: tuple[str, ...], cell: Cell) -> str:
    return scope_of(cell | dict(zip(KEY_COLUMNS, key, strict=True)))


def overlap(first: Cell, second: Cell) -> bool:
    """Whether a row can have the values of both."""
    return all(first[name] == second[name] for name in first.keys() & second.keys())


def having(rows: pd.DataFrame, values: Cell) -> pd.Series:
    """For each row, whether it has those of these values for which there is a column."""
    chosen = pd.Series(True, rows.index)
    for name in values.keys() & set(rows):
        chosen &= rows[name].isna() if values[name] is None else rows[name] == values[name]
    return chosen


class Scopes:
    """The rows that some sources have gone into."""

    def __init__(self, sources: Iterable[Source] = ()) -> None:
        self.ids: set[str] = set()  # all rows of these questions
        self.cells: list[Cell] = []  # all rows of these experiments
        self.cases: dict[str, set[tuple]] = {}  # by an experiment's scope, its rows of these cases
        for scope in map(json.loads, {source.scope for source in sources}):
            if "id" not in scope:
                self.cells.append(scope)
            elif len(scope) == 1:
                self.ids.add(scope["id"])
            else:
                key = tuple(scope.pop(column) for column in KEY_COLUMNS)
                self.cases.setdefault(scope_of(scope), set()).add(key)

    def __bool__(self) -> bool:
        return bool(self.ids or self.cells or self.cases)

    def cover(self, name: str, cell: Cell) -> bool:
        """Whether they cover all of this question's rows of this experiment."""
        return name in self.ids or any(overlap(scope, cell) for scope in self.cells)

    def removed_from(self, rows: pd.DataFrame) -> pd.DataFrame:
        if not self or rows.empty:
            return rows
        covered = rows["id"].isin(self.ids) if "id" in rows else having(rows, {})
        for cell in self.cells:
            covered |= having(rows, cell)
        for scope, keys in self.cases.items():
            is_of_case = pd.MultiIndex.from_frame(rows[KEY_COLUMNS]).isin(keys)
            covered |= having(rows, json.loads(scope)) & is_of_case
        return rows[~covered]


@dataclass
class Record:
    """What a table, a part of one, or a neuron file says about itself."""

    sources: set[Source] = field(default_factory=set)
    edition: str = ""  # It is new whenever stored rows are replaced.
    # What commands have set out to measure, and not finished: each has `cells` and `cases`.
    begun: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def stated_in(cls, about: dict[str, Any]) -> Record:
        sources = {Source(*map(sys.intern, source)) for source in about.get("made_from", [])}
        return cls(sources, about.get("edition", ""), about.get("begun", []))

    def as_about(self) -> dict[str, Any]:
        return {"made_from": sorted(self.sources), "edition": self.edition, "begun": self.begun}

    def of_kind(self, *kinds: str) -> list[Source]:
        return [source for source in self.sources if source.kind in kinds]

    def remove(self, gone: Scopes) -> None:
        """Forget all about these rows."""

        def is_gone(scope: Cell) -> bool:
            is_within = any(cell.items() <= scope.items() for cell in gone.cells)
            return is_within or scope.get("id") in gone.ids

        if not gone:
            return
        self.sources = {s for s in self.sources if not is_gone(json.loads(s.scope))}
        begun = [r | {"cells": [c for c in r["cells"] if not is_gone(c)]} for r in self.begun]
        self.begun = [request for request in begun if request["cells"]]

    def add(self, other: Record) -> None:
        self.sources |= other.sources
        self.begun += [request for request in other.begun if request not in self.begun]


def cause(changed: Iterable[Source]) -> str:
    """In words, how rows differ from those that would be measured now."""
    order = [FAULT, UNCHECKED, MODEL, CODE, OPENED, DATA, QUESTION, COLUMN, EDITION, DROPPED]
    source = min(
        (s for s in changed if s.kind in order),
        key=lambda source: (order.index(source.kind), source),
    )
    question = json.loads(source.scope).get("id")
    if source.kind == DATA:
        name = json.loads(source.name)[0]
        part = "data" if name == "*" else name if " " in name else f"`{name}`"
        return f"was measured with other data: the experiment's {part} has changed"
    column = "a column" if source.name == "*" else f"the column `{source.name}`"
    return {
        FAULT: f"has rows of an earlier release, in which {source.name}",
        UNCHECKED: "has rows of an earlier release, which hardly checked the fast way",
        MODEL: "was measured on another model",
        CODE: "was measured by other code: the script was edited, or a method was corrected",
        OPENED: f"was measured by code that read {source.name}, which has changed or is gone",
        QUESTION: f"was measured before cases.jsonl was edited or cut short (as at {question})",
        COLUMN: f"was measured by code that read {column}, which has changed (as at {question})",
        DROPPED: "has rows of cases that its script no longer takes",
        EDITION: f"was measured from an earlier {source.name}",
    }[source.kind]
