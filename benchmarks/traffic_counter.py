"""Count, in this process, what nnsight's traces would send over the socket of NDIF's sandbox.

On NDIF the model runs in one process, the host, and an ordinary key's code in another. In ndif
0.1.2 each of these is one round trip between the two:

    a trace          its inputs go to the host, and all that the model returns comes back
    a read           the value goes to the sandbox
    its write-back   the value always returns to the host, since the code may have changed it
    a write or skip  the new value goes to the host
    `.source`        the host describes a function's operations, each time it is asked
    a module call    the arguments go to the host, and the output comes back

Only later servers have gradients. Here a backward pass is one round trip, and `.grad` is a read.
The bytes are those of tensors. A view brings the whole tensor that it is a view of.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

from nnsight.intervention.backward import BackwardTracer
from nnsight.intervention.envoy import Envoy
from nnsight.intervention.interleaver import Event, Mediator
from torch import Tensor


@dataclass
class Traffic:
    round_trips: float = 0
    bytes: float = 0

    def add(self, other: Traffic, times: float = 1) -> None:
        self.round_trips += times * other.round_trips
        self.bytes += times * other.bytes


def storage_bytes(tensor: Tensor) -> float:
    return tensor.untyped_storage().nbytes()


def tensors_in(message: Any) -> list[Tensor]:
    """One tensor for each storage that pickling the message would send."""
    by_storage: dict[int, Tensor] = {}

    class Finder(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, Tensor):
                return None
            by_storage.setdefault(value.untyped_storage()._cdata, value)
            return 0

    Finder(io.BytesIO()).dump(message)
    return [*by_storage.values()]


def in_block() -> bool:
    """Whether a trace's own code is running. What nnsight calls itself stays on the host."""
    try:
        Mediator.current("")
    except ValueError:
        return False
    return True


@contextmanager
def counting(bytes_of: Callable[[Tensor], float] = storage_bytes) -> Iterator[Traffic]:
    """The traffic of all traces that run inside this `with` block."""
    traffic = Traffic()
    switch, interleave, call = Mediator.switch, Envoy.interleave, Envoy.__call__
    source, backward = Envoy.source.fget, BackwardTracer.execute

    def cross(*messages: Any, round_trips: int = 1) -> None:
        traffic.round_trips += round_trips
        traffic.bytes += sum(bytes_of(t) for message in messages for t in tensors_in(message))

    def counted_switch(mediator: Any, *served: Any) -> Any:
        """nnsight resumes a trace's code here, and gets what that code waits for next."""
        answered = mediator.pending
        if answered is not None and answered.provider.endswith(".fn"):
            # For `.source` on an operation, the sandbox first announces that it wants the function,
            # and then reads a description of it, which holds no tensor.
            cross(round_trips=3)
            waiting = switch(mediator, *served)
        else:
            if answered is not None:
                cross(served)
            waiting = switch(mediator, *served)
            if answered is not None and answered.event is Event.VALUE:
                cross(served)  # the write-back
        if waiting is not None:
            cross(waiting.value, round_trips=0)
        return waiting

    def counted_interleave(envoy: Any, function: Any, *, batcher: Any, **options: Any) -> Any:
        cross(batcher.invokes, *options.values())
        result = interleave(envoy, function, batcher=batcher, **options)
        cross(result, round_trips=0)
        return result

    def counted_call(envoy: Any, *arguments: Any, **options: Any) -> Any:
        output = call(envoy, *arguments, **options)
        if in_block():
            cross((arguments, options), output)
        return output

    def counted_source(envoy: Any) -> Any:
        cross()
        return source(envoy)

    def counted_backward(tracer: Any, code: Any) -> None:
        cross()
        backward(tracer, code)

    with (
        mock.patch.object(Mediator, "switch", counted_switch),
        mock.patch.object(Envoy, "interleave", counted_interleave),
        mock.patch.object(Envoy, "__call__", counted_call),
        mock.patch.object(Envoy, "source", property(counted_source)),
        mock.patch.object(BackwardTracer, "execute", counted_backward),
    ):
        yield traffic
