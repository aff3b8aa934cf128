"""The `knowstream` command: each script by name, all of them in a row, and the report."""

from __future__ import annotations

import functools
import importlib.util
import shlex
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from knowstream import __version__, cli
from knowstream.doctor import doctor
from knowstream.errors import NoGradients, NothingToDo, UserError, warn
from knowstream.options import SCRIPTS
from knowstream.results.run import Run

FILES = {name.replace("_", "-"): file for name, file in SCRIPTS.items()}
STEPS = tuple(FILES)
FILES["report"] = "figures/report.py"
# Tracing every position costs about eight times as much, and more than all other steps together.
COMPARED_ROLES = "last_subject,last"


@functools.cache
def script(name: str) -> ModuleType:
    """A script as a module: the checkout's own file, or else the copy in the installed wheel."""
    package = Path(__file__).resolve().parent
    for root in (package.parent.parent, package / "scripts"):
        spec = importlib.util.spec_from_file_location(name.replace("-", "_"), root / FILES[name])
        if (root / FILES[name]).is_file() and spec and spec.loader:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    raise UserError(f"{FILES[name]} is not installed. Install knowstream with pip.")


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return ["all", *FILES, "doctor"]

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        name = name.replace("_", "-")
        return script(name).main if name in FILES else super().get_command(ctx, name)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """See how a language model uses retrieved text."""


@cli.command(
    """Run steps 01 to 08, and write the report.

The same command goes on where it stopped. A step that has no usable case is passed over.
05 traces what the papers compare: the last subject token and the last token, and only facts if a
--dataset has any. Run 05 afterwards for every position, and for questions with a subject.""",
    cli.SHARED,
    "all",
)
@cli.dataset()
@cli.corpus
@click.option("--cases", type=cli.PATH, help="Your own questions and passages, in place of 01.")
@click.option(
    "--with",
    "extras",
    multiple=True,
    metavar="'STEP OPTIONS'",
    help="Options for one step, such as 'causal-tracing --samples 3'. Can be repeated.",
)
def run_all(
    dataset: tuple[str, ...],
    corpus: str | None,
    cases: Path | None,
    extras: tuple[str, ...],
    **shared: Any,
) -> None:
    if bool(dataset) == bool(cases):
        raise UserError("Give either --dataset (try `--dataset sample`) or --cases.")
    # 01 samples, chooses conditions and discards old results; the analyses take what it built.
    later = shared if cases else {**shared, "conditions": None, "overwrite": False}
    arguments = {name: as_arguments({**later, "cases": cases}) for name in STEPS[1:]}
    arguments["causal-tracing"].append(f"--roles={COMPARED_ROLES}")
    if dataset:
        first = as_arguments({**shared, "corpus": corpus}) + [f"--dataset={d}" for d in dataset]
        arguments = {STEPS[0]: first, **arguments}
    for extra in extras:
        name, _, rest = extra.strip().partition(" ")
        try:
            arguments[name.replace("_", "-")] += shlex.split(rest)
        except (KeyError, ValueError):
            raise UserError(
                f"--with takes a step ({', '.join(arguments)}) and its options, not {extra!r}."
            ) from None
    for name, given in arguments.items():  # a mistyped option fails now, not hours from now
        script(name).main.make_context(name, list(given))
    outcomes = {}
    for name, given in arguments.items():
        # Questions cost more to trace than facts, which are what Ghosh et al. traced.
        facts_only = name == "causal-tracing" and dataset and has_facts(shared["run"])
        outcomes[name] = run_step(name, ["--kind=fact", *given] if facts_only else given)
    click.echo("\n" + "\n".join(f"{name:<16}{outcome}" for name, outcome in outcomes.items()))
    script("report").main([str(shared["run"])], standalone_mode=False)


def has_facts(folder: Path) -> bool:
    return any(case.kind == "fact" for case in Run(folder).cases)


def as_arguments(options: dict[str, Any]) -> list[str]:
    arguments = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            arguments.append(flag)
        elif value is not None and value is not False:
            arguments.append(f"{flag}={','.join(value) if isinstance(value, tuple) else value}")
    return arguments


def run_step(name: str, arguments: list[str]) -> str:
    click.secho(f"\n== {Path(FILES[name]).stem} ==", bold=True)
    started = time.monotonic()
    try:
        script(name).main(arguments, standalone_mode=False)
    except NoGradients as error:
        warn(f"{error.message} Doing so now.")
        return run_step(name, [*arguments, "--method=ablation"]) + ", by ablation"
    except NothingToDo as error:
        if name == STEPS[0]:
            raise
        click.echo(error.message)
        return "passed over: no usable case"
    return f"{time.monotonic() - started:.0f} s"


main.add_command(run_all)
main.add_command(doctor)
