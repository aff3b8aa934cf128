"""Rows from an .xlsx workbook, with each cell as the text that a spreadsheet shows.

openpyxl gives a cell's value and its number format. The common formats are applied here.

Fractions and scientific numbers become plain numbers. A formula gives the result that was saved
with it, and is empty if a script has written the file. Hidden rows and columns are read too.
"""

from __future__ import annotations

import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Context, Decimal
from pathlib import Path
from typing import Any, BinaryIO

import openpyxl  # type: ignore[import-untyped]
from openpyxl.utils.escape import unescape  # type: ignore[import-untyped]

from knowstream.errors import UserError, gist, warn
from knowstream.files.decoding import Record, check_expansion
from knowstream.files.delimited import TITLE_LINES, Cells, checked_header, header_index, holds_data
from knowstream.files.typed_values import without_midnight

LAST_ROW = 1_048_576  # of a sheet, in Excel
# A format's parts: quoted text, an escaped character, padding, a code in brackets, a word, digits.
PART = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*\]|(?i:general|y+|m+|d+)|[#0?,]*\.?[#0?]+|.')
DIGITS = re.compile(r"([#0,]*)(?:\.(0*)(#*))?")
MONTHS = "January February March April May June July August September October November December"
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
HALF_UP = Context(prec=1000, rounding=ROUND_HALF_UP)  # how spreadsheets round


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
            cells = texts(row)
            if holds_data(cells, header):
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
        if sheet.sheet_state != "visible":
            continue
        sheet.reset_dimensions()  # some programs state too small a size
        top = [texts(row) for row in itertools.islice(sheet.iter_rows(), TITLE_LINES + 1)]
        index = header_index(top, words)
        if index is not None:
            tables.append((sheet, top[: index + 1]))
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
    sheet, top = tables[0]
    return sheet, checked_header(top[-1], top[:-1], f"{path}, row {len(top)}"), len(top)


def cell_text(value: Any, number_format: str | None) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return str(unescape(value))  # Excel stores a carriage return as _x000D_
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return number_text(value, number_format or "General")
    if isinstance(value, datetime.date):
        return date_text(value, number_format or "")
    return time_text(value, (number_format or "").lower())


def literal(part: str) -> str:
    """What a part of a format prints, if it is no placeholder."""
    if currency := re.match(r"\[\$([^]-]*)", part):
        return currency[1]
    return "" if part[0] in "[_*" else part.strip('"').removeprefix("\\")


def number_text(value: float, number_format: str) -> str:
    """Decimals, thousands, leading zeros, percent and units. Other formats give the bare number."""
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel shows 15 digits
    parts = PART.findall(number_format.split(";")[0])
    places = [at for at, part in enumerate(parts) if re.fullmatch(r"[#0?,.]*[#0?]", part)]
    digits = DIGITS.fullmatch(parts[places[0]]) if len(places) == 1 else None
    if not digits or "," in parts or not number.is_finite() or re.search(r"\[[<>=]", number_format):
        return f"{number:f}"
    whole, fixed, optional = digits.groups("")
    size = abs(number) * 100 if "%" in parts else abs(number)
    rounded = HALF_UP.quantize(size, Decimal(10) ** -len(fixed + optional))
    before, _, after = format(rounded, ",f" if "," in whole else "f").partition(".")
    after = after.rstrip("0").ljust(len(fixed), "0")
    shown = [literal(part) for part in parts]
    shown[places[0]] = before.zfill(whole.count("0")) + (f".{after}" if after else "")
    sign = "-" if number < 0 and rounded != 0 else ""
    return sign + "".join(shown).strip()


def date_text(value: datetime.date, number_format: str) -> str:
    """As shown if the format names the month or has no day. Otherwise as 1989-11-09, since the
    order of day and month on screen can depend on the reader's country."""
    parts = PART.findall(number_format.split(";")[0])
    codes = {part.lower() for part in parts}
    has_day = codes & {"d", "dd"}
    names_month = codes & {"mmm", "mmmm"}
    if not parts or codes & {"h", "s"} or (has_day and not names_month):
        return str(without_midnight(value))
    month = MONTHS.split()[value.month - 1]
    weekday = DAYS.split()[value.weekday()]
    fields = {"yyyy": f"{value.year}", "yy": f"{value.year % 100:02}"}
    fields |= {"mmmm": month, "mmm": month[:3], "mm": f"{value.month:02}", "m": f"{value.month}"}
    fields |= {"dddd": weekday, "ddd": weekday[:3], "dd": f"{value.day:02}", "d": f"{value.day}"}
    return "".join(fields.get(part.lower()) or literal(part) for part in parts)


def time_text(value: datetime.time | datetime.timedelta, number_format: str) -> str:
    """A time of day, or a duration."""
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    minutes, seconds = divmod(value.total_seconds(), 60)
    hours, minutes = divmod(int(minutes), 60)
    half = ""
    if "am/pm" in number_format:
        half = " AM" if hours < 12 else " PM"
        hours = hours % 12 or 12
    fields = [f"{hours:02}" if "hh" in number_format else f"{hours}", f"{minutes:02}"]
    if "h" not in number_format and not hours:
        fields = [f"{minutes:02}" if "mm" in number_format else f"{minutes}"]
    if "ss" in number_format:
        decimals = number_format.partition("ss.")[2].count("0")
        fields.append(
            f"{seconds:0{3 + decimals}.{decimals}f}" if decimals else f"{int(seconds):02}"
        )
    return ":".join(fields) + half
