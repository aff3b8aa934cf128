"""All that knowstream knows of the run folder formats 1 to 3.

A command that only reads sees an old folder through `upgraded_info`, `upgraded_rows` and
`old_record`, and changes nothing on disk. A command that writes calls `migrate` first. Where a
function takes a `run`, that is a `folder.Run`.

Format 2 added the column `method` to causal_tracing, and cases with several passages. Format 3
added `corrupted` and `control` to that table, `token_text` to logit_lens, the code's fingerprint to
every table, and further fields to cases. In format 4, every table has all of its columns and every
file a record of its sources. Older rows count as made from the cases that the folder has at its
migration, and from the data of the first command that asks for them.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

import pandas as pd
import pyarrow as pa
import regex

from knowstream.cases.case import KEY_COLUMNS
from knowstream.cases.prompts import FACT_FORMS
from knowstream.errors import UserError
from knowstream.files.chunk_files import joint_schema, write_chunks
from knowstream.files.storage import open_parquet, read_about, read_parquet, write_parquet
from knowstream.files.twins import JITTERED
from knowstream.hashing import digest, file_hash
from knowstream.run import record as kinds
from knowstream.run.fingerprint import Description, fingerprint, names_in, version
from knowstream.run.reads import unwatched
from knowstream.run.record import UNPINNED, Record, Source, scope_of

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

# What old runs did not record: the files from which a step or a table was made, beside its own.
STEP_INPUTS = {
    "deactivate": ["kape.parquet"],
    "peers": ["gates.json", "heads.json", "kape.parquet", "effect.parquet"],
}
TABLE_INPUTS = dict.fromkeys(["sources_removed", "source_layers", "source_heads"], "sources")
REPORT = ["report.html", "claims.csv", "claims_tests.csv", "table2.csv", "table2.md", "table2.tex"]
CHANGED = "changed"  # a hash that nothing has
SEAL = ".state/cases.json"  # had a hash of each case

# The faults of release 89b75f4 and those before it, and the tables that they reach.
SCORING = r"saliency|knockout|causal_tracing|deactivate|logit_lens|dial|effect"
CONTROL_TOKEN = re.compile(
    r"<\|[^|<>\s]+\|>|</?s>|<(?:bos|eos|start_of_turn|end_of_turn)>|\[/?INST]"
)
WITHOUT_SPACES = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
)


class OldDescription(Description):
    """Gives the fingerprints of format 3. In those, `model.trace` reached a function `trace`."""

    def globals_in(self, code: CodeType) -> set[str]:
        return names_in(code)

    def of_object(self, thing: Any) -> Any:
        return self.of_any_object(thing)

    def of_seen(self, number: int) -> Any:
        return "seen"

    def environment(self, code: CodeType) -> list[Any]:
        return []

    def of_contents(self, thing: Any) -> Any:
        return ""


def upgraded_info(info: dict[str, Any]) -> dict[str, Any]:
    """run.json as it would be written today. Its `format` stays, until the tables follow."""
    if info["format"] == FORMAT:
        return info
    if weights := info.pop("weights", None):
        info["model_hash"] = weights["hash"]
        key = digest(info["model"], weights["files"], info["commit"].partition("+")[0])
        info["known_hashes"] = {key: weights["hash"]}
    info["has_old_origins"] = True  # If 01 was edited, they hold an old fingerprint.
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
    if "made_from" not in info:  # It is, if a migration has met a damaged table.
        info["made_from"] = [group for group in derived_files(info) if group["files"]]
    return info


def derived_files(info: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each step's summaries and exports with their sources, in place of the marks that it had."""
    editions = []
    for name, step in info.get("steps", {}).items():
        held = step.get("tables", [])
        exports = [file for file in held if not re.fullmatch(r"(?!support\b).*\.parquet", file)]
        tables = [file for file in held if file not in exports]
        editions += [Source(kinds.EDITION, file, UNPINNED) for file in tables]
        inputs = [Source(kinds.FILE, file, UNPINNED) for file in STEP_INPUTS.get(name, [])]
        count = 0 if step.pop("behind", False) else None
        inputs.append(Source(kinds.CASES, "", UNPINNED, scope_of({"cases": count})))
        of_rows = CHANGED if step.pop("stale", False) else UNPINNED
        if "begun" in step:
            step.setdefault("commands", []).append({"options": step.pop("begun")})
        for mark in ("drawn_with", "unfinished"):
            step.pop(mark, None)
        rows = [Source(kinds.FILE, file, of_rows) for file in tables]
        columns = [Source(kinds.CASES_COLUMN, "*", UNPINNED, scope_of({"cases": None}))]
        split = [file for file in step.get("outputs", {}) if "_by_" in file]
        whole = [file for file in step.get("outputs", {}) if file not in split]
        yield {"files": whole, "sources": rows + inputs}
        yield {"files": split, "sources": rows + inputs + columns}
        yield {"files": exports, "sources": editions[len(editions) - len(tables) :] + inputs}
    robustness = [file for file in info.get("derived", []) if "robustness" in file and "." in file]
    yield {"files": REPORT + robustness, "sources": editions}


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
    if JITTERED in rows:  # Rows that are older than this column have no twins.
        rows = rows.fillna({JITTERED: ""})
    if table != TRACING:
        return rows
    return rows.assign(**{name: value for name, value in ADDED_COLUMNS.items() if name not in rows})


