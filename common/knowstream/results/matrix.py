"""One number for each question and cell. It takes eight bytes, where a table's row takes sixty.

A cell is one combination of the values of some columns, and becomes one mean of a summary.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pandas as pd

from knowstream.data.compact import expanded

Block = tuple[pd.DataFrame, np.ndarray, np.ndarray]  # what `as_matrix` gives


class Matrix:
    """The blocks of all chunks, one below the other. They are never copied into one array, which
    would double the memory."""

    def __init__(self, blocks: list[Block]) -> None:
        names, datasets, self.blocks = zip(*blocks, strict=True)
        every = pd.concat(names, ignore_index=True)
        numbers = every.groupby([*every]).ngroup().to_numpy()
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
    """A matrix for each group, from chunks with one row for each question and cell."""
    blocks: dict[str, list[Block]] = {}
    for rows in chunks:
        for group, members in rows.groupby("group"):
            blocks.setdefault(group, []).append(as_matrix(members, cell, value))
    return [Matrix(of_group) for of_group in blocks.values()]


def as_matrix(rows: pd.DataFrame, cell: list[str], value: str) -> Block:
    """The cells, each question's data set, and a (question, cell) matrix of the values. Questions
    and cells are sorted, which `pivot` does not promise for categorical columns."""
    cells, questions = (rows.groupby(by).ngroup().to_numpy() for by in (cell, ["dataset", "id"]))
    names = expanded(rows[cell].iloc[one_row_of_each(cells)])
    datasets = rows["dataset"].iloc[one_row_of_each(questions)].to_numpy(object)
    filled = np.zeros((len(datasets), len(names)), bool)
    filled[questions, cells] = True
    if filled.sum() < len(rows):
        raise ValueError("A question has several rows in one cell. Take `per_question` first.")
    wide = np.full(filled.shape, np.nan)
    wide[questions, cells] = rows[value]
    return names, datasets, wide


def one_row_of_each(numbers: np.ndarray) -> np.ndarray:
    """For 0, 1, 2 and so on, a place at which `numbers` has it."""
    places = np.zeros(numbers.max(initial=-1) + 1, int)
    places[numbers] = np.arange(len(numbers))
    return places
