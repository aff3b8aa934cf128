"""The end of a step: record it in run.json, and tell the user what came of it."""

from __future__ import annotations

import json
import shlex
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click
import pandas as pd

from knowstream.errors import warn
from knowstream.hashing import digest
from knowstream.run.engine import versions
from knowstream.run.options import SCRIPTS
from knowstream.run.replacement import replace_run

if TYPE_CHECKING:
    from knowstream.step import Step

UNRECORDED = ("run", "remote", "host", "dry_run", "caller")
ABANDONED_SECONDS = 600


def finish(step: Step, results: dict[str, pd.DataFrame]) -> None:
    counts = [(*what, count) for what, count in sorted(step.skipped.items())]
    skipped = pd.DataFrame(counts, columns=["condition", "reason", "cases"])
    if len(skipped):
        step.outputs.summary(f"{step.name}_skipped", skipped, "What was left out, and why.")
    record(step)
    step.engine.close()
    for parts in step.attempts:
        parts.clear()
    step.held.close()
    files = [name for name in step.written if (step.run.path / name).exists()]
    path = (step.replaces or step.run).path
    if step.replaces and not step.options.caller.in_all:
        replace_run(step.replaces, step.run.path)
        step.run, step.replaces = step.replaces, None
    sweep(step.run.path)
    if not step.changed:
        click.echo("Everything asked for was measured already; the summaries are redrawn.")
    for title, table in {**results, "Left out, wholly or in part": skipped}.items():
        if len(table):
            click.echo(f"\n{title}\n{table.to_string(index=False, na_rep='')}")
    click.echo(f"\nWrote in {step.run.path}: {', '.join(files + step.outputs.listing())}")
    later = [*list(SCRIPTS)[list(SCRIPTS).index(step.name) + 1 :]] if step.name in SCRIPTS else []
    folder = shlex.quote(str(path))
    following = f"{later[0].replace('_', '-')} --run" if later else "report"
    if step.selection not in (None, "kape"):
        folder += f" --neurons {shlex.quote(str(path / f'{step.selection}.parquet'))}"
    remote = " --remote" if later and step.options.remote else ""
    remote += f" --host {step.options.host}" if remote and step.options.host else ""
    click.echo(f"Next: knowstream {following} {folder}{remote}")


def drawn_with(step: Step) -> str:
    """What a step's summaries depend on, beside its rows."""
    return digest(
        str(sorted(step.own_options.items())), step.options.key_source, len(step.run.cases)
    )


def record(step: Step) -> None:
    given = {**vars(step.options), **step.own_options}
    options = {
        name: json.loads(json.dumps(value, default=str))  # paths become text
        for name, value in given.items()
        if value is not None and name not in UNRECORDED
    }
    seconds = round(time.monotonic() - step.started, 1)
    command = {"options": options, "seconds": seconds, **step.engine.ran()}
    unfinished = step.begun.unfinished()
    for line in unfinished:
        warn(
            f"the summaries hold part of another experiment ({line}). Short prompts are measured "
            "first, so finish its command before you quote it."
        )
    takes_all = step.name == "build_passages" or step.sample() == {c.id for c in step.run.cases}
    with step.run.editing() as info:
        entry = info.setdefault("steps", {}).setdefault(step.name, {})
        if step.changed:
            entry.setdefault("commands", []).append({**command, "versions": versions()})
        earlier, stale = entry.get("outputs", {}), entry.get("stale", step.changed)
        entry.update(drawn_with=drawn_with(step), unfinished=unfinished)
        if takes_all:
            entry.pop("behind", None)
        if step.drawn_from is None or entry.get("stale") == step.drawn_from:
            entry.pop("stale", None)  # or else another command has added rows meanwhile
        outdated = [name for name in earlier if stale and name not in step.outputs.files]
        for name in outdated:
            step.run.discard(name)
            del earlier[name]
        if outdated and step.options.key_source:
            warn(
                "summaries of other key sources, or of all, lacked the new rows and are gone. "
                "The same command without --key-source draws them again."
            )
        entry["outputs"] = {**earlier, **step.outputs.files}


def sweep(folder: Path) -> None:
    """Delete the half-written files that killed commands left."""
    for pattern in ("", "figures/", ".state/**/"):
        with suppress(OSError):  # another command may be at work there
            for file in folder.glob(f"{pattern}.*.????????.part"):
                if time.time() - file.stat().st_mtime > ABANDONED_SECONDS:
                    file.unlink()
