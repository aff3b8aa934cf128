"""Questions, facts and passages, from rows in the layouts of many code bases."""

from __future__ import annotations

import html
import re
from dataclasses import dataclass, field
from typing import Any

from knowstream.data.rows import Row, filled
from knowstream.data.text import contains, stated
from knowstream.hashing import digest

TRAINING_LISTS = ("positive_ctxs", "hard_negative_ctxs", "negative_ctxs")  # DPR's; unranked
NUMBERED = re.compile(r"(passage|ctx|context)_?\d+")


@dataclass(frozen=True)
class Passage:
    title: str
    text: str

    def __str__(self) -> str:
        return f"{self.title}: {self.text}" if self.title else self.text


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

    @property
    def yes_or_no(self) -> bool:
        said = {answer.lower().rstrip(".") for answer in self.answers}
        return bool(said) and said <= {"yes", "no", "true", "false"}


@dataclass
class Fact:
    id: str
    prompt: str
    subject: str
    attribute: str
    relation: str  # if the file gives none, the template is used
    template: str  # the relation's wording, with {} for the subject
    passages: list[Passage] = field(default_factory=list)  # a context from the user's file


def read_question(row: Row) -> Question:
    """The question without its passages. `add_passages` reads those, for sampled rows only."""
    text = row.line("question")
    if text is None:
        hint = "name yours with --columns question=NAME"
        if row.names("text") or row.names("contents"):
            hint = "a file of passages goes to --corpus"
        elif row.names("question"):
            hint = "fill it in, or delete the row"
        raise row.error(f"no `question` among {', '.join(list(row.fields)[:8])}; {hint}")
    answers, kind = read_answers(row), row.line("answer_type")
    name = row.line("id") or digest(text, answers)
    return Question(name, text, answers, read_subject(row, text), kind and kind.lower())


def read_subject(row: Row, question: str) -> str | None:
    """The row's `subject`, or else PopQA's article title if the question contains it."""
    subject = row.line("subject")
    if subject and not contains(question, [subject]):
        raise row.error(f"the subject {subject!r} is not in the question; copy it from there")
    article = row.line("s_wiki_title")
    return subject or (article and stated(question, [article, topic(article)]))


def topic(title: str) -> str:
    """An article's title without the closing brackets: "Emma (novel)" becomes "Emma"."""
    return re.sub(r" \([^()]*\)$", "", title)


def read_answers(row: Row) -> list[str]:
    def flatten(value: Any) -> list[Any]:
        if isinstance(value, dict):  # SQuAD has `text`; TriviaQA a `value` and `aliases`
            named = row.within(value).fields
            if parts := [named[name] for name in ("text", "value", "aliases") if name in named]:
                return flatten(parts)
        if isinstance(value, list | tuple):
            return [answer for part in value for answer in flatten(part)]
        return [value] if filled(value) else []

    def column(name: str) -> list[str]:
        value = row.fields.get(name)
        if isinstance(value, str) and re.fullmatch(r"\s*\d+\.0\s*", value):
            value = value.strip()[:-2]  # pandas writes 1815 as 1815.0 in a column with a gap
        texts = (row.as_text(answer, "answers") for answer in flatten(row.parsed(value, "answers")))
        return [" ".join(text.split()) for text in texts if text]

    # In an evaluation file, `answer` can be a model's and `ground_truth` the right one.
    by_column = {name: column(name) for name in row.names("answers")}
    answers = max(by_column.values(), key=len, default=[])
    if any(not set(others) <= set(answers) for others in by_column.values()):
        raise row.rivals("answers", [name for name, texts in by_column.items() if texts])
    return list(dict.fromkeys(answers + column("answer_aliases") + column("aliases")))


def add_passages(question: Question, row: Row) -> int:
    """Give a question its row's passages. Returns how many of them had no text."""
    entries, blank = passage_rows(row), 0
    question.ranked &= not any(map(row.get, TRAINING_LISTS))
    for entry in entries:
        passage = read_passage(entry)
        blank += passage is None
        if passage and passage not in question.passages:
            question.passages.append(passage)
            question.ranked &= "is_supporting" not in entry.fields
            if entry.get("is_supporting") in (True, "True", "true"):
                question.supporting.append(passage.title)
    question.supporting = list(dict.fromkeys(question.supporting + supporting_titles(row)))
    return blank


