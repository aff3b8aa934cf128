"""One record of any input, and its fields as text."""

from __future__ import annotations

import ast
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from knowstream.cases.layouts import layout_of
from knowstream.cases.text import tidy
from knowstream.errors import UserError, warn
from knowstream.files.delimited import Cells
from knowstream.files.json_rows import DEEPEST_ROW, field_name, too_deep

# What --columns can map, and the column names that are recognised without it.
FIELDS = {
    "id": ("id", "_id", "question_id", "questionid", "known_id"),
    "question": ("question",),
    "answers": ("answers", "answer", "golden_answers", "ground_truth", "possible_answers"),
    "answer_type": ("answer_type",),
    "passages": ("passages", "passage", "ctxs", "ctx", "context", "contexts"),
    "positives": ("positives",),
    "negatives": ("negatives",),
    "fake": ("fake",),
    "planted": ("planted",),
    "relevant": ("relevant", "is_relevant", "isgold", "is_gold", "is_selected"),
    "subject": ("subject", "subj"),
    "prompt": ("prompt",),
    "messages": ("messages",),
    "system": ("system",),
    "response": ("response",),
    "attribute": ("attribute",),
    "relation": ("relation", "relation_id"),
    "template": ("template",),
    "key": ("key",),
    "condition": ("condition",),
    "spans": ("spans",),
    "text": ("text", "passage_text", "page_content"),
    "title": ("title",),
}
OF_A_PASSAGE = ("text", "title", "relevant")
# Where a framework's document has its text, if not under one of the names above.
DOCUMENT_TEXT = ("node.text", "node.text_resource.text", "kwargs.page_content", "content")
MORE_PASSAGES = ("positives", "negatives", "fake")
MAY_BE_TEXT = ("answers", "planted", "passages", *MORE_PASSAGES)  # the other lists never are
# A table's header has one of these.
HEADER_WORDS = ["question", "prompt", "user_input", "query", "input", "messages", "conversations"]
HEADER_WORDS += ["request", "inputs"]
STRUCTURE = re.compile(r"""\[\s*(\]$|Document\(|[\[(]?\s*['"{])|\{\s*['"]|\(['"].*['"],.*\)$""")
STRING = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
PROSE = re.compile(r"\w \w|[^\0-\x7f]")  # two words, or a script that may have no spaces
# A cell that is a number or a truth value. "007" is not: it would lose its zeros.
JSON_VALUE = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?(e[-+][0-9]+)?|true|false")
LARGEST_EXACT = 2**53  # of the whole numbers that a float holds
MARKS = dict.fromkeys(("true", "yes", "y", "relevant", "positive"), True)
MARKS |= dict.fromkeys(("false", "no", "n", "irrelevant", "not relevant", "negative"), False)
LONGEST_VALUE = 500  # characters of a text that is kept as a column
PATIENCE = 1000  # a file that starts with this many odd rows is not read to its end


class OddRow(UserError):
    """A fault of one row. The rest of its file can still be read."""


class OddRows:
    """Counts the rows of a file that cannot be read, and so are left out."""

    def __init__(self) -> None:
        self.count = 0
        self.first: OddRow | None = None

    def add(self, error: OddRow, read: int) -> None:
        """`read` counts the file's rows so far, this one included."""
        self.count += 1
        self.first = self.first or error
        if self.count == read == PATIENCE:
            raise self.first

    def report(self, read: int) -> None:
        """A warning, or the first row's error if no row could be read."""
        if self.first and self.count == read:
            raise self.first
        if self.first:
            warn(
                f"{self.count} of {read} rows cannot be read, and are left out. The first is "
                f"{self.first.message}"
            )


