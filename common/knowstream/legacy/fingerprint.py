"""The fingerprint of a script that was written before there were any."""

from __future__ import annotations

import inspect
from functools import partial
from types import CellType, FunctionType
from typing import Any

from knowstream.run.fingerprint import fingerprint


def code_of(measure: Any) -> str:
    """Such a script may hand its options to `measure` in a closure or a partial. They are left
    out, since another value of an option must not look like an edit."""
    while isinstance(measure, partial):
        measure = measure.func
    if inspect.isfunction(measure) and measure.__closure__:
        values = (cell.cell_contents for cell in measure.__closure__)
        cells = tuple(CellType(value if callable(value) else None) for value in values)
        measure = FunctionType(measure.__code__, measure.__globals__, closure=cells)
    return fingerprint(measure)
