"""Means over questions, each with its n and a 95% percentile bootstrap interval."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from knowstream.cases.case import CONDITIONS, KEY_COLUMNS, Case
from knowstream.data.compact import alike, compacted, expanded, is_compact
from knowstream.results import groups

RESAMPLES = 2000
CELLS_AT_ONCE = 512  # limits memory, since every mean of a summary has RESAMPLES resamples
AVERAGE = "average"
STATISTICS = ["mean", "low", "high", "n", "datasets"]


def with_groups(
    table: pd.DataFrame, cases: list[Case], key_source: str | None, by: str | None = None
) -> pd.DataFrame:
    """Per-case rows with their `dataset`, `key_source` and `group`.

    Groups are never averaged together: "questions", "facts", "known facts", and each of them
    again for `retrieved` cases. A row appears once for every group that it is in. With `by`,
    each group is split by the case's value of that column. Pass all of the run's cases, so that
    numbers fall into the same bins in every table.
    """
    conditions: dict[str, set[str]] = {}
    for case in cases:
        conditions.setdefault(case.id, set()).add(case.condition)
    splits = (
        [f", {by.lower()} = {v}" for v in groups.labels(cases, by)] if by else [""] * len(cases)
    )
    members = []
    for case, source, split in zip(cases, groups.key_sources(cases), splits, strict=True):
        others = conditions[case.id]
        if key_source not in (None, source):
            continue
        suffixes = [", retrieved"] if case.condition == "retrieved" else [""]
        # A closed-book case scores the gold case's answer if there is one, else the retrieved
        # case's. Only in the second event can it be compared with the retrieved case.
        if case.condition == "closed_book" and "retrieved" in others and "gold" not in others:
            suffixes = [", retrieved"] if len(others) == 2 else ["", ", retrieved"]
        names = ["questions"] if case.kind == "question" else ["facts"]
        names += ["known facts"] if case.known else []
        members += [
            (*case.key, case.dataset, source or "", name + suffix + split)
            for name in names
            for suffix in suffixes
        ]
    about = pd.DataFrame(members, columns=[*KEY_COLUMNS, "dataset", "key_source", "group"])
    if is_compact(table):
        table, about = alike([table, compacted(about)])
    return table.merge(about, on=KEY_COLUMNS)


def long(rows: pd.DataFrame, measures: list[str]) -> pd.DataFrame:
    """Stack the columns `measures` into two: `measure` has the name, and `value` the number."""
    others = [column for column in rows if column not in measures]
    kind = pd.CategoricalDtype(sorted(measures)) if is_compact(rows) else "str"
    parts = [
        rows[others].assign(
            measure=pd.Series(name, rows.index, kind), value=rows[name].astype(float)
        )
        for name in measures
    ]
    return pd.concat(parts, ignore_index=True)


def summarise(rows: pd.DataFrame, by: list[str], value: str = "value") -> pd.DataFrame:
    """The mean of `value` for each group, data set, condition and combination of `by`.

    `questions` is "shared" for the questions that have every condition of that combination, on
    which conditions can be compared. Where that leaves some out, rows marked "all" follow.
    `shown` marks the rows to draw: the shared ones, unless they are under half of the questions.

    A split such as --by right can put a question's conditions into different groups. Each case then
    counts in the group of its value, and the "all" rows are drawn, so that no case is left out.
    """
    cell = ["group", *by]
    rows = per_question(narrowed(rows, [*cell, "condition"], value), [*cell, "condition"], value)
    cells = rows.groupby(cell).ngroup()
    needed = rows["condition"].groupby(cells).transform("nunique")
    shared = cells.groupby([cells, rows["id"]]).transform("size") == needed
    partial = ~shared.groupby(cells).transform("all")
    most = (
        cells.groupby([cells, rows["condition"]]).transform("size").groupby(cells).transform("max")
    )
    enough = 2 * shared.groupby(cells).transform("sum") >= needed * most
    if is_split(rows):
        whole = rows["group"].map(groups.unsplit)
        scattered = rows["group"].groupby([whole, rows["id"]]).transform("nunique") > 1
        enough &= ~(partial & scattered.groupby(whole).transform("any"))
    both = [
        compacted(rows[shared].assign(questions="shared", shown=enough[shared])),
        compacted(rows[partial].assign(questions="all", shown=~enough[partial])),
    ]
    return means(pd.concat(alike(both)), ["group", "questions", "condition", *by, "shown"], value)


def is_split(rows: pd.DataFrame) -> bool:
    return any(groups.unsplit(group) != group for group in rows["group"].unique())


def narrowed(rows: pd.DataFrame, cell: list[str], value: str) -> pd.DataFrame:
    """Only the columns that a mean needs, to save memory."""
    return compacted(rows[list(dict.fromkeys([*cell, "dataset", "id", value]))])


def differences(
    rows: pd.DataFrame, by: list[str], column: str, baseline: object, value: str = "value"
) -> pd.DataFrame:
    """The mean of `value` minus its value where `column` is `baseline`, paired by question.

    A split loses no pair. In "fake minus gold", the fake case decides the group. If the question
    has no gold case in that group, its gold cases in the split's other groups are subtracted.
    """
    cell = list(dict.fromkeys(["group", "condition", *by, column]))
    same = [name for name in cell if name != column]
    rows = narrowed(rows, cell, value)
    base = rows[rows[column] == baseline].rename(columns={value: "base"})
    pairs = per_question(rows[rows[column] != baseline], cell, value)
    pairs = pairs.merge(per_question(base, same, "base"), how="left", on=[*same, "dataset", "id"])
    if is_split(rows):
        base, whole = (t.assign(group=t["group"].map(groups.unsplit)) for t in (base, pairs))
        elsewhere = whole.drop(columns="base").merge(per_question(base, same, "base"), how="left")
        pairs["base"] = pairs["base"].fillna(elsewhere["base"])
    pairs = pairs.dropna(subset="base")
    pairs = pairs.assign(**{value: pairs[value] - pairs["base"], "minus": baseline})
    return means(pairs, [*cell, "minus"], value)


def agreement(rows: pd.DataFrame, column: str, by: list[str], within: list[str]) -> pd.DataFrame:
    """The mean of Spearman's correlation between the values of a column's two experiments. It is
    taken in each case and combination of `by`, over the combinations of `within`."""
    by = [name for name in by if name != column]
    case = ["group", "dataset", *KEY_COLUMNS, *by]
    if rows[column].nunique() != 2:
        return pd.DataFrame()
    pairs = rows.pivot(index=case + within, columns=column, values="value").dropna()
    if pairs.empty:
        return pd.DataFrame()
    each = pairs.groupby(case).rank().groupby(case).corr().iloc[::2, 1]
    return summarise(each.rename("value").reset_index(), by)


def per_question(rows: pd.DataFrame, cell: list[str], value: str) -> pd.DataFrame:
    """One number per question and cell, so that a question with several variants counts once.
    A cell is one combination of the values of the columns `cell`, and becomes one mean."""
    rows = rows.astype({value: float}).dropna(subset=value)
    return rows.groupby([*cell, "dataset", "id"], as_index=False)[value].mean()


def means(rows: pd.DataFrame, cell: list[str], value: str) -> pd.DataFrame:
    """Each data set's mean of each cell. Several data sets also get an `average`, in which they
    weigh the same. Its column `datasets` says how many of them have that cell."""
    columns = [cell[0], "dataset", *cell[1:], *STATISTICS]
    parts = []
    for _, members in rows.groupby("group"):
        names, datasets, wide = as_matrix(members, cell, value)
        for start in range(0, len(names), CELLS_AT_ONCE):
            some = slice(start, start + CELLS_AT_ONCE)
            matrices = {name: wide[datasets == name, some] for name in pd.unique(datasets)}
            parts += [names.iloc[some].assign(**numbers) for numbers in statistics(matrices)]
    if not parts:
        return pd.DataFrame(columns=columns)
    table = pd.concat(parts, ignore_index=True).query("n > 0")[columns]
    return table.sort_values(columns[: -len(STATISTICS)], key=reading_order, ignore_index=True)


def as_matrix(
    rows: pd.DataFrame, cell: list[str], value: str
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """The cells, each question's data set, and a (question, cell) matrix of the values. Questions
    and cells are sorted, which `pivot` does not promise for categorical columns."""
    cells, questions = rows.groupby(cell).ngroup(), rows.groupby(["dataset", "id"]).ngroup()
    names = expanded(rows[cell].iloc[np.unique(cells, return_index=True)[1]])
    datasets = rows["dataset"].iloc[np.unique(questions, return_index=True)[1]].to_numpy(object)
    filled = np.zeros((len(datasets), len(names)), bool)
    filled[questions, cells] = True
    if filled.sum() < len(rows):
        raise ValueError("A question has several rows in one cell. Take `per_question` first.")
    wide = np.full(filled.shape, np.nan)
    wide[questions, cells] = rows[value]
    return names, datasets, wide


def statistics(matrices: dict[str, np.ndarray]) -> Iterator[dict[str, Any]]:
    """Columns of a summary, from each data set's (question, cell) values."""
    resampled = {
        name: bootstrap(values, seed) for seed, (name, values) in enumerate(matrices.items())
    }
    counts = np.stack([count for _, count in resampled.values()])
    if len(resampled) > 1:
        draws = np.stack([np.where(count > 0, d, 0) for d, count in resampled.values()])
        resampled[AVERAGE] = draws.sum(0) / (counts > 0).sum(0), counts.sum(0)
    for dataset, (draws, count) in resampled.items():
        low, high = np.percentile(draws[1:], [2.5, 97.5], axis=0)
        about = {"dataset": dataset, "datasets": (counts > 0).sum(0) if dataset == AVERAGE else 1}
        yield {**about, "mean": draws[0], "low": low, "high": high, "n": count}


