"""One number for each question and cell. It takes eight bytes, where a table's row takes sixty.

A cell is one combination of the values of some columns, and becomes one mean of a summary.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pandas as pd

from knowstream.data.compact import expanded

Block = tuple[pd.DataFrame, np.ndarray, np.ndarray]  # what `averaged` gives


class Matrix:
    """The blocks of all chunks, one below the other. They are never copied into one array, which
    would double the memory."""

    def __init__(self, blocks: list[Block]) -> None:
        names, datasets, self.blocks = zip(*blocks, strict=True)
        every = pd.concat(names, ignore_index=True)
        numbers = numbered(every, [*every])
        self.cells = every.iloc[one_row_of_each(numbers)].reset_index(drop=True)
        self.datasets = np.concatenate(datasets)  # one for each question
        # For each block and cell, the block's column of that cell, or -1 if it has none.
        self.places = np.full((len(blocks), len(self.cells)), -1)
        ends = np.cumsum([len(cells) for cells in names])
        for places, cells in zip(self.places, np.split(numbers, ends[:-1]), strict=True):
            places[cells] = np.arange(len(cells))

    def values(self, cells: np.ndarray) -> np.ndarray:
        """(question, cell), for the cells with these numbers. NaN is a missing value."""
        blocks = zip(self.blocks, self.places[:, cells], strict=True)
        return np.concatenate([np.where(at >= 0, block[:, at], np.nan) for block, at in blocks])

    def present(self) -> np.ndarray:
        """(cell, question): whether there is a value."""
        blocks = zip(self.blocks, self.places, strict=True)
        return np.hstack([~np.isnan(block).T[at] & (at >= 0)[:, None] for block, at in blocks])


def by_group(chunks: Iterable[pd.DataFrame], cell: list[str], value: str) -> list[Matrix]:
    """A matrix for each group."""
    blocks: dict[str, list[Block]] = {}
    for rows in chunks:
        for group in rows["group"].unique():
            members = rows[rows["group"] == group]
            blocks.setdefault(group, []).append(averaged(members, cell, value))
    return [Matrix(of_group) for of_group in blocks.values()]


def averaged(rows: pd.DataFrame, cell: list[str], value: str) -> Block:
    """The cells, each question's data set, and a (question, cell) matrix of each question's mean
    value. Questions and cells are sorted, which `pivot` does not promise for categories."""
    cells, questions = numbered(rows, cell), numbered(rows, ["dataset", "id"])
    names = expanded(rows[cell].iloc[one_row_of_each(cells)])
    datasets = rows["dataset"].iloc[one_row_of_each(questions)].to_numpy(object)
    places, size = questions * len(names) + cells, len(datasets) * len(names)
    sums = np.bincount(places, rows[value].to_numpy(float), size)
    with np.errstate(invalid="ignore"):  # no row gives 0 / 0, which is NaN
        wide = sums / np.bincount(places, minlength=size)
    return names, datasets, wide.reshape(len(datasets), len(names))


def refuse_repeats(rows: pd.DataFrame, cell: list[str]) -> pd.DataFrame:
    if rows.duplicated([*cell, "dataset", "id"]).any():
        raise ValueError("A question has several rows in one cell. Take `per_question` first.")
    return rows


def numbered(rows: pd.DataFrame, columns: list[str]) -> np.ndarray:
    """For each row, the rank of its values of these columns: what `groupby(columns).ngroup()`
    gives, in a fraction of the time. The columns must have no missing value."""
    numbers, count = np.zeros(len(rows), np.int64), 1
    for column in (rows[name] for name in columns):
        if isinstance(column.dtype, pd.CategoricalDtype):
            codes, values = column.cat.codes.to_numpy(), column.cat.categories
        else:
            codes, values = pd.factorize(column, sort=True)
        if count * len(values) >= 2**63:  # close the gaps, or the numbers would overflow
            numbers, count = pd.factorize(numbers, sort=True)[0], len(rows)
        if len(values) > 1:
            numbers, count = numbers * len(values) + codes, count * len(values)
    return pd.factorize(numbers, sort=True)[0]


def one_row_of_each(numbers: np.ndarray) -> np.ndarray:
    """For 0, 1, 2 and so on, a place at which `numbers` has it."""
    places = np.zeros(numbers.max(initial=-1) + 1, int)
    places[numbers] = np.arange(len(numbers))
    return places
