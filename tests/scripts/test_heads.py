"""Script 10."""

import shutil

import numpy as np
import pandas as pd
import pytest
from nnsight.modeling.transformers import TransformersModel

import knowstream as ks
from helpers import (
    OWN_CASES,
    assert_same_results,
    per_case,
    refused,
    succeed,
    table,
    without_figures,
    write_rows,
)
from knowstream.hashing import number
from knowstream.run.neurons import half_of
from reference import Plain

BUILD = ("--dataset", "sample", "--limit", 5, "--max-new-tokens", 3, "--conditions", "gold")
MEASURES = ("flow", "saliency", "knockout")
TABLES = ["attention_flow_heads", "saliency_heads", "knockout_heads", "knockout_head_sets"]
SLOW_FAMILIES = [
    pytest.param(name, marks=pytest.mark.slow) for name in ("llama-3", "qwen-2.5", "gpt-neox")
]


def measured(folder, model, *options):
    with without_figures():
        succeed("build-passages", "--run", folder, "--model", model, *BUILD)
        for measure in MEASURES:
            for shard in options or [()]:
                succeed("heads", "--run", folder, "--measure", measure, *shard)
    return folder


@pytest.fixture(scope="module", params=["gemma-2", *SLOW_FAMILIES])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def run(family, model_of, tmp_path_factory):
    return measured(tmp_path_factory.mktemp("heads"), model_of(family))


@pytest.fixture(scope="module")
def plain(family, model_of):
    return Plain(model_of(family))


def one_family(test):
    return pytest.mark.parametrize("family", ["gemma-2"], indirect=True)(test)


def test_the_heads_add_up_to_a_layer_that_was_measured_without_them(run, tmp_path, no_figures):
    folder, cell = shutil.copytree(run, tmp_path / "run"), ["id", "condition", "flow", "layer"]
    for name in ("attention_flow", "saliency"):
        succeed(name, "--run", folder)
        heads, layers = (
            table(folder, n).groupby(cell).value.sum() for n in (f"{name}_heads", name)
        )
        pd.testing.assert_series_equal(heads, layers, rtol=1e-4, atol=1e-7)
        assert (folder / f"{name}_heads_summary.csv").exists()


def test_flows_and_saliencies(run, plain):
    for name in ("attention_flow_heads", "saliency_heads"):
        for case, rows in per_case(run, name):
            for head, part in rows.groupby("head"):
                if name == "saliency_heads":
                    expected = plain.saliency(case, False, [head])
                else:
                    expected = plain.totals(case, plain.weights(case)[:, head])
                values = [expected[cell][0] for cell in zip(part.flow, part.layer, strict=True)]
                np.testing.assert_allclose(part.value, values, rtol=1e-4, atol=1e-6)


@one_family
def test_ablation(run, plain, tmp_path, no_figures):
    folder = shutil.copytree(run, tmp_path / "run")
    succeed("heads", "--run", folder, "--measure", "ablation", "--limit", 1)
    pairs = [(c, rows[rows.method == "ablation"]) for c, rows in per_case(folder, "saliency_heads")]
    ((case, rows),) = [pair for pair in pairs if len(pair[1])]
    expected = [plain.scaled(case, r.flow, r.layer, 0, r.head) for r in rows.itertuples()]
    np.testing.assert_allclose(rows.value, expected, atol=1e-4)


def test_single_cuts(run, plain):
    for case, rows in per_case(run, "knockout_heads")[:2]:
        cut = case, case["target"], plain.span(case, "key"), "last"
        expected = [plain.knockout(*cut, {r.layer: [r.head]}) for r in rows.itertuples()]
        np.testing.assert_allclose(rows.logp_cut, expected, atol=1e-4)
        np.testing.assert_allclose(rows.logp_clean, plain.knockout(*cut, []), atol=1e-4)


def top_of(run, name, value, count):
    first = [rows for case, rows in per_case(run, name) if half_of(case["question"]) == 0]
    rows = pd.concat(first).query("flow == 'ka'" if value == "value" else "layer >= 0")
    return sorted(rows.eval(value).groupby([rows.layer, rows["head"]]).mean().nlargest(count).index)


