"""01. Which passage does each question get, and what does the model answer with and without it?

Builds one case for each question and condition:

    closed_book  no passage
    gold         a retrieved passage that holds the answer
    fake         the gold passage, with a wrong answer of the same type in the right one's place
    hard         the best result without the answer
    hard_minus   a result without the answer from the lower half of the ranking
    random       an unrelated passage without the answer

Passages come with the questions, or from --corpus. A file's fakes and relevance marks are used
where it has them. A cloze fact gets closed_book, gold, fake and random, by default with contexts
that stay on its subject. docs/data.md has the formats.
The model answers every case greedily. Its own answer, right or wrong, where that stands in the
passage, is the key whose flow the analyses follow (Wang et al., 2025; Ghosh et al., 2024).

    python data_prep/01_build_passages.py --run runs/a --model HuggingFaceTB/SmolLM2-135M \\
        --dataset sample --limit 8
    python data_prep/01_build_passages.py --run runs/b --model HuggingFaceTB/SmolLM2-135M \\
        --dataset sample --limit 8 --passages 10 --gold-position 0,4,9

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it. docs/api.md explains each name that it takes from there.
"""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import pandas as pd

import knowstream as ks


def gold(candidates: ks.Candidates) -> ks.Context:
    """Of the passages that hold the answer, the one that shares the fewest words with the model's
    closed-book answer, so that memory and passage can be told apart."""
    question = candidates.question
    if question.supporting:  # a multi-hop question needs all of its supporting paragraphs
        return candidates.supporting()
    if question.yes_or_no:
        raise ks.Skip("a yes/no answer cannot be found in a passage")
    if not (holding := candidates.with_answer(candidates.ranking)):
        raise ks.Skip("no passage holds the answer")
    remembered = set(ks.metrics.normalise(candidates.internal))
    best = min(holding, key=lambda p: len(remembered.intersection(ks.metrics.normalise(str(p)))))
    return ks.Context(str(best), planted=ks.stated(best.text, question.answers))


def fake(candidates: ks.Candidates) -> ks.Context:
    """The file's fake that is most like the gold passage, or else one made from that passage."""
    question = candidates.question
    if question.fakes and not candidates.with_answer(question.passages):
        return candidates.falsified(ks.Context(""))  # the file has no gold passage to compare with
    return candidates.falsified(gold(candidates))


def hard(candidates: ks.Candidates) -> ks.Context:
    if not (negatives := candidates.without_answer(candidates.ranking)):
        raise ks.Skip("no result is free of the answer")
    return ks.Context(str(negatives[0]))


