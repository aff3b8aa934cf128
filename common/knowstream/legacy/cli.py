"""`knowstream.cli` as one module. Its scripts get the `Step` that they were written for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from knowstream.cli import start
from knowstream.cli.flags import *  # noqa: F403
from knowstream.cli.start import Command, command  # noqa: F401
from knowstream.legacy.step import Step
from knowstream.run.options import Caller

per_head = functools.partial(click.option, "--per-head", is_flag=True)


@contextmanager
def calling(dry_run: bool) -> Iterator[Caller]:
    with start.calling(dry_run) as caller:
        yield caller


def script(name: str, doc: str | None, analysis: bool = True) -> Callable[[Any], click.Command]:
    return start.script(name, doc, analysis, Step)
