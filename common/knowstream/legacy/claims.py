"""`knowstream.report.claims`, whose functions called their argument `evidence` `found`."""

from __future__ import annotations

import inspect
from typing import Any

from knowstream.report import paper_claims


def as_released(thing: Any) -> Any:
    """The function with that argument under its old name. Anything else stays as it is."""
    if not inspect.isfunction(thing) or "evidence" not in inspect.signature(thing).parameters:
        return thing
    parameters = inspect.signature(thing).parameters.values()
    old = inspect.Signature(
        [p.replace(name=p.name.replace("evidence", "found")) for p in parameters]
    )

    def forward(*arguments: Any, **named: Any) -> Any:
        bound = old.bind(*arguments, **named)
        return thing(*bound.args, **bound.kwargs)

    forward.__signature__ = old  # type: ignore[attr-defined]
    return forward


globals().update({n: as_released(v) for n, v in vars(paper_claims).items() if n[0] != "_"})
