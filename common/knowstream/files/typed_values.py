"""Timestamps and short floats, as a person would write them."""

from __future__ import annotations

import datetime
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from knowstream.files.decoding import Record

SHORT_FLOATS: dict[pa.DataType, Any] = {pa.float32(): np.float32, pa.float16(): np.float16}


def typed_records(rows: Iterable[dict[str, Any]], schema: pa.Schema) -> Iterator[Record]:
    """Rows of Parquet or `datasets`, with timestamps and floats as a person would write them."""
    # Arrow prints float32 as "float" and float64 as "double". Other columns need no visit.
    columns = [column for column in schema if re.search("float|timestamp", str(column.type))]
    for count, fields in enumerate(rows, 1):
        changed = {column.name: as_written(fields[column.name], column.type) for column in columns}
        yield f"row {count}", fields | changed


def as_written(value: Any, kind: pa.DataType) -> Any:
    if isinstance(value, float) and kind in SHORT_FLOATS:
        return shortest(SHORT_FLOATS[kind](value))
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [as_written(item, kind.value_type) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {name: as_written(item, kind.field(name).type) for name, item in value.items()}
    return without_midnight(value)


def shortest(number: np.floating) -> float:
    """0.1 for the float32 that Python would print as 0.10000000149011612."""
    return float(str(number))


def without_midnight(value: Any) -> Any:
    """A timestamp at midnight is how pandas and spreadsheets store a date."""
    if not isinstance(value, datetime.datetime):
        return value
    time = value.hour, value.minute, value.second, value.microsecond
    return value.date() if time == (0, 0, 0, 0) else value
