"""Rows from a JSON, JSONL, CSV or TSV file, gzipped or not. The content decides, not the suffix."""

from __future__ import annotations

import ast
import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from knowstream.data.text import tidy
from knowstream.errors import UserError

HEADER_WORDS = {"question", "prompt", "text", "contents"}
SPACE = re.compile(r"\s*")


class Row:
    """One record of a file. Field names ignore case, and a blank value counts as missing."""

    def __init__(self, fields: Any, where: str) -> None:
        self.where = where
        if not isinstance(fields, dict):
            raise self.error('expected an object with named fields, such as {"question": ...}')
        self.fields = {str(name).strip().lower(): value for name, value in fields.items()}

    def error(self, cause: str) -> UserError:
        return UserError(f"{self.where}: {cause}.")

    def get(self, *names: str) -> Any:
        for name in names:
            value = self.fields.get(name)
            blank = not value.strip() if isinstance(value, str) else value in (None, [])
            if not blank and value == value:  # pandas writes a missing value as NaN
                return value
        return None

    def text(self, *names: str) -> str | None:
        value = self.get(*names)
        return None if value is None else self.as_text(value, names[0]) or None

    def line(self, *names: str) -> str | None:
        text = self.text(*names)
        return text and " ".join(text.split())

    def texts(self, *names: str) -> list[str]:
        """A list of strings from a list, a single value, or a list written as a string."""
        value = self.get(*names)
        if isinstance(value, str) and re.fullmatch(r"\[(['\"\d].*)?\]", value.strip(), re.DOTALL):
            try:
                value = ast.literal_eval(value.strip())
            except (SyntaxError, ValueError):
                raise self.error(
                    f'`{names[0]}` looks like a broken list; write it as ["one", "two"]'
                ) from None
        values = value if isinstance(value, list) else [value]
        texts = (" ".join(self.as_text(v, names[0]).split()) for v in values if v is not None)
        return list(dict.fromkeys(text for text in texts if text))

    def as_text(self, value: Any, name: str) -> str:
        if isinstance(value, dict | list | tuple):
            raise self.error(f"`{name}` must be text, not a {type(value).__name__}")
        whole = isinstance(value, float) and value.is_integer()
        return tidy(str(int(value) if whole else value))


def read_rows(path: Path) -> list[Row]:
    text = read_text(path)
    found = json_rows(path, text) if text.lstrip()[:1] in "[{" else table_rows(path, text)
    rows = [Row(fields, f"{path}, {place}") for place, fields in found]
    if not rows:
        raise UserError(f"{path} has no rows. Give a file with at least one.")
    return rows


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data[:2] == b"\x1f\x8b":
            data = gzip.decompress(data)
        if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            return data.decode("utf-16")
    except FileNotFoundError:
        raise UserError(f"There is no file {path}. Check the path.") from None
    except IsADirectoryError:
        raise UserError(f"{path} is a folder. Give the path of a file in it.") from None
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UserError(f"Cannot read {path} ({error}). Check it, or fetch it again.") from None
    if b"\0" in data:
        raise UserError(f"{path} is not a text file. Save it as JSON, JSONL, CSV or TSV in UTF-8.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        pass
    mixed = re.search(r"[^\x00-\x7f\ufffd]", data.decode("utf-8", "replace"))
    if mixed or re.search(rb"[\x81\x8d\x8f\x90\x9d]", data):
        raise UserError(f"{path} is neither all UTF-8 nor all Windows-1252. Save it as UTF-8.")
    return data.decode("cp1252")


def json_rows(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """One list of objects, or objects one after another."""
    decoder, at, count = json.JSONDecoder(strict=False), 0, 0
    while (blank := SPACE.match(text, at)) and blank.end() < len(text):
        try:
            value, at = decoder.raw_decode(text, blank.end())
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON "
                f"({error.msg}). Mend it there."
            ) from None
        except RecursionError:
            raise UserError(f"{path} is nested too deeply. Give a flat list of rows.") from None
        for fields in value if isinstance(value, list) else [value]:
            count += 1
            yield f"row {count}", fields


def table_rows(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Rows under the first line that names a column we know. A title may stand above it."""
    csv.field_size_limit(2**30)
    lines = io.StringIO(text, newline="").readlines()
    for skipped, line in enumerate(lines[:20]):
        delimiter = max("\t;,", key=line.count)
        header = [
            name.strip().lower() for name in next(csv.reader([line], delimiter=delimiter), [])
        ]
        if not HEADER_WORDS.intersection(header):
            continue
        reader = csv.reader(lines[skipped + 1 :], delimiter=delimiter, strict=True)
        try:
            for cells in reader:
                place = f"line {skipped + 1 + reader.line_num}"
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error("more cells than the header has columns")
                if any(cell.strip() for cell in cells):
                    yield place, dict(zip(header, cells, strict=False))
        except csv.Error as error:
            raise UserError(
                f"{path}, line {skipped + 1 + reader.line_num}: {error}. Put double quotes around "
                f"a cell that holds {delimiter!r} or a quote, and double the quotes inside it."
            ) from None
        return
    raise UserError(
        f"{path} is not JSON, and has no header line with a `question`, `prompt` or `text` "
        "column. Add one; docs/data.md lists the formats."
    )
