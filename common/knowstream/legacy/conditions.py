"""`knowstream.data.conditions`. Today 01_build_passages.py chooses each condition's passage."""

from __future__ import annotations

from knowstream.cases import conditions
from knowstream.cases.case import Context, Unbuildable
from knowstream.cases.conditions import RANDOM_DRAWS, Candidates, draws, is_negative
from knowstream.data.metrics import normalise
from knowstream.data.records import Passage, Question
from knowstream.data.text import stated
from knowstream.hashing import shuffled

__all__ = ["RANDOM_DRAWS", "QuestionContexts", "draws", "gold", "is_negative"]


class QuestionContexts(conditions.QuestionContexts):
    def build(self, question: Question, condition: str, internal: str) -> Context:
        """Raises `Unbuildable`, with the reason, where the condition has no passage."""
        ranking = self.rankings[question.id]
        if condition == "random":
            for passage in draws(self.others, self.seed, question.id):
                if passage not in ranking and is_negative(passage, question):
                    return Context(str(passage))
            raise Unbuildable("no unrelated passage is free of the answer")
        if condition == "fake" and question.fakes and not ranking:
            return self.fakes.build(question, Context(""), internal)
        if not ranking:
            raise Unbuildable("no passage was retrieved")
        if condition == "retrieved":
            return Context(str(max(ranking, key=question.relevant.__contains__)))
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


def gold(question: Question, ranking: list[Passage], internal: str) -> Context:
    if question.supporting:
        contexts = conditions.QuestionContexts([], {question.id: ranking or question.passages}, 1)
        return Candidates(contexts, question, internal).supporting()
    if question.yes_or_no:
        raise Unbuildable("a yes/no answer cannot be found in a passage")
    holding = [passage for passage in ranking if question.is_answered_by(passage)]
    if not holding:
        raise Unbuildable("no passage holds the answer")
    remembered = set(normalise(internal))
    best = min(holding, key=lambda passage: len(remembered.intersection(normalise(str(passage)))))
    return Context(str(best), stated(best.text, question.answers))
