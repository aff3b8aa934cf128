"""A case with so many variants that it is measured in portions, over several batches or jobs."""

from __future__ import annotations

import copy
from typing import Any

from knowstream.model.tokens import Tokens


class Portions:
    def __init__(self) -> None:
        self.results: dict[Any, list[Any]] = {}  # by key, those of an unfinished case's variants

    def left_of(self, case: Tokens, limit: int, is_slow: bool = False) -> list[Tokens]:
        """Copies of the case that divide the variants which have no result yet. Each sends about
        `limit` tokens through its windows' passes, or has only one variant."""
        portions: list[list[Any]] = [[]]
        tokens = 0
        for variant in case.variants[len(self.results.get(case.key, [])) :]:
            traced = variant.length if is_slow else variant.length - variant.start
            more = traced * len(variant.windows)
            if tokens and more and tokens + more > limit:
                portions.append([])
                tokens = 0
            portions[-1].append(variant)
            tokens += more
        if len(portions[0]) == len(case.variants):
            return [case]
        copies = [copy.copy(case) for _ in portions]
        for portion, variants in zip(copies, portions, strict=True):
            portion.variants = variants
        return copies

    def rows(self) -> list[dict[str, Any]]:
        """The results so far. The next job begins its rows with them, so that a command which
        collects that job after an interrupt has them too."""
        return [{"case": key, "results": results} for key, results in self.results.items()]

    def finished(self, rows: list[dict[str, Any]], cases: list[Tokens]) -> list[dict[str, Any]]:
        """Take in a job's rows, and return one for each of these cases that is now whole."""
        self.results = {}  # the job has returned those too
        for row in rows:
            self.results.setdefault(row["case"], []).extend(row["results"])
        whole = [c.key for c in cases if len(self.results.get(c.key, [])) == len(c.variants)]
        return [{"case": key, "results": self.results.pop(key)} for key in whole]
