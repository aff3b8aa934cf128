"""Mistakes that other tools have made.

test_reference.py covers grouped-query attention, odd head sizes and knockouts under sdpa on every
family; test_identities.py covers 16 bits and the lens's last layer.
"""

import pytest
import torch
import transformers

import knowstream as ks
import tiny
from helpers import cases_of, measure, per_case, succeed, table
from knowstream.cases.case import Case
from knowstream.model import edges
from knowstream.model.generate import respond
from knowstream.model.load import load
from knowstream.model.tokens import Tokens
from reference import Plain

pytestmark = pytest.mark.usefixtures("no_figures")


def loaded(folder):
    return load(str(folder), None, "cpu", "float32")


def test_padding_does_not_move_gpt2s_positions(model_of):
    model, plain = loaded(model_of("gpt-2")).model, Plain(model_of("gpt-2"))
    prompts, scores = [[7, 8, 9], [7, *range(20, 50)], [7, 8, *range(60, 70)]], []
    batch = model.read([ids[: len(ids) // 2] for ids in prompts]).then(prompts)
    with model.trace(batch):
        scores.extend(model.score(batch, [[5]] * 3).tolist())
    assert scores == pytest.approx([float(plain.logprob(ids, [5])) for ids in prompts], abs=1e-4)


def test_a_knockout_cuts_where_sdpa_has_no_mask(model):
    traced, plain, ids, masks = loaded(model).model, Plain(model), list(range(10, 20)), []

    def trace(model, batch):
        with model.trace(batch):
            masks.append(model.attention(0).kernel.mask)
        scores = []
        with model.trace(batch):
            for layer in batch.layers:
                model.cut(layer, batch.edges & (layer == 0))
            scores.append(model.score(batch))
        return scores[0]

    # Position 0 puts the whole prompt into the pass, and then causality will do for a mask.
    variant = ks.Variant(Tokens(("a", "", ""), ids), edges=([2, 3], [9]), positions=[0], answer=[5])
    measure(traced, [variant], trace)
    mask = plain.edges([2, 3], [9], 10)
    with plain.attention(lambda layer, x: x.masked_fill(mask & (layer == 0), -torch.inf)):
        expected = float(plain.logprob(ids, [5]))
    assert masks == [None] and variant.result == pytest.approx(expected, abs=1e-4)
    assert abs(expected - float(plain.logprob(ids, [5]))) > 1e-2


@pytest.mark.parametrize("component", ["residual", "attention"], ids=["tensor", "tuple"])
def test_an_output_holds_every_row_of_the_batch(model, component):
    traced, seen = loaded(model).model, []
    with traced.trace(traced.read([[], []]).then([[3, 4, 5], [6, 7, 8]])):
        seen.append(isinstance(traced.components[component][1].output, tuple))
        seen.append(traced.output(component, 1).shape)
    assert seen == [component == "attention", (2, 3, 32)]


def test_long_prompts_are_taken_a_few_rows_at_a_time(model, own_cases, tmp_path, monkeypatch):
    monkeypatch.setattr(edges, "CHUNK", 7)
    plain = Plain(model)
    for step in ("attention-flow", "saliency"):
        succeed(step, "--run", tmp_path, "--model", model, "--cases", own_cases)
    for name, reference in (("attention_flow", plain.flows), ("saliency", None)):
        for case, rows in per_case(tmp_path, name):
            totals = reference(case) if reference else plain.saliency(case, False)
            expected = [totals[row.flow, row.layer][0] for row in rows.itertuples()]
            assert list(rows.value) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("chat", [(), ("--chat",)], ids=["plain", "chat"])
def test_a_prompt_has_one_bos_token(model, own_cases, tmp_path, chat):
    succeed("attention-flow", "--run", tmp_path, "--model", model, "--cases", own_cases, *chat)
    plain = Plain(model)
    for row in cases_of(tmp_path).values():
        assert ("<turn>assistant" in row["prompt"]) == (bool(chat) and row["kind"] == "question")
        ids = loaded(model).encoder.encode(Case(**row)).prompt
        assert ids[0] == 1 and ids.count(1) == 1
        assert row["response"] == plain.respond(row, 16)
    for case, rows in per_case(tmp_path, "attention_flow"):
        expected = [plain.flows(case)[row.flow, row.layer][0] for row in rows.itertuples()]
        assert list(rows.value) == pytest.approx(expected, abs=1e-4)


def test_saliency_computes_no_gradient_of_a_weight(model, own_cases, tmp_path):
    succeed("saliency", "--run", tmp_path, "--model", model, "--cases", own_cases)
    assert table(tmp_path, "saliency").value.max() > 0
    weights = list(load(str(model), None, None, "float32").model.net.parameters())
    assert weights and not any(w.requires_grad or w.grad is not None for w in weights)


def test_generation_ends_when_every_row_has(model, monkeypatch):
    traced = loaded(model).model
    case, layers = Tokens(("a", "gold", ""), [1, 20, 21]), []
    ((*_, third),) = [row["tokens"] for row in respond(traced, [case], [], 3)]
    monkeypatch.setattr(traced, "line_ends", [*traced.line_ends, third])
    (result,) = ks.Prompts(traced, [ks.Variant(case)], 50).respond(layers.append)
    line, steps = result["response"], layers.count(0) - 1  # one pass reads the prompt
    assert line[-1] == third and steps == len(line) <= 3


def test_a_checkpoints_own_sampling_settings_are_ignored(tmp_path, own_cases):
    folder = tiny.save(tmp_path / "model", "qwen-3")
    settings = {"do_sample": True, "temperature": 5.0, "top_k": 50, "repetition_penalty": 3.0}
    transformers.GenerationConfig(**settings, eos_token_id=[0, 2]).save_pretrained(folder)
    succeed("logit-lens", "--run", tmp_path / "run", "--model", folder, "--cases", own_cases)
    plain = Plain(folder)
    for case in cases_of(tmp_path / "run").values():
        assert case["response"] == plain.respond(case, 16)
