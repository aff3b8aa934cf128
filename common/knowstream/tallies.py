"""06's firing counts or effects: sums over cases, and so kept as parts that add up."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from knowstream.cases.case import Case
from knowstream.errors import NothingToDo
from knowstream.hashing import digest
from knowstream.run.neurons import KINDS, half_of
from knowstream.run.parts import Parts

if TYPE_CHECKING:
    from knowstream.step import Step

HALVES = ("a", "b")
TALLIES = [f"{kind}_{half}" for kind in KINDS for half in HALVES]


def tally_of(case: Case) -> str:
    """A question's half goes by its hash, so that it stays the same as questions are added."""
    return f"{'ik' if case.condition == 'closed_book' else 'ek'}_{HALVES[half_of(case.question)]}"


class Tallies:
    """Each process keeps one part up to date: its sums so far, and the cases that are in them.

    A measurement's rows hold their `tally`, its sums per neuron under the name `summed`, and how
    many `tokens` (or cases) they are over. `task` takes the fields of `model.jobs.Task`.
    """

    def __init__(self, step: Step, cases: list[Case], summed: str, **task: Any) -> None:
        self.step, self.cases, self.summed, self.task = step, cases, summed, task
        self.names = TALLIES if summed == "fired" else [*HALVES]
        self.parts = Parts(step.run, name := f"kape-{digest(summed, task.get('settings'))}")
        if step.options.overwrite:  # the old counts go too, or a larger --limit would find them
            old, self.parts = (
                self.parts,
                Parts(step.run, f"{name}-{digest([c.key for c in cases])}"),
            )
            step.attempts += [old, self.parts]

    def tally_of(self, case: Case) -> str:
        return tally_of(case) if self.summed == "fired" else HALVES[half_of(case.question)]

    def usable(self) -> tuple[list[tuple[pd.DataFrame, dict[str, Any]]], list[Case]]:
        """Parts that count each wanted case at most once and no other; and the cases left."""
        left, chosen = {case.key: case for case in self.cases}, []
        for counts, about in self.parts.read():
            keys = {tuple(key) for key in about["cases"]}
            if keys <= left.keys():
                chosen.append((counts, about))
                left = {key: case for key, case in left.items() if key not in keys}
        return chosen, list(left.values())

    def complete(self, measure: Callable, add_up: Callable) -> tuple[pd.DataFrame, dict[str, int]]:
        """The sums per neuron, with where they were taken as `attrs`; and token counts."""
        step = self.step
        for shard in step.shares("kape", whole=step.options.caller.in_all):
            own = shard.of(case.id for case in self.cases)
            if cases := [case for case in self.usable()[1] if case.id in own]:
                self.count(cases, measure, add_up)
        chosen, left = self.usable()
        if left:
            step.stop_short()
        conditions = {case.key: case.condition for case in self.cases}
        bad = [tuple(key) for _, about in chosen for key in about["bad"]]
        step.skipped.update((conditions[key], "a value was not finite") for key in bad)
        tokens = {name: sum(about["tokens"][name] for _, about in chosen) for name in self.names}
        if not all(tokens[name] + tokens[name[:-1] + "b"] for name in self.names[::2]):
            raise NothingToDo(
                "No case of one condition has finite activations. Build the run with --dtype "
                "float32."
            )
        table, sums = chosen[0][0], [f"{self.summed}_{name}" for name in self.names]
        table[sums] = sum(counts[sums] for counts, _ in chosen)
        table.attrs = chosen[-1][1]["ran"]
        return table, tokens

    def count(self, cases: list[Case], measure: Callable, add_up: Callable) -> None:
        from knowstream.model.jobs import Task

        engine, self.step.changed = self.step.engine, True
        items = [(engine.loaded.encoder.encode(c), [{"tally": self.tally_of(c)}]) for c in cases]
        task = Task("kape", measure, reduce=add_up, **self.task)
        tallies: list[dict[str, Any]] = []
        counted: list[Any] = []
        file = None
        for done, rows in engine.runner.map(task, items):
            tallies, counted = add_up(tallies + rows), counted + done
            layer, neuron = np.indices(tallies[0][self.summed].shape).reshape(2, -1)
            counts = pd.DataFrame({"layer": layer, "neuron": neuron})
            tokens = dict.fromkeys(self.names, 0)
            counts[[f"{self.summed}_{name}" for name in self.names]] = 0
            for tally in tallies:
                sums = tally[self.summed].flatten()
                sums = sums if sums.is_floating_point() else sums.long()
                counts[f"{self.summed}_{tally['tally']}"] = sums.numpy()
                tokens[tally["tally"]] = tally["tokens"]
            bad = [key for tally in tallies for key in tally["bad"]]
            about = {"cases": counted, "bad": bad, "tokens": tokens, "ran": engine.ran()}
            file = self.parts.add(counts, about, file)
