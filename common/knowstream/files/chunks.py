"""A table that may be too large for memory, as chunks of whole questions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import pandas as pd

SMALL = 100_000  # rows


class Chunks:
    """A loop over this gives DataFrames, in the order of their ids. All rows of one question are in
    the same one. Nothing is kept in memory, so every loop reads the table again."""

    def __init__(self, read: Callable[[], Iterable[pd.DataFrame]]) -> None:
        self.read = read

    def __iter__(self) -> Iterator[pd.DataFrame]:
        return (rows for rows in self.read() if len(rows))

    def __bool__(self) -> bool:
        return any(True for _ in self)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"Chunks have no `{name}`. Use it in a function that you give to their `map`, or take "
            "the whole table as a DataFrame with `step.rows`."
        )

    def map(self, function: Callable[[pd.DataFrame], pd.DataFrame]) -> Chunks:
        """The chunks as `function` changes them. It sees only some of the questions at a time, so
        it must not compare one question with another."""
        return Chunks(lambda: map(function, self))

    def kept_if_small(self, version: Callable[[], Any]) -> Chunks:
        """The same chunks. If they are one small one, it is read once for each `version()`."""
        kept: list[tuple[Any, pd.DataFrame]] = []

        def read() -> Iterator[pd.DataFrame]:
            now = version()
            if kept and kept[0][0] == now:
                yield kept[0][1].copy()  # a user's function may change its chunk in place
                return
            only = None
            for index, rows in enumerate(self.read()):
                only = rows.copy() if index == 0 and len(rows) <= SMALL else None
                yield rows
            kept[:] = [] if only is None else [(now, only)]

        return Chunks(read)

    def query(self, condition: str) -> Chunks:
        """The rows that `DataFrame.query` chooses."""
        return self.map(lambda rows: rows.query(condition))

    def unique(self, column: str) -> list[Any]:
        """A column's different values, sorted."""
        return sorted({value for rows in self for value in rows[column].dropna().unique()})

    def collect(self) -> pd.DataFrame:
        """All rows in one DataFrame. If there are none, it has the last chunk's columns."""
        parts = []
        empty = pd.DataFrame()
        for rows in self.read():
            if len(rows):
                parts.append(rows)
            else:
                empty = rows
        return pd.concat(parts, ignore_index=True) if parts else empty


Rows: TypeAlias = pd.DataFrame | Chunks


def as_chunks(rows: Rows) -> Chunks:
    """A DataFrame is a single chunk."""
    return rows if isinstance(rows, Chunks) else Chunks(lambda: [rows])
