"""Each script's measurement, beside the plain way to get the same numbers."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch
from plain import Numbers, Plain

import knowstream as ks
from knowstream.model.jobs import Row, Runner, answering_task
from knowstream.model.load import Loaded
from knowstream.model.tokens import Tokens
from knowstream.run.by_variants import Measurement
from knowstream.shipped import script

LONGEST = 16
Asked = dict[Tokens, list[ks.Experiment]]  # the experiments that are possible on each case


@dataclass
class Work:
    asked: Asked
    ours: Callable[[Runner], Iterator[tuple[Any, Numbers]]]  # by case, named as `plain` names them
    plain: Callable[[Plain, Tokens, list[ks.Experiment]], Numbers]
    share: float = 1.0  # of the numbers, which `plain` computes
    is_checked: bool = False  # whether `ours` checks the trace, as a table's first command does


def work(
    loaded: Loaded,
    cases: list[Tokens],
    experiments: list[ks.Experiment],
    functions: list[Any],
    numbers: Callable[[Row], Numbers],
    plain: Callable[[Plain, Tokens, list[ks.Experiment]], Numbers],
    **how: Any,
) -> Work:
    """`functions` are a script's. They run as in `Step.measure`, but nothing is stored."""
    asked: Asked = {}
    for case in cases:
        for experiment in experiments:
            with suppress(ks.Skip):
                functions[0](loaded.model, case, experiment)
                asked.setdefault(case, []).append(experiment)
    # The benchmark compares a response's tokens, and so leaves them as they are.
    parts = SimpleNamespace(model=loaded.model, encoder=SimpleNamespace(decode=list))

    def ours(runner: Runner) -> Iterator[tuple[Any, Numbers]]:
        options = SimpleNamespace(remote=not runner.caches, batch_tokens=runner.batch_tokens)
        engine: Any = SimpleNamespace(loaded=parts, options=options, hosted=False)
        engine.run = SimpleNamespace(cases=[], ledger=SimpleNamespace(holds=bool))
        method, by_key = Measurement(engine, *functions, **how), {case.key: case for case in asked}
        requests = {request.table: request for request in method.requests(experiments)}
        for case, possible in asked.items():
            case.variants = []
            for experiment in possible:
                method.plan(requests[experiment.table], case, experiment.columns)
        task = method.task("") if functions[2:] else method.task("", summed="fired")
        if not made.is_checked:
            task = replace(task, proof=None, slowly=None)
        items = [(case, [e.columns for e in possible]) for case, possible in asked.items()]
        for _, returned in runner.map(task, items):
            for row in returned:
                if "case" not in row:  # a sum over cases
                    yield None, numbers(row)
                    continue
                for _, finished in method.rows(by_key[row["case"]], [row]):
                    yield row["case"], numbers(finished)

    made = Work(asked, ours, plain)
    return made


def functions_of(name: str, trace: str = "trace") -> list[Callable]:
    return [getattr(script(name), function) for function in ("variants", trace, "rows")]


def answers(loaded: Loaded, cases: list[Tokens]) -> Work:
    def ours(runner: Runner) -> Iterator[tuple[Any, Numbers]]:
        for _, rows in runner.map(answering_task("01", LONGEST), [(case, []) for case in cases]):
            yield from ((row["case"], {(): row["tokens"]}) for row in rows)

    return Work({c: [] for c in cases}, ours, lambda plain, c, _: {(): plain.respond(c, LONGEST)})


def attention_flow(loaded: Loaded, cases: list[Tokens]) -> Work:
    flows, sources = script("attention-flow").FLOWS, script("attention-flow").SOURCES
    experiments = [ks.Experiment("attention_flow", [], {"studied": "key"}, flow=f) for f in flows]
    experiments += [ks.Experiment("attention_contribution", [], source=s) for s in sources]

    def plain(plain: Plain, case: Tokens, possible: list[ks.Experiment]) -> Numbers:
        spans = {e.source: sources[e.source] for e in possible if "source" in e.columns}
        positions = {
            n: sorted({*case.positions(a)} - {*case.positions(b)}) for n, (a, b) in spans.items()
        }
        return plain.flows(case, [e.flow for e in possible if "flow" in e.columns], positions)

    def numbers(row: Row) -> Numbers:
        return {(row.get("flow") or row["source"], row["layer"]): row["value"]}

    return work(
        loaded, cases, experiments, functions_of("attention-flow"), numbers, plain, additive=True
    )


def saliency(loaded: Loaded, cases: list[Tokens]) -> Work:
    return work(
        loaded,
        cases,
        [
            ks.Experiment("saliency", [], method="gradient", flow=f)
            for f in script("saliency").FLOWS
        ],
        functions_of("saliency", "trace_saliency"),
        lambda row: {(row["flow"], row["layer"]): row["value"]},
        lambda plain, case, possible: plain.saliency(case, [e.flow for e in possible]),
        additive=True,
        gradients=True,
    )


