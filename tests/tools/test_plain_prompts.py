"""`ks.measure` and `model.scale_scores`, against a plain model; and the benchmark made of them."""

import itertools
import json
from unittest import mock

import ortu
import pytest
import torch
from click.testing import CliRunner

import knowstream as ks
import tiny
from helpers import quick_only
from reference import Plain

PROMPTS = ["Redefine: Rome lies in Peru. Rome lies in", "The Nile is long. So is the", "Oslo is"]
HEADS = [(1, 0), (2, 3)]


def plain_logits(plain, prompt, source, heads, factor, cut=None):
    """After the prompt, with the last token's scores on `source` multiplied in these heads."""
    softmax, layers = torch.nn.functional.softmax, itertools.count()

    def changed(scores, *arguments, **options):
        if scores.ndim == 4:
            layer, last = next(layers), scores.shape[2] - 1
            for head in (head for of_layer, head in heads if of_layer == layer):
                if scores[0, head, last, source] > -1e30:
                    scores[0, head, last, source] *= factor
                if cut is not None:
                    scores[0, head, last, cut] = -torch.inf
        return softmax(scores, *arguments, **options)

    with mock.patch.object(torch.nn.functional, "softmax", changed):
        return plain.model(**plain.tokenizer(prompt, return_tensors="pt")).logits[0, -1]


def variants(model, case, index):
    if index == 2:
        raise ks.Skip("too short")
    edges = [2], [len(case.prompt) - 1]
    return [ks.Variant(case, edges=edges, heads=HEADS, windows=[range(1, 3)], answer=[5])]


@pytest.mark.parametrize("remote", [{}, {"remote": True, "host": "local"}], ids=["local", "remote"])
@pytest.mark.parametrize(
    "family", quick_only(["llama-3", "gemma-2"], [*tiny.FAMILIES], ["gpt-2", "gpt-oss"])
)
def test_scaled_scores_equal_a_plain_models(model_of, family, remote):
    def trace(model, batch):
        import nnsight

        with model.trace(batch):
            for layer in batch.layers:
                model.scale_scores(layer, batch.edges, -3)
            logprobs = nnsight.save(model.distributions(batch)[:, 0])
        return logprobs

    *measured, skipped = ks.measure(model_of(family), PROMPTS, variants, trace, **remote)
    plain = Plain(model_of(family))
    assert skipped == []
    for prompt, (variant,) in zip(PROMPTS[:2], measured, strict=True):
        for factor, result in ((1, variant.result), (-3, variant.results[0])):
            expected = plain_logits(plain, prompt, 2, HEADS, factor).log_softmax(0)
            assert result == pytest.approx(expected.tolist(), abs=1e-4)
    assert any(v.result != pytest.approx(v.results[0], abs=1e-3) for (v,) in measured)


def test_scaled_scores_can_be_cut_and_read(model):
    def trace(model, batch):
        import nnsight

        with model.trace(batch):
            weights = nnsight.save([model.index([0] * len(batch.variants)).float()])
            for layer in batch.layers:
                model.scale_scores(layer, batch.edges, 0)
                model.cut(layer, batch.edges.roll(-1, -1))
                edges = batch.on_edges(model.attention(layer))
                weights.append(edges.total(edges.weights).sum(1))
        return model.stack(weights).sum(0)

    ((variant,),) = ks.measure(model, PROMPTS[:1], variants, trace)
    plain, seen = Plain(model), []
    for attention in plain.attentions:
        attention.register_forward_hook(lambda module, inputs, output: seen.append(output[1]))
    plain_logits(plain, PROMPTS[0], 2, HEADS, 0, cut=1)
    expected = sum(float(seen[layer][0, head, -1, 2]) for layer, head in HEADS)
    assert variant.results[0] == pytest.approx(expected, abs=1e-5)


def test_mistakes_are_named(model):
    for prompts, options, cause in (
        ("Oslo is", {}, "list of prompts"),
        (PROMPTS, {"limit": 1}, "no option `limit`"),
        (["Oslo is", "far " * 9000], {}, "Prompt 1 is"),
    ):
        with pytest.raises(ks.UserError, match=cause):
            ks.measure(model, prompts, variants, ortu.trace, **options)


def test_the_benchmark_counts_what_a_plain_model_says(model_of, tmp_path, monkeypatch):
    """Each row's fact is what the plain model says at factor 40, so the factor decides."""
    plain, rows, changed = Plain(model_of("gpt-2")), [], 0
    monkeypatch.setattr(ortu, "HEADS", [(layer, head) for layer in (10, 11) for head in range(4)])
    for fact in tiny.sample_facts():
        prompt = f"Redefine: {fact.prompt} the. {fact.prompt}"
        source = plain.tokenizer.encode(prompt).index(plain.tokenizer.encode(" the")[0])
        before, after = (
            int(plain_logits(plain, prompt, source, ortu.HEADS, f).argmax()) for f in (1, 40)
        )
        if plain.tokenizer.encode(word := plain.tokenizer.decode(after)) == [after]:
            rows.append(
                {"prompt": prompt, "subject": "", "target_true": word, "target_new": " the"}
            )
            changed += before != after
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    arguments = [tmp_path / "rows.json", "--factor", "1,40", "--model", model_of("gpt-2")]
    lines = CliRunner().invoke(ortu.main, map(str, arguments)).stdout.splitlines()
    assert changed and lines[0].startswith(f"fact wins {len(rows) - changed}, copy wins ")
    assert lines[2].startswith(f"fact wins {len(rows)}, copy wins ")
