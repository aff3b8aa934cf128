"""The values of the options that the scripts share. `flags.py` says what each one means."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from knowstream.cases.case import CONDITIONS
from knowstream.errors import UserError
from knowstream.run.dry_run import DryRun
from knowstream.run.folder import Run

if TYPE_CHECKING:
    from knowstream.model.load import Loaded


@dataclass
class Caller:
    """What passes between a script and whatever runs it: `knowstream all`, or a notebook."""

    loaded: Loaded | None = None  # a model that the caller has loaded already
    draws: bool = True  # whether figures are drawn
    in_all: bool = False  # later steps follow, and the caller ends the command
    dry_runs: dict[Path, Run] | None = None  # with --dry-run: the runs that it holds in memory
    estimates: list[dict[str, Any]] = field(default_factory=list)
    unusable: list[str] = field(default_factory=list)  # in a dry run: why steps have nothing to do
    step: Any = None  # the step that ran last

    def run_at(self, path: Path) -> Run:
        """All steps of a dry run share one object, which holds the cases that it has made up."""
        if self.dry_runs is None:
            return Run(path)
        if path not in self.dry_runs:
            self.dry_runs[path] = DryRun(path)
        return self.dry_runs[path]


@dataclass(frozen=True, kw_only=True)
class Options:
    run: Path
    model: str | None
    revision: str | None
    remote: bool
    host: str | None
    device: str | None
    dtype: str | None
    limit: int | None
    seed: int | None
    conditions: tuple[str, ...] | None
    overwrite: bool
    template: Path | None
    chat: bool
    max_new_tokens: int | None
    batch_tokens: int
    job_seconds: float
    wait_seconds: float
    columns: str | None = None
    encoding: str | None = None
    cases: Path | None = None
    kind: str | None = None
    key_source: str | None = None
    key: str | None = None
    dry_run: bool = False
    untrained: bool = False
    shard: str | None = None
    redraw: bool = False
    split: str | None = None  # --by
    version: str | None = None  # --as
    reads_log: bool = False  # the script explains the responses of --cases
    caller: Caller = field(default_factory=Caller, compare=False, hash=False)

    def check_conditions(self, further: Iterable[str]) -> None:
        """--conditions may name the built-in conditions, and these."""
        known = dict.fromkeys([*CONDITIONS, *further])
        if unknown := set(self.conditions or ()) - known.keys():
            raise UserError(f"--conditions: {min(unknown)!r} is not one of {', '.join(known)}.")
