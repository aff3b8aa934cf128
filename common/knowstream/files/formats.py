"""Records from JSON, JSONL, CSV, TSV, .xlsx and Parquet files, one at a time, in bounded memory.

The content decides the format and the compression, not the suffix. See docs/data.md.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq

from knowstream.files.decoding import CHUNK, Record, open_bytes, open_text, reading
from knowstream.files.delimited import table_records
from knowstream.files.json_rows import json_records
from knowstream.files.typed_values import typed_records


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
