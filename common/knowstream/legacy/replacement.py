"""`knowstream.results.replacement`."""

from __future__ import annotations

from pathlib import Path

from knowstream.run.folder import COMMITTED, Run  # noqa: F401


def replace_run(run: Run, staged: Path) -> None:
    run.replace_with(staged)


def complete_replacement(run: Run) -> None:
    run.complete_replacement()
