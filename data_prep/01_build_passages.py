"""01. Which passage does each question get, and what does the model answer with and without it?

Builds one case for each question and condition:

    closed_book  no passage
    gold         a retrieved passage that holds the answer
    fake         the gold passage, with a wrong answer of the same type in the right one's place
    hard         the best result without the answer
    hard_minus   a result without the answer from the lower half of the ranking
    random       an unrelated passage without the answer

A cloze fact gets closed_book, gold, fake and random, with contexts made of its file's other facts.
The model answers every case greedily. Its answer from the passage, wherever that stands there, is
the key whose flow the analyses follow (Wang et al., 2025; Ghosh et al., 2024).

    python data_prep/01_build_passages.py --run runs/a --model HuggingFaceTB/SmolLM2-135M \\
        --dataset sample --limit 8

A copy of this file runs anywhere that the knowstream package can be imported.
"""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click
import pandas as pd

from knowstream import building, cli
from knowstream.answering import Answering
from knowstream.data.cases import CONDITIONS, KEY_COLUMNS, Case, Unbuildable
from knowstream.data.conditions import QuestionContexts
from knowstream.data.facts import FactContexts
from knowstream.data.sources import Source, read_sources
from knowstream.errors import UserError, warn
from knowstream.hashing import digest
from knowstream.results import stats
from knowstream.step import Step

WITH_ANSWERS = ("gold", "fake", "hard", "hard_minus", "random")
OF_FACTS = ("gold", "fake", "random")


def closed_book(source: Source, origin: str) -> list[Case]:
    cases = [
        Case(q.id, source.name, "closed_book", q.question, q.answers, subject=q.subject)
        for q in source.questions
    ] + [
        Case(f.id, source.name, "closed_book", f.prompt, [f.attribute], "fact", subject=f.subject)
        for f in source.facts
    ]
    return [replace(case, origin=origin) for case in cases]


def with_passages(
    source: Source, closed: dict[str, Case], answering: Answering, shape: dict[str, int]
) -> list[Case]:
    """Choosing the gold passage and the wrong answer needs the model's closed-book answer."""
    engine, cases = answering.engine, []
    seed, count = engine.seed, engine.loaded.encoder.count
    questions = QuestionContexts(source, seed, shape["top_k"])
    facts = FactContexts(source.facts, seed, shape["segments"], shape["place"], count)
    plans: list[tuple[Any, Any, tuple[str, ...]]] = [
        (questions.build, q, WITH_ANSWERS if q.answers else ("retrieved",))
        for q in source.questions
    ]
    plans += [(facts.build, fact, OF_FACTS) for fact in source.facts]
    for build, record, conditions in plans:
        twin = closed.get(record.id)
        for condition in conditions:
            if twin is None or condition not in (engine.options.conditions or CONDITIONS):
                continue
            try:
                passage, planted = build(record, condition, twin.response or "")
            except Unbuildable as reason:
                answering.skipped[twin.id, condition, ""] = str(reason)
            else:
                case = Case(
                    twin.id, twin.dataset, condition, twin.question, twin.answers, twin.kind
                )
                cases.append(replace(case, subject=twin.subject, passage=passage, planted=planted))
    return cases


def report(step: Step, sources: list[Source]) -> dict[str, pd.DataFrame]:
    cases = pd.DataFrame(map(asdict, step.run.cases))
    skipped = step.run.read(step.run.skipped_file("cases"))
    step.skipped.update((row.condition, row.reason) for row in skipped.itertuples())

    read = {source.name: len(source.questions) + len(source.facts) for source in sources}
    built = pd.crosstab(cases.dataset, cases.condition).rename_axis(columns=None)
    built = built[[condition for condition in CONDITIONS if condition in built]]
    built.insert(0, "read", built.index.map(read))
    built = built.reset_index()
    step.outputs.summary("cases_built", built, "Rows read, and cases built per condition.")

    # A fact's continuation runs on past its attribute, so it has no EM or F1 worth reporting.
    asked = cases.kind == "question"
    copied = (cases.key_source == "response").where(asked & cases.key_source.notna())
    scores = cases[[*KEY_COLUMNS, "cem"]].assign(
        em=cases.em.where(asked),
        f1=cases.f1.where(asked),
        in_passage=copied,
        known=cases.known.where(cases.condition == "closed_book"),
    )
    rows = stats.with_groups(scores, step.run.cases, None)
    summary = stats.summarise(
        stats.long(rows, ["em", "cem", "f1", "in_passage", "known"]), ["measure"]
    )
    caption = (
        "Accuracy, the share of responses that the passage holds, and of facts that are known."
    )
    step.outputs.summary("cases_summary", summary, caption)
    shown = summary[~summary.group.str.startswith("known")]
    return {"Cases": built, "Answers": stats.brief(shown, ["condition"], "measure")}


@cli.script("build_passages", __doc__, analysis=False)
@click.option(
    "--dataset",
    multiple=True,
    required=True,
    help="A file of questions or facts, or `sample` for the bundled ones. Can be repeated.",
)
@click.option("--corpus", type=cli.PATH, help="Passages to search for questions that have none.")
@click.option("--top-k", type=cli.COUNT, default=20, show_default=True, help="BM25 results.")
@click.option(
    "--segments",
    type=cli.COUNT,
    default=5,
    show_default=True,
    help="Sentences in a fact's context.",
)
@click.option(
    "--attribute-segment",
    type=click.IntRange(min=0),
    help="Which of them, from 0, states the fact. [default: the middle one]",
)
def main(
    step: Step,
    dataset: tuple[str, ...],
    corpus: Path | None,
    top_k: int,
    segments: int,
    attribute_segment: int | None,
) -> None:
    place = segments // 2 if attribute_segment is None else attribute_segment
    if place >= segments:
        raise UserError(f"--attribute-segment counts from 0; give one below {segments}.")
    shape = {"top_k": top_k, "segments": segments, "place": place}
    sources = read_sources(list(dataset), corpus)
    if step.options.overwrite:
        step.start_anew()
    closed = []
    for source in sources:
        if source.repeated:
            warn(f"{source.repeated} rows of {source.name} repeat earlier ones, and count once.")
        origin = digest(source.digest(), shape, step.options.conditions, step.engine.seed)
        closed += closed_book(source, origin)

    def passages(answered: dict[str, Case], answering: Answering) -> list[Case]:
        return [case for s in sources for case in with_passages(s, answered, answering, shape)]

    building.update_cases(step, closed, passages)
    step.finish(report(step, sources))


if __name__ == "__main__":
    main()
