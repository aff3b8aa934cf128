"""Check every condition's passage over whole data sets, and draw fakes for a reader to judge.

    python benchmarks/passages.py nq.json.gz triviaqa.json.gz hotpotqa.jsonl.gz > fakes.tsv

The checks use a plain regular expression, and not the matching that built the passages. No language
model is loaded, so the internal answer is taken to be empty.
"""

import re
import sys
import unicodedata
from collections import Counter

import click

from knowstream.build.conditions import Candidates, QuestionContexts
from knowstream.build.entities import Entities
from knowstream.build.retrieval import Retriever
from knowstream.build.sources import read_sources
from knowstream.build.subjects import find_subject
from knowstream.cases.case import Unbuildable
from knowstream.hashing import shuffled
from knowstream.model.tokens import Skip
from knowstream.shipped import script


def spaced(text: str) -> str:
    bare = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text)).lower()
    return " {} ".format(" ".join(re.findall(r"[^\W_]+|\S", bare)))


@click.command(help=__doc__)
@click.argument("datasets", nargs=-1, required=True)
@click.option("--limit", type=int, help="Questions per data set.")
@click.option("--draw", default=100, show_default=True, help="Fakes to print.")
@click.option("--seed", default=1, show_default=True)
def main(datasets: tuple[str, ...], limit: int | None, draw: int, seed: int) -> None:
    entities, fakes = Entities(), []
    for source in read_sources(list(datasets), limit=limit, seed=seed):
        rankings = Retriever().rankings(source.questions, None)
        contexts = QuestionContexts(source.pool, rankings, seed, None, entities)
        counts = Counter(questions=len(source.questions))
        for question in source.questions:
            counts["with a subject"] += bool(find_subject(question, rankings[question.id]))
            right = None
            for choose in script("build-passages").CONDITIONS[:-1]:  # not `retrieved`
                condition = choose.__name__
                try:
                    passage, planted, kind = choose(Candidates(contexts, question, ""))
                except (Skip, Unbuildable) as reason:
                    counts[f"no fake: {reason}"] += condition == "fake"
                    continue
                counts[condition] += 1
                if condition == "gold":
                    right = planted
                    continue
                text = spaced(passage)
                counts["LEAKS"] += any(spaced(alias) in text for alias in question.answers)
                if condition == "fake":
                    at = passage.rfind(str(planted))
                    around = passage[max(at - 50, 0) : at + 60]
                    fakes.append((source.name, question.question, right, planted, kind, around))
        counted = ", ".join(f"{name} {n}" for name, n in counts.items() if n or name == "LEAKS")
        print(f"{source.name}: {counted}", file=sys.stderr)
    for fake in shuffled(fakes, seed)[:draw]:
        print(*fake, sep="\t")


if __name__ == "__main__":
    main()
