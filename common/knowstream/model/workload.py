"""How much memory and work a case's variants take, for batching and for --dry-run."""

from __future__ import annotations

import math
from collections import Counter
from functools import cache
from typing import NamedTuple

from knowstream.model.generate import generation_cost
from knowstream.model.hardware import USUAL
from knowstream.model.sweep import whole_passes
from knowstream.model.tokens import Tokens
from knowstream.model.tree import ROOM
from knowstream.model.tree_passes import layers_changed, slots_for

passes_of = cache(whole_passes)
slots_of = cache(slots_for)


class Workload(NamedTuple):
    share: int  # of --batch-tokens
    passes: int  # of its batch
    tokens: float  # that it sends through the whole model
    handed: float = 0  # in a remote job: the tokens in each layer that its trace gets, added up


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
) -> Workload:
    """`new_tokens` is the longest response, if the case's variants generate."""
    size = max(variant.length for variant in case.variants)
    if new_tokens:
        passes, tokens = generation_cost(case, [], new_tokens)
        count = len(case.variants)
        handed = count * 2 * size * layers  # once to write, and once to score
        return Workload(size, count * (passes + 1), count * tokens, handed)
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
        handed = sides * whole * layers
        for (windows, _), traced in branches.items():
            count, room = len({*windows}), min(max(ROOM, size), batch_tokens or USUAL)
            slots = slots_of(windows, shared, traced, room) if windows_together else 1
            trees = math.ceil(slots * traced / room)
            passes += trees * (each := sides + math.ceil(count / slots) - spared)
            in_pass = trees * max(starts.values()) + copied + slots * traced
            tokens += each * in_pass
            handed += in_pass * (layers_changed(windows, slots) + (sides - 1) * layers)
        return Workload(max(size, whole), passes, tokens, handed)
    once = case.unshared_length() if branches else max(case.unshared_length() - read, 0)
    tokens = sides * (once + copied + read + widest * (not spared)) + 1.5 * read * gradients
    tokens += sum(n * (passes_of(windows, layers) - 1) for (windows, _), n in branches.items())
    passes = sides * (1 + bool(copied) + bool(rows))
    passes += sum(sides + len({*windows}) - spared for windows, _ in branches)
    if gradients:  # autograd keeps the traced tokens' activations; the others take far less
        return Workload(read + size // 8, passes, tokens)
    return Workload(max(size, read) + copied + 2 * widest, passes, tokens)


def slow_workload(
    case: Tokens, layers: int, new_tokens: int, gradients: bool, first_order: bool
) -> Workload:
    """The same in the slow way."""
    passes, tokens, handed = 0, 0.0, 0
    for variant in case.variants:
        windows = set() if first_order else {*variant.windows}
        whole = 1 + bool(variant.donor) + len(windows)
        passes += whole + new_tokens
        tokens += (whole + 1.5 * gradients) * variant.length + new_tokens
        handed += variant.length * (sum(map(len, windows)) or layers)
    return Workload(max(variant.length for variant in case.variants), passes, tokens, handed)
