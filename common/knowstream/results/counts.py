"""Why a printed n is smaller than the number of questions that were built.

Each question that n lacks is counted under one reason, so the counts add up. The reasons come from
the cases and from the names of the stored rows, which a command holds anyway. No table is read.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from knowstream.cases.case import KEY_COLUMNS, Case
from knowstream.results import groups, stats
from knowstream.run.contents import Key
from knowstream.run.journal import Journal
from knowstream.run.record import Cell
from knowstream.run.tables import Request, Table

Mean = dict[str, Any]  # a row of a summary
Reason = tuple[int, str]  # of a question's several reasons, the one with the lowest number counts
NO_VALUE = "with no value for this mean"


@dataclass
class Coverage:
    """Which cases some experiments were to take, have rows for, and have skipped."""

    asked: set[Key]
    measured: set[Key]
    skips: dict[Key, str] = field(default_factory=dict)


def named(some: list[Mean], means: list[Mean], labels: list[str]) -> str:
    """Where `some` of a table's means stand in it, as in "under gold, fake (source subject)"."""
    means = [mean for mean in means if mean["group"] == some[0]["group"]]
    parts = []
    conditions = dict.fromkeys(mean["condition"] for mean in some)
    for label in (label for label in labels if label != "condition"):
        values = dict.fromkeys(str(mean[label]) for mean in some)
        if len(values) < len({mean[label] for mean in means if mean["condition"] in conditions}):
            parts.append(f"{label} {', '.join(values)}")
    place = f"under {', '.join(conditions)}"
    return f"{place} ({'; '.join(parts)})" if parts else place


