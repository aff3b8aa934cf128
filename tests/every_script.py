"""Run scripts 01 to 12 and the report on the fixtures' tiny model: `every_script.py FOLDER`.

`make test-pythons` does so under the pinned versions, and test_versions.py compares with that.
"""

import contextlib
import sys
from pathlib import Path
from unittest import mock

from helpers import ROOT, conflicting_facts, succeed
from knowstream.results import charts
from released_runs import COMMANDS, commands

MODEL = ROOT / "tests/fixtures/model"
FURTHER = {
    "sample": [
        "patching --limit 2",
        "attention_flow --by right",
        "logit_lens --by dataset",
        "deactivate --by right",
    ],
    "passages": ["sources --by gold_position"],
}


def run_every_script(folder, *options):
    """Of a figure, only the Vega-Lite file is written. It has all the numbers, and is quick."""
    facts = folder / "facts.jsonl"
    if not facts.exists():
        conflicting_facts(MODEL, folder)
    with (
        contextlib.chdir(folder),  # the report names its runs as they are given
        mock.patch.object(charts, "render", lambda chart: {"vl.json": chart.to_json()}),
    ):
        for name in COMMANDS:
            for step, given in commands(name, name, MODEL, facts.name):
                succeed(step, *given, *options)
            for command in FURTHER.get(name, ()):
                succeed(*command.split(), "--run", name, *options)
        succeed("report", *COMMANDS, "--out", "report.html", *options)


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    run_every_script(folder)
