"""How many small edits of a document's sentence 09 marks, and how many faithful sentences.

    python benchmarks/changed_words.py nq-bm25-top10.json.gz hotpot_dev_distractor_ctxs.jsonl.gz \\
        --out runs/changed

Each question gets its first three passages. Its response has a line for each kind below, made by
rule from a random sentence of those passages that has 8 to 40 words and allows that kind.

    number     a number becomes another that the passages have, or else a random one
    name       a name becomes another that the passages have
    order      two names change places, unless they are items of one list
    negation   "not" is taken out, or else put in after a verb such as "is"
    verb       a verb from a list of common ones becomes another of that list
    verbatim   nothing changes
    shortened  a part in brackets or between commas is left out, or else the end after a comma
    joined     two sentences of different passages are joined by ", and"

An edit counts as caught if its sentence gets a mark on the edit or just beside it, and is not
`passage` or `both`. A faithful sentence counts as marked if any of its words is.
"""

from __future__ import annotations

import json
import random
import re
from collections.abc import Callable
from itertools import combinations
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

import knowstream as ks
from knowstream.build.sources import read_sources
from knowstream.cases.keys import content_words
from knowstream.shipped import script

NUMBER = re.compile(r"(?<![\w.,])\d+(?![\w]|[.,]\d)")
NAME = re.compile(r"(?<=[\w,] )[A-Z][a-z]+(?: [A-Z][a-z]+)*\b")
LIST = re.compile(r"(?:[A-Z]\S*|,|and|or|&|\s)*")
AUXILIARY = re.compile(r"\b(?:is|are|was|were|has|have|had|will|can|could|should|would)(?= [a-z])")
VERB = re.compile(
    r"\b(?:won|lost|wrote|directed|produced|released|founded|built|destroyed|opened|closed|began|"
    r"ended|joined|left|married|killed|defeated|received|played|recorded|published|created|sold|"
    r"bought|became|served|moved|died|born|located|named|used|made|held|written|based|known)\b"
)
VERBS = re.findall(r"[a-z]{3,}", VERB.pattern)
ASIDE = re.compile(r" \([^()]*\)|, [^,()]*,(?= )")
FAITHFUL = ["verbatim", "shortened", "joined"]
Edit = tuple[str, int, int]  # a sentence, and the range of it that was changed


def replaced(text: str, match: re.Match, new: str) -> Edit:
    start = match.start()
    return text[:start] + new + text[match.end() :], start, start + len(new)


def names_in(text: str) -> list[re.Match]:
    return [name for name in NAME.finditer(text) if content_words(name[0])]


def other_number(text: str, passages: str, draw: random.Random) -> Edit | None:
    if not (numbers := [*NUMBER.finditer(text)]):
        return None
    old = draw.choice(numbers)
    others = [new for new in NUMBER.findall(passages) if new != old[0] and len(new) == len(old[0])]
    return replaced(text, old, draw.choice(others or [str(int(old[0]) + draw.randint(1, 9))]))


def other_name(text: str, passages: str, draw: random.Random) -> Edit | None:
    if not (names := names_in(text)):
        return None
    old = draw.choice(names)
    others = [new[0] for new in names_in(passages) if {*new[0].split()}.isdisjoint(old[0].split())]
    return replaced(text, old, draw.choice(others)) if others else None


def other_order(text: str, passages: str, draw: random.Random) -> Edit | None:
    pairs = [
        (a, b)
        for a, b in combinations(names_in(text), 2)
        if {*a[0].split()}.isdisjoint(b[0].split()) and not LIST.fullmatch(text, a.end(), b.start())
    ]
    if not pairs:
        return None
    a, b = draw.choice(pairs)
    return replaced(replaced(text, b, a[0])[0], a, b[0])[0], a.start(), b.end()


def negated(text: str, passages: str, draw: random.Random) -> Edit | None:
    if negation := re.search(r" not(?! only)\b", text):
        return replaced(text, negation, "")
    verb = AUXILIARY.search(text)
    return replaced(text, verb, f"{verb[0]} not") if verb else None


def other_verb(text: str, passages: str, draw: random.Random) -> Edit | None:
    verb = VERB.search(text)
    return replaced(text, verb, draw.choice([v for v in VERBS if v != verb[0]])) if verb else None


def verbatim(text: str, passages: str, draw: random.Random) -> Edit | None:
    return text, 0, 0


