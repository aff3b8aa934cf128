"""What a script's `main` is given. docs/api.md explains it, with examples."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
import numpy as np
import pandas as pd

from knowstream.cases import conflicts
from knowstream.cases.case import CONDITIONS, KEY_COLUMNS, Case
from knowstream.cases.documents import SAMPLE, find_documents, read_passages
from knowstream.cases.inputs import Input
from knowstream.cases.rows import Columns
from knowstream.errors import NothingToDo, Stopped, UserError, progress, warn
from knowstream.files.chunks import Chunks
from knowstream.files.storage import stamp, with_categories
from knowstream.files.twins import JITTERED
from knowstream.hashing import digest
from knowstream.model.identity import label_of
from knowstream.results import groups, rounding, selection, stages, stats
from knowstream.results.closing import Closing
from knowstream.results.counts import Counts
from knowstream.results.outputs import Outputs
from knowstream.results.reporting import Reporter
from knowstream.run import building, copies, derived, embeddings, exports, neurons
from knowstream.run import record as kinds
from knowstream.run.by_case import EachCase, as_array
from knowstream.run.by_variants import Measurement
from knowstream.run.engine import Engine
from knowstream.run.experiment import Experiment, Method
from knowstream.run.fingerprint import fingerprint
from knowstream.run.fitting import Fit, FitStep
from knowstream.run.folder import Run
from knowstream.run.journal import Journal, delete_abandoned_files
from knowstream.run.measuring import Measurer
from knowstream.run.options import Options
from knowstream.run.reads import Reads, watching
from knowstream.run.selector import Selector
from knowstream.run.stored_rows import StoredRows
from knowstream.run.unfinished import in_lines

SPANS = ("context", "key", "query", "answer_prompt", "subject", "context_subject", "body", "last")
UNRECORDED = ("run", "remote", "host", "dry_run", "untrained", "redraw", "reads_log", "caller")
REDRAWN = "Everything asked for was measured already; the summaries are made again."


class Step:
    """One command on a run folder. It hands each request on to the part whose job that is."""

    def __init__(
        self, name: str, options: Options, script_options: dict[str, Any], main: Callable
    ) -> None:
        self.main = main
        self.suffix = f"-{options.version}" if options.version else ""  # --as adds it to file names
        self.name, self.script_options = name + self.suffix, script_options
        self.engine = Engine(options, options.caller.run_at(options.run))
        self.journal = Journal(self.name, self.recorded_options())
        self.opened = False
        self.spans: dict[str, Callable] = {}  # those that the script computes
        self.selection: str | None = None  # the neuron file that it was asked for, of several
        self.experiments: list[Experiment] = []  # all that `measure` was given
        self.closing = Closing()
        self.reads = Reads()  # what `main` reads by itself
        self.files_opened: set[str] = set()  # by the functions that measure
        self.emptied: set[Any] = set()  # the script's cached functions
        self.is_settled = False
        self.has_gathered = False  # If so, only the last shard is still running.

    def __reduce__(self) -> tuple[Any, ...]:
        """What a fingerprint covers, if a function that measures takes `step` from `main`."""
        return SimpleNamespace, (), {"seed": self.seed, "layers": self.layers}

    @contextmanager
    def running(self) -> Iterator[None]:
        """However the script ends, it leaves no file in the folder that is out of date."""
        with self.journal.held:
            try:
                with watching(self.reads):
                    yield
            finally:
                if self.opened and not self.options.dry_run:
                    with suppress(UserError, OSError):  # Whatever reads the folder checks too.
                        derived.sweep(self.run)

    @property
    def options(self) -> Options:
        return self.engine.options

    @property
    def run(self) -> Run:
        return self.engine.run

    @property
    def seed(self) -> int:
        self.open()
        return self.engine.seed

    @property
    def layers(self) -> int:
        return int(self.open().info["layers"])

    @property
    def heads(self) -> int:
        """The number of attention heads in a layer. Asking for it loads the model."""
        self.open()
        return int(self.engine.loaded.model.heads)

    @cached_property
    def measurer(self) -> Measurer:
        self.open()
        return Measurer(self.engine, self.journal, self.derived)

    @cached_property
    def derived(self) -> derived.Derived:
        return derived.Derived(self.open(), self.reads)

    @cached_property
    def stored(self) -> StoredRows:
        return StoredRows(self.measurer, self.main.__globals__, self.spans)

    @cached_property
    def code(self) -> str:
        """The fingerprint of the whole script, from which its summaries are made."""
        try:
            return fingerprint(self.main)
        except Exception:  # `main` can reach anything, and so what cannot be described
            return ""

    @cached_property
    def outputs(self) -> Outputs:
        options = self.options
        draws = options.caller.draws and not options.dry_run
        outputs = Outputs(self.derived, options.key_source, draws, options.split, options.version)
        outputs.redraws = options.redraw
        outputs.script = self.journal.record_script(self.run, self.code, self.suffix)
        outputs.unfinished = self.stored.unfinished
        outputs.experiments = self.experiments
        return outputs

    def build(
        self,
        datasets: Iterable[str],
        conditions: list[Callable],
        recipe: Any,
        corpus: str | None,
        index: Path | None,
        cases_from: Path | None = None,
    ) -> dict[str, int]:
        """Step 01: build and answer the cases that the run lacks. Returns each data set's rows."""
        from knowstream.build.offer import offer  # no analysis needs this part of the package

        offered = offer(self.engine, [*datasets], conditions, recipe, corpus, index, cases_from)
        self.engine = building.update_cases(offered.engine, self.journal, offered.supply)
        self.hand_over_cases()
        self.settle()
        skipped, _ = self.run.skips("cases")
        self.journal.skipped.update(zip(skipped.condition, skipped.reason, strict=True))
        if offered.unreadable:
            self.journal.skipped["closed_book", "its row cannot be read"] += offered.unreadable
        return offered.rows

    def open(self) -> Run:
        """The run, with its cases. With --cases, those that are missing are built."""
        if not self.opened:
            self.engine = building.use_cases_file(self.engine, self.journal)
            if self.run.info and not self.run.cases:
                raise UserError(
                    f"{self.run.path} has lost its cases.jsonl. Restore it, or build the cases "
                    "again with --overwrite."
                )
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
            self.engine.open_run()
            self.options.check_conditions(case.condition for case in self.run.cases)
            if self.options.split:
                groups.check(self.run.cases, self.options.split)
            self.hand_over_cases()
        return self.run

    def hand_over_cases(self) -> None:
        """From here on, it is the script that reads or changes the cases."""
        self.run.ledger.hash_cases()
        self.reads.columns.clear()
        self.opened = True

    def turn_to_untrained(self) -> None:
        """--untrained: go on in the folder that has this run's cases, but random weights."""
        options = self.options
        self.engine = Engine(replace(options, overwrite=False), self.run)
        try:
            run = self.open()
        except UserError as error:
            if "--overwrite" not in error.message:
                raise
            raise UserError(f"{error.message} Do that without --untrained first.") from None
        if options.seed not in (None, run.info["seed"]):
            warn("--seed does not change the weights, which the run's own seed draws.")
        control = copies.for_untrained(run, options.caller.run_at)
        self.engine = Engine(replace(options, cases=None), control)
        self.journal, self.opened = Journal(self.name, self.recorded_options()), False
        click.echo("Untrained control: random weights, on the trained model's cases and keys.")

    def sample(self) -> set[str]:
        """The ids within --limit, which counts only the cases of the --kind that is asked for."""
        of_kind = [case for case in self.open().cases if case.is_of(self.options.kind)]
        return building.sample(of_kind, self.options.limit, self.run.info["seed"])

    def cases(self, questions: tuple[str, ...] = (), subjects: tuple[str, ...] = ()) -> list[Case]:
        """The cases to measure. `questions` gives the default conditions for questions, and
        `subjects` those for cases with a subject. `retrieved` and the user's conditions count as
        `gold`."""
        ids, options, chosen = self.sample(), self.options, []
        further = tuple({case.condition for case in self.run.cases} - {*CONDITIONS})
        asked = (*CONDITIONS, *further) if options.conditions == CONDITIONS else options.conditions
        for case in self.run.cases:
            usual = questions if case.kind == "question" else ()
            usual += subjects if case.kind == "fact" or case.subject else ()
            if options.kind:
                usual = (usual or questions + subjects) if case.is_of(options.kind) else ()
            usual += ("retrieved", *further) if "gold" in usual else ()
            if usual and case.condition in (asked or usual) and case.id in ids:
                chosen.append(case)
            elif options.kind and not usual:
                self.journal.not_taken[case.key] = "of another --kind"
            elif usual and asked and case.condition not in asked:
                self.journal.not_taken[case.key] = f"whose {case.condition} case --conditions omits"
            elif case.kind == "question" and not case.subject and case.condition in subjects:
                self.journal.not_taken[case.key] = "with no subject"
        self.stored.offered.append(list(chosen))
        return chosen

    def conflicts(self) -> list[Case]:
        """The conflicts to measure, but for those in which memory could be a copy."""
        fakes = [case for case in self.cases(("fake",), ("fake",)) if case.condition == "fake"]
        found = conflicts.conflicts(fakes, self.run.cases)
        keys = {case.key for case in found}
        self.leave_out([case for case in fakes if case.key not in keys], conflicts.NO_CONFLICT)
        self.leave_out(filter(conflicts.names_answer, found), conflicts.NAMES_ANSWER)
        usable = [conflicts.for_margin(case) for case in found if not conflicts.names_answer(case)]
        if not usable and not self.options.dry_run:
            raise NothingToDo(
                f"The command takes {len(fakes)} fake cases, and none is a conflict: one whose "
                "answer the model knows, and cannot copy from the question. Check --kind and "
                "--limit, or build more cases with --conditions gold,fake; a small model knows "
                "facts best."
            )
        return usable

    def add_span(self, name: str, positions: Callable) -> None:
        """Give every case a span whose positions are `positions(case)`."""
        self.spans[name] = positions

    def check_spans(self, *names: str) -> None:
        held = {name for case in self.open().cases for name in case.spans}
        held |= {*SPANS, "planted", *self.spans}
        if unknown := [n for n in names if n not in held and not re.fullmatch(r"passage_\d+", n)]:
            raise UserError(
                f"No case has a span {unknown[0]!r}. Choose one of {', '.join(sorted(held))}; "
                'name it under "spans" in --cases; or compute it with step.add_span.'
            )

    def studied_span(self, edge: str) -> str | None:
        """The end of an edge that a control replaces: the user's own span, or else the key."""
        self.check_spans(*(ends := edge.split(">")))
        users = (name for name in ends if name not in SPANS and not name.startswith("passage_"))
        return next(users, "key" if "key" in ends else None)

    def leave_out(self, cases: Iterable[Case], reason: str) -> None:
        for case in cases:
            self.journal.skipped[case.condition, reason] += 1
            self.journal.left_out[case.key] = reason

    def explain_n(self, cases: Iterable[Case], reason: str) -> None:
        """Say why some means lack these cases, in words that follow a count. They are no skips."""
        self.journal.unused.setdefault(reason, set()).update(case.key for case in cases)

    def require(self, cases: list[Case]) -> None:
        """Stop if there are none, with the reasons for which cases were left out."""
        if not cases:
            self.journal.require_results(self.run)

    def borders(self, rule: str | None) -> list[int]:
        """The first layers of stages 2, 3 and 4, by the value of --stages."""
        flows = pd.DataFrame()
        if rule == "fit":
            if self.measurer.unmerged:
                self.settle()
            measured = f"attention_flow{self.suffix}" in self.measurer.tables
            flows = self.stored.chunks("attention_flow" + (self.suffix if measured else ""))
        return stages.borders(rule or "quarters", self.layers, flows)

    def embedding_std(self, cases: list[Case]) -> dict[str, float]:
        self.open()
        return embeddings.spread(self.engine, {case.dataset for case in cases})

    def each(
        self,
        name: str,
        cases: list[Case],
        measure: Callable,
        data: dict[str, Any] | None = None,
        *,
        attention_weights: bool = False,
        **columns: Any,
    ) -> None:
        """Add to the table `name` the rows `measure(net, case, **data, **columns)` of each case."""
        self.open()
        experiment = Experiment(name, cases, data, **columns)
        self.experiments.append(experiment)
        method = EachCase(self.engine, measure, attention_weights, **self.sources())
        self.empty_caches(method)
        if not cases:
            warn(f"step.each was given no case for {name}.")
        skipped = set(self.journal.skipped)
        self.measurer.fill(method.requests([experiment], self.suffix), method, self.has_gathered)
        for _, reason in self.journal.skipped.keys() - skipped:
            self.check_spans(*re.findall(r"^no (\S+) span$", reason))  # It may be misspelled.

    def measure(
        self,
        experiments: list[Experiment],
        variants: Callable,
        trace: Callable,
        rows: Callable,
        *,
        generates: bool = False,
        whole: bool = False,
        **how: Any,
    ) -> None:
        """Add to each experiment's table the rows that it lacks."""
        self.open()
        self.experiments += experiments
        how["new_tokens"] = self.run.info["max_new_tokens"] if generates else 0
        method = self.measurement(variants, trace, rows=rows, **how)
        self.measurer.fill(method.requests(experiments, self.suffix), method, whole)

    def fit(
        self,
        name: str,
        draws: list[list[Case]],
        variants: Callable,
        trace: Callable,
        rows: Callable,
        optimiser: Any,
        columns: dict[str, Any],
        **how: Any,
    ) -> pd.DataFrame:
        """Measure each list of cases in turn with `optimiser.data`, and give its rows to
        `optimiser.update`. Returns the rows of all steps."""
        self.open()
        fit, tables = Fit(optimiser, columns, draws), [pd.DataFrame()]
        for done, cases in enumerate(progress(draws, name, "step")):
            cell = columns | {"step": done + 1, "hash": digest(*optimiser.data.values())}
            self.experiments.append(Experiment(name, cases, deepcopy(optimiser.data), **cell))
            method = FitStep(self.engine, variants, trace, rows, **how, **self.sources())
            method.fit, method.proof, fit.draws = fit, fit.proof, draws[done:]
            self.empty_caches(method)
            self.measurer.fill(method.requests(self.experiments[-1:], self.suffix), method, True)
            tables.append(self.gathered(name, cases, **cell))
            if len(tables[-1]):
                optimiser.update(tables[-1].sort_values(KEY_COLUMNS).to_dict("records"))
            elif self.options.dry_run:  # which has counted the later steps too
                break
        return pd.concat(tables)

    def measurement(self, variants: Callable, trace: Callable, **how: Any) -> Measurement:
        method = Measurement(self.engine, variants, trace, **how, **self.sources())
        self.empty_caches(method)
        return method

    def sources(self) -> dict[str, Any]:
        """A column that `main` has read may have chosen the cases, so it counts as read. So does a
        file that an earlier measurement has opened, which the script may have kept."""
        reads = Reads(set(self.reads.columns), self.files_opened)
        return {"spans": self.spans, "reads": reads, "script": self.own_script()}

    def empty_caches(self, method: Method) -> None:
        """So that the script's cached functions open their files again."""
        for cached in method.code.caches - self.emptied:
            cached.cache_clear()
            self.emptied.add(cached)

    def own_script(self) -> str:
        """A hash of the script and of the files that `main` has opened; empty if it is released."""
        if self.closing.is_released():
            return ""
        return digest(self.code, [stamp(Path(file)) for file in sorted(self.reads.files)])

    def select_neurons(
        self,
        experiments: list[Experiment],
        variants: Callable,
        trace: Callable,
        select: Callable,
        plot: Callable,
        options: dict[str, Any],
        name: str | None = None,
        set_aside: Iterable[Case] = (),
        **how: Any,
    ) -> neurons.Neurons:
        """Add a value per neuron up over cases, `select` from the sums, and write the neuron file
        with its summary and figure."""
        if self.options.split:
            raise UserError("Neurons are selected on all cases together. Leave --by out.")
        self.journal.name = "kape" + self.suffix  # All selections share one summary.
        of_kind = {case.id for case in self.open().cases if case.is_of(self.options.kind)}
        limited = of_kind > self.sample()
        options = options | {"limit": self.options.limit if limited else None}
        options |= {"kind": self.options.kind, "key_source": self.options.key_source}
        method = self.measurement(variants, trace, additive=True, **how)
        name = "-".join(filter(None, [name, self.options.version]))
        selector = Selector(self.engine, self.journal, method, options)
        chosen = selector.select(experiments, select, name, set_aside)
        self.selection = chosen.file.stem
        self.derived.note(kinds.FILE, chosen.file)
        self.outputs.script = None  # Two scripts write this step's files.
        counted = [case for experiment in experiments for case in experiment.cases]
        self.journal.selected_on = len(chosen.about["questions"]), counted
        self.settle()
        selection.summarise(self.outputs, chosen, select)
        selection.draw(self.outputs, chosen, plot)
        return chosen

    def read_neurons(
        self, files: list[Path | None], size: int | None = None
    ) -> list[neurons.Neurons]:
        """Neuron files, cut to one size. None stands for the run's kape.parquet."""
        if not self.options.cases:
            self.open()  # a run without cases is told of 01 before it is told of 06
        planned = self.options.dry_run and self.options.caller.in_all
        selections = neurons.read_files(files, size, self.run, self.open, planned)
        for chosen in selections:
            self.derived.note(kinds.FILE, chosen.file)
        return selections

    def existing(self, names: Iterable[str]) -> list[Path]:
        """Those of these files that the run folder has, and that are not out of date."""
        files = [file for name in names if (file := derived.current(self.open(), name))]
        for file in files:
            self.derived.note(kinds.FILE, file)
        return files

    def read_json(self, file: Path, *fields: str) -> dict[str, Any]:
        """A file with these fields that a script has exported for the same model."""
        stored = exports.read(file, fields, self.open())
        self.derived.note(kinds.FILE, file)
        return stored

    @property
    def model_fields(self) -> dict[str, str]:
        """For an exported file: the fields that say which model it is for."""
        identity = self.open().identity
        return vars(identity) | {"model": label_of(identity.model)}

    def passages(self, corpus: str | None, count: int) -> list[str]:
        """The texts of a corpus's first passages; by default the bundled sample's."""
        place = Input(corpus or SAMPLE / "passages.jsonl")
        passages = read_passages(place, find_documents(place), Columns(None))
        texts = [passage.text for passage in islice(filter(None, passages), count)]
        if not texts:
            raise UserError(f"No passage in {corpus} has a text. Give them in a column `text`.")
        return texts

    def settle(self) -> None:
        """Between measuring and summarising. A dry run ends here, as do all shards but one."""
        if self.options.dry_run:
            if self.experiments:
                self.measurer.end_dry_run()
            raise Stopped("")
        self.measurer.merge_all()
        if not self.is_settled:
            self.is_settled = True
            self.journal.held.enter_context(self.run.awaited(f"{self.journal.name}-summaries"))
            # In `knowstream all`, every shard comes back to each step.
            is_shard_of_all = self.engine.turns.shard.count > 1 and self.options.caller.in_all
            if is_shard_of_all and self.journal.is_summarised(self.run):
                raise Stopped("Everything asked for is measured and summarised already.", True)

    def rows(self, name: str, compact: bool = True) -> pd.DataFrame:
        """A whole table, every experiment in it, with the groups that summaries keep apart.
        If `compact`, pandas 3 gets its text as categories, which take a quarter of the memory."""
        self.settle()
        self.journal.require_results(self.run)
        stored = self.stored.table(name + self.suffix)
        rows = stats.with_members(stored, self.members)
        if rows.empty and len(stored):
            self.refuse_key_source()
        return with_categories(rows) if compact else rows

    def chunks(self, name: str) -> Chunks:
        """The same rows, a few questions at a time, so that a table of any size fits in memory."""
        self.settle()
        self.journal.require_results(self.run)
        stored = self.stored.chunks(name + self.suffix)
        chunks = stored.map(lambda rows: stats.with_members(rows, self.members))
        chunks = chunks.kept_if_small(lambda: stamp(self.run.path / f"{name}{self.suffix}.parquet"))
        if not chunks and stored:
            self.refuse_key_source()
        return chunks if self.run.info["precision"] == "float32" else chunks.with_twins()

    @cached_property
    def members(self) -> pd.DataFrame:
        return stats.group_members(self.run.cases, self.options.key_source, self.options.split)

    def refuse_key_source(self) -> None:
        if not self.outputs.files:
            raise NothingToDo(
                f"No measured case has the key source {self.options.key_source}. Choose another "
                "--key-source, or leave it out."
            )

    def gathered(self, name: str, cases: list[Case], **columns: Any) -> pd.DataFrame:
        """These cases' rows with these values, for a measurement that depends on all of them. Only
        the last shard gets past here. A dry run does, with the rows there are."""
        if not self.options.dry_run:
            self.measurer.merge_all()
        self.has_gathered = True
        keys = pd.DataFrame([case.key for case in cases], columns=KEY_COLUMNS, dtype=str)
        table = self.stored.gathered(name + self.suffix).merge(keys)
        if table.empty:
            return table
        for column, value in columns.items():
            if column not in table:
                raise UserError(f"{name}.parquet has no `{column}`. It has {', '.join(table)}.")
            table = table[kinds.having(table, {column: value})]
        return table

    def array(self, name: str, cases: list[Case], column: str, /, **columns: Any) -> np.ndarray:
        """One column of one experiment's rows, as an array (row, ...)."""
        cells = [experiment.columns for experiment in self.experiments if experiment.table == name]
        cells = [cell for cell in cells if kinds.overlap(cell, columns)]
        if others := [cell for cell in cells if cell != cells[0]]:
            raise UserError(
                f"{name} has several experiments, such as {cells[0]} and {others[0]}. Give "
                "step.array the values of one as keywords."
            )
        columns = cells[0] | columns if cells else columns
        rows = self.gathered(name, cases, **columns)
        if rows.empty:
            self.settle()  # A dry run cannot go on without the numbers.
            self.journal.require_results(self.run)
            values = f" with {columns}" if columns else ""
            raise NothingToDo(
                f"{name}.parquet has no row{values} for these {len(cases)} cases. Check the name "
                "and the values, or take more cases."
            )
        return as_array(rows, column)

    @property
    def reporter(self) -> Reporter:
        return Reporter(self.outputs, self.layers, self.experiments)

    def report(
        self,
        name: str,
        title: str,
        rows: Chunks | pd.DataFrame,
        measures: str | dict[str, str],
        **how: Any,
    ) -> pd.DataFrame:
        """Summarise and draw the rows. Returns the means for a sentence, layer by layer."""
        self.settle()
        printed = self.reporter.report(name, title, rows, measures, **how)
        if (
            isinstance(rows, pd.DataFrame)
            and JITTERED in rows
            and "rounding" not in printed.summary
        ):
            warn(
                f"the rounding of {name} is not known, so a small mean can have the wrong sign. "
                "Compute its values in step.chunks(...).map(...), and not from step.rows."
            )
        self.closing.reports.append(printed)
        return printed.summary

    def plot(self, y_title: str, panels: list[str], **how: Any) -> Callable:
        """The `plot` with which `report` draws, for `figures`."""
        return self.reporter.plot(y_title, panels, **how)

    def summary(self, name: str, table: pd.DataFrame, caption: str) -> None:
        if not self.options.dry_run:
            self.outputs.summary(name, table, caption)

    def figure(self, name: str, title: str, chart: Any) -> None:
        self.outputs.figure(name, chart, title)

    def figures(
        self,
        name: str,
        title: str,
        summary: pd.DataFrame,
        plot: Callable,
        usual: dict[str, Any] | None = None,
    ) -> None:
        self.outputs.figures(name, title, summary, plot, usual)

    def stem(self, name: str, group: str = "") -> str:
        return self.outputs.stem(name, group)

    def export(self, name: str, content: str | bytes | None, read_by: str = "") -> None:
        """Write a file that is made from the rows into the run folder. None deletes the file.
        `read_by` names a step that reads it in a way that knowstream cannot see."""
        if self.options.dry_run:
            return
        if content is None:
            if self.run.set_aside(name):
                warn(f"{name} is moved to {self.run.replaced}, as these results no longer give it.")
            return
        if read_by:
            derived.add_reader(self.run, name, read_by + self.suffix)
        self.derived.write({name: content})
        if name not in self.journal.written:
            self.journal.written.append(name)

    def recorded_options(self) -> dict[str, Any]:
        given = {**vars(self.options), **self.script_options}
        options = {name: v for name, v in given.items() if v is not None and name not in UNRECORDED}
        return dict(json.loads(json.dumps(options, default=str)))

    def record(self) -> None:
        """Enter the command in run.json."""
        self.derived.close()
        ran = self.engine.ran() | {
            "directory": os.path.relpath(Path.cwd(), self.options.run.resolve())
        }
        self.journal.record(self.run, ran, self.outputs.files)
        for line in in_lines(self.stored.unfinished):
            warn(
                f"an experiment is unfinished ({line}). Short prompts are measured first, so "
                "finish its command before you quote it. `knowstream report` gives that command."
            )

    def state_rounding(self) -> None:
        """Write and print the rounding of each table in 16 bits that the command has asked for."""
        precision = self.run.info["precision"]
        for name, table in self.measurer.tables.items() if precision != "float32" else ():
            by_column = rounding.of_table(self.stored.chunks(name), table.cell_columns)
            caption = f"How far the rounding of {precision} moves one row's number in each column."
            self.summary(f"{name.removesuffix(self.suffix)}_rounding", by_column, caption)
            if len(by_column):
                self.closing.roundings.append(rounding.in_words(name, precision, by_column))

    def conclude(
        self, finding: Callable[..., list[str]], *data: Any, checked: bool = False
    ) -> None:
        """Have `finish` print the sentences `finding(*data)`, if the script is as it was released
        or the user has `checked` their wording."""
        self.closing.conclude(lambda: finding(*data), checked)

    def finish(self, results: dict[str, pd.DataFrame] | None = None) -> None:
        """Record the command, and print its finding, results, skips and files."""
        if self.options.dry_run:
            self.settle()
        journal, replaced = self.journal, self.engine.replaces
        listed = [(*what, count) for what, count in sorted(journal.skipped.items())]
        skipped = pd.DataFrame(listed, columns=["condition", "reason", "cases"])
        name = journal.name.removesuffix(self.suffix)
        self.summary(f"{name}_skipped", skipped, "What was left out, and why.")
        self.state_rounding()
        self.record()
        others = {case.id for case in self.run.cases if not case.is_of(self.options.kind)}
        within = self.sample() | others  # those are left out by --kind, and not by --limit
        counts = Counts(self.run.cases, self.members, within, journal, self.measurer.asked)
        self.engine.close()
        for parts in journal.attempts:
            parts.clear()
        journal.held.close()
        files = [name for name in journal.written if (self.run.path / name).exists()]
        if replaced and not self.options.caller.in_all:
            replaced.replace_with(self.run.path)
            self.engine.run, self.engine.replaces = replaced, None
        delete_abandoned_files(self.run.path)
        if not journal.changed:
            click.echo(REDRAWN)
        self.closing.is_unfinished = self.stored.has_unfinished(self.experiments, self.suffix)
        self.closing.show(results or {}, skipped, counts)
        click.echo(f"\nWrote in {self.run.path}: {', '.join(files + self.outputs.listing())}")
