"""The versions of other libraries that knowstream works with. Importing this refuses any other.

pip checks them too, but a copied package never meets pip, and some old versions give wrong numbers
without an error. pyproject.toml has the same ranges, with their reasons.
"""

from __future__ import annotations

import platform
import re
import sys
from contextlib import suppress
from importlib import metadata

OLDEST_PYTHON = "3.11"
OLDEST = {
    "accelerate": "1.1",
    "altair": "5.5",
    "bm25s": "0.2.10",
    "chardet": "7.4.3",
    "click": "8.2.1",
    "datasets": "3.2",
    "filelock": "3.13.1",
    "httpx": "0.27",
    "jinja2": "3.1",
    "nnsight": "0.8.1",
    "numpy": "2.0",
    "openpyxl": "3.1.5",
    "pandas": "2.2.2",
    "psutil": "5.9.4",
    "pyarrow": "19.0.1",
    "regex": "2023.10.3",
    "safetensors": "0.4.3",
    "sentencex": "1.0.32",
    "torch": "2.8",
    "tqdm": "4.66.3",
    "transformers": "5.2",
    "vl-convert-python": "1.8",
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
        with suppress(metadata.PackageNotFoundError):  # some are needed only for some inputs
            installed[name] = metadata.version(name) or ""
    if names := [name for name, version in installed.items() if is_unsupported(name, version)]:
        unsupported = ", ".join(f"{name} {installed[name]}" for name in names)
        ranges = " ".join(f'"{requirement(name)}"' for name in names)
        raise refusal(
            f"Error: knowstream does not work with {unsupported}. Run: pip install {ranges}"
        )


refuse_unsupported()
