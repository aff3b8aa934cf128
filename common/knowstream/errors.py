"""What the user is told: errors that they can put right, warnings and progress."""

import sys
from collections.abc import Iterable
from typing import Any

import click
from tqdm import tqdm


class UserError(click.ClickException):
    """Shown as one line, without a traceback. The message names the cause and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows."""
        return [f"Error: {self.message}"]


class NothingToDo(UserError):
    """A step has no usable case. `knowstream all` goes on to the next step."""

    lack = "usable case"


class NoGradients(UserError):
    """The server runs this API key's jobs in its sandbox, where gradients do not flow."""


class NotApplicable(UserError):
    """A choice cannot be made for this model or run. `knowstream robustness` goes on without it."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause} {fix}")
        self.cause = cause


class Stopped(Exception):
    """A step ends early, and nothing is wrong: it is a dry run, or one shard among several."""

    def __init__(self, message: str, complete: bool = False) -> None:
        super().__init__(message)
        self.complete = complete


def warn(message: str) -> None:
    click.echo(f"Warning: {message}", err=True)


def gist(error: BaseException) -> str:
    """The first line of a library's message."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200].rstrip(".")


def progress(items: Iterable[Any] | None, name: str, unit: str, total: int | None = None) -> Any:
    """A bar for work that turns out to be long. In a log file it moves once a minute."""
    pause = 1 if sys.stderr.isatty() else 60
    return tqdm(items, name, total, unit=unit, mininterval=pause, delay=2)
