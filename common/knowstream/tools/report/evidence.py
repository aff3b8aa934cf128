"""A run's rows as the claims need them, and the rule that turns intervals into a verdict."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from knowstream.cases.case import KEY_COLUMNS
from knowstream.cases.metrics import covers, normalise
from knowstream.files.chunks import Chunks
from knowstream.files.twins import JITTERED, has_twin, twins_of
from knowstream.results import stages, stats
from knowstream.results.rounding import ROUNDING, of_gaps
from knowstream.results.stats import SMALLEST_SET
from knowstream.run import record
from knowstream.run.derived import read_summary
from knowstream.run.fingerprint import version
from knowstream.run.folder import Run
from knowstream.run.ledger import OF_CASES
from knowstream.run.neurons import FEW_QUESTIONS
from knowstream.run.record import cause
from knowstream.run.unfinished import unfinished
from knowstream.tools.report.columns import SUBJECT_CORRUPTED

FACTS = "known facts"  # the group on which Ghosh's claims are tested
ARTICLES = (["a"], ["an"], ["the"])
BY_KEY = ("attention_flow", "saliency", "knockout")  # the tables whose numbers depend on the key
EDITED = "measured by an edited script"
UNFINISHED = "is unfinished, so it is left out"
RUN_AGAIN = "Run `knowstream logit-lens` again, to find the layers that the lens can read."
# No claim reads these columns, and text takes much memory.
UNUSED = ["ran_on", "precision", "token_text", JITTERED]


@dataclass
class Test:
    """A `statistic`, such as a difference, of the means of some `arms`.

    An arm is one side of a comparison, with a number per question. The claim says that the
    statistic lies `between` two bounds. A test without bounds is shown, but decides nothing.
    """

    name: str
    arms: list[pd.Series]
    statistic: Callable[..., np.ndarray] = np.subtract
    between: tuple[float, float] | None = (0, math.inf)
    rounding: float = math.nan  # of one question's statistic, in 16 bits

    def per_question(self) -> pd.Series:
        paired = pd.concat(self.arms, axis=1, ignore_index=True).dropna()
        with np.errstate(all="ignore"):
            return pd.Series(self.statistic(*paired.to_numpy(float).T), paired.index)

    def take_rounding_from(self, twin: Test, ids: set[str]) -> None:
        """`twin` is the same test on the second measurement, which these questions have."""
        if not any(arm.empty for arm in [*self.arms, *twin.arms]):
            gaps = (self.per_question() - twin.per_question()).abs()
            self.rounding = of_gaps(gaps[gaps.index.isin(ids, level="id")])

    def is_within_rounding(self, mean: float) -> bool:
        """Whether rounding could move the statistic past a bound of the claim."""
        bounds = filter(math.isfinite, self.between or ())
        return any(abs(mean - bound) < self.rounding for bound in bounds)

    def results(self) -> list[dict[str, Any]]:
        """A row per data set and then their average, over the questions that have every arm."""
        if any(arm.empty for arm in self.arms):
            return []
        paired = pd.concat(self.arms, axis=1, ignore_index=True).dropna().sort_index()
        resampled = {
            dataset: (stats.bootstrap(values.to_numpy(float), stream)[0], len(values))
            for stream, (dataset, values) in enumerate(paired.groupby("dataset"))
        }
        large = [(means, n) for means, n in resampled.values() if n >= SMALLEST_SET]
        if len(resampled) > 1:
            each, counts = zip(*large or resampled.values(), strict=True)
            resampled[stats.AVERAGE] = np.mean(each, axis=0), sum(counts)
        results = []
        for dataset, (means, n) in resampled.items():
            with np.errstate(all="ignore"):
                draws = self.statistic(*means.T)
                low, high = np.percentile(draws[1:], [2.5, 97.5])
            row = {"test": self.name, "claimed": self.claimed, "dataset": dataset, "mean": draws[0]}
            outcome = self.judge(low, high, n if large else 0)
            if self.is_within_rounding(draws[0]):
                outcome = "undecided"
            if not math.isnan(self.rounding):
                row[ROUNDING] = self.rounding
            results.append(row | {"low": low, "high": high, "n": n, "verdict": outcome})
            results[-1]["is_large"] = bool(large)  # whether some data set is large enough to count
        return results

    def paired_with(self, other: Test) -> tuple[Test, Test, Test]:
        """On the questions that both have: this test, the other, and the other minus this."""
        arms = [*self.arms, *other.arms]
        count = len(self.arms)

        def before(*means: np.ndarray) -> np.ndarray:
            return self.statistic(*means[:count])

        def after(*means: np.ndarray) -> np.ndarray:
            return other.statistic(*means[count:])

        return (
            Test(self.name, arms, before, self.between),
            Test(self.name, arms, after, self.between),
            Test(self.name, arms, lambda *means: after(*means) - before(*means)),
        )

    def change_to(self, other: Test) -> dict[str, Any]:
        """Columns with the other test's paired change from this one; empty if none is paired."""
        results = self.paired_with(other)[2].results()
        return {f"change_{c}": results[-1][c] for c in ("mean", "low", "high", "n") if results}

    @property
    def claimed(self) -> str:
        if self.between is None:
            return ""
        low, high = self.between
        if math.isinf(low) or math.isinf(high):
            return f"above {low:g}" if math.isinf(high) else f"below {high:g}"
        return f"{low:g} to {high:g}"

    def judge(self, low: float, high: float, n: int) -> str:
        if self.between is None:
            return ""
        if n < FEW_QUESTIONS:
            return "undecided"
        if self.between[0] < low and high < self.between[1]:
            return "holds"
        return "fails" if high < self.between[0] or self.between[1] < low else "undecided"


