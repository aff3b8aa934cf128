"""02. In which layers does the model's answer flow from the passage to the question and the output?

With A[l,h,d,s] the attention that position d pays to the earlier position s (Wang et al., Eq. 4):

    flow(X>Y, l) = sum over heads h, s in X, d in Y, s != d of A[l,h,d,s]

for key>context (kc), context>key (ck), key>query (kq) and key>answer prompt (ka). A longer key has
a larger sum, so the first table and figure divide it by the key's tokens. And what each token s
contributes to the last prompt token T (Ghosh et al.), averaged over a span:

    contribution(s, l) = || sum over h of A[l,h,T,s] * W_O[h] v[l,h,s] ||

Flows take every question with a passage. Contributions take gold and fake questions, and
closed_book, gold and random for facts and for questions with a subject.

    python analyses/02_attention_flow.py --run runs/a
    python analyses/02_attention_flow.py --run runs/a --flow 'subject>answer_prompt'

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it. docs/api.md explains each name that it takes from there.
"""

from __future__ import annotations

from typing import Any

import click
import pandas as pd

import knowstream as ks

FLOWS = {"kc": "key>context", "ck": "context>key", "kq": "key>query", "ka": "key>answer_prompt"}
SOURCES = {  # a span, and the part of it to leave out
    "subject": ("subject", ""),
    "key": ("key", ""),
    "other_context": ("context", "key"),
    "other_query": ("query", "subject"),
}
WITH_PASSAGE = ("gold", "fake", "hard", "hard_minus", "random")
WITH_AND_WITHOUT = ("closed_book", "gold", "random")


def variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    """The edges to read in one case."""
    if experiment.table == "attention_contribution":
        case, (span, without) = case.as_control(), SOURCES[experiment.source]
        if not (sources := set(case.positions(span)) - set(case.positions(without))):
            raise ks.Skip(f"no {experiment.source} span")
        return [ks.Variant(case, edges=([*sources], [len(case.prompt) - 1]), is_flow=False)]
    flow, is_control, _ = experiment.flow.partition(", control")
    source, destination = FLOWS.get(flow, flow).split(">")
    spans = {name: case.span(name) for name in (source, destination)}
    if is_control and spans[source][0] < spans[destination][-1]:  # else both are skipped
        spans[experiment.studied] = case.control(experiment.studied, experiment.seed)
    answer = case.answer() if "last" in spans else []
    edges = spans[source], spans[destination]
    variant = ks.Variant(case, edges=edges, answer=answer, is_flow=True)
    if not variant.edge_count:
        raise ks.Skip(f"no {source} token comes before a {destination} token")
    return [variant]


def trace(model: ks.Model, batch: ks.Batch) -> Any:
    """Each variant's sum over its edges, by layer."""
    import nnsight

    with model.trace(batch):
        sums = nnsight.save([])
        for layer in batch.layers:
            attention = model.attention(layer)
            edges = batch.on_edges(attention, is_flow=True)  # its weights are (edge, head)
            flow = edges.total(edges.weights.sum(1) * edges.earlier)
            edges = batch.on_edges(attention, is_flow=False)
            taken = edges.weights[..., None] * edges.values  # (edge, head, d_head)
            contribution = edges.total(model.project(layer, taken.flatten(1)).norm(dim=-1))
            sums.append(flow + contribution.to(flow.device))  # for each variant, one of them is 0
    return model.stack(sums, 1)


