"""`knowstream.writing`."""

from __future__ import annotations

from typing import Any

from knowstream.run import writer
from knowstream.run.writer import *  # noqa: F403


class Writer(writer.Writer):  # type: ignore[no-redef]
    def __init__(self, step: Any, recipe: Any) -> None:
        super().__init__(step.engine, recipe)
