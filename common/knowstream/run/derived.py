"""Files that are made from other files: summaries, figures, exports, dials and reports.

run.json lists them under `made_from`, in groups that have the same sources. A file whose sources
have changed is moved to `.state/replaced/`, and deleted there once it has been made again.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from knowstream.errors import warn
from knowstream.files.storage import read_csv, write_file
from knowstream.run import record as kinds
from knowstream.run.folder import Run
from knowstream.run.migrate import FORMAT
from knowstream.run.reads import Reads
from knowstream.run.record import Source


class Derived:
    """What one command has read, and the files that it writes from that."""

    def __init__(self, run: Run, reads: Reads | None = None) -> None:
        self.run = run
        self.reads = reads or Reads()  # the columns and files that the script reads by itself
        self.inputs: dict[tuple[str, str], Source] = {}
        self.written: dict[str, list[Source]] = {}

    def note(self, kind: str, file: Path) -> None:
        """Everything that is written from now on is made from this file too, as it is now."""
        name = self.run.name_of(file)
        if (kind, name) not in self.inputs:
            self.inputs[kind, name] = self.run.ledger.source(kind, name)

    def inputs_of_rows(self) -> list[Source]:
        """The sources of rows that are measured now. Those stay right if a table only grows."""
        names = {name for _, name in self.inputs}
        return [self.run.ledger.source(kinds.EDITION, name) for name in names]

    def renew(self, file: Path) -> None:
        """This command has written a file that it had read before."""
        for kind, name in list(self.inputs):
            if name == self.run.name_of(file):
                self.inputs[kind, name] = self.run.ledger.source(kind, name)

    def sources(self) -> list[Source]:
        ledger, count = self.run.ledger, len(self.run.cases)
        for file in map(Path, self.reads.files):
            name = self.run.name_of(file)
            if (
                not Path(name).is_absolute()
                and name not in ("run.json", "cases.jsonl")
                and file.is_file()
            ):
                self.note(kinds.FILE, file)
        columns = [ledger.source(kinds.CASES_COLUMN, c, cases=count) for c in self.reads.columns]
        return [ledger.source(kinds.CASES, cases=count), *columns, *self.inputs.values()]

    def write(self, files: Mapping[str, str | bytes], *further: Source) -> None:
        """Whenever a kill comes, no file lies in the folder under another one's record."""
        run = self.run
        sources = sorted(s for s in [*self.sources(), *further] if s.name not in files)
        contents = {n: c.encode() if isinstance(c, str) else c for n, c in files.items()}
        with run.locked():
            new = [name for name in contents if not holds(run.path / name, contents[name])]
            for name in new:
                run.set_aside(name)
            record(run, files, sources)
            for name in new:
                write_file(run.path / name, contents[name])
            for name in files:
                (run.replaced / name).unlink(missing_ok=True)
        for name in files:
            self.written[name] = sources
            self.renew(run.path / name)

    def close(self) -> None:
        """A command's own later work does not make its earlier files out of date."""
        for file in self.reads.files:  # `main` may have written a file that it had opened
            self.renew(Path(file))
        for name, sources in self.written.items():
            renewed = sorted(self.inputs.get(source[:2], source) for source in sources)
            if renewed != sources:
                record(self.run, [name], renewed)


def holds(file: Path, content: bytes) -> bool:
    return file.is_file() and file.read_bytes() == content


def record(run: Run, files: Iterable[str], sources: list[Source]) -> None:
    files = sorted(files)
    listed = [list(source) for source in sources]
    with run.editing() as info:
        groups = info.get("made_from", [])
        if any(group["sources"] == listed and {*files} <= {*group["files"]} for group in groups):
            return
        forget(info, files)
        groups = info["made_from"]
        same = next((group for group in groups if group["sources"] == listed), None)
        if same:
            same["files"] = sorted(same["files"] + files)
        else:
            groups.append({"files": files, "sources": listed})


def editions(run: Run) -> list[Source]:
    """The sources of what speaks of a whole run, as a report does. It says how many questions it
    has seen, so it stays right if rows are only added."""
    tables = [name for name in run.table_files() if not run.ledger.sources_of(name)]
    return [run.ledger.source(kinds.EDITION, name) for name in tables]


def record_snapshot(run: Run, files: Iterable[Path], sources: list[Source]) -> None:
    """For a command that otherwise only reads the run. It leaves an older folder as it is."""
    names = [name for name in map(run.name_of, files) if not Path(name).is_absolute()]
    if names and run.info["format"] == FORMAT:
        record(run, names, sources)


def add_reader(run: Run, file: str, step: str) -> None:
    """Count a step's summaries as made from a file, as it is before it is written again."""
    outputs = run.info.get("steps", {}).get(step, {}).get("outputs", {})
    source = run.ledger.source(kinds.FILE, file)
    for name in outputs:
        record(run, [name], sorted({*run.ledger.sources_of(name), source}))


def forget(info: dict[str, Any], files: Iterable[str]) -> None:
    groups = info.get("made_from", [])
    for group in groups:
        group["files"] = sorted(set(group["files"]) - set(files))
    info["made_from"] = [group for group in groups if group["files"]]


def sweep(run: Run) -> None:
    """Move every file aside that is out of date, so that no other program reads it either."""
    with run.locked():
        run.reload()
        moved = [name for name in run.ledger.outdated_files() if run.set_aside(name)]
    tell_of_moved(run, moved)


def tell_of_moved(run: Run, moved: list[str]) -> None:
    moved = [name for name in moved if "_skipped" not in name]  # A list of skips is no result.
    shown = [name for name in moved if not name.startswith("figures/")] or moved
    if shown:
        more = f" and {len(moved) - len(shown[:5])} more" if len(moved) > len(shown[:5]) else ""
        warn(
            f"these files are out of date, and were moved to {run.replaced}: {', '.join(shown[:5])}"
            f"{more}. The commands that wrote them make them again."
        )


def read_summary(run: Run, name: str, numbers: bool = True) -> pd.DataFrame:
    """A CSV file's rows, without those of unfinished experiments. Empty if it is out of date."""
    file = current(run, name)
    rows = read_csv(file, numbers) if file else pd.DataFrame()
    return rows[rows.unfinished == ""].drop(columns="unfinished") if "unfinished" in rows else rows


def current(run: Run, name: str) -> Path | None:
    """A file of the run folder, unless it is missing or out of date."""
    file = run.path / name
    return file if file.is_file() and run.ledger.is_current(name) else None
