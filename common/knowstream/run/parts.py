"""Finished batches, each in a file of its own until they are merged into a result.

A part appears whole or not at all and is never changed by another process, so any number of them
can write at once and be killed at any time.
"""

from __future__ import annotations

import json
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from knowstream.errors import UserError
from knowstream.files.storage import read_parquet, write_parquet
from knowstream.run.folder import Run


class Parts:
    def __init__(self, run: Run, name: str) -> None:
        self.run = run
        self.folder = run.state / "parts" / name

    def files(self) -> list[Path]:
        """The oldest first."""
        return sorted(self.folder.glob("[0-9]*.parquet"))

    def add(self, rows: pd.DataFrame, about: dict[str, Any], replacing: Path | None = None) -> Path:
        file = replacing or self.folder / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.parquet"
        if not self.run.is_dry:
            with self.run.locked():
                write_parquet(file, rows, about)
        return file

    def add_records(self, records: list[Any], about: dict[str, Any]) -> None:
        """Plain values, which need not have the same fields."""
        self.add(pd.DataFrame({"json": [json.dumps(record) for record in records]}), about)

    def read(self) -> list[tuple[pd.DataFrame, dict[str, Any]]]:
        with self.run.locked():
            return [(rows, about) for _, rows, about in self.each()]

    def each(
        self, columns: list[str] | None = None
    ) -> Iterator[tuple[Path, pd.DataFrame, dict[str, Any]]]:
        """One part after another, for a caller that holds the run's lock. A part that cannot be
        read is left out, and so its work is done again."""
        for file in self.files():
            try:
                yield file, *read_parquet(file, columns)
            except UserError:
                continue

    def records(self) -> list[tuple[list[Any], dict[str, Any]]]:
        return [([json.loads(text) for text in rows["json"]], about) for rows, about in self.read()]

    def clear(self) -> None:
        if not self.run.is_dry:
            with self.run.locked():
                shutil.rmtree(self.folder, ignore_errors=True)