def rows(case: ks.Tokens, experiment: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    (variant,) = measured
    by_layer, tokens = enumerate(variant.result), len(variant.sources)
    if not variant.is_flow:
        return [{"layer": n, "value": total / tokens, "tokens": tokens} for n, total in by_layer]
    key_tokens = len(case.span(experiment.studied)) if experiment.studied else tokens
    sizes = {"edges": variant.edge_count, "key_tokens": key_tokens}
    return [{**sizes, "layer": layer, "value": total} for layer, total in by_layer]


def with_measures(table: pd.DataFrame) -> pd.DataFrame:
    """Keys differ in length between conditions, and a sum over a longer key is larger."""
    return table.assign(
        edge=table.flow.map(lambda flow: FLOWS.get(flow, flow)),
        total=table.value,
        per_key_token=table.value / table.key_tokens,
        per_edge=table.value / table.edges,
    )


def flow_axes(flows: list[str]) -> dict[str, str]:
    """The measures, with the one that compares conditions fairly first."""
    is_of_key = set(flows) <= set(FLOWS)
    return {
        "per_key_token": f"Attention per {'key token' if is_of_key else 'token of the span'}",
        "total": "Total attention",
        "per_edge": "Attention per pair of tokens",
    }


def flow_finding(by_layer: pd.DataFrame, flow: str) -> list[str]:
    quantity = "the attention flow {edge}" + (" per key token" if flow in FLOWS else " per token")
    return ks.findings.largest(by_layer[by_layer.flow == flow], quantity, "in layer {layer}")


def contribution_finding(by_layer: pd.DataFrame) -> list[str]:
    quantity = "a token's contribution to the last prompt token"
    return ks.findings.largest(by_layer, quantity, "for the span {source} in layer {layer}")


@ks.script("attention_flow", __doc__)
@click.option(
    "--flow",
    type=ks.flags.Edge(),
    multiple=True,
    help="Measure this flow instead, between built-in spans or your own. A control replaces "
    "your span, or else the key, by as many other tokens. Can be repeated.",
)
@ks.flags.stages
def main(step: ks.Step, flow: tuple[str, ...], stages: str | None) -> None:
    ks.stages.check(stages or "quarters", step.layers)
    cases = step.cases(WITH_PASSAGE, WITH_AND_WITHOUT if flow else ())
    experiments = []
    for name in flow or FLOWS:
        data = {"studied": step.studied_span(FLOWS.get(name, name)), "seed": step.seed}
        experiments.append(ks.Experiment("attention_flow", cases, data, flow=name))
        if flow and data["studied"]:
            control = f"{name}, control {step.seed}"
            experiments.append(ks.Experiment("attention_flow", cases, data, flow=control))
    cases = [] if flow else step.cases(questions=("gold", "fake"), subjects=WITH_AND_WITHOUT)
    experiments += [ks.Experiment("attention_contribution", cases, source=s) for s in SOURCES]
    step.measure(experiments, variants, trace, rows, additive=True)

    cuts = step.borders(stages)
    results = {}
    if table := step.chunks("attention_flow").map(with_measures):
        title = "Attention flow: weights summed over heads"
        flows = table.unique("flow")
        has_control = any(", control" in name for name in flows)  # which shares its flow's axis
        how: dict[str, Any] = {"by": ["edge"], "cuts": cuts, "same_y": has_control}
        by_layer = step.report("attention_flow_summary", title, table, flow_axes(flows), **how)
        for name in flow or ("kq", "ka"):
            step.conclude(flow_finding, by_layer, name)
        if stages == "fit":
            spread = ks.stages.fit_spread(table)
            step.summary("stage_borders", spread, "Fitted stages, and their spread.")
            results["Fitted stages (layers)"] = spread
    table = step.chunks("attention_contribution")
    opening = {case.id for case in cases for start, _ in case.spans.get("subject", []) if not start}
    if opening and not step.run.info.get("has_bos"):
        ks.warn(
            f"{len(opening)} subjects open their closed-book prompt. Heads put unused attention on "
            "the first token, which inflates those contributions. The claims leave them out."
        )
    title = "Attention contribution to the last prompt token"
    axis = "Contribution per token (L2 norm)"
    by_layer = step.report("attention_contribution_summary", title, table, axis)
    step.conclude(contribution_finding, by_layer)
    step.finish(results)


if __name__ == "__main__":
    main()
