"""05. Where does the model recall a fact, and does it still when the context states it?

Causal tracing (Meng et al., 2022; with context, Ghosh et al.). Noise on the subject's embeddings
corrupts the run. One clean state is then restored: a block's output at one layer, or the MLP's or
attention's over the 10 layers around it.

    indirect effect = mean p(target, restored) - mean p(target, corrupted)
    total effect    = p(target) - mean p(target, corrupted)

Takes facts, and questions with a subject, under closed_book, gold and random. This is the slowest
step: --roles, --components and --samples cut its time in proportion. `--method attribution` needs
three passes for the whole grid, but is a first-order estimate at the corrupted run:

    p(target, restored) ~ p(target, corrupted) + (clean state - corrupted state) . dp/dstate

    python analyses/05_causal_tracing.py --run runs/a --roles last_subject,last

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it. docs/api.md explains each name that it takes from there.
"""

from __future__ import annotations

from itertools import product
from typing import Any

import click
import numpy as np
import pandas as pd

import knowstream as ks

NOISE = 3  # times the standard deviation of the subjects' embeddings
BELOW, ABOVE = 5, 4  # ROME's window: layers l-5 to l+4
COMPONENTS = ("residual", "mlp", "attention")
ROLES = ("first_subject", "middle_subject", "last_subject", "first_following", "further", "last")
ENDS = ["last_subject", "last"]  # the roles that the papers compare
# Other values of these settings get other figures. A control is drawn beside its effect.
APART = {"samples": 10, "noise": "3 sigma", "corrupt_context": False, "seed": 1, "method": "exact"}
APART |= {"corrupted": "subject"}
USUAL = APART | {"control": False}
NOTES = {"exact": "", "attribution": " (a first-order estimate)"}


def corrupt(embeddings: Any, std: float, seed: int, sample: int, shape: list[list[int]]) -> Any:
    """What the model reads in place of the corrupted tokens' embeddings, (token, d_model).
    `shape` has the numbers of samples and tokens, for the span and for its mentions in the context.
    """
    draws = np.random.RandomState(seed)  # as ROME draws: all samples at once, span by span
    noise = np.concatenate([draws.randn(*part, embeddings.shape[1])[sample] for part in shape])
    return embeddings + embeddings.new_tensor(std * noise)


def roles_of(span: list[int], end: int) -> dict[int, str]:
    """The role of each position from the corrupted span on. Where two apply, the later one wins."""
    roles = {p: "middle_subject" if p in span else "further" for p in range(span[0], end)}
    roles[span[0]] = "first_subject"
    roles[span[-1]] = "last_subject"
    roles[span[-1] + 1] = "first_following"
    return {position: role for position, role in roles.items() if position < end} | {end: "last"}


def variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    """A restoration for each draw of noise and each position that has the experiment's role."""
    case = case.as_control()  # `random` scores what `gold` does
    span, answer, end = case.span(experiment.corrupted), case.answer(), len(case.prompt) - 1
    if experiment.control:
        span = case.control(experiment.corrupted, experiment.seed)
    if not (places := [p for p, role in roles_of(span, end).items() if role == experiment.role]):
        raise ks.Skip(f"no {experiment.role} token")
    below, above = (0, 0) if experiment.component == "residual" else (BELOW, ABOVE)
    windows = [
        range(max(n - below, 0), min(n + above + 1, model.layers)) for n in range(model.layers)
    ]
    in_context = case.positions("context_subject") if experiment.corrupt_context else []
    std = NOISE * experiment.sigma[case.dataset] if experiment.sigma else float(experiment.noise)
    shape = [[experiment.samples, len(span)], [experiment.samples, len(in_context)]]
    same = {"answer": answer, "component": experiment.component, "windows": windows, "std": std}
    restorations = []
    for sample in range(experiment.samples):
        noisy = case.corrupted(
            span + in_context, corrupt, std=std, seed=experiment.seed, sample=sample, shape=shape
        )
        for place in places:
            positions = case.span("last") if place == end else [place]
            restorations.append(ks.Variant(noisy, positions=positions, donor=noisy.clean, **same))
    return restorations


def trace(model: ks.Model, batch: ks.Batch) -> Any:
    """Each variant's log p(target), with the clean run's states restored in one window."""
    import nnsight

    with model.trace(batch):
        for layer in batch.layers:
            model.output(batch.component, layer)[batch.positions] = batch.donated(layer)
        logp = nnsight.save(model.score(batch))
        batch.estimate(logp)  # For --method attribution, which never runs the loop's patch.
    return logp


