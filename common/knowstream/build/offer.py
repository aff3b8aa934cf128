"""What step 01 is offered to build: the rows of data sets, or the cases of another run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path

import click
from click.core import ParameterSource

from knowstream.build.recipe import Recipe
from knowstream.build.sources import read_sources
from knowstream.build.supply import Supplier
from knowstream.cases.case import ANSWERED, Case
from knowstream.cases.rows import Columns
from knowstream.errors import UserError
from knowstream.hashing import digest
from knowstream.run.answering import Answering
from knowstream.run.building import Supply
from knowstream.run.engine import Engine
from knowstream.run.folder import Run
from knowstream.run.options import Options


@dataclass
class Offer:
    engine: Engine  # which is to build it
    supply: Supply
    rows: dict[str, int]  # how many each data set has
    unreadable: int = 0  # how many rows could not be read


def offer(
    engine: Engine,
    datasets: list[str],
    conditions: list[Callable],
    recipe: Recipe,
    corpus: str | None,
    index: Path | None,
    cases_from: Path | None,
) -> Offer:
    options = engine.options
    if bool(datasets) == bool(cases_from):
        raise UserError("Give either --dataset (try `--dataset sample`) or --cases-from.")
    if options.overwrite and options.untrained:
        raise UserError(
            "In step 01, --overwrite replaces the trained model's results too. To do that, "
            "leave --untrained out."
        )
    if options.overwrite:
        engine = Engine(options, engine.run, anew=True)
    if cases_from:
        refuse_options_without_effect()
        supply = borrowed(cases_from, engine.run, options)
        return Offer(engine, supply, dict(Counter(case.dataset for case in supply.closed)))
    choosers = {function.__name__: function for function in conditions}
    options.check_conditions(choosers)
    columns = Columns(options.columns, recipe.counterfactual)
    kept = {case.id for case in engine.run.cases}
    sources = read_sources(datasets, columns, options.limit, engine.seed, kept)
    supply = Supplier(engine, sources, recipe, corpus, index, choosers).supply()
    rows = {source.name: source.read for source in sources}
    return Offer(engine, supply, rows, sum(source.odd for source in sources))


def refuse_options_without_effect() -> None:
    """Beside --cases-from, those are --columns and all of the script's own."""
    context = click.get_current_context()
    effective = {field.name for field in fields(Options)} - {"columns"} | {"cases_from"}
    for name in context.params:
        is_given = context.get_parameter_source(name) is ParameterSource.COMMANDLINE
        if is_given and name not in effective:
            raise UserError(
                f"--cases-from takes the passages as they are, so --{name.replace('_', '-')} "
                "would have no effect. Leave it out."
            )


def unanswered(case: Case, key: str | None) -> Case:
    """The case without what its model and template gave it. A given key stays, and so does a
    stated one, unless --key asks for the response's."""
    blank = Case("", "", "", "")
    fresh = replace(case, **{name: getattr(blank, name) for name in ANSWERED})
    if case.key_source == "given" or (case.key_source == "stated" and key != "response"):
        fresh.external_answer, fresh.key_source = case.external_answer, case.key_source
    return fresh


def borrowed(folder: Path, into: Run, options: Options) -> Supply:
    """Another run's questions and passages, for this run's model to answer."""
    if not (folder / "run.json").is_file() or not (other := Run(folder)).cases:
        raise UserError(
            f"{folder} holds no cases. Give --cases-from a run folder that 01 has built."
        )
    if into.path.exists() and folder.samefile(into.path):
        raise UserError(f"{folder} is this command's --run too. Give --run a new folder.")
    options.check_conditions(case.condition for case in other.cases)
    closed: dict[str, Case] = {}
    by_id: dict[str, list[Case]] = {}
    for case in (unanswered(case, options.key) for case in other.cases):
        if case.passage is None:
            closed[case.id] = case
        elif not options.conditions or case.condition in options.conditions:
            by_id.setdefault(case.id, []).append(case)
    for name, case in closed.items():
        case.origin = digest(
            [replace(c, columns={}).as_row() for c in [case, *by_id.get(name, [])]]
        )
    columns = {case.key: case.columns for case in other.cases}

    def passages(answered: dict[str, Case], _: Answering) -> list[Case]:
        return [case for name in answered for case in by_id.get(name, [])]

    supply = Supply([*closed.values()], passages, other.subjects())
    return replace(
        supply, columns=lambda c: columns.get(c.key, {}), contexts=other.info.get("contexts")
    )
