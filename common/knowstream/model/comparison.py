"""Compare a batch's results from the fast way with the slow way's. Travels to the server.

Two right results still differ by rounding. To learn by how much, the slow way runs again with a
tiny jitter on the embeddings, after which every later number is rounded anew.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from knowstream.model.memory import is_out_of_memory
from knowstream.model.mistakes import Unproven
from knowstream.model.passes import Passes
from knowstream.model.proof import DIFFERS, Mark, Proof
from knowstream.model.sampling import Result, sample
from knowstream.model.slow_passes import SlowPasses
from knowstream.model.trace_results import DONOR, WRITTEN, numbers_in

EQUAL = 5e-5  # a relative gap that is accepted without a look at the rounding
# A gap is accepted once it is at most so many times that of one jittered run, within so many runs.
TIMES_THE_ROUNDING = 4
JITTERED_RUNS = 10


def compare(fast: Passes, proof: Proof, method: dict[str, Any]) -> None:
    """Add what agrees to the proof, or raise `Unproven`."""
    compared: set[Mark] = set()
    roundings: dict[str, list[Tensor]] = {}
    for result, marks in sample(fast.results, proof):
        if 0 < proof.too_long <= result.variant.length:
            continue
        try:
            rounding = compare_one(fast, result, method)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            proof.too_long = result.variant.length
            continue
        compared |= marks
        if rounding is not None and fast.model.precision != "float32":
            roundings.setdefault(result.variant.experiment, []).append(rounding)
    proof.compared |= compared
    for experiment, moves in roundings.items():
        proof.rounding.setdefault(experiment, root_mean_square(torch.cat(moves)))


def compare_one(fast: Passes, result: Result, method: dict[str, Any]) -> Tensor | None:
    """Returns how far one jittered run has moved each number, if there was such a run."""
    model = fast.model

    def slowly(jitter: int | None) -> dict[Any, Any]:
        model.jitter = jitter
        try:
            passes = SlowPasses(model, result.variant, result.name, **method)
            passes.prompts = fast.prompts  # so that a corruption is not drawn anew
            return passes.run().by_variant()[result.variant]
        finally:
            model.jitter = None

    expected = slowly(None)
    ours, theirs = side_by_side(result.named, expected, result.name)
    gap = relative_gap(ours, theirs)
    if gap <= EQUAL and model.precision == "float32":
        return None
    rounding = None
    for seed in range(JITTERED_RUNS if ours.shape == theirs.shape else 0):
        jittered, unjittered = side_by_side(slowly(seed), expected, result.name)
        if jittered.shape != unjittered.shape:
            continue
        if rounding is None:
            rounding = jittered - unjittered
        if gap <= max(TIMES_THE_ROUNDING * relative_gap(jittered, unjittered), EQUAL):
            return rounding
    raise Unproven(f"{DIFFERS} than a variant gives alone: {difference(ours, theirs, result)}.")


def side_by_side(ours: dict[Any, Any], theirs: dict[Any, Any], name: Any) -> tuple[Tensor, Tensor]:
    """The numbers to compare, from all results of one variant in two runs.

    Rounding can tip a near tie, and a response then goes its own way. So responses are compared by
    the scores of their tokens, up to the first token that differs.
    """
    first, second = numbers_in(ours[name]), numbers_in(theirs[name])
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
    """Each difference over the number's size. A typical size is added to that, since a number near
    zero can be the difference of two large ones."""
    sizes = torch.maximum(ours.abs(), theirs.abs())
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
    where = [" ".join(result.variant.case.key).strip()]
    if result.name == DONOR:
        where.append("in its donor")
    elif result.is_changed:
        where.append(f"with the window {result.name}")
    where += sorted(result.traits & {"in pieces", "beside other windows"})
    return f"{numbers}, for the case {', '.join(where)}"
