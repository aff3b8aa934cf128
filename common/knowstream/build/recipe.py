"""Step 01's choices. All of them shape the cases, so a run never mixes two recipes."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from knowstream.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """01_build_passages.py says what each option means."""

    retriever: str | None
    encoder: str | None
    prefixes: tuple[str, str] | None
    rerank: str | None
    rerank_depth: int
    top_k: int
    ner: str
    untyped_fakes: bool
    subjects: str
    contexts: str | None
    writer: str | None
    segments: int
    attribute_segment: int | None
    passages: int = 1
    gold_position: tuple[int, ...] | None = None
    counterfactual: bool = False

    def __post_init__(self) -> None:
        if self.contexts == "template":  # the manual gives both names
            object.__setattr__(self, "contexts", "other-subjects")
        if self.place >= self.segments:
            raise UserError(f"--attribute-segment counts from 0; give one below {self.segments}.")
        if self.gold_position and self.passages == 1:
            raise UserError("--gold-position needs several passages. Add --passages, such as 10.")
        if max(self.positions) >= self.passages:
            raise UserError(f"--gold-position counts from 0; give ones below {self.passages}.")
        if (self.contexts == "generate") != bool(self.writer):
            raise UserError("--contexts generate and --writer MODEL go together. Give both.")
        if (self.encoder or self.prefixes) and self.retriever != "dense":
            raise UserError("--encoder and --prefixes are for --retriever dense. Add that.")

    @property
    def place(self) -> int:
        return self.segments // 2 if self.attribute_segment is None else self.attribute_segment

    @property
    def positions(self) -> list[int]:
        return sorted({*(self.gold_position or (0, (self.passages - 1) // 2, self.passages - 1))})

    def as_row(self) -> dict[str, Any]:
        """Its choices. Those that older runs lack are left out while they are not used."""
        row = asdict(self) | {"gold_position": self.positions}
        if self.contexts == "other-subjects":
            row["contexts"] = "template"  # its earlier name, by which stored runs know it
        unused = [] if self.passages > 1 else ["passages", "gold_position"]
        unused += [] if self.counterfactual else ["counterfactual"]
        return {name: value for name, value in row.items() if name not in unused}
