"""A script's experiments, and the three functions with which it measures them."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from knowstream.cases.case import KEY_COLUMNS, Case
from knowstream.errors import UserError
from knowstream.model.tokens import Skip, Tokens
from knowstream.model.variant import Variant
from knowstream.run.engine import Engine
from knowstream.run.fingerprint import fingerprint, version
from knowstream.run.made_from import Code, Data, Hashes, MadeFrom
from knowstream.run.reads import Reads, unwatched
from knowstream.run.record import Cell, Source
from knowstream.run.tables import Request

SKIPPED = "_skipped"  # a row with this key stands for an experiment that a case cannot have
Row = dict[str, Any]
TAKEN = (*KEY_COLUMNS, "dataset", "group", "key_source", "ran_on", "precision")  # column names


def hand_out(results: list[Any], variants: list[Variant]) -> None:
    """Give each of a case's variants what was measured for it."""
    for variant, measured in zip(variants, results, strict=True):
        variant.result, variant.results, variant.donor_result = measured


class Experiment:
    """One kind of row in a table, to be measured on these cases.

    `columns` tell it from the table's other experiments. `data` holds what they stand for but
    cannot hold themselves, such as lists of neurons. Both can be read as attributes.
    """

    def __init__(
        self, table: str, cases: list[Case], data: dict[str, Any] | None = None, /, **columns: Any
    ) -> None:
        if not columns or columns.keys() & {*TAKEN}:
            raise ValueError(
                "An Experiment needs a column that names it, such as method='mine'. These names "
                f"are taken: {', '.join(TAKEN)}."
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


class Measurement:
    """How a script measures its experiments. `how` goes to `model.passes.Passes`."""

    def __init__(
        self,
        engine: Engine,
        variants: Callable[..., Iterable[Variant]],
        trace: Callable,
        rows: Callable[..., Iterable[dict[str, Any]]] | None = None,
        instead: str = "",
        spans: dict[str, Callable[[Tokens], Iterable[int]]] | None = None,
        reads: Reads | None = None,
        script: str = "",
        **how: Any,
    ) -> None:
        self.engine, self.variants, self.make_rows = engine, variants, rows
        self.settings, self.instead = {"trace": trace, **how}, instead
        self.spans = spans or {}
        flags = sorted(name for name in how if how[name] is True)
        self.code = Code([variants, trace, rows], flags, self.spans)
        self.reads = reads or Reads()
        self.script = script  # a hash of the script, unless it is a released one
        self.settings["edited"] = edited = bool(version(self.code.hash))
        if how.get("additive") is True and edited:
            self.settings["additive"] = False  # an edit may have made a sum into something else
        self.new_tokens = how.get("new_tokens", 0)
        self.experiments: dict[str, WatchedExperiment] = {}
        self.data: dict[str, list[Data]] = {}  # by table
        self.planned: dict[Tokens, list[tuple[str, Experiment, list[Variant]]]] = {}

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
        return MadeFrom(
            self.engine.run, self.code, self.data[table], self.reads, others, self.script
        )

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

    def plan(self, request: Request, case: Tokens, cell: Cell) -> str | None:
        """Take a cell on, or say why it cannot be measured on this case."""
        name, model = json.dumps([request.table, cell]), self.engine.loaded.model
        try:
            variants = list(self.variants(model, case, self.experiments[name]))
        except Skip as reason:
            return str(reason)
        for variant in variants:
            variant.experiment = name
            if any(w.start < 0 or w.stop > model.layers for w in variant.windows):
                raise ValueError(f"A window has to lie within range({model.layers}), the layers.")
        if variants:
            case.variants += variants
            planned = request.table, self.experiments[name], variants
            self.planned.setdefault(case, []).append(planned)
        return None if variants else "nothing to measure"

    def task(self, name: str, **settings: Any) -> Any:
        """The `model.jobs.Task` that runs beside the model."""
        from knowstream.model import jobs, measure
        from knowstream.model.workload import workload

        layers = self.engine.loaded.model.layers
        first_order = self.settings.get("first_order", False)
        gradients = first_order or self.settings.get("gradients", False)
        together = self.settings.get("windows_together") or not self.settings["edited"]
        options = self.engine.options
        how = self.new_tokens, gradients, first_order, not options.remote, together
        unchanged = self.settings.get("unchanged", True)
        load = cache(lambda case: workload(case, layers, *how, options.batch_tokens, unchanged))
        return jobs.Task(
            name,
            measure.measure_sums if settings else measure.measure,
            self.settings | settings,
            gradients=gradients,
            reduce=measure.add_up if settings else None,
            instead=self.instead or "another method",
            size=lambda case, _: load(case)[0],
            cost=lambda case, _: load(case)[1:],
            code=self.job_name(),
            in_portions=not (settings or first_order),
            generates=bool(self.new_tokens),
        )

    def rows(self, case: Tokens, returned: list[Row]) -> list[tuple[str, Row]]:
        """From what the task returned for a case: its rows, each with its table's name."""
        hand_out(returned[0]["results"], case.variants)
        if self.new_tokens:
            for variant in case.variants:
                response = variant.result["response"]
                if response is None:
                    return [("", {"logits": float("nan")})]  # which makes the case a counted skip
                variant.result["response"] = self.engine.loaded.encoder.decode(response)
        case.variants = []
        return [
            (table, row)
            for table, experiment, variants in self.planned.pop(case)
            for row in self.rows_of(case, experiment, variants)
        ]

    def rows_of(self, case: Tokens, experiment: Experiment, variants: list[Variant]) -> list[Row]:
        assert self.make_rows is not None
        try:
            if not (rows := [*self.make_rows(case, experiment, variants)]):
                raise Skip("`rows` gave no row")
        except Skip as reason:
            return [{SKIPPED: (experiment.columns, str(reason))}]
        if taken := set().union(*rows) & {*TAKEN}:
            raise UserError(f"`rows` gives `{min(taken)}`, which every row gets anyway. Rename it.")
        return [experiment.columns | row | experiment.columns for row in rows]
