"""Scripts in a row, on one run folder. Only the `knowstream` command does this."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

import click

from knowstream import start
from knowstream.errors import NoGradients, NothingToDo, Stopped, warn
from knowstream.run.folder import Run
from knowstream.run.options import Caller
from knowstream.shipped import FILES, script

UNFINISHED = "waits for other shards"
# Gets a step's name, its arguments, and the run as the earlier steps have left it. Returns the
# arguments to use, or None to leave the step out.
Adjust = Callable[[str, list[str], Run], list[str] | None]


def run_in_a_row(
    arguments: dict[str, list[str]],
    is_dry: bool,
    optional: tuple[str, ...] = (),
    adjust: Adjust = lambda name, given, run: given,
) -> bool:
    """Run each script that `arguments` names. An `optional` one is passed over if it has no usable
    case. Returns whether all are done, which in a dry run or an early shard they are not."""
    for name, given in arguments.items():  # a mistyped option fails now, not hours from now
        script(name).main.make_context(name, list(given))
    with start.calling(is_dry) as caller:
        caller.in_all = True
        Row(caller, is_dry, optional).run(arguments, adjust)
        return not is_dry
    return False


class Row:
    def __init__(self, caller: Caller, is_dry: bool, optional: tuple[str, ...]) -> None:
        self.caller = caller
        self.is_dry = is_dry
        self.optional = optional
        # With --overwrite, new cases are built in a `staged` folder. The user's run is `replaced`
        # by that only when every step is done.
        self.replaced: Run | None = None
        self.staged: Path | None = None

    def run(self, arguments: dict[str, list[str]], adjust: Adjust) -> None:
        outcomes = {}
        used = {}
        for name, given in arguments.items():
            earlier = self.caller.step
            adjusted = adjust(name, given, earlier.run) if earlier else given
            if adjusted is not None:
                used[name] = adjusted
                outcomes[name] = self.run_step(name, adjusted)
        if self.is_dry:
            return
        for name in [name for name, outcome in outcomes.items() if outcome == UNFINISHED]:
            outcomes[name] = self.run_step(name, without_overwrite(used[name]))
            if outcomes[name] == UNFINISHED:
                raise Stopped("The last shard to finish does the rest.")
        if self.replaced and self.staged:
            self.replaced.replace_with(self.staged)
        click.echo("\n" + "\n".join(f"{name:<16}{outcome}" for name, outcome in outcomes.items()))

    def run_step(self, name: str, arguments: list[str]) -> str:
        """Returns a few words on how it went."""
        if not self.is_dry:
            click.secho(f"\n== {Path(FILES[name]).stem} ==", bold=True)
        try:
            return self.attempt(name, arguments)
        except NoGradients as error:
            if name != "saliency":
                raise
            warn(f"{error.message} Doing so now.")
            arguments.append("--method=ablation")
            outcome = self.attempt(name, arguments)
            return outcome if outcome == UNFINISHED else f"{outcome}, by ablation"

    def attempt(self, name: str, arguments: list[str]) -> str:
        started = time.monotonic()
        if self.staged:
            arguments = [*without_overwrite(arguments), f"--run={self.staged}"]
        try:
            script(name).main(arguments, standalone_mode=False, obj=self.caller)
        except NothingToDo as error:
            if name not in self.optional:
                raise
            if self.is_dry:
                self.caller.unusable.append(f"{name} would be passed over. {error.message}")
            else:
                click.echo(error.message)
            return f"passed over: no {error.lack}"
        except Stopped as stop:
            if not self.is_dry:
                click.echo(stop)
            if not stop.complete:
                return UNFINISHED
        finally:
            step = self.caller.step
            if step and step.engine.replaces:
                self.replaced = step.engine.replaces
                self.staged = step.run.path
        return f"{time.monotonic() - started:.0f} s"


def without_overwrite(arguments: list[str]) -> list[str]:
    return [argument for argument in arguments if argument != "--overwrite"]
