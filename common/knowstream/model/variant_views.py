"""The variants of a shared pass, as a script's trace sees them. Travels to the server.

Two mistakes can change a number by less than rounding does, so that no comparison would find them
in 16 bits: taking one variant's option for all, and using a position as an index. The views notice
both, in every pass.
"""

from __future__ import annotations

from typing import Any, NoReturn

from knowstream.model.mistakes import Unproven
from knowstream.model.trace_results import plain
from knowstream.model.variant import Variant

POSITIONS = ("positions", "sources", "destinations", "donor_positions")


class Counted:
    """Stands for a variant's positions. They can be counted, but they index no shared pass."""

    def __init__(self, name: str, count: int) -> None:
        self.name = name
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: Any) -> NoReturn:
        raise Unproven(
            f"The trace uses the numbers in `variant.{self.name}`, which index only a whole "
            "prompt. `batch.positions` and `batch.edges` work in both ways."
        )


class VariantView:
    """A variant that notes which of its attributes are read."""

    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        self._read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._variant, name)
        self._read.add(name)
        return Counted(name, len(value)) if name in POSITIONS else value


def refuse_partial_reads(views: list[Any]) -> None:
    """After a trace: an attribute that differs between variants has to be read from all or none."""
    for name in sorted(set().union(*(view._read for view in views))):
        read = next(view for view in views if name in view._read)
        value = getattr(read._variant, name)
        for view in views:
            if name in view._read:
                continue
            other = getattr(view._variant, name, value)
            if other is not value and plain(other) != plain(value):
                raise Unproven(
                    f"The trace reads `{name}` from only some of batch.variants, and others in "
                    "the same pass have another value. Read it from each of them, or use "
                    "`batch.per_position`."
                )
