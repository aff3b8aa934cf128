"""BM25 over titles and texts, with the settings of DPR's baseline (k1 0.9, b 0.4)."""

from __future__ import annotations

import bm25s
import numpy as np

from knowstream.data.sources import Passage
from knowstream.data.text import fold


def terms(texts: list[str]) -> list[list[str]]:
    folded = [fold(text) for text in texts]
    return bm25s.tokenize(folded, stopwords="en", return_ids=False, show_progress=False)


class Index:
    def __init__(self, passages: list[Passage]) -> None:
        self.passages = passages
        self.bm25 = bm25s.BM25(k1=0.9, b=0.4)
        # A passage of stop words alone gets a term that no question has.
        indexed = [found or ["-"] for found in terms([str(passage) for passage in passages])]
        self.bm25.index(indexed, show_progress=False)

    def scores(self, question: str) -> np.ndarray:
        asked = terms([question])[0]
        return self.bm25.get_scores(asked) if asked else np.zeros(len(self.passages))

    def rank(self, question: str) -> list[Passage]:
        """Every passage, best first. Ties keep their order."""
        return [self.passages[i] for i in np.argsort(-self.scores(question), kind="stable")]

    def search(self, question: str, top_k: int) -> list[Passage]:
        """The best passages that share a term with the question."""
        scores = self.scores(question)
        best = np.argsort(-scores, kind="stable")[:top_k]
        return [self.passages[i] for i in best if scores[i] > 0]
