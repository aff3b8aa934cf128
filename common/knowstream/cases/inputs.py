"""Rows from any input: a file, a folder that `datasets` saved, or the Hugging Face Hub."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from knowstream.cases.rows import Columns, Row
from knowstream.errors import UserError, gist
from knowstream.files.decoding import Record, reading
from knowstream.files.formats import records_and_faults
from knowstream.files.storage import write_file
from knowstream.files.typed_values import typed_records
from knowstream.hashing import digest

# The arguments of `datasets.load_dataset` for each short name. The splits are those with answers.
NAMED: dict[str, dict[str, str]] = {
    "nq": {"path": "google-research-datasets/nq_open", "split": "validation"},
    "triviaqa": {"path": "mandarjoshi/trivia_qa", "name": "rc.nocontext", "split": "validation"},
    "hotpotqa": {"path": "hotpotqa/hotpot_qa", "name": "distractor", "split": "validation"},
    "knowns": {
        "path": "json",
        "data_files": "https://rome.baulab.info/data/dsets/known_1000.json",
        "split": "train",
    },
    # By its name this repository needs a loading script, which `datasets` no longer runs.
    "wikipedia": {
        "path": "parquet",
        "data_files": "hf://datasets/facebook/wiki_dpr/data/psgs_w100/no_embeddings/*.parquet",
        "split": "train",
    },
}
SUFFIX = re.compile(r"(\.(jsonl?|ndjson|csv|tsv|txt|md|parquet|xlsx))?(\.gz)?$", re.IGNORECASE)
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
SAVED = ("state.json", "dataset_dict.json")
FROM_PYTHON = ".from-python/notebook.jsonl"  # holds rows that were given as Python objects


class Input:
    """What the user wrote: a path, a short name, `FOLDER:SPLIT` or `ORG/NAME[:CONFIG]:SPLIT`."""

    def __init__(self, given: str | Path) -> None:
        self.given = str(given)
        self.path = Path(given).expanduser()
        self.parts: list[str] = []  # the config and the split
        if not self.path.exists() and ":" in self.given:
            first, *self.parts = self.given.split(":")
            self.path = Path(first).expanduser()
        self.saved = any((self.path / name).is_file() for name in SAVED)
        self.named = str(self.path) in NAMED and not (self.saved or self.path.is_file())
        has_suffix = SUFFIX.sub("", self.path.name) != self.path.name
        hub_id = HUB_ID.fullmatch(self.path.as_posix()) and not self.given.startswith(".")
        if self.parts:
            self.hosted = bool(hub_id) and not self.saved
        else:  # `data/nq` is a mistyped path, if there is a folder `data`
            self.hosted = bool(hub_id) and not has_suffix and not self.path.parent.exists()
        if not (self.named or self.hosted or self.saved):
            self.path = Path(given).expanduser()
        if self.path.match(FROM_PYTHON):  # the user has never heard of that file
            self.given = "Your input"

    @property
    def is_dataset(self) -> bool:
        """Whether the `datasets` library reads it."""
        return self.named or self.hosted or self.saved

    @property
    def name(self) -> str:
        """What the data set is called in ids and tables."""
        name = "-".join([SUFFIX.sub("", self.path.absolute().name), *self.parts])
        return f"{name}-file" if name == "average" else name  # summaries have a row so named

    @cached_property
    def dataset(self) -> Any:
        import datasets

        *config, split = self.parts or [""]
        try:
            if self.saved:
                loaded = datasets.load_from_disk(self.path)
                if isinstance(loaded, dict) and split in loaded:
                    loaded = loaded[split]
            else:
                asked = {"path": self.path.as_posix()}
                if self.named:
                    asked |= NAMED[str(self.path)]
                if asked.get("data_files", "").startswith("http"):
                    asked["data_files"] = str(downloaded(asked["data_files"]))
                if config:
                    asked["name"] = config[0]
                if split:
                    asked["split"] = split
                loaded = datasets.load_dataset(**asked)
        except Exception as error:  # the library raises many different types
            raise UserError(
                f"Cannot load the data set {self.given} ({gist(error)}). Check the name, written "
                "ORG/NAME:CONFIG:SPLIT, and the network; or give the path of a file."
            ) from None
        if not isinstance(loaded, dict):
            return loaded
        if len(loaded) > 1 or split:
            raise UserError(
                f"{self.path} has the splits {', '.join(loaded)}. Choose one, as in "
                f"{self.path}:{next(reversed(loaded))}."
            )
        return next(iter(loaded.values()))

    def records(self, header_words: set[str]) -> Iterator[Record]:
        if self.is_dataset:
            return typed_records(self.dataset.with_format(None), self.dataset.data.schema)
        return records_and_faults(self.path, header_words)

    def rows(self, columns: Columns, *fields: str) -> Iterator[Row]:
        """A table's header line is recognised by having one of `fields`."""
        words = {*fields, *(columns.names.get(field, field) for field in fields)}
        empty = True
        for place, values in self.records(words):
            for row in unfold(Row(values, f"{self.given}, {place}", columns)):
                empty = False
                yield row
        if empty:
            raise UserError(f"{self.given} has no rows. Give a file with at least one.")

    def fingerprint(self) -> str:
        """Changes when the content does."""
        if self.is_dataset:
            return str(self.dataset._fingerprint)
        with reading(self.path), self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def downloaded(url: str) -> Path:
    """A JSON file, fetched once. `datasets` reads URLs only with aiohttp, which it lacks."""
    import httpx
    import huggingface_hub

    file = huggingface_hub.cached_assets_path("knowstream") / f"{digest(url)}.json"
    if not file.exists():
        reply = httpx.get(url, follow_redirects=True, timeout=30).raise_for_status()
        write_file(file, json.dumps(reply.json()))  # so that a proxy's error page is not kept
    return file


def unfold(row: Row) -> Iterator[Row]:
    """The row itself; or, for an article of SQuAD, one row for each of its questions."""
    paragraphs = row.fields.get("paragraphs")
    if not isinstance(paragraphs, list) or row.names("question"):
        yield row
        return
    for paragraph in map(row.within, paragraphs):
        shared = {"title": row.get("title"), "context": paragraph.get("context")}
        for asked in paragraph.get("qas") or []:
            yield row.within({**shared, **row.within(asked).written})
