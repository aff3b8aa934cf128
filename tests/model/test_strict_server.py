"""A real NDIF server that runs models in bfloat16 and ends jobs after 20 seconds."""

import os
import shutil
import time

import pytest
import torch

import tiny
from helpers import info_of, refused, succeed, table
from knowstream.model.jobs import Runner, Task
from knowstream.model.load import load
from knowstream.model.remote import Server
from knowstream.model.tokens import Tokens

pytestmark = [pytest.mark.strict_server, pytest.mark.usefixtures("no_figures")]


@pytest.fixture(scope="module")
def llama():
    return tiny.publish("tiny/llama", "llama-2")


def test_results_are_close_to_a_local_run_in_bfloat16(llama, own_cases, tmp_path, trusted):
    """Two builds of torch round differently, which can flip an answer; a given key cannot flip."""
    start = ("all", "--model", llama, "--cases", own_cases, "--max-new-tokens", 3)
    start += ("--with", "causal-tracing --samples 2 --limit 1")
    succeed(*start, "--run", tmp_path / "there", "--remote")
    succeed(*start, "--run", tmp_path / "here", "--dtype", "bfloat16")
    assert info_of(tmp_path / "there")["precision"] == "bfloat16"
    for name, column in (("attention_flow", "value"), ("knockout", "logp_cut")):
        there, here = (table(tmp_path / run, name) for run in ("there", "here"))
        assert set(there.precision) == {"bfloat16"}
        assert list(there[column]) == pytest.approx(list(here[column]), rel=0.03, abs=0.01)


def test_an_ordinary_key_scores_in_bfloat16(llama, own_cases, tmp_path, comparing):
    """The sandbox has no weights, so the job gets the unembedding matrix by calling the head."""
    here, there = tmp_path / "here", tmp_path / "there"
    succeed("logit-lens", "--model", llama, "--cases", own_cases, "--run", here, "--dtype=bfloat16")
    succeed("knockout", "--run", shutil.copytree(here, there), "--remote")
    succeed("knockout", "--run", here)
    theirs, ours = table(there, "knockout"), table(here, "knockout")
    assert set(theirs.ran_on) == {os.environ["NDIF_HOST"]} and set(theirs.precision) == {"bfloat16"}
    for column in ("logp_clean", "logp_cut"):
        assert list(theirs[column]) == pytest.approx(list(ours[column]), rel=0.03, abs=0.01)


def test_a_float32_run_is_not_continued_in_bfloat16(llama, own_cases, tmp_path, trusted):
    succeed("logit-lens", "--model", llama, "--cases", own_cases, "--run", tmp_path)
    assert "never mixes precisions" in refused("knockout", "--run", tmp_path, "--remote")


def greedy(model, cases, cells):
    torch.empty(2**60 if len(cases) > 2 else 1, dtype=torch.uint8)
    return [{"batch": len(cases)}]


def slow(model, cases, cells):
    for _ in range(250 if len(cases) > 2 else 0):
        time.sleep(0.1)
    return [{"batch": len(cases)}]


# The time limit comes last: a job that was ended can hold up the queue.
@pytest.mark.parametrize(("measure", "lack"), [(greedy, "memory"), (slow, "time")])
def test_a_batch_that_is_too_large_is_halved(llama, tmp_path, trusted, capsys, measure, lack):
    server = Server(os.environ["NDIF_HOST"], llama, tmp_path, 600, 120)
    runner = Runner(load(llama, None, None, None).model, 256, None, server)
    items = [(Tokens((str(n), "gold", ""), [5] * 64), []) for n in range(4)]
    rows = [row for _, rows in runner.map(Task("test", measure), items) for row in rows]
    assert rows == [{"batch": 2}, {"batch": 2}]
    assert f"out of {lack}; going on with --batch-tokens 128" in capsys.readouterr().err
    assert (server.job_seconds == 10) == (lack == "time")
