"""`knowstream.supplying`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from knowstream.cases.case import Case, Context
from knowstream.legacy.conditions import QuestionContexts
from knowstream.run import supply
from knowstream.run.supply import OF_FACTS, among, has_passages, states  # noqa: F401

WITH_ANSWERS = ("gold", "fake", "hard", "hard_minus", "random")


class Supplier(supply.Supplier):
    def __init__(
        self, step: Any, sources: list[Any], recipe: Any, corpus: str | None, index: Path | None
    ) -> None:
        step.check_conditions([])
        super().__init__(step.engine, sources, recipe, corpus, index, {})
        self.step, self.code = step, ""
        self.choosers = dict.fromkeys(WITH_ANSWERS, print)  # type: ignore[arg-type]

    def choose(self, builder: Any, record: Any, condition: str, internal: str) -> Context:
        build = type(builder).build if hasattr(builder, "build") else QuestionContexts.build
        return build(builder, record, condition, internal)


def conditions(twin: Case, context: Any) -> tuple[str, ...]:
    return supply.conditions(twin, context, [*WITH_ANSWERS])
