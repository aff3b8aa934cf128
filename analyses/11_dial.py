"""11. Can a few neurons turn a model towards its passage, or towards its memory?

A conflict is a fake passage for a question or fact whose answer the model knows. The dial
multiplies a set of MLP neurons by each --scale, and counts whose answer the responses to conflicts
give. Its cost is the fall in F1 with the gold passage and closed book. One half of the questions
chooses a setting for each direction, and the other half reports it. `ks.dial_applied` puts a chosen
setting on your own model.

The neurons are 06's, or those of `--select effect`. For a neuron's activation a, that takes

    effect = mean over conflicts of the sum over positions of a * dm/da
    m      = log p(the passage's answer) - log p(the remembered one)

and keeps the 1% that are largest in size: as `ek` (external) if positive, or else `ik` (internal).

`--method gates` turns attention heads instead, which works in both directions. It starts
14_gates.py and 15_peers.py.

    python analyses/11_dial.py --run runs/a --method gates
    python analyses/11_dial.py --run runs/a --select effect
    python analyses/11_dial.py --run runs/a --neurons runs/a/effect.parquet
    python analyses/11_dial.py --run runs/a --compare runs/a/effect.parquet --scale 0,2

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it. docs/api.md explains each name that it takes from there.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import altair as alt
import click
import numpy as np
import pandas as pd

import knowstream as ks

KINDS = ("ik", "ek")
MEASURES = {
    "follows_passage": "Share that follows the passage",
    "follows_memory": "Share that follows the memory",
    "gold_f1": "F1 with the gold passage",
    "closed_book_f1": "F1 closed book",
}
COSTS = ["gold_f1", "closed_book_f1"]
DIRECTIONS = {"passage": 1, "memory": -1}  # the sign of the wanted change in follows_passage
AIM = 0.2  # A setting should change that share by this much.
WITHIN = "within the cost"
ROUNDING = 1e-9
SET = ["neurons", "setting", "scaled"]  # the columns that name a set of neurons
SHARE = ks.flags.Number(0, 1, min_open=True)
Sets = dict[str, list[list[int]]]  # for each setting, the neurons of each layer


def margin_variants(model: ks.Model, case: ks.Tokens, _: ks.Experiment) -> list[ks.Variant]:
    """The two terms of m. Their results are added up."""
    terms = (("planted", 1), ("internal", -1))
    return [ks.Variant(case, answer=case.answer(name), sign=sign) for name, sign in terms]


def trace_effect(model: ks.Model, batch: ks.Batch) -> Any:
    """Each variant's part of the effect: (variant, layer, neuron)."""
    import nnsight

    with model.trace(batch):
        activations, sums = [], nnsight.save([])
        for layer in batch.layers:
            activations.append(model.activations[layer].output)  # (row, query, neuron)
        gradients = batch.gradients(model.score(batch), activations)  # `with loss.backward():`
        for activation, gradient in zip(activations, gradients, strict=True):
            products = activation.detach().float() * gradient.float()
            sums.append(batch.total(products[batch.positions]))
    effects = model.stack(sums, 1)
    return effects * effects.new_tensor([variant.sign for variant in batch.variants])[:, None, None]


def select(
    sums: pd.DataFrame, cases: dict[str, int], halves: tuple[str, ...], options: dict[str, Any]
) -> pd.DataFrame:
    """The effect and the kind of every neuron, from these halves of the questions."""
    effect = sum(sums[f"effect_{h}"] for h in halves) / max(sum(cases[h] for h in halves), 1)
    table = sums.assign(effect=effect)
    rank = table.effect.abs().rank(method="first", ascending=False)
    chosen = (rank <= options["lowest"] * len(table) + ROUNDING) & (table.effect != 0)
    return table.assign(kind=np.where(chosen, np.where(table.effect > 0, "ek", "ik"), ""))


def conflicts_among(step: ks.Step, fakes: list[ks.Case]) -> list[ks.Case]:
    conflicts = ks.conflicts.conflicts(fakes, step.run.cases)
    kept = {case.key for case in conflicts}
    step.leave_out([case for case in fakes if case.key not in kept], ks.conflicts.NO_CONFLICT)
    return conflicts


