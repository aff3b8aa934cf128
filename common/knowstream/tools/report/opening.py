"""The page's first sentences: what a model does with its passages, from the run's numbers.

Means and intervals follow the rules of the claims' tests. What was not measured gets no sentence.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from knowstream.cases import conflicts
from knowstream.cases.case import Case
from knowstream.cases.documents import SAMPLE
from knowstream.results.groups import is_right
from knowstream.results.stats import SMALLEST_SET
from knowstream.run.folder import Run
from knowstream.tools.report.evidence import Evidence, Test, arm, has_interval

ROUNDING = 1e-9  # means of whole numbers can be off by this much
SAMPLE_FILES = {"sample-questions": "questions.jsonl", "sample-facts": "facts.json"}


def uses_sample(run: Run) -> bool:
    """Whether some cases are the bundled sample's. A user's file can have the same name."""
    texts = {name: (SAMPLE / file).read_text("utf-8") for name, file in SAMPLE_FILES.items()}
    return any(f'"{case.question}"' in texts.get(case.dataset, "") for case in run.cases)


def percent(cases: list[Case], is_so: Callable[[Case], bool | None]) -> pd.Series:
    """For each question, the percentage of its cases of which something is so. None is left out."""
    rows = [(c.dataset, c.id, 100.0 * value) for c in cases if (value := is_so(c)) is not None]
    return arm(pd.DataFrame(rows, columns=["dataset", "id", "value"]))


def estimate(arms: list[pd.Series], statistic: Callable = np.positive) -> dict[str, Any]:
    """The statistic of the arms' means, over the questions in all of them. Empty without any."""
    if not (results := Test("", arms, statistic).results()):
        return {}
    small = [row["dataset"] for row in results[:-1] if row["n"] < SMALLEST_SET]
    omitted = small if len(small) < len(results) - 1 else []
    return results[-1] | {"enough": has_interval(results)[-1], "omitted": omitted}


def left_out(result: dict[str, Any]) -> str:
    """A sentence that names the data sets which a result leaves out, if there are any."""
    if not (names := result["omitted"]):
        return ""
    which = "which has" if len(names) == 1 else "which each have"
    return f" This leaves out {' and '.join(names)}, {which} under {SMALLEST_SET} such questions."


def share(result: dict[str, Any]) -> str:
    """Rounded, but never to 0% or 100%, which would say "none" or "all"."""
    mean = result["mean"]
    if ROUNDING < mean < 1 or 99 < mean < 100 - ROUNDING:
        return "under 1%" if mean < 1 else "over 99%"
    return f"{mean:.0f}%"


def interval(result: dict[str, Any], unit: str = "") -> str:
    """Rounded outwards. It is left out where the bootstrap says nothing: with few questions, or
    if all resamples agree."""
    if not result["enough"] or not result["high"] - result["low"] > ROUNDING:
        return ""
    low, high = math.floor(result["low"] + ROUNDING), math.ceil(result["high"] - ROUNDING)
    return f" (95% interval {low}{unit} to {high}{unit})"


def counted(n: int, noun: str) -> str:
    return f"{n} {noun}{'s' * (n != 1)}"


def accuracy(cases: list[Case], noun: str) -> str:
    gold, closed = (
        percent([case for case in cases if case.condition == condition], is_right)
        for condition in ("gold", "closed_book")
    )
    gain = estimate([gold, closed], np.subtract)
    if not gain:
        for values, given in ((gold, "a passage that holds the answer"), (closed, "no passage")):
            if right := estimate([values]):
                of = counted(right["n"], noun)
                return (
                    f"With {given}, the model is right on {share(right)} of {of}.{left_out(right)}"
                )
        return ""
    with_passage, without = (estimate([gold, closed], lambda *m, i=i: m[i]) for i in (0, 1))
    text = (
        f"With a passage that holds the answer, the model is right on {share(with_passage)} of "
        f"{counted(gain['n'], noun)}, against {share(without)} with no passage.{left_out(gain)}"
    )
    if not gain["enough"]:
        return f"{text} The {noun}s are too few to say whether passages help."
    ending = {"holds": "passages help", "fails": "passages hurt"}.get(gain["verdict"])
    change = f"The difference is {gain['mean']:+.0f} points{interval(gain)}"
    return f"{text} {change}, " + (f"so {ending}." if ending else "which decides nothing.")


