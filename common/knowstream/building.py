"""Bring a run's cases up to date: add what is missing, and never replace them unasked."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING

import pandas as pd

from knowstream.answering import Answering
from knowstream.data.cases import KEY_COLUMNS, Case
from knowstream.data.own_cases import read_cases
from knowstream.errors import NothingToDo, UserError, warn
from knowstream.hashing import digest, shuffled
from knowstream.results.storage import write_json, write_parquet

if TYPE_CHECKING:
    from knowstream.step import Step

# From the closed-book cases, answered, to the cases with a passage.
Passages = Callable[[dict[str, Case], Answering], list[Case]]


def sample(cases: Iterable[Case], limit: int | None, seed: int) -> set[str]:
    """`limit` ids of each data set. A larger limit keeps those of a smaller one."""
    ids: dict[str, set[str]] = {}
    for case in cases:
        ids.setdefault(case.dataset, set()).add(case.id)
    return {name for found in ids.values() for name in shuffled(found, seed)[:limit]}


def update_cases(step: Step, closed: list[Case], passages: Passages) -> None:
    """`closed` holds an unanswered closed-book case for every question of the whole input."""
    run, options = step.run, step.options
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
            add_cases(step, kept, closed, wanted, passages)


def add_cases(
    step: Step, kept: list[Case], closed: list[Case], wanted: set[str], passages: Passages
) -> None:
    run, answering = step.run, Answering(step.engine)
    answered = answering.closed_book([case for case in closed if case.id in wanted])
    built = answering.with_passages(answered, passages(answered, answering))
    if not kept and not built:
        reason, _ = Counter(answering.skipped.values()).most_common(1)[0]
        raise NothingToDo(f"No case could be built: {reason}. Check the input, or change --model.")
    for case in built:
        case.origin = answered[case.id].origin
    skipped = pd.DataFrame(
        [(*key, reason) for key, reason in answering.skipped.items()],
        columns=[*KEY_COLUMNS, "reason"],
    )
    # 05 draws its noise level from the subjects of a whole data set, whatever --limit is.
    subjects: dict[str, list[str]] = {}
    for case in closed:
        subjects.setdefault(case.dataset, []).extend(filter(None, [case.subject]))
    with run.editing() as info:
        if kept:
            skipped = pd.concat([run.read(run.skipped_file("cases")), skipped]).drop_duplicates()
            subjects.update(run.subjects())
        else:
            run.discard_results()
            info.clear()
            info.update(step.engine.describe())
        write_json(run.path / "subjects.json", subjects)
        write_parquet(run.skipped_file("cases"), skipped)
        run.write_cases([*kept, *built])
    step.changed = True
    step.written.append("cases.jsonl")
    behind = set(run.info.get("steps", {})) - {step.name, "build_passages"}
    if built and behind:
        warn(f"there are new cases; run {', '.join(sorted(behind))} again to take them in.")


def use_own_cases(step: Step) -> None:
    """What an analysis does with --cases."""
    file, own = step.options.cases, step.run.path / "cases.jsonl"
    if file is None or (step.run.info and own.exists() and file.exists() and file.samefile(own)):
        return
    by_id = read_cases(file)
    if own.exists() and file.samefile(own):
        raise UserError(f"{file} is where the run keeps its own cases. Use another --run folder.")
    for cases in by_id.values():
        cases[0].origin = digest([asdict(case) for case in cases])
    closed = [cases[0] for cases in by_id.values()]
    update_cases(step, closed, lambda done, _: [case for name in done for case in by_id[name][1:]])
    skipped = step.run.read(step.run.skipped_file("cases"))
    step.skipped.update((row.condition, row.reason) for row in skipped.itertuples())
