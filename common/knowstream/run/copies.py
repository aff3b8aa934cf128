"""Runs inside a run's folder that have the very same cases, with their responses and keys."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from knowstream.errors import UserError, warn
from knowstream.files.storage import write_file, write_json
from knowstream.run.folder import UNTRAINED, Run
from knowstream.run.migrate import FORMAT
from knowstream.run.seal import seal_cases

NOT_COPIED = ("steps", "id", "derived", "sigma")  # of run.json; sigma depends on the weights


def is_copy(copy: Run, run: Run) -> bool:
    """Whether each of its cases is one of the run's, which may have got further ones since."""
    cases = {case.key: replace(case, columns={}) for case in run.cases}
    return all(cases.get(case.key) == replace(case, columns={}) for case in copy.cases)


def copy_cases(run: Run, copy: Run, overwrite: bool, **settings: Any) -> Run:
    """Give `copy` the run's cases, or add the new ones. `settings` go into its run.json."""
    with copy.locked():
        copy.reload()
        if copy.cases == run.cases:
            return copy
        if not is_copy(copy, run):
            if not overwrite:
                raise UserError(
                    f"{copy.path} was measured on other cases than {run.path} has now. Add "
                    "--overwrite to replace its results."
                )
            copy.discard_results()
            copy.info = {}
        if len(run.cases) > len(copy.cases):
            for entry in copy.info.get("steps", {}).values():
                entry["behind"] = True
        if not copy.info:
            shared = {name: value for name, value in run.info.items() if name not in NOT_COPIED}
            copy.info = shared | {"format": FORMAT, "id": uuid.uuid4().hex} | settings
        if copy.is_dry:
            copy.write_cases(run.cases)
            return copy
        write_json(copy.path / "run.json", copy.info)
        write_json(copy.path / "subjects.json", run.subjects())
        write_file(copy.path / "cases.jsonl", (run.path / "cases.jsonl").read_bytes())
        copy.reload()
        seal_cases(copy)
    return copy


def for_untrained(run: Run, overwrite: bool, run_at: Callable[[Path], Run] = Run) -> Run:
    """The run in which --untrained measures. `Engine` gives it random weights."""
    if run.info.get("untrained"):
        return run
    copy = run_at(run.reserve(UNTRAINED))
    commit = f"{run.info['commit']}+untrained"
    return copy_cases(run, copy, overwrite, untrained=True, commit=commit)


def untrained_of(run: Run) -> Run | None:
    """That run, if there is one and its cases are still this run's."""
    folder = run.path / UNTRAINED
    if UNTRAINED not in run.info.get("derived", []) or not (copy := Run(folder)).cases:
        return None
    if copy.info["commit"] == f"{run.info['commit']}+untrained" and is_copy(copy, run):
        return copy
    warn(f"{folder} has other cases or weights, and is not used. Run --untrained --overwrite.")
    return None
