"""10. Which attention heads carry the answer?

02 to 04 add up the heads of a layer. This script measures each head h of each layer l alone:

    knockout  log p(target) - log p(target, with the edge key>last cut in that head), as in 04
    flow      the sum of A[l,h,d,s] over the edges of each of 02's four flows
    saliency  the sum of |A[l,h,d,s] * dL/dA[l,h,d,s]| over those edges, with L as in 03
    ablation  L with the head's attention on those edges set to zero, minus L

The knockout then tests its map. One half of the questions ranks the heads. On the other half, the
top heads are cut together, and so are as many random ones. It takes gold questions, and the other
measures take gold and fake.

With `--target margin`, the knockout takes conflicts and cuts planted>last. It then measures
logit(planted answer) - logit(remembered answer), at the first token where the two differ.

    python analyses/10_heads.py --run runs/a
    python analyses/10_heads.py --run runs/a --measure flow
    python analyses/10_heads.py --run runs/a --rank-by flow --top-heads 5
    python analyses/10_heads.py --run runs/a --target margin

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it. docs/api.md explains each name that it takes from there.
"""

from __future__ import annotations

from itertools import product
from typing import Any

import click
import numpy as np
import pandas as pd

import knowstream as ks

FLOWS = {"kc": "key>context", "ck": "context>key", "kq": "key>query", "ka": "key>answer_prompt"}
SCORED = {"external": "target", "internal": "internal"}
EDGE = "key>last"
MARGIN_EDGE = "planted>last"
TOP = 10  # heads that are cut together
DRAWS = 5  # sets of random heads for each case
HEAD = ["layer", "head"]
MAPS = {  # table, the columns that mark its rows there, file name, title
    "flow": ("attention_flow_heads", {}, "attention_flow", "Attention flow"),
    "saliency": ("saliency_heads", {"method": "gradient"}, "saliency", "Saliency"),
    "ablation": ("saliency_heads", {"method": "ablation"}, "saliency_ablation", "Ablation"),
}
QUANTITIES = {
    "knockout": "the fall in {score} when the edge is cut ({unit})",
    "flow": "the summed attention on key>answer_prompt",
    "saliency": "the summed |A \u00b7 dL/dA| of key>answer_prompt",
    "ablation": "the rise in loss without key>answer_prompt (nats per token)",
}


def each_head(model: ks.Model, case: ks.Tokens, **change: Any) -> list[ks.Variant]:
    """A variant for each head number. A window is one layer, so one head changes at a time."""
    layers = range(model.layers)
    windows = [range(layer, layer + 1) for layer in layers]
    return [
        ks.Variant(case, windows=windows, heads=[(layer, head) for layer in layers], **change)
        for head in range(model.heads)
    ]


def edge_to_cut(case: ks.Tokens, experiment: ks.Experiment) -> dict[str, Any]:
    """The `edges`, the `answer` and the `rival` answer of a knockout's variants."""
    rival: list[int] = []
    if experiment.target == "margin":
        answer, rival = case.up_to_difference("planted", "internal")
    else:
        answer = case.answer(SCORED[experiment.target])
    last = list(range(len(case.prompt) - 1, len(case.prompt) + len(answer) - 1))
    ends = experiment.edge.split(">")
    sources, destinations = (last if name == "last" else case.span(name) for name in ends)
    if sources[0] >= destinations[-1]:
        raise ks.Skip(f"{experiment.edge} has no causal edge")
    return {"edges": (sources, destinations), "answer": answer, "rival": rival}


def cut_variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    return each_head(model, case, **edge_to_cut(case, experiment))


def set_variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    """The top heads together, and then in each draw as many of the other heads."""
    top, cut = experiment.top, edge_to_cut(case, experiment)
    others = [head for head in product(range(model.layers), range(model.heads)) if head not in top]
    draws = np.random.RandomState([experiment.seed, case.salt])
    sets = [top] + [draws.permutation(others)[: len(top)].tolist() for _ in range(DRAWS)]
    return [ks.Variant(case, windows=[range(model.layers)], heads=heads, **cut) for heads in sets]


def trace_cut(model: ks.Model, batch: ks.Batch) -> Any:
    """Each variant's log p(target) or margin, with its edges cut in one window, or in no layer."""
    import nnsight

    rivals = [variant.rival[-1] for variant in batch.variants if variant.rival]
    with model.trace(batch):
        for layer in batch.layers:
            model.cut(layer, batch.edges)  # minus infinity before the softmax, in variant.heads
        score = nnsight.save(model.margins(batch, rivals) if rivals else model.score(batch))
    return score


