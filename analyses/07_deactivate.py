"""07. Do those neurons matter? What does the model answer without them?

Holds 06's neurons at zero at every position, in the prompt and at every generated step, and scores
the responses by EM, CEM and F1 (Wang et al., Table 2):

    normal                nothing is changed
    no_ik, no_ek          the internal or the external knowledge neurons are silent
    random_ik, random_ek  as many other neurons, drawn at random in each layer, are silent

Also gives the perplexity of the internal and the external answer, the answers that flip, and under
a fake passage whether the response follows the passage, the memory or neither. Takes closed_book,
gold, hard_minus (Wang's "noisy") and fake, for questions that did not find the neurons.

--scale turns the neurons into a dial instead. It multiplies each set by each factor, and counts
whom the response follows on conflicts: fake passages for questions or facts that the model knows.
Gold and closed-book F1 are the cost. One half of the questions chooses a setting for each
direction, which the other half reports and `knowstream.dial.applied` takes into your pipeline.

    python analyses/07_deactivate.py --run runs/a
    python analyses/07_deactivate.py --run runs/a --scale 0,0.5,1,2 --compare runs/a/effect.parquet
    python analyses/07_deactivate.py --run runs/b --neurons runs/a/kape.parquet

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np
import pandas as pd
from knowstream.data.cases import KEY_COLUMNS, Case
from knowstream.neurons import (
    FEW_QUESTIONS,
    KINDS,
    equal_in_size,
    question_hash,
    read_neurons,
    stand_in_neurons,
)
from knowstream.tables import Cell

from knowstream import cli
from knowstream.data import conflicts, metrics
from knowstream.errors import NothingToDo, UserError, warn
from knowstream.hashing import digest, number
from knowstream.model.fork import Fork, branch, in_rows
from knowstream.model.generate import generate, generation_cost
from knowstream.results import charts, dial, stats
from knowstream.step import Step

if TYPE_CHECKING:
    from knowstream.model.tokens import Tokens
    from knowstream.model.traced import Model

SETTINGS = ("normal", "no_ik", "random_ik", "no_ek", "random_ek")
SCORES = ["em", "cem", "f1"]
ANSWERS = ("internal", "external")
FOLLOWS = ["passage", "memory", "neither"]


def silence(model: Model, neurons: list[list[int]], scale: float = 0) -> None:
    """Inside a trace: set the given neurons of each layer to zero, or multiply them."""
    for layer in model.walk():
        if layer < len(neurons) and neurons[layer]:
            activations = model.activations[layer].output
            activations[..., neurons[layer]] = scale and scale * activations[..., neurons[layer]]


def measure(
    model: Model,
    cases: list[Tokens],
    cells: list[Cell],
    sets: dict[str, list[list[int]]],
    max_new_tokens: int,
) -> list[dict[str, Any]]:
    rows = []
    for cell in cells:
        neurons = sets[cell["setting"]]
        during = partial(silence, model, neurons)
        past = model.read([case.prompt[:-1] for case in cases], during, cell["setting"])
        lines = generate(model, past, cases, max_new_tokens, during)
        found = [
            {
                "case": case.key,
                **cell,
                "response": line or [],
                "nll_internal": None,
                "nll_external": None,
            }
            for case, line in zip(cases, lines, strict=True)
        ]
        # Both answers of a case are branches off its prompt, scored in one pass.
        asked = [(row, a) for row, case in enumerate(cases) for a in ANSWERS if a in case.answers]
        branches = [branch(past, row, cases[row].forced(a), past.lengths[row]) for row, a in asked]
        if branches:
            fork = Fork(model, past, in_rows(branches))
            with model.trace(fork):
                silence(model, neurons)
                logprobs = model.score(fork, [cases[row].answers[a] for row, a in asked]).tolist()
                for (row, answer), logprob in zip(asked, logprobs, strict=True):
                    found[row][f"nll_{answer}"] = -logprob / len(cases[row].answers[answer])
        for row, line in enumerate(lines):
            if line is None:  # its logits were not finite, which makes the case a counted skip
                found[row]["nll_internal"] = float("nan")
        rows += found
    return rows


def measure_dial(
    model: Model,
    cases: list[Tokens],
    cells: list[Cell],
    sets: dict[str, dict[str, list[list[int]]]],
    max_new_tokens: int,
) -> list[dict[str, Any]]:
    rows = []
    for cell in cells:
        during = partial(silence, model, sets[cell["neurons"]][cell["setting"]], cell["scale"])
        past = model.read([case.prompt[:-1] for case in cases], during, str(cell))
        for case, line in zip(
            cases, generate(model, past, cases, max_new_tokens, during), strict=True
        ):
            # NaN, for logits that were not finite, makes the case a counted skip.
            found = {"response": line or [], "f1": float("nan") if line is None else None}
            rows.append({"case": case.key, **cell, **found})
    return rows


def cost(case: Tokens, cells: list[Cell], max_new_tokens: int) -> tuple[int, float]:
    """For --dry-run: a batch's passes, and the tokens that one case sends through the model."""
    passes, tokens = generation_cost(case, cells, max_new_tokens)
    scored = sum(len(case.answers.get(answer, [])) for answer in ANSWERS)
    return len(cells) * (passes + 1), len(cells) * (tokens + scored)


