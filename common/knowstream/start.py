"""How a script becomes a command, and how it starts and fails."""

from __future__ import annotations

import functools
import inspect
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from itertools import pairwise
from typing import Any

import click

from knowstream import flags, shipped
from knowstream.errors import Stopped, UserError, warn
from knowstream.files.decoding import declaring
from knowstream.model.mistakes import Mistake
from knowstream.run import dry_run, script_text
from knowstream.run.options import Caller, Options
from knowstream.step import Step

FOLLOWING = dict(pairwise(shipped.SCRIPTS)) | {"dial": "dial", "gates": "peers"}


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
        except Mistake as error:
            raise UserError(str(error)) from None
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
    brief = " ".join((doc or "").partition("\n\n")[0].split())  # click would stop after "02."
    described: dict[str, Any] = {"help": text, "short_help": brief}
    return click.command(name, Command, params=[*params], context_settings=settings, **described)


@contextmanager
def calling(is_dry: bool) -> Iterator[Caller]:
    """The `Caller` of a command and of all scripts that it starts. Ends a dry run or a shard."""
    caller = click.get_current_context().ensure_object(Caller)
    if caller.in_all:
        yield caller
        return
    caller.dry_runs = {} if is_dry else None
    try:
        yield caller
    except Stopped as stop:
        if not is_dry:
            click.echo(stop)
            if caller.step:
                caller.step.engine.close()
    if is_dry:
        is_shard = bool(caller.step) and caller.step.engine.turns.shard.count > 1
        dry_run.show(caller.estimates, caller.unusable, is_shard)


def script(
    name: str, doc: str | None, analysis: bool = True, reads_log: bool = False
) -> Callable[[Any], click.Command]:
    """Make `main(step, **its own options)` a command with the shared options. With `reads_log`, it
    stops at a --cases file whose documents or responses are not found."""

    def decorate(main: Any) -> click.Command:
        function = inspect.unwrap(main)
        file = function.__code__.co_filename
        text = script_text.text_of(function)  # now, since the file may be edited while it runs
        # A script's own option goes before a shared one of the same name.
        taken = {option.name for option in getattr(main, "__click_params__", [])}
        offered = [*flags.SHARED, *flags.ANALYSIS] if analysis else flags.SHARED
        options = [option for option in offered if option.name not in taken]

        @functools.wraps(main)
        def start(**given: Any) -> None:
            names = {field.name for field in fields(Options)} & given.keys() - taken
            shared = {option: given.pop(option) for option in sorted(names)}
            script_text.begin_command(file, text)
            with declaring(shared.get("encoding")), calling(shared["dry_run"]) as caller:
                settings = Options(**shared, reads_log=reads_log, caller=caller)
                step = Step(name, settings, given, function)
                caller.step = step
                if analysis and step.options.untrained:
                    step.turn_to_untrained()
                step.closing.is_released = functools.cache(
                    lambda: shipped.has_released_code(name, main)
                )
                with step.running():
                    main(step, **given)
                if step.options.untrained and not analysis:
                    warn("these are the trained model's answers. --untrained keeps them.")
                if step.closing.is_shown and not caller.in_all:
                    show_next(step)

        return command(doc, options, name.replace("_", "-"))(start)

    return decorate


def show_next(step: Step) -> None:
    """Name the command that usually follows. That is the report, if no script does."""
    options = step.options
    name = step.name.removesuffix(step.suffix) if step.selection else step.name
    following = FOLLOWING.get(name)
    if name == "logit_lens" and any(case.passages and not case.served for case in step.run.cases):
        following = "many_passages"
    if following is None:
        click.echo(f"Next: {shlex.join(['knowstream', 'report', str(options.run)])}")
        return
    words = ["knowstream", following.replace("_", "-"), "--run", str(options.run)]
    if options.untrained:
        words.append("--untrained")
    if step.selection not in (None, "kape"):
        words += ["--neurons", str(step.run.path / f"{step.selection}.parquet")]
    if options.remote:
        words.append("--remote")
    if options.host:
        words += ["--host", options.host]
    click.echo(f"Next: {shlex.join(words)}")
