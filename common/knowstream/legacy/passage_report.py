"""Cases with several passages: the flow from each for 02, and for 04 where the answer came from."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd

from knowstream.cases.case import KEY_COLUMNS, Case
from knowstream.data import metrics
from knowstream.errors import warn
from knowstream.results import charts, stats

if TYPE_CHECKING:
    from knowstream.legacy.step import Step

CASE = ["group", "dataset", *KEY_COLUMNS]
AXES = {
    "accuracy": "Share of right answers",
    "flow": "Attention, per layer",
    "knockout": "Fall in log p(response)",
}
NAMERS = ("knockout", "attention", "attention per token", "chance")


def is_right(case: Case) -> bool:
    """Whether the response gives what the gold or fake passage states."""
    stated = case.answers if case.condition == "gold" else []
    return metrics.covers(case.response or "", stated or [case.planted or ""])


def placed(step: Step, rows: pd.DataFrame) -> pd.DataFrame:
    """The rows of cases with a gold position, and whether each is that passage's."""
    known = [(*c.key, c.gold_position, is_right(c)) for c in step.run.cases if c.passages]
    about = pd.DataFrame(known, columns=[*KEY_COLUMNS, "position", "right"]).dropna()
    rows = rows.merge(about.astype({"position": int}))
    return rows.assign(planted=rows.position == rows.passage) if "passage" in rows else rows


def each_condition(rows: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Positions are compared here, not conditions, so each of those keeps all of its questions."""
    parts = (stats.summarise(own, by) for _, own in rows.groupby("condition"))
    return pd.concat(parts).sort_values("condition", key=stats.reading_order, kind="stable")


def report_flow(step: Step, rows: pd.DataFrame, cuts: list[int]) -> pd.DataFrame:
    by = ["destination", "variant", "passage"]
    summary = each_condition(rows, by)
    caption = "Attention flow from each passage, mean over layers. `variant` is the gold position."
    step.outputs.summary("passage_flow_summary", summary, caption)
    if len(rows := placed(step, rows)):
        rows["source"] = rows.planted.map({True: "the gold or fake passage", False: "another"})
        by_layer = stats.summarise(rows, ["destination", "source", "layer"])
        title = "Attention flow from the passage with the answer, and from one without"
        step.outputs.summary("passage_flow_layers", by_layer, f"{title}.")

        def plot(shown: pd.DataFrame) -> Any:
            panels = {
                f"{source} \u2192 {destination.replace('_', ' ')}": own
                for (destination, source), own in shown.groupby(["destination", "source"])
            }
            y_title = "Summed attention"
            return charts.curves(panels, y_title, step.layers, columns=2, cuts=cuts, same_y=True)

        step.outputs.figures("passage_flow", title, by_layer, plot)
    shown = stats.headline(summary[summary.destination == "answer_prompt"])
    table = shown.pivot_table("mean", ["group", "condition", "variant"], "passage", sort=False)
    return table.round(2).rename_axis(columns=None).reset_index()


def scores(step: Step, rows: pd.DataFrame) -> pd.DataFrame:
    """For each case and passage, what each method makes of it."""
    rows = rows[[*CASE, "passage"]].assign(knockout=rows.loss)
    flow = step.run.table("passage_flow")
    if len(flow):
        flow = flow[flow.destination == "answer_prompt"]
        flow = flow.groupby([*KEY_COLUMNS, "passage"], as_index=False)[["value", "tokens"]].mean()
        flow["attention per token"] = flow.value / flow.pop("tokens")
        rows = rows.merge(flow.rename(columns={"value": "attention"}), how="left")
    if "attention" not in rows or rows.attention.isna().any():
        warn("02 has not measured the flow from all these passages. Run it, and then this again.")
    return rows.reindex(columns=[*CASE, "passage", *NAMERS[:-1]])


def report_knockout(step: Step, rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
    rows = scores(step, rows)
    best = rows.loc[rows.groupby(KEY_COLUMNS).knockout.idxmax()]
    about = [(*c.key, c.question, c.response, c.gold_position) for c in step.run.cases]
    named = pd.DataFrame(about, columns=[*KEY_COLUMNS, "question", "response", "gold_position"])
    named = named.merge(best[[*KEY_COLUMNS, "passage", "knockout"]])
    named["passage"] = named.passage.where(named.knockout > 0).astype("Int64")
    caption = "The passage whose cut costs each response most, if any does, and that cost in nats."
    step.outputs.summary("passage_sources", named, caption)
    results = {"Where the first answers came from": named.head(5).drop(columns="question")}
    if len(rows := placed(step, rows)):
        results = {"By gold position": report_positions(step, rows)}
        if len(right := rows[rows.right]):
            results["Share of right answers traced to their passage"] = report_naming(step, right)
    return results


def report_naming(step: Step, rows: pd.DataFrame) -> pd.DataFrame:
    """A method names the passage that it scores highest. Passages that tie share the credit."""
    rows = rows.assign(chance=0.0).melt([*CASE, "planted"], list(NAMERS), "method").dropna()
    top = rows[rows.value == rows.groupby([*CASE, "method"]).value.transform("max")]
    hits = top.groupby([*CASE, "method"], as_index=False).agg(value=("planted", "mean"))
    summary = each_condition(hits, ["method"])
    caption = "How often each method names the gold or fake passage, where the response follows it"
    step.outputs.summary("passage_attribution", summary, f"{caption}.")
    paired = stats.differences(hits, [], "method", "knockout")
    step.outputs.summary("passage_attribution_differences", paired, f"{caption}, minus knockout.")
    return stats.brief(summary, ["condition"], "method")


def report_positions(step: Step, rows: pd.DataFrame) -> pd.DataFrame:
    own = rows[rows.planted].assign(flow=lambda own: own.attention)
    # An empty response has no knockout, but is a wrong answer.
    every = pd.DataFrame([case.key for case in step.run.cases], columns=KEY_COLUMNS)
    every = placed(
        step, every.merge(own[["group", "dataset", "id", "condition"]].drop_duplicates())
    )
    answers = every.assign(accuracy=every.right)
    others = rows[~rows.planted & rows.passage.isin(own.position)]  # in those same places
    others = others.assign(
        position=others.passage, other_flow=others.attention, other_knockout=others.knockout
    )
    values = pd.concat(
        [stats.long(answers, ["accuracy"]), stats.long(own, ["flow", "knockout"])]
        + [stats.long(others, ["other_flow", "other_knockout"])] * (len(others) > 0)
    )
    summary = each_condition(values, ["measure", "position"])
    title = "The answer, and its passage's flow and knockout, by that passage's position"
    step.outputs.summary("passage_positions", summary, f"{title}.")
    paired = stats.differences(values, ["measure"], "position", values.position.min())
    step.outputs.summary("passage_position_differences", paired, f"{title}, minus the first.")

    def plot(shown: pd.DataFrame) -> Any:
        other = shown.measure.str.startswith("other_")
        shown = shown.assign(
            passage=shown.condition.mask(other, "a negative, beside " + shown.condition)
        )
        panels = {
            name: charts.points(own, "position", "Position of the passage", y_title, "passage")
            for name, y_title in AXES.items()
            if len(own := shown[shown.measure.str.endswith(name)])
        }
        return charts.grid(panels, 3)

    step.outputs.figures("passage_positions", title, summary, plot)
    return stats.brief(summary, ["condition", "position"], "measure")
