"""The text that a spreadsheet shows for a cell's value and number format.

openpyxl gives both and applies neither, so the common formats are applied here.
"""

from __future__ import annotations

import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

from openpyxl.utils.escape import unescape  # type: ignore[import-untyped]

from knowstream.data.typed_values import without_midnight

# A format's parts: quoted text, an escaped character, padding, a code in brackets, a word, digits.
PART = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*\]|(?i:general|y+|m+|d+)|[#0?,]*\.?[#0?]+|.')
DIGITS = re.compile(r"([#0,]*)(?:\.(0*)(#*))?")
MONTHS = "January February March April May June July August September October November December"
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
HALF_UP = Context(prec=1000, rounding=ROUND_HALF_UP)  # how spreadsheets round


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
    size = abs(number) * (100 if "%" in parts else 1)
    rounded = HALF_UP.quantize(size, Decimal(10) ** -len(fixed + optional))
    before, _, after = format(rounded, ",f" if "," in whole else "f").partition(".")
    after = after.rstrip("0").ljust(len(fixed), "0")
    texts = [literal(part) for part in parts]
    texts[places[0]] = before.zfill(whole.count("0")) + (f".{after}" if after else "")
    return "-" * (number < 0 and rounded != 0) + "".join(texts).strip()


def date_text(value: datetime.date, number_format: str) -> str:
    """As shown if the format names the month or has no day. Otherwise as 1989-11-09, since the
    order of day and month on screen can depend on the reader's country."""
    parts = PART.findall(number_format.split(";")[0])
    codes = {part.lower() for part in parts}
    has_day, names_month = codes & {"d", "dd"}, codes & {"mmm", "mmmm"}
    if not parts or codes & {"h", "s"} or (has_day and not names_month):
        return str(without_midnight(value))
    month, weekday = MONTHS.split()[value.month - 1], DAYS.split()[value.weekday()]
    fields = {"yyyy": f"{value.year}", "yy": f"{value.year % 100:02}"}
    fields |= {"mmmm": month, "mmm": month[:3], "mm": f"{value.month:02}", "m": f"{value.month}"}
    fields |= {"dddd": weekday, "ddd": weekday[:3], "dd": f"{value.day:02}", "d": f"{value.day}"}
    return "".join(fields.get(part.lower()) or literal(part) for part in parts)


def time_text(value: datetime.time | datetime.timedelta, number_format: str) -> str:
    """A time of day, or a duration."""
    if isinstance(value, datetime.time):
        clock = value.hour, value.minute, value.second + value.microsecond / 1e6
        value = datetime.timedelta(hours=clock[0], minutes=clock[1], seconds=clock[2])
    minutes, seconds = divmod(value.total_seconds(), 60)
    hours, minutes = divmod(int(minutes), 60)
    half = ""
    if "am/pm" in number_format:
        hours, half = hours % 12 or 12, " AM" if hours < 12 else " PM"
    fields = [f"{hours:02}" if "hh" in number_format else f"{hours}", f"{minutes:02}"]
    if "h" not in number_format and not hours:
        fields = [f"{minutes:02}" if "mm" in number_format else f"{minutes}"]
    if "ss" in number_format:
        decimals = number_format.partition("ss.")[2].count("0")
        fields.append(
            f"{seconds:0{3 + decimals}.{decimals}f}" if decimals else f"{int(seconds):02}"
        )
    return ":".join(fields) + half
