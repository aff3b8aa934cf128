"""Wang et al.'s flows, which 02 measures by attention and 03 by saliency. Travels to the server."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from knowstream.model.tokens import Tokens, count_edges

if TYPE_CHECKING:
    from knowstream.model.batch import Batch, Edges
    from knowstream.tables import Cell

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


def edges(batch: Batch, cases: list[Tokens], flow: str) -> Edges:
    return batch.edges(*([case.spans[span] for case in cases] for span in FLOWS[flow]))


def as_rows(cases: list[Tokens], cells: list[Cell], values: Any) -> list[dict[str, Any]]:
    """Table rows from values indexed (case, cell, layer)."""
    rows = []
    for case, of_case in zip(cases, values.tolist(), strict=True):
        for cell, of_cell in zip(cells, of_case, strict=True):
            count = count_edges(*(case.spans[span] for span in FLOWS[cell["flow"]]))
            about = {"case": case.key, **cell, "edges": count, "key_tokens": len(case.spans["key"])}
            rows += [{**about, "layer": i, "value": value} for i, value in enumerate(of_cell)]
    return rows
