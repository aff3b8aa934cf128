"""Means over questions, each with its n and a 95% percentile bootstrap interval."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_string_dtype

from knowstream.cases.case import CONDITIONS, KEY_COLUMNS, Case
from knowstream.files.chunks import Chunks, Rows, as_chunks
from knowstream.results import groups
from knowstream.results.rounding import GAP, ROUNDING, SIZE, is_below, of_means
from knowstream.run.neurons import FEW_QUESTIONS

RESAMPLES = 2000
CELLS_AT_ONCE = 128  # limits memory, since every mean of a summary has RESAMPLES resamples
RESAMPLES_AT_ONCE = 100  # likewise, since each has a weight for every question
AVERAGE = "average"
SMALLEST_SET = 10  # data sets weigh the same, so a smaller one could decide an average by chance
SMALL = "small_sets"  # the column in which `printable` names such data sets
STATISTICS = ["mean", "low", "high", "n", "datasets", ROUNDING]  # The last is only in 16 bits.

# Means with a row for each question and a column for each cell, in one DataFrame for each chunk.
# They are never joined, which would double the memory.
Blocks = list[pd.DataFrame]


def with_groups(
    table: pd.DataFrame, cases: list[Case], key_source: str | None, by: str | None = None
) -> pd.DataFrame:
    """Per-case rows with their `dataset`, `key_source` and `group`.

    Groups are never averaged together: "questions", "facts", "known facts", and each of them
    again for `retrieved` cases. A row appears once for every group that it is in. With `by`,
    each group is split by the case's value of that column. Pass all of the run's cases, so that
    numbers fall into the same bins in every table.
    """
    return with_members(table, group_members(cases, key_source, by))


def group_members(cases: list[Case], key_source: str | None, by: str | None = None) -> pd.DataFrame:
    """A row for each case and each group that it is in."""
    conditions: dict[str, set[str]] = {}
    for case in cases:
        conditions.setdefault(case.id, set()).add(case.condition)
    splits = [""] * len(cases)
    if by:
        splits = [f", {by.lower()} = {label}" for label in groups.labels(cases, by)]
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
        if case.known:
            names.append("known facts")
        members += [
            (*case.key, case.dataset, source or "", name + suffix + split)
            for name in names
            for suffix in suffixes
        ]
    return pd.DataFrame(members, columns=[*KEY_COLUMNS, "dataset", "key_source", "group"])


def with_members(table: pd.DataFrame, members: pd.DataFrame) -> pd.DataFrame:
    return table.merge(members, on=KEY_COLUMNS)


def long(rows: pd.DataFrame, measures: list[str]) -> pd.DataFrame:
    """Stack the columns `measures` into two: `measure` has the name, and `value` the number."""
    others = rows.drop(columns=measures)
    parts = [others.assign(measure=name, value=rows[name].astype(float)) for name in measures]
    return pd.concat(parts, ignore_index=True)


def summarise(rows: Rows, by: list[str], value: str = "value") -> pd.DataFrame:
    """The mean of `value` for each group, data set, condition and combination of `by`.

    `questions` is "shared" for the questions that have every condition of that combination, on
    which conditions can be compared. Where that leaves some out, rows marked "all" follow.
    `shown` marks the rows to draw: the shared ones, unless they are under half of the questions.

    A split such as --by right can put a question's conditions into different groups. Each case then
    counts in the group of its value, and the "all" rows are drawn, so that no case is left out.
    """
    cell = ["group", "condition", *by]
    scattered: set[str] = set()

    def usable(chunk: pd.DataFrame) -> pd.DataFrame:
        chunk = narrowed(chunk, cell, value).astype({value: float}).dropna()
        scattered.update(scattered_groups(chunk))
        return chunk

    parts: list[pd.DataFrame] = []
    chunks = as_chunks(rows).map(usable)
    for group, values in by_question(chunks, cell, value):
        is_scattered = groups.unsplit(group) in scattered
        cells, counted = shared_and_all(values, by, is_scattered)
        parts += means_of(values, cells.assign(group=group), counted)
    summary = as_summary(parts, ["group", "questions", "condition", *by, "shown"])
    return with_rounding(summary, chunks, cell, value)


def with_rounding(
    summary: pd.DataFrame, chunks: Chunks, cell: list[str], value: str
) -> pd.DataFrame:
    """Add how far rounding moves one question's value in each mean, if the rows have twins. Few
    questions have one, so all groups share theirs."""
    labels = [name for name in dict.fromkeys(cell) if name != "group"]
    sides = [side.collect() for side in chunks.twins if side]
    if len(sides) < 2 or summary.empty:
        return summary
    cells = [*dict.fromkeys([*labels, "dataset"])]
    usual, jittered = (side.groupby([*cells, "id"], observed=True)[value].mean() for side in sides)
    twins = pd.DataFrame({GAP: (usual - jittered).abs(), SIZE: usual.abs()}).dropna()
    if twins.empty:
        return summary
    sizes = [c.groupby([*cells, "id"], observed=True)[value].mean().abs() for c in chunks]
    rounding = of_means(with_average(twins), with_average(pd.concat(sizes).to_frame(SIZE)), cells)
    cell_of_row = pd.MultiIndex.from_frame(summary[cells])
    return summary.assign(**{ROUNDING: rounding.reindex(cell_of_row).array})


def with_average(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.reset_index()
    return pd.concat([rows, rows.assign(dataset=AVERAGE)])


def by_question(chunks: Chunks, cell: list[str], value: str) -> Iterator[tuple[str, Blocks]]:
    """Each group's name and its questions' means, in blocks that all have the same columns.

    A cell is one combination of the values of the columns `cell`, and becomes one mean of a
    summary. A data set's questions are in the order of their ids, by which the bootstrap draws.
    """
    columns = [name for name in cell if name != "group"]
    of_group: dict[str, Blocks] = {}
    for rows in chunks:
        for group, members in rows.groupby("group", observed=True):
            questions = [members["dataset"], members["id"].rename("_question")]
            block = members.pivot_table(value, questions, columns, observed=True)
            of_group.setdefault(group, []).append(block.sort_index())
    for group, blocks in of_group.items():
        cells = pd.concat([block.head(0) for block in blocks], sort=False).columns
        for number, block in enumerate(blocks):
            if not block.columns.equals(cells):
                blocks[number] = block.reindex(columns=cells)
        yield group, blocks


def present_in(values: Blocks) -> np.ndarray:
    """(cell, question): whether there is a value."""
    return np.hstack([block.notna().to_numpy().T for block in values])


def scattered_groups(rows: pd.DataFrame) -> set[str]:
    """The groups whose split has put the cases of some question into different parts."""
    if not is_split(rows):
        return set()
    pairs = rows[["group", "id"]].drop_duplicates().astype(object)
    pairs["group"] = pairs["group"].map(groups.unsplit)
    return set(pairs["group"][pairs.duplicated()])


def shared_and_all(
    values: Blocks, by: list[str], is_scattered: bool
) -> tuple[pd.DataFrame, list[np.ndarray]]:
    """The means that `summarise` takes of one group, as `means_of` wants them."""
    names = cells_of(values)
    present = present_in(values)
    combinations = [names.index.to_numpy()]
    if by:
        combinations = list(names.groupby(by, observed=True).indices.values())
    means = []
    for cells in combinations:  # each has a cell for every condition
        shared = present[cells].all(0)
        partial = (present[cells] != shared).any()
        enough = 2 * shared.sum() >= present[cells].sum(1).max() and not (partial and is_scattered)
        if shared.any():
            means += [(cell, "shared", enough, shared) for cell in cells]
        if partial:
            means += [(cell, "all", not enough, present[cell]) for cell in cells]
    numbers, questions, shown, counted = map(list, zip(*means, strict=True))
    return names.loc[numbers].assign(questions=questions, shown=shown), counted


def cells_of(values: Blocks) -> pd.DataFrame:
    """A row that names each column of these means by question. Text that came as categories in
    alphabetical order, as `step.rows` gives it, is plain again. Other categories are a user's."""
    cells = values[0].columns.to_frame(index=False)
    for name, column in cells.select_dtypes("category").items():
        texts = column.cat.categories
        if is_string_dtype(texts) and texts.is_monotonic_increasing and not column.cat.ordered:
            cells[name] = column.astype(texts.dtype)
    return cells


