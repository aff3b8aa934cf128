"""What a script's trace is given: some variants, laid out for one pass. Travels to the server.

Tensors in a trace are (row, query, ...). In the fast way, variants can share a row, and a row holds
only the tokens that have to be computed again. So a fast trace finds its tokens through the batch.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from knowstream.model.attention import Attention, upload
from knowstream.model.backward import Backward
from knowstream.model.edges import EdgeList, EdgeWeights, totals
from knowstream.model.fork import Fork
from knowstream.model.mistakes import Mistake
from knowstream.model.past import Continuation
from knowstream.model.traced import Model
from knowstream.model.tree import Tree
from knowstream.model.variant import Variant

Place = tuple[int, Sequence[int]]  # a variant's row, and the key of each of its positions


class Batch:
    def __init__(
        self, model: Model, tokens: Fork | Tree | Continuation, places: dict[Variant, Place]
    ) -> None:
        self.model, self.tokens, self.places, self.members = model, tokens, places, [*places]
        self.variants: list[Any] = self.members  # as the trace sees them: see variant_views.py
        self.component: Any = self.members[0].component  # a name, or a tuple of names
        # For `Model.trace` and `Model.score`:
        self.ids, self.inputs, self.beyond = tokens.ids, tokens.inputs, tokens.beyond
        self.logits_to_keep: slice | int = slice(0)
        self.answers: list[list[int]] | None = [variant.answer for variant in places]
        self.ends = [(row, keys[-1] - tokens.past.width + 1) for row, keys in places.values()]
        # Each position's variant, row and column. A variant that names no token has them all.
        listed = [
            (owner, row, column)
            for owner, (v, (row, _)) in enumerate(places.items())
            for column in self.columns(v, v.positions or range(0 if v.destinations else v.length))
        ]
        self.listed = model.index(listed).view(-1, 3).T
        self.owners = [owner for owner, _, _ in listed]
        # What a pass does beside the script's own code. passes.py sets these.
        self.walk: Callable[[], Iterable[int]] = model.walk
        self.window: Container[int] = range(model.layers)
        self.after_layer: Callable[[int], None] = lambda layer: None
        self.backward: Backward | None = None
        self.donated_states: dict[Any, Tensor] = {}  # by component and layer
        self.patched_states: dict[Any, Tensor] = {}  # with first_order, `estimate` gives their:
        self.slopes: tuple[Tensor, ...] = ()
        self.changed: Tensor | None = None  # booleans (layer, variant): see `change_in`
        self.by_layer: tuple[Tensor, ...] = ()  # and which of the listed positions that leaves
        self.layer, self.walked = 0, False
        self.made: dict[Any, Any] = {}  # indices and masks, which all layers and passes share

    @property
    def traits(self) -> list[set[str]]:
        """For each variant, how its place in this pass differs from that of a variant alone."""
        if "traits" in self.made:
            return self.made["traits"]
        rows = [row for row, _ in self.ends]
        lasts = {row: index for index, row in enumerate(rows)}
        firsts = {row: rows.index(row) for row in lasts}
        longest_answer = max(len(variant.answer) for variant in self.members)
        self.made["traits"] = traits = []
        for index, variant in enumerate(self.members):
            row, end = self.ends[index]
            named = variant.positions or variant.destinations or range(variant.length)
            traced = [position for position in named if position >= variant.start]
            held = len(self.columns(variant, traced))
            has = {
                "after another case": variant.case.key != self.members[0].case.key,
                "with its tokens in several pieces": 0 < held < len(traced),
                "after another row": row > 0,
                "before another row": row < rows[-1],
                "after another variant in its row": index > firsts[row],
                "before another variant in its row": index < lasts[row],
                "with its tokens moved": end != variant.length,
                "before the end of its row": end < self.ids.shape[1],
                "beside a longer answer": len(variant.answer) < longest_answer,
            }
            traits.append({trait for trait in has if has[trait]})
        return traits

    def columns(self, variant: Variant, positions: Iterable[int]) -> list[int]:
        """Where positions lie among the row's queries. Those outside this pass are left out."""
        keys, before = self.places[variant][1], self.tokens.past.width
        return [keys[p] - before for p in positions if p < len(keys) and keys[p] >= before]

    def change_in(self, windows: list[range]) -> None:
        """Give each variant a window of its own. In a layer, the positions and the edges
        are then only those of the variants whose window holds that layer."""
        self.window, self.changed = {layer for window in windows for layer in window}, None
        if len({*windows}) > 1:
            inside = [[layer in window for window in windows] for layer in range(self.model.layers)]
            self.changed = self.model.index(inside).bool()
            # Indexing with booleans would wait for the GPU, to learn how many of them are true.
            listed = torch.tensor(inside)[:, self.owners]
            self.by_layer = self.model.index(listed.nonzero()[:, 1]).split(listed.sum(1).tolist())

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
        if isinstance(self.tokens, Continuation):
            if self.backward and not self.backward.at_end:
                self.backward.pass_on(self.tokens)
            self.model.keep(self.tokens)
        self.walked = True

    @property
    def current(self) -> Tensor | slice:
        """Which of the listed positions belong to the current layer."""
        return slice(None) if self.changed is None else self.by_layer[self.layer]

    @property
    def positions(self) -> tuple[Tensor, Tensor]:
        """The variants' positions, as an index into (row, query)."""
        _, rows, columns = self.listed[:, self.current]
        return rows, columns

    def donated(self, layer: int, component: str = "") -> Tensor:
        """The donors' states in a layer, one for each of `positions`. Of several, name the one."""
        return self.donated_states[component or self.component, layer][self.current]

    def per_position(self, label: str, like: Tensor) -> Tensor:
        """The variants' values of a label, one for each of `positions`, in the precision and on the
        device of `like`. Numbers come as (position, 1), and vectors as (position, length)."""
        if (name := ("label", label, like.device)) not in self.made:
            values = [torch.as_tensor(getattr(variant, label)) for variant in self.members]
            self.made[name] = upload(torch.stack(values).view(len(values), -1), like.device)
        return self.made[name][self.listed[0, self.current]].to(like.dtype)

    def total(self, values: Tensor) -> Tensor:
        """From a value for each of `positions`, each variant's sum: (variant, ...)."""
        return totals(values, self.listed[0, self.current], len(self.members))

    @property
    def scored_places(self) -> Tensor:
        if "scored" not in self.made:
            self.made["scored"] = self.model.scored_places(self.ends, self.answers or [])
        return self.made["scored"]

    def ends_of(self, variant: Variant) -> tuple[int, Tensor, Tensor]:
        """A variant's row, its destinations as queries and its sources as keys."""
        row, keys = self.places[variant]
        queries = self.columns(variant, (p for p in variant.destinations if p >= variant.start))
        sources = [keys[p] for p in variant.sources if p < len(keys)]
        return row, torch.tensor(queries, dtype=torch.long), torch.tensor(sources, dtype=torch.long)

    def heads(self) -> Tensor | None:
        """Booleans (layer, variant, head), unless all variants have all heads."""
        if all(variant.heads is None for variant in self.members):
            return None
        heads = torch.zeros(self.model.layers, len(self.members), self.model.heads).bool()
        for index, variant in enumerate(self.members):
            if variant.heads is None:
                heads[:, index] = True
            elif variant.heads:
                layer, head = torch.tensor(variant.heads).T
                heads[layer, index, head] = True
        return heads

    @property
    def edges(self) -> Tensor:
        """The variants' edges in the current layer, as booleans (row, head, query, key). Unless
        variants name `heads`, one head stands for all. A token's edge to itself is never in it."""
        if "edges" not in self.made:
            (rows, width), before = self.ids.shape, self.tokens.past.width
            edges = torch.zeros(rows, 1, width, before + width, dtype=torch.bool)
            owners = torch.zeros(rows, width, dtype=torch.long)  # each destination's variant
            for index, variant in enumerate(self.members):
                row, queries, keys = self.ends_of(variant)
                edges[row, 0, queries[:, None], keys] |= keys < queries[:, None] + before
                owners[row, queries] = index
            made = edges, owners, self.heads()
            self.made["edges"] = [m if m is None else upload(m, self.model.home) for m in made]
        edges, owners, heads = self.made["edges"]
        if self.changed is not None:
            edges = edges & self.changed[self.layer][owners][:, None, :, None]
        return edges if heads is None else edges & heads[self.layer][owners].mT[..., None]

    def on_edges(self, attention: Attention, **labels: Any) -> EdgeWeights:
        """A layer's attention on the edges of all variants, or of those with these labels."""
        if (name := ("on_edges", *labels.items())) not in self.made:
            ends = []
            for variant in self.members:
                row, queries, keys = self.ends_of(variant)
                wanted = all(getattr(variant, label) == value for label, value in labels.items())
                ends.append((row, queries if wanted else queries[:0], keys))
            shape, before = self.ids.shape, self.tokens.past.width
            self.made[name] = EdgeList(ends, shape, before, self.heads(), self.model.home)
        edges = EdgeWeights(attention, self.made[name])
        if self.changed is not None:
            inside = self.changed[attention.layer][edges.edges.owners]
            edges.weights *= inside[:, None].to(edges.weights.device)
        return edges

    def gradients(self, losses: Tensor, states: list[Tensor]) -> tuple[Tensor, ...]:
        """At the end of a trace: the gradient of each variant's loss at these states, which are
        in the order in which the model computed them."""
        if self.backward is None:
            raise Mistake("Give step.measure the argument gradients=True.")
        if self.backward.at_end:  # variants that share a row have one loss, which counts once
            once = {row: index for index, (row, _) in enumerate(self.ends)}
            self.backward.loss(losses[self.model.index([*once.values()])].sum())
        return self.backward.in_trace(states)

    def estimate(self, results: Tensor) -> None:
        """At the end of a trace: with first_order, take the gradient of its results."""
        if self.patched_states:
            self.slopes = self.gradients(results, [*self.patched_states.values()])
