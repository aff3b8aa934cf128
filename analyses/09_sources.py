"""09. Did an answer come from the documents, from which sentence, or did the model make it up?

Reads a log of prompts and responses, or any run's cases. For each sentence r of a response, and
each sentence or passage s of the documents, in nats:

    effect(s, r) = log p(r) - log p(r, with s hidden from all that follows the documents)

Then it scores every word with the documents and without them. That gives each sentence a verdict:
`passage` if the documents support it, `memory` if the model would say it anyway, `both` or
`neither`. It does not check that a sentence is true, or that copied words keep their meaning.
docs/sources.md says how well this works.

    python analyses/09_sources.py --run runs/log --cases log.jsonl \\
        --model HuggingFaceTB/SmolLM2-135M-Instruct
    python analyses/09_sources.py --run runs/log --remove 3 --heads 2

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it. docs/api.md explains each name that it takes from there.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

import knowstream as ks

WITH_PASSAGE = ("gold", "fake", "hard", "hard_minus", "random")
SENTENCE = [*ks.KEY_COLUMNS, "sentence"]
VERDICTS = ["neither", "passage", "memory", "both"]
BEST = ["source", "passage", "source_text", "effect"]
SUPPORT = [*SENTENCE, "start", "end", "text", "verdict", "unsupported", "unsupported_words"]
SUPPORT += ["unsupported_spans", *BEST, "logp_with", "logp_without", "author", "read_by"]
NO_CLAIM = re.compile(r"(?i)\[\d[\d, -]*\]|\byes\b")  # a citation, or a word that no document holds
# These were chosen on half 0 of the questions; docs/sources.md reports on the other half.
RAISED = 3.0  # nats by which the documents must raise a word that they do not hold
KNOWN = 0.1  # nats by which remembered words may trail the model's first choices, together
SUPPORTED = 0.5  # the share of a sentence that the documents must support


def hiding(case: ks.Tokens, response: ks.Response, hidden: list[int], **more: Any) -> ks.Variant:
    """The case in which no token after the documents attends to these. A question that follows
    most of the documents counts as after them. Heads park on the first token, so that stays."""
    context, query = case.positions("context"), case.span("query")
    is_after = 2 * sum(position < query[0] for position in context) > len(context)
    after = max((p for p in context if p < query[0] or not is_after), default=len(case.prompt)) + 1
    rest = range(min(after, len(case.prompt) - 1), len(case.prompt) + len(response.ids) - 1)
    edges = [p for p in hidden if p], sorted({*rest} - {*hidden} | {len(case.prompt) - 1})
    return ks.Variant(case, edges=edges, positions=rest[:1], answer=response.ids, **more)


def variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    """The first is the case as it is. All are computed alike, so that rounding cannot differ."""
    case = case.without_lead()
    response, everywhere = ks.Response(case), [range(model.layers)]

    def whole(prompt: ks.Tokens, **labels: Any) -> ks.Variant:
        last = [len(prompt.prompt) - 1]
        return ks.Variant(prompt, answer=response.ids, positions=last, windows=everywhere, **labels)

    if experiment.table == "response_logp":
        return [whole(case), whole(case.twin("closed_book"))]
    if not (sources := ks.sources(case)):
        raise ks.Skip("the prompt has no documents")
    if experiment.table == "sources":
        sets = dict.fromkeys(tuple(s.tokens) for s in sources + ks.sources(case, "passage"))
        return [hiding(case, response, [*s], windows=everywhere, source=s) for s in [(), *sets]]
    chosen = experiment.chosen.get(case.key, [])
    if experiment.table == "sources_removed":
        numbers = sorted({row["source"] for row in chosen})
        return [whole(case), *(whole(ks.without(case, [sources[n]]), source=n) for n in numbers)]
    cuts = []
    for row in chosen:  # a sentence and its best source; for heads, also a layer
        hidden = sources[row["source"]].tokens
        if experiment.table == "source_layers":
            windows = [range(layer, layer + 1) for layer in range(model.layers)]
            cuts.append(hiding(case, response, hidden, windows=windows, about=row))
        for head in range(model.heads) if experiment.table == "source_heads" else ():
            one = {
                "windows": [range(row["layer"], row["layer"] + 1)],
                "about": row | {"head": head},
            }
            cuts.append(hiding(case, response, hidden, heads=[(row["layer"], head)], **one))
    return cuts


def trace(model: ks.Model, batch: ks.Batch) -> Any:
    """For each token of the response: its log p, and that of the model's first choice there."""
    import nnsight

    with model.trace(batch):
        for layer in batch.layers:
            model.cut(layer, batch.edges)  # minus infinity before the softmax
        logp = nnsight.save(model.score_tokens(batch))
    return logp