def is_split(rows: pd.DataFrame) -> bool:
    return any(groups.unsplit(group) != group for group in rows["group"].unique())


def narrowed(rows: pd.DataFrame, cell: list[str], value: str) -> pd.DataFrame:
    """Only the columns that a mean needs, to save memory."""
    return rows[list(dict.fromkeys([*cell, "dataset", "id", value]))]


def differences(
    rows: Rows, by: list[str], column: str, baseline: object, value: str = "value"
) -> pd.DataFrame:
    """The mean of `value` minus its value where `column` is `baseline`, paired by question.

    A split loses no pair. In "fake minus gold", the fake case decides the group. If the question
    has no gold case in that group, its gold cases in the split's other groups are subtracted.
    """
    cell = list(dict.fromkeys(["group", "condition", *by, column]))
    pairs = as_chunks(rows).map(lambda chunk: paired(chunk, cell, column, baseline, value))
    parts: list[pd.DataFrame] = []
    for group, values in by_question(pairs, cell, value):
        cells = cells_of(values).assign(group=group, minus=baseline)
        parts += means_of(values, cells, list(present_in(values)))
    return with_rounding(as_summary(parts, [*cell, "minus"]), pairs, cell, value)


def paired(
    rows: pd.DataFrame, cell: list[str], column: str, baseline: object, value: str
) -> pd.DataFrame:
    """Each question's difference in each cell."""
    same = [name for name in cell if name != column]
    rows = narrowed(rows, cell, value)
    base = rows[rows[column] == baseline].rename(columns={value: "base"})
    pairs = per_question(rows[rows[column] != baseline], cell, value)
    pairs = pairs.merge(per_question(base, same, "base"), how="left", on=[*same, "dataset", "id"])
    if is_split(rows):
        base = base.assign(group=base["group"].map(groups.unsplit))
        whole = pairs.assign(group=pairs["group"].map(groups.unsplit)).drop(columns="base")
        elsewhere = whole.merge(per_question(base, same, "base"), how="left")
        pairs["base"] = pairs["base"].fillna(elsewhere["base"])
    pairs = pairs.dropna(subset="base")
    return pairs.assign(**{value: pairs[value] - pairs["base"]})


