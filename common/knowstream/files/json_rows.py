"""Rows from a JSON or JSON Lines file.

Python's `json` parses a line, or a whole file that is no longer than a row may be. ijson streams a
longer file. It is not used for all files, because it refuses the NaN that Python writes.
"""

from __future__ import annotations

import itertools
import json
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, TextIO

import ijson

from knowstream.errors import UserError, gist
from knowstream.files.decoding import CHUNK, LONGEST_ROW, TOO_LONG, Record, lines

DEEPEST_ROW = 20  # lists and objects inside each other
TOO_DEEP = f"is nested more than {DEEPEST_ROW} deep; give flatter rows"
BETWEEN_VALUES = re.compile(r"[\s,]*")
LAST_COMMA = re.compile(r",(?=[\s\]}]*\Z)")  # it is left when the last row of a list is deleted
DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)


class WrittenFloat(float):
    """A number that prints as the file wrote it, so that version 3.10 does not become 3.1."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


DECODER = json.JSONDecoder(strict=False, parse_float=WrittenFloat)


def json_records(path: Path, text: TextIO, words: set[str]) -> Iterator[Record]:
    try:
        for number, row in enumerate(json_rows(path, text, words), 1):
            if too_deep(row):
                raise UserError(f"{path}, row {number} {TOO_DEEP}.")
            yield f"row {number}", row
    except RecursionError:
        raise UserError(f"{path}: a row {TOO_DEEP}.") from None


def json_rows(path: Path, text: TextIO, words: set[str]) -> Iterator[Any]:
    if is_json_lines(text):
        for value in values_by_line(path, text):
            yield from rows_in(path, value, words, is_alone=False)
    elif len(whole := text.read(LONGEST_ROW + 1)) <= LONGEST_ROW:
        values = parse(path, LAST_COMMA.sub("", whole))
        for value in values:
            yield from rows_in(path, value, words, is_alone=len(values) == 1)
    else:
        text.seek(0)
        yield from LongFile(path, text).rows(words)


def is_json_lines(text: TextIO) -> bool:
    """Whether the first value ends with its line. Inside a value, a line can only break next to
    punctuation."""
    first = next(filter(str.strip, iter(lambda: text.readline(LONGEST_ROW), "")))
    following = text.read(CHUNK).strip()
    text.seek(0)
    if not following or len(first) == LONGEST_ROW:
        return False
    first = first.strip()
    return first[0] == "{" and first[-1] not in "{[,:" and following[0] not in "}],:"


def values_by_line(path: Path, text: TextIO) -> Iterator[Any]:
    """A broken line comes as its error. As the last line it is raised: the file may be cut off."""
    fault = None
    for number, line in enumerate(lines(path, text), 1):
        if not line.strip():
            continue
        try:
            yield from parse(path, line.rstrip(), number)
            fault = None
        except UserError as error:
            fault = error
            yield fault
    if fault:
        raise fault


def parse(path: Path, text: str, line: int = 1) -> list[Any]:
    """The values that follow each other in a text, which starts in that `line` of the file."""
    values = []
    at = 0
    try:
        while (at := BETWEEN_VALUES.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            value, at = DECODER.raw_decode(text, at)
            values.append(value)
    except ValueError as error:  # a number of thousands of digits is no JSONDecodeError
        line += getattr(error, "lineno", 1) - 1
        cause = str(error).partition(":")[0]
        raise UserError(f"{path}, line {line}: not valid JSON ({cause}). Mend it there.") from None
    return values


def rows_in(path: Path, value: Any, words: set[str], is_alone: bool) -> list[Any]:
    """A list's items, the rows under an object's key, or else the value itself.

    An object that has a field in `words` is a row. So a row's passages are never taken for rows.
    """
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    # Among several objects, only those of joined files such as SQuAD's have rows under a key.
    keys = [key for key in value if is_alone or key.lower() == "data"]
    lists = [*lists_under({key: value[key] for key in keys})]
    if not lists or is_row(value, words):
        return [value]
    return list(rows_under_key(path, lists, words)) or [value]


def lists_under(fields: dict[str, Any], path: str = "") -> Iterator[tuple[str, list[Any]]]:
    """The outermost lists of objects, each with its dotted path. A chat's messages are no rows."""
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from lists_under(value, f"{path}{key}.")
        elif is_list_of_objects(value) and not any("role" in item for item in value[:1]):
            yield path + key, value


