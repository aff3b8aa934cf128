"""A job's work on one batch of a script's cases. Travels to the server."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from knowstream.model.passes import Passes, grouped
from knowstream.model.sweep import BASELINE
from knowstream.model.tokens import Tokens
from knowstream.model.trace_results import TraceResults
from knowstream.model.traced import Model
from knowstream.model.tree_passes import TreePasses
from knowstream.model.variant import Variant

TOGETHER = (
    "A variant's result changes with the other variants in its batch. Find its tokens through "
    "batch.positions, and give `windows` to a variant that changes anything. Or give step.measure "
    "the argument alone=True, which traces one variant at a time."
)


def run(model: Model, cases: list[Tokens], alone: bool = False, **method: Any) -> TraceResults:
    """With `alone`, no two variants or windows share a pass."""
    variants = [variant for case in cases for variant in case.variants]
    kind = Passes if model.caches else TreePasses

    def apart(some: list[Variant]) -> TraceResults:
        results = TraceResults()
        plainly: dict[str, Any] = method | {"edited": True, "windows_together": False}
        for variant in some:
            results.entries += kind(model, [variant], **plainly).run().entries
        return results

    if alone:
        return apart(variants)
    passes = kind(model, variants, **method)
    results = passes.run()
    if passes.losses_differ:
        raise RuntimeError(TOGETHER)
    # An edited trace is tried once on a variant alone. In 16 bits, rounding would hide a fault.
    tried = id(passes.trace) in model.tried_alone or len(variants) < 2
    if passes.edited and model.precision == "float32" and not (tried or passes.new_tokens):
        first, again = (plain(apart(variants[:1]).by_variant()[variants[0]]) for _ in range(2))
        is_random = differ(first, again)
        if not is_random and differ(first, plain(results.by_variant()[variants[0]])):
            raise RuntimeError(TOGETHER)
        model.tried_alone.add(id(passes.trace))
    return results


def numbers_in(value: Any) -> list[float]:
    if isinstance(value, dict):
        value = [value[name] for name in sorted(value, key=str)]
    if isinstance(value, list):
        return [number for part in value for number in numbers_in(part)]
    return [value] if isinstance(value, int | float) else []


def differ(ours: Any, theirs: Any) -> bool:
    """Whether over a tenth of the numbers do. A few ranks or counts can differ through a tie, and
    in a batch, zeros can fill a result up to the longest one's length."""
    a, b = (torch.tensor(numbers_in(side), dtype=torch.float64) for side in (ours, theirs))
    b = b if b[len(a) :].any() else b[: len(a)]
    return a.shape != b.shape or bool((~a.isclose(b, 2e-4, 1e-3, True)).sum() > len(a) / 10)


def plain(value: Any) -> Any:
    """Tensors as numbers and lists."""
    if isinstance(value, dict):
        return {name: plain(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    return value.tolist() if isinstance(value, Tensor) else value


def measure(model: Model, cases: list[Tokens], cells: Any, **method: Any) -> list[dict[str, Any]]:
    """The results of each case's variants."""
    results = run(model, cases, **method).fetched().by_variant()
    return [
        {"case": case.key, "results": [packed(v, results[v]) for v in case.variants]}
        for case in cases
    ]


def packed(variant: Variant, results: dict[Any, Any]) -> list[Any]:
    changed = [results[window] for window in variant.windows]
    return plain([results.get(BASELINE), changed, results.get("donor")])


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
