"""What the user is told: errors that they can put right, warnings and progress."""

import sys
from collections.abc import Iterable
from typing import Any

import click
from tqdm import tqdm

from knowstream.model.mistakes import NEURONS, OTHER_GPUS, WHOLE_ATTENTION

LACKS = {
    NEURONS: (
        "This model has no MLP neurons that knowstream can name, so 06, 07 and 11 cannot run. In a "
        "mixture of experts, each token goes to other neurons. If it is a dense model, name its "
        "activation module in a Layout (docs/models.md)."
    ),
    WHOLE_ATTENTION: (
        "This model's heads are divided between GPUs (tensor parallelism), and a trace sees only "
        "some of them. So 02, 03, 10 and 13 cannot run, since they look inside attention. For "
        "those, use a deployment that divides the model by layers, as --device auto does."
    ),
    OTHER_GPUS: (
        "The server moves whatever a trace reads to its first GPU, as ndif 0.1.2 does. In this "
        "model's other layers, no trace can then reach the neurons, or what attention and MLP add. "
        "So 06, 07, 08 and 11 cannot run, and 05 and 12 need --components residual."
    ),
}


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


class CannotRun(NothingToDo):
    """The model or its server lacks something that a step needs."""

    def __init__(self, lack: str) -> None:
        super().__init__(LACKS[lack])
        self.lack = lack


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
