"""14. Which attention heads turn a model towards its passage, and which towards its memory?

A gate multiplies what one head gathers, at every token. This script finds two sets of gates, one
for each direction. 15_peers.py then measures them, and exports a dial. The command
`knowstream dial --method gates` runs both scripts.

The gates begin at 1, and Adam lowers the sum of four terms:

    conflicts    -log p(the passage's answer), or -log p(the remembered one)
    gold         -log p(the true answer), whether or not the model knows it
    closed book  KL(the model as it is || the model with the gates), at each token of its answer
    --pull       times the sum of |gate - 1|

`--method heads` needs no gradients. It takes the heads with the largest effects in 10_heads.py.
Towards memory, a head that carries the passage's answer gets the gate 0, and one that works
against that answer gets 2. Towards the passage it is the reverse.

    python analyses/14_gates.py --run runs/a
    python analyses/14_gates.py --run runs/a --method heads --top-heads 5

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it. docs/api.md explains each name that it takes from there.
"""

from __future__ import annotations

import json
from typing import Any

import click
import numpy as np
import pandas as pd

import knowstream as ks

WANTED = {"memory": "internal", "passage": "planted"}  # each direction's answer in a conflict
TERMS = {"fake": "conflicts", "gold": "gold passages", "closed_book": "closed-book answers"}
OPTIONS = {"gates": ("steps", "rate", "pull", "cases_per_step"), "heads": ("top_heads",)}
BETA_1 = 0.9  # the decay of Adam's running mean of the gradient
BETA_2 = 0.999  # the decay of its running mean of the gradient's square
DIGITS = 4  # of a gate
CUT = {"edge": "key>last", "target": "external"}  # 10's usual experiment
Gates = dict[str, np.ndarray]  # for each direction, (layer, head)


def variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    condition = case.text.condition
    scored = {"fake": WANTED[experiment.towards], "gold": "planted", "closed_book": "internal"}
    is_closed_book = condition == "closed_book"
    case = case.without_lead() if is_closed_book else case
    answer = case.answer(scored[condition])
    return [ks.Variant(case, answer=answer, gates=experiment.gates, is_closed_book=is_closed_book)]


def trace(model: ks.Model, batch: ks.Batch) -> Any:
    """Each variant's loss, followed by its gradient at every gate: (variant, 1 + layer * head)."""
    import nnsight
    import torch

    first = batch.variants[0]  # A batch has one set of gates, and passages in all cases or in none.
    gates, is_closed_book = torch.tensor(first.gates), first.is_closed_book
    if is_closed_book:
        with model.trace(batch):
            list(batch.layers)
            usual = nnsight.save(model.distributions(batch).detach())
    with model.trace(batch):
        gathered, sums = [], nnsight.save([])
        for layer in batch.layers:
            gathered.append(model.gate(layer, gates[layer]))  # before and after the gates
        if is_closed_book:
            losses = (usual.exp() * (usual - model.distributions(batch))).sum((1, 2))
        else:
            losses = -model.score(batch)
        gradients = batch.gradients(losses, [after for _, after in gathered])
        for (before, _), gradient in zip(gathered, gradients, strict=True):
            products = (before.detach().float() * gradient.float())[batch.positions]
            sums.append(batch.total(products.unflatten(1, (model.heads, -1)).sum(2)))
        sums.append(losses.detach())
    return torch.cat([sums[-1][:, None], model.stack(sums[:-1], 1).flatten(1)], 1)


