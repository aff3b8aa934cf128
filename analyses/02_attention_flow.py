"""02. In which layers does the answer in the passage reach the question and the output?

With A[l,h,d,s] the attention that position d pays to the earlier position s (Wang et al., Eq. 4):

    flow(X>Y, l) = sum over heads h, s in X, d in Y, s != d of A[l,h,d,s]

for key>context (kc), context>key (ck), key>query (kq) and key>answer prompt (ka). And what each
token s contributes to the last prompt token T (Ghosh et al.), averaged over a span:

    contribution(s, l) = || sum over h of A[l,h,T,s] * W_O[h] v[l,h,s] ||

Flows take every question with a passage. Contributions take gold and fake questions, and
closed_book, gold and random for facts and for questions with a subject. Where a case has several
passages, the flow from each to the query and the answer prompt is measured too.

    python analyses/02_attention_flow.py --run runs/a
    python analyses/02_attention_flow.py --run runs/a --per-head

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd
from knowstream.results.flows import report_flows
from knowstream.results.heads import report_heads
from knowstream.tables import Cell

from knowstream import cli
from knowstream.filling import Wanted
from knowstream.model import flows
from knowstream.results import charts, passages, stats
from knowstream.results import stages as depth
from knowstream.step import Step

if TYPE_CHECKING:
    from torch import Tensor

    from knowstream.model.attention import Attention
    from knowstream.model.tokens import Tokens
    from knowstream.model.traced import Model

SOURCES = ("subject", "key", "other_context", "other_query")


def measure(model: Model, cases: list[Tokens], cells: list[Cell]) -> list[dict[str, Any]]:
    """One pass gives all: the cells that name a `flow`, a `source` or a passage's `destination`."""
    import torch

    of_flows, of_sources, of_passages = (
        [cell for cell in cells if name in cell] for name in ("flow", "source", "destination")
    )
    prompts, rows = [case.prompt for case in cases], []
    starts = [case.spans["context"][0] if of_flows or of_passages else -1 for case in cases]
    past = model.read([ids[:start] for ids, start in zip(prompts, starts, strict=True)])
    totals = flows.totals(model, cases, of_flows)
    received = [torch.zeros(len(of_passages), model.layers, len(c.passages())) for c in cases]

    for batch in model.pieces(past, prompts):  # one, unless a prompt is long
        sums = flows.Sums(batch, cases, of_flows)
        with model.trace(batch):
            for layer in model.walk():
                attention = model.attention(layer)
                for row, queries in sums.blocks:
                    paid = attention.weights(row, queries)  # (head, query, key)
                    totals[row, :, layer] += sums.of(paid, row, queries)
                for row, case in enumerate(cases):
                    for index, cell in enumerate(of_passages):
                        if at := batch.queries(row, case.spans[cell["destination"]]):
                            paid = attention.weights(row, slice(at[0], at[-1] + 1))
                            paid = paid[:, [query - at[0] for query in at]].sum((0, 1)).cpu()
                            each = [paid[batch.keys(row, own)].sum() for own in case.passages()]
                            received[row][index, layer] += torch.stack(each)
                for row, case in enumerate(cases if of_sources and not batch.followed else []):
                    spans = [
                        batch.keys(row, source_positions(case, c["source"])) for c in of_sources
                    ]
                    last, keys = batch.lengths[row] - 1, [key for span in spans for key in span]
                    norms = contributions(model, layer, attention, row, last, keys).norm(dim=-1)
                    for cell, own in zip(of_sources, norms.split([*map(len, spans)]), strict=True):
                        found = {"layer": layer, "value": float(own.mean()), "tokens": len(own)}
                        rows.append({"case": case.key, **cell, **found})
            model.keep(batch)

    rows += [
        {"case": case.key, **cell, "passage": index, "tokens": len(passage), "layer": layer}
        | {"value": value}
        for case, own in zip(cases, received, strict=True)
        for cell, of_cell in zip(of_passages, own, strict=True)
        for index, passage in enumerate(case.passages())
        for layer, value in enumerate(of_cell[:, index].tolist())
    ]
    return flows.head_rows(cases, of_flows, totals) + rows


measure_flows = measure_contributions = measure


def source_positions(case: Tokens, source: str) -> list[int]:
    span, without = {
        "other_context": ("context", "key"),
        "other_query": ("query", "subject"),
    }.get(source, (source, ""))
    return sorted(set(case.positions(span)) - set(case.positions(without)))


