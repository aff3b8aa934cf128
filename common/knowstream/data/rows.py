"""One record of any input, and its fields as text."""

from __future__ import annotations

import ast
import json
import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from knowstream.data.files import Cells
from knowstream.data.text import tidy
from knowstream.errors import UserError

# What --columns can map, and the column names that are recognised without it.
FIELDS = {
    "id": ("id", "_id", "question_id", "questionid", "known_id"),
    "question": ("question",),
    "answers": ("answers", "answer", "golden_answers", "ground_truth", "possible_answers"),
    "answer_type": ("answer_type",),
    "passages": ("passages", "passage", "ctxs", "ctx", "context", "contexts"),
    "subject": ("subject", "subj"),
    "prompt": ("prompt",),
    "attribute": ("attribute",),
    "relation": ("relation", "relation_id"),
    "template": ("template",),
    "key": ("key",),
    "condition": ("condition",),
    "spans": ("spans",),
    "text": ("text",),
    "title": ("title",),
}
STRUCTURE = re.compile(r"""\[\s*(\]$|[\[(]?\s*['"{])|\{\s*['"]|\(['"].*['"],.*\)$""")
STRING = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# A cell that is a number or a truth value. "007" is not: it would lose its zeros.
JSON_VALUE = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?(e[-+][0-9]+)?|true|false")
LONGEST_VALUE = 500  # characters of a text that is kept as a column


class Columns:
    """The user's names for fields: `question=q,answers=gold`."""

    def __init__(self, mapping: str | None = None) -> None:
        self.names: dict[str, str] = {}
        self.used: set[str] = set()
        for pair in mapping.split(",") if mapping else ():
            ours, _, theirs = (part.strip().lower() for part in pair.partition("="))
            field = next((field for field, names in FIELDS.items() if ours in names), None)
            if not field or not theirs:
                raise UserError(
                    f"--columns takes pairs such as question=q,answers=gold, not {pair!r}. On the "
                    f"left stands one of {', '.join(FIELDS)}."
                )
            self.names[field] = theirs

    def check(self, *fields: str) -> None:
        """Refuse a column name in --columns that no row had, since it is probably mistyped."""
        for field in fields:
            if field in self.names and field not in self.used:
                raise UserError(f"No row has a column `{self.names[field]}`. Correct --columns.")


class Row:
    """Field names ignore case, and a blank value counts as missing."""

    def __init__(self, fields: Any, where: str, columns: Columns | None = None) -> None:
        self.where, self.columns = where, columns or Columns()
        if not isinstance(fields, dict):
            raise self.error('expected an object with named fields, such as {"question": ...}')
        self.written = fields  # under the names as the user wrote them
        self.fields = {field_name(name): value for name, value in fields.items()}
        self.mapped = {
            field: name
            for field, theirs in self.columns.names.items()
            if (name := field_name(theirs)) in self.fields
        }
        self.columns.used.update(self.mapped)

    def error(self, cause: str) -> UserError:
        return UserError(f"{self.where}: {cause}.")

    def within(self, fields: Any) -> Row:
        return Row(fields, self.where, self.columns)

    def names(self, field: str) -> list[str]:
        """The columns of this row that hold a field."""
        if field in self.mapped:
            return [self.mapped[field]]
        usual = FIELDS.get(field, (field,))
        return [name for name in usual if name in self.fields and name not in self.mapped.values()]

    def get(self, field: str) -> Any:
        values = {
            name: self.fields[name] for name in self.names(field) if filled(self.fields[name])
        }
        if field == "passages" and len(values) > 1:
            raise self.rivals(field, [*values])
        return next(iter(values.values()), None)

    def rivals(self, field: str, names: list[str]) -> UserError:
        return self.error(
            f"both `{'` and `'.join(names)}` could be the {field}; choose one, as with --columns "
            f"{field}={names[-1]}"
        )

    def structure(self, field: str) -> Any:
        return self.parsed(self.get(field), field)

    def parsed(self, value: Any, field: str) -> Any:
        """A list or an object that a spreadsheet holds as text is read as one."""
        text = value.strip() if isinstance(value, str) else ""
        # A passage that opens with "[1]" is text, but answers that open with "[" are a list.
        if not (STRUCTURE.match(text) or (field == "answers" and text.startswith("["))):
            return value
        if re.fullmatch(rf"\[({STRING}\s*)+\]", text):  # as NumPy prints it, with no commas
            text = f"[{','.join(re.findall(STRING, text))}]"
        for parse in (json.loads, ast.literal_eval):
            with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
                return parse(text)
        raise self.error(
            f'`{field}` looks like a broken list; write it as ["one", "two"], or save the data as '
            "JSONL or Parquet"
        )

    def text(self, field: str) -> str | None:
        value = self.get(field)
        return None if value is None else self.as_text(value, field) or None

    def line(self, field: str) -> str | None:
        text = self.text(field)
        return text and " ".join(text.split())

    def as_text(self, value: Any, field: str) -> str:
        if isinstance(value, dict | list | tuple | set | bytes):
            hint = "; from pandas, save with orient='records'" * (field == "question")
            raise self.error(f"`{field}` must be text, not a {type(value).__name__}{hint}")
        whole = isinstance(value, float) and value.is_integer()
        return tidy(str(int(value) if whole else value))

    def further_columns(self, case_id: str, *skipped: str) -> dict[str, Any]:
        """The plain values of the columns that a case does not hold anyway, less the `skipped`
        fields. The row's id is added as `row_id`, unless it is exactly `case_id`."""
        skipped += ("question", "answers", "answer_aliases", "aliases", "subject")
        skipped += ("passages", "text", "contents")
        skipped += () if self.get("question") else ("prompt", "attribute")
        left_out = {"", *self.names("id")[:1], *(n for field in skipped for n in self.names(field))}
        values = {
            str(name): plain_value(value, isinstance(self.written, Cells))
            for name, value in self.written.items()
            if field_name(name) not in left_out
        }
        if (row_id := self.get("id")) not in (None, case_id):
            name = "row_id_" if "row_id" in values else "row_id"
            values[name] = row_id if isinstance(row_id, int | float) else str(row_id)
        return {name: value for name, value in values.items() if value is not None}


def field_name(column: Any) -> str:
    return "_".join(str(column).lower().split())


def plain_value(value: Any, is_cell: bool) -> str | float | None:
    """A short text, a number or a truth value. None for a gap, a list or a long text."""
    if is_cell and JSON_VALUE.fullmatch(cell := value.strip().lower()):
        value = json.loads(cell)
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, int | dict | list | tuple | bytes):
        return value if isinstance(value, int) else None
    text = tidy(str(value))  # a date becomes text here
    is_gap_or_list = is_cell and (text.lower() == "nan" or STRUCTURE.match(text))
    return text if 0 < len(text) <= LONGEST_VALUE and not is_gap_or_list else None


def shared_columns(first: dict[str, Any], *others: dict[str, Any]) -> dict[str, Any]:
    """The columns that have the same value in all of these rows."""
    return {name: v for name, v in first.items() if all(row.get(name) == v for row in others)}


def filled(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    return value is not None and value != [] and value == value  # pandas writes a gap as NaN
