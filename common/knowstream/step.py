"""One command on a run folder: choose cases, measure what is missing, write the results."""

from __future__ import annotations

import math
import shlex
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import pandas as pd

from knowstream import building
from knowstream.data.cases import KEY_COLUMNS, Case
from knowstream.engine import Engine, versions
from knowstream.errors import NothingToDo, UserError, warn
from knowstream.options import SCRIPTS, Options
from knowstream.results import stages, stats
from knowstream.results.outputs import Outputs
from knowstream.results.run import Run
from knowstream.tables import Cell, Table

if TYPE_CHECKING:
    from knowstream.model.tokens import Tokens

SAVE_EVERY_SECONDS = 30


class Step:
    def __init__(self, name: str, options: Options, own_options: dict[str, Any]) -> None:
        self.name, self.options, self.own_options = name, options, own_options
        self.run = Run(options.run)
        self.engine = Engine(options, self.run)
        self.outputs = Outputs(self.run, options.key_source)
        self.started = time.monotonic()
        self.opened = False
        self.changed = False  # whether this command has computed anything
        self.usable = False  # whether any case that it asks for has a result
        self.skipped: Counter[tuple[str, str]] = Counter()  # cases, by condition and reason
        self.written: list[str] = []

    @property
    def layers(self) -> int:
        return int(self.open().info["layers"])

    def start_anew(self) -> None:
        """For cases that will replace the run's: of its settings, only the model still holds."""
        self.engine = Engine(self.options, self.run, anew=True)

    def open(self) -> Run:
        """The run, with its cases. With --cases, those that are missing are built."""
        if not self.opened:
            building.use_own_cases(self)
            if not self.run.cases:
                raise UserError(
                    f"{self.run.path} has no cases. Run 01_build_passages.py with this --run "
                    "first, or give --cases FILE and --model."
                )
            if changes := self.engine.differences():
                raise UserError(
                    f"{self.run.path} was built with {' and '.join(changes)}. Leave that option "
                    "out, or build the cases again: in a new --run folder, or with --overwrite."
                )
            self.opened = True
        return self.run

    def sample(self) -> set[str]:
        """The ids within --limit."""
        return building.sample(self.open().cases, self.options.limit, self.run.info["seed"])

    def cases(self, questions: tuple[str, ...] = (), subjects: tuple[str, ...] = ()) -> list[Case]:
        """The cases to measure, given the default conditions for all questions and for whatever
        has a subject: facts, and some questions. `retrieved` goes wherever `gold` does."""
        options, chosen, found = self.options, self.sample(), []
        for case in self.run.cases:
            wanted = questions if case.kind == "question" else ()
            wanted += subjects if case.kind == "fact" or case.subject else ()
            if options.kind:
                wanted = (wanted or questions + subjects) if case.kind == options.kind else ()
            wanted += ("retrieved",) if "gold" in wanted else ()
            if wanted and case.condition in (options.conditions or wanted) and case.id in chosen:
                found.append(case)
        return found

    def borders(self, rule: str | None) -> list[int]:
        flows = self.open().table("attention_flow") if rule == "fit" else pd.DataFrame()
        return stages.borders(rule or "quarters", self.layers, flows)

    def fill(
        self,
        name: str,
        cases: list[Case],
        cells: list[Cell],
        measure: Callable[..., list[dict[str, Any]]],
        lacks: Callable[[Tokens, Cell], str | None],
        *,
        annotate: Callable[[Case, dict[str, Any]], None] | None = None,
        new_tokens: int = 0,
        **task: Any,
    ) -> None:
        """Add to a table the rows that it lacks for these cases and cells.

        `lacks(tokens, cell)` says why a cell cannot be measured on a case, if so.
        `measure(model, cases, cells, **settings)` runs beside the model, and returns rows that hold
        their cell and, under "case", their case's key. `annotate(case, row)` finishes a row here.
        `task` takes the fields of `model.jobs.Task`.
        """
        if not cases:
            return
        with self.run.claimed(name):
            table = Table(self.run, name, list(cells[0]), self.options.overwrite)
            items = self.plan(table, cases, cells, lacks, new_tokens)
            try:
                self.compute(table, items, measure, annotate, task)
            finally:
                if self.changed:
                    self.record_table(f"{name}.parquet")
                    table.save()
        for case in cases:
            self.usable |= any(table.has(case.key, cell) for cell in cells)
            reasons = {table.reason(case.key, cell) for cell in cells}
            self.skipped.update((case.condition, reason) for reason in reasons if reason)

    def plan(
        self, table: Table, cases: list[Case], cells: list[Cell], lacks: Any, new_tokens: int
    ) -> list[tuple[Tokens, list[Cell]]]:
        """What is left to measure. If nothing is, the model is not loaded."""
        items = []
        for case in cases:
            left = [
                cell
                for cell in cells
                if self.options.overwrite
                or not (table.has(case.key, cell) or table.reason(case.key, cell))
            ]
            if not left:
                continue
            self.changed = True
            encoder = self.engine.loaded.encoder
            tokens, possible = encoder.encode(case), []
            for cell in left:
                if reason := encoder.too_long(tokens, new_tokens) or lacks(tokens, cell):
                    table.skip(case.key, cell, reason)
                else:
                    possible.append(cell)
            items += [(tokens, possible)] if possible else []
        return items

    def compute(
        self, table: Table, items: list[Any], measure: Any, annotate: Any, task: dict[str, Any]
    ) -> None:
        if not items:
            return
        from knowstream.model.jobs import Task

        cases = {case.key: case for case in self.run.cases}
        asked = {tokens.key: cells for tokens, cells in items}
        saved = time.monotonic()
        for done, rows in self.engine.runner.map(Task(table.name, measure, **task), items):
            by_case: dict[tuple[str, str, str], list[dict[str, Any]]] = {key: [] for key in done}
            for row in rows:
                by_case[row.pop("case")].append(row)
            for key, own in by_case.items():
                if not all(math.isfinite(v) for r in own for v in r.values() if type(v) is float):
                    for cell in asked[key]:
                        table.skip(key, cell, "a value was not finite")
                    continue
                for row in own if annotate else ():
                    annotate(cases[key], row)
                named = dict(zip(KEY_COLUMNS, key, strict=True))
                table.add([{**named, **row, **self.engine.ran()} for row in own])
            if self.engine.hosted or time.monotonic() - saved > SAVE_EVERY_SECONDS:
                self.record_table(f"{table.name}.parquet")
                table.save()
                saved = time.monotonic()

    def record_table(self, file: str) -> None:
        """Note in run.json that a file is made from the cases, and goes when they are replaced."""
        if file not in self.written:
            self.written.append(file)
            with self.run.editing() as info:
                entry = info.setdefault("steps", {}).setdefault(self.name, {})
                entry["tables"] = sorted({*entry.get("tables", []), file})
                entry["stale"] = True  # until its summaries are drawn from the new rows

    def rows(self, name: str) -> pd.DataFrame:
        """A whole table, every experiment in it, with the groups that summaries keep apart."""
        self.require_results()
        rows = stats.with_groups(self.run.table(name), self.run.cases, self.options.key_source)
        if rows.empty and len(self.run.table(name)) and not self.outputs.files:
            raise NothingToDo(
                f"No measured case has the key source {self.options.key_source}. Choose another "
                "--key-source, or leave it out."
            )
        return rows

    def require_results(self) -> None:
        if self.usable:
            return
        if self.skipped:
            reasons: Counter[str] = Counter()
            for (_, reason), count in self.skipped.items():
                reasons[reason] += count
            listed = "; ".join(f"{count}: {reason}" for reason, count in reasons.most_common(3))
            cause = f"all were skipped ({listed})"
        else:
            held = Counter(f"{case.condition} {case.kind}s" for case in self.run.cases)
            listed = ", ".join(f"{count} {what}" for what, count in held.items())
            cause = f"it takes none of the run's ({listed})"
        raise NothingToDo(
            f"{self.name} has no usable case: {cause}. --help says what it needs; --conditions and "
            "--kind choose other cases."
        )

    def finish(self, results: dict[str, pd.DataFrame]) -> None:
        """Record the command, and print its results, skips, files and the next command."""
        counts = [(*what, count) for what, count in sorted(self.skipped.items())]
        skipped = pd.DataFrame(counts, columns=["condition", "reason", "cases"])
        if len(skipped):
            self.outputs.summary(f"{self.name}_skipped", skipped, "What was left out, and why.")
        self.record()
        self.engine.close()
        if not self.changed:
            click.echo("Everything asked for was measured already; the summaries are redrawn.")
        for title, table in {**results, "Left out, wholly or in part": skipped}.items():
            if len(table):
                click.echo(f"\n{title}\n{table.to_string(index=False, na_rep='')}")
        files = [name for name in self.written if (self.run.path / name).exists()]
        click.echo(f"\nWrote in {self.run.path}: {', '.join(files + self.outputs.listing())}")
        later = (
            [*list(SCRIPTS)[list(SCRIPTS).index(self.name) + 1 :]] if self.name in SCRIPTS else []
        )
        folder = shlex.quote(str(self.run.path))
        following = f"{later[0].replace('_', '-')} --run" if later else "report"
        remote = " --remote" if later and self.options.remote else ""
        remote += f" --host {self.options.host}" if remote and self.options.host else ""
        click.echo(f"Next: knowstream {following} {folder}{remote}")

    def record(self) -> None:
        given = {**asdict(self.options), **self.own_options}
        options = {
            name: str(value) if isinstance(value, Path) else value
            for name, value in given.items()
            if value is not None and name not in ("run", "remote", "host")
        }
        seconds = round(time.monotonic() - self.started, 1)
        command = {"options": options, "seconds": seconds, **self.engine.ran()}
        with self.run.editing() as info:
            entry = info.setdefault("steps", {}).setdefault(self.name, {})
            if self.changed:
                entry.setdefault("commands", []).append({**command, "versions": versions()})
            earlier, stale = entry.get("outputs", {}), entry.pop("stale", self.changed)
            outdated = [name for name in earlier if stale and name not in self.outputs.files]
            for name in outdated:
                self.run.discard(name)
                del earlier[name]
            if outdated and self.options.key_source:
                warn(
                    "summaries of other key sources, or of all, lacked the new rows and are gone. "
                    "The same command without --key-source draws them again."
                )
            entry["outputs"] = {**earlier, **self.outputs.files}
