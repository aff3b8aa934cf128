"""--untrained, and what the report says beside a verdict."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import planted
from helpers import assert_same_results, cases_of, contents, info_of, refused, succeed, table
from knowstream.cases.documents import SAMPLE
from knowstream.model.identity import identify
from knowstream.run import copies
from knowstream.run.folder import Run
from knowstream.tools.report import qualifiers
from knowstream.tools.report.claim_table import judge
from knowstream.tools.report.evidence import Test as ClaimTest
from knowstream.tools.report.evidence import arm

pytestmark = pytest.mark.usefixtures("no_figures")
TRACING = ("--kind", "fact", "--roles", "last", "--components", "residual", "--samples", 1)


def test_it_equals_a_run_on_a_saved_random_model(run, model, tmp_path):
    torch.manual_seed(1)
    config = transformers.AutoConfig.from_pretrained(model)
    shutil.copytree(model, tmp_path / "random")
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "random")
    plain = shutil.copytree(run, tmp_path / "plain")
    identity = identify(str(tmp_path / "random"), None)
    (plain / "run.json").write_text(json.dumps(info_of(plain) | vars(identity)))
    for step in (("attention-flow",), ("causal-tracing", *TRACING)):
        succeed(*step, "--run", run)  # which stores the trained model's sigma
        before = contents(run)
        output = succeed(*step, "--run", run, "--untrained")
        succeed(*step, "--run", plain)
        unchanged = {name: data for name, data in before.items() if name.name != "run.json"}
        assert {
            n: d for n, d in unchanged.items() if n.parts[0] != "untrained"
        }.items() <= contents(run).items()
    assert "random weights" in output and f"--run {run} --untrained" in output
    assert_same_results(run / "untrained", plain, ("attention_flow", "causal_tracing"))
    trained, untrained = (table(r, "attention_flow").value for r in (run, run / "untrained"))
    assert not np.allclose(trained, untrained, atol=1e-2)


def test_it_follows_the_runs_cases(model, tmp_path):
    run, flow = tmp_path / "run", ("attention-flow", "--run", tmp_path / "run", "--untrained")
    build = ("build-passages", "--run", run, "--model", model, "--dataset", "sample")
    build += ("--conditions", "gold", "--max-new-tokens", 2)
    assert "trained model's answers" in succeed(*build, "--limit", 1, "--untrained")
    before = contents(run)
    assert "attention_flow" in succeed(*flow, "--dry-run") and contents(run) == before
    succeed(*flow)
    assert "measured already" in succeed(*flow, "--dry-run")
    succeed(*build, "--limit", 2)
    succeed(*flow)
    assert cases_of(run / "untrained") == cases_of(run)
    assert table(run / "untrained", "attention_flow").id.nunique() == 2
    assert "does not change the weights" in succeed(*flow, "--seed", 7)
    assert "leave --untrained out" in refused(*build, "--untrained", "--overwrite")
    assert "NDIF cannot" in refused(*flow, "--remote")
    succeed(*build, "--limit", 1, "--overwrite")
    assert not (run / "untrained").exists()
    (run / "untrained").mkdir()
    assert "in the way" in refused(*flow)


@pytest.mark.slow
def test_all_overwrites_only_the_control(model, tmp_path):
    given = ("--run", tmp_path, "--model", model, "--dataset", SAMPLE / "facts.json", "--limit", 1)
    succeed("build-passages", *given)
    succeed("attention-flow", "--run", tmp_path)
    before = (tmp_path / "attention_contribution.parquet").read_bytes()
    succeed("all", *given, "--untrained", "--overwrite", "--with", "causal-tracing --samples 1")
    assert (tmp_path / "attention_contribution.parquet").read_bytes() == before
    assert len(table(tmp_path / "untrained", "causal_tracing"))


def test_with_the_users_cases_and_neurons(model, own_cases, tmp_path):
    given = ("--run", tmp_path, "--model", model, "--cases", own_cases, "--max-new-tokens", 2)
    succeed("logit-lens", *given, "--untrained")
    assert cases_of(tmp_path / "untrained") == cases_of(tmp_path)
    assert not (tmp_path / "logit_lens.parquet").exists()
    succeed("kape", *given, "--find-share", 1)
    neurons = ("--neurons", tmp_path / "kape.parquet")
    assert "+untrained" in refused("deactivate", *given, *neurons, "--untrained")


def with_control(folder, sign, control_sign):
    run = planted.run(folder / "run", sign)
    (run.path / "subjects.json").write_text("{}")
    control = copies.for_untrained(run)
    for file in planted.run(folder / "random", control_sign).path.glob("*.parquet"):
        shutil.copy(file, control.path)
    return run


def test_the_report_marks_what_an_untrained_model_shows_too(tmp_path):
    run = with_control(tmp_path, 1, 0)
    shutil.copy(run.path / "saliency.parquet", run.path / "untrained")
    claims, tests = judge(run)
    marked = claims[claims.untrained_too != ""].set_index("claim").untrained_too.to_dict()
    assert marked == {"W5": "2 of 2 tests"}
    assert set(claims.verdict) == {"holds"} and claims.untrained[0] == "undecided"
    first = tests.iloc[0]
    assert (first["mean"], first.untrained_mean) == pytest.approx((1.32, 1.1))
    assert "untrained too in 2 of 2 tests" in succeed("report", run.path, "--viewed", 0)
    assert "<th>Untrained" in (run.path / "report.html").read_text()
    run.cases[0].question = "Another?"
    run.write_cases(run.cases)
    assert set(judge(run)[0].untrained) == {""}


def results(values, name="x", between=(0, np.inf)):
    rows = pd.DataFrame({"dataset": "a", "id": range(len(values)), "value": values})
    return ClaimTest(name, [arm(rows)], np.positive, between).results()


@pytest.mark.parametrize("mean", [0.15, -0.15])
def test_the_questions_that_are_asked_for_decide_four_times_in_five(mean):
    draws = np.random.RandomState(0)
    pilot = draws.randn(40)
    needed = int(
        qualifiers.questions_needed(results((pilot - pilot.mean()) / pilot.std() + mean), True)
    )
    decided = [results(draws.randn(needed) + mean)[0]["verdict"] != "undecided" for _ in range(60)]
    assert 300 <= needed <= 400 and 0.65 < np.mean(decided) < 0.95
    assert qualifiers.questions_needed(results(pilot[:9]), True) == ""
    assert qualifiers.questions_needed(results(0 * pilot), True) == ""
    assert qualifiers.questions_needed(results(pilot - pilot.mean()), True) == "over 100000"


def test_no_change_in_any_question_does_not_rule_out_a_small_effect():
    """One flipped answer in 128 would give the paper's 0.78 points."""
    row = {"test": "F1", "mean": 0.0, "low": 0.0, "high": 0.0, "n": 51, "is_large": True}
    ranges = {"F1": (0.075, 1.56)}
    assert qualifiers.size([row], ranges)["size"] == "undecided"
    assert qualifiers.size([row | {"low": -0.5}], ranges)["size"] == "unlike the paper's"


def test_sizes_are_held_against_the_papers(tmp_path):
    claims = judge(planted.run(tmp_path, 1))[0].set_index("claim")
    sizes = claims["size"][claims["size"] != ""].to_dict()
    assert sizes.keys() == {"W8", "W9", "G1", "G2", "G4"}
    assert [sizes[name] for name in ("G1", "G2", "G4")] == [
        "unlike the paper's",  # 1.25 against 10 and 35
        "like the paper's",  # 1.32 has over half the excess of 1.6
        "unlike the paper's",
    ]
    assert set(claims.verdict) == {"holds"} and set(claims.questions_needed) == {""}
    assert claims.size_figures["W9"].count("would be like it") == 2
    rows = table(tmp_path, "attention_contribution")
    far_larger = rows.value.mask(rows.condition == "closed_book", 20 * rows.value)
    rows.assign(value=far_larger).to_parquet(tmp_path / "attention_contribution.parquet")
    assert judge(Run(tmp_path))[0].set_index("claim")["size"]["G2"] == "unlike the paper's"
