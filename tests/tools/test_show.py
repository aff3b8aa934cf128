"""The numbers in `ks.show`'s pictures, against the plain reference."""

import functools
import math

import numpy as np
import pandas as pd
import pytest
import torch
from nnsight.modeling.transformers import TransformersModel

import knowstream as ks
from helpers import cases_of, quick_only
from knowstream.tools.show.command import ANALYSES
from reference import Plain

TEXT = "Rome is old. The Eiffel Tower stands in"
CLOSE = {"rel": 2e-4, "abs": 1e-5}
FAMILIES = quick_only(["llama-2"], ["llama-2", "gpt-2"])
plain_of = functools.cache(Plain)


def as_case(text, **spans):
    ranges = {name: [(at := text.index(words), at + len(words))] for name, words in spans.items()}
    return {"prompt": text, "chat": False, "spans": ranges}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_lens_has_each_layers_top_tokens_and_follows_whole_answers(model_of, family):
    plain, case = plain_of(model_of(family)), as_case(TEXT)
    texts, ids = ["the city of Paris", "the city of Rome"], plain.prompt(case)
    picture = ks.show("lens", model_of(family), TEXT, answer=texts, span=[2, -1])
    top = picture.table[picture.table.answer == ""]
    assert {*top.position} == {2, len(ids) - 1}
    for (position, layer), rows in top.groupby(["position", "layer"]):
        best = plain.lens(ids[: position + 1], "residual", layer).softmax(-1).topk(5)
        assert rows.predicted_id.tolist() == best.indices.tolist()
        assert rows.p.tolist() == pytest.approx(best.values.tolist(), **CLOSE)
    drawn = {(row["answer"], row["layer"]): row for row in data_of(picture) if "rank" in row}
    for text in texts:
        answer, name = plain.answer(case, text), f'"\u00b7{text}"'
        for layer in plain.layers[1], plain.layers[-1]:
            each = [
                plain.lens(ids + answer[:n], "residual", layer).softmax(-1)
                for n in range(len(answer))
            ]
            whole = math.prod(float(p[token]) for p, token in zip(each, answer, strict=True))
            worst = max(
                1 + int((p > p[token]).sum()) for p, token in zip(each, answer, strict=True)
            )
            assert drawn[name, layer]["p"] == pytest.approx(whole, rel=1e-3, abs=0)
            assert abs(drawn[name, layer]["rank"] - worst) <= 1
        assert f"{name} has p = {math.exp(plain.logprob(ids, answer)[0]):.2g} " in picture.caption


def test_an_answer_can_go_on_the_last_word_and_a_span_keeps_its_case(model):
    plain, case = plain_of(model), as_case("The US gave us the tow", span="US") | {"gap": ""}
    picture = ks.show("knockout", model, case["prompt"], answer="er", space=False, span="US")
    assert f'p("er") is {math.exp(plain.knockout(case, "er", [], [], [])):.2g}.' in picture.caption
    assert (
        picture.table.query("side != 'source'").position.min() == plain.span(case, "span")[-1] + 1
    )
    assert 'The span "\u00b7US" is boxed' in picture.caption


def test_captions_say_when_there_is_no_finding_or_an_unsaid_target(model, built):
    asked = {"subject": "Rome", "noise_std": 0, "samples": 1}
    assert "does not lower p" in ks.show("tracing", model, "Rome is", **asked).caption
    asked = {"donor": "The Nile is", "answer": "old", "donor_answer": "long", "span": "The"}
    assert "has a positive effect" in ks.show("patching", model, "The tower is", **asked).caption
    forced = next(c for c in cases_of(built).values() if c["key_source"] == "constrained")
    assert "when it is forced to copy" in ks.show("lens", model, forced, span=-1).caption


