"""The Hub is asked only for what its cache lacks. These tests have their own, on loopback."""

import json
import runpy
import shutil
import time
from functools import partial
from types import SimpleNamespace

import huggingface_hub
import pytest
import transformers
from nnsight.modeling.transformers import TransformersModel

import tiny
from helpers import ROOT, assert_same_results, info_of, refused, serving, succeed
from knowstream.build import dense
from knowstream.build.entities import Entities
from knowstream.errors import UserError
from knowstream.model import hosting
from knowstream.model.borrow import borrowed
from knowstream.model.hub import folder_of
from knowstream.model.identity import Snapshot, identify
from knowstream.model.load import load
from knowstream.run.engine import Engine
from knowstream.run.folder import Run
from knowstream.tools.show.command import parsed

pytestmark = pytest.mark.usefixtures("no_figures")
NAME = "someone/tiny"


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    """Its `fault` can be set to "busy" or "dropped". Its cache is empty."""
    hub = SimpleNamespace(requests=[], fault=None, is_mirror=False, root=tmp_path / "hub")
    hub.repo = shutil.copytree(model, hub.root / NAME)

    class Handler(runpy.run_path(str(ROOT / "tests/ndif/hub.py"))["Handler"]):
        def do_GET(self):
            hub.requests.append(self.path)
            if hub.fault == "busy":
                self.reply(429, {})
            elif not hub.fault:
                super().do_GET()

        do_HEAD = do_GET

        def reply(self, status, headers, body=b""):
            super().reply(status, {} if hub.is_mirror and status == 404 else headers, body)

        def log_message(self, *_):
            pass

    def do_not_wait(seconds):
        pytest.fail(f"It waits {seconds} s for the Hub.")

    with serving(partial(Handler, hub.root)) as host:
        template = host + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": host, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", host)
        clock = SimpleNamespace(**vars(time) | {"sleep": do_not_wait})
        monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
        load.cache_clear()
        yield hub
    load.cache_clear()


@pytest.fixture
def lens(own_cases, tmp_path):
    """The arguments of a short run in a new folder."""
    options = "--cases", own_cases, "--max-new-tokens", 1
    return lambda run, name=NAME: ("logit-lens", "--run", tmp_path / run, "--model", name, *options)


def change(repo):
    config = repo / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.1}))


def test_a_model_is_downloaded_once_and_then_needs_no_hub(hub, lens, tmp_path):
    (hub.repo / "pytorch_model.bin").write_text("the same weights again")
    assert f"Downloading {NAME} (0.00 GB)" in succeed(*lens("first"))
    assert not any(path.endswith(".bin") for path in hub.requests)
    hub.requests.clear()
    load.cache_clear()
    assert "Downloading" not in succeed(*lens("second"))
    succeed("attention-flow", "--run", tmp_path / "first")
    assert hub.requests == []


def test_a_mirror_need_not_say_why_it_lacks_a_file(hub):
    hub.is_mirror = True
    folder = folder_of(NAME, weights=True)
    assert (folder / "model.safetensors").exists()
    hub.requests.clear()
    assert folder_of(NAME, weights=True) == folder
    assert hub.requests == []


@pytest.mark.parametrize("fault", ["busy", "dropped"])
def test_what_is_not_cached_and_cannot_be_fetched_is_refused_at_once(hub, lens, fault):
    hub.fault = fault
    assert f"hf download {NAME}" in refused(*lens("run"))
    assert len(hub.requests) == 1
    hub.fault = None
    load(NAME, None, None, None)  # which fetches no weights
    hub.fault = fault
    assert f"hf download {NAME}" in refused(*lens("run"))


def test_a_half_cached_model_is_completed_at_its_own_commit(hub):
    transformers.AutoConfig.from_pretrained(NAME)
    commit = identify(NAME, None).commit
    change(hub.repo)
    hub.requests.clear()
    with pytest.raises(UserError):  # The stand-in keeps no old commit.
        load(NAME, None, "cpu", "float32")
    assert hub.requests and all(commit in path for path in hub.requests)


