"""The summaries and figures that a command writes, with the captions that the report shows."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import pandas as pd

from knowstream.data.storage import write_csv, write_file
from knowstream.results import charts, stats
from knowstream.run.folder import Run

SELF_EVIDENT = ("measure", "neurons", "edge", "sweep")  # their values need no label


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", text.lower().replace(">", " to ")).strip("_")


class Outputs:
    def __init__(self, run: Run, key_source: str | None, draws: bool = True) -> None:
        self.run, self.draws = run, draws
        self.limited = f"key source {key_source}" if key_source else ""
        self.files: dict[str, str] = {}  # path in the run folder -> caption

    def summary(self, name: str, table: pd.DataFrame, caption: str) -> None:
        if len(table):
            file = f"{slug(f'{name} {self.limited}')}.csv"
            with self.run.locked():
                write_csv(self.run.path / file, table)
            self.files[file] = f"{caption} Only {self.limited}." if self.limited else caption

    def figure(self, name: str, chart: Any, title: str, *notes: str) -> None:
        """Save a chart as PNG, SVG, PDF and Vega-Lite."""
        if not self.draws:
            return
        subtitle = "; ".join(filter(None, [self.run.info["model"], self.limited, *notes]))
        for suffix, content in charts.render(charts.finished(chart, title, subtitle)).items():
            file = f"figures/{slug(f'{name} {self.limited}')}.{suffix}"
            with self.run.locked():
                write_file(self.run.path / file, content)
            self.files[file] = title

    def figures(
        self,
        name: str,
        title: str,
        summary: pd.DataFrame,
        plot: Callable[[pd.DataFrame], Any],
        experiments: dict[str, Any] | None = None,
    ) -> None:
        """`plot` the headline rows of each group and experiment.

        `experiments` maps the columns that tell them apart to their usual values, which file names
        and subtitles leave out.
        """
        usual = experiments or {}
        for values, rows in stats.headline(summary).groupby(["group", *usual]):
            group, *settings = values
            special = [
                str(value) if column in SELF_EVIDENT else f"{column} {value}"
                for column, value in zip(usual, settings, strict=True)
                if value != usual[column]
            ]
            notes = [*(note.replace("_", " ") for note in special), charts.sample_size(rows)]
            notes += stats.caveats(rows)
            self.figure(" ".join([name, *special, group]), plot(rows), title, *notes)

    def listing(self) -> list[str]:
        return [file for file in self.files if file.endswith((".csv", ".png"))]
