"""Rows from an .xlsx workbook, which openpyxl reads one row at a time."""

from __future__ import annotations

import itertools
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import openpyxl  # type: ignore[import-untyped]

from knowstream.data.cell_text import cell_text
from knowstream.data.delimited import TITLE_LINES, Cells, header_names, holds_data
from knowstream.data.opening import Record, check_expansion
from knowstream.errors import UserError, gist, warn

LAST_ROW = 1_048_576  # of a sheet, in Excel


def workbook_records(path: Path, file: BinaryIO, words: set[str]) -> Iterator[Record]:
    try:
        # zipfile never unpacks more than the sizes that an archive states.
        unpacked = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
        check_expansion(path, path.stat().st_size, unpacked, "save its sheet as CSV")
        with warnings.catch_warnings(action="ignore"):  # of styles and charts that it leaves out
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        sheet, header, above = choose_sheet(path, book, words)
        rows = sheet.iter_rows(min_row=above + 1, max_col=len(header))
        for number, row in enumerate(itertools.islice(rows, LAST_ROW), above + 1):
            if holds_data(cells := texts(row), header):
                yield f"row {number}", Cells(zip(header, cells, strict=True))
    except UserError:
        raise
    except Exception as error:  # the library raises many different types
        raise UserError(
            f"Cannot read {path} as an .xlsx workbook ({gist(error)}). Save it again as .xlsx or "
            "CSV. If it is a zip archive, unpack it."
        ) from None


def texts(row: tuple[Any, ...]) -> list[str]:
    return [cell_text(cell.value, cell.number_format) for cell in row]


def choose_sheet(path: Path, book: Any, words: set[str]) -> tuple[Any, list[str], int]:
    """The first visible sheet that has a header, that header, and its row number."""
    tables = []
    for sheet in book.worksheets:
        if sheet.sheet_state == "visible":
            sheet.reset_dimensions()  # some programs state too small a size
            tables += [(sheet, *header) for header in headers_of(path, sheet, words)[:1]]
    if not tables:
        raise UserError(
            f"No sheet of {path} has a header row with a column `{'` or `'.join(sorted(words))}`. "
            "Add one, or name yours with --columns."
        )
    if len(tables) > 1:
        warn(
            f"{path}: only the sheet {tables[0][0].title!r} is read. To read "
            f"{tables[1][0].title!r} or a later one, move it to the front."
        )
    return tables[0]


def headers_of(path: Path, sheet: Any, words: set[str]) -> list[tuple[list[str], int]]:
    """The rows that may be the header, best first. A single word may be a title."""
    headers = []
    for number, row in enumerate(itertools.islice(sheet.iter_rows(), TITLE_LINES + 1), 1):
        cells = [cell.strip() for cell in texts(row)]
        if len(names := header_names(cells, words, f"{path}, row {number}")) > 1:
            return [(cells, number)]
        headers += [(cells, number)] * len(names)
    return headers
