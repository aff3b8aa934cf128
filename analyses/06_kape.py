"""06. Which MLP neurons fire only without a passage, and which only with one?

A neuron fires when act(gate) > 0. With p_ik and p_ek its shares of firing tokens under closed_book
and gold, divided by their sum (Wang et al., Eq. 7 to 9):

    KAPE = -p_ik ln p_ik - p_ek ln p_ek

Of the 1% of neurons with the lowest KAPE, those whose larger raw share reaches 0.1 are kept: as
`ik` (internal knowledge) or `ek` (external), by which share that is. Half of the questions find
the neurons, and 07 tests them on the rest. Takes questions that have both conditions.

`--select effect` ranks neurons by what they do instead. On fake passages for what the model knows,

    effect = mean over cases of the sum over positions of a * dm/da
    m      = log p(the passage's answer) - log p(the remembered one)

for a neuron's activation a. The 1% largest in size are kept: as `ek` if positive, else as `ik`.

    python analyses/06_kape.py --run runs/a
    python analyses/06_kape.py --run runs/a --select effect

The first selection is kape.parquet or effect.parquet. One with other options gets its own file.
A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it.
"""

from __future__ import annotations

from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import altair as alt
import click
import numpy as np
import pandas as pd
from knowstream.data.cases import Case
from knowstream.data.conflicts import NO_CONFLICT, conflicts
from knowstream.model.backward import Backward
from knowstream.neurons import FEW_QUESTIONS, KINDS, question_hash, read_neurons
from knowstream.results.storage import write_parquet
from knowstream.tables import Cell

from knowstream import cli
from knowstream.errors import NothingToDo, UserError, warn
from knowstream.hashing import digest
from knowstream.results import charts
from knowstream.results.outputs import slug
from knowstream.step import Step
from knowstream.tallies import HALVES, Tallies

if TYPE_CHECKING:
    from knowstream.model.tokens import Tokens
    from knowstream.model.traced import Model

COUNTED = {"body": ("body",), "shared": ("query", "answer_prompt")}


def measure(
    model: Model, cases: list[Tokens], cells: list[Cell], spans: list[str]
) -> list[dict[str, Any]]:
    """How often each neuron fires in a batch, all of whose cases count towards one tally."""
    import torch

    counted = [sorted({p for span in spans for p in case.positions(span)}) for case in cases]
    past = model.read([case.prompt[: own[0]] for case, own in zip(cases, counted, strict=True)])
    fired = [torch.zeros((), dtype=torch.int32)] * model.layers
    finite = torch.ones(len(cases), dtype=torch.bool)

    for batch in model.pieces(
        past, [case.prompt for case in cases]
    ):  # one, unless a prompt is long
        mask = torch.zeros_like(batch.real)  # (batch, query)
        for row, own in enumerate(counted):
            mask[row, batch.queries(row, own)] = True
        with model.trace(batch):
            for layer in model.walk():
                activations = model.activations[layer].output  # (batch, query, neuron)
                fired[layer] = (
                    fired[layer] + (activations > 0)[mask].sum(0, dtype=torch.int32).cpu()
                )
                finite &= (activations.sum(-1, dtype=torch.float32).isfinite().cpu() | ~mask).all(1)
            model.keep(batch)

    bad = [case.key for case, good in zip(cases, finite, strict=True) if not good]
    tally = {**cells[0], "faults": len(bad), "bad": bad}
    if not bad:
        return [{**tally, "tokens": sum(map(len, counted)), "fired": torch.stack(fired)}]
    rest = [case for case in cases if case.key not in bad]  # these are counted again, alone
    again = measure(model, rest, cells, spans) if rest else []
    return [{**tally, "tokens": 0, "fired": 0 * torch.stack(fired)}, *again]


def measure_effect(model: Model, cases: list[Tokens], cells: list[Cell]) -> list[dict[str, Any]]:
    """a * dm/da is the rate at which m changes as the neuron is scaled, at every position."""
    import torch

    effects = torch.zeros((), dtype=torch.float64)
    for answer, sign in (("planted", 1), ("internal", -1)):
        targets, nothing = [case.answers[answer] for case in cases], model.read([[]] * len(cases))
        backward = Backward(model, nothing, [c.forced(answer) for c in cases], len(targets[0]))
        for batch in backward:  # one, unless a prompt is long
            activations = []
            with model.trace(batch):
                model.embedding.output.requires_grad_()  # the weights stay frozen
                for layer in model.walk():
                    activations.append(model.activations[layer].output)
                if backward.at_end:
                    backward.loss(model.score(batch, targets).sum())
                else:
                    backward.pass_on()
            pairs = zip(activations, backward.gradients(activations), strict=True)
            terms = [
                (own.detach().float() * gradient.float()).sum(1).cpu() for own, gradient in pairs
            ]
            effects = effects + sign * torch.stack(terms, 1).double()  # (case, layer, neuron)

    finite = effects.isfinite().flatten(1).all(1)
    bad = [case.key for case, good in zip(cases, finite, strict=True) if not good]
    return [{**cells[0], "bad": bad, "tokens": int(finite.sum()), "effect": effects[finite].sum(0)}]


