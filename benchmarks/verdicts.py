"""How often 09's verdict is right, on answers whose origin is known.

    knowstream build-passages --run runs/truth --model HuggingFaceTB/SmolLM2-135M-Instruct \\
        --dataset known_1000.json --conditions gold,fake,random --segments 3 --max-new-tokens 3
    python benchmarks/verdicts.py runs/truth --out runs/verdicts

Each question of the RUNS becomes a log of five answers: the true one under its gold, fake and
random passage, and the fake's planted one under the fake passage and, as an invention, under gold.

The model knows an answer if it gives it closed book twice: in step 01, and to the logged message
without its documents. It does not know one that it gives neither time. Where the two disagree the
truth is not known; such questions are reported apart, by step 01's label.

The figures in docs/sources.md are for two runs: 160 facts as above with --contexts other-subjects,
and 50 questions of nq-open-oracle.jsonl.gz with --subjects given.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

import knowstream as ks
from knowstream.shipped import script

# For a passage and an answer: the right verdict if the model does not know the true answer, and if
# it does.
KINDS = {
    "gold, true": ("passage", "both"),
    "fake, planted": ("passage", "passage"),
    "fake, true": ("neither", "memory"),
    "random, true": ("neither", "memory"),
    "gold, planted": ("neither", "neither"),
}


def logged(cases: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """One question's rows, from its cases by condition."""
    gold, is_fact = cases["gold"], cases["gold"].kind == "fact"
    answers = {"true": gold.planted, "planted": cases["fake"].planted}
    question = f"Complete this sentence: {gold.question}" if is_fact else gold.question
    for kind in KINDS:
        condition, answer = kind.split(", ")
        passage = cases[condition].passage
        yield {
            "id": gold.id,
            "variant": kind,
            "condition": "retrieved",
            "messages": [{"role": "user", "content": f"{passage}\n\nQuestion: {question}"}],
            "question": question,
            "passages": [passage],
            "answers": gold.answers,
            "response": f"{gold.question if is_fact else 'The answer is'} {answers[answer]}.",
            "dataset": gold.dataset,
            "first_answer_right": bool(gold.known if is_fact else cases["closed_book"].cem),
        }


def share(rows: pd.DataFrame) -> str:
    """With a 95% bootstrap interval over questions."""
    sums = rows.groupby("id").right.agg(["sum", "count"]).to_numpy()
    drawn = sums[np.random.RandomState(1).randint(len(sums), size=(2000, len(sums)))].sum(1)
    low, high = np.quantile(drawn[:, 0] / drawn[:, 1], [0.025, 0.975])
    return f"{rows.right.mean():.1%} [{low:.1%}, {high:.1%}] on {len(sums)} questions"


def with_truth(out: Path) -> pd.DataFrame:
    """A row for each answer, with the verdict of its last sentence, which holds that answer."""
    results = ks.Results(out)
    cases = results.cases.set_index(ks.KEY_COLUMNS)
    rows = results.table("support").groupby(ks.KEY_COLUMNS).tail(1)
    rows = rows.join(cases[["dataset", "columns"]], on=ks.KEY_COLUMNS)
    rows["known"] = [columns["first_answer_right"] for columns in rows.pop("columns")]
    again = cases.xs("closed_book", level="condition").droplevel("variant").cem == 1
    rows["is_sure"] = rows.known == rows.id.map(again)
    rows["truth"] = [KINDS[row.variant][row.known] for row in rows.itertuples()]
    return rows.assign(right=rows.verdict == rows.truth)


@click.command(help=__doc__)
@click.argument("runs", nargs=-1, required=True, type=ks.flags.PATH)
@click.option("--out", type=ks.flags.PATH, required=True)
@click.option("--half", type=int, default=1, help="Choices were made on half 0 of the questions.")
def main(runs: tuple[Path, ...], out: Path, half: int) -> None:
    by_id: dict[str, dict[str, Any]] = {}
    for case in (case for run in runs for case in ks.Results(run).cases.itertuples()):
        if ks.half_of(case.question) == half:
            by_id.setdefault(case.id, {})[case.condition] = case
    whole = [cases for cases in by_id.values() if cases.keys() >= {"gold", "fake", "random"}]
    out.mkdir(parents=True, exist_ok=True)
    log, model = out / "log.jsonl", ks.Results(runs[0]).info["model"]
    log.write_text("".join(json.dumps(row) + "\n" for cases in whole for row in logged(cases)))
    options = [f"--run={out}", f"--model={model}", f"--cases={log}", "--max-new-tokens=32"]
    script("sources").main([*options, "--only=verdicts"], standalone_mode=False)

    rows = with_truth(out)
    sure = rows[rows.is_sure]
    click.echo(f"\nRight where the truth is known: {share(sure)}")
    for column in ("truth", "dataset", "known"):
        for value, some in sure.groupby(column):
            click.echo(f"  {column} {value}: {share(some)}")
    click.echo(f"With the others too, by step 01's label: {share(rows)}")
    click.echo(pd.crosstab(sure.truth, sure.verdict).to_string())


if __name__ == "__main__":
    main()
