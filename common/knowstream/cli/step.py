"""One command on a run folder: choose cases, measure what is missing, write the results."""

from __future__ import annotations

import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import pandas as pd

from knowstream import building, closing, filling
from knowstream.begun import Begun
from knowstream.cases.case import KEY_COLUMNS, Case
from knowstream.errors import NothingToDo, Stopped, UserError
from knowstream.filling import Wanted
from knowstream.hashing import digest, version_of
from knowstream.results import stages, stats
from knowstream.results.outputs import Outputs
from knowstream.run.dry_run import copy_of
from knowstream.run.engine import Engine
from knowstream.run.folder import FORMAT, Run
from knowstream.run.options import Options
from knowstream.run.parts import Parts
from knowstream.run.shards import Shard, find_shard
from knowstream.run.tables import Cell, Table

if TYPE_CHECKING:
    from knowstream.model.tokens import Tokens

SAVE_EVERY_SECONDS = 0  # every job's rows are stored as they come


class Step:
    def __init__(self, name: str, options: Options, own_options: dict[str, Any]) -> None:
        self.name, self.options, self.own_options = name, options, own_options
        self.shard, scratch = find_shard(options.shard), options.caller.scratch
        if options.caller.loaded:  # a notebook's model, which no launcher has started
            self.shard = Shard()
        self.run = Run(copy_of(options.run, scratch) if scratch else options.run)
        self.replaces: Run | None = None  # the user's folder, while `run` is its replacement
        self.engine = Engine(options, self.run)
        self.outputs = Outputs(self.run, options.key_source, options.caller.draws)
        self.started = time.monotonic()
        self.opened = False
        self.changed = False  # whether this command has computed anything
        self.usable = False  # whether any case that it asks for has a result
        self.skipped: Counter[tuple[str, str]] = Counter()  # cases, by condition and reason
        self.written: list[str] = []
        self.selection: str | None = None  # the table that 06 was asked for, of its several
        self.unsettled: list[tuple[Wanted, Table]] = []
        self.tables: dict[str, Table] = {}
        self.attempts: list[Parts] = []  # of --overwrite, to clear when the command has finished
        self.held = ExitStack()  # the lock on this step's summaries
        self.drawn_from: object = None  # which rows they were made from

    @property
    def begun(self) -> Begun:
        return Begun(self.run, self.name)

    @property
    def layers(self) -> int:
        return int(self.open().info["layers"])

    @property
    def heads(self) -> int:
        """Of a layer. Asking loads the model."""
        return int(self.engine.loaded.model.heads)

    def start_anew(self) -> None:
        """For cases that will replace the run's: of its settings, only the model still holds."""
        self.engine = Engine(self.options, self.run, anew=True)

    def stage(self, inputs: str) -> None:
        """Go on in a folder that takes the run's place when the command has finished. The same
        command finds that folder again."""
        if self.shard.count > 1:
            raise UserError(
                f"Shards cannot replace the cases in {self.run.path}. Use a new --run folder, or "
                "run this once without --shard or a launcher."
            )
        engine, self.replaces = self.engine, self.run
        name = digest(inputs, engine.signature(), engine.setup["precision"], engine.hosted)
        named = {key: engine.setup[key] for key in ("model", "revision")}
        self.options = replace(self.options, overwrite=False, **named)
        self.run = Run(self.run.state / "next" / name)
        self.engine = Engine(self.options, self.run)
        self.outputs = Outputs(self.run, self.options.key_source)

    def claimed(self, name: str) -> AbstractContextManager[None]:
        """Only one command at a time measures a table, unless they are shards."""
        return self.run.claimed(name) if self.shard.count == 1 else nullcontext()

    def shares(self, name: str, whole: bool = False, wait: bool = False) -> Iterator[Shard]:
        """The shard to work on, with its lock held. If the `whole` is needed, then each other one:
        when its process is done with it, or at once if that is not running."""
        estimates = self.options.caller.estimates
        for shard in self.shard.and_others() if whole else [self.shard]:
            lock, own = name + shard.suffix, len(estimates)
            with self.run.awaited(lock) if wait or shard.count > 1 else nullcontext():
                yield shard
            if shard != self.shard:  # a dry run counts this shard's work only
                del estimates[own:]

    def stop_short(self) -> NoReturn:
        raise Stopped(
            f"Shard {self.shard} is done, and others are not. The last to finish merges the "
            "results; the same command without shards computes whatever is missing."
        )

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
                taken = case.known if options.kind == "known" else case.kind == options.kind
                wanted = (wanted or questions + subjects) if taken else ()
            wanted += ("retrieved",) if "gold" in wanted else ()
            if wanted and case.condition in (options.conditions or wanted) and case.id in chosen:
                found.append(case)
        return found

    def borders(self, rule: str | None) -> list[int]:
        if rule == "fit" and self.unsettled:
            self.settle()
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
        wanted = [Wanted(name, cases, cells, lacks)]
        self.fill_together(wanted, measure, annotate=annotate, new_tokens=new_tokens, **task)

    def fill_together(
        self,
        wanted: list[Wanted],
        measure: Callable[..., list[dict[str, Any]]],
        *,
        annotate: Callable[[Case, dict[str, Any]], None] | None = None,
        new_tokens: int = 0,
        whole: bool = False,
        **task: Any,
    ) -> None:
        """As `fill`, for several tables or experiments. `measure` gets all cells of a case at once,
        and so can share passes between them. `shares` says what `whole` means."""
        wanted = [own for own in wanted if own.cases and own.cells]
        if not wanted:
            return
        listed = [(own.table, [case.key for case in own.cases], own.cells) for own in wanted]
        attempt = digest(listed, version_of(measure)) if self.options.overwrite else ""
        with ExitStack() as locks:
            tables = {}
            for name, cells in {own.table: own.cells for own in wanted}.items():
                locks.enter_context(self.claimed(name))
                tables[name] = Table(self.run, name, list(cells[0]), bool(attempt), attempt)
            self.tables |= tables
            self.attempts += [table.parts for table in tables.values() if attempt]
            asked = [(own, tables[own.table]) for own in wanted]
            for shard in self.shares(wanted[0].table, whole):
                for table in tables.values() if shard != self.shard else ():
                    table.refresh()
                ids = shard.of(case.id for own in wanted for case in own.cases)
                try:
                    items = filling.plan(self, asked, ids, new_tokens)
                    if items and not attempt:
                        self.begun.add(wanted)
                    filling.compute(self, [*tables.values()], items, measure, annotate, task)
                except (UserError, KeyboardInterrupt):
                    for table in () if attempt else tables.values():
                        self.merge(table)
                    raise
                for table in tables.values():
                    table.flush()
            self.unsettled += asked
            if self.shard.count == 1 and not self.options.dry_run:
                self.take_stock()

    def plan(
        self, table: Table, cases: list[Case], cells: list[Cell], lacks: Any, new_tokens: int
    ) -> list[tuple[Tokens, list[Cell]]]:
        """The first half of `fill`: what is left to measure."""
        if self.options.overwrite and not table.attempt:
            table.measured, table.skips = set(), {}
        asked = [(Wanted(table.name, cases, cells, lacks), table)]
        return filling.plan(self, asked, {case.id for case in cases}, new_tokens)

    def compute(
        self, table: Table, items: list[Any], measure: Any, annotate: Any, task: dict[str, Any]
    ) -> None:
        """The second half."""
        filling.compute(self, [table], items, measure, annotate, task)

    def merge(self, table: Table) -> None:
        with self.run.locked():
            if table.parts.files():
                self.changed = True
                self.record_table(f"{table.name}.parquet")
                table.save()

    def take_stock(self) -> None:
        """Merge the parts, and count what is usable and what was skipped."""
        asked, self.unsettled = self.unsettled, []
        tables = list({id(table): table for _, table in asked}.values())
        with self.run.locked():
            for table in tables if self.shard.count > 1 else ():
                table.refresh()
            if self.shard.count > 1 and not all(own.is_in(table) for own, table in asked):
                self.stop_short()
            for table in tables:
                self.merge(table)
        for own, table in asked:
            for case in own.cases:
                self.usable |= any(table.has(case.key, cell) for cell in own.cells)
                reasons = {table.reason(case.key, cell) for cell in own.cells}
                self.skipped.update((case.condition, reason) for reason in reasons if reason)

    def settle(self) -> None:
        """Between measuring and summarising. A dry run ends here, as do all shards but one."""
        if self.options.dry_run:
            raise Stopped("")
        self.take_stock()
        if self.drawn_from is None:
            self.held.enter_context(self.run.awaited(f"{self.name}-summaries"))
            entry = self.run.read_info().get("steps", {}).get(self.name, {})
            self.drawn_from = entry.get("stale", False)
            drawn = entry.get("drawn_with") == closing.drawn_with(self) and not self.drawn_from
            if self.shard.count > 1 and drawn:
                raise Stopped("Everything asked for is measured and summarised already.", True)

    def record_table(self, file: str) -> None:
        """Note in run.json that a file is made from the cases, and goes when they are replaced."""
        if file not in self.written:
            self.written.append(file)
        with self.run.editing() as info:
            info["format"] = FORMAT  # its tables may now have columns that an older one ignores
            entry = info.setdefault("steps", {}).setdefault(self.name, {})
            entry["tables"] = sorted({*entry.get("tables", []), file})
            entry["stale"] = uuid.uuid4().hex[:8]  # until summaries are drawn from these very rows
            if self.drawn_from is not None:
                self.drawn_from = entry["stale"]

    def rows(self, name: str, compact: bool = False) -> pd.DataFrame:
        """A whole table, every experiment in it, with the groups that summaries keep apart.
        If `compact`, its text comes as categories, which a large table needs."""
        self.settle()
        self.require_results()
        stored = self.run.table(name, compact=compact)
        stored = self.tables[name].own(stored) if name in self.tables else stored
        rows = stats.with_groups(stored, self.run.cases, self.options.key_source)
        if rows.empty and len(stored) and not self.outputs.files:
            raise NothingToDo(
                f"No measured case has the key source {self.options.key_source}. Choose another "
                "--key-source, or leave it out."
            )
        return rows

    def gathered(self, name: str, cases: list[Case]) -> pd.DataFrame:
        """These cases' rows, for a measurement that depends on all of them. Only the last shard
        gets past here. A dry run does, with the rows there are."""
        if not self.options.dry_run:
            self.take_stock()
        keys = pd.DataFrame([case.key for case in cases], columns=KEY_COLUMNS, dtype=str)
        return self.run.table(name).merge(keys)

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
        closing.finish(self, results)

    def record(self) -> None:
        closing.record(self)
