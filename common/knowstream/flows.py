"""Wang et al.'s flows between spans, which 02 measures by attention and 03 by saliency."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd

from knowstream.model.tokens import Tokens, count_edges
from knowstream.results import charts, stages, stats
from knowstream.tables import Cell

if TYPE_CHECKING:
    from knowstream.model.batch import Batch, Edges
    from knowstream.step import Step

FLOWS = {  # source, destination
    "kc": ("key", "context"),
    "ck": ("context", "key"),
    "kq": ("key", "query"),
    "ka": ("key", "answer_prompt"),
}


def lacks(case: Tokens, cell: Cell) -> str | None:
    source, destination = FLOWS[cell["flow"]]
    if missing := case.lacks(source, destination):
        return missing
    possible = case.spans[source][0] < case.spans[destination][-1]
    return None if possible else f"no {source} token comes before a {destination} token"


def edges(batch: Batch, cases: list[Tokens], flow: str) -> Edges:
    return batch.edges(*([case.spans[span] for case in cases] for span in FLOWS[flow]))


def as_rows(cases: list[Tokens], cells: list[Cell], values: Any) -> list[dict[str, Any]]:
    """Table rows from values indexed (case, cell, layer)."""
    rows = []
    for case, of_case in zip(cases, values.tolist(), strict=True):
        for cell, of_cell in zip(cells, of_case, strict=True):
            count = count_edges(*(case.spans[span] for span in FLOWS[cell["flow"]]))
            about = {"case": case.key, **cell, "edges": count, "key_tokens": len(case.spans["key"])}
            rows += [{**about, "layer": i, "value": value} for i, value in enumerate(of_cell)]
    return rows


def report(
    step: Step, name: str, rows: pd.DataFrame, cuts: list[int], title: str, y_title: str
) -> pd.DataFrame:
    """Write the summaries and figures of a table of flows. Returns the means by stage."""
    # Keys differ in length between conditions, and a sum over a longer key is larger.
    divisors = {"total": 1, "per_key_token": rows.key_tokens, "per_edge": rows.edges}
    rows = rows.assign(**{measure: rows.value / n for measure, n in divisors.items()})
    rows = stages.with_stage(stats.long(rows.drop(columns="value"), [*divisors]), cuts)
    by_layer = stats.summarise(rows, ["measure", "flow", "layer"])
    by_stage = stats.summarise(rows, ["measure", "flow", "stage"])
    against_gold = stats.differences(rows, ["measure", "flow", "stage"], "condition", "gold")
    starts = f"Stages 2 to 4 start at layers {', '.join(map(str, cuts))}."
    step.outputs.summary(f"{name}_summary", by_layer, f"{title}, by layer.")
    step.outputs.summary(f"{name}_stages", by_stage, f"{title}: each stage's mean. {starts}")
    step.outputs.summary(f"{name}_differences", against_gold, f"{title}, minus gold. {starts}")

    def plot(shown: pd.DataFrame) -> Any:
        measure = shown.measure.iloc[0].replace("_", " ")
        y = y_title if measure == "total" else f"{y_title} {measure}"
        panels = {
            f"{flow}: {source} \u2192 {destination.replace('_', ' ')}": shown[shown.flow == flow]
            for flow, (source, destination) in FLOWS.items()
        }
        return charts.curves(panels, y, step.layers, columns=2, cuts=cuts)

    step.outputs.figures(name, title, by_layer, plot, {"measure": "total"})
    shown = by_stage[(by_stage.measure == "total") & by_stage.condition.isin(["gold", "retrieved"])]
    shown = shown if len(shown) else by_stage[by_stage.measure == "total"]
    return stats.brief(shown, ["condition", "flow"], "stage")
