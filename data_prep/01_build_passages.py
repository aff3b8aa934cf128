"""01. Which passage does each question get, and what does the model answer with and without it?

Builds one case for each question and condition:

    closed_book  no passage
    gold         a retrieved passage that holds the answer
    fake         the gold passage, with a wrong answer of the same type in the right one's place
    hard         the best result without the answer
    hard_minus   a result without the answer from the lower half of the ranking
    random       an unrelated passage without the answer

Passages come with the questions, or from --corpus. A cloze fact gets closed_book, gold, fake and
random, by default with contexts made of its file's other facts. docs/data.md has the formats.
The model answers every case greedily. Its answer from the passage, wherever that stands there, is
the key whose flow the analyses follow (Wang et al., 2025; Ghosh et al., 2024).

    python data_prep/01_build_passages.py --run runs/a --model HuggingFaceTB/SmolLM2-135M \\
        --dataset sample --limit 8
    python data_prep/01_build_passages.py --run runs/b --model HuggingFaceTB/SmolLM2-135M \\
        --dataset sample --limit 8 --passages 10 --gold-position 0,4,9

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it.
"""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import pandas as pd
from knowstream.data.cases import CONDITIONS, KEY_COLUMNS
from knowstream.recipe import Recipe

from knowstream import building, cli
from knowstream.data import entities, retrieval
from knowstream.data.rows import Columns
from knowstream.data.sources import Source, read_sources
from knowstream.results import stats
from knowstream.step import Step
from knowstream.supplying import Supplier


def report(step: Step, sources: list[Source]) -> dict[str, pd.DataFrame]:
    cases = pd.DataFrame(map(asdict, step.run.cases))
    skipped = step.run.read(step.run.skipped_file("cases"))
    step.skipped.update((row.condition, row.reason) for row in skipped.itertuples())

    read = {source.name: source.read for source in sources}
    built = pd.crosstab(cases.dataset, cases.condition).rename_axis(columns=None)
    built = built[[condition for condition in CONDITIONS if condition in built]]
    built.insert(0, "read", built.index.map(read))
    built["with_subject"] = cases[cases.subject.notna()].groupby("dataset").id.nunique()
    built["passages_cut"] = (cases.words_cut > 0).groupby(cases.dataset).sum()
    built = built.fillna(0).astype(int).reset_index()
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
@cli.dataset(required=True)
@cli.corpus
@click.option(
    "--retriever",
    type=click.Choice(["bm25", "dense"]),
    help="Search --corpus for every question. [default: bm25, for those without passages]",
)
@click.option("--encoder", help=f"For dense retrieval. [default: {retrieval.ENCODER}]")
@click.option(
    "--prefixes",
    nargs=2,
    metavar="QUESTION PASSAGE",
    help="What the encoder reads first. [default: its own prompts, or E5's]",
)
@click.option("--rerank", metavar="MODEL", help="A cross-encoder that reorders the passages.")
@click.option("--rerank-depth", type=cli.COUNT, default=50, show_default=True, help="Of a search.")
@click.option("--top-k", type=cli.COUNT, default=20, show_default=True, help="Kept of a search.")
@click.option(
    "--index",
    type=cli.PATH,
    envvar="KNOWSTREAM_INDEX",
    help="Where indexes are kept. [default: ~/.cache/knowstream/index]",
)
@click.option(
    "--ner",
    default=entities.MODEL,
    show_default=True,
    help="Types the names that patterns cannot, for fakes; or `none`.",
)
@click.option(
    "--untyped-fakes",
    is_flag=True,
    help="Where an answer's type is not known, take any other name or phrase as its fake.",
)
@click.option(
    "--subjects",
    type=click.Choice(["titles", "given"]),
    default="titles",
    show_default=True,
    help="Find questions' subjects by their passages' titles, or take only those in the file.",
)
@click.option(
    "--contexts",
    type=click.Choice(["file", "template", "retrieve", "generate"]),
    help="Where facts get theirs. [default: file if it has any, else template]",
)
@click.option("--writer", metavar="MODEL", help="An instruction-tuned model, to generate them.")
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
@click.option(
    "--passages",
    type=cli.COUNT,
    default=1,
    show_default=True,
    help="In a question's prompt: the gold or fake one among the best negatives.",
)
@click.option(
    "--gold-position",
    type=cli.Numbers(click.IntRange(min=0)),
    help="Where it stands, from 0; each gives a case. [default: first, middle and last]",
)
def main(
    step: Step, dataset: tuple[str, ...], corpus: str | None, index: Path | None, **choices: Any
) -> None:
    recipe, options = Recipe(**choices), step.options
    if options.overwrite:
        step.start_anew()
    columns, kept = Columns(options.columns), {case.id for case in step.run.cases}
    sources = read_sources(list(dataset), columns, options.limit, step.engine.seed, kept)
    building.update_cases(step, Supplier(step, sources, recipe, corpus, index).supply())
    step.settle()
    step.finish(report(step, sources))


if __name__ == "__main__":
    main()