def test_a_run_keeps_its_commit_when_main_moves_and_a_remote_one_notices(hub, lens, tmp_path):
    succeed(*lens("old"))
    change(hub.repo)
    remote = Engine(parsed({"remote": True}, tmp_path / "old"), Run(tmp_path / "old"))
    assert remote.has_other_model()
    succeed(*lens("new"))
    assert info_of(tmp_path / "old")["commit"] != info_of(tmp_path / "new")["commit"]
    hub.fault = "dropped"
    succeed("logit-lens", "--run", tmp_path / "old", "--overwrite")
    succeed(*lens("local", hub.repo))
    assert_same_results(tmp_path / "new", tmp_path / "local", ["logit_lens"])
    with pytest.raises(AssertionError):
        assert_same_results(tmp_path / "old", tmp_path / "local", ["logit_lens"])


@pytest.mark.parametrize("fault", ["busy", "dropped"])
def test_a_cached_model_can_be_sent_to_a_server_without_the_hub(hub, tmp_path, fault):
    def remote():
        load.cache_clear()
        return Engine(parsed({"remote": True, "model": NAME}, tmp_path), Run(tmp_path))

    first = remote().identity
    assert not any(path.endswith(".safetensors") for path in hub.requests)
    hub.fault = fault
    key = json.loads(remote().loaded.model.net.to_model_key().partition(":")[2])
    assert key == {"repo_id": NAME, "revision": None, "task": "text-generation"}
    assert remote().identity.is_same(first)
    hub.fault = None
    with_weights = folder_of(NAME, weights=True)
    assert first.model_hash == Snapshot(NAME, with_weights).hash() != ""


def test_an_adapter_that_a_server_would_run_otherwise_is_refused(hub, monkeypatch):
    pytest.importorskip("peft")
    packages = {"peft": "0.22.0"}
    monkeypatch.setattr(hosting, "ask", lambda host, path: {"packages": packages})
    tiny.save_adapter(hub.root / "someone/lora", NAME)
    tiny.save_adapter(hub.root / "someone/of-folder", hub.repo)
    hosting.refuse_unhostable("someone/lora", None, "host")
    assert load("someone/lora", None, None, None).model.net.peft == "someone/lora"
    packages["peft"] = "0.17.1"
    for name, revision, reason in (
        ("someone/lora", None, "dropout"),
        ("someone/lora", "main", "--revision"),
        ("someone/of-folder", None, "cannot run the folder"),
    ):
        with pytest.raises(UserError, match=reason):
            hosting.refuse_unhostable(name, revision, "host")


@pytest.fixture
def loads(monkeypatch):
    """The options with which transformers has loaded each model."""
    seen, usual = [], transformers.PreTrainedModel.from_pretrained.__func__

    def from_pretrained(cls, *arguments, **options):
        seen.append(options)
        return usual(cls, *arguments, **options)

    monkeypatch.setattr(
        transformers.PreTrainedModel, "from_pretrained", classmethod(from_pretrained)
    )
    return seen


def test_every_kind_of_model_comes_from_the_cache_and_gets_no_downloaded_kernels(hub, loads):
    pytest.importorskip("sentence_transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(**sizes, intermediate_size=8, id2label={0: "B-PER"})
    config.label2id = {"B-PER": 0}
    transformers.BertForTokenClassification(config).save_pretrained(hub.root / "someone/bert")
    tiny.tokenizer("bytes").save_pretrained(hub.root / "someone/bert")
    for _ in range(2):
        hub.requests.clear()
        load.cache_clear()
        assert Entities("someone/bert").pipeline
        dense.load("SentenceTransformer", "someone/bert", "--encoder", "cpu")
        dense.load("CrossEncoder", "someone/bert", "--rerank", "cpu")
        load(NAME, None, "cpu", "float32")
    assert hub.requests == []
    load(NAME, None, "cpu", "float32", 1)
    tokenizer = tiny.tokenizer("pieces")
    with borrowed(
        TransformersModel(str(hub.repo), task="text-generation", tokenizer=tokenizer), False
    ):
        assert [options.get("use_kernels") for options in loads] == [False] * 10
