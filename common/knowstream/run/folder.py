"""The run folder: run.json, the cases, and where everything else lies."""

from __future__ import annotations

import gc
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import click
import pandas as pd
from filelock import FileLock, Timeout

from knowstream.cases.case import KEY_COLUMNS, Case
from knowstream.errors import UserError, warn
from knowstream.files.chunk_files import read_chunks
from knowstream.files.chunks import Chunks
from knowstream.files.storage import read_parquet, stamp, write_file, write_json
from knowstream.model.identity import Identity, label_of
from knowstream.run.ledger import OF_CASES, Ledger
from knowstream.run.migrate import FORMAT, migrate, upgraded_info, upgraded_rows
from knowstream.run.reads import Watched, note_column, unwatched
from knowstream.run.record import Scopes, cause

REQUIRED = ("model", "commit", "precision", "template", "chat", "max_new_tokens", "seed", "layers")
COMMITTED = "incoming"  # in .state: a whole new run that is taking this one's place
UNTRAINED, ROBUSTNESS = "untrained", "robustness"  # folders of runs that are made from this one


class Run:
    is_dry = False  # true only of a `dry_run.DryRun`

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.label = self.path.resolve().name  # for files that are shared, which hold no path
        self.state = self.path / ".state"  # locks, unmerged parts, skips, ids of remote jobs
        self.replaced = self.state / "replaced"  # results that are out of date
        if self.path.is_file():
            raise UserError(f"{self.path} is a file. Give --run a folder.")
        self.lock = FileLock(self.state / "run.lock")
        self.ledger = Ledger(self)
        self.cases_stamp: list[int] | None = None  # of cases.jsonl, when it was read
        self.warned: set[str] = set()  # the tables whose outdated rows the user was told of
        self.info = self.read_info()
        if (self.state / COMMITTED).exists():
            with self.lock:
                self.complete_replacement()

    @property
    def model(self) -> str:
        """The model's name, as results are labelled with it."""
        name = label_of(self.info["model"])
        return f"{name} (untrained)" if self.info.get("untrained") else name

    @property
    def identity(self) -> Identity:
        return Identity.stated_in(self.info)

    def reload(self) -> None:
        """Take in what other commands have written."""
        self.info = self.read_info()
        if self.cases_stamp != stamp(self.path / "cases.jsonl"):
            vars(self).pop("cases", None)

    def check(self) -> None:
        """For a command that only reads."""
        if not self.cases:
            raise UserError(f"{self.path} holds no run. Give a folder that a script has written.")

    def open_for_writing(self) -> None:
        """Before a command adds anything to the run."""
        if self.info.get("format", FORMAT) < FORMAT and self.cases and not self.is_dry:
            with self.editing():
                migrate(self)

    def read_info(self) -> dict[str, Any]:
        """run.json; empty for a folder that holds no run yet."""
        file = self.path / "run.json"
        if not file.exists():
            return {}
        try:
            info = json.loads(file.read_text(encoding="utf-8-sig"))
            newer = info["format"] > FORMAT
            if not newer and not info.keys() >= {*REQUIRED}:
                raise KeyError
            info = info if newer else upgraded_info(info)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(
                f"{file} is damaged, or is not knowstream's. Restore it, or use another --run."
            ) from None
        if newer:
            raise UserError(
                f"{self.path} has format {info['format']}, and this knowstream reads up to "
                f"{FORMAT}. Upgrade knowstream."
            )
        return info

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A short turn in which no other command writes, and the run is still the same one."""
        self.state.mkdir(parents=True, exist_ok=True)
        with self.lock:
            if (self.state / COMMITTED).exists() or (
                self.info and self.read_info().get("id") != self.info.get("id")
            ):
                raise UserError(
                    f"Another command has replaced the run in {self.path} meanwhile, so these "
                    "results are not added to it. Run this command again."
                )
            yield

    @contextmanager
    def editing(self) -> Iterator[dict[str, Any]]:
        """run.json as it is now, to change. Other commands wait their turn."""
        with self.locked():
            self.info = self.read_info()
            info, before = self.info, json.dumps(self.info)
            yield info
            if json.dumps(info) != before:
                write_json(self.path / "run.json", info)

    @contextmanager
    def awaited(self, name: str) -> Iterator[None]:
        """As `claimed`, but waits for the other command."""
        self.state.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.state / f"{name}.lock")
        try:
            lock.acquire(timeout=2)
        except Timeout:
            click.echo(f"Waiting for another command in {self.path} ({name}).", err=True)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def claimed(self, name: str) -> Iterator[None]:
        """Only one command at a time writes a table."""
        self.state.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.state / f"{name}.lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(
                f"Another command is writing {name} in {self.path}. Wait for it to end."
            ) from None
        try:
            yield
        finally:
            lock.release()

    @cached_property
    def cases(self) -> list[Case]:
        file = self.path / "cases.jsonl"
        if not self.info or not file.exists():
            return []
        self.cases_stamp = stamp(file)
        try:
            with file.open(encoding="utf-8-sig") as lines, without_garbage_collection():
                cases = watched([Case.from_row(json.loads(line)) for line in lines if line.strip()])
        except (ValueError, TypeError, AttributeError):
            raise UserError(
                f"{file} is damaged. Restore it, or delete it and build the cases with --overwrite."
            ) from None
        if len({case.key for case in cases}) < len(cases):
            raise UserError(f"{file} holds a case twice. Delete the repeated line.")
        return cases

    def write_cases(self, cases: list[Case]) -> None:
        lines = (json.dumps(case.as_row()) + "\n" for case in cases)
        write_file(self.path / "cases.jsonl", "".join(lines))
        self.cases = watched(cases)
        self.cases_stamp = stamp(self.path / "cases.jsonl")

    def name_of(self, file: Path) -> str:
        """A file's path within the folder, or else its absolute one."""
        file, folder = file.resolve(), self.path.resolve()
        return file.relative_to(folder).as_posix() if file.is_relative_to(folder) else str(file)

    def subjects(self) -> dict[str, list[str]]:
        """The subjects of each whole data set, in the run's sample or not."""
        try:
            return dict(json.loads((self.path / "subjects.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            raise UserError(
                f"{self.path / 'subjects.json'} is missing or damaged. Restore it, or build the "
                "cases in a new --run folder."
            ) from None

    def table(self, name: str, unused: Scopes | None = None) -> pd.DataFrame:
        """A table's rows that are not out of date, or else those that are not `unused`. It is
        empty if no step has written it."""
        file = self.path / f"{name}.parquet"
        if not file.exists() or not self.ledger.is_current(file.name):
            return pd.DataFrame(columns=KEY_COLUMNS)
        unused = self.outdated(name) if unused is None else unused
        return unused.removed_from(upgraded_rows(read_parquet(file)[0], name))

    def chunks(self, name: str, columns: list[str] | None = None) -> Chunks:
        """The same table, or some of its columns, a few questions at a time."""
        unused = self.outdated(name)
        if unused and columns:
            return self.stored(name).map(lambda rows: unused.removed_from(rows).filter(columns))
        return self.stored(name, columns).map(unused.removed_from)

    def stored(self, name: str, columns: list[str] | None = None) -> Chunks:
        """All rows in a table's file, whatever they were made from."""
        file = self.path / f"{name}.parquet"

        def read() -> Iterator[pd.DataFrame]:
            if file.exists():
                for rows in read_chunks(file, columns):
                    yield upgraded_rows(rows, name)

        return Chunks(read)

    def outdated(self, name: str) -> Scopes:
        """The rows of a table that must not be used."""
        changed = self.ledger.outdated(name)
        if name not in self.warned and any(source.kind in OF_CASES for source in changed):
            self.warned.add(name)
            warn(
                f"{self.path / name}.parquet {cause(changed)}, so those rows are not used. Undo "
                "that change, or run the table's step with --overwrite."
            )
        return Scopes(changed)

    def skipped_file(self, name: str) -> Path:
        return self.state / "skipped" / f"{name}.parquet"

    def skips(self, name: str) -> tuple[pd.DataFrame, dict[str, Any]]:
        """Why cases have no row in a table, and what the file says about itself."""
        if (file := self.skipped_file(name)).exists():
            try:
                return read_parquet(file)
            except UserError:
                warn(f"{file} is damaged, so the reasons for earlier skips are lost.")
                self.discard_skips(name)
        return pd.DataFrame(columns=[*KEY_COLUMNS, "reason"]), {}

    def discard_skips(self, name: str) -> None:
        self.skipped_file(name).unlink(missing_ok=True)

    def table_files(self) -> list[str]:
        """The files that the steps have measured."""
        steps = self.info.get("steps", {}).values()
        return sorted({name for step in steps for name in step.get("tables", [])})

    def replace_with(self, staged: Path) -> None:
        """Put a whole new run, which was built under .state/next, in this one's place. One rename
        commits to it. The moves that follow can be repeated, so after a kill whoever opens the
        folder next completes them."""
        with self.locked():
            staged.rename(self.state / COMMITTED)
            self.complete_replacement()

    def complete_replacement(self) -> None:
        """The caller holds the run's lock."""
        incoming = self.state / COMMITTED
        if (incoming / "run.json").exists():
            if not (incoming / ".cleared").exists():
                self.info = self.read_info()
                self.discard_results()
                for name in ("parts", "next", "skipped", "replaced"):
                    shutil.rmtree(self.state / name, ignore_errors=True)
                (incoming / ".cleared").touch()
            files = [f for f in incoming.rglob("*") if f.is_file() and f.name != ".cleared"]
            for file in sorted(files, key=lambda file: file == incoming / "run.json"):
                if file.suffix not in (".lock", ".part"):
                    place = self.path / file.relative_to(incoming)
                    place.parent.mkdir(parents=True, exist_ok=True)
                    file.replace(place)
        shutil.rmtree(incoming, ignore_errors=True)
        self.reload()

    def discard_results(self) -> None:
        """Delete what the steps made from the cases, and nothing else in the folder."""
        for step in self.info.get("steps", {}).values():
            for name in [*step.get("tables", []), *step.get("outputs", {})]:
                self.discard(name)
        for group in self.info.get("made_from", []):
            for name in group["files"]:
                self.discard(name)
        for name in self.info.get("derived", []):
            self.discard(name)

    def reserve(self, name: str) -> Path:
        """A file or folder for what is made from the cases outside a step, and goes with them."""
        if name not in self.info.get("derived", []):
            with self.editing() as info:
                if name not in info.get("derived", []) and (self.path / name).exists():
                    raise UserError(f"{self.path / name} is in the way. Move it elsewhere.")
                info["derived"] = sorted({*info.get("derived", []), name})
        return self.path / name

    def set_aside(self, name: str) -> bool:
        """Move a file of the folder to `replaced`. Returns whether there was one."""
        file = self.path / name
        if not file.is_file() or not file.resolve().is_relative_to(self.path.resolve()):
            return False
        (self.replaced / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file, self.replaced / name)
        return True

    def discard(self, name: str) -> None:
        file = self.path / name
        if self.path.resolve() in file.resolve().parents:
            if name in self.info.get("derived", []) and file.is_dir() and not file.is_symlink():
                shutil.rmtree(file)
            file.unlink(missing_ok=True)


def side_by_side(folders: Iterable[Path]) -> list[Run]:
    """Each of these runs once, for reading. Folders of the same name are told apart by numbers."""
    runs = [Run(folder) for folder in {path.resolve(): path for path in folders}.values()]
    is_ambiguous = len({run.label for run in runs}) < len(runs)
    for number, run in enumerate(runs, 1):
        run.check()
        if is_ambiguous:
            run.label += f" ({number})"
    return runs


def watched(cases: list[Case]) -> list[Case]:
    for case in cases:
        case.columns = Watched(unwatched(case.columns), note_column)
    return cases


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """While a million objects are made, Python would spend most of its time searching them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
