"""Loading: other architectures work when they can, and are refused with the reason when not."""

import functools
import re

import pytest
import transformers
from safetensors.torch import load_file, save_file

import tiny
from helpers import cases_of, info_of, invoke, per_case, refused, succeed
from knowstream.model import attention, families
from knowstream.model.load import load
from knowstream.model.traced import Model
from reference import Plain

pytestmark = pytest.mark.usefixtures("no_figures")
SHARED_KEYS = {
    "num_kv_shared_layers": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    **tiny.SOME_WINDOWS,
}
SHARED_KEYS |= {"global_head_dim": 8, "hidden_size_per_layer_input": 0}


@pytest.fixture
def start(tmp_path, own_cases):
    """The arguments that run a tiny model of any type on the own cases."""

    def arguments(model_type, **settings):
        tiny.build(model_type, **settings).save_pretrained(tmp_path / "model")
        tiny.tokenizer("bytes").save_pretrained(tmp_path / "model")
        return "--run", tmp_path / "run", "--model", tmp_path / "model", "--cases", own_cases

    return arguments


@pytest.mark.parametrize("model_type", ["gemma", "olmo", "olmo2", "stablelm", "smollm3", "glm4"])
def test_a_family_that_is_not_listed_works_if_it_is_built_alike(start, tmp_path, model_type):
    succeed("attention-flow", *start(model_type, num_key_value_heads=2, head_dim=8))
    plain = Plain(tmp_path / "model")
    for case, rows in per_case(tmp_path / "run", "attention_flow"):
        flows = plain.flows(case)
        expected = [flows[row.flow, row.layer][0] for row in rows.itertuples()]
        assert list(rows.value) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32}, "fails knowstream's self-check"),
        ("gemma4_text", SHARED_KEYS, "fails knowstream's self-check"),
        ("mamba", {}, "a layer has no softmax attention"),
        ("lfm2", {"num_key_value_heads": 2, "full_attn_idxs": [1]}, "no softmax attention"),
    ],
)
def test_a_model_that_would_be_misread_is_refused(start, tmp_path, model_type, settings, reason):
    assert reason in refused("logit-lens", *start(model_type, **settings))
    assert not (tmp_path / "run/cases.jsonl").exists()


def misjudge(monkeypatch, **attributes):
    """Every model that is loaded from now on gets these wrong attributes."""
    set_up = Model.__init__

    def wrongly(model, *arguments):
        set_up(model, *arguments)
        vars(model).update(attributes)

    monkeypatch.setattr(Model, "__init__", wrongly)


WAYS = pytest.mark.parametrize("way", [(), ("--remote", "--host", "local")])


@WAYS
@pytest.mark.parametrize("windows", [[9] * 4, [None] * 4])
def test_the_self_check_sees_a_window_on_the_wrong_layers(start, monkeypatch, way, windows):
    misjudge(monkeypatch, windows=windows)
    arguments = start("exaone4", num_key_value_heads=2, **tiny.SOME_WINDOWS)
    assert "longer than its attention window" in refused("logit-lens", *arguments, *way)


def test_it_sees_a_wide_window_in_16_bits_too(start):
    arguments = start("llama", sliding_window=100)  # which Llama's code does not apply
    said = refused("logit-lens", *arguments, "--dtype", "bfloat16")
    assert "layer 0 sees 164 tokens, but 100 by its config.json" in said


@WAYS
def test_the_self_check_sees_padding_that_changes_a_response(start, monkeypatch, way):
    """transformers 5.0 went wrong in this way: each new token got a wrong position."""
    llama = transformers.LlamaForCausalLM
    prepare = llama.prepare_inputs_for_generation

    @functools.wraps(prepare)
    def misplaced(model, *arguments, **options):
        inputs = prepare(model, *arguments, **options)
        return {**inputs, "position_ids": inputs["position_ids"] * 0}

    monkeypatch.setattr(llama, "prepare_inputs_for_generation", misplaced)
    assert "does not generate what it generates alone" in refused("saliency", *start("llama"), *way)


def test_a_layout_by_hand_comes_first_and_is_checked(start, monkeypatch):
    monkeypatch.setattr(families, "LAYOUTS", {"mine": families.Layout(mlp_output="mlp.down_proj")})
    parts = load(str(start("llama")[3]), None, None, None).model.components
    assert parts["mlp"][0].path.endswith("mlp.down_proj")
    monkeypatch.setattr(families, "LAYOUTS", {"mine": families.Layout()})
    arguments = start("gemma2", num_key_value_heads=2, head_dim=8)
    assert "attention and MLP do not add up" in refused("logit-lens", *arguments)


