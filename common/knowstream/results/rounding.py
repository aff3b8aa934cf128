"""How far rounding in 16 bits moves a result, from the questions that were measured twice.

The rounding of a value is the upper quartile of the gaps between those two measurements.
"""

from __future__ import annotations

import json
from typing import Any

import pandas as pd

from knowstream.files.chunks import Chunks
from knowstream.files.twins import JITTERED, has_twin

ROUNDING = "rounding"  # the column of a summary
GAP, SIZE = "_gap", "_size"  # columns that stand beside a script's own
QUANTILE = 0.75
LARGEST_SHARE = 2  # of a value, by which it moves. That much turns it into its opposite.


def of_gaps(gaps: Any) -> Any:
    """From a Series of gaps between twins, or from groups of them."""
    return gaps.quantile(QUANTILE)


def of_means(twins: pd.DataFrame, questions: pd.DataFrame, cells: list[str]) -> pd.Series:
    """The rounding of each cell's mean. All `questions` have their value's SIZE, and the `twins`
    a GAP too. A mean of probabilities can be ruled by a few large values that have no twin, so
    those are taken to move by the same share as the twins do."""
    by_cell = twins.groupby(cells, observed=True)
    share = (by_cell[GAP].sum() / by_cell[SIZE].sum()).clip(upper=LARGEST_SHARE)
    in_proportion = share * questions.groupby(cells, observed=True)[SIZE].mean()
    return pd.concat([of_gaps(by_cell[GAP]), in_proportion], axis=1).max(axis=1)


def is_below(rows: Any) -> Any:
    """For a summary or one of its rows: whether the mean is nearer to zero than its rounding."""
    return abs(rows["mean"]) < rows.get(ROUNDING, 0)


def of_table(chunks: Chunks, labels: list[str]) -> pd.DataFrame:
    """The rounding of each stored column that rounding moves, for each value of the `labels`."""
    gaps = []
    for rows in chunks:
        for row in rows[has_twin(rows)].to_dict("records"):
            named = {label: row[label] for label in [*labels, "id"]}
            for column, (usual, jittered) in json.loads(row[JITTERED]).items():
                if isinstance(usual, int | float) and isinstance(jittered, int | float):
                    gaps.append(named | {"column": column, "gap": abs(usual - jittered)})
    if not gaps:
        return pd.DataFrame()
    table = pd.DataFrame(gaps)
    table = table[table.groupby("column")["gap"].transform("max") > 0]
    grouped = table.groupby([*labels, "column"], dropna=False, sort=False)
    columns = {ROUNDING: of_gaps(grouped["gap"]), "questions": grouped["id"].nunique()}
    return pd.DataFrame(columns).reset_index()


def in_words(table: str, precision: str, by_column: pd.DataFrame) -> str:
    """What a step says of a table's rounding."""
    largest = by_column.groupby("column", sort=False)[ROUNDING].max()
    sizes = ", ".join(f"{size:.2g} for {column}" for column, size in largest.items())
    return f"In {table}.parquet, the rounding of {precision} is up to {sizes}."
