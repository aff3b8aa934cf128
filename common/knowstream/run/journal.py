"""What one command has done, and its entry in run.json."""

from __future__ import annotations

import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from knowstream.cases.case import Case
from knowstream.errors import NothingToDo
from knowstream.run import derived
from knowstream.run.contents import Key
from knowstream.run.engine import versions
from knowstream.run.folder import Run
from knowstream.run.parts import Parts
from knowstream.run.record import SCRIPT, Source
from knowstream.run.unfinished import unfinished

ABANDONED_SECONDS = 600


class Journal:
    def __init__(self, name: str, options: dict[str, Any] | None = None) -> None:
        self.name = name  # the step's name
        self.options = options or {}  # the command's, as run.json holds them
        self.started = time.monotonic()
        self.changed = False  # whether this command has computed anything
        self.usable = False  # whether any case that it asks for has a result
        self.skipped: Counter[tuple[str, str]] = Counter()  # cases, by condition and reason
        self.left_out: dict[Key, str] = {}  # the cases that the script left out, and why
        self.not_taken: dict[Key, str] = {}  # those that `Step.cases` passed over, and why
        self.selected_on: tuple[int, list[Case]] | None = None  # a neuron file's n, and its cases
        self.unused: dict[str, set[Key]] = {}  # those that some of its means lack, by reason
        self.written: list[str] = []
        self.attempts: list[Parts] = []  # what --overwrite stored, cleared when the command ends
        self.held = ExitStack()  # the lock on this step's summaries

    def record_table(self, run: Run, file: str) -> None:
        """Enter a file that this step has measured. Until the command has finished, it stands in
        run.json without its `seconds`."""
        if file not in self.written:
            self.written.append(file)
        with run.editing() as info:
            entry = info.setdefault("steps", {}).setdefault(self.name, {})
            entry["tables"] = sorted({*entry.get("tables", []), file})
            if not any(map(self.is_this_command, stopped_commands(entry))):
                entry.setdefault("commands", []).append({"options": self.options})

    def record_script(self, run: Run, code: str, suffix: str) -> Source:
        """Enter the fingerprint of the script, before that writes its first summary."""
        with run.editing() as info:
            entry = info.setdefault("steps", {}).setdefault(self.name, {})
            entry["code"] = code
            if suffix:
                entry["script"] = sys.argv[0]
        return Source(SCRIPT, self.name, code)

    def is_this_command(self, command: dict[str, Any]) -> bool:
        """Or another shard of it."""
        return command.get("options", {}) | {"shard": ""} == self.options | {"shard": ""}

    def require_results(self, run: Run) -> None:
        if self.usable:
            return
        if self.skipped:
            reasons: Counter[str] = Counter()
            for (_, reason), count in self.skipped.items():
                reasons[reason] += count
            listed = "; ".join(f"{count}: {reason}" for reason, count in reasons.most_common(3))
            cause = f"all were skipped ({listed})"
        else:
            held = Counter(f"{case.condition} {case.kind}s" for case in run.cases)
            listed = ", ".join(f"{count} {what}" for what, count in held.items())
            cause = f"it takes none of the run's ({listed})"
        raise NothingToDo(
            f"{self.name} has no usable case: {cause}. --help says what it needs; --conditions and "
            "--kind choose other cases."
        )

    def is_summarised(self, run: Run) -> bool:
        """Whether the step's last command was this one, and its files are up to date."""
        run.reload()
        entry = run.info.get("steps", {}).get(self.name, {})
        commands = entry.get("commands", [])
        if not commands or not self.is_this_command(commands[-1]) or stopped_commands(entry):
            return False
        return all(derived.current(run, name) for name in entry.get("outputs", {}))

    def record(self, run: Run, ran: dict[str, Any], outputs: dict[str, str]) -> None:
        """Enter the finished command and its `outputs`. The step's other summaries and figures go
        aside if they are out of date. `ran` says where it ran."""
        seconds = round(time.monotonic() - self.started, 1)
        command = {"options": self.options, **ran, "seconds": seconds, "versions": versions()}
        with run.editing() as info:
            entry = info.setdefault("steps", {}).setdefault(self.name, {})
            same = list(filter(self.is_this_command, stopped_commands(entry)))
            if self.changed or same:
                others = [other for other in entry.get("commands", []) if other not in same]
                entry["commands"] = [*others, command]
            if not any(unfinished(run, Path(file).stem) for file in entry.get("tables", [])):
                for stopped in stopped_commands(entry):
                    stopped["seconds"] = None  # Another command has done its work.
            for other in info["steps"].values():  # a file belongs to the step that wrote it last
                for name in other.get("outputs", {}).keys() & outputs.keys():
                    del other["outputs"][name]
            earlier = entry.get("outputs", {})
            gone = [name for name in earlier if not run.ledger.is_current(name)]
            moved = [name for name in gone if run.set_aside(name)]
            derived.forget(info, gone)
            entry["outputs"] = {
                name: earlier[name] for name in earlier if name not in gone
            } | outputs
        derived.tell_of_moved(run, moved)


def stopped_commands(entry: dict[str, Any]) -> list[dict[str, Any]]:
    """Those of a step's commands that have added rows, and have not finished."""
    return [command for command in entry.get("commands", []) if "seconds" not in command]


def delete_abandoned_files(folder: Path) -> None:
    """The half-written files that killed commands left."""
    for pattern in ("", "figures/", ".state/**/"):
        with suppress(OSError):  # another command may be at work there
            for file in folder.glob(f"{pattern}.*.????????.part"):
                if time.time() - file.stat().st_mtime > ABANDONED_SECONDS:
                    file.unlink()
