"""From data sets to unanswered cases: retrieval, subjects, and each condition's passage."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from knowstream.build.conditions import Candidates, QuestionContexts
from knowstream.build.corpus import Corpus
from knowstream.build.entities import Entities
from knowstream.build.fact_contexts import FactContexts, refuse_foreign_fillers
from knowstream.build.recipe import Recipe
from knowstream.build.retrieval import Retriever
from knowstream.build.sources import Source
from knowstream.build.subjects import find_subject
from knowstream.build.writer import Writer
from knowstream.cases.case import Case, Context, Unbuildable
from knowstream.cases.passages import Passage
from knowstream.cases.records import Fact, Question, plain_record, topic
from knowstream.cases.rows import Columns
from knowstream.cases.text import contains, folded
from knowstream.errors import UserError, progress
from knowstream.flags import ENCODER
from knowstream.hashing import digest
from knowstream.model.tokens import Skip
from knowstream.run.answering import Answering
from knowstream.run.building import Supply
from knowstream.run.engine import Engine
from knowstream.run.fingerprint import Description, version
from knowstream.run.migrate import OldDescription
from knowstream.run.shards import launched

OF_FACTS = ("gold", "fake", "random")


class Supplier:
    def __init__(
        self,
        engine: Engine,
        sources: list[Source],
        recipe: Recipe,
        corpus: str | None,
        index: Path | None,
        choosers: dict[str, Callable[[Candidates], Context | Passage]],
    ) -> None:
        """`choosers` give the passage of each condition, for questions."""
        self.engine, self.sources, self.recipe, self.choosers = engine, sources, recipe, choosers
        description = OldDescription() if engine.kept.get("has_old_origins") else Description()
        self.code = version(description.hash(*choosers.values()))
        if recipe.contexts and not any(source.facts for source in sources):
            raise UserError(
                "--contexts is for cloze facts, and no --dataset has any. Leave it out."
            )
        if recipe.passages > 1 and not any(source.questions for source in sources):
            raise UserError("--passages is for questions. A fact's context grows by --segments.")
        given = Corpus(corpus, Columns(engine.options.columns), index) if corpus else None
        self.corpora: dict[str, Corpus | None] = {}
        for source in sources:
            bundled = Corpus(source.corpus, Columns(), index) if source.corpus else None
            searched = source.questions or recipe.contexts == "retrieve"
            self.corpora[source.name] = (bundled if given is None else given) if searched else None
            if searched and self.corpora[source.name] is None:
                self.refuse_to_search(source)
            if source.facts and recipe.contexts == "file" and not has_passages(source):
                raise UserError(f"{source.name} has no `context` column. Leave --contexts out.")
            if source.facts and self.way(source) == "on-subject" and recipe.segments > 1:
                refuse_foreign_fillers(source.name, source.pool)
        self.rankings: dict[str, dict[str, list[Passage]]] = {}
        self.contexts: dict[str, dict[str, str | Unbuildable]] = {}

    @cached_property
    def device(self) -> str | None:
        """Where the retriever, the reranker and the named-entity model run: on --device if that
        names one device, and otherwise on this process's GPU. Finding it imports torch."""
        asked = self.engine.options.device
        if asked not in (None, "cuda", "auto"):
            return asked
        from knowstream.model.load import device_of_rank

        _, _, local_rank = launched() or (0, 1, 0)
        return device_of_rank(local_rank, None if asked == "auto" else asked)

    @cached_property
    def entities(self) -> Entities | None:
        return None if self.recipe.ner == "none" else Entities(self.recipe.ner, self.device)

    @cached_property
    def retriever(self) -> Retriever:
        recipe = self.recipe
        return Retriever(
            recipe.retriever,
            recipe.encoder or ENCODER,
            recipe.prefixes,
            recipe.rerank,
            recipe.rerank_depth,
            recipe.top_k,
            self.device if recipe.retriever == "dense" or recipe.rerank else None,
        )

    def refuse_to_search(self, source: Source) -> None:
        if self.recipe.retriever or source.facts:
            raise UserError(f"There is nothing to search for {source.name}. Add --corpus.")
        if not (has_passages(source) or any(question.fakes for question in source.questions)):
            raise UserError(
                f"{source.name} has no passages. Add --corpus to retrieve them, or name their "
                "column with --columns passages=NAME."
            )

    def supply(self) -> Supply:
        closed = [case for source in self.sources for case in self.closed_book(source)]
        subjects = {
            source.name: [*filter(None, (self.subject(r, r.passages) for r in source.pool))]
            for source in self.sources
        }
        columns = {case.id: case.columns for case in closed}
        supply = Supply(closed, self.passages, subjects, self.prepare, lambda c: columns[c.id])
        for source in self.sources:
            supply.questions[source.name] = [
                r.question for r in source.pool if isinstance(r, Question)
            ]
        if ways := sorted({self.way(source) for source in self.sources if source.facts}):
            supply.contexts = {"kind": " and ".join(ways)}
            if {*ways}.isdisjoint(("file", "retrieve")):
                supply.contexts["length"] = f"--segments {self.recipe.segments}"
        return supply

    def closed_book(self, source: Source) -> Iterator[Case]:
        corpus, engine = self.corpora[source.name], self.engine
        searched = None if corpus is None else corpus.fingerprint
        further = [self.code] if self.code else []
        if source.facts and self.way(source) == "on-subject":
            further.append("on-subject")
        shared = digest(
            source.digest(),
            searched,
            self.recipe.as_row(),
            engine.options.conditions,
            engine.seed,
            *further,
        )
        records: list[Question | Fact] = [*source.questions, *source.facts]
        for record in records:
            about: tuple[Any, ...] = (
                (record.prompt, [record.attribute], "fact")
                if isinstance(record, Fact)
                else (record.question, record.answers)
            )
            case = Case(f"{source.name}/{record.id}", source.name, "closed_book", *about)
            case.columns = source.columns.get(record.id, {})
            case.answer_parts = record.parts if isinstance(record, Question) else []
            yield replace(case, subject=record.subject, origin=digest(shared, plain_record(record)))

    def subject(self, record: Question | Fact, ranking: list[Passage]) -> str | None:
        if record.subject or isinstance(record, Fact) or self.recipe.subjects == "given":
            return record.subject
        return find_subject(record, ranking)

    def prepare(self, closed: list[Case]) -> None:
        """What needs no answer from the model: rankings, subjects and facts' contexts."""
        for source in self.sources:
            wanted = {case.name: case for case in closed if case.dataset == source.name}
            questions = [question for question in source.questions if question.id in wanted]
            rankings = self.retriever.rankings(questions, self.corpora[source.name])
            for question in questions:
                wanted[question.id].subject = self.subject(question, rankings[question.id])
            self.rankings[source.name] = rankings
            facts = [fact for fact in source.facts if fact.id in wanted]
            self.contexts[source.name] = self.given_contexts(source, facts) if facts else {}

    def way(self, source: Source) -> str:
        """Where the source's facts get their contexts."""
        usual = "file" if has_passages(source) else self.engine.default_contexts
        return self.recipe.contexts or usual

    def given_contexts(self, source: Source, facts: list[Fact]) -> dict[str, str | Unbuildable]:
        if (way := self.way(source)) in ("on-subject", "other-subjects"):
            return {}
        if way == "generate":
            return Writer(self.engine, self.recipe).contexts(facts)
        usable, lack = {fact.id: fact.passages for fact in facts}, "the row has no context"
        if way == "retrieve":
            queries = [Question(fact.id, fact.prompt, []) for fact in facts]
            ranked = self.retriever.rankings(queries, self.corpora[source.name])
            usable = {fact.id: [p for p in ranked[fact.id] if states(p, fact)] for fact in facts}
            lack = "no passage ties the attribute to the subject"
        return {name: str(best[0]) if best else Unbuildable(lack) for name, best in usable.items()}

    def passages(self, closed: dict[str, Case], answering: Answering) -> list[Case]:
        """Choosing the gold passage and the wrong answer needs the model's closed-book answer."""
        cases = []
        plans = [plan for source in self.sources for plan in self.plans(source, closed)]
        for builder, record, twin, condition in progress(plans, "choosing passages", "case"):
            case = Case(twin.id, twin.dataset, condition, twin.question, twin.answers, twin.kind)
            case.answer_parts = twin.answer_parts
            try:
                context = self.choose(builder, record, condition, twin.response or "")
                case = replace(
                    case, subject=twin.subject, columns=twin.columns, **context._asdict()
                )
                if self.recipe.passages == 1 or twin.kind == "fact":
                    cases.append(case)
                else:
                    others = builder.beside(record, condition, context, self.recipe.passages - 1)
                    cases += among(case, others, self.recipe.positions)
            except (Unbuildable, Skip) as reason:
                answering.skipped[twin.id, condition, ""] = str(reason)
        return cases

    def choose(self, builder: Any, record: Any, condition: str, internal: str) -> Context:
        if isinstance(record, Fact):
            return builder.build(record, condition, internal)
        chosen = self.choosers[condition](Candidates(builder, record, internal))
        return chosen if isinstance(chosen, Context) else Context(str(chosen))

    def plans(
        self, source: Source, closed: dict[str, Case]
    ) -> Iterator[tuple[Any, Any, Case, str]]:
        """For each case to build: its builder, record, closed-book twin and condition."""
        engine, corpus, given = self.engine, self.corpora[source.name], self.contexts[source.name]
        builder: QuestionContexts | FactContexts
        if source.questions:
            rankings = self.rankings[source.name]
            typing = self.entities, self.recipe.untyped_fakes
            builder = QuestionContexts(source.pool, rankings, engine.seed, corpus, *typing)
        else:
            shape = self.recipe.segments, self.recipe.place, engine.loaded.encoder.count
            on_subject = self.way(source) == "on-subject"
            builder = FactContexts(source.pool, engine.seed, *shape, given, corpus, on_subject)
        records: list[Any] = source.questions or source.facts
        for record in records:
            if twin := closed.get(f"{source.name}/{record.id}"):
                names = conditions(twin, given.get(record.id), [*self.choosers])
                if isinstance(record, Question):
                    names = with_labels(names, record, rankings[record.id])
                    names = tuple(n for n in names if n in (*self.choosers, "retrieved"))
                for condition in names:
                    if condition in (engine.options.conditions or [condition]):
                        yield builder, record, twin, condition


