"""A case with one change, or one thing to read in it. Travels to the server."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from knowstream.model.tokens import Tokens, count_edges


class Variant:
    """docs/api.md explains the arguments. Any further one becomes an attribute.

    Only the tokens from `start` on go through a script's trace, since no change reaches backwards.
    """

    def __init__(
        self,
        case: Tokens,
        *,
        answer: Iterable[int] = (),
        positions: Iterable[int] = (),
        edges: tuple[list[int], list[int]] = ([], []),
        windows: Iterable[range] = (),
        heads: Iterable[tuple[int, int]] | None = None,
        component: str | tuple[str, ...] = "",
        donor: Tokens | None = None,
        donor_positions: Iterable[int] | None = None,
        **labels: Any,
    ) -> None:
        self.case, self.answer, self.positions = case, list(answer), list(positions)
        self.sources, self.destinations = (sorted(set(end)) for end in edges)
        self.windows, self.component, self.donor = tuple(windows), component, donor
        self.heads = None if heads is None else list(heads)
        self.donor_positions = self.positions if donor_positions is None else [*donor_positions]
        self.length = len(case.prompt) + len(self.answer[:-1])
        named = self.positions + self.sources + self.destinations
        if not all(0 <= position < self.length for position in named):
            raise ValueError(f"{case.key} has positions 0 to {self.length - 1}, and no others.")
        if not all(type(window) is range and window.step == 1 for window in self.windows):
            raise ValueError("Each window is a range of neighbouring layers, such as range(3, 5).")
        if len(self.donor_positions) != len(self.positions):
            raise ValueError("A donor has to give as many positions as it replaces.")
        reached = [d for d in self.destinations if self.sources and d >= self.sources[0]]
        self.start = min(*self.positions, *reached, len(case.prompt) - 1, self.length) * bool(named)
        self.experiment = ""  # its name, which tells variants of different experiments apart
        # What the script's trace returned for it:
        self.result: Any = None  # with no layer changed
        self.results: list[Any] = []  # with each window changed
        self.donor_result: Any = None
        if taken := labels.keys() & vars(self).keys():
            raise ValueError(f"A Variant uses `{min(taken)}` itself. Choose another name.")
        vars(self).update(labels)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"This Variant was given no `{name}`.")

    @property
    def components(self) -> tuple[str, ...]:
        return (self.component,) if isinstance(self.component, str) else self.component

    @property
    def edge_count(self) -> int:
        """How many of its edges can carry anything: those whose source comes first."""
        return count_edges(self.sources, self.destinations)

    def in_donor(self) -> Variant:
        """The same reading of its donor."""
        assert self.donor is not None
        place = Variant(self.donor, answer=self.answer, positions=self.donor_positions)
        moved = {name: vars(place)[name] for name in ("case", "positions", "length", "start")}
        vars(place).update(vars(self), **moved, donor=None)
        return place


def hand_out(results: list[Any], variants: list[Variant]) -> None:
    """Give each of a case's variants what was measured for it."""
    for variant, measured in zip(variants, results, strict=True):
        variant.result, variant.results, variant.donor_result = measured[:3]
