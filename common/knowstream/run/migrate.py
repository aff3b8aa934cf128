"""All that knowstream knows of the run folder formats 1 to 3. docs/run-folder.md lists them.

A command that only reads sees an old folder through `upgraded_info` and `upgraded_rows`, and
changes nothing on disk. A command that writes calls `migrate` first.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from knowstream.cases.prompts import FACT_FORMS
from knowstream.errors import UserError
from knowstream.files.storage import (
    METADATA,
    about_of,
    explaining_damage,
    open_parquet,
    read_parquet,
    replacing,
    write_parquet,
)

FORMAT = 4

# What run.json has come to record, with the values by which older runs were built.
ADDED_FIELDS = {
    "key": "response",
    "whole_tokens": 256,
    "fact_forms": FACT_FORMS,
    "default_contexts": "other-subjects",
    "has_neurons": True,
}
OTHER_KEYS = (
    "this run's earlier cases have keys by the rule of release 89b75f4, and the new ones by "
    "today's. To have one rule, build all of them in a new --run folder."
)

# The columns that 05's table has gained, with their values in older rows.
TRACING = "causal_tracing"
ADDED_COLUMNS = {"method": "exact", "corrupted": "subject", "control": False}
# Stands in released_code.txt. Rows from before fingerprints count as those of a released script.
UNMARKED = "unmarked"

# Up to format 2, these steps had flags for what scripts 10, 11 and 13 do now.
MOVED_FLAGS = {
    "attention_flow": ["per_head"],
    "saliency": ["per_head"],
    "knockout": ["per_head", "rank_by", "top_heads"],
    "kape": ["by"],
    "deactivate": ["scale", "compare", "max_f1_drop"],
}
MOVED_FILES = {
    "heads": r"(figures/)?(attention_flow|saliency|saliency_ablation|knockout)_head",
    "many_passages": r"(figures/)?passage_",
    "dial": r"(figures/)?dial_",
}


def upgraded_info(info: dict[str, Any]) -> dict[str, Any]:
    """run.json as it would be written today. Its `format` stays, until the tables follow."""
    if info["format"] == FORMAT:
        return info
    info.setdefault("serves_prompts", "whole_tokens" in info)
    if "key" not in info:
        info["warning_for_new_cases"] = OTHER_KEYS
    for name, value in ADDED_FIELDS.items():
        info.setdefault(name, value)
    steps = info.get("steps", {})
    for name in sorted(steps.keys() & MOVED_FLAGS.keys()):
        hand_over_files(name, steps)
        hand_over_commands(name, steps)
    for command in steps.get("build_passages", {}).get("commands", []):
        options = command.get("options", {})
        if options.get("contexts") == "template":
            options["contexts"] = "other-subjects"
        if "contexts" in options:
            info.setdefault("contexts", {"kind": options["contexts"]})
    return info


def hand_over_files(step: str, steps: dict[str, Any]) -> None:
    """Give the step's files to the scripts that write them now, so that it never deletes them."""
    outputs = steps[step].get("outputs", {})
    for heir, start in MOVED_FILES.items():
        for file in [file for file in outputs if re.match(start, file)]:
            steps.setdefault(heir, {}).setdefault("outputs", {})[file] = outputs.pop(file)


def hand_over_commands(step: str, steps: dict[str, Any]) -> None:
    """Leave the step only commands that it could run again. The others stay on record."""
    for command in list(steps[step].get("commands", [])):
        options = command.get("options", {})
        if step == "knockout" and options.get("per_head"):
            heir = "heads"
        elif options.get("by") == "effect" or options.get("scale") or options.get("compare"):
            heir = "dial"
        else:
            for flag in MOVED_FLAGS[step]:
                options.pop(flag, None)
            continue
        steps[step]["commands"].remove(command)
        steps.setdefault(heir, {}).setdefault("commands", []).append(command)


def upgraded_rows(rows: pd.DataFrame, table: str) -> pd.DataFrame:
    if table != TRACING:
        return rows
    return rows.assign(**{name: value for name, value in ADDED_COLUMNS.items() if name not in rows})


def migrate(folder: Path, info: dict[str, Any]) -> None:
    """Bring a folder's files to today's format. The caller holds the run's lock, and then writes
    `info` as run.json. Each file is replaced whole, and a second time changes nothing. So after a
    kill the folder reads as before, and the next command starts again."""
    is_whole = True
    for upgrade, file in files_to_upgrade(folder, info):
        try:
            upgrade(file)
        except UserError:  # It is damaged. The step that needs it says how to mend it.
            is_whole = False
    if is_whole:
        info["format"] = FORMAT


def files_to_upgrade(folder: Path, info: dict[str, Any]) -> Iterator[tuple[Callable, Path]]:
    tables = {name for step in info.get("steps", {}).values() for name in step.get("tables", [])}
    for file in sorted(folder.glob("*.parquet")):
        if file.name in tables:
            yield upgrade_table, file
    for file in folder.glob(f".state/skipped/{TRACING}.parquet"):
        yield upgrade_skips, file
    for file in folder.glob(".state/parts/*/[0-9]*.parquet"):
        if re.fullmatch(rf"{TRACING}(-[0-9a-f]{{16}})?", file.parent.name):
            yield upgrade_part, file


def upgrade_table(file: Path) -> None:
    """Add the columns and the fingerprints that a per-case table lacks, a batch at a time."""
    with open_parquet(file) as table, explaining_damage(file):
        schema = table.schema_arrow
        if "ran_on" not in schema.names:  # a neuron file or an export
            return
        added: dict[str, Any] = {}
        if file.stem == TRACING:
            added = {name: v for name, v in ADDED_COLUMNS.items() if name not in schema.names}
        methods = [added.get("method", "")]
        if "method" in schema.names:
            batches = table.iter_batches(columns=["method"])
            methods = sorted({str(m) for batch in batches for m in batch[0].unique().to_pylist()})
        about = about_of(table)
        code = about.get("code", {})
        if not added and ("" in code or code.keys() >= set(methods)):
            return
        about["code"] = dict.fromkeys(["", *methods], UNMARKED) | code
        for name, value in added.items():
            schema = schema.append(pa.field(name, pa.scalar(value).type))
        schema = schema.with_metadata({**(schema.metadata or {}), METADATA: json.dumps(about)})
        with replacing(file) as scratch, pq.ParquetWriter(scratch, schema) as writer:
            for batch in table.iter_batches():
                for name, value in added.items():
                    batch = batch.append_column(name, pa.repeat(value, len(batch)))
                writer.write_batch(batch)


def upgraded_label(label: str) -> str:
    """A skip names its experiment by its columns. It used to omit those at their added values."""
    columns = json.loads(label)
    added = {name: columns.pop(name, value) for name, value in ADDED_COLUMNS.items()}
    return json.dumps(columns | added)


def upgrade_skips(file: Path) -> None:
    skips, about = read_parquet(file)
    write_parquet(file, skips.assign(cell=skips.cell.map(upgraded_label)), about)


def upgrade_part(file: Path) -> None:
    """Rows and skips that a killed command has not merged into 05's table."""
    rows, about = read_parquet(file)
    about["skips"] = [[*key, upgraded_label(label), why] for *key, label, why in about["skips"]]
    write_parquet(file, upgraded_rows(rows, TRACING), about)
