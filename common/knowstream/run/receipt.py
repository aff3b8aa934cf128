"""What a finished command read, wrote and printed, so that repeating it takes no time."""

from __future__ import annotations

import inspect
import json
import linecache
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import click

from knowstream.files.storage import stamp, write_json
from knowstream.hashing import digest
from knowstream.run.fingerprint import PACKAGE, describe
from knowstream.run.folder import Run

REDRAWN = "Everything asked for was measured already; the summaries are redrawn."
REDRAW = click.Option(
    ["--redraw"], is_flag=True, help="Make the files again from the rows, even if nothing is new."
)


class Receipt:
    """A step has one receipt, of its last command. It holds while that command's `settings` are
    the same, and no file that it lists has been written, made or deleted."""

    def __init__(self, run: Run, name: str) -> None:
        self.file = run.state / "receipts" / f"{name}.json"
        self.printed: list[tuple[str, bool]] = []  # texts, and whether each went to stderr

    def replay(self, reason: str, *settings: Any) -> bool:
        """Whether the receipt holds. If so, this prints `reason` and the command's old output."""
        try:
            stored = json.loads(self.file.read_bytes())
            printed = [(str(text), bool(is_error)) for text, is_error in stored["printed"]]
            stamps = {name: stamp(Path(name)) for name in stored["stamps"]}
            if (stored["settings"], stored["stamps"]) != (digest(*settings), stamps):
                return False
        except (OSError, ValueError, KeyError, TypeError):
            return False
        click.echo(f"{reason} --redraw writes the files again. Last time, this command printed:")
        for text, is_error in printed:
            click.echo(text.replace(f"{REDRAWN}\n", ""), nl=False, err=is_error)
        return True

    @contextmanager
    def listening(self, is_wanted: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Keep what is printed whenever `is_wanted()`."""

        def keep(text: str, is_error: bool) -> None:
            if is_wanted():
                self.printed.append((text, is_error))

        out: Any = Tee(sys.stdout, lambda text: keep(text, False))
        errors: Any = Tee(sys.stderr, lambda text: keep(text, True))
        with redirect_stdout(out), redirect_stderr(errors):
            yield

    def write(self, stamps: dict[Path, list[int] | None], *settings: Any) -> None:
        named = {str(file.absolute()): numbers for file, numbers in stamps.items()}
        receipt = {"settings": digest(*settings), "stamps": named, "printed": self.printed}
        if any(text and not is_error for text, is_error in self.printed):
            with suppress(OSError, UnicodeError):  # a report may be of a folder that is read-only
                write_json(self.file, receipt)


class Tee:
    """A stream that also hands each text to a function."""

    def __init__(self, stream: Any, listener: Callable[[str], None]) -> None:
        self.stream, self.listener = stream, listener

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        written = self.stream.write(text)
        if isinstance(text, str):
            self.listener(text)
        return written


def stamps_of(files: Iterable[Path]) -> dict[Path, list[int] | None]:
    return {file: stamp(file) for file in files}


def state_of(files: Iterable[Path]) -> str:
    """A hash that changes when one of these files does, or the list of them."""
    return digest(sorted((str(file.absolute()), stamp(file)) for file in files))


def code_state(main: Callable) -> str:
    """A hash of a script's text, of what it uses from the user's other modules, and of knowstream.
    Code that cannot be described gets a new one each time, and so always runs."""
    main = inspect.unwrap(main)
    package = state_of([*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.txt")])
    try:
        return digest(linecache.getlines(inspect.getfile(main)), describe(main, {}), package)
    except Exception:
        return uuid.uuid4().hex