def is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value[:1])


def is_row(fields: dict[str, Any], words: set[str]) -> bool:
    names = {field_name(word.split(".")[-1]) for word in words}
    parents = {field_name(word.split(".")[0]) for word in words if "." in word}
    parents.add("paragraphs")  # an article of SQuAD is one row
    return any(
        field_name(key) in parents or (field_name(key) in names and not is_list_of_objects(value))
        for key, value in fields.items()
    )


def rows_under_key(
    path: Path, lists: Iterable[tuple[str, Iterable[Any]]], words: set[str]
) -> Iterator[Any]:
    """The items of the one list that holds rows. The key of a list that stands alone is empty."""
    names = {field_name(word.split(".")[-1]) for word in words}
    chosen = None
    for key, items in lists:
        rest = iter(items)
        first = list(itertools.islice(rest, 100))
        if field_name(key) not in ("", "data") and not has_field(first, names):
            continue
        if chosen is not None:
            raise UserError(
                f"{path} has rows under both `{chosen}` and `{key}`. Save the list that you want "
                "as a file."
            )
        chosen = key
        yield from first
        yield from rest


class LongFile:
    """A JSON file that is longer than a row may be. ijson has no limits, so they are kept here."""

    def __init__(self, path: Path, text: TextIO) -> None:
        self.path = path
        self.text = text
        self.held = 0  # characters that were read since the last item of a list

    def rows(self, words: set[str]) -> Iterator[Any]:
        rows = rows_under_key(self.path, self.lists(), words)
        try:
            yield next(rows)
            yield from rows
        except StopIteration:
            raise UserError(
                f"{self.path} has no list of rows with a field `{'` or `'.join(sorted(words))}`. "
                "Name yours with --columns."
            ) from None
        except ijson.JSONError as error:
            raise UserError(
                f"{self.path} is not valid JSON ({gist(error)}). A file this long must be JSON "
                "Lines, or one list or object without NaN. `python -m json.tool FILE` names the "
                "line of any other fault."
            ) from None

    def lists(self) -> Iterator[tuple[str, Iterator[Any]]]:
        """The outermost lists, with their keys."""
        events = ijson.parse(self.events())
        for key, event, _ in events:
            if event == "start_array":
                inside = iter(events.__next__, (key, "end_array", None))
                items = self.items(inside, f"{key}.item" if key else "item")
                yield key, items
                deque(items, maxlen=0)  # passes over a list that holds no rows

    def items(self, events: Iterator[Any], prefix: str) -> Iterator[Any]:
        for item in ijson.items(events, prefix):
            self.held = 0
            yield item

    def events(self) -> Iterator[tuple[str, Any]]:
        depth = 0
        for event, value in ijson.basic_parse(self):
            if event in ("start_array", "start_map"):
                depth += 1
            elif event in ("end_array", "end_map"):
                depth -= 1
            elif isinstance(value, Decimal):
                value = WrittenFloat(str(value))
            if depth > DEEPEST_ROW + 2:  # a row can stand in a list under a key
                raise UserError(f"{self.path}: a row {TOO_DEEP}.")
            yield event, value

    def read(self, size: int) -> bytes:
        """ijson calls this."""
        if self.held > LONGEST_ROW:
            raise UserError(f"{self.path}: a row {TOO_LONG}.")
        self.held += size
        chunk = self.text.read(size).encode()
        if b"0" * 2000 in chunk.translate(DIGITS_TO_ZERO):  # such a number can crash ijson
            raise ijson.JSONError("2,000 digits follow each other")
        return chunk


def field_name(column: Any) -> str:
    return "_".join(str(column).lower().split())


def has_field(value: Any, names: Collection[str]) -> bool:
    """Whether a field of one of these names stands in `value`, at any depth."""
    if isinstance(value, dict):
        return any(field_name(key) in names or has_field(v, names) for key, v in value.items())
    return isinstance(value, list) and any(has_field(item, names) for item in value)


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST_ROW + 1):
        level = [v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)]
        if not level:
            return False
        level = [*itertools.chain.from_iterable(level)]
    return True
