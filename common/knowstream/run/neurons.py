"""The neuron file that 06 writes and 07 reads."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pandas as pd

from knowstream.data.metrics import normalise
from knowstream.data.storage import read_parquet
from knowstream.data.text import fold
from knowstream.errors import UserError
from knowstream.hashing import digest
from knowstream.run.folder import Run

KINDS = ("ik", "ek")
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
    """0 or 1. It goes by the question alone, and is independent of 06's share."""
    return int(question_hash(question), 16) % 2