class Columns:
    """The user's names for fields: `question=q,answers=labels.gold,passages=body:text`."""

    def __init__(self, mapping: str | None = None, counterfactual: bool = False) -> None:
        """In a `counterfactual` file, the passages are fakes and the answers are planted ones."""
        self.names: dict[str, str] = {}
        self.forms: dict[str, str] = {}  # "text" or "list", where the user says which a field is
        self.absent: set[str] = set()  # the fields that are given as "none"
        self.used: set[str] = set()
        self.warned: set[tuple[str, str]] = set()
        self.counterfactual = counterfactual
        if not mapping:
            return
        for pair in mapping.split(","):
            ours, _, theirs = (part.strip().lower() for part in pair.partition("="))
            field = next((field for field, names in FIELDS.items() if ours in names), None)
            if not field or not theirs:
                raise UserError(
                    f"--columns takes pairs such as question=q,answers=gold, not {pair!r}. On the "
                    f"left stands one of {', '.join(FIELDS)}."
                )
            if theirs.endswith((":text", ":list")):
                theirs, _, self.forms[field] = theirs.rpartition(":")
            if theirs == "none":
                self.absent.add(field)
            else:
                self.names[field] = theirs
        if counterfactual and "passages" in self.forms:
            self.forms.setdefault("fake", self.forms["passages"])

    def header_words(self) -> list[str]:
        """The column names by which the header of a table of questions or facts is known."""
        named = [self.names[field] for field in ("question", "response") if field in self.names]
        return [*HEADER_WORDS, *(path.split(".")[0] for path in named)]

    def check(self, *fields: str) -> None:
        """Refuse a column name in --columns that no row had, since it is probably mistyped."""
        for field in fields:
            if field in self.names and field not in self.used:
                raise UserError(f"No row has a column `{self.names[field]}`. Correct --columns.")