def among(case: Case, others: list[str], positions: list[int]) -> Iterator[Case]:
    """The case with further passages. A gold or fake one gives a variant for each position."""
    for position in positions if case.condition in ("gold", "fake") else [None]:
        passages = [*others[: position or 0], case.passage or "", *others[position or 0 :]]
        placed = replace(case, passage="\n".join(passages), passages=passages)
        variant = "" if position is None else str(position)
        yield replace(placed, gold_position=position, variant=variant)


def conditions(twin: Case, context: str | Unbuildable | None, names: list[str]) -> tuple[str, ...]:
    if not twin.answers or (isinstance(context, str) and not contains(context, twin.answers)):
        return ("retrieved",)
    return OF_FACTS if twin.kind == "fact" else tuple(n for n in names if n != "retrieved")


def with_labels(
    names: tuple[str, ...], question: Question, ranking: list[Passage]
) -> tuple[str, ...]:
    """A question's conditions, with those that only its file's labels make possible."""
    if not question.answers:
        return ("fake", *(names if ranking else ())) if question.fakes else names
    can_be_gold = any(map(question.is_answered_by, ranking))
    if (
        can_be_gold
        or question.supporting
        or question.parts
        or question.relevant.isdisjoint(ranking)
    ):
        return names
    return (*names, "retrieved")  # a relevant passage that gives the answer in other words


def has_passages(source: Source) -> bool:
    return any(record.passages for record in [*source.pool, *source.questions, *source.facts])


def states(passage: Passage, fact: Fact) -> bool:
    """Whether the attribute stands in an article on the subject, or in a sentence that names it."""
    subject = fact.subject.removeprefix("The ")
    about = folded(topic(passage.title).removeprefix("The ")) == folded(subject)
    sentences = re.split(r"(?<=[a-z)][.!?]) ", passage.text)
    return any(
        contains(s, [fact.attribute]) and (about or contains(s, [subject])) for s in sentences
    )
