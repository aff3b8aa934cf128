"""A claim for the page: the tally of its tests, and figures made of those tests' own rows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import altair as alt
import pandas as pd

from knowstream.results import charts, stats
from knowstream.run.neurons import FEW_QUESTIONS
from knowstream.tools.report import embedding
from knowstream.tools.report.evidence import EDITED, UNFINISHED, claimed_range, has_interval

VERDICTS = ("holds", "fails", "undecided", "not run")


def tally(verdicts: Iterable[str]) -> dict[str, int]:
    counts = Counter(verdicts)
    return {verdict: counts[verdict] for verdict in VERDICTS if counts[verdict]}


@cache
def chart_of(claimed: str, count: int) -> Any:
    """The chart for so many tests that claim this range."""
    # Each test's name stands above its interval, where a narrow screen has room for it.
    above: Any = {"labelAlign": "left", "labelPadding": -4, "labelOffset": -11, "labelLimit": 0}
    axis = alt.Axis(title=None, ticks=False, domain=False, zindex=1, labelFontSize=11, **above)
    y = alt.Y("test:N", sort=None, axis=axis, scale=alt.Scale(type="band", paddingOuter=0.15))
    x_title = f"Value. Shaded: claimed {claimed}"
    chart = charts.verdicts(alt.Undefined, y, x_title, "", claimed_range(claimed))
    return chart.properties(height=34 * count)


def figures(deciding: pd.DataFrame) -> list[embedding.Figure]:
    """A figure for each measure, since tests of different measures cannot share an axis."""
    measures = deciding.test.map(lambda name: re.split(r" in stage|, ", name)[0])
    drawn = []
    for (measure, claimed), rows in deciding.groupby([measures, "claimed"], sort=False):
        columns = rows[["test", "dataset", "mean", "low", "high", "n", "verdict"]].to_dict("list")
        for name in ("mean", "low", "high"):
            columns[name] = embedding.rounded(columns[name])
        note = f"{', '.join(rows.dataset.unique())}; n = {stats.count_range(rows.n)}"
        figure = embedding.figure(chart_of(claimed, len(rows)), [columns], measure, note)
        drawn.append(figure | {"claimed": claimed})
    return drawn


def printable(tests: pd.DataFrame) -> pd.DataFrame:
    """The tests, with no interval where there are too few questions for one."""
    tests = tests.reset_index(drop=True)
    for _, rows in tests.groupby(["claim", "test"]):
        too_few = [not enough for enough in has_interval(rows.to_dict("records"))]
        tests.loc[rows.index[too_few], ["low", "high"]] = float("nan")
    return tests


def remarks(claim: dict[str, Any]) -> str:
    """What qualifies a verdict, in a few words. `claim` is a row of claims.csv."""
    said = [claim["robustness"]]
    if claim["robustness"] in ("undecided", "out of date", "not tried"):
        said = [f"robustness {claim['robustness']}"]
    if EDITED in claim["note"]:
        said.append(EDITED)
    if UNFINISHED in claim["note"]:
        said.append("an experiment is unfinished")
    if claim["untrained_too"]:
        said.append(f"untrained too in {claim['untrained_too']}")
    elif claim["untrained"] and claim["verdict"] != "not run":
        n = claim["untrained_n"]
        said.append(f"untrained: {claim['untrained']}" + (f" (n = {n})" if n else ""))
    if claim["size"].endswith("paper's"):
        said.append(f"size {claim['size']}")
    if needed := claim["questions_needed"]:
        about = "about " if needed.isdigit() else ""
        said.append(f"{about}{needed} questions in all would decide")
    return "; ".join(filter(None, said))


def untrained_cell(test: pd.Series) -> str:
    """The same test with random weights."""
    row = test.filter(like="untrained_").rename(lambda name: name.removeprefix("untrained_"))
    if pd.isna(row["n"]):
        return "no value"
    if row["n"] < FEW_QUESTIONS or pd.isna(test["low"]):
        row["low"] = None
    text = f"{stats.interval(row)}, n = {row['n']:.0f}"
    return f"{text}: {row['verdict']}" if row["verdict"] else text


def with_evidence(claims: pd.DataFrame, tests: pd.DataFrame) -> list[dict[str, Any]]:
    """The rows of `claims`, each with its tests. Both tables come from `claim_table.judge`."""
    described = claims.to_dict("records")
    tests = printable(tests)
    for claim in described:
        rows = tests[tests.claim == claim["claim"]]
        # A test's last row decides: the average of the data sets, or the only one.
        deciding = rows[rows.claimed != ""].drop_duplicates("test", keep="last")
        claim["tally"] = tally(deciding.verdict)
        claim["figures"] = figures(deciding)
        claim["remarks"] = remarks(claim)
        claim["texts"] = [claim[name] for name in ("words", "thesis", "paper", "note")]
        claim["texts"] += list(rows.test)
        claim["tests"] = []
        for _, row in rows.iterrows():
            cells = [row.test, row.dataset, stats.interval(row), row.n, row.claimed, row.verdict]
            if claim["untrained"]:
                cells.append(untrained_cell(row))
            claim["tests"].append(cells)
    return described


def side_by_side(
    claims: Sequence[pd.DataFrame], tests: Sequence[pd.DataFrame]
) -> list[list[dict[str, Any]]]:
    """Given each run's two tables, every claim with its evidence in each run."""
    by_claim = [list(row) for row in zip(*map(with_evidence, claims, tests), strict=True)]
    for row in by_claim:
        drawn = [figure for claim in row for figure in claim["figures"]]
        for figure in drawn:
            alike = [other for other in drawn if other["title"] == figure["title"]]
            bounds = [bound for other in alike for bound in claimed_range(other["claimed"])]
            embedding.share_scale(alike, *bounds)
    return by_claim