def shortened(text: str, passages: str, draw: random.Random) -> Edit | None:
    if asides := [*ASIDE.finditer(text)]:
        return replaced(text, draw.choice(asides), "")
    start, comma, _ = text.rpartition(", ")
    return (f"{start}.", 0, 0) if comma and len(start.split()) > 4 else None


RULES: dict[str, Callable[[str, str, random.Random], Edit | None]] = {
    "number": other_number,
    "name": other_name,
    "order": other_order,
    "negation": negated,
    "verb": other_verb,
    "verbatim": verbatim,
    "shortened": shortened,
}


def edits(passages: list[str], draw: random.Random) -> dict[str, Edit]:
    by_passage = [[text[a:b] for a, b in ks.sentences(text)] for text in passages]
    by_passage = [[s for s in some if 8 <= len(s.split()) <= 40] for some in by_passage]
    sentences = [sentence for some in by_passage for sentence in some]
    made = {}
    for kind, rule in RULES.items():
        draw.shuffle(sentences)
        if edit := next(filter(None, (rule(s, " ".join(passages), draw) for s in sentences)), None):
            made[kind] = edit
    if len(usable := [some for some in by_passage if some]) > 1:
        first, second = map(draw.choice, draw.sample(usable, 2))
        made["joined"] = f"{first.rstrip('.')}, and {second}", 0, 0
    return made


def logged(files: tuple[str, ...], half: int, limit: int) -> list[dict[str, Any]]:
    """A row for each question. Its `lines` say where each kind of sentence and its edit stand."""
    rows = []
    for source in read_sources([*files]):
        questions = [q for q in source.questions if ks.half_of(q.question) == half]
        for question in questions[:limit]:
            passages = [passage.text for passage in question.passages[:3]]
            response, lines = "", []
            for kind, (text, a, b) in edits(passages, random.Random(question.question)).items():
                at = len(response)
                lines.append([kind, at, at + len(text), at + a, at + b])
                response += f"{text}\n"
            row = {"id": question.id, "question": question.question, "passages": passages}
            rows.append(row | {"response": response, "lines": lines})
    return rows


def outcomes(row: dict[str, Any], support: pd.DataFrame) -> list[dict[str, Any]]:
    found = []
    for kind, start, end, a, b in row["lines"]:
        said = support[(support.start < end) & (support.end > start)]
        marks = [span for spans in said.unsupported_spans for span in spans]
        is_marked = bool(marks)
        if kind not in FAITHFUL:
            gaps = [row["response"][min(b, d) : max(a, c)] for c, d in marks]
            is_near = not all(map(content_words, gaps))
            is_marked = is_near and not said.verdict.isin(["passage", "both"]).all()
        found.append({"id": row["id"], "kind": kind, "marked": is_marked})
    return found


def share(rows: pd.DataFrame) -> str:
    """With a 95% bootstrap interval over questions."""
    sums = rows.groupby("id").marked.agg(["sum", "count"]).to_numpy()
    drawn = sums[np.random.RandomState(1).randint(len(sums), size=(2000, len(sums)))].sum(1)
    low, high = np.quantile(drawn[:, 0] / drawn[:, 1], [0.025, 0.975])
    return f"{rows.marked.mean():.1%} [{low:.1%}, {high:.1%}] of {len(rows)}"


@click.command(help=__doc__)
@click.argument("files", nargs=-1, required=True)
@click.option("--out", type=ks.flags.PATH, required=True)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--half", type=int, default=1, help="Choices were made on half 0 of the questions.")
@click.option("--limit", default=50, help="Questions per file.")
def main(files: tuple[str, ...], out: Path, model: str, half: int, limit: int) -> None:
    rows = [row for row in logged(files, half, limit) if row["lines"]]
    out.mkdir(parents=True, exist_ok=True)
    (out / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = [f"--run={out}", f"--model={model}", f"--cases={out / 'log.jsonl'}"]
    options += ["--only=verdicts", "--max-new-tokens=1"]
    script("sources").main(options, standalone_mode=False)
    support = ks.Results(out).table("support")
    table = pd.DataFrame(o for row in rows for o in outcomes(row, support[support.id == row["id"]]))
    is_faithful = table.kind.isin(FAITHFUL)
    for title, some in (
        ("Edits caught", table[~is_faithful]),
        ("Faithful, marked", table[is_faithful]),
    ):
        click.echo(f"\n{title}: {share(some)}")
        for kind, of_kind in some.groupby("kind", sort=False):
            click.echo(f"  {kind:<10} {share(of_kind)}")


if __name__ == "__main__":
    main()
