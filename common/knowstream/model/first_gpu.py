"""A way round a fault of ndif 0.1.2, for models on several GPUs. Travels to the server.

Its sandbox writes every value that a trace has read back to the model, and always to the first GPU.
A module moves its inputs home again, but a sum or a product does not. So with one term of those,
we read the others too, and all of them meet on the first GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from knowstream.model.mistakes import OTHER_GPUS, Lacking

# The terms, in the order in which a layer computes them, and which of them meet.
ORDER = ("stream", "heads", "attention", "neurons", "up", "mlp", "residual")
MEETING = [{"stream", "heads", "attention", "mlp"}, {"neurons", "up"}]


class FirstGpu:
    """`layers` are those whose values the server moves. On any other server there are none."""

    def __init__(self, components: dict[str, list[Any]], mlps: list[Any]) -> None:
        self.components, self.mlps = components, mlps
        self.layers: set[int] = set()
        self.has_terms = False
        self.begin()

    def begin(self) -> None:
        """Before each layer."""
        self.wanted: set[str] = set()
        self.moved: set[str] = set()

    def prepare(self, layer: int, term: str) -> None:
        """Inside a trace, before it reads a term: read the earlier ones that have to move."""
        if layer not in self.layers:
            return
        for terms in MEETING:
            if term in terms and not self.has_terms:
                raise Lacking(OTHER_GPUS)
            if term in terms:
                self.wanted |= terms - {"heads"}  # They are no term, but the others may follow.
        for earlier in ORDER[: ORDER.index(term)]:
            if earlier in self.wanted - self.moved:
                self.moved.add(earlier)
                self.place(layer, earlier).output  # noqa: B018
        self.moved.add(term)

    def look_for_terms(self) -> None:
        """Inside a trace. The terms are found by the names that they have in Llama."""
        has_stream = "residual_0" in self.components["residual"][0].source.names
        self.has_terms = has_stream and all(hasattr(mlp, "up_proj") for mlp in self.mlps)

    def place(self, layer: int, term: str) -> Any:
        if term == "stream":
            return self.components["residual"][layer].source.residual_0
        return self.mlps[layer].up_proj if term == "up" else self.components[term][layer]


class Prepared(list):
    """Each layer's module. To take one calls `prepare(layer)` first."""

    prepare: Callable[[int], None]

    def __getitem__(self, layer: Any) -> Any:
        if isinstance(layer, int):
            self.prepare(layer % len(self))
        return list.__getitem__(self, layer)  # super() fails on a server
