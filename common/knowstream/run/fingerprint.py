"""Hashes of a script's code and data, so that rows of an edited one never pass for the old ones.

A fingerprint covers some functions, and the helpers, classes and constants that they name, also in
the user's other modules. It leaves out comments, docstrings, annotations, layout and installed
libraries, and is the same on every Python.
"""

from __future__ import annotations

import ast
import dis
import hashlib
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

from knowstream.errors import UserError
from knowstream.hashing import digest
from knowstream.run.script_text import codes_in, refuse_edited_module, text_of

PACKAGE = Path(__file__).resolve().parent.parent
LIBRARIES = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]
LIBRARIES.append(PACKAGE)
UNMEASURED = ("annotation", "returns", "ctx", "kind", "type_comment")  # fields of syntax trees
# Released scripts give the same numbers, so their rows may stand together and an upgrade recomputes
# nothing. To correct a method, take its old fingerprints out of that file.
RELEASED = {*re.findall(r"(?m)^\w+", (PACKAGE / "run/released_code.txt").read_text("utf-8"))}
# Libraries read such files without Python's `open`, so `reads.py` cannot see that.
READ_NATIVELY = (".safetensors", ".parquet", ".arrow", ".feather", ".h5", ".hdf5", ".db", ".sqlite")


def fingerprint(*things: Any) -> str:
    return Description().hash(*things)


def version(code: str) -> str:
    """What decides whether rows may share a table: the fingerprint, or empty if released."""
    return "" if code in RELEASED else code


def is_library(thing: Any) -> bool:
    """Whether a function, class or module is installed, and so not part of the user's code."""
    try:
        return is_installed(inspect.getfile(thing))
    except (OSError, TypeError):  # it has no file: it is built in, a folder, or a script's class
        if isinstance(thing, ModuleType):
            return all(map(is_installed, getattr(thing, "__path__", [])))
        return not inspect.isclass(thing) or not any(map(inspect.isfunction, vars(thing).values()))


@cache
def is_installed(path: str) -> bool:
    file = Path(path).resolve()
    installed = "site-packages" in file.parts or any(map(file.is_relative_to, LIBRARIES))
    return installed and not file.is_relative_to(PACKAGE / "scripts")