def test_a_family_is_not_taken_for_another_that_has_all_of_its_modules():
    # GLM-4 has every module of Phi-3, but normalises what it adds.
    glm = tiny.build("glm4", num_key_value_heads=2, head_dim=8)
    assert families.layout_of(glm).mlp_output == "post_mlp_layernorm"


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_parts_are_those_that_the_reference_names(model_of, family):
    plain = Plain(model_of(family))
    layout = families.inferred_layout(plain.model)
    blocks = plain.model.get_submodule(layout.blocks)
    assert blocks is plain.blocks and plain.model.get_submodule(layout.norm) is plain.norm
    for path, expected in (
        (layout.attention, plain.attentions),
        (layout.activation, plain.activations),
        (layout.attention_output, plain.parts["attention"]),
        (layout.mlp_output, plain.parts["mlp"]),
    ):
        assert [block.get_submodule(path) for block in blocks if path] == expected


def test_with_experts_all_passes_over_what_needs_neurons(start, tmp_path):
    arguments = start("mixtral", num_key_value_heads=2, **tiny.EXPERTS)
    said = succeed("all", *arguments, "--with", "causal-tracing --samples 1 --limit 1")
    assert said.count("passed over: no neurons") == 2 and "mixture of experts" in said
    assert {"knockout", "logit_lens"} <= info_of(tmp_path / "run")["steps"].keys()


def test_missing_weights_are_not_made_up(start, tmp_path):
    arguments, file = start("llama"), tmp_path / "model/model.safetensors"
    save_file({name: w for name, w in load_file(file).items() if name != "lm_head.weight"}, file)
    assert "no weights for lm_head.weight" in refused("logit-lens", *arguments)


def test_device_auto(start, tmp_path):
    succeed("logit-lens", *start("llama"), "--device", "auto", "--dtype", "float32")
    assert info_of(tmp_path / "run")["precision"] == "float32"


def test_a_template_of_ones_own(start, tmp_path):
    file = tmp_path / "template.txt"
    file.write_bytes(b"\xef\xbb\xbfUse {the text}.\r\nText: {passage}\r\nQ: {question}\r\nA: \r\n")
    succeed("attention-flow", *start("llama"), "--template", file)
    cases, question = cases_of(tmp_path / "run"), "Q: Which river flows through Cairo?\nA:"
    gold = cases["nile", "gold"]
    assert cases["nile", "closed_book"]["prompt"] == f"Use {{the text}}.\n{question}"
    assert gold["prompt"] == f"Use {{the text}}.\nText: {gold['passage']}\n{question}"
    assert [gold["prompt"][a:b] for a, b in gold["spans"]["answer_prompt"]] == ["A:"]
    file.unlink()
    succeed("logit-lens", "--run", tmp_path / "run")  # the run remembers it


def test_a_template_with_the_question_first_is_refused(start, tmp_path):
    (tmp_path / "template.txt").write_text("{question}\n{passage}\nA:")
    said = refused("saliency", *start("llama"), "--template", tmp_path / "template.txt")
    assert "{passage} once and after it {question}" in said


def test_chat_needs_a_chat_template(start, tmp_path):
    arguments = start("llama")
    (tmp_path / "model/chat_template.jinja").unlink()
    assert "no chat template" in refused("saliency", *arguments, "--chat")


def test_a_remote_client_holds_no_weights(model):
    weights = list(load(str(model), None, None, None).model.net.parameters())
    assert weights and all(weight.is_meta for weight in weights)


def test_doctor(model, start, tmp_path, monkeypatch):
    output = succeed("doctor", "--model", model, "--device", "cpu")
    assert "passes the self-check in float32; gradients work" in output
    start("granite", logits_scaling=4.0)
    misjudge(monkeypatch, logit_scale=1)
    result = invoke("doctor", "--model", tmp_path / "model")
    assert result.exit_code == 1 and "FAIL model" in result.output


def test_the_self_check_sees_a_cut_that_does_not_arrive(start, monkeypatch):
    monkeypatch.setattr(attention.Kernel, "put_mask", lambda kernel, mask: None)
    assert "an edge that was cut still has attention" in refused("knockout", *start("llama"))


def test_with_heads_on_several_gpus_only_what_looks_inside_attention_is_passed_over(
    model, tmp_path, monkeypatch, comparing
):
    """As under tensor parallelism, a trace sees half of the heads that the model has."""
    start = ["all", "--model", model, "--dataset", "sample", "--limit", 1]
    start += ["--max-new-tokens", 2, "--conditions", "closed_book,gold"]
    start += [
        "--with",
        "causal-tracing --samples 1 --components mlp",
        "--remote",
        "--host",
        "local",
    ]
    misjudge(monkeypatch, heads=8)
    load.cache_clear()
    said = succeed(*start, "--run", tmp_path)
    load.cache_clear()
    assert said.index("tensor parallelism") < said.index("== 02")
    outcomes = dict(re.findall(r"(?m)^([a-z-]+) +(passed over.*|\d+ s)$", said))
    lacking = [step for step, outcome in outcomes.items() if "view of all heads" in outcome]
    assert lacking == ["attention-flow", "saliency"]
    assert outcomes["knockout"].endswith(" s") and (tmp_path / "report.html").exists()
