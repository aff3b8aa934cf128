"""04. What happens to the answer when one span may not attend to another?

Puts minus infinity on the edges source>destination before the softmax, in every head of some
neighbouring layers. By default it runs both papers' experiments:

    stages   key>query in each stage, for questions under gold, hard, hard_minus and random:
             d = p(target) - p(target, cut)                              (Wang et al., Eq. 6)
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
EXPERIMENT = ["edge", "sweep", "target", "seed"]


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
    p_clean, d_relative = np.exp(table.logp_clean), -np.expm1(table.logp_cut - table.logp_clean)
    return table.assign(p_clean=p_clean, d_relative=d_relative, d=p_clean * d_relative)


def summarise_stages(step: ks.Step, table: ks.Chunks) -> pd.DataFrame:
    values = table.map(lambda chunk: ks.stats.long(chunk, ["d", "d_relative", "p_clean"]))
    by = [*EXPERIMENT, "control", "measure", "stage"]
    summary = ks.stats.summarise(values, by)
    caption = "Knockout by stage: d = p(target) - p(target, cut), and d_relative = d / p(target)."
    step.summary("knockout_stages", summary, caption)
    # A key is copied freely under one condition and forced under another (`key_source`). Few
    # questions would have one source under all conditions, so each condition is averaged apart.
    alone = [values.query(f"condition == {name!r}") for name in table.unique("condition")]
    by_source = pd.concat(ks.stats.summarise(part, ["key_source", *by]) for part in alone)
    by_source = by_source.assign(questions="all")
    step.summary("knockout_key_sources", by_source, f"{caption} By key source.")
    minus_gold = ks.stats.differences(values, by, "condition", "gold")
    step.summary("knockout_stage_differences", minus_gold, f"{caption} Minus gold.")

    def plot(shown: pd.DataFrame) -> Any:
        panels = {}
        for measure, legend in (("d", "d"), ("d_relative", "d / p(target)")):
            reach = shown["mean"][shown.measure == measure].abs().max()
            for control, cut in shown[shown.measure == measure].groupby("control"):
                title = f"{legend}, {'control' if control else 'cutting ' + cut.edge.iloc[0]}"
                panels[title] = ks.charts.heatmap(cut, "stage", "condition", legend, reach, True)
        return ks.charts.grid(panels, shown.control.nunique()).resolve_scale(color="independent")

    usual = {"edge": "key>query", "sweep": by_stages(step, None), "target": "external", "seed": 1}
    title = "Fall in the target's probability when a stage is cut"
    step.figures("knockout_stages", title, summary, plot, usual)
    if not step.options.key_source:
        step.figures("knockout_stages", title, by_source, plot, {**usual, "key_source": None})
    return summary[summary.measure == "d"]


def summarise_windows(step: ks.Step, table: ks.Chunks) -> pd.DataFrame:
    values = table.map(lambda chunk: chunk.assign(value=-chunk.d_relative))
    by = [*EXPERIMENT, "control"]
    summary, overall = ks.stats.summarise(values, [*by, "layer"]), ks.stats.summarise(values, by)
    caption = "Relative change of p(target) when a window of layers is cut"
    step.summary("knockout_windows", summary, f"{caption}, by its centre.")
    step.summary("knockout_windows_overall", overall, f"{caption}: mean over windows.")
    minus_gold = ks.stats.differences(values, by, "condition", "gold")
    step.summary("knockout_window_differences", minus_gold, f"{caption}, minus gold.")

    def plot(shown: pd.DataFrame) -> Any:
        y, x = "Relative change of p(target)", "Centre of the window (layer)"
        curves = shown.groupby(["edge", "control"])
        panels = {f"{edge}, control" if control else edge: c for (edge, control), c in curves}
        return ks.charts.curves(panels, y, step.layers, columns=3, x_title=x, same_y=True)

    usual = {"sweep": f"window {WINDOW}", "target": "external", "seed": 1}
    step.figures("knockout_windows", caption, summary, plot, usual)
    return overall


def finding(summary: pd.DataFrame) -> list[str]:
    """Of the summary by stage, which has falls, or of the one over windows, which has changes."""
    names = {"external": "the target's", "internal": "the closed-book answer's"}
    summary = summary.assign(whose=summary.target.map(names))
    if "stage" in summary:
        wording = "cutting {edge} in stage {stage} {changes} {whose} probability {by}"
        return ks.findings.change(summary, wording, verbs=("lowers", "raises"))
    wording = "cutting {edge} {changes} {whose} probability {by}, as a mean over all windows"
    # An edge that is also cut closed book gets two sentences: without a passage, and with one.
    is_closed = summary.condition == "closed_book"
    edges, parts = summary.edge[is_closed].unique(), []
    for is_edge in (summary.edge == edge for edge in edges):
        parts += [summary[is_edge & is_closed], summary[is_edge & ~is_closed]]
    parts.append(summary[~summary.edge.isin(edges)])
    return [said for part in parts for said in ks.findings.change(part, wording, "%")]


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
    of_stages, of_windows = step.cases(BY_RELEVANCE), step.cases(subjects=WITH_AND_WITHOUT)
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
        experiments += [
            ks.Experiment("knockout", cases, data, edge=name, control=control, **same)
            for control in ((False, True) if data["studied"] else (False,))
        ]
    step.measure(experiments, variants, trace, rows)

    table, results = step.chunks("knockout").map(with_effects), {}
    asked = pd.DataFrame([experiment.columns for experiment in experiments]).drop_duplicates()
    if stage_rows := table.query("stage != ''"):
        summary = summarise_stages(step, stage_rows).merge(asked)
        by = ["edge", "control", "condition"]
        step.conclude(finding, summary)
        title = "Fall in probability when a stage is cut: d = p(target) - p(target, cut)"
        results[title] = ks.stats.brief(summary, by, "stage")
    if window_rows := table.query("stage == ''"):
        overall = summarise_windows(step, window_rows).merge(asked)
        step.conclude(finding, overall)
        title = "Relative change of p(target), mean over the windows (-1 is a fall of 100%)"
        results[title] = ks.stats.brief(overall, ["edge", "control"], "condition")
    step.finish(results)


if __name__ == "__main__":
    main()
