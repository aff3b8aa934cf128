"""The table of claims of one run: each verdict, its figures, and what would fill a gap."""

from __future__ import annotations

import shlex
from collections import Counter
from copy import copy
from dataclasses import dataclass
from typing import Any

import pandas as pd

from knowstream.model.identity import label_of
from knowstream.results import stats
from knowstream.results.rounding import ROUNDING
from knowstream.results.stats import SMALLEST_SET
from knowstream.run.copies import untrained_of
from knowstream.run.derived import read_summary
from knowstream.run.folder import Run
from knowstream.run.neurons import FEW_QUESTIONS
from knowstream.tools import recorded
from knowstream.tools.report import qualifiers
from knowstream.tools.report.evidence import BY_KEY, EDITED, Evidence, Test, verdict
from knowstream.tools.report.paper_claims import CLAIMS, PAPERS_SIZES, THESES, Claim, tracing_of
from knowstream.tools.report.step_state import StepState

LISTED = 8  # if a claim has more tests than this, only those that decide it are written out
WITHIN_ROUNDING = "within the rounding"
RESULT = ["mean", "low", "high", "n", "verdict"]
TESTS = ["run", "claim", "test", "claimed", "dataset", *RESULT]


def command(run: Run, *steps: str) -> str:
    folder = shlex.quote(run.path.resolve().name)
    return " && ".join(f"knowstream {step} --run {folder}" for step in steps)


def new_run(run: Run, facts: bool) -> str:
    """The command for a second run, with the kind of cases that this one lacks."""
    dataset, suffix = ("knowns", "facts") if facts else ("FILE", "questions")
    folder = shlex.quote(f"{run.path.resolve().name}-{suffix}")
    model = shlex.quote(label_of(run.info["model"]))
    return f"knowstream all --run {folder} --model {model} --dataset {dataset} --limit 300"


def remedy(run: Run, facts: bool, *steps: str) -> str:
    """The command for these steps: on this run if it has suitable cases, or else on a new one."""
    held = any(c.kind == "fact" or c.subject if facts else c.kind == "question" for c in run.cases)
    return command(run, *steps) if held else new_run(run, facts)


def caveats(
    evidence: Evidence, name: str, claim: Claim, results: list[dict[str, Any]]
) -> list[str]:
    """Notes on a claim's data: cases left out, small data sets and unfinished steps."""
    notes = []
    steps = [step.replace("-", "_") for step in claim.steps]
    if name.startswith("W"):
        cases = [c for c in evidence.run.cases if c.condition in claim.conditions]
        bare = Counter(
            c.condition for c in cases if c.kind == "question" and c.key in evidence.bare
        )
        if bare and steps[0] in BY_KEY:
            counts = ", ".join(f"{count} {condition}" for condition, count in bare.items())
            notes.append(f"keys that are only an article are left out ({counts} in the run)")
        if most := max((len(case.passages) for case in cases), default=0):
            notes.append(f"prompts hold up to {most} passages, and gold positions are averaged")
    elif contexts := evidence.run.info.get("contexts"):
        notes.append(f"built with --contexts {' '.join(contexts.values())}")
    decisive = [row for row in results if row["claimed"]]
    small = {row["dataset"] for row in decisive if row["n"] < SMALLEST_SET} - {stats.AVERAGE}
    if small and any(row["dataset"] == stats.AVERAGE for row in decisive):
        notes.append(
            f"a data set counts from {SMALLEST_SET} questions: not {', '.join(sorted(small))}"
        )
    for step in steps:
        if StepState.of(evidence.run, step).is_behind:
            notes.append(f"{step} has not finished on all cases")
    return notes


def gap(run: Run, name: str, claim: Claim) -> tuple[str, str]:
    """Which cases the run lacks for a claim, if any, and the command that measures the claim."""
    facts = name.startswith("G")
    held = {
        case.condition for case in run.cases if (case.known if facts else case.kind == "question")
    }
    if lacking := [condition for condition in claim.conditions if condition not in held]:
        kind = "known facts" if facts else "questions"
        under = f" under {lacking[0]}" if held else ""
        return f"the run has no {kind}{under}", new_run(run, facts)
    stopped = [s for s in claim.commands if StepState.of(run, s.replace("-", "_")).unfinished]
    if stopped:
        lines = [recorded.command_line(run, step.replace("-", "_")) for step in stopped]
        return "", recorded.without_paths(" && ".join(lines), run)
    return "", command(run, *claim.commands)


def has_saliency(evidence: Evidence) -> bool:
    return bool(evidence.chunks("saliency", group="questions", bare=False))


def in_words(results: list[dict[str, Any]], outcome: str) -> list[str]:
    lines = []
    if sum(bool(row["claimed"]) for row in results) > LISTED:
        counts = pd.Series([row["verdict"] for row in results]).value_counts()
        lines = [f"{len(results)} tests: " + ", ".join(f"{n} {name}" for name, n in counts.items())]
        results = [row for row in results if row["verdict"] == outcome][:3]
    for row in results:
        claimed = f" (claimed {row['claimed']})" if row["claimed"] else ""
        shown = row if row["is_large"] and row["n"] >= FEW_QUESTIONS else row | {"low": None}
        lines.append(f"{row['test']}: {stats.interval(pd.Series(shown))}{claimed}")
    return lines