def test_one_half_ranks_the_heads_and_the_other_tests_them(run, plain):
    every = sorted({*table(run, "knockout_heads").set_index(["layer", "head"]).index})
    top = top_of(run, "knockout_heads", "logp_clean - logp_cut", min(10, len(every) // 2))
    others = [head for head in every if head not in top]
    for case, rows in per_case(run, "knockout_head_sets"):
        assert half_of(case["question"]) == 1 and list(rows.control) == [False] + 5 * [True]
        draws = np.random.RandomState([1, number(case["id"].split("/")[1], "gold", "")])
        for row in rows.itertuples():
            heads = draws.permutation(others)[: len(top)] if row.control else top
            layers = {at: [h for layer, h in heads if layer == at] for at in plain.layers}
            cut = plain.knockout(case, case["target"], plain.span(case, "key"), "last", layers)
            assert row.logp_cut == pytest.approx(cut, abs=1e-4)
    rows = table(run, "knockout_head_sets")
    loss = (rows.logp_clean - rows.logp_cut).groupby(rows.control).mean()
    summary = pd.read_csv(run / "knockout_head_sets_summary.csv").query("measure == 'loss'")
    gap = summary.set_index("cut")["mean"]["top - random"]
    assert gap == pytest.approx(loss[False] - loss[True], abs=1e-5)


@one_family
def test_other_rankings_add_up_and_are_drawn(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    succeed("heads", "--run", folder, "--rank-by", "flow", "--top-heads", 2)
    top = top_of(folder, "attention_flow_heads", "value", 2)
    names = set(table(folder, "knockout_head_sets").heads)
    assert len(names) == 2 and "flow: " + " ".join(f"{a}.{b}" for a, b in top) in names
    assert len(list(folder.glob("figures/*_heads_questions.png"))) == 3


@pytest.mark.slow
@one_family
def test_shards(run, family, model_of, tmp_path):
    measured(tmp_path, model_of(family), *(("--shard", f"{i}/3") for i in (1, 2, 0)))
    assert_same_results(tmp_path, run, TABLES)


def test_an_edge_from_a_span_of_the_user_and_the_closed_book_answer(model, tmp_path, no_figures):
    rows = [{**OWN_CASES[0], "spans": {"mouth": "delta"}}]
    start = ("--run", tmp_path, "--model", model, "--cases", write_rows(tmp_path / "a.jsonl", rows))
    succeed("heads", *start, "--edge", "mouth>last", "--target", "internal")
    plain, ((case, rows),) = Plain(model), per_case(tmp_path, "knockout_heads")
    cut = case, case["internal_answer"], plain.span(case, "mouth"), "last"
    expected = [plain.knockout(*cut, {r.layer: [r.head]}) for r in rows.itertuples()]
    np.testing.assert_allclose(rows.logp_cut, expected, atol=1e-4)


@pytest.mark.slow
@one_family
def test_a_named_version_as_a_job_and_split_by_a_column(run, tmp_path, no_figures):
    folder = shutil.copytree(run, tmp_path / "run")
    for measure in MEASURES:
        options = ("--as", "job", "--by", "right", "--remote", "--host", "local")
        succeed("heads", "--run", folder, "--measure", measure, *options)
    for name in TABLES:
        (folder / f"{name}-job.parquet").replace(folder / f"{name}.parquet")
    assert_same_results(folder, run, TABLES)
    assert "right" in pd.read_csv(folder / "knockout_heads_summary_by_right_as_job.csv")


def test_a_notebook_gets_the_heads(model, no_figures):
    loaded = TransformersModel(str(model), task="text-generation", dispatch=True)
    for name in ("attention_flow", "saliency", "knockout"):
        rows = ks.analyse(name, loaded, OWN_CASES[:1], per_head=True, max_new_tokens=3)
        assert rows["head"].nunique() == loaded.config.num_attention_heads


def test_mistakes_are_named_and_dry_runs_count_both_halves(built):
    start = ("heads", "--run", built, "--dry-run")
    assert "knockout_head_sets" in succeed(*start)
    assert "one --edge" in refused(*start, "--edge", "key>last", "--edge", "key>query")
    assert "No case has a span" in refused(*start, "--edge", "kye>last")
    assert "for --measure knockout" in refused(*start, "--measure", "flow", "--top-heads", 3)
    assert "at most" in refused(*start, "--top-heads", 1000)
    assert "--measure saliency" in refused(*start[:3], "--rank-by", "saliency")
