"""Records from JSON, JSONL, CSV, TSV and Parquet files, one at a time, in bounded memory.

The content decides the format, the compression and the encoding; the suffix does not.
"""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from knowstream.errors import UserError, warn

LONGEST_ROW = 16_000_000  # characters
DEEPEST_ROW = 20  # lists and objects inside each other
CHUNK = 1 << 18
TITLE_LINES = 20  # how many lines may stand above a header
TOO_LONG = f"is longer than {LONGEST_ROW:,} characters; split it, or close its quotes and brackets"
TOO_DEEP = f"is nested more than {DEEPEST_ROW} deep; give flatter rows"
# SQuAD and TriviaQA keep their rows in one object, under "data".
SCALAR = r'"\w+"\s*:\s*(?:"[^"]*"|[\w.]+)'
WRAPPER = re.compile(r'\{\s*(?:"version"\s*:\s*(?:"[^"]*"|[\d.]+)\s*,\s*)?"data"\s*:\s*\[', re.I)
WRAPPER_END = re.compile(rf"(?:,\s*{SCALAR}\s*)*\}}")
LIST_START, LIST_END, COMMA, SPACE = map(re.compile, (r"\[", r"\]", ",", r"\s*"))

Record = tuple[str, Any]  # where in the file it stands, and its fields


class Cells(dict[str, str]):
    """A row of a CSV or TSV file, where numbers and truth values are text too."""


def read_records(path: Path, header_words: set[str]) -> Iterator[Record]:
    """`header_words` are column names by which a table's header line is known."""
    with reading(path), open_bytes(path) as file:
        if file.read(4) == b"PAR1":
            file.seek(0)
            batches = pq.ParquetFile(file).iter_batches(256)
            rows = (fields for batch in batches for fields in batch.to_pylist())
            yield from ((f"row {count}", fields) for count, fields in enumerate(rows, 1))
            return
    with open_text(path) as text:
        start = text.read(CHUNK).lstrip()
        text.seek(0)
        if re.match(r'\[\s*([\[\]{"\d]|$)|\{', start):
            yield from JsonStream(path, text).records()
        elif start:
            yield from table_records(path, text, header_words)


