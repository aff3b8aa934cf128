"""Gradients through long prompts, a piece at a time. Travels to the server.

Autograd keeps every activation of a pass. So a long prompt is first read without gradients, and its
pieces are then traced from the last to the first. A piece affects the loss only through its keys
and values, whose gradients the later pieces have added up by then. The result is exact.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

from knowstream.model.past import without_last

if TYPE_CHECKING:
    from torch import Tensor

    from knowstream.model.past import Continuation, Past
    from knowstream.model.traced import Model


class Backward:
    """Yields batches: one, unless the sequences are long. The trace of each ends with `loss` or
    `pass_on`, and then `in_trace`. The first holds the last `scored` tokens."""

    def __init__(self, model: Model, past: Past, sequences: list[list[int]], scored: int) -> None:
        self.model, self.past, self.sequences = model, past, sequences
        self.stops = [left for left in model.stops(past, sequences) if left >= scored] + [0]
        self.inputs: list[Tensor] = []  # the keys and values before this piece
        self.owed: list[Tensor] = []  # the gradient at each of them, from the later pieces
        self.objective: list[Tensor] = []

    def __iter__(self) -> Iterator[Continuation]:
        if len(self.stops) > 1:
            unread = self.stops[-2]
            read = self.model.extend_by_pieces(self.past, without_last(self.sequences, unread))
            for before, after in reversed([*pairwise(self.stops)]):
                past = read.without_last(before - unread)
                self.inputs = [states.requires_grad_() for pair in past.layers for states in pair]
                yield past.then(without_last(self.sequences, after))
        self.inputs = []
        yield self.past.then(without_last(self.sequences, self.stops[0]))

    @property
    def at_end(self) -> bool:
        """Whether this batch holds the scored tokens."""
        return not self.owed

    def loss(self, value: Tensor) -> None:
        self.objective = [value]

    def pass_on(self, piece: Continuation) -> None:
        after = piece.absorbed(self.model.net.output.past_key_values)
        states = [part for pair in after.layers for part in pair]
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
