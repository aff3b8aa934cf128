"""What a job has to watch for in NDIF's sandbox. Travels to the server.

There the job's code runs in a process of its own, beside a model without weights. The real model
runs in another process, and the two talk over a socket.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from nnsight.intervention.interleaver import EarlyStopException, Mediator, OutOfOrderError
from nnsight.intervention.tracer import InterleavingTracer
from torch.overrides import TorchFunctionMode

from knowstream.model.mistakes import Mistake
from knowstream.model.traced import Model

NO_WEIGHTS = (
    "The server does not show this key the model's weights, so `.weight` holds no numbers. Call "
    "the module inside a trace instead, as in `net.lm_head(state)`."
)


def is_in_sandbox(model: Model) -> bool:
    return bool(next(model.net.parameters()).is_meta)


class RefusingWeights(TorchFunctionMode):
    """A product with a weight that holds no numbers gives garbage and no error. This raises one."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        given = [*arguments, *(named or {}).values()]
        given += [part for listed in given if isinstance(listed, list | tuple) for part in listed]
        if len({value.is_meta for value in given if isinstance(value, torch.Tensor)}) > 1:
            raise Mistake(NO_WEIGHTS)
        return function(*arguments, **(named or {}))


def raising_after_the_pass(measure: Callable[[], Any]) -> Any:
    """Call `measure`. An error inside one of its traces, such as a `Skip`, is raised only when the
    model has ended that pass.

    Otherwise the model's process would go on waiting for that trace. A job that catches the error
    could then neither open another trace nor send its result.
    """
    errors: list[Exception] = []
    run_block, execute = Mediator._run, InterleavingTracer.execute

    def run_block_and_keep_error(*arguments: Any) -> None:
        try:
            run_block(*arguments)
        except (EarlyStopException, OutOfOrderError):  # The model's process knows of these.
            raise
        except Exception as error:
            errors.append(error)

    def execute_and_raise(*arguments: Any) -> None:
        execute(*arguments)
        if errors:
            first = errors[0]
            errors.clear()
            raise first

    Mediator._run, InterleavingTracer.execute = run_block_and_keep_error, execute_and_raise
    try:
        return measure()
    finally:
        Mediator._run, InterleavingTracer.execute = run_block, execute
