"""What one command has done, and its entry in run.json."""

from __future__ import annotations

import time
import uuid
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from knowstream.cases.case import Case
from knowstream.errors import NothingToDo, warn
from knowstream.run.engine import versions
from knowstream.run.folder import Run
from knowstream.run.parts import Parts
from knowstream.run.tables import Key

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
        self.drawn_from: object = None  # identifies the rows that the summaries are made from
        self.redraws_all = True  # if so, summaries that it does not rewrite are out of date

    def record_table(self, run: Run, file: str, has_rows: bool = True) -> None:
        """Note in run.json that a file is made from the cases, and goes when they are replaced."""
        if file not in self.written:
            self.written.append(file)
        with run.editing() as info:
            entry = info.setdefault("steps", {}).setdefault(self.name, {})
            entry["tables"] = sorted({*entry.get("tables", []), file})
            if not has_rows:  # an export, from which no summary is made
                return
            entry["stale"] = uuid.uuid4().hex[:8]  # until summaries are drawn from these very rows
            entry["begun"] = self.options  # so that the report can name the command that stopped
            if self.drawn_from is not None:
                self.drawn_from = entry["stale"]

    def discard_summaries(self, run: Run, step: str) -> bool:
        """Delete another step's summaries and figures. Returns whether it had any."""
        with run.editing() as info:
            outputs = info.get("steps", {}).get(step, {}).pop("outputs", {})
            for name in outputs:
                run.discard(name)
        return bool(outputs)

    def begin_summaries(self, run: Run) -> str | None:
        """Take the lock on the step's summaries. If they hold the newest rows, returns the hash of
        the options that they were drawn with."""
        self.held.enter_context(run.awaited(f"{self.name}-summaries"))
        entry = run.read_info().get("steps", {}).get(self.name, {})
        self.drawn_from = entry.get("stale", False)
        return None if self.drawn_from else entry.get("drawn_with")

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

    def record(
        self, run: Run, command: dict[str, Any], outputs: dict[str, str], **state: Any
    ) -> list[str]:
        """Enter the command and its `outputs` in run.json. Earlier summaries that lack the new rows
        are deleted, and their names returned."""
        for line in state["unfinished"]:
            warn(
                f"the summaries hold part of another experiment ({line}). Short prompts are "
                "measured first, so finish its command before you quote it."
            )
        seconds = round(time.monotonic() - self.started, 1)
        with run.editing() as info:
            entry = info.setdefault("steps", {}).setdefault(self.name, {})
            if self.changed:
                command = {**command, "seconds": seconds, "versions": versions()}
                entry.setdefault("commands", []).append(command)
            stale = entry.get("stale", self.changed) and self.redraws_all
            if state.pop("takes_all"):
                entry.pop("behind", None)
            if self.drawn_from is None or entry.get("stale") == self.drawn_from:
                entry.pop("stale", None)  # or else another command has added rows meanwhile
                entry.pop("begun", None)
            for other in info["steps"].values():  # a file belongs to the step that wrote it last
                for name in other.get("outputs", {}).keys() & outputs.keys():
                    del other["outputs"][name]
            earlier = entry.get("outputs", {})
            outdated = list(earlier) if stale else []
            for name in outdated:
                run.discard(name)
                del earlier[name]
            entry.update(state, outputs={**earlier, **outputs})
        return outdated


def delete_abandoned_files(folder: Path) -> None:
    """The half-written files that killed commands left."""
    for pattern in ("", "figures/", ".state/**/"):
        with suppress(OSError):  # another command may be at work there
            for file in folder.glob(f"{pattern}.*.????????.part"):
                if time.time() - file.stat().st_mtime > ABANDONED_SECONDS:
                    file.unlink()