def contributions(
    model: Model,
    layer: int,
    attention: Attention,
    row: int,
    query: int = 0,
    keys: list[int] | slice = slice(None),
) -> Tensor:
    """What each of these keys adds to the attention output of one query: (key, d_model).

    W_O is applied by calling the projection, since a remote job cannot read weights. A row of
    zeros gives its bias, and the inputs are scaled up so that in 16 bits they outweigh it.
    """
    import torch

    weights = attention.weights(row, slice(query, query + 1)).transpose(1, 2)
    weighted = weights[:, keys] * attention.values(row)[:, keys]
    inputs = weighted.transpose(0, 1).flatten(1)  # (key, head * d_head)
    scale = inputs.abs().amax(1, keepdim=True).clamp(min=1e-30) / 16
    padded = torch.cat([inputs / scale, torch.zeros_like(inputs[:1])])
    projected = model.projections[layer](padded.to(attention.value_states.dtype)).float()
    return (projected[:-1] - projected[-1]) * scale.to(projected.device)


def cost(case: Tokens, cells: list[Cell]) -> tuple[int, float]:
    """For --dry-run: a batch's passes, and the tokens that one case sends through the model."""
    return 2 if all("source" in cell for cell in cells) else 1, case.own_length()


def lacks_source(case: Tokens, cell: Cell) -> str | None:
    return None if source_positions(case, cell["source"]) else f"no {cell['source']} span"


def report_contributions(step: Step, rows: pd.DataFrame, cuts: list[int]) -> pd.DataFrame:
    title = "Attention contribution to the last prompt token"
    by_layer = stats.summarise(rows, ["source", "layer"])
    overall = stats.summarise(rows, ["source"])
    against_gold = stats.differences(rows, ["source"], "condition", "gold")
    name = "attention_contribution"
    step.outputs.summary(f"{name}_summary", by_layer, f"{title}, by layer.")
    step.outputs.summary(f"{name}_overall", overall, f"{title}: the mean over layers.")
    step.outputs.summary(f"{name}_differences", against_gold, f"{title}, minus gold.")

    def plot(shown: pd.DataFrame) -> Any:
        panels = {charts.label(source): shown[shown.source == source] for source in SOURCES}
        y_title = "Contribution per token (L2 norm)"
        return charts.curves(panels, y_title, step.layers, columns=2, cuts=cuts, same_y=True)

    step.outputs.figures(name, title, by_layer, plot)
    return stats.brief(overall, ["condition"], "source")


@cli.script("attention_flow", __doc__)
@cli.stages
@cli.per_head(help="Also give each head's flows, for gold and fake.")
def main(step: Step, stages: str | None, per_head: bool = False) -> None:
    depth.check(stages or "quarters", step.layers)
    of_flows = step.cases(questions=("gold", "fake", "hard", "hard_minus", "random"))
    of_sources = step.cases(questions=("gold", "fake"), subjects=("closed_book", "gold", "random"))
    of_heads = step.cases(questions=("gold", "fake")) if per_head else []
    by_flow = [{"flow": flow} for flow in flows.FLOWS]
    wanted = [
        Wanted("attention_flow", of_flows, by_flow, flows.lacks),
        Wanted(
            "attention_flow_heads",
            of_heads,
            [{**c, "per_head": True} for c in by_flow],
            flows.lacks,
        ),
        Wanted(
            "passage_flow",
            [case for case in of_flows if case.passages],
            [{"destination": span} for span in ("query", "answer_prompt")],
            lambda case, cell: case.lacks(cell["destination"]),
        ),
        Wanted(
            "attention_contribution", of_sources, [{"source": s} for s in SOURCES], lacks_source
        ),
    ]
    step.fill_together(wanted, measure, cost=cost)

    results, cuts = {}, step.borders(stages)
    if len(rows := step.rows("attention_flow", compact=True)):
        title = "Attention flow"
        by_stage = report_flows(step, "attention_flow", rows, cuts, title, "Summed attention")
        results["Attention flow, mean over each stage's layers"] = by_stage
        if stages == "fit":
            spread = depth.fit_spread(step.run.table("attention_flow"))
            step.outputs.summary("stage_borders", spread, "Fitted stages, and their spread.")
            results["Fitted stages"] = spread
    if len(rows := step.rows("attention_contribution", compact=True)):
        results["Contribution per token, mean over layers"] = report_contributions(step, rows, cuts)
    if len(rows := step.rows("passage_flow")):
        results["Flow from each passage, mean over layers"] = passages.report_flow(step, rows, cuts)
    if len(rows := step.rows("attention_flow_heads", compact=True)):
        top = report_heads(step, "attention_flow", rows, "Attention flow")
        results["The heads with the most flow from the key to the answer prompt"] = top
    step.finish(results)


if __name__ == "__main__":
    main()
