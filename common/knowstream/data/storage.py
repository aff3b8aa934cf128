"""Writing files so that none is ever left half written, and reading and writing tables."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from knowstream.data.compact import categorical, expanded, in_order
from knowstream.errors import UserError, gist

METADATA = b"knowstream"
ROWS_PER_GROUP = 65536  # a Parquet file is written in groups of rows, to limit memory
TEXT = (pa.string(), pa.large_string())
# Only these columns of a summary are parsed. The rest stay text, like a data set named "007".
NUMBERS = ["mean", "low", "high", "n", "datasets", "layer", "samples", "seed"]
FLAGS = ["shown", "control", "corrupt_context"]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path that takes the place of `path` once it has been written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        yield scratch
        with scratch.open("r+b") as file:  # a network disk may say only now that it is full
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, value: Any) -> None:
    write_file(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def write_csv(path: Path, table: pd.DataFrame) -> None:
    write_file(path, as_csv(table))


def as_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def as_text(value: Any) -> Any:
        risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if risky else value

    texts = table.select_dtypes(exclude=["number", "bool"])
    safe = table.assign(**{name: texts[name].map(as_text) for name in texts})
    options = {"index": False, "float_format": "%.6g", "lineterminator": "\n"}
    return str(safe.rename(columns=as_text).to_csv(**options))


def read_csv(path: Path, numbers: bool = True) -> pd.DataFrame:
    """A summary, or an empty table if there is no file. Without `numbers`, every column is text."""
    if not path.is_file():
        return pd.DataFrame()
    try:
        table = pd.read_csv(path, dtype=str, keep_default_na=False, encoding_errors="replace")
        table = table.fillna("").replace(r"^'(?=\s*[=+\-@])", "", regex=True)
        for column in table.columns.intersection(NUMBERS) if numbers else ():
            table[column] = pd.to_numeric(table[column])
    except ValueError as error:
        raise UserError(f"{path} is damaged ({gist(error)}). Run its step again.") from None
    for column in table.columns.intersection(FLAGS) if numbers else ():
        table[column] = table[column].str.lower() == "true"
    return table


def write_parquet(path: Path, table: pd.DataFrame, about: dict[str, Any] | None = None) -> None:
    """Categories are stored as plain text, and `about` as JSON in the file's metadata."""
    arrow = pa.Table.from_pandas(table, preserve_index=False)
    schema = arrow.schema
    if names := categorical(table):
        fields = (f.with_type(pa.large_string()) if f.name in names else f for f in schema)
        plain = pa.Schema.from_pandas(expanded(table.head(1)), preserve_index=False)
        schema = pa.schema(fields, plain.metadata)
    if about is not None:
        schema = schema.with_metadata({**schema.metadata, METADATA: json.dumps(about)})
    with replacing(path) as scratch, pq.ParquetWriter(scratch, schema) as writer:
        for start in range(0, max(len(arrow), 1), ROWS_PER_GROUP):
            writer.write_table(arrow.slice(start, ROWS_PER_GROUP).cast(schema))


@contextmanager
def explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise UserError(
            f"{path} is not a readable Parquet file ({error}). Restore it, or make it again by "
            "running its step with --overwrite."
        ) from None


def open_parquet(path: Path, compact: bool = False) -> pq.ParquetFile:
    with explaining_damage(path):
        texts = [f.name for f in pq.read_schema(path) if f.type in TEXT] if compact else []
        return pq.ParquetFile(path, read_dictionary=texts)


def about_of(file: pq.ParquetFile) -> dict[str, Any]:
    return json.loads((file.schema_arrow.metadata or {}).get(METADATA, "{}"))


def as_compact(arrow: pa.Table) -> pd.DataFrame:
    """What was read from a file that is open as `compact`."""
    table = arrow.to_pandas()
    for field in arrow.schema:
        is_text = pa.types.is_dictionary(field.type) and field.type.value_type in TEXT
        if is_text and field.name in table and not field.type.ordered:
            table[field.name] = in_order(table[field.name].astype("category"))
    return table


def read_parquet(
    path: Path, columns: list[str] | None = None, compact: bool = False
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The table, with only those of `columns` that it has, and the `about` that was stored."""
    with open_parquet(path, compact) as file, explaining_damage(path):
        arrow = file.read(columns and [c for c in columns if c in file.schema_arrow.names])
        about = about_of(file)
    if not compact:
        return arrow.to_pandas(), about
    table = as_compact(arrow)
    del arrow
    pa.default_memory_pool().release_unused()
    return table, about


def stamp(path: Path) -> list[int] | None:
    """Numbers that change whenever the file is written; None if there is no file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ino]
