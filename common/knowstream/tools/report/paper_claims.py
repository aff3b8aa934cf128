"""The papers' 16 claims, and their tests. These are fixed, and are not adjusted to results.

A stage is a quarter of the depth. docs/report.md gives each test in words.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from knowstream.cases.metrics import covers
from knowstream.run.folder import Run
from knowstream.run.neurons import KINDS
from knowstream.tools.report.columns import FLOWS, USUAL
from knowstream.tools.report.evidence import FACTS, Evidence, Test, arm, having

# Flows and contributions are never negative, and even random weights make one a little larger than
# another. So such a claim needs this ratio, and a claim on depth this share of the layers.
LARGER = (1.1, math.inf)
LATER = (0.02, math.inf)
# Any text in front of a fact draws attention away from its subject, even with random weights. So
# the fact's own context has to lower a measure further than an unrelated one does.
LOWERED_BY_GOLD = ("closed_book", "gold"), ("random", "gold")


def by_stage(rows: pd.DataFrame) -> dict[str, pd.Series]:
    return {f"stage {stage}": arm(rows, stage=stage) for stage in (1, 2, 3, 4)}


def peak(stage: int, others: tuple[int, ...]) -> list[tuple[str, str]]:
    return [(f"stage {stage}", f"stage {other}") for other in others]


def ordered(name: str, arms: dict[str, pd.Series], *pairs: tuple[str, str]) -> list[Test]:
    """In each pair, the first is claimed to be the larger."""
    return [Test(f"{name}, {a} \u2212 {b}", [arms[a], arms[b]]) for a, b in pairs]


def larger(name: str, arms: dict[str, pd.Series], *pairs: tuple[str, str]) -> list[Test]:
    """The same for flows and contributions, which are compared by their ratio."""
    return [Test(f"{name}, {a} / {b}", [arms[a], arms[b]], np.divide, LARGER) for a, b in pairs]


def flow_peak(flow: str, stage: int, others: tuple[int, ...], evidence: Evidence) -> list[Test]:
    rows = evidence.rows("attention_flow", condition="gold", flow=flow)
    note_peak(evidence, rows)
    return larger(flow, by_stage(rows), *peak(stage, others))


def note_peak(evidence: Evidence, rows: pd.DataFrame) -> None:
    """Say where the flow peaks, since a peak just past a stage's border makes a test fail."""
    if len(rows):
        curve = rows.groupby(["layer", "dataset"]).value.mean().groupby("layer").mean()
        evidence.notes.append(
            f"{rows.flow.iloc[0]} peaks at layer {curve.idxmax()} of {evidence.layers}, and stages "
            f"2 to 4 begin at {', '.join(map(str, evidence.quarters))}"
        )


