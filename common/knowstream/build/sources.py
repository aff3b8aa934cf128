"""A data set, read in one pass: a seeded sample, and a pool of rows to draw from."""

from __future__ import annotations

import heapq
import re
from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from knowstream.cases.documents import SAMPLE
from knowstream.cases.inputs import Input
from knowstream.cases.records import (
    Fact,
    Question,
    add_passages,
    plain_record,
    read_fact,
    read_passages,
    read_question,
    settle,
)
from knowstream.cases.rows import FIELDS, Columns, OddRow, OddRows, Row, shared_columns
from knowstream.cases.text import contains
from knowstream.errors import UserError, warn
from knowstream.hashing import digest, ranker

POOL = 2000  # rows from which wrong answers, random passages, fillers and sigma are drawn
SENTENCE = 6  # an answer of this many words is seldom in a passage word for word
# What the rows of one question, or of one fact, must agree on.
SAME_IN_ALL_ROWS: tuple[str, ...] = ("question", "answers", "parts", "subject", "answer_type")
SAME_IN_ALL_ROWS += ("prompt", "attribute", "relation", "template")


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
    odd: int = 0  # rows that could not be read

    def digest(self) -> str:
        return digest([plain_record(record) for record in self.pool])


class Sample:
    """The records whose ids come first in a seeded order, and those that are `kept` anyway."""

    def __init__(self, size: int | None, seed: object, kept: Collection[str] = ()) -> None:
        self.size, self.rank, self.kept = size, ranker(seed), kept
        self.records: dict[str, Any] = {}
        self.heap: list[tuple[int, str]] = []  # the last in that order is on top

    def has_room_for(self, name: str) -> bool:
        """Whether `admits` would say yes. This changes nothing."""
        if name in self.records or name in self.kept or self.size is None:
            return True
        return len(self.heap) < self.size or (-self.rank(name), name) > self.heap[0]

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
    odd, repeated, blank = OddRows(), 0, 0
    ranks: dict[str, float] = {}
    for row in place.rows(columns, *columns.header_words()):
        source.read += 1
        if not pool.records:  # the first row that can be read decides
            of_facts = row.get("question") is None and row.get("prompt") is not None
            if of_facts and columns.counterfactual:
                raise row.refusal(
                    "--counterfactual is for questions, and a `prompt` is a cloze fact; name its "
                    "wrong attribute with --columns planted=NAME, or add --columns question=prompt"
                )
        try:
            record = read_fact(row) if of_facts else read_question(row)
            if not (sample.has_room_for(record.id) or pool.has_room_for(record.id)):
                continue
            if isinstance(record, Question):  # so that an odd row takes no other's place
                read_passages(row, tuple(record.answers))
            further = row.further_columns(f"{name}/{record.id}", "planted")
            rank = row.line("rank") or ""
        except OddRow as error:
            odd.add(error, source.read)
            continue
        if sample.admits(record.id):
            repeated += record.id in sample.records
            blank += take(sample, record, row)
            if place.path.parent != SAMPLE:
                earlier = source.columns.get(record.id, further)
                source.columns[record.id] = shared_columns(earlier, further)
            if re.fullmatch(r"\d+", rank):
                if int(rank) < ranks.get(record.id, 0):
                    raise row.refusal("a better `rank` follows a worse one; sort the rows by it")
                ranks[record.id] = int(rank)
        if pool.admits(record.id):
            take(pool, record, row)
            if isinstance(record, Question):
                thin_out(pool.records[record.id])
    odd.report(source.read)
    source.odd, source.pool = odd.count, pool.in_order()
    setattr(source, "facts" if of_facts else "questions", sample.in_order())
    for question in source.questions:
        settle(question)
    if columns.counterfactual and not any(question.fakes for question in source.questions):
        raise UserError(
            f"--counterfactual needs false passages, and {name} has none. Name their column with "
            "--columns fake=NAME."
        )
    if repeated:
        warn(f"{name}: {repeated} rows repeat a question or fact; their passages are joined to it.")
    if blank:
        warn(f"{name}: {blank} passages have no text, and are left out.")
    warn_of_answers(source)
    return source


def warn_of_answers(source: Source) -> None:
    name, questions = source.name, source.questions
    if questions and not any(question.answers or question.fakes for question in questions):
        warn(f"{name} has no answers, so nothing is scored. Name them with --columns answers=NAME.")
    unmatched = sum(
        min(len(answer.split()) for answer in q.answers) >= SENTENCE
        and not any(contains(passage.text, q.answers) for passage in q.passages)
        for q in questions
        if q.answers and not (q.relevant or q.supporting)
    )
    if 2 * unmatched > len(questions):
        warn(
            f"{name}: {unmatched} answers are sentences that no passage holds word for word, so a "
            "passage that answers the question can become a negative. Give short answers, or name "
            "the relevant passages with --columns positives=NAME."
        )
    with_fakes = [question.fakes for question in questions if question.fakes]
    unstated = sum(
        not any(contains(text, [planted or ""]) for text, planted in fakes) for fakes in with_fakes
    )
    if unstated:
        warn(
            f"{name}: the fakes of {unstated} of {len(with_fakes)} questions have no `planted` "
            "answer, or do not hold it word for word."
        )


def take(sample: Sample, record: Question | Fact, row: Row) -> int:
    """Add a row to the sample, joining its passages to those of earlier rows with its id.
    Returns how many of its passages had no text."""
    if (first := sample.records.get(record.id)) is None:
        first = sample.records[record.id] = deepcopy(record)
    elif any(vars(first).get(name) != vars(record).get(name) for name in SAME_IN_ALL_ROWS) or (
        isinstance(record, Fact) and first.passages != record.passages
    ):
        raise row.refusal(f"an earlier, different row has the id {record.id}; make ids unique")
    if isinstance(first, Question):
        return add_passages(first, row)
    first.fakes = [*dict.fromkeys(first.fakes + record.fakes)]
    first.planted = sorted({*first.planted, *record.planted})
    return 0


def thin_out(question: Question) -> None:
    """The pool keeps no labels, and two passages: the first that holds the answer, and the last."""
    passages = [*dict.fromkeys(question.passages)]
    holding = next((p for p in passages if contains(p.text, question.answers)), None)
    question.passages = [*dict.fromkeys(filter(None, [holding, *passages[-1:]]))]
    question.supporting = [*dict.fromkeys(question.supporting)]
    question.relevant, question.irrelevant, question.fakes, question.planted = set(), set(), [], []