def passage_rows(row: Row) -> list[Row]:
    numbered = next(filter(NUMBERED.fullmatch, row.fields), None)
    if numbered and not row.mapped.keys() & {"passages", "text"}:
        raise row.error(
            f"`{numbered}` is one of several passage columns; give each passage a line of its own, "
            "or choose one with --columns passages=NAME"
        )
    entries = [entry for name in ("passages", *TRAINING_LISTS) for entry in listed_in(row, name)]
    return entries or ([row] if row.get("text") else [])


def listed_in(row: Row, name: str) -> list[Row]:
    listed = row.structure(name)
    if listed is None:
        return []
    if not isinstance(listed, list | dict):  # one text, whose title is a column of its own
        return [row.within({"title": row.get("title"), "text": listed})]
    if isinstance(listed, dict) and all(isinstance(v, list) for v in listed.values()):
        if len({len(values) for values in listed.values()}) != 1:  # the Hub stores columns
            raise row.error("the passages' titles and texts differ in number")
        cells = zip(*listed.values(), strict=True)
        listed = [dict(zip(listed, entry, strict=True)) for entry in cells]
    entries = []
    for entry in listed if isinstance(listed, list) else [listed]:
        if isinstance(entry, list | tuple):
            if len(entry) != 2 or not isinstance(entry[1], list):
                raise row.error("a paragraph must be [title, [sentences]]")
            entry = {"title": entry[0], "sentences": entry[1]}
        if isinstance(entry, dict) and isinstance(entry.get("sentences"), list):
            sentences = [*map(str, entry["sentences"])]  # HotpotQA's begin with a space
            text = ("" if any(s.startswith(" ") for s in sentences[1:]) else " ").join(sentences)
            entry = {"is_supporting": False, **entry, "text": text}  # which marks them as unranked
        entries.append(row.within(entry if isinstance(entry, dict) else {"text": entry}))
    return entries


def supporting_titles(row: Row) -> list[str]:
    facts = row.structure("supporting_facts") or []
    try:
        titles = facts["title"] if isinstance(facts, dict) else [title for title, _ in facts]
    except (KeyError, TypeError, ValueError):
        raise row.error("`supporting_facts` must be a list of [title, sentence number]") from None
    return [html.unescape(row.as_text(title, "title")) for title in titles]


def read_passage(row: Row) -> Passage | None:
    """None for a passage with no text, which some retrievers return."""
    if not (row.names("text") or row.names("contents")):
        raise row.error("a passage needs a `text`; name yours with --columns text=NAME")
    title, text = row.line("title"), row.line("text")
    if text is None and (contents := row.text("contents")):  # FlashRAG: title, line break, text
        first, _, rest = contents.partition("\n")
        title, text = (first.strip('"'), " ".join(rest.split())) if rest else (title, first)
    return Passage(html.unescape(title or ""), text) if text else None


def read_fact(row: Row) -> Fact:
    prompt, subject = row.line("prompt"), row.line("subject")
    attribute = row.line("attribute") or next(iter(read_answers(row)), None)
    if not (prompt and subject and attribute):
        raise row.error(
            "a row with a `prompt` is a cloze fact, and needs a `subject` and an `attribute`; if "
            "it is a question, add --columns question=prompt"
        )
    if subject not in prompt:
        raise row.error(f"the subject {subject!r} is not in the prompt; spell it as it is there")
    name, template = row.line("id") or digest(prompt, subject, attribute), row.line("template")
    if not template or "{}" not in template:
        template = prompt.replace(subject, "{}", 1)
    contexts = [passage for entry in passage_rows(row) if (passage := read_passage(entry))]
    joined = [Passage("", " ".join(map(str, contexts)))] if contexts else []  # as one passage
    return Fact(
        name, prompt, subject, attribute, row.line("relation") or template, template, joined
    )
