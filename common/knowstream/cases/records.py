"""Questions and facts, from rows in the layouts of many code bases."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any

from knowstream.cases.answers import holds_answer, read_answers, read_parts, read_planted
from knowstream.cases.passages import (
    MARKED_LISTS,
    TRAINING_LISTS,
    Passage,
    listed_in,
    marked_rows,
    passage_rows,
    read_passage,
    relevance,
    supporting_titles,
)
from knowstream.cases.rows import OddRow, Row, truth
from knowstream.cases.text import contains, folded, stated
from knowstream.files.json_rows import has_field
from knowstream.hashing import digest

# The fields that hold a file's labels. A record's hash leaves them out while they are empty.
LABELS = ("parts", "relevant", "irrelevant", "fakes", "planted")
GAP = "[ENTITY]"

Fake = tuple[str, str | None]  # a file's false passage, and the wrong answer that it states


@dataclass
class Question:
    id: str  # within its data set
    question: str
    answers: list[str]
    subject: str | None = None
    answer_type: str | None = None  # where the file gives one
    passages: list[Passage] = field(default_factory=list)
    ranked: bool = True  # whether `passages` stand best first
    supporting: list[str] = field(default_factory=list)  # HotpotQA: titles of the evidence
    parts: list[list[str]] = field(default_factory=list)  # if the answer has several: their aliases
    # The file's marks, kept only where they overrule what matching the answer would say.
    relevant: set[Passage] = field(default_factory=set)
    irrelevant: set[Passage] = field(default_factory=set)
    fakes: list[Fake] = field(default_factory=list)
    planted: list[str] = field(default_factory=list)  # wrong answers that come with no passage

    @property
    def yes_or_no(self) -> bool:
        said = {answer.lower().rstrip(".") for answer in self.answers}
        return bool(said) and said <= {"yes", "no", "true", "false"}

    def is_answered_by(self, passage: Passage) -> bool:
        """Whether a passage can be gold: it holds the whole answer, and no mark says otherwise."""
        holds = holds_answer(passage.text, self.answers, self.parts)
        is_ruled_out = holds and any(passage.text == marked.text for marked in self.irrelevant)
        return holds and not self.yes_or_no and not is_ruled_out

    def is_supported_by(self, passage: Passage) -> bool:
        """Whether a passage is part of a multi-hop question's evidence."""
        if not passage.title:
            return "" in self.supporting and passage in self.relevant
        return passage.title in self.supporting and passage not in self.irrelevant


@dataclass
class Fact:
    id: str
    prompt: str
    subject: str
    attribute: str
    relation: str  # if the file gives none, the template is used
    template: str  # the relation's wording, with {} for the subject
    passages: list[Passage] = field(default_factory=list)  # a context from the user's file
    fakes: list[Fake] = field(default_factory=list)
    planted: list[str] = field(default_factory=list)  # wrong attributes that come with no passage


def plain_record(record: Question | Fact) -> dict[str, Any]:
    """The values by which a run knows that its input is still the same."""
    return {
        name: sorted(map(str, value)) if isinstance(value, set) else value
        for name, value in asdict(record).items()
        if value or name not in LABELS
    }


def read_question(row: Row) -> Question:
    """The question without its passages. `add_passages` reads those, for sampled rows only."""
    text = row.line("question")
    if text is None:
        raise no_question(row)
    answers, kind = read_answers(row), row.line("answer_type")
    name, subject = row.line("id") or digest(text, answers), read_subject(row, text)
    return Question(name, text, answers, subject, kind and kind.lower(), parts=read_parts(row))


def no_question(row: Row) -> OddRow:
    paths = row.paths()
    nested = [path for path in paths if path.endswith(".question")]
    if row.names("question"):
        hint = "fill it in, or delete the row"
    elif len(nested) > 1 or any(map(lists_questions, row.fields.values())):
        hint = "if this object holds all the rows, save them as a list or as JSONL"
    elif nested:
        hint = f"add --columns question={nested[0]}"
    elif row.names("attribute") or row.fields.keys() & {"obj_label", "object", "obj"}:
        return row.error(
            'a fact needs a `prompt`, such as "The capital of {} is", and this row has only '
            f"{', '.join(paths[:8])}; add that column, and name the others with --columns "
            "subject=NAME,attribute=NAME"
        )
    else:
        hint = "name yours with --columns question=NAME"
        if row.names("text") or row.names("contents"):
            hint += ". If these are passages, the file goes to --corpus"
    return row.error(f"no `question` or cloze `prompt` among {', '.join(paths[:8])}; {hint}")


def lists_questions(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(lists_questions, value.values()))
    return isinstance(value, list) and len(value) > 1 and has_field(value, ["question"])


def read_subject(row: Row, question: str) -> str | None:
    """The row's `subject`, or else PopQA's article title, if the question contains it."""
    subject = row.line("subject")
    if subject and not contains(question, [subject]):
        row.warn_once(
            "subject",
            f"the subject {subject!r} is not in the question. Such rows are read without it",
        )
        subject = None
    article = row.line("s_wiki_title")
    return subject or (article and stated(question, [article, topic(article)]))


def topic(title: str) -> str:
    """An article's title without the closing brackets: "Emma (novel)" becomes "Emma"."""
    return re.sub(r" \([^()]*\)$", "", title)


def add_passages(question: Question, row: Row) -> int:
    """Give a question its row's passages and labels. Returns how many passages had no text.
    `settle` must follow once all of its rows are added."""
    given, blank = read_passages(row, tuple(question.answers))
    question.passages += given.passages
    question.ranked &= given.ranked
    question.supporting += given.supporting
    question.relevant |= given.relevant
    question.irrelevant |= given.irrelevant
    question.fakes += given.fakes
    question.planted += given.planted
    return blank