def rows(case: ks.Tokens, experiment: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    """The probabilities for each position and layer, averaged over the draws of noise."""
    table = []
    for position in dict.fromkeys(variant.positions[0] for variant in measured):
        draws = [variant for variant in measured if variant.positions[0] == position]
        corrupted = np.array([[variant.result] for variant in draws])  # (draw, 1)
        change = np.array([variant.results for variant in draws]) - corrupted  # (draw, layer)
        ratio = np.exp(change) if experiment.method == "exact" else 1 + change
        restored = np.exp(corrupted) * ratio
        row = {"noise_std": draws[0].std, "position": position}
        row["p_corrupt"] = np.exp(corrupted).mean()
        row["p_clean"] = np.exp([variant.donor_result for variant in draws]).mean()
        table += [{**row, "layer": n, "p_restored": p} for n, p in enumerate(restored.mean(0))]
    return table


def with_indirect(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(value=table.p_restored - table.p_corrupt)


def effects(table: pd.DataFrame) -> pd.DataFrame:
    """Each case's total effect, and the papers' indirect effects as means over layers."""
    once = table[table.layer == 0]  # every layer has the same total effect
    total = once.assign(effect="total", value=once.p_clean - once.p_corrupt)
    ends = table[table.role.isin(ENDS)]
    indirect = ends.assign(effect=ends.component.astype(str) + " at " + ends.role.astype(str))
    labels = ["group", "dataset", *ks.KEY_COLUMNS, *USUAL, "effect"]
    return pd.concat([total, indirect]).groupby(labels, as_index=False, observed=True).value.mean()


def plot_grid(shown: pd.DataFrame) -> Any:
    """ROME's heatmaps of roles and layers, with one colour scale for each component."""
    shown = shown.sort_values("role", key=lambda role: role.map(ROLES.index), kind="stable")
    reach = shown["mean"].abs().groupby(shown.component).max()
    panels = {}
    order = {"condition": None, "control": [False, True], "component": COMPONENTS}
    for (condition, is_control, name), part in ks.charts.panels(shown, **order):
        heatmap = ks.charts.heatmap(part, "layer", "role", "AIE", reach[name], False)
        panels[f"{name}, {condition}" + ", control" * bool(is_control)] = heatmap
    return ks.charts.grid(panels, len(reach)).resolve_scale(color="independent")


def summarise_layers(step: ks.Step, table: ks.Chunks) -> None:
    by_layer = ks.stats.summarise(table, [*USUAL, "component", "role", "layer"])
    caption = "Average indirect effect (AIE). The method attribution is a first-order estimate."
    step.summary("causal_tracing_summary", by_layer, caption)
    curves = step.plot("AIE", ["role", "component", "control"], same_y=by_layer.control.any())
    for method, part in by_layer.groupby("method"):
        title = f"Average indirect effect of restoring one state{NOTES[method]}"
        step.figures("causal_tracing", title, part, plot_grid, APART)
        step.figures("causal_tracing_context", title, part[part.role.isin(ENDS)], curves, APART)


def finding(overall: pd.DataFrame, method: str) -> list[str]:
    """The total effect without a passage and with one, and the largest indirect effect."""
    total = overall[overall.effect == "total"]
    wording = "noise on the span {corrupted} {changes} the target's probability {by}"
    said = []
    for _, part in total.groupby(total.condition != "closed_book"):
        said += ks.findings.change(part, wording, verbs=("lowers", "raises"))
    wording = (
        "restoring {effect} {changes} the corrupted run's p(target) {by}, as a mean over layers"
    )
    return said + ks.findings.change(overall[overall.effect != "total"], wording + NOTES[method])


@ks.script("causal_tracing", __doc__)
@click.option("--samples", type=ks.flags.COUNT, default=10, show_default=True, help="Noise draws.")
@click.option(
    "--noise-std",
    type=ks.flags.Number(min=0),
    help=f"The noise's standard deviation. [default: {NOISE} times that of the subject embeddings]",
)
@click.option("--roles", type=ks.flags.Names(ROLES), default="all", help="The tokens to restore.")
@click.option(
    "--components", type=ks.flags.Names(COMPONENTS), default="all", help="The outputs to restore."
)
@click.option(
    "--corrupt",
    default="subject",
    metavar="SPAN",
    help="Corrupt this span instead of the subject. A control corrupts as many other tokens.",
)
@click.option("--corrupt-context", is_flag=True, help="Corrupt the subject in the context too.")
@click.option(
    "--method", type=click.Choice(["exact", "attribution"]), default="exact", show_default=True
)
def main(step: ks.Step, components: tuple, roles: tuple, method: str, **given: Any) -> None:
    span = given.pop("corrupt")
    std = given.pop("noise_std")
    step.check_spans(span)
    if given["corrupt_context"] and span != "subject":
        raise ks.UserError("--corrupt-context is for the subject. Leave it or --corrupt out.")
    conditions = ("closed_book", "gold", "random")
    cases = step.cases(() if span == "subject" else conditions, conditions)
    data = {"sigma": step.embedding_std(cases) if std is None else None}
    noise = f"{NOISE} sigma" if std is None else str(std)
    asked = USUAL | given | {"noise": noise, "seed": step.seed, "method": method, "corrupted": span}
    settings = [asked] if span == "subject" else [asked, asked | {"control": True}]
    experiments = [
        ks.Experiment("causal_tracing", cases, data, component=component, role=role, **setting)
        for setting, component, role in product(settings, components, roles)
    ]
    estimate = method != "exact"
    step.measure(experiments, variants, trace, rows, first_order=estimate, instead="--method exact")

    table = step.chunks("causal_tracing").map(with_indirect)
    summarise_layers(step, table)
    title = "The total effect, and indirect effects averaged over layers"
    axis = "Change in p(target)"
    overall = step.report(
        "causal_tracing_overall", title, table.map(effects), axis, over="effect", usual=APART
    )
    step.conclude(finding, overall, method)
    results = {}
    agreed = ks.stats.agreement(table, "method", [*USUAL, "component"], ["position", "layer"])
    if len(agreed):  # only if the run has both methods
        title = "Rank correlation of attribution with the exact grid, within a case"
        step.summary("causal_tracing_agreement", agreed, f"{title}.")
        agreed = agreed.merge(pd.DataFrame(settings))
        results[title] = ks.stats.brief(agreed, ["control", "component"], "condition")
    step.finish(results)


if __name__ == "__main__":
    main()
