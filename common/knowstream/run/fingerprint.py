"""A hash of the code that measures, so that rows of an edited script never pass for the old ones.

It covers some functions, and the helpers, classes and constants that they name, also in the user's
other modules. It leaves out comments, docstrings, annotations, layout and installed libraries, and
is the same on every Python.
"""

from __future__ import annotations

import ast
import importlib.util
import inspect
import linecache
import re
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from knowstream.hashing import digest

PACKAGE = Path(__file__).resolve().parent.parent
LIBRARIES = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]
LIBRARIES.append(PACKAGE)
UNMEASURED = ("annotation", "returns", "ctx", "kind", "type_comment")  # fields of syntax trees
# Released scripts give the same numbers, so their rows may stand together and an upgrade recomputes
# nothing. To correct a method, take its old fingerprints out of that file.
RELEASED = {*re.findall(r"(?m)^\w+", (PACKAGE / "run/released_code.txt").read_text("utf-8"))}


def fingerprint(*functions: Any) -> str:
    return digest(describe(functions, {}))


def pin_source(function: Callable) -> None:
    """Keep a script's text as it is now, so that an edit while it runs does not change its
    fingerprint. linecache never reloads an entry that has no modification time."""
    if Path(file := inspect.getfile(inspect.unwrap(function))).is_file():
        linecache.cache[file] = 0, None, linecache.updatecache(file), file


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


def is_installed(path: str) -> bool:
    file = Path(path).resolve()
    installed = "site-packages" in file.parts or any(map(file.is_relative_to, LIBRARIES))
    return installed and not file.is_relative_to(PACKAGE / "scripts")


def describe(thing: Any, seen: dict[int, Any]) -> Any:
    """Plain values that change if what `thing` does or holds changes."""
    if thing is None or isinstance(thing, bool | int | float | str | bytes | range | re.Pattern):
        return repr(thing)
    if isinstance(thing, list | tuple | dict):
        return [describe(x, seen) for x in (thing.items() if isinstance(thing, dict) else thing)]
    if isinstance(thing, set | frozenset):
        return [describe(part, seen) for part in sorted(thing, key=repr)]
    if id(thing) in seen:
        return "seen"
    seen[id(thing)] = thing
    if isinstance(thing, partial):
        return describe((thing.func, thing.args, thing.keywords), seen)
    if isinstance(thing, ModuleType):
        return "module"  # `describe_function` follows the attributes that are used
    if inspect.ismethod(thing):
        return describe([thing.__func__, thing.__self__], seen)
    if inspect.isfunction(thing) and not is_library(thing):
        return describe_function(thing, seen)
    if inspect.isclass(thing):
        members = {name: v for name, v in vars(thing).items() if callable(v) or name[:2] != "__"}
        return thing.__name__ if is_library(thing) else describe([thing.__bases__, members], seen)
    for method in ("to_dict", "tolist", "as_posix"):  # tables, arrays, tensors and paths
        if hasattr(type(thing), method):
            return describe(getattr(thing, method)(), seen)
    if not is_library(type(thing)):
        return describe([type(thing), thing.__getstate__()], seen)
    for inner in ("__wrapped__", "fget", "func"):  # a library's decorators, and properties
        if hasattr(thing, inner):
            return describe(getattr(thing, inner), seen)
    weights = describe(thing.state_dict(), seen) if hasattr(thing, "state_dict") else ""
    return getattr(thing, "__name__", None) or [re.sub(r"0x\w+", "", repr(thing)), weights]


def describe_function(function: Any, seen: dict[int, Any]) -> Any:
    code = function.__code__
    linecache.checkcache(code.co_filename)
    definitions = [
        node
        for node in functions_in("".join(linecache.getlines(code.co_filename)))
        if code.co_firstlineno in [n.lineno for n in [node, *getattr(node, "decorator_list", [])]]
    ]
    imported = {module.__name__: module for module in imported_in(definitions, function)}
    reached = named_in(function.__globals__ | imported, names_in(code) | imported.keys())
    enclosed = inspect.getclosurevars(function).nonlocals
    parts = [reached, function.__defaults__, function.__kwdefaults__, enclosed]
    return [syntax(definitions) or code.co_code.hex(), describe(parts, seen)]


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
            reached[name] = named_in(vars(thing), names, (*above, thing))
    return reached


def names_in(code: Any) -> set[str]:
    """The globals and attributes that compiled code names."""
    inner = [names_in(constant) for constant in code.co_consts if inspect.iscode(constant)]
    return set(code.co_names).union(*inner)


def syntax(node: Any) -> Any:
    if isinstance(node, list):
        texts = [n for n in node if isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant)]
        return [syntax(child) for child in node if child not in texts]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: v for name, v in ast.iter_fields(node) if name not in UNMEASURED and v != []}
    return [type(node).__name__, {name: syntax(v) for name, v in fields.items() if v is not None}]
