"""Sentences that say what a summary shows, and how far its numbers can be trusted.

A script gives the wording as a template, whose fields are the summary's columns. A sentence is
about one group and condition, which it names. A summary that lacks the rows gives no sentence.
"""

from __future__ import annotations

from collections.abc import Iterator
from statistics import NormalDist
from string import Formatter
from typing import Any

import pandas as pd

from knowstream.errors import UserError
from knowstream.results import groups, stats
from knowstream.results.rounding import ROUNDING, is_below
from knowstream.run.neurons import FEW_QUESTIONS

NO_WIDTH = 1e-9  # of an interval, relative to its mean
TOO_FEW = "too few for a conclusion"


def change(
    summary: pd.DataFrame,
    wording: str,
    unit: str = "",
    verbs: tuple[str, str] = ("raises", "lowers"),
) -> list[str]:
    """What a signed mean says. The field `{changes}` is the first verb for a positive mean and the
    second for a negative one, and `{by}` is its size. Of several means, it takes the one that is
    largest in size. A row whose `control` is true is only quoted beside that one."""
    sentences = []
    for rows in under_one_condition(summary):
        is_control = rows["control"].astype(bool) if "control" in rows else rows["mean"].isna()
        candidates = rows[~is_control]
        if candidates.empty:
            continue
        row = leading(candidates, candidates["mean"].abs())
        count = len(candidates)
        text = directed(wording, row, unit, verbs)
        if is_below(row):
            others = f" Nor do the other {count - 1} means exceed theirs." if count > 1 else ""
            sentences.append(f"{heading(row.to_frame().T)}: {text}.{others}")
            continue
        among = f"the largest of {count} changes" if count > 1 and row["mean"] else ""
        if pd.isna(row.low) or row.low == row.high == 0:
            text = f"on average, {text}"
        elif row.low <= 0 <= row.high:
            text = f"no clear effect. On average, {text}, but the interval spans zero"
        elif not survives_choice(row, count):
            text = f"no clear effect. On average, {text}, but as {among} that can be chance"
            among = ""
        notes = [f"That is {among}."] if among else []
        notes += unranked(row, candidates, candidates["mean"].abs()) + unequal(row, candidates)
        labels = [name for name in rows if name not in ("control", stats.SMALL, *stats.STATISTICS)]
        for control in rows[is_control & (rows[labels] == row[labels]).all(axis=1)].iloc:
            is_unclear = control.low < 0 < control.high and not is_below(control)
            words = "shows no clear change" if is_unclear else "{changes} it {by}"
            notes.append(directed(f"Its control {words}.", control, unit, verbs))
        sentences.append(" ".join([f"{heading(row.to_frame().T)}: {text}.", *notes]))
    return sentences


def largest(summary: pd.DataFrame, quantity: str, place: str, unit: str = "") -> list[str]:
    """Where a quantity has its largest mean. `place` names a row, as in "in layer {layer}"."""
    sentences = []
    for rows in under_one_condition(summary):
        rows = rows.sort_values("mean", ascending=False, kind="stable")
        row = leading(rows, rows["mean"])
        others = rows.drop(row.name)
        name = filled(quantity, dict(row))
        if is_below(row):
            sentences.append(f"{heading(rows.head(1))}: {name} is everywhere below its rounding.")
            continue
        where = filled(place, dict(row))
        value = amount(row, unit)
        if others.empty:
            text = f"{name} {where} is {value}"
        elif row["mean"] == others["mean"].min():
            text = f"{name} is {value} {where}, and has the same mean everywhere else"
        else:
            text = f"{name} has its largest mean {where}: {value}"
            overlapping = others[others.high >= row.low]
            if others["mean"].iloc[0] == row["mean"]:
                text += f". The mean {place.format(**others.iloc[0])} is the same"
            elif len(overlapping):  # their paired difference may still be clear
                text += f". Its interval overlaps the one {place.format(**overlapping.iloc[0])}"
        if row.low < 0 < row.high:
            text += ". Its interval spans zero"
        notes = unranked(row, rows, rows["mean"]) + unequal(row, rows)
        sentences.append(" ".join([f"{heading(row.to_frame().T)}: {text}.", *notes]))
    return sentences


