"""What users call: options, a script's `step`, the `knowstream` command and the notebook's API."""

import importlib
from importlib.util import find_spec
from typing import Any


def __getattr__(name: str) -> Any:
    """In earlier releases `knowstream.cli` was one module, whose names still work."""
    if name.startswith("__") or find_spec(f"{__name__}.{name}"):
        raise AttributeError(name)
    return getattr(importlib.import_module("knowstream.legacy.cli"), name)
