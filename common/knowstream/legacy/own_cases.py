"""`knowstream.data.own_cases`."""

from __future__ import annotations

from knowstream.cases.user_file import passage_texts as own_passages
from knowstream.cases.user_file import read_case, read_cases  # noqa: F401
from knowstream.data.rows import Row


def own_passage(row: Row) -> str | None:
    return "\n".join(own_passages(row)) or None
