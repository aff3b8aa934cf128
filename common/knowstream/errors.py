"""Errors that the user can put right."""

import click


class UserError(click.ClickException):
    """Shown as one line, without a traceback. The message names the cause and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))


class NothingToDo(UserError):
    """A step has no usable case. `knowstream all` goes on to the next step."""


class NoGradients(UserError):
    """The server runs this key's jobs in its sandbox, where there are none."""


def warn(message: str) -> None:
    click.echo(f"Warning: {message}", err=True)
