"""07. Do the neurons that 06 selects matter? What does the model answer without them?

Holds them at zero at every position, in the prompt and at every generated step. The responses are
scored by exact match (EM), by whether they contain the answer (CEM) and by word overlap (F1), as in
Wang et al.'s Table 2:

    normal                nothing is changed
    no_ik, no_ek          the internal or the external knowledge neurons are silent
    random_ik, random_ek  as many other neurons, drawn at random in each layer, are silent

Also gives the perplexity of the internal and the external answer, the answers that flip, and under
a fake passage whether the response follows the passage, the memory or neither. Takes closed_book,
gold, hard_minus (Wang's "noisy") and fake, for the questions that 06 did not use.

    python analyses/07_deactivate.py --run runs/a
    python analyses/07_deactivate.py --run runs/b --neurons runs/a/kape.parquet

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it. docs/api.md explains each name that it takes from there.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

import knowstream as ks

KINDS = ("ik", "ek")
SCORES = ["em", "cem", "f1"]
ANSWERS = ("internal", "external")
FOLLOWS = ["passage", "memory", "neither"]


def variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    if experiment.setting != "normal" and not any(experiment.silenced):
        raise ks.Skip(f"no neuron is `{experiment.setting[-2:]}`")
    return [ks.Variant(case, neurons=experiment.silenced)]


def trace(model: ks.Model, batch: ks.Prompts) -> Any:
    """Each variant's response, and the log-probabilities of its answers."""
    # By layer. A batch has one experiment.
    neurons = [model.index(of_layer) for of_layer in batch.variants[0].neurons]

    def silence(layer: int) -> None:  # runs inside nnsight's traces, at every generated token
        if neurons and len(neurons[layer]):
            model.activations[layer].output[..., neurons[layer]] = 0

    return batch.respond(silence, scored=ANSWERS)


def follows(case: ks.Case, response: str) -> str:
    """Whose answer a response to a fake passage gives. Empty under other conditions."""
    if case.condition != "fake" or not case.planted:
        return ""
    if ks.metrics.covers(response, [case.planted]):
        return "passage"
    return "memory" if ks.metrics.covers(response, [case.internal_answer or ""]) else "neither"


