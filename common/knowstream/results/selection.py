"""The summary and the figure of a neuron file."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from knowstream.errors import warn
from knowstream.results import charts
from knowstream.results.outputs import Outputs
from knowstream.run.folder import Run
from knowstream.run.neurons import FEW_QUESTIONS, HALVES, KINDS, Neurons


def summarise(outputs: Outputs, neurons: Neurons, select: Callable) -> None:
    """Put the file's rows into kape_summary.csv, beside those of the run's other neuron files."""
    table = neurons.table
    about = neurons.about
    name = neurons.file.name
    a, b = (select(table, about["tokens"], (half,), about["options"]).kind for half in HALVES)
    measures = table.columns.intersection(["effect", "p_ik", "p_ek"])
    rows = []
    for kind in KINDS:
        chosen = table[table.kind == kind]
        both = ((a == kind) & (b == kind)).sum()
        either = ((a == kind) | (b == kind)).sum()
        rows.append(
            {"file": name, "kind": kind, "neurons": len(chosen), "n": len(about["questions"])}
            | chosen[measures].mean().to_dict()
            | {"half_a": (a == kind).sum(), "half_b": (b == kind).sum(), "in_both": both}
            | {"jaccard": both / either if either and all(about["tokens"].values()) else np.nan}
        )
    every = neurons.summary = pd.DataFrame(rows)
    with suppress(OSError, ValueError, AttributeError):
        earlier = pd.read_csv(outputs.run.path / "kape_summary.csv")
        others = [file for file in set(earlier.file) - {name} if is_usable(outputs.run, file)]
        every = pd.concat([earlier[earlier.file.isin(others)], every])
        every = every.sort_values("file", kind="stable")
    caption = "The chosen neurons, and how far the sets found on two halves of the questions agree."
    outputs.summary("kape_summary", every, caption)
    if (count := len(about["questions"])) < FEW_QUESTIONS:
        warn(f"only {count} questions found these neurons; use {FEW_QUESTIONS} or more.")


def is_usable(run: Run, file: str) -> bool:
    return (run.path / file).is_file() and not run.ledger.outdated(Path(file).stem)


def draw(outputs: Outputs, neurons: Neurons, panels: Callable[[Any], dict[str, Any]]) -> None:
    """The neurons per layer, beside the `panels` that a script makes of a chart with a dot each."""
    if (chosen := neurons.table[neurons.table.kind != ""]).empty:
        return
    layers = outputs.run.info["layers"]
    base = alt.Chart(chosen, width=charts.WIDTH, height=charts.HEIGHT).encode(
        charts.colour(chosen, "kind")
    )
    count = alt.Y("count():Q", title="Neurons", axis=alt.Axis(tickMinStep=1))
    bars = base.mark_bar(size=0.8 * charts.WIDTH / layers).encode(charts.layer_axis(layers), count)
    chart = charts.grid(
        {"Where they are": bars, **panels(base.mark_circle(size=16, opacity=0.6))}, 2
    )
    note = f"{neurons.file.name}; found on n = {len(neurons.about['questions'])} questions"
    outputs.figure(
        neurons.file.stem, chart, "Neurons of internal (ik) and external (ek) knowledge", note
    )
