"""`knowstream.building`."""

from __future__ import annotations

from typing import Any

from knowstream.cases.case import Case
from knowstream.run import building
from knowstream.run.building import Supply, missing, sample, subjects_of, warn_of_other_shards  # noqa: F401


def update_cases(step: Any, supply: Supply) -> None:
    step.engine = building.update_cases(step.engine, step.journal, supply)


def add_cases(step: Any, kept: list[Case], closed: list[Case], supply: Supply) -> None:
    if not building.add_cases(step.engine, step.journal, closed, supply):
        update_cases(step, supply)


def build(step: Any, closed: list[Case], supply: Supply) -> list[dict[str, Any]]:
    return building.build(step.engine, step.journal, closed, supply)


def store(step: Any, kept: list[Case], records: list[dict[str, Any]], supply: Supply) -> None:
    building.store(step.engine, step.journal, kept, records, supply)


def use_own_cases(step: Any) -> None:
    step.engine = building.use_cases_file(step.engine, step.journal)
