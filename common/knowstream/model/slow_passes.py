"""The slow way, which says what a trace means. Travels to the server.

Each pass has one variant on its whole prompt, and one window. Positions index the activations, no
layer is skipped, and the trace can reach every module.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from knowstream.model.fork import with_windows
from knowstream.model.generate import Prompts
from knowstream.model.passes import Passes
from knowstream.model.past import NoPast, WholeRows
from knowstream.model.sweep import longest_first
from knowstream.model.trace_batch import Batch
from knowstream.model.trace_results import DONOR, TraceResults
from knowstream.model.traced import Model
from knowstream.model.tree import Strand
from knowstream.model.variant import Variant


class SlowPrompts(Prompts):
    def scoring(self, past: Any, rows: list[int], strands: list[Strand]) -> Iterator[Any]:
        for number, (ids, _) in enumerate(strands):
            yield [number], NoPast(1).then([ids])


class MaskedRow(WholeRows):
    """A whole prompt with its causal mask spelled out. A cut puts a mask in, and with a mask the
    attention rounds otherwise. So the pass that cuts nothing has to have one too."""

    def __init__(self, model: Model, ids: list[int]) -> None:
        WholeRows.__init__(self, NoPast(1), [ids])
        visible = torch.ones(1, len(ids), len(ids), dtype=torch.bool).tril()
        mask, beyond = with_windows(model, visible, self.positions, self.positions)
        self.causal = None if beyond else mask  # no one mask suits layers with different windows

    def inputs(self) -> dict[str, Any]:
        return {"input_ids": self.ids, "attention_mask": self.causal, "use_cache": False}


class SlowPasses(Passes):
    """For a comparison, `only` names the one result that is needed."""

    prompts_class = SlowPrompts

    def __init__(self, model: Model, variant: Variant, only: Any = None, **method: Any) -> None:
        Passes.__init__(self, model, [variant], **method)  # super() fails on a server
        self.only = only

    def run(self) -> TraceResults:
        caches = self.model.caches
        self.model.caches = False
        try:
            return Passes.run(self)
        finally:
            self.model.caches = caches

    def call_trace(self, batch: Any) -> Any:
        batch.variants = batch.members
        # The fast way makes no logits. One token's are enough to show that a trace reads them.
        batch.logits_to_keep = slice(None) if self.only is None else 1
        return self.trace(self.model, batch)

    def whole(self, variant: Variant) -> Batch:
        ids = self.ids(variant)
        row = MaskedRow(self.model, ids) if variant.destinations else NoPast(1).then([ids])
        return self.in_rows(row, [[variant]])

    def sweep(self, variants: list[Variant]) -> None:
        (variant,) = variants
        windows = longest_first(variant.windows)
        if not self.needs_baseline(variants):
            windows = windows[1:]
        if self.only is not None:
            windows = [window for window in windows if window == self.only]
        donated: dict[Any, Tensor] = {}
        if variant.donor and (self.only in (None, DONOR) or any(windows)):
            donor = self.whole(variant.in_donor())
            layers = {layer for window in windows for layer in window}
            at = donor.positions
            donated = self.record(donor, variant.components, lambda output: output[at], layers)
            self.results.add(variants, DONOR, self.traced(donor))
        for window in windows:
            batch = self.whole(variant)
            batch.window = window
            batch.donated_states = donated
            self.results.add(variants, window, self.traced(batch))
