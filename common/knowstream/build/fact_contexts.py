"""Contexts for cloze facts.

One segment states the fact in another wording of its relation. The others are fillers. By default
they name the subject and say nothing of the attribute. They can also be the file's facts about
other subjects, which makes another task: the subject is then needed to pick the right sentence.
A context can also be given: from the user's file, a corpus or a writer.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from itertools import cycle, islice, product

from knowstream.build.conditions import draws
from knowstream.build.corpus import Corpus
from knowstream.build.fakes import clashes, closest_fake
from knowstream.cases.case import Context, Unbuildable
from knowstream.cases.cutting import cut
from knowstream.cases.language import language_of
from knowstream.cases.records import Fact
from knowstream.cases.text import contains, replace, stated
from knowstream.errors import NotApplicable, warn
from knowstream.hashing import shuffled

# Fillers that fit any subject. None begins with it: heads park their attention on the first token.
REMARKS = (
    "{who} mention {subject}.",
    "{who} have heard of {subject}.",
    "{who} can find notes on {subject}.",
    "{who} know a little about {subject}.",
    "{who} ask about {subject} now and then.",
    "{who} have discussed {subject} at some length.",
    "{who} would like to learn more about {subject}.",
    "{who} have come across {subject} more than once.",
)
WHO = (
    "People",
    "Readers",
    "Some visitors",
    "Many students",
    "A few of us",
    "Those who are curious",
)
FILLERS = {remark.replace("{who}", who): remark for remark, who in product(REMARKS, WHO)}


def sentence(template: str, subject: str, attribute: str) -> str:
    return f"{template.replace('{}', subject, 1)} {attribute}."


def fits_attribute(fact: Fact) -> bool:
    """Whether the attribute follows the template directly. ROME's prompts often add words."""
    return fact.template.replace("{}", fact.subject, 1) == fact.prompt


def name_in_fillers(fact: Fact) -> str:
    """A subject such as "Toyota Camry" would put the attribute into every segment."""
    return "this subject" if contains(fact.subject, [fact.attribute]) else fact.subject


def refuse_foreign_fillers(dataset: str, facts: list[Fact]) -> None:
    """The fillers on a subject are English. The subjects are names, and so do not count."""
    wordings = sorted({fact.template.replace("{}", "") for fact in facts})
    language = language_of("\n".join(wordings))
    if language != "en":
        raise NotApplicable(
            f"The facts of {dataset} seem to be in the language `{language}`, and the sentences "
            "that fill an on-subject context are English.",
            "Give each fact a column `context`. Or, if each `relation` has facts in two wordings, "
            "add --contexts other-subjects or --segments 1.",
        )