def rows(case: ks.Tokens, experiment: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    loss, *gradient = measured[0].result
    return [{"loss": loss, "gradient_norm": float(np.linalg.norm(gradient)), "gradient": gradient}]


def cases_by_term(step: ks.Step, cases: list[ks.Case]) -> list[list[ks.Case]]:
    terms = [
        ks.conflicts.conflicts(cases, step.run.cases),
        [case for case in cases if case.condition == "gold" and case.planted],
        [case for case in cases if case.condition == "closed_book" and case.internal_answer],
    ]
    for name, some in zip(TERMS.values(), terms, strict=True):
        if not some:
            raise ks.NothingToDo(
                f"The --find-share of the subjects has no {name} to fit gates on. Build more cases "
                "with --conditions gold,fake; a small model knows facts best."
            )
    if len(terms[0]) < ks.FEW_QUESTIONS:
        ks.warn(f"only {len(terms[0])} conflicts fit the gates; use {ks.FEW_QUESTIONS} or more.")
    return terms


class Adam:
    """One direction's gates. With --remote, a copy of this takes the steps on the server."""

    def __init__(self, layers: int, heads: int, rate: float, pull: float) -> None:
        self.rate, self.pull = rate, pull
        self.gates = np.ones((layers, heads))
        self.mean = np.zeros_like(self.gates)
        self.square = np.zeros_like(self.gates)
        self.steps = 0
        self.data = {"gates": self.gates.tolist()}  # what `variants` finds in its experiment

    def update(self, rows: list[dict]) -> None:
        """Take one step. Each term counts with its mean gradient."""
        gradient = self.pull * np.sign(self.gates - 1)
        for condition in sorted(TERMS):
            if of_term := [row["gradient"] for row in rows if row["condition"] == condition]:
                gradient += np.mean(of_term, axis=0).reshape(gradient.shape)
        self.steps += 1
        self.mean = BETA_1 * self.mean + (1 - BETA_1) * gradient
        self.square = BETA_2 * self.square + (1 - BETA_2) * gradient**2
        direction = self.mean / (1 - BETA_1**self.steps)
        spread = np.sqrt(self.square / (1 - BETA_2**self.steps))
        self.gates = (self.gates - self.rate * direction / (spread + 1e-8)).round(DIGITS)
        self.data = {"gates": self.gates.tolist()}


def fitted(
    step: ks.Step, cases: list[ks.Case], steps: int, cases_per_step: int, **options: Any
) -> tuple[Gates, pd.DataFrame]:
    """Both directions' gates, and each term's mean loss in the first and last fifth of the fit."""
    terms = cases_by_term(step, cases)
    shuffle = np.random.RandomState(step.seed).permutation
    draws = [
        [some[i] for some in terms for i in shuffle(len(some))[:cases_per_step]]
        for _ in range(steps)
    ]
    how: dict[str, Any] = {"gradients": True, "instead": "--method heads"}
    gates, tables = {}, []
    for towards in WANTED:
        adam, columns = Adam(step.layers, step.heads, **options), {"towards": towards}
        tables.append(step.fit("gates_fit", draws, variants, trace, rows, adam, columns, **how))
        gates[towards] = adam.gates
    step.settle()
    losses = pd.concat(tables)
    if losses.empty:  # Every case was skipped, and this says why.
        step.require([])
    fifth = max(steps // 5, 1)
    ends = {"first": losses.step <= fifth, "last": losses.step > steps - fifth}
    by = ["towards", "condition"]
    means = {f"{end} steps": losses[at].groupby(by).loss.mean() for end, at in ends.items()}
    return gates, pd.DataFrame(means).round(3).reset_index()


def by_effect(step: ks.Step, cases: list[ks.Case], top_heads: int) -> Gates:
    gold = [case for case in cases if case.condition == "gold"]
    table = step.gathered("knockout_heads", gold, **CUT)
    if table.empty:
        kind = "" if any(case.kind == "question" for case in gold) else " --kind fact"
        raise ks.UserError(
            "--method heads needs each head's effect under gold passages. Run "
            f"`knowstream heads{kind}` with this --run first."
        )
    step.settle()
    effects = (table.logp_clean - table.logp_cut).groupby([table.layer, table["head"]]).mean()
    count = table.id.nunique()
    if count < ks.FEW_QUESTIONS:
        ks.warn(f"only {count} questions rank the heads; use {ks.FEW_QUESTIONS} or more.")
    is_top = effects.abs().rank(method="first", ascending=False) <= top_heads
    signs = (np.sign(effects) * is_top).unstack().to_numpy()
    return {"memory": 1 - signs, "passage": 1 + signs}


def summarise(step: ks.Step) -> pd.DataFrame:
    """Write a table and a figure of both methods' gates, as far as the run has them."""
    tables = []
    for file in step.existing(f"{method}{step.suffix}.json" for method in OPTIONS):
        for towards, values in step.read_json(file, "gates")["gates"].items():
            wide = pd.DataFrame(values).rename_axis(index="layer", columns="head")
            long = wide.melt(value_name="gate", ignore_index=False).reset_index()
            tables.append(long.assign(gates=file.stem, towards=towards))
    table = pd.concat(tables)[["gates", "towards", "layer", "head", "gate"]]
    step.summary("gates", table, "The number by which each head's output is multiplied.")
    shown = table.assign(mean=table.gate - 1, low=np.nan, high=np.nan)
    reach = shown["mean"].abs().max()
    maps = {}
    for (name, towards), part in ks.charts.panels(shown, gates=None, towards=None):
        heatmap = ks.charts.heatmap(part, "layer", "head", "Gate - 1", reach, False)
        maps[f"{name}, towards the {towards}"] = heatmap
    step.figure("gates", "How much each head is turned up or down", ks.charts.grid(maps, 2))
    return table


def finding(table: pd.DataFrame) -> list[str]:
    said = []
    for towards, part in table.groupby("towards"):
        change = (part.gate - 1).abs()
        top = part.iloc[change.argmax()]
        said.append(
            f"Towards the {towards}, {(change > 0.1).sum()} of {len(part)} gates differ from 1 by "
            f"over 0.1, and none more than head {top['head']} of layer {top.layer}: {top.gate:.2f}."
        )
    return [*said, "Whether they work is for 15_peers.py to measure, on other subjects."]


@ks.script("gates", __doc__)
@click.option(
    "--method",
    type=click.Choice([*OPTIONS]),
    default="gates",
    show_default=True,
    help="Fit all gates (gates.json), or choose a few heads by their effect (heads.json).",
)
@click.option(
    "--find-share",
    type=ks.flags.Number(0, 1, min_open=True),
    default=0.5,
    show_default=True,
    help="The share of subjects on which the gates are found.",
)
@click.option("--steps", type=ks.flags.COUNT, default=50, show_default=True, help="Steps of Adam.")
@click.option(
    "--rate",
    type=ks.flags.Number(0, min_open=True),
    default=0.03,
    show_default=True,
    help="Adam's learning rate.",
)
@click.option(
    "--pull",
    type=ks.flags.Number(0),
    default=0.003,
    show_default=True,
    help="The weight of the term that pulls every gate towards 1.",
)
@click.option(
    "--cases-per-step",
    type=ks.flags.COUNT,
    default=16,
    show_default=True,
    help="Each step draws so many conflicts, and as many gold and closed-book cases.",
)
@click.option(
    "--top-heads",
    type=ks.flags.COUNT,
    default=10,
    show_default=True,
    help="With --method heads: how many heads to take.",
)
def main(step: ks.Step, method: str, find_share: float, **options: Any) -> None:
    source = click.get_current_context().get_parameter_source
    for name in sorted(options.keys() - {*OPTIONS[method]}):
        if source(name) is not click.core.ParameterSource.DEFAULT:
            flag = name.replace("_", "-")
            raise ks.UserError(f"--{flag} does not go with --method {method}. Leave it out.")
        del options[name]
    cases = step.cases((*TERMS,), (*TERMS,))
    fitting = {case.key for case in ks.share_of(step.run.cases, find_share, by_subject=True)}
    cases = [case for case in cases if case.key in fitting]
    losses = pd.DataFrame()
    if method == "gates":
        gates, losses = fitted(step, cases, **options)
    else:
        gates = by_effect(step, cases, **options)

    dial = {
        "format": 2,
        **step.model_fields,
        "gates": {towards: values.tolist() for towards, values in gates.items()},
        "options": options,
        "found_on": sorted(ks.hashes_of(cases)),
    }
    step.export(f"{method}{step.suffix}.json", json.dumps(dial) + "\n")
    table = summarise(step)
    step.conclude(finding, table[table.gates == f"{method}{step.suffix}"])
    step.finish({"Mean loss in nats, on the cases that the fit drew": losses})


if __name__ == "__main__":
    main()
