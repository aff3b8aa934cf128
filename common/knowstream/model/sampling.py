"""Choose the results of a batch that are to be compared with the slow way. Travels to the server.

A result has traits, which say how the fast way has made it: in a later row, with layers skipped,
in pieces, and so on. Each trait is compared once, in the first batch that has it. So are two
variants of each experiment.
"""

from __future__ import annotations

from typing import Any

from knowstream.model.passes import grouped
from knowstream.model.proof import TWO_VARIANTS, Mark, Proof, mark_of
from knowstream.model.sweep import BASELINE
from knowstream.model.trace_results import DONOR, WRITTEN, TraceResults, numbers_in
from knowstream.model.variant import Variant


class Result:
    """One of a variant's results. `named` has them all, and `name` is a window or DONOR."""

    def __init__(self, variant: Variant, name: Any, named: dict[Any, Any], traits: set) -> None:
        self.variant = variant
        self.name = name
        self.named = named
        self.traits = traits | traits_of_window(name, variant.windows)
        self.marks = {mark_of(variant.experiment, trait) for trait in self.traits}
        self.is_changed = name not in (BASELINE, DONOR)

    def effect(self) -> float:
        """How far its window moves the result. A change that does nothing can hide any mistake."""
        if not self.is_changed:
            return 0.0
        changed = numbers_in(self.named[self.name])
        unchanged = numbers_in(self.named.get(BASELINE))
        if changed.shape == unchanged.shape:
            changed = changed - unchanged
        return float(changed.nan_to_num().norm())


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


def sample(results: TraceResults, proof: Proof) -> list[tuple[Result, set[Mark]]]:
    """The results to compare, each with what it adds to `proof.compared` if it is right."""
    named = results.by_variant()
    every = [
        Result(variant, name, named[variant], traits)
        for (variant, name), traits in results.traits.items()
        if name != WRITTEN and not 0 < proof.too_long <= variant.length
    ]
    seen = set(proof.compared)
    chosen: dict[Result, set[Mark]] = {}

    def take_marks(result: Result) -> None:
        chosen.setdefault(result, set()).update(result.marks)
        seen.update(result.marks)

    for same in grouped(every, lambda result: result.variant.experiment):
        marks = [mark_of(same[0].variant.experiment, trait) for trait in TWO_VARIANTS]
        marks = [mark for mark in marks if mark not in seen]
        if not marks:
            continue
        for mark, result in zip(marks, telling_pair(same, seen), strict=False):
            chosen[result] = {mark}
            if result.effect() or not result.is_changed:
                take_marks(result)
    while new := [result for result in every if result.marks - seen]:
        effects = {result: result.effect() for result in new}
        take_marks(max(new, key=lambda r: (effects[r] > 0, len(r.marks - seen), effects[r])))
    return list(chosen.items())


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