def rows(case: ks.Tokens, experiment: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    case = case.without_lead()
    response, first = ks.Response(case), measured[0]

    def logp(result: list[list[float]], piece: ks.Piece, of_best: bool = False) -> float:
        return sum(result[token][of_best] for token in piece.tokens)

    def effects(changed: ks.Variant) -> list[dict]:
        pairs = [[logp(v.results[0], s) for v in (first, changed)] for s in response.sentences]
        return [{"sentence": n, "logp": a, "effect": a - b} for n, (a, b) in enumerate(pairs)]

    if experiment.table == "response_logp":
        pieces = [("sentence", n, piece) for n, piece in enumerate(response.sentences)]
        pieces += [("word", word.part_of, word) for word in response.words]
        sides = {"with": first.results[0], "without": measured[1].results[0]}
        return [
            {
                "unit": unit,
                "sentence": n,
                "start": piece.start,
                "end": piece.end,
                "text": piece.text,
            }
            | {f"logp_{side}": logp(result, piece) for side, result in sides.items()}
            | {f"best_{side}": logp(result, piece, True) for side, result in sides.items()}
            for unit, n, piece in pieces
        ]
    if experiment.table == "sources":
        by_tokens = {variant.source: variant for variant in measured}
        return [
            {"level": level, "source": n, "passage": s.part_of, "start": s.start, "end": s.end}
            | {"source_text": s.text, **effect}
            for level in ("sentence", "passage")
            for n, s in enumerate(ks.sources(case, level))
            for effect in effects(by_tokens[tuple(s.tokens)])
        ]
    if experiment.table == "sources_removed":
        return [{"source": v.source} | effect for v in measured[1:] for effect in effects(v)]
    return [
        v.about | {"layer": window.start, "effect": logp(v.result, sentence) - logp(cut, sentence)}
        for v in measured
        for sentence in [response.sentences[v.about["sentence"]]]
        for window, cut in zip(v.windows, v.results, strict=True)
    ]


def strongest(table: pd.DataFrame, count: int) -> pd.DataFrame:
    """For each sentence of each response, the rows with the largest effects."""
    return table.sort_values("effect", ascending=False, kind="stable").groupby(SENTENCE).head(count)


def measure_strongest(
    step: ks.Step, name: str, cases: list[ks.Case], of: str, count: int, **columns: Any
) -> None:
    """Measure the table `name` on each sentence's `count` strongest rows of the table `of`."""
    table, chosen = step.gathered(of, cases), dict[tuple, list[dict]]()
    table = table[table.level == "sentence"] if "level" in table else table
    for row in strongest(table, count).to_dict("records") if len(table) else ():
        about = {column: row[column] for column in ("sentence", "source", "layer") if column in row}
        chosen.setdefault(tuple(row[column] for column in ks.KEY_COLUMNS), []).append(about)
    experiment = ks.Experiment(name, cases, {"chosen": chosen}, top=count)
    step.measure([experiment], variants, trace, rows, whole=True, **columns)


def stems(text: str) -> set[str]:
    """The words without their English endings, so that "refunded" is a copy of "refunds"."""
    return {
        re.sub(r"(?<=\w{3})(ing|ed|es|ly|e|s)$", "", w) for w in re.findall(r"\w+", text.lower())
    }


def judge_words(words: pd.DataFrame, case: ks.Case) -> pd.DataFrame:
    """Adds what is known of each word of one response. A name or a number has to match exactly."""
    aside = {at for m in NO_CLAIM.finditer(case.response or "") for at in range(*m.span())}
    words = words[~words.start.isin(aside)]
    is_name = np.array([word != word.lower() or not word.isalpha() for word in words.text], bool)

    def stands_in(text: str) -> np.ndarray:
        held = stems(text)
        exactly = np.array([ks.contains(text, [word]) for word in words.text], bool)
        return exactly | (~is_name & np.array([stems(word) <= held for word in words.text], bool))

    def said(by_assistant: bool) -> np.ndarray:
        messages = case.served.get("messages", [])
        chosen = [m["content"] for m in messages if (m["role"] == "assistant") == by_assistant]
        return stands_in(" ".join(chosen))

    copied, asked = stands_in(case.passage or ""), stands_in(case.question)
    return words.assign(
        is_name=is_name,
        repeated=asked | (said(by_assistant=False) & ~copied),
        hinted=asked | said(by_assistant=True),  # it can be copied even without the documents
        supported=copied | (words.logp_with - words.logp_without > RAISED),
    )


def judge_sentence(words: pd.DataFrame) -> dict[str, Any]:
    """Words that repeat the question or the instructions decide only if there are no others, as in
    the answer to "Ann or Bob?". But a name that no document has may be a false premise."""
    premise = words.repeated & words.hinted & words.is_name & ~words.supported
    new = next((words[rows] for rows in (~words.repeated, premise) if rows.any()), words)
    surprise = 1e-3 - new.logp_without  # never zero, so that it can be a weight
    from_passage = len(new) > 0 and np.average(new.supported, weights=surprise) >= SUPPORTED
    behind = (new.best_without - new.logp_without).sum()
    from_memory = len(new) > 0 and behind <= KNOWN and not (new.hinted | new.repeated).any()
    lacking = words[(~words.supported & ~words.repeated) | (premise & (not from_memory))]
    doubt = 1 - np.exp(lacking.logp_with) * ~lacking.hinted
    marked = lacking[(doubt > 0.5) & (not from_memory)]
    return {
        "unsupported": float((doubt * (1 + lacking.is_name)).sum()),
        "verdict": VERDICTS[from_passage + 2 * from_memory],
        "unsupported_words": marked.text.tolist(),
        "unsupported_spans": marked[["start", "end"]].to_numpy().tolist(),
    }


def judged(rows: pd.DataFrame, case: ks.Case, reader: str) -> list[dict]:
    """A row for each sentence of one response."""
    words = judge_words(rows[rows.unit == "word"], case)
    is_given = case.served.get("response") is not None
    author = str(case.columns.get("model", "unknown")) if is_given else reader
    return [
        {**sentence, "author": author, "read_by": reader}
        | judge_sentence(words[words.sentence == sentence["sentence"]])
        for sentence in rows[rows.unit == "sentence"].to_dict("records")
    ]


def best_sources(step: ks.Step, cases: list[ks.Case]) -> pd.DataFrame:
    """Each sentence's strongest source. Where the best few were removed, that decides."""
    effects = step.gathered("sources", cases).reindex(columns=[*SENTENCE, "level", *BEST])
    effects = effects[(effects.level == "sentence") & (effects.effect > 0)]
    best = strongest(effects, 1)
    if len(removed := step.gathered("sources_removed", cases)):
        removed = removed.drop_duplicates([*SENTENCE, "source"])[[*SENTENCE, "source", "effect"]]
        refined = strongest(effects.drop(columns="effect").merge(removed), 1)
        best = pd.concat([refined, best]).drop_duplicates(SENTENCE)
    return best.loc[best.effect > 0, [*SENTENCE, *BEST]].astype({"source_text": object})


def support_of(step: ks.Step, cases: list[ks.Case]) -> pd.DataFrame:
    by_key, reader = {case.key: case for case in cases}, step.run.model
    responses = step.gathered("response_logp", cases).groupby(ks.KEY_COLUMNS)
    support = pd.DataFrame(row for k, rows in responses for row in judged(rows, by_key[k], reader))
    best = best_sources(step, cases).astype(support[SENTENCE].dtypes.to_dict())
    best = best.merge(support.loc[support.verdict.isin(["passage", "both"]), SENTENCE])
    support = support.merge(best, how="left").fillna({"source_text": ""})
    types = {"source": "Int64", "passage": "Int64", "effect": float, "source_text": str}
    return support.astype(types)[SUPPORT]


def finding(summary: pd.DataFrame) -> list[str]:
    if summary.empty:
        return ["No verdict is measured. The table `sources` has each source's effect, in nats."]
    wording = (
        "as this model reads them, the average response has {passage} of its sentences resting on "
        "the passages alone, {memory} on memory alone, {both} on both and {neither} on neither. "
        "These are means of each response's shares, so a short one weighs as much as a long one"
    )
    return ks.findings.shares(summary, "measure", wording)


def summarise(step: ks.Step, support: pd.DataFrame) -> dict[str, pd.DataFrame]:
    groups = step.rows("response_logp", compact=False)[[*ks.KEY_COLUMNS, "group", "dataset"]]
    table = support.merge(groups.drop_duplicates())
    table = table.assign(**{verdict: table.verdict == verdict for verdict in VERDICTS})
    summary = ks.stats.summarise(ks.stats.long(table, VERDICTS), ["measure"])
    title = "Share of a response's sentences with each verdict, as a mean over the responses"
    step.summary("support_summary", summary, f"{title}.")

    def plot(shown: pd.DataFrame) -> Any:
        return ks.charts.bars(shown.assign(verdict=shown.measure), "condition", "verdict", "Share")

    step.figures("support", title, summary, plot)
    step.conclude(finding, summary)
    shown = support[["id", "variant", "sentence", "verdict", "unsupported", "text", "source_text"]]
    shown = shown.assign(unsupported_words=support.unsupported_words.map(", ".join))
    step.summary("support_sentences", shown, "Each sentence, its verdict and its best source.")
    short = {name: shown[name].str.slice(0, 40) for name in shown.columns[-3:]}
    first = "The first sentences (unsupported: doubtful words, a name or number counting twice)"
    first += f"\nsupport{step.suffix}.parquet has them all."
    return {
        title: ks.stats.brief(summary, ["condition"], "measure"),
        first: shown.assign(**short).head(8).round(1),
    }


@ks.script("sources", __doc__)
@click.option(
    "--only",
    type=click.Choice(["sources", "verdicts"]),
    help="Measure only each source's effect, or only the verdicts, which are much cheaper.",
)
@click.option(
    "--remove",
    type=ks.flags.COUNT,
    metavar="K",
    help="Check each sentence's K best sources by taking their text out of the prompt.",
)
@click.option(
    "--heads",
    type=ks.flags.COUNT,
    metavar="N",
    help="Hide each sentence's best source in one layer at a time, and then in each head of the N "
    "layers where that costs most.",
)
def main(step: ks.Step, only: str | None, remove: int | None, heads: int | None) -> None:
    if only == "verdicts" and (remove or heads):
        raise ks.UserError("--remove and --heads need the sources. Leave --only verdicts out.")
    cases = step.cases(WITH_PASSAGE)
    experiments = [ks.Experiment("sources", cases, method="hide")] * (only != "verdicts")
    experiments += [ks.Experiment("response_logp", cases, twin="closed_book")] * (only != "sources")
    step.measure(experiments, variants, trace, rows, unchanged=False)
    if count := sum(case.served.get("response") is None for case in cases):
        ks.warn(
            f"{count} cases came with no `response`, so the model's answers are explained. If a "
            "column of your file holds the served ones, name it, as in --columns response=answer."
        )
    if remove:
        measure_strongest(step, "sources_removed", cases, "sources", remove, unchanged=False)
    if heads:
        measure_strongest(step, "source_layers", cases, "sources", 1)
        measure_strongest(step, "source_heads", cases, "source_layers", heads)

    results = {}
    if len(step.rows("response_logp")):
        support = support_of(step, step.run.cases)
        step.export(f"support{step.suffix}.parquet", support.to_parquet(index=False))
        results = summarise(step, support)
        reader = Path(step.run.model).name
        others = support[[Path(name).name.lower() != reader.lower() for name in support.author]]
        if count := len(others.drop_duplicates(ks.KEY_COLUMNS)):
            ks.warn(
                f"{count} responses came with the file, which does not name {reader} as their "
                "`model`. These results are its reading of them, not their writer's."
            )
    else:
        step.conclude(finding, pd.DataFrame())
    if len(table := step.rows("source_heads", compact=False)):
        best = strongest(table.drop_duplicates([*SENTENCE, "layer", "head"]), 3)
        best = best.sort_values(SENTENCE, kind="stable")[
            [*SENTENCE, "source", "layer", "head", "effect"]
        ]
        caption = "The heads in which hiding a sentence's best source costs it most, in nats"
        step.summary("source_heads_strongest", best, f"{caption}.")
        results[caption] = best.head(9).round(2)
    step.finish(results)


if __name__ == "__main__":
    main()
