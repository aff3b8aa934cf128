"""In 16 bits: the twins of a table, the rounding of its means, and what is said of small ones."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import knowstream as ks
from helpers import cases_of, refused, succeed, table, without_figures
from knowstream.files.chunks import as_chunks
from knowstream.files.twins import with_twins
from knowstream.model.traced import Model
from knowstream.run import measuring
from own_traces import GROUPED, SIMULATED, as_command
from reference import Plain

pytestmark = pytest.mark.usefixtures("no_figures")
BUILD = ("--dataset", "sample", "--conditions", "gold", "--ner", "none", "--max-new-tokens", 2)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bfloat16")
    with without_figures():
        options = ("--model", GROUPED, "--limit", 10, "--dtype", "bfloat16")
        succeed("build-passages", "--run", folder, *BUILD, *options)
    return folder


def rows_with(gaps, **columns):
    """A row for each gap, whose value is 1 and whose twin lies so far from it."""
    about = {"condition": "gold", "group": "questions", "dataset": "d", "variant": ""} | columns
    rows = with_twins([{"value": 1.0}] * len(gaps), [{"value": 1.0 + gap} for gap in gaps])
    return pd.DataFrame({"id": str(n), **about, **row} for n, row in enumerate(rows))


def test_the_rounding_is_the_upper_quartile_of_the_gaps_and_follows_a_formula():
    rows = pd.concat(
        [rows_with([0, -0.1, 0.2, -0.3, 0.4]), rows_with([0]).assign(id="x", jittered="")]
    )
    assert ks.stats.summarise(rows, []).rounding.item() == pytest.approx(0.3)
    tripled = as_chunks(rows).map(lambda chunk: chunk.assign(value=3 * chunk.value))
    assert ks.stats.summarise(tripled, []).rounding.item() == pytest.approx(0.9)


def test_a_large_value_without_a_twin_moves_by_the_same_share():
    large = rows_with([0]).assign(id="x", jittered="", value=996.0)
    summary = ks.stats.summarise(pd.concat([rows_with([1.5, -1.5, 1.5, -1.5]), large]), [])
    assert (summary["mean"].item(), summary.rounding.item()) == pytest.approx((200, 300))


def test_a_number_that_was_changed_in_a_data_frame_gets_no_rounding_of_another():
    rows = rows_with([0.1, 0.2])
    assert "rounding" not in ks.stats.summarise(rows.assign(value=3 * rows.value), [])
    assert "rounding" not in ks.stats.summarise(rows.assign(other=rows.value), [], "other")


def test_a_difference_has_the_rounding_of_its_pairs():
    rows = pd.concat([rows_with([0.5, 0.5]), rows_with([0.6, 0.6], condition="fake")])
    paired = ks.stats.differences(rows, [], "condition", "gold")
    assert paired.rounding.item() == pytest.approx(0.1)


def summary_of(means, roundings):
    about = {"group": "questions", "dataset": "d", "condition": "gold", "n": 50, "datasets": 1}
    means = np.array(means)
    numbers = {"mean": means, "low": means - 1e-5, "high": means + 1e-5, "rounding": roundings}
    return pd.DataFrame({"layer": range(len(means)), **about, **numbers})


def test_a_mean_below_its_rounding_gets_no_sign_and_no_rank():
    wording = "layer {layer} {changes} it {by}"
    small = summary_of([0.002, -0.001], 0.004)
    (said,) = ks.findings.change(small, wording, "nats")
    assert "neither raises nor lowers it by more than the rounding of 0.004 nats" in said
    assert "everywhere below its rounding" in ks.findings.largest(small, "it", "in {layer}")[0]
    assert "every mean is below" in ks.findings.furthest(small, ["layer"])[0]
    assert set(ks.stats.brief(small, ["layer"], "condition").gold) == {"below 0.004"}

    (said,) = ks.findings.change(summary_of([0.02, -0.01], [0.04, 0.001]), wording)
    assert "layer 1 lowers it by 0.01" in said
    for means, is_close in (([1.0, 0.99], True), ([1.0, 0.9], False)):
        (said,) = ks.findings.largest(summary_of(means, 0.02), "it", "in layer {layer}")
        assert ("Rounding could put 1 of the other means ahead" in said) == is_close


@pytest.mark.parametrize("way", [(), SIMULATED], ids=["local", "remote"])
def test_the_rounding_is_about_the_error_and_the_twins_change_no_row(run, way, monkeypatch):
    once = shutil.copytree(run, run.parent / "once")
    options = ("--edge", "key>query", "--kind", "question", *way)
    said = succeed("knockout", "--run", run, *options)
    assert "the rounding of bfloat16 is up to" in said
    rows, plain, cases = table(run, "knockout").query("not control"), Plain(GROUPED), cases_of(run)
    assert rows[rows.jittered != ""].id.nunique() in range(measuring.TWINS, rows.id.nunique())

    errors = []
    for row in rows.drop_duplicates("id").itertuples():
        case = cases[row.id, row.condition]
        exact = plain.logprob(plain.prompt(case), plain.answer(case, case["target"]))
        errors.append(abs(row.logp_clean - float(exact)))
    stated = pd.read_csv(run / "knockout_rounding.csv").query("not control")
    stated = stated.set_index("column").rounding
    assert 1 / 3 < stated["logp_clean"] / np.quantile(errors, 0.75) < 3
    assert (pd.read_csv(run / "knockout_stages.csv").query("measure == 'd'").rounding > 0).any()

    monkeypatch.setattr(measuring, "TWINS", 0)
    succeed("knockout", "--run", once, *options)
    ours, theirs = (table(folder, "knockout").drop(columns="jittered") for folder in (run, once))
    pd.testing.assert_frame_equal(ours, theirs)


def test_step_each_gets_a_rounding_and_an_effect_of_noise_no_sign(run):
    def measure(net, case):
        with net.trace(case.prompt):
            state = net.model.norm.output[0, -1].float().save()
        noise = (state / 3).bfloat16().float() - state / 3
        return [{"layer": 0, "value": noise.sum(), "size": state.norm(), "state": state}]

    def main(step):
        step.each("mine", step.cases(("gold",)), measure)
        rows = step.rows("mine")
        step.report("noise", "Noise", rows, "Noise")
        step.report("size", "Size", rows, {"size": "Size"})
        step.report("twice", "Twice", rows.assign(value=2 * rows.value), "Twice")
        step.finish()

    said = as_command(main)("--run", run).output
    assert "Noise. Questions, gold (n = 10, too few for a conclusion): every mean is below" in said
    assert '"below x" is a mean' in said
    assert said.count("is not known") == said.count("the rounding of twice is not known") == 1
    size = pd.read_csv(run / "size.csv").iloc[0]
    assert 0 < size.rounding < size["mean"] / 50
    twin = json.loads(table(run, "mine").jittered.max())
    assert twin["state"][0] != twin["state"][1]


def test_13_gives_the_rounding_of_its_knockout(tmp_path):
    options = ("--model", GROUPED, "--limit", 2, "--dtype", "bfloat16", "--passages", 2)
    succeed("build-passages", "--run", tmp_path, *BUILD, *options, "--gold-position", 0)
    succeed("many-passages", "--run", tmp_path, "--method", "knockout")
    rounding = pd.read_csv(tmp_path / "passage_positions.csv").set_index("measure").rounding
    assert rounding["knockout"] > 0 and np.isnan(rounding["accuracy"])


@pytest.mark.parametrize("step", ["knockout", "kape"])
def test_float16_stops_where_it_overflows_and_skips_no_case(step, tmp_path, monkeypatch):
    start = ("--run", tmp_path, "--model", GROUPED, "--dtype", "float16")
    succeed("build-passages", *start, *BUILD, "--limit", 4)

    def overflow(model, ids):
        model.embedding.output[:] = torch.inf

    monkeypatch.setattr(Model, "corrupt", overflow)
    assert "--dtype bfloat16" in refused(step, *start)
    assert not (tmp_path / f"{step}_skipped.csv").exists()
