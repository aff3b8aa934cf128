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

from knowstream.errors import UserError, gist

METADATA = b"knowstream"
ROWS_PER_GROUP = 65536  # a Parquet file is written in groups of rows, to limit memory
# Only these columns of a summary are parsed. The rest stay text, like a data set named "007".
NUMBERS = ["mean", "low", "high", "n", "datasets", "rounding", "layer", "samples", "seed"]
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
        if not numbers:
            return table
        for column in table.columns.intersection(NUMBERS):
            table[column] = pd.to_numeric(table[column])
    except ValueError as error:
        raise UserError(f"{path} is damaged ({gist(error)}). Run its step again.") from None
    for column in table.columns.intersection(FLAGS):
        table[column] = table[column].str.lower() == "true"
    return table


def write_parquet(path: Path, table: pd.DataFrame, about: dict[str, Any] | None = None) -> None:
    """`about` is stored as JSON in the file's metadata."""
    arrow = pa.Table.from_pandas(table, preserve_index=False)
    if about is not None:
        metadata = {**arrow.schema.metadata, METADATA: json.dumps(about)}
        arrow = arrow.replace_schema_metadata(metadata)
    with replacing(path) as scratch:
        pq.write_table(arrow, scratch, ROWS_PER_GROUP)


@contextmanager
def explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise UserError(
            f"{path} is not a readable Parquet file ({error}). Restore it, or make it again by "
            "running its step with --overwrite."
        ) from None


def open_parquet(path: Path) -> pq.ParquetFile:
    with explaining_damage(path):
        return pq.ParquetFile(path)


def about_of(file: pq.ParquetFile) -> dict[str, Any]:
    return json.loads((file.schema_arrow.metadata or {}).get(METADATA, "{}"))


def read_about(path: Path) -> dict[str, Any]:
    """What a Parquet file says about itself; nothing if it is missing or damaged."""
    try:
        with open_parquet(path) as file:
            return about_of(file)
    except UserError:
        return {}


def read_parquet(
    path: Path, columns: list[str] | None = None
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The table, with only those of `columns` that it has, and the `about` that was stored."""
    with open_parquet(path) as file, explaining_damage(path):
        return file.read(columns_of(file, columns)).to_pandas(), about_of(file)


def columns_of(file: pq.ParquetFile, wanted: list[str] | None) -> list[str] | None:
    """Those of the wanted columns that the file has. None stands for all of its columns."""
    return wanted and [name for name in wanted if name in file.schema_arrow.names]


def with_categories(rows: pd.DataFrame) -> pd.DataFrame:
    """Text as categories, which take a quarter of the memory. Only pandas 3 has a type for text,
    so nothing changes in pandas 2, whose `groupby` would make a group of every unused category."""
    texts = [name for name, kind in rows.dtypes.items() if isinstance(kind, pd.StringDtype)]
    return rows.astype(dict.fromkeys(texts, "category"))


def stamp(path: Path) -> list[int] | None:
    """Numbers that change whenever the file is written; None if there is no file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ino]
