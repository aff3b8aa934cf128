"""Wang et al.'s four stages of depth. The paper gives no rule for their borders, so we offer three:
quarters of the depth, a fit to the attention flows, or layers that the user names."""

from __future__ import annotations

import itertools
import math
import re

import numpy as np
import pandas as pd

from knowstream.errors import UserError
from knowstream.files.chunks import Rows, as_chunks
from knowstream.results import stats

STAGES = ("refinement", "elicitation", "expression", "contestation")
FITTED_FLOWS = ["kc", "kq", "ka"]
FIT_RESAMPLES = 500


def borders(rule: str, layers: int, flows: Rows) -> list[int]:
    """The first layers of stages 2, 3 and 4. Only `fit` reads `flows`, the attention flows."""
    check(rule, layers)
    if rule == "quarters":
        return quarters(layers)
    if rule == "fit":
        return best_split(gold_curves(flows).mean(0))
    return [int(border) for border in rule.split(",")]


def quarters(layers: int) -> list[int]:
    return [math.ceil(layers * quarter / 4) for quarter in (1, 2, 3)]


def check(rule: str, layers: int | None) -> None:
    """Refuse a bad --stages before any work is done."""
    if rule == "fit" and layers is not None and layers < 8:
        raise UserError(f"--stages fit needs 8 layers, and this model has {layers}. Leave it out.")
    if rule in ("quarters", "fit"):
        return
    given = [int(n) for n in rule.split(",")] if re.fullmatch(r"\d+(, ?\d+){2}", rule) else None
    if not given or not 0 < given[0] < given[1] < given[2] < (layers or np.inf):
        raise UserError(
            "--stages takes `quarters`, `fit`, or the first layers of stages 2, 3 and 4 in rising "
            f"order{f', from 1 to {layers - 1}' if layers else ''}, such as 8,15,23."
        )


def layer_ranges(cuts: list[int], layers: int) -> dict[str, tuple[int, int]]:
    """Each stage's first and last layer. A model of fewer than four layers has fewer stages."""
    edges = itertools.pairwise([0, *cuts, layers])
    return {name: (a, b - 1) for name, (a, b) in zip(STAGES, edges, strict=True) if a < b}


def windows(cuts: list[int], layers: int) -> dict[str, range]:
    """Each stage's layers, under the name that summaries give it, such as "2 elicitation"."""
    ends = layer_ranges(cuts, layers).items()
    return {f"{STAGES.index(name) + 1} {name}": range(a, b + 1) for name, (a, b) in ends}


def summarise(rows: Rows, by: list[str], cuts: list[int]) -> list[pd.DataFrame]:
    """The mean over each stage's layers, and the same minus gold's."""
    measured: set[int] = set()

    def staged(chunk: pd.DataFrame) -> pd.DataFrame:
        measured.update(chunk["layer"].unique())
        return with_stage(chunk, cuts)

    chunks = as_chunks(rows).map(staged)
    by = [*by, "stage"]
    both = stats.summarise(chunks, by), stats.differences(chunks, by, "condition", "gold")
    of_stage = with_stage(pd.DataFrame({"layer": [*measured]}), cuts).groupby("stage").layer
    layers = of_stage.agg(lambda layer: f"{layer.min()} to {layer.max()}")
    return [summary.assign(layers=summary.stage.map(layers)) for summary in both]


def with_stage(rows: pd.DataFrame, cuts: list[int]) -> pd.DataFrame:
    names = [f"{number} {name}" for number, name in enumerate(STAGES, 1)]
    numbers = np.searchsorted(cuts, rows["layer"], side="right")
    return rows.assign(stage=pd.Index(names).take(numbers))


def gold_curves(flows: Rows) -> np.ndarray:
    """Flows as (question, layer, flow), under gold passages or else under retrieved ones."""
    for condition in ("gold", "retrieved"):
        fitted = as_chunks(flows).query(f"condition == {condition!r} and flow in {FITTED_FLOWS}")
        rows = fitted.map(lambda chunk: chunk[["id", "layer", "flow", "value"]]).collect()
        if len(rows) and rows.flow.nunique() == len(FITTED_FLOWS):
            wide = rows.pivot_table("value", "id", ["layer", "flow"], observed=True).dropna()
            return wide.to_numpy().reshape(len(wide), -1, len(FITTED_FLOWS))
    raise UserError(
        "--stages fit needs the attention flows of gold questions. Run 02_attention_flow.py first."
    )


def best_split(curves: np.ndarray) -> list[int]:
    """The borders of the four stages, of two layers or more, that fit (layer, flow) curves best."""
    layers = len(curves)
    spread = curves.std(0)
    standard = (curves - curves.mean(0)) / np.where(spread > 0, spread, 1)
    sums = np.vstack([np.zeros(curves.shape[1]), standard.cumsum(0)])
    # Each stage is fitted by its mean, which lowers the squared error by |sum|^2 / length.
    length = np.arange(layers + 1)[None, :] - np.arange(layers + 1)[:, None]
    explained = ((sums[None, :] - sums[:, None]) ** 2).sum(-1) / np.maximum(length, 1)
    explained[length < 2] = -np.inf
    total = explained[0][:, None, None] + explained[:, :, None] + explained + explained[:, -1]
    return [int(border) for border in np.unravel_index(total.argmax(), total.shape)]


def fit_spread(flows: Rows) -> pd.DataFrame:
    """The fitted borders, and where 95% of them fall when the questions are resampled."""
    curves = gold_curves(flows)
    weights = stats.resampling(len(curves), FIT_RESAMPLES)
    draws = [best_split(mean) for mean in np.tensordot(weights, curves, 1)]
    low, high = np.percentile(draws, [2.5, 97.5], axis=0, method="nearest")
    columns = {"first_layer": best_split(curves.mean(0)), "low": low, "high": high}
    return pd.DataFrame({"stage": STAGES[1:], **columns, "n": len(curves)})


def from_layer(rows: pd.DataFrame, first: dict[str, int]) -> pd.DataFrame:
    """The rows from their group's `first` layer on. A group that is not listed keeps all."""
    if rows.empty or not first:
        return rows
    return rows[rows["layer"] >= rows["group"].astype(object).map(first).fillna(0)]


def marked(rows: pd.DataFrame, first: dict[str, int]) -> pd.DataFrame:
    """The rows with a column `readable`, which is false before their group's `first` layer."""
    if rows.empty or not first:
        return rows
    return rows.assign(readable=rows.index.isin(from_layer(rows, first).index))
