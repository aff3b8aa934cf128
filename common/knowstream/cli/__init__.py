"""The options that every script shares, and how a script starts and fails."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from knowstream.cases.case import CONDITIONS
from knowstream.errors import Stopped, UserError
from knowstream.run import dry_run as planning
from knowstream.run.options import Caller, Options
from knowstream.step import Step


class Number(click.FloatRange):
    """A range that `nan` and `inf` do not slip through."""

    def convert(self, value: Any, param: Any, ctx: Any) -> float:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


PATH = click.Path(path_type=Path)
COUNT = click.IntRange(min=1)
SECONDS = Number(min=0, min_open=True)


class Names(click.ParamType):
    """Some of a few names, with commas between them, or `all`."""

    name = "names"

    def __init__(self, choices: tuple[str, ...]) -> None:
        self.choices = choices

    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[str, ...]:
        given = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
        if given == ["all"]:
            return self.choices
        for name in given:
            if name not in self.choices:
                self.fail(f"{name!r} is not one of {', '.join(self.choices)}.", param, ctx)
        return tuple(name for name in self.choices if name in given)


class Numbers(click.ParamType):
    """Numbers of one type, with commas between them."""

    name = "numbers"

    def __init__(self, each: click.ParamType) -> None:
        self.each = each

    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[Any, ...]:
        given = value.split(",") if isinstance(value, str) else value
        return tuple(sorted({self.each.convert(number, param, ctx) for number in given}))


def option(*names: str, **settings: Any) -> click.Option:
    return click.Option(names, show_default=True, **settings)


MODEL = [
    option("--model", help="A Hub id or a folder. The run folder remembers it."),
    option("--revision", help="A branch, tag or commit of the model."),
    option("--remote", is_flag=True, help="Run on NDIF. This sends the prompts to the host."),
    option("--host", help="The NDIF server; else NDIF_HOST or nnsight's. `local` simulates one."),
    option("--device", help="cpu, cuda, cuda:1, or auto to spread over the GPUs. [default: a GPU]"),
    option(
        "--dtype",
        type=click.Choice(["float32", "bfloat16", "float16"]),
        help="[default: the run's; else bfloat16 on a GPU, float32 on a CPU]",
    ),
]
SHARED = [
    option("--run", type=PATH, required=True, help="The run folder."),
    *MODEL,
    option(
        "--limit",
        type=COUNT,
        help="Questions per data set to compute. Summaries take all rows there are.",
    ),
    option("--seed", type=click.IntRange(0, 2**32 - 1), help="[default: the run's, or 1]"),
    option("--conditions", type=Names(CONDITIONS), help=f"Compute some of {','.join(CONDITIONS)}."),
    option("--overwrite", is_flag=True, help="Compute again and replace what is there."),
    option("--columns", help="Your input's names for fields, such as question=q,answers=gold."),
    option("--template", type=PATH, help="A prompt with {passage} and {question}."),
    option("--chat", is_flag=True, help="Put questions in the model's chat template."),
    option("--max-new-tokens", type=COUNT, help="The longest response. [default: 16]"),
    option("--batch-tokens", type=COUNT, default=4096, help="Tokens per batch; bounds memory."),
    option("--job-seconds", type=SECONDS, default=1200, help="How long a remote job may work."),
    option("--wait-seconds", type=SECONDS, default=7200, help="How long to wait for one."),
    option("--dry-run", is_flag=True, help="Only print the cases, passes, jobs and likely time."),
    option(
        "--shard",
        metavar="I/N",
        help="Compute share I of N, from 0. torchrun and accelerate need no such flag.",
    ),
]
ANALYSIS = [
    option("--cases", type=PATH, help="Your own questions and passages, in place of step 01."),
    option(
        "--kind",
        type=click.Choice(["question", "fact", "known"]),
        help="Take questions, facts or known facts, whether or not this analysis does by default.",
    ),
    option(
        "--key-source",
        type=click.Choice(["response", "constrained", "given"]),
        help="Summarise only the cases whose key came about this way.",
    ),
]

stages = click.option(
    "--stages",
    metavar="RULE",
    help="quarters, fit (to 02's flows), or three borders such as 8,15,23. [default: quarters]",
)
per_head = functools.partial(click.option, "--per-head", is_flag=True)
dataset = functools.partial(
    click.option,
    "--dataset",
    multiple=True,
    help="Questions or facts: a file, a saved `datasets` folder, ORG/NAME:CONFIG:SPLIT, or one of "
    "sample (bundled), nq, triviaqa, hotpotqa, knowns. Can be repeated.",
)
corpus = click.option(
    "--corpus", help="Passages to search: as --dataset, a folder of documents, or `wikipedia`."
)


class Command(click.Command):
    """Every failure that a user can mend is one line."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            brief = UserError(f"{error.format_message()} See --help.")
            brief.exit_code = error.exit_code  # type: ignore[misc]
            raise brief from None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise UserError(
                f"{error}. Check the path, its permissions and the free space, then run the same "
                "command again."
            ) from None


def command(doc: str | None, params: list[click.Option], name: str | None = None) -> Any:
    """A click command whose help is `doc`, with its lines as they are written."""
    text = re.sub(r"\n\n", "\n\n\b\n", doc or "")
    settings = {"help_option_names": ["-h", "--help"], "max_content_width": 104}
    return click.command(name, Command, help=text, params=list(params), context_settings=settings)


@contextmanager
def calling(dry_run: bool) -> Iterator[Caller]:
    """A command's caller, which `knowstream all` shares with its steps; and how it stops early."""
    caller = click.get_current_context().ensure_object(Caller)
    if caller.in_all:
        yield caller
        return
    with TemporaryDirectory() if dry_run else nullcontext() as scratch:
        caller.scratch = Path(scratch) if scratch else None
        try:
            yield caller
        except Stopped as stop:
            if not dry_run:
                click.echo(stop)
                if caller.step:
                    caller.step.engine.close()
    if dry_run:
        planning.show(caller.estimates)


def script(name: str, doc: str | None, analysis: bool = True) -> Callable[[Any], click.Command]:
    """Make `main(step, **its own options)` a command with the shared options."""

    def decorate(main: Any) -> click.Command:
        @functools.wraps(main)
        def start(**given: Any) -> None:
            shared = {f.name: given.pop(f.name) for f in fields(Options) if f.name in given}
            with calling(shared["dry_run"]) as caller:
                step = caller.step = Step(name, Options(**shared, caller=caller), given)
                with step.held:
                    main(step, **given)

        return command(doc, SHARED + ANALYSIS * analysis, name.replace("_", "-"))(start)

    return decorate
