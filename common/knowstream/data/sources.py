"""A data set, read in one pass: a seeded sample, and a pool of rows to draw from."""

from __future__ import annotations

import heapq
import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from knowstream.data.inputs import Input
from knowstream.data.records import Fact, Question, add_passages, read_fact, read_question
from knowstream.data.rows import FIELDS, Columns, Row, shared_columns
from knowstream.data.text import contains
from knowstream.errors import UserError, warn
from knowstream.hashing import digest, ranker

SAMPLE = Path(__file__).parent / "sample"
POOL = 2000  # rows from which wrong answers, random passages, fillers and sigma are drawn


@dataclass
class Source:
    """A data set holds questions or facts, never both. The pool does not depend on --limit."""

    name: str
    questions: list[Question] = field(default_factory=list)
    facts: list[Fact] = field(default_factory=list)
    pool: list[Any] = field(default_factory=list)
    read: int = 0  # rows
    corpus: Path | None = None  # the bundled questions come with one
    columns: dict[str, dict[str, Any]] = field(default_factory=dict)  # by id; in no hash

    def digest(self) -> str:
        return digest([asdict(record) for record in self.pool])


class Sample:
    """The records whose ids come first in a seeded order, and those that are `kept` anyway."""

    def __init__(self, size: int | None, seed: object, kept: Collection[str] = ()) -> None:
        self.size, self.rank, self.kept = size, ranker(seed), kept
        self.records: dict[str, Any] = {}
        self.heap: list[tuple[int, str]] = []  # the last in that order is on top

    def admits(self, name: str) -> bool:
        """Whether an id is in the sample so far. Admitting it can push another one out."""
        if name in self.records or self.size is None:
            return True
        heapq.heappush(self.heap, (-self.rank(name), name))
        if len(self.heap) <= self.size:
            return True
        _, dropped = heapq.heappop(self.heap)
        if dropped not in self.kept:
            self.records.pop(dropped, None)
        return dropped != name or name in self.kept

    def in_order(self) -> list[Any]:
        return [self.records[name] for name in sorted(self.records, key=self.rank)]


def read_sources(
    datasets: list[str],
    columns: Columns | None = None,
    limit: int | None = None,
    seed: int = 1,
    kept: Collection[str] = (),
) -> list[Source]:
    """`sample` stands for the bundled questions and facts. `kept` holds the run's ids so far."""
    columns = columns or Columns()
    inputs: dict[str, Input] = {}
    for dataset in datasets:
        named = {Input(dataset).name: Input(dataset)}
        if dataset == "sample" and not Path(dataset).is_file():
            files = {"sample-questions": "questions.jsonl", "sample-facts": "facts.json"}
            named = {name: Input(SAMPLE / file) for name, file in files.items()}
        for name in named.keys() & inputs.keys():
            raise UserError(f"Two data sets would both be called {name}. Rename one of the files.")
        inputs.update(named)
    sources = []
    for name, place in inputs.items():
        kept_ids = {i.removeprefix(f"{name}/") for i in kept if i.startswith(f"{name}/")}
        sources.append(read_source(place, name, columns, Sample(limit, seed, kept_ids)))
        if place.path == SAMPLE / "questions.jsonl":
            sources[-1].corpus = SAMPLE / "passages.jsonl"
    columns.check(*FIELDS.keys() - {"text", "title"})  # these may name columns of --corpus
    return sources


def read_source(place: Input, name: str, columns: Columns, sample: Sample) -> Source:
    source, pool, of_facts = Source(name), Sample(POOL, "pool"), None
    repeated = blank = 0
    ranks: dict[str, float] = {}
    for row in place.rows(columns, "question", "prompt"):
        if of_facts is None:
            of_facts = row.get("question") is None and row.get("prompt") is not None
        record = read_fact(row) if of_facts else read_question(row)
        source.read += 1
        if sample.admits(record.id):
            repeated += record.id in sample.records
            blank += take(sample, record, row)
            if place.path.parent != SAMPLE:
                further = row.further_columns(f"{name}/{record.id}")
                earlier = source.columns.get(record.id, further)
                source.columns[record.id] = shared_columns(earlier, further)
            if re.fullmatch(r"\d+", rank := row.line("rank") or ""):
                if int(rank) < ranks.get(record.id, 0):
                    raise row.error("a better `rank` follows a worse one; sort the rows by it")
                ranks[record.id] = int(rank)
        if pool.admits(record.id):
            take(pool, record, row)
            if isinstance(record, Question):
                thin_out(pool.records[record.id])
    if repeated:
        warn(f"{name}: {repeated} rows repeat a question or fact; their passages are joined to it.")
    if blank:
        warn(f"{name}: {blank} passages have no text, and are left out.")
    if not of_facts and not any(question.answers for question in sample.records.values()):
        warn(f"{name} has no answers, so nothing is scored. Name them with --columns answers=NAME.")
    setattr(source, "facts" if of_facts else "questions", sample.in_order())
    source.pool = pool.in_order()
    return source


def take(sample: Sample, record: Question | Fact, row: Row) -> int:
    """Add a row to the sample, joining its passages to those of earlier rows with its id.
    Returns how many of its passages had no text."""
    if isinstance(record, Fact):
        same = sample.records.setdefault(record.id, record) == record
    else:
        first = sample.records.setdefault(record.id, replace(record, passages=[], supporting=[]))
        same = replace(first, passages=[], supporting=[], ranked=True) == record
    if not same:
        raise row.error(f"an earlier, different row has the id {record.id}; make ids unique")
    return 0 if isinstance(record, Fact) else add_passages(first, row)


def thin_out(question: Question) -> None:
    """The pool keeps two passages: the first that holds the answer, and the last."""
    holding = next((p for p in question.passages if contains(p.text, question.answers)), None)
    question.passages = [*dict.fromkeys(filter(None, [holding, *question.passages[-1:]]))]
