"""Corpora, their indexes on disk, and the three retrievers against plain versions of them."""

import math
import shutil
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import psutil
import pytest
import torch
import transformers

from helpers import cases_of, succeed, write_rows
from knowstream.build import bm25, dense
from knowstream.build.corpus import Corpus
from knowstream.build.retrieval import Retriever
from knowstream.build.sources import read_sources
from knowstream.cases import inputs
from knowstream.cases.documents import SAMPLE
from knowstream.cases.passages import Passage
from knowstream.cases.records import Question
from knowstream.cases.rows import Columns
from knowstream.errors import UserError
from knowstream.flags import ENCODER

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTIONS = read_sources(["sample"], limit=12)[0].questions


@pytest.fixture
def open_corpus(tmp_path):
    return lambda given, names=None: Corpus(given, Columns(names), tmp_path / "indexes")


@pytest.fixture
def corpus(open_corpus):
    return open_corpus(SAMPLE / "passages.jsonl")


def whole(corpus):
    return corpus.passages(0, len(corpus))


def mapped_files():
    return {Path(entry.path).name for entry in psutil.Process().memory_maps()}


def test_bm25_ranks_as_the_formula_does(corpus):
    counts = [Counter(terms) for terms in bm25.terms(map(str, whole(corpus)))]
    mean = np.mean([count.total() for count in counts])
    results = bm25.search(corpus, [question.question for question in QUESTIONS], 5)
    for question, best in zip(QUESTIONS, results, strict=True):
        scores = np.zeros(len(counts))
        for term in bm25.terms([question.question])[0]:
            having = sum(term in count for count in counts)
            idf = math.log(1 + (len(counts) - having + 0.5) / (having + 0.5))
            scores += [
                idf * c[term] / (c[term] + 0.9 * (0.6 + 0.4 * c.total() / mean)) for c in counts
            ]
        assert scores[best] == pytest.approx(np.sort(scores[scores > 0])[::-1][:5], abs=1e-4)
    assert bm25.search(corpus, ["the of", "zzzq"], 5) == [[], []]


def test_an_index_is_built_once_and_again_when_the_corpus_changes(
    open_corpus, tmp_path, monkeypatch
):
    builds, build = [], bm25.build
    monkeypatch.setattr(bm25, "build", lambda *a, **k: builds.append(1) or build(*a, **k))
    for text, expected in (("Oslo", 1), ("Oslo", 1), ("Rome", 2)):  # the size stays the same
        corpus = open_corpus(write_rows(tmp_path / "c.jsonl", [{"text": text}, {"text": "Lima"}]))
        assert Retriever().search(corpus, ["Oslo or Rome?"]) == [[Passage("", text)]]
        assert len(builds) == expected
    assert len([*corpus.home.iterdir()]) == 1


def test_the_passages_and_the_index_are_memory_mapped(corpus, monkeypatch):
    seen, scores = [], bm25.scores
    monkeypatch.setattr(bm25, "scores", lambda *a: seen.append(mapped_files()) or scores(*a))
    Retriever().search(corpus, ["Paris"])
    assert {"passages.arrow", "data.csc.index.npy"} <= seen[0]


