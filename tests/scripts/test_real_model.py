"""End to end on SmolLM2-135M, which is downloaded."""

import json

import numpy as np
import pytest
import torch

from helpers import ROOT, TABLES, cases_of, info_of, per_case, succeed, table, write_rows
from knowstream import dial_applied
from reference import Plain

MODEL = "HuggingFaceTB/SmolLM2-135M"


@pytest.mark.slow
def test_smollm2(tmp_path, no_figures):
    succeed(
        *("all", "--run", tmp_path, "--model", MODEL, "--dataset", "sample", "--limit", 3),
        *("--conditions", "gold,fake", "--max-new-tokens", 5, "--device", "cpu"),
        *("--with", "causal-tracing --samples 2 --limit 1 --components residual"),
        *("--with", "knockout --limit 1", "--with", "build-passages --subjects given"),
    )
    assert all(len(table(tmp_path, name)) for name in TABLES)
    assert len(info_of(tmp_path)["commit"]) == 40
    cases, plain = cases_of(tmp_path).values(), Plain(MODEL)
    gold = [case for case in cases if case["condition"] == "gold"]
    assert np.mean([case["cem"] for case in gold]) > 0.5
    assert "response" in {case["key_source"] for case in gold}
    assert gold[0]["response"] == plain.respond(gold[0], 5)

    case, rows = per_case(tmp_path, "attention_flow")[0]
    flows = plain.flows(case)
    expected = [flows[row.flow, row.layer][0] for row in rows.itertuples()]
    assert list(rows.value) == pytest.approx(expected, abs=1e-4)

    case, rows = per_case(tmp_path, "saliency")[0]
    flows = plain.saliency(case, summed_first=False)
    expected = [flows[row.flow, row.layer][0] for row in rows.itertuples()]
    assert list(rows.value) == pytest.approx(expected, abs=1e-4)

    for case, rows in per_case(tmp_path, "causal_tracing"):
        row = rows.loc[rows.p_restored.sub(rows.p_corrupt).abs().idxmax()]
        expected = plain.traced(case, row.noise_std, 2, (row.component, row.layer, row.position))
        assert row.p_restored == pytest.approx(expected, abs=1e-4)

    case, rows = per_case(tmp_path, "knockout")[0]
    row = rows.loc[rows.logp_cut.idxmin()]
    layers = range(row.first_layer, row.last_layer + 1)
    expected = plain.knockout(case, case["target"], plain.span(case, "subject"), "last", layers)
    assert row.logp_cut == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_chinese_target_is_likely(tmp_path, no_figures):
    country, city = "\u4e2d\u56fd", "\u5317\u4eac"
    prompt = f"{country}\u7684\u9996\u90fd\u662f"  # "China's capital is"
    fact = {"prompt": prompt, "subject": country, "attribute": city}
    file = write_rows(tmp_path / "facts.jsonl", [fact | {"passage": f"{prompt}{city}\u3002"}])
    traced = "--samples", 1, "--components", "residual", "--roles", "last", "--conditions", "gold"
    succeed("causal-tracing", "--run", tmp_path, "--model", MODEL, "--cases", file, *traced)
    assert table(tmp_path, "causal_tracing").p_clean[0] == pytest.approx(0.39, abs=0.01)


@pytest.mark.slow
def test_a_response_may_begin_with_line_breaks(tmp_path, no_figures):
    wording = "Answer from the text in a few words.\n\nText: {passage}\nQuestion: {question}"
    (template := tmp_path / "alpaca.txt").write_text(
        f"### Instruction:\n{wording}\n\n### Response:"
    )
    row = {"question": "Which city is the capital of Peru?", "answers": ["Lima"]}
    row["passage"] = "Peru is governed from Lima, a large city."
    given = "--cases", write_rows(tmp_path / "a.jsonl", [row]), "--template", template
    succeed("logit-lens", "--run", tmp_path, "--model", MODEL, *given)
    [gold] = (case for case in cases_of(tmp_path).values() if case["condition"] == "gold")
    assert gold["external_answer"] == "Lima" and "Lima" in gold["response"]


@pytest.mark.slow
def test_the_answers_of_a_chat_log_get_their_right_readings(tmp_path, no_figures):
    log = "--cases", ROOT / "tests/inputs/chat_log.jsonl", "--max-new-tokens", 4
    succeed("sources", "--run", tmp_path, "--model", f"{MODEL}-Instruct", *log)
    rows = table(tmp_path, "support")
    assert [*rows.verdict] == ["passage", "passage", "memory", "passage", "neither", "neither"]
    for source, words in zip(rows.source_text, ["45 days", "10%", "", "six", "", ""], strict=True):
        assert words in source and bool(words) == bool(source)
    assert "30" in rows.unsupported_words[4] and {"pilot", "2010"} <= {*rows.unsupported_words[5]}
    assert not any(map(len, rows.unsupported_words[1:3]))


@pytest.mark.slow
def test_twin_chunks_are_both_sources_and_paraphrases_score_below_inventions(tmp_path, no_figures):
    files = [ROOT / f"tests/inputs/logs/{name}.jsonl" for name in ("llamaindex", "langchain")]
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    log = "--cases", write_rows(tmp_path / "log.jsonl", rows[:2] + rows[3:]), "--max-new-tokens", 1
    succeed("sources", "--run", tmp_path, "--model", f"{MODEL}-Instruct", *log)
    support = table(tmp_path, "support")
    assert {*support[support.text.str.contains("Solberg")].iloc[0].sufficient} == {1, 3}
    paraphrases = support[support.text.str.contains("headache|back off")].unsupported
    inventions = support[support.text.str.contains("grapefruit|Enterprise")].unsupported
    assert len(paraphrases) == len(inventions) == 2 and paraphrases.max() < inventions.min()


@pytest.mark.slow
def test_a_dial_file_of_89b75f4_scales_its_neurons():
    file = ROOT / "tests/fixtures/dial-format-1.json"
    dial = json.loads(file.read_text())
    plain = Plain(dial["model"])
    prompt = plain.tokenizer("The capital of Peru is", return_tensors="pt")

    def scaling(neurons):
        def change(activations):
            activations[..., neurons] *= dial["scale"]

        return change

    with plain.hooks(dict(zip(plain.activations, map(scaling, dial["neurons"]), strict=True))):
        expected = plain.model(**prompt).logits
    with dial_applied(plain.model, file):
        assert torch.allclose(plain.model(**prompt).logits, expected, atol=1e-4)
    assert not torch.allclose(plain.model(**prompt).logits, expected, atol=0.1)
