"""No import takes memory on a GPU, and the models of step 01 take it only on their process's."""

import importlib
import os
import subprocess
import sys
from dataclasses import fields
from types import SimpleNamespace

import pytest
import torch

from helpers import succeed
from knowstream.build import dense
from knowstream.build.entities import Entities
from knowstream.build.recipe import Recipe
from knowstream.build.supply import Supplier
from knowstream.cases.documents import SAMPLE
from knowstream.errors import UserError
from knowstream.model import load

# JAX reserves memory at its first computation, and so every call of the stand-in is recorded.
JAX = """
calls = []

def __getattr__(name):
    if name.startswith("__") or name == "lax":
        raise AttributeError(name)
    return type(name, (), {"__init__": lambda self, *arguments: calls.append(name)})
"""
LAX = "import jax\ntop_k = jax.top_k"
SEARCH = """
from knowstream.build import bm25
from knowstream.cases.records import Passage
passages = [Passage("", "Rome is old."), Passage("", "Oslo is cold.")]
assert bm25.rank(passages, "Oslo") == passages[::-1]
"""


@pytest.fixture
def with_jax(tmp_path):
    """Runs Python code in a process in which a stand-in for JAX is installed."""
    files = {"jax/__init__.py": JAX, "jax/lax.py": LAX, "jaxlib/__init__.py": ""}
    files["jax-0.9.0.dist-info/METADATA"] = "Name: jax\nVersion: 0.9.0\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))

    def run(*lines):
        command = [sys.executable, "-c", "\n".join(["import os, sys", *lines])]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)

    return run


def test_bm25s_alone_starts_jax(with_jax):
    with_jax("import bm25s, jax", "assert jax.calls == ['top_k']")


def test_a_search_does_not_import_jax_and_the_user_still_can(with_jax):
    with_jax(
        SEARCH,
        "assert not [name for name in sys.modules if name.startswith('jax')]",
        "assert not [name for name in os.environ.keys() - "
        f"{set(os.environ)} if 'JAX' in name or 'XLA' in name]",
        "import jax.lax",
        "jax.lax.top_k()",
        "assert jax.calls == ['top_k']",
    )


def test_a_jax_that_the_user_has_imported_is_not_started(with_jax):
    with_jax(
        "import jax.lax",
        SEARCH,
        "assert sys.modules['jax'] is jax and sys.modules['jax.lax'] is jax.lax and not jax.calls",
    )


@pytest.mark.slow
def test_no_module_or_library_starts_jax_or_cuda(with_jax):
    with_jax(
        "import importlib, pkgutil, torch",
        "started = []",
        "torch.cuda._lazy_init = lambda: started.append('cuda')",
        "import knowstream, datasets, faiss, sentence_transformers",
        "from transformers import AutoModelForCausalLM, pipeline",
        "for module in pkgutil.walk_packages(knowstream.__path__, 'knowstream.'):",
        "    if module.name != 'knowstream.__main__':",
        "        importlib.import_module(module.name)",
        "assert datasets.config.JAX_AVAILABLE and 'knowstream.model.load' in sys.modules",
        "assert 'jax' not in sys.modules and not started",
    )


@pytest.mark.parametrize(
    ("gpus", "rank", "asked", "expected"),
    [
        (4, 2, None, "cuda:2"),
        (4, 2, "cuda", "cuda:2"),
        (4, 2, "auto", "cuda:2"),
        (2, 3, None, "cuda:1"),
        (4, 2, "cuda:1", "cuda:1"),
        (4, 2, "cpu", "cpu"),
        (4, None, None, "cuda:0"),
        (0, 2, "auto", None),
    ],
)
def test_the_models_of_01_take_the_gpu_of_their_process(monkeypatch, gpus, rank, asked, expected):
    devices = {}

    def recording(name):
        def constructor(*arguments, device, **options):
            devices[name] = device
            raise ValueError("only its device is wanted")

        return constructor

    names = ("SentenceTransformer", "CrossEncoder")
    library = SimpleNamespace(**{name: recording(name) for name in names})
    monkeypatch.setattr(dense, "library", lambda name: library)
    importlib.import_module("transformers.pipelines")  # its import replaces `transformers`
    monkeypatch.setattr("transformers.pipeline", recording("names"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    if rank is not None:
        for name, value in (("RANK", 4 + rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", 8)):
            monkeypatch.setenv(name, str(value))
    engine = SimpleNamespace(options=SimpleNamespace(device=asked), kept={})
    choices = {"retriever": "dense", "passages": 1, "encoder": ".", "rerank": ".", "ner": "."}
    recipe = SimpleNamespace(**dict.fromkeys(field.name for field in fields(Recipe)) | choices)
    supplier = Supplier(engine, [], recipe, None, None, {})
    retriever = supplier.retriever
    for holder, name in (
        (retriever, "embedder"),
        (retriever, "reranker"),
        (supplier.entities, "pipeline"),
    ):
        with pytest.raises(UserError, match="only its device"):
            getattr(holder, name)
    assert devices == {**dict.fromkeys(names, expected), "names": expected or "cpu"}


def test_the_model_and_the_writer_of_contexts_take_it_too(monkeypatch, model, tmp_path):
    devices, load_model = [], load.load

    def recording(name, revision, device, precision):
        devices.append(device)
        return load_model(name, revision, "cpu", precision)

    monkeypatch.setattr(load, "load", recording)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    for name, value in (("RANK", "0"), ("LOCAL_RANK", "2"), ("WORLD_SIZE", "2")):
        monkeypatch.setenv(name, value)
    start = ("--run", tmp_path, "--model", model, "--dtype", "float32", "--max-new-tokens", 1)
    facts = ("--dataset", SAMPLE / "facts.json", "--limit", 1, "--contexts", "generate")
    succeed("build-passages", *start, *facts, "--writer", model)
    assert devices == ["cuda:2", "cuda:2"]


def test_a_device_that_the_named_entity_model_cannot_use_is_named(monkeypatch):
    importlib.import_module("transformers.pipelines")
    monkeypatch.setattr("transformers.pipeline", lambda *a, device, **k: torch.device(device))
    with pytest.raises(UserError, match="Check --device"):
        Entities(".", device="nowhere").at("Jane Austen wrote it.", (0, 11))