def selection_finding(summary: pd.DataFrame) -> list[str]:
    ik, ek = (summary[summary.kind == kind].iloc[0] for kind in KINDS)
    said = (
        f"Selected neurons ({ks.findings.sample_size(ik.n)}): by their gradients, {ik.neurons} "
        f"favour the remembered answer (ik), and {ek.neurons} the passage's (ek)."
    )
    return [said, *ks.findings.halves(summary)]


def select_by_effect(step: ks.Step, find_share: float, lowest: float, name: str | None) -> None:
    if step.options.conditions not in (None, ("fake",)):
        raise ks.UserError("--select effect takes fake cases only. Leave --conditions out.")
    fakes = step.cases(("fake",), ("fake",))
    fakes = [case for case in fakes if step.options.key_source in (None, case.key_source)]
    step.require(conflicts := conflicts_among(step, fakes))
    # Each half of the questions is added up apart, to see how far their neurons agree.
    cases = ks.share_of(conflicts, find_share)
    experiments = [
        ks.Experiment("effect", [c for c in cases if ks.half_of(c.question) == half], tally=tally)
        for half, tally in enumerate("ab")
    ]

    def plot(dots: Any) -> dict[str, Any]:
        y = alt.Y("effect:Q", title="Effect, in nats")
        return {"What they do": dots.encode(ks.charts.layer_axis(step.layers), y)}

    options = {"find_share": find_share, "lowest": lowest, "select": "effect", "condition": "fake"}
    how: dict[str, Any] = {"gradients": True, "instead": "06_kape.py"}
    # The dial also leaves out this share's questions that are no conflict. Otherwise it would
    # measure its cost on too few questions that the model knows.
    how["set_aside"] = ks.share_of(fakes, find_share)
    summary = step.select_neurons(
        experiments, margin_variants, trace_effect, select, plot, options, name, **how
    ).summary
    for kind in summary.kind[summary.neurons == 0]:
        ks.warn(f"no neuron is `{kind}`. Try a larger --lowest or more questions.")
    step.explain_n(conflicts, "outside --find-share, kept to test the neurons")
    step.conclude(selection_finding, summary)
    title = (
        "Neurons (effect: their mean, in nats; half_a, half_b: how many each half of the conflicts "
        "selects;\njaccard: those in both halves over those in either)"
    )
    step.finish({title: summary.dropna(axis=1, how="all").round(3)})


def variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    return [ks.Variant(case, neurons=experiment.scaled, scale=experiment.scale)]


def trace(model: ks.Model, batch: ks.Prompts) -> Any:
    """Each variant's response."""
    first = batch.variants[0]  # a batch has one experiment
    neurons, scale = [model.index(of_layer) for of_layer in first.neurons], first.scale

    def turn(layer: int) -> None:  # This runs inside nnsight's traces, at every generated token.
        if neurons and len(neurons[layer]):
            activations, chosen = model.activations[layer].output, neurons[layer]
            activations[..., chosen] = scale * activations[..., chosen] if scale else 0

    return batch.respond(turn)