def old_record(run: Any, table: str) -> Record:
    """What is known of a table or a neuron file that has no record."""
    file = run.path / f"{table}.parquet"
    about = read_about(file)
    if "counted" in about:  # a neuron file
        data = about.get("data", {}).items()
        sources = {Source(kinds.DATA, json.dumps([name]), fingerprint(v)) for name, v in data}
        return Record({Source(kinds.CODE, "", about.get("code") or UNMARKED), *sources})
    codes = read_about(run.skipped_file(table)).get("code", {}) | about.get("code", {})
    record = Record(begun=list(begun_requests(run, table)))
    for method in methods_in(run, table, codes):
        code = codes.get(method, UNMARKED)
        fault = fault_of(run, table, code) if run.info["format"] < FORMAT else None
        record.sources.update(sources_of_method(method, code, fault))
    if record.sources and table in TABLE_INPUTS:
        record.sources.add(Source(kinds.EDITION, f"{TABLE_INPUTS[table]}.parquet", UNPINNED))
    if record.sources and run.info["format"] < FORMAT:
        for name in altered(run):
            record.sources.add(Source(kinds.QUESTION, "", CHANGED, scope_of({"id": name})))
    return record


def sources_of_method(method: str, code: str, fault: str | None) -> Iterator[Source]:
    scope = scope_of({"method": method} if method else {})
    yield Source(kinds.CODE, "", code, scope)
    if version(code):
        yield Source(kinds.UNCHECKED, "", CHANGED, scope)
    if fault:
        yield Source(kinds.FAULT, fault, CHANGED, scope)


def methods_in(run: Any, table: str, codes: dict[str, str]) -> set[str]:
    """The values of the column `method`, each of which has its own code; or else just ""."""
    methods = set(codes)
    with suppress(UserError), open_parquet(run.path / f"{table}.parquet") as file:
        if "" not in codes and "condition" in file.schema_arrow.names:
            for rows in run.stored(table, ["id", "method"]):
                methods.update(map(str, rows.method.unique()) if "method" in rows else [""])
    return methods


def begun_requests(run: Any, table: str) -> Iterator[dict[str, Any]]:
    for file in run.state.glob("parts/begun-*/0*.parquet"):
        if read_about(file).get("table") == table:
            rows, about = read_parquet(file)
            yield {"cells": about["cells"], "cases": [json.loads(key) for key in rows.key]}


def altered(run: Any) -> set[str]:
    """The ids of the questions whose cases were edited after they had been measured."""
    file = run.path / "cases.jsonl"
    return set(run.ledger.remembered("altered", [file], lambda: unsealed(run, file)))


