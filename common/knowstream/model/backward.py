"""Gradients through a long prompt, a piece at a time. Travels to the server.

Autograd keeps every activation of a pass. So a long prompt is first read without gradients, and its
pieces are then traced from the last to the first. A piece affects the loss only through its keys
and values, whose gradients the later pieces have added up by then. The result is exact.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from knowstream.model.past import Continuation, Past
    from knowstream.model.traced import Model


class Backward:
    """Yields batches: one, unless there is a single long sequence. The trace of each ends with
    `loss` or `pass_on`, and then `in_trace`. The first holds the last `scored` tokens."""

    def __init__(self, model: Model, past: Past, sequences: list[list[int]], scored: int) -> None:
        self.model, self.past, self.sequences = model, past, sequences
        *earlier, last = model.stops(past, sequences)
        self.stops = [stop for stop in earlier if stop <= last - scored] + [last]
        self.inputs: list[Tensor] = []  # the keys and values before this piece
        self.owed: list[Tensor] = []  # the gradient at each of them, from the later pieces
        self.objective: list[Tensor] = []

    def __iter__(self) -> Iterator[Continuation]:
        if len(self.stops) > 1:
            read = self.model.extend_by_pieces(self.past, [self.sequences[0][: self.stops[-2]]])
            for start, stop in zip(self.stops[-2::-1], self.stops[:0:-1], strict=True):
                past = read.first(start)
                self.inputs = [states.requires_grad_() for pair in past.layers for states in pair]
                yield past.then([self.sequences[0][:stop]])
        self.inputs = []
        yield self.past.then([ids[: self.stops[0]] for ids in self.sequences])

    @property
    def at_end(self) -> bool:
        """Whether this batch holds the scored tokens."""
        return not self.owed

    def loss(self, value: Tensor) -> None:
        self.objective = [value]

    def pass_on(self) -> None:
        cache = self.model.net.output.past_key_values
        states = [part for layer in cache.layers for part in (layer.keys, layer.values)]
        self.objective = [(part * grad).sum() for part, grad in zip(states, self.owed, strict=True)]

    def in_trace(self, states: list[Tensor]) -> tuple[Tensor, ...]:
        """The loss's gradient at each of these states, at the end of the trace. They must be in the
        order in which the model computed them. A sandbox can serve this form of nnsight's."""
        objective, self.objective = self.objective, []
        if not self.at_end:  # There are no logits, but their sum gives every layer a gradient.
            objective.append(self.model.net.output.logits.sum())
        loss, grads = self.model.stack(objective).sum(), []
        with loss.backward():
            for state in reversed(states):
                grads.append(state.grad)
        self.owed = [state.grad for state in self.inputs]  # type: ignore[misc]
        return tuple(reversed(grads))  # type: ignore[arg-type]