def neuron_sets(table: pd.DataFrame, layers: int, seed: int) -> dict[str, list[list[int]]]:
    """For each setting, the neurons to silence in each layer."""
    sets: dict[str, list[list[int]]] = {setting: [] for setting in SETTINGS}
    for layer in range(layers):
        own = table[table.layer == layer]
        others = own.neuron[~own.kind.isin(KINDS)].sort_values().to_numpy(copy=True)
        for kind in KINDS:
            chosen = sorted(own.neuron[own.kind == kind].tolist())
            if len(chosen) > len(others):
                raise UserError(
                    f"Layer {layer} has too few other neurons for a control. Choose fewer."
                )
            drawn = np.random.RandomState(number(seed, kind, layer)).permutation(others)
            sets[f"no_{kind}"].append(chosen)
            sets[f"random_{kind}"].append(sorted(drawn[: len(chosen)].tolist()))
    return sets


def follows(case: Case, response: str) -> str:
    """Whose answer a response to a fake passage gives. Empty under other conditions."""
    if case.condition != "fake" or not case.planted:
        return ""
    if metrics.covers(response, [case.planted]):
        return "passage"
    return "memory" if metrics.covers(response, [case.internal_answer or ""]) else "neither"


def report(step: Step, rows: pd.DataFrame) -> pd.DataFrame:
    by, outputs = ["neurons", "measure", "setting"], step.outputs
    same = ["group", *KEY_COLUMNS, "neurons"]
    normal = rows.loc[rows.setting == "normal", [*same, "response", "f1"]]
    rows = rows.merge(normal, on=same, suffixes=("", "_normal"))
    rows["flipped"] = rows.response.map(metrics.normalise) != rows.response_normal.map(
        metrics.normalise
    )
    for name in FOLLOWS:
        rows[name] = (rows.follows == name).where(rows.follows != "")
    values = stats.long(rows, [*SCORES, "flipped", *FOLLOWS, "nll_internal", "nll_external"])
    # Table 2 has no fake row, so a question without a fake still counts in it.
    fake = values.condition == "fake"
    summary = pd.concat(stats.summarise(part, by) for part in (values[~fake], values[fake]))
    summary = summary.sort_values("setting", key=lambda s: s.map(SETTINGS.index), kind="stable")
    outputs.summary(
        "deactivate_summary", summary, "Scores from 0 to 1, and losses in nats per token."
    )

    table = summary[summary.measure.isin(SCORES) & (summary.condition != "fake")]
    index = ["group", "neurons", "dataset", "questions", "condition", "setting", "n"]
    table = table.assign(percent=100 * table["mean"].astype(float))
    table = table.pivot_table("percent", index, "measure").reindex(columns=SCORES).round(2)
    table = table.reset_index().sort_values(index[:-1], key=stats.reading_order)
    outputs.summary("deactivate_table2", table, "Wang et al.'s Table 2, in percent.")

    paired = [stats.differences(values, by, "setting", "normal")]
    for kind in KINDS:
        pair = values[values.setting.isin([f"no_{kind}", f"random_{kind}"])]
        paired.append(stats.differences(pair, by, "setting", f"random_{kind}"))
    outputs.summary("deactivate_differences", pd.concat(paired), "Paired changes of each measure.")
    ratios = paired[0][paired[0].measure.isin(["nll_internal", "nll_external"])]
    ratios = ratios.assign(**{c: np.exp(ratios[c].astype(float)) for c in ("mean", "low", "high")})
    ratios = ratios.assign(measure=ratios.measure.str.removeprefix("nll_")).drop(columns="minus")
    outputs.summary("deactivate_perplexity", ratios, "Each answer's perplexity, over normal's.")

    questions = {case.id: case.question for case in step.run.cases}
    flips = rows[rows.flipped].drop_duplicates([*KEY_COLUMNS, "neurons", "setting"])
    flips = flips.assign(question=flips.id.map(questions))
    shown = ["neurons", "setting", "question", "response_normal", "response", "f1_normal", "f1"]
    outputs.summary("deactivate_flips", flips[KEY_COLUMNS + shown], "The responses that changed.")

    def plot_scores(own: pd.DataFrame) -> Any:
        panels = {
            name.upper(): charts.bars(
                own[own.measure == name], "condition", "setting", name.upper()
            )
            for name in SCORES
        }
        return charts.grid(panels, 3, same_y=True)

    def plot_follows(own: pd.DataFrame) -> Any:
        own = own.assign(follows=own.measure).sort_values(
            "follows", key=lambda f: f.map(FOLLOWS.index)
        )
        return charts.grid({"": charts.bars(own, "follows", "setting", "Share of responses")}, 1)

    def plot_ratios(own: pd.DataFrame) -> Any:
        own = own.assign(**{c: 100 * (own[c] - 1) for c in ("mean", "low", "high")})
        panels = {
            f"{name} answer": charts.bars(part, "condition", "setting", "Change in perplexity (%)")
            for name, part in own.groupby("measure")
        }
        return charts.grid(panels, 2, same_y=True)

    scores = summary[summary.measure.isin(SCORES)]
    for name, title, table, plot in (
        ("scores", "Accuracy with neurons silenced", scores, plot_scores),
        (
            "follows",
            "Whom the response to a fake passage follows",
            summary[summary.measure.isin(FOLLOWS)],
            plot_follows,
        ),
        ("perplexity", "Perplexity with neurons silenced", ratios, plot_ratios),
    ):
        outputs.figures(f"deactivate_{name}", title, table, plot, {"neurons": None})
    return summary


