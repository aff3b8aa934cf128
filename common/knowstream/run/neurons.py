"""Neuron files: a row per MLP neuron, whose `kind` marks the selected ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from knowstream.cases.case import Case
from knowstream.cases.metrics import normalise
from knowstream.cases.text import fold
from knowstream.errors import NothingToDo, UserError
from knowstream.files.storage import read_parquet
from knowstream.hashing import digest, number
from knowstream.model.check_advice import CannotRun
from knowstream.model.mistakes import NEURONS
from knowstream.run.exports import refuse_unusable
from knowstream.run.folder import Run

KINDS = ("ik", "ek")
HALVES = ("a", "b")  # of the questions, as `half_of` numbers them
FEW_QUESTIONS = 20


def question_hash(question: str) -> str:
    """The same for one question in any data set, whatever its case, accents and punctuation."""
    return digest(normalise(fold(question)))


def read_neurons(path: Path) -> tuple[pd.DataFrame, dict[str, Any]]:
    """One row per neuron; and the model, options and questions that they were found with."""
    table, about = read_parquet(path)
    if not {"layer", "neuron", "kind"} <= set(table) or "questions" not in about:
        raise UserError(
            f"{path} is not a neuron file as 06_kape.py writes it, with the questions that it was "
            "found on. Give --neurons a kape.parquet."
        )
    return table, about


def strongest(table: pd.DataFrame, sizes: dict[str, int]) -> pd.DataFrame:
    """The table with only so many neurons of each kind: those that 06 ranked first."""
    if "effect" in table:
        order = table.effect.abs().sort_values(ascending=False, kind="stable").index
    elif "kape" in table:
        larger = -table[["p_ik", "p_ek"]].max(axis=1)
        order = table.assign(larger=larger).sort_values(["kape", "larger"], kind="stable").index
    else:
        order = table.index
    place = table.loc[order].groupby("kind").cumcount().reindex(table.index)
    return table.assign(kind=table.kind.where(place < table.kind.map(sizes), ""))


def equal_in_size(tables: list[pd.DataFrame], most: int | None) -> list[pd.DataFrame]:
    """Each kind's sets, cut to the smallest of them that is not empty."""
    sizes = {
        kind: min(filter(None, [most, *(int((t.kind == kind).sum()) for t in tables)]), default=0)
        for kind in KINDS
    }
    return [strongest(table, sizes) for table in tables]


def stand_in_neurons(run: Run) -> tuple[pd.DataFrame, dict[str, Any]]:
    """For a dry run of 07 before 06 has run: neurons of both kinds, from half of the questions."""
    table = pd.DataFrame({"layer": 0, "neuron": range(3), "kind": [*KINDS, ""]})
    hashes = {question_hash(case.question) for case in run.cases}
    return table, {**run.info, "questions": sorted(h for h in hashes if int(h, 16) < 2**63)}


def half_of(question: str) -> int:
    """0 or 1. It goes by the question alone, and is independent of `share_of`."""
    return int(question_hash(question), 16) % 2


def hashes_of(cases: Iterable[Case]) -> set[str]:
    """Of their questions and their subjects, by which any other run can recognise them."""
    return {question_hash(text) for case in cases for text in (case.question, case.subject) if text}


def share_of(cases: list[Case], share: float, by_subject: bool = False) -> list[Case]:
    """The cases of about this share of the questions. A question keeps its side in any run.

    With `by_subject`, all questions about a subject go where its first in the alphabet does. So
    the two kinds of share agree on every subject that has only one question.
    """
    deciding = {case.key: case.question for case in cases}
    if by_subject:
        first: dict[str, str] = {}
        for case in sorted(cases, key=lambda case: case.question):
            subject = question_hash(case.subject or case.question)
            deciding[case.key] = first.setdefault(subject, case.question)
    chosen = [c for c in cases if int(question_hash(deciding[c.key]), 16) < share * 2**64]
    if not chosen:
        raise NothingToDo(
            f"None of the {len({case.id for case in cases})} questions falls into the share. Add "
            "questions, or raise --find-share."
        )
    return chosen


class Neurons:
    """A neuron file. `questions` holds hashes of the questions that selected the neurons, which
    must not be used to test them."""

    def __init__(self, file: Path, table: pd.DataFrame, about: dict[str, Any]) -> None:
        self.file, self.table, self.about, self.label = file, table, about, file.stem
        self.questions: list[str] = about.get("set_aside", about["questions"])
        self.seen = set(self.questions)
        self.summary = pd.DataFrame()  # filled in when 06 has just selected them

    def found_on(self, case: Case) -> bool:
        return question_hash(case.question) in self.seen

    def of_kind(self, kind: str) -> list[list[int]]:
        """For each layer, its neurons of this kind."""
        chosen = self.table[self.table.kind == kind]
        return [
            sorted(chosen.neuron[chosen.layer == n].tolist()) for n in range(self.about["layers"])
        ]

    def control(self, kind: str, seed: int) -> list[list[int]]:
        """For each layer, as many random neurons that are of no kind."""
        rest, drawn = self.table[~self.table.kind.isin(KINDS)], []
        for layer, chosen in enumerate(self.of_kind(kind)):
            others = rest.neuron[rest.layer == layer].sort_values().to_numpy(copy=True)
            if len(chosen) > len(others):
                raise UserError(
                    f"Layer {layer} has too few other neurons for a control. Choose fewer."
                )
            order = np.random.RandomState(number(seed, kind, layer)).permutation(others)
            drawn.append(sorted(order[: len(chosen)].tolist()))
        return drawn

    def name(self, sets: dict[str, Any], others: Iterable[Neurons] = ()) -> str:
        """For an experiment's column. It changes with the sets and with the questions that are
        left out, so rows of an earlier selection are never taken for these."""
        questions = sorted(self.seen.union(*(other.seen for other in others)))
        return f"{self.label}:{digest(sets, questions)[:6]}"


def read_files(
    files: list[Path | None],
    size: int | None,
    run: Run,
    opened: Callable[[], Run],
    planned: bool,
) -> list[Neurons]:
    """`opened` gives the run once its cases are built. In a `planned` command, a file need not be
    there yet."""
    if not run.info.get("has_neurons", True):
        raise CannotRun(NEURONS)
    selections = []
    for given in files:
        file = given or run.path / "kape.parquet"
        if not file.is_file() and not planned:
            raise (UserError if given else NothingToDo)(
                f"There is no {file}. Run 06_kape.py first, or give --neurons a file that it wrote."
            )
        table, about = read_neurons(file) if file.is_file() else stand_in_neurons(opened())
        if file.is_file():
            refuse_unusable(file, about, opened())
        selections.append(Neurons(file, table, about | {"layers": opened().info["layers"]}))
    tables = equal_in_size([neurons.table for neurons in selections], size)
    for neurons, table in zip(selections, tables, strict=True):
        neurons.table = table
        if size:
            neurons.label += f" (size {size})"
    return selections
