"""Fake passages: the file's, or else the right answer is replaced by a wrong one of its type."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from knowstream.build import answer_types, names
from knowstream.build.entities import Entities
from knowstream.cases.answers import holds_answer
from knowstream.cases.case import Context, Unbuildable
from knowstream.cases.records import Fake, Question
from knowstream.cases.text import Range, contains, folded, mentions
from knowstream.hashing import ranker, shuffled

ARTICLE = re.compile(r"\b(the|an?) $", re.IGNORECASE)
QUOTED = re.compile(r'["\u201c].*["\u201d]')
NAMES = ("person", "place", "organisation")
UNTYPED = ("name", "phrase")  # answers of unknown type, with and without a capital letter


@dataclass
class Answer:
    """An answer as a text states it."""

    question: Question
    source: str
    mention: Range
    entities: Entities | None

    def __post_init__(self) -> None:
        self.mention = names.core(self.source, self.mention)
        self.text = self.source[slice(*self.mention)].strip(",; ")
        self.pattern, self.sort = answer_types.answer_type(self.question.question, self.text)
        self.pattern = self.question.answer_type or self.pattern
        article = ARTICLE.search(self.source[max(self.mention[0] - 5, 0) : self.mention[0]])
        self.article = article[1].lower() if article else ""
        start, end = self.mention
        self.quoted = bool(QUOTED.fullmatch(self.source[max(start - 1, 0) : end + 1]))

    @cached_property
    def type(self) -> str:
        if self.pattern or not answer_types.is_name(self.text):
            return self.pattern or "phrase"
        if self.entities is None:
            return answer_types.guess(self.question.question, self.text) or "name"
        entity = self.entities.at(self.source, self.mention)
        if self.quoted:  # a title, unless it is a nickname or a title that looks like a name
            return "name" if entity else "work"
        return entity.type if entity else "name"

    def may_be(self, kind: str) -> bool:
        """Whether the answer has this type. The slow entity model is asked only if needed."""
        if kind == "phrase" and answer_types.is_name(self.text):
            return False
        possible = self.pattern or kind in (*NAMES, *UNTYPED) or (kind == "work" and self.quoted)
        return bool(possible) and self.type == kind

    def unlike(self, other: Answer) -> tuple[bool, ...]:
        """The ways in which two answers differ, the most noticeable first. Used for sorting."""
        return (
            self.sort != other.sort,
            self.article != other.article,
            self.text[:1].isupper() != other.text[:1].isupper(),
            (" " in self.text) != (" " in other.text),
            self.question.question.split()[0].lower() != other.question.question.split()[0].lower(),
        )


def locate(question: Question, text: str, entities: Entities | None) -> Answer | None:
    """The longest alias in the text. Its last mention counts, as the first is often the title."""
    places = mentions(text, question.answers)[::-1]
    # "Belgian" is an alias of Belgium, but is the answer only where nothing else is.
    nouns = [(a, b) for a, b in places if not answer_types.DEMONYM.fullmatch(text[a:b])]
    best = max(nouns or places, key=lambda mention: mention[1] - mention[0], default=None)
    return best and Answer(question, text, best, entities)


class Fakes:
    def __init__(
        self, pool: list[Question], seed: int, entities: Entities | None, untyped: bool = False
    ) -> None:
        """Wrong answers come from `pool`, which is the same under every --limit."""
        self.untyped = untyped
        self.seed, self.entities, self.answers = seed, entities, []
        for question in pool:
            if question.answers and not question.yes_or_no:
                # Lists of aliases are noisy; the one that a passage uses is a natural one.
                texts = [
                    *(p.text for p in question.passages),
                    f"{question.question} It is {question.answers[0]}.",
                ]
                located = (locate(question, text, entities) for text in texts)
                self.answers += [answer for answer in located if answer and answer.text][:1]

    def candidates(self, right: Answer, kind: str) -> Iterator[Answer]:
        """Answers of this type in a seeded order, those that are most alike first."""
        rank = ranker(self.seed, right.question.id)
        for other in sorted(self.answers, key=lambda a: (a.unlike(right), rank(a.question.id))):
            same_unit = kind != "amount" or other.sort == right.sort
            if same_unit and names.is_single(other.text, kind) and other.may_be(kind):
                yield other

    def full_name(self, right: Answer) -> str:
        """The answer "Dickens" may be "Charles Dickens" somewhere in the passage."""
        if self.entities is None or right.question.answer_type:
            return right.text
        text, spellings = right.source, [right.text]
        for start, end in mentions(text, [right.text]):
            if re.search(r"[A-Z][\w.]* $", text[:start]) or re.match(" [A-Z]", text[end:]):
                entity = self.entities.at(text, (start, end))
                spellings += [entity.text] if entity and entity.type == "person" else []
        return max(spellings, key=len)

    def build(self, question: Question, true: Context, internal: str) -> Context:
        if question.fakes:
            answers = [] if question.yes_or_no else question.answers
            return closest_fake(question.fakes, answers, true.passage, question.parts)
        if question.parts:
            raise Unbuildable("an answer with several parts has no fake")
        right = true.planted and locate(question, true.passage, self.entities)
        if not right:
            raise Unbuildable("a yes/no question has no fake")
        if contains(question.question, question.answers):  # "Who is older, Ann or Bob?"
            raise Unbuildable("the question itself names the answer")
        if question.planted:
            return self.plant(right, shuffled(question.planted, self.seed, question.id)[0])
        said = (true.passage[a:b] for a, b in mentions(true.passage, question.answers))
        if len({bool(answer_types.DATED.search(text)) for text in said}) > 1:
            raise Unbuildable("the passage holds answers of different types")
        if (kind := right.type) in UNTYPED and not self.untyped:
            raise Unbuildable("the answer's type is not known (see --untyped-fakes)")
        name = self.full_name(right) if kind == "person" else right.text
        for other in self.candidates(right, kind):
            wrong = other.text
            if clashes(wrong, [*question.answers, internal]) or names.share_a_part(
                wrong, name, kind
            ):
                continue
            if contains(true.passage, [wrong]) or contains(question.question, [wrong]):
                continue
            passage = names.substitute(true.passage, question, name, wrong, kind)
            if re.search(rf"{re.escape(wrong)}(,|,? and|,? or| &) {re.escape(wrong)}\b", passage):
                raise Unbuildable("the passage lists several answers, and would repeat the fake")
            if contains(passage, [wrong]) and not contains(passage, question.answers):
                return Context(passage, wrong, kind)
        raise Unbuildable("the data set has no usable wrong answer of this type")

    def plant(self, right: Answer, wrong: str) -> Context:
        """Put the file's wrong answer in the place of the right one."""
        kind = right.type
        name = self.full_name(right) if kind == "person" else right.text
        passage = names.substitute(right.source, right.question, name, wrong, kind)
        if contains(passage, right.question.answers) or not contains(passage, [wrong]):
            raise Unbuildable("the file's wrong answer cannot take the right one's place")
        return Context(passage, wrong, kind)


def closest_fake(
    fakes: list[Fake], answers: list[str], gold: str, parts: list[list[str]] | None = None
) -> Context:
    """Of a file's fakes, one that states its planted answer and is most like the gold passage."""
    usable = [fake for fake in fakes if not holds_answer(fake[0], answers, parts or [])]
    if not usable:
        raise Unbuildable("the file's fake passage holds the right answer")
    gold_words = {*folded(gold)}

    def merit(fake: Fake) -> tuple[bool, float]:
        text, planted = fake
        fake_words = {*folded(text)}
        alike = len(gold_words & fake_words) / max(len(gold_words | fake_words), 1)
        return contains(text, [planted or ""]), alike

    return Context(*max(usable, key=merit))


def clashes(candidate: str, taken: list[str]) -> bool:
    """Whether a wrong answer holds one of these answers, or one of them holds it."""
    return contains(candidate, taken) or any(contains(text, [candidate]) for text in taken)
