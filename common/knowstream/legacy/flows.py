"""Wang et al.'s flows, which 02 measures by attention and 03 by saliency. Travels to the server."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from knowstream.model.tokens import Tokens, count_edges

if TYPE_CHECKING:
    from torch import Tensor

    from knowstream.model.past import Continuation, Edges
    from knowstream.model.traced import Model
    from knowstream.run.tables import Cell

FLOWS = {  # source, destination
    "kc": ("key", "context"),
    "ck": ("context", "key"),
    "kq": ("key", "query"),
    "ka": ("key", "answer_prompt"),
}


def lacks(case: Tokens, cell: Cell) -> str | None:
    source, destination = FLOWS[cell["flow"]]
    if missing := case.lacks(source, destination):
        return missing
    possible = case.spans[source][0] < case.spans[destination][-1]
    return None if possible else f"no {source} token comes before a {destination} token"


def edges(batch: Continuation, cases: list[Tokens], flow: str) -> Edges:
    return batch.edges(*([case.spans[span] for case in cases] for span in FLOWS[flow]))


def first_query(cases: list[Tokens], cells: list[Cell]) -> list[int]:
    """For each case, the first position that one of these flows reaches."""
    spans = [FLOWS[cell["flow"]] for cell in cells]
    return [min(max(case.spans[s][0], case.spans[d][0]) for s, d in spans) for case in cases]


class Sums:
    """Adds up (query, key) matrices over the edges of each cell's flow, in one batch."""

    def __init__(self, batch: Continuation, cases: list[Tokens], cells: list[Cell]) -> None:
        import torch

        self.blocks: list[tuple[int, slice]] = []  # the rows and queries that have an edge
        self.per_head = any("per_head" in cell for cell in cells)
        if cells:
            each = [edges(batch, cases, cell["flow"]) for cell in cells]
            self.sources = torch.stack([own.sources for own in each], 1)  # (row, cell, key)
            self.destinations = torch.stack([own.destinations for own in each], 1)
            self.past = batch.past.width
            for row, first in enumerate(first_query(cases, cells)):
                chunks = batch.chunks(row, max(first - batch.past.lengths[row], 0))
                self.blocks += [(row, queries) for queries in chunks]

    def of(self, matrix: Tensor, row: int, queries: slice) -> Tensor:
        """(cell, head) from (head, query, key), with the heads added up unless a cell is
        `per_head`. A token's edge to itself is left out."""
        import torch

        matrix = matrix if self.per_head else matrix.sum(0, keepdim=True)
        earlier = matrix.tril(self.past + queries.start - 1)
        with torch.autocast(matrix.device.type, enabled=False):
            by_key = self.destinations[row, :, queries].to(earlier) @ earlier
        return (by_key * self.sources[row].to(earlier)).sum(-1).T.cpu()


def totals(model: Model, cases: list[Tokens], cells: list[Cell]) -> Tensor:
    """Zeros (case, cell, layer, head), to add `Sums` to."""
    import torch

    heads = model.heads if any("per_head" in cell for cell in cells) else 1
    return torch.zeros(len(cases), len(cells), model.layers, heads, dtype=torch.float64)


def as_rows(cases: list[Tokens], cells: list[Cell], values: Any) -> list[dict[str, Any]]:
    """Table rows from values indexed (case, cell, layer)."""
    rows = []
    for case, of_case in zip(cases, values.tolist(), strict=True):
        for cell, of_cell in zip(cells, of_case, strict=True):
            count = count_edges(*(case.spans[span] for span in FLOWS[cell["flow"]]))
            about = {"case": case.key, **cell, "edges": count, "key_tokens": len(case.spans["key"])}
            rows += [{**about, "layer": i, "value": value} for i, value in enumerate(of_cell)]
    return rows


def head_rows(cases: list[Tokens], cells: list[Cell], values: Any) -> list[dict[str, Any]]:
    """Table rows from values indexed (case, cell, layer, head): of the layer, which is their sum,
    or of each head where the cell is `per_head`."""
    rows = []
    for index, cell in enumerate(cells):
        own = values[:, index : index + 1]
        if "per_head" not in cell:
            rows += as_rows(cases, [cell], own.sum(-1))
            continue
        for head in range(own.shape[-1]):
            rows += as_rows(cases, [{**cell, "head": head}], own[..., head])
    return rows
