"""Choose the results of a batch that are to be compared with the slow way. Travels to the server.

A result has traits, which say how the fast way has made it: in a later row, with layers skipped,
in pieces, and so on. Each trait is compared once, in the first batch that has it. So are two
variants of each experiment. A change that does nothing can hide any mistake, so what was compared
on one is compared again as soon as a change has an effect.
"""

from __future__ import annotations

from typing import Any

from knowstream.model.passes import grouped
from knowstream.model.proof import NO_EFFECT, TWO_VARIANTS, Mark, Proof, mark_of
from knowstream.model.sweep import BASELINE
from knowstream.model.trace_results import DONOR, WRITTEN, TraceResults, numbers_in
from knowstream.model.variant import Variant

# A change that is near the rounding can vanish in one way and not in the other, but not in so many
# results. A small batch can do with fewer, if they are half of its results.
MISSES, FEWEST_MISSES = 6, 3


class Result:
    """One of a variant's results. `named` has them all, and `name` is a window or DONOR."""

    def __init__(self, variant: Variant, name: Any, named: dict[Any, Any], traits: set) -> None:
        self.variant = variant
        self.name = name
        self.named = named
        self.traits = traits | traits_of_window(name, variant.windows)
        self.traits.add(f"in a prompt of the form `{variant.case.form}`")
        self.marks = {mark_of(variant.experiment, trait) for trait in self.traits}
        self.is_changed = name not in (BASELINE, DONOR)
        self.size: float | None = None

    def effect(self) -> float:
        """How far its window moves the result."""
        if self.size is None and self.is_changed:
            changed = numbers_in(self.named[self.name])
            unchanged = numbers_in(self.named.get(BASELINE))
            if changed.shape == unchanged.shape:
                changed = changed - unchanged
            self.size = float(changed.nan_to_num().norm())
        return self.size or 0.0

    def new_marks(self, seen: set[Mark]) -> set[Mark]:
        """What a comparison of this result would add."""
        new = self.marks - seen
        if new and self.is_changed and not self.effect():
            new = {(experiment, trait + NO_EFFECT) for experiment, trait in new} - seen
        return new


def traits_of_window(name: Any, windows: tuple[range, ...]) -> set[str]:
    if name == DONOR:
        return {"in the donor"}
    if name == BASELINE:
        return {"with no layer changed"}
    has = {
        "with several layers changed": len(name) > 1,
        "with lower layers skipped": name.start > 0,
        "within a longer window from layer 0": name.start == 0
        and any(other.start == 0 and other.stop > name.stop for other in windows),
    }
    return {trait for trait in has if has[trait]}


def each_result(results: TraceResults) -> list[Result]:
    named = results.by_variant()
    return [
        Result(variant, name, named[variant], traits)
        for (variant, name), traits in results.traits.items()
        if name != WRITTEN
    ]


def sample(every: list[Result], proof: Proof) -> dict[Result, set[Mark]]:
    """The results to compare, each with what it adds to `proof.compared` if it is right."""
    seen = set(proof.compared)
    chosen: dict[Result, set[Mark]] = {}

    def choose(result: Result) -> None:
        chosen[result] = result.new_marks(seen)
        seen.update(chosen[result])

    for same in grouped(every, lambda result: result.variant.experiment):
        marks = [mark_of(same[0].variant.experiment, trait) for trait in TWO_VARIANTS]
        marks = [mark for mark in marks if mark not in seen]
        for mark, result in zip(marks, telling_pair(same, seen) if marks else [], strict=False):
            result.marks.add(mark)
            if result.new_marks(seen):
                choose(result)

    def worth(result: Result) -> tuple:
        first_layer = result.name.start if result.is_changed else 0
        return result.effect() > 0, len(result.new_marks(seen)), result.effect(), -first_layer

    while every := [result for result in every if result.new_marks(seen)]:
        choose(max(every, key=worth))
    return chosen


def telling_pair(results: list[Result], seen: set[Mark]) -> list[Result]:
    """Of one experiment, the result with the largest effect. Then, in the same window, another
    variant with a small effect, which the change may have missed."""
    changed = [result for result in results if result.is_changed]
    results = changed or [result for result in results if result.name == BASELINE]

    def strength(result: Result) -> tuple:
        return result.effect(), -result.name.start, len(result.marks - seen), len(result.marks)

    strongest = max(results, key=strength)

    def contrast(result: Result) -> tuple:
        unseen = result.marks - seen - strongest.marks
        return len(unseen), -result.effect(), len(result.marks ^ strongest.marks)

    others = [result for result in results if result.variant is not strongest.variant]
    others = [result for result in others if result.name == strongest.name] or others
    return [strongest, max(others, key=contrast)] if others else [strongest]


def untouched(results: list[Result]) -> list[Result]:
    """Of one experiment, a few results that are exactly the unchanged ones although something was
    to be changed. They are from the windows in which other variants have the largest effects."""
    changed = [result for result in results if result.is_changed and BASELINE in result.named]
    strengths = {
        same[0].name: max(result.effect() for result in same)
        for same in grouped(changed, lambda result: result.name)
    }
    if any(strengths.values()):  # Some windows, such as the last layer, can have no effect at all.
        changed = [result for result in changed if strengths[result.name]]
    without_effect = [
        result
        for result in changed
        if not result.effect() and (result.variant.edge_count or not result.variant.destinations)
    ]
    if len(without_effect) < min(MISSES, max(FEWEST_MISSES, len(changed) / 2)):
        return []
    without_effect.sort(key=lambda result: (-strengths[result.name], result.name.start))
    return without_effect[:MISSES]
