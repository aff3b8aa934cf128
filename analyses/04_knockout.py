"""04. What happens to the answer when one span may not attend to another?

Puts minus infinity on the edges source>destination before the softmax, in every head of some
neighbouring layers. By default it runs both papers' experiments:

    stages   key>query in each stage, for questions under gold, hard, hard_minus and random:
             d = p(target) - p(target, cut), and d / p(target)           (Wang et al., Eq. 6)
    windows  subject>last and key>last in the 9 layers around each layer, for facts and questions
             with a subject under closed_book, gold and random:
             p(target, cut) / p(target) - 1                              (Ghosh et al.)

Wherever the key or a span of your own is cut, a control cuts as many other tokens in its place.

    python analyses/04_knockout.py --run runs/a
    python analyses/04_knockout.py --run runs/a --edge 'context>last' --window 5

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it. docs/api.md explains each name that it takes from there.
"""

from __future__ import annotations

from typing import Any

import click
import numpy as np
import pandas as pd

import knowstream as ks

BY_RELEVANCE = ("gold", "hard", "hard_minus", "random")
WITH_AND_WITHOUT = ("closed_book", "gold", "random")
WINDOW = 9  # Geva et al., 2023
SCORED = {"external": "target", "internal": "internal"}  # the answer for each value of --target
WHOSE = {"external": "the target's", "internal": "the closed-book answer's"}
# An improbable target has a small d whatever is cut, so conditions are first compared by d / p.
FALLS = {
    "d_relative": "Relative fall in p(target)",
    "d": "Fall in p(target)",
    "p_clean": "p(target) with nothing cut",
}


def windows(sweep: str, layers: int) -> dict[tuple[str, int], range]:
    """The layers of each cut, by its `stage` and `layer`. A sweep is "window 9" or, with the first
    layers of stages 2 to 4, "stages 8,15,23"."""
    kind, size = sweep.split()
    if kind == "stages":
        stages = ks.stages.windows([int(border) for border in size.split(",")], layers)
        return {(name, window.start): window for name, window in stages.items()}
    below, above = int(size) // 2, (int(size) - 1) // 2
    return {("", n): range(max(n - below, 0), min(n + above + 1, layers)) for n in range(layers)}


def variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    """The edges to cut in one case, and the layers to cut them in."""
    (source, destination), scored = experiment.edge.split(">"), SCORED[experiment.target]
    if destination == "last":  # where `random` stands for a context that does not help
        case = case.as_control()
    spans = {name: case.span(name, scored) for name in (source, destination)}
    answer, cuts = case.answer(scored), windows(experiment.sweep, model.layers)
    if experiment.control and spans[source][0] < spans[destination][-1]:  # else both are skipped
        spans[experiment.studied] = case.control(experiment.studied, experiment.seed)
    edges = spans[source], spans[destination]
    variant = ks.Variant(case, edges=edges, answer=answer, windows=cuts.values(), names=[*cuts])
    if not variant.edge_count:
        raise ks.Skip(f"{experiment.edge} has no causal edge")
    return [variant]


def trace(model: ks.Model, batch: ks.Batch) -> Any:
    """Each variant's log p(target), with its edges cut in one window, or in no layer."""
    import nnsight

    with model.trace(batch):
        for layer in batch.layers:
            model.cut(layer, batch.edges)  # minus infinity before the softmax
        logp = nnsight.save(model.score(batch))
    return logp


