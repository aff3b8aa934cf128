"""The `knowstream` command: each script by name, all of them in a row, and the report."""

from __future__ import annotations

import shlex
import time
from pathlib import Path
from typing import Any

import click

from knowstream.cli import compare, flags, robustness, show, start
from knowstream.cli.doctor import doctor
from knowstream.cli.scripts import FILES, as_arguments, script
from knowstream.errors import NoGradients, NoNeurons, NothingToDo, Stopped, UserError, warn
from knowstream.run.folder import Run
from knowstream.run.options import SCRIPTS, Caller
from knowstream.version import __version__

STEPS = tuple(name.replace("_", "-") for name in SCRIPTS)
# Tracing every position costs about eight times as much, and more than all other steps together.
COMPARED_ROLES = "last_subject,last"
UNFINISHED = "waits for other shards"


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return ["show", "all", *FILES, "robustness", "compare", "doctor"]

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        name = name.replace("_", "-")
        return script(name).main if name in FILES else super().get_command(ctx, name)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """See how a language model uses retrieved text."""


@start.command(
    """Run steps 01 to 08, and write the report.

The same command goes on where it stopped. A step that has no usable case is passed over.
05 traces what the papers compare: the last subject token and the last token, and only facts if a
--dataset has any. Run 05 afterwards for every position, and for questions with a subject.""",
    flags.SHARED,
    "all",
)
@flags.dataset()
@flags.cases_from
@flags.corpus
@click.option("--cases", type=flags.PATH, help="Your own questions and passages, in place of 01.")
@click.option(
    "--with",
    "extras",
    multiple=True,
    metavar="'STEP OPTIONS'",
    help="Options for one step, such as 'causal-tracing --samples 3'. Can be repeated.",
)
def run_all(
    dataset: tuple[str, ...],
    cases_from: Path | None,
    corpus: str | None,
    cases: Path | None,
    extras: tuple[str, ...],
    **shared: Any,
) -> None:
    if sum(map(bool, (dataset, cases, cases_from))) != 1:
        raise UserError("Give either --dataset (try `--dataset sample`), --cases or --cases-from.")
    # 01 samples, chooses conditions and discards old results; the analyses take what it built.
    later = shared if cases else {**shared, "conditions": None, "overwrite": False}
    if shared["untrained"]:  # then --overwrite is for the control, and the trained results stay
        later, shared = later | {"overwrite": shared["overwrite"]}, shared | {"overwrite": False}
    arguments = {name: as_arguments({**later, "cases": cases}) for name in STEPS[1:]}
    arguments["causal-tracing"].append(f"--roles={COMPARED_ROLES}")
    if not cases:
        first = as_arguments({**shared, "corpus": corpus, "cases_from": cases_from})
        arguments = {STEPS[0]: first + [f"--dataset={d}" for d in dataset], **arguments}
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
    with start.calling(shared["dry_run"]) as caller:
        caller.in_all = True
        run_steps(arguments, caller, facts_first=not cases)
        if not shared["dry_run"]:
            script("report").main([str(shared["run"])], standalone_mode=False)


def run_steps(arguments: dict[str, list[str]], caller: Caller, facts_first: bool) -> None:
    outcomes, replaced, staged = {}, None, None
    for name, given in arguments.items():
        # Questions cost more to trace than facts, which are what Ghosh et al. traced.
        tracing = name == "causal-tracing" and facts_first
        if tracing and caller.step and has_facts(caller.step.run.path):
            given.insert(0, "--kind=fact")
        if staged:  # the old run stays whole until every step of the new one is
            given[:] = [a for a in given if a != "--overwrite"] + [f"--run={staged}"]
        outcomes[name] = run_step(name, given, caller)
        if caller.step and caller.step.engine.replaces:
            replaced, staged = caller.step.engine.replaces, caller.step.run.path
            caller.scratch = None  # a dry run is in its scratch copy already
    if caller.step and caller.step.options.dry_run:
        return
    for name in [name for name, outcome in outcomes.items() if outcome == UNFINISHED]:
        outcomes[name] = run_step(name, [a for a in arguments[name] if a != "--overwrite"], caller)
        if outcomes[name] == UNFINISHED:
            raise Stopped("The last shard to finish writes the report.")
    if replaced and staged:
        replaced.replace_with(staged)
    click.echo("\n" + "\n".join(f"{name:<16}{outcome}" for name, outcome in outcomes.items()))


def has_facts(folder: Path) -> bool:
    return any(case.kind == "fact" for case in Run(folder).cases)


def run_step(name: str, arguments: list[str], caller: Caller | None = None) -> str:
    dry = "--dry-run" in arguments
    if not dry:
        click.secho(f"\n== {Path(FILES[name]).stem} ==", bold=True)
    started = time.monotonic()
    try:
        script(name).main(arguments, standalone_mode=False, obj=caller)
    except NoGradients as error:
        if name != "saliency":
            raise
        warn(f"{error.message} Doing so now.")
        arguments.append("--method=ablation")
        outcome = run_step(name, arguments, caller)
        return outcome if outcome == UNFINISHED else f"{outcome}, by ablation"
    except NothingToDo as error:
        if name == STEPS[0]:
            raise
        if dry and caller:
            caller.unusable.append(f"{name} would be passed over. {error.message}")
        else:
            click.echo(error.message)
        return f"passed over: no {'neurons' if isinstance(error, NoNeurons) else 'usable case'}"
    except Stopped as stop:
        if not dry:
            click.echo(stop)
        if not stop.complete:
            return UNFINISHED
    return f"{time.monotonic() - started:.0f} s"


main.add_command(run_all)
main.add_command(robustness.command)
main.add_command(compare.command)
main.add_command(doctor)
main.add_command(show.command)
