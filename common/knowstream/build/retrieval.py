"""Each question's ranking: its file's passages or a search of the corpus, then a reranker."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from knowstream.build import bm25, dense
from knowstream.build.corpus import Corpus
from knowstream.cases.passages import Passage
from knowstream.cases.records import Question
from knowstream.errors import progress
from knowstream.flags import ENCODER


@dataclass
class Retriever:
    method: str | None = None  # if given, even questions that come with passages are searched
    encoder: str = ENCODER
    prefixes: tuple[str, str] | None = None
    rerank: str | None = None
    rerank_depth: int = 50
    top_k: int = 20
    device: str | None = None

    @cached_property
    def embedder(self) -> dense.Encoder:
        return dense.Encoder(self.encoder, self.prefixes, self.device)

    @cached_property
    def reranker(self) -> dense.Reranker | None:
        return dense.Reranker(self.rerank, self.device) if self.rerank else None

    def search(self, corpus: Corpus, questions: list[str]) -> list[list[Passage]]:
        depth = max(self.top_k, self.rerank_depth if self.rerank else 0)
        search = self.embedder.search if self.method == "dense" else bm25.search
        results = search(corpus, questions, depth)
        return [list(dict.fromkeys(corpus[index] for index in hits)) for hits in results]

    def rankings(
        self, questions: list[Question], corpus: Corpus | None
    ) -> dict[str, list[Passage]]:
        """The passages of each question, by its id, best first."""
        reranker = self.reranker if questions else None  # a wrong name fails before a long build
        searching = [q for q in questions if self.method or not q.passages]
        searched = {}
        if searching and corpus is not None:
            results = self.search(corpus, [question.question for question in searching])
            searched = {q.id: passages for q, passages in zip(searching, results, strict=True)}
        rankings = {}
        for question in progress(questions, "ranking", "question"):
            passages = searched.get(question.id, question.passages)
            if passages and reranker:
                passages = reranker.rank(passages, question.question)
            elif passages and not question.ranked and question.id not in searched:
                passages = bm25.rank(passages, question.question)
            rankings[question.id] = passages[: self.top_k] if question.id in searched else passages
        return rankings