class Row:
    """Field names ignore case, and a blank value counts as missing."""

    def __init__(
        self, fields: Any, where: str, columns: Columns | None = None, is_entry: bool = False
    ) -> None:
        """An entry is an object inside a row, such as one of its passages."""
        self.where = where
        self.columns = columns or Columns()
        self.is_object = isinstance(fields, dict)
        self.has_cells = isinstance(fields, Cells)
        self.written = fields if self.is_object else {}  # under the names as the user wrote them
        self.fault = fields if isinstance(fields, UserError) else None  # of a broken line
        self.fields = {field_name(name): value for name, value in self.written.items()}
        self.mapped: dict[str, str] = {}  # for a field, its column
        self.parsed_cells: dict[str, Any] = {}
        self.plants_its_answers = False
        for field, path in self.columns.names.items():
            if (field in OF_A_PASSAGE or not is_entry) and self.map(field, field_name(path)):
                self.columns.used.add(field)
        if is_entry:
            for path in DOCUMENT_TEXT:
                if not self.names("text"):
                    self.map("text", path)
            return
        for field, path in layout_of(self.fields.keys()).items():
            if field not in self.columns.names:
                self.map(field, path)
        if self.columns.counterfactual and self.names("question"):
            self.plants_its_answers = not self.names("planted")
            if self.names("fake"):
                return
            for name in self.names("passages") or self.names("text"):
                self.mapped = {f: column for f, column in self.mapped.items() if column != name}
                self.mapped.setdefault("fake", name)

    def map(self, field: str, path: str) -> bool:
        """Take a field from a column, or from a dotted path into one. False if there is none."""
        if path not in self.fields:
            column, *steps = path.split(".")
            value = self.fields.get(column)
            if self.has_cells and value:
                value = self.parsed_cell(column)
            value = descend(value, steps)
            if value is None:
                return False
            self.fields[path] = value
        self.mapped[field] = path
        return True

    @property
    def is_stored_case(self) -> bool:
        """Whether it is a line of a run's cases.jsonl. A log may have a column `origin` too."""
        return "origin" in self.fields and "spans" in self.fields

    def parsed_cell(self, column: str) -> Any:
        """The value that a table's cell spells, or None. Many paths can lead into one cell."""
        if column not in self.parsed_cells:
            self.parsed_cells[column] = literal(self.fields[column])
        return self.parsed_cells[column]

    def error(self, cause: str) -> OddRow:
        if self.fault:
            return OddRow(self.fault.message)
        if not self.is_object:
            cause = 'expected an object with named fields, such as {"question": ...}'
        return OddRow(f"{self.where}: {cause}.")

    def refusal(self, cause: str) -> UserError:
        """For a fault that stops the file, because leaving out such rows would bias the rest."""
        return UserError(f"{self.where}: {cause}.")

    def warn_once(self, topic: str, message: str) -> None:
        """Only the first row of a file that raises a topic gets a warning."""
        file = self.where.rpartition(", ")[0]
        if (file, topic) not in self.columns.warned:
            self.columns.warned.add((file, topic))
            warn(f"{self.where}: {message}.")

    def within(self, fields: Any) -> Row:
        return Row(fields, self.where, self.columns)

    def entry(self, fields: Any) -> Row:
        return Row(fields, self.where, self.columns, is_entry=True)

    def paths(self) -> list[str]:
        """The names that --columns can take from this row."""
        return [*dotted_paths(self.written)]

    def names(self, field: str) -> list[str]:
        """The columns of this row that hold a field."""
        if field in self.columns.absent:
            return []
        if field in self.mapped:
            return [self.mapped[field]]
        usual = FIELDS.get(field, (field,))
        names = [name for name in usual if name in self.fields and name not in self.mapped.values()]
        if field in (*MORE_PASSAGES, "planted"):  # a column `fake` of yes and no is a plain label
            return [name for name in names if not is_label(self.fields[name], field)]
        return names

    def get(self, field: str) -> Any:
        values = {
            name: self.fields[name] for name in self.names(field) if filled(self.fields[name])
        }
        if field == "passages" and len(values) > 1:
            raise self.rivals(field, [*values])
        return next(iter(values.values()), None)

    def rivals(self, field: str, names: list[str]) -> UserError:
        return self.refusal(
            f"both `{'` and `'.join(names)}` could be the {field}; choose one, as with --columns "
            f"{field}={names[-1]}"
        )

    def structure(self, field: str) -> Any:
        value = self.get(field)
        name = next((name for name in self.names(field) if self.fields[name] is value), None)
        return self.column(name, field) if name and value is not None else None

    def column(self, name: str, field: str) -> Any:
        """A column's value. A string in JSON is text, but a table's cell may hold a list."""
        value = self.fields[name]
        form = self.columns.forms.get(field)
        if form == "text" or not looks_like_a_list(value, field):
            return value
        is_popqa = name == "possible_answers"  # a list as text, also in its copies on the Hub
        if form or is_popqa or field not in MAY_BE_TEXT or self.has_cells:
            return self.parsed(value, field, name)
        if isinstance(literal(value), list):
            self.warn_once(
                f"list in {name}",
                f"`{name}` is a text that looks like a list, and is kept whole. To read it as a "
                f"list, add --columns {field}={name}:list",
            )
        return value

    def parsed(self, value: Any, field: str, name: str | None = None) -> Any:
        """A list or an object that is written as text, in the column `name`, is read as one."""
        if not looks_like_a_list(value, field):
            return value
        if (structure := literal(value)) is not None:
            return structure
        fix = 'write it as ["one", "two"]'
        if field in MAY_BE_TEXT:
            fix += f"; if it is plain text, add --columns {field}={name or field}:text"
        raise self.error(
            f"`{field}` looks like a broken list, or is nested more than {DEEPEST_ROW} deep; {fix}"
        )

    def text(self, field: str) -> str | None:
        value = self.get(field)
        return None if value is None else self.as_text(value, field) or None

    def line(self, field: str) -> str | None:
        text = self.text(field)
        return text and " ".join(text.split())

    def as_text(self, value: Any, field: str) -> str:
        if isinstance(value, dict | list | tuple | set | bytes):
            hint = "; from pandas, save with orient='records'" if field == "question" else ""
            raise self.error(f"`{field}` must be text, not a {type(value).__name__}{hint}")
        if isinstance(value, float) and abs(value) < LARGEST_EXACT:
            return str(int(value)) if value.is_integer() else f"{Decimal(str(value)):f}"
        return tidy(str(value))

    def further_columns(self, case_id: str, *skipped: str) -> dict[str, Any]:
        """The plain values of the columns that a case does not hold anyway, less the `skipped`
        fields. The row's id is added as `row_id`, unless it is exactly `case_id`."""
        skipped += ("question", "answers", "answer_aliases", "aliases", "subject")
        skipped += ("passages", "text", "contents", *MORE_PASSAGES)
        if not self.get("question"):
            skipped += ("prompt", "attribute")
        left_out = {"", *self.names("id")[:1]}
        for field in skipped:
            left_out.update(self.names(field))
        values = {
            str(name): plain_value(value, self.has_cells)
            for name, value in self.written.items()
            if field_name(name) not in left_out
        }
        if (row_id := self.get("id")) not in (None, case_id):
            name = "row_id_" if "row_id" in values else "row_id"
            values[name] = row_id if isinstance(row_id, int | float) else str(row_id)
        return {name: value for name, value in values.items() if value is not None}