def false_passages(cases: list[Case], noun: str) -> str:
    def following(side: str, fakes: list[Case]) -> dict[str, Any]:
        return estimate([percent(fakes, lambda case: followed[case.key] == side)])

    def ending(result: dict[str, Any]) -> str:
        too_few = "" if result["enough"] else ", which is too few for a conclusion"
        return f"{too_few}.{left_out(result)}"

    followed = conflicts.followed(cases)
    if not (fakes := [case for case in cases if case.key in followed]):
        return ""
    repeats, resists = following("passage", fakes), following("memory", fakes)
    text = (
        f"When the passage states a false answer, the model repeats it on {share(repeats)} of "
        f"{counted(repeats['n'], noun)}{interval(repeats, '%')}{ending(repeats)}"
    )
    if all(case.internal_answer is not None for case in fakes):
        text += (
            f" On {share(resists)} it follows its memory instead: the answer that it gives with no "
            "passage, right or wrong."
        )
    if known := conflicts.conflicts(fakes, cases):
        repeats = following("passage", known)
        text += (
            f" It repeats the false answer on {share(repeats)} of the {repeats['n']} that it gets "
            f"right with no passage{ending(repeats)}"
        )
    return text


def attention_peak(run: Run) -> str:
    """The layer at which the flow `ka` is largest, with the interval of that layer's number."""
    evidence = Evidence(run)
    rows = evidence.rows("attention_flow", condition="gold", flow="ka")
    if rows.empty or evidence.edited:
        return ""
    by_layer = rows.pivot_table("value", ["dataset", "id"], "layer", observed=True).dropna()
    layers = by_layer.columns.to_numpy(int)
    peak = estimate([by_layer[layer] for layer in layers], lambda *m: layers[np.argmax(m, axis=0)])
    if len(layers) < 2 or not peak.get("enough"):
        return ""
    total = run.info["layers"]
    among = "" if len(layers) == total else f" Only {len(layers)} layers were measured."
    return (
        f"On average over {peak['n']} questions with a true passage, the end of the prompt attends "
        "most to the model's own answer (right or wrong, where it stands in the passage) at layer "
        f"{peak['mean']}{interval(peak)}, of layers 0 to {total - 1}.{among}{left_out(peak)} That "
        "is a single layer: the stage whose layers have the largest mean can be another."
    )


def served_answers(run: Run) -> str:
    if (support := run.table("support")).empty:
        return ""
    responses = len(support.drop_duplicates(["id", "condition", "variant"]))
    supported = support.verdict.isin(["passage", "both"]).sum()
    text = (
        f"Of {counted(len(support), 'sentence')} in {counted(responses, 'response')}, the model "
        f"finds support in the documents for {supported}."
    )
    if changed := sum(map(bool, map(len, support.get("changes", [])))):
        text += f" It finds {counted(changed, 'sentence')} in which a source's word is changed."
    return text


def sentences(run: Run) -> list[str]:
    """On the run's questions, or on its facts if it has only those."""
    if run.info.get("untrained"):
        about = "This model has random weights. The responses and keys are the trained model's."
        return [text for text in (about, attention_peak(run)) if text]
    kind = "question" if any(case.kind == "question" for case in run.cases) else "fact"
    # A response that came with the user's file may be another model's.
    cases = [c for c in run.cases if c.kind == kind and c.served.get("response") is None]
    texts = [accuracy(cases, kind), false_passages(cases, kind), attention_peak(run)]
    return [text for text in [*texts, served_answers(run)] if text]
