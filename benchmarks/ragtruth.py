"""09's `unsupported` against the labels of RAGTruth's annotators (Niu et al., 2024).

    python benchmarks/ragtruth.py qa-100-questions.jsonl.gz --out runs/ragtruth

A response is bad if they marked any span of it, and its score is that of its worst sentence. The
baseline counts a response's words that are not in its prompt. AUROC compares only responses of one
generator, since a pooled one mostly tells good generators from poor ones.
"""

from __future__ import annotations

import re
from pathlib import Path

import click
import numpy as np
import pandas as pd

import knowstream as ks
from knowstream.shipped import script

SCORES = ["unsupported", "new words"]


def new_words(prompt: str, response: str) -> int:
    in_prompt = {*re.findall(r"\w+", prompt.lower())}
    return sum(word not in in_prompt for word in re.findall(r"\w+", response.lower()))


def auroc(rows: pd.DataFrame, score: str, counts: np.ndarray) -> np.ndarray:
    """For each row of `counts`, which says how often each question is drawn: the share of pairs of
    a bad and a good response of one generator in which the bad one scores higher."""
    bad, good = rows[rows.bad], rows[~rows.bad]
    is_pair = bad.model.to_numpy()[:, None] == good.model.to_numpy()
    wins = (1 + np.sign(bad[score].to_numpy()[:, None] - good[score].to_numpy())) / 2
    won, pairs = (
        ((counts[:, bad.number] @ weights) * counts[:, good.number]).sum(1)
        for weights in (wins * is_pair, 1.0 * is_pair)
    )
    return won / np.where(pairs, pairs, np.nan)


def with_interval(values: np.ndarray) -> str:
    low, high = np.nanquantile(values[1:], [0.025, 0.975])
    return f"{values[0]:.2f} [{low:.2f}, {high:.2f}]"


def report(rows: pd.DataFrame) -> None:
    rows = rows.assign(number=rows.input.factorize()[0])
    size = rows.number.nunique()
    drawn = np.random.RandomState(1).multinomial(size, [1 / size] * size, 2000)
    counts = np.vstack([np.ones(size), drawn])  # first the questions as they are
    table = []
    for name, some in [*rows.groupby("model"), ("within generators", rows)]:
        if some.bad.nunique() == 2:
            ours, theirs = (auroc(some, score, counts) for score in SCORES)
            shown = map(with_interval, (ours, theirs, ours - theirs))
            table.append([name, some.bad.sum(), len(some), *shown])
    columns = ["generator", "bad", "responses", *SCORES, "difference"]
    click.echo("\n" + pd.DataFrame(table, columns=columns).to_string(index=False))


def report_changes(rows: pd.DataFrame, support: pd.DataFrame) -> None:
    """How often 09 finds a change in the sentences that people marked, and in the others."""
    spans = rows.set_index("variant").hall_info
    is_marked = [
        any(span["start"] < row.end and row.start < span["end"] for span in spans[row.variant])
        for row in support.itertuples()
    ]
    for marked, is_changed in (support.changes.map(len) > 0).groupby(is_marked):
        whose = "marked" if marked else "unmarked"
        click.echo(f"A change in {is_changed.mean():.1%} of {len(is_changed)} {whose} sentences")


@click.command(help=__doc__)
@click.argument("file", type=ks.flags.PATH)
@click.option("--out", type=ks.flags.PATH, required=True)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--half", type=int, default=1, help="Choices were made on half 0 of the questions.")
def main(file: Path, out: Path, model: str, half: int) -> None:
    rows = pd.read_json(file, lines=True)
    rows = rows[[ks.half_of(context["question"]) == half for context in rows.context]]
    rows = rows.assign(variant=rows.index.astype(str), bad=rows.hall_info.map(bool))
    out.mkdir(parents=True, exist_ok=True)
    rows.drop(columns=["bad", "hall_info"]).to_json(out / "log.jsonl", orient="records", lines=True)
    options = [f"--run={out}", f"--model={model}", f"--cases={out / 'log.jsonl'}"]
    script("sources").main([*options, "--only=verdicts"], standalone_mode=False)
    support = ks.Results(out).table("support")
    worst = support.groupby("variant").unsupported.max()
    rows["new words"] = [*map(new_words, rows.input, rows.output)]
    report(rows.join(worst, on="variant", how="inner"))
    report_changes(rows, support)


if __name__ == "__main__":
    main()
