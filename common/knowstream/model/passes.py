"""Turn a script's variants into as few passes as possible. Travels to the server.

The tokens before a variant's `start` are read once for its case, into a key-value cache.
tree_passes.py does without one. What is left runs in one of two layouts. Variants with windows are
branches of a `Fork`, which is traced once for each window. Variants without windows only read, so
those with the same tokens share a row. slow_passes.py says what the results have to be.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any

from torch import Tensor

from knowstream.model.backward import Backward
from knowstream.model.fork import Branch, Fork, branch, in_rows, within
from knowstream.model.generate import Prompts
from knowstream.model.mistakes import Mistake, Unproven
from knowstream.model.past import Continuation, NoPast, Past
from knowstream.model.sweep import BASELINE, Sweep, longest_first
from knowstream.model.tokens import Tokens
from knowstream.model.trace_batch import Batch, Place
from knowstream.model.trace_results import DONOR, WRITTEN, TraceResults
from knowstream.model.traced import COMPONENTS, PIECE, Model, alike_in_length
from knowstream.model.variant import Variant
from knowstream.model.variant_views import VariantView, refuse_partial_reads


def grouped(items: Iterable[Any], name_of: Callable[[Any], Any]) -> list[list[Any]]:
    groups: dict[Any, list[Any]] = {}
    for item in items:
        groups.setdefault(name_of(item), []).append(item)
    return [*groups.values()]


def same_layout(variants: list[Variant]) -> list[list[list[Variant]]]:
    """Variants by their windows and component; and those groups by where their tokens lie."""

    def layout(group: list[Variant]) -> tuple:
        return tuple(
            (v.case, v.start, v.donor, *map(tuple, (v.answer, v.positions, v.donor_positions)))
            for v in group
        )

    return grouped(grouped(variants, lambda v: (v.windows, v.component)), layout)


def one_each(values: Any, variants: list[Variant]) -> Any:
    is_listed = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
    if is_listed and len(values) == len(variants):
        return values
    if is_listed and len(variants) > 1:
        raise Unproven(f"The trace returns {len(values)} results for {len(variants)} variants.")
    raise Mistake(
        "The trace has to return a tensor or a list with one result for each variant. "
        "`batch.total` adds values for positions up by variant, and `edges.total` those for edges."
    )


class Passes:
    """docs/api.md explains the arguments after `trace`, under `step.measure`."""

    prompts_class = Prompts

    def __init__(
        self,
        model: Model,
        variants: list[Variant],
        trace: Callable[[Model, Any], Any],
        additive: bool = False,
        gradients: bool = False,
        new_tokens: int = 0,
        first_order: bool = False,
        windows_together: bool = True,
        unchanged: bool = True,
    ) -> None:
        self.model, self.trace, self.new_tokens = model, trace, new_tokens
        self.additive, self.gradients, self.first_order = additive, gradients, first_order
        self.windows_together = windows_together
        self.variants, self.unchanged = variants, unchanged
        self.results = TraceResults()
        self.budget = model.batch_tokens or PIECE
        self.prompts: dict[Tokens, list[int]] = {}  # with their corruptions: see `with_corruptions`

    def run(self) -> TraceResults:
        # Pieces of a prompt need each other's keys and values, and a donor is not read in pieces.
        has_donors = any(variant.donor for variant in self.variants)
        self.additive = self.additive and self.model.caches and not has_donors
        if self.new_tokens:
            if any(variant.case.corruption for variant in self.variants):
                raise Mistake("A corrupted case can be scored, but it cannot generate.")
            for same in grouped(self.variants, lambda variant: variant.experiment):
                prompts = self.prompts_class(self.model, same, self.new_tokens)
                values = one_each(self.call_trace(prompts), same)
                self.results.add(same, BASELINE, values, prompts.traits())
                self.results.add(same, WRITTEN, prompts.choices)
            return self.results
        if self.gradients and any(variant.windows for variant in self.variants):
            raise Mistake("With gradients=True, give the variants no `windows`.")
        of_residual = (w for v in self.variants if v.component == "residual" for w in v.windows)
        if self.first_order and any(len(window) > 1 for window in of_residual):
            raise Mistake("With first_order=True, a window of the residual has one layer.")
        inputs = [case for v in self.variants for case in (v.case, v.donor) if case]
        self.prompts = self.prompts or self.model.with_corruptions([*dict.fromkeys(inputs)])
        # A batch has one component. `sweep` splits variants with windows by theirs.
        for same in grouped(self.variants, lambda v: (bool(v.windows) or v.component, not v.donor)):
            for some in self.within_budget(same):
                if self.first_order:
                    self.estimate(some)
                elif some[0].windows:
                    self.sweep(some)
                else:
                    self.read(some)
        return self.results

    def within_budget(self, variants: list[Variant]) -> Iterator[list[Variant]]:
        """A case can have many corrupted copies, and each holds its keys and values."""
        copies = grouped(variants, lambda variant: variant.case)
        fitting = max(self.budget // max(variant.length for variant in variants), 1)
        step = fitting if any(variant.case.corruption for variant in variants) else len(copies)
        for first in range(0, len(copies), step):
            yield [variant for same in copies[first : first + step] for variant in same]

    def ids(self, variant: Variant) -> list[int]:
        return self.prompts[variant.case] + variant.answer[:-1]

    def past(self, variants: list[Variant], choose: Callable) -> tuple[Past, dict[Tokens, int]]:
        """The keys and values of each case, up to the first (`min`) or last (`max`) start of its
        variants. Also returns each case's row in them."""
        if not self.model.caches:
            return NoPast(1), {variant.case: 0 for variant in variants}
        by_case = grouped(variants, lambda variant: variant.case)
        stops = [choose(variant.start for variant in same) for same in by_case]
        if self.additive:  # rows are padded to the longest, so they may as well start earlier
            longest = max(variant.length - variant.start for variant in variants)
            for index, (first, *_) in enumerate(by_case):
                shared = len(first.case.prompt) - first.case.unshared_length()
                stops[index] = min(stops[index], max(first.length - longest, shared))
        sequences = [self.ids(same[0])[:stop] for same, stop in zip(by_case, stops, strict=True)]
        # Copies of a case are alike up to their first corrupted token, whose id is negative.
        openings = [tuple(takewhile(lambda token: token >= 0, ids)) for ids in sequences]
        distinct = {opening: row for row, opening in enumerate(dict.fromkeys(openings))}
        past = self.model.read([*map(list, distinct)]).rows([distinct[o] for o in openings])
        rows = {same[0].case: row for row, same in enumerate(by_case)}
        return self.model.extend_by_pieces(past, sequences), rows

    def call_trace(self, batch: Any) -> Any:
        batch.variants = views = [VariantView(variant) for variant in batch.members]
        values = self.trace(self.model, batch)
        refuse_partial_reads(views)
        return values

    def traced(self, batch: Batch) -> Any:
        batch.walked = False
        values = self.call_trace(batch)
        if not batch.walked:
            raise Mistake(
                "The trace has to run the loop `for layer in batch.layers:` to its end, inside "
                "`with model.trace(batch):`."
            )
        return one_each(values, batch.members)

    def rows_of(self, variants: list[Variant]) -> list[list[Variant]]:
        """Group the variants that can share a row. A row has only one gradient, so with gradients
        their whole answers must agree."""
        extra = None if self.gradients or self.first_order else -1
        return grouped(variants, lambda v: (v.case, v.donor, *v.answer[:extra]))

    def in_rows(self, tokens: Continuation, rows: list[list[Variant]]) -> Batch:
        places: dict[Variant, Place] = {}
        for row, same in enumerate(rows):
            first = tokens.past.width - tokens.past.lengths[row]
            keys = range(first, tokens.past.width + tokens.lengths[row])
            places |= dict.fromkeys(same, (row, keys))
        return Batch(self.model, tokens, places)

    def read(self, variants: list[Variant]) -> None:
        """Variants without windows. If results add up, long prompts are traced piece by piece."""
        (whole, row_of), rows = self.past(variants, min), self.rows_of(variants)
        for some in self.read_together(rows, whole, row_of):
            past = whole.rows([row_of[same[0].case] for same in some])
            sequences = [self.ids(same[0]) for same in some]
            pieces: Iterable[Continuation] = [past.then(sequences)]
            donated = self.read_donors(some) if some[0][0].donor else {}
            backward = None
            if self.gradients:
                scored = [same[0].answer for same in some] if self.additive else sequences
                pieces = backward = Backward(self.model, past, sequences, max(1, *map(len, scored)))
            elif self.additive:
                pieces = self.model.pieces(past, sequences)
            for piece in pieces:
                batch = self.in_rows(piece, some)
                batch.backward, batch.donated_states = backward, donated
                if piece.followed or (backward and not backward.at_end):
                    batch.answers = None  # only the last piece holds them
                self.results.add(batch.members, BASELINE, self.traced(batch), batch.traits)

    def in_one_pass(self, rows: list[list[Variant]]) -> Batch:
        past, row_of = self.past([variant for row in rows for variant in row], min)
        past = past.rows([row_of[row[0].case] for row in rows])
        return self.in_rows(past.then([self.ids(row[0]) for row in rows]), rows)

    def read_donors(self, rows: list[list[Variant]]) -> dict[Any, Tensor]:
        """The states of these variants' donors, by component and layer."""
        batch = self.in_one_pass([[variant.in_donor() for variant in row] for row in rows])
        states = self.record(batch, rows[0][0].components, lambda output: output[batch.positions])
        with self.model.trace(batch):
            list(batch.layers)
        return states

    def read_together(
        self, rows: list[list[Variant]], past: Past, row_of: dict[Tokens, int]
    ) -> Iterator[list[list[Variant]]]:
        """The rows by pass. Those in pieces are alike in length, and their keys fit the budget."""
        longest = max(same[0].length for same in rows)
        if not self.additive or longest <= self.model.piece:
            yield rows
            return
        left = [self.ids(same[0])[past.lengths[row_of[same[0].case]] :] for same in rows]
        fitting = max(self.budget // longest, 1)
        for alike in alike_in_length(left, self.model.padding_per_pass):
            for first in range(0, len(alike), fitting):
                yield [rows[row] for row in alike[first : first + fitting]]

    def record(
        self, batch: Batch, components: Container, keep: Callable, layers: Container | None = None
    ) -> dict[Any, Tensor]:
        """Make the next pass change nothing. The dict is filled with what `keep` takes of each
        component's output, in each layer or in these `layers`."""
        states: dict[Any, Tensor] = {}

        def after_layer(layer: int) -> None:
            if layers is not None and layer not in layers:
                return
            for name in (name for name in COMPONENTS if name in components):
                states[name, layer] = keep(self.model.output(name, layer))

        batch.window, batch.after_layer = BASELINE, after_layer
        return states

    def sweep(self, variants: list[Variant]) -> None:
        """Variants with windows. Those that differ only in their component share a layout."""
        donors = {v: v.in_donor() for v in variants if v.donor}
        pasts = [self.past(some, max) for some in (variants, [*donors.values()]) if some]

        def as_branch(variant: Variant, side: int, index: int) -> Branch:
            past, row_of = pasts[side]
            return branch(past, row_of[variant.case], self.ids(variant), variant.start, index)

        for groups in same_layout(variants):
            branches = [as_branch(variant, 0, index) for index, variant in enumerate(groups[0])]
            for rows in within(in_rows(branches), self.budget):
                taken = [[group[part.about] for row in rows for part in row] for group in groups]
                donated: dict[Any, Tensor] = {}
                if donors:
                    # Donors lie as their variants do, so that equal tokens round alike.
                    alike = [[as_branch(donors[groups[0][b.about]], 1, 0) for b in r] for r in rows]
                    if any(part.row != row[0].row for row in alike for part in row):
                        alike = in_rows([part for row in alike for part in row])
                    donated = self.donate(Fork(self.model, pasts[1][0], alike), taken, donors)
                self.change(Fork(self.model, pasts[0][0], rows), taken, donated)

    def needs_baseline(self, variants: list[Variant]) -> bool:
        """Whether a pass that changes nothing is asked for, or other passes build on it."""
        windows = variants[0].windows
        return self.unchanged or len(windows) > 1 or not windows[0] or windows[0].start > 0

    def in_fork(self, fork: Fork, variants: list[Variant]) -> Batch:
        places = zip((row for row, _ in fork.ends), fork.keys, strict=True)
        return Batch(self.model, fork, dict(zip(variants, places, strict=True)))

    def donate(
        self, fork: Fork, groups: list[list[Variant]], donors: dict[Variant, Variant]
    ) -> dict[Any, Tensor]:
        """Run the donors, and return their states by component and layer."""
        sweep = Sweep(self.model)
        components = {name for group in groups for name in group[0].components}
        donated: dict[Any, Tensor] = {}
        for group in groups:
            batch = self.in_fork(fork, [donors[variant] for variant in group])
            states = self.record(batch, components, lambda output, at=batch.positions: output[at])
            batch.walk = lambda: sweep.layers(BASELINE)
            self.results.add(group, DONOR, self.traced(batch), batch.traits)
            donated |= states
        return donated

    def change(self, fork: Fork, groups: list[list[Variant]], donated: dict[Any, Tensor]) -> None:
        sweep = Sweep(self.model)
        for index, group in enumerate(groups):
            batch = self.in_fork(fork, group)
            batch.donated_states = donated
            for batch.window in longest_first(group[0].windows)[not self.needs_baseline(group) :]:
                batch.walk = partial(sweep.layers, batch.window, index)
                self.results.add(group, batch.window, self.traced(batch), batch.traits)

    def estimate(self, variants: list[Variant]) -> None:
        """What patching each window would give, to first order: the unchanged result, plus the
        sum over its layers of (donor's state - own state) . gradient."""
        rows, sides = self.rows_of(variants), []
        order, components = [v for row in rows for v in row], {v.component for v in variants}
        for some in ([[variant.in_donor() for variant in row] for row in rows], rows):
            batch = self.in_one_pass(some)
            states = self.record(batch, components, lambda output: output)
            if some is rows:
                past, sequences = batch.tokens.past, [self.ids(row[0]) for row in some]
                batch.backward = Backward(self.model, past, sequences, len(sequences[0]))
                batch.patched_states = states
            values = self.traced(batch)
            self.results.add(order, BASELINE if some is rows else DONOR, values, batch.traits)
            sides.append([state.detach()[batch.positions].float() for state in states.values()])
        if not (gradients := batch.slopes):
            raise Mistake("With first_order=True, end the trace with batch.estimate(result).")
        terms = zip(*sides, (g[batch.positions].float() for g in gradients), strict=True)
        changes = self.model.stack([((theirs - ours) * g).sum(-1) for theirs, ours, g in terms], 1)
        table = self.model.stack([values.detach(), *batch.total(changes).T], 1).tolist()
        for variant, traits, (unchanged, *sums) in zip(order, batch.traits, table, strict=True):
            change = dict(zip(states, sums, strict=True))
            for window in {*variant.windows} - {BASELINE}:
                added = sum(change[variant.component, layer] for layer in window)
                self.results.add([variant], window, [unchanged + added], [traits])
