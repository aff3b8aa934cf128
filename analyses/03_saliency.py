"""03. Which flows of attention does the answer depend on?

With A[l,h,d,s] the attention that position d pays to position s, and L the mean cross-entropy of
the target's tokens (Wang et al., Eq. 5):

    gradient         S[l,d,s] = sum over heads h of |A[l,h,d,s] * dL/dA[l,h,d,s]|
    gradient_summed  S[l,d,s] = |sum over h of A * dL/dA|, as in "Label Words are Anchors"

summed over the edges of each flow in FLOWS. A longer key has a larger sum, so the first table and
figure divide it by the key's tokens. NDIF gives most users no gradients. The third method needs
none, and measures what saliency estimates:

    ablation         L with one flow's edges in one layer set to zero after the softmax, minus L

Takes gold and fake questions.

    python analyses/03_saliency.py --run runs/a
    python analyses/03_saliency.py --run runs/a --method ablation --remote

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it. docs/api.md explains each name that it takes from there.
"""

from __future__ import annotations

from typing import Any

import click
import pandas as pd

import knowstream as ks

FLOWS = {"kc": "key>context", "ck": "context>key", "kq": "key>query", "ka": "key>answer_prompt"}
METHODS = {  # file name, title, axis
    "gradient": ("saliency", "Saliency of each attention flow", "|A \u00b7 dL/dA|"),
    "gradient_summed": (
        "saliency_summed",
        "Saliency, heads summed first",
        "|\u03a3 A \u00b7 dL/dA|",
    ),
    "ablation": ("saliency_ablation", "Ablation of each flow", "Change in loss (nats)"),
}


def variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    """One flow's edges: to read, or to ablate in one layer at a time."""
    source, destination = FLOWS[experiment.flow].split(">")
    edges = case.span(source), case.span(destination)
    if edges[0][0] >= edges[1][-1]:
        raise ks.Skip(f"no {source} token comes before a {destination} token")
    answer, method = case.answer(), experiment.method
    windows = [range(layer, layer + 1) for layer in range(model.layers) if method == "ablation"]
    return [ks.Variant(case, edges=edges, answer=answer, windows=windows)]


def losses(model: ks.Model, batch: ks.Batch) -> Any:
    """Inside a trace: each variant's L."""
    logprobs = model.score(batch)
    return -logprobs / logprobs.new_tensor([len(variant.answer) for variant in batch.variants])


def trace_saliency(model: ks.Model, batch: ks.Batch) -> Any:
    """Each variant's saliency, by layer: as `gradient` has it, and as `gradient_summed` does."""
    import nnsight

    with model.trace(batch):
        attentions, outputs, sums = [], [], nnsight.save([])
        for layer in batch.layers:
            attentions.append(model.attention(layer))
            outputs.append(attentions[-1].output)
        gradients = batch.gradients(losses(model, batch), outputs)  # `with loss.backward():`
        for attention, gradient in zip(attentions, gradients, strict=True):
            edges = batch.on_edges(attention)
            terms = edges.weights * edges.gradient(gradient)  # (edge, head)
            both = model.stack([terms.abs().sum(1), terms.sum(1).abs()], 1)
            sums.append(edges.total(both * edges.earlier[:, None]))
    return model.stack(sums, 1)


def trace_ablation(model: ks.Model, batch: ks.Batch) -> Any:
    """Each variant's L, with its edges removed in the layer of one window."""
    import nnsight

    with model.trace(batch):
        for layer in batch.layers:
            model.attention(layer).remove(batch.edges)
        loss = nnsight.save(losses(model, batch))
    return loss


def rows(case: ks.Tokens, experiment: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    (variant,) = measured
    if experiment.method == "ablation":
        values = [ablated - variant.result for ablated in variant.results]
    else:
        values = [summed if "summed" in experiment.method else s for s, summed in variant.result]
    sizes = {"edges": variant.edge_count, "key_tokens": len(case.positions("key"))}
    return [{**sizes, "layer": layer, "value": value} for layer, value in enumerate(values)]


def with_measures(table: pd.DataFrame) -> pd.DataFrame:
    """Keys differ in length between conditions, and a sum over a longer key is larger."""
    return table.assign(
        edge=table.flow.map(lambda flow: FLOWS.get(flow, flow)),
        total=table.value,
        per_key_token=table.value / table.key_tokens,
        per_edge=table.value / table.edges,
    )


def finding(by_layer: pd.DataFrame) -> list[str]:
    return ks.findings.largest(by_layer, "saliency per key token", "for {edge} in layer {layer}")


def ablation_finding(by_layer: pd.DataFrame) -> list[str]:
    wording = "removing {edge} in layer {layer} {changes} the target's loss {by}"
    return ks.findings.change(by_layer, wording, "nats per key token")


@ks.script("saliency", __doc__)
@click.option(
    "--method",
    type=click.Choice(list(METHODS)),
    default="gradient",
    show_default=True,
    help="Which of the three formulas above to measure.",
)
@ks.flags.stages
def main(step: ks.Step, method: str, stages: str | None) -> None:
    cuts = step.borders(stages)
    cases = step.cases(questions=("gold", "fake"))
    experiments = [ks.Experiment("saliency", cases, method=method, flow=flow) for flow in FLOWS]
    if method == "ablation":
        step.measure(experiments, variants, trace_ablation, rows)
    else:
        how: dict[str, Any] = {"additive": True, "gradients": True, "instead": "--method ablation"}
        step.measure(experiments, variants, trace_saliency, rows, **how)

    for stored, (name, title, axis) in METHODS.items():  # each method has files of its own
        table = step.chunks("saliency").query(f"method == {stored!r}").map(with_measures)
        axes = {
            "per_key_token": f"{axis} per key token",
            "total": f"{axis}, total",
            "per_edge": f"{axis} per pair of tokens",
        }
        how = {"by": ["edge"], "cuts": cuts, "usual": {"method": stored}, "same_y": False}
        by_layer = step.report(f"{name}_summary", title, table, axes, **how)
        step.conclude(ablation_finding if stored == "ablation" else finding, by_layer)
    step.finish()


if __name__ == "__main__":
    main()
