"""What in a run folder is still made from the things that the folder has now.

This only reads, so it serves the report and `ks.Results` as it does a script.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from knowstream.cases.case import Case
from knowstream.files.storage import read_about, stamp
from knowstream.hashing import digest, file_hash
from knowstream.run import migrate
from knowstream.run import record as kinds
from knowstream.run.reads import EVERY, unwatched
from knowstream.run.record import ABSENT, UNPINNED, Record, Source, scope_of

OF_CASES = (kinds.MODEL, kinds.QUESTION, kinds.COLUMN)
INPUTS = (kinds.FILE, kinds.EDITION)
OUTDATED = "outdated"  # the hash of a file whose own sources have changed
EMPTY: tuple[Any, ...] = (None, "", [], {})


def fields_of(case: Case) -> dict[str, Any]:
    """Empty fields are left out, so that a new field of `Case` changes no hash."""
    return {name: v for name, v in vars(case).items() if name != "columns" and v not in EMPTY}


def export_hash(file: Path) -> str:
    """Of a JSON file, without the fields that name its model. Those are checked when it is read."""
    try:
        fields = json.loads(file.read_bytes())
        kept = {name: fields[name] for name in fields.keys() - {"model", "commit", "model_hash"}}
    except (ValueError, AttributeError):
        return file_hash(file)
    return digest(kept if "commit" in fields else fields)


class Ledger:
    def __init__(self, run: Any) -> None:
        """`run` is the `folder.Run` whose ledger this is."""
        self.run = run
        self.of_files: dict[tuple[str, Path], tuple[Any, Any]] = {}
        self.cases: list[Case] = []
        self.case_hashes: list[str] = []
        self.questions: dict[str, list[int]] = {}  # the places of each id's cases
        self.of_cases: dict[tuple[str, str | None], str] = {}  # hashes, by scope and column

    def remembered(self, what: str, files: list[Path], find: Callable[[], Any]) -> Any:
        """`find()`, as it was when one of these files was last written."""
        stamps = [stamp(file) for file in files]
        if self.of_files.get((what, files[0]), (None, None))[0] != stamps:
            self.of_files[what, files[0]] = stamps, find()
        return self.of_files[what, files[0]][1]

    def file_hash(self, file: Path) -> str:
        """Of a file's content, or of the names in a folder."""
        if file.is_dir():
            return digest(sorted(entry.name for entry in file.iterdir()))
        if not file.is_file():
            return ABSENT
        return str(self.remembered("hash", [file], lambda: file_hash(file)[:16]))

    def record(self, table: str) -> tuple[Record, bool]:
        """A table's record, and whether the stored skips belong to that table.

        The file of skips has the record too. That copy counts if it was written after the table's,
        or if another program has saved the table without one.
        """
        file, skips = self.run.path / f"{table}.parquet", self.run.skipped_file(table)

        def read() -> tuple[Record, bool]:
            of_table, of_skips = read_about(file), read_about(skips)
            has_record = "made_from" in of_table
            if "made_from" in of_skips and (
                not has_record or of_skips["table"] == digest(of_table)
            ):
                return Record.stated_in(of_skips), True
            if has_record:
                return Record.stated_in(of_table), False
            return migrate.old_record(self.run, table), True

        record, has_skips = self.remembered("record", [file, skips], read)
        return Record(set(record.sources), record.edition, list(record.begun)), has_skips

    def hash_cases(self) -> None:
        if self.cases is self.run.cases:
            return
        self.cases = self.run.cases
        self.case_hashes = []
        self.questions = {}
        self.of_cases = {}
        for place, case in enumerate(self.cases):
            self.case_hashes.append(digest(fields_of(case)))
            self.questions.setdefault(case.id, []).append(place)

    def holds(self, case: Case) -> bool:
        """Whether this is a case as cases.jsonl has it."""
        self.hash_cases()
        stored = (self.case_hashes[place] for place in self.questions.get(case.id, []))
        return digest(fields_of(case)) in stored

    def hash_of_cases(self, scope: str, column: str | None) -> str:
        """Of a question's cases or of the first few of the run; or of one of their columns."""
        self.hash_cases()
        if (scope, column) not in self.of_cases:
            named = json.loads(scope)
            first = range(len(self.cases))[: named.get("cases")]
            places = self.questions.get(named["id"], []) if "id" in named else first
            self.of_cases[scope, column] = digest([self.value(at, column) for at in places])
        return self.of_cases[scope, column]

    def value(self, place: int, column: str | None) -> Any:
        if column is None:
            return self.case_hashes[place]
        columns = unwatched(self.cases[place].columns)
        return columns if column == EVERY else columns.get(column, ABSENT)

    def now(self, source: Source, above: tuple[str, ...] = ()) -> str:
        """The hash that a source has now. `above` names the files that are made from it."""
        if source.kind == kinds.MODEL:
            return str(self.run.info["commit"])
        if source.kind == kinds.SCRIPT:
            return str(self.run.info.get("steps", {}).get(source.name, {}).get("code"))
        if source.kind in INPUTS:
            return self.input_hash(source, above)
        is_column = source.kind in (kinds.COLUMN, kinds.CASES_COLUMN)
        return self.hash_of_cases(source.scope, source.name if is_column else None)

    def input_hash(self, source: Source, above: tuple[str, ...]) -> str:
        """A file that is out of date makes everything out of date that is made from it. One that is
        merely missing does not: it may have been deleted to save room."""
        name, file = source.name, self.run.path / source.name
        if name not in above and not self.is_current(name, above):
            return OUTDATED
        if not file.is_file():
            return source.hash or ABSENT
        if file.suffix == ".json":
            return str(self.remembered("fields", [file], lambda: export_hash(file)))
        if file.suffix != ".parquet" or Path(name).is_absolute() or self.sources_of(name):
            return self.file_hash(file)
        record, _ = self.record(name.removesuffix(".parquet"))
        # A neuron file is replaced whole, so it has no editions.
        if source.kind == kinds.EDITION and "counted" not in read_about(file):
            return digest(record.edition, sorted(self.changed(record.of_kind(*OF_CASES))))
        inputs = () if name in above else INPUTS
        changed = self.changed(record.of_kind(*OF_CASES, *inputs), (*above, name))
        return digest(self.file_hash(file), sorted(changed + record.of_kind(kinds.DROPPED)))

    def source(self, kind: str, name: str = "", **scope: Any) -> Source:
        """A source with its present hash."""
        return self.pinned(Source(kind, name, UNPINNED, scope_of(scope)))

    def pinned(self, source: Source) -> Source:
        return source._replace(hash=self.now(source)) if source.hash == UNPINNED else source

    def changed(self, sources: Iterable[Source], above: tuple[str, ...] = ()) -> list[Source]:
        return [s for s in sources if s.hash != UNPINNED and s.hash != self.now(s, above)]

    def outdated(self, table: str) -> list[Source]:
        """The changed sources of a table's rows, as far as the folder alone can tell."""
        record, _ = self.record(table)
        return self.changed(record.of_kind(*OF_CASES, *INPUTS)) + record.of_kind(kinds.DROPPED)

    def sources_of(self, file: str) -> list[Source]:
        """What a derived file was made from. It is empty for any other file."""
        for group in self.run.info.get("made_from", []):
            if file in group["files"]:
                return [Source(*source) for source in group["sources"]]
        return []

    def is_current(self, file: str, above: tuple[str, ...] = ()) -> bool:
        """Whether a derived file, by its name in the folder, may be used."""
        return not self.changed(self.sources_of(file), (*above, file))

    def outdated_files(self) -> list[str]:
        groups = self.run.info.get("made_from", [])
        changed = [group for group in groups if not self.is_current(group["files"][0])]
        return [file for group in changed for file in group["files"]]
