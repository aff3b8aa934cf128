"""How much memory and work a case's variants take, for batching and for --dry-run."""

from __future__ import annotations

import math
from collections import Counter
from functools import cache

from knowstream.model.generate import generation_cost
from knowstream.model.hardware import USUAL
from knowstream.model.sweep import whole_passes
from knowstream.model.tokens import Tokens
from knowstream.model.tree import ROOM
from knowstream.model.tree_passes import slots_for

passes_of = cache(whole_passes)


def workload(
    case: Tokens,
    layers: int,
    new_tokens: int,
    gradients: bool,
    first_order: bool,
    caches: bool = True,
    windows_together: bool = True,
    batch_tokens: int = 0,
    unchanged: bool = True,
) -> tuple[int, int, float]:
    """The case's share of --batch-tokens, the passes of its batch, and the tokens that it sends
    through the whole model. `new_tokens` is the longest response, if its variants generate."""
    size = max(variant.length for variant in case.variants)
    if new_tokens:
        passes, tokens = generation_cost(case, [], new_tokens)
        return size, len(case.variants) * (passes + 1), len(case.variants) * tokens
    rows: dict[tuple, int] = {}  # the traced tokens of variants that only read
    branches: Counter[tuple] = Counter()  # and of those that are swept together
    starts: dict[Tokens, int] = {}
    for variant in case.variants:
        traced = variant.length - variant.start
        starts[variant.case] = max(starts.get(variant.case, 0), variant.start)
        if variant.windows and not first_order:
            branches[variant.windows, variant.component] += traced
        else:
            row = variant.case, *variant.answer[:-1]
            rows[row] = max(rows.get(row, 0), traced)
    read, widest = sum(rows.values()), max(branches.values(), default=0)
    spared = not unchanged and all(len(w) == 1 and not w[0].start for w, _ in branches)  # baselines
    sides = 1 + any(variant.donor for variant in case.variants)
    copied = sum(max(n - min(c.corruption[0]), 0) for c, n in starts.items() if c.corruption)
    if not caches:  # every pass computes the tokens before its variants again
        whole, shared = len(rows) * size, max(starts.values()) + copied
        passes, tokens = sides * bool(rows), sides * whole + 1.5 * whole * gradients
        for (windows, _), traced in branches.items():
            count, room = len({*windows}), min(max(ROOM, size), batch_tokens or USUAL)
            slots = slots_for(count, shared, traced, room) if windows_together else 1
            trees = math.ceil(slots * traced / room)
            passes += trees * (each := sides + math.ceil(count / slots) - spared)
            tokens += each * (trees * max(starts.values()) + copied + slots * traced)
        return max(size, whole), passes, tokens
    once = case.unshared_length() if branches else max(case.unshared_length() - read, 0)
    tokens = sides * (once + copied + read + widest * (not spared)) + 1.5 * read * gradients
    tokens += sum(n * (passes_of(windows, layers) - 1) for (windows, _), n in branches.items())
    passes = sides * (1 + bool(copied) + bool(rows))
    passes += sum(sides + len({*windows}) - spared for windows, _ in branches)
    if gradients:  # autograd keeps the traced tokens' activations; the others take far less
        return read + size // 8, passes, tokens
    return max(size, read) + copied + 2 * widest, passes, tokens


def slow_workload(
    case: Tokens, new_tokens: int, gradients: bool, first_order: bool
) -> tuple[int, float]:
    """The passes and the tokens that a case takes in the slow way."""
    passes, tokens = 0, 0.0
    for variant in case.variants:
        whole = 1 + bool(variant.donor) + (0 if first_order else len({*variant.windows}))
        passes += whole + new_tokens
        tokens += (whole + 1.5 * gradients) * variant.length + new_tokens
    return passes, tokens