def rows(case: ks.Tokens, experiment: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    response, is_fake = measured[0].result["response"], case.text.condition == "fake"
    row = {"response": response, "f1": ks.conflicts.f1(case.text, response)}
    row["follows"] = ks.conflicts.follows(case.text, response) if is_fake else ""
    return [row | {"scaled": sum(map(len, experiment.scaled))}]


def measure_dial(
    step: ks.Step, files: list[ks.Neurons], scales: tuple[float, ...]
) -> dict[str, Sets]:
    """Measure on the questions that found no file's neurons. Returns each file's sets, by name."""
    conditions = ("closed_book", "gold", "fake")
    cases = step.cases(conditions, conditions)
    seen = {case.key: case for case in cases if any(file.found_on(case) for file in files)}
    step.leave_out(seen.values(), "its question found the neurons")
    cases = [case for case in cases if case.key not in seen]
    conflicts = conflicts_among(step, [case for case in cases if case.condition == "fake"])
    if not conflicts and not step.options.dry_run:
        raise ks.NothingToDo(
            "The dial needs fake passages for what the model knows, beside the questions that "
            "found the neurons, and there is none. Build more; a small model knows facts best."
        )
    cases = [c for c in cases if c.condition in ("closed_book", "gold") and c.answers] + conflicts

    turned: dict[str, Sets] = {}
    for file in files:
        sets: Sets = {}
        for kind in KINDS:
            if any(chosen := file.of_kind(kind)):
                sets |= {kind: chosen, f"random_{kind}": file.control(kind, step.seed)}
            else:
                ks.warn(f"{file.file} has no `{kind}` neuron to scale.")
        turned[file.name(sets, files)] = sets
    normal = ks.Experiment("dial", cases, {"scaled": []}, neurons="", setting="normal", scale=1.0)
    experiments = [
        ks.Experiment("dial", cases, {"scaled": scaled}, neurons=name, setting=setting, scale=scale)
        for name, sets in turned.items()
        for setting, scaled in sets.items()
        for scale in scales
        if scale != 1
    ]
    if not experiments:
        raise ks.NothingToDo("There is no neuron to scale. Select some with a larger --lowest.")
    step.measure([normal, *experiments], variants, trace, rows, generates=True)
    return turned


def values_of(step: ks.Step, table: pd.DataFrame) -> pd.DataFrame:
    """A row for each case, set, scale and measure. The `normal` rows are each set's scale 1."""
    is_fake = table.condition == "fake"
    table = table.assign(
        follows_passage=(table.follows == "passage").where(is_fake),
        follows_memory=(table.follows == "memory").where(is_fake),
        gold_f1=table.f1.where(table.condition == "gold"),
        closed_book_f1=table.f1.where(table.condition == "closed_book"),
        half=table.id.map({case.id: ks.half_of(case.question) for case in step.run.cases}),
    )
    scaled, normal = table[table.setting != "normal"], table[table.setting == "normal"]
    sets = scaled[[*ks.KEY_COLUMNS, *SET]].drop_duplicates()
    table = pd.concat([scaled, normal.drop(columns=SET).merge(sets)])
    return ks.stats.long(table, [*MEASURES]).dropna(subset="value")


def changes(values: pd.DataFrame) -> pd.DataFrame:
    return ks.stats.differences(values, [*SET, "measure", "scale"], "scale", 1.0)


def candidates(means: pd.DataFrame, sign: int, budget: float) -> Iterator[tuple[str, pd.DataFrame]]:
    """The setting that moves most within the budget, as one row or none. If it falls short of the
    aim, the cheapest setting that reaches the aim follows."""
    moves, cost = sign * means.follows_passage, -means[COSTS].min(axis=1)
    cheap = moves[(cost <= budget + ROUNDING) & (moves > ROUNDING)].nlargest(1)
    yield WITHIN, means.loc[cheap.index, [*SET, "scale"]]
    reaching = cost[moves >= AIM - ROUNDING].nsmallest(1)
    if len(reaching) and not (cheap >= AIM - ROUNDING).any():
        yield "over the cost", means.loc[reaching.index, [*SET, "scale"]]


def choices(values: pd.DataFrame, budget: float) -> Iterator[pd.DataFrame]:
    """Choose on the first half of the questions, and yield the changes on the second. Each file
    and direction gets one choice among the file's sets, and one among the random sets."""
    for (group, neurons), part in values.groupby(["group", "neurons"]):
        if part.groupby(["half", "measure"]).ngroups < 2 * len(MEASURES):
            continue
        first, second = (ks.stats.headline(changes(part[part.half == half])) for half in (0, 1))
        means = first.pivot(index=[*SET, "scale"], columns="measure", values="mean").reset_index()
        normal = part[(part.half == 1) & (part.scale == 1) & (part.measure == "follows_passage")]
        before = ks.stats.headline(ks.stats.summarise(normal, []))["mean"].iloc[0]
        for control, (towards, sign) in product((False, True), DIRECTIONS.items()):
            allowed = means[means.setting.isin(KINDS) != control]
            for rule, setting in candidates(allowed, sign, budget):
                best = second.merge(setting)
                if setting.empty:  # The dial is left alone, so there is no change to report.
                    blank = dict.fromkeys(["mean", "low", "high"], np.nan)
                    best = second.drop_duplicates("measure")
                    best = best.assign(setting="none", scaled=0, scale=1.0, **blank)
                change = best.set_index("measure")["mean"].reindex([*MEASURES])
                met = sign * change.follows_passage >= AIM - ROUNDING
                met &= (change[COSTS] >= -budget - ROUNDING).all()
                has_room = (1 - before if sign > 0 else before) >= AIM - ROUNDING
                aim = "met" if met else "missed" if has_room else "no room"
                about = {"towards": towards, "control": control, "chosen": rule, "before": before}
                yield best.drop(columns="minus").assign(
                    group=group, neurons=neurons, **about, aim=aim
                )


def summarise(step: ks.Step, table: pd.DataFrame, budget: float) -> pd.DataFrame:
    values = values_of(step, table)
    summary = ks.stats.summarise(values, [*SET, "measure", "scale"])
    step.summary("dial_summary", summary, "Conflicts and F1 with neurons scaled.")
    step.summary("dial_differences", changes(values), "The same, minus scale 1.")

    def plot(shown: pd.DataFrame) -> Any:
        panels = {}
        for (name,), part in ks.charts.panels(shown, measure=[*MEASURES]):
            title = name.replace("_", " ").replace("f1", "F1")
            panels[title] = ks.charts.points(part, "scale", "Scale", MEASURES[name], "setting")
        return ks.charts.grid(panels, 2)

    # Known facts have a closed-book F1 of 1 by definition, so the cost is taken on all facts.
    summary, values = (t[~t.group.str.startswith("known")] for t in (summary, values))
    title = "The dial: whom the model follows in a conflict, and at what cost"
    step.figures("dial", title, summary, plot, {"neurons": None})
    chosen = pd.concat([*choices(values, budget)] or [pd.DataFrame(columns=["neurons"])])
    caption = (
        f"The setting that moves most within {100 * budget:g} points of F1 on one half of the "
        "questions, and the change that it makes on the other half."
    )
    step.summary("dial_choice", chosen, caption)
    return chosen


def export(step: ks.Step, measures: pd.DataFrame, sets: Sets) -> None:
    """Write the file that `ks.dial_applied` reads. If no setting is chosen, an older file goes."""
    choice = measures.loc["follows_passage"]
    stem = step.stem(f"dial {choice.neurons}", choice.group)
    file = f"{stem}_towards_{choice.towards}.json"
    if choice.setting == "none":
        return step.export(file, None)
    change = measures[["mean", "low", "high", "n"]].to_json(orient="index", double_precision=4)
    dial = {"format": 1, "model": step.run.info["model"], "commit": step.run.info["commit"]}
    dial |= {"aim": choice.aim, "change": json.loads(change), "scale": float(choice.scale)}
    step.export(file, json.dumps(dial | {"neurons": sets[choice.setting]}) + "\n")
    if not (DIRECTIONS[choice.towards] * choice[["low", "high"]] > 0).all():
        ks.warn(f"{file} has no clear effect on the questions that did not choose it.")


def finding(chosen: pd.DataFrame) -> list[str]:
    """For each file and direction, what the setting within the cost does on the other half."""
    if chosen.empty:
        return ["No setting is chosen, since a half of the questions lacks the cases for it."]
    moved = chosen.query("~control and chosen == @WITHIN and measure == 'follows_passage'")
    wording = (
        "scaling the {setting} neurons of {neurons} by {scale:g}, the setting chosen towards the "
        "{towards}, {changes} the share that follows the passage {by}"
    )
    said = []
    for (name, towards), part in moved.groupby(["neurons", "towards"]):
        none = f"Within the cost, no setting of {name} was found that moves towards the {towards}."
        said += ks.findings.change(part, wording, "points") or [none]
    return said


def turn_dial(
    step: ks.Step,
    neurons: Path | None,
    compare: tuple[Path, ...],
    scale: tuple[float, ...],
    size: int | None,
    max_f1_drop: float,
) -> None:
    if set(scale) == {1}:
        raise ks.UserError("The dial needs a factor other than 1. Give --scale 0,0.5,1,2, say.")
    turned = measure_dial(step, step.read_neurons([neurons, *compare], size), scale)
    chosen = summarise(step, step.rows("dial", compact=False), max_f1_drop / 100)
    step.conclude(finding, chosen := chosen[chosen.neurons.isin([*turned])])
    if chosen.empty:
        ks.warn("choosing a setting needs conflicts, gold and closed-book cases in both halves.")
        return step.finish({})
    if (fewest := chosen.n[chosen.measure == "follows_passage"].min()) < ks.FEW_QUESTIONS:
        ks.warn(f"only {fewest} conflicts report a setting; use {ks.FEW_QUESTIONS} or more.")
    affordable = chosen[~chosen.control & (chosen.chosen == WITHIN)]
    for (_, name, _), measures in affordable.groupby(["group", "neurons", "towards"]):
        export(step, measures.set_index("measure"), turned[name])

    points = chosen.assign(**{column: 100 * chosen[column] for column in ("mean", "low", "high")})
    points = points.sort_values("measure", key=lambda m: m.map([*MEASURES].index), kind="stable")
    index = ["neurons", "towards", "control", "chosen", *SET[1:], "scale", "aim"]
    choosing = [case for case in step.run.cases if ks.half_of(case.question) == 0]
    step.explain_n(choosing, "that chose the setting")
    title = "Change in points (of 100), on questions that neither found nor chose the setting"
    step.finish({title: ks.stats.brief(points, index, "measure")})


@ks.script("dial", __doc__)
@click.option(
    "--neurons",
    type=ks.flags.PATH,
    help="A neuron file, from any run of the same model. [default: this run's kape.parquet]",
)
@click.option(
    "--compare",
    type=ks.flags.PATH,
    multiple=True,
    help="Measure this neuron file too. All files are cut to one size. Can be repeated.",
)
@click.option(
    "--scale",
    type=ks.flags.Numbers(ks.flags.Number()),
    default="0,0.5,1,2",
    show_default=True,
    help="Multiply the neurons by each of these factors.",
)
@click.option("--size", type=ks.flags.COUNT, help="Take at most so many neurons of each kind.")
@click.option(
    "--max-f1-drop",
    type=ks.flags.Number(0, 100),
    default=3,
    show_default=True,
    help="A chosen setting may cost so many points of F1, with the gold passage and closed book.",
)
@click.option(
    "--select",
    type=click.Choice(["effect"]),
    help="Select neurons and write effect.parquet, instead of measuring the dial. This needs "
    "gradients, and takes the next three options.",
)
@click.option(
    "--find-share",
    type=SHARE,
    default=0.5,
    show_default=True,
    help="The share of questions on which the neurons are selected.",
)
@click.option(
    "--lowest", type=SHARE, default=0.01, show_default=True, help="The share of neurons to take."
)
@click.option("--name", help="Write effect-NAME.parquet.")
def main(step: ks.Step, select: str | None, **options: Any) -> None:
    selecting = {name: options.pop(name) for name in ("find_share", "lowest", "name")}
    source = click.get_current_context().get_parameter_source
    for name in options if select else selecting:
        if source(name) is not click.core.ParameterSource.DEFAULT:
            use = "does not go with" if select else "goes only with"
            raise ks.UserError(f"--{name.replace('_', '-')} {use} --select effect. Leave it out.")
    if select:
        select_by_effect(step, **selecting)
    else:
        turn_dial(step, **options)


if __name__ == "__main__":
    main()
