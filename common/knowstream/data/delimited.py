"""Rows from a CSV or TSV file. Python's `csv` splits the cells."""

from __future__ import annotations

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from knowstream.data.opening import LONGEST_ROW, TOO_LONG, Record
from knowstream.errors import UserError, warn

TITLE_LINES = 20  # how many lines may stand above a header


class Cells(dict[str, str]):
    """A row of a CSV, TSV or .xlsx file, where numbers and truth values are text too."""


def table_records(path: Path, text: TextIO, header_words: set[str]) -> Iterator[Record]:
    csv.field_size_limit(LONGEST_ROW)
    header, delimiter, above = find_header(path, text, header_words)
    text.seek(0)
    body, is_short = itertools.islice(lines(path, text), above, None), False
    for line, cells in split_rows(path, body, above + 1, delimiter, len(header)):
        if any(cell.strip() for cell in cells[len(header) :]):
            cause = "more cells than the header has columns"
            yield f"line {line}", bad_row(path, line, delimiter, cause)
        elif holds_data(cells, header):
            if not is_short and any(header[len(cells) :]):
                warn(f"{path}, line {line}: too few cells; the last columns count as empty.")
                is_short = True
            yield f"line {line}", Cells(zip(header, cells, strict=False))


def holds_data(cells: list[str], header: list[str]) -> bool:
    """False for an empty row, and for the header where files were joined."""
    if not any(cell.strip() for cell in cells):
        return False
    return [cell.strip().lower() for cell in cells] != [name.lower() for name in header]


def split_rows(
    path: Path, body: Iterator[str], line: int, delimiter: str, width: int
) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line number and cells.

    A quote at the start of a cell makes the cell run on to the next quote, even across lines. Many
    TSV files have no such quoting, so their lines are taken as written where it does not fit.
    """
    taken: list[str] = []  # the lines of the current row
    returned: deque[str] = deque()  # lines that a stray quote had swallowed
    warned: set[str] = set()

    def next_line() -> str:
        taken.append(returned.popleft() if returned else next(body))
        return taken[-1]

    def warn_once(message: str) -> None:
        if message not in warned:
            warned.add(message)
            warn(f"{path}, line {line}: {message}")

    def is_whole_row(text: str) -> bool:
        return text.count(delimiter) == width - 1

    def may_be_row(text: str) -> bool:
        """A comma in prose has a space after it, and one between cells has none."""
        return (
            is_whole_row(text) or text.count(delimiter) - text.count(f"{delimiter} ") >= width - 1
        )

    is_tsv = delimiter == "\t" and width > 1
    while True:
        taken.clear()
        try:
            cells = next(csv.reader(iter(next_line, None), delimiter=delimiter, strict=True), None)
            has_stray_quote = (
                is_tsv
                and len(taken) > 1
                and all(is_whole_row(text) and text[0] != "\t" for text in taken if text.strip())
            )
        except csv.Error as error:
            if not (is_tsv and is_whole_row(taken[0])):
                raise bad_row(path, line, delimiter, str(error)) from None
            has_stray_quote = True
        if has_stray_quote:
            warn_once("a quote opens no quoted cell. Such lines are read as written.")
            returned.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = taken[0].rstrip("\r\n").split("\t")
        if cells is None:
            return
        if len(taken) > 1 and (
            sum(map(may_be_row, taken)) > 1 or (is_tsv and any(map(spans_rows, cells)))
        ):
            warn_once(
                "a quoted cell runs over lines that look like rows. If they are rows, put that "
                "cell in double quotes and double the quote inside it. Check later cells too."
            )
        yield line, cells
        line += len(taken)


def spans_rows(cell: str) -> bool:
    return "\t" in cell and "\n" in cell


def bad_row(path: Path, line: int, delimiter: str, cause: str) -> UserError:
    return UserError(
        f"{path}, line {line}: {cause}. Put double quotes around a cell that holds "
        f"{delimiter!r} or a quote, and double the quotes inside it."
    )


def lines(path: Path, text: TextIO) -> Iterator[str]:
    for count, line in enumerate(iter(lambda: text.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise UserError(f"{path}, line {count} {TOO_LONG}.")
        yield line


def header_names(cells: list[str], words: set[str], where: str) -> list[str]:
    """The names in a row that has one of `words`, and so may be the header. Else empty."""
    names = [cell.strip().lower() for cell in cells if cell.strip()]
    if not words.intersection(names):
        return []
    if len(set(names)) < len(names):
        raise UserError(f"{where}: two columns have one name. Rename one.")
    return names


def find_header(path: Path, text: TextIO, words: set[str]) -> tuple[list[str], str, int]:
    """The column names, the delimiter, and the number of lines above the first row.

    `csv.Sniffer` cannot do this: it looks only at the first line for a header, and it takes a table
    of nothing but text to have none.
    """
    headers = []
    for above, line in enumerate(itertools.islice(lines(path, text), TITLE_LINES + 1)):
        delimiter = max("\t;,", key=line.count)
        cells = next(csv.reader([line.rstrip("\r\n")], delimiter=delimiter), [])
        if names := header_names(cells, words, f"{path}, line {above + 1}"):
            headers.append(([name.strip() for name in cells], delimiter, above + 1))
            if len(names) > 1:  # a single word may be a title, such as "Question"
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
