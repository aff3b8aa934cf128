"""A corpus, copied once into a memory-mapped file beside its indexes."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import pyarrow as pa
from filelock import FileLock

from knowstream.cases.documents import find_documents, read_passages
from knowstream.cases.inputs import Input
from knowstream.cases.passages import Passage
from knowstream.cases.rows import Columns
from knowstream.cases.text import has_spaceless_text
from knowstream.errors import UserError, progress, warn
from knowstream.files import decoding
from knowstream.files.formats import read_text
from knowstream.hashing import digest

LAYOUT = 1  # the version of the index folder's format; raising it rebuilds all indexes
BATCH = 5000
SCHEMA = pa.schema([("title", pa.string()), ("text", pa.string())])


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "knowstream/index"


class Corpus:
    def __init__(self, given: str | Path, columns: Columns, indexes: Path | None) -> None:
        self.input, self.columns = Input(given), columns
        self.documents = find_documents(self.input)
        if self.documents:
            files = [Input(path) for path in self.documents]
            content = [(str(f.path.relative_to(self.input.path)), f.fingerprint()) for f in files]
        else:
            content = [("", self.input.fingerprint())]
        names = [columns.names.get(field) for field in ("text", "title")]
        # Text without spaces is cut by a rule of its own. Stored cases have this in their `origin`.
        is_spaceless = any(has_spaceless_text(read_text(path)) for path in self.documents)
        recut = ["spaceless"] if is_spaceless else []
        self.fingerprint = digest(LAYOUT, content, names, *self.encodings(), *recut)
        hosted = self.input.named or self.input.hosted
        where = self.input.given if hosted else str(Path(given).expanduser().resolve())
        self.home = (indexes or default_folder()) / f"{self.input.name}-{digest(where)[:8]}"

    def encodings(self) -> list[str]:
        """Those of the corpus's files, since the same bytes can be other text. The usual ones are
        left out, so that the cases of stored runs keep their `origin`."""
        if self.input.is_dataset:
            return []
        found = {decoding.encoding(path) for path in self.documents or [self.input.path]}
        return sorted(found - {"utf-8-sig", "utf-16", "cp1252"})

    def part(self, name: str, build: Callable[[Path], None]) -> Path:
        """A file or folder of the index. It is built once, and appears only when complete."""
        path = self.home / self.fingerprint / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name(f"{name}.lock")):
                if not path.exists():
                    build(scratch := path.with_name(f"{name}.part"))
                    scratch.replace(path)
        return path

    @cached_property
    def table(self) -> pa.Table:
        file = self.part("passages.arrow", self.store)
        for other in self.home.iterdir():  # earlier versions, now that this one is known to load
            if other.name != self.fingerprint and re.fullmatch(r"[0-9a-f]{16}", other.name):
                shutil.rmtree(other, ignore_errors=True)
        try:
            return pa.ipc.open_file(pa.memory_map(str(file))).read_all()
        except pa.ArrowException:
            raise self.damaged() from None

    def damaged(self) -> UserError:
        return UserError(f"The index in {self.home} is damaged. Delete that folder to rebuild it.")

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def __getitem__(self, index: int) -> Passage:
        return self.passages(index, 1)[0]

    def passages(self, start: int, count: int) -> list[Passage]:
        return [Passage(**row) for row in self.table.slice(start, count).to_pylist()]

    def store(self, file: Path) -> None:
        read = read_passages(self.input, self.documents, self.columns)
        passages = iter(progress(read, "reading the corpus", "passage"))
        kept = blank = 0
        with pa.ipc.new_file(str(file), SCHEMA) as writer:
            while batch := list(itertools.islice(passages, BATCH)):
                rows = [vars(passage) for passage in batch if passage]
                writer.write_table(pa.Table.from_pylist(rows, SCHEMA))
                kept, blank = kept + len(rows), blank + len(batch) - len(rows)
                if not self.documents:
                    self.columns.check("text", "title")
        if not kept:
            raise UserError(f"No passage in {self.input.given} has a text. Check the corpus.")
        if blank:
            warn(f"{self.input.given}: {blank} rows or files have no text, and are left out.")
