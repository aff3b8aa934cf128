"""The summaries and figures of causal tracing, for 05."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import altair as alt
import numpy as np
import pandas as pd

from knowstream.cases.case import KEY_COLUMNS
from knowstream.results import charts, stats

if TYPE_CHECKING:
    from knowstream.legacy.step import Step

COMPONENTS = ("residual", "mlp", "attention")
ROLES = ("first_subject", "middle_subject", "last_subject", "first_following", "further", "last")
USUAL = {"samples": 10, "noise": "3 sigma", "corrupt_context": False, "seed": 1}
EXPERIMENT = [*USUAL, "method"]
ESTIMATE = " (a first-order estimate)"


def report(step: Step, rows: pd.DataFrame) -> pd.DataFrame:
    """Write the summaries and figures. Returns the effects, averaged over layers."""
    rows = rows.assign(value=rows.p_restored - rows.p_corrupt, method=rows.get("method", "exact"))
    by_layer = stats.summarise(rows, [*EXPERIMENT, "component", "role", "layer"])
    by_layer = by_layer.sort_values("role", key=lambda r: r.map(ROLES.index), kind="stable")
    flag = " Attribution is a first-order estimate." * any(by_layer.method != "exact")
    step.outputs.summary(
        "causal_tracing_summary", by_layer, f"Average indirect effect (AIE).{flag}"
    )
    by = [*EXPERIMENT, "effect"]
    once = rows[rows.layer == rows.layer.min()]  # every layer has the same total effect
    effects = {"total": once.assign(value=once.p_clean - once.p_corrupt)}
    ends = rows[rows.role.isin(["last_subject", "last"])].groupby(["component", "role"])
    effects |= {f"{component} at {role}": own for (component, role), own in ends}
    both = pd.concat(
        stats.per_question(own, ["group", "condition", *EXPERIMENT], "value").assign(effect=name)
        for name, own in effects.items()
    )
    overall, caption = stats.summarise(both, by), "The total effect, and AIE averaged over layers"
    step.outputs.summary("causal_tracing_overall", overall, f"{caption}.{flag}")
    paired = stats.differences(both, by, "condition", "gold")
    step.outputs.summary("causal_tracing_differences", paired, f"{caption}, minus gold.{flag}")

    def plot_grid(shown: pd.DataFrame) -> Any:
        reach = shown["mean"].abs().groupby(shown.component).max()  # one scale per column
        panels = {
            f"{component}, {condition}": charts.heatmap(
                own, "layer", "role", "AIE", reach[component], False
            )
            for condition in charts.in_order(shown.condition)
            for component in COMPONENTS
            if len(own := shown[(shown.condition == condition) & (shown.component == component)])
        }
        return charts.grid(panels, shown.component.nunique()).resolve_scale(color="independent")

    def plot_ends(shown: pd.DataFrame) -> Any:
        panels = {
            f"{component} at {role}": shown[(shown.role == role) & (shown.component == component)]
            for role in ("last_subject", "last")
            for component in COMPONENTS
        }
        indirect = charts.curves(panels, "AIE", step.layers, columns=shown.component.nunique())
        totals = stats.headline(overall[overall.effect == "total"])
        totals = totals.merge(shown[["group", "condition", *EXPERIMENT]].drop_duplicates())
        total = charts.bars(totals, "condition", "condition", "p(clean) - p(corrupted)")
        return alt.hconcat(indirect, charts.grid({"total effect": total.properties(width=190)}, 1))

    for method, own in by_layer.groupby("method"):
        usual, note = {**USUAL, "method": "exact"}, ESTIMATE * (method != "exact")
        title = f"Average indirect effect of restoring one state{note}"
        step.outputs.figures("causal_tracing", title, own.assign(low=np.nan), plot_grid, usual)
        compared = own[own.role.isin(["last_subject", "last"])]
        title = f"Indirect and total effects, with and without context{note}"
        step.outputs.figures("causal_tracing_context", title, compared, plot_ends, usual)
    return overall


def agreement(step: Step, rows: pd.DataFrame) -> pd.DataFrame:
    """Spearman's correlation of the estimated with the exact effects, over each case's cells."""
    case = ["group", "dataset", *KEY_COLUMNS, *USUAL, "component"]
    if rows.method.nunique() < 2:
        return pd.DataFrame()
    rows = rows.assign(value=rows.p_restored - rows.p_corrupt)
    pairs = rows.pivot(
        index=[*case, "position", "layer"], columns="method", values="value"
    ).dropna()
    if pairs.empty:
        return pd.DataFrame()
    ranks = pairs.groupby(case).rank()
    each = ranks.groupby(case).corr()["exact"].xs("attribution", level="method")
    summary = stats.summarise(each.rename("value").reset_index(), [*USUAL, "component"])
    caption = "Rank correlation of the attribution estimate with the exact grid, within a case."
    step.outputs.summary("causal_tracing_agreement", summary, caption)
    return summary
