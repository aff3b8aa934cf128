"""The passage that each condition puts before a question."""

from __future__ import annotations

import random
from functools import cached_property

from knowstream.data.cases import Context, Unbuildable
from knowstream.data.fakes import WrongAnswers, clashes
from knowstream.data.metrics import normalise
from knowstream.data.retrieval import Index
from knowstream.data.sources import Passage, Question, Source
from knowstream.data.text import contains, replace, stated
from knowstream.hashing import number, shuffled

RANDOM_DRAWS = 200


class QuestionContexts:
    """Everything is drawn from the whole source, by the seed and the question's id alone."""

    def __init__(self, source: Source, seed: int, top_k: int) -> None:
        self.source, self.seed, self.top_k = source, seed, top_k

    @cached_property
    def index(self) -> Index:
        return Index(self.source.corpus)

    @cached_property
    def wrong_answers(self) -> WrongAnswers:
        return WrongAnswers(self.source.questions)

    @cached_property
    def others(self) -> list[Passage]:
        passages = self.source.corpus or {p for q in self.source.questions for p in q.passages}
        return sorted(passages, key=str)

    def ranking(self, question: Question) -> list[Passage]:
        if not question.passages:
            return self.index.search(question.question, self.top_k) if self.source.corpus else []
        if question.ranked:
            return question.passages
        return Index(question.passages).rank(question.question)

    def build(self, question: Question, condition: str, internal: str) -> Context:
        """Raises `Unbuildable`, with the reason, where the condition has no passage."""
        ranking = self.ranking(question)
        if condition == "retrieved":
            if not ranking:
                raise Unbuildable("no passage was retrieved")
            return Context(str(ranking[0]))
        if not question.answers:
            raise Unbuildable("the question has no answers")
        if condition == "gold":
            return gold(question, ranking, internal)
        if condition == "fake":
            return self.fake(question, gold(question, ranking, internal), internal)
        if condition == "random":
            return self.random(question, ranking)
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

    def fake(self, question: Question, true: Context, internal: str) -> Context:
        if true.planted is None:
            raise Unbuildable("a yes/no question has no fake")
        for wrong in self.wrong_answers.candidates(question, true.planted, self.seed):
            if clashes(wrong, [*question.answers, internal]):
                continue
            if contains(true.passage, [wrong]) or contains(question.question, [wrong]):
                continue
            passage = replace(true.passage, question.answers, wrong)
            if contains(passage, [wrong]) and not contains(passage, question.answers):
                return Context(passage, wrong)
        raise Unbuildable("the data set has no usable wrong answer of this type")

    def random(self, question: Question, ranking: list[Passage]) -> Context:
        draws = random.Random(number(self.seed, question.id, "random"))
        for _ in range(RANDOM_DRAWS if self.others else 0):
            passage = self.others[int(draws.random() * len(self.others))]
            if passage not in ranking and is_negative(passage, question):
                return Context(str(passage))
        raise Unbuildable("no unrelated passage is free of the answer")


def is_negative(passage: Passage, question: Question) -> bool:
    return passage.title not in question.supporting and not contains(str(passage), question.answers)


def gold(question: Question, ranking: list[Passage], internal: str) -> Context:
    if question.supporting:  # a multi-hop question needs all of its supporting paragraphs
        needed = [passage for passage in ranking if passage.title in question.supporting]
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
