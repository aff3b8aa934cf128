"""Bring a run's cases up to date: add what is missing, and never replace them unasked."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from knowstream.cases.case import KEY_COLUMNS, Case
from knowstream.cases.rows import Columns
from knowstream.cases.user_file import read_cases
from knowstream.errors import NothingToDo, UserError, warn
from knowstream.files.storage import write_json, write_parquet
from knowstream.hashing import digest, shuffled
from knowstream.run.answering import Answering, warn_of_unlike_queries
from knowstream.run.engine import SIGNATURE, Engine
from knowstream.run.folder import Run
from knowstream.run.journal import Journal
from knowstream.run.parts import Parts
from knowstream.run.reads import Reads, watching

OTHER_INPUT = "other rows, options, code or a seed"


@dataclass
class Supply:
    """What an input offers. None of its cases is answered yet."""

    closed: list[Case]  # a closed-book case for each question within --limit or in the run
    passages: Callable[[dict[str, Case], Answering], list[Case]]  # their other cases
    subjects: dict[str, list[str]]  # each data set's subjects, for 05's noise level
    prepare: Callable[[list[Case]], None] = lambda cases: None  # before they are answered
    columns: Callable[[Case], dict[str, Any]] = lambda case: case.columns  # of a stored case, now
    # Each data set's questions, which stand in if it has no subject. They do not depend on --limit.
    questions: dict[str, list[str]] = field(default_factory=dict)
    contexts: dict[str, str] | None = None  # the `kind` that its facts get, and their `length`


def sample(cases: Iterable[Case], limit: int | None, seed: int) -> set[str]:
    """`limit` ids of each data set. A larger limit keeps those of a smaller one."""
    ids: dict[str, dict[str, str]] = {}
    for case in cases:
        ids.setdefault(case.dataset, {})[case.name] = case.id
    return {names[name] for names in ids.values() for name in shuffled(names, seed)[:limit]}


def update_cases(engine: Engine, journal: Journal, supply: Supply) -> Engine:
    """Returns the engine to go on with, which is another one if the cases replace the run's."""
    run, options, closed = engine.run, engine.options, supply.closed
    run.reload()
    origins = {case.id: case.origin for case in closed}
    changes = engine.differences()
    changed = next((case for case in run.cases if origins.get(case.id) != case.origin), None)
    if changed is not None:
        changes.append(f"{OTHER_INPUT} (first seen at {changed.id})")
    if file := changed_file(run, run.info.get("opened", {})):
        changes.append(f"another {file}")
    if not run.info and (run.path / "cases.jsonl").exists():
        changes.append("a cases.jsonl that has no run.json")
    if changes and not options.overwrite:
        raise UserError(
            f"{run.path} was built from {' and '.join(changes)}. Use a new --run folder, or "
            "add --overwrite to replace its cases and results."
        )
    anew = engine.anew or bool(changes) or not run.cases
    anew = anew or (options.overwrite and engine.has_other_model())
    if anew and run.info.get("steps") and not options.overwrite:
        raise UserError(f"{run.path} has lost its cases.jsonl. Restore it, or add --overwrite.")
    if anew and options.overwrite and (run.info or changes):
        return update_cases(staged(engine, digest(origins, options.limit)), journal, supply)
    engine.open_run()
    update_columns(run, supply.columns)
    chosen = sample(closed, options.limit, engine.seed)
    if options.kind == "known":  # Only the answers show which facts --limit has to count.
        chosen |= {case.id for case in closed if case.kind == "fact"}
    elif options.kind:
        of_kind = [case for case in closed if case.kind == options.kind]
        chosen |= sample(of_kind, options.limit, engine.seed)
    wanted = missing(run, [case for case in closed if case.id in chosen])
    if wanted and options.dry_run:
        add_stand_ins(engine, journal, wanted, supply)
        return engine
    if not wanted or add_cases(engine, journal, wanted, supply):
        return engine
    again = Engine(options, run)
    again.replaces = engine.replaces
    return update_cases(again, journal, supply)


def changed_file(run: Run, opened: dict[str, str]) -> str | None:
    """Of the files that the script has read to choose passages, one that has changed since."""
    return next((f for f, then in opened.items() if run.ledger.file_hash(Path(f)) != then), None)


def staged(engine: Engine, inputs: str) -> Engine:
    """An engine on a folder that takes the run's place when the command has finished. The same
    command finds that folder again."""
    run, anew = engine.run, Engine(engine.options, engine.run, anew=True)
    if engine.turns.shard.count > 1:
        raise UserError(
            f"Shards cannot replace the cases in {run.path}. Use a new --run folder, or run this "
            "once without --shard or a launcher."
        )
    name = digest(inputs, anew.signature(), anew.setup["precision"], anew.hosted)
    named = {name: anew.setup[name] for name in ("model", "revision")}
    folder = engine.options.caller.run_at(run.state / "next" / name)
    staging = Engine(replace(engine.options, overwrite=False, **named), folder)
    staging.replaces = run
    return staging


