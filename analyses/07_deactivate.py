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
LOSSES = ["nll_internal", "nll_external"]
BY = ["neurons", "measure", "setting"]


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


def with_changes(table: pd.DataFrame) -> pd.DataFrame:
    """Each row with whether its response has flipped, and a column for whom it follows."""
    same = ["group", *ks.KEY_COLUMNS, "neurons"]
    normal = table.loc[table.setting == "normal", [*same, "response", "f1"]]
    table = table.merge(normal, on=same, suffixes=("", "_normal"))
    words = ks.metrics.normalise
    table["flipped"] = table.response.map(words) != table.response_normal.map(words)
    for name in FOLLOWS:
        table[name] = (table.follows == name).where(table.follows != "")
    return table


def as_values(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each case, setting and measure. Categories save memory."""
    labels = dict.fromkeys(["group", "dataset", *ks.KEY_COLUMNS, "neurons", "setting"], "category")
    measures = [*SCORES, "flipped", *FOLLOWS, *LOSSES]
    return ks.stats.long(table[[*labels, *measures]].astype(labels), measures)


def summarise(step: ks.Step, values: pd.DataFrame) -> list[pd.DataFrame]:
    """Returns the means, and each kind's paired differences from its random control."""
    # Conditions are compared on shared questions. Many have no fake, so that is averaged apart.
    is_fake = values.condition == "fake"
    means = pd.concat(ks.stats.summarise(part, BY) for _, part in values.groupby(is_fake))
    order = ks.charts.in_order(means.setting)
    means = means.sort_values("setting", key=lambda name: name.map(order.index), kind="stable")
    step.summary("deactivate_summary", means, "Scores from 0 to 1, and losses in nats per token.")

    paired = [ks.stats.differences(values, BY, "setting", "normal")]
    for kind in KINDS:
        pair = values[values.setting.isin([f"no_{kind}", f"random_{kind}"])]
        paired.append(ks.stats.differences(pair, BY, "setting", f"random_{kind}"))
    step.summary("deactivate_differences", pd.concat(paired), "Paired changes of each measure.")
    losses = paired[0][paired[0].measure.isin(LOSSES)].drop(columns="minus")
    losses["measure"] = losses.measure.str.removeprefix("nll_")
    ratios = losses.assign(**np.exp(losses[["mean", "low", "high"]].astype(float)))
    step.summary("deactivate_perplexity", ratios, "Each answer's perplexity, over normal's.")

    for name, title, axis, shown in (
        ("scores", "Accuracy", "Score", means[means.measure.isin(SCORES)]),
        ("follows", "Whom a response follows", "Share", means[means.measure.isin(FOLLOWS)]),
        ("perplexity", "Change in each answer's perplexity", "Change in log perplexity", losses),
    ):
        plot = step.plot(axis, ["measure"], over="setting")
        step.figures(
            f"deactivate_{name}", f"{title}, with neurons silenced", shown, plot, {"neurons": None}
        )
    return [means, pd.concat(paired[1:])]


def list_flips(step: ks.Step, table: pd.DataFrame) -> None:
    flips = table[table.flipped].drop_duplicates([*ks.KEY_COLUMNS, "neurons", "setting"])
    flips = flips.assign(question=flips.id.map({c.id: c.question for c in step.run.cases}))
    shown = ["neurons", "setting", "question", "response_normal", "response", "f1_normal", "f1"]
    step.summary("deactivate_flips", flips[ks.KEY_COLUMNS + shown], "The responses that changed.")


def finding(beyond_random: pd.DataFrame) -> list[str]:
    """Each kind where it should matter: ik closed book, and ek with a passage."""
    said = []
    for kind, where in (("ik", "condition == 'closed_book'"), ("ek", "condition != 'closed_book'")):
        f1 = beyond_random.query(f"measure == 'f1' and setting == 'no_{kind}' and {where}")
        wording = f"silencing the {kind} neurons {{changes}} F1 {{by}}, relative to random ones"
        said += ks.findings.change(f1, wording)
    return said or ["No F1 compares silenced and random neurons: that needs neurons and `answers`."]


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
        sets[f"no_{kind}"] = chosen.of_kind(kind)
        sets[f"random_{kind}"] = chosen.control(kind, step.seed)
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

    step.explain_n([case for case in cases if not case.answers], "with no `answers`")
    table = with_changes(step.rows("deactivate", compact=False))
    means, beyond_random = (t[t.neurons == name] for t in summarise(step, as_values(table)))
    list_flips(step, table)
    tested = max(ks.stats.headline(means).n, default=0)
    if tested < ks.FEW_QUESTIONS:
        ks.warn(f"only {tested} questions test the neurons; use {ks.FEW_QUESTIONS} or more.")
    step.conclude(finding, beyond_random)
    results = {}
    for title, summary, measure in (
        ("F1, minus that with as many random neurons silenced", beyond_random, "f1"),
        ("F1, from 0 to 1", means, "f1"),
        ("Share of responses that flip", means, "flipped"),
    ):
        shown = summary[summary.measure == measure]
        results[f"{title} ({name})"] = ks.stats.brief(shown, ["condition"], "setting")
    step.finish(results)


if __name__ == "__main__":
    main()
