"""13. Of several passages in a prompt, which one did the answer come from?

With A[l,h,d,s] the attention that position d pays to position s, each passage gets two scores:

    attention  flow(l) = sum over heads h, s in the passage, d in the destination of A[l,h,d,s],
               where the destination is the query or the answer prompt
    knockout   log p(response) - log p(response, cut), where the passage is cut, in every layer,
               from all tokens after the last passage

The passage whose cut costs the model's response most is its source. Where it is known which
passage holds the answer, the methods are compared by how often they name that one. Takes questions
with several passages: all of them for attention, and gold and fake for the knockout.

    python analyses/13_many_passages.py --run runs/many
    python analyses/13_many_passages.py --run runs/many --method knockout

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it. docs/api.md explains each name that it takes from there.
"""

from __future__ import annotations

from typing import Any

import click
import pandas as pd

import knowstream as ks

WITH_PASSAGE = ("gold", "fake", "hard", "hard_minus", "random")
DESTINATIONS = ("query", "answer_prompt")
CASE = ["group", "dataset", *ks.KEY_COLUMNS]
SCORES = ["knockout", "attention", "attention per token"]
AXES = {
    "accuracy": "Share of right answers",
    "flow": "Attention, per layer",
    "knockout": "Fall in log p(response)",
}


def flow_variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    """For each passage, its edges to the destination."""
    destination = case.span(experiment.destination)
    return [ks.Variant(case, edges=(passage, destination)) for passage in case.passages()]


def trace_flow(model: ks.Model, batch: ks.Batch) -> Any:
    """Each variant's attention on its edges, by layer."""
    import nnsight

    with model.trace(batch):
        sums = nnsight.save([])
        for layer in batch.layers:
            edges = batch.on_edges(model.attention(layer))
            sums.append(edges.total(edges.weights.sum(1)))  # the weights are (edge, head)
    return model.stack(sums, 1)