def has_interval(results: list[dict[str, Any]]) -> list[bool]:
    """For each of a test's `results`, whether the page gives its interval. The average leaves small
    data sets out unless all are small, so the largest tells whether it has a small one."""
    largest = max(row["n"] for row in results[:-1] or results)
    return [stats.is_enough(row["n"], largest) for row in results]


def claimed_range(claimed: str) -> tuple[float, float]:
    """The bounds that `Test.claimed` has put into words."""
    first, *_, last = claimed.split()
    if first in ("above", "below"):
        return (float(last), math.inf) if first == "above" else (-math.inf, float(last))
    return float(first), float(last)


def verdict(parts: list[str]) -> str:
    """A claim's verdict, given the verdicts of its tests."""
    if "fails" in parts:
        return "fails"
    return parts[0] if len(set(parts)) == 1 else "undecided"


def arm(rows: pd.DataFrame, value: str = "value", **where: Any) -> pd.Series:
    """Each question's mean over the rows that have these values."""
    rows = having(rows, where)
    if rows.empty:
        return pd.Series(dtype=float)
    means = rows.groupby(["dataset", "id"], as_index=False)[value].mean()
    return means.set_index(["dataset", "id"])[value].dropna()


def having(rows: pd.DataFrame, where: dict[str, Any]) -> pd.DataFrame:
    """The rows that have these values. A tuple stands for any of its values."""
    for column, value in where.items():
        if len(rows):
            is_any = isinstance(value, tuple)
            rows = rows[rows[column].isin(value) if is_any else rows[column] == value]
    return rows


def papers_rows(run: Run, name: str, where: dict[str, Any]) -> Chunks:
    """The rows of a per-case table that have these values, without causal tracing of other spans
    than the subject or of controls."""
    usual = SUBJECT_CORRUPTED if name == "causal_tracing" else {}
    return run.chunks(name).map(lambda rows: having(rows, where | usual))


def papers_table(run: Run, name: str, where: dict[str, Any]) -> pd.DataFrame:
    """The same rows in one DataFrame."""
    return papers_rows(run, name, where).collect()


class Readable(NamedTuple):
    """Where the logit lens beats guessing, as script 08 has found."""

    first_layer: int
    guess: float  # a guess's log-probability


def readable_by_group(run: Run) -> dict[str, Readable]:
    rows = read_summary(run, "logit_lens_readable.csv").itertuples()
    return {row.group: Readable(int(row.first_layer), float(row.guess)) for row in rows}


def first_readable(run: Run) -> dict[str, int]:
    return {group: found.first_layer for group, found in readable_by_group(run).items()}


def opening_subjects(run: Run) -> set[str]:
    """The known facts whose subject holds the very first token of a prompt. Heads park their
    attention there, whatever the token is. An older run does not say if a BOS token comes first."""
    if run.info.get("has_bos"):
        return set()
    known = (case for case in run.cases if case.known)
    return {case.id for case in known for start, _ in case.spans.get("subject", []) if start == 0}


