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

    python analyses/05_causal_tracing.py --run runs/a
    python analyses/05_causal_tracing.py --run runs/a --roles last_subject,last

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import click
import numpy as np
import pandas as pd
from knowstream.data.cases import Case
from knowstream.model.one_case import Branches, in_batches, run  # noqa: F401
from knowstream.results.tracing import COMPONENTS, ESTIMATE, ROLES, USUAL, agreement, report
from knowstream.tables import Cell

from knowstream import cli
from knowstream.model.fork import Fork, branch, in_rows, within
from knowstream.model.sweep import BASELINE, Sweep, longest_first, whole_passes
from knowstream.model.tokens import Tokens
from knowstream.results import stats
from knowstream.step import Step

if TYPE_CHECKING:
    from torch import Tensor

    from knowstream.model.traced import Model

BELOW, ABOVE = 5, 4  # ROME's window: layers l-5 to l+4


def roles_of(case: Tokens) -> dict[int, str]:
    """The role of each position from the subject on. Where two apply, the later one wins."""
    first, last, end = case.spans["subject"][0], case.spans["subject"][-1], len(case.prompt) - 1
    roles = {p: "middle_subject" if p < last else "further" for p in range(first, end)}
    for position, role in zip((first, last, last + 1), ROLES[0:1] + ROLES[2:4], strict=True):
        if position < end:
            roles[position] = role
    return {**roles, end: "last"}


def add_noise(model: Model, noise: Tensor) -> None:
    embeddings = model.embedding.output
    embeddings += noise.to(embeddings)


def draw_noise(model: Model, case: Tokens, cell: Cell, std: float) -> Tensor:
    """(sample, position, d_model), from the first corrupted position to the end."""
    import torch

    spans = [case.spans["subject"], case.positions("context_subject") * cell["corrupt_context"]]
    first, width = min(spans[0] + spans[1]), model.net.config.hidden_size
    noise = torch.zeros(cell["samples"], len(case.forced()) - first, width)
    draws = np.random.RandomState(cell["seed"])
    for positions in spans:
        drawn = std * draws.randn(cell["samples"], len(positions), width)
        noise[:, [position - first for position in positions]] = torch.from_numpy(drawn).float()
    return noise


def noisy_runs(model: Model, cases: list[Tokens], cell: Cell, stds: dict[str, float]) -> Fork:
    """A branch for each case and sample, from its first corrupted token on. It is `about` that case
    and its noise. What comes before is read once."""
    noise = [draw_noise(model, case, cell, stds[case.dataset]) for case in cases]
    past = model.read([c.forced()[: -own.shape[1]] for c, own in zip(cases, noise, strict=True)])
    branches = [
        branch(past, row, case.forced(), past.lengths[row], (case, sample))
        for row, case in enumerate(cases)
        for sample in noise[row]
    ]
    return Fork(model, past, in_rows(branches))


def noise_in(fork: Fork) -> Tensor:
    return fork.laid_out([own.about[1][-own.length :] for own in fork.branches])


def probabilities(model: Model, fork: Fork) -> Tensor:
    """Inside a trace: each branch's p(target)."""
    targets = [own.about[0].answers["target"] for own in fork.branches]
    return model.score(fork, targets).cpu().double().exp()


def restorations(runs: Fork, cells: list[Cell]) -> list[tuple[int, Tokens, list[int]]]:
    """For each noisy run and each position that is asked for: the run, its case and the positions
    to restore, which for `last` are a whole span."""
    roles = {cell["role"] for cell in cells}
    return [
        (index, case, case.positions("last") if role == "last" else [position])
        for index, case in enumerate(own.about[0] for own in runs.branches)
        for position, role in roles_of(case).items()
        if role in roles
    ]


def window(component: str, layer: int, layers: int) -> range:
    below, above = (0, 0) if component == "residual" else (BELOW, ABOVE)
    return range(max(layer - below, 0), min(layer + above + 1, layers))


def measure(
    model: Model, cases: list[Tokens], cells: list[Cell], stds: dict[str, float]
) -> list[dict[str, Any]]:
    """Restoring position p changes only positions from p on. So each restoration is a branch off
    its noisy run, and one pass gives the effect of every position, for every sample."""
    import torch

    runs, pasts = noisy_runs(model, cases, cells[0], stds), []
    # The clean run takes the noisy run's path, so that zero noise gives exactly no effect.
    for noise in (0 * noise_in(runs), noise_in(runs)):
        with model.trace(runs):
            add_noise(model, noise)
            list(model.walk())
            pasts.append(runs.absorbed(model.net.output.past_key_values))

    asked, components = restorations(runs, cells), {cell["component"] for cell in cells}
    branches = [runs.branch(i, at[0], (*runs.branches[i].about, at)) for i, _, at in asked]
    parts = [
        restore(model, Fork(model, pasts[0], rows), Fork(model, pasts[1], rows), components)
        for rows in within(in_rows(branches), model.batch_tokens)
    ]
    found = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return as_rows(asked, found, cells, stds, model.layers)


