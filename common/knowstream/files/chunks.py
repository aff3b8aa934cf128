"""A table that may be too large for memory, as chunks of whole questions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, TypeAlias

import pandas as pd

from knowstream.files.twins import JITTERED, has_twin, twins_of

SMALL = 100_000  # rows


class Chunks:
    """A loop over this gives DataFrames, in the order of their ids. All rows of one question are in
    the same one. Nothing is kept in memory, so every loop reads the table again.

    In 16 bits, `twins` has the rows that were measured twice, and their second measurement. Both go
    through every `map` too, so the rounding of whatever is computed from the rows is known.
    """

    def __init__(
        self, read: Callable[[], Iterable[pd.DataFrame]], twins: Iterable[Chunks] = ()
    ) -> None:
        self.read = read
        self.twins = [*twins]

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
        twins = [side.map(function) for side in self.twins]
        return Chunks(lambda: map(function, self), twins)

    def with_twins(self) -> Chunks:
        """The same chunks, whose column `jittered` has become their `twins`."""

        @cache
        def sides() -> list[pd.DataFrame]:
            usual = self.map(lambda rows: rows[has_twin(rows)]).collect()
            return [usual, twins_of(usual) if len(usual) else usual]

        twins = [Chunks(lambda: [sides()[0]]), Chunks(lambda: [sides()[1]])]
        return Chunks(self.read, twins).map(
            lambda rows: rows.drop(columns=JITTERED, errors="ignore")
        )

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
    if isinstance(rows, Chunks):
        return rows
    chunks = Chunks(lambda: [rows])
    return chunks.with_twins() if JITTERED in rows else chunks