class Counts:
    def __init__(
        self,
        cases: list[Case],
        members: pd.DataFrame,
        sample: set[str],
        journal: Journal,
        requests: list[tuple[Request, Table]],
    ) -> None:
        """`members` has each case's groups, and `sample` the ids within --limit."""
        self.cases = cases
        self.members = members
        self.sample = sample
        self.journal = journal
        self.requests = requests
        self.coverages: dict[str, Coverage] = {}

    @cached_property
    def groups(self) -> dict[Key, set[str]]:
        of_case: dict[Key, set[str]] = {}
        for *key, group in self.members[[*KEY_COLUMNS, "group"]].itertuples(index=False, name=None):
            of_case.setdefault(tuple(key), set()).add(group)
        return of_case

    @cached_property
    def questions(self) -> dict[str, list[Case]]:
        by_id: dict[str, list[Case]] = {}
        for case in self.cases:
            by_id.setdefault(case.id, []).append(case)
        return by_id

    def explain(self, table: pd.DataFrame) -> list[str]:
        """A line for each n of a table that `stats.brief` has made, or of a neuron selection."""
        lines: list[str] = []
        if means := table.attrs.get("means"):
            means = [mean for mean in means if "condition" in mean]
            explained: dict[tuple[str, int, str], list[Mean]] = {}
            for mean, text in self.of_means(means):
                if text:
                    explained.setdefault((mean["group"], mean["n"], text), []).append(mean)
            for (group, n, text), some in explained.items():
                cells = named(some, means, table.attrs.get("labels", []))
                lines.append(f"Why n = {n} for {group} {cells}: {text}")
        elif self.journal.selected_on and "n" in table:
            n, cases = self.journal.selected_on
            keys = {case.key for case in cases}
            conditions = sorted({case.condition for case in cases})
            kinds = " and ".join(sorted({f"{case.kind}s" for case in cases}, reverse=True))
            if text := self.subtraction(kinds, n, conditions, [Coverage(keys, keys)], False):
                lines.append(f"Why n = {n} for {kinds}: {text}")
        return lines

    def of_means(self, means: list[Mean]) -> Iterator[tuple[Mean, str | None]]:
        """Each mean, with the subtraction that gives its n."""
        compared: dict[str, list[Mean]] = {}  # means that differ only in their condition
        for mean in means:
            ignored = ["mean", "low", "high", stats.SMALL]
            if mean.get("questions") == "shared":
                ignored.append("condition")
            labels = [value for column, value in mean.items() if column not in ignored]
            compared.setdefault(repr(labels), []).append(mean)
        texts: dict[tuple, list[str | None]] = {}
        for alike in compared.values():
            group = alike[0]["group"]
            n = alike[0]["n"]
            conditions = [mean["condition"] for mean in alike]
            coverages = [*self.coverages_of(alike[0])]
            same = (group, n, *conditions, *map(id, coverages))
            if same not in texts:
                text = self.subtraction(group, n, conditions, coverages)
                if text is not None:
                    texts[same] = [text] * len(alike)
                else:  # The script has averaged each condition apart.
                    texts[same] = [self.subtraction(group, n, [c], coverages) for c in conditions]
            yield from zip(alike, texts[same], strict=True)

    def coverages_of(self, mean: Mean) -> Iterator[Coverage]:
        """For each table that the mean can be from: the experiments that have its labels."""
        if not self.requests:  # the summary is of the cases themselves
            if "" not in self.coverages:
                keys = {case.key for case in self.cases}
                self.coverages[""] = Coverage(keys, keys)
            yield self.coverages[""]
            return
        fit = {table.name: len(mean.keys() & r.cells[0].keys()) for r, table in self.requests}
        for name in (name for name in fit if fit[name] == max(fit.values())):
            asked = [(request, table) for request, table in self.requests if table.name == name]
            labels = {column: mean[column] for column in asked[0][0].cells[0] if column in mean}
            same = repr([name, labels])
            if same not in self.coverages:
                self.coverages[same] = self.coverage(asked, labels)
            yield self.coverages[same]

    def coverage(self, asked: list[tuple[Request, Table]], labels: Cell) -> Coverage:
        table = asked[-1][1]
        listed = [(request, cell) for request, _ in asked for cell in request.cells]
        fitting = [(request, cell) for request, cell in listed if cell | labels == cell]
        # If none fits, an earlier command has measured this experiment.
        cells = {repr(cell | labels): cell | labels for _, cell in fitting or listed}.values()
        requests = {id(request): request for request, _ in fitting}.values()
        coverage = Coverage({case.key for request in requests for case in request.cases}, set())
        for key in (case.key for case in self.cases):
            if any(table.has(key, cell) for cell in cells):
                coverage.measured.add(key)
            elif reason := next(filter(None, (table.reason(key, cell) for cell in cells)), None):
                coverage.skips[key] = reason
        # Labels that no row has were given by the summary, and name no experiment.
        return coverage if fitting or coverage.measured or not labels else self.coverage(asked, {})

    def subtraction(
        self,
        group: str,
        n: int,
        conditions: list[str],
        coverages: list[Coverage],
        is_group: bool = True,
    ) -> str | None:
        """From the questions built down to n. Empty if n is all of them, and None if fewer than n
        have all of these conditions."""
        kinds = [kind for kind in ("question", "fact") if kind in groups.unsplit(group)]
        built = [name for name, cases in self.questions.items() if cases[0].kind in kinds]
        if len(built) == n:
            return ""
        attempts = []
        for coverage in coverages:
            reasons = self.reasons(built, group if is_group else None, conditions, coverage)
            left = [name for name in built if name not in reasons]
            if len(left) >= n:
                lost = Counter(text for _, text in sorted(reasons.values()))
                attempts.append((len(left), lost + self.unused(left, conditions, n)))
        if not attempts:
            return None
        _, lost = min(attempts, key=lambda attempt: attempt[0])
        terms = [f"{len(built)} {' and '.join(kind + 's' for kind in kinds)} built"]
        terms += [f"{count} {text}" for text, count in lost.items()]
        return ", minus ".join(terms)

    def reasons(
        self, built: list[str], group: str | None, conditions: list[str], coverage: Coverage
    ) -> dict[str, Reason]:
        """For each question that lacks a row under one of the conditions: why."""
        reasons: dict[str, Reason] = {}
        is_of_known = group is not None and group.startswith("known")
        for name in built:
            if is_of_known and not any(case.known for case in self.questions[name]):
                reasons[name] = 0, "that the model does not know"
                continue
            lacks = []
            for condition in conditions:
                cases = [case for case in self.questions[name] if case.condition == condition]
                each = [self.reason(case, group, coverage) for case in cases]
                if all(each):  # one of several variants is enough
                    lacks.append(min(filter(None, each), default=(4, f"with no {condition} case")))
            if lacks:
                reasons[name] = min(lacks)
        return reasons

    def reason(self, case: Case, group: str | None, coverage: Coverage) -> Reason | None:
        if group is not None and group not in self.groups.get(case.key, ()):
            if case.key not in self.groups:
                return 0, "with another --key-source"
            return 0, f"whose {case.condition} case is in another group"
        if case.key in coverage.measured:
            return None
        if case.key in coverage.skips:
            return 5, f"skipped under {case.condition} ({coverage.skips[case.key]})"
        if case.id not in self.sample:
            return 1, "beyond --limit"
        if case.key in self.journal.left_out:
            return 3, f"left out ({self.journal.left_out[case.key]})"
        if not coverage.asked:
            return 6, "that an earlier command did not measure"
        if case.key in self.journal.not_taken:
            return 2, self.journal.not_taken[case.key]
        said = (text for text, keys in self.journal.unused.items() if case.key in keys)
        return 6, next(said, f"whose {case.condition} case this command does not take")

    def unused(self, left: list[str], conditions: list[str], n: int) -> Counter[str]:
        """The questions that have rows, and that the script has still left out of the mean. One of
        its reasons is named only if that accounts for exactly these."""

        def lacks_one(name: str, keys: set[Key]) -> bool:
            kept = {case.condition for case in self.questions[name] if case.key not in keys}
            return not kept >= {*conditions}

        surplus = len(left) - n
        if not surplus:
            return Counter()
        for text, keys in self.journal.unused.items():
            if sum(lacks_one(name, keys) for name in left) == surplus:
                return Counter({text: surplus})
        return Counter({NO_VALUE: surplus})