def restore(model: Model, clean: Fork, noisy: Fork, components: set[str]) -> dict[Any, Tensor]:
    """Each branch's p(target): "clean", "corrupt", and for each component and window restored."""
    restored = noisy.where([own.about[2] for own in noisy.branches])
    noise, sweep, states = noise_in(noisy), Sweep(model), {}
    found: dict[Any, Tensor] = {}

    with model.trace(clean):
        for layer in model.walk():
            for component in (name for name in model.components if name in components):
                states[component, layer] = model.output(component, layer)[restored]
        found["clean"] = probabilities(model, clean)

    with model.trace(noisy):
        add_noise(model, noise)
        list(sweep.layers(BASELINE))
        found["corrupt"] = probabilities(model, noisy)

    for component in sorted(components):
        windows = (window(component, at, model.layers) for at in range(model.layers))
        for layers in longest_first(windows)[1:]:
            with model.trace(noisy):  # it starts at the first layer that changes
                add_noise(model, noise)
                if component == "residual":
                    residual = sweep.baseline[layers[0]].clone()
                    residual[restored] = states[component, layers[0]]
                    list(sweep.above(layers[0], residual))
                else:
                    for layer in sweep.layers(layers, component):
                        if layer in layers:
                            model.output(component, layer)[restored] = states[component, layer]
                found[component, layers] = probabilities(model, noisy)
    return found


def measure_attribution(
    model: Model, cases: list[Tokens], cells: list[Cell], stds: dict[str, float]
) -> list[dict[str, Any]]:
    """The whole grid to first order, from two forward passes and one backward."""
    import torch

    runs, components = noisy_runs(model, cases, cells[0], stds), {c["component"] for c in cells}
    states: dict[str, list[Tensor]] = {"clean": [], "corrupt": []}
    names, p = [name for name in model.components if name in components], {}
    for kind, noise in (("clean", 0 * noise_in(runs)), ("corrupt", noise_in(runs))):
        with model.trace(runs):
            add_noise(model, noise)
            model.embedding.output.requires_grad_(kind == "corrupt")
            for layer in model.walk():
                states[kind].extend(model.output(name, layer) for name in names)
            p[kind] = probabilities(model, runs)

    gradients = torch.autograd.grad(p["corrupt"].log().sum(), states["corrupt"])
    terms = torch.stack(
        [
            ((clean - noisy.detach()).float() * gradient.float()).sum(-1).cpu()
            for clean, noisy, gradient in zip(*states.values(), gradients, strict=True)
        ]
    ).unflatten(0, (model.layers, len(names)))  # (layer, component, row, query)
    asked = restorations(runs, cells)
    each = [terms[:, :, runs.ends[i][0], runs.columns(i, at)].sum(-1) for i, _, at in asked]
    changes = torch.stack(each, -1).double()  # of log p: (layer, component, restoration)
    found: dict[Any, Tensor] = {name: p[name].detach()[[i for i, *_ in asked]] for name in p}
    for index, component in enumerate(names):
        for layers in (window(component, at, model.layers) for at in range(model.layers)):
            found[component, layers] = found["corrupt"] * (1 + changes[list(layers), index].sum(0))
    return as_rows(asked, found, cells, stds, model.layers)


def as_rows(
    asked: list[tuple[int, Tokens, list[int]]],
    found: dict[Any, Tensor],
    cells: list[Cell],
    stds: dict[str, float],
    layers: int,
) -> list[dict[str, Any]]:
    """Table rows from each restoration's probabilities, averaged over the samples."""
    import torch

    samples: dict[tuple[Tokens, int], list[int]] = {}
    for index, (_, case, positions) in enumerate(asked):
        samples.setdefault((case, positions[0]), []).append(index)
    together = torch.tensor([*samples.values()])
    means = {name: own[together].mean(1).tolist() for name, own in found.items()}
    return [
        {"case": case.key, **cell, "noise_std": stds[case.dataset], "position": position}
        | {"layer": layer, "p_clean": means["clean"][index], "p_corrupt": means["corrupt"][index]}
        | {"p_restored": means[cell["component"], window(cell["component"], layer, layers)][index]}
        for index, (case, position) in enumerate(samples)
        for cell in cells
        if cell["role"] == roles_of(case)[position]
        for layer in range(layers)
    ]


def lengths(case: Tokens, cells: list[Cell]) -> tuple[int, int]:
    """The tokens of a case's noisy runs, and of its branches."""
    end, roles = len(case.forced()), {cell["role"] for cell in cells}
    first = min(
        case.spans["subject"] + case.positions("context_subject") * cells[0]["corrupt_context"]
    )
    branches = sum(end - position for position, role in roles_of(case).items() if role in roles)
    exact = cells[0].get("method", "exact") == "exact"
    return cells[0]["samples"] * (end - first), cells[0]["samples"] * branches * exact


