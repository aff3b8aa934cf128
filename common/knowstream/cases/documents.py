"""The passages of a corpus: the rows of a table, or pieces of text and Markdown files."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from knowstream.cases.inputs import Input
from knowstream.cases.passages import Passage, read_passage
from knowstream.cases.rows import Columns
from knowstream.cases.text import pieces, tidy
from knowstream.errors import UserError, warn
from knowstream.files.formats import read_text

SAMPLE = Path(__file__).parent / "sample"  # the bundled passages, questions and facts
PASSAGE_WORDS = 100
DOCUMENTS = (".txt", ".md", ".markdown")


def read_passages(
    place: Input, documents: list[Path], columns: Columns
) -> Iterator[Passage | None]:
    """`documents` are those of `find_documents`. None stands for a row or a file without text."""
    if not documents:
        yield from map(read_passage, place.rows(columns, "text", "contents"))
    for path in documents:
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
