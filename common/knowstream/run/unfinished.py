"""Experiments that a command has begun, and not finished."""

from __future__ import annotations

from typing import NamedTuple

from knowstream.run.contents import Contents, stored_record_and_skips
from knowstream.run.folder import Run
from knowstream.run.record import Cell, scope_of


class Unfinished(NamedTuple):
    """An experiment that a command has begun, and that its table holds only in part. Short prompts
    are measured first, so that part is no fair sample."""

    table: str
    cell: Cell
    share: str  # such as "24 of 80 cases"


def in_lines(experiments: list[Unfinished]) -> list[str]:
    """A line for those that have got equally far, with the values that they share."""
    cells: dict[tuple[str, str], list[Cell]] = {}
    for experiment in experiments:
        cells.setdefault((experiment.table, experiment.share), []).append(experiment.cell)
    lines = []
    for (table, share), (first, *others) in cells.items():
        shared = [name for name in first if all(cell.get(name) == first[name] for cell in others)]
        named = "".join(f", {name} {first[name]}" for name in shared)
        lines.append(f"{table}{named}: {share}")
    return lines


def unfinished(run: Run, table: str) -> list[Unfinished]:
    found = {}
    for request in run.ledger.record(table)[0].begun:
        contents = Contents(list(request["cells"][0]))
        contents.add_stored(run, table)
        contents.skips = stored_record_and_skips(run, table)[1]
        keys = {case.key for case in run.cases}.intersection(map(tuple, request["cases"]))
        for cell in request["cells"]:
            done = contents.count_done(keys, cell)
            if 0 < done < len(keys):
                found[scope_of(cell)] = Unfinished(table, cell, f"{done} of {len(keys)} cases")
    return list(found.values())
