"""01 --cases-from: another run's questions and passages, for this run's model to answer."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from knowstream.cases.case import ANSWERED, Case
from knowstream.errors import UserError
from knowstream.hashing import digest
from knowstream.run.answering import Answering
from knowstream.run.building import Supply
from knowstream.run.folder import Run


def unanswered(case: Case, key: str | None) -> Case:
    """The case without what its model and template gave it. A given key stays, and so does a
    stated one, unless --key asks for the response's."""
    blank = Case("", "", "", "")
    fresh = replace(case, **{name: getattr(blank, name) for name in ANSWERED})
    if case.key_source == "given" or (case.key_source == "stated" and key != "response"):
        fresh.external_answer, fresh.key_source = case.external_answer, case.key_source
    return fresh


def cases_from(
    folder: Path, into: Run, conditions: tuple[str, ...] | None, key: str | None
) -> Supply:
    if not (folder / "run.json").is_file() or not (other := Run(folder)).cases:
        raise UserError(
            f"{folder} holds no cases. Give --cases-from a run folder that 01 has built."
        )
    if into.path.exists() and folder.samefile(into.path):
        raise UserError(f"{folder} is this command's --run too. Give --run a new folder.")
    closed: dict[str, Case] = {}
    by_id: dict[str, list[Case]] = {}
    for case in (unanswered(case, key) for case in other.cases):
        if case.passage is None:
            closed[case.id] = case
        elif case.condition in (conditions or [case.condition]):
            by_id.setdefault(case.id, []).append(case)
    for name, case in closed.items():
        case.origin = digest(
            [replace(c, columns={}).as_row() for c in [case, *by_id.get(name, [])]]
        )
    columns = {case.key: case.columns for case in other.cases}

    def passages(answered: dict[str, Case], _: Answering) -> list[Case]:
        return [case for name in answered for case in by_id.get(name, [])]

    supply = Supply([*closed.values()], passages, other.subjects())
    return replace(
        supply, columns=lambda c: columns.get(c.key, {}), contexts=other.info.get("contexts")
    )