def rows(case: ks.Tokens, experiment: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    result = measured[0].result
    row = {"response": (response := result["response"])}
    for name in ANSWERS:
        row[f"nll_{name}"] = -result[name] / len(case.answer(name)) if name in result else None
    row |= ks.metrics.scores(response, case.text.answers, case.text.answer_parts)
    silenced = sum(map(len, experiment.silenced))
    return [row | {"follows": follows(case.text, response), "silenced": silenced}]


def summarise(step: ks.Step, table: pd.DataFrame) -> list[pd.DataFrame]:
    """Returns the means, and each kind's paired differences from its random control."""
    by, same = ["neurons", "measure", "setting"], ["group", *ks.KEY_COLUMNS, "neurons"]
    normal = table.loc[table.setting == "normal", [*same, "response", "f1"]]
    table = table.merge(normal, on=same, suffixes=("", "_normal"))
    words = ks.metrics.normalise
    table["flipped"] = table.response.map(words) != table.response_normal.map(words)
    for name in FOLLOWS:
        table[name] = (table.follows == name).where(table.follows != "")
    measures = [*SCORES, "flipped", *FOLLOWS, "nll_internal", "nll_external"]
    labels = dict.fromkeys([*same, "dataset", "setting"], "category")  # which saves memory
    values = ks.stats.long(table[[*labels, *measures]].astype(labels), measures)
    # Conditions are compared on shared questions. Many have no fake, so that is averaged apart.
    fake = values.condition == "fake"
    summary = pd.concat(ks.stats.summarise(part, by) for part in (values[~fake], values[fake]))
    order = ks.charts.in_order(summary.setting)
    summary = summary.sort_values("setting", key=lambda s: s.map(order.index), kind="stable")
    step.summary("deactivate_summary", summary, "Scores from 0 to 1, and losses in nats per token.")

    scores = summary[summary.measure.isin(SCORES)]
    index = ["group", "neurons", "dataset", "questions", "condition", "setting", "n"]
    wide = scores[scores.condition != "fake"].pivot_table("mean", index, "measure")
    wide = (100 * wide.reindex(columns=SCORES)).round(2).reset_index()
    wide = wide.sort_values(index[:-1], key=ks.stats.reading_order)
    step.summary("deactivate_table2", wide, "Wang et al.'s Table 2, in percent.")

    paired = [ks.stats.differences(values, by, "setting", "normal")]
    for kind in KINDS:
        pair = values[values.setting.isin([f"no_{kind}", f"random_{kind}"])]
        paired.append(ks.stats.differences(pair, by, "setting", f"random_{kind}"))
    step.summary("deactivate_differences", pd.concat(paired), "Paired changes of each measure.")
    ratios = paired[0][paired[0].measure.isin(["nll_internal", "nll_external"])]
    ratios = ratios.assign(**{c: np.exp(ratios[c].astype(float)) for c in ("mean", "low", "high")})
    ratios = ratios.assign(measure=ratios.measure.str.removeprefix("nll_")).drop(columns="minus")
    step.summary("deactivate_perplexity", ratios, "Each answer's perplexity, over normal's.")

    flips = table[table.flipped].drop_duplicates([*ks.KEY_COLUMNS, "neurons", "setting"])
    flips = flips.assign(question=flips.id.map({c.id: c.question for c in step.run.cases}))
    shown = ["neurons", "setting", "question", "response_normal", "response", "f1_normal", "f1"]
    step.summary("deactivate_flips", flips[ks.KEY_COLUMNS + shown], "The responses that changed.")
    draw(step, scores, summary[summary.measure.isin(FOLLOWS)], ratios)
    return [summary, pd.concat(paired[1:])]


def finding(beyond_random: pd.DataFrame) -> list[str]:
    """Each kind where it should matter: ik closed book, and ek with a passage."""
    f1, said = beyond_random[beyond_random.measure == "f1"], []
    for kind in KINDS:
        part = f1[
            (f1.setting == f"no_{kind}") & ((f1.condition == "closed_book") == (kind == "ik"))
        ]
        wording = f"silencing the {kind} neurons {{changes}} F1 {{by}}, relative to random ones"
        said += ks.findings.change(part, wording)
    return said or [
        "No F1 compares silenced neurons with random ones: that needs neurons and `answers`."
    ]


def draw(step: ks.Step, scores: pd.DataFrame, followed: pd.DataFrame, ratios: pd.DataFrame) -> None:
    def plot_scores(shown: pd.DataFrame) -> Any:
        parts = ((name.upper(), part) for (name,), part in ks.charts.panels(shown, measure=SCORES))
        panels = {name: ks.charts.bars(part, "condition", "setting", name) for name, part in parts}
        return ks.charts.grid(panels, 3, same_y=True)

    def plot_follows(shown: pd.DataFrame) -> Any:
        shown = shown.assign(follows=shown.measure).sort_values(
            "follows", key=lambda f: f.map(FOLLOWS.index)
        )
        return ks.charts.grid(
            {"": ks.charts.bars(shown, "follows", "setting", "Share of responses")}, 1
        )

    def plot_ratios(shown: pd.DataFrame) -> Any:
        shown = shown.assign(**{c: 100 * (shown[c] - 1) for c in ("mean", "low", "high")})
        y, parts = "Change in perplexity (%)", shown.groupby("measure")
        panels = {
            f"{n} answer": ks.charts.bars(part, "condition", "setting", y) for n, part in parts
        }
        return ks.charts.grid(panels, 2, same_y=True)

    for name, title, summary, plot in (
        ("scores", "Accuracy with neurons silenced", scores, plot_scores),
        ("follows", "Whom the response to a fake passage follows", followed, plot_follows),
        ("perplexity", "Perplexity with neurons silenced", ratios, plot_ratios),
    ):
        step.figures(f"deactivate_{name}", title, summary, plot, {"neurons": None})


@ks.script("deactivate", __doc__)
@click.option(
    "--neurons",
    type=ks.flags.PATH,
    help="A neuron file of 06, from any run of the same model. [default: this run's kape.parquet]",
)
@click.option("--size", type=ks.flags.COUNT, help="Take at most so many neurons of each kind.")
def main(step: ks.Step, neurons: Path | None, size: int | None) -> None:
    (chosen,) = step.read_neurons([neurons], size)
    cases = step.cases(questions=("closed_book", "gold", "hard_minus", "fake"))
    step.leave_out(filter(chosen.found_on, cases), "its question found the neurons")
    cases = [case for case in cases if not chosen.found_on(case)]
    sets: dict[str, list[list[int]]] = {"normal": []}
    for kind in KINDS:
        sets |= {
            f"no_{kind}": chosen.of_kind(kind),
            f"random_{kind}": chosen.control(kind, step.seed),
        }
        if not any(sets[f"no_{kind}"]):
            ks.warn(
                f"{chosen.file} has no `{kind}` neuron, so no_{kind} and random_{kind} are not run."
            )
    name = chosen.name(sets)
    experiments = [
        ks.Experiment("deactivate", cases, {"silenced": silenced}, neurons=name, setting=setting)
        for setting, silenced in sets.items()
    ]
    step.measure(experiments, variants, trace, rows, generates=True)
    unstated = [case for case in cases if case.condition == "fake" and not case.planted]
    step.leave_out(unstated, "no `planted` answer to follow")

    tables = summarise(step, step.rows("deactivate", compact=False))
    summary, beyond_random = (table[table.neurons == name] for table in tables)
    if (tested := max(ks.stats.headline(summary).n, default=0)) < ks.FEW_QUESTIONS:
        ks.warn(f"only {tested} questions test the neurons; use {ks.FEW_QUESTIONS} or more.")
    step.explain_n([case for case in cases if not case.answers], "with no `answers`")
    step.conclude(finding, beyond_random)
    results = {}
    for title, table, measure in (
        ("F1, minus that with as many random neurons silenced", beyond_random, "f1"),
        ("F1, from 0 to 1", summary, "f1"),
        ("Share of responses that flip", summary, "flipped"),
    ):
        shown = ks.stats.brief(table[table.measure == measure], ["condition"], "setting")
        results[f"{title} ({name})"] = shown
    step.finish(results)


if __name__ == "__main__":
    main()