def rows(case: ks.Tokens, experiment: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    (variant,) = measured
    cuts = zip(variant.names, variant.windows, variant.results, strict=True)
    return [
        {"edges": variant.edge_count, "logp_clean": variant.result, "stage": stage, "layer": layer}
        | {"first_layer": window[0], "last_layer": window[-1], "logp_cut": logp}
        for (stage, layer), window, logp in cuts
    ]


def with_effects(table: pd.DataFrame) -> pd.DataFrame:
    p_clean = np.exp(table.logp_clean)
    change = np.expm1(table.logp_cut - table.logp_clean)  # p(target, cut) / p(target) - 1
    return table.assign(value=change, p_clean=p_clean, d=-p_clean * change, d_relative=-change)


def stage_finding(falls: pd.DataFrame) -> list[str]:
    falls = falls.assign(whose=falls.target.map(WHOSE))
    wording = "cutting {edge} in stage {stage} {changes} {whose} probability {by}"
    return ks.findings.change(falls, wording, "%", verbs=("lowers", "raises"))


def window_finding(changes: pd.DataFrame) -> list[str]:
    """For each edge, a sentence without a passage and one with it."""
    changes = changes.assign(whose=changes.target.map(WHOSE))
    changes = changes.assign(size=changes.sweep.str.removeprefix("window "))
    wording = (
        "cutting {edge} in the {size} layers around layer {layer} {changes} {whose} "
        "probability {by}"
    )
    said = []
    for _, part in changes.groupby(["edge", changes.condition != "closed_book"], sort=False):
        said += ks.findings.change(part, wording, "%")
    return said


def by_stages(step: ks.Step, rule: str | None) -> str:
    return f"stages {','.join(map(str, step.borders(rule)))}"


@ks.script("knockout", __doc__)
@click.option(
    "--edge",
    type=ks.flags.Edge(),
    multiple=True,
    help="Cut this instead, between context, key, query, answer_prompt, subject, last, passage_N "
    "or your own spans. Can be repeated. The cut covers one stage (a quarter of the layers) at a "
    "time. With --window, or if the edge ends in last, it is a window that slides over the layers.",
)
@click.option("--window", type=ks.flags.COUNT, help=f"Layers cut at a time. [default: {WINDOW}]")
@ks.flags.stages
@click.option(
    "--target",
    type=click.Choice(list(SCORED)),
    default="external",
    help="What to score. external: the model's answer with the passage, or for a fact the word "
    "that completes it. internal: the model's closed-book answer. [default: external]",
)
def main(
    step: ks.Step, edge: tuple[str, ...], window: int | None, stages: str | None, target: str
) -> None:
    staged, windowed = ["key>query"], ["subject>last", "key>last"]
    of_stages = step.cases(BY_RELEVANCE)
    of_windows = step.cases(subjects=WITH_AND_WITHOUT)
    if edge:
        windowed = [e for e in edge if window or (e.endswith(">last") and not stages)]
        staged = [e for e in edge if stages or e not in windowed]
        of_stages = of_windows = step.cases(BY_RELEVANCE, WITH_AND_WITHOUT)
    sweeps = [(name, by_stages(step, stages), of_stages) for name in staged]
    sweeps += [(name, f"window {window or WINDOW}", of_windows) for name in windowed]
    experiments = []
    for name, sweep, cases in sweeps:
        data = {"studied": step.studied_span(name)}  # the span that a control replaces
        same = {"sweep": sweep, "target": target, "seed": step.seed}
        experiments.append(ks.Experiment("knockout", cases, data, edge=name, control=False, **same))
        if data["studied"]:
            experiments.append(
                ks.Experiment("knockout", cases, data, edge=name, control=True, **same)
            )
    step.measure(experiments, variants, trace, rows)

    table = step.chunks("knockout").map(with_effects)
    if cut := table.query("stage != ''"):
        title = "Cutting attention between two spans"
        usual = {"sweep": by_stages(step, None), "target": "external", "seed": 1}
        falls = step.report("knockout_stages", title, cut, FALLS, over="stage", usual=usual)
        step.conclude(stage_finding, falls)
    if cut := table.query("stage == ''"):
        sizes = " or ".join(sweep.split()[1] for sweep in cut.unique("sweep"))
        title = f"Cutting attention in the {sizes} layers around each layer (-1 is a fall of 100%)"
        usual = {"sweep": f"window {WINDOW}", "target": "external", "seed": 1}
        changes = step.report(
            "knockout_windows", title, cut, "Relative change of p(target)", usual=usual
        )
        step.conclude(window_finding, changes)
    step.finish()


if __name__ == "__main__":
    main()