def unsealed(run: Any, file: Path) -> set[str]:
    try:
        sealed = json.loads((run.path / SEAL).read_bytes())
        if sealed["file"] == file_hash(file):
            return set()
        then = {(tuple(json.loads(key)), value) for key, value in sealed["cases"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return set()
    with file.open(encoding="utf-8-sig") as lines:
        hashes = [digest({**json.loads(line), "columns": None}) for line in lines if line.strip()]
    now = set(zip((case.key for case in run.cases), hashes, strict=True))
    return {key[0] for key, _ in now ^ then} & {key[0] for key, _ in then}


def fault_of(run: Any, table: str, code: str) -> str | None:
    """If a table has rows that 89b75f4 or an earlier release measured wrongly: in which way."""
    if code != UNMARKED and not has_early_rows(run.info, table):
        return None
    is_scored = re.match(SCORING, table)
    if is_scored and run.info["precision"] in ("bfloat16", "float16"):
        return "the scored logits were rounded to 16 bits"
    if "exaone-4" in run.info["model"].lower():
        return "this model's attention window was put on all of its layers"
    if any(CONTROL_TOKEN.search(f"{case.question} {case.passage}") for case in run.cases):
        return "control tokens in a question or a passage were not read as text"
    if is_scored and any(WITHOUT_SPACES.match(case.target or "") for case in run.cases):
        return "a space was put before answers in a script that has none"
    return None


def has_early_rows(info: dict[str, Any], table: str) -> bool:
    """3520f13 gave a table its fingerprint when it added to it. The earlier releases' commands can
    still be told from its own, since they recorded `seconds` before `ran_on`."""
    found = False
    for step in info.get("steps", {}).values():
        if f"{table}.parquet" in step.get("tables", []):
            for command in step.get("commands", []):
                order = [name for name in command if name in ("seconds", "ran_on")]
                is_replaced = command.get("options", {}).get("overwrite")
                found = order == ["seconds", "ran_on"] or (found and not is_replaced)
    return found


def migrate(run: Any) -> None:
    """Bring a folder's files to today's format. The caller holds the run's lock, and then writes
    `run.info`. Each file is replaced whole, and a second time changes nothing. So after a kill the
    folder reads as before, and the next command starts again."""
    parts = [
        file for file in run.state.glob("parts/*/[0-9]*.parquet") if "skips" in read_about(file)
    ]
    for file in parts:
        upgrade_part(run, file)
    is_whole = True
    for file in run.table_files():
        try:
            if file.endswith(".parquet") and not run.ledger.sources_of(file):
                store_record(run, file.removesuffix(".parquet"))
        except UserError:  # It is damaged. The step that needs it says how to mend it.
            is_whole = False
    for group in run.info["made_from"]:
        group["sources"] = [pinned(run, Source(*source)) for source in group["sources"]]
        group["sources"] = [source for source in group["sources"] if source.hash != kinds.ABSENT]
        if altered(run):
            group["sources"].append(Source(kinds.MODEL, "", CHANGED))
    if is_whole:
        run.info["format"] = FORMAT


def pinned(run: Any, source: Source) -> Source:
    if source.scope == scope_of({"cases": None}):
        source = source._replace(scope=scope_of({"cases": len(run.cases)}))
    return run.ledger.pinned(source)


def with_cases(run: Any, record: Record, ids: set[str]) -> Record:
    """Old rows count as measured on the cases as they are now, unless those are known to differ.
    An edited script may have read any of the columns that they have."""
    ledger = run.ledger
    is_edited = any(version(source.hash) for source in record.of_kind(kinds.CODE))
    names = {name for case in run.cases for name in unwatched(case.columns)} if is_edited else ()
    scopes = {scope_of({"id": name}) for name in ids}
    sources = {s for s in record.sources if s.kind != kinds.QUESTION or s.scope in scopes}
    sources = {ledger.pinned(source) for source in sources} | {ledger.source(kinds.MODEL)}
    held = {case.id for case in run.cases}
    for name in ids:
        question = ledger.source(kinds.QUESTION, id=name)
        sources.add(question if name in held else question._replace(hash=CHANGED))
        sources.update(ledger.source(kinds.COLUMN, column, id=name) for column in names)
    return Record(sources, record.edition, record.begun)


def store_record(run: Any, table: str) -> None:
    """The record goes into the table's file of skips, so that the table need not be written."""
    file = run.path / f"{table}.parquet"
    skips, about = run.skips(table)
    if "made_from" in about or "made_from" in read_about(file):
        return
    ids = set(skips["id"])
    if "counted" in read_about(file):  # A neuron file does not name its cases.
        ids = {case.id for case in run.cases}
    else:
        ids.update(run.stored(table, KEY_COLUMNS).unique("id"))
    if table == TRACING:
        add_columns(file, run)
        skips = skips.assign(cell=skips.cell.map(upgraded_label)) if len(skips) else skips
    record = with_cases(run, old_record(run, table), ids)
    write_parquet(run.skipped_file(table), skips, record.as_about() | {"table": ""})


def add_columns(file: Path, run: Any) -> None:
    if not file.exists():
        return
    schema = joint_schema([file])
    added = [name for name in ADDED_COLUMNS if name not in schema.names]
    for name in added:
        schema = schema.append(pa.field(name, pa.scalar(ADDED_COLUMNS[name]).type))
    if added:
        write_chunks(file, run.stored(TRACING), schema, read_about(file))


def upgraded_label(label: str) -> str:
    """A skip names its experiment by its columns. It used to omit those at their added values."""
    columns = json.loads(label)
    added = {name: columns.pop(name, value) for name, value in ADDED_COLUMNS.items()}
    return json.dumps(columns | added)


def upgrade_part(run: Any, file: Path) -> None:
    """Rows and skips that a killed command has not merged into their table."""
    rows, about = read_parquet(file)
    if "made_from" in about:
        return
    table = re.sub(r"-[0-9a-f]{16}$", "", file.parent.name)
    if table == TRACING:
        about["skips"] = [[*key, upgraded_label(label), why] for *key, label, why in about["skips"]]
    record = old_part_record(run, table, about)
    ids = {*rows.get("id", []), *(skip[0] for skip in about["skips"])}
    about |= with_cases(run, record, ids).as_about()
    write_parquet(file, upgraded_rows(rows, table), about)


def old_part_record(run: Any, table: str, about: dict[str, Any]) -> Record:
    record = Record(begun=list(begun_requests(run, table)))
    for method, code in (about.get("code") or {"": UNMARKED}).items():
        fault = fault_of(run, table, code) if code == UNMARKED else None
        record.sources.update(sources_of_method(method, code, fault))
    return record
