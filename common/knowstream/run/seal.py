"""Notice a cases.jsonl that was edited or cut short after results were measured on it."""

from __future__ import annotations

import hashlib
import json
import shutil
from contextlib import suppress

from knowstream.cases.case import KEY_COLUMNS
from knowstream.errors import UserError, warn
from knowstream.files.chunk_files import joint_schema, read_chunks, write_chunks
from knowstream.files.storage import write_file
from knowstream.hashing import digest
from knowstream.run.folder import Run
from knowstream.run.migrate import FORMAT, migrate
from knowstream.run.parts import read_about

SEAL = "cases.json"  # in the run's .state: a hash of the file, of each case and of each column


def file_hash(run: Run) -> str:
    with (run.path / "cases.jsonl").open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def case_hashes(run: Run) -> dict[str, str]:
    """A hash of each case, by its key. The user's `columns` are left out, so may be edited."""
    with (run.path / "cases.jsonl").open(encoding="utf-8-sig") as lines:
        hashes = [digest({**json.loads(line), "columns": None}) for line in lines if line.strip()]
    return dict(zip((json.dumps(case.key) for case in run.cases), hashes, strict=True))


def column_hashes(run: Run) -> dict[str, str]:
    names = sorted({name for case in run.cases for name in case.columns})
    return {name: digest([case.columns.get(name) for case in run.cases]) for name in names}


def seal_cases(run: Run) -> None:
    if run.is_dry:
        return
    hashes = {"file": file_hash(run), "cases": case_hashes(run), "columns": column_hashes(run)}
    write_file(run.state / SEAL, json.dumps(hashes))


def altered_cases(run: Run) -> set[tuple[str, ...]]:
    """The keys of the cases that are edited or gone. If the seal is lost, only the tables can
    tell of cases that are gone."""
    if not run.cases or run.has_stand_ins:
        return set()
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        sealed = json.loads((run.state / SEAL).read_bytes())
        if sealed["file"] == file_hash(run):
            return set()
        now = case_hashes(run)
        ids = {json.loads(key)[0] for key in sealed["cases"]}
        keys = {tuple(json.loads(key)) for key, _ in now.items() ^ sealed["cases"].items()}
        return {key for key in keys if key[0] in ids}  # a wholly new question changes no result
    measured: set[tuple[str, ...]] = set()
    for file in (run.path / name for name in run.table_files() if name.endswith(".parquet")):
        with suppress(UserError, KeyError):
            for rows in run.chunks(file.stem, KEY_COLUMNS):
                distinct = rows[KEY_COLUMNS].drop_duplicates()
                measured.update(distinct.itertuples(index=False, name=None))
    return measured - {case.key for case in run.cases}


def check_cases(run: Run, overwrite: bool = False) -> None:
    """With `overwrite`, the file is taken as it is, and the altered questions lose their results.
    They do under every condition, since a measurement can read a case's twins."""
    if len({case.key for case in run.cases}) < len(run.cases):
        raise UserError(f"{run.path / 'cases.jsonl'} holds a case twice. Delete the repeated line.")
    if not altered_cases(run):
        return check_columns(run)
    with run.locked():
        run.reload()  # another command may have been adding cases
        if not (altered := altered_cases(run)):
            return
        count = f"{len(altered)} of its cases, such as {' '.join(min(altered)).strip()}"
        if not overwrite:
            raise UserError(
                f"{run.path / 'cases.jsonl'} was edited or cut short: {count}, are changed or "
                "gone. Restore it; or add --overwrite to 01 to build the cases again, or to an "
                "analysis to take the file as it is and drop their questions' results."
            )
        warn(f"cases.jsonl is taken as it is. {count}, and their twins lose all their results.")
        drop_results(run, {key[0] for key in altered})
        seal_cases(run)


def open_for_writing(run: Run, overwrite: bool) -> None:
    """Before a command adds anything to a run."""
    if run.is_dry and overwrite:  # the real command would take the cases as they are
        return
    check_cases(run, overwrite)
    if run.is_dry:
        return
    if run.info.get("format", FORMAT) < FORMAT:
        with run.editing() as info:
            migrate(run.path, info)
        for file in run.stamps:  # they hold the same rows, but some were written anew
            run.note(file)
    if run.cases and not (run.state / SEAL).exists():
        with run.locked():
            run.reload()
            seal_cases(run)


def check_run(run: Run) -> None:
    """Before a folder is only read: it has to hold a run, whose cases are as they were measured."""
    if not run.cases:
        raise UserError(f"{run.path} holds no run. Give a folder that a script has written.")
    check_cases(run)


def check_columns(run: Run) -> None:
    """If a column of the user's has new values, delete the summaries that --by has split."""
    changed = []
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        if (sealed := json.loads((run.state / SEAL).read_bytes()))["file"] != file_hash(run):
            with run.locked():
                run.reload()
                sealed, now = json.loads((run.state / SEAL).read_bytes()), column_hashes(run)
                changed = [n for n, then in sealed["columns"].items() if now.get(n) != then]
    if not changed or run.is_dry:
        return
    with run.editing() as info:
        for outputs in (step.get("outputs", {}) for step in info.get("steps", {}).values()):
            for name in [name for name in outputs if "_by_" in name]:
                run.discard(name)
                del outputs[name]
        seal_cases(run)
    warn(
        f"these columns have new values: {', '.join(changed)}. Summaries by a column are deleted, "
        "and --by draws them again. If your script reads one to measure, give it --overwrite."
    )


def drop_results(run: Run, ids: set[str]) -> None:
    with run.editing() as info:
        for name, step in info.get("steps", {}).items():
            step.update(stale="edited", behind=name != "build_passages")
    shutil.rmtree(run.state / "parts", ignore_errors=True)
    for file in [*map(run.path.joinpath, run.table_files()), *run.state.glob("skipped/*.parquet")]:
        try:
            kept = (rows[~rows["id"].isin(ids)] for rows in read_chunks(file))
            write_chunks(file, kept, joint_schema([file]), read_about(file))
        except (UserError, KeyError):  # it holds sums over the cases, which cannot be taken apart
            run.discard(str(file.resolve()))