def per_key_token(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(value=rows.value / rows.key_tokens) if len(rows) else rows


def fake_like_gold(evidence: Evidence) -> list[Test]:
    arms: dict[tuple[str, int], list[pd.Series]] = {}
    for flow in FLOWS:
        rows = per_key_token(evidence.rows("attention_flow", flow=flow, condition=("fake", "gold")))
        for stage in (1, 2, 3, 4):
            arms[flow, stage] = [arm(rows, condition=c, stage=stage) for c in ("fake", "gold")]
    measured = {name for fake, _ in arms.values() for name in fake.index.get_level_values(-1)}
    if fakes := [c for c in evidence.run.cases if c.condition == "fake" and c.id in measured]:
        planted = sum(covers(c.external_answer or "", [c.planted or ""]) for c in fakes)
        evidence.notes.append(
            f"the key holds the planted answer in {planted} of {len(fakes)} fakes"
        )
    return [
        Test(f"{flow} per key token in stage {stage}, fake / gold", pair, np.divide, (0.75, 1.25))
        for (flow, stage), pair in arms.items()
    ]


def saliency_order(evidence: Evidence) -> list[Test]:
    centres = {}
    for flow in FLOWS:  # one at a time, since their rows take much memory
        rows = evidence.rows("saliency", condition="gold", method="gradient", flow=flow)
        if len(rows):
            rows = rows.assign(moment=rows.value * (rows.layer + 0.5) / evidence.layers)
        centres[flow] = (arm(rows, "moment") / arm(rows)).dropna()
    tests = ordered("centre of saliency in relative depth", centres, ("kq", "ck"), ("ka", "kq"))
    return [replace(test, between=LATER) for test in tests]


def less_relevance(evidence: Evidence) -> list[Test]:
    def tests(name: str, rows: pd.DataFrame) -> list[Test]:
        arms = {c: arm(per_key_token(rows), condition=c) for c in ("gold", "hard", "random")}
        return larger(name, arms, ("gold", "hard"), ("hard", "random"))

    every = evidence.chunks("attention_flow", group="questions", flow="kq", stage=2).collect()
    beside = tests("with articles as keys too", every) if evidence.bare else []
    return [
        *tests("kq per key token in stage 2", having(every, {"bare": False})),
        *(replace(test, between=None) for test in beside),
    ]


def knockouts(evidence: Evidence, group: str, edge: str, sweep: str) -> pd.DataFrame:
    rows = evidence.rows(
        "knockout", group, edge=edge, sweep=sweep, target="external", control=False
    )
    if rows.empty:
        return rows
    share = -np.expm1(rows.logp_cut - rows.logp_clean)
    return rows.assign(share=share, value=share * np.exp(rows.logp_clean))


def judged_in_elicitation(evidence: Evidence) -> list[Test]:
    rows = knockouts(
        evidence, "questions", "key>query", f"stages {','.join(map(str, evidence.quarters))}"
    )
    tests = ordered("d under gold", by_stage(rows[rows.condition == "gold"]), *peak(2, (1, 3, 4)))
    for name, value in (("d", "value"), ("d / p(target)", "share")):
        arms = {c: arm(rows, value, condition=c, stage=2) for c in ("gold", "random")}
        tests += ordered(f"{name} in stage 2", arms, ("gold", "random"))
    return tests


def f1_order(condition: str, pairs: list[tuple[str, str]], evidence: Evidence) -> list[Test]:
    rows = evidence.rows("deactivate", condition=condition, neurons=evidence.neurons())
    if len(rows):
        sizes = (
            f"{part.silenced.max()} {name[3:]}"
            for name, part in rows.groupby("setting")
            if name[:3] == "no_"
        )
        evidence.notes.append(f"neurons {rows.neurons.iloc[0]}, {' and '.join(sizes)}")
    for kind in KINDS if len(rows) else ():
        if f"no_{kind}" not in set(rows.setting):
            evidence.notes.append(f"06 selected no `{kind}` neuron; try its --order lape")
            evidence.void = True
    arms = {name: 100 * arm(rows, "f1", setting=name) for pair in pairs for name in pair}
    return ordered("F1 in points", arms, *pairs)


def lens_change(evidence: Evidence, target: str, component: str) -> pd.Series:
    """The logit under gold minus that under fake, in the readable layers of the upper half.

    The lens reads the internal answer at its first token that differs from the external answer.
    A question counts only if that is the same token under both conditions.
    """
    where = {"target": target, "component": component, "condition": ("gold", "fake")}
    rows = evidence.rows("logit_lens", "questions", **where, stage=(3, 4))
    if rows.empty:
        return arm(rows)
    same = ["dataset", "id", "layer", *["offset"] * (target == "internal")]
    gold, fake = (rows.loc[rows.condition == c, [*same, "logit"]] for c in ("gold", "fake"))
    pairs = gold.merge(fake, on=same, suffixes=("", "_fake"))
    return arm(pairs.assign(value=pairs.logit - pairs.logit_fake))


def mlps_notice(evidence: Evidence) -> list[Test]:
    arms = {name: lens_change(evidence, "planted", name) for name in ("mlp", "attention")}
    name = "planted logit, gold \u2212 fake"
    return [
        Test(f"{name}, mlp", [arms["mlp"]], np.positive),
        *ordered(name, arms, ("mlp", "attention")),
    ]


def contest(evidence: Evidence) -> list[Test]:
    flows = evidence.rows("attention_flow", condition="gold", flow="ka")
    saliency = evidence.rows("saliency", condition="gold", flow="ka", method="gradient")
    arms = [arm(rows, stage=s) for rows in (flows, saliency) for s in (3, 4)]
    name = "ka in stage 3 / stage 4"
    note_peak(evidence, flows)
    return [
        Test(f"{name}, attention", arms[:2], np.divide, LARGER),
        Test(f"{name}, attention / saliency", arms, lambda a, b, c, d: (a / b) / (c / d), LARGER),
    ]


def memory_alone(evidence: Evidence) -> list[Test]:
    arms = [lens_change(evidence, target, "mlp") for target in ("planted", "internal")]
    name = "size of the mlp logit's change from gold to fake, planted \u2212 internal"
    return [Test(name, arms, lambda planted, internal: abs(planted) - abs(internal))]


def by_context(rows: pd.DataFrame, value: str = "value") -> dict[str, pd.Series]:
    """Each condition's values, on the facts that have both closed book and gold."""
    arms = {c: arm(rows, value, condition=c) for c in CONTEXTS}
    both = arms["closed_book"].index.intersection(arms["gold"].index)
    return {name: values[values.index.isin(both)] for name, values in arms.items()}


def each_alone(arms: dict[str, pd.Series]) -> list[Test]:
    return [Test(name, [values], np.positive, None) for name, values in arms.items()]


def against_context(name: str, rows: pd.DataFrame, value: str = "value") -> list[Test]:
    """For an effect that can be negative, and so is compared by its difference."""
    arms = by_context(rows, value)
    return [
        *ordered(name, arms, *LOWERED_BY_GOLD),
        Test("closed_book / gold", [arms["closed_book"], arms["gold"]], np.divide, None),
        *each_alone(arms),
    ]


def traced_subjects(evidence: Evidence, **where: Any) -> pd.DataFrame:
    cell = {"component": "residual", "role": "last_subject", "method": "exact"} | where
    rows = evidence.rows("causal_tracing", FACTS, **evidence.tracing, **cell)
    return evidence.one_of(rows, USUAL)


def tracing_of(run: Run) -> dict[str, Any]:
    """The settings of the experiment on which G1 rests, which its controls have to share."""
    rows = traced_subjects(Evidence(run))
    return {name: rows[name].iloc[0] for name in ("samples", "noise", "seed") if len(rows)}


def displaces_recall(evidence: Evidence) -> list[Test]:
    if len(rows := traced_subjects(evidence)):
        rows = rows.assign(
            value=rows.p_restored - rows.p_corrupt, total=rows.p_clean - rows.p_corrupt
        )
    totals = [arm(rows, "total", condition=name) for name in ("closed_book", "gold")]
    return [
        *against_context("residual AIE at the last subject token", rows),
        Test("total effect, closed_book \u2212 gold", totals, between=None),
    ]


def subject_contributes_less(evidence: Evidence) -> list[Test]:
    arms = by_context(evidence.rows("attention_contribution", FACTS, source="subject"))
    return [*larger("contribution of the subject", arms, *LOWERED_BY_GOLD), *each_alone(arms)]


def attribute_takes_over(evidence: Evidence) -> list[Test]:
    where = {"source": ("key", "subject"), "condition": ("gold", "random")}
    rows = evidence.rows("attention_contribution", FACTS, **where)
    arms = {source: arm(rows, condition="gold", source=source) for source in ("key", "subject")}
    beside = [arms["key"], arm(rows, condition="random", source="subject")]
    return [
        *larger("contribution under gold", arms, ("key", "subject")),
        Test("key under gold / subject under random", beside, np.divide, None),
    ]


def cut_stops_mattering(evidence: Evidence) -> list[Test]:
    rows = knockouts(evidence, FACTS, "subject>last", "window 9")
    return against_context("relative drop of p", rows, "share")


def like(*published: float, none: float = 0) -> tuple[float, float]:
    """The values that count as like the paper's: from half of its smallest effect to twice its
    largest. `none` is the value of no effect, which for a ratio is 1."""
    return none + (min(published) - none) / 2, none + (max(published) - none) * 2


class Claim(NamedTuple):
    words: str  # what is tested
    tests: Callable[[Evidence], list[Test]]
    commands: tuple[str, ...]  # the commands that measure what the claim needs
    conditions: tuple[str, ...] = ("gold",)
    paper: str = ""

    @property
    def steps(self) -> list[str]:
        """Those commands without their options."""
        return [line.split()[0] for line in self.commands]


FLOW, SALIENCY, LENS = ("attention-flow",), ("saliency",), ("logit-lens",)
NEURONS, FAKE = ("kape", "deactivate"), ("gold", "fake")
CONTEXTS = ("closed_book", "gold", "random")
CLAIMS = {
    "W1": Claim(
        "More flows from the key to the rest of the passage in stage 1 than in stage 4.",
        partial(flow_peak, "kc", 1, (4,)),
        FLOW,
    ),
    "W2": Claim(
        "More flows from the key to the question in stage 2 than in stages 1 and 4.",
        partial(flow_peak, "kq", 2, (1, 4)),
        FLOW,
    ),
    "W3": Claim(
        "More flows from the key to the answer prompt in stage 3 than in stages 1 and 4.",
        partial(flow_peak, "ka", 3, (1, 4)),
        FLOW,
    ),
    "W4": Claim(
        "In every stage, each flow of a fake passage is within 25% of a gold one's.",
        fake_like_gold,
        FLOW,
        FAKE,
    ),
    "W5": Claim(
        "Saliency is centred earliest for passage to key, then key to question, then key to cue.",
        saliency_order,
        SALIENCY,
    ),
    "W6": Claim(
        "In stage 2, most flows to the question from a gold key, and least from a random one.",
        less_relevance,
        FLOW,
        ("gold", "hard", "random"),
    ),
    "W7": Claim(
        "Cutting key to question costs most in stage 2, and more with gold than random passages.",
        judged_in_elicitation,
        ("knockout",),
        ("gold", "random"),
    ),
    "W8": Claim(
        "With a gold passage, silencing ek neurons costs more F1 than silencing ik or random ones.",
        partial(f1_order, "gold", [("no_ik", "no_ek"), ("random_ek", "no_ek")]),
        NEURONS,
        paper="no_ik \u2212 no_ek: 5.45 (LLaMA-3-8B), 3.74 (Qwen-2.5-1.5B)",
    ),
    "W9": Claim(
        "With a noisy passage, silencing ek neurons raises F1, and silencing ik neurons lowers it.",
        partial(f1_order, "hard_minus", [("no_ek", "normal"), ("normal", "no_ik")]),
        NEURONS,
        ("gold", "hard_minus"),
        "no_ek \u2212 normal and normal \u2212 no_ik: 0.78 and 3.47 (LLaMA-3-8B), "
        "0.15 and 2.75 (Qwen-2.5-1.5B)",
    ),
    "W10": Claim(
        "Upper MLPs favour a passage's true answer over a false one, and more than attention does.",
        mlps_notice,
        LENS,
        FAKE,
    ),
    "W11": Claim(
        "Flow to the answer prompt falls from stage 3 to 4, and its saliency falls less.",
        contest,
        FLOW + SALIENCY,
    ),
    "W12": Claim(
        "In upper MLPs, a false passage moves the remembered answer less than the stated one.",
        memory_alone,
        LENS,
        FAKE,
    ),
    "G1": Claim(
        "Restoring the subject matters less after its context than after another one, or none.",
        displaces_recall,
        ("causal-tracing --kind known --roles last_subject,last",),
        CONTEXTS,
        "about 10x (LLaMA-2-7B), 35x (Phi-2)",
    ),
    "G2": Claim(
        "The subject contributes less after its context than after another one, or none.",
        subject_contributes_less,
        FLOW,
        CONTEXTS,
        "1.6x (LLaMA-2-7B), 7x (Phi-2)",
    ),
    "G3": Claim(
        "The attribute in the context contributes more to the last token than the subject does.",
        attribute_takes_over,
        FLOW,
    ),
    "G4": Claim(
        "Cutting the subject off costs less after its context than after another one, or none.",
        cut_stops_mattering,
        ("knockout",),
        CONTEXTS,
        "0.20 (LLaMA-2-7B) and 0.25 (Phi-2), against under 0.05",
    ),
}
# The papers' claims behind those tests, which say more than a test can show.
THESES = {
    "W1": "Flow from the key to the rest of the passage declines with depth.",
    "W2": "Flow from the key to the question rises into stage 2, then falls.",
    "W3": "Flow from the key to the answer prompt rises into stage 3, then falls.",
    "W4": "Fake passages flow like gold ones.",
    "W5": "Saliency follows the same order in depth as attention.",
    "W6": "The less relevant the passage, the less flows to the question.",
    "W7": "Relevance is judged in stage 2.",
    "W8": "External-knowledge neurons carry the passage.",
    "W9": "With a noisy passage, external-knowledge neurons hurt and internal ones help.",
    "W10": "MLPs notice a false passage.",
    "W11": "The last stage is a contest with memory.",
    "W12": "Passages leave the remembered answer alone.",
    "G1": "A context displaces recall at the subject.",
    "G2": "With a context, the subject contributes less to the last token.",
    "G3": "The attribute in the context takes over.",
    "G4": "With a context, cutting the subject stops mattering.",
}
# By claim and test, where the papers print a number.
PAPERS_SIZES = {
    "W8": {"F1 in points, no_ik \u2212 no_ek": like(5.45, 3.74)},
    "W9": {
        "F1 in points, no_ek \u2212 normal": like(0.78, 0.15),
        "F1 in points, normal \u2212 no_ik": like(3.47, 2.75),
    },
    "G1": {"closed_book / gold": like(10, 35, none=1)},
    "G2": {"contribution of the subject, closed_book / gold": like(1.6, 7, none=1)},
    "G4": {"closed_book": like(0.20, 0.25), "gold": (-0.1, 0.1)},  # "under 5%", in either direction
}
