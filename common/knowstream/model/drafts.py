"""Responses to the same cases under several interventions. Travels to the server.

Most of them are the same. So the first are drafts, and one pass finds the drafts that greedy
decoding would write again under another intervention. Only the rest are generated.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from knowstream.model.fork import Fork, branch, in_rows
from knowstream.model.generate import generate

if TYPE_CHECKING:
    from knowstream.model.batch import Past
    from knowstream.model.tokens import Tokens
    from knowstream.model.traced import Model


class Drafts:
    """For free decoding. `responses` will be called for so many `settings`."""

    def __init__(
        self, model: Model, cases: list[Tokens], max_new_tokens: int, settings: int
    ) -> None:
        self.model, self.cases, self.longest = model, cases, max_new_tokens
        self.settings = settings
        self.drafts: list[list[int] | None] = []

    def responses(self, past: Past, during: Callable[[], None]) -> list[list[int] | None]:
        """What `generate` gives. `during` has to go through the layers with `Model.walk`."""
        self.drafts = self.drafts or generate(self.model, past, self.cases, self.longest, during)
        if self.settings == 1:
            return self.drafts
        # The first setting is checked too, so that in 16 bits all of them round alike.
        found = self.confirmed(past, during)
        if left := [row for row in range(len(self.cases)) if row not in found]:
            cases = [self.cases[row] for row in left]
            lines = generate(self.model, past.rows(left), cases, self.longest, during)
            found |= dict(zip(left, lines, strict=True))
        return [found[row] for row in range(len(self.cases))]

    def confirmed(self, past: Past, during: Callable[[], None]) -> dict[int, list[int] | None]:
        """By row, the drafts whose every token is the likeliest one."""
        drafts, written = {row: draft for row, draft in enumerate(self.drafts) if draft}, []
        branches = [
            branch(past, row, self.cases[row].prompt + draft[:-1], past.lengths[row])
            for row, draft in drafts.items()
        ]
        if branches:
            fork = Fork(self.model, past, in_rows(branches))
            with self.model.trace(fork):
                during()
                written.extend(self.model.likeliest(fork, [*drafts.values()]))
        return {row: own for row, own in zip(drafts, written, strict=True) if own == drafts[row]}
