"""Dense retrieval by exact search with FAISS, and reranking. Both need the `dense` extra."""

from __future__ import annotations

import importlib
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from knowstream.build.corpus import Corpus
from knowstream.cases.passages import Passage
from knowstream.errors import UserError, gist, progress
from knowstream.hashing import digest
from knowstream.model import hub

SHARD = 20_000  # passages per index file: what a build holds in memory, and loses if it is killed
STEP = 500  # passages between two moves of the progress bar
# These models need prefixes that their repositories do not declare.
E5 = re.compile(r"\be5-(small|base|large)(?!.*instruct)", re.IGNORECASE)


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UserError(
            f"Dense retrieval and reranking need {name}. In knowstream's folder, run "
            "`pip install '.[dense]'`."
        ) from None


def load(kind: str, name: str, flag: str, device: str | None) -> Any:
    constructor = getattr(library("sentence_transformers"), kind)
    needed = hub.MODULES if kind == "SentenceTransformer" else ""
    device = None if device == "auto" else device
    try:
        folder = hub.folder_of(name, weights=True, needed=needed)
        return constructor(str(folder), device=device, model_kwargs={**hub.NO_KERNELS})
    except Exception as error:  # the Hub, the files and the device each raise other types
        cause = gist(error.__cause__ or error)
        raise UserError(f"Cannot load {name} ({cause}). Check {flag} and the network.") from None


class Encoder:
    def __init__(self, name: str, prefixes: tuple[str, str] | None, device: str | None) -> None:
        """`prefixes` go before a question and a passage, in place of the model's own prompts."""
        self.faiss = library("faiss")
        self.model = load("SentenceTransformer", name, "--encoder", device)
        self.prefixes = prefixes or (("query: ", "passage: ") if E5.search(name) else (None, None))
        samples = [w.detach().flatten()[:64].tolist() for w in self.model.parameters()]
        self.identity = digest(samples, self.prefixes, SHARD)[:8]

    def embed(self, texts: list[str], questions: bool) -> np.ndarray:
        encode = self.model.encode_query if questions else self.model.encode_document
        unit = self.model.similarity_fn_name != "dot"
        prefix = self.prefixes[not questions]
        vectors = encode(texts, prompt=prefix, normalize_embeddings=unit, show_progress_bar=False)
        return np.asarray(vectors, dtype=np.float32)

    def search(self, corpus: Corpus, questions: list[str], depth: int) -> list[list[int]]:
        asked = self.embed(questions, questions=True)
        best = self.faiss.ResultHeap(len(questions), depth, keep_max=True)
        with progress(None, "embedding the corpus", "passage", len(corpus)) as bar:

            def write(start: int, file: Path) -> None:
                index = self.faiss.IndexFlatIP(asked.shape[1])
                for at in range(start, min(start + SHARD, len(corpus)), STEP):
                    passages = corpus.passages(at, min(STEP, start + SHARD - at))
                    index.add(self.embed([*map(str, passages)], questions=False))
                    bar.update(len(passages))
                self.faiss.write_index(index, str(file))

            for start in range(0, len(corpus), SHARD):
                file = corpus.part(f"dense-{self.identity}-{start}.faiss", partial(write, start))
                try:
                    index = self.faiss.read_index(str(file), self.faiss.IO_FLAG_MMAP_IFC)
                except RuntimeError:
                    raise corpus.damaged() from None
                similarity, hits = index.search(asked, depth)
                best.add_result(similarity, np.where(hits < 0, -1, hits + start))
        best.finalize()
        return [[index for index in row if index >= 0] for row in best.I.tolist()]


class Reranker:
    def __init__(self, name: str, device: str | None) -> None:
        self.model = load("CrossEncoder", name, "--rerank", device)
        trained = "".join(self.model.config.architectures or [])
        if self.model.num_labels != 1 or not re.search("SequenceClassification|CausalLM", trained):
            raise UserError(
                f"{name} is not a cross-encoder with one score. Give --rerank one, such as "
                "cross-encoder/ms-marco-MiniLM-L6-v2."
            )

    def rank(self, passages: list[Passage], question: str) -> list[Passage]:
        pairs = [(question, str(passage)) for passage in passages]
        # The raw scores: a sigmoid would round the best ones to a tie.
        scores = self.model.predict(
            pairs, batch_size=8, activation_fn=library("torch").nn.Identity()
        )
        return [passages[i] for i in np.argsort(-np.asarray(scores), kind="stable")]
