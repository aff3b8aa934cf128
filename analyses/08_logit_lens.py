"""08. In which layers, and through which component, does each answer become likely?

Reads every layer as if it were the last (Wang et al., Eq. 10):

    logits = unembed(final_norm(x))

for x the block's output (residual), its attention output and its MLP output. Records the logit,
log-probability and rank of three answers:

    internal  the model's closed-book answer     } right or wrong, at the first token where the two
    external  its own answer with the passage    } differ, with their beginning teacher-forced
    planted   what the passage states: the right answer under gold, its replacement under fake,
              at the first token where those two differ

Each is read where the response gives its answer: after the words that come before the key.

Takes gold, fake and random questions.

    python analyses/08_logit_lens.py --run runs/a
    python 08_logit_lens.py --run out --model HuggingFaceTB/SmolLM2-135M --cases mine.jsonl

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it. docs/api.md explains each name that it takes from there.
"""

from __future__ import annotations

from itertools import product
from typing import Any

import numpy as np
import pandas as pd

import knowstream as ks

TARGETS = ("internal", "external", "planted")
RIVALS = {"internal": "external", "external": "internal", "planted": "rival"}
COMPONENTS = ("attention", "mlp", "residual")  # in the order in which a layer computes them
PANELS = ("residual", "attention", "mlp")
AXES = {"logit": "Logit", "logprob": "Log-probability"}


def first_difference(case: ks.Tokens, one: str, other: str) -> int | None:
    """The first token at which two answers differ, if there is one."""
    pairs = zip(case.answers.get(one, []), case.answers.get(other, []), strict=False)
    return next((index for index, (a, b) in enumerate(pairs) if a != b), None)


def variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    """The answer up to the token that is read, and the position that predicts that token."""
    answer = case.answer(experiment.target)
    differing = first_difference(case, experiment.target, RIVALS[experiment.target])
    offset = max(differing or 0, case.blanks[experiment.target])  # skip leading white space
    return [
        ks.Variant(case, answer=answer[: offset + 1], positions=[len(case.prompt) - 1 + offset])
    ]


def trace(model: ks.Model, batch: ks.Batch) -> Any:
    """For each variant, layer and component: its token's logit, log-probability and rank."""
    import nnsight
    import torch

    tokens = model.index([variant.answer[-1] for variant in batch.variants])
    # Answers that follow the same tokens share a position, which is unembedded only once.
    # So `logits[at]` below has each variant's logits, and `logits[at, tokens]` its token's.
    positions, at = torch.stack(batch.positions).unique(dim=1, return_inverse=True)
    with model.trace(batch):
        states = [
            model.output(name, layer)[*positions] for layer in batch.layers for name in COMPONENTS
        ]
        readings = nnsight.save([])
        for logits in model.lens(states):  # unembed(final_norm(state)): (position, vocabulary)
            logit = logits[at, tokens]
            logprob = logits.log_softmax(-1)[at, tokens]
            rank = 1 + (logits[at] > logit[:, None]).sum(-1, dtype=torch.int32)
            readings.append(torch.stack([logit, logprob, rank], -1))
    return torch.stack(readings, 1)


