"""What users call: options, a script's `step`, the `knowstream` command and the notebook's API."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    """In earlier releases `knowstream.cli` was one module, whose names still work."""
    if name.startswith("__") or name in ("flags", "start", "step", "main", "doctor", "notebook"):
        raise AttributeError(name)
    return getattr(importlib.import_module("knowstream.legacy.cli"), name)
