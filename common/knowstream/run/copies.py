"""Runs inside a run's folder that have the very same cases, with their responses and keys."""

from __future__ import annotations

import filecmp
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

from knowstream.data.storage import write_file, write_json
from knowstream.errors import UserError, warn
from knowstream.run.folder import FORMAT, UNTRAINED, Run
from knowstream.run.seal import seal_cases

NOT_COPIED = ("steps", "id", "derived", "sigma")  # of run.json; sigma depends on the weights


def is_copy(copy: Run, run: Run) -> bool:
    """Whether each of its cases is one of the run's, which may have got further ones since."""
    cases = {case.key: replace(case, columns={}) for case in run.cases}
    return all(cases.get(case.key) == replace(case, columns={}) for case in copy.cases)


def copy_cases(run: Run, folder: Path, overwrite: bool, **settings: Any) -> Run:
    """Make `folder` a run with these cases, or add the new ones. `settings` go into run.json."""
    copy = Run(folder)
    with copy.locked():
        copy.reload()
        if copy.cases and filecmp.cmp(run.path / "cases.jsonl", folder / "cases.jsonl", False):
            return copy
        if not is_copy(copy, run):
            if not overwrite:
                raise UserError(
                    f"{folder} was measured on other cases than {run.path} has now. Add "
                    "--overwrite to replace its results."
                )
            copy.discard_results()
            copy.info = {}
        has_grown = len(run.cases) > len(copy.cases)
        for name, entry in copy.info.get("steps", {}).items() if has_grown else ():
            copy.info["steps"][name] = entry | {"behind": True}
        shared = {name: value for name, value in run.info.items() if name not in NOT_COPIED}
        fresh = shared | {"format": FORMAT, "id": uuid.uuid4().hex} | settings
        write_json(folder / "run.json", copy.info or fresh)
        write_json(folder / "subjects.json", run.subjects())
        write_file(folder / "cases.jsonl", (run.path / "cases.jsonl").read_bytes())
        copy.reload()
        seal_cases(copy)
    return copy


def for_untrained(run: Run, overwrite: bool) -> Run:
    """The run in which --untrained measures. `Engine` gives it random weights."""
    if run.info.get("untrained"):
        return run
    commit = f"{run.info['commit']}+untrained"
    return copy_cases(run, run.reserve(UNTRAINED), overwrite, untrained=True, commit=commit)


def untrained_of(run: Run) -> Run | None:
    """That run, if there is one and its cases are still this run's."""
    folder = run.path / UNTRAINED
    if UNTRAINED not in run.info.get("derived", []) or not (copy := Run(folder)).cases:
        return None
    if copy.info["commit"] == f"{run.info['commit']}+untrained" and is_copy(copy, run):
        return copy
    warn(f"{folder} has other cases or weights, and is not used. Run --untrained --overwrite.")
    return None