def update_columns(run: Run, columns: Callable[[Case], dict[str, Any]]) -> None:
    """The user's further columns are in no prompt, so they follow the input as it changes."""
    if any(case.columns != columns(case) for case in run.cases):
        with run.locked():
            run.reload()
            run.write_cases([replace(case, columns=columns(case)) for case in run.cases])


def missing(run: Run, closed: list[Case]) -> list[Case]:
    """The questions that the run has neither built nor left out."""
    tried = {case.id for case in run.cases}
    tried.update(run.skips("cases")[0].query("condition == 'closed_book'").id)
    return [case for case in closed if case.id not in tried] if run.cases else closed


def add_stand_ins(engine: Engine, journal: Journal, closed: list[Case], supply: Supply) -> None:
    """For a dry run: cases with made-up answers, so that later steps have something to count."""
    _ = engine.runner  # a wrong model fails before an index is built
    run = engine.run
    records = []
    for shard in engine.turns.shares("cases", whole=True):
        ids = shard.of(case.id for case in closed)
        if ids:
            records += build(engine, journal, [case for case in closed if case.id in ids], supply)
    built, _ = cases_and_skips(records, has_others=bool(run.cases))
    run.write_cases([*run.cases, *built])
    run.info = run.info or engine.describe()


def add_cases(engine: Engine, journal: Journal, closed: list[Case], supply: Supply) -> bool:
    """Each shard builds its questions' cases, and the one that finds all of them stores them.
    False if another command stored cases first, which may or may not be the ones asked for."""
    run, kept = engine.run, engine.run.cases
    _ = engine.runner  # a wrong model fails before an index is built
    origins = {case.id: case.origin for case in closed}
    parts = Parts(run, f"cases/{digest(engine.signature())}")

    def built() -> dict[str, dict[str, Any]]:
        usable = (part for part, about in parts.records() if engine.adopts(about["precision"]))
        records = [r for part in usable for r in part if origins.get(r["id"]) == r["origin"]]
        return {r["id"]: r for r in records if not changed_file(run, r.get("opened", {}))}

    def settings() -> dict[str, Any]:
        named = dict(zip(SIGNATURE, engine.signature(), strict=True))
        return {**named, "precision": engine.runner.precision}

    def overtaken() -> bool:
        run.reload()
        return len(run.cases) != len(kept)

    whole = engine.options.caller.in_all or journal.name != "build_passages"  # they need every case
    for shard in engine.turns.shares("cases", whole=whole, wait=True):
        with run.locked():
            left = set() if overtaken() else shard.of(origins) - built().keys()
        if left:
            records = build(engine, journal, [case for case in closed if case.id in left], supply)
            with run.locked():
                if not overtaken():
                    parts.add_records(records, settings())
    with run.locked():
        if not (again := overtaken()):
            by_id = built()
            if len(by_id) < len(closed):
                warn_of_other_shards(run, settings(), origins)
                engine.turns.stop_short()
            store(engine, journal, kept, [by_id[case.id] for case in closed], supply)
            Parts(run, "cases").clear()
    return not again


def warn_of_other_shards(run: Run, settings: dict[str, Any], origins: dict[str, str]) -> None:
    """Shards that differ in their options would wait for each other for ever."""
    differing = set()
    for folder in Parts(run, "cases").folder.glob("?" * len(digest())):
        for records, about in Parts(run, f"cases/{folder.name}").records():
            differing |= {name for name, value in settings.items() if about.get(name) != value}
            if any(origins.get(r["id"], r["origin"]) != r["origin"] for r in records):
                differing.add("input or options")
    if differing:
        warn(
            f"another shard built its cases with another {', '.join(sorted(differing))}, so they "
            "do not count for this one. Give all shards the same options."
        )


def build(
    engine: Engine, journal: Journal, closed: list[Case], supply: Supply
) -> list[dict[str, Any]]:
    """For each question: its answered cases, and those that were left out."""
    answering = Answering(engine)
    supply.prepare(closed)
    answered = answering.closed_book(closed)
    records: dict[str, dict[str, Any]] = {
        c.id: {"id": c.id, "origin": c.origin, "dataset": c.dataset, "subject": c.subject}
        | {"cases": [], "skipped": []}
        for c in closed
    }
    with watching(reads := Reads()):
        with_passages = supply.passages(answered, answering)
    for record in records.values():
        record["opened"] = {file: engine.run.ledger.file_hash(Path(file)) for file in reads.files}
    for case in answering.with_passages(answered, with_passages):
        records[case.id]["cases"].append(case.as_row() | {"origin": answered[case.id].origin})
    for key, reason in answering.skipped.items():
        records[key[0]]["skipped"].append([*key, reason])
    journal.changed = True
    return list(records.values())