def cut_rows(case: ks.Tokens, experiment: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    return [
        {"layer": layer, "head": head, "logp_clean": variant.result, "logp_cut": logp}
        for head, variant in enumerate(measured)
        for layer, logp in enumerate(variant.results)
    ]


def set_rows(case: ks.Tokens, experiment: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    return [
        {"control": draw > 0, "draw": draw, "logp_clean": v.result, "logp_cut": v.results[0]}
        for draw, v in enumerate(measured)
    ]


def flow_variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    """One flow's edges: to read in all heads at once, or to ablate in one head at a time."""
    source, destination = FLOWS[experiment.flow].split(">")
    edges = case.span(source), case.span(destination)
    if edges[0][0] >= edges[1][-1]:
        raise ks.Skip(f"no {source} token comes before a {destination} token")
    if experiment.table == "attention_flow_heads":
        return [ks.Variant(case, edges=edges)]
    if experiment.method == "ablation":
        return each_head(model, case, edges=edges, answer=case.answer())
    return [ks.Variant(case, edges=edges, answer=case.answer())]


def trace_flow(model: ks.Model, batch: ks.Batch) -> Any:
    """The attention on each variant's edges: (variant, head, layer)."""
    import nnsight

    with model.trace(batch):
        sums = nnsight.save([])
        for layer in batch.layers:
            edges = batch.on_edges(model.attention(layer))  # its weights are (edge, head)
            sums.append(edges.total(edges.weights * edges.earlier[:, None]))
    return model.stack(sums, 2)


def losses(model: ks.Model, batch: ks.Batch) -> Any:
    """Inside a trace: each variant's L, the mean cross-entropy of the target's tokens."""
    logprobs = model.score(batch)
    return -logprobs / logprobs.new_tensor([len(variant.answer) for variant in batch.variants])


def trace_saliency(model: ks.Model, batch: ks.Batch) -> Any:
    """The saliency of each variant's edges: (variant, head, layer)."""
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
            sums.append(edges.total(terms.abs() * edges.earlier[:, None]))
    return model.stack(sums, 2)


def trace_ablation(model: ks.Model, batch: ks.Batch) -> Any:
    """Each variant's L, with its edges removed from its head in the layer of one window."""
    import nnsight

    with model.trace(batch):
        for layer in batch.layers:
            model.attention(layer).remove(batch.edges)
        loss = nnsight.save(losses(model, batch))
    return loss


def flow_rows(case: ks.Tokens, experiment: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    if measured[0].windows:
        by_head = [[ablated - v.result for ablated in v.results] for v in measured]
    else:
        by_head = measured[0].result
    sizes = {"edges": measured[0].edge_count, "key_tokens": len(case.positions("key"))}
    return [
        {"head": head, **sizes, "layer": layer, "value": value}
        for head, by_layer in enumerate(by_head)
        for layer, value in enumerate(by_layer)
    ]


def measure_flows(step: ks.Step, measure: str) -> None:
    (table, columns, *_), cases = MAPS[measure], step.cases(("gold", "fake"))
    experiments = [ks.Experiment(table, cases, **columns, flow=f, per_head=True) for f in FLOWS]
    if measure == "flow":
        step.measure(experiments, flow_variants, trace_flow, flow_rows, additive=True)
    elif measure == "saliency":
        how: dict[str, Any] = {"additive": True, "gradients": True, "instead": "--measure ablation"}
        step.measure(experiments, flow_variants, trace_saliency, flow_rows, **how)
    else:
        step.measure(experiments, flow_variants, trace_ablation, flow_rows)


def matching(table: pd.DataFrame, columns: dict[str, Any]) -> pd.DataFrame:
    """The rows that have these values."""
    for column, value in columns.items() if len(table) else ():
        table = table[table[column] == value]
    return table


def ranking(step: ks.Step, rank_by: str, cases: list[ks.Case], cut: dict[str, Any]) -> list[Any]:
    """Each (layer, head), from the largest mean over these cases' questions to the smallest."""
    name, columns = ("knockout_heads", cut) if rank_by == "knockout" else MAPS[rank_by][:2]
    columns = columns if rank_by == "knockout" else {**columns, "flow": "ka"}
    if (table := matching(step.gathered(name, cases), columns)).empty:
        return []
    values = table.logp_clean - table.logp_cut if rank_by == "knockout" else table.value
    means = values.groupby([table[c] for c in ("id", *HEAD)]).mean().groupby(HEAD).mean()
    ranked = means.sort_values(ascending=False, kind="stable").index
    return [(int(layer), int(head)) for layer, head in ranked]


def measure_cuts(step: ks.Step, cut: dict[str, Any], rank_by: str, count: int | None) -> str:
    """Map the heads on all questions, rank them on one half, and cut the top ones on the other.
    Returns the name of those."""
    step.check_spans(*cut["edge"].split(">"))
    cases = step.conflicts() if cut["target"] == "margin" else step.cases(("gold",))
    is_dry = step.options.dry_run
    first, second = ([c for c in cases if ks.half_of(c.question) == half] for half in (0, 1))
    if count and count > (most := step.layers * step.heads // 2):
        raise ks.UserError(f"A control needs as many heads again. Give --top-heads {most} at most.")
    if rank_by != "knockout" and first and not is_dry and not ranking(step, rank_by, first, cut):
        raise ks.UserError(f"--rank-by {rank_by} needs 10_heads.py --measure {rank_by} first.")
    step.measure([ks.Experiment("knockout_heads", cases, **cut)], cut_variants, trace_cut, cut_rows)

    ranked = ranking(step, rank_by, first, cut)
    top = sorted(ranked[: count or min(TOP, len(ranked) // 2)])
    name = f"{rank_by}: " + " ".join(f"{layer}.{head}" for layer, head in top)
    if not top and not is_dry:
        ks.warn("no question of the first half ranks the heads, so none are put to the test.")
        return name
    data = {"top": top or [(0, 0)]}  # A dry run has no ranking yet, and any head costs the same.
    sets = ks.Experiment("knockout_head_sets", second, data, heads=name, **cut, seed=step.seed)
    step.measure([sets], set_variants, trace_cut, set_rows, whole=True)
    step.explain_n(first, "that ranked the heads")
    return name


def strongest(summary: pd.DataFrame, by: list[str], sign: int) -> pd.DataFrame:
    """The five heads with the largest means of this sign. Rounding ranks none of them."""
    shown = ks.stats.printable(summary).sort_values("mean", ascending=sign < 0, kind="stable")
    shown = shown[~ks.stats.is_below(shown) & (sign * shown["mean"] > 0)]
    shown = shown.groupby(["group", *by]).head(5).sort_values(["group", *by], kind="stable")
    shown = shown.assign(rank=shown.groupby(["group", *by]).cumcount() + 1, statistic="mean")
    return ks.stats.brief(shown, [*by, "rank", *HEAD], "statistic")


def score_of(target: str | None) -> str:
    return "the margin" if target == "margin" else "log p(target)"


def unit_of(score: str) -> str:
    return "logits" if score == "the margin" else "nats"


def head_maps(shown: pd.DataFrame, legend: str, **panels: Any) -> Any:
    """A map of layers and heads for each panel and condition. Conditions share their scale."""
    maps = {}
    reaches = shown["mean"].abs().groupby([shown[name] for name in panels], observed=True)
    shown = shown.assign(reach=reaches.transform("max"))
    for names, part in ks.charts.panels(shown, **panels, condition=None):
        reach = part.reach.iloc[0]
        maps[", ".join(names)] = ks.charts.heatmap(part, "layer", "head", legend, reach, False)
    return ks.charts.grid(maps, shown.condition.nunique()).resolve_scale(color="independent")


def summarise_flows(step: ks.Step, table: ks.Chunks, name: str, title: str) -> pd.DataFrame:
    summary = ks.stats.summarise(table, ["flow", *HEAD])
    step.summary(f"{name}_heads_summary", summary, f"{title}, by layer and head.")

    def plot(shown: pd.DataFrame) -> Any:
        return head_maps(shown, title, flow=[*FLOWS])

    step.figures(f"{name}_heads", f"{title}, by head", summary, plot)
    return summary[summary.flow == "ka"]


def summarise_cuts(step: ks.Step, table: ks.Chunks) -> pd.DataFrame:
    title = "Fall in {} when an edge is cut in one head"
    table = table.map(lambda rows: rows.assign(value=rows.logp_clean - rows.logp_cut))
    summary = ks.stats.summarise(table, ["edge", "target", *HEAD])
    step.summary("knockout_heads_summary", summary, title.format("the target's score") + ".")

    def plot(shown: pd.DataFrame) -> Any:
        return head_maps(shown, unit_of(score_of(shown.target.iloc[0])).capitalize(), edge=None)

    usual = {"edge": EDGE, "target": "external"}
    for target, rows in summary.groupby("target"):
        step.figures("knockout_heads", title.format(score_of(target)), rows, plot, usual)
    return summary


def losses_of_sets(table: pd.DataFrame) -> pd.DataFrame:
    table["cut"] = table.control.map({False: "top", True: "random"})
    table["loss"] = table.logp_clean - table.logp_cut
    table["d"] = np.exp(table.logp_clean) * -np.expm1(-table.loss)
    table["d"] = table.d.where(table.target != "margin")
    return ks.stats.long(table, ["loss", "d"])


def summarise_sets(step: ks.Step, table: ks.Chunks) -> pd.DataFrame:
    values, by = table.map(losses_of_sets), ["heads", "edge", "target", "seed", "measure"]
    paired = ks.stats.differences(values, by, "cut", "random").drop(columns="minus")
    paired = paired.assign(cut="top - random", questions="shared", shown=True)
    summary = pd.concat([ks.stats.summarise(values, [*by, "cut"]), paired])
    caption = (
        "Cutting the top heads, or as many random ones, on questions that did not rank them. "
        "`loss` is the fall in log p(target), or in the margin, and `d` that in p(target)."
    )
    step.summary("knockout_head_sets_summary", summary, caption)
    return summary[summary.measure == "loss"]


def summarise(step: ks.Step, measure: str) -> list[pd.DataFrame]:
    """Write the summaries of one measure. Returns those by head and of the top heads together."""
    heads = sets = pd.DataFrame()
    if measure in MAPS:
        stored, columns, name, title = MAPS[measure]
        if table := step.chunks(stored).map(lambda rows: matching(rows, columns)):
            heads = summarise_flows(step, table, name, title)
    elif table := step.chunks("knockout_heads"):
        heads = summarise_cuts(step, table)
        if table := step.chunks("knockout_head_sets"):
            sets = summarise_sets(step, table)
    return [heads, sets]


def finding(heads: pd.DataFrame, sets: pd.DataFrame, quantity: str, score: str) -> list[str]:
    unit = unit_of(score)
    said = ks.findings.largest(heads, quantity, "in head {head} of layer {layer}")
    if score == "the margin":
        against = ks.stats.headline(heads).query("mean < 0")
        wording = "of the heads that work against the planted answer, cutting {layer}.{head} "
        wording += "{changes} the margin {by}"
        said += ks.findings.change(against, wording, unit, ("lowers", "raises"))
    wording = f"cutting the top heads together {{changes}} {score} {{by}}, relative to random ones"
    paired = matching(sets, {"cut": "top - random"})
    return said + ks.findings.change(paired, wording, unit, ("lowers", "raises"))


@ks.script("heads", __doc__)
@click.option(
    "--measure",
    type=click.Choice(["knockout", *MAPS]),
    default="knockout",
    show_default=True,
    help="What to measure in each head. The next four options are for the knockout.",
)
@click.option(
    "--edge",
    type=ks.flags.Edge(),
    multiple=True,
    help=f"Cut this one edge, between built-in spans or your own. [default: {EDGE}, or "
    f"{MARGIN_EDGE} for the margin]",
)
@click.option(
    "--target",
    type=click.Choice([*SCORED, "margin"]),
    help="Score the model's answer with the passage, the closed-book one, or in conflicts the "
    "planted answer minus the remembered one. [default: external]",
)
@click.option(
    "--rank-by",
    type=click.Choice(["knockout", "flow", "saliency"]),
    help="Rank the heads by their cut, or by an earlier --measure from the key to the answer "
    "prompt. [default: knockout]",
)
@click.option(
    "--top-heads", type=ks.flags.COUNT, help=f"Cut so many heads together. [default: {TOP}]"
)
def main(
    step: ks.Step,
    measure: str,
    edge: tuple[str, ...],
    target: str | None,
    rank_by: str | None,
    top_heads: int | None,
) -> None:
    if len(set(edge)) > 1:
        raise ks.UserError("Give one --edge, and run the command again for each further one.")
    cut: dict[str, Any] = {}
    top: dict[str, Any] = {}
    if measure == "knockout":
        usual = MARGIN_EDGE if target == "margin" else EDGE
        cut = {"edge": edge[0] if edge else usual, "target": target or "external"}
        top = {
            "heads": measure_cuts(step, cut, rank_by or "knockout", top_heads),
            "seed": step.seed,
        }
    elif edge or target or rank_by or top_heads:
        raise ks.UserError(
            "--edge, --target, --rank-by and --top-heads are for --measure knockout. Leave them "
            "out."
        )
    else:
        measure_flows(step, measure)

    heads, sets = summarise(step, measure)
    for other in ("knockout", *MAPS):  # A summary that is not written again counts as out of date.
        if other != measure:
            summarise(step, other)
    score = score_of(target)
    quantity = QUANTITIES[measure].format(score=score, unit=unit_of(score))
    step.conclude(finding, matching(heads, cut), matching(sets, cut | top), quantity, score)
    results = {}
    if len(heads):
        below = ks.stats.is_below(ks.stats.headline(heads)).sum()
        quantity += f"\n({below} means are below their rounding, and have no rank)" if below else ""
        results[f"The top heads by {quantity}"] = strongest(heads, [*cut, "condition"], 1)
        results["The top heads with the opposite sign"] = strongest(heads, [*cut, "condition"], -1)
    title = f"Fall in {score} in {unit_of(score)}, on questions that did not rank the heads"
    results[title] = ks.stats.brief(sets, ["heads", *cut, "seed", "condition"], "cut")
    step.finish(results)


if __name__ == "__main__":
    main()
