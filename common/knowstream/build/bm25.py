"""BM25 over titles and texts, with the settings of DPR's baseline (k1 0.9, b 0.4)."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import regex

from knowstream.build.corpus import BATCH, Corpus
from knowstream.cases.passages import Passage
from knowstream.cases.text import SPACELESS, fold, folded
from knowstream.dependencies import import_without_jax
from knowstream.errors import progress

# A run of letters in a script without spaces, with endings or prefixes, or with vowel marks.
OTHER_SCRIPT = regex.compile(
    rf"(?V1)[{SPACELESS}&&\w]+|[[\p{{Hangul}}\u0600-\u06ff\u0900-\u0dff]&&[\p{{L}}\p{{M}}]]+"
)


bm25s = import_without_jax("bm25s")


def terms(texts: Iterable[str]) -> list[list[str]]:
    """bm25s splits at spaces and marks, so the scripts in which that fails are split here."""
    texts = [*texts]
    rest = [fold(OTHER_SCRIPT.sub(" ", text)) for text in texts]
    split = bm25s.tokenize(rest, stopwords="en", return_ids=False, show_progress=False)
    return [usual + other_terms(text) for usual, text in zip(split, texts, strict=True)]


def other_terms(text: str) -> list[str]:
    """The tokens of `text.words`. Where those are characters, each pair of neighbours too, as
    search engines index Chinese."""
    result: list[str] = []
    for run in OTHER_SCRIPT.findall(text):
        result += (tokens := folded(run))
        result += map("".join, pairwise(tokens)) if regex.match(f"(?V1){SPACELESS}", run) else ()
    return result


def build(batches: Iterable[list[Passage]], show_progress: bool = False) -> Any:
    vocabulary = {"": 0}  # the one term of a passage that has only stop words
    ids = [
        array("i", [vocabulary.setdefault(term, len(vocabulary)) for term in words or [""]])
        for batch in batches
        for words in terms(map(str, batch))
    ]
    index = bm25s.BM25(k1=0.9, b=0.4)
    index.index(bm25s.tokenization.Tokenized(ids, vocabulary), show_progress=show_progress)
    return index


def scores(index: Any, question: str) -> np.ndarray:
    return index.get_scores_from_ids(index.get_tokens_ids(terms([question])[0]))


def rank(passages: list[Passage], question: str) -> list[Passage]:
    """The passages, most relevant to the question first. Ties keep their order."""
    return [passages[i] for i in np.argsort(-scores(build([passages]), question), kind="stable")]


def search(corpus: Corpus, questions: list[str], depth: int) -> list[list[int]]:
    """For each question, the best passages that share a term with it."""

    def write(folder: Path) -> None:
        starts = progress(range(0, len(corpus), BATCH), "indexing for BM25", "batch")
        batches = (corpus.passages(start, BATCH) for start in starts)
        build(batches, show_progress=len(corpus) > 100_000).save(folder)

    folder, results = corpus.part("bm25-2", write), []
    try:
        index = bm25s.BM25.load(folder, mmap=True)
    except (OSError, ValueError, EOFError):
        raise corpus.damaged() from None
    for question in progress(questions, "searching", "question"):
        relevance = scores(index, question)
        bar = np.partition(relevance, -depth)[-depth] if len(relevance) > depth else 0
        best = np.flatnonzero((relevance >= bar) & (relevance > 0))
        results.append(best[np.argsort(-relevance[best], kind="stable")][:depth].tolist())
    return results