def test_without_an_answer_the_likeliest_next_token_is_scored(model):
    plain, case = plain_of(model), as_case(TEXT)
    p = plain.model(torch.tensor([plain.prompt(case)])).logits[0, -1].softmax(-1)
    table = ks.show("lens", model, TEXT, components="mlp", span=0).table
    assert {*table[table.answer != ""].predicted_id} == {int(p.argmax())}
    mlp = plain.lens(plain.prompt(case)[:1], "mlp", 0)
    assert table.predicted_id[0] == int(mlp.argmax())
    table = ks.show("tracing", model, TEXT, subject=-1, samples=1, components="mlp").table
    assert table.p_clean[0] == pytest.approx(float(p.max()), rel=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_tracing_restores_each_token_from_the_subject_on(model_of, family):
    plain, case = plain_of(model_of(family)), as_case(TEXT, subject="Eiffel Tower")
    case["target"], subject = "Paris today", plain.span(case, "subject")
    ids = plain.prompt(case)
    asked = {"subject": "Eiffel Tower", "answer": case["target"], "samples": 2, "components": "all"}
    picture = ks.show("tracing", model_of(family), TEXT, **asked)
    table, std = picture.table, 3 * float(plain.embedding(torch.tensor(ids)[subject]).std())
    assert sorted({*table.position}) == [*range(subject[0], len(ids))]
    assert len(table) == 3 * len(plain.layers) * table.position.nunique()
    assert table.p_corrupt.tolist() == pytest.approx(
        [plain.traced(case, std, 2)] * len(table), 1e-3
    )
    for row in table[::5].itertuples():
        restored = plain.traced(case, std, 2, (row.component, row.layer, row.position))
        assert row.p_corrupt + row.value == pytest.approx(restored, rel=1e-3, abs=0)
    starred = {row["position"] for row in data_of(picture) if "*" in row["label"]}
    assert starred == {*subject}


def data_of(picture):
    return [row for rows in picture.spec["datasets"].values() for row in rows]


@pytest.mark.parametrize("family", FAMILIES)
def test_patching_pairs_tokens_from_the_end_of_what_differs(model_of, family):
    plain = plain_of(model_of(family))
    case, donor = as_case("Now Rome is in"), as_case("Now the Eiffel Tower is in")
    ids, donated = plain.prompt(case), plain.prompt(donor)
    asked = {"donor": donor["prompt"], "answer": "Italy", "donor_answer": "France"}
    asked["components"] = ["residual", "attention", "mlp"]
    table = ks.show("patching", model_of(family), case["prompt"], **asked).table
    answers = [plain.answer(case, "France"), plain.answer(case, "Italy")]
    last = table[table.position == len(ids) - 1]
    assert len(donated) > len(ids) and {*last.donor_position} == {len(donated) - 1}
    assert table.margin_donor[0] == pytest.approx(plain.margin(donor, answers), abs=1e-3)
    for row in table[::3].itertuples():
        module = plain.parts[row.component][row.layer]
        with plain.patched(
            module, [row.position], plain.outputs([module], donated)[0][[row.donor_position]]
        ):
            patched = plain.margin(case, answers)
        assert row.value == pytest.approx(patched - plain.margin(case, answers), abs=1e-3)


def ends(row, span):
    return ([row.position], span) if row.side == "source" else (span, [row.position])


@pytest.mark.parametrize("head", [None, 1])
@pytest.mark.parametrize("family", FAMILIES)
def test_attention_and_saliency_of_each_token_with_the_span(model_of, family, head):
    plain, case = plain_of(model_of(family)), as_case(TEXT, span="Eiffel Tower")
    span, heads = plain.span(case, "span"), slice(None) if head is None else [head]
    with plain.hooks({plain.embedding: torch.Tensor.requires_grad_}), plain.attention() as weights:
        loss = plain.loss(case, "Paris today")
    gradients = torch.autograd.grad(loss, weights)
    paid = torch.cat(weights).detach()[:, heads]
    matrices = {
        "attention": paid.mean(1),
        "saliency": (paid * torch.cat(gradients)[:, heads]).abs().sum(1),
    }
    asked = {"span": "eiffel tower", "answer": "Paris today", "head": head, "layers": "1-2"}
    for analysis, matrix in matrices.items():
        table, length = ks.show(analysis, model_of(family), TEXT, **asked).table, matrix.shape[1]
        assert {*table[table.side == "source"].position} == {*range(span[-1])}
        assert {*table[table.side != "source"].position} == {*range(span[-1] + 1, length)}
        for row in table.itertuples():
            sources, destinations = ends(row, span)
            by_layer = matrix[:, plain.edges(sources, destinations, length)].sum(1)
            value = by_layer[1:3].mean() if pd.isna(row.layer) else by_layer[row.layer]
            share = len(destinations) if analysis == "attention" else 1
            assert row.value == pytest.approx(float(value) / share, **CLOSE)


@pytest.mark.parametrize(("span", "head"), [("last", None), ("Eiffel Tower", 2)])
@pytest.mark.parametrize("family", FAMILIES)
def test_knockout_of_each_token_with_the_span(model_of, family, span, head):
    plain, case = plain_of(model_of(family)), as_case(TEXT, span="Eiffel Tower")
    answer, length = "Paris today", len(plain.prompt(case))
    positions = plain.span(case, "span")
    if span == "last":
        positions = [*range(length - 1, length + len(plain.answer(case, answer)) - 1)]
    asked = {"span": span, "answer": answer, "head": head, "layers": range(1, 3)}
    table = ks.show("knockout", model_of(family), TEXT, **asked).table
    clean = plain.knockout(case, answer, [], [], [])
    assert table.value.abs().max() > 0.01 and table.layer.notna().any()
    for row in table[table.layer.fillna(0) == 0].itertuples():
        layers = [1, 2] if pd.isna(row.layer) else range(5)
        cut = {layer: slice(None) if head is None else [head] for layer in layers}
        expected = clean - plain.knockout(case, answer, *ends(row, positions), cut)
        assert row.value == pytest.approx(expected, abs=2e-4)


def test_sources_are_09s(model):
    row = {"question": "Who won?", "passages": ["Ann ran. Bo won.", "Cy lost."]}
    row["response"] = "Bo won. Ann only ran."
    net = TransformersModel(str(model), task="text-generation")
    expected = ks.analyse("sources", net, [row]).query("level == 'sentence'")
    table = ks.show("sources", model, row).table
    both = table.merge(expected, on=["source", "sentence", "source_text"])
    assert len(both) == len(table) == 6 and both.value.abs().max() > 0.01
    assert np.allclose(both.value, both.score, atol=1e-4)
    one = ks.show("sources", model, row, sentence=1).table
    assert {*one.sentence_text} == {"Ann only ran."} and np.allclose(one.value, table.value[1::2])


def test_a_strings_sources_are_its_sentences_before_the_last(model):
    text = "Ann ran. Bo won. The winner is"
    plain, case = plain_of(model), as_case(text, won="Bo won.", query="The winner is")
    table = ks.show("sources", model, text, answer="Bo").table
    assert table.source_text.tolist() == ["Ann ran.", "Bo won."]
    cued = ks.show("sources", model, "Ann ran. Bo won.\nWho won?\nAnswer:", answer="Bo")
    assert len(cued.table) == 2 and r'question is "Who won?\nAnswer:"' in cued.caption
    hidden = plain.span(case, "won")
    after = range(hidden[-1] + 1, len(plain.prompt(case)) + len(plain.answer(case, "Bo")) - 1)
    cut = plain.knockout(case, "Bo", hidden, after, plain.layers)
    assert table.effect[1] == pytest.approx(plain.knockout(case, "Bo", [], [], []) - cut, abs=2e-4)


def test_a_runs_case_keeps_its_prompt_key_and_target(model, built):
    plain, cases = plain_of(model), cases_of(built)
    case = next(c for c in cases.values() if c["condition"] == "gold" and "key" in c["spans"])
    frame = ks.Results(built).cases.set_index(["id", "condition"], drop=False)
    picture = ks.show("knockout", None, built, id=case["id"], condition="gold", span="key")
    row = picture.table.query("side == 'destination'").iloc[0]
    scored = functools.partial(plain.knockout, case, case["target"])
    fall = scored([], [], []) - scored(plain.span(case, "key"), [row.position], plain.layers)
    assert row.value == pytest.approx(fall, abs=2e-4) and not math.isclose(fall, 0, abs_tol=1e-5)
    forms = case, frame.loc[case["id"], "gold"], ks.Case.from_row(case)
    tables = [ks.show("attention", model, given, span="key").table for given in forms]
    assert tables[0].equals(tables[1]) and tables[0].equals(tables[2])


def test_a_cases_fake_is_its_donor(model):
    row = {
        "prompt": "The tower is in",
        "passage": "It is in Paris, they say.",
        "answers": ["Paris"],
    }
    row |= {"fake": "It is in Rome, they say.", "planted": "Rome"}
    asked = {"max_new_tokens": 2}
    picture = ks.show("patching", model, row, **asked)
    assert 'log p("\u00b7Rome") - log p("\u00b7Paris")' in picture.caption
    assert "say" not in "".join(picture.table.token)
    reverse = ks.show("patching", model, row, condition="fake", **asked).table
    assert reverse.margin[0] == pytest.approx(-picture.table.margin_donor[0], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("analysis", ANALYSES)
def test_the_remote_path_gives_the_same(model, analysis):
    asked = {"tracing": {"samples": 1}, "patching": {"donor": "Oslo is old. It stands in"}}
    asked["patching"] |= {"answer": "Paris", "donor_answer": "Oslo", "span": "stands in"}
    asked["sources"] = {"answer": "Paris"}
    here, there = (
        ks.show(analysis, model, TEXT, **asked.get(analysis, {}), **where).table
        for where in ({}, {"remote": True, "host": "local"})
    )
    pd.testing.assert_frame_equal(here, there, atol=1e-4, rtol=1e-3)
