"""Single heads: their maps for 02, 03 and 04, and the ranking that 04 puts to the test."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd

from knowstream.cases.case import Case
from knowstream.errors import UserError, warn
from knowstream.legacy.flows import FLOWS
from knowstream.results import charts, stats

if TYPE_CHECKING:
    from knowstream.legacy.step import Step

# The table of each ranking, the rows that it takes, and the script that writes them.
RANKINGS: dict[str, tuple[str, dict[str, str], str]] = {
    "knockout": ("knockout_heads", {}, "04_knockout.py"),
    "flow": ("attention_flow_heads", {"flow": "ka"}, "02_attention_flow.py"),
    "saliency": ("saliency_heads", {"flow": "ka", "method": "gradient"}, "03_saliency.py"),
}
TOP = 10
LISTED = 5  # in the terminal
HEAD = ["layer", "head"]


def strongest(summary: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    shown = stats.headline(summary).sort_values("mean", ascending=False, kind="stable")
    shown = shown.groupby(["group", *by]).head(LISTED).sort_values(["group", *by], kind="stable")
    return shown[["group", *by, *HEAD, "n"]].assign(mean=[*map(stats.interval, shown.iloc)])


def maps(panels: dict[str, pd.DataFrame], legend: str, columns: int) -> Any:
    drawn = {
        title: charts.heatmap(rows, "layer", "head", legend, rows["mean"].abs().max(), False)
        for title, rows in panels.items()
        if len(rows)
    }
    return charts.grid(drawn, columns).resolve_scale(color="independent")


def report_heads(step: Step, name: str, rows: pd.DataFrame, title: str) -> pd.DataFrame:
    """The maps of a table of flows. Returns the heads with the most `ka`."""
    summary = stats.summarise(rows, ["flow", *HEAD])
    step.outputs.summary(f"{name}_heads_summary", summary, f"{title}, by layer and head.")

    def plot(shown: pd.DataFrame) -> Any:
        panels = {
            f"{flow}, {condition}": shown[(shown.flow == flow) & (shown.condition == condition)]
            for flow in FLOWS
            for condition in charts.in_order(shown.condition)
        }
        return maps(panels, "Mean", shown.condition.nunique())

    step.outputs.figures(f"{name}_heads", f"{title}, by head", summary.assign(low=None), plot)
    return strongest(summary[summary.flow == "ka"], ["condition"])


def ranking(step: Step, rank_by: str, cases: list[Case], cell: dict[str, Any]) -> pd.Series:
    """Each head's mean over these cases' questions, the largest first."""
    name, wanted, script = RANKINGS[rank_by]
    rows = step.gathered(name, cases)
    for column, value in (wanted or cell).items() if len(rows) else ():
        rows = rows[rows[column] == value]
    if rows.empty:
        if wanted and cases and not step.options.dry_run:
            raise UserError(f"--rank-by {rank_by} needs {script} --per-head. Run that first.")
        return pd.Series()
    values = rows.value if wanted else rows.logp_clean - rows.logp_cut
    means = values.groupby([rows[c] for c in ("id", *HEAD)]).mean().groupby(HEAD).mean()
    return means.sort_values(ascending=False, kind="stable")


def choose(
    step: Step, rank_by: str, cases: list[Case], cell: dict[str, Any], count: int | None
) -> tuple[str, list[list[int]]]:
    """The top heads, and a name that lists them as LAYER.HEAD."""
    ranked = ranking(step, rank_by, cases, cell)
    if ranked.empty and step.options.dry_run:
        return "", [[0, 0]]
    if ranked.empty:
        warn("no question of the first half ranks the heads, so none are put to the test.")
    top = sorted(ranked.index[: count or min(TOP, len(ranked) // 2)])
    name = f"{rank_by}: " + " ".join(f"{layer}.{head}" for layer, head in top)
    return name, [[int(layer), int(head)] for layer, head in top]


def report_knockout(step: Step, rows: pd.DataFrame, sets: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """`rows` cut one head each, and `sets` the top heads or random ones."""
    by, caption = ["edge", "target"], "Fall in log p(target) when an edge is cut in one head"
    summary = stats.summarise(rows, [*by, *HEAD], "loss")
    step.outputs.summary("knockout_heads_summary", summary, f"{caption}.")

    def plot(shown: pd.DataFrame) -> Any:
        edge = shown.edge.iloc[0]
        return maps({f"{edge}, {name}": own for name, own in shown.groupby("condition")}, "Nats", 2)

    usual = {"edge": "key>last", "target": "external"}
    step.outputs.figures("knockout_heads", caption, summary.assign(low=None), plot, usual)
    results = {f"{caption} (nats)": strongest(summary, [*by, "condition"])}
    if len(sets):
        sets = sets.assign(cut=sets.control.map({False: "top", True: "random"}))
        sets, by = stats.long(sets, ["loss", "d"]), ["heads", *by, "seed", "measure"]
        paired = stats.differences(sets, by, "cut", "random").assign(cut="top - random")
        paired = paired.drop(columns="minus").assign(questions="shared", shown=True)
        summary = pd.concat([stats.summarise(sets, [*by, "cut"]), paired])
        caption = (
            "Cutting the top heads, or as many random ones, on questions that did not rank them"
        )
        legend = "`loss` is the fall in log p(target), and `d` in p(target)"
        step.outputs.summary("knockout_head_sets_summary", summary, f"{caption}. {legend}.")
        shown = stats.brief(
            summary[summary.measure == "loss"], ["heads", "edge", "condition"], "cut"
        )
        results[f"{caption}: fall in log p(target)"] = shown
    return results
