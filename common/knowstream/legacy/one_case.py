"""Causal tracing of one case at a time, with a row per noise sample. Travels to the server.

05 traces whole batches with fork.py. It still offers these names, for programs that call them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from knowstream.model.past import Past
    from knowstream.model.tokens import Tokens
    from knowstream.model.traced import Model


class Branches:
    """One copy of the sequence from each of `starts` on, packed into a single row per sample.

    Restoring position p changes only positions from p on. So a branch attends to the corrupted run
    before its start, and to itself after it, and one pass gives the effect of every position.
    """

    def __init__(self, model: Model, case: Tokens, past: Past, starts: list[int]) -> None:
        import torch

        ids, self.target = case.forced(), torch.tensor(case.answers["target"])
        pairs = [(start, position) for start in starts for position in range(start, len(ids))]
        start, self.positions = torch.tensor(pairs).T
        earlier = torch.arange(len(ids))
        own = (start[:, None] == start) & (self.positions[:, None] >= self.positions)
        self.batch = past.then([ids + [ids[p] for _, p in pairs]] * len(past.lengths))
        self.batch.rewire(
            self.positions, torch.cat([earlier < start[:, None], own], 1), model.eager
        )
        self.distance = self.positions[:, None] - torch.cat([earlier, self.positions])
        end = len(case.prompt) - 1
        self.restored = (self.positions == start) | (start == end)  # `last` is a whole span
        self.scored = (self.positions >= end).nonzero().view(len(starts), -1)  # (branch, target)


def run(
    model: Model,
    branches: Branches,
    noise: Tensor,
    resume: tuple[int, Tensor] | None = None,
    restore: dict[tuple[str, int], Tensor] | None = None,
    record: dict[tuple[str, int], Tensor] | None = None,
) -> list[float]:
    """Each branch's p(target), averaged over the noise samples.

    `resume` gives a layer and its output, to start above it. `restore` gives states to write at
    the branches' starts. `record` is filled with every component's output at every layer.
    """
    found = []
    with model.trace(branches.batch):
        if resume is None:
            embeddings = model.embedding.output
            embeddings += noise[:, branches.positions - branches.batch.past.width].to(embeddings)
        else:
            model.resume(*resume)
        for layer in range(0 if resume is None else resume[0] + 1, model.layers):
            window = model.windows[layer]  # a packed mask cannot know a sliding window
            if window and window < branches.batch.past.width:
                model.cut(layer, branches.distance[None] >= window)
            for component in model.components:
                if record is not None:
                    record[component, layer] = model.output(component, layer).clone()
                if restore and (component, layer) in restore:
                    output = model.output(component, layer)
                    output[:, branches.restored] = restore[component, layer].to(output.device)
        final = model.norm.output[:, branches.scored]  # (sample, branch, target, d_model)
        logprobs = model.logprob(final, branches.target.expand(final.shape[:-1]))
        found.extend(logprobs.double().sum(-1).exp().mean(0).tolist())
    return found


def in_batches(starts: list[int], length: int, budget: int) -> list[list[int]]:
    """As many branches at a time as fit into `budget` tokens."""
    batches: list[list[int]] = [[]]
    for start in starts:
        if batches[-1] and sum(length - s for s in [*batches[-1], start]) > budget:
            batches.append([])
        batches[-1].append(start)
    return batches