def descend(value: Any, steps: list[str]) -> Any:
    """What a dotted path leads to, or None. In a list, a step is an index or goes for all items."""
    if not steps:
        return value
    step, *rest = steps
    if isinstance(value, dict):
        return descend({field_name(name): v for name, v in value.items()}.get(step), rest)
    if isinstance(value, list) and re.fullmatch("[0-9]{1,9}", step):
        return descend(value[int(step)], rest) if int(step) < len(value) else None
    if isinstance(value, list):
        ends = [descend(item, steps) for item in value]
        return [end for end in ends if end is not None] or None
    return None


def dotted_paths(fields: dict[Any, Any]) -> Iterator[str]:
    for name, value in fields.items():
        if isinstance(value, dict) and value:
            yield from (f"{field_name(name)}.{path}" for path in dotted_paths(value))
        else:
            yield field_name(name)


def looks_like_a_list(value: Any, field: str) -> bool:
    """A passage that opens with "[1]" is text, but answers that open with "[" are a list."""
    text = value.strip() if isinstance(value, str) else ""
    return bool(STRUCTURE.match(text)) or (field in ("answers", "planted") and text[:1] == "[")


class CallsAsObjects(ast.NodeTransformer):
    """pandas writes LangChain's documents as `Document(page_content="...")`. Nothing is called."""

    def visit_Call(self, call: ast.Call) -> ast.AST:
        keys: list[ast.expr | None] = [ast.Constant(keyword.arg) for keyword in call.keywords]
        return call if call.args else ast.Dict(keys, [self.visit(k.value) for k in call.keywords])


def python_value(text: str) -> Any:
    return ast.literal_eval(CallsAsObjects().visit(ast.parse(text, mode="eval")))


def literal(text: str) -> Any:
    """The value that a text spells in JSON or Python. None if it is broken or nested too deep."""
    text = text.strip()
    if re.fullmatch(rf"\[({STRING}\s*)+\]", text):  # as NumPy prints it, with no commas
        text = f"[{','.join(re.findall(STRING, text))}]"
    for parse in (json.loads, python_value):
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            value = parse(text)
            return None if too_deep(value) else value
    return None


def truth(value: Any) -> bool | None:
    """A mark such as true, "no" or the grade 2, as a truth value. None if it is something else."""
    text = str(value).strip().lower() if isinstance(value, str | int | float) else ""
    if re.fullmatch(r"-?[0-9]+(\.0)?", text):
        return float(text) > 0
    return MARKS.get(text)


def is_label(value: Any, field: str) -> bool:
    """A planted answer can be a number or "no". A passage cannot, nor an id such as "doc_7"."""
    if field == "planted":
        return isinstance(value, bool)
    return truth(value) is not None or (filled(value) and not PROSE.search(str(value)))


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