def flow_rows(case: ks.Tokens, experiment: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    return [
        {"passage": passage, "tokens": len(variant.sources), "layer": layer, "value": value}
        for passage, variant in enumerate(measured)
        for layer, value in enumerate(variant.result)
    ]


def cut_variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    """For each passage, its edges to all that follows the last passage, in every layer."""
    case = case.without_lead() if experiment.target == "response" else case
    answer, windows = case.answer(experiment.target), [range(model.layers)]
    rest = [*range(case.span("context")[-1] + 1, len(case.prompt) + len(answer) - 1)]
    return [
        ks.Variant(case, edges=(passage, rest), answer=answer, windows=windows)
        for passage in case.passages()
    ]


def trace_cut(model: ks.Model, batch: ks.Batch) -> Any:
    """Each variant's log p(response). This runs once with no layer cut, and once with all."""
    import nnsight

    with model.trace(batch):
        for layer in batch.layers:
            model.cut(layer, batch.edges)  # minus infinity before the softmax
        logp = nnsight.save(model.score(batch))
    return logp


def cut_rows(case: ks.Tokens, experiment: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    return [
        {"passage": passage, "logp_clean": variant.result, "logp_cut": variant.results[0]}
        for passage, variant in enumerate(measured)
    ]


def is_right(case: ks.Case) -> bool:
    """Whether the response gives the answer that the gold or fake passage states."""
    stated = case.answers if case.condition == "gold" else []
    return ks.metrics.covers(case.response or "", stated or [case.planted or ""])


def with_positions(step: ks.Step, table: pd.DataFrame) -> pd.DataFrame:
    """The rows of cases in which one passage holds the answer, with that passage's `position`."""
    known = [(*c.key, c.gold_position, is_right(c)) for c in step.run.cases if c.passages]
    positions = pd.DataFrame(known, columns=[*ks.KEY_COLUMNS, "position", "right"]).dropna()
    table = table.merge(positions.astype({"position": int}))
    return table.assign(planted=table.position == table.passage) if "passage" in table else table


def each_condition(table: pd.DataFrame | ks.Chunks, by: list[str]) -> pd.DataFrame:
    """Conditions are not compared with each other here, so each keeps all of its questions."""
    names = table.unique("condition") if isinstance(table, ks.Chunks) else table.condition.unique()
    parts = (ks.stats.summarise(table.query(f"condition == {name!r}"), by) for name in names)
    return pd.concat(parts).sort_values("condition", key=ks.stats.reading_order, kind="stable")


def summarise_flow(step: ks.Step, table: pd.DataFrame, borders: list[int]) -> pd.DataFrame:
    summary = each_condition(table, ["destination", "variant", "passage"])
    caption = "Attention flow from each passage, mean over layers. `variant` is the gold position."
    step.summary("passage_flow_summary", summary, caption)
    table = with_positions(step, table)
    if len(table):
        table["source"] = table.planted.map({True: "the gold or fake passage", False: "another"})
        by_layer = ks.stats.summarise(table, ["destination", "source", "layer"])
        title = "Attention flow from the passage with the answer, and from one without"
        step.summary("passage_flow_layers", by_layer, f"{title}.")
        by_layer["flow"] = by_layer.source + " \u2192 " + by_layer.destination.str.replace("_", " ")
        plot = step.plot("Summed attention", ["flow"], cuts=borders)
        step.figures("passage_flow", title, by_layer, plot)
    return summary[summary.destination == "answer_prompt"]


def passage_scores(cuts: pd.DataFrame, flows: pd.DataFrame) -> pd.DataFrame:
    """A row for each case and passage, with the score that each method gives it."""
    scores = cuts[[*CASE, "passage"]].assign(knockout=cuts.logp_clean - cuts.logp_cut)
    if len(flows):
        flows = flows[flows.destination == "answer_prompt"]
        means = flows.groupby([*CASE, "passage"], as_index=False)[["value", "tokens"]].mean()
        means["attention per token"] = means.value / means.pop("tokens")
        scores = scores.merge(means.rename(columns={"value": "attention"}), how="left")
    return scores.reindex(columns=[*CASE, "passage", *SCORES])


def summarise_sources(step: ks.Step, scores: pd.DataFrame) -> pd.DataFrame:
    best = scores.loc[scores.groupby(ks.KEY_COLUMNS).knockout.idxmax()]
    cases = [(*c.key, c.question, c.response, c.gold_position) for c in step.run.cases]
    table = pd.DataFrame(cases, columns=[*ks.KEY_COLUMNS, "question", "response", "gold_position"])
    table = table.merge(best[[*ks.KEY_COLUMNS, "passage", "knockout"]])
    table["passage"] = table.passage.where(table.knockout > 0).astype("Int64")
    caption = "The passage whose cut costs each response most, if any does, and that cost in nats."
    step.summary("passage_sources", table, caption)
    return table.drop(columns="question")


def summarise_methods(step: ks.Step, scores: pd.DataFrame) -> pd.DataFrame:
    """A method names the passage that it scores highest. Passages that tie share the credit."""
    scores = scores.assign(chance=0.0).melt([*CASE, "planted"], [*SCORES, "chance"], "method")
    top = scores[scores.value == scores.groupby([*CASE, "method"]).value.transform("max")]
    hits = top.groupby([*CASE, "method"], as_index=False).agg(value=("planted", "mean"))
    summary = each_condition(hits, ["method"])
    caption = "How often each method names the gold or fake passage, where the response follows it"
    step.summary("passage_attribution", summary, f"{caption}.")
    paired = ks.stats.differences(hits, [], "method", "knockout")
    step.summary("passage_attribution_differences", paired, f"{caption}, minus knockout.")
    return summary


def position_values(step: ks.Step, cuts: pd.DataFrame, flows: pd.DataFrame) -> pd.DataFrame:
    scores = with_positions(step, passage_scores(cuts, flows))
    scores = scores.assign(flow=scores.attention)
    planted = scores[scores.planted]
    # An empty response has no knockout score, but it still counts as a wrong answer.
    answers = pd.DataFrame([case.key for case in step.run.cases], columns=ks.KEY_COLUMNS)
    answers = answers.merge(planted[["id", "condition"]].drop_duplicates())
    answers = ks.stats.with_groups(answers, step.run.cases, None, step.options.split)
    answers = with_positions(step, answers).rename(columns={"right": "accuracy"})
    # For comparison, take the passages without the answer that stand in the same places.
    positions = {case.gold_position for case in step.run.cases}
    others = scores[~scores.planted & scores.passage.isin(positions)]
    others = others.assign(
        position=others.passage, other_flow=others.flow, other_knockout=others.knockout
    )
    parts = [ks.stats.long(answers, ["accuracy"]), ks.stats.long(planted, ["flow", "knockout"])]
    if len(others):
        parts.append(ks.stats.long(others, ["other_flow", "other_knockout"]))
    return pd.concat(parts)


def of_knockout(summary: pd.DataFrame) -> pd.DataFrame:
    """In 16 bits, the rounding that comes with these means is only the knockout's."""
    if "rounding" in summary:
        summary["rounding"] = summary.rounding.where(summary.measure.str.endswith("knockout"))
    return summary


def summarise_positions(step: ks.Step, flows: pd.DataFrame) -> pd.DataFrame:
    values = step.chunks("knockout_passages").map(lambda cuts: position_values(step, cuts, flows))
    summary = of_knockout(each_condition(values, ["measure", "position"]))
    title = "The answer, and its passage's flow and knockout, by that passage's position"
    step.summary("passage_positions", summary, f"{title}.")
    first = min(values.unique("position"))
    paired = of_knockout(ks.stats.differences(values, ["measure"], "position", first))
    step.summary("passage_position_differences", paired, f"{title}, minus the first.")

    def plot(shown: pd.DataFrame) -> Any:
        is_other = shown.measure.str.startswith("other_")
        negative = "a negative, beside " + shown.condition
        shown = shown.assign(passage=shown.condition.mask(is_other, negative))
        panels = {
            name: ks.charts.points(part, "position", "Position of the passage", y, "passage")
            for name, y in AXES.items()
            if len(part := shown[shown.measure.str.endswith(name)])
        }
        return ks.charts.grid(panels, 3)

    step.figures("passage_positions", title, summary, plot)
    return ks.stats.brief(summary, ["condition", "position"], "measure")


def finding(flows: pd.DataFrame, sources: pd.DataFrame, methods: pd.DataFrame) -> list[str]:
    """The most that the rows allow: a test of the knockout, its sources, or the attention."""
    if len(methods):
        wording = (
            "where the response gives the passage's answer, the knockout names that passage in "
            "{knockout} of the cases, and chance would in {chance}"
        )
        return ks.findings.shares(methods, "method", wording)
    if len(sources):
        count = sources.passage.count()
        return [f"{count} of {len(sources)} responses become less likely when some passage is cut."]
    places = [f", with the answer in passage {v}" if v else "" for v in flows.variant]
    quantity, place = "the flow to the answer prompt", "from passage {passage}{beside}"
    return ks.findings.largest(flows.assign(beside=places), quantity, place)


@ks.script("many_passages", __doc__)
@click.option(
    "--method",
    type=click.Choice(["attention", "knockout"]),
    help="Measure with this method only. [default: both]",
)
@ks.flags.stages
def main(step: ks.Step, method: str | None, stages: str | None) -> None:
    ks.stages.check(stages or "quarters", step.layers)
    if not any(case.passages for case in step.run.cases):
        raise ks.NothingToDo(
            "No case has several passages. Build them with 01's --passages, or give each row of "
            "--cases a list of `passages`."
        )
    if method != "knockout":
        cases = [case for case in step.cases(WITH_PASSAGE) if case.passages]
        experiments = [ks.Experiment("passage_flow", cases, destination=d) for d in DESTINATIONS]
        step.measure(experiments, flow_variants, trace_flow, flow_rows, additive=True)
    if method != "attention":
        cases = [case for case in step.cases(("gold", "fake")) if case.passages]
        experiments = [ks.Experiment("knockout_passages", cases, target="response")]
        step.measure(experiments, cut_variants, trace_cut, cut_rows)

    results = {}
    by_passage = pd.DataFrame({"variant": []})
    sources = methods = pd.DataFrame()
    step.explain_n([case for case in step.run.cases if not case.passages], "with one passage")
    step.explain_n([c for c in step.run.cases if not is_right(c)], "with no right response")
    if len(flows := step.rows("passage_flow", compact=False)):
        by_passage = summarise_flow(step, flows, step.borders(stages))
        title = "Summed attention from each passage to the answer prompt, mean over layers"
        title += " (variant: the answer's passage)"
        results[title] = ks.stats.brief(by_passage, ["condition", "variant"], "passage")
    if len(cuts := step.rows("knockout_passages", compact=False)):
        scores = passage_scores(cuts, flows)
        if scores.attention.isna().any():
            ks.warn("some passages have no attention score. Run this with --method attention.")
        sources = summarise_sources(step, scores)
        results["Where the first answers came from (knockout in nats)"] = sources.head(5)
        if len(scores := with_positions(step, scores)):
            title = "By gold position (accuracy as a share, flow as above, knockout in nats)"
            results[title] = summarise_positions(step, flows)
            if scores.right.any():
                methods = summarise_methods(step, scores[scores.right])
                shown = ks.stats.brief(methods, ["condition"], "method")
                results["Share of right answers traced to their passage"] = shown
    step.conclude(finding, by_passage, sources, methods)
    step.finish(results)


if __name__ == "__main__":
    main()
