"""The numbered scripts as modules, and the options to start one with."""

from __future__ import annotations

import functools
import importlib.util
from pathlib import Path
from types import ModuleType
from typing import Any

from knowstream.errors import UserError
from knowstream.run.options import FURTHER_SCRIPTS, SCRIPTS

FILES = {name.replace("_", "-"): file for name, file in (SCRIPTS | FURTHER_SCRIPTS).items()}
FILES["report"] = "figures/report.py"
FLAGS = {"split": "--by", "version": "--as"}  # options that are not named after their flag


@functools.cache
def script(name: str) -> ModuleType:
    """A script as a module: the checkout's own file, or else the copy in the installed wheel."""
    package = Path(__file__).resolve().parent.parent
    for root in (package.parent.parent, package / "scripts"):
        spec = importlib.util.spec_from_file_location(name.replace("-", "_"), root / FILES[name])
        if (root / FILES[name]).is_file() and spec and spec.loader:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    raise UserError(
        f"{FILES[name]} is not installed. Install knowstream with pip, or copy and run it."
    )


def as_arguments(options: dict[str, Any]) -> list[str]:
    """A list is an option that is repeated, and a tuple one with commas."""
    arguments = []
    for name, given in options.items():
        flag = FLAGS.get(name, "--" + name.replace("_", "-"))
        for value in given if isinstance(given, list) else [given]:
            if value is True:
                arguments.append(flag)
            elif value is not None and value is not False:
                text = ",".join(map(str, value)) if isinstance(value, tuple) else value
                arguments.append(f"{flag}={text}")
    return arguments
