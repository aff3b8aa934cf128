"""A claim's tests under other choices: whether its verdict depends on one, and the figure."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import altair as alt
import pandas as pd

from knowstream.results import charts
from knowstream.tools.report.claim_table import Finding, examine
from knowstream.tools.report.evidence import Evidence, claimed_range, has_interval, verdict
from knowstream.tools.report.qualifiers import DECIDED

AS_RUN, UNTRAINED = "as run", "(untrained)"


@dataclass
class Alternative:
    name: str  # such as no-examples
    kind: str  # such as prompt
    evidence: dict[str, Evidence | None]  # for each claim that it changes; None if not measured


def differing(verdicts: dict[str, tuple[str, str]]) -> list[str]:
    """Given each test's two verdicts, the tests through which the claim's verdict differs.

    A claim that fails both times has the same verdict only if it is the same test that fails.
    """
    if ("fails", "fails") in verdicts.values():
        return []
    if failing := [name for name, pair in verdicts.items() if "fails" in pair]:
        return failing
    before, after = (verdict([*side]) for side in zip(*verdicts.values(), strict=True))
    return [name for name, pair in verdicts.items() if before != after and pair[0] != pair[1]]


def is_unanimous(findings: list[Finding]) -> bool:
    """Whether the claim holds in all of them, or one and the same test fails in all."""
    verdicts = {finding.verdict for finding in findings}
    failing = ({row["test"] for row in f.results if row["verdict"] == "fails"} for f in findings)
    return verdicts == {"holds"} or (verdicts == {"fails"} and bool(set.intersection(*failing)))


def moved_tests(ours: Finding, theirs: Finding) -> list[str]:
    """The tests through which a choice changes the verdict; empty if it does not.

    Both verdicts are taken on the same questions. A change to or from `undecided` counts only if
    the test's value has changed too, since a value near a bound can cross it by chance.
    """
    others = {test.name: test for test in theirs.tests}
    verdicts = {}
    changed = set()
    for test in ours.deciding:
        results = [side.results() for side in test.paired_with(others[test.name])]
        before, after, change = (rows[-1]["verdict"] if rows else "not run" for rows in results)
        verdicts[test.name] = before, after
        if change in DECIDED or {before, after} == {*DECIDED}:
            changed.add(test.name)
    moved = [name for name in differing(verdicts) if name in changed]
    return [] if ours.is_void or theirs.is_void else moved


def weakest(finding: Finding) -> str:
    """The test that lies least far on the claimed side, in widths of its interval."""

    def margin(row: dict[str, Any]) -> float:
        low, high = claimed_range(row["claimed"])
        distance = min(row["mean"] - low, high - row["mean"])
        width = row["high"] - row["low"]
        return float(distance / width if width > 0 else distance * 1e9)

    return str(min((row for row in finding.results if row["claimed"]), key=margin)["test"])


def rows_of(name: str, choice: str, finding: Finding, ours: Finding) -> list[dict[str, Any]]:
    """A row for each deciding test under one choice, with its paired change from the run's."""
    base = {test.name: test for test in ours.tests}
    rows = []
    for test in finding.deciding:
        results = test.results()
        if not results:
            continue
        row = {"claim": name, "choice": choice, "claim_verdict": finding.verdict, **results[-1]}
        row["has_interval"] = has_interval(results)[-1]
        if finding is not ours:
            row |= base[test.name].change_to(test)
        rows.append(row)
    return rows


def judge(
    names: list[str], run: Evidence, alternatives: list[Alternative], untrained: Evidence | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row per claim, and a row per claim, choice and test. `shown` marks the test to draw."""
    claims = []
    tests = []
    for name in names:
        ours = examine(run, name)
        applying = [a for a in alternatives if name in a.evidence]
        others = [(a, examine(e, name)) for a in applying if (e := a.evidence[name])]
        others = [(a, theirs) for a, theirs in others if theirs.results or theirs.is_void]
        others = [(a, theirs) for a, theirs in others if not theirs.edited]
        untried = len(applying) - len(others)
        moved = {a.name: moved_tests(ours, theirs) for a, theirs in others}
        kinds = dict.fromkeys(a.kind for a, _ in others if moved[a.name])
        if kinds:
            outcome = f"depends on {', '.join(kinds)}"
        elif not others:
            outcome = "not tried" if untried else "no choice applies"
        elif is_unanimous([ours, *(theirs for _, theirs in others)]):
            outcome = f"robust so far ({len(others)} of {len(applying)} choices tried)"
            outcome = outcome if untried else "robust"
        else:
            outcome = "undecided"
        verdicts = {a.name: theirs.verdict for a, theirs in others}
        under = "; ".join(f"{a.name}: {verdicts.get(a.name, 'not tried')}" for a in applying)
        claims.append(
            {"claim": name, "verdict": ours.verdict, "robustness": outcome, "choices": under}
            | {"ours": ours.in_words()}
        )
        findings = {AS_RUN: ours} | {a.name: theirs for a, theirs in others}
        if untrained and not (control := examine(untrained, name)).edited:
            findings[UNTRAINED] = control
        shown = next((test for tests in moved.values() for test in tests), None) or weakest(ours)
        for choice, finding in findings.items():
            rows = rows_of(name, choice, finding, ours)
            tests += [row | {"shown": row["test"] == shown} for row in rows]
    return pd.DataFrame(claims), pd.DataFrame(tests)


def figure(claims: pd.DataFrame, tests: pd.DataFrame) -> Any:
    """A panel per claim: one of its tests under each choice, coloured by the claim's verdict."""
    tests = tests.assign(**{end: tests[end].where(tests.has_interval) for end in ("low", "high")})
    panels = []
    for claim in claims.itertuples():
        rows = tests[(tests.claim == claim.claim) & tests.shown]
        test = rows.iloc[0]
        choices = rows.choice + ", n = " + rows.n.astype(str)
        rows = rows[["mean", "low", "high"]].assign(choice=choices, verdict=rows.claim_verdict)
        y = alt.Y("choice:N", title=None, sort=None)
        x_title = [*test.test.split(", "), f"claimed (shaded): {test.claimed}"]
        chart = charts.verdicts(rows, y, x_title, "The claim", claimed_range(test.claimed))
        heading = alt.Title(f"{claim.claim} {claim.verdict}", subtitle=claim.robustness)
        panels.append(chart.properties(width=170, height=17 * len(rows), title=heading))
    return alt.concat(*panels, columns=4, spacing=24)