def cases_and_skips(
    records: list[dict[str, Any]], has_others: bool
) -> tuple[list[Case], pd.DataFrame]:
    built = [Case(**row) for record in records for row in record["cases"]]
    rows = [row for record in records for row in record["skipped"]]
    skipped = pd.DataFrame(rows, columns=[*KEY_COLUMNS, "reason"])
    if not has_others and not built:
        reason, _ = Counter(skipped.reason).most_common(1)[0]
        raise NothingToDo(f"No case could be built: {reason}. Check the input, or change --model.")
    return built, skipped


def store(
    engine: Engine,
    journal: Journal,
    kept: list[Case],
    records: list[dict[str, Any]],
    supply: Supply,
) -> None:
    run = engine.run
    built, skipped = cases_and_skips(records, has_others=bool(kept))
    # Where only a search finds subjects, the first that were found stand for their data set.
    subjects = {}
    for name, names in supply.subjects.items():
        found = [r["subject"] for r in records if r["dataset"] == name and r["subject"]]
        subjects[name] = names or found or list(dict.fromkeys(supply.questions.get(name, [])))
    # cases.jsonl comes last: until it is there, the same command does all of this again.
    with run.editing() as info:
        if kept:
            skipped = pd.concat([run.skips("cases")[0], skipped]).drop_duplicates()
            subjects.update({name: names for name, names in run.subjects().items() if names})
        else:
            same = {"id": info["id"]} if "id" in info else {}
            info.clear()
            info.update(engine.describe(), **same)
            info.update({"contexts": supply.contexts} if supply.contexts else {})
        for record in records:
            info.setdefault("opened", {}).update(record.get("opened", {}))
    behind = list(run.info.get("steps", {})) if built else []
    write_json(run.path / "subjects.json", subjects)
    write_parquet(run.skipped_file("cases"), skipped)
    run.write_cases([*kept, *built])
    journal.changed = True
    journal.written.append("cases.jsonl")
    warn_of_unlike_queries(engine, built, built)
    if kept and built and "warning_for_new_cases" in run.info:
        warn(run.info["warning_for_new_cases"])
    if shortened := sum(case.words_cut > 0 for case in built):
        warn(f"{shortened} passages were too long for the model, and were cut around their key.")
    if opening := sum(case.spans.get("key", [(1, 1)])[0][0] == 0 for case in built):
        warn(
            f"in {opening} cases the key opens the prompt. Without a BOS token, heads park their "
            "attention there, which inflates the key's flows and knockouts. Put a word before it."
        )
    others = [name.replace("_", "-") for name in behind if name != journal.name]
    if others and not engine.options.caller.in_all:
        warn(f"these steps have not measured the new cases yet: {', '.join(others)}.")


def subjects_of(cases: list[Case]) -> dict[str, list[str]]:
    subjects: dict[str, list[str]] = {}
    for case in cases:
        subjects.setdefault(case.dataset, []).extend(filter(None, [case.subject]))
    return subjects


def use_cases_file(engine: Engine, journal: Journal) -> Engine:
    """What an analysis does with --cases."""
    file, stored = engine.options.cases, engine.run.path / "cases.jsonl"
    is_stored = file and stored.exists() and file.exists() and file.samefile(stored)
    if file is None or (engine.run.info and is_stored):
        return engine
    serves = engine.kept.get("serves_prompts", True) or engine.options.overwrite
    by_id = read_cases(file, Columns(engine.options.columns), serves, engine.options.reads_log)
    if is_stored:
        raise UserError(f"{file} is where the run keeps its own cases. Use another --run folder.")
    for cases in by_id.values():
        cases[0].origin = digest([replace(case, columns={}).as_row() for case in cases])
    closed = [cases[0] for cases in by_id.values()]
    columns = {case.key: case.columns for cases in by_id.values() for case in cases}

    def passages(answered: dict[str, Case], _: Answering) -> list[Case]:
        return [case for name in answered for case in by_id[name][1:]]

    supply = Supply(closed, passages, subjects_of(closed), columns=lambda c: columns.get(c.key, {}))
    for case in closed:
        supply.questions.setdefault(case.dataset, []).append(case.question)
    engine = update_cases(engine, journal, supply)
    skipped, _ = engine.run.skips("cases")
    journal.skipped.update((row.condition, row.reason) for row in skipped.itertuples())
    return engine
