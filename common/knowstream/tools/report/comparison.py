"""Several runs' curves on relative depth, and their differences, paired by question."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from knowstream.cases.case import KEY_COLUMNS
from knowstream.errors import warn
from knowstream.results import charts, stats
from knowstream.run.folder import Run
from knowstream.tools.report.claim_table import examine
from knowstream.tools.report.columns import FLOWS
from knowstream.tools.report.evidence import EDITED, FACTS, Evidence
from knowstream.tools.report.paper_claims import CLAIMS, knockouts, traced_subjects

QUESTION = ["dataset", "id"]
BOTH = ("closed_book", "gold")


def shared_cases(runs: list[Run]) -> set[tuple[str, str, str]]:
    """The keys of the cases that have the same question and passage in every run."""
    each = [{(case.key, case.question, case.passage) for case in run.cases} for run in runs]
    return {key for key, *_ in set.intersection(*each)}


def sharing(runs: list[Run]) -> list[str]:
    """In sentences: whether the runs have the same cases, and how those still differ."""
    shared, sizes = shared_cases(runs), [len(run.cases) for run in runs]
    counts = ", ".join(map(str, sizes))
    advice = f"For the same cases, build with `build-passages --cases-from {runs[0].label}`."
    if not shared:
        outcome = ", so nothing is paired" if len(runs) == 2 else ". Two of them may share some"
        return [f"The runs share none of their cases ({counts}){outcome}.", advice]
    said = [f"The runs share all of their {len(shared)} cases: the same questions and passages."]
    if max(sizes) > len(shared):
        said = [f"The runs share {len(shared)} of their cases ({counts}). Only those are paired."]
        if len(runs) > 2:
            said = [f"All runs share {len(shared)} cases ({counts}). Two of them may share more."]
        said += [advice] * (min(sizes) > len(shared))
    for field, name in (("prompt", "prompt"), ("external_answer", "key")):
        each = [{(c.key, getattr(c, field)) for c in run.cases if c.key in shared} for run in runs]
        if unlike := len(shared) - len(set.intersection(*each)):
            said.append(f"The {name} differs in {unlike} of them.")
    if len({run.info["precision"] for run in runs}) > 1:
        said.append("The runs differ in their precision.")
    return said


def per_edge(table: str, **where: Any) -> Callable[[Evidence], pd.DataFrame]:
    """A sum over heads and token pairs grows with their number, which differs between models."""

    def rows(evidence: Evidence) -> pd.DataFrame:
        rows = evidence.rows(table, condition=("gold", "fake"), flow=(*FLOWS,), **where)
        return rows.assign(value=rows.value / rows.edges, panel=rows.flow) if len(rows) else rows

    return rows


def lens(evidence: Evidence) -> pd.DataFrame:
    rows = evidence.rows("logit_lens", condition=("gold", "fake"), component="residual")
    return rows.assign(value=rows.logprob, panel=rows.target) if len(rows) else rows


def contribution(evidence: Evidence) -> pd.DataFrame:
    rows = evidence.rows("attention_contribution", FACTS, condition=BOTH, source=("subject", "key"))
    return rows.assign(panel=rows.source) if len(rows) else rows


def knockout(evidence: Evidence) -> pd.DataFrame:
    rows = pd.concat(
        [knockouts(evidence, FACTS, e, "window 9") for e in ("subject>last", "key>last")]
    )
    return (
        rows[rows.condition.isin(BOTH)].eval("value = -share\npanel = edge") if len(rows) else rows
    )


def tracing(evidence: Evidence) -> pd.DataFrame:
    if (rows := traced_subjects(evidence, role=("last_subject", "last"), condition=BOTH)).empty:
        return rows
    return rows.assign(value=rows.p_restored - rows.p_corrupt, panel=rows.role)


class Measure(NamedTuple):
    title: str
    y_title: str
    rows: Callable[[Evidence], pd.DataFrame]  # with `value` and `panel`
    by_head: bool = False  # whether the value is a sum over heads
    caveat: str = ""


MEASURES = {
    "attention_flow": Measure(
        "Attention flow", "Mean per token pair", per_edge("attention_flow"), True
    ),
    "saliency": Measure(
        "Saliency", "Mean per token pair", per_edge("saliency", method="gradient"), True
    ),
    "logit_lens": Measure("The logit lens on the residual stream", "Log-probability", lens),
    "contribution": Measure(
        "Attention contribution to the last token",
        "L2 norm per token",
        contribution,
        caveat="a norm has each model's scale, so compare shapes",
    ),
    "knockout": Measure(
        "Attention knockout in windows of 9 layers",
        "Relative change of p",
        knockout,
        caveat="a window covers more of a shallower model",
    ),
    "causal_tracing": Measure("Causal tracing of the residual stream", "AIE", tracing),
}


def depths(layers: int) -> np.ndarray:
    """Each layer's middle, as a share of the depth."""
    return (np.arange(layers) + 0.5) / layers


def by_depth(rows: pd.DataFrame, layers: int, first: int) -> pd.DataFrame:
    """A column for the depth of each layer from `first` on, and a row for each question that was
    measured in all of them."""
    wide = rows.pivot_table("value", QUESTION, "layer", observed=True)
    wide = wide.reindex(columns=range(first, layers)).dropna()
    return wide.set_axis(depths(layers)[first:], axis=1)


