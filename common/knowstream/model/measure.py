"""A job's work on one batch of a script's cases. Travels to the server."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from knowstream.model.comparison import compare
from knowstream.model.jitter import with_jitter
from knowstream.model.passes import Passes, grouped
from knowstream.model.proof import Proof
from knowstream.model.slow_passes import SlowPasses
from knowstream.model.sweep import BASELINE
from knowstream.model.tokens import Tokens
from knowstream.model.trace_results import DONOR, TraceResults, plain
from knowstream.model.traced import Model
from knowstream.model.tree_passes import TreePasses
from knowstream.model.variant import Variant


def run(
    model: Model,
    cases: list[Tokens],
    proof: Proof | None = None,
    alone: bool = False,
    **method: Any,
) -> TraceResults:
    """The fast way's results, of which those are compared that the `proof` does not cover yet.
    With `alone`, the slow way's."""
    variants = [variant for case in cases for variant in case.variants]
    if alone:
        results = TraceResults()
        for variant in variants:
            results.entries += SlowPasses(model, variant, **method).run().entries
        return results
    kind = Passes if model.caches else TreePasses
    passes = kind(model, variants, **method)
    passes.run()
    if any(variant.windows for variant in variants):
        passes.results.fetched()  # all at once, since the sample depends on their effects
    if proof:
        compare(passes, proof, method)
    return passes.results


def measure(model: Model, cases: list[Tokens], cells: Any, **method: Any) -> list[dict[str, Any]]:
    """The results of each case's variants. Those of a second measurement come last in each."""
    results = run(model, cases, **method).fetched().by_variant()
    measured = {variant: packed(variant, named) for variant, named in results.items()}
    if twice := [case for case in cases if case.is_measured_twice]:
        method.pop("proof", None)
        again = with_jitter(model, partial(run, model, twice, **method))
        for variant, named in again.fetched().by_variant().items():
            measured[variant].append(packed(variant, named))
    return [{"case": case.key, "results": [measured[v] for v in case.variants]} for case in cases]


def packed(variant: Variant, results: dict[Any, Any]) -> list[Any]:
    changed = [results[window] for window in variant.windows]
    return plain([results.get(BASELINE), changed, results.get(DONOR)])


def measure_sums(
    model: Model, cases: list[Tokens], cells: list[dict[str, Any]], summed: str, **method: Any
) -> list[dict[str, Any]]:
    """The same for results that are added up over the cases. `tokens` counts their positions, or
    the cases if they name none; `bad` lists those whose result is not finite."""
    results = run(model, cases, **method).by_variant()
    each = torch.stack([total_of([results[v] for v in c.variants], BASELINE) for c in cases])
    finite = each.isfinite().reshape(len(cases), -1).all(1)
    total = torch.where(finite[:, None], each.reshape(len(cases), -1), 0).float().sum(0)
    total, finite = torch.cat([total, finite]).cpu().double().split([len(total), len(cases)])
    good = [case for case, is_finite in zip(cases, finite, strict=True) if is_finite]
    tokens = sum(sum(len(v.positions) for v in case.variants) or 1 for case in good)
    bad = [case.key for case in cases if case not in good]
    return [{**cells[0], "bad": bad, "tokens": tokens, summed: total.view(each.shape[1:])}]


def add_up(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One row per `tally`, so that a job returns the same few bytes however many cases it had."""
    return [
        {name: same[0][name] if name == "tally" else total_of(same, name) for name in same[0]}
        for same in grouped(rows, lambda row: row["tally"])
    ]


def total_of(rows: list[dict[Any, Any]], name: Any) -> Any:
    return sum((row[name] for row in rows[1:]), rows[0][name])