class Evidence:
    """Gives the claims their rows, and collects in `notes` what the reader must know about them."""

    def __init__(
        self,
        run: Run,
        borders: list[int] | None = None,
        tracing: dict[str, Any] | None = None,
        only: set[tuple[str, str, str]] | None = None,
    ) -> None:
        """The claims take quarters as stages, the main experiment of causal tracing, and all
        cases. `robustness` and `compare` give other `borders`, settings of `tracing`, or cases."""
        self.run = run
        self.layers = run.info["layers"]
        self.quarters = borders or stages.quarters(self.layers)
        self.tracing = {"corrupt_context": False, **(tracing or {})}
        self.only = only
        self.is_jittered = False  # whether rows that have a twin are replaced by it
        self.twinned: set[str] = set()  # the questions of such rows that were read
        self.bare = set()  # a constrained key can be just "The", which is no answer
        for case in run.cases:
            key = case.external_answer or ""
            if normalise(key) in ARTICLES and not covers(key, case.answers):
                self.bare.add(case.key)
        self.opening = opening_subjects(run)
        self.notes: list[str] = []
        self.void = False  # whether the claim cannot be decided, whatever its intervals
        self.edited: set[str] = set()  # the fingerprints of the edited code behind the rows
        self.unfinished = cache(partial(unfinished, run))
        self.codes = cache(
            lambda name: run.ledger.record(name)[0].of_kind(
                record.CODE, record.OWN_DATA, record.FAULT
            )
        )

    @cached_property
    def members(self) -> pd.DataFrame:
        members = stats.group_members(self.run.cases, None)
        if self.only is not None:
            members = members[[key in self.only for key in members[KEY_COLUMNS].itertuples(False)]]
        members = members[(members.group != FACTS) | ~members.id.isin(self.opening)]
        bare = pd.MultiIndex.from_frame(members[KEY_COLUMNS]).isin(list(self.bare))
        return members.assign(bare=bare & (members.group == "questions"))

    def chunks(self, name: str, **where: Any) -> Chunks:
        """The rows that have these values, with their group and stage. In a table whose numbers
        depend on the key, `bare` marks the keys that are only an article."""
        members = self.members if name in BY_KEY else self.members.drop(columns="bare")
        members = having(members, {c: where.pop(c) for c in [*where] if c in members})
        stage = {"stage": where.pop("stage")} if "stage" in where else {}

        def described(rows: pd.DataFrame) -> pd.DataFrame:
            if (is_twinned := has_twin(rows)).any():
                self.twinned.update(rows.id[is_twinned])
                if self.is_jittered:
                    rows = pd.concat([rows[~is_twinned], twins_of(rows[is_twinned])]).sort_index()
            rows = stats.with_members(rows.drop(columns=UNUSED, errors="ignore"), members)
            if "layer" in rows:
                rows["stage"] = 1 + np.searchsorted(self.quarters, rows.layer, side="right")
            return having(rows, stage)

        rows = papers_rows(self.run, name, where).map(described)
        changed = [source for source in self.run.ledger.outdated(name) if source.kind in OF_CASES]
        if changed:
            self.notes.append(f"{name} {cause(changed)}, so it is left out")
            return rows.map(lambda rows: rows[:0])
        return rows.map(partial(self.usable, name))

    def usable(self, name: str, rows: pd.DataFrame) -> pd.DataFrame:
        """The rows that a verdict may rest on. This notes what it leaves out, and who measured."""
        for experiment in self.unfinished(name):
            is_part = record.having(rows, experiment.cell)
            if is_part.any():
                self.notes.append(f"{name} ({experiment.share}) {UNFINISHED}")
                rows = rows[~is_part]
        for source in self.codes(name):
            if record.having(rows, json.loads(source.scope)).any():
                if source.kind == record.FAULT:
                    self.notes.append(f"{name} {cause([source])}")
                elif version(source.hash):
                    self.edited.add(source.hash)
        return rows

    def rows(self, name: str, group: str = "questions", **where: Any) -> pd.DataFrame:
        chunks = self.chunks(name, group=group, **where)
        rows = chunks.map(lambda rows: rows[~rows.bare] if "bare" in rows else rows).collect()
        if name == "logit_lens" and len(rows):
            rows = self.readable(rows, group)
        return rows if len(rows.columns) else pd.DataFrame(columns=[*self.members])

    def readable(self, rows: pd.DataFrame, group: str) -> pd.DataFrame:
        """The lens's rows, without the layers in which it does no better than guessing."""
        first = first_readable(self.run).get(group)
        if first is None:
            self.notes.append(RUN_AGAIN.rstrip("."))
            return rows[:0]
        if first == self.layers:
            self.notes.append("the lens beats guessing in no layer")
            self.void = True
        elif first > rows.layer.min():
            self.notes.append(
                f"only layers from {first} on count, where the lens on the residual stream beats "
                "guessing"
            )
        return rows[rows.layer >= first]

    def neurons(self) -> str | None:
        """The selection of neurons for W8 and W9: the one by KAPE that was tested on the most
        questions. A tie goes to the whole of kape.parquet, and then to the newest."""
        rows = self.rows("deactivate")
        if rows.empty:
            return None
        candidates = [
            (part.id.nunique(), name.startswith("kape:"), part.index.max(), name)
            for name, part in rows.groupby("neurons")
            if not name.startswith("effect")
        ]
        return max(candidates)[-1] if candidates else None

    def one_of(self, rows: pd.DataFrame, usual: dict[str, Any]) -> pd.DataFrame:
        """The rows of the experiment with the most questions. A tie goes to the one with the
        `usual` settings, and then to the newest."""
        if rows.empty:
            return rows
        candidates = [
            (part.id.nunique(), [*values] == [*usual.values()], part.index.max(), values)
            for values, part in rows.groupby([*usual])
        ]
        chosen = dict(zip(usual, max(candidates)[-1], strict=True))
        self.notes += [f"{name} {value}" for name, value in chosen.items() if value != usual[name]]
        return having(rows, chosen)
