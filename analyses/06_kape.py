"""06. Which MLP neurons fire only without a passage, and which only with one?

A neuron fires when act(gate) > 0. Take the share of tokens on which it fires under closed_book, and
the share under gold. Divided by their sum, they are p_ik and p_ek. The knowledge activation
probability entropy (Wang et al., Eq. 7 to 9) is low if a neuron fires under one condition only:

    KAPE = -p_ik ln p_ik - p_ek ln p_ek

Of the 1% of neurons with the lowest KAPE, those that fire on a tenth of one condition's tokens are
kept: as `ik` (internal knowledge) if that is closed_book, or else as `ek` (external). They are
selected on half of the questions, and 07 tests them on the rest. Takes questions that have both
conditions.

    python analyses/06_kape.py --run runs/a

The first selection is kape.parquet. One with other options gets its own file.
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

KINDS = ("ik", "ek")
COUNTED = {"body": ["body"], "shared": ["query", "answer_prompt"]}  # spans, by --tokens
SHARE = ks.flags.Number(0, 1, min_open=True)


def variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    """The tokens to count in one case."""
    spans = COUNTED[experiment.tokens]
    counted = {position for span in spans for position in case.positions(span)}
    return [ks.Variant(case, positions=sorted(counted))]


def trace(model: ks.Model, batch: ks.Batch) -> Any:
    """On how many of its tokens each neuron fires: (variant, layer, neuron)."""
    import nnsight

    with model.trace(batch):
        counts = nnsight.save([])
        for layer in batch.layers:
            activations = model.activations[layer].output[batch.positions].float()
            fired = (activations > 0) + 0 * activations  # NaN and infinity stay visible as NaN
            counts.append(batch.total(fired))
    return model.stack(counts, 1)


def select(
    counts: pd.DataFrame, tokens: dict[str, int], halves: tuple[str, ...], options: dict[str, Any]
) -> pd.DataFrame:
    """p_ik, p_ek, kape and kind of every neuron, from these halves of the questions."""
    fired = np.array([sum(counts[f"fired_{kind}_{h}"] for h in halves) for kind in KINDS])
    shares = fired / np.array([[max(sum(tokens[f"{k}_{h}"] for h in halves), 1)] for k in KINDS])
    fires = shares.sum(0) > 0
    larger = shares.max(0)
    pair = shares / np.where(fires, shares.sum(0), 1)
    kape = np.where(fires, np.abs((pair * np.log(np.where(pair > 0, pair, 1))).sum(0)), np.nan)

    active = (larger >= options["threshold"]) & (shares[0] != shares[1])
    ranked = np.lexsort((-larger, kape))  # of equal KAPE, the neuron that fires more comes first
    candidates = active if options["order"] == "lape" else fires
    ranked = ranked[candidates[ranked]]
    chosen = ranked[: int(options["lowest"] * len(counts) + 1e-9)]
    chosen = chosen[active[chosen]]
    kind = np.full(len(counts), "", dtype=object)
    kind[chosen] = np.where(shares[0, chosen] > shares[1, chosen], "ik", "ek")
    return counts.assign(p_ik=shares[0], p_ek=shares[1], kape=kape, kind=kind)


def plot(dots: Any) -> dict[str, Any]:
    """The panel beside the count of neurons per layer. `dots` has a dot for each chosen neuron."""
    unit = alt.Scale(domain=[0, 1])
    x = alt.X("p_ik:Q", title="Share of tokens, closed book", scale=unit)
    y = alt.Y("p_ek:Q", title="Share of tokens, with a passage", scale=unit)
    return {"How often they fire": dots.encode(x, y)}


def paired_cases(step: ks.Step) -> tuple[list[ks.Case], str]:
    """Both cases of each question that has both, and the condition that stands for `ek`."""
    cases = step.cases(questions=("closed_book", "gold"))
    asked = step.options.conditions
    if asked and len(set(asked) - {"closed_book"}) != 1:
        raise ks.UserError(
            "06 compares two conditions. Give --conditions closed_book and one more."
        )
    present = {case.condition for case in cases} - {"closed_book"}
    other = "gold" if "gold" in present else min(present, default="gold")
    source = step.options.key_source
    opened = {c.id for c in cases if c.condition == other and source in (None, c.key_source)}
    ids = opened & {case.id for case in cases if case.condition == "closed_book"}
    pairs = {c.key: c for c in cases if c.id in ids and c.condition in ("closed_book", other)}
    reason = f"not in a pair of closed_book and {other}"
    step.leave_out([case for case in cases if case.key not in pairs], reason)
    step.require([*pairs.values()])
    return [*pairs.values()], other


def finding(summary: pd.DataFrame, condition: str) -> list[str]:
    ik, ek = (summary[summary.kind == kind].iloc[0] for kind in KINDS)
    said = (
        f"Selected neurons ({ks.findings.sample_size(ik.n)}): {ik.neurons} fire more often closed "
        f"book (ik), and {ek.neurons} under {condition} (ek)."
    )
    return [said, *ks.findings.halves(summary)]


@ks.script("kape", __doc__)
@click.option(
    "--tokens",
    type=click.Choice(list(COUNTED)),
    default="body",
    show_default=True,
    help="Count the prompt after its instruction and examples, or only what both prompts share.",
)
@click.option(
    "--find-share",
    type=SHARE,
    default=0.5,
    show_default=True,
    help="The share of questions on which the neurons are selected.",
)
@click.option(
    "--lowest",
    type=SHARE,
    default=0.01,
    show_default=True,
    help="The share of all neurons to take.",
)
@click.option(
    "--threshold",
    type=ks.flags.Number(0, 1),
    default=0.1,
    show_default=True,
    help="A neuron has to fire on this share of one condition's tokens.",
)
@click.option(
    "--order",
    type=click.Choice(["kape", "lape"]),
    default="kape",
    show_default=True,
    help="kape: take the lowest, then apply the threshold. lape: the other way round, as in Tang "
    "et al.'s language activation probability entropy.",
)
@click.option("--name", help="Write kape-NAME.parquet.")
def main(step: ks.Step, name: str | None, **options: Any) -> None:
    cases, options["condition"] = paired_cases(step)
    # Each half of the questions is counted apart, to see how far their neurons agree.
    tallies: dict[str, list[ks.Case]] = {f"{kind}_{half}": [] for kind in KINDS for half in "ab"}
    step.explain_n(cases, "outside --find-share, kept to test the neurons")
    for case in ks.share_of(cases, options["find_share"]):
        kind = "ik" if case.condition == "closed_book" else "ek"
        half = "ab"[ks.half_of(case.question)]
        tallies[f"{kind}_{half}"].append(case)
    data = {"tokens": options["tokens"]}
    experiments = [ks.Experiment("fired", tallies[tally], data, tally=tally) for tally in tallies]
    summary = step.select_neurons(experiments, variants, trace, select, plot, options, name).summary

    for kind in summary.kind[summary.neurons == 0]:
        order = "--order lape, " if options["order"] == "kape" else ""
        ks.warn(f"no neuron is `{kind}`. Try {order}a lower --threshold or more questions.")
    step.conclude(finding, summary, options["condition"])
    title = (
        "Neurons (p_ik, p_ek: the share of tokens on which they fire; half_a, half_b: how many each"
        "\nhalf of the questions selects; jaccard: those in both halves over those in either)"
    )
    step.finish({title: summary.dropna(axis=1, how="all").round(3)})


if __name__ == "__main__":
    main()