def neuron_files(
    step: Step, files: list[Path | None]
) -> list[tuple[Path, pd.DataFrame, list[str]]]:
    """Each file, its neurons, and the questions that found them. None is the run's kape.parquet."""
    if not step.options.cases:
        step.open()  # a run without cases is told of 01 before it is told of 06
    found = []
    for given in files:
        file = given or step.run.path / "kape.parquet"
        planned = step.options.dry_run and step.options.caller.in_all
        if not file.is_file() and not planned:
            raise (UserError if given else NothingToDo)(
                f"There is no {file}. Run 06_kape.py first, or give --neurons a file that it wrote."
            )
        table, about = read_neurons(file) if file.is_file() else stand_in_neurons(step.open())
        if about["commit"] != (info := step.open().info)["commit"]:
            raise UserError(
                f"{file} holds neurons of {about['model']} ({about['commit']}), and this run uses "
                f"{info['model']} ({info['commit']}). Run 06_kape.py on this model."
            )
        found.append((file, table, about.get("set_aside", about["questions"])))
    return found


def unseen(step: Step, cases: list[Case], questions: list[str]) -> list[Case]:
    seen = set(questions)
    used = [case for case in cases if question_hash(case.question) in seen]
    step.skipped.update((case.condition, "its question found the neurons") for case in used)
    return [case for case in cases if question_hash(case.question) not in seen]


def deactivate(step: Step, file: Path, table: pd.DataFrame, questions: list[str]) -> str:
    """Measure Table 2. Returns the name of its neurons."""
    cases = step.cases(questions=("closed_book", "gold", "hard_minus", "fake"))
    cases, sets = unseen(step, cases, questions), neuron_sets(table, step.layers, step.engine.seed)

    def lacks(case: Tokens, cell: Cell) -> str | None:
        empty = cell["setting"] != "normal" and not any(sets[cell["setting"]])
        return f"no neuron is `{cell['setting'][-2:]}`" if empty else None

    def annotate(case: Case, row: dict[str, Any]) -> None:
        row["response"] = response = step.engine.loaded.encoder.decode(row["response"])
        row |= metrics.scores(response, case.answers) | {"follows": follows(case, response)}
        row["silenced"] = sum(map(len, sets[row["setting"]]))

    # The name changes with the neurons, so rows of an earlier selection are never taken for these.
    name, longest = f"{file.stem}:{digest(sets, questions)[:6]}", step.run.info["max_new_tokens"]
    step.fill(
        "deactivate",
        cases,
        [{"neurons": name, "setting": setting} for setting in SETTINGS],
        measure,
        lacks,
        annotate=annotate,
        new_tokens=longest,
        settings={"sets": sets, "max_new_tokens": longest},
        cost=partial(cost, max_new_tokens=longest),
    )
    unstated = [case for case in cases if case.condition == "fake" and not case.planted]
    step.skipped.update(("fake", "no `planted` answer to follow") for _ in unstated)
    for kind in KINDS:
        if not any(sets[f"no_{kind}"]):
            warn(f"{file} has no `{kind}` neuron, so no_{kind} and random_{kind} were not run.")
    return name