def bootstrap(matrix: np.ndarray, stream: int) -> tuple[np.ndarray, np.ndarray]:
    """Resample a (question, cell) matrix, in which NaN is a missing value. Returns the means, as
    (1 + resample, cell) with the plain means in row 0, and each cell's number of questions.

    One question gives no interval. `stream` is the random seed, which differs between data sets.
    """
    present = ~np.isnan(matrix)
    draws = np.full((1 + RESAMPLES, matrix.shape[1]), np.nan)
    patterns, which = np.unique(present, axis=1, return_inverse=True)
    for index, pattern in enumerate(patterns.T):
        values = matrix[pattern][:, which == index]
        if len(values) > 0:
            draws[0, which == index] = values.mean(0)
        if len(values) > 1:
            draws[1:, which == index] = resampling(len(values), RESAMPLES, stream) @ values
    return draws, present.sum(0)


def resampling(n: int, resamples: int, stream: int = 0) -> np.ndarray:
    """(resample, question) weights that add up to 1. The same n gives the same weights."""
    return np.random.RandomState(stream).multinomial(n, np.full(n, 1 / n), resamples) / n


def ordered_conditions(names: Iterable[str]) -> list[str]:
    """The built-in conditions in their usual order, then the user's in alphabetical order."""
    rank = {name: index for index, name in enumerate(CONDITIONS)}
    return sorted(set(names), key=lambda name: (rank.get(name, len(rank)), name.lower(), name))


