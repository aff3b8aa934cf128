"""The text of a user's function, which has to be that of the code that runs.

Python runs a function from memory, while fingerprints and nnsight both read its text. nnsight also
keeps every trace that it has compiled, by file and line. All three have to agree, also when a file
is edited while a command runs, or between two commands in one IPython process.
"""

from __future__ import annotations

import ast
import inspect
import linecache
import sys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import Any

import psutil

from knowstream.errors import UserError

PINNED: dict[str, str] = {}  # by file
IMPORTED: dict[str, tuple[Any, str]] = {}  # by file, a module's `__spec__` and its syntax then
CHECKED: set[str] = set()  # the modules that this command has found unchanged


def pin(file: str, text: str) -> None:
    """From now on, this is the file's text for everything in this process."""
    PINNED[file] = text
    linecache.cache[file] = 0, None, text.splitlines(keepends=True), file  # with no time, it stays
    caches = sys.modules.get("nnsight.tracing.globals")
    if caches and caches.SOURCES.get(file, text) != text:
        del caches.SOURCES[file]
        for place in [place for place in caches.BLOCKS if place[0] == file]:
            del caches.BLOCKS[place]


def text_on_disk(file: str) -> str:
    return "".join(linecache.updatecache(file))


def text_of(function: Any) -> str:
    """The text of the file or notebook cell in which a function stands."""
    code = function.__code__
    file = code.co_filename
    refuse_edited_module(function.__globals__)
    text = PINNED.get(file)
    if text is None or code not in compiled(text):
        if "__file__" not in function.__globals__ or not Path(file).is_file():  # it is a cell
            return "".join(linecache.getlines(file))
        text = text_on_disk(file)
        is_newer = Path(file).stat().st_mtime > psutil.Process().create_time()
        if is_newer and code not in compiled(text):
            raise not_reloaded(file)
    pin(file, text)
    return text


def refuse_edited_module(names: dict[str, Any]) -> None:
    """`names` are a module's globals. Its constants, too, stay as they were until it is reloaded,
    which gives it a new `__spec__`."""
    spec, file = names.get("__spec__"), names.get("__file__")
    if not spec or not file or file in CHECKED or not file.endswith(".py"):
        return
    try:
        syntax = ast.dump(ast.parse(Path(file).read_bytes()))
    except (OSError, SyntaxError):
        return
    if file in IMPORTED and IMPORTED[file][0] is spec and IMPORTED[file][1] != syntax:
        raise not_reloaded(file)
    IMPORTED[file] = spec, syntax
    CHECKED.add(file)


def not_reloaded(file: str) -> UserError:
    return UserError(
        f"{file} has changed since Python loaded it, so its old code would run. Run or reload that "
        "file again, or restart Python."
    )


def begin_command(file: str, text: str) -> None:
    """The script keeps the text with which it was loaded. Its modules are read anew."""
    PINNED.clear()
    CHECKED.clear()
    CHECKED.add(file)
    pin(file, text)


@lru_cache(maxsize=32)
def compiled(text: str) -> frozenset[CodeType]:
    """The code of every function in a file."""
    try:
        return frozenset(codes_in(compile(text, "", "exec", dont_inherit=True)))
    except SyntaxError:
        return frozenset()


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """This code, and that of the functions within it."""
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from codes_in(constant)
