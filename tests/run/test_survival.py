"""Nothing computed is lost: kills, full disks, replaced runs and commands that meet."""

import random
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

import faults
import tiny
from helpers import (
    OWN_CASES,
    TABLES,
    assert_same_results,
    cases_of,
    contents,
    info_of,
    invoke,
    quick_only,
    refused,
    succeed,
    table,
    write_rows,
)
from knowstream.model import jobs
from knowstream.model.encode import Encoder
from knowstream.run.folder import Run
from reference import Plain

pytestmark = pytest.mark.usefixtures("no_figures")
SAMPLE = ("--dataset", "sample", "--max-new-tokens", 3, "--ner", "none")
STEPS = {  # its options, and its tables
    "build-passages": ((*SAMPLE, "--limit", 4), ()),
    "attention-flow": ((), ("attention_flow", "attention_contribution")),
    "saliency": ((), ("saliency",)),
    "knockout": ((), ("knockout",)),
    "causal-tracing": (("--samples", 2, "--roles", "last", "--kind", "fact"), ("causal_tracing",)),
    "kape": (("--lowest", 0.2), ("kape",)),
    "deactivate": ((), ("deactivate",)),
    "logit-lens": ((), ("logit_lens",)),
}


def command(step, folder, model):
    return step, "--run", folder, "--model", model, "--batch-tokens", 500, *STEPS[step][0]


def counted(*arguments):
    """Run a command. Gives the number of its events, and the cases that it measured."""
    events, cases = [], []
    with faults.watched(lambda: events.append(1), cases.extend):
        succeed(*arguments)
    return len(events), cases


@pytest.fixture(scope="module")
def unbroken(model, tmp_path_factory):
    """A whole run; and for each step, the folder before it, its events and its cases."""
    root, steps = tmp_path_factory.mktemp("unbroken"), {}
    (root / "run").mkdir()
    for step in STEPS:
        before = shutil.copytree(root / "run", root / step)
        steps[step] = before, *counted(*command(step, root / "run", model))
    return root / "run", steps


def summaries(folder):
    return {file.name for file in folder.glob("*.csv")}


FAULTS = [*[signal.SIGKILL] * 24, *[signal.SIGINT] * 8, *["full"] * 8]


@pytest.mark.parametrize("number", quick_only([0, 1, 5, 27, 39], range(len(FAULTS)), [6]))
def test_the_same_command_goes_on_where_it_stopped(unbroken, model, tmp_path, number):
    (whole, steps), fault, step = unbroken, FAULTS[number], [*STEPS][number % 8]
    (before, events, cases), draws = steps[step], random.Random(number)
    arguments = command(step, shutil.copytree(before, tmp_path / "run"), model)
    # Of each step's three kills, one falls among its last writes.
    at = draws.randrange(events - 8 if number < 8 else 0, events - 2)
    delay = draws.uniform(0, 0.02) if fault == signal.SIGKILL else 0
    code, output, sizes = faults.strike(arguments, fault, at, delay)
    assert code == (-9 if fault == signal.SIGKILL else 1), output
    assert "Traceback" not in output
    assert (faults.TOO_LARGE in output and "free space" in output) == (fault == "full")

    _, again = counted(*arguments)
    assert len(again) <= len(cases) - sum(sizes[:-1])  # the last job may not have been stored
    assert_same_results(tmp_path / "run", whole, STEPS[step][1])
    assert summaries(tmp_path / "run") >= set(
        info_of(whole)["steps"][step.replace("-", "_")]["outputs"]
    )
    assert "Finish it" not in succeed("report", tmp_path / "run")


