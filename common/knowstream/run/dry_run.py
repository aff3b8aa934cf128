"""--dry-run: what a command would compute, and about how long that would take.

The command runs as ever, but on a scratch copy of the run folder, and no measurement is made.
"""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import click
import pandas as pd

from knowstream.cases.case import Case
from knowstream.data.text import words
from knowstream.run.folder import UNTRAINED, Run
from knowstream.run.options import Caller


def copy_of(folder: Path, scratch: Path) -> Path:
    """What a step reads of a run folder, copied once."""
    if not (copy := scratch / "run").exists():
        copy_files(Run(folder), copy)
        if (folder / UNTRAINED / "run.json").is_file():
            copy_files(Run(folder / UNTRAINED), copy / UNTRAINED)
    return copy


def copy_files(run: Run, copy: Path) -> None:
    copy.mkdir()
    for name in ("*.json", "cases.jsonl", "*.parquet"):
        for file in run.path.glob(name):
            shutil.copyfile(file, copy / file.name)
    if run.state.is_dir():
        unread = shutil.ignore_patterns("*.lock", "*.part", "jobs")
        shutil.copytree(run.state, copy / ".state", ignore=unread, copy_function=shutil.copyfile)


class Rewording:
    """A text stream that passes on what is written to it, after changing it."""

    def __init__(self, stream: Any, change: Callable[[str], str]) -> None:
        self.stream, self.change = stream, change

    def write(self, text: str) -> Any:
        return self.stream.write(self.change(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def naming_the_folder(caller: Caller, scratch: Path) -> Iterator[None]:
    """Whatever is printed or raised names the user's folder in the place of its scratch copy."""

    def change(text: str) -> str:
        return text.replace(str(scratch / "run"), str(caller.folder))

    out: Any = Rewording(sys.stdout, change)
    err: Any = Rewording(sys.stderr, change)
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    except click.ClickException as error:
        vars(error)["message"] = change(error.message)
        raise
    except OSError as error:
        if error.filename:
            error.filename = change(str(error.filename))
        raise
    finally:
        caller.unusable[:] = map(change, caller.unusable)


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
