"""A large run folder that is made of copies of a small one's questions, without a model."""

from __future__ import annotations

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.random import Generator

from knowstream.cases.case import KEY_COLUMNS
from knowstream.files.storage import METADATA, ROWS_PER_GROUP, read_parquet, write_parquet
from knowstream.hashing import digest
from knowstream.run.folder import Run
from knowstream.run.parts import Parts
from knowstream.run.record import QUESTION

LACKING = 0.02  # the share of cases that are left out, so that conditions differ in their questions
QUESTIONS_AT_ONCE = 250


def keep_shortest(folder: Path, count: int) -> None:
    """Drop all but the shortest questions that have every condition, before they are measured."""
    run = Run(folder)
    sizes = Counter(case.id for case in run.cases)
    lengths = {case.id: len(case.question) for case in run.cases}
    kept = sorted(sizes, key=lambda name: (-sizes[name], lengths[name]))[:count]
    run.write_cases([case for case in run.cases if case.id in kept])


def enlarge(small: Path, folder: Path, questions: int, unmerged: int) -> None:
    """Fill `folder` with so many questions. The rows of `unmerged` of them, spread over all ids,
    are left in parts, as if a command had just measured them."""
    shutil.copytree(small, folder, ignore=shutil.ignore_patterns("*.csv", "figures"))
    run, draws = Run(folder), np.random.default_rng(0)
    copies = copy_cases(run, questions, draws)
    is_new = copies["copy"].isin(draws.choice(copies["copy"].unique(), unmerged, replace=False))
    questions_now = {run.ledger.source(QUESTION, id=name) for name in copies["copy"].unique()}
    for file in map(Path, run.table_files()):
        rows, about = read_parquet(folder / file)
        record, _ = run.ledger.record(file.stem)
        record.sources = record.sources.difference(record.of_kind(QUESTION)) | questions_now
        about |= record.as_about()
        if "id" not in rows:  # a neuron file does not grow with the run
            write_parquet(folder / file, rows, about)
            continue
        skipped, _ = run.skips(file.stem)
        skipped = skipped.merge(copies).assign(id=lambda rows: rows["copy"])[[*skipped]]
        write_parquet(run.skipped_file(file.stem), skipped, about | {"table": digest(about)})
        table, places = pq.read_table(folder / file), rows.groupby(KEY_COLUMNS).indices
        schema = table.schema.with_metadata({METADATA: json.dumps(about)})
        with pq.ParquetWriter(folder / file, schema) as writer:
            for some in batches(copies[~is_new], in_order=True):
                writer.write_table(copied_rows(table, places, some, draws), ROWS_PER_GROUP)
        for some in batches(copies[is_new], in_order=False):
            part = copied_rows(table, places, some, draws).to_pandas()
            Parts(run, file.stem).add(part, {"skips": []})


def copy_cases(run: Run, questions: int, draws: Generator) -> pd.DataFrame:
    """Write the cases. Returns the key of each one's original, with its new id under `copy`."""
    originals, sizes, copies = run.cases, Counter(case.id for case in run.cases), []
    ids = sorted(name for name in sizes if sizes[name] == max(sizes.values()))  # all conditions
    with (run.path / "cases.jsonl").open("w", encoding="utf-8") as lines:
        for number in range(questions):
            known = bool(draws.random() < 0.5)  # a random model knows no fact by itself
            for case in (case for case in originals if case.id == ids[number % len(ids)]):
                if case.condition == "closed_book" or draws.random() > LACKING:
                    copy = replace(case, id=f"{case.dataset}/{number:06}")
                    copy.known = known if case.kind == "fact" else None
                    lines.write(json.dumps(copy.as_row()) + "\n")
                    copies.append((*case.key, copy.id))
    run.reload()
    return pd.DataFrame(copies, columns=[*KEY_COLUMNS, "copy"])


def batches(copies: pd.DataFrame, in_order: bool) -> list[pd.DataFrame]:
    """Runs of neighbouring questions; or else batches that each have questions from everywhere."""
    number = copies.groupby("copy").ngroup()
    count = -(-number.nunique() // QUESTIONS_AT_ONCE)
    batch = number // QUESTIONS_AT_ONCE if in_order else number % max(count, 3)
    return [part for _, part in copies.groupby(batch)]


def copied_rows(
    table: pa.Table, places: dict[tuple, np.ndarray], copies: pd.DataFrame, draws: Generator
) -> pa.Table:
    """The rows of these copies. `places` has the row numbers of each original case."""
    copies = copies.sort_values(["copy", *KEY_COLUMNS[1:]])
    keys = copies[KEY_COLUMNS].itertuples(index=False, name=None)
    numbers = [places.get(key, np.zeros(0, int)) for key in keys]
    rows = table.take(np.concatenate(numbers))
    columns = {name: rows[name] for name in rows.column_names}
    columns["id"] = copies["copy"].repeat([*map(len, numbers)])
    # Exact copies would take far less room in a Parquet file than real numbers do.
    for name in (field.name for field in rows.schema if pa.types.is_floating(field.type)):
        columns[name] = pc.multiply(rows[name], draws.uniform(0.9, 1, len(rows)))
    return pa.table(columns, schema=rows.schema)
