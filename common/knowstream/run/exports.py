"""Read a file that a script has exported, in this run or in another of the same model."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from knowstream.errors import UserError, gist
from knowstream.model.identity import Identity
from knowstream.run.folder import Run


def read(file: Path, fields: Iterable[str], run: Run) -> dict[str, Any]:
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
    refuse_unusable(file, stored, run)
    return stored


def refuse_unusable(file: Path, about: dict[str, Any], run: Run) -> None:
    """Stop if the file is of another model, or is out of date in the run that it lies in."""
    theirs = Identity.stated_in(about)
    if not run.identity.is_same_as_stored(theirs):
        raise UserError(
            f"{file} is for {theirs}, and this run uses another model, {run.identity}. Make that "
            "file again with this model."
        )
    home = run if file.parent.resolve() == run.path.resolve() else Run(file.parent)
    if not home.cases:
        return
    changed = home.ledger.outdated(file.stem) if file.suffix == ".parquet" else []
    if changed or not home.ledger.is_current(file.name):
        raise UserError(
            f"{file} is out of date, since what it was made from has changed. Run the command that "
            "wrote it again."
        )
