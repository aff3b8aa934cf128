"""How a table records what is known of its trace's fast way, so that each check is done once."""

from __future__ import annotations

import json
from collections.abc import Iterable

from knowstream.hashing import digest
from knowstream.model.proof import ANY_EXPERIMENT, DIFFERS, Proof, mark_of
from knowstream.run.record import COMPARED, SLOW, Cell, Record, Source, scope_of


class Checks:
    def __init__(self, proof: Proof, table: str, code: str, is_remote: bool) -> None:
        self.proof = proof
        self.table = table
        self.hash = digest(code, is_remote)  # A remote job has a fast way of its own.

    def name_of(self, cell: Cell) -> str:
        return json.dumps([self.table, cell])

    def sources(self, cells: Iterable[Cell], methods: Iterable[str]) -> set[Source]:
        """For the record. `methods` are the scopes of all rows that this code measures."""
        scopes = {self.name_of(cell): [scope_of(cell)] for cell in cells}
        if self.proof.why_slow:
            found = [(SLOW, ANY_EXPERIMENT, self.proof.why_slow)]
        else:  # So these also say that the table has rows of the fast way.
            found = [(COMPARED, name, mark) for name, mark in self.proof.compared]
        scopes[ANY_EXPERIMENT] = list(methods)
        return {
            Source(kind, text, self.hash, scope)
            for kind, name, text in found
            for scope in scopes.get(name, [])
        }

    def recall(self, record: Record, cells: Iterable[Cell], is_replaced: bool = False) -> None:
        """Take in what earlier commands have found. Rows that are replaced are checked again, but
        a fast way that has once given other numbers gets no second chance."""
        names = {scope_of(cell): self.name_of(cell) for cell in cells}
        for source in sorted(record.of_kind(COMPARED, SLOW)):
            if source.hash != self.hash or (is_replaced and DIFFERS not in source.name):
                continue
            if source.kind == SLOW:
                self.proof.why_slow = source.name
            else:
                self.proof.compared.add(mark_of(names.get(source.scope, ""), source.name))