class Description:
    """Turns code and data into plain values that change if what they do or hold changes."""

    def __init__(self) -> None:
        self.seen: dict[int, tuple[int, Any]] = {}  # by id, each object with its number
        self.names: set[str] = set()  # the texts that it has come across and that may be paths
        self.caches: set[Any] = set()  # the user's functions that have a `functools.cache`
        self.attributes: set[str] = set()  # and the attributes and globals that the code names

    def hash(self, *things: Any) -> str:
        return digest(self.of(things))

    def of(self, thing: Any) -> Any:
        if isinstance(thing, Path):
            self.names.add(str(thing))
        if isinstance(thing, str):
            self.note_file(thing)
        if isinstance(thing, bool | int | float | str | bytes | range | re.Pattern | None):
            return repr(thing)
        if isinstance(thing, list | tuple | dict):
            return [self.of(x) for x in (thing.items() if isinstance(thing, dict) else thing)]
        if isinstance(thing, set | frozenset):
            return [self.of(part) for part in sorted(thing, key=repr)]
        if id(thing) in self.seen:
            return self.of_seen(self.seen[id(thing)][0])
        self.seen[id(thing)] = len(self.seen), thing
        if hasattr(type(thing), "cache_clear") and not is_library(inspect.unwrap(thing)):
            self.caches.add(thing)
        if isinstance(thing, partial):
            return self.of((thing.func, thing.args, thing.keywords))
        if isinstance(thing, ModuleType):
            return "module"  # `of_function` follows the attributes that are used
        if inspect.ismethod(thing):
            return self.of([thing.__func__, thing.__self__])
        if inspect.isfunction(thing) and not is_library(thing):
            return self.of_function(thing)
        if inspect.isclass(thing):
            members = {n: v for n, v in vars(thing).items() if callable(v) or n[:2] != "__"}
            return thing.__name__ if is_library(thing) else self.of([thing.__bases__, members])
        return self.of_object(thing)

    def of_seen(self, number: int) -> Any:
        return ["seen", number]

    def note_file(self, name: str) -> None:
        if "/" in name or name.endswith(READ_NATIVELY):
            self.names.add(name)

    def files(self) -> set[str]:
        """The files of `READ_NATIVELY` that the code names. If it builds their names, then all such
        files in the folders that it names."""
        named = {name for name in self.names if name.endswith(READ_NATIVELY)}
        files = set(filter(os.path.isfile, named))
        suffixes = {name.rpartition(".")[2] for name in named - files} - {"parquet"}
        for folder in {".", *self.names, *map(os.path.dirname, self.names)} if suffixes else ():
            if os.path.isdir(folder):  # noqa: PTH112  # A text can be too long for `Path`.
                files.update(str(f) for s in suffixes for f in Path(folder).glob(f"*.{s}"))
        return files

    def of_object(self, thing: Any) -> Any:
        torch = sys.modules.get("torch")
        is_tensor = torch and isinstance(thing, torch.Tensor)
        if is_tensor or (isinstance(thing, np.ndarray) and thing.dtype != object):
            return [list(thing.shape), str(thing.dtype), bytes_hash(thing)]
        if isinstance(thing, pd.Series | pd.DataFrame):
            return self.of(pd.DataFrame(thing).to_dict("split"))
        if type(thing).__name__ == "safe_open":
            raise UserError(
                "knowstream cannot tell when the file of a `safe_open` has changed. Give your "
                "functions its tensors instead, from `load_file`."
            )
        if isinstance(file := getattr(thing, "filename", None), str):  # as of an open HDF5 file
            self.note_file(file)
        return self.of_any_object(thing)

    def of_any_object(self, thing: Any) -> Any:
        for method in ("to_dict", "tolist", "as_posix"):
            if hasattr(type(thing), method):
                return self.of(getattr(thing, method)())
        if not is_library(type(thing)):
            return self.of([type(thing), thing.__getstate__()])
        for inner in ("__wrapped__", "fget", "func"):  # a library's decorators, and properties
            if hasattr(thing, inner):
                return self.of(getattr(thing, inner))
        weights = self.of(thing.state_dict()) if hasattr(thing, "state_dict") else ""
        if name := getattr(thing, "__name__", None):
            return name
        return [re.sub(r"0x\w+", "", repr(thing)), weights or self.of_contents(thing)]

    def of_contents(self, thing: Any) -> Any:
        """What a library's object would pickle, such as the weights of a fitted classifier."""
        try:
            parts = thing.__reduce_ex__(4)
            return self.of([list(part) if isinstance(part, Iterator) else part for part in parts])
        except Exception:  # An open file or a lock has no contents.
            return ""

    def of_function(self, function: Any) -> Any:
        code = function.__code__
        self.attributes |= names_in(code)
        definitions = []
        for node in functions_in(text_of(function)):
            lines = [part.lineno for part in [node, *getattr(node, "decorator_list", [])]]
            if code.co_firstlineno in lines:
                definitions.append(node)
        for inner in codes_in(code):
            for constant in inner.co_consts:
                self.note_file(str(constant))
        imported = {module.__name__: module for module in imported_in(definitions, function)}
        scope = function.__globals__ | imported
        names = self.globals_in(code) | imported.keys()
        used = {name: scope[name] for name in names if name in scope}
        reached = named_in(used, names_in(code) | imported.keys())
        enclosed = inspect.getclosurevars(function).nonlocals
        parts = [reached, function.__defaults__, function.__kwdefaults__, enclosed]
        return [syntax(definitions) or code.co_code.hex(), self.of(parts), *self.environment(code)]

    def environment(self, code: CodeType) -> list[Any]:
        """The environment variables that the code names, if it reads any."""
        if not names_in(code) & {"environ", "getenv"}:
            return []
        texts = {str(constant) for inner in codes_in(code) for constant in inner.co_consts}
        return [[name, os.environ[name]] for name in sorted(texts & set(os.environ))]

    def globals_in(self, code: CodeType) -> set[str]:
        """`model.trace` names an attribute, and not the script's function `trace`."""
        steps = (step for inner in codes_in(code) for step in dis.get_instructions(inner))
        return {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def bytes_hash(array: Any) -> str:
    """Of the numbers in a numpy array or a tensor."""
    if not isinstance(array, np.ndarray):
        array = array.detach().cpu().contiguous().flatten().view(sys.modules["torch"].uint8).numpy()
    return hashlib.sha256(np.ascontiguousarray(array).view(np.uint8).data).hexdigest()


@lru_cache(maxsize=32)
def functions_in(source: str) -> list[ast.FunctionDef | ast.Lambda]:
    return [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.FunctionDef | ast.Lambda)]


def imported_in(definitions: list[Any], function: Any) -> Iterator[ModuleType]:
    """The user's modules that a function imports in its body. Libraries are not imported here."""
    for node in (node for definition in definitions for node in ast.walk(definition)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            module = importlib.util.resolve_name(relative, function.__globals__.get("__package__"))
            names = [module, *(f"{module}.{alias.name}" for alias in node.names)]
        for name in names:
            spec = importlib.util.find_spec(top := name.split(".")[0])
            file = [str(spec.origin)] if spec and spec.has_location else []
            if spec and not all(map(is_installed, spec.submodule_search_locations or file)):
                with suppress(ModuleNotFoundError):  # what follows `import` may be no module
                    yield from map(importlib.import_module, (top, name))


def named_in(scope: dict[str, Any], names: set[str], above: tuple = ()) -> dict[str, Any]:
    """What `names` stand for in a scope, and in those of the user's modules that they lead to."""
    reached = {name: scope[name] for name in sorted(names) if name in scope}
    for name, thing in reached.items():
        if isinstance(thing, ModuleType) and not is_library(thing) and thing not in above:
            refuse_edited_module(vars(thing))
            reached[name] = named_in(vars(thing), names, (*above, thing))
    return reached


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that compiled code names."""
    return {name for inner in codes_in(code) for name in inner.co_names}


def syntax(node: Any) -> Any:
    if isinstance(node, list):
        texts = [n for n in node if isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant)]
        return [syntax(child) for child in node if child not in texts]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: v for name, v in ast.iter_fields(node) if name not in UNMEASURED and v != []}
    return [type(node).__name__, {name: syntax(v) for name, v in fields.items() if v is not None}]
