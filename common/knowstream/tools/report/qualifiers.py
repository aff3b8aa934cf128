"""What a verdict alone does not say: whether the size is like the paper's, how many questions
would decide it, and whether a model with random weights shows the same."""

from __future__ import annotations

import math
from typing import Any

import pandas as pd

from knowstream.results import stats
from knowstream.run.neurons import FEW_QUESTIONS
from knowstream.tools.report.evidence import Test, claimed_range, verdict

Result = dict[str, Any]  # a test's deciding row, from `Test.results`
SIZES = {"holds": "like the paper's", "fails": "unlike the paper's", "undecided": "undecided"}
DECIDED = ("holds", "fails")
# An interval just excludes a bound half of the time. For four times in five, multiply n by this.
POWER = ((1.96 + 0.84) / 1.96) ** 2
MOST = 100_000  # questions; a mean that would need more lies all but on its bound


def shows_spread(row: Result) -> bool:
    """Where all questions agree, the interval has no width and says nothing of the next one."""
    return bool(row["is_large"] and row["low"] < row["high"])


def size(results: list[Result], ranges: dict[str, tuple[float, float]]) -> dict[str, str]:
    """`ranges` has, for some tests, the values that count as like the paper's."""
    outcomes, figures = [], []
    for row in (row for row in results if row["test"] in ranges):
        test = Test("", [], between=ranges[row["test"]])
        outcomes.append(test.judge(row["low"], row["high"], row["n"] * shows_spread(row)))
        figures.append(
            f"{row['test']}: {stats.interval(pd.Series(row))} ({test.claimed} would be like it)"
        )
    outcomes += ["undecided"] * (0 < len(outcomes) < len(ranges))
    return {
        "size": SIZES[verdict(outcomes)] if outcomes else "",
        "size_figures": "; ".join(figures),
    }


def questions_for(row: Result) -> tuple[bool, float]:
    """Whether a test's mean lies in the claimed range, and the n that would show it."""
    low, high = claimed_range(row["claimed"])
    mean, needed = row["mean"], []
    for bound in filter(math.isfinite, (low, high)):
        reach = mean - row["low"] if mean > bound else row["high"] - mean
        needed.append(
            row["n"] * POWER * (reach / (mean - bound)) ** 2 if mean != bound else math.inf
        )
    is_inside = low <= mean <= high
    return is_inside, max(needed) if is_inside else needed[0 if mean < low else -1]


def questions_needed(results: list[Result], is_whole: bool) -> str:
    """About how many questions in all would decide an undecided claim, if its means stay as they
    are. One test can make it fail. To hold it needs all, so it has to be measured whole."""
    undecided = [row for row in results if row["verdict"] == "undecided"]
    if not undecided or not all(map(shows_spread, undecided)):
        return ""
    each = [questions_for(row) for row in undecided]
    failing = [n for is_inside, n in each if not is_inside]
    needed = min(failing) if failing else max(n for _, n in each)
    if not (failing or is_whole) or math.isnan(needed):
        return ""
    if needed > MOST:
        return f"over {MOST}"
    return f"{float(f'{max(needed, FEW_QUESTIONS):.2g}'):.0f}"


def untrained_too(outcome: str, ours: list[Result], untrained: list[Result]) -> str:
    """How many of the tests that give this verdict give it with random weights too."""
    deciding = {row["test"] for row in ours if row["verdict"] == outcome and outcome in DECIDED}
    shared = deciding & {row["test"] for row in untrained if row["verdict"] == outcome}
    return f"{len(shared)} of {len(deciding)} tests" if shared else ""
