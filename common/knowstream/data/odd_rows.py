"""A row that cannot be read is left out and counted, so that it does not stop its file."""

from __future__ import annotations

from knowstream.data.rows import OddRow
from knowstream.errors import warn

PATIENCE = 1000  # a file that starts with this many odd rows is not read to its end


class OddRows:
    def __init__(self) -> None:
        self.count = 0
        self.first: OddRow | None = None

    def add(self, error: OddRow, read: int) -> None:
        """`read` counts the file's rows so far, this one included."""
        self.count, self.first = self.count + 1, self.first or error
        if self.count == read == PATIENCE:
            raise self.first

    def report(self, read: int) -> None:
        """A warning, or the first row's error if no row could be read."""
        if self.first and self.count == read:
            raise self.first
        if self.first:
            warn(
                f"{self.count} of {read} rows cannot be read, and are left out. The first is "
                f"{self.first.message}"
            )
