"""A script's experiments, and what the two ways to measure them have in common."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from knowstream.cases.case import KEY_COLUMNS, Case
from knowstream.errors import UserError
from knowstream.files.twins import JITTERED
from knowstream.model.proof import Proof
from knowstream.model.tokens import Answered, Skip, Tokens
from knowstream.run.checks import Checks
from knowstream.run.engine import Engine
from knowstream.run.fingerprint import fingerprint
from knowstream.run.made_from import Code, Data, Hashes, MadeFrom
from knowstream.run.reads import Reads, unwatched
from knowstream.run.record import Cell, Source
from knowstream.run.tables import Request

SKIPPED = "_skipped"  # a row with this key stands for an experiment that a case cannot have
Row = dict[str, Any]
# The columns that every row gets:
TAKEN = (*KEY_COLUMNS, "dataset", "group", "key_source", "ran_on", "precision", JITTERED)


class Experiment:
    """One kind of row in a table, to be measured on these cases.

    `columns` tell it from the table's other experiments. `data` holds what they stand for but
    cannot hold themselves, such as lists of neurons. Both can be read as attributes.
    """

    def __init__(
        self, table: str, cases: list[Case], data: dict[str, Any] | None = None, /, **columns: Any
    ) -> None:
        if taken := columns.keys() & {*TAKEN}:
            raise ValueError(f"Every row has a column `{min(taken)}` anyway. Choose another name.")
        if not isinstance(data, dict | None):
            raise UserError(f'Give the data of {table} as a dict, such as {{"means": means}}.')
        for name, value in columns.items():
            columns[name] = value = value.item() if isinstance(value, np.generic) else value
            if not isinstance(value, str | int | float | None):
                raise UserError(
                    f"`{name}` would be a column of {table}, which holds one number or text. Give "
                    f'anything else as data, before the keywords: {{"{name}": ...}}.'
                )
        self.table, self.cases, self.columns, self.data = table, cases, columns, data or {}

    def __getattr__(self, name: str) -> Any:
        columns, data = vars(self).get("columns", {}), vars(self).get("data", {})
        if name in columns:
            return columns[name]
        if name in data:
            return data[name]
        held = ", ".join([*dict.keys(data), *columns])
        raise AttributeError(f"This Experiment has no `{name}`. It has {held}.")


class WatchedExperiment(Experiment):
    """An experiment as `variants` and `rows` get it. It notes what they read."""

    def __init__(self, experiment: Experiment, data: Data) -> None:
        vars(self).update(vars(experiment), data=data.watched(), _data=data)

    @property
    def cases(self) -> list[Case]:  # type: ignore[override]
        self._data.note("cases")
        return self._data.cases


class Method(ABC):
    """How a script measures its experiments: `by_variants.py` or `by_case.py`."""

    new_tokens = 0  # the length of the responses, if it generates
    has_twins = True  # whether in 16 bits some of its cases are measured twice
    is_plain = False  # whether the script opens its traces on `case.prompt` itself

    def __init__(
        self,
        engine: Engine,
        functions: list[Any],
        flags: list[str],
        spans: dict[str, Callable[[Tokens], Iterable[int]]] | None = None,
        reads: Reads | None = None,
        script: str = "",
    ) -> None:
        self.engine = engine
        self.spans = spans or {}
        self.code = Code(functions, flags, self.spans)
        self.reads = reads or Reads()
        self.script = script  # a hash of the script, unless it is a released one
        self.proof = Proof()
        self.experiments: dict[str, WatchedExperiment] = {}
        self.data: dict[str, list[Data]] = {}  # by table

    def requests(self, experiments: list[Experiment], suffix: str = "") -> list[Request]:
        """Experiments on the same table and cases make one request, in which a skip counts once."""
        requests: dict[tuple, Request] = {}
        firsts: dict[str, Experiment] = {}
        is_own: dict[int, bool] = {}  # for each list of cases, whether `main` has changed one
        hashes = Hashes(self.engine.run.cases)
        for experiment in experiments:
            table, cases = experiment.table + suffix, experiment.cases
            name = json.dumps([table, experiment.columns])
            if [*experiment.columns] != [*firsts.setdefault(table, experiment).columns]:
                raise ValueError(f"Give all Experiments of {table} the same columns, in one order.")
            if name not in self.experiments:
                if id(cases) not in is_own:
                    is_own[id(cases)] = not all(map(self.engine.run.ledger.holds, cases))
                data = Data(experiment.data, experiment.columns, cases, hashes, is_own[id(cases)])
                self.experiments[name] = WatchedExperiment(experiment, data)
                self.data.setdefault(table, []).append(data)
                same = table, tuple(case.key for case in cases)
                request = requests.setdefault(same, Request(table, cases, []))
                request.cells.append(experiment.columns)
                continue
            first = self.experiments[name]._data
            if first.cases != cases or fingerprint(first.given) != fingerprint(experiment.data):
                raise ValueError(f"Two Experiments are both {name}. Tell them apart by a column.")
        return [*requests.values()]

    def made_from(self, table: str, inputs: Iterable[Source] = ()) -> MadeFrom:
        others = [source for source in inputs if source.name != f"{table}.parquet"]
        checks = Checks(self.proof, table, self.code.hash, self.engine.options.remote)
        data = self.data[table]
        return MadeFrom(self.engine.run, self.code, data, self.reads, checks, others, self.script)

    def job_name(self) -> str:
        """All that a remote job's results depend on, beside its cases."""
        if not self.engine.hosted:
            return self.code.hash
        data = [some.given for of_table in self.data.values() for some in of_table]
        files = [self.engine.run.ledger.file_hash(Path(file)) for file in sorted(self.reads.files)]
        columns = [unwatched(case.columns) for case in self.engine.run.cases if self.reads.columns]
        return fingerprint(self.code.hash, data, files, columns)

    @cached_property
    def questions(self) -> dict[str, list[Case]]:
        by_id: dict[str, list[Case]] = {}
        for case in self.engine.run.cases:
            by_id.setdefault(case.id, []).append(case)
        return by_id

    def encode(self, case: Case) -> Tokens:
        """A script that generates starts at the cue, so its cases have no lead."""
        encoder = self.engine.loaded.encoder
        case = replace(case, lead="") if self.new_tokens else case

        def with_spans(case: Case) -> Tokens:
            tokens = encoder.encode(case)
            tokens.is_traced_by_script = self.is_plain
            for name, find in self.spans.items():
                positions = []
                with suppress(Skip):
                    positions = sorted({*find(tokens)})
                tokens.spans = {n: at for n, at in (tokens.spans | {name: positions}).items() if at}
            return tokens

        def scored_alike(twin: Case) -> Case:
            """So that an answer has the same tokens in both."""
            return replace(twin, gap=case.gap, lead=case.lead)

        @cache
        def twin(condition: str) -> Tokens | None:
            """If there are several, the one with the same `variant` (the gold position)."""
            twins = [other for other in self.questions[case.id] if other.condition == condition]
            if len(twins) > 1 and not (twins := [t for t in twins if t.variant == case.variant]):
                raise Skip(f"several {condition} twins, and none with the same `variant`")
            if twins and (reason := encoder.too_long(tokens := with_spans(scored_alike(twins[0])))):
                raise Skip(f"its twin is {reason}")
            return tokens if twins else None

        @cache
        def changed(**fields: Any) -> Tokens:
            if reason := encoder.too_long(tokens := self.encode(replace(case, **fields))):
                raise Skip(reason)
            return tokens

        encoded = with_spans(case)
        encoded.twins, encoded.changed = twin, changed
        return encoded

    def take_along(self, case: Tokens, steps: int = 3) -> None:
        """Let a case take to the server what it would look up here, as far as the code names it.
        So many `steps` lead to `case.as_control().without_lead().twin("gold")`."""
        if not self.engine.options.remote:
            return
        named = self.code.attributes
        text = {name: getattr(case.text, name) for name in [*vars(case.text), "key", "name"]}
        text["columns"] = dict(case.text.columns.items()) if "columns" in named else {}
        case.stand_ins = {"tokenizer": case.tokenizer}
        relatives: list[Any] = []
        if named & {"text", "as_control", "without_lead"}:
            case.stand_ins["text"] = SimpleNamespace(**text)
        if case.twins and "twin" in named:
            calls = [{"condition": twin.condition} for twin in self.questions[case.text.id]]
            case.stand_ins["twins"] = twins = Answered(case.twins, calls)
            relatives += twins.results.values()
        if case.changed and named & {"as_control", "without_lead"}:
            calls = [case.text.control] if case.text.control else []
            calls += [{"lead": ""}] if case.text.lead else []
            case.stand_ins["changed"] = changed = Answered(case.changed, calls)
            relatives += changed.results.values()
        for relative in relatives if steps else ():
            if isinstance(relative, Tokens):
                self.take_along(relative, steps - 1)

    def results(self, name: str, items: list[Any]) -> Iterator[tuple[list[Any], list[Row]]]:
        """Job by job, the keys of the cases that are measured, and what the task has returned."""
        return self.engine.runner.map(self.task(name), items)

    @abstractmethod
    def plan(self, request: Request, case: Tokens, cell: Cell) -> str | None:
        """Take a cell on, or say why it cannot be measured on this case."""

    @abstractmethod
    def task(self, name: str) -> Any:
        """The `model.jobs.Task` that runs beside the model."""

    @abstractmethod
    def rows(self, case: Tokens, returned: list[Row]) -> list[tuple[str, Row]]:
        """From what the task returned for a case: its rows, each with its table's name."""


def skipped(experiment: Experiment, reason: str) -> list[Row]:
    return [{SKIPPED: (experiment.columns, reason)}]


def with_columns(experiment: Experiment, rows: list[Row]) -> list[Row]:
    """A script's rows, each with its experiment's columns in front."""
    if taken := set().union(*rows) & {*TAKEN}:
        raise UserError(f"A row has `{min(taken)}`, which every row gets anyway. Rename it.")
    return [experiment.columns | row | experiment.columns for row in rows]