def read_text(path: Path) -> str:
    with open_text(path) as text:
        return text.read()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"There is no file {path}. Check the path.") from None
    except IsADirectoryError:
        raise UserError(f"{path} is a folder. Give the path of a file in it.") from None
    except (OSError, EOFError, zlib.error, UnicodeError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {path} ({error}). Check it, or fetch it again.") from None


def open_bytes(path: Path) -> Any:
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise UserError(f"{path} is a pipe or a device, and is read twice. Save it as a file.")
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    with reading(path), io.TextIOWrapper(open_bytes(path), encoding(path), newline="") as text:
        yield text


def encoding(path: Path) -> str:
    decoder, invalid, beyond_ascii = codecs.getincrementaldecoder("utf-8")("surrogateescape"), 0, 0
    with open_bytes(path) as file:
        first = file.read(CHUNK)
        if first[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            return "utf-16"
        if b"\0" in first:
            raise UserError(f"{path} is not a text file. Save it as JSONL, CSV or Parquet.")
        for chunk in itertools.chain([first], iter(lambda: file.read(CHUNK), b""), [b""]):
            if not (text := decoder.decode(chunk, final=not chunk)).isascii():
                invalid = invalid or bool(re.search(r"[\udc80-\udcff]", text))
                beyond_ascii = beyond_ascii or bool(re.search(r"[^\0-\x7f\udc80-\udcff]", text))
    if invalid and beyond_ascii:
        raise UserError(f"{path} is neither all UTF-8 nor all Windows-1252. Save it as UTF-8.")
    return "cp1252" if invalid else "utf-8-sig"


class JsonStream:
    """Reads JSON objects that follow each other or stand in lists, one in memory at a time."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self.file = path, file
        self.text, self.at = "", 0
        self.line, self.count = 1, 0  # the line where `text` starts, and the rows read
        self.decoder = json.JSONDecoder(strict=False)

    def records(self) -> Iterator[Record]:
        while self.ahead():
            wrapped = self.take(WRAPPER)
            if not (wrapped or self.take(LIST_START)):
                yield self.record()
                self.take(COMMA)
                continue
            while not self.take(LIST_END):
                yield self.record()
                if not self.take(COMMA) and not LIST_END.match(self.text, self.at):
                    raise self.invalid(self.at, "Expecting ',' or ']'")
            if wrapped and not self.take(WRAPPER_END):
                raise self.invalid(self.at, "Expecting the end of the object after its `data`")

    def more(self, size: int) -> bool:
        self.line += self.text.count("\n", 0, self.at)
        added = self.file.read(size)
        self.text, self.at = self.text[self.at :] + added, 0
        return bool(added)

    def ahead(self) -> bool:
        """Skip white space, and read on if little text is left. False at the end of the file."""
        while True:
            self.at = SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
            if len(self.text) - self.at > 1024 or not self.more(CHUNK):
                return self.at < len(self.text)

    def take(self, pattern: re.Pattern[str]) -> bool:
        self.ahead()
        match = pattern.match(self.text, self.at)
        self.at = match.end() if match else self.at
        return bool(match)

    def record(self) -> Record:
        self.count += 1
        place = f"row {self.count}"
        while True:
            try:
                fields, end = self.decoder.raw_decode(self.text, self.at)
                break
            except RecursionError:
                raise UserError(f"{self.path}, {place} {TOO_DEEP}.") from None
            except json.JSONDecodeError as error:
                fault, held = self.invalid(error.pos, error.msg), len(self.text) - self.at
                cut_off = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
                if cut_off and held > LONGEST_ROW:
                    raise UserError(f"{self.path}, {place} {TOO_LONG}.") from None
                if not (cut_off and self.more(min(max(held, CHUNK), LONGEST_ROW + 1 - held))):
                    raise fault from None
            except ValueError as error:  # a number of thousands of digits
                raise self.invalid(self.at, str(error).partition(":")[0]) from None
        if too_deep(fields):
            raise UserError(f"{self.path}, {place} {TOO_DEEP}.")
        self.at = end
        return place, fields

    def invalid(self, at: int, cause: str) -> UserError:
        line = self.line + self.text.count("\n", 0, at)
        return UserError(
            f"{self.path}, line {line} (row {self.count}): not valid JSON ({cause}). Mend it there."
        )


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST_ROW + 1):
        level = [v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)]
        if not level:
            return False
        level = [*itertools.chain.from_iterable(level)]
    return True


def table_records(path: Path, text: TextIO, header_words: set[str]) -> Iterator[Record]:
    csv.field_size_limit(LONGEST_ROW)
    header, delimiter, above = find_header(path, text, header_words)
    text.seek(0)
    reader = csv.reader(
        itertools.islice(lines(path, text), above, None), delimiter=delimiter, strict=True
    )
    line, short, lowered = above + 1, False, [name.lower() for name in header]
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error("more cells than the header has columns")
            repeats_header = [cell.strip().lower() for cell in cells] == lowered  # joined files
            if any(cell.strip() for cell in cells) and not repeats_header:
                if not short and any(header[len(cells) :]):
                    warn(f"{path}, line {line}: too few cells; the last columns count as empty.")
                    short = True
                yield f"line {line}", Cells(zip(header, cells, strict=False))
            line = above + 1 + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: {error}. Put double quotes around a cell that holds "
            f"{delimiter!r} or a quote, and double the quotes inside it."
        ) from None


def lines(path: Path, text: TextIO) -> Iterator[str]:
    for count, line in enumerate(iter(lambda: text.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise UserError(f"{path}, line {count} {TOO_LONG}.")
        yield line


def find_header(path: Path, text: TextIO, words: set[str]) -> tuple[list[str], str, int]:
    """The column names, the delimiter, and the number of lines above the first row."""
    headers = []
    for above, line in enumerate(itertools.islice(lines(path, text), TITLE_LINES + 1)):
        delimiter = max("\t;,", key=line.count)
        cells = next(csv.reader([line.rstrip("\r\n")], delimiter=delimiter), [])
        header = [name.strip() for name in cells]
        named = [name.lower() for name in header if name]
        if words.intersection(named):
            headers.append((header, delimiter, above + 1))
            if len(set(named)) < len(named):
                raise UserError(f"{path}, line {above + 1}: two columns have one name. Rename one.")
            if len(named) > 1:  # a single word may be a title, such as "Question"
                return headers[-1]
        elif not headers and re.match(r'\s*(\[\s*)?\{\s*("|$)', line):
            raise UserError(
                f"{path}: JSON starts in line {above + 1}. Delete what stands above it."
            )
        elif not headers and re.fullmatch(r"""[^\t]+\t"?\[.*\]"?\s*""", line):
            return ["question", "answers"], "\t", above  # DPR's question files have no header
    if headers:
        return headers[0]
    raise UserError(
        f"{path} is not JSON, and has no header line with a column "
        f"`{'` or `'.join(sorted(words))}`. Add one, or name yours with --columns."
    )
