"""A claim for the page: the tally of its tests, and figures made of those tests' own rows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import pandas as pd

from knowstream.report import chart_data, chart_templates
from knowstream.report.evidence import claimed_range, has_interval
from knowstream.results import stats
from knowstream.run.neurons import FEW_QUESTIONS

VERDICTS = ("holds", "fails", "undecided", "not run")


def tally(verdicts: Iterable[str]) -> dict[str, int]:
    counts = Counter(verdicts)
    return {verdict: counts[verdict] for verdict in VERDICTS if counts[verdict]}


def figures(deciding: pd.DataFrame) -> list[chart_data.Chart]:
    """A chart for each measure, since tests of different measures cannot share an axis."""
    measures = deciding.test.map(lambda name: re.split(r" in stage|, ", name)[0])
    drawn = []
    for (measure, claimed), rows in deciding.groupby([measures, "claimed"], sort=False):
        places, verdicts = rows.test.tolist(), rows.set_index(["test", "dataset"]).verdict
        series = chart_data.on_places(rows, "test", places, "dataset")
        for dataset, columns in series:
            columns["verdict"] = [verdicts.get((test, dataset)) for test in places]
        x_title = (
            f"Value{' and 95% interval' * bool(rows.low.notna().any())}. Shaded: claimed {claimed}"
        )
        kind = chart_templates.tests(*claimed_range(claimed))
        template = chart_templates.template(kind, x_title, height=75 + 34 * len(places))
        note = f"{', '.join(rows.dataset.unique())}; n = {stats.count_range(rows.n)}"
        chart = {"template": template, "places": places, "series": series}
        drawn.append(chart | {"title": measure, "note": note})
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
    if claim["untrained_too"]:
        said.append(f"untrained too in {claim['untrained_too']}")
    elif claim["untrained"] and claim["verdict"] != "not run":
        n = claim["untrained_n"]
        said.append(f"untrained: {claim['untrained']}" + f" (n = {n})" * bool(n))
    said += [f"size {claim['size']}"] * claim["size"].endswith("paper's")
    if needed := claim["questions_needed"]:
        said.append(f"{'about ' * needed.isdigit()}{needed} questions in all would decide")
    return "; ".join(filter(None, said))


def untrained_cell(test: pd.Series) -> str:
    """The same test with random weights."""
    row = test.filter(like="untrained_").rename(lambda name: name.removeprefix("untrained_"))
    if pd.isna(row["n"]):
        return "not run"
    if row["n"] < FEW_QUESTIONS or pd.isna(test["low"]):
        row["low"] = None
    return f"{stats.interval(row)}, n = {row['n']:.0f}{row['verdict'] and ': '}{row['verdict']}"


def with_evidence(claims: pd.DataFrame, tests: pd.DataFrame) -> list[dict[str, Any]]:
    """The rows of `claims`, each with its tests. Both tables come from `claim_table.judge`."""
    described, tests = claims.to_dict("records"), printable(tests)
    for claim in described:
        rows = tests[tests.claim == claim["claim"]]
        # A test's last row decides: the average of the data sets, or the only one.
        deciding = rows[rows.claimed != ""].drop_duplicates("test", keep="last")
        claim["tally"], claim["figures"] = tally(deciding.verdict), figures(deciding)
        claim["remarks"] = remarks(claim)
        claim["texts"] = [
            claim["words"],
            claim["thesis"],
            claim["paper"],
            claim["note"],
            *rows.test,
        ]
        claim["tests"] = [
            [row.test, row.dataset, stats.interval(row), row.n, row.claimed, row.verdict]
            + ([untrained_cell(row)] if claim["untrained"] else [])
            for _, row in rows.iterrows()
        ]
    return described
