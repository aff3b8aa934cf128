"""Importing this refuses the versions of other libraries that give wrong numbers or crash.

pip checks every library, but a copied package never meets pip. pyproject.toml has the same ranges,
with their reasons.
"""

from __future__ import annotations

import platform
import re
import sys
from contextlib import suppress
from importlib import import_module, metadata
from typing import Any

OLDEST_PYTHON = "3.11"
OLDEST = {
    "chardet": "7.8",
    "nnsight": "0.8.1",
    "numpy": "2.0",
    "pandas": "2.2.2",
    "pyarrow": "19.0.1",
    "torch": "2.8",
    "transformers": "5.2",
}
TOO_NEW = {"nnsight": "0.9"}


def requirement(name: str) -> str:
    """A library's range, as pip takes it."""
    return f"{name}>={OLDEST[name]}" + (f",<{TOO_NEW[name]}" if name in TOO_NEW else "")


def release(version: str) -> tuple[int, ...]:
    """(2, 8, 0) for "2.8.0a0+cpu", or () for a text that is no version."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def is_unsupported(name: str, version: str) -> bool:
    """A version that cannot be read gets the benefit of the doubt."""
    if not (numbers := release(version)):
        return False
    return numbers < release(OLDEST[name]) or (
        name in TOO_NEW and numbers >= release(TOO_NEW[name])
    )


def refuse_unsupported() -> None:
    # SystemExit prints no traceback, but it would end an interactive session.
    refusal = ImportError if hasattr(sys, "ps1") else SystemExit
    if release(python := platform.python_version()) < release(OLDEST_PYTHON):
        raise refusal(
            f"Error: knowstream needs Python {OLDEST_PYTHON} or later, and this is {python}."
        )
    installed = {}
    for name in OLDEST:
        with suppress(metadata.PackageNotFoundError):  # importing it will say so
            installed[name] = metadata.version(name) or ""
    if names := [name for name, version in installed.items() if is_unsupported(name, version)]:
        unsupported = ", ".join(f"{name} {installed[name]}" for name in names)
        ranges = " ".join(f'"{requirement(name)}"' for name in names)
        raise refusal(
            f"Error: knowstream does not work with {unsupported}. Run: pip install {ranges}"
        )


def import_without_jax(name: str) -> Any:
    """Import a library as if JAX were not installed. JAX itself can be imported afterwards.

    Where bm25s finds JAX, it runs a small computation with it, and JAX then reserves most of the
    GPU's memory. Nothing here uses the part of bm25s that JAX speeds up.
    """
    hidden = ("jax", "jax.lax")
    imported = {module: sys.modules[module] for module in hidden if module in sys.modules}
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes an import fail
    try:
        return import_module(name)
    finally:
        for module in hidden:
            del sys.modules[module]
        sys.modules.update(imported)


refuse_unsupported()