def rows(case: ks.Tokens, experiment: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    (variant,) = measured
    read: dict[str, Any] = {"differ": first_difference(case, "internal", "external") is not None}
    read |= {"offset": len(variant.answer) - 1, "token": variant.answer[-1]}
    read |= {"token_text": case.tokenizer.decode(variant.answer[-1:])}
    places = product(range(len(variant.result) // len(COMPONENTS)), COMPONENTS)
    return [
        {**read, "layer": layer, "component": component}
        | {"logit": logit, "logprob": logprob, "rank": int(rank)}
        for (layer, component), (logit, logprob, rank) in zip(places, variant.result, strict=True)
    ]


def measures(table: pd.DataFrame) -> pd.DataFrame:
    return ks.stats.long(table.assign(log10_rank=np.log10(table["rank"])), [*AXES, "log10_rank"])


def comparable(table: pd.DataFrame) -> pd.DataFrame:
    """Where the internal answer is read depends on the external one, and so on the condition."""
    gold = table[(table.condition == "gold") & (table.target == "internal")]
    alike = table.offset == np.asarray(table.id.map(gold.groupby("id").offset.first()))
    return table[alike | (table.target != "internal")]


def summarise(step: ks.Step, table: ks.Chunks, borders: list[int]) -> list[pd.DataFrame]:
    """Returns the stream's log-probabilities by stage, and its contest by layer."""
    by = ["measure", "component", "target", "layer"]
    summary = ks.stats.summarise(table.map(measures), by)
    step.summary("logit_lens_summary", summary, "The logit lens on each answer.")
    logits = table.map(lambda chunk: ks.stats.long(chunk, ["logit"]))
    minus_gold = ks.stats.differences(logits.map(comparable), by, "condition", "gold")
    caption = "Logits minus gold's; the internal answer's only where both read the same token."
    step.summary("logit_lens_differences", minus_gold, caption)
    # "Thames" and "The Thames" differ in their tokens, but are one answer, and so are not compared.
    words = ks.metrics.normalise
    agreeing = [
        c.key
        for c in step.run.cases
        if words(c.internal_key or c.internal_answer or "") == words(c.external_answer or "")
    ]
    rivals = logits.query("differ and target != 'planted'").map(
        lambda chunk: chunk[~pd.MultiIndex.from_frame(chunk[ks.KEY_COLUMNS]).isin(agreeing)]
    )
    contest = ks.stats.differences(rivals, by, "target", "internal")
    caption = "External minus internal logit, where the two answers differ"
    step.summary("logit_lens_contest", contest, f"{caption}.")

    def plot(shown: pd.DataFrame) -> Any:
        parts = ks.charts.panels(shown, target=TARGETS, component=PANELS)
        panels = {f"{component}, {target} answer": part for (target, component), part in parts}
        y = AXES[shown.measure.iloc[0]]
        return ks.charts.curves(panels, y, step.layers, columns=3, cuts=borders)

    def plot_contest(shown: pd.DataFrame) -> Any:
        panels = {name: shown[shown.component == name] for name in PANELS}
        y = "External minus internal logit"
        return ks.charts.curves(panels, y, step.layers, columns=3, cuts=borders, same_y=True)

    drawn = summary[summary.measure.isin(list(AXES))]
    step.figures("logit_lens", "Logit lens", drawn, plot, {"measure": "logit"})
    step.figures("logit_lens_contest", caption, contest, plot_contest)
    stream = table.query("component == 'residual'").map(lambda c: c.assign(value=c.logprob))
    by_stage, _ = ks.stages.summarise(stream, ["target"], borders)
    alike = {*agreeing}
    step.explain_n([c for c in step.run.cases if c.key in alike], "whose two answers are the same")
    return [by_stage, contest[contest.component == "residual"]]


def finding(by_stage: pd.DataFrame, contest: pd.DataFrame) -> list[str]:
    """Which answer is ahead after the last layer, and since when. It is about the fake passages
    if there are any, since those contradict the model."""
    if contest.empty:  # no case has two answers that differ
        quantity, place = "the log-probability", "for the {target} answer in stage {stage}"
        return ks.findings.largest(by_stage, quantity, place, "nats")
    shown, ends = ks.stats.printable(contest).sort_values("layer"), []
    is_fake = shown.condition == "fake"
    shown = shown[is_fake | ~shown.group.isin(shown.group[is_fake])]
    for _, curve in shown.groupby(["group", "condition"]):
        signs = np.sign(curve["mean"].to_numpy())
        since = max(curve.layer[signs != signs[-1]], default=-1) + 1
        ends.append(curve.tail(1).assign(since=since))
    wording = (
        "the external answer {changes} the internal one {by} after the last layer, and the mean "
        "has that sign from layer {since} on"
    )
    return ks.findings.change(pd.concat(ends), wording, "logits", ("leads", "trails"))


@ks.script("logit_lens", __doc__)
@ks.flags.stages
def main(step: ks.Step, stages: str | None) -> None:
    borders, cases = step.borders(stages), step.cases(questions=("gold", "fake", "random"))
    experiments = [ks.Experiment("logit_lens", cases, target=target) for target in TARGETS]
    step.measure(experiments, variants, trace, rows)
    by_stage, contest = summarise(step, step.chunks("logit_lens"), borders)
    step.conclude(finding, by_stage, contest)
    title = (
        "External minus internal answer's logit, after these layers\nBoth are the model's own, "
        "right or wrong: external with the passage, and internal closed book"
    )
    ends = contest[contest.layer.isin([*(border - 1 for border in borders), step.layers - 1])]
    results = {title: ks.stats.brief(ends, ["condition"], "layer")}
    title = "Log-probability in the residual stream (nats), mean over a stage's layers"
    step.finish(results | {title: ks.stats.brief(by_stage, ["condition", "target"], "stage")})


if __name__ == "__main__":
    main()
