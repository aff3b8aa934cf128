"""The scripts that come with knowstream, and the options to start one with."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import linecache
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from knowstream.errors import UserError
from knowstream.run.fingerprint import fingerprint

# Step names, in order, and their scripts.
SCRIPTS = {
    "build_passages": "data_prep/01_build_passages.py",
    "attention_flow": "analyses/02_attention_flow.py",
    "saliency": "analyses/03_saliency.py",
    "knockout": "analyses/04_knockout.py",
    "causal_tracing": "analyses/05_causal_tracing.py",
    "kape": "analyses/06_kape.py",
    "deactivate": "analyses/07_deactivate.py",
    "logit_lens": "analyses/08_logit_lens.py",
}
# Those that go past the papers, which `knowstream all` leaves out.
FURTHER_SCRIPTS = {
    "sources": "analyses/09_sources.py",
    "heads": "analyses/10_heads.py",
    "dial": "analyses/11_dial.py",
    "patching": "analyses/12_patching.py",
    "many_passages": "analyses/13_many_passages.py",
    "gates": "analyses/14_gates.py",
    "peers": "analyses/15_peers.py",
    "circuit": "analyses/16_circuit.py",
}
FILES = {name.replace("_", "-"): file for name, file in (SCRIPTS | FURTHER_SCRIPTS).items()}
FILES["report"] = "figures/report.py"
FLAGS = {"split": "--by", "version": "--as"}  # options that are not named after their flag


def file_of(name: str) -> Path | None:
    """A script's file in the checkout, or else its copy in the installed wheel."""
    package = Path(__file__).resolve().parent
    files = (root / FILES[name] for root in (package.parent.parent, package / "scripts"))
    return next(filter(Path.is_file, files), None)


def is_unedited(name: str, main: Callable) -> bool:
    """Whether `main` stands in knowstream's script of that name, or in an exact copy of it."""
    original = file_of(name.replace("_", "-"))
    text = "".join(linecache.getlines(inspect.getfile(inspect.unwrap(main))))
    return original is not None and original.read_text("utf-8") == text


def has_released_code(name: str, main: Callable) -> bool:
    """The same, but comments, docstrings, annotations and layout may differ."""
    if (name := name.replace("_", "-")) not in FILES or not file_of(name):
        return False
    if is_unedited(name, main):
        return True
    try:
        ours, theirs = inspect.unwrap(script(name).main.callback), inspect.unwrap(main)
        return fingerprint(ours) == fingerprint(theirs)
    except Exception:  # the released scripts can all be described, so this is another
        return False


@functools.cache
def script(name: str) -> ModuleType:
    file = file_of(name)
    spec = file and importlib.util.spec_from_file_location(name.replace("-", "_"), file)
    if not spec or not spec.loader:
        raise UserError(
            f"{FILES[name]} is not installed. Install knowstream with pip, or copy and run it."
        )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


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
