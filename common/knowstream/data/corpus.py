"""A corpus, copied once into a memory-mapped file beside its indexes."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import pyarrow as pa
from filelock import FileLock

from knowstream.data import decoding
from knowstream.data.files import read_text
from knowstream.data.inputs import Input
from knowstream.data.records import Passage, read_passage
from knowstream.data.rows import Columns
from knowstream.data.text import has_spaceless_text, pieces, tidy
from knowstream.errors import UserError, progress, warn
from knowstream.hashing import digest

LAYOUT = 1  # the version of the index folder's format; raising it rebuilds all indexes
PASSAGE_WORDS = 100
DOCUMENTS = (".txt", ".md", ".markdown")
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
        self.fingerprint = digest(LAYOUT, content, names, *self.declared_encoding(), *recut)
        hosted = self.input.named or self.input.hosted
        where = self.input.given if hosted else str(Path(given).expanduser().resolve())
        self.home = (indexes or default_folder()) / f"{self.input.name}-{digest(where)[:8]}"

    def declared_encoding(self) -> list[str]:
        """The value of --encoding, if it changes how a file of the corpus is read. Else empty."""
        declared = decoding.DECLARED.get()
        if not declared or self.input.is_dataset:
            return []
        files = self.documents or [self.input.path]
        with decoding.declaring(None):
            guesses = [*map(decoding.encoding, files)]
        return [] if guesses == [*map(decoding.encoding, files)] else [declared]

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
        passages, kept, blank = iter(progress(self.read(), "reading the corpus", "passage")), 0, 0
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

    def read(self) -> Iterator[Passage | None]:
        if not self.documents:
            yield from map(read_passage, self.input.rows(self.columns, "text", "contents"))
        for path in self.documents:
            passages: list[Passage | None] = [*cut_up(path)]
            yield from passages or [None]


def find_documents(place: Input) -> list[Path]:
    """The text and Markdown files of a folder, or one such file. Empty for a table of passages."""
    path = place.path
    if place.is_dataset:
        return []
    if not path.is_dir():
        prose = path.suffix.lower() in DOCUMENTS
        table = r"""\s*(\{\s*"|\[\s*\{|(\w+[\t,;])*(text|contents)([\t,;]\w+)*\r?\n)"""
        return [path] if prose and not re.match(table, read_text(path), re.IGNORECASE) else []
    files = sorted(
        file
        for file in path.rglob("*")
        if file.is_file() and not any(part[0] == "." for part in file.relative_to(path).parts)
    )
    documents = [file for file in files if file.suffix.lower() in DOCUMENTS]
    if not documents:
        raise UserError(f"{path} has no .txt or .md file. Give those, or one file of passages.")
    if others := [file.name for file in files if file.suffix.lower() not in DOCUMENTS]:
        warn(f"{path}: {len(others)} files are not .txt or .md and are left out, as {others[0]}.")
    return documents


def cut_up(path: Path) -> list[Passage]:
    """Passages of 100 words, as DPR's. Their title is the opening heading, or the file's name."""
    text, title = tidy(read_text(path)), tidy(path.stem.replace("_", " "))
    if path.suffix.lower() != ".txt":
        text = re.sub(r"\A---\n\w+:.*?\n---\n\s*", "", text, flags=re.DOTALL)  # front matter
        if heading := re.match(r"# (.+)", text):
            text, title = text[heading.end() :], heading[1]
        text = re.sub(r"(?m)^#{1,6} ", "", text)
    return [Passage(title, piece) for piece in pieces(text, PASSAGE_WORDS)]
