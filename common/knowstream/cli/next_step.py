"""The `Next:` line, which names the command that usually follows a step."""

from __future__ import annotations

import shlex
from itertools import pairwise

import click

from knowstream.cli.step import Step
from knowstream.run.options import SCRIPTS

FOLLOWING = dict(pairwise(SCRIPTS)) | {"dial": "dial", "gates": "peers"}


def show(step: Step) -> None:
    """The report follows a step that has no other successor."""
    options = step.options
    name = step.name.removesuffix(step.suffix) if step.selection else step.name
    if name not in FOLLOWING:
        click.echo(f"Next: {shlex.join(['knowstream', 'report', str(options.run)])}")
        return
    words = ["knowstream", FOLLOWING[name].replace("_", "-"), "--run", str(options.run)]
    if options.untrained:
        words.append("--untrained")
    if step.selection not in (None, "kape"):
        words += ["--neurons", str(step.run.path / f"{step.selection}.parquet")]
    if options.remote:
        words.append("--remote")
    if options.host:
        words += ["--host", options.host]
    click.echo(f"Next: {shlex.join(words)}")
