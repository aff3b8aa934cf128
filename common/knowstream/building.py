"""Bring a run's cases up to date: add what is missing, and never replace them unasked."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import pandas as pd

from knowstream.answering import Answering
from knowstream.data.cases import KEY_COLUMNS, Case
from knowstream.data.own_cases import read_cases
from knowstream.data.rows import Columns
from knowstream.errors import NothingToDo, UserError, warn
from knowstream.hashing import digest, shuffled
from knowstream.results.storage import write_json, write_parquet

if TYPE_CHECKING:
    from knowstream.step import Step


@dataclass
class Supply:
    """What an input offers. None of its cases is answered yet."""

    closed: list[
        Case
    ]  # a closed-book case for each question within --limit or in the run, at least
    passages: Callable[[dict[str, Case], Answering], list[Case]]  # for those, once answered
    subjects: dict[str, list[str]]  # of each whole data set, for 05's noise level
    prepare: Callable[[list[Case]], None] = lambda cases: None  # before they are answered


def sample(cases: Iterable[Case], limit: int | None, seed: int) -> set[str]:
    """`limit` ids of each data set. A larger limit keeps those of a smaller one."""
    ids: dict[str, dict[str, str]] = {}
    for case in cases:
        ids.setdefault(case.dataset, {})[case.name] = case.id
    return {found[name] for found in ids.values() for name in shuffled(found, seed)[:limit]}


def update_cases(step: Step, supply: Supply) -> None:
    run, options, closed = step.run, step.options, supply.closed
    with run.claimed("cases"):
        run.reload()
        origins = {case.id: case.origin for case in closed}
        changes = step.engine.differences()
        changed = next((case for case in run.cases if origins.get(case.id) != case.origin), None)
        if changed is not None:
            changes.append(f"other rows, options or a seed (first seen at {changed.id})")
        if not run.info and (run.path / "cases.jsonl").exists():
            changes.append("a cases.jsonl that has no run.json")
        if changes and not options.overwrite:
            raise UserError(
                f"{run.path} was built from {' and '.join(changes)}. Use a new --run folder, or "
                "add --overwrite to replace its cases and results."
            )
        anew = step.engine.anew or bool(changes) or not run.cases
        anew = anew or (options.overwrite and step.engine.weights_changed())
        if anew and run.info.get("steps") and not options.overwrite:
            raise UserError(f"{run.path} has lost its cases.jsonl. Restore it, or add --overwrite.")
        if anew:
            step.start_anew()
        kept = [] if anew else run.cases
        wanted = sample(closed, options.limit, step.engine.seed) - {case.id for case in kept}
        if wanted:
            add_cases(step, kept, [case for case in closed if case.id in wanted], supply)


def add_cases(step: Step, kept: list[Case], closed: list[Case], supply: Supply) -> None:
    run, answering = step.run, Answering(step.engine)
    _ = step.engine.runner  # a wrong model fails before an index is built
    supply.prepare(closed)
    answered = answering.closed_book(closed)
    built = answering.with_passages(answered, supply.passages(answered, answering))
    if not kept and not built:
        reason, _ = Counter(answering.skipped.values()).most_common(1)[0]
        raise NothingToDo(f"No case could be built: {reason}. Check the input, or change --model.")
    for case in built:
        case.origin = answered[case.id].origin
    skipped = pd.DataFrame(
        [(*key, reason) for key, reason in answering.skipped.items()],
        columns=[*KEY_COLUMNS, "reason"],
    )
    # Where only a search finds subjects, the first that were found stand for their data set.
    found = subjects_of(closed)
    subjects = {name: own or found.get(name, []) for name, own in supply.subjects.items()}
    with run.editing() as info:
        if kept:
            skipped = pd.concat([run.read(run.skipped_file("cases")), skipped]).drop_duplicates()
            subjects.update({name: own for name, own in run.subjects().items() if own})
        else:
            run.discard_results()
            info.clear()
            info.update(step.engine.describe())
        write_json(run.path / "subjects.json", subjects)
        write_parquet(run.skipped_file("cases"), skipped)
        run.write_cases([*kept, *built])
    step.changed = True
    step.written.append("cases.jsonl")
    if shortened := sum(case.words_cut > 0 for case in built):
        warn(f"{shortened} passages were too long for the model, and were cut around their key.")
    if opening := sum(case.spans.get("key", [(1, 1)])[0][0] == 0 for case in built):
        warn(
            f"in {opening} cases the key opens the prompt. Without a BOS token, heads park their "
            "attention there, which inflates the key's flows and knockouts. Put a word before it."
        )
    behind = set(run.info.get("steps", {})) - {step.name, "build_passages"}
    if built and behind:
        warn(f"there are new cases; run {', '.join(sorted(behind))} again to take them in.")


def subjects_of(cases: list[Case]) -> dict[str, list[str]]:
    subjects: dict[str, list[str]] = {}
    for case in cases:
        subjects.setdefault(case.dataset, []).extend(filter(None, [case.subject]))
    return subjects


def use_own_cases(step: Step) -> None:
    """What an analysis does with --cases."""
    file, own = step.options.cases, step.run.path / "cases.jsonl"
    if file is None or (step.run.info and own.exists() and file.exists() and file.samefile(own)):
        return
    by_id = read_cases(file, Columns(step.options.columns))
    if own.exists() and file.samefile(own):
        raise UserError(f"{file} is where the run keeps its own cases. Use another --run folder.")
    for cases in by_id.values():
        cases[0].origin = digest([asdict(case) for case in cases])
    closed = [cases[0] for cases in by_id.values()]

    def passages(answered: dict[str, Case], _: Answering) -> list[Case]:
        return [case for name in answered for case in by_id[name][1:]]

    update_cases(step, Supply(closed, passages, subjects_of(closed)))
    skipped = step.run.read(step.run.skipped_file("cases"))
    step.skipped.update((row.condition, row.reason) for row in skipped.itertuples())
