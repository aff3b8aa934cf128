"""What a step prints at its end: its finding, and its tables with what their numbers mean."""

from __future__ import annotations

import shutil
import sys
import textwrap
from collections.abc import Callable
from typing import Any

import click
import pandas as pd

from knowstream.results.counts import Counts
from knowstream.results.reporting import Printed
from knowstream.results.rounding import is_below
from knowstream.results.stats import SMALLEST_SET
from knowstream.run.neurons import FEW_QUESTIONS

EDITED = (
    "This script is edited, so its own sentence on what it found is left out. Check that the "
    "wording still fits, and then give step.conclude checked=True."
)
UNFINISHED = "The experiment is unfinished, so nothing is concluded from it."
INTERVALS = "Brackets hold 95% intervals."
NO_INTERVALS = (
    f"An interval needs {FEW_QUESTIONS} questions in all, and no data set under {SMALLEST_SET}."
)
N_COUNTS = "n counts questions or facts, each once, however many cases it has."
BELOW = (
    '"below x" is a mean that is nearer to zero than x, by which rounding moves one question\'s '
    "value. It has no sign or rank."
)
WIDEST = 100


class Closing:
    def __init__(self) -> None:
        self.is_released: Callable[[], bool] = lambda: False  # whether the script is unedited
        self.sentences: list[str] = []
        self.withholds = False  # whether it has left out a sentence of an edited script
        self.is_unfinished = False  # whether an experiment of this command is
        self.reports: list[Printed] = []
        self.roundings: list[str] = []  # a sentence for each table in 16 bits
        self.is_shown = False

    def conclude(self, finding: Callable[[], list[str]], checked: bool) -> None:
        """An edit can change what the numbers mean, so the old wording is then not even tried."""
        if checked or self.is_released():
            self.sentences += finding()
        else:
            self.withholds = True

    def show(self, tables: dict[str, pd.DataFrame], skipped: pd.DataFrame, counts: Counts) -> None:
        """A script's own sentences take the place of its reports' plain ones."""
        plain = [sentence for report in self.reports for sentence in report.sentences]
        sentences = self.sentences or plain
        if self.withholds:
            sentences = [*sentences, EDITED]
        if self.is_unfinished:
            sentences = [UNFINISHED]
        if sentences:
            click.secho("\n" + "\n".join(map(wrapped, sentences)), bold=True)
        reported = [(report.title, report.table) for report in self.reports]
        means: list[dict[str, Any]] = []
        for title, table in [*reported, *tables.items()]:
            if len(table):
                show_table(title, table)
                for line in counts.explain(table):
                    click.echo(wrapped(f"  {line}", indent="    "))
                means += table.attrs.get("means", [])
        if means:
            has_interval = {pd.notna(mean["low"]) for mean in means if pd.notna(mean["mean"])}
            notes = [N_COUNTS]
            if True in has_interval:
                notes.append(INTERVALS)
            if False in has_interval:
                notes.append(NO_INTERVALS)
            if any(map(is_below, means)):
                notes.append(BELOW)
            click.echo("\n" + wrapped(" ".join(notes)))
        if self.roundings:
            click.echo("\n" + wrapped(" ".join(self.roundings)))
        if len(skipped):
            show_table("Left out, wholly or in part", skipped)
        self.is_shown = True


def show_table(title: str, table: pd.DataFrame) -> None:
    if {"low", "high", "n"} <= {*table} and pd.api.types.is_numeric_dtype(table["n"]):
        enough = table["n"] >= FEW_QUESTIONS
        table = table.assign(low=table["low"].where(enough), high=table["high"].where(enough))
        table = table if enough.any() else table.drop(columns=["low", "high"])
    click.echo(f"\n{title}\n{table.to_string(index=False, na_rep='')}")


def wrapped(text: str, indent: str = "") -> str:
    """A log file gets a sentence on one line, so that it can be searched."""
    if not sys.stdout.isatty():
        return text
    width = min(shutil.get_terminal_size().columns, WIDEST)
    return textwrap.fill(text, width, subsequent_indent=indent, break_on_hyphens=False)
