"""Rows from a CSV or TSV file, and the rule that finds a table's header.

Python's `csv` splits the cells. DuckDB's reader would drop rows without a word: those after a quote
that never closes, those that start with #, and those that it takes for titles.

In CSV quoting, one stray quote can swallow the rows after it. So a CSV line with invalid quotes is
an error, as is a cell whose further lines all look like rows. In a TSV file, such lines are read as
they are written, with a warning. Up to 20 title lines may stand above the header.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from knowstream.errors import UserError, warn
from knowstream.files.decoding import LONGEST_ROW, Record, lines

TITLE_LINES = 20  # how many lines may stand above a header
DPR_LINE = re.compile(r"""[^\t]+\t"?\[.*\]"?\s*""")  # a question and its answers, with no header
# Commas that part no cells, as in "Oslo, Norway" and "1,000 men".
IN_PROSE = re.compile(r"[,;] |\b\d{1,3}(,\d{3})+\b(?![,\r\n])")


class Cells(dict[str, str]):
    """A row of a CSV, TSV or .xlsx file, where numbers and truth values are text too."""


def names_in(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells if cell.strip()]


def header_index(rows: Iterable[list[str]], words: set[str]) -> int | None:
    """The first row that names one of `words`. A row of one word comes last: it may be a title."""
    single = None
    for index, names in enumerate(map(names_in, rows)):
        if words.intersection(names) and len(names) > 1:
            return index
        if words.intersection(names) and single is None:
            single = index
    return single


def checked_header(cells: list[str], above: list[list[str]], where: str) -> list[str]:
    names = names_in(cells)
    if len(set(names)) < len(names):
        raise UserError(f"{where}: two columns have one name. Rename one.")
    if any(map(names_in, above)):
        warn(f"{where}: the table starts here, and what stands above it is left out.")
    return [cell.strip() for cell in cells]


def holds_data(cells: list[str], header: list[str]) -> bool:
    """False for an empty row, and for the header where files were joined."""
    if not any(cell.strip() for cell in cells):
        return False
    return [cell.strip().lower() for cell in cells] != [name.lower() for name in header]


def table_records(path: Path, text: TextIO, words: set[str]) -> Iterator[Record]:
    csv.field_size_limit(LONGEST_ROW)
    body = lines(path, text)
    top = list(itertools.islice(body, TITLE_LINES + 1))
    header, delimiter, above = layout(path, top, words)
    body = itertools.chain(top[above:], body)
    is_short = False
    for line, cells in split_rows(path, body, above + 1, delimiter, len(header)):
        if any(cell.strip() for cell in cells[len(header) :]):
            cause = "more cells than the header has columns"
            yield f"line {line}", bad_row(path, line, delimiter, cause)
        elif holds_data(cells, header):
            if not is_short and any(header[len(cells) :]):
                warn(f"{path}, line {line}: too few cells; the last columns count as empty.")
                is_short = True
            yield f"line {line}", Cells(zip(header, cells, strict=False))


def layout(path: Path, top: list[str], words: set[str]) -> tuple[list[str], str, int]:
    """The column names, the delimiter, and the number of lines above the first row."""
    delimiters = [max("\t;,", key=line.count) for line in top]
    rows = [next(csv.reader([line], delimiter=d)) for line, d in zip(top, delimiters, strict=True)]
    index = header_index(rows, words)
    for at, line in enumerate(top[:index]):
        if re.match(r'\s*(\[\s*)?\{\s*("|$)', line):
            raise UserError(f"{path}: JSON starts in line {at + 1}. Delete what stands above it.")
        if DPR_LINE.fullmatch(line):
            header = checked_header(["question", "answers"], rows[:at], f"{path}, line {at + 1}")
            return header, "\t", at
    if index is None:
        raise UserError(
            f"{path} is not JSON, and has no header line with a column "
            f"`{'` or `'.join(sorted(words))}`. Add one, or name yours with --columns."
        )
    header = checked_header(rows[index], rows[:index], f"{path}, line {index + 1}")
    return header, delimiters[index], index + 1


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
    most_lines = 1  # a cell over more lines than this is refused if they all look like rows

    def next_line() -> str:
        taken.append(returned.popleft() if returned else next(body))
        return taken[-1]

    def warn_once(message: str) -> None:
        if message not in warned:
            warned.add(message)
            warn(f"{path}, line {line}: {message}")

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(iter(next_line, None), delimiter=delimiter, strict=True), None)
            if len(taken) > most_lines and all_are_rows(taken, delimiter, width):
                raise csv.Error(
                    f"a quote swallows the rows up to line {line + len(taken) - 1}. If they really "
                    "are one cell, save the table as .xlsx or JSON Lines"
                )
        except csv.Error as error:
            cells = taken[0].rstrip("\r\n").split("\t")
            if delimiter != "\t" or width == 1 or len(cells) != width:
                raise bad_row(path, line, delimiter, str(error)) from None
            warn_once("a quote opens no quoted cell. Such lines are read as written.")
            returned.extendleft(reversed(taken[1:]))
            del taken[1:]
        if cells is None:
            return
        if len(taken) > 1 and some_may_be_rows(taken, cells, delimiter, width):
            warn_once(
                "a quoted cell runs over lines that look like rows. If they are rows, put that "
                "cell in double quotes and double the quote inside it. Check later cells too."
            )
        elif len(taken) > 1 and delimiter != "\t":
            most_lines = 2  # among many cells with a line break, a few look like rows by chance
        yield line, cells
        line += len(taken)


def is_like_a_row(line: str, delimiter: str, width: int) -> bool:
    if delimiter == "\t":  # a line that starts with a tab is indented text
        return line.count("\t") == width - 1 and line[0] != "\t"
    between_cells = IN_PROSE.sub("", line).count(delimiter)
    return between_cells >= width - 1 and 2 * between_cells > line.count(delimiter)


def all_are_rows(taken: list[str], delimiter: str, width: int) -> bool:
    filled = [line for line in taken if line.strip()]
    if width == 1 or filled[0].count(delimiter) < width - 1:
        return False
    if delimiter != "\t":
        del filled[0]  # the cell whose quote was never closed may hold commas
    return all(is_like_a_row(line, delimiter, width) for line in filled)


def some_may_be_rows(taken: list[str], cells: list[str], delimiter: str, width: int) -> bool:
    if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
        return True
    fitting = [
        line
        for line in taken
        if line.count(delimiter) == width - 1 or is_like_a_row(line, delimiter, width)
    ]
    return len(fitting) > 1


def bad_row(path: Path, line: int, delimiter: str, cause: str) -> UserError:
    return UserError(
        f"{path}, line {line}: {cause}. A cell that holds {delimiter!r} or a quote needs double "
        "quotes around it, and the quotes inside it are doubled."
    )