def all_and_shared(
    rows: pd.DataFrame, run: Run, shared: set[tuple[str, str, str]]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    keys, layers = pd.MultiIndex.from_frame(rows[KEY_COLUMNS]), run.info["layers"]
    same = rows[keys.isin([*shared])] if shared else rows[:0]
    first = int(rows.layer.min())  # The lens has no rows for layers that it cannot read.
    return by_depth(rows, layers, first), by_depth(same, layers, first)


def summary(wide: pd.DataFrame, **labels: str) -> pd.DataFrame:
    rows = wide.rename_axis(columns="depth").stack().rename("value")
    return stats.summarise(rows.reset_index().assign(**labels), ["panel", "run", "depth"])


def on_depths(wide: pd.DataFrame, places: np.ndarray) -> pd.DataFrame:
    """Each question's curve at other depths, by straight lines between its layers."""
    weights = [np.interp(places, wide.columns, layer) for layer in np.eye(wide.shape[1])]
    return wide @ pd.DataFrame(weights, wide.columns, places)


def minus(wide: pd.DataFrame, first: pd.DataFrame, places: np.ndarray) -> pd.DataFrame:
    """The difference of two runs' curves, at those of the `places` that both reach."""
    places = places[places >= max(wide.columns[0], first.columns[0])]
    return on_depths(wide, places) - on_depths(first, places)


def curves(measure: Measure, runs: dict[str, Run]) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """Summaries of each run's curves and of their differences from the first's, and notes."""
    notes = [measure.caveat] * bool(measure.caveat)
    knows_heads = all("heads" in run.info for run in runs.values())
    if measure.by_head:
        notes.append("mean over heads" if knows_heads else "summed over heads, which may differ")
    cells: dict[tuple[str, str, str], dict[str, pd.DataFrame]] = {}
    codes = []  # the edited code behind each run's rows, which is none for the released scripts
    for name, run in runs.items():
        rows = measure.rows(evidence := Evidence(run))
        notes += [f"{name}: {note}" for note in evidence.notes]
        if rows.empty:
            continue
        codes.append(evidence.edited)
        if evidence.edited != codes[0]:
            warn(f"{measure.title}: {name} was measured by other code, so it is left out.")
            notes.append(f"{name} is left out: other code")
            continue
        if evidence.edited:
            notes.append(EDITED)
        if measure.by_head and knows_heads:
            rows = rows.assign(value=rows.value / run.info["heads"])
        for cell, part in rows.groupby(["group", "condition", "panel"], observed=True):
            cells.setdefault(cell, {})[name] = part
    means, differences, first = [], [], next(iter(runs))
    coarsest = depths(min(run.info["layers"] for run in runs.values()))
    for (group, condition, panel), parts in cells.items():
        if len(parts) < 2:
            continue
        shared = shared_cases([runs[name] for name in parts])
        of_run = {name: all_and_shared(part, runs[name], shared) for name, part in parts.items()}
        labels = {"group": group, "condition": condition, "panel": panel}
        ids = set.intersection(*({*same.index} for _, same in of_run.values()))
        is_paired = 2 * len(ids) >= min(len(every) for every, _ in of_run.values()) and ids
        if not is_paired:
            notes.append("the runs differ in their questions or passages")
        paired = {name: same[same.index.isin(ids)] for name, (_, same) in of_run.items() if ids}
        for name, (every, _) in of_run.items():
            drawn = paired[name] if is_paired else every
            means.append(summary(drawn, run=name, **labels))
            if ids and first in paired and name != first:
                change = minus(paired[name], paired[first], coarsest)
                if not change.empty:
                    differences.append(summary(change, run=name, **labels).assign(minus=first))
    tables = (
        pd.concat(t, ignore_index=True) if t else pd.DataFrame() for t in (means, differences)
    )
    return next(tables), next(tables), [*dict.fromkeys(notes)]


def figure(table: pd.DataFrame, measure: Measure, names: list[str]) -> Any:
    """A panel for each condition and part of the measure. Each run has one colour throughout."""
    shown = stats.printable(table)
    titles = {flow: f"{flow}: {'>'.join(edge)}" for flow, edge in FLOWS.items()}
    titles |= {panel: panel for panel in sorted({*shown.panel} - {*FLOWS})}
    parts = charts.panels(shown, condition=None, panel=[*titles])
    panels = {f"{titles[panel]}, {condition}": part for (condition, panel), part in parts}
    shade = charts.colour(pd.DataFrame({"run": names}), "run")
    shade = shade.legend(symbolType="square", values=[n for n in names if n in {*shown.run}])
    layout = {"columns": shown.panel.nunique(), "same_y": not measure.by_head}
    y_title = f"{measure.y_title}, difference" if "minus" in table else measure.y_title
    return charts.curves(panels, y_title, None, colour_by=shade, **layout)


def claims(runs: dict[str, Run]) -> pd.DataFrame:
    """Each run's deciding tests, and their paired differences from the first run's."""
    evidence, rows = {name: Evidence(run) for name, run in runs.items()}, []
    first, *others = runs
    pairs = {}
    for name in others:
        shared = shared_cases(both := [runs[first], runs[name]])
        pairs[name] = [Evidence(run, only=shared) for run in both]
    for claim, about in CLAIMS.items():
        findings = {name: examine(evidence[name], claim) for name in runs}
        for name, finding in findings.items():
            pair = pairs.get(name, ()) if finding.edited == findings[first].edited else ()
            sides = [{t.name: t for t in about.tests(side)} for side in pair]
            base, tests = sides or ({}, {})
            if finding.is_void and not finding.results:
                rows.append({"claim": claim, "run": name, "claim_verdict": finding.verdict})
            for result in (result for result in finding.results if result["claimed"]):
                row = {"claim": claim, "run": name, "claim_verdict": finding.verdict, **result}
                if finding.edited:
                    row["claim_verdict"] += " (edited script)"
                if test := tests.get(result["test"]):
                    row |= base[test.name].change_to(test)
                rows.append(row)
    return pd.DataFrame(rows).drop(columns="is_large", errors="ignore")
