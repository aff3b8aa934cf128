"""The column `jittered` of a table in 16 bits, in which some rows keep a second measurement.

That twin was measured with a tiny jitter, which makes the model round anew. The column holds JSON,
with the row's usual and its jittered value for each column. It is empty in the other rows.
"""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import pandas as pd

JITTERED = "jittered"
Row = dict[str, Any]


def with_twins(rows: list[Row], twins: list[Row]) -> list[Row]:
    """Each row with its twin, if the two lists can be paired."""
    if [row.keys() for row in rows] != [twin.keys() for twin in twins]:
        return rows
    paired = []
    for row, twin in zip(rows, twins, strict=True):
        pairs = {column: [row[column], twin[column]] for column in row}
        paired.append(row | {JITTERED: json.dumps(pairs, default=as_json)})
    return paired


def as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def has_twin(rows: pd.DataFrame) -> pd.Series:
    if JITTERED not in rows:
        return pd.Series(False, rows.index)
    return rows[JITTERED].notna() & (rows[JITTERED] != "")


def twins_of(rows: pd.DataFrame) -> pd.DataFrame:
    """For rows that have twins: those. A number that was added or changed since the rows were
    stored has no twin, and becomes NaN."""
    stored = [json.loads(text) for text in rows[JITTERED]]
    twins = rows.copy()
    for column, values in rows.items():
        if any(column in pairs for pairs in stored):
            cells = zip(values, stored, strict=True)
            jittered = [twin_of(value, pairs.get(column)) for value, pairs in cells]
            twins[column] = pd.Series(jittered, rows.index)
        elif values.dtype.kind == "f":
            twins[column] = np.nan
    return twins


def twin_of(value: Any, pair: list[Any] | None) -> Any:
    usual, jittered = pair or (None, None)
    if isinstance(usual, list | dict):
        return np.array(jittered) if isinstance(value, np.ndarray) else jittered
    if isinstance(value, int | float) and value != usual:
        return np.nan
    return jittered if pd.notna(value) and value == usual else value
