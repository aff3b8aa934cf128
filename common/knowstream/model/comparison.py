"""Compare a batch's results from the fast way with the slow way's. Travels to the server.

Two right results still differ by rounding. To learn by how much, the slow way runs again with a
jitter.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from knowstream.model.jitter import with_jitter
from knowstream.model.memory import is_out_of_memory
from knowstream.model.mistakes import Unproven
from knowstream.model.passes import Passes, grouped
from knowstream.model.proof import DIFFERS, Mark, Proof
from knowstream.model.sampling import Result, each_result, sample, untouched
from knowstream.model.slow_passes import SlowPasses
from knowstream.model.sweep import BASELINE
from knowstream.model.trace_results import DONOR, WRITTEN, numbers_in
from knowstream.model.variant import Variant

EQUAL = 5e-5  # a relative gap that is accepted without a look at the rounding
# A gap is accepted once it is at most so many times that of one jittered run, within so many runs.
TIMES_THE_ROUNDING = 4
JITTERED_RUNS = 10


def compare(fast: Passes, proof: Proof, method: dict[str, Any]) -> None:
    """Add what agrees to the proof, or raise `Unproven`."""
    every = [result for result in each_result(fast.results) if proof.fits(result.variant.length)]
    chosen = sample(every, proof)
    compared: set[Mark] = set()
    for same in grouped(chosen, lambda result: result.variant.experiment):
        experiment = same[0].variant.experiment
        slow = SlowWay(fast, method)
        try:
            for result in same:
                if proof.fits(result.variant.length):
                    slow.compare(result)
                    compared |= chosen[result]
            if fast.model.precision != "float32" and slow.length:
                of_experiment = [r for r in every if r.variant.experiment == experiment]
                slow.refuse_missed_changes(untouched(of_experiment))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            proof.too_long = slow.length
    proof.compared |= compared


class SlowWay:
    """It runs single results of a batch again."""

    def __init__(self, fast: Passes, method: dict[str, Any]) -> None:
        self.fast = fast
        self.method = method
        self.length = 0  # of the latest prompt

    def run(self, variant: Variant, name: Any, jitter: int | None = None) -> dict[Any, Any]:
        self.length = variant.length
        model = self.fast.model
        passes = SlowPasses(model, variant, name, **self.method)
        passes.prompts = self.fast.prompts  # so that a corruption is not drawn anew
        results = passes.run() if jitter is None else with_jitter(model, passes.run, jitter)
        return results.by_variant()[variant]

    def compare(self, result: Result) -> None:
        variant, name = result.variant, result.name
        expected = self.run(variant, name)
        ours, theirs = side_by_side(result.named, expected, name)
        gap = relative_gap(ours, theirs)
        is_exact = self.fast.model.precision == "float32"
        if gap <= EQUAL:
            return
        # A GPU adds gradients up in any order, so in 16 bits those differ from run to run.
        if is_exact or not (self.fast.gradients or self.fast.first_order):
            again = side_by_side(self.run(variant, name), expected, name)
            if relative_gap(*again) > EQUAL:
                raise Unproven("The trace gives other numbers each time, so it cannot be checked.")
        for seed in range(JITTERED_RUNS if ours.shape == theirs.shape else 0):
            jittered, unjittered = side_by_side(self.run(variant, name, seed), expected, name)
            if jittered.shape != unjittered.shape:
                continue
            if gap <= TIMES_THE_ROUNDING * relative_gap(jittered, unjittered):
                return
        raise Unproven(f"{DIFFERS} than a variant gives alone: {difference(ours, theirs, result)}.")

    def refuse_missed_changes(self, results: list[Result]) -> None:
        """In 16 bits, a change that misses its variant can be off by less than the rounding. But it
        leaves the result as it was to the last bit, and the slow way's change does not."""
        if not results:
            return
        for result in results:
            changed, unchanged = (
                numbers_in(self.run(result.variant, name)[name]) for name in (result.name, BASELINE)
            )
            if changed.equal(unchanged):
                return
        where = place(results[0])
        raise Unproven(f"{DIFFERS} than a variant gives alone: its change has no effect, {where}.")


def side_by_side(ours: dict[Any, Any], theirs: dict[Any, Any], name: Any) -> tuple[Tensor, Tensor]:
    """The numbers to compare, from all results of one variant in two runs.

    Rounding can tip a near tie, and a response then goes its own way. So responses are compared by
    the scores of their tokens, up to the first token that differs.
    """
    values = [ours[name], theirs[name]]
    if WRITTEN in theirs and all(isinstance(value, dict) for value in values):
        values = [value | {"response": None} for value in values]
    first, second = map(numbers_in, values)
    if not first[len(second) :].any():  # In a batch, zeros fill a result up to the longest one.
        first = first[: len(second)]
    scores = []
    written = zip(ours.get(WRITTEN, []), theirs.get(WRITTEN, []), strict=False)
    for (our_token, our_score), (their_token, their_score) in written:
        scores.append([our_score, their_score])
        if our_token != their_token:
            break
    our_scores, their_scores = torch.tensor(scores, dtype=torch.float64).view(-1, 2).T
    # A number that is not finite is equal to any other such number.
    huge = {"nan": 1e30, "posinf": 1e30, "neginf": 1e30}
    first = torch.cat([first, our_scores]).nan_to_num(**huge)
    second = torch.cat([second, their_scores]).nan_to_num(**huge)
    return first, second


def relative_gaps(ours: Tensor, theirs: Tensor) -> Tensor:
    """Each difference over the size of `theirs`. A typical size is added to that, since a number
    near zero can be the difference of two large ones."""
    sizes = theirs.abs()
    typical = sizes[sizes > 0].median() if sizes.any() else 1
    return (ours - theirs).abs() / (sizes + typical)


def relative_gap(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return float("inf")
    return root_mean_square(relative_gaps(ours, theirs))


def root_mean_square(numbers: Tensor) -> float:
    return float(numbers.square().mean().sqrt()) if len(numbers) else 0.0


def difference(ours: Tensor, theirs: Tensor, result: Result) -> str:
    """In words, the worst of the differences and where it is."""
    if ours.shape == theirs.shape:
        worst = relative_gaps(ours, theirs).argmax()
        numbers = f"{ours[worst]:.6g} in place of {theirs[worst]:.6g}"
    else:
        numbers = f"{len(ours)} numbers in place of {len(theirs)}"
    return f"{numbers}, {place(result)}"


def place(result: Result) -> str:
    words = [" ".join(result.variant.case.key).strip()]
    if result.name == DONOR:
        words.append("in its donor")
    elif result.is_changed:
        words.append(f"with the window {result.name}")
    if "in pieces" in result.traits:
        words.append("in pieces")
    if any(trait.startswith("beside a window") for trait in result.traits):
        words.append("beside other windows")
    return f"for the case {', '.join(words)}"