def reading_order(column: pd.Series) -> pd.Series:
    """A `key` for `sort_values` that puts a summary's rows in the order in which they are shown."""
    if column.name in ("condition", "group"):
        names = sorted(column.unique())
        by_group = column.name == "group"
        names = sorted(names, key=groups.sort_key) if by_group else ordered_conditions(names)
        return column.astype(object).map({name: index for index, name in enumerate(names)})
    return column != "shared" if column.name == "questions" else column


def headline(summary: pd.DataFrame) -> pd.DataFrame:
    """The rows to draw: the average over the data sets, and the known facts if there are any."""
    whole = summary["group"].map(groups.unsplit)
    known = [name.removeprefix("known ") for name in whole.unique() if name.startswith("known ")]
    summary = summary[~whole.isin(known)]
    if "shown" in summary:
        summary = summary[summary["shown"].astype(bool)]
    # A summary that was put together from several can have an average for some cells only.
    cell = [column for column in summary if column not in ("dataset", *STATISTICS)]
    average = summary["dataset"] == AVERAGE
    has_average = average.groupby([summary[c] for c in cell], dropna=False).transform("any")
    return summary[average | ~has_average]


def caveats(shown: pd.DataFrame) -> list[str]:
    """What a reader of these headline rows has to be told."""
    notes = []
    if "questions" in shown and (shown["questions"] == "all").any():
        notes.append("conditions differ in their questions")
    if (shown["dataset"] == AVERAGE).any():
        notes.append(f"data sets averaged: {count_range(shown['datasets'])}")
    return notes


def interval(row: pd.Series, digits: int = 3) -> str:
    mean = f"{row['mean']:.{digits}g}"
    return mean if pd.isna(row.low) else f"{mean} [{row.low:.{digits}g}, {row.high:.{digits}g}]"


def brief(summary: pd.DataFrame, rows: list[str], columns: str) -> pd.DataFrame:
    """A small table of headline means with their intervals, for the terminal."""
    shown = headline(summary)
    if shown.empty:
        return shown
    index = ["group", *rows]
    shown = shown.assign(text=shown.apply(interval, axis=1))
    table = shown.pivot_table("text", index, columns, aggfunc="first", sort=False).fillna("")
    counts = shown.groupby(index)["n"].agg(count_range)
    table = table.assign(n=counts)
    if caveats(shown):
        table["note"] = shown.groupby(index).apply(lambda part: "; ".join(caveats(part)))
    return table.rename_axis(columns=None).reset_index()


def count_range(counts: pd.Series) -> str:
    low, high = counts.min(), counts.max()
    return f"{low}" if low == high else f"{low}-{high}"


span_of = count_range