class FactContexts:
    def __init__(
        self,
        facts: list[Fact],
        seed: int,
        segments: int,
        place: int,
        count: Callable[[str], int],
        given: dict[str, str | Unbuildable] | None = None,
        corpus: Corpus | None = None,
        on_subject: bool = False,
    ) -> None:
        """The attribute stands in segment number `place`. The others are `on_subject`, or `facts`.
        `count` counts a text's tokens. `given` maps an id to its context, or to why it has none."""
        self.facts, self.seed, self.segments, self.place = facts, seed, segments, place
        self.count, self.given, self.corpus = cache(count), given or {}, corpus
        self.statements = {f"{fact.prompt} {fact.attribute}.": fact for fact in facts}
        self.on_subject = on_subject

    @cached_property
    def has_one_wording(self) -> bool:
        """Whether no relation has a second wording, in which a context could state a fact."""
        wordings = {(fact.relation, fact.template) for fact in self.facts}
        if alone := len(wordings) == len({relation for relation, _ in wordings}):
            warn("no relation has a second wording, so each context is the prompt and its answer.")
        return alone

    def build(self, fact: Fact, condition: str, internal: str) -> Context:
        """Raises `Unbuildable`, with the reason, where the condition has no context."""
        if condition == "fake" and fact.fakes:
            # A subject such as "Toyota Camry" may name the right attribute in a false statement.
            right = [] if contains(fact.subject, [fact.attribute]) else [fact.attribute]
            return closest_fake(fact.fakes, right, str(self.given.get(fact.id, "")))
        given = self.given.get(fact.id)
        if isinstance(given, Unbuildable):
            raise given
        if given is not None:
            context = self.vary(fact, condition, internal)
        elif (fact.planted or fact.fakes) and self.has_one_wording:
            context = self.restate(fact, condition, internal)
        else:
            context = self.assemble(fact, condition, internal)
        rest = context.passage.replace(fact.subject, " ") if fact.planted else context.passage
        if condition == "fake" and contains(rest, [fact.attribute]):
            raise Unbuildable("the attribute is part of the subject or of the wording")
        return context

    def restate(self, fact: Fact, condition: str, internal: str) -> Context:
        """One sentence in the prompt's words, as in Ortu et al. (2024)."""
        if condition == "random":
            length = self.count(f"{fact.prompt} {fact.attribute}.")
            texts = shuffled(self.statements, self.seed, fact.id)
            for text in sorted(texts, key=lambda text: abs(self.count(text) - length)):
                if not contains(text, [fact.subject, fact.attribute]):
                    return Context(text)
            raise Unbuildable("there is too little unrelated text")
        said = self.wrong_attribute(fact, "", internal) if condition == "fake" else fact.attribute
        return Context(f"{fact.prompt} {said}.", said)

    def assemble(self, fact: Fact, condition: str, internal: str) -> Context:
        wording = self.wording(fact)
        stating = sentence(wording, fact.subject, fact.attribute)
        if not self.on_subject:
            *segments, spare = self.fillers(fact, stating)
        elif condition == "random":  # the same kind of context, about another subject
            spare = self.stand_in(fact, stating)
            segments = self.remarks(fact, stating, self.statements[spare].subject)
        else:
            segments = self.remarks(fact, stating, name_in_fillers(fact))
        planted = None
        if condition == "gold":
            planted = fact.attribute
        elif condition == "fake":
            planted = self.wrong_attribute(fact, " ".join([*segments, stating]), internal)
        segment = spare if planted is None else sentence(wording, fact.subject, planted)
        segments.insert(self.place, segment)
        return Context(" ".join(segments), planted)

    def vary(self, fact: Fact, condition: str, internal: str) -> Context:
        """The passage of a condition, made from a context that was given and not assembled here."""
        context = str(self.given[fact.id])
        if condition == "random":
            return Context(self.unrelated(fact, self.count(context)))
        if condition != "fake":
            return Context(context, stated(context, [fact.attribute]))
        if contains(fact.subject, [fact.attribute]):
            raise Unbuildable("the attribute is part of the subject or of the wording")
        wrong = self.wrong_attribute(fact, context, internal)
        return Context(replace(context, [fact.attribute], wrong), wrong)

    def unrelated(self, fact: Fact, length: int) -> str:
        """About `length` tokens of other passages that name neither subject nor attribute."""
        others = self.corpus or [passage for other in self.facts for passage in other.passages]
        texts = [*map(str, draws(others, self.seed, fact.id))]
        joined = ""
        for text in dict.fromkeys(texts + shuffled(self.statements, self.seed, fact.id)):
            if not contains(text, [fact.subject, fact.attribute]):
                joined = f"{joined} {text}".strip()
                if self.count(joined) >= length:
                    return cut(joined, [], lambda part: self.count(part) <= length, length) or text
        raise Unbuildable("there is too little unrelated text")

    def wording(self, fact: Fact) -> str:
        """Another template of the relation; one that an attribute can follow, if there is one."""
        others = [
            other
            for other in self.facts
            if other.relation == fact.relation
            and other.template != fact.template
            and other.template.replace("{}", fact.subject, 1) != fact.prompt
        ]
        fitting = [other for other in others if fits_attribute(other)] or others
        if not fitting:
            raise Unbuildable("the file has no other wording of this relation")
        return shuffled({other.template for other in fitting}, self.seed, fact.id)[0]

    def fillers(self, fact: Fact, stating: str) -> list[str]:
        """Other facts, about as long as `stating`. The last is the closest in length."""
        length = self.count(f" {stating}")
        nearest = self.nearest_unrelated(fact, lambda text: self.count(f" {text}") - length)
        if len(chosen := [*islice(nearest, self.segments)]) < self.segments:
            raise Unbuildable("the file has too few facts of other relations; lower --segments")
        return [*chosen[1:], chosen[0]]

    def remarks(self, fact: Fact, stating: str, subject: str) -> list[str]:
        """Fillers on `subject`, about as long as `stating`. They repeat as little as possible."""
        length = self.count(f" {stating}") - self.count(f" {name_in_fillers(fact)}")
        order = shuffled(FILLERS, self.seed, fact.id)
        order.sort(key=lambda text: abs(self.count(text.replace(" {subject}", "")) - length))
        banned = [fact.subject, fact.attribute, *fact.planted]
        usable = [text for text in order if not contains(text.format(subject=""), banned)]
        uses: Counter[str] = Counter()
        turn = {}  # how many nearer fillers have the same remark
        for text in usable:
            turn[text] = uses[FILLERS[text]]
            uses[FILLERS[text]] += 1
        chosen = islice(cycle(sorted(usable, key=turn.__getitem__)), self.segments - 1)
        return [text.format(subject=subject) for text in chosen]

    def stand_in(self, fact: Fact, stating: str) -> str:
        """The statement of an unrelated fact, whose context is about as long as this one's."""

        def length(statement: str, subject: str) -> int:
            return self.count(f" {statement}") + (self.segments - 1) * self.count(f" {subject}")

        wanted = length(stating, name_in_fillers(fact))
        nearest = self.nearest_unrelated(
            fact, lambda text: length(text, self.statements[text].subject) - wanted
        )
        if (statement := next(nearest, None)) is None:
            raise Unbuildable("the file has no fact of another relation")
        return statement

    def nearest_unrelated(self, fact: Fact, excess: Callable[[str], int]) -> Iterator[str]:
        """Statements of unrelated facts, first those whose `excess` of tokens is nearest to 0."""
        order = shuffled(self.statements, self.seed, fact.id)
        # ROME's lengthened prompts often stop in mid-sentence, so they are the last choice.
        order.sort(key=lambda text: (abs(excess(text)), not fits_attribute(self.statements[text])))
        return (text for text in order if self.is_unrelated(text, fact))

    def is_unrelated(self, statement: str, fact: Fact) -> bool:
        """Within one relation, a second attribute of its type would compete with the fact's."""
        related = self.statements[statement].relation == fact.relation
        return not related and not contains(
            statement, [fact.subject, fact.attribute, *fact.planted]
        )

    def wrong_attribute(self, fact: Fact, context: str, internal: str) -> str:
        if fact.planted:
            return shuffled(fact.planted, self.seed, fact.id)[0]
        pool = {other.attribute for other in self.facts if other.relation == fact.relation}
        for wrong in shuffled(pool, self.seed, fact.id):
            taken = clashes(wrong, [fact.attribute, internal])
            if not taken and not contains(f"{context} {fact.prompt}", [wrong]):
                return wrong
        raise Unbuildable("the relation has no usable wrong attribute")
