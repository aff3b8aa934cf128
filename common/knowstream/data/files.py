"""Records from JSON, JSONL, CSV, TSV, .xlsx and Parquet files, one at a time, in bounded memory.

The content decides the format and the compression, not the suffix. See docs/files.md.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq

from knowstream.data.decoding import open_text
from knowstream.data.delimited import Cells, table_records
from knowstream.data.json_stream import json_records
from knowstream.data.opening import CHUNK, Record, open_bytes, reading
from knowstream.data.typed_values import typed_records
from knowstream.errors import UserError

__all__ = ["Cells", "Record", "read_records", "read_text", "reading", "records_and_faults"]


def read_records(path: Path, header_words: set[str]) -> Iterator[Record]:
    """`header_words` are field names by which a table's header and a list of rows are known."""
    for place, fields in records_and_faults(path, header_words):
        if isinstance(fields, UserError):
            raise fields
        yield place, fields


def records_and_faults(path: Path, header_words: set[str]) -> Iterator[Record]:
    """A broken line that leaves the next ones readable comes as its error, in place of fields."""
    with reading(path), open_bytes(path) as file:
        signature = file.read(4)
        file.seek(0)
        if signature == b"PAR1":
            table = pq.ParquetFile(file)
            rows = (fields for batch in table.iter_batches(256) for fields in batch.to_pylist())
            yield from typed_records(rows, table.schema_arrow)
            return
        if signature == b"PK\x03\x04":
            from knowstream.data.workbook import workbook_records  # openpyxl is slow to import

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