def size(case: Tokens, cells: list[Cell]) -> int:
    """A case's share of --batch-tokens. A branch's row holds about as many keys again."""
    runs, branches = lengths(case, cells)
    return len(case.prompt) + runs + 2 * branches


def cost(case: Tokens, cells: list[Cell], layers: int) -> tuple[int, float]:
    """For --dry-run: a batch's passes, and the tokens that one case sends through the model."""
    runs, branches = lengths(case, cells)
    if not branches:
        return 3, case.own_length() + 3.5 * runs
    components = {cell["component"] for cell in cells}
    sweeps = [{window(name, at, layers) for at in range(layers)} for name in components]
    repeats = 2 + sum(whole_passes(windows, layers) - 1 for windows in sweeps)
    return 5 + sum(map(len, sweeps)), case.own_length() + 2 * runs + repeats * branches


def lacks(case: Tokens, cell: Cell) -> str | None:
    if missing := case.lacks("subject", "target"):
        return missing
    return None if cell["role"] in roles_of(case).values() else f"no {cell['role']} token"


def measure_sigma(model: Model, cases: list[Tokens], cells: list[Cell]) -> list[dict[str, Any]]:
    """The standard deviation of all embedding entries of each "case": a data set's subjects."""
    import torch

    rows = []
    with model.trace(model.read([[]]).then([[0]])):  # a module can be called only in a trace
        device = model.embedding.output.device
        for case in cases:
            entries = model.embedding(torch.tensor(case.prompt, device=device))
            rows.append({"dataset": case.dataset, "sigma": float(entries.float().std())})
    return rows


def sigmas(step: Step, cases: list[Case]) -> dict[str, float]:
    """Measured once for each data set, and kept in run.json."""
    missing = {case.dataset for case in cases} - step.run.info.get("sigma", {}).keys()
    subjects = {name: found for name, found in step.run.subjects().items() if found}
    if (missing := missing & subjects.keys()) and not step.options.dry_run:
        from knowstream.model.jobs import Item, Task

        items: list[Item] = []
        for name in missing:
            ids = [t for text in subjects[name] for t in step.engine.loaded.encoder.split(text)[0]]
            items.append((Tokens((name, "", ""), ids), []))
            items[-1][0].dataset = name
        for _, rows in step.engine.runner.map(Task("sigma", measure_sigma), items):
            with step.run.editing() as info:
                info.setdefault("sigma", {}).update({r["dataset"]: r["sigma"] for r in rows})
    return step.run.info.get("sigma", {})


@cli.script("causal_tracing", __doc__)
@click.option("--samples", type=cli.COUNT, default=10, show_default=True, help="Draws of noise.")
@click.option(
    "--noise-std",
    type=cli.Number(min=0),
    help="The noise's standard deviation. [default: 3 times that of the subjects' embeddings]",
)
@click.option(
    "--components", type=cli.Names(COMPONENTS), default=",".join(COMPONENTS), show_default=True
)
@click.option("--roles", type=cli.Names(ROLES), default=",".join(ROLES), show_default=True)
@click.option("--corrupt-context", is_flag=True, help="Corrupt the subject in the context too.")
@click.option(
    "--method",
    type=click.Choice(["exact", "attribution"]),
    default="exact",
    show_default=True,
    help="Attribution is a fast estimate, and needs gradients.",
)
def main(
    step: Step,
    samples: int,
    noise_std: float | None,
    components: tuple[str, ...],
    roles: tuple[str, ...],
    corrupt_context: bool,
    method: str = "exact",
) -> None:
    cases = step.cases(subjects=("closed_book", "gold", "random"))
    if noise_std is None:
        stds = {dataset: 3 * sigma for dataset, sigma in sigmas(step, cases).items()}
    else:
        stds = {case.dataset: noise_std for case in cases}
    noise = USUAL["noise"] if noise_std is None else str(noise_std)
    asked = dict(zip(USUAL, (samples, noise, corrupt_context, step.engine.seed), strict=True))
    asked["method"], exact = method, method == "exact"
    step.fill(
        "causal_tracing",
        cases,
        [{"component": c, "role": role, **asked} for c in components for role in roles],
        measure if exact else measure_attribution,
        lacks,
        settings={"stds": stds},
        gradients=not exact,
        instead="--method exact",
        size=size,
        cost=partial(cost, layers=step.layers),
    )

    rows, just_run = step.rows("causal_tracing", compact=True), pd.DataFrame([asked])
    shown = stats.brief(report(step, rows).merge(just_run), ["effect"], "condition")
    results = {f"The total effect, and AIE averaged over layers{ESTIMATE * (not exact)}": shown}
    if len(agreed := agreement(step, rows)):
        shown = stats.brief(agreed.merge(just_run), ["component"], "condition")
        results["Rank correlation of attribution with the exact grid, within a case"] = shown
    step.finish(results)


if __name__ == "__main__":
    main()
