"""--dry-run: what a command would compute, and about how long that would take.

The command runs as ever, but it measures nothing, and its run is a `DryRun`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click
import pandas as pd

from knowstream.cases.case import Case
from knowstream.cases.text import words
from knowstream.run.folder import Run


class DryRun(Run):
    """A run that reads its folder, and keeps every change in memory. It takes no lock."""

    is_dry = True

    @contextmanager
    def locked(self, name: str = "") -> Iterator[None]:
        yield

    awaited = claimed = locked

    @contextmanager
    def editing(self) -> Iterator[dict[str, Any]]:
        yield self.info

    def reload(self) -> None:
        pass

    def discard(self, name: str) -> None:
        pass

    discard_skips = discard

    def write_cases(self, cases: list[Case]) -> None:
        self.cases = cases


def stand_in_answer(case: Case) -> str:
    """For a case that is not answered yet, so that later steps have a key and a target to count."""
    passage = case.passage or ""
    first = next((passage[w.start : w.end] for w in words(passage) if w.text.isalnum()), "unknown")
    return case.planted or first


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def show(
    estimates: list[dict[str, Any]], unusable: Sequence[str] = (), is_shard: bool = False
) -> None:
    """`unusable` has a message for each step that could measure nothing."""
    click.echo("\nDry run: nothing was measured, and the run folder is unchanged.")
    for message in unusable:
        click.echo(message)
    if not estimates:
        if is_shard:
            click.echo("This shard has nothing to measure. Other shards may have.")
        elif unusable:
            click.echo("There is nothing that this command would measure.")
        else:
            click.echo("Everything asked for is measured already.")
        return
    table = pd.DataFrame(estimates)
    basis = table.pop("basis").iloc[0]
    table = table.groupby(table.columns[0], as_index=False, sort=False).sum()  # a fit's many steps
    if len(table) > 1:
        table.loc[len(table)] = ["total", *table.iloc[:, 1:].sum()]
    table["time"] = table.pop("seconds").map(duration)
    table = table.astype(dict.fromkeys(table.columns[1:-1], int))
    click.echo(table.to_string(index=False))
    click.echo(f"The time is an estimate {basis}. Loading, retrieval and drawing are not in it.")
