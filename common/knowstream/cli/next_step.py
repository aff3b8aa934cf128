"""The `Next:` line, which names the first later step that has a usable case.

Only a script knows which cases it can use. So its `main` is started on the run, and stopped when it
is about to measure. That needs no model, and writes nothing.
"""

from __future__ import annotations

import inspect
import io
import shlex
from collections.abc import Callable, Iterable
from contextlib import redirect_stderr, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import click

from knowstream.cases.case import Case
from knowstream.cli import scripts
from knowstream.cli.step import Step
from knowstream.errors import NoNeurons, UserError
from knowstream.model.tokens import Skip, Tokens
from knowstream.run.experiment import Experiment
from knowstream.run.folder import UNTRAINED
from knowstream.run.options import SCRIPTS, Options


class Usable(Exception):
    """The script has a case to measure."""


class Rehearsal(Step):
    """A step that only looks for a case which the script's `variants` would not skip."""

    def measure(
        self, experiments: list[Experiment], variants: Callable, *_: Any, **how: Any
    ) -> NoReturn:
        for experiment in experiments:
            for case in experiment.cases:
                with suppress(Skip):
                    if [*variants(self, as_characters(case), experiment)]:  # `self` has `layers`
                        raise Usable
        raise UserError("No case is usable.")

    def select_neurons(
        self, experiments: list[Experiment], variants: Callable, *_: Any, **how: Any
    ) -> NoReturn:
        if not self.run.info.get("has_neurons", True):
            raise NoNeurons
        self.measure(experiments, variants)

    def embedding_std(self, cases: list[Case]) -> dict[str, float]:
        return dict.fromkeys((case.dataset for case in cases), 1.0)


def as_characters(case: Case) -> Tokens:
    """The case with a token for each character. It has the spans and answers of the real one."""

    def positions(ranges: Iterable[tuple[int, int]]) -> list[int]:
        return [position for start, end in ranges for position in range(start, end)]

    tokens = Tokens(case.key, [*map(ord, case.prompt)])
    tokens.text, tokens.dataset = case, case.dataset
    tokens.spans = {name: at for name, ranges in case.spans.items() if (at := positions(ranges))}
    tokens.answers = {name: [*map(ord, text)] for name, text in case.scored_answers().items()}
    tokens.blanks = dict.fromkeys(tokens.answers, 0)
    return tokens


def has_usable_case(name: str, arguments: list[str], finished: Step) -> bool:
    try:
        command = scripts.script(name).main
        main = inspect.unwrap(command.callback)
        with command.make_context(name, arguments) as context, redirect_stderr(io.StringIO()):
            values = context.params
            shared = {f.name: values[f.name] for f in fields(Options) if f.name in values}
            given = {o.name: values[o.name] for o in getattr(main, "__click_params__", [])}
            step = Rehearsal(name, Options(**shared), given)
            step.engine.run, step.opened = finished.run, True  # its cases are read already
            main(step, **given)
    except Usable:
        return True
    except UserError:
        pass
    return False


def later_steps(step: Step) -> list[str]:
    name, order = (step.options.caller.leader or step).name, [*SCRIPTS]
    if step.name == "gates":
        return ["peers"]
    if step.selection and not name.startswith("kape"):
        return ["dial"]
    name = "kape" if step.selection else name
    later = order[order.index(name) + 1 :] if name in order else []
    return [following.replace("_", "-") for following in later]


def show(step: Step) -> None:
    if step.name == f"gates{step.suffix}" and step.options.caller.leader:  # 11 goes on with 15
        return
    options, folder = step.options, (step.engine.replaces or step.run).path

    is_control = options.untrained and folder.name == UNTRAINED and "untrained" in step.run.info
    named = folder.parent if is_control else folder  # as the user names it

    def arguments(name: str, run: Path, shown: bool = False) -> list[str]:
        words = ["--run", str(named if shown else run)]
        words += ["--untrained"] * (shown and options.untrained)
        if step.selection not in (None, "kape") and name == later[0]:
            words += ["--neurons", str(run / f"{step.selection}.parquet")]
        words += ["--remote"] * options.remote
        return words + ["--host", str(options.host)] * bool(options.host)

    later, passed, words = later_steps(step), [], ["report", str(named)]
    for name in later:
        if has_usable_case(name, arguments(name, step.run.path), step):
            words = [name, *arguments(name, folder, shown=True)]
            break
        passed += [name] * bool(scripts.file_of(name))
    if passed:
        click.echo(f"This run has no usable case for {', '.join(passed)}.")
    click.echo(f"Next: {shlex.join(['knowstream', *words])}")
