"""Each script's measurement, beside the plain way to get the same numbers."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
from plain import Numbers, Plain

from knowstream.cli.main import script
from knowstream.legacy import flows
from knowstream.model.jobs import Item, Row, Task, answering_task
from knowstream.model.tokens import Tokens

LONGEST = 16


@dataclass
class Work:
    task: Task
    items: list[Item]
    numbers: Callable[[Row], Numbers]  # of one of the script's rows, named as `plain` names them
    plain: Callable[[Plain, Tokens, list[Row]], Numbers]
    share: float = 1.0  # of the cells, which `plain` computes


def possible(cases: list[Tokens], cells: list[Row], lacks: Callable) -> list[Item]:
    items = [(case, [cell for cell in cells if not lacks(case, cell)]) for case in cases]
    return [item for item in items if item[1]]


def answers(cases: list[Tokens]) -> Work:
    return Work(
        answering_task("01", LONGEST),
        [(case, []) for case in cases],
        lambda row: {(): row["tokens"]},
        lambda plain, case, _: {(): plain.respond(case, LONGEST)},
    )


def attention_flow(cases: list[Tokens]) -> Work:
    own = script("attention-flow")
    cells = [*({"flow": f} for f in flows.FLOWS), *({"source": s} for s in own.SOURCES)]

    def plain(plain: Plain, case: Tokens, cells: list[Row]) -> Numbers:
        names = [cell["source"] for cell in cells if "source" in cell]
        sources = {name: own.source_positions(case, name) for name in names}
        return plain.flows(case, [cell["flow"] for cell in cells if "flow" in cell], sources)

    return Work(
        Task("02", own.measure),
        possible(
            cases, cells, lambda c, x: (flows.lacks if "flow" in x else own.lacks_source)(c, x)
        ),
        lambda row: {(row.get("flow") or row["source"], row["layer"]): row["value"]},
        plain,
    )


def saliency(cases: list[Tokens]) -> Work:
    own = script("saliency")
    return Work(
        Task(
            "03",
            own.measure_saliency,
            gradients=True,
            size=own.size,
            cost=partial(own.cost, layers=0),
        ),
        possible(cases, [{"method": "gradient", "flow": flow} for flow in flows.FLOWS], own.lacks),
        lambda row: {(row["flow"], row["layer"]): row["value"]},
        lambda plain, case, cells: plain.saliency(case, [cell["flow"] for cell in cells]),
    )


def knockout(cases: list[Tokens], edge: str, windows: bool, layers: int) -> Work:
    """One edge and no control, which would share our pass over the prompt."""
    own, quarters = script("knockout"), [-(-layers * n // 4) for n in (1, 2, 3)]
    sweep, runs = own.sweep_windows(9, layers) if windows else own.sweep_stages(quarters, layers)
    cell = {"edge": edge, "control": False, "sweep": sweep, "target": "external", "seed": 1}

    def plain(plain: Plain, case: Tokens, _: list[Row]) -> Numbers:
        cuts = {(run["layer"],): own.layers_of(run) for run in runs} | {("clean",): range(0)}
        return {name: plain.knockout(case, own.ends(case, cell), cut) for name, cut in cuts.items()}

    cost = partial(own.cost, runs={sweep: runs}, layers=layers)
    return Work(
        Task("04", own.measure, {"runs": runs}, cost=cost),
        possible(cases, [cell], own.lacks),
        lambda row: {(row["layer"],): row["logp_cut"], ("clean",): row["logp_clean"]},
        plain,
    )


def tracing(
    cases: list[Tokens], model: Any, std: float, share: float, roles: tuple[str, ...] = ()
) -> Work:
    own = script("causal-tracing")
    usual = {**own.USUAL, "method": "exact"}
    cells = [
        {"component": c, "role": r, **usual} for c in own.COMPONENTS for r in roles or own.ROLES
    ]

    def plain(plain: Plain, case: Tokens, cells: list[Row]) -> Numbers:
        noise, clean = own.draw_noise(model, case, usual, std), plain.clean_states(case)
        grid = [
            (cell["component"], layer, position)
            for cell in cells
            for position, role in own.roles_of(case).items()
            if role == cell["role"]
            for layer in range(model.layers)
        ]
        found = {}
        for name, layer, p in random.Random(0).sample(grid, round(share * len(grid))):
            at = slice(p, None if p == len(case.prompt) - 1 else p + 1)
            window = own.window(name, layer, model.layers)
            found[name, layer, p] = plain.restored(case, noise, clean, name, window, at)
        return found

    stds, cost = {case.dataset: std for case in cases}, partial(own.cost, layers=model.layers)
    return Work(
        Task("05", own.measure, {"stds": stds}, size=own.size, cost=cost),
        possible(cases, cells, own.lacks),
        lambda row: {(row["component"], row["layer"], row["position"]): row["p_restored"]},
        plain,
        share,
    )


def kape(cases: list[Tokens]) -> Work:
    """Its rows are sums over cases, so the plain counts are added up in the same way."""
    own = script("kape")
    return Work(
        Task("06", own.measure, {"spans": ["body"]}, reduce=own.add_up),
        [(case, [{"tally": "all"}]) for case in cases],
        lambda row: {("fired",): row["fired"]},
        lambda plain, case, _: {("fired",): plain.firing(case)},
    )


def deactivate(cases: list[Tokens], layers: int, width: int) -> Work:
    """One setting: 1% of the neurons are silent."""
    own, draws = script("deactivate"), random.Random(0)
    neurons = [sorted(draws.sample(range(width), width // 100)) for _ in range(layers)]
    settings = {"sets": {"no_ek": neurons}, "max_new_tokens": LONGEST}
    names = ("response", "nll_internal", "nll_external")
    return Work(
        Task("07", own.measure, settings, cost=partial(own.cost, max_new_tokens=LONGEST)),
        [(case, [{"setting": "no_ek"}]) for case in cases],
        lambda row: {(name,): row[name] for name in names if row[name] is not None},
        lambda plain, case, _: plain.deactivate(case, neurons, LONGEST),
    )


def logit_lens(cases: list[Tokens]) -> Work:
    own = script("logit-lens")

    def plain(plain: Plain, case: Tokens, cells: list[Row]) -> Numbers:
        places: dict[tuple[int, ...], dict[str, int]] = {}
        for target in (cell["target"] for cell in cells):
            answer, offset = case.answers[target], own.reading(case, target)
            places.setdefault(tuple(answer[:offset]), {})[target] = answer[offset]
        found = (plain.lens([*case.prompt, *forced], read) for forced, read in places.items())
        return {name: value for numbers in found for name, value in numbers.items()}

    return Work(
        Task("08", own.measure, cost=lambda case, _: (2, 0)),
        possible(cases, [{"target": t} for t in own.TARGETS], lambda c, x: c.lacks(x["target"])),
        lambda row: {(row["target"], row["component"], row["layer"]): row["logprob"]},
        plain,
    )


def table(rows: list[Row]) -> str:
    return str(pd.DataFrame(rows).to_string(index=False, na_rep=""))
