"""--dry-run changes nothing on disk. test_fast_paths.py checks what it counts."""

import shutil
from types import SimpleNamespace

import pytest
from traffic_counter import counting

import knowstream as ks
from helpers import OWN_CASES, contents, refused, succeed, write_rows
from knowstream.model import estimate, jobs
from knowstream.model.load import load
from knowstream.run.by_variants import Measurement
from knowstream.shipped import script

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture(scope="module")
def facts(tmp_path_factory, model):
    """A run of one cloze fact, which 03 and 06 to 08 do not take."""
    folder = tmp_path_factory.mktemp("facts")
    cases = write_rows(folder / "mine.jsonl", OWN_CASES[1:2])
    start = ("--run", folder / "run", "--model", model, "--max-new-tokens", 2)
    succeed("patching", *start, "--cases", cases, "--donor", "closed_book", "--span", "last")
    return folder / "run"


def test_a_dry_run_calls_only_a_measured_step_measured(facts, tmp_path):
    run = shutil.copytree(facts, tmp_path / "run")
    succeed("knockout", "--run", run)
    before = contents(run)
    assert "measured already" in succeed("knockout", "--run", run, "--dry-run")
    said = succeed("saliency", "--run", run, "--dry-run")
    assert "saliency has no usable case" in said and "measured already" not in said
    assert f"{run / 'kape.parquet'}" in refused("deactivate", "--run", run, "--dry-run")
    shards = [succeed("attention-flow", "--run", run, "--dry-run", f"--shard={n}/2") for n in "01"]
    assert sum("This shard has nothing" in said for said in shards) == 1
    said = succeed("all", "--run", run, "--cases", facts.parent / "mine.jsonl", "--dry-run")
    assert said.count("has no usable case") == 4 and "measured already" not in said
    assert contents(run) == before


def test_a_dry_run_knows_which_cases_a_step_would_skip(model, tmp_path):
    # 04 takes this question, but it has no key: its passage has no word.
    cases = write_rows(tmp_path / "mine.jsonl", [{"question": "Who?", "passage": "?!"}])
    start = ("--run", tmp_path / "run", "--model", model, "--max-new-tokens", 2)
    succeed("attention-flow", *start, "--cases", cases)
    said = succeed("knockout", *start, "--dry-run")
    assert "all were skipped" in said and "measured already" not in said


def test_a_dry_run_on_a_server_prices_the_sandbox_by_what_the_counter_finds(model_of):
    model = load.__wrapped__(str(model_of("llama-3")), None, "cpu", "bfloat16").model
    case = ks.Tokens(("", "", ""), [*range(20, 120)])
    windows = [range(layer, layer + 1) for layer in range(model.layers)]
    case.variants = [ks.Variant(case, edges=([5], [*range(60, 100)]), answer=[7], windows=windows)]
    engine = SimpleNamespace(loaded=SimpleNamespace(model=model), hosted=False)
    engine.options = SimpleNamespace(remote=True, batch_tokens=0)
    task = Measurement(engine, print, script("saliency").trace_ablation).task("test")
    runner = jobs.Runner(model, 0, "bfloat16", caches=False)
    list(runner.map(task, [(case, [])]))  # The self-check is not to be counted.
    with counting() as traffic:
        list(runner.map(task, [(case, [])]))

    dry = estimate.DryRunner(model, 0, "bfloat16", SimpleNamespace(job_seconds=1200))
    list(dry.map(task, [(case, [])]))
    (priced,) = dry.estimates
    assert 0.4 < priced["sandbox GB"] * 1e9 / traffic.bytes < 2
    computing = priced["passes"] * dry.rates[0] + priced["tokens"] * dry.rates[1]
    assert priced["seconds"] - computing == pytest.approx(priced["sandbox GB"] / 0.3)
