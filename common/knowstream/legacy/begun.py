"""`knowstream.begun`."""

from __future__ import annotations

from typing import Any

from knowstream.run.unfinished import Unfinished


class Begun(Unfinished):
    unfinished = Unfinished.lines

    def add(self, wanted: Any) -> None:
        super().add(wanted)
