"""A model that has learned nothing must not confirm the papers."""

import pytest

import tiny
from helpers import known_facts, succeed
from knowstream.run.folder import Run
from knowstream.tools.report.claim_table import judge


@pytest.mark.sweep
@pytest.mark.parametrize("draw", range(5))
def test_no_claim_holds_but_that_passages_are_alike(draw, tmp_path, no_figures):
    model = tiny.save(tmp_path / "model", "llama-2", draw=draw)
    facts = known_facts(model, tmp_path)
    run = tmp_path / "run"
    start = "--run", run, "--model", model, "--dataset", "sample", "--dataset", facts
    succeed("all", *start, "--limit", 60, "--max-new-tokens", 4)
    claims, _ = judge(Run(run))
    # A tiny model need not have neurons for W8 and W9, nor a readable lens for W10 and W12.
    assert {*claims.claim[claims.n == ""]} <= {"W8", "W9", "W10", "W12"}
    assert {*claims.claim[claims.verdict == "holds"]} <= {"W4"}
