"""Read a JSON file that a script has exported, in this run or in another of the same model."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from knowstream.errors import UserError, gist


def read(file: Path, fields: Iterable[str], info: dict[str, Any]) -> dict[str, Any]:
    """`info` is the run's run.json."""
    try:
        stored = dict(json.loads(file.read_bytes()))
        for name in ("model", "commit", *fields):
            if name not in stored:
                raise ValueError(f"it has no `{name}`")
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"{file} cannot be used here ({gist(error)}). --help says which script writes the file "
            "that is needed."
        ) from None
    if stored["commit"] != info["commit"]:
        raise UserError(
            f"{file} is for {stored['model']} ({stored['commit']}), and this run uses "
            f"{info['model']} ({info['commit']}). Make that file again with this model."
        )
    return stored
