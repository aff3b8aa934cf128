"""The summaries and figures of a table of flows, for 02 and 03."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd

from knowstream.legacy.flows import FLOWS
from knowstream.results import charts, stages, stats

if TYPE_CHECKING:
    from knowstream.legacy.step import Step


def report_flows(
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
    layers = rows.groupby("stage").layer.agg(lambda own: f"{own.min()} to {own.max()}")

    def with_layers(summary: pd.DataFrame) -> pd.DataFrame:
        return summary.assign(layers=summary.stage.map(layers))

    step.outputs.summary(f"{name}_summary", by_layer, f"{title}, by layer.")
    step.outputs.summary(
        f"{name}_stages", with_layers(by_stage), f"{title}: each stage's mean. {starts}"
    )
    step.outputs.summary(
        f"{name}_differences", with_layers(against_gold), f"{title}, minus gold. {starts}"
    )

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
