"""What a script's traces have returned for one batch. Travels to the server.

Fetching a tensor from a GPU waits until that has nothing left to do. So the results stay on their
device while the batch runs, and are fetched together.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from knowstream.model.variant import Variant

# A result is named by its window, or else by one of these:
DONOR = "donor"
WRITTEN = "written"  # the tokens of a generated response, each with its score


class TraceResults:
    def __init__(self) -> None:
        self.entries: list[tuple[list[Variant], Any, Any]] = []
        self.traits: dict[tuple[Variant, Any], set[str]] = {}  # see sampling.py

    def add(
        self, variants: list[Variant], name: Any, values: Any, traits: Iterable[set[str]] = ()
    ) -> None:
        """A value for each variant, and the traits of the way in which it was made."""
        if isinstance(values, Tensor):  # a copy, since a view would keep a whole activation alive
            values = values.detach().clone()
        self.entries.append((variants, name, values))
        for variant, of_variant in zip(variants, traits, strict=False):
            if (variant, name) in self.traits:
                of_variant = of_variant | self.traits[variant, name] | {"in pieces"}
            self.traits[variant, name] = of_variant

    def fetched(self) -> TraceResults:
        kinds: dict[Any, list[int]] = {}
        for index, (_, _, values) in enumerate(self.entries):
            if isinstance(values, Tensor) and values.device.type != "cpu":
                kinds.setdefault((values.device, values.dtype), []).append(index)
        for indices in kinds.values():
            flat = [self.entries[index][2].flatten() for index in indices]
            parts = torch.cat(flat).cpu().split([*map(len, flat)])
            for index, part in zip(indices, parts, strict=True):
                variants, name, values = self.entries[index]
                self.entries[index] = variants, name, part.view(values.shape)
        return self

    def by_variant(self) -> dict[Variant, dict[Any, Any]]:
        """Each variant's results by name. Those of a long prompt's pieces are added up."""
        results: dict[Variant, dict[Any, Any]] = {}
        for variants, name, values in self.entries:
            for variant, value in zip(variants, values, strict=True):
                named = results.setdefault(variant, {})
                named[name] = named[name] + value if name in named else value
        return results


def plain(value: Any) -> Any:
    """Tensors and arrays as numbers and lists."""
    if isinstance(value, dict):
        return {name: plain(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    return value.tolist() if hasattr(value, "tolist") else value


def numbers_in(value: Any) -> Tensor:
    """All numbers of a result in a row, on the CPU. A text counts by its characters."""
    if isinstance(value, dict):
        value = [value[name] for name in sorted(value, key=str)]
    if isinstance(value, str):
        value = [ord(character) for character in value]
    if value is None:
        value = []
    if isinstance(value, list | tuple) and not all(isinstance(n, int | float) for n in value):
        return torch.cat([numbers_in(part) for part in value])
    if isinstance(value, Tensor):
        return value.detach().cpu().double().flatten()
    return torch.tensor(value, dtype=torch.float64).flatten()
