"""When a script need not run, because nothing is new since the same command last finished."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from knowstream.files.storage import stamp
from knowstream.run.parts import Parts
from knowstream.run.receipt import Receipt, code_state, stamps_of, state_of
from knowstream.step import Step

OF_OTHER_STEPS = ("steps", "sigma", "weights", "derived")  # of run.json, as other steps run
MEASURED = "Everything asked for was measured already, and the summaries are up to date."


class Rerun:
    def __init__(self, step: Step, main: Callable, has_receipt: bool) -> None:
        self.step = step
        self.main = main
        self.receipt = Receipt(step.run, step.name)
        options, caller = step.options, step.options.caller
        # A notebook needs more of the script than its files.
        is_alone = not (caller.loaded or step.engine.turns.shard.count > 1)
        self.is_possible = has_receipt and is_alone and not (options.overwrite or options.dry_run)

    @cached_property
    def command(self) -> list[Any]:
        """The code, the options, and the files that they name."""
        options = self.step.options
        given = (
            {**vars(options), "caller": (options.caller.draws, options.caller.in_all)},
            self.step.script_options,
        )
        values = [value for some in given for value in some.values()]
        values = [part for v in values for part in (v if isinstance(v, tuple | list) else [v])]
        paths = [Path(value) for value in values if isinstance(value, str | Path)]
        files = state_of(path for path in paths if stamp(path) and path.is_file())
        return [code_state(self.main), repr(given), files, str(Path.cwd())]

    def run_state(self) -> dict[str, Any]:
        """What run.json says of the run and of this step."""
        info = self.step.run.info
        state = {name: value for name, value in info.items() if name not in OF_OTHER_STEPS}
        return state | {"step": info.get("steps", {}).get(self.step.name, {})}

    def replay(self, redraw: bool) -> bool:
        """If nothing is new, print the last results. Returns whether it did."""
        if not self.is_possible:
            return False
        command = self.command  # now, before anything can change while the script runs
        if redraw or not self.receipt.file.exists() or self.step.engine.folder_changed:
            return False
        return self.receipt.replay(MEASURED, command, self.run_state())

    def listening(self) -> AbstractContextManager[None]:
        """Keep what the script prints once it has begun to summarise."""
        if not self.is_possible:
            return nullcontext()
        return self.receipt.listening(lambda: self.step.journal.drawn_from is not None)

    def leave_receipt(self) -> None:
        step, run, entry = self.step, self.step.run, self.run_state()["step"]
        is_settled = "drawn_with" in entry and not entry.get("stale")
        # A selection of neurons depends on files that the run does not note.
        if not (self.is_possible and is_settled and "measurer" in vars(step)) or step.selection:
            return
        tables = step.measurer.tables.values()
        written = [run.path / name for name in [*step.journal.written, *step.outputs.files]]
        written += [f for table in tables for f in (table.file, run.skipped_file(table.name))]
        unmerged = dict.fromkeys(Parts(run, table.name).folder for table in tables)  # none may come
        stamps = stamps_of(written) | run.stamps | unmerged
        self.receipt.write(stamps, self.command, self.run_state())
