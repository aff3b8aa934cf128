"""Random histories of edits, changed inputs, limits, kills and --overwrite.

After each, a command either stops with advice that works, or gives what a new folder gives. No
finished row is lost.
"""

import os
import random
import shutil
from contextlib import suppress
from itertools import count
from unittest import mock

import pandas as pd
import pytest
from safetensors.torch import load_file, save_file

import faults
import knowstream as ks
from helpers import quick_only, succeed
from own_script import Project

pytestmark = pytest.mark.usefixtures("no_figures")
QUESTIONS, TURNS = 4, 10
CHANGES = {
    "factor": [1, 2],
    "scale": [0.5, 3],
    "of_case": [{}, {"q0": 2}, {"q2": 2}],
    "offset": [0, 1],
    "weight": [1, 4],
    "topic": ["x", "y"],  # which no row is made from
    "arm": ["a", "b"],  # which names another experiment
}


class Killed(BaseException):
    """As with kill -9, no file is put in place or deleted after this."""


class History:
    def __init__(self, folder, model, seed):
        self.draws = random.Random(seed)
        self.project = Project(folder, shutil.copytree(model, folder / "model"), QUESTIONS)
        self.weights = load_file(model / "model.safetensors")
        self.norm, self.limit = 1, 2
        self.numbers, self.fresh = count(), {}

    def change(self):
        """Something that a user does between two commands."""
        name = self.draws.choice([*CHANGES, "limit", "limit", "move", "weights", "nothing"])
        project = self.project
        if name in CHANGES:
            project.write(**{name: self.draws.choice(CHANGES[name])})
        elif name == "limit":
            self.limit = self.draws.randint(1, QUESTIONS)
        elif name == "move":
            project.model = project.model.rename(project.folder / f"model-{next(self.numbers)}")
        elif name == "weights":
            self.norm = self.draws.choice([1, 2])
            norm = {"model.norm.weight": self.norm * self.weights["model.norm.weight"]}
            save_file(self.weights | norm, project.model / "model.safetensors", {"format": "pt"})

    def command(self, *options):
        return self.project("--limit", self.limit, "--batch-tokens", 32, *options)

    def strike(self):
        """A command that meets Ctrl-C or a kill at a random pass or write."""
        fault = self.draws.choice([KeyboardInterrupt, Killed])
        at, events = self.draws.randrange(30), count()
        self.is_dead = False

        def event():
            if self.is_dead or next(events) == at:
                self.is_dead = fault is Killed
                raise fault

        def unless_dead(function):
            return lambda *given, **named: None if self.is_dead else function(*given, **named)

        with (
            suppress(Killed),
            faults.watched(event),
            mock.patch.object(shutil, "rmtree", unless_dead(shutil.rmtree)),
            mock.patch.object(os, "rename", unless_dead(os.rename)),
        ):
            self.command(*self.draws.choice([(), (), ("--overwrite",)]))

    def expected(self):
        """Each question's value in a new folder."""
        state = repr([self.norm, {**self.project.state, "topic": "", "arm": ""}])
        if state not in self.fresh:
            folder = self.project.folder / f"fresh-{next(self.numbers)}"
            assert self.project(run=folder).exit_code == 0
            self.fresh[state] = pd.read_parquet(folder / "mine.parquet").set_index("id").value
        return self.fresh[state]

    def check(self, suffix=""):
        """This experiment's rows and its summary are those of a new folder."""
        results, arm = ks.Results(self.project.run), self.project.state["arm"]
        rows = results.table(f"mine{suffix}").query(f"arm == '{arm}'").set_index("id").value
        assert len(rows) >= self.limit and rows.index.is_unique
        assert [*rows] == pytest.approx([*self.expected()[rows.index]], abs=1e-4)
        summary = results.summary(f"mine_summary{suffix.replace('-', '_as_')}")
        (mean,) = summary.query(f"arm == '{arm}'").itertuples()
        assert (mean.mean, mean.n) == pytest.approx((rows.mean(), len(rows)), abs=1e-4)

    def stored(self, pattern):
        files = self.project.run.glob(pattern)
        rows = pd.concat([pd.DataFrame(columns=["id", "arm"]), *map(pd.read_parquet, files)])
        return set(zip(rows.id, rows.arm, strict=True))

    def play(self):
        for _ in range(TURNS):
            self.change()
            finished, run_id = self.stored("mine.parquet"), self.run_id()
            if self.draws.random() < 0.4:
                self.strike()
            result = self.command()
            if result.exit_code:
                advice = result.stderr.splitlines()[-1]
                assert "--overwrite" in advice
                if "--as NAME" in advice and self.draws.random() < 0.3:
                    name = f"v{next(self.numbers)}"
                    assert self.command("--as", name).exit_code == 0
                    self.check(f"-{name}")
                    continue
                result = self.command("--overwrite")
                assert result.exit_code == 0, result.output
            self.check()
            if self.run_id() == run_id:  # or else --overwrite has replaced the run, for new weights
                kept = self.stored("mine.parquet") | self.stored(".state/replaced/mine-*.parquet")
                assert kept >= finished
        succeed("report", self.project.run)

    def run_id(self):
        with suppress(ks.UserError):
            return ks.Results(self.project.run).info["id"]


@pytest.mark.parametrize("seed", quick_only([0], range(60), [1]))
def test_a_history_ends_in_advice_that_works_or_in_a_new_folders_numbers(model, tmp_path, seed):
    History(tmp_path, model, seed).play()