def agreement(rows: Rows, column: str, by: list[str], within: list[str]) -> pd.DataFrame:
    """The mean of Spearman's correlation between the values of a column's two experiments. It is
    taken in each case and combination of `by`, over the combinations of `within`."""
    by = [name for name in by if name != column]
    case = ["group", "dataset", *KEY_COLUMNS, *by]

    def correlations(chunk: pd.DataFrame) -> pd.DataFrame:
        pairs = chunk.pivot(index=case + within, columns=column, values="value").dropna()
        if pairs.empty or chunk[column].nunique() != 2:
            return pd.DataFrame()
        ranks = pairs.groupby(case, observed=True).rank()
        each = ranks.groupby(case, observed=True).corr().iloc[::2, 1]
        return each.rename("value").reset_index()

    chunks = as_chunks(rows)
    if len(chunks.unique(column)) != 2:
        return pd.DataFrame()
    each = chunks.map(correlations).collect()
    return summarise(each, by) if len(each) else pd.DataFrame()


def per_question(rows: pd.DataFrame, cell: list[str], value: str) -> pd.DataFrame:
    """One number per question and cell, so that a question with several variants counts once."""
    rows = rows.astype({value: float}).dropna(subset=value)
    return rows.groupby([*cell, "dataset", "id"], as_index=False, observed=True)[value].mean()


def means_of(
    values: Blocks, cells: pd.DataFrame, counted: list[np.ndarray]
) -> Iterator[pd.DataFrame]:
    """`cells` with their statistics. Their index has the numbers of their columns in `values`, and
    `counted` marks for each cell the questions that its mean is taken over."""
    of_question = np.concatenate([block.index.get_level_values("dataset") for block in values])
    datasets = {name: of_question == name for name in sorted(set(of_question))}
    sizes = [np.count_nonzero(questions) for questions in counted]
    order = np.argsort(sizes, kind="stable")  # cells of one size share their resamples
    for start in range(0, len(order), CELLS_AT_ONCE):
        some = order[start : start + CELLS_AT_ONCE]
        wide = np.concatenate([block.to_numpy()[:, cells.index[some]] for block in values])
        wide[~np.stack([counted[cell] for cell in some], axis=1)] = np.nan
        matrices = {name: wide[members] for name, members in datasets.items()}
        for numbers in statistics(matrices, bootstrap):
            yield cells.iloc[some].assign(**numbers)


def as_summary(parts: list[pd.DataFrame], cell: list[str]) -> pd.DataFrame:
    labels = [cell[0], "dataset", *cell[1:]]
    columns = [*labels, *STATISTICS[:-1]]
    if not parts:
        return pd.DataFrame(columns=columns)
    table = pd.concat(parts, ignore_index=True).query("n > 0")[columns]
    return table.sort_values(labels, key=reading_order, ignore_index=True)


