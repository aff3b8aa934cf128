"""Run scripts 01 to 15 and the report on the fixtures' tiny model, or compare such runs.

    every_script.py run FOLDER
    every_script.py compare PINNED FOLDER

pythons.sh runs this under each set of versions. Some libraries change a number without an error.

Two builds of torch can round differently, and a ratio of small effects magnifies that. So `compare`
holds only FOLDER's measured tables to PINNED's. It then summarises and draws PINNED's tables anew,
under the versions that it runs with, and those results must agree much more closely.
"""

import contextlib
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import pandas as pd
import transformers

from helpers import ROOT, conflicting_facts, succeed
from knowstream.results import charts
from released_runs import COMMANDS, commands

MODEL = ROOT / "tests/fixtures/model"
FURTHER = {
    "sample": ["logit-lens --by dataset", "deactivate --by right"],
    "passages": ["many-passages --by gold_position"],
}


def run(folder: Path) -> None:
    """Of a figure, only the Vega-Lite file is written. It has all the numbers, and is quick."""
    folder.mkdir(parents=True, exist_ok=True)
    transformers.logging.disable_progress_bar()
    facts = conflicting_facts(MODEL, folder)
    with (
        contextlib.chdir(folder),  # the report names its runs as they are given
        mock.patch.object(charts, "render", lambda chart: {"vl.json": json.dumps(chart.to_dict())}),
    ):
        for name in COMMANDS:
            for _, words in commands(name, name, MODEL, facts.name):
                succeed(*words)
            for command in FURTHER.get(name, ()):
                succeed(*command.split(), "--run", name)
        succeed("report", *COMMANDS, "--out", "report.html")


def figure_data(file: Path) -> pd.DataFrame:
    datasets = json.loads(file.read_text(encoding="utf-8"))["datasets"]
    return pd.DataFrame([row for rows in datasets.values() for row in rows])


MEASURED = {
    "*.jsonl": lambda file: pd.read_json(file, lines=True),
    # Rounding can change a rank at a near tie. Its logit is compared.
    "*.parquet": lambda file: pd.read_parquet(file).drop(columns="rank", errors="ignore"),
}
SUMMARIES = {"*.csv": pd.read_csv, "*.vl.json": figure_data}


def tables(folder: Path, readers: dict) -> dict[Path, pd.DataFrame]:
    return {
        file.relative_to(folder): read(file)
        for pattern, read in readers.items()
        for file in folder.rglob(pattern)
        if "parts" not in file.relative_to(folder).parts  # unfinished work, under random names
    }


def differences(pinned: Path, folder: Path, readers: dict, gap: float) -> Iterator[str]:
    """A message for each file in which a number differs by more than `gap`."""
    ours, theirs = tables(folder, readers), tables(pinned, readers)
    if not theirs:
        yield f"{pinned} has no results."
    for name in sorted(ours.keys() ^ theirs.keys()):
        yield f"{name} is only in {folder if name in ours else pinned}."
    for name in sorted(ours.keys() & theirs.keys()):
        try:
            pd.testing.assert_frame_equal(ours[name], theirs[name], rtol=1e-4, atol=gap)
        except AssertionError as error:
            yield f"{folder / name} differs: {' '.join(str(error).split())[:300]}"


def compare(pinned: Path, folder: Path) -> None:
    redrawn = folder.with_name(f"{folder.name}-redrawn")
    shutil.copytree(pinned, redrawn, ignore=shutil.ignore_patterns(*SUMMARIES))
    run(redrawn)
    messages = [*differences(pinned, folder, MEASURED, 1e-4)]
    messages += differences(pinned, redrawn, SUMMARIES, 1e-7)
    if messages:
        sys.exit("\n".join(messages))
    print(f"The same results as {pinned.name}.")


if __name__ == "__main__":
    {"run": run, "compare": compare}[sys.argv[1]](*map(Path, sys.argv[2:]))