def furthest(summary: pd.DataFrame, labels: list[str]) -> list[str]:
    """The mean that is furthest from zero, named by its `labels`. This says nothing of what the
    number means, so it stays true whatever a script measures."""
    sentences = []
    for rows in under_one_condition(summary):
        row = leading(rows, rows["mean"].abs())
        if is_below(row):
            sentences.append(f"{heading(rows)}: every mean is below its rounding.")
            continue
        place = ", ".join(f"{label} {row[label]}" for label in labels)
        name = f"the mean for {place}" if place else "the mean"
        said = [f"{heading(row.to_frame().T)}: {name} is {amount(row, '')}."]
        if len(rows) > 1:
            said.append(
                f"Of the {len(rows)} means under {row.condition}, none is further from zero."
            )
        if row.low < row.high:
            if row.low <= 0 <= row.high:
                said.append("Its interval spans zero.")
            elif not survives_choice(row, len(rows)):
                said.append("Among so many means, that can be chance.")
        said += unranked(row, rows, rows["mean"].abs()) + unequal(row, rows)
        sentences.append(" ".join(said))
    return sentences


def leading(rows: pd.DataFrame, sizes: pd.Series) -> pd.Series:
    """The row with the largest size. One that is below its rounding leads only if all are."""
    is_clear = ~is_below(rows)
    return rows.loc[(sizes[is_clear] if is_clear.any() else sizes).idxmax()]


def unranked(row: pd.Series, rows: pd.DataFrame, sizes: pd.Series) -> list[str]:
    """A warning, if rounding could have put another of the rows ahead of the leading one."""
    if ROUNDING not in rows:
        return []
    reach = rows[ROUNDING].clip(lower=row[ROUNDING])
    is_close = (sizes[row.name] - sizes < reach).drop(row.name)
    if not is_close.any():
        return []
    return [f"Rounding could put {is_close.sum()} of the other means ahead of this one."]


def unequal(row: pd.Series, rows: pd.DataFrame) -> list[str]:
    """A warning, if a row was ranked among `rows` whose n is not its own."""
    counts = rows["n"][rows["n"] != row["n"]]
    if counts.empty:
        return []
    return [
        f"This mean has n = {row['n']} and others have n = {stats.count_range(counts)}, so their "
        "order may come from the different questions."
    ]


def shares(summary: pd.DataFrame, column: str, wording: str) -> list[str]:
    """Several means in percent. The fields of `wording` are values of `column`."""
    names = {field for _, field, _, _ in Formatter().parse(wording) if field}
    wanted = summary[summary[column].isin(names)] if len(summary) else summary
    parts = of_one_group(wanted) if column == "condition" else under_one_condition(wanted)
    sentences = []
    for rows in parts:
        if sorted(rows[column]) == sorted(names):
            values = {row[column]: amount(row, "%") for row in rows.iloc}
            sentences.append(f"{heading(rows)}: {filled(wording, values)}.")
    return sentences


def halves(summary: pd.DataFrame) -> list[str]:
    """How far the neurons that each half of the questions selects are the same ones."""
    rows = summary.dropna(subset="jaccard").sort_values("kind", ascending=False)
    if rows.empty:
        return []
    counts = " and ".join(
        f"{row.in_both} of {row.half_a + row.half_b - row.in_both} {row.kind}" for row in rows.iloc
    )
    text = f"Of the neurons that either half of the questions selects alone, both select {counts}."
    if unstable := " and ".join(rows.kind[rows.jaccard < 0.5]):
        text += f" So most of those {unstable} neurons depend on which questions are used."
    return [text]


def sample_size(n: int) -> str:
    """For a sentence that is not about a mean: "n = 8, too few for a conclusion"."""
    return f"n = {n}, {TOO_FEW}" if n < FEW_QUESTIONS else f"n = {n}"


