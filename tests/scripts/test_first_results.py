"""The first table, figure and sentence that a script gives do not mislead."""

import json
import math

import pandas as pd
import pytest

import tiny
from helpers import cases_of, conflicting_facts, succeed, table


def test_flows_come_per_key_token_first(run):
    output = succeed("attention-flow", "--run", run, "--kind", "question")
    assert "Attention per key token, mean over a stage's layers" in output
    assert output.partition(", figures/")[2].startswith("attention_flow_questions.png")
    flows = table(run, "attention_flow").query(
        "flow == 'kq' and condition == 'gold' and layer == 0"
    )
    expected = (flows.value / flows.key_tokens).mean()
    assert expected != pytest.approx(flows.value.mean())
    spec = json.loads((run / "figures/attention_flow_questions.vl.json").read_text())
    drawn = [row.get("mean") for rows in spec["datasets"].values() for row in rows]
    assert pytest.approx(expected) in drawn
    summary = pd.read_csv(run / "attention_flow_summary.csv")
    assert set(summary.measure) == {"per_key_token", "total", "per_edge"}


def test_a_knockout_compares_conditions_by_the_share_of_the_probability(run):
    output = succeed("knockout", "--run", run, "--conditions", "gold")
    cuts = table(run, "knockout").query("not control and stage != ''")
    shares = (1 - (cuts.logp_cut - cuts.logp_clean).map(math.exp)).groupby(cuts.stage).mean()
    assert f"probability by {100 * shares.abs().max():.3g}%" in output
    spec = json.loads((run / "figures/knockout_stages_questions.vl.json").read_text())
    drawn = [row.get("mean") for rows in spec["datasets"].values() for row in rows]
    assert pytest.approx(shares.iloc[0], rel=1e-3) in drawn


def test_layers_in_which_the_lens_only_guesses_are_marked_and_in_no_mean(run):
    succeed("logit-lens", "--run", run)
    guess = -math.log(tiny.VOCABULARY)
    rows = table(run, "logit_lens")
    rows["logprob"] = guess + rows.layer.map({0: 1, 1: -1, 2: 1, 3: 1})  # layer 0 is luck
    rows.to_parquet(run / "logit_lens.parquet")
    output = succeed("logit-lens", "--run", run)
    (readable,) = pd.read_csv(run / "logit_lens_readable.csv").itertuples()
    assert (readable.first_layer, readable.guess) == (2, pytest.approx(guess))
    assert "mean over a stage's readable layers" in output and "1 refinement" not in output
    assert " residual " in output and " mlp " not in output
    by_stage = pd.read_csv(run / "logit_lens_stages.csv")
    assert set(by_stage.layers) == {"2 to 2", "3 to 3"} and "mlp" in set(by_stage.component)
    for name in ("summary", "contest", "differences"):
        marks = pd.read_csv(run / f"logit_lens_{name}.csv").groupby("layer").readable.mean()
        assert marks.tolist() == [0, 0, 1, 1]
    for name in ("logit_lens", "logit_lens_contest"):
        assert "not readable" in (run / f"figures/{name}_questions.svg").read_text()

    rows.assign(logprob=guess - 1).to_parquet(run / "logit_lens.parquet")
    assert "beats guessing in no layer" in succeed("logit-lens", "--run", run)


def test_answers_that_part_in_no_token_are_in_no_contest_and_counted(run):
    succeed("logit-lens", "--run", run, "--conditions", "gold")
    rows = table(run, "logit_lens").assign(logprob=-1.0)
    competing = rows.id[rows.differ & (rows.condition == "gold")].unique()
    rows["differ"] &= rows.id != competing[0]
    rows.to_parquet(run / "logit_lens.parquet")
    output = succeed("logit-lens", "--run", run, "--conditions", "gold")
    contest = pd.read_csv(run / "logit_lens_contest.csv").query("condition == 'gold'")
    assert set(contest.n) == {len(competing) - 1}
    assert "whose two answers do not compete" in output and "with no value" not in output


def test_the_limit_counts_known_facts(model, tmp_path, no_figures):
    file = conflicting_facts(model, tmp_path)
    start = "--run", tmp_path / "run", "--model", model, "--cases", file, "--max-new-tokens", 3
    succeed("logit-lens", *start, "--kind", "known", "--limit", 8)
    cases = cases_of(tmp_path / "run").values()
    known = {case["id"] for case in cases if case["known"]}
    measured = set(table(tmp_path / "run", "logit_lens").id)
    assert len(measured) == 8 and measured < known < {case["id"] for case in cases}
