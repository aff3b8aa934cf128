"""Runs inside a run's folder that have the very same cases, with their responses and keys."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from knowstream.errors import warn
from knowstream.files.storage import write_json
from knowstream.run.folder import UNTRAINED, Run
from knowstream.run.migrate import FORMAT

NOT_COPIED = ("steps", "made_from", "id", "derived", "sigma")  # sigma depends on the weights
WHERE = ("model", "revision", "known_hashes")  # the model may have moved


def is_copy(copy: Run, run: Run) -> bool:
    """Whether each of its cases is one of the run's, which may have got further ones since."""
    cases = {case.key: replace(case, columns={}) for case in run.cases}
    return all(cases.get(case.key) == replace(case, columns={}) for case in copy.cases)


def copy_cases(run: Run, copy: Run, **settings: Any) -> Run:
    """Give `copy` the run's cases as they are now. `settings` go into its run.json."""
    with copy.locked():
        copy.reload()
        copy.open_for_writing()
        with copy.editing() as info:
            if not info:
                info.update({n: value for n, value in run.info.items() if n not in NOT_COPIED})
                info.update(settings, format=FORMAT, id=uuid.uuid4().hex, made_from=[])
            info.update({name: run.info[name] for name in WHERE if name in run.info})
        if copy.cases != run.cases:
            if not copy.is_dry:
                write_json(copy.path / "subjects.json", run.subjects())
            copy.write_cases(list(run.cases))
    return copy


def for_untrained(run: Run, run_at: Callable[[Path], Run] = Run) -> Run:
    """The run in which --untrained measures. `Engine` gives it random weights."""
    if run.info.get("untrained"):
        return run
    copy = run_at(run.reserve(UNTRAINED))
    identity = run.identity.untrained(run.info["seed"])
    return copy_cases(run, copy, untrained=True, **vars(identity))


def untrained_of(run: Run) -> Run | None:
    """That run, if there is one and its cases are still this run's."""
    folder = run.path / UNTRAINED
    if UNTRAINED not in run.info.get("derived", []) or not (copy := Run(folder)).cases:
        return None
    if copy.identity.is_same(run.identity.untrained(run.info["seed"])) and is_copy(copy, run):
        return copy
    warn(f"{folder} has other cases or weights, and is not used. Run --untrained --overwrite.")
    return None
