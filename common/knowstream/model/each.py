"""A job's work for `step.each`: one call of the script's function. Travels to the server."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch

from knowstream.model.jitter import with_jitter
from knowstream.model.mistakes import Mistake
from knowstream.model.sandbox import NO_WEIGHTS, RefusingWeights, is_in_sandbox
from knowstream.model.tokens import Skip, Tokens
from knowstream.model.traced import Model

NO_ROWS = 'The function of step.each has to return a list of dicts, such as [{"value": 0.5}].'


def measure_case(
    model: Model, cases: list[Tokens], cells: Any, measure: Callable
) -> list[dict[str, Any]]:
    """The `rows` of a batch's one case and their `twins`, or why it is `skipped`."""
    (case,) = cases
    result: dict[str, Any] = {"case": case.key}
    try:
        result["rows"] = rows_of(model, case, measure)
        if case.is_measured_twice:
            result["twins"] = with_jitter(model, lambda: rows_of(model, case, measure))
    except Skip as reason:
        result["skipped"] = str(reason)
    return [result]


def rows_of(model: Model, case: Tokens, measure: Callable) -> list[dict[str, Any]]:
    with RefusingWeights() if is_in_sandbox(model) else nullcontext():
        returned = measure(model.net, case)
        is_listed = isinstance(returned, Iterable) and not isinstance(returned, dict)
        rows = list(returned) if is_listed else [returned]
    if not all(isinstance(row, dict) for row in rows):
        raise Mistake(NO_ROWS)
    return [fetched(row) for row in rows]


def fetched(value: Any) -> Any:
    """The same, with every tensor on the CPU. A tensor with no axis becomes a number."""
    if isinstance(value, dict):
        return {name: fetched(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [fetched(part) for part in value]
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_meta:
        raise Mistake(NO_WEIGHTS)
    if not value.ndim:
        return value.item()
    if value.dtype in (torch.float16, torch.bfloat16):
        value = value.float()
    return value.detach().cpu().clone()  # a view would keep a whole activation alive