def add_up(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One row per tally, so that a job returns the same few bytes however many cases it had."""
    totals: dict[str, dict[str, Any]] = {}
    for row in rows:
        if (total := totals.setdefault(row["tally"], row)) is not row:
            total.update({name: total[name] + row[name] for name in row.keys() - {"tally"}})
    return list(totals.values())


def count(step: Step, cases: list[Case], spans: tuple[str, ...]) -> tuple[pd.DataFrame, dict]:
    """Firing counts per neuron, and token counts: for each kind and each half of the questions."""
    return Tallies(step, cases, "fired", settings={"spans": list(spans)}).complete(measure, add_up)


def sum_effects(step: Step, cases: list[Case]) -> tuple[pd.DataFrame, dict]:
    """Summed effects per neuron, and the number of cases: for each half of the questions."""
    encoder, usable = step.engine.loaded.encoder, []
    for case, tokens in zip(cases, map(encoder.encode, cases), strict=True):
        if reason := tokens.lacks("planted", "internal") or encoder.too_long(tokens):
            step.skipped["fake", reason] += 1
        else:
            usable.append(case)
    step.usable = bool(usable)
    step.require_results()
    task = {"gradients": True, "instead": "--select kape"}
    tallies = Tallies(step, usable, "effect", cost=lambda c, _: (4, 5 * len(c.prompt)), **task)
    return tallies.complete(measure_effect, add_up)


def select_by_effect(
    sums: pd.DataFrame, cases: dict[str, int], halves: tuple[str, ...], options: dict[str, Any]
) -> pd.DataFrame:
    """The effect and kind of every neuron, from these halves of the questions."""
    effect = sum(sums[f"effect_{half}"] for half in halves) / max(sum(cases[h] for h in halves), 1)
    table = sums.assign(effect=effect)
    size = table.effect.abs()
    chosen = (
        size.rank(method="first", ascending=False) <= options["lowest"] * len(table) + 1e-9
    ) & (size > 0)
    return table.assign(kind=np.where(chosen, np.where(table.effect > 0, "ek", "ik"), ""))


def select(
    counts: pd.DataFrame, tokens: dict[str, int], halves: tuple[str, ...], options: dict[str, Any]
) -> pd.DataFrame:
    """p_ik, p_ek, kape and kind of every neuron, from these halves of the questions."""
    if options.get("select") == "effect":
        return select_by_effect(counts, tokens, halves, options)
    fired = np.array([sum(counts[f"fired_{kind}_{h}"] for h in halves) for kind in KINDS])
    shares = fired / np.array([[max(sum(tokens[f"{k}_{h}"] for h in halves), 1)] for k in KINDS])
    fires, larger = shares.sum(0) > 0, shares.max(0)
    pair = shares / np.where(fires, shares.sum(0), 1)
    kape = np.where(fires, np.abs((pair * np.log(np.where(pair > 0, pair, 1))).sum(0)), np.nan)

    active = (larger >= options["threshold"]) & (shares[0] != shares[1])
    ranked = np.lexsort((-larger, kape))  # of equal KAPE, the neuron that fires more comes first
    ranked = ranked[(active if options["order"] == "lape" else fires)[ranked]]
    chosen = ranked[: int(options["lowest"] * len(counts) + 1e-9)]
    chosen = chosen[active[chosen]]
    kind = np.full(len(counts), "", dtype=object)
    kind[chosen] = np.where(shares[0, chosen] > shares[1, chosen], "ik", "ek")
    return counts.assign(p_ik=shares[0], p_ek=shares[1], kape=kape, kind=kind)


def finding_cases(step: Step, share: float) -> tuple[list[Case], str]:
    """Both cases of each question in 06's share, and the condition that stands for `ek`."""
    cases = step.cases(questions=("closed_book", "gold"))
    present = {case.condition for case in cases} - {"closed_book"}
    if step.options.conditions and len(set(step.options.conditions) - {"closed_book"}) != 1:
        raise UserError("06 compares two conditions. Give --conditions closed_book and one more.")
    other = "gold" if "gold" in present else min(present, default="gold")
    wanted = step.options.key_source
    opened = {c.id for c in cases if c.condition == other and wanted in (None, c.key_source)}
    paired = opened & {case.id for case in cases if case.condition == "closed_book"}
    left_out = (c for c in cases if c.id not in paired or c.condition not in ("closed_book", other))
    step.skipped.update(
        (c.condition, f"not in a pair of closed_book and {other}") for c in left_out
    )
    cases = [c for c in cases if c.condition in ("closed_book", other)]
    step.usable = bool(paired)
    step.require_results()
    return in_share([case for case in cases if case.id in paired], share), other


def conflicting_cases(step: Step, share: float) -> tuple[list[Case], list[str]]:
    """The conflicts in 06's share, and all the questions that they were picked from. 07 leaves all
    of those out, or it would take its costs on too few questions that the model knows."""
    if step.options.conditions not in (None, ("fake",)):
        raise UserError("--select effect takes fake cases only. Leave --conditions out.")
    fakes = step.cases(("fake",), ("fake",))
    fakes = [case for case in fakes if step.options.key_source in (None, case.key_source)]
    cases = conflicts(fakes, step.run.cases)
    step.skipped.update([("fake", NO_CONFLICT)] * (len(fakes) - len(cases)))
    step.usable = bool(cases)
    step.require_results()
    return in_share(cases, share), sorted(
        {question_hash(c.question) for c in in_share(fakes, share)}
    )


def in_share(cases: list[Case], share: float) -> list[Case]:
    own = [case for case in cases if int(question_hash(case.question), 16) < share * 2**64]
    if not own:
        raise NothingToDo(
            f"None of the {len({case.id for case in cases})} questions falls into 06's share. Add "
            "questions, or raise --find-share."
        )
    return own


def file_for(
    step: Step, options: dict[str, Any], stored: dict[Path, Any], name: str | None
) -> Path:
    """kape.parquet if it is free or has these options; otherwise a file named by what differs."""
    stem = options.get("select", "kape")
    file = step.run.path / (f"{stem}-{slug(name)}.parquet" if name else f"{stem}.parquet")
    theirs = stored[file][1]["options"] if file in stored else options
    if theirs == options or (name and step.options.overwrite):
        return file
    if name:
        raise UserError(f"{file} holds another selection. Choose another --name, or --overwrite.")
    differing = (
        f"{option} {value}" for option, value in options.items() if theirs[option] != value
    )
    return step.run.path / f"{stem}-{slug(' '.join(differing))}.parquet"


def report(step: Step, file: Path, table: pd.DataFrame, about: dict[str, Any]) -> pd.DataFrame:
    """The sets of one file, and how far those of the two halves of its questions agree."""
    a, b = (select(table, about["tokens"], (half,), about["options"]).kind for half in HALVES)
    rows, measures = [], ["effect"] if "effect" in table else ["p_ik", "p_ek"]
    for kind in KINDS:
        own, either = table[table.kind == kind], ((a == kind) | (b == kind)).sum()
        both = ((a == kind) & (b == kind)).sum()
        rows.append(
            {"file": file.name, "kind": kind, "neurons": len(own), "n": len(about["questions"])}
            | own[measures].mean().to_dict()
            | {"half_a": (a == kind).sum(), "half_b": (b == kind).sum(), "in_both": both}
            | {"jaccard": both / either if either and all(about["tokens"].values()) else np.nan}
        )
    chosen = table.loc[table.kind != "", ["layer", "kind", *measures]]
    if len(chosen):
        colour, unit = charts.colour(chosen, "kind"), alt.Scale(domain=[0, 1])
        base = alt.Chart(chosen, width=charts.WIDTH, height=charts.HEIGHT)
        y = alt.Y("count():Q", title="Neurons", axis=alt.Axis(tickMinStep=1))
        bars = base.mark_bar(size=0.8 * charts.WIDTH / step.layers)
        dots = base.mark_circle(size=16, opacity=0.6)
        panels = {"Where they are": bars.encode(charts.layer_axis(step.layers), y, colour)}
        if "effect" in table:
            y = alt.Y("effect:Q", title="Effect, in nats")
            panels["What they do"] = dots.encode(charts.layer_axis(step.layers), y, colour)
        else:
            panels["How often they fire"] = dots.encode(
                alt.X("p_ik:Q", title="Share of tokens, closed book", scale=unit),
                alt.Y("p_ek:Q", title="Share of tokens, with a passage", scale=unit),
                colour,
            )
        title = "Neurons of internal (ik) and external (ek) knowledge"
        note = f"{file.name}; found on n = {len(about['questions'])} questions"
        step.outputs.figure(file.stem, charts.grid(panels, 2), title, note)
    return pd.DataFrame(rows)


SHARE = cli.Number(0, 1, min_open=True)


@cli.script("kape", __doc__)
@click.option(
    "--select",
    "by",
    type=click.Choice(["kape", "effect"]),
    default="kape",
    show_default=True,
    help="By how often neurons fire, or by their effect on conflicts, which needs gradients.",
)
@click.option(
    "--tokens",
    type=click.Choice(list(COUNTED)),
    default="body",
    show_default=True,
    help="Count the prompt after its instruction and examples, or only what both prompts share.",
)
@click.option("--find-share", type=SHARE, default=0.5, show_default=True, help="Of the questions.")
@click.option("--lowest", type=SHARE, default=0.01, show_default=True, help="Of all neurons.")
@click.option("--threshold", type=cli.Number(0, 1), default=0.1, show_default=True)
@click.option(
    "--order",
    type=click.Choice(["kape", "lape"]),
    default="kape",
    show_default=True,
    help="Take the lowest and then apply the threshold, or, as LAPE does, the other way round.",
)
@click.option("--name", help="Write kape-NAME.parquet, or effect-NAME.parquet.")
def main(step: Step, name: str | None, by: str = "kape", **options: Any) -> None:
    set_aside: list[str] = []
    if by == "kape":
        cases, condition = finding_cases(step, options["find_share"])
    elif [options.pop(own) for own in ("tokens", "threshold", "order")] != ["body", 0.1, "kape"]:
        raise UserError("--tokens, --threshold and --order are for --select kape. Leave them out.")
    else:
        (cases, set_aside), condition = conflicting_cases(step, options["find_share"]), "fake"
        options["select"] = by
    limit = step.options.limit if len({c.id for c in step.run.cases}) > len(step.sample()) else None
    options |= {"condition": condition, "limit": limit, "kind": step.options.kind}
    options |= {"key_source": step.options.key_source}
    counted = digest([case.key for case in cases], options.get("tokens"), *set_aside)

    with step.claimed("kape"):
        files = sorted(step.run.path.glob("*.parquet"))
        ours = step.run.info.get("steps", {}).get("kape", {}).get("tables", [])
        stored = {}
        for path in (path for path in files if path.name in ours):
            with suppress(UserError) if step.options.overwrite else nullcontext():
                stored[path] = read_neurons(path)
        file = file_for(step, options, stored, name)
        step.selection = file.stem
        if step.options.overwrite:
            stored.pop(file, None)
        if file not in stored or (stored[file][1]["counted"], stored[file][1]["options"]) != (
            counted,
            options,
        ):
            # Another selection from the same counts needs no model.
            same = [pair for pair in stored.values() if pair[1]["counted"] == counted]
            if same and not step.options.overwrite:
                counts, about = same[0]
            else:
                if by == "effect":
                    counts, tokens = sum_effects(step, cases)
                else:
                    counts, tokens = count(step, cases, COUNTED[options["tokens"]])
                about = {field: step.run.info[field] for field in ("model", "commit")}
                about |= {"counted": counted, "tokens": tokens, **counts.attrs}
                counts.attrs = {}
                about["questions"] = sorted({question_hash(case.question) for case in cases})
                about |= {"set_aside": set_aside} if set_aside else {}
            stored[file] = (
                select(counts, about["tokens"], HALVES, options),
                about | {"options": options},
            )
            step.changed = True
            with step.run.locked():
                step.record_table(file.name)
                write_parquet(file, *stored[file])

    step.settle()
    summary = pd.concat(report(step, path, *stored[path]) for path in sorted(stored))
    caption = "The chosen neurons, and how far the sets found on two halves of the questions agree."
    step.outputs.summary("kape_summary", summary, caption)
    own = summary[summary.file == file.name]
    if own.n.iloc[0] < FEW_QUESTIONS:
        warn(f"only {own.n.iloc[0]} questions found these neurons; use {FEW_QUESTIONS} or more.")
    for kind in own.kind[own.neurons == 0]:
        order = "--order lape, " * (options.get("order") == "kape")
        lower = "a lower --threshold" if by == "kape" else "a larger --lowest"
        warn(f"no neuron is `{kind}`. Try {order}{lower} or more questions.")
    step.finish({"Neurons": own.dropna(axis=1, how="all").round(3)})


if __name__ == "__main__":
    main()
