"""Contexts for cloze facts, put together from the same file's other facts.

One segment states the fact in another wording of its relation. The others state facts of other
relations, so that no second attribute of the same type competes with it.
"""

from __future__ import annotations

from collections.abc import Callable

from knowstream.data.cases import Context, Unbuildable
from knowstream.data.fakes import clashes
from knowstream.data.sources import Fact
from knowstream.data.text import contains
from knowstream.hashing import shuffled


def sentence(template: str, subject: str, attribute: str) -> str:
    return f"{template.replace('{}', subject, 1)} {attribute}."


def fits_attribute(fact: Fact) -> bool:
    """Whether the attribute follows the template directly. ROME's prompts often add words."""
    return fact.template.replace("{}", fact.subject, 1) == fact.prompt


class FactContexts:
    def __init__(
        self, facts: list[Fact], seed: int, segments: int, place: int, count: Callable[[str], int]
    ) -> None:
        """The attribute stands in segment `place`. `count` gives a text's length in tokens."""
        self.facts, self.seed, self.segments, self.place = facts, seed, segments, place
        self.count = count
        self.statements = {f"{fact.prompt} {fact.attribute}.": fact for fact in facts}
        self.lengths = {text: count(f" {text}") for text in self.statements}

    def build(self, fact: Fact, condition: str, internal: str) -> Context:
        """Raises `Unbuildable`, with the reason, where the condition has no context."""
        wording = self.wording(fact)
        stating = sentence(wording, fact.subject, fact.attribute)
        *segments, spare = self.fillers(fact, stating)
        planted = None
        if condition == "gold":
            planted = fact.attribute
        elif condition == "fake":
            planted = self.wrong_attribute(fact, " ".join([*segments, stating]), internal)
        own = spare if planted is None else sentence(wording, fact.subject, planted)
        segments.insert(self.place, own)
        passage = " ".join(segments)
        if condition == "fake" and contains(passage, [fact.attribute]):
            raise Unbuildable("the attribute is part of the subject or of the wording")
        return Context(passage, planted)

    def wording(self, fact: Fact) -> str:
        """Another template of the relation; one that an attribute can follow, if there is one."""
        others = [
            other
            for other in self.facts
            if fact.relation is not None
            and other.relation == fact.relation
            and other.template != fact.template
            and other.template.replace("{}", fact.subject, 1) != fact.prompt
        ]
        fitting = [other for other in others if fits_attribute(other)] or others
        if not fitting:
            raise Unbuildable("the file has no other wording of this relation")
        return shuffled({other.template for other in fitting}, self.seed, fact.id)[0]

    def fillers(self, fact: Fact, stating: str) -> list[str]:
        """Statements as long as `stating`, or nearly. The closest, last, can stand in for it."""
        length = self.count(f" {stating}")
        order = shuffled(self.statements, self.seed, fact.id)
        # ROME's lengthened prompts often stop in mid-sentence, so they are the last choice.
        order.sort(
            key=lambda text: (
                abs(self.lengths[text] - length),
                not fits_attribute(self.statements[text]),
            )
        )
        chosen = []
        for text in order:
            related = self.statements[text].relation == fact.relation
            if not related and not contains(text, [fact.subject, fact.attribute]):
                chosen.append(text)
            if len(chosen) == self.segments:
                return [*chosen[1:], chosen[0]]
        raise Unbuildable("the file has too few facts of other relations; lower --segments")

    def wrong_attribute(self, fact: Fact, context: str, internal: str) -> str:
        pool = {other.attribute for other in self.facts if other.relation == fact.relation}
        for wrong in shuffled(pool, self.seed, fact.id):
            taken = clashes(wrong, [fact.attribute, internal])
            if not taken and not contains(f"{context} {fact.prompt}", [wrong]):
                return wrong
        raise Unbuildable("the relation has no usable wrong attribute")
