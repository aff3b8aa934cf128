"""What has to hold for any model, whatever the reference says."""

import numpy as np
import pytest
import torch

import knowstream as ks
import tiny
from helpers import cases_of, measure, per_case, succeed, table, write_rows
from knowstream.model.load import load
from knowstream.model.tokens import Tokens
from knowstream.shipped import script
from reference import Plain

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture(params=["llama-2", "gpt-2", "gemma-2"])
def model(request, model_of):
    return model_of(request.param)


@pytest.fixture
def alone(model, own_cases, tmp_path):
    """Runs a script on the own cases, with no step 01, and returns the run folder."""

    def run(*arguments):
        cases = ("--cases", own_cases, "--max-new-tokens", 4)
        succeed(*arguments, "--run", tmp_path, "--model", model, *cases)
        return tmp_path

    return run


def tokens(length, **spans):
    case = Tokens((str(length), "gold", ""), list(range(10, 10 + length)))
    case.spans, case.answers = spans, {"target": [40, 41, 42]}
    return case


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_an_empty_knockout_changes_nothing(model, precision):
    traced = load(str(model), None, "cpu", precision).model
    cases = [tokens(n, key=[2, 3], query=[n - 3, n - 2]) for n in (9, 14)]
    variants = [
        ks.Variant(
            case,
            edges=(case.span(source), case.span(destination)),
            answer=case.answer(),
            windows=[range(traced.layers)],
        )
        for source, destination in (("query", "key"), ("key", "query"))  # nothing flows backwards
        for case in cases
    ]
    measure(traced, variants, script("knockout").trace)
    assert [v.results == [v.result] for v in variants] == [True, True, False, False]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_zero_noise_changes_nothing(alone, precision):
    options = ("--noise-std", 0, "--samples", 2, "--dtype", precision, "--kind", "fact")
    rows = table(alone("causal-tracing", *options), "causal_tracing")
    assert set(rows.precision) == {precision} and (rows.p_clean > 0).all()
    assert (rows.p_corrupt == rows.p_clean).all() and (rows.p_restored == rows.p_clean).all()


def test_restoring_the_last_span_at_the_last_layer_gives_the_clean_probability(alone, model):
    run = alone("causal-tracing", "--roles", "last", "--components", "residual", "--samples", 3)
    plain = Plain(model)
    assert max(len(plain.answer(c, c["target"])) for c, _ in per_case(run, "causal_tracing")) > 1
    rows = table(run, "causal_tracing").query(f"layer == {plain.layers[-1]}")
    assert np.abs(np.log(rows.p_corrupt / rows.p_clean)).min() > 1e-3
    np.testing.assert_allclose(rows.p_restored, rows.p_clean, rtol=1e-5)


def test_the_subject_can_be_corrupted_in_the_context_too(alone, model):
    options = ("--corrupt-context", "--noise-std", 1, "--samples", 2, "--conditions", "gold")
    run, plain = alone("causal-tracing", "--roles", "last_subject", *options), Plain(model)
    for case, rows in per_case(run, "causal_tracing"):
        assert plain.span(case, "context_subject")
        for row in rows[rows.layer < 3].itertuples():
            restore = row.component, row.layer, row.position
            expected = plain.traced(case, 1, 2, restore, ("subject", "context_subject"))
            assert np.log(row.p_restored) == pytest.approx(np.log(expected), abs=1e-4)


def test_contributions_add_up_to_the_attention_output(model, monkeypatch):
    traced, plain = load(str(model), None, "cpu", "float32").model, Plain(model)
    case, vectors = tokens(20, query=[*range(20)]), []

    def project(layer, gathered, project=traced.project):
        vectors.append(project(layer, gathered))
        return vectors[-1]

    monkeypatch.setattr(traced, "project", project)
    flow = script("attention-flow")
    experiment = ks.Experiment("attention_contribution", [], source="other_query")
    (variant,) = measure(traced, flow.variants(traced, case, experiment), flow.trace, additive=True)
    assert variant.result == pytest.approx([float(v.norm(dim=-1).sum()) for v in vectors])
    totals = [of_layer.sum(0) for of_layer in vectors]
    outputs = plain.outputs(plain.attentions, case.prompt)
    for total, attention, output in zip(totals, plain.attentions, outputs, strict=True):
        bias = getattr(attention, "o_proj", getattr(attention, "c_proj", None)).bias
        torch.testing.assert_close(
            total + (0 if bias is None else bias), output[-1], atol=1e-4, rtol=0
        )


