"""08. In which layers, and through which component, does each answer come to the fore?

Reads every layer as if it were the last (Wang et al., Eq. 10):

    logits = unembed(final_norm(x))

for x the block's output (residual), its attention output and its MLP output. Records the logit,
log-probability and rank of three answers:

    internal  the closed-book answer     } at the first token where the two differ, with their
    external  the answer in the passage  } common beginning teacher-forced
    planted   what the passage states: the right answer under gold, its replacement under fake

Takes gold, fake and random questions.

    python analyses/08_logit_lens.py --run runs/a
    python 08_logit_lens.py --run out --model HuggingFaceTB/SmolLM2-135M --cases mine.jsonl

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from knowstream.data.cases import KEY_COLUMNS
from knowstream.tables import Cell

from knowstream import cli
from knowstream.data.metrics import normalise
from knowstream.results import charts, stats
from knowstream.results import stages as depth
from knowstream.step import Step

if TYPE_CHECKING:
    from knowstream.model.tokens import Tokens
    from knowstream.model.traced import Model

TARGETS = ("internal", "external", "planted")
COMPONENTS = ("residual", "attention", "mlp")
AXES = {"logit": "Logit", "logprob": "Log-probability"}
UNEMBEDDED = 160  # states at a time: fewer would wait for the weights, more would take memory


def first_difference(case: Tokens) -> int | None:
    """None if an answer is missing, or is the other or its beginning."""
    pairs = zip(case.answers.get("internal", []), case.answers.get("external", []), strict=False)
    return next((index for index, (a, b) in enumerate(pairs) if a != b), None)


def reading(case: Tokens, target: str) -> int:
    """Which of an answer's tokens is read. Those before it are teacher-forced."""
    difference = None if target == "planted" else first_difference(case)
    return case.blanks[target] if difference is None else difference


def measure(model: Model, cases: list[Tokens], cells: list[Cell]) -> list[dict[str, Any]]:
    import torch

    # Targets that are read after the same tokens share a row of the batch.
    places: dict[tuple[int, ...], int] = {}
    reads = []
    for index, case in enumerate(cases):
        for cell in cells:
            answer, offset = case.answers[cell["target"]], reading(case, cell["target"])
            row = places.setdefault((index, *answer[:offset]), len(places))
            about = {"case": case.key, **cell, "differ": first_difference(case) is not None}
            reads.append((row, {**about, "offset": offset, "token": answer[offset]}))
    past = model.read([case.prompt[:-1] for case in cases]).rows([index for index, *_ in places])
    batch = past.then([cases[index].prompt + forced for index, *forced in places])
    ends = [length - 1 for length in batch.lengths]
    at, tokens = [row for row, _ in reads], [about["token"] for _, about in reads]
    where = [(layer, component) for layer in range(model.layers) for component in model.components]
    found: list[list[tuple[float, float, int]]] = []

    with model.trace(batch):
        states = [
            model.output(component, layer)[range(len(ends)), ends]
            for layer in model.walk()
            for component in model.components
        ]
        stacked = torch.stack([own.to(states[-1].device) for own in states])
        for some in stacked.split(max(UNEMBEDDED // len(ends), 1)):
            for logits in model.unembed(model.norm(some)):  # (batch, vocabulary)
                logit = logits[at, tokens]
                logprob = logits.log_softmax(-1)[at, tokens]
                above = [
                    (logits[row] > own).count_nonzero() for row, own in zip(at, logit, strict=True)
                ]
                rank = 1 + torch.stack(above)
                found.append([*zip(logit.tolist(), logprob.tolist(), rank.tolist(), strict=True)])

    return [
        {**about, "layer": layer, "component": component}
        | dict(zip(("logit", "logprob", "rank"), values, strict=True))
        for (layer, component), own in zip(where, found, strict=True)
        for (_, about), values in zip(reads, own, strict=True)
    ]


def report(step: Step, rows: pd.DataFrame, cuts: list[int]) -> pd.DataFrame:
    rows = rows.assign(log10_rank=np.log10(rows["rank"]))
    rows, by = stats.long(rows, [*AXES, "log10_rank"]), ["measure", "component", "target", "layer"]
    summary = stats.summarise(rows, by)
    step.outputs.summary("logit_lens_summary", summary, "The logit lens on each answer.")
    # Where the internal answer is read depends on the external one, and so on the condition.
    logits = rows[rows.measure == "logit"]
    gold = logits[(logits.condition == "gold") & (logits.target == "internal")]
    alike = logits.offset == np.asarray(logits.id.map(gold.groupby("id").offset.first()))
    paired = stats.differences(
        logits[alike | (logits.target != "internal")], by, "condition", "gold"
    )
    caption = "Logits minus gold's; the internal answer's only where both read the same token."
    step.outputs.summary("logit_lens_differences", paired, caption)
    # "Thames" and "The Thames" differ in their tokens, but are no rivals.
    agreeing = [
        case.key
        for case in step.run.cases
        if normalise(case.internal_answer or "") == normalise(case.external_answer or "")
    ]
    agree = pd.MultiIndex.from_frame(logits[KEY_COLUMNS]).isin(agreeing)
    rivals = logits[logits.differ & ~agree & (logits.target != "planted")]
    contest = stats.differences(rivals, by, "target", "internal")
    caption = "External minus internal logit, where the two answers differ"
    step.outputs.summary("logit_lens_contest", contest, f"{caption}.")

    def plot(shown: pd.DataFrame) -> Any:
        panels = {
            f"{name}, {target} answer": shown[(shown.target == target) & (shown.component == name)]
            for target in TARGETS
            for name in COMPONENTS
        }
        return charts.curves(panels, AXES[shown.measure.iloc[0]], step.layers, columns=3, cuts=cuts)

    def plot_contest(shown: pd.DataFrame) -> Any:
        panels = {name: shown[shown.component == name] for name in COMPONENTS}
        y_title = "External minus internal logit"
        return charts.curves(panels, y_title, step.layers, columns=3, cuts=cuts, same_y=True)

    drawn = summary[summary.measure.isin(list(AXES))]
    step.outputs.figures("logit_lens", "Logit lens", drawn, plot, {"measure": "logit"})
    step.outputs.figures("logit_lens_contest", caption, contest, plot_contest)
    stream = rows[(rows.component == "residual") & (rows.measure == "logprob")]
    by_stage = stats.summarise(depth.with_stage(stream, cuts), ["target", "stage"])
    return stats.brief(by_stage, ["condition", "target"], "stage")


@cli.script("logit_lens", __doc__)
@cli.stages
def main(step: Step, stages: str | None) -> None:
    cuts, cases = step.borders(stages), step.cases(questions=("gold", "fake", "random"))
    cells = [{"target": target} for target in TARGETS]
    step.fill(
        "logit_lens",
        cases,
        cells,
        measure,
        lambda case, cell: case.lacks(cell["target"]),
        cost=lambda case, _: (2, case.own_length() + step.layers),  # the lens unembeds every layer
    )
    shown = report(step, step.rows("logit_lens", compact=True), cuts)
    step.finish({"Log-probability in the residual stream, mean over each stage's layers": shown})


if __name__ == "__main__":
    main()
