"""Checkpoints that are more than plain weights: adapters and quantised models."""

import functools
import json
import shutil

import pytest
import torch
import transformers
from nnsight.modeling.transformers import TransformersModel

import tiny
from helpers import assert_same_results, info_of, per_case, refused, succeed
from knowstream.errors import UserError
from knowstream.model import checkpoint, load
from knowstream.model.borrow import borrowed
from reference import Plain

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def adapter(model, tmp_path):
    """A LoRA adapter on a copy of the tiny model. Beside it, the two merged."""
    peft = pytest.importorskip("peft")
    base = transformers.AutoModelForCausalLM.from_pretrained(
        shutil.copytree(model, tmp_path / "base")
    )
    settings = {"target_modules": "all-linear", "init_lora_weights": False, "lora_dropout": 0.5}
    torch.manual_seed(1)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, **settings))
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    tiny.tokenizer("pieces").save_pretrained(tmp_path / "merged")
    return tmp_path / "adapter"


def test_an_adapter_gives_what_its_merged_model_gives(adapter, own_cases, tmp_path):
    for name in ("adapter", "merged", "base"):
        for step in ("attention-flow", "saliency", "logit-lens"):
            start = "--run", tmp_path / f"of_{name}", "--model", tmp_path / name
            succeed(step, *start, "--cases", own_cases, "--max-new-tokens", 3)
    tables = ["attention_flow", "attention_contribution", "saliency", "logit_lens"]
    assert_same_results(tmp_path / "of_adapter", tmp_path / "of_merged", tables)
    with pytest.raises(AssertionError):
        assert_same_results(tmp_path / "of_adapter", tmp_path / "of_base", tables)
    assert "passes the self-check" in succeed("doctor", "--model", adapter)

    tiny.save(tmp_path / "base", "llama-2", intermediate_size=48, rms_norm_eps=1e-3, mlp_bias=False)
    load.load.cache_clear()
    assert "has changed since" in refused("knockout", "--run", tmp_path / "of_adapter")


def test_an_adapter_that_cannot_run_gets_its_reason(adapter, own_cases, tmp_path, monkeypatch):
    start = "logit-lens", "--run", tmp_path / "run", "--model", adapter, "--cases", own_cases
    assert "cannot run the folder" in refused(*start, "--remote")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "find_spec", lambda name: None)
        assert "pip install peft" in refused(*start)
    settings = (file := adapter / "adapter_config.json").read_text()
    file.write_text(json.dumps(json.loads(settings) | {"alora_invocation_tokens": [5]}))
    assert "acts only from certain tokens on" in refused(*start)
    file.write_text(settings)
    tiny.save(tmp_path / "base", "llama-2", hidden_size=16)
    assert "Cannot add the adapter" in refused(*start)
    shutil.rmtree(tmp_path / "base")
    assert f"no model folder {tmp_path / 'base'}" in refused(*start)


def test_a_4_bit_checkpoint_gives_what_its_unpacked_weights_give(own_cases, tmp_path):
    pytest.importorskip("bitsandbytes")
    whole = tiny.save(
        tmp_path / "whole", "qwen-3", hidden_size=64, intermediate_size=64, head_dim=16
    )
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype="float16")
    packed = transformers.AutoModelForCausalLM.from_pretrained(
        whole, quantization_config=settings, device_map="cpu"
    )
    packed.save_pretrained(tmp_path / "packed")
    tiny.tokenizer("bytes").save_pretrained(tmp_path / "packed")
    plain = Plain(whole)
    plain.model.load_state_dict(packed.dequantize(torch.float32).state_dict())
    start = "--run", tmp_path / "run", "--model", tmp_path / "packed", "--cases", own_cases
    saliency = functools.partial(plain.saliency, summed_first=False)
    for name, reference in (("attention_flow", plain.flows), ("saliency", saliency)):
        succeed(name.replace("_", "-"), *start)
        for case, rows in per_case(tmp_path / "run", name):
            flows = reference(case)
            expected = [flows[row.flow, row.layer][0] for row in rows.itertuples()]
            assert list(rows.value) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("bits", "reason"), [(8, "depend on the other prompts"), (4, "pip install bitsandbytes")]
)
def test_a_quantised_checkpoint_that_cannot_run_gets_its_reason(
    model, own_cases, tmp_path, monkeypatch, bits, reason
):
    file = shutil.copytree(model, tmp_path / "model") / "config.json"
    settings = {"quant_method": "bitsandbytes", f"load_in_{bits}bit": True}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": settings}))
    monkeypatch.setattr(checkpoint, "find_spec", lambda name: None)
    assert reason in refused(
        "saliency", "--run", tmp_path, "--model", file.parent, "--cases", own_cases
    )


def test_a_notebooks_model_in_8_bits_is_refused_too(model):
    net = TransformersModel(str(model), task="text-generation", dispatch=True)
    net._module.is_loaded_in_8bit = True  # as transformers marks it
    with pytest.raises(UserError, match="in 8 bits"), borrowed(net, False):
        pass


def test_damaged_generation_settings_are_not_passed_over(model, own_cases, tmp_path):
    (shutil.copytree(model, tmp_path / "model") / "generation_config.json").write_text("{")
    said = refused(
        "saliency", "--run", tmp_path, "--model", tmp_path / "model", "--cases", own_cases
    )
    assert "generation_config.json is damaged" in said


def test_mps_is_used_where_there_is_one_in_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (load.default_device(), load.usual_precision(None)) == ("mps", "float32")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert (load.default_device(), load.usual_precision(None)) == ("cuda", "float16")


@pytest.mark.parametrize(("scale", "expected"), [(1, "float16"), (1e5, "bfloat16")])
def test_a_gpu_takes_float16_unless_the_states_are_too_large(
    own_cases, tmp_path, monkeypatch, scale, expected
):
    monkeypatch.setattr(load, "usual_precision", lambda device: "float16")
    model = tiny.build("llama")
    model.model.layers[1].mlp.down_proj.weight.data *= scale
    model.save_pretrained(tmp_path / "model")
    tiny.tokenizer("bytes").save_pretrained(tmp_path / "model")
    start = ("--run", tmp_path / "run", "--model", tmp_path / "model", "--cases", own_cases)
    said = succeed("logit-lens", *start, "--max-new-tokens", 1)
    assert info_of(tmp_path / "run")["precision"] == expected
    assert ("may overflow in float16" in said) == (expected == "bfloat16")