def test_a_build_that_failed_leaves_no_index(corpus, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(np, "save", lambda *a, **k: 1 / 0)
        Retriever().search(corpus, ["Paris"])
    assert Retriever().search(corpus, ["Paris"])[0][0].title == "Paris"
    next(corpus.home.glob("*/bm25*/data.*")).write_text("broken")
    with pytest.raises(UserError, match="Delete that folder"):
        Retriever().search(corpus, ["Paris"])


def test_a_folder_of_documents(open_corpus, tmp_path, capsys):
    folder, words = tmp_path / "notes", [f"w{n}" for n in range(230)]
    (folder / "deep/.git").mkdir(parents=True)
    (folder / "a.md").write_text("---\ntags: x\n---\n\n# Rivers\n\n## " + "\n".join(words))
    (folder / "deep/old_caf\u00e9.TXT").write_bytes("Caf\u00e9 au\r\nlait".encode("cp1252"))
    (folder / "deep/.git/hidden.txt").write_text("No.")
    (folder / "paper.pdf").write_text("No.")
    assert whole(open_corpus(folder)) == [
        *(Passage("Rivers", " ".join(words[at : at + 100])) for at in (0, 100, 200)),
        Passage("old caf\u00e9", "Caf\u00e9 au lait"),
    ]
    assert "paper.pdf" in capsys.readouterr().err
    (folder / "b.txt").write_text("New.")
    assert len(open_corpus(folder)) == 5 and len(open_corpus(folder / "a.md")) == 3


def test_tables_of_passages(open_corpus, tmp_path):
    (tmp_path / "psgs.tsv").write_text('id\ttext\ttitle\n1\t"He said ""a\tb""."\t0\n')
    assert whole(open_corpus(tmp_path / "psgs.tsv")) == [Passage("0", 'He said "a b".')]
    file = write_rows(tmp_path / "c.jsonl", [{"body": "One.", "name": "A"}])
    assert whole(open_corpus(file, "text=body,title=name")) == [Passage("A", "One.")]
    with pytest.raises(UserError, match="No row has a column `nam`"):
        len(open_corpus(file, "text=body,title=nam"))


def test_wikipedia_from_a_local_copy_of_its_shards(open_corpus, tmp_path, monkeypatch):
    for n in range(2):
        shard = pd.DataFrame([{"id": str(n), "text": f"Text {n}.", "title": "T"}])
        shard.to_parquet(tmp_path / f"train-{n}.parquet")
    monkeypatch.setitem(inputs.NAMED["wikipedia"], "data_files", f"{tmp_path}/*.parquet")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    assert whole(open_corpus("wikipedia")) == [Passage("T", "Text 0."), Passage("T", "Text 1.")]


def test_a_files_passages_are_used_unless_a_retriever_is_named(corpus):
    question = Question("1", "Capital of France?", [], passages=[Passage("Mine", "Own.")])
    assert Retriever().rankings([question], corpus)["1"] == question.passages
    assert Retriever("bm25").rankings([question], corpus)["1"][0].title == "Paris"


@torch.no_grad()
@pytest.mark.slow
def test_dense_retrieval_is_e5_with_its_prefixes(corpus, monkeypatch):
    monkeypatch.setattr(dense, "SHARD", 70)
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    model = transformers.AutoModel.from_pretrained(ENCODER)

    def embed(text):
        mean = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        return mean / mean.norm()

    passages = whole(corpus)
    vectors = torch.stack([embed(f"passage: {passage}") for passage in passages])
    retriever = Retriever("dense", top_k=200)
    rankings = retriever.rankings(QUESTIONS, corpus)
    for question in QUESTIONS:
        scores = vectors @ embed(f"query: {question.question}")
        ours = scores[[passages.index(passage) for passage in rankings[question.id]]]
        torch.testing.assert_close(ours, scores.sort(descending=True).values, atol=1e-5, rtol=0)

    shards = {file: file.stat().st_mtime_ns for file in corpus.home.glob("*/*.faiss")}
    min(shards).unlink()  # as if a build had been killed
    assert retriever.rankings(QUESTIONS, corpus) == rankings
    assert [file.stat().st_mtime_ns == made for file, made in sorted(shards.items())] == [
        False,
        True,
        True,
    ]
    assert dense.Encoder(ENCODER, ("", ""), None).identity != retriever.embedder.identity


@torch.no_grad()
@pytest.mark.slow
def test_a_reranker_reorders_the_results_by_its_score(corpus):
    tokenizer = transformers.AutoTokenizer.from_pretrained(RERANKER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)
    first = Retriever(top_k=8).rankings(QUESTIONS, corpus)
    second = Retriever(rerank=RERANKER, rerank_depth=8, top_k=3).rankings(QUESTIONS, corpus)
    for question in QUESTIONS:
        pairs = {
            p: tokenizer(question.question, str(p), return_tensors="pt") for p in first[question.id]
        }
        assert second[question.id] == sorted(pairs, key=lambda p: -model(**pairs[p]).logits)[:3]
    assert any(second[name] != ranking[:3] for name, ranking in first.items())
    with pytest.raises(UserError, match="not a cross-encoder"):
        dense.Reranker(ENCODER, None)


def test_01_with_dense_retrieval_and_reranking(model, tmp_path):
    corpus = tmp_path / "notes"
    corpus.mkdir()
    (corpus / "Kenya.txt").write_text("The government sits in Nairobi.")
    (corpus / "Soup.txt").write_text("Boil the onions.")
    rows = [{"question": "Which city rules that African country?", "answers": ["Nairobi"]}]
    start = ("--dataset", write_rows(tmp_path / "q.jsonl", rows), "--corpus", corpus)
    start += ("--retriever", "dense", "--rerank", RERANKER, "--index", tmp_path / "indexes")
    succeed("build-passages", "--run", tmp_path / "run", "--model", model, *start)
    passages = {case["condition"]: case["passage"] for case in cases_of(tmp_path / "run").values()}
    assert (
        passages["gold"] == "Kenya: The government sits in Nairobi." and "Soup" in passages["hard"]
    )
    shutil.rmtree(tmp_path / "indexes")
    again = succeed("build-passages", "--run", tmp_path / "run", *start)
    assert "measured already" in again and not (tmp_path / "indexes").exists()
