"""11. Which MLP neurons favour the passage's answer, and which the remembered one?

A conflict is a fake passage for a question or fact whose answer the model knows. For a neuron's
activation a, this script takes

    effect = mean over conflicts of the sum over positions of a * dm/da
    m      = log p(the passage's answer) - log p(the remembered one)

It keeps the 1% of the neurons whose effect is largest in size, and writes them to effect.parquet.
A kept neuron is `ek` (external) if its effect is positive, and `ik` (internal) if it is negative.
15_peers.py then measures how far these neurons turn the model, and exports them as a dial.

    python analyses/11_dial.py --run runs/a --select effect
    python analyses/15_peers.py --run runs/a --dial runs/a/effect.parquet

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it. docs/api.md explains each name that it takes from there.
"""

from __future__ import annotations

from typing import Any

import altair as alt
import click
import numpy as np
import pandas as pd

import knowstream as ks

ROUNDING = 1e-9
SHARE = ks.flags.Number(0, 1, min_open=True)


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


def with_kinds(
    sums: pd.DataFrame, cases: dict[str, int], halves: tuple[str, ...], options: dict[str, Any]
) -> pd.DataFrame:
    """The effect and the kind of every neuron, from these halves of the questions."""
    total = sum(sums[f"effect_{half}"] for half in halves)
    count = sum(cases[half] for half in halves)
    table = sums.assign(effect=total / max(count, 1))
    rank = table.effect.abs().rank(method="first", ascending=False)
    is_kept = (rank <= options["lowest"] * len(table) + ROUNDING) & (table.effect != 0)
    kind = np.where(table.effect > 0, "ek", "ik")
    return table.assign(kind=np.where(is_kept, kind, ""))


def selection_finding(summary: pd.DataFrame) -> list[str]:
    ik = summary[summary.kind == "ik"].iloc[0]
    ek = summary[summary.kind == "ek"].iloc[0]
    said = (
        f"Selected neurons ({ks.findings.sample_size(ik.n)}): by their gradients, {ik.neurons} "
        f"favour the remembered answer (ik), and {ek.neurons} the passage's (ek)."
    )
    return [said, *ks.findings.halves(summary)]


def conflicts_among(step: ks.Step, fakes: list[ks.Case]) -> list[ks.Case]:
    conflicts = ks.conflicts.conflicts(fakes, step.run.cases)
    kept = {case.key for case in conflicts}
    step.leave_out([case for case in fakes if case.key not in kept], ks.conflicts.NO_CONFLICT)
    step.require(conflicts)
    return conflicts


@ks.script("dial", __doc__)
@click.option(
    "--select",
    type=click.Choice(["effect"]),
    default="effect",
    show_default=True,
    help="What the neurons are selected by. This needs gradients.",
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
def main(step: ks.Step, select: str, find_share: float, lowest: float, name: str | None) -> None:
    if step.options.conditions not in (None, ("fake",)):
        raise ks.UserError("--select effect takes fake cases only. Leave --conditions out.")
    fakes = step.cases(("fake",), ("fake",))
    fakes = [case for case in fakes if step.options.key_source in (None, case.key_source)]
    conflicts = conflicts_among(step, fakes)
    cases = ks.share_of(conflicts, find_share)
    # Each half of the questions is added up apart, to see how far their neurons agree.
    experiments = [
        ks.Experiment("effect", [c for c in cases if ks.half_of(c.question) == half], tally=tally)
        for half, tally in enumerate("ab")
    ]

    def plot(dots: Any) -> dict[str, Any]:
        y = alt.Y("effect:Q", title="Effect, in nats")
        return {"What they do": dots.encode(ks.charts.layer_axis(step.layers), y)}

    options = {"find_share": find_share, "lowest": lowest, "select": select, "condition": "fake"}
    how: dict[str, Any] = {"gradients": True, "instead": "06_kape.py"}
    # The dial also leaves out this share's questions that are no conflict. Otherwise it would
    # measure its cost on too few questions that the model knows.
    how["set_aside"] = ks.share_of(fakes, find_share)
    summary = step.select_neurons(
        experiments, margin_variants, trace_effect, with_kinds, plot, options, name, **how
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


if __name__ == "__main__":
    main()