def test_the_last_layer_of_the_lens_is_the_models_own_logits(alone, model):
    plain = Plain(model)
    for case, rows in per_case(alone("logit-lens"), "logit_lens"):
        last = rows[(rows.layer == plain.layers[-1]) & (rows.component == "residual")]
        assert len(last) >= 2
        for row in last.itertuples():
            texts = (case.get(f"{row.target}_{part}") for part in ("key", "answer"))
            answer = plain.answer(case, next(filter(None, texts), case["planted"]))
            logits = plain.model(torch.tensor([plain.prompt(case) + answer[: row.offset]])).logits
            assert row.logit == pytest.approx(float(logits[0, -1, answer[row.offset]]), abs=1e-4)


def test_saliency_matches_a_finite_difference(model):
    """With one key token and one query token, `kq` is a single edge in each head."""
    traced, plain = load(str(model), None, "cpu", "float32").model, Plain(model)
    case = tokens(12, context=[1, 2, 3, 4], key=[3], query=[8])
    saliency = script("saliency")
    experiment = ks.Experiment("saliency", [], method="gradient", flow="kq")
    variants = saliency.variants(traced, case, experiment)
    measure(traced, variants, saliency.trace_saliency, additive=True, gradients=True)
    rows = saliency.rows(case, experiment, variants)
    plain.model.double()

    def loss(at, head, factor):
        def after(layer, weights):
            weights[0, head, 8, 3] *= factor if layer == at else 1
            return weights

        with plain.attention(after=after):
            return -float(plain.logprob(case.prompt, case.answers["target"])) / 3

    assert max(row["value"] for row in rows) > 1e-3
    for row in rows:
        slopes = [
            (loss(row["layer"], h, 1.05) - loss(row["layer"], h, 0.95)) / 0.1 for h in range(4)
        ]
        assert row["value"] == pytest.approx(sum(map(abs, slopes)), rel=0.01, abs=3e-5)


def test_a_planted_neuron_is_found_and_silenced(tmp_path):
    """Neuron 5 of layer 0 fires on one word of the passages, and on no other token."""
    tokenizer = tiny.tokenizer("bytes")
    planted = tiny.build("llama", num_hidden_layers=1, mlp_bias=True)
    (word,), (shout,) = tokenizer([" river", " city"])["input_ids"]
    block, embeddings = planted.model.layers[0], planted.model.embed_tokens.weight
    with torch.no_grad():
        embeddings[:, 0], embeddings[word, 0] = -1, 1
        block.mlp.gate_proj.bias += 0.5  # so that the others fire under both conditions
        block.mlp.gate_proj.bias[5] = block.self_attn.o_proj.weight[0] = 0
        block.post_attention_layernorm.weight[0] = 1
        block.mlp.gate_proj.weight[5] = block.mlp.up_proj.weight[5] = 5 * torch.eye(32)[0]
        block.mlp.down_proj.weight[:, 5] = planted.lm_head.weight[shout] = 3 * torch.eye(32)[1]
        planted.lm_head.weight[shout] *= 3
    planted.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    passage = "A" + " river" * 8
    asked = [
        {"question": f"Is {n} wet?", "passage": passage, "answers": ["river"]} for n in range(8)
    ]
    # Where the last token sets the neuron off, the model answers "city".
    tested = [{"id": "x", "question": "Name the river", "passage": passage, "answers": ["river"]}]
    (tmp_path / "bare.txt").write_text("{passage}\n{question}")
    options = ("--model", tmp_path / "model", "--template", tmp_path / "bare.txt")
    options += ("--max-new-tokens", 1)

    finding = ("--run", tmp_path / "a", "--cases", write_rows(tmp_path / "a.jsonl", asked))
    succeed("kape", *finding, *options, "--find-share", 1, "--lowest", 1 / 48)
    chosen = table(tmp_path / "a", "kape").query("kind != ''")
    assert chosen[["layer", "neuron", "kind", "p_ik"]].values.tolist() == [[0, 5, "ek", 0]]

    testing = ("--run", tmp_path / "b", "--cases", write_rows(tmp_path / "b.jsonl", tested))
    output = succeed("deactivate", *testing, *options, "--neurons", tmp_path / "a/kape.parquet")
    said = table(tmp_path / "b", "deactivate").query("condition == 'gold'").set_index("setting")
    assert cases_of(tmp_path / "b")["x", "gold"]["response"] == "city"
    assert said.response["normal"] == said.response["random_ek"] == "city" != said.response["no_ek"]
    assert "no_ik" not in said.index and "has no `ik` neuron" in output
