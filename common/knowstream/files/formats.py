"""Records from JSON, JSONL, CSV, TSV, .xlsx and Parquet files, one at a time, in bounded memory.

The content decides the format and the compression, not the suffix. See docs/files.md.
"""

from __future__ import annotations

import datetime
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from knowstream.files.decoding import CHUNK, Record, open_bytes, open_text, reading
from knowstream.files.delimited import table_records
from knowstream.files.json_rows import json_records

SHORT_FLOATS: dict[pa.DataType, Any] = {pa.float32(): np.float32, pa.float16(): np.float16}


def records_and_faults(path: Path, header_words: set[str]) -> Iterator[Record]:
    """`header_words` are field names by which a table's header and a list of rows are known.

    A broken line that leaves the next ones readable comes as its error, in place of fields.
    """
    with reading(path), open_bytes(path) as file:
        signature = file.read(4)
        file.seek(0)
        if signature == b"PAR1":
            table = pq.ParquetFile(file)
            rows = (fields for batch in table.iter_batches(256) for fields in batch.to_pylist())
            yield from typed_records(rows, table.schema_arrow)
            return
        if signature == b"PK\x03\x04":
            from knowstream.files.workbook import workbook_records  # openpyxl is slow to import

            yield from workbook_records(path, file, header_words)
            return
    with open_text(path) as text:
        start = text.read(CHUNK).lstrip()
        text.seek(0)
        if re.match(r'\[\s*([\[\]{"\d]|$)|\{', start):
            yield from json_records(path, text, header_words)
        elif start:
            yield from table_records(path, text, header_words)


def read_text(path: Path) -> str:
    with open_text(path) as text:
        return text.read()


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
