"""What a script's code reads: columns of the cases, an experiment's data, and files.

Only what was read can have shaped a result. So a new column of the input, or data for further
cases, makes no stored row out of date.
"""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from knowstream.run.fingerprint import PACKAGE, is_installed

EVERY = "*"  # stands for all keys of a dict, where it was read as a whole
ANY = "?"  # stands for the question whether it has a key at all
NOT_DATA = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib/", "/usr/share/")
# What these parts of libraries open is their own: packages, and kernels that they have compiled.
MACHINERY = {"importlib", "importlib_metadata", "nnsight", "triton", "_inductor", "_dynamo"}


@dataclass
class Reads:
    columns: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)  # as the code has named them


WATCHING: list[Reads] = []  # the last one is told


@contextmanager
def watching(reads: Reads) -> Iterator[None]:
    listen_for_opened_files()
    WATCHING.append(reads)
    try:
        yield
    finally:
        WATCHING.pop()


class Watched(dict):
    """A dict that tells `note` each key that is looked up in it."""

    __slots__ = ("note",)

    def __init__(self, entries: Any = (), note: Callable[[Any], None] = lambda key: None) -> None:
        super().__init__(entries)
        self.note = note

    def __getitem__(self, key: Any) -> Any:
        self.note(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self.note(key)
        return super().__contains__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        self.note(key)
        return super().get(key, default)

    def __bool__(self) -> bool:
        self.note(ANY)
        return super().__len__() > 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A server gets a plain dict, and may read any of it."""
        return dict, (list(self.items()),)


def reading_every_key(method: Callable) -> Callable:
    def noted(self: Watched, *arguments: Any) -> Any:
        self.note(EVERY)
        return method(self, *arguments)

    return noted


WHOLE = ["keys", "values", "items", "copy", "pop", "setdefault", "__iter__", "__reversed__"]
WHOLE += ["__len__", "__eq__", "__repr__", "__or__", "__ror__"]
for name in WHOLE:
    setattr(Watched, name, reading_every_key(getattr(dict, name)))


def unwatched(entries: dict[Any, Any]) -> dict[Any, Any]:
    """The same entries, for the package's own use."""
    return dict(dict.items(entries))


def note_column(name: Any) -> None:
    if WATCHING:
        WATCHING[-1].columns.add(EVERY if name is ANY else str(name))


def note_opened_file(event: str, arguments: tuple[Any, ...]) -> None:
    """Python calls this for every file that is opened or folder that is listed, and for more."""
    if event not in ("open", "os.listdir", "os.scandir") or not WATCHING:
        return
    path = arguments[0] or "."
    is_written = event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT)
    if isinstance(path, int) or is_written:
        return
    name = os.fsdecode(path)
    is_data = not name.endswith((".py", ".pyc")) and not name.startswith(NOT_DATA)
    if is_data and is_opened_by_user(callers()) and not is_installed(name):
        WATCHING[-1].files.add(name)


def callers() -> Iterator[str]:
    """The files of the code that has opened a file, the innermost first."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_filename != __file__:
            yield frame.f_code.co_filename
        frame = frame.f_back


def is_opened_by_user(files: Iterable[str]) -> bool:
    """Whether the user's code opens it, perhaps through a library such as numpy, but not through
    knowstream, an import or a pass of the model."""
    for file in files:
        if file.startswith("<frozen importlib"):
            return False
        if file.startswith("<frozen"):
            continue
        if not is_installed(file):
            return True
        if MACHINERY & set(Path(file).parts) or Path(file).resolve().is_relative_to(PACKAGE):
            return False
    return False


@cache
def listen_for_opened_files() -> None:
    """Once is enough, and it cannot be undone."""
    sys.addaudithook(note_opened_file)
