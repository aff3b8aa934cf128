"""How a script becomes a command, and how it starts and fails."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from knowstream.cli import flags, moved, next_step, scripts
from knowstream.cli.rerun import Rerun
from knowstream.cli.step import Step
from knowstream.data.decoding import declaring
from knowstream.errors import NothingToDo, Stopped, UserError, warn
from knowstream.run import dry_run
from knowstream.run.fingerprint import pin_source
from knowstream.run.options import Caller, Options
from knowstream.run.receipt import REDRAW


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
def calling(is_dry: bool) -> Iterator[Caller]:
    """The `Caller` of a command and of all scripts that it starts. Ends a dry run or a shard."""
    caller = click.get_current_context().ensure_object(Caller)
    if caller.in_all or caller.leader:
        yield caller
        return
    with TemporaryDirectory() if is_dry else nullcontext() as scratch:
        caller.scratch = Path(scratch) if scratch else None
        try:
            with dry_run.naming_the_folder(caller, Path(scratch)) if scratch else nullcontext():
                yield caller
        except Stopped as stop:
            if not is_dry:
                click.echo(stop)
                if caller.step:
                    caller.step.engine.close()
    if is_dry:
        is_shard = bool(caller.step) and caller.step.engine.turns.shard.count > 1
        dry_run.show(caller.estimates, caller.unusable, is_shard)


@contextmanager
def noting(stops: list[Stopped]) -> Iterator[None]:
    try:
        yield
    except Stopped as stop:
        stops.append(stop)


def script(
    name: str, doc: str | None, analysis: bool = True, step_class: type[Step] = Step
) -> Callable[[Any], click.Command]:
    """Make `main(step, **its own options)` a command with the shared options."""

    def decorate(main: Any) -> click.Command:
        pin_source(main)
        taken = {option.name for option in getattr(main, "__click_params__", [])}
        old_flags = moved.OPTIONS.get(name, []) if step_class is Step else []
        old_flags = [] if taken & {option.name for option in old_flags} else old_flags
        # A script's own option of the same name goes before a shared one that came later.
        options = [o for o in flags.SHARED + flags.ANALYSIS * analysis if o.name not in taken]
        # The scripts of earlier releases read files that the run does not note, so they always run.
        has_receipt = analysis and step_class is Step and REDRAW.name not in taken
        options += [REDRAW] * has_receipt

        @functools.wraps(main)
        def start(**given: Any) -> None:
            redraw = has_receipt and given.pop("redraw")
            names = {field.name for field in fields(Options)} & given.keys() - taken
            shared = {option: given.pop(option) for option in sorted(names)}
            old = {str(option.name): given.pop(str(option.name)) for option in old_flags}
            itself, others = moved.calls(name, old, given) if old else (True, [])
            if others and not scripts.is_unedited(name, main):
                others = moved.refuse_in_copy(others)
            with declaring(shared.get("encoding")), calling(shared["dry_run"]) as caller:
                caller.step = step = step_class(name, Options(**shared, caller=caller), given)
                if analysis and step.options.untrained:
                    step.turn_to_untrained()
                step.closing.is_released = lambda: scripts.has_released_code(name, main)
                rerun = Rerun(step, main, others, has_receipt and itself)
                if rerun.replay(redraw):
                    return
                stops: list[Stopped] = []  # a script that stops early must not stop the others
                try:
                    with noting(stops), step.journal.held, rerun.listening():
                        if itself:
                            main(step, **given)
                        if step.options.untrained and not analysis:
                            warn("these are the trained model's answers. --untrained keeps them.")
                        if step.closing.is_shown:
                            next_step.show(step)
                except NothingToDo:  # 04 can still cut the passages of cases that have no key
                    if step.engine.replaces or not any(
                        follow(step, other, shared | its_options) for other, its_options in others
                    ):
                        raise
                    return
                followed = False
                for other, its_options in others:
                    with noting(stops):
                        followed |= follow(step, other, shared | its_options)
                if stops:
                    raise min(stops, key=lambda stop: stop.complete)
                if not followed:  # the receipt would know nothing of the other script's files
                    rerun.leave_receipt()

        return command(doc, options + old_flags, name.replace("_", "-"))(start)

    return decorate


def follow(step: Step, name: str, options: dict[str, Any]) -> bool:
    """Run another script on the step's run, in the same command. Returns whether it had cases."""
    caller, unasked = step.options.caller, name == "many_passages"
    if unasked and step.name == "sources" and options["method"]:  # 09 has only passed it on
        unasked = False
    elif unasked and (step.suffix or not any(c.passages and not c.served for c in step.run.cases)):
        return False
    if step.engine.replaces:  # the new cases are not in the user's folder yet
        options, caller.scratch = options | {"run": step.run.path, "overwrite": False}, None
    caller.leader = step
    try:
        with suppress(NothingToDo) if unasked else nullcontext():
            scripts.script(name.replace("_", "-")).main(
                scripts.as_arguments(options), standalone_mode=False, obj=caller
            )
            return True
        return False
    finally:
        caller.leader = None
        caller.step = step if unasked else caller.step
