"""Summaries of two means each: their ratio, or the difference between two sets of questions."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd

from knowstream.files.chunks import Chunks, Rows, as_chunks
from knowstream.results import stats
from knowstream.results.rounding import ROUNDING

OTHER_STREAMS = 2**16  # added to a seed, so that two sets of questions are resampled independently


def ratios(rows: Rows, by: list[str], value: str, whole: str) -> pd.DataFrame:
    """The mean of `value` over the mean of `whole`. Both are resampled with the same questions."""

    def resample(pair: np.ndarray, stream: int) -> tuple[np.ndarray, np.ndarray]:
        (parts, counts), (wholes, _) = (stats.bootstrap(side, stream) for side in pair)
        return parts / np.where(wholes == 0, np.nan, wholes), counts

    cell = ["group", "condition", *by]
    chunks = as_chunks(rows).map(lambda chunk: chunk.dropna(subset=[value, whole]))
    summary = of_pairs(chunks, by, [value, whole], resample)
    summary = stats.with_rounding(summary, chunks, cell, value)
    if ROUNDING in summary:
        wholes = stats.summarise(chunks, by, whole).drop_duplicates([*cell, "dataset"], keep="last")
        sizes = summary[[*cell, "dataset"]].merge(wholes, how="left")["mean"].abs()
        summary[ROUNDING] /= sizes
    return summary


def contrast(rows: Rows, by: list[str], column: str, first: object, second: object) -> pd.DataFrame:
    """The mean `value` of the questions whose `column` is `first`, minus that of those where it is
    `second`. n counts both sides, and a very small side leaves no interval."""

    def apart(chunk: pd.DataFrame) -> pd.DataFrame:
        return chunk.assign(
            first=chunk["value"].where(chunk[column] == first),
            second=chunk["value"].where(chunk[column] == second),
        )

    def resample(pair: np.ndarray, stream: int) -> tuple[np.ndarray, np.ndarray]:
        firsts, first_counts = stats.bootstrap(pair[0], stream)
        seconds, second_counts = stats.bootstrap(pair[1], stream + OTHER_STREAMS)
        smaller = np.minimum(first_counts, second_counts)
        differences = firsts - seconds
        differences[1:, smaller < stats.SMALLEST_SET] = np.nan
        return differences, (first_counts + second_counts) * (smaller > 0)

    chunks = as_chunks(rows)
    summary = of_pairs(chunks.map(apart), by, ["first", "second"], resample)
    return stats.with_rounding(summary, chunks, ["group", "condition", *by], "value")


def of_pairs(chunks: Chunks, by: list[str], pair: list[str], resample: Callable) -> pd.DataFrame:
    """A summary of what `resample` makes of two columns, given as (2, question, cell)."""
    cell = ["group", "condition", *by]
    stacked = chunks.map(lambda chunk: stats.long(chunk[[*cell, "dataset", "id", *pair]], pair))
    parts = []
    for group, blocks in stats.by_question(stacked, ["measure", *cell], "value"):
        values = pd.concat(blocks)
        if not all(name in values for name in pair):
            continue
        sides = values[pair[0]].align(values[pair[1]], join="inner", axis=1)
        cells = stats.cells_of([sides[0]]).assign(group=group)
        datasets = sorted(set(values.index.get_level_values("dataset")))
        pairs = {name: np.stack([side.loc[name] for side in sides]) for name in datasets}
        parts += [cells.assign(**numbers) for numbers in stats.statistics(pairs, resample)]
    return stats.as_summary(parts, cell)
