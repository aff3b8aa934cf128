"""The names that `knowstream.data.files` had, and has no more."""

# ruff: noqa: F401
import re
from collections.abc import Iterator

from knowstream.data import json_stream
from knowstream.data.decoding import encoding
from knowstream.data.delimited import TITLE_LINES, find_header, lines
from knowstream.data.json_stream import (
    COMMA,
    DEEPEST_ROW,
    LIST_END,
    LIST_START,
    SPACE,
    TOO_DEEP,
    too_deep,
)
from knowstream.data.opening import LONGEST_ROW, TOO_LONG, Record

SCALAR = r'"\w+"\s*:\s*(?:"[^"]*"|[\w.]+)'
WRAPPER = re.compile(r'\{\s*(?:"version"\s*:\s*(?:"[^"]*"|[\d.]+)\s*,\s*)?"data"\s*:\s*\[', re.I)
WRAPPER_END = re.compile(rf"(?:,\s*{SCALAR}\s*)*\}}")


class JsonStream(json_stream.JsonStream):
    def records(self) -> Iterator[Record]:
        """As released, this also finds rows under `data`."""
        if self.ahead() and WRAPPER.match(self.text, self.at):
            return self.records_under("data")
        return super().records()
