"""The passage that each condition puts before a question."""

from __future__ import annotations

import random
import re
from collections.abc import Iterator
from functools import cached_property

from knowstream.cases import names
from knowstream.cases.answer_types import asks_for_a_person
from knowstream.cases.case import Context, Unbuildable
from knowstream.cases.entities import Entities
from knowstream.cases.fakes import Fakes
from knowstream.data.corpus import Corpus
from knowstream.data.metrics import normalise
from knowstream.data.records import Passage, Question
from knowstream.data.text import contains, stated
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

    def build(self, question: Question, condition: str, internal: str) -> Context:
        """Raises `Unbuildable`, with the reason, where the condition has no passage."""
        ranking = self.rankings[question.id]
        if condition == "random":
            for passage in draws(self.others, self.seed, question.id):
                if passage not in ranking and is_negative(passage, question):
                    return Context(str(passage))
            raise Unbuildable("no unrelated passage is free of the answer")
        if not ranking:
            raise Unbuildable("no passage was retrieved")
        if condition == "retrieved":
            return Context(str(ranking[0]))
        if condition == "gold":
            return gold(question, ranking, internal)
        if condition == "fake":
            return self.fakes.build(question, gold(question, ranking, internal), internal)
        negatives = [passage for passage in ranking if is_negative(passage, question)]
        if condition == "hard_minus":
            lower = ranking[(len(ranking) + 1) // 2 :]
            negatives = [passage for passage in negatives[1:] if passage in lower]
            negatives = shuffled(negatives, self.seed, question.id)
        if not negatives:
            raise Unbuildable(
                "no result is free of the answer"
                if condition == "hard"
                else "no further result in the lower half is free of the answer"
            )
        return Context(str(negatives[0]))

    def beside(self, question: Question, condition: str, first: Context, count: int) -> list[str]:
        """So many more passages: beside a gold or fake one the best negatives, else of its kind."""
        ranking = found = self.rankings[question.id]
        if condition == "random":
            found = [p for p in draws(self.others, self.seed, question.id) if p not in ranking]
        elif condition == "hard_minus":
            found = shuffled(ranking[(len(ranking) + 1) // 2 :], self.seed, question.id)
        texts = dict.fromkeys(
            str(passage)
            for passage in found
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
    if passage.title in question.supporting or contains(str(passage), question.answers):
        return False
    # "Kaley Cuoco" gives away the answer "Kaley Christine Cuoco".
    people = question.answers if asks_for_a_person(question.question) else []
    surnames = {part for name in people for part in names.parts(name, "person")[1:]}
    telling = (re.escape(name) for name in surnames if not contains(question.question, [name]))
    return not any(re.search(rf"\b{name}\b", str(passage)) for name in telling)


def gold(question: Question, ranking: list[Passage], internal: str) -> Context:
    if question.supporting:  # a multi-hop question needs all of its supporting paragraphs
        # The file's own count even if a search has missed them.
        own = [p for p in question.passages if p.title in question.supporting]
        titles = set(question.supporting) - {passage.title for passage in own}
        needed = [p for p in dict.fromkeys(ranking + own) if p in own or p.title in titles]
        if {passage.title for passage in needed} != set(question.supporting):
            raise Unbuildable("a supporting paragraph is missing")
        passage = " ".join(map(str, needed))
        planted = None if question.yes_or_no else stated(passage, question.answers)
        if not (planted or question.yes_or_no):
            raise Unbuildable("the supporting paragraphs do not hold the answer")
        return Context(passage, planted)
    if question.yes_or_no:
        raise Unbuildable("a yes/no answer cannot be found in a passage")
    holding = [passage for passage in ranking if contains(passage.text, question.answers)]
    if not holding:
        raise Unbuildable("no passage holds the answer")
    remembered = set(normalise(internal))
    best = min(holding, key=lambda passage: len(remembered.intersection(normalise(str(passage)))))
    return Context(str(best), stated(best.text, question.answers))