def turn(
    step: Step, found: list[tuple[Path, pd.DataFrame, list[str]]], scales: tuple[float, ...]
) -> dict[str, dial.Sets]:
    """Measure the dial, on questions that no file has seen. Returns each selection's sets."""
    questions, longest = (
        sorted({q for *_, own in found for q in own}),
        step.run.info["max_new_tokens"],
    )
    conditions = ("closed_book", "gold", "fake")
    cases = unseen(step, step.cases(conditions, conditions), questions)
    fakes = [case for case in cases if case.condition == "fake"]
    cases = [case for case in cases if case.condition in conditions[:2] and case.answers]
    cases += (conflicting := conflicts.conflicts(fakes, step.run.cases))
    step.skipped.update([("fake", conflicts.NO_CONFLICT)] * (len(fakes) - len(conflicting)))
    if not conflicting and not step.options.dry_run:
        raise NothingToDo(
            "The dial needs fake passages for what the model knows, beside the questions that "
            "found the neurons, and there is none. Build more; a small model knows facts best."
        )
    named: dict[str, dial.Sets] = {}
    for file, table, _ in found:
        sets = neuron_sets(table, step.layers, step.engine.seed)
        sets = {name.removeprefix("no_"): own for name, own in sets.items() if any(own)}
        named[f"{file.stem}:{digest(sets, questions)[:6]}"] = sets
        for kind in sorted(set(KINDS) - set(sets)):
            warn(f"{file} has no `{kind}` neuron to scale.")
    cells = [dial.NORMAL] + [
        {"neurons": name, "setting": setting, "scale": scale}
        for name, sets in named.items()
        for setting in sets
        for scale in scales
        if scale != 1
    ]
    every: dict[str, dial.Sets] = {**named, "": {"normal": []}}

    def annotate(case: Case, row: dict[str, Any]) -> None:
        row["response"] = response = step.engine.loaded.encoder.decode(row["response"])
        row["f1"] = conflicts.f1(case, response)
        row["follows"] = conflicts.follows(case, response) if case.condition == "fake" else ""
        row["scaled"] = sum(map(len, every[row["neurons"]][row["setting"]]))

    def costs(case: Tokens, cells: list[Cell]) -> tuple[int, float]:
        passes, tokens = generation_cost(case, cells, longest)
        return len(cells) * passes, len(cells) * tokens

    task = {"settings": {"sets": every, "max_new_tokens": longest}, "cost": costs}
    step.fill(
        "dial",
        cases,
        cells,
        measure_dial,
        lambda *_: None,
        annotate=annotate,
        new_tokens=longest,
        **task,
    )
    return named


@cli.script("deactivate", __doc__)
@click.option(
    "--neurons",
    type=cli.PATH,
    help="A neuron file of 06, from any run of the same model. [default: this run's kape.parquet]",
)
@click.option(
    "--scale",
    type=cli.Numbers(cli.Number()),
    help="Factors such as 0,0.5,1,2: measure the dial, in place of Table 2.",
)
@click.option(
    "--compare",
    type=cli.PATH,
    multiple=True,
    help="A further neuron file for the dial. All are cut to one size. Can be repeated.",
)
@click.option("--size", type=cli.COUNT, help="Take at most so many neurons of each kind.")
@click.option(
    "--max-f1-drop",
    type=cli.Number(0, 100),
    default=3,
    show_default=True,
    help="Points of gold and of closed-book F1 that the dial's chosen setting may cost.",
)
def main(
    step: Step,
    neurons: Path | None,
    scale: tuple[float, ...] | None = None,
    compare: tuple[Path, ...] = (),
    size: int | None = None,
    max_f1_drop: float = 3,
) -> None:
    if not {*(scale or ())} - {1} and (scale or compare):
        raise UserError("The dial needs a factor other than 1. Give --scale 0,0.5,1,2, say.")
    files, tables, questions = zip(*neuron_files(step, [neurons, *compare]), strict=True)
    if size:  # for the name of the experiment
        files = tuple(file.with_stem(f"{file.stem} (size {size})") for file in files)
    found = [*zip(files, equal_in_size([*tables], size), questions, strict=True)]
    turned, name = (turn(step, found, scale), "") if scale else ({}, deactivate(step, *found[0]))

    results = {}
    if len(rows := step.rows("deactivate")):
        summary = report(step, rows)
        own = summary[summary.neurons == name]
        if name and (tested := max(stats.headline(own).n, default=0)) < FEW_QUESTIONS:
            warn(f"only {tested} questions test the neurons; use {FEW_QUESTIONS} or more.")
        for title, measure in (("F1", "f1"), ("Share of responses that flip", "flipped")):
            shown = stats.brief(own[own.measure == measure], ["condition"], "setting")
            results[f"{title} ({name})"] = shown
    if len(rows := step.rows("dial")):
        results |= dial.report(step, rows, turned, max_f1_drop / 100)
    step.finish(results)


if __name__ == "__main__":
    main()
