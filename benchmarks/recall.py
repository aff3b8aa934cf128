"""Recall at 1, 5 and 20 of each retriever: the share of questions with an answer in the text.

python benchmarks/recall.py nq-open-oracle.jsonl.gz psgs_sample.tsv.gz --limit 200
"""

import time

import click
import pandas as pd

from knowstream.build.corpus import Corpus
from knowstream.build.retrieval import Retriever
from knowstream.build.sources import read_sources
from knowstream.cases.rows import Columns
from knowstream.cases.text import contains
from knowstream.results import stats

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


@click.command(help=__doc__)
@click.argument("dataset")
@click.argument("corpus")
@click.option("--limit", type=int, default=200, show_default=True)
def main(dataset: str, corpus: str, limit: int) -> None:
    (source,) = read_sources([dataset], limit=limit)
    passages = Corpus(corpus, Columns(), None)
    for rerank in (None, RERANKER):
        for method in ("bm25", "dense"):
            started = time.monotonic()
            ranked = Retriever(method, rerank=rerank).rankings(source.questions, passages)
            hits = pd.DataFrame(
                (q.id, k, any(contains(p.text, q.answers) for p in ranked[q.id][:k]))
                for q in source.questions
                for k in (1, 5, 20)
            ).set_axis(["id", "k", "value"], axis=1)
            hits = hits.assign(value=100 * hits.value, group="", dataset="", condition="gold")
            shown = "  ".join(stats.summarise(hits, ["k"]).apply(stats.interval, axis=1))
            name = method + (" + rerank" if rerank else "")
            click.echo(f"{name:<16}{shown}  n = {len(ranked)}, {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