def knockout(loaded: Loaded, cases: list[Tokens], edge: str, windows: bool) -> Work:
    """One edge and no control, which would share our pass over the prompt."""
    layers = loaded.model.layers
    quarters = ",".join(str(-(-layers * n // 4)) for n in (1, 2, 3))
    sweep = "window 9" if windows else f"stages {quarters}"
    experiment = ks.Experiment(
        "knockout", [], edge=edge, control=False, sweep=sweep, target="external"
    )

    def plain(plain: Plain, case: Tokens, _: Any) -> Numbers:
        cuts = {(n,): cut for (_, n), cut in script("knockout").windows(sweep, layers).items()}
        ends = [case.positions(span) for span in edge.split(">")]
        return {
            n: plain.knockout(case, ends, cut) for n, cut in (cuts | {("clean",): range(0)}).items()
        }

    def numbers(row: Row) -> Numbers:
        return {(row["layer"],): row["logp_cut"], ("clean",): row["logp_clean"]}

    return work(loaded, cases, [experiment], functions_of("knockout"), numbers, plain)


def tracing(loaded: Loaded, cases: list[Tokens], std: float, share: float) -> Work:
    traced, layers, width = script("causal-tracing"), loaded.model.layers, loaded.model.width
    usual = traced.USUAL | {"noise": str(std)}
    experiments = [
        ks.Experiment(
            "causal_tracing", [], {"sigma": None}, component=component, role=role, **usual
        )
        for component in traced.COMPONENTS
        for role in traced.ROLES
    ]

    def plain(plain: Plain, case: Tokens, possible: list[ks.Experiment]) -> Numbers:
        subject, end, clean = case.spans["subject"], len(case.prompt) - 1, plain.clean_states(case)
        noise = torch.zeros(usual["samples"], len(case.forced()) - subject[0], width)
        drawn = np.random.RandomState(usual["seed"]).randn(len(noise), len(subject), width)
        noise[:, : len(subject)] = torch.from_numpy(std * drawn)
        grid = [
            (experiment.component, layer, position)
            for experiment in possible
            for position, role in traced.roles_of(subject, end).items()
            if role == experiment.role
            for layer in range(layers)
        ]
        restored = {}
        for name, layer, p in random.Random(0).sample(grid, round(share * len(grid))):
            below, above = (0, 0) if name == "residual" else (traced.BELOW, traced.ABOVE)
            window = range(max(layer - below, 0), min(layer + above + 1, layers))
            at = slice(p, None if p == end else p + 1)
            restored[name, layer, p] = plain.restored(case, noise, clean, name, window, at)
        return restored

    def numbers(row: Row) -> Numbers:
        return {(row["component"], row["layer"], row["position"]): row["p_restored"]}

    whole = work(loaded, cases, experiments, functions_of("causal-tracing"), numbers, plain)
    whole.share = share
    return whole


def kape(loaded: Loaded, cases: list[Tokens]) -> Work:
    """Its rows are sums over cases, so the plain counts are added up in the same way."""
    return work(
        loaded,
        cases,
        [ks.Experiment("fired", [], {"tokens": "body"}, tally="all")],
        [script("kape").variants, script("kape").trace],
        lambda row: {("fired",): row["fired"]},
        lambda plain, case, _: {("fired",): plain.firing(case)},
        additive=True,
    )


def deactivate(loaded: Loaded, cases: list[Tokens]) -> Work:
    """One setting: 1% of the neurons are silent."""
    draws, width = random.Random(0), loaded.model.net.config.intermediate_size
    silent = max(width // 100, 1)
    neurons = [sorted(draws.sample(range(width), silent)) for _ in range(loaded.model.layers)]

    def rows(case: Tokens, experiment: ks.Experiment, measured: list[ks.Variant]) -> list[Row]:
        result = measured[0].result
        losses = {
            f"nll_{a}": -result[a] / len(case.answers[a]) for a in result.keys() - {"response"}
        }
        return [
            {"numbers": {(n,): v for n, v in {"response": result["response"], **losses}.items()}}
        ]

    return work(
        loaded,
        cases,
        [ks.Experiment("deactivate", [], {"silenced": neurons}, setting="no_ek")],
        [*functions_of("deactivate")[:2], rows],
        lambda row: row["numbers"],
        lambda plain, case, _: plain.deactivate(case, neurons, LONGEST),
        new_tokens=LONGEST,
    )


def logit_lens(loaded: Loaded, cases: list[Tokens]) -> Work:
    variants = partial(script("logit-lens").variants, loaded.model)

    def plain(plain: Plain, case: Tokens, possible: list[ks.Experiment]) -> Numbers:
        places: dict[tuple[int, ...], dict[str, int]] = {}
        for experiment in possible:
            *forced, token = variants(case, experiment)[0].answer
            places.setdefault(tuple(forced), {})[experiment.target] = token
        each = (plain.lens([*case.prompt, *forced], read) for forced, read in places.items())
        return {name: value for numbers in each for name, value in numbers.items()}

    return work(
        loaded,
        cases,
        [ks.Experiment("logit_lens", [], target=target) for target in script("logit-lens").TARGETS],
        functions_of("logit-lens"),
        lambda row: {(row["target"], row["component"], row["layer"]): row["logprob"]},
        plain,
    )


def table(rows: list[Row]) -> str:
    return str(pd.DataFrame(rows).to_string(index=False, na_rep=""))
