"""The passes of a remote job, none of which reads a key-value cache or passes one in.

The tokens before a variant's `start` stand in the same row as the variant, and are computed again
in each pass. So that there are few passes, a variant has several slots: branches that are each
changed in a window of their own. Travels to the server.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Collection
from typing import Any

from torch import Tensor

from knowstream.model.passes import Passes, grouped, same_layout
from knowstream.model.sweep import BASELINE, longest_first
from knowstream.model.trace_batch import Batch
from knowstream.model.trace_results import DONOR
from knowstream.model.tree import ROOM, Tree, in_trees
from knowstream.model.variant import Variant

# In NDIF's sandbox, every layer that a trace changes crosses a socket with all tokens of its pass.
# That takes about this share of the time in which the whole model computes them.
CROSSING = 0.5


def layers_changed(windows: Collection[range], slots: int) -> int:
    """Over all passes of a sweep with so many windows in each, the layers that the trace gets."""
    ordered = longest_first(windows)[1:]
    starts = range(0, len(ordered), slots)
    return sum(len(set().union(*ordered[first : first + slots])) for first in starts)


def slots_for(windows: tuple[range, ...], shared: int, traced: int, room: int) -> int:
    """How many windows go into one pass, for a case with so many shared and traced tokens. More
    slots make fewer passes, but longer ones."""
    count = len({*windows})

    def cost(slots: int) -> float:
        passes = 1 + math.ceil(count / slots)
        return (shared + slots * traced) * (passes + CROSSING * layers_changed(windows, slots))

    return min(range(1, max(min(count, room // traced), 1) + 1), key=cost)


class TreePasses(Passes):
    def __init__(self, *arguments: Any, **method: Any) -> None:
        Passes.__init__(self, *arguments, **method)  # super() fails on a server
        self.room = min(self.budget, max(ROOM, *(variant.length for variant in self.variants)))

    def in_tree(self, tree: Tree, by_strand: list[list[Variant]]) -> Batch:
        strands = zip(by_strand, tree.keys, strict=True)
        return Batch(self.model, tree, {v: (0, keys) for same, keys in strands for v in same})

    def read(self, variants: list[Variant]) -> None:
        """Gradients would add up in shared tokens. And under a mask, keys and values are copied
        for every head, and would cross the socket so. Those passes get whole rows instead, as
        do those with donors."""
        if self.gradients or any(variant.destinations or variant.donor for variant in variants):
            return Passes.read(self, variants)
        rows = self.rows_of(variants)
        strands = [(self.ids(same[0]), len(same[0].case.prompt) - 1) for same in rows]
        for some in in_trees(strands, self.room):
            tree = Tree(self.model, strands[some.start : some.stop])
            batch = self.in_tree(tree, rows[some.start : some.stop])
            self.results.add(batch.members, BASELINE, self.traced(batch), batch.traits)

    def sweep(self, variants: list[Variant]) -> None:
        by_case = [v for same in grouped(variants, lambda variant: variant.case) for v in same]
        for groups in same_layout(by_case):
            cases = grouped(groups[0], lambda variant: variant.case.key)
            traced = max(sum(v.length - v.start for v in same) for same in cases)
            windows = max((group[0].windows for group in groups), key=len)
            shared = max(variant.start for variant in groups[0])
            slots = slots_for(windows, shared, traced, self.room) if self.windows_together else 1
            strands = [(self.ids(variant), variant.start) for variant in groups[0]]
            for some in in_trees(strands, self.room, slots):
                self.sweep_tree([group[some.start : some.stop] for group in groups], slots)

    def in_slots(self, groups: list[list[Variant]], slots: int) -> list[Batch]:
        """A batch for each group, over one tree. Each variant stands there `slots` times over."""
        tree = Tree(self.model, [(self.ids(v), v.start) for v in groups[0] for _ in range(slots)])
        copies = ([[copy.copy(v)] for v in group for _ in range(slots)] for group in groups)
        return [self.in_tree(tree, each) for each in copies]

    def sweep_tree(self, groups: list[list[Variant]], slots: int) -> None:
        donated: dict[Any, Tensor] = {}
        if groups[0][0].donor:
            donors = self.in_slots([[v.in_donor() for v in group] for group in groups], slots)
            for group, batch in zip(groups, donors, strict=True):
                at = batch.positions
                states = self.record(batch, group[0].components, lambda out, at=at: out[at])
                self.results.add(group, DONOR, self.traced(batch)[::slots], batch.traits[::slots])
                donated |= states
        for group, batch in zip(groups, self.in_slots(groups, slots), strict=True):
            batch.donated_states = donated
            self.change_slots(group, batch, slots)

    def change_slots(self, variants: list[Variant], batch: Batch, slots: int) -> None:
        """One pass that changes nothing, and then one for every `slots` windows."""
        batch.change_in([BASELINE] * len(batch.members))
        if self.needs_baseline(variants):
            unchanged = self.traced(batch)
            self.results.add(variants, BASELINE, unchanged[::slots], batch.traits[::slots])
        windows = longest_first(variants[0].windows)[1:]
        for first in range(0, len(windows), slots):
            some = windows[first : first + slots]
            batch.change_in((some + [BASELINE] * slots)[:slots] * len(variants))
            values = self.traced(batch)
            for slot, window in enumerate(some):
                result = values[slot::slots]
                if slot and isinstance(result, Tensor) and result.is_floating_point():
                    # Slots round differently, so each one's change is taken from its own baseline.
                    result = unchanged[::slots] + (result - unchanged[slot::slots])
                has = {
                    "beside a window that starts earlier": any(
                        w.start < window.start for w in some
                    ),
                    "beside a window that ends later": any(w.stop > window.stop for w in some),
                }
                beside = {trait for trait in has if has[trait]}
                traits = [of_variant | beside for of_variant in batch.traits[slot::slots]]
                self.results.add(variants, window, result, traits)
