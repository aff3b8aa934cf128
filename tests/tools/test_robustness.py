"""`knowstream robustness`: its verdicts on made-up tables, and its measurements on a tiny model."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest

import planted
import tiny
from helpers import (
    assert_same_results,
    cases_of,
    contents,
    known_facts,
    refused,
    succeed,
    table,
)
from knowstream.cases.documents import SAMPLE
from knowstream.run.folder import Run
from knowstream.tools.report import robustness
from knowstream.tools.report.claim_table import examine, judge
from knowstream.tools.report.evidence import Evidence
from knowstream.tools.report.paper_claims import CLAIMS, tracing_of
from knowstream.tools.robustness.choices import CHOICES, NO_EXAMPLES, recipe_of
from knowstream.tools.robustness.sweep import changes

pytestmark = pytest.mark.usefixtures("no_figures")
SOME = ["W1", "W2", "W8", "G1"]


def outcomes(run, **others):
    alternatives = [
        robustness.Alternative(kind, kind, dict.fromkeys(SOME, Evidence(other)))
        for kind, other in others.items()
    ]
    claims, tests = robustness.judge(SOME, Evidence(run), alternatives, None)
    assert (tests[tests.shown].groupby("claim").size() == 1 + len(others)).all()
    return set(claims.robustness), tests


def test_a_verdict_is_robust_or_depends_on_a_named_choice(tmp_path):
    true, false, none = (planted.run(tmp_path / str(sign), sign) for sign in (1, -1, 0))
    assert outcomes(true, prompt=true, key=true)[0] == outcomes(false, key=false)[0] == {"robust"}
    assert outcomes(true, prompt=true, key=none)[0] == {"depends on key"}
    assert outcomes(none, prompt=none)[0] == {"undecided"}
    assert outcomes(true)[0] == {"no choice applies"}
    verdicts, tests = outcomes(true, prompt=false, key=none)
    assert verdicts == {"depends on prompt, key"}
    assert tests.query("claim == 'W1'").change_mean.tolist()[1:] == pytest.approx(
        [1.1 / 1.2 - 1.32, -0.22]
    )


def with_flow(folder, *by_stage):
    """A run whose flows have these means in the four stages of its eight layers."""
    run, flows = planted.run(folder, 1), table(folder, "attention_flow")
    flows["value"] = flows.noise + np.array(by_stage)[flows.layer // 2]
    flows.to_parquet(folder / "attention_flow.parquet")
    return Evidence(run)


@pytest.mark.parametrize(
    ("before", "after", "outcome", "shown"),
    [
        ((10, 0, 20, 30), (30, 0, 20, 10), "depends on prompt", "stage 1"),  # another test fails
        ((10, 0, 20, 30), (30, 0, 20, 40), "robust", "stage 4"),  # one test fails both times
        ((20, 0, 22, 30), (10, 0, 22, 20), "depends on prompt", "stage 4"),  # it stops failing
    ],
)
def test_a_failure_is_followed_to_its_test(tmp_path, before, after, outcome, shown):
    ours, theirs = with_flow(tmp_path / "a", *before), with_flow(tmp_path / "b", *after)
    choice = robustness.Alternative("chat", "prompt", {"W3": theirs})
    claims, tests = robustness.judge(["W3"], ours, [choice], None)
    assert (claims.verdict[0], claims.robustness[0]) == ("fails", outcome)
    assert set(tests.test[tests.shown]) == {f"ka, stage 3 / {shown}"}


def test_a_robust_failure_needs_one_test_that_fails_under_every_choice(tmp_path):
    ours = with_flow(tmp_path / "both", 30, 0, 20, 30)
    choices = [
        robustness.Alternative(name, "prompt", {"W3": with_flow(tmp_path / name, *flows)})
        for name, flows in (("first", (30, 0, 20, 10)), ("last", (10, 0, 20, 30)))
    ]
    assert robustness.judge(["W3"], ours, choices[:1], None)[0].robustness[0] == "robust"
    assert robustness.judge(["W3"], ours, choices, None)[0].robustness[0] == "undecided"


def test_a_choice_that_was_not_tried_is_named(tmp_path):
    evidence = Evidence(planted.run(tmp_path, 1))
    tried = robustness.Alternative("chat", "prompt", {"W1": evidence})
    untried = robustness.Alternative("stated-key", "key", {"W1": None, "W2": None})
    claims, _ = robustness.judge(["W1", "W2"], evidence, [tried, untried], None)
    assert claims.robustness.tolist() == ["robust so far (1 of 2 choices tried)", "not tried"]
    assert claims.choices[0] == "chat: holds; stated-key: not tried"


def test_a_choice_counts_only_where_it_changes_the_claims_cases(tmp_path):
    run, built = (planted.run(tmp_path / name, 1) for name in "ab")
    next(case for case in built.cases if case.condition == "fake").external_answer = "Oslo"
    key, corruption = CHOICES["stated-key"], CHOICES["corrupt-context"]
    assert changes(key, "W4", built, run) and not changes(key, "W1", built, run)
    assert not changes(corruption, "G1", built, run)
    next(c for c in built.cases if c.known and c.condition == "gold").spans["context_subject"] = []
    assert changes(corruption, "G1", built, run)


def test_a_control_takes_the_runs_own_tracing(tmp_path):
    run, other = (planted.run(tmp_path / name, 1) for name in "ab")
    rows = table(other.path, "causal_tracing")
    rows.assign(samples=3).to_parquet(other.path / "causal_tracing.parquet")
    assert examine(Evidence(other), "G1").verdict == "holds"
    assert examine(Evidence(other, tracing=tracing_of(run)), "G1").verdict == "not run"


def test_fewer_questions_are_no_dependence(tmp_path):
    many, few = (planted.run(tmp_path / str(count), 1, count) for count in (40, 12))
    assert outcomes(many, prompt=few)[0] == {"undecided"}


def test_other_borders_regroup_the_layers(tmp_path):
    run = planted.run(tmp_path, 1)
    flows = table(tmp_path, "attention_flow")
    flows["value"] = 10 + flows.noise + 5 * (flows.layer == 5)  # the last layer of stage 3
    flows.to_parquet(tmp_path / "attention_flow.parquet")
    output = succeed(
        "robustness",
        "--run",
        tmp_path,
        "--claims",
        "W3",
        "--choices",
        "later-stages",
    )
    assert re.search(
        r"W3 +holds +depends on stages +.*earlier-stages: fails; later-stages: holds", output
    )
    assert (tmp_path / "figures/robustness.pdf").read_bytes().startswith(b"%PDF")
    assert judge(Run(tmp_path))[0].set_index("claim").robustness["W3"] == "depends on stages"
    succeed("report", tmp_path, "--viewed", 0)
    assert "effect under each choice" in (tmp_path / "report.html").read_text()
    flows.eval("value = value + 1").to_parquet(tmp_path / "attention_flow.parquet")
    assert judge(Run(run.path))[0].set_index("claim").robustness["W3"] == "out of date"


def test_a_run_without_results_is_told_so(run, tmp_path):
    assert "Leave --claims out" in refused("robustness", "--run", run, "--overwrite", "--claims=W1")
    assert "measured none" in refused("robustness", "--run", run)
    assert "holds no run" in refused("robustness", "--run", tmp_path / "none")


@pytest.mark.slow
def test_each_choice_equals_the_commands_that_a_user_would_give(tmp_path):
    model = tiny.save(tmp_path / "model", "llama-2", num_hidden_layers=8)  # so that stages can move
    run, inner, facts = tmp_path / "run", tmp_path / "run/robustness", known_facts(model, tmp_path)
    start = ("--model", model, "--max-new-tokens", 2, "--seed", 3)
    data = ("--dataset", SAMPLE / "questions.jsonl", "--dataset", facts, "--limit", 4)
    tracing = ("--kind=known", "--roles=last_subject", "--components=residual", "--samples=2")
    succeed(
        "all",
        "--run",
        run,
        *start,
        *data,
        "--with",
        " ".join(["causal-tracing", *tracing]),
        "--with",
        "kape --order lape --lowest 0.2 --find-share 0.8",
    )
    before = contents(run)
    priced = succeed("robustness", "--run", run, "--dry-run")
    assert contents(run) == before
    assert "other-subjects: causal_tracing" in priced and "chat: deactivate" in priced

    said = succeed("robustness", "--run", run, "--choices", "chat", "--limit", 2, "--claims", "W1")
    assert "no-examples: not tried; chat: undecided" in said
    assert table(inner / "chat", "attention_flow").id.nunique() == 2
    succeed("robustness", "--run", run)
    as_run = {"examples", "no-chat", "response-key", "on-subject"}
    assert {folder.name for folder in inner.iterdir()} == CHOICES.keys() - as_run
    assert pd.read_csv(run / "robustness.csv").claim.tolist() == [*CLAIMS]
    assert all(contents(run)[name] == before[name] for name in before if name.suffix == ".parquet")
    assert "measured already" in succeed("robustness", "--run", run, "--dry-run")
    assert "not tried" not in (run / "robustness.csv").read_text()
    assert "--contexts on-subject --segments 5" in judge(Run(run))[0].note.iloc[-1]
    succeed("build-passages", "--run", tmp_path / "second", *start, "--cases-from", run)
    assert recipe_of(Run(tmp_path / "second")) == recipe_of(Run(run)) != {}

    (tmp_path / "short.txt").write_text(NO_EXAMPLES)
    again = ("--cases-from", run)
    for name, building in {
        "no-examples": (*again, "--template", tmp_path / "short.txt"),
        "chat": (*again, "--chat"),
        "stated-key": (*again, "--key", "stated"),
        "other-subjects": ("--dataset", facts, "--limit", 4, "--contexts", "other-subjects"),
        "one-sentence": ("--dataset", facts, "--limit", 4, "--segments", 1),
    }.items():
        succeed("build-passages", "--run", tmp_path / name, *start, *building)
        theirs = cases_of(tmp_path / name)
        for key, case in cases_of(inner / name).items():
            assert all(case[field] == theirs[key][field] for field in ("prompt", "target")), name
    by_hand = shutil.copytree(run, tmp_path / "by hand", ignore=shutil.ignore_patterns("*.parquet"))
    succeed(
        "causal-tracing",
        "--run",
        by_hand,
        *tracing,
        "--corrupt-context",
        "--conditions=closed_book,gold,random",
    )
    assert_same_results(inner / "corrupt-context", by_hand, ["causal_tracing"])
    assert set(table(inner / "later-stages", "knockout").sweep) == {"stages 3,5,7"}
