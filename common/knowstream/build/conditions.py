"""The passages that a question's conditions can take. 01_build_passages.py chooses among them."""

from __future__ import annotations

import random
import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from knowstream.build import names
from knowstream.build.answer_types import asks_for_a_person
from knowstream.build.corpus import Corpus
from knowstream.build.entities import Entities
from knowstream.build.fakes import Fakes
from knowstream.cases.answers import holds_answer
from knowstream.cases.case import Context, Unbuildable
from knowstream.cases.passages import Passage
from knowstream.cases.records import Question
from knowstream.cases.text import contains, stated
from knowstream.hashing import number, shuffled

RANDOM_DRAWS = 200


class QuestionContexts:
    """Everything is drawn from the pool or the corpus, by the seed and the question's id alone."""

    def __init__(
        self,
        pool: list[Question],
        rankings: dict[str, list[Passage]],
        seed: int,
        corpus: Corpus | None = None,
        entities: Entities | None = None,
        untyped_fakes: bool = False,
    ) -> None:
        self.pool, self.rankings, self.seed, self.entities = pool, rankings, seed, entities
        self.untyped_fakes = untyped_fakes
        self.others = corpus or sorted({p for question in pool for p in question.passages}, key=str)

    @cached_property
    def fakes(self) -> Fakes:
        return Fakes(self.pool, self.seed, self.entities, self.untyped_fakes)

    def beside(self, question: Question, condition: str, first: Context, count: int) -> list[str]:
        """`count` passages to stand beside the first: the best negatives, or more of its kind."""
        ranking = choice = self.rankings[question.id]
        if condition == "random":
            choice = [p for p in draws(self.others, self.seed, question.id) if p not in ranking]
        elif condition == "hard_minus":
            choice = shuffled(ranking[(len(ranking) + 1) // 2 :], self.seed, question.id)
        texts = dict.fromkeys(
            str(passage)
            for passage in choice
            if condition == "retrieved" or is_negative(passage, question)
        )
        planted = [first.planted or ""]
        others = [text for text in texts if text != first.passage and not contains(text, planted)]
        if len(others) < count:
            raise Unbuildable(f"fewer than {count} further passages suit it; lower --passages")
        return others[:count]


def draws(passages: Corpus | list[Passage], seed: int, name: str) -> Iterator[Passage]:
    generator = random.Random(number(seed, name, "random"))
    for _ in range(RANDOM_DRAWS if len(passages) else 0):
        yield passages[int(generator.random() * len(passages))]


def is_negative(passage: Passage, question: Question) -> bool:
    if passage in question.relevant or question.is_supported_by(passage):
        return False
    # A retriever may return a relevant text under a title, or cut in other places.
    if any(p.text in passage.text or passage.text in p.text for p in question.relevant):
        return False
    if contains(str(passage), question.answers):
        return False
    # "Kaley Cuoco" gives away the answer "Kaley Christine Cuoco".
    people = question.answers if asks_for_a_person(question.question) else []
    surnames = {part for name in people for part in names.parts(name, "person")[1:]}
    telling = (re.escape(name) for name in surnames if not contains(question.question, [name]))
    return not any(re.search(rf"\b{name}\b", str(passage)) for name in telling)


class Candidates:
    """What step 01 chooses one question's passages from."""

    def __init__(self, contexts: QuestionContexts, question: Question, internal: str) -> None:
        self.contexts, self.question = contexts, question
        self.internal = internal  # the model's closed-book answer

    @property
    def ranking(self) -> list[Passage]:
        """The retrieved passages, best first."""
        if not (ranking := self.contexts.rankings[self.question.id]):
            raise Unbuildable("no passage was retrieved")
        return ranking

    def unrelated(self) -> Iterator[Passage]:
        """Random passages that were not retrieved for this question."""
        drawn = draws(self.contexts.others, self.contexts.seed, self.question.id)
        return (p for p in drawn if p not in self.contexts.rankings[self.question.id])

    def with_answer(self, passages: Iterable[Passage]) -> list[Passage]:
        """Those that hold the whole answer, unless the file marks them as not relevant."""
        return [passage for passage in passages if self.question.is_answered_by(passage)]

    def without_answer(self, passages: Iterable[Passage]) -> list[Passage]:
        return [passage for passage in passages if is_negative(passage, self.question)]

    def shuffled(self, passages: list[Passage]) -> list[Passage]:
        return shuffled(passages, self.contexts.seed, self.question.id)

    def falsified(self, context: Context) -> Context:
        """The file's fake that is most like it, or else with a wrong answer for the right one."""
        return self.contexts.fakes.build(self.question, context, self.internal)

    def supporting(self) -> Context:
        """All supporting paragraphs of a multi-hop question: the file's, or else retrieved ones."""
        question = self.question
        given = {p: None for p in question.passages if question.is_supported_by(p)}
        titles = set(question.supporting) - {passage.title for passage in given}
        ranked = dict.fromkeys([*self.ranking, *given])
        needed = [p for p in ranked if p in given or p.title in titles]
        if {passage.title for passage in needed} != set(question.supporting):
            raise Unbuildable("a supporting paragraph is missing")
        passage = " ".join(map(str, needed))
        planted = None if question.yes_or_no else stated(passage, question.answers)
        if not (question.yes_or_no or holds_answer(passage, question.answers, question.parts)):
            raise Unbuildable("the supporting paragraphs do not hold the answer")
        return Context(passage, planted)
