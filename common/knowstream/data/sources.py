"""Data sets and corpora as questions, facts and passages."""

from __future__ import annotations

import html
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from knowstream.data.files import Row, read_rows
from knowstream.errors import UserError
from knowstream.hashing import digest

SAMPLE = Path(__file__).parent / "sample"
ANSWER_FIELDS = ("answers", "answer", "golden_answers", "ground_truth")
ID_FIELDS = ("id", "_id", "question_id", "known_id")


@dataclass(frozen=True)
class Passage:
    title: str
    text: str

    def __str__(self) -> str:
        return f"{self.title}: {self.text}" if self.title else self.text


@dataclass
class Question:
    id: str
    question: str
    answers: list[str]
    subject: str | None = None
    passages: list[Passage] = field(default_factory=list)
    ranked: bool = True  # whether `passages` stand best first
    supporting: list[str] = field(default_factory=list)  # HotpotQA: the titles that it needs

    @property
    def yes_or_no(self) -> bool:
        return bool({a.lower() for a in self.answers} & {"yes", "no", "true", "false"})


@dataclass
class Fact:
    id: str
    prompt: str
    subject: str
    attribute: str
    relation: str | None
    template: str  # the relation's wording, with {} for the subject


@dataclass
class Source:
    """A data set. It holds questions or facts, never both."""

    name: str
    questions: list[Question] = field(default_factory=list)
    facts: list[Fact] = field(default_factory=list)
    corpus: list[Passage] = field(default_factory=list)
    repeated: int = 0  # rows that say the same as an earlier one

    def digest(self) -> str:
        records: list[Any] = [*self.questions, *self.facts]
        return digest([asdict(r) for r in records], [str(passage) for passage in self.corpus])


def read_sources(datasets: list[str], corpus: Path | None) -> list[Source]:
    """`sample` stands for the bundled questions, with their corpus, and the bundled facts."""
    passages = read_corpus(corpus) if corpus else []
    sources = []
    for dataset in datasets:
        if dataset == "sample" and not Path(dataset).is_file():
            own = passages or read_corpus(SAMPLE / "passages.jsonl")
            sources.append(read_source(SAMPLE / "questions.jsonl", "sample-questions", own))
            sources.append(read_source(SAMPLE / "facts.json", "sample-facts", []))
        else:
            sources.append(read_source(Path(dataset), dataset_name(Path(dataset)), passages))
    names = [source.name for source in sources]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"Two data sets would both be called {name}. Rename one of the files.")
    return sources


def dataset_name(path: Path) -> str:
    name = re.sub(r"(\.(jsonl?|ndjson|csv|tsv|txt))?(\.gz)?$", "", path.name, flags=re.IGNORECASE)
    return f"{name}-file" if name == "average" else name  # summaries keep that name for themselves


def read_source(path: Path, name: str, corpus: list[Passage]) -> Source:
    rows = read_rows(path)
    if rows[0].get("question") is None and rows[0].get("prompt") is not None:
        facts = [read_fact(row, name) for row in rows]
        source = Source(name, facts=distinct(facts, rows))
    else:
        questions = [read_question(row, name) for row in rows]
        source = Source(name, questions=distinct(questions, rows), corpus=corpus)
        if not corpus and not any(question.passages for question in questions):
            raise UserError(
                f"{path} has no passages (`ctxs` or `context`). Add --corpus FILE to retrieve them."
            )
    source.repeated = len(rows) - len(source.questions) - len(source.facts)
    return source


def distinct(records: list[Any], rows: list[Row]) -> list[Any]:
    first: dict[str, Any] = {}
    for record, row in zip(records, rows, strict=True):
        if first.setdefault(record.id, record) != record:
            raise row.error(f"an earlier, different row has the id {record.id}; make ids unique")
    return list(first.values())


def read_question(row: Row, dataset: str) -> Question:
    text = row.line("question")
    if text is None:
        raise row.error(
            f"no `question` (or, for a fact, `prompt`) among {', '.join(list(row.fields)[:8])}; "
            "docs/data.md lists the formats"
        )
    question = Question("", text, row.texts(*ANSWER_FIELDS), row.line("subject"))
    listed = row.get("ctxs", "context", "ctx", "passages", "passage")
    if listed is None:  # DPR's training files keep their lists apart
        lists = (row.get(name) or [] for name in ("positive_ctxs", "hard_negative_ctxs"))
        listed, question.ranked = [entry for entries in lists for entry in entries], False
    if isinstance(listed, dict) and "sentences" in listed:  # HotpotQA on the Hugging Face Hub
        listed = [list(pair) for pair in zip(listed["title"], listed["sentences"], strict=True)]
    for entry in listed if isinstance(listed, list) else [listed]:
        if isinstance(entry, list):  # HotpotQA: [title, sentences], in no order
            if len(entry) != 2 or not isinstance(entry[1], list):
                raise row.error("a paragraph must be [title, [sentences]]")
            entry = {"title": entry[0], "text": "".join(map(str, entry[1])), "is_supporting": False}
        fields = Row(entry if isinstance(entry, dict) else {"text": entry}, row.where)
        if passage := read_passage(fields):
            question.passages.append(passage)
            question.ranked &= "is_supporting" not in fields.fields
            if fields.get("is_supporting") is True:
                question.supporting.append(passage.title)
    question.passages = list(dict.fromkeys(question.passages))
    question.supporting = list(dict.fromkeys(question.supporting + supporting_titles(row)))
    question.id = f"{dataset}/{row.line(*ID_FIELDS) or digest(asdict(question))}"
    return question


def supporting_titles(row: Row) -> list[str]:
    facts = row.get("supporting_facts") or []
    try:
        titles = facts["title"] if isinstance(facts, dict) else [title for title, _ in facts]
    except (KeyError, TypeError, ValueError):
        raise row.error("`supporting_facts` must be a list of [title, sentence number]") from None
    return [html.unescape(row.as_text(title, "title")) for title in titles]


def read_passage(row: Row) -> Passage | None:
    """None for a passage with no text, which some retrievers return."""
    if not {"text", "contents"} & row.fields.keys():
        raise row.error("a passage needs a `text`, and may have a `title`")
    title, text = row.line("title"), row.line("text")
    if text is None and (contents := row.text("contents")):  # FlashRAG: title, line break, text
        first, _, rest = contents.partition("\n")
        title, text = (first.strip('"'), " ".join(rest.split())) if rest else (title, first)
    return Passage(html.unescape(title or ""), text) if text else None


def read_fact(row: Row, dataset: str) -> Fact:
    prompt, subject, attribute = (row.line(name) for name in ("prompt", "subject", "attribute"))
    if not (prompt and subject and attribute):
        raise row.error("a fact needs `prompt`, `subject` and `attribute`")
    if subject not in prompt:
        raise row.error(f"the subject {subject!r} is not in the prompt; spell it as it is there")
    name = row.line(*ID_FIELDS) or digest(prompt, subject, attribute)
    template = row.line("template")
    if not template or "{}" not in template:
        template = prompt.replace(subject, "{}", 1)
    return Fact(
        f"{dataset}/{name}",
        prompt,
        subject,
        attribute,
        row.line("relation_id", "relation"),
        template,
    )


def read_corpus(path: Path) -> list[Passage]:
    passages = dict.fromkeys(passage for row in read_rows(path) if (passage := read_passage(row)))
    if not passages:
        raise UserError(f"No passage in {path} has a text. Give a corpus with a `text` column.")
    return list(passages)
