"""What a script's traces have returned for one batch. Travels to the server.

Fetching a tensor from a GPU waits until that has nothing left to do. So the results stay on their
device while the batch runs, and are fetched together.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from knowstream.model.variant import Variant


class TraceResults:
    def __init__(self) -> None:
        self.entries: list[tuple[list[Variant], Any, Any]] = []

    def add(self, variants: list[Variant], name: Any, values: Any) -> None:
        """A value for each variant. `name` is a window, or "donor"."""
        if isinstance(values, Tensor):  # a copy, since a view would keep a whole activation alive
            values = values.detach().clone()
        self.entries.append((variants, name, values))

    def fetched(self) -> TraceResults:
        kinds: dict[Any, list[int]] = {}
        for index, (_, _, values) in enumerate(self.entries):
            if isinstance(values, Tensor):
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