def test_finished_steps_do_not_import_torch(unbroken, model, tmp_path):
    folder = shutil.copytree(unbroken[0], tmp_path / "run")
    commands = [[*map(str, command(step, folder, model))] for step in STEPS]
    program = (
        "import sys; from knowstream.tools.command import main\n"
        "from knowstream.run.options import Caller\n"
        f"for step in {commands}: main(step, standalone_mode=False, obj=Caller(draws=False))\n"
        "assert 'torch' not in sys.modules"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.count("measured already") == 8


@pytest.mark.slow
def test_a_larger_limit_computes_only_the_new_cases(unbroken, model, tmp_path):
    whole, steps = unbroken
    first = {s: counted(*command(s, tmp_path, model), "--limit", 3)[1] for s in STEPS}
    for step in STEPS:
        _, added = counted(*command(step, tmp_path, model))
        if step == "build-passages":
            assert "lacks the run's newest cases" in succeed("report", tmp_path)
        if step != "deactivate":  # more questions find other neurons, which are a new experiment
            assert first[step] and sorted(first[step] + added) == sorted(steps[step][2]), step
    assert_same_results(tmp_path, whole, set(TABLES) - {"deactivate"})
    assert "newest cases" not in succeed("report", tmp_path)


def test_new_cases_name_the_steps_that_are_out_of_date(run):
    succeed("logit-lens", "--run", run, "--limit", 4)
    said = succeed("build-passages", "--run", run, "--dataset", "sample", "--limit", 5)
    assert "new cases yet: logit-lens." in said
    assert f"Measure them: knowstream logit-lens --run {run}\n" in succeed("report", run)


@pytest.mark.slow
def test_overwrite_leaves_the_old_table_until_the_new_one_is_whole(unbroken, model, tmp_path):
    whole, steps = unbroken
    folder, (_, events, cases) = shutil.copytree(whole, tmp_path / "run"), steps["logit-lens"]
    table(folder, "logit_lens").assign(logit=0.0).to_parquet(folder / "logit_lens.parquet")
    arguments = (*command("logit-lens", folder, model), "--overwrite")
    for fault, at in ((signal.SIGKILL, events // 2), (signal.SIGINT, 6)):
        assert faults.strike(arguments, fault, at)[0] != 0
        assert not table(folder, "logit_lens").logit.any()
    assert 0 < len(counted(*arguments)[1]) < len(cases)
    assert_same_results(folder, whole, ["logit_lens"])
    assert len(counted(*arguments)[1]) == len(cases)  # and once it has finished, it starts over


@pytest.mark.slow
def test_a_replaced_run_is_always_the_old_one_or_the_new_one(model, model_of, own_cases, tmp_path):
    start = ("--cases", own_cases, "--max-new-tokens", 2)
    succeed("logit-lens", "--run", tmp_path / "old", "--model", model, *start)
    succeed("saliency", "--run", tmp_path / "old")
    replace = ("logit-lens", "--model", model_of("phi-2"), *start, "--overwrite", "--run")
    events, cases = counted(*replace, shutil.copytree(tmp_path / "old", tmp_path / "new"))
    assert not (tmp_path / "new/saliency.parquet").exists()
    seen = []
    for at in (events // 2, *range(events - 16, events, 3)):
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(at))
        faults.strike((*replace, folder), signal.SIGKILL, at)
        seen.append("old" if Run(folder).info["model"] == str(model) else "new")
        assert_same_results(folder, tmp_path / seen[-1], ["logit_lens"])
        assert summaries(folder) == summaries(tmp_path / seen[-1])
        if seen[-1] == "old":
            assert len(counted(*replace, folder)[1]) < len(cases)
            assert_same_results(folder, tmp_path / "new", ["logit_lens"])
    assert set(seen) == {"old", "new"}


@pytest.mark.slow
def test_all_replaces_a_run_after_its_last_step(unbroken, model_of, tmp_path):
    folder = shutil.copytree(unbroken[0], tmp_path / "run")
    start = ("all", "--model", model_of("phi-2"), *SAMPLE[:4], "--limit", 2)
    start += ("--with", "causal-tracing --samples 1", "--with", "build-passages --ner none")
    events, cases = counted(*start, "--run", tmp_path / "fresh")
    faults.strike((*start, "--run", folder, "--overwrite"), signal.SIGKILL, events * 3 // 4)
    assert_same_results(folder, unbroken[0])
    assert len(counted(*start, "--run", folder, "--overwrite")[1]) < len(cases) / 2
    names = [name for name in TABLES if (tmp_path / f"fresh/{name}.parquet").exists()]
    assert_same_results(folder, tmp_path / "fresh", names)
    assert summaries(folder) == summaries(tmp_path / "fresh") and (folder / "report.html").exists()


@pytest.mark.parametrize(
    ("option", "named"),
    [(("--dtype", "bfloat16"), "precision (float32, not bfloat16)"), (("--chat",), "another chat")],
)
def test_what_differs_is_named(run, option, named):
    before = contents(run)
    assert named in refused("knockout", "--run", run, *option)
    assert contents(run) == before


def test_a_command_whose_run_is_replaced_meanwhile_adds_nothing(run, model_of, own_cases):
    replace = ("saliency", "--run", run, "--model", model_of("phi-2"), "--cases", own_cases)
    pending = [(*replace, "--overwrite")]

    def meanwhile(keys):
        if pending:
            assert faults.strike(pending.pop(), signal.SIGINT, None)[0] == 0

    with faults.watched(finished=meanwhile):
        assert "has replaced the run" in refused("logit-lens", "--run", run)
    assert not list(run.rglob("logit_lens*.parquet")) and len(table(run, "saliency"))


@pytest.mark.slow
def test_commands_at_once(unbroken, model, tmp_path):
    """Two of one step, and one each of two others."""
    folder = shutil.copytree(unbroken[1]["attention-flow"][0], tmp_path / "run")
    steps = ("knockout", "knockout", "saliency", "logit-lens")
    with ThreadPoolExecutor(4) as pool:
        ended = [*pool.map(lambda s: faults.strike(command(s, folder, model), 0, None), steps)]
    failed = [output for code, output, _ in ended if code]
    assert len(failed) <= 1 and all("Another command is writing knockout" in o for o in failed)
    assert_same_results(folder, unbroken[0], ["knockout", "saliency", "logit_lens"])
    assert set(info_of(folder)["steps"]) == {"build_passages", "knockout", "saliency", "logit_lens"}


def test_a_case_with_values_that_are_not_finite_is_recorded(tmp_path, monkeypatch):
    """One token's embedding is infinite, and it slips into one case after step 01."""
    folder = tiny.save(tmp_path / "model", "llama-2")
    weights = load_file(folder / "model.safetensors")
    infinite = Plain(folder).tokenizer.encode("%")[-1]
    weights["model.embed_tokens.weight"][infinite] = torch.inf
    save_file(weights, folder / "model.safetensors")
    rows = [{**OWN_CASES[0], "id": n, "question": f"{n}. Which river is in Cairo?"} for n in "abc"]
    rows.append({**OWN_CASES[0], "id": "d", "passage": "Cairo % lies on the Nile."})
    start = ("--run", tmp_path / "run", "--model", folder, "--max-new-tokens", 2)
    said = succeed("logit-lens", *start, "--cases", write_rows(tmp_path / "in.jsonl", rows))
    assert "logits were not finite" in said and ("d", "gold") not in cases_of(tmp_path / "run")

    def encode(self, case, encode=Encoder.encode):
        tokens = encode(self, case)
        if case.key[:2] == ("b", "gold"):
            tokens.prompt[tokens.spans["context"][1]] = infinite
        return tokens

    monkeypatch.setattr(Encoder, "encode", encode)
    for step in ("attention-flow", "saliency", "knockout", "causal-tracing"):
        assert "a value was not finite" in succeed(step, *start), step
        gold = table(tmp_path / "run", step.replace("-", "_")).query("condition == 'gold'")
        assert set(gold.id) == {"a", "c"} and gold.notna().all(axis=None), step
    assert "a value was not finite" in succeed("kape", *start, "--find-share", 1)
    assert table(tmp_path / "run", "kape").p_ek.max() == 1


def test_a_case_that_does_not_fit_in_memory_does_not_stop_the_others(run, monkeypatch):
    heavy = next(key for key in cases_of(run) if key[1] == "gold" and "question" in key[0])

    def work(model, job, work=jobs.work):
        def measure(model, cases, cells, **settings):
            if heavy in [case.key[:2] for case in cases]:
                raise MemoryError
            return job["measure"](model, cases, cells, **settings)

        return work(model, {**job, "measure": measure})

    with monkeypatch.context() as patch:
        patch.setattr(jobs, "work", work)
        result = invoke("logit-lens", "--run", run)
    assert result.exit_code == 1 and f"even on one case ({' '.join(heavy)})" in result.output
    assert [key[1:3] for key in counted("logit-lens", "--run", run)[1]] == [heavy]


def test_random_choices_do_not_depend_on_order_or_company(model, tmp_path):
    rows = [{**OWN_CASES[0], "id": n, "question": f"{n}. Which river is in Cairo?"} for n in "abc"]
    for name, cases in (("all", rows), ("two", rows[:0:-1])):
        (tmp_path / name).mkdir()
        start = ("--run", tmp_path / name / "run", "--model", model, "--max-new-tokens", 2)
        start += ("--cases", write_rows(tmp_path / name / "in.jsonl", cases))
        succeed("knockout", *start)
        succeed("causal-tracing", *start, "--samples", 2, "--noise-std", 1, "--roles", "last")
    for name, column in (("knockout", "logp_cut"), ("causal_tracing", "p_restored")):
        ours, theirs = (
            table(tmp_path / n / "run", name).query("id != 'a'") for n in ("all", "two")
        )
        assert list(ours[column]) == pytest.approx(list(theirs[column]), rel=1e-4)
