"""Bad input gets one line that says what to do, and earlier results stay as they are."""

import json
import subprocess
import sys

import pytest
from filelock import FileLock

import tiny
from helpers import OWN_CASES, ROOT, contents, info_of, refused, succeed, table, write_rows
from knowstream.shipped import SCRIPTS

pytestmark = pytest.mark.usefixtures("no_figures")
BUILD = ("build-passages", "--dataset", "sample")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("build-passages", "--dataset", "gone.json"), "There is no file gone.json"),
        (("build-passages", "--dataset", "gone.json", "--overwrite"), "There is no file"),
        ((*BUILD, "--corpus", "gone.tsv"), "There is no file gone.tsv"),
        ((*BUILD, "--model", "./gone", "--overwrite"), "There is no model folder"),
        ((*BUILD, "--model", "no such model", "--overwrite"), "Cannot load the model"),
        ((*BUILD, "--seed", 2), "--overwrite"),
        ((*BUILD, "--attribute-segment", 5), "below 5"),
        ((*BUILD, "--columns", "answers=gld"), "No row has a column `gld`"),
        ((*BUILD, "--columns", "answers"), "--columns takes pairs"),
        ((*BUILD, "--contexts", "generate"), "--writer MODEL"),
        ((*BUILD, "--contexts", "retrieve"), "Add --corpus"),
        ((*BUILD, "--contexts", "file"), "no `context` column"),
        ((*BUILD, "--encoder", "org/name"), "--retriever dense"),
        ((*BUILD, "--rerank", "./gone", "--overwrite"), "Check --rerank"),
        ((*BUILD, "--top-k", 3), "--overwrite"),
        (("attention-flow", "--cases", "gone.jsonl"), "There is no file"),
        (("attention-flow", "--template", "gone.txt"), "There is no file"),
        (("attention-flow", "--dtype", "bfloat16"), "another precision (float32, not bfloat16)"),
        (("attention-flow", "--chat"), "another chat"),
        (("attention-flow", "--device", "cuda:99"), "--device cuda:99 cannot be used"),
        (("attention-flow", "--host", "local"), "without --remote"),
        (("attention-flow", "--remote"), "Give --model a Hub id"),
        (("attention-flow", "--conditions", "golden"), "'golden' is not one of"),
        (("attention-flow", "--conditions", "retrieved"), "no usable case"),
        (("attention-flow", "--limit", 0), "--limit"),
        (("attention-flow", "--stages", "1,2,9"), "from 1 to 3"),
        (("attention-flow", "--stages", "fit"), "needs 8 layers"),
        (("knockout", "--edge", "subject"), "Put it in quotes"),
        (("causal-tracing", "--noise-std", "nan"), "--noise-std"),
        (("kape", "--conditions", "gold,fake"), "compares two conditions"),
        (("deactivate",), "Run 06_kape.py first"),
        (("deactivate", "--neurons", ROOT / "LICENSE"), "not a readable Parquet file"),
        (("all",), "--dataset"),
        (("all", "--dataset", "sample", "--with", "kape --typo"), "--typo"),
    ],
)
def test_a_refusal_leaves_the_run_alone(run, arguments, said):
    succeed("logit-lens", "--run", run, "--limit", 1)
    before = contents(run)
    assert said in refused(*arguments, "--run", run)
    assert contents(run) == before


@pytest.mark.parametrize("step", [*SCRIPTS][1:])
def test_an_analysis_needs_cases_first(tmp_path, step):
    assert "01_build_passages.py" in refused(step, "--run", tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_model_has_to_be_chosen(tmp_path):
    assert "Add --model" in refused(*BUILD, "--run", tmp_path)


def test_an_edge_that_no_case_has(run):
    said = refused("knockout", "--run", run, "--edge", "query>key")
    assert "no usable case" in said and "no causal edge" in said


def test_other_cases_replace_the_runs_only_when_asked(run, own_cases):
    succeed("logit-lens", "--run", run, "--limit", 1)
    (run / "notes.txt").write_text("mine")
    before = contents(run)
    assert "--overwrite" in refused("saliency", "--run", run, "--cases", own_cases)
    assert contents(run) == before
    succeed("saliency", "--run", run, "--cases", own_cases, "--overwrite")
    assert set(table(run, "saliency").id) == {"nile", "mona"}
    assert not list(run.glob("logit_lens*")) and (run / "notes.txt").exists()


def test_a_case_that_is_too_long_is_counted_and_the_rest_go_on(model, tmp_path):
    long = {**OWN_CASES[0], "id": "long", "question": "Is Cairo on it? " * 200}
    file = write_rows(tmp_path / "cases.jsonl", [long, OWN_CASES[0]])
    output = succeed("logit-lens", "--run", tmp_path / "run", "--model", model, "--cases", file)
    assert "longer than the model's 512 tokens" in output
    assert set(table(tmp_path / "run", "logit_lens").id) == {"nile"}


def test_weights_that_changed_are_not_mixed_in(tmp_path, own_cases):
    folder = tiny.save(tmp_path / "model", "llama-2")
    start = ("--run", tmp_path / "run", "--model", folder, "--cases", own_cases)
    succeed("logit-lens", *start)
    tiny.save(folder, "llama-2", intermediate_size=40)
    result = subprocess.run(
        [sys.executable, ROOT / SCRIPTS["saliency"], *start], capture_output=True, text=True
    )
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "has changed since" in result.stderr


def test_neurons_of_another_model_are_refused(run, model_of, own_cases, tmp_path):
    other = ("--run", tmp_path / "other", "--model", model_of("phi-2"), "--cases", own_cases)
    succeed("kape", *other, "--find-share", 1)
    said = refused("deactivate", "--run", run, "--neurons", tmp_path / "other/kape.parquet")
    assert "Make that file again with this model" in said


@pytest.mark.parametrize("name", ["run.json", "cases.jsonl", "logit_lens.parquet"])
def test_a_damaged_file_is_named(run, name):
    (run / name).write_text('{"half": ')
    assert name in refused("logit-lens", "--run", run)


def test_a_newer_format_is_refused(run):
    (run / "run.json").write_text(json.dumps({**info_of(run), "format": 99}))
    assert "Upgrade knowstream" in refused("logit-lens", "--run", run)


def test_two_commands_do_not_write_one_table(run):
    with FileLock(run / ".state/logit_lens.lock"):
        assert "Another command is writing" in refused("logit-lens", "--run", run)
        succeed("saliency", "--run", run, "--limit", 1)


@pytest.mark.parametrize("file", SCRIPTS.values())
@pytest.mark.slow
def test_help_does_not_import_torch(file):
    command = [sys.executable, "-X", "importtime", ROOT / file, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "click" in imported and "torch" not in imported
    assert "This sends the prompts to the host" in " ".join(result.stdout.split())