def statistics(matrices: dict[str, np.ndarray], resample: Callable) -> Iterator[dict[str, Any]]:
    """Columns of a summary, from each data set's (question, cell) values. Several data sets also
    get an `average`, in which they weigh the same. `datasets` says how many of them have a cell."""
    resampled = {
        name: resample(values, seed) for seed, (name, values) in enumerate(matrices.items())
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
    patterns: dict[bytes, list[int]] = {}  # the cells that have the same questions
    for cell, pattern in enumerate(present.T):
        patterns.setdefault(pattern.tobytes(), []).append(cell)
    for cells in patterns.values():
        values = matrix[np.ix_(present[:, cells[0]], cells)]
        n = len(values)
        if n > 0:
            draws[0, cells] = values.mean(0)
        if n > 1:
            blocks = times_drawn(n, RESAMPLES, stream)
            draws[1:, cells] = np.concatenate([(times / n) @ values for times in blocks])
    return draws, present.sum(0)


@lru_cache(maxsize=2)
def times_drawn(n: int, resamples: int, stream: int) -> list[np.ndarray]:
    """How often each resample draws each of n questions, in blocks of (resample, question).
    A byte holds that, since the chance of drawing one question 256 times is below 1e-500."""
    draws = np.random.RandomState(stream)
    chances = np.full(n, 1 / n)
    return [
        draws.multinomial(n, chances, min(RESAMPLES_AT_ONCE, resamples - start)).astype(np.uint8)
        for start in range(0, resamples, RESAMPLES_AT_ONCE)
    ]


def resampling(n: int, resamples: int, stream: int = 0) -> np.ndarray:
    """(resample, question) weights that add up to 1. The same n gives the same weights."""
    return np.concatenate(times_drawn(n, resamples, stream)) / n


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
    of_cell = average.groupby([summary[c] for c in cell], dropna=False, observed=True)
    has_average = of_cell.transform("any")
    return summary[average | ~has_average]


def is_enough(n: Any, smallest: Any) -> Any:
    """Whether a mean gets an interval, given its n and that of the smallest data set in it."""
    return (n >= FEW_QUESTIONS) & (smallest >= SMALLEST_SET)


def printable(summary: pd.DataFrame) -> pd.DataFrame:
    """The headline rows, with no interval where there are too few questions for one. If an average
    has a very small data set beside a larger one, a further column names it for `caveats`."""
    if summary.empty:
        return summary
    cell = [column for column in summary if column not in ("dataset", *STATISTICS)]
    number = summary.groupby(cell, dropna=False, observed=True).ngroup().to_numpy()
    n = summary["n"].to_numpy(float)
    is_average = (summary["dataset"] == AVERAGE).to_numpy(bool)
    sizes = pd.Series(np.where(is_average, np.nan, n)).groupby(number)
    enough = is_enough(n, np.where(is_average, np.fmin(sizes.transform("min"), n), n))
    summary = summary.assign(**{end: summary[end].where(enough) for end in ("low", "high")})
    is_small = (n < SMALLEST_SET) & (n < sizes.transform("max").to_numpy())
    if is_small.any():
        names: dict[int, list[str]] = {}
        for of_cell, name in zip(number[is_small], summary["dataset"][is_small], strict=True):
            names.setdefault(of_cell, []).append(str(name))
        summary[SMALL] = [", ".join(names.get(of_cell, [])) for of_cell in number]
    return headline(summary)


def caveats(shown: pd.DataFrame) -> list[str]:
    """What a reader of these headline rows has to be told."""
    notes = []
    if "questions" in shown and (shown["questions"] == "all").any():
        notes.append("conditions differ in their questions")
    if (shown["dataset"] == AVERAGE).any():
        notes.append(f"data sets averaged: {count_range(shown['datasets'])}")
        small = shown[SMALL][shown["dataset"] == AVERAGE].dropna() if SMALL in shown else []
        if names := max(small, key=len, default=""):
            notes.append(
                f"with under {SMALLEST_SET} questions, yet weighing as much in the average as a "
                f"larger data set: {names}"
            )
    return notes


def interval(row: pd.Series, digits: int = 3) -> str:
    if is_below(row):
        return f"below {row[ROUNDING]:.2g}"
    mean = f"{row['mean']:.{digits}g}"
    return mean if pd.isna(row.low) else f"{mean} [{row.low:.{digits}g}, {row.high:.{digits}g}]"


def brief(summary: pd.DataFrame, rows: list[str], columns: str) -> pd.DataFrame:
    """A small table of headline means with their intervals, for the terminal."""
    shown = printable(summary)
    if shown.empty:
        return shown
    index = ["group", *rows]
    means = shown.to_dict("records")
    shown = shown.assign(text=shown.apply(interval, axis=1).where(shown["mean"].notna(), ""))
    table = shown.pivot_table("text", index, columns, aggfunc="first", sort=False, observed=True)
    lines = shown.groupby(index, observed=True)
    table = table.fillna("").assign(n=lines["n"].agg(count_range))
    if caveats(shown):
        table["note"] = lines[[*shown]].apply(lambda part: "; ".join(caveats(part)))
    table = table.rename_axis(columns=None).reset_index()
    table.attrs["means"] = means  # from which `step.finish` explains each n
    table.attrs["labels"] = [*rows, columns]
    return table


def count_range(counts: pd.Series) -> str:
    low, high = counts.min(), counts.max()
    return f"{low}" if low == high else f"{low}-{high}"
