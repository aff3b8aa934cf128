"""The `knowstream` command: each script by name, all of them in a row, and the report."""

from __future__ import annotations

import shlex
from functools import partial
from pathlib import Path
from typing import Any

import click

from knowstream import flags, start
from knowstream.errors import UserError
from knowstream.run.folder import Run
from knowstream.shipped import FILES, SCRIPTS, as_arguments, script
from knowstream.tools import compare, dial
from knowstream.tools.doctor import doctor
from knowstream.tools.printing import command as printing
from knowstream.tools.robustness import command as robustness
from knowstream.tools.row import run_in_a_row
from knowstream.tools.show import command as show
from knowstream.version import __version__

STEPS = tuple(name.replace("_", "-") for name in SCRIPTS)
ANALYSES = (*STEPS[1:], "many-passages")
# Tracing every position costs about eight times as much, and more than all other steps together.
COMPARED_ROLES = "last_subject,last"


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return ["show", "all", *FILES, "robustness", "compare", "print", "doctor"]

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        name = name.replace("_", "-")
        if name in FILES and name not in self.commands:  # `dial` is more than the script 11
            return script(name).main
        return super().get_command(ctx, name)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """See how a language model uses retrieved text.

    A command with a number runs the script of that number. `knowstream COMMAND --help` gives its
    method and its options. docs/tutorial.md shows a first run.
    """


@start.command(
    """Run steps 01 to 08, and write the report.

If the cases have several passages, it runs 13 too.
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
    arguments = {name: as_arguments({**later, "cases": cases}) for name in ANALYSES}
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
    if run_in_a_row(arguments, shared["dry_run"], ANALYSES, partial(adjusted, bool(cases))):
        script("report").main([str(shared["run"])], standalone_mode=False)


def adjusted(has_own_cases: bool, name: str, given: list[str], run: Run) -> list[str] | None:
    """A step's arguments, now that the cases are known; None if it has nothing to add."""
    if name == "many-passages" and not any(c.passages and not c.served for c in run.cases):
        return None
    # Questions cost more to trace than facts, which are what Ghosh et al. traced.
    has_facts = any(case.kind == "fact" for case in run.cases)
    if name == "causal-tracing" and has_facts and not has_own_cases:
        return ["--kind=fact", *given]
    return given


main.add_command(run_all)
main.add_command(dial.command)
main.add_command(robustness.command)
main.add_command(compare.command)
main.add_command(printing.command)
main.add_command(doctor)
main.add_command(show.command)
