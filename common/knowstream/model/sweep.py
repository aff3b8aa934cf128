"""Passes over one batch that differ in the layers they change. Travels to the server."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from knowstream.model.traced import Model

BASELINE = range(0)


def longest_first(windows: Iterable[range]) -> list[range]:
    """The baseline and each window once, in the order in which they can build on each other."""
    return [BASELINE, *sorted({*windows} - {BASELINE}, key=lambda w: (w.start, -w.stop))]


class Sweep:
    """Lets each pass start at the first layer in which it differs from an earlier one.

    Below its window, a pass is the baseline. Windows that are clipped at layer 0 are alike up
    to the shorter one's end. All passes have one shape, so they round alike.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.baseline: dict[int, Tensor] = {}  # each block's output
        self.from_zero: dict[object, dict[int, Tensor]] = {}  # the same, for windows from layer 0

    def layers(self, window: range, change: object = None) -> Iterator[int]:
        """Inside a trace: the layers that have to run. `change` names what is done in the window.

        The first pass must be the BASELINE.
        """
        if not window and self.baseline:  # the baseline again, of which only the end has to run
            yield from self.above(self.model.layers - 1, self.baseline[self.model.layers - 1])
            return
        if not window:
            kept, keeping = self.baseline, range(self.model.layers)
        elif window.start > 0:
            yield from self.above(window.start - 1, self.baseline[window.start - 1])
            return
        else:
            kept, keeping = self.from_zero.setdefault(change, {}), window
            if window[-1] in kept:
                yield from self.above(window[-1], kept[window[-1]])
                return
        for layer in self.model.walk():
            yield layer
            if layer in keeping:
                kept[layer] = self.model.output("residual", layer)

    def above(self, layer: int, residual: Tensor) -> Iterator[int]:
        """Inside a trace: the layers above one whose output is given."""
        self.model.resume(layer, residual.clone())  # a trace may change it in place
        return self.model.walk(layer + 1)


def whole_passes(windows: Iterable[range], layers: int) -> float:
    """How many whole passes a sweep of these windows amounts to, its baseline included."""
    ordered = longest_first(windows)[1:]
    starts = [w.start or (w.stop if index else 0) for index, w in enumerate(ordered)]
    return 1 + sum(layers - start for start in starts) / layers
