"""Reading and writing per-case Parquet files a chunk at a time.

A Parquet file is stored in groups of rows, and knows each group's smallest and largest id. Tables
are sorted by id, so a range of ids lies in a few groups. A file that is not sorted is read
correctly too, but in larger chunks.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from knowstream.data import storage

ROWS_PER_CHUNK = 500_000
LAST_ID = chr(0x10FFFF)  # sorts after any real id


class RowGroup(NamedTuple):
    first_id: str
    last_id: str
    rows: int
    number: int


def read_chunks(
    paths: list[Path], columns: list[str] | None = None
) -> Iterator[list[pd.DataFrame]]:
    """For one range of ids after another, each file's rows in that range, as compact tables."""
    with ExitStack() as stack:
        files = [stack.enter_context(storage.open_parquet(path, compact=True)) for path in paths]
        groups = [row_groups(file) for file in files]
        after = None
        for until in borders([group for of_file in groups for group in of_file]):
            yield [
                read_range(path, file, of_file, columns, after, until)
                for path, file, of_file in zip(paths, files, groups, strict=True)
            ]
            after = until
    pa.default_memory_pool().release_unused()


def statistics(file: pq.ParquetFile, name: str) -> list[Any]:
    """What the file knows of a column in each group of rows; None where it knows nothing."""
    names = [file.schema.column(number).path for number in range(len(file.schema))]
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    return [g.column(names.index(name)).statistics if name in names else None for g in groups]


def row_groups(file: pq.ParquetFile) -> list[RowGroup]:
    groups = []
    for number, ids in enumerate(statistics(file, "id")):
        first, last = (ids.min, ids.max) if ids and ids.has_min_max else ("", LAST_ID)
        groups.append(RowGroup(first, last, file.metadata.row_group(number).num_rows, number))
    return groups


def borders(groups: list[RowGroup]) -> list[str]:
    """The last id of each chunk."""
    ids, rows = {LAST_ID}, 0
    for group in sorted(groups, key=lambda group: group.last_id)[:-1]:
        rows += group.rows
        if rows >= ROWS_PER_CHUNK:
            ids.add(group.last_id)
            rows = 0
    return sorted(ids)


def read_range(
    path: Path,
    file: pq.ParquetFile,
    groups: list[RowGroup],
    columns: list[str] | None,
    after: str | None,
    until: str,
) -> pd.DataFrame:
    def is_in_range(first: str, last: str) -> bool:
        return (after is None or last > after) and first <= until

    numbers = [group.number for group in groups if is_in_range(group.first_id, group.last_id)]
    names = columns and [name for name in columns if name in file.schema_arrow.names]
    with storage.explaining_damage(path):
        rows = storage.as_compact(file.read_row_groups(numbers, names))
    if len(rows) and "id" in rows:
        rows = rows[rows["id"].isin([n for n in rows["id"].cat.categories if is_in_range(n, n)])]
    return rows.reset_index(drop=True)


def joint_schema(paths: list[Path]) -> pa.Schema:
    """The columns of all these files, each with a type that holds all of its values."""
    types: dict[str, list[pa.DataType]] = {}
    for path in paths:
        with storage.open_parquet(path) as file:
            index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
            for field in (field for field in file.schema_arrow if field.name not in index):
                kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
                # A column without any value is stored as numbers, whatever other files have in it.
                empty = all(s and s.num_values == 0 for s in statistics(file, field.name))
                types.setdefault(field.name, []).append(pa.null() if empty else kind)
    return pa.schema((name, joint_type(kinds)) for name, kinds in types.items())


def joint_type(kinds: list[pa.DataType]) -> pa.DataType:
    schemas = [pa.schema([("column", kind)]) for kind in kinds]
    kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return pa.float64() if kind == pa.null() else kind


def write_chunks(
    path: Path, chunks: Iterable[pd.DataFrame], schema: pa.Schema, about: dict[str, Any]
) -> int:
    """As `storage.write_parquet`, for one chunk after another. Returns the number of rows."""
    schema, count = schema.with_metadata({storage.METADATA: json.dumps(about)}), 0
    with storage.replacing(path) as scratch, pq.ParquetWriter(scratch, schema) as writer:
        for chunk in chunks:
            count += len(chunk)
            for start in range(0, len(chunk), storage.ROWS_PER_GROUP):
                rows = chunk.iloc[start : start + storage.ROWS_PER_GROUP]
                writer.write_table(pa.table([as_array(rows, f) for f in schema], schema=schema))
    return count


def as_array(rows: pd.DataFrame, field: pa.Field) -> pa.Array:
    if field.name not in rows or rows[field.name].isna().all():
        return pa.nulls(len(rows), field.type)
    return pa.array(rows[field.name], from_pandas=True).cast(field.type)