@lru_cache(maxsize=1)  # a row is checked first, and then added to both the sample and the pool
def read_passages(row: Row, answers: tuple[str, ...]) -> tuple[Question, int]:
    """A question that has only the row's passages and labels, and how many had no text."""
    given, blank = Question("", "", [*answers]), 0
    for entry, is_relevant in marked_rows(row, (*MARKED_LISTS,)):
        if (passage := read_passage(entry)) is None:
            blank += 1
            continue
        passage = filled_in(passage, row, answers)
        given.passages.append(passage)
        given.ranked &= "is_supporting" not in entry.fields
        if truth(entry.get("is_supporting")):
            given.supporting.append(passage.title)
        if is_relevant is not None:
            (given.relevant if is_relevant else given.irrelevant).add(passage)
    unranked = TRAINING_LISTS if row.get("passages") else MARKED_LISTS
    given.ranked &= not any(map(row.get, unranked))
    given.supporting = [*dict.fromkeys(given.supporting + supporting_titles(row))]
    given.fakes, given.planted = read_fakes(row, given.answers, given.passages)
    false = {text for text, _ in given.fakes}
    given.passages = [p for p in dict.fromkeys(given.passages) if str(p) not in false]
    return given, blank


def filled_in(passage: Passage, row: Row, answers: Sequence[str]) -> Passage:
    """Some files leave a gap in the passage, for the right answer or the planted one. Without a
    planted answer, the gap may as well be a name that was struck out."""
    if GAP not in passage.text:
        return passage
    if not (answers and read_planted(row)):
        raise row.error(
            f"a passage has the placeholder {GAP}; put the words in that it stands for. If it "
            "stands for the answer, you can instead name a wrong one with --columns planted=NAME"
        )
    return Passage(passage.title, passage.text.replace(GAP, answers[0]))


def read_fakes(
    row: Row, answers: list[str], passages: list[Passage]
) -> tuple[list[Fake], list[str]]:
    """The row's fake passages; or, if it has none, the wrong answers that are to be planted."""
    planted = read_planted(row)
    if planted and {*map(folded, planted)} <= {*map(folded, answers)}:
        planted = []
    texts = fake_texts(row)
    if planted and not texts and not any(contains(str(p), answers) for p in passages):
        texts = [text for text in map(str, passages) if contains(text, planted)]
    fakes = [(text, stated(text, planted) or next(iter(planted), None)) for text in texts]
    return fakes, [] if fakes else planted[:1]


def fake_texts(row: Row) -> list[str]:
    """The row's fakes. A counterfactual file's marks hold for them, so that a distractor is no fake
    and the paragraphs that support a multi-hop answer are one."""
    entries = [(entry, text) for entry in listed_in(row, "fake") if (text := read_passage(entry))]
    if not row.columns.counterfactual:
        return [str(text) for _, text in entries]
    titles = supporting_titles(row)
    needed = [str(p) for e, p in entries if p.title in titles or truth(e.get("is_supporting"))]
    usable = [str(text) for entry, text in entries if relevance(entry) is not False]
    return [" ".join(needed)] if needed else usable


def settle(question: Question) -> None:
    """Drop what several rows repeat, and the marks that matching the answer makes anyway."""
    question.passages = [*dict.fromkeys(question.passages)]
    question.supporting = [*dict.fromkeys(question.supporting)]
    question.fakes = [*dict.fromkeys(question.fakes)]
    question.planted = sorted({*question.planted})
    relevant, texts = question.relevant, {passage.text for passage in question.relevant}
    question.irrelevant = {p for p in question.irrelevant if p.text not in texts}
    if question.supporting:  # the evidence is known by its titles, if those tell it apart
        question.relevant = {p for p in relevant if not p.title or not question.is_supported_by(p)}
        question.irrelevant = {p for p in question.irrelevant if p.title in question.supporting}
    else:
        question.irrelevant = {p for p in question.irrelevant if contains(p.text, question.answers)}
        question.relevant = {p for p in relevant if not question.is_answered_by(p)}


def cloze_prompt(row: Row) -> str | None:
    """The row's `prompt`. CounterFact's has {} in the place of the subject."""
    prompt, subject = row.line("prompt"), row.line("subject")
    return prompt.replace("{}", subject, 1) if prompt and subject else prompt


def read_fact(row: Row) -> Fact:
    prompt, subject = cloze_prompt(row), row.line("subject")
    attribute = row.line("attribute") or next(iter(read_answers(row)), None)
    if not (prompt and subject and attribute):
        if any(map(lists_questions, row.fields.values())):
            raise no_question(row)
        raise row.error(
            "a row with a `prompt` is a cloze fact, and needs a `subject` and an `attribute`; name "
            "them with --columns subject=NAME,attribute=NAME, or if it is a question, add "
            "--columns question=prompt"
        )
    if subject not in prompt:
        raise row.error(f"the subject {subject!r} is not in the prompt; spell it as it is there")
    name, template = row.line("id") or digest(prompt, subject, attribute), row.line("template")
    if not template or template.count("{}") != 1:
        template = prompt.replace(subject, "{}", 1)
    contexts = [passage for entry in passage_rows(row) if (passage := read_passage(entry))]
    contexts = [filled_in(passage, row, [attribute]) for passage in contexts]
    joined = [Passage("", " ".join(map(str, contexts)))] if contexts else []  # as one passage
    fakes, planted = read_fakes(row, [attribute], joined)
    joined = [passage for passage in joined if passage.text not in dict(fakes)]
    relation = row.line("relation") or template
    return Fact(name, prompt, subject, attribute, relation, template, joined, fakes, planted)
