"""Reading, writing and merging per-case Parquet files that may be too large for memory.

A Parquet file is stored in groups of rows, and knows each group's smallest and largest id. Tables
are sorted by id, so a range of ids lies in a few groups. A file that is not sorted is read
correctly too, but in larger chunks.
"""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from knowstream.errors import gist
from knowstream.files import storage

ROWS_PER_CHUNK = 250_000
LAST_ID = chr(0x10FFFF)  # sorts after any real id
WIDENING = {"promote_options": "permissive"}  # A column of whole numbers can take in fractions.
DUCKDB_SETTINGS: dict[str, Any] = {
    "memory_limit": "500MB",  # what does not fit goes to the disk
    "threads": 1,  # every further thread would need memory of its own
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
}


def read_chunks(path: Path, columns: list[str] | None = None) -> Iterator[pd.DataFrame]:
    """A file's rows, for one range of ids after another."""
    with storage.open_parquet(path) as file, storage.explaining_damage(path):
        columns = storage.columns_of(file, columns)
        ranges = id_ranges(file)
        start = ""
        for end in chunk_ends(file, ranges):
            groups = [n for n, (first, last) in enumerate(ranges) if first < end and last >= start]
            rows = file.read_row_groups(groups, columns)
            if len(rows) and "id" in rows.column_names:
                ids = rows["id"]
                rows = rows.filter(pc.and_(pc.greater_equal(ids, start), pc.less(ids, end)))
            yield rows.to_pandas().reset_index(drop=True)
            start = end
    pa.default_memory_pool().release_unused()


def statistics(file: pq.ParquetFile, name: str) -> list[Any]:
    """What the file knows of a column in each group of rows; None where it knows nothing."""
    names = [column.path for column in file.schema]
    if name not in names:
        return [None] * file.num_row_groups
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    return [group.column(names.index(name)).statistics for group in groups]


def id_ranges(file: pq.ParquetFile) -> list[tuple[str, str]]:
    """The smallest and the largest id in each group of rows."""
    known = statistics(file, "id")
    return [(ids.min, ids.max) if ids and ids.has_min_max else ("", LAST_ID) for ids in known]


def chunk_ends(file: pq.ParquetFile, ranges: list[tuple[str, str]]) -> list[str]:
    """For each chunk, the first id that is not in it any more."""
    ends = {LAST_ID}
    rows = 0
    for number, (first, _) in enumerate(ranges):
        if rows >= ROWS_PER_CHUNK:
            ends.add(first)
            rows = 0
        rows += file.metadata.row_group(number).num_rows
    return sorted(ends)


def joint_schema(paths: list[Path]) -> pa.Schema:
    """The columns of all these files, each with a type that holds all of its values."""
    joint = pa.unify_schemas(list(map(schema_of, paths)), **WIDENING)
    return pa.schema(f.with_type(pa.float64()) if f.type == pa.null() else f for f in joint)


def schema_of(path: Path) -> pa.Schema:
    """A column without any value is stored as numbers. Here it has no type, so that it takes the
    type that it has in other files."""
    fields = []
    with storage.open_parquet(path) as file:
        index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        for field in file.schema_arrow:
            kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
            if all(known and known.num_values == 0 for known in statistics(file, field.name)):
                kind = pa.null()
            if field.name not in index:
                fields.append((field.name, kind))
    return pa.schema(fields)


def as_arrow(rows: pd.DataFrame, schema: pa.Schema) -> pa.Table:
    """The rows with the schema's columns and types."""
    columns = []
    for field in schema:
        if field.name not in rows or rows[field.name].isna().all():
            columns.append(pa.nulls(len(rows), field.type))
        else:
            columns.append(pa.array(rows[field.name], from_pandas=True).cast(field.type))
    return pa.table(columns, schema=schema)


def write_chunks(
    path: Path, chunks: Iterable[pd.DataFrame], schema: pa.Schema, about: dict[str, Any]
) -> int:
    """As `storage.write_parquet`, for one chunk after another. Returns the number of rows."""
    return write_tables(path, (as_arrow(rows, schema) for rows in chunks), schema, about)


def write_tables(
    path: Path, tables: Iterable[pa.Table], schema: pa.Schema, about: dict[str, Any]
) -> int:
    schema = schema.with_metadata({storage.METADATA: json.dumps(about)})
    count = 0
    with storage.replacing(path) as scratch, pq.ParquetWriter(scratch, schema) as writer:
        for rows in filter(len, tables):
            writer.write_table(rows, storage.ROWS_PER_GROUP)
            count += len(rows)
    return count


def newest_rows(
    stored: Iterable[pd.DataFrame],
    parts: Iterable[pd.DataFrame],
    schema: pa.Schema,
    case: list[str],
    cell: list[str],
    spill: Path,
) -> Iterator[pa.Table]:
    """A table's `stored` chunks together with its new `parts`, sorted by the columns `case` and
    otherwise in their order. Rows replace the earlier parts' rows of the same `case` and `cell`.

    DuckDB gets rows and not files, and its columns are numbered, because it takes paths for
    patterns and the columns `a` and `A` for the same one. The query runs once for each stored
    chunk, since sorting a whole table would take seven times its size on disk.
    """
    alias = {name: f"c{number}" for number, name in enumerate(schema.names)}
    of_case = ", ".join(alias[name] for name in case)
    of_cell = ", ".join(alias[name] for name in [*case, *cell] if name in alias)
    in_range = f"{alias['id']} >= getvariable('start_id') AND {alias['id']} < getvariable('end_id')"
    query = f"""
        SELECT * EXCLUDE (part, line)
        FROM (FROM chunk UNION ALL FROM parts WHERE {in_range})
        QUALIFY part = max(part) OVER (PARTITION BY {of_cell})
        ORDER BY {of_case}, part, line
    """

    def numbered(rows: pd.DataFrame, part: int) -> pa.Table:
        table = as_arrow(rows, schema).rename_columns(list(alias.values()))
        table = table.append_column("part", pa.array(np.full(len(rows), part)))
        return table.append_column("line", pa.array(np.arange(len(rows))))

    with scratch_database(spill) as database:
        database.from_arrow(numbered(pd.DataFrame(), 0)).create("parts")
        for part, rows in enumerate(parts, 1):
            database.from_arrow(numbered(rows, part)).insert_into("parts")
        start = ""
        # The empty chunk at the end takes the new ids that come after all stored ones.
        for rows in chain(filter(len, stored), [pd.DataFrame()]):
            end = rows["id"].max() + "\0" if len(rows) else LAST_ID
            database.register("chunk", numbered(rows, 0))
            database.execute("SET VARIABLE start_id = ?", [start])
            database.execute("SET VARIABLE end_id = ?", [end])
            for batch in database.sql(query).arrow(storage.ROWS_PER_GROUP):
                yield pa.table(batch.columns, names=schema.names).cast(schema)
            start = end


@contextmanager
def scratch_database(spill: Path) -> Iterator[Any]:
    """A DuckDB connection that keeps in the folder `spill` what does not fit in memory."""
    import duckdb

    try:
        with duckdb.connect(config={**DUCKDB_SETTINGS, "temp_directory": str(spill)}) as database:
            yield database
    except duckdb.OperationalError as error:  # such as a full disk
        raise OSError(gist(error)) from None
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # what DuckDB makes of Ctrl-C
            raise KeyboardInterrupt from None
        raise
    finally:
        shutil.rmtree(spill, ignore_errors=True)