def of_one_group(summary: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """The printed rows of one group, or of each part into which --by has split it. That is the
    questions, unless there are none, or they are too few for an interval and the facts are not."""
    rows = stats.printable(summary).dropna(subset="mean") if len(summary) else summary
    if rows.empty:
        return
    rows = rows.reset_index(drop=True).astype({"group": object})
    whole = rows["group"].map(groups.unsplit)

    def merit(group: str) -> tuple[bool, bool, int]:
        n = rows["n"][whole == group].max()
        return n >= FEW_QUESTIONS, group.startswith("questions"), n

    rows = rows[whole == max(whole.unique(), key=merit)]
    for group in sorted(rows["group"].unique(), key=groups.sort_key):
        yield rows[rows["group"] == group]


def under_one_condition(summary: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Those rows under the first condition with a passage, usually gold, or else closed book."""
    for rows in of_one_group(summary):
        names = stats.ordered_conditions(rows["condition"])
        yield rows[rows["condition"] == min(names, key=lambda name: name == "closed_book")]


def heading(rows: pd.DataFrame) -> str:
    """What a sentence is about, as in "Questions, gold (n = 22)"."""
    group = rows["group"].iloc[0]
    notes = [f"n = {stats.count_range(rows['n'])}"]
    if rows["low"].isna().any():
        is_small = rows["n"].min() < FEW_QUESTIONS
        notes[0] += f", {TOO_FEW}" if is_small else f", with one data set {TOO_FEW}"
    conditions = rows["condition"].unique()
    notes += [n for n in stats.caveats(rows) if len(conditions) > 1 or "conditions" not in n]
    is_named = len(conditions) > 1 or groups.unsplit(group).endswith(f", {conditions[0]}")
    about = group if is_named else f"{group}, {conditions[0]}"
    return f"{about[0].upper()}{about[1:]} ({'; '.join(notes)})"


def amount(row: pd.Series, unit: str, sign: int = 1) -> str:
    """A mean with its unit and interval. The units "%" and "points" multiply it by 100."""
    factor = sign * (100 if unit in ("%", "points") else 1)
    suffix = unit if unit in ("", "%") else f" {unit}"
    if is_below(row):
        return f"less than the rounding of {abs(factor) * row[ROUNDING]:.2g}{suffix}"
    mean, *ends = (factor * row[name] + 0.0 for name in ("mean", "low", "high"))  # never -0.0
    text = f"{mean:.3g}{suffix}"
    # If all questions have the same value, resampling them says nothing about other questions.
    has_width = row.high - row.low > NO_WIDTH * abs(row["mean"])
    return f"{text} [{min(ends):.3g}, {max(ends):.3g}]" if has_width else text


def filled(wording: str, fields: dict[str, Any]) -> str:
    try:
        return wording.format(**fields)
    except KeyError as field:
        raise UserError(
            f"The sentence {wording!r} has the field {field}, which its summary lacks. Choose from "
            f"{', '.join(fields)}."
        ) from None


def directed(wording: str, row: pd.Series, unit: str, verbs: tuple[str, str]) -> str:
    """The wording with the row's columns, and with the fields `changes` and `by`."""
    neither = f"neither {verbs[0]} nor {verbs[1]}"
    if is_below(row):
        by = f"by {amount(row, unit).replace('less', 'more', 1)}"
        return filled(wording, {**row, "changes": neither, "by": by})
    if row["mean"] == 0:
        return filled(wording.replace(" {by}", ""), {**row, "changes": neither})
    sign = 1 if row["mean"] > 0 else -1
    fields = {"changes": verbs[sign < 0], "by": f"by {amount(row, unit, sign)}"}
    return filled(wording, {**row, **fields})


def survives_choice(row: pd.Series, count: int) -> bool:
    """Whether the largest of `count` means stays clear of zero when its interval is widened by
    Bonferroni's rule. Among many means with no effect, one interval often misses zero."""
    widening = NormalDist().inv_cdf(1 - 0.025 / count) / NormalDist().inv_cdf(0.975)
    reach = row["mean"] - row.low if row["mean"] > 0 else row.high - row["mean"]
    return bool(abs(row["mean"]) > widening * reach)
