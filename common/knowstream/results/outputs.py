"""The summaries and figures that a command writes, with the captions that the report shows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from knowstream.files.storage import FLAGS, NUMBERS, as_csv
from knowstream.hashing import digest
from knowstream.results import charts, groups, stats
from knowstream.run.derived import Derived
from knowstream.run.experiment import Experiment
from knowstream.run.record import Source, having
from knowstream.run.unfinished import Unfinished

SELF_EVIDENT = (
    "measure",
    "neurons",
    "edge",
    "sweep",
)  # named by the value alone, not by the column


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", text.lower().replace(">", " to ")).strip("_")


def unique_slug(text: str) -> str:
    """A slug that no other text has. Unless the text is a short slug already, it gets a hash.
    So does one with the word "by" or "as", which would read as another mark in a file name."""
    plain = text == slug(text)[:40] and not {"by", "as"} & set(text.split("_"))
    return text if plain else slug(f"{slug(text)[:40]} {digest(text)[:8]}")


class Outputs:
    """Writes a step's files. Those of --key-source, --by and --as get names of their own."""

    def __init__(
        self,
        derived: Derived,
        key_source: str | None,
        draws: bool = True,
        by: str | None = None,
        version: str | None = None,
    ) -> None:
        self.derived, self.run = derived, derived.run
        self.draws, self.by = draws, by and by.lower()
        self.redraws = False  # whether to draw a figure that is stored with the same numbers
        self.script: Source | None = None  # the code that writes the files
        self.experiments: list[Experiment] = []  # those that the command has asked for
        self.unfinished: list[Unfinished] = []  # those of the tables that it has read
        self.only = f"key source {key_source}" if key_source else ""
        self.version = f"version {version}" if version else ""
        marks = [self.by and f"by {unique_slug(self.by)}", version and f"as {unique_slug(version)}"]
        self.limited = " ".join(filter(None, [self.only, *marks]))  # goes into every file name
        self.files: dict[str, str] = {}  # path in the run folder -> caption

    def value_in(self, group: str) -> str:
        """The value of --by in a group's name, or "" if the group is not split."""
        return group.partition(f", {self.by} = ")[2]

    def stem(self, name: str, group: str = "") -> str:
        """A file's name without its suffix, such as logit_lens_questions_by_topic-history."""
        name = name if name.isascii() else f"{name} {digest(name)[:8]}"
        stem, value = slug(f"{name} {groups.unsplit(group)} {self.limited}"), self.value_in(group)
        return f"{stem}-{unique_slug(value)}" if value else stem

    def write(self, files: Mapping[str, str | bytes], caption: str) -> None:
        self.derived.write(files, *filter(None, [self.script]))
        for file in files:
            self.files[file] = f"{caption} ({self.version})" if self.version else caption

    def shares(self, summary: pd.DataFrame) -> pd.Series:
        """For each mean of an unfinished experiment, how much of that is measured. Otherwise ""."""
        shares = pd.Series("", summary.index)
        named = {name for experiment in self.experiments for name in experiment.columns}
        for experiment in self.unfinished if "n" in summary else ():
            is_of_other_table = named & set(summary) and not experiment.cell.keys() & set(summary)
            if not is_of_other_table:
                shares = shares.mask(having(summary, experiment.cell).to_numpy(), experiment.share)
        return shares

    def summary(self, name: str, table: pd.DataFrame, caption: str) -> None:
        if len(table) == 0:
            return
        caption += f" Only {self.only}." if self.only else ""
        if self.by and "group" in table:
            column = f"by_{self.by}" if self.by in (*table, *NUMBERS, *FLAGS) else self.by
            table = table.copy()
            table.insert([*table].index("group") + 1, column, [*map(self.value_in, table["group"])])
            caption += f" By {self.by}" + (
                " of the first case in each pair." if "minus" in table else "."
            )
        if (shares := self.shares(table)).any():
            table = table.assign(unfinished=shares.to_numpy())
        self.write({f"{self.stem(name)}.csv": as_csv(table)}, caption)

    def figure(self, name: str, chart: Any, title: str, *notes: str, group: str = "") -> None:
        """Save a chart as PNG, SVG, PDF and Vega-Lite."""
        if not self.draws:
            return
        subtitle = "; ".join(filter(None, [self.run.model, self.only, self.version, *notes]))
        spec = charts.spec_of(charts.finished(chart, title, subtitle))
        names = {suffix: f"figures/{self.stem(name, group)}.{suffix}" for suffix in charts.FORMATS}
        paths = {suffix: self.run.path / file for suffix, file in names.items()}
        files: Mapping[str, str | bytes]
        files = {suffix: path.read_bytes() for suffix, path in paths.items() if path.is_file()}
        if self.redraws or len(files) < len(paths) or files["vl.json"] != spec.encode():
            files = charts.render_spec(spec)
        for suffix in names.keys() - files.keys():  # A picture of older numbers must not stay.
            self.run.set_aside(names[suffix])
        self.write({names[suffix]: content for suffix, content in files.items()}, title)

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
        usual, figures = experiments or {}, []
        shown = stats.printable(summary)
        for (group, *settings), rows in shown.groupby(["group", *usual], observed=True):
            special = [
                str(value) if column in SELF_EVIDENT else f"{column} {value}"
                for column, value in zip(usual, settings, strict=True)
                if value != usual[column]
            ]
            figures.append((" ".join([name, *special]), special, group, rows))
        # Experiments such as "C" and "C++" have the same slug, so a hash tells their files apart.
        uses = Counter(map(slug, {words for words, *_ in figures}))
        figures.sort(key=lambda figure: (groups.sort_key(figure[2]), bool(figure[1])))
        for words, special, group, rows in figures:
            if special and uses[slug(words)] > 1:
                words += f" {digest(words)[:8]}"
            chart = plot(rows)
            notes = [note.replace("_", " ") for note in special]
            notes.append(charts.sample_size(rows, charts.shows_intervals(chart)))
            notes += [f"UNFINISHED: {share}" for share in self.shares(rows).unique() if share]
            self.figure(words, chart, title, *notes, *stats.caveats(rows), group=group)

    def listing(self) -> list[str]:
        is_drawn = any(file.endswith(".png") for file in self.files)
        endings = ".csv", ".png" if is_drawn else ".vl.json"
        return [file for file in self.files if file.endswith(endings)]