def hard_minus(candidates: ks.Candidates) -> ks.Context:
    ranking = candidates.ranking
    lower_half = set(ranking[(len(ranking) + 1) // 2 :])
    further = candidates.without_answer(ranking)[1:]  # the first is `hard`
    if not (negatives := [passage for passage in further if passage in lower_half]):
        raise ks.Skip("no further result in the lower half is free of the answer")
    return ks.Context(str(candidates.shuffled(negatives)[0]))


def random(candidates: ks.Candidates) -> ks.Context:
    for passage in candidates.unrelated():
        if candidates.without_answer([passage]):
            return ks.Context(str(passage))
    raise ks.Skip("no unrelated passage is free of the answer")


def retrieved(candidates: ks.Candidates) -> ks.Context:
    """The best result, or the best that the file marks as relevant. It is for a question without
    answers, or one whose relevant passages give the answer only in other words."""
    relevant = [p for p in candidates.ranking if p in candidates.question.relevant]
    return ks.Context(str((relevant or candidates.ranking)[0]))


# One more function in this list is one more condition, under the function's name.
CONDITIONS = [gold, fake, hard, hard_minus, random, retrieved]
FOLLOWED = ["passage", "memory", "neither"]


def summarise_fakes(step: ks.Step) -> pd.DataFrame:
    """Whose answer the responses to fakes give. Memory is the closed-book one, right or wrong."""
    fakes = [case for case in step.run.cases if case.condition == "fake"]
    known = {case.key for case in ks.conflicts.conflicts(fakes, step.run.cases)}
    step.explain_n([case for case in fakes if not case.planted], "with no `planted` answer")
    step.explain_n([c for c in fakes if c.key not in known], "whose answer the model does not know")
    rows = []
    for key, followed in ks.conflicts.followed(step.run.cases).items():
        for among in ["all", "right closed book"] if key in known else ["all"]:
            rows += [(*key, among, whom, whom == followed) for whom in FOLLOWED]
    table = pd.DataFrame(rows, columns=[*ks.KEY_COLUMNS, "among", "follows", "value"])
    table = ks.stats.with_groups(table, step.run.cases, None)
    summary = ks.stats.summarise(table[~table.group.str.startswith("known")], ["among", "follows"])
    return summary.sort_values("follows", key=lambda f: f.map(FOLLOWED.index), kind="stable")


def finding(scores: pd.DataFrame, fakes: pd.DataFrame) -> list[str]:
    right, said = scores[scores.measure == "cem"], list[str]()
    for wording in (  # the first for which the run has the conditions
        "{closed_book} of the responses hold the right answer closed book, and {gold} with the "
        "gold passage",
        "{closed_book} of the responses hold the right answer closed book",
    ):
        said = said or ks.findings.shares(right, "condition", wording)
    wording = (
        "{passage} of the responses follow the passage, {memory} memory (the closed-book answer, "
        "right or wrong) and {neither} neither"
    )
    said += ks.findings.shares(fakes[fakes.among == "all"], "follows", wording)
    return said or ["The cases have no `answers`, so the responses cannot be scored."]


def summarise(step: ks.Step, read: dict[str, int]) -> dict[str, pd.DataFrame]:
    cases = pd.DataFrame(map(asdict, step.run.cases))
    built = pd.crosstab(cases.dataset, cases.condition).rename_axis(columns=None)
    built = built[ks.charts.in_order(cases.condition)]
    built.insert(0, "read", built.index.map(read))
    built["with_subject"] = cases[cases.subject.notna()].groupby("dataset").id.nunique()
    built["passages_cut"] = (cases.words_cut > 0).groupby(cases.dataset).sum()
    built = built.fillna(0).astype(int).reset_index()
    step.summary("cases_built", built, "Rows read, and cases built per condition.")

    # A fact's continuation runs on past its attribute, so it has no EM or F1 worth reporting.
    asked = cases.kind == "question"
    copied = (cases.key_source == "response").where(asked & cases.key_source.notna())
    scores = cases[[*ks.KEY_COLUMNS, "cem"]].assign(
        em=cases.em.where(asked),
        f1=cases.f1.where(asked),
        in_passage=copied,
        known=cases.known.where(cases.condition == "closed_book"),
    )
    rows = ks.stats.with_groups(scores, step.run.cases, None)
    summary = ks.stats.summarise(
        ks.stats.long(rows, ["em", "cem", "f1", "in_passage", "known"]), ["measure"]
    )
    caption = (
        "Accuracy, the share of responses that the passage holds, and of facts that are known."
    )
    step.summary("cases_summary", summary, caption)
    shown = summary[~summary.group.str.startswith("known")]
    step.explain_n([case for case in step.run.cases if not case.answers], "with no `answers`")
    step.explain_n([case for case in step.run.cases if not case.key_source], "with no key")
    step.conclude(finding, shown, fakes := summarise_fakes(step))
    answers = (
        "Answers, from 0 to 1 (cem: holds the right answer; em: is exactly that; f1: shares its "
        "words;\nin_passage: stands in the passage; known: a fact that is completed closed book)"
    )
    rows_read = "Rows read from each data set, and cases built per condition"
    if step.options.limit:
        rows_read += f" (--limit takes {step.options.limit} of those rows)"
    whom = (
        "Whom the responses to fakes follow, as shares (memory: the closed-book answer, right or "
        "wrong;\namong: all questions, or only those that the model gets right closed book)"
    )
    return {
        rows_read: built,
        answers: ks.stats.brief(shown, ["condition"], "measure"),
        whom: ks.stats.brief(fakes, ["among"], "follows"),
    }


@ks.script("build_passages", __doc__, analysis=False)
@ks.flags.dataset()
@ks.flags.cases_from
@ks.flags.corpus
@click.option(
    "--counterfactual",
    is_flag=True,
    help="The file's passages are false: they become `fake` cases, with its answers as planted.",
)
@click.option(
    "--retriever",
    type=click.Choice(["bm25", "dense"]),
    help="Search --corpus for every question. [default: bm25, for those without passages]",
)
@click.option("--encoder", help=f"The model for dense retrieval. [default: {ks.flags.ENCODER}]")
@click.option(
    "--prefixes",
    nargs=2,
    metavar="QUESTION PASSAGE",
    help="Text that the encoder expects before each. [default: its own prompts, or E5's]",
)
@click.option("--rerank", metavar="MODEL", help="A cross-encoder that reorders the passages.")
@click.option(
    "--rerank-depth",
    type=ks.flags.COUNT,
    default=50,
    show_default=True,
    help="How many results of a search are reranked.",
)
@click.option(
    "--top-k",
    type=ks.flags.COUNT,
    default=20,
    show_default=True,
    help="How many results of a search are kept.",
)
@click.option(
    "--index",
    type=ks.flags.PATH,
    envvar="KNOWSTREAM_INDEX",
    help="Where indexes are kept. [default: ~/.cache/knowstream/index]",
)
@click.option(
    "--ner",
    default=ks.flags.NAME_FINDER,
    show_default=True,
    help="A model that finds the type of a name, so that its fake has the same; or `none`.",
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
    type=click.Choice(["file", "on-subject", "other-subjects", "retrieve", "generate", "template"]),
    help="Where facts get their contexts. on-subject and other-subjects (or template) state the "
    "fact among sentences on its subject, or on others. [default: file if it has any, else "
    "on-subject]",
)
@click.option(
    "--writer", metavar="MODEL", help="An instruction-tuned model, for --contexts generate."
)
@click.option(
    "--segments",
    type=ks.flags.COUNT,
    default=5,
    show_default=True,
    help="Sentences in a fact's context.",
)
@click.option(
    "--attribute-segment",
    type=click.IntRange(min=0),
    help="Which of those sentences, from 0, states the fact. [default: the middle one]",
)
@click.option(
    "--passages",
    type=ks.flags.COUNT,
    default=1,
    show_default=True,
    help="Passages in a question's prompt. The gold or fake one stands among the best negatives.",
)
@click.option(
    "--gold-position",
    type=ks.flags.Numbers(click.IntRange(min=0)),
    help="Where the gold or fake passage stands, from 0. Each gives a case. "
    "[default: first, middle and last]",
)
def main(
    step: ks.Step,
    dataset: tuple[str, ...],
    cases_from: Path | None,
    corpus: str | None,
    index: Path | None,
    **choices: Any,
) -> None:
    read = step.build(dataset, CONDITIONS, ks.Recipe(**choices), corpus, index, cases_from)
    step.finish(summarise(step, read))


if __name__ == "__main__":
    main()
