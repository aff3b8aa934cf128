"""What a script's trace is given: some variants, laid out for one pass. Travels to the server.

Tensors in a trace are (row, query, ...). Variants can share a row, and a row holds only the tokens
that have to be computed again. So a script finds its tokens through the batch, never by number.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from knowstream.model.attention import Attention, EdgeWeights
from knowstream.model.backward import Backward
from knowstream.model.fork import Fork
from knowstream.model.past import Continuation
from knowstream.model.traced import Model
from knowstream.model.variant import Variant

Place = tuple[int, Sequence[int]]  # a variant's row, and the key of each of its positions


class Batch:
    def __init__(
        self, model: Model, tokens: Fork | Continuation, places: dict[Variant, Place]
    ) -> None:
        self.model, self.tokens, self.places, self.variants = model, tokens, places, [*places]
        self.component = self.variants[0].component
        # For `Model.trace` and `Model.score`:
        self.ids, self.inputs, self.beyond = tokens.ids, tokens.inputs, tokens.beyond
        self.answers: list[list[int]] | None = [variant.answer for variant in places]
        self.ends = [(row, keys[-1] - tokens.past.width + 1) for row, keys in places.values()]
        columns = [self.columns(variant, variant.positions) for variant in places]
        self.counts = [*map(len, columns)]
        self.rows = [row for row, _ in self.ends]  # each variant's
        rows = torch.tensor(self.rows).repeat_interleave(torch.tensor(self.counts))
        self.positions = rows, torch.tensor([c for some in columns for c in some], dtype=torch.long)
        # What a pass does beside the script's own code. passes.py sets these.
        self.walk: Callable[[], Iterable[int]] = model.walk
        self.window = range(model.layers)
        self.after_layer: Callable[[int], None] = lambda layer: None
        self.backward: Backward | None = None
        self.donated_states: dict[tuple[str, int], Tensor] = {}
        self.layer, self.walked = 0, False
        self.masks: dict[Any, Any] = {}

    def columns(self, variant: Variant, positions: list[int]) -> list[int]:
        """Where positions lie among the row's queries. Those outside this pass are left out."""
        keys, before = self.places[variant][1], self.tokens.past.width
        return [keys[p] - before for p in positions if p < len(keys) and keys[p] >= before]

    @property
    def layers(self) -> Iterator[int]:
        """Inside a trace: the layers to change or to read. It takes the model through the rest."""
        self.model.corrupt(self.ids)
        if self.backward:
            self.model.embedding.output.requires_grad_()  # the weights stay frozen
        for layer in self.walk():
            self.layer = layer
            if layer in self.window:
                yield layer
            self.after_layer(layer)
        if self.backward and not self.backward.at_end:
            self.backward.pass_on()
        elif isinstance(self.tokens, Continuation):
            self.model.keep(self.tokens)
        self.walked = True

    @property
    def edges(self) -> Tensor:
        """The variants' edges in the current layer, as booleans (row, head, query, key). Unless
        variants name `heads`, one head stands for all. A token's edge to itself is never in it."""
        if "edges" not in self.masks:
            rows, width = self.ids.shape
            edges = torch.zeros(rows, 1, width, self.tokens.past.width + width, dtype=torch.bool)
            by_head = any(variant.heads is not None for variant in self.variants)
            shape = self.model.layers, rows, self.model.heads, width, 1
            heads = torch.zeros(shape if by_head else 0, dtype=torch.bool)
            for variant in self.variants:
                row, queries, keys, earlier = self.edge_index(variant)
                edges[row, 0, queries[:, None], keys] |= earlier
                if by_head and variant.heads is None:
                    heads[:, row, :, queries] = True
                elif variant.heads:
                    layer, head = torch.tensor(variant.heads).T[..., None]
                    heads[layer, row, head, queries] = True
            self.masks["edges"] = edges, heads
        edges, heads = self.masks["edges"]
        return edges & heads[self.layer] if len(heads) else edges

    def edge_index(self, variant: Variant) -> tuple[int, Tensor, Tensor, Tensor]:
        """The row, the destinations as queries, the sources as keys, and which pairs are edges."""
        if variant not in self.masks:
            row, keys = self.places[variant]
            reached = [p for p in variant.destinations if p >= variant.start]
            queries = torch.tensor(self.columns(variant, reached), dtype=torch.long)
            sources = [keys[p] for p in variant.sources if p < len(keys)]
            at = torch.tensor(sources, dtype=torch.long)
            self.masks[variant] = row, queries, at, at < queries[:, None] + self.tokens.past.width
        return self.masks[variant]

    def on_edges(self, attention: Attention) -> Iterator[tuple[Variant, EdgeWeights]]:
        """Each variant, with a layer's attention from its destinations to its sources."""
        for variant in self.variants:
            edges = EdgeWeights(attention, *self.edge_index(variant))
            if variant.heads is not None:
                kept = {head for layer, head in variant.heads if layer == attention.layer}
                edges.weights[[h for h in range(self.model.heads) if h not in kept]] = 0
            yield variant, edges

    def donated(self, layer: int) -> Tensor:
        """The donors' states of `component` in a layer, one for each of `positions`."""
        return self.donated_states[self.component, layer]

    def total(self, values: Tensor) -> Tensor:
        """From a value for each of `positions`, each variant's sum: (variant, ...)."""
        return torch.stack([some.sum(0) for some in values.split(self.counts)])

    def gradients(self, losses: Tensor, states: list[Tensor]) -> tuple[Tensor, ...]:
        """After a trace: the gradient of each variant's loss at these states of that trace."""
        if self.backward is None:
            raise RuntimeError("Give step.measure the argument gradients=True.")
        if self.backward.at_end:  # variants that share a row have one loss, which counts once
            once = {row: index for index, row in enumerate(self.rows)}
            self.backward.loss(losses[[*once.values()]].sum())
        return self.backward.gradients(states)
