"""Rows from a JSON or JSONL file, one in memory at a time.

Python's `json` parses each row, and this module only steps from one row to the next. The streaming
library ijson cannot: it refuses the NaN that Python writes, and its errors name no line.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from knowstream.data.opening import CHUNK, LONGEST_ROW, TOO_LONG, Record
from knowstream.errors import UserError

DEEPEST_ROW = 20  # lists and objects inside each other
TOO_DEEP = f"is nested more than {DEEPEST_ROW} deep; give flatter rows"
LIST_START, LIST_END, COMMA, SPACE = map(re.compile, (r"\[", r"\]", ",", r"\s*"))
OBJECT_START, OBJECT_END, COLON = map(re.compile, (r"\{", r"\}", ":"))
LINE_BEFORE_A_ROW = re.compile(r".*\n(?=\{)")  # in JSONL, reading can go on after a broken line
LIST_OF_OBJECTS = re.compile(r"\[(?=\s*[{\]])")


class WrittenFloat(float):
    """A number that prints as the file wrote it, so that version 3.10 does not become 3.1."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def json_records(path: Path, text: TextIO, words: set[str]) -> Iterator[Record]:
    wrapper = find_wrapper(JsonStream(path, text), words)
    text.seek(0)
    stream = JsonStream(path, text)
    return stream.records() if wrapper is None else stream.records_under(wrapper)


def find_wrapper(stream: JsonStream, words: set[str]) -> str | None:
    """The key under which the file's one object keeps its rows. None if that object is a row.

    A row is known by having a field in `words`. So a row's list of passages is no list of rows.
    """
    if not stream.take(OBJECT_START):
        return None
    names = {plain_name(word.split(".")[-1]) for word in words}
    parents = {plain_name(word.split(".")[0]) for word in words if "." in word}
    parents.add("paragraphs")  # an article of SQuAD is one row
    wrappers = []
    for key in stream.members():
        name, stream.count = plain_name(key), 1
        if name in parents:
            return None
        if stream.take(LIST_OF_OBJECTS):
            stream.count, has_rows = 0, name == "data"
            for _, fields in stream.items():
                has_rows = has_rows or (stream.count <= 100 and has_field(fields, names))
            wrappers += [key] * has_rows
        elif name in names:
            return None
        else:
            stream.value()
    if stream.ahead():  # of several objects, only files like SQuAD's that were joined are wrappers
        wrappers = [key for key in wrappers if key.lower() == "data"]
    if len(wrappers) > 1:
        raise UserError(
            f"{stream.path} has rows under both `{wrappers[0]}` and `{wrappers[1]}`. Save the "
            "list that you want as a file."
        )
    return wrappers[0] if wrappers else None


def plain_name(key: str) -> str:
    return "_".join(key.lower().split())


def has_field(value: Any, names: Collection[str]) -> bool:
    """Whether a field of one of these names stands in `value`, at any depth."""
    if isinstance(value, dict):
        return any(plain_name(key) in names or has_field(v, names) for key, v in value.items())
    return isinstance(value, list) and any(has_field(item, names) for item in value)


class JsonStream:
    """A position in a JSON text, of which only a part is held."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self.file = path, file
        self.text, self.at = "", 0
        self.line, self.count = 1, 0  # the line where `text` starts, and the rows read
        self.decoder = json.JSONDecoder(strict=False, parse_float=WrittenFloat)

    def records(self) -> Iterator[Record]:
        """Rows that follow each other, or stand in lists."""
        while self.ahead():
            if self.take(LIST_START):
                yield from self.items()
            else:
                try:
                    yield self.record()
                except UserError as fault:
                    if not self.take(LINE_BEFORE_A_ROW):
                        raise
                    yield self.place, fault
                self.take(COMMA)

    def records_under(self, wrapper: str) -> Iterator[Record]:
        while self.ahead():
            has_wrapper = False
            for key in self.members() if self.take(OBJECT_START) else ():
                if key.lower() == wrapper.lower() and self.take(LIST_START):
                    has_wrapper = True
                    yield from self.items()
                else:
                    self.value()
            if not has_wrapper:
                raise self.invalid(self.at, f"Expecting an object with the list `{wrapper}`")

    def items(self) -> Iterator[Record]:
        """The rows of the list that has just been opened."""
        while not self.take(LIST_END):
            yield self.record()
            if not self.take(COMMA) and not LIST_END.match(self.text, self.at):
                raise self.invalid(self.at, "Expecting ',' or ']'")

    def members(self) -> Iterator[str]:
        """The keys of the object that has just been opened. The caller reads each one's value."""
        while not self.take(OBJECT_END):
            key = self.value()
            if not (isinstance(key, str) and self.take(COLON)):
                raise self.invalid(self.at, "Expecting a name in double quotes, and ':'")
            self.ahead()
            yield key
            if not self.take(COMMA) and not OBJECT_END.match(self.text, self.at):
                raise self.invalid(self.at, "Expecting ',' or '}'")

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
        return self.place, self.value()

    @property
    def place(self) -> str:
        return f"row {max(self.count, 1)}"

    def value(self) -> Any:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.at)
                break
            except RecursionError:
                raise UserError(f"{self.path}, {self.place} {TOO_DEEP}.") from None
            except json.JSONDecodeError as error:
                fault, held = self.invalid(error.pos, error.msg), len(self.text) - self.at
                cut_off = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
                if cut_off and held > LONGEST_ROW:
                    raise UserError(f"{self.path}, {self.place} {TOO_LONG}.") from None
                if not (cut_off and self.more(min(max(held, CHUNK), LONGEST_ROW + 1 - held))):
                    raise fault from None
            except ValueError as error:  # a number of thousands of digits
                raise self.invalid(self.at, str(error).partition(":")[0]) from None
        if too_deep(value):
            raise UserError(f"{self.path}, {self.place} {TOO_DEEP}.")
        self.at = end
        return value

    def invalid(self, at: int, cause: str) -> UserError:
        line = self.line + self.text.count("\n", 0, at)
        return UserError(
            f"{self.path}, line {line} ({self.place}): not valid JSON ({cause}). Mend it there."
        )


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST_ROW + 1):
        level = [v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)]
        if not level:
            return False
        level = [*itertools.chain.from_iterable(level)]
    return True