@dataclass
class Finding:
    """One claim on one run's evidence."""

    tests: list[Test]
    rows: list[dict[str, Any]]  # one per test and data set
    results: list[dict[str, Any]]  # each test's last row, which decides
    verdict: str
    is_whole: bool  # whether every test is measured
    is_void: bool  # whether it cannot be decided, whatever its intervals
    notes: list[str]
    edited: set[str]  # the fingerprints of the edited scripts that have measured its rows

    @property
    def deciding(self) -> list[Test]:
        """The tests that have a claimed range. The others are only shown for comparison."""
        return [test for test in self.tests if test.between]

    def in_words(self) -> str:
        return "; ".join(in_words(self.results, self.verdict))


def examine(evidence: Evidence, name: str) -> Finding:
    evidence.notes = []
    evidence.void = False
    evidence.edited = set()
    evidence.twinned = set()
    tests = CLAIMS[name].tests(evidence)
    if evidence.twinned:
        jittered = copy(evidence)
        jittered.is_jittered, jittered.notes = True, []
        for test, twin in zip(tests, CLAIMS[name].tests(jittered), strict=True):
            test.take_rounding_from(twin, evidence.twinned)
    each = [(test, test.results()) for test in tests]
    if any(rows and test.is_within_rounding(rows[-1]["mean"]) for test, rows in each):
        evidence.notes.append(f"a test is {WITHIN_ROUNDING} of {evidence.run.info['precision']}")
    parts = [rows[-1]["verdict"] if rows else "not run" for test, rows in each if test.between]
    return Finding(
        [test for test, _ in each],
        [row for _, rows in each for row in rows],
        [rows[-1] for _, rows in each if rows],
        "undecided" if evidence.void else verdict(parts),
        "not run" not in parts,
        evidence.void,
        list(dict.fromkeys(evidence.notes)),
        evidence.edited,
    )


def untrained_evidence(run: Run) -> Evidence | None:
    control = untrained_of(run)
    return Evidence(control, tracing=tracing_of(run)) if control else None


def questions_in(results: list[dict[str, Any]]) -> str:
    counts = pd.Series([row["n"] for row in results if row["claimed"]])
    return stats.count_range(counts) if len(counts) else ""


def robustness_of(run: Run) -> dict[tuple[str, str], dict[str, str]]:
    """What `knowstream robustness` has found, by each claim and the numbers that it had then."""
    if "robustness.csv" not in run.info.get("derived", []):
        return {}
    rows = read_summary(run, "robustness.csv", numbers=False).to_dict("records")
    return {(r["claim"], r["ours"]): {c: r[c] for c in ("robustness", "choices")} for r in rows}


def judge(run: Run) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Two tables: one with a row per claim, and one with a row per test and data set."""
    evidence = Evidence(run)
    random_weights = untrained_evidence(run)
    robust = robustness_of(run)
    tried = {name for name, _ in robust}
    claims = []
    tests = []
    for name, claim in CLAIMS.items():
        finding = examine(evidence, name)
        results, notes, outcome = finding.results, finding.notes, finding.verdict
        lack, fill = ("", "") if finding.is_whole or finding.is_void else gap(run, name, claim)
        if any(row["claimed"] and row["n"] < FEW_QUESTIONS for row in results):
            notes.append(f"a test needs {FEW_QUESTIONS} questions")
        if fill and not lack and "saliency" in claim.commands and has_saliency(evidence):
            lack = "needs saliency by gradients"
        if finding.edited:
            notes.append(EDITED)
        if name.startswith("G") and evidence.opening:
            notes.append(f"left out: {len(evidence.opening)} facts whose subject opens a prompt")
        if results:
            notes += caveats(evidence, name, claim, finding.rows)
        row = (
            {"run": run.label, "model": run.model, "claim": name, "words": claim.words}
            | {"paper": claim.paper, "ours": finding.in_words()}
            | {"n": questions_in(results), "verdict": outcome}
            | {"note": ". ".join(filter(None, [lack, *notes])), "command": fill}
            | {"thesis": THESES[name], **qualifiers.size(results, PAPERS_SIZES.get(name, {}))}
            | dict.fromkeys(["questions_needed", "untrained", "untrained_n", "untrained_too"], "")
            | {"robustness": "out of date" if name in tried else "", "choices": ""}
            | robust.get((name, finding.in_words()), {})
        )
        is_rounded_away = any(WITHIN_ROUNDING in note for note in notes)
        if outcome == "undecided" and not (finding.is_void or is_rounded_away):
            row["questions_needed"] = qualifiers.questions_needed(results, finding.is_whole)
        beside = {}
        untrained = examine(random_weights, name) if random_weights else None
        if untrained and untrained.results and untrained.edited != finding.edited:
            row |= {"untrained": "other code"}
        elif untrained:
            row |= {"untrained": untrained.verdict, "untrained_n": questions_in(untrained.results)}
            row["untrained_too"] = qualifiers.untrained_too(outcome, results, untrained.results)
            beside = {(r["test"], r["dataset"]): r for r in untrained.rows}
        claims.append(row)
        for test in finding.rows:
            twin = beside.get((test["test"], test["dataset"]), {})
            tests.append({"claim": name, **test} | {f"untrained_{c}": twin.get(c) for c in RESULT})
    columns = TESTS + [f"untrained_{column}" for column in RESULT if random_weights]
    if any(ROUNDING in test for test in tests):
        columns.append(ROUNDING)
    table = pd.DataFrame(tests).assign(run=run.label).reindex(columns=columns)
    return pd.DataFrame(claims), table
