"""05. Where does the model recall a fact, and does it still when the context states it?

Causal tracing (Meng et al., 2022; with context, Ghosh et al.). Noise on the subject's embeddings
corrupts the run. One clean state is then restored: a block's output at one layer, or the MLP's or
attention's over the 10 layers around it.

    indirect effect = mean p(target, restored) - mean p(target, corrupted)
    total effect    = p(target) - mean p(target, corrupted)

Takes facts, and questions with a subject, under closed_book, gold and random. This is the slowest
step: --roles, --components and --samples cut its time in proportion.

    python analyses/05_causal_tracing.py --run runs/a
    python analyses/05_causal_tracing.py --run runs/a --roles last_subject,last

A copy of this file runs anywhere that the knowstream package can be imported.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import altair as alt
import click
import numpy as np
import pandas as pd

from knowstream import cli
from knowstream.data.cases import Case
from knowstream.model.tokens import Tokens
from knowstream.results import charts, stats
from knowstream.step import Step
from knowstream.tables import Cell

if TYPE_CHECKING:
    from torch import Tensor

    from knowstream.model.batch import Past
    from knowstream.model.traced import Model

COMPONENTS = ("residual", "mlp", "attention")
ROLES = ("first_subject", "middle_subject", "last_subject", "first_following", "further", "last")
BELOW, ABOVE = 5, 4  # ROME's window: layers l-5 to l+4
USUAL = {"samples": 10, "noise": "3 sigma", "corrupt_context": False, "seed": 1}


def roles_of(case: Tokens) -> dict[int, str]:
    """The role of each position from the subject on. Where two apply, the later one wins."""
    first, last, end = case.spans["subject"][0], case.spans["subject"][-1], len(case.prompt) - 1
    roles = {p: "middle_subject" if p < last else "further" for p in range(first, end)}
    for position, role in zip((first, last, last + 1), ROLES[0:1] + ROLES[2:4], strict=True):
        if position < end:
            roles[position] = role
    return {**roles, end: "last"}


class Branches:
    """One copy of the sequence from each of `starts` on, packed into a single row per sample.

    Restoring position p changes only positions from p on. So a branch attends to the corrupted run
    before its start, and to itself after it, and one pass gives the effect of every position.
    """

    def __init__(self, model: Model, case: Tokens, past: Past, starts: list[int]) -> None:
        import torch

        ids, self.target = case.forced(), torch.tensor(case.answers["target"])
        pairs = [(start, position) for start in starts for position in range(start, len(ids))]
        start, self.positions = torch.tensor(pairs).T
        earlier = torch.arange(len(ids))
        own = (start[:, None] == start) & (self.positions[:, None] >= self.positions)
        self.batch = past.then([ids + [ids[p] for _, p in pairs]] * len(past.lengths))
        self.batch.rewire(
            self.positions, torch.cat([earlier < start[:, None], own], 1), model.eager
        )
        self.distance = self.positions[:, None] - torch.cat([earlier, self.positions])
        end = len(case.prompt) - 1
        self.restored = (self.positions == start) | (start == end)  # `last` is a whole span
        self.scored = (self.positions >= end).nonzero().view(len(starts), -1)  # (branch, target)


def run(
    model: Model,
    branches: Branches,
    noise: Tensor,
    resume: tuple[int, Tensor] | None = None,
    restore: dict[tuple[str, int], Tensor] | None = None,
    record: dict[tuple[str, int], Tensor] | None = None,
) -> list[float]:
    """Each branch's p(target), averaged over the noise samples.

    `resume` gives a layer and its output, to start above it. `restore` gives states to write at
    the branches' starts. `record` is filled with every component's output at every layer.
    """
    found = []
    with model.trace(branches.batch):
        if resume is None:
            add_noise(model, noise[:, branches.positions - branches.batch.past.width])
        else:
            model.resume(*resume)
        for layer in range(0 if resume is None else resume[0] + 1, model.layers):
            window = model.windows[layer]  # a packed mask cannot know a sliding window
            if window and window < branches.batch.past.width:
                model.cut(layer, branches.distance[None] >= window)
            for component in model.components:
                if record is not None:
                    record[component, layer] = model.output(component, layer).clone()
                if restore and (component, layer) in restore:
                    output = model.output(component, layer)
                    output[:, branches.restored] = restore[component, layer].to(output.device)
        final = model.norm.output[:, branches.scored]  # (sample, branch, target, d_model)
        logprobs = model.logprob(final, branches.target.expand(final.shape[:-1]))
        found.extend(logprobs.double().sum(-1).exp().mean(0).tolist())
    return found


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


def measure(
    model: Model, cases: list[Tokens], cells: list[Cell], stds: dict[str, float]
) -> list[dict[str, Any]]:
    (case,), rows = cases, []
    ids, roles, std = case.forced(), roles_of(case), stds[case.dataset]
    noise = draw_noise(model, case, cells[0], std)
    samples, silence = len(noise), noise * 0
    # The clean run takes the corrupted run's path, so that zero noise gives exactly no effect.
    before = model.read([ids[: -noise.shape[1]]]).rows([0] * samples)
    clean_past = model.extend(before, [ids] * samples)
    noisy_past = model.extend(before, [ids] * samples, lambda: add_noise(model, noise))

    wanted = {(cell["component"], cell["role"]): cell for cell in cells}
    positions = [p for p, role in roles.items() if any(cell["role"] == role for cell in cells)]
    for starts in in_batches(positions, len(ids), model.batch_tokens // samples):
        clean: dict[tuple[str, int], Tensor] = {}
        noisy: dict[tuple[str, int], Tensor] = {}
        p_clean = run(model, Branches(model, case, clean_past, starts), silence, record=clean)
        branches = Branches(model, case, noisy_past, starts)
        clean = {where: states[:, branches.restored] for where, states in clean.items()}
        p_corrupt = run(model, branches, noise, record=noisy)

        for component in dict.fromkeys(cell["component"] for cell in cells):
            for layer in range(model.layers):
                if component == "residual":
                    states = noisy["residual", layer].clone()
                    states[:, branches.restored] = clean["residual", layer]
                    p_restored = run(model, branches, noise, (layer, states))
                else:
                    window = range(max(layer - BELOW, 0), min(layer + ABOVE + 1, model.layers))
                    restore = {(component, at): clean[component, at] for at in window}
                    below = window[0] - 1
                    resume = (below, noisy["residual", below]) if below >= 0 else None
                    p_restored = run(model, branches, noise, resume, restore)
                for index, start in enumerate(starts):
                    if cell := wanted.get((component, roles[start])):
                        row = {"case": case.key, **cell, "noise_std": std, "position": start}
                        row |= {"layer": layer, "p_clean": p_clean[index]}
                        rows.append(
                            row | {"p_corrupt": p_corrupt[index], "p_restored": p_restored[index]}
                        )
    return rows


def in_batches(starts: list[int], length: int, budget: int) -> list[list[int]]:
    """As many branches at a time as fit into `budget` tokens."""
    batches: list[list[int]] = [[]]
    for start in starts:
        if batches[-1] and sum(length - s for s in [*batches[-1], start]) > budget:
            batches.append([])
        batches[-1].append(start)
    return batches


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
    if missing := missing & subjects.keys():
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


def report(step: Step, rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.assign(value=rows.p_restored - rows.p_corrupt)
    by_layer = stats.summarise(rows, [*USUAL, "component", "role", "layer"])
    by_layer = by_layer.sort_values("role", key=lambda r: r.map(ROLES.index), kind="stable")
    step.outputs.summary("causal_tracing_summary", by_layer, "Average indirect effect (AIE).")
    ends = rows[rows.role.isin(["last_subject", "last"])]
    effects = [
        rows.assign(effect="total", value=rows.p_clean - rows.p_corrupt),
        ends.assign(effect=ends.component + " at " + ends.role),
    ]
    both, by = pd.concat(effects), [*USUAL, "effect"]
    overall, caption = stats.summarise(both, by), "The total effect, and AIE averaged over layers"
    step.outputs.summary("causal_tracing_overall", overall, f"{caption}.")
    paired = stats.differences(both, by, "condition", "gold")
    step.outputs.summary("causal_tracing_differences", paired, f"{caption}, minus gold.")

    def plot_grid(shown: pd.DataFrame) -> Any:
        reach = shown["mean"].abs().groupby(shown.component).max()  # one scale per column
        panels = {
            f"{component}, {condition}": charts.heatmap(
                own, "layer", "role", "AIE", reach[component], False
            )
            for condition in charts.in_order(shown.condition)
            for component in COMPONENTS
            if len(own := shown[(shown.condition == condition) & (shown.component == component)])
        }
        return charts.grid(panels, shown.component.nunique()).resolve_scale(color="independent")

    def plot_ends(shown: pd.DataFrame) -> Any:
        panels = {
            f"{component} at {role}": shown[(shown.role == role) & (shown.component == component)]
            for role in ("last_subject", "last")
            for component in COMPONENTS
        }
        indirect = charts.curves(panels, "AIE", step.layers, columns=shown.component.nunique())
        totals = stats.headline(overall[overall.effect == "total"])
        totals = totals.merge(shown[["group", "condition", *USUAL]].drop_duplicates())
        total = charts.bars(totals, "condition", "condition", "p(clean) - p(corrupted)")
        return alt.hconcat(indirect, charts.grid({"total effect": total.properties(width=190)}, 1))

    title = "Average indirect effect of restoring one state"
    step.outputs.figures("causal_tracing", title, by_layer.assign(low=np.nan), plot_grid, USUAL)
    compared = by_layer[by_layer.role.isin(["last_subject", "last"])]
    title = "Indirect and total effects, with and without context"
    step.outputs.figures("causal_tracing_context", title, compared, plot_ends, USUAL)
    return overall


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
def main(
    step: Step,
    samples: int,
    noise_std: float | None,
    components: tuple[str, ...],
    roles: tuple[str, ...],
    corrupt_context: bool,
) -> None:
    cases = step.cases(subjects=("closed_book", "gold", "random"))
    if noise_std is None:
        stds = {dataset: 3 * sigma for dataset, sigma in sigmas(step, cases).items()}
    else:
        stds = {case.dataset: noise_std for case in cases}
    noise = USUAL["noise"] if noise_std is None else str(noise_std)
    asked = dict(zip(USUAL, (samples, noise, corrupt_context, step.engine.seed), strict=True))
    cells = [{"component": c, "role": role, **asked} for c in components for role in roles]
    step.fill("causal_tracing", cases, cells, measure, lacks, settings={"stds": stds}, alone=True)

    overall = report(step, step.rows("causal_tracing"))
    shown = stats.brief(overall.merge(pd.DataFrame([asked])), ["effect"], "condition")
    step.finish({"The total effect, and AIE averaged over layers": shown})


if __name__ == "__main__":
    main()
