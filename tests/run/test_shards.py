"""Shards and launchers give the tables of a single run."""

import re
import shutil
import socket
import subprocess
import sys

import pytest

import faults
from helpers import ROOT, assert_same_results, contents, refused, succeed, table
from knowstream.run.shards import Shard, find_shard
from knowstream.shipped import SCRIPTS

pytestmark = pytest.mark.usefixtures("no_figures")
SAMPLE = ("--dataset", "sample", "--limit", 4, "--max-new-tokens", 3)
OPTIONS = {
    "build-passages": (*SAMPLE, "--ner", "none"),
    "causal-tracing": ("--samples", 2, "--roles", "last_subject,last", "--kind", "fact"),
    "kape": ("--lowest", 0.2),
}
ALL = ("all", *SAMPLE, "--with", "build-passages --ner none")
ALL += ("--with", "causal-tracing --samples 2", "--with", "kape --lowest 0.2")


@pytest.fixture(scope="module")
def single(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("single")
    with faults.watched():
        succeed(*ALL, "--model", model, "--run", folder)
    return folder


def test_three_shards_in_any_order(single, model, tmp_path):
    for step in (name.replace("_", "-") for name in SCRIPTS):
        shares, said = [], []
        for index in (2, 0, 1):
            shares.append([])
            with faults.watched(finished=shares[-1].extend):
                start = (step, "--run", tmp_path, "--model", model, *OPTIONS.get(step, ()))
                said.append(succeed(*start, "--shard", f"{index}/3"))
        measured = [case for share in shares for case in share if case[0] != "sigma"]
        assert len(measured) == len(set(measured)) > max(map(len, shares)) - 1, step
        # Only a shard that finds every case measured summarises, even if it had none itself.
        for turn, output in enumerate(said):
            assert "Wrote in" not in output or not any(shares[turn + 1 :]), step
        assert "Wrote in" in said[-1], step
        assert step in ("kape", "deactivate") or "Shard 2/3 is done" in said[0]
    assert_same_results(tmp_path, single)
    assert (tmp_path / "cases.jsonl").read_text() == (single / "cases.jsonl").read_text()
    assert table(tmp_path, "kape").equals(table(single, "kape"))
    succeed("report", tmp_path)
    assert {f.name for f in tmp_path.glob("*.csv")} == {f.name for f in single.glob("*.csv")}


@pytest.mark.slow
def test_tasks_of_all_need_not_run_at_the_same_time(single, model, tmp_path):
    start = (*ALL, "--model", model, "--run", tmp_path, "--shard")
    assert "The last shard to finish" in succeed(*start, "1/2")
    assert not (tmp_path / "report.html").exists()
    assert "Report: " in succeed(*start, "0/2")
    assert_same_results(tmp_path, single)


def test_a_command_without_shards_computes_what_they_left(single, tmp_path):
    folder = shutil.copytree(single, tmp_path / "run")
    (folder / "saliency.parquet").unlink()
    succeed("saliency", "--run", folder, "--shard", "0/2")
    measured = []
    with faults.watched(finished=measured.extend):
        succeed("saliency", "--run", folder)
    assert 0 < len(measured) < table(single, "saliency").groupby(["id", "condition"]).ngroups
    assert_same_results(folder, single, ["saliency"])


def test_shards_overwrite_a_table_together(single, tmp_path):
    folder = shutil.copytree(single, tmp_path / "run")
    table(folder, "saliency").assign(value=0.0).to_parquet(folder / "saliency.parquet")
    succeed("saliency", "--run", folder, "--overwrite", "--shard", "0/2")
    assert not table(folder, "saliency").value.any()
    succeed("saliency", "--run", folder, "--overwrite", "--shard", "1/2")
    assert_same_results(folder, single, ["saliency"])


def test_shards_do_not_replace_cases(run):
    before = contents(run)
    said = refused("build-passages", "--run", run, *SAMPLE, "--overwrite", "--shard", "0/2")
    assert "new --run folder" in said and contents(run) == before


def launch(launcher, *arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    start = [sys.executable, "-m", launcher, "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*start, f"--master-port={port}", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.mark.slow
def test_two_torchrun_processes(single, model, tmp_path):
    arguments = (*ALL, "--model", model, "--run", tmp_path)
    launch("torch.distributed.run", "-m", "--", "knowstream", *arguments)
    assert_same_results(tmp_path, single)
    assert table(tmp_path, "kape").equals(table(single, "kape"))
    assert (tmp_path / "report.html").exists() and list(tmp_path.glob("figures/logit_lens*.png"))
    assert len(list(tmp_path.glob(".state/knockout-?-of-2.lock"))) == 2


@pytest.mark.slow
def test_torchrun_on_a_script_with_its_own_cases(model, own_cases, tmp_path):
    start = ("--model", model, "--cases", own_cases, "--max-new-tokens", 3, "--run")
    launch("torch.distributed.run", "--", ROOT / SCRIPTS["saliency"], *start, tmp_path / "two")
    succeed("saliency", *start, tmp_path / "one")
    assert_same_results(tmp_path / "two", tmp_path / "one", ["saliency"])


def test_a_launcher_divides_its_tasks_share(monkeypatch):
    ids, shares = [str(n) for n in range(20)], []
    for rank in "01":
        for name, value in (("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", "2")):
            monkeypatch.setenv(name, value)
        shares.append(find_shard("1/3").of(ids))
    assert shares[0] | shares[1] == Shard(1, 3).of(ids) and not shares[0] & shares[1]


@pytest.mark.parametrize("shard", ["2/2", "1", "0/0", "-1/2", "a/b"])
def test_a_wrong_shard_is_refused(run, shard):
    assert "I from 0 to N - 1" in refused("saliency", "--run", run, f"--shard={shard}")


def test_a_dry_run_counts_one_shards_work_in_every_step(model, own_cases, tmp_path):
    def cases(*start):
        said = succeed(*start, "--model", model, "--run", tmp_path / "new", "--dry-run")
        return int(re.search(r"saliency +(\d+)", said)[1])

    for start in (ALL, ("saliency", "--cases", own_cases)):
        shares = [cases(*start, "--shard", shard) for shard in ("0/2", "1/2")]
        assert sum(shares) == cases(*start) and all(shares)
    assert not (tmp_path / "new").exists()


def test_shards_that_differ_are_told_so(model, tmp_path):
    start = ("build-passages", "--run", tmp_path, "--model", model, *OPTIONS["build-passages"])
    assert "another shard" not in succeed(*start, "--shard", "0/2")
    assert "another precision," in succeed(*start, "--shard", "1/2", "--dtype", "bfloat16")
    assert "input or options" in succeed(*start, "--shard", "1/2", "--segments", 3)


def test_half_an_experiment_is_named_until_it_is_whole(run):
    other = ("saliency", "--run", run, "--method", "gradient_summed")
    succeed(*other, "--shard", "0/2")
    assert re.search(r"gradient_summed: \d of \d cases", succeed("saliency", "--run", run))
    succeed("report", run)
    assert "gradient_summed: " in (run / "report.html").read_text()
    assert "unfinished" not in succeed(*other) + succeed("saliency", "--run", run)


def test_a_shard_draws_the_summaries_that_are_new(single, tmp_path):
    start = ("saliency", "--run", shutil.copytree(single, tmp_path / "run"), "--shard", "0/2")
    assert "key_source_constrained.csv" in succeed(*start, "--key-source", "constrained")


def test_overwritten_counts_do_not_come_back(run):
    succeed("kape", "--run", run)
    old = set(run.glob(".state/parts/sums-*/*"))
    succeed("kape", "--run", run, "--overwrite")
    assert old and not any(file.exists() for file in old)
