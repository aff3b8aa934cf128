"""`knowstream.closing`."""

from __future__ import annotations

from typing import Any

from knowstream.cli.step import UNRECORDED  # noqa: F401
from knowstream.run.journal import ABANDONED_SECONDS  # noqa: F401
from knowstream.run.journal import delete_abandoned_files as sweep  # noqa: F401


def finish(step: Any, results: dict[str, Any]) -> None:
    step.finish(results)


def drawn_with(step: Any) -> str:
    return step.drawn_with()


def record(step: Any) -> None:
    step.record()
