"""--remote against a real NDIF server. `make test-remote` starts one, with an ordinary key set.

This server withholds KV caches from an ordinary key's jobs, as NDIF's code after 0.1.2 does.
"""

import importlib
import json
import math
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import nnsight
import numpy as np
import pandas as pd
import pytest
import torch
from nnsight import CONFIG
from nnsight.intervention.backends.remote import RemoteBackend, RemoteError
from nnsight.modeling.transformers import TransformersModel
from transformers import DynamicCache

import knowstream as ks
import test_gates
import test_own_traces as own
import tiny
from helpers import (
    ROOT,
    assert_same_results,
    cases_of,
    conflict_run,
    conflicting_facts,
    contents,
    info_of,
    invoke,
    refused,
    succeed,
    table,
    write_rows,
)
from knowstream.model import jobs, remote
from knowstream.model.load import TASK, load, wrap
from knowstream.run.folder import Run
from knowstream.shipped import SCRIPTS
from own_traces import SLOW, as_command, command

pytestmark = [pytest.mark.server, pytest.mark.usefixtures("no_figures")]
SAMPLE = ("--dataset", "sample", "--max-new-tokens", 3)
SMALL = (
    "--with",
    "causal-tracing --samples 2 --limit 1 --roles all",
    "--with",
    "kape --lowest 0.2",
)
ABLATION = ("--with", "saliency --method ablation")


@pytest.fixture(scope="module")
def llama():
    return tiny.publish("tiny/llama", "llama-3", num_hidden_layers=4)


@pytest.fixture
def traffic(monkeypatch):
    """The ids of the jobs that are submitted, and the size of each result."""
    seen = {"jobs": [], "bytes": []}
    submit, finalize = RemoteBackend.submit, RemoteBackend.finalize

    def submitting(self, tracer):
        submit(self, tracer)
        seen["jobs"].append(self.job_id)

    def finalizing(self, content):
        seen["bytes"].append(len(content))
        return finalize(self, content)

    monkeypatch.setattr(RemoteBackend, "submit", submitting)
    monkeypatch.setattr(RemoteBackend, "finalize", finalizing)
    return seen


@pytest.fixture
def blocking(monkeypatch):
    """For jobs that nnsight itself submits and waits for."""
    monkeypatch.setattr(CONFIG.API, "APIKEY", os.environ["NDIF_API_KEY"])
    monkeypatch.setattr(CONFIG.APP, "REMOTE_LOGGING", False)


def test_the_server_withholds_and_refuses_caches(llama, blocking):
    net, ids = load(llama, None, None, None).model.net, torch.tensor([[11, 23, 5]])
    options = {"input_ids": ids, "max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    with net.session(remote=True):
        seen = nnsight.save({})
        with net.trace(input_ids=ids, use_cache=True):
            cache = net.output.past_key_values
            try:
                seen["read"] = str(cache.get_seq_length())
            except RuntimeError as error:
                seen["read"] = str(error)
        # A layer's inputs hold the cache, and each read is written back to the model.
        with net.generate(**options) as tracer:
            for _ in tracer.iter[:4]:
                seen["handed"] = type(net.model.layers[1].inputs[1]["past_key_values"]).__name__
            seen["tokens"] = tracer.result.tolist()
        with net.generate(**options, use_cache=False) as tracer:
            seen["tokens without a cache"] = tracer.result.tolist()
    assert "stays on the host" in seen["read"] and seen["handed"] == "CacheStandIn"
    assert seen["tokens"] == seen["tokens without a cache"]
    with pytest.raises(RemoteError, match="takes no KV cache"):  # noqa: SIM117
        with net.trace(input_ids=ids, past_key_values=DynamicCache(), remote=True):
            nnsight.save(net.output.logits)


def test_all_eight_scripts_with_an_ordinary_key(llama, tmp_path):
    start = ("all", "--model", llama, *SAMPLE, "--limit", 3, *SMALL)
    output = succeed(*start, "--run", tmp_path / "there", "--remote")
    succeed(*start, "--run", tmp_path / "here", *ABLATION)
    assert_same_results(tmp_path / "there", tmp_path / "here")
    assert "no gradients. Use --method ablation" in output
    assert set(table(tmp_path / "there", "knockout").ran_on) == {os.environ["NDIF_HOST"]}
    key = os.environ["NDIF_API_KEY"]
    assert key not in output
    assert not any(key.encode() in content for content in contents(tmp_path / "there").values())


def test_all_eight_scripts_from_a_wheel(installed_wheel, tmp_path):
    """On Gemma 2, whose attention runs eagerly."""
    start = ("all", "--model", tiny.publish("tiny/gemma", "gemma-2"), *SAMPLE, "--limit", 3, *SMALL)
    installed_wheel(*start, "--run", tmp_path / "there", "--remote", *ABLATION)
    succeed(*start, "--run", tmp_path / "here", *ABLATION)
    assert_same_results(tmp_path / "there", tmp_path / "here")


def test_an_adapter_from_the_hub(llama, own_cases, tmp_path):
    adapter = tiny.save_adapter(Path(os.environ["KNOWSTREAM_TEST_HUB"], "tiny/lora"), llama)
    start = "logit-lens", "--cases", own_cases, "--max-new-tokens", 1
    succeed(*start, "--run", tmp_path / "there", "--model", "tiny/lora", "--remote")
    succeed(*start, "--run", tmp_path / "here", "--model", adapter)
    succeed(*start, "--run", tmp_path / "base", "--model", llama)
    assert_same_results(tmp_path / "there", tmp_path / "here", ["logit_lens"])
    with pytest.raises(AssertionError):
        assert_same_results(tmp_path / "there", tmp_path / "base", ["logit_lens"])


def test_gpt_j_whose_attention_is_a_method(own_cases, tmp_path):
    start = "--model", tiny.publish("tiny/gptj", "gpt-j"), "--cases", own_cases, *SAMPLE[2:]
    for step in ("attention-flow", "knockout"):
        succeed(step, *start, "--run", tmp_path / "there", "--remote")
        succeed(step, *start, "--run", tmp_path / "here")
    assert_same_results(tmp_path / "there", tmp_path / "here", ["attention_flow", "knockout"])


def test_a_copied_script_fetches_no_weights(own_cases, tmp_path):
    copy = tmp_path / "lens.py"
    copy.write_text((ROOT / SCRIPTS["logit_lens"]).read_text())
    start = (
        "--model",
        tiny.publish("tiny/gpt2", "gpt-2", num_hidden_layers=3),
        "--cases",
        own_cases,
    )
    subprocess.run([sys.executable, copy, *start, "--run", tmp_path / "a", "--remote"], check=True)
    fetched = {path.name for path in Path(os.environ["HF_HOME"]).glob("hub/*gpt2/snapshots/*/*")}
    assert "config.json" in fetched and "model.safetensors" not in fetched
    succeed("logit-lens", *start, "--run", tmp_path / "b")
    assert_same_results(tmp_path / "a", tmp_path / "b", ["logit_lens"])


def test_gradients_where_the_server_allows_them(llama, own_cases, tmp_path, trusted):
    start = ("saliency", "--model", llama, "--cases", own_cases)
    succeed(*start, "--run", tmp_path / "there", "--remote")
    succeed(*start, "--run", tmp_path / "here")
    for place in (("there", "--remote"), ("here",)):
        succeed(
            "saliency",
            "--run",
            tmp_path / place[0],
            *place[1:],
            "--method",
            "gradient_summed",
            "--batch-tokens",
            1,
        )
        succeed(
            "causal-tracing", "--run", tmp_path / place[0], *place[1:], "--method", "attribution"
        )
    assert_same_results(tmp_path / "there", tmp_path / "here", ["saliency"])
    there, here = (table(tmp_path / run, "causal_tracing") for run in ("there", "here"))
    ratios = [list(rows.p_restored / rows.p_corrupt) for rows in (there, here)]
    assert ratios[0] == pytest.approx(ratios[1], rel=1e-3, abs=1e-3)


def test_without_gradients_03_says_so_after_one_job(llama, own_cases, tmp_path, traffic):
    succeed("logit-lens", "--model", llama, "--cases", own_cases, "--run", tmp_path)
    assert "--method ablation" in refused("saliency", "--run", tmp_path, "--remote")
    assert len(traffic["jobs"]) == 1
    estimate = ("--method", "attribution", "--noise-std", 1)
    assert "--method exact" in refused("causal-tracing", "--run", tmp_path, "--remote", *estimate)


def test_passages_heads_and_the_dial_with_an_ordinary_key(llama, tmp_path):
    passages = ["Rome is old.", "Cairo lies on the Nile."]
    rows = [
        {"question": f"{n}. Where is Cairo?", "passages": passages, "key": "Nile"} for n in range(4)
    ]
    asked = ("--cases", write_rows(tmp_path / "a.jsonl", rows))
    facts = ("--cases", conflicting_facts(llama, tmp_path, 10))
    for name, *where in (("there", "--remote"), ("here",)):
        start = ("--model", llama, "--max-new-tokens", 3, "--run")
        for step in (("heads", "--measure", "flow"), ("many-passages",), ("heads",)):
            succeed(*step, *start, tmp_path / name, *asked, *where)
        succeed("heads", "--measure", "ablation", *start, tmp_path / name, *where)
        start += (tmp_path / f"{name}-facts", *facts)
        succeed("kape", *start, "--kind", "fact", "--lowest", 0.2)
        succeed("peers", *start, "--strength", 1, *where)
    names = ["passage_flow", "attention_flow_heads", "knockout_passages", "knockout_heads"]
    names += ["knockout_head_sets", "saliency_heads"]
    assert_same_results(tmp_path / "there", tmp_path / "here", names)
    assert_same_results(tmp_path / "there-facts", tmp_path / "here-facts", ["peers"])
    assert "Use 06_kape.py" in refused("dial", *start, "--select", "effect", "--remote")


def test_a_dial_of_heads_and_its_peers_with_an_ordinary_key(llama, tmp_path):
    start = ("--model", llama, "--cases", conflicting_facts(llama, tmp_path, 10))
    texts = ("--text", write_rows(tmp_path / "texts.jsonl", [{"text": "Snow fell all night."}]))
    for name, *where in (("there", "--remote"), ("here",)):
        run = (*start, "--max-new-tokens", 3, "--run", tmp_path / name)
        succeed("heads", *run, "--kind", "fact")
        succeed("gates", *run, "--method", "heads", "--find-share", 0.3, *where)
        succeed("peers", *run, "--strength", 0.5, *texts, *where)
    names = ["peers", "peers_text", "peers_confidence"]
    assert_same_results(tmp_path / "there", tmp_path / "here", names)
    assert "Use --method heads" in refused("dial", *run, "--method", "gates", "--remote")


def test_a_circuit_with_an_ordinary_key(llama, tmp_path):
    here = conflict_run(tmp_path / "here", llama, 4)
    there = shutil.copytree(here, tmp_path / "there")
    for run, *where in ((there, "--remote"), (here,)):
        succeed("circuit", "--run", run, "--method", "exact", *where)
        succeed("patching", "--run", run, "--heads", "--span", "last", "--limit", 1, *where)
    tables = ["direct_effects", "circuit_ranking", "circuit_tests", "patching_heads"]
    assert_same_results(there, here, tables)
    assert "Use --method exact" in refused("circuit", "--run", there, "--remote")


def test_gates_are_fitted_where_there_are_gradients(llama, tmp_path, trusted):
    test_gates.assert_fits_as_torch_does(test_gates.fitted(tmp_path, llama, "--remote"), llama)


def test_a_served_answer_with_an_ordinary_key(llama, tmp_path):
    asked = {"prompt": "Rome is old. Cairo lies on the Nile.\nQuestion: Where is Cairo?\nAnswer:"}
    rows = [asked | {"response": "On the Nile. It is big."}, asked]
    start = (
        "--model",
        llama,
        "--max-new-tokens",
        3,
        "--cases",
        write_rows(tmp_path / "a.jsonl", rows),
    )
    for name, *where in (("there", "--remote"), ("here",)):
        succeed("sources", *start, "--run", tmp_path / name, "--remove", 1, "--heads", 1, *where)
    names = ["sources", "response_logp", "sources_removed", "source_layers", "source_heads"]
    assert_same_results(tmp_path / "there", tmp_path / "here", names)


def test_pictures_with_an_ordinary_key(llama):
    text = "Rome is old. Cairo lies on the"
    for analysis, options in (("lens", {}), ("tracing", {"subject": "Cairo", "samples": 1})):
        here, there = (ks.show(analysis, llama, text, remote=r, **options) for r in (False, True))
        pd.testing.assert_frame_equal(here.table, there.table, atol=1e-4, rtol=1e-3)
    with pytest.raises(ks.UserError, match=r"no gradients\. Use knockout"):
        ks.show("saliency", llama, text, answer="Nile", remote=True)


def test_patching_and_the_users_spans_with_an_ordinary_key(llama, tmp_path):
    question = {"question": "Where is Cairo?", "answers": ["Nile"], "spans": {"verb": "lies"}}
    rows = [
        {**question, "passage": "Cairo lies on the Nile, in Egypt.", "key": "Nile"},
        {**question, "passage": "Cairo lies on the Blue Danube, in Egypt.", "key": "Blue Danube"},
    ]
    rows[1] |= {"condition": "fake", "planted": "Blue Danube"}
    start = ("--model", llama, "--cases", write_rows(tmp_path / "a.jsonl", rows), "--run")
    for name, *where in (("there", "--remote"), ("here",)):
        for step in (
            ("patching",),
            ("attention-flow", "--flow", "verb>last"),
            ("knockout", "--edge", "verb>last"),
            ("causal-tracing", "--corrupt", "verb", "--samples", 2, "--roles", "last"),
        ):
            succeed(*step, *start, tmp_path / name, *where)
    names = ["patching", "attention_flow", "knockout", "causal_tracing"]
    assert_same_results(tmp_path / "there", tmp_path / "here", names)


def test_the_guides_corruption_with_an_ordinary_key(llama, own_cases, tmp_path):
    guide = (ROOT / "docs/changing-a-script.md").read_text().split("## Edit 2")[1].split("```")[1]
    old, new = ("".join(s[1:] for s in guide.splitlines(True) if s[0] == sign) for sign in "-+")
    text = (ROOT / SCRIPTS["causal_tracing"]).read_text()
    assert old in text
    (copy := tmp_path / "swap.py").write_text(text.replace(old, new))
    start = ["--model", llama, "--cases", own_cases, "--samples", "1", "--roles", "last", "--run"]
    for name, *where in (("there", "--remote"), ("here",)):
        subprocess.run([sys.executable, copy, *start, tmp_path / name, *where], check=True)
    assert_same_results(tmp_path / "there", tmp_path / "here", ["causal_tracing"])


@pytest.fixture
def twins(llama, tmp_path):
    """Two copies of a run whose facts have a gold and a fake case."""
    options = ("--limit", 3, "--conditions", "gold,fake", "--ner", "none", "--model", llama)
    succeed("build-passages", "--run", tmp_path / "here", *SAMPLE, *options)
    return tmp_path / "here", shutil.copytree(tmp_path / "here", tmp_path / "there")


def test_an_example_runs_with_an_ordinary_key(twins, traffic):
    main = runpy.run_path(str(ROOT / "examples/path_patching.py"))["main"]
    main(["--run", twins[0]], standalone_mode=False)
    main(["--run", twins[1], "--remote"], standalone_mode=False)
    assert_same_results(*twins, ["path_patching"])
    assert len(traffic["jobs"]) == 1 < table(twins[1], "path_patching").id.nunique()


def whole_case(net, case, shifts):
    with net.trace(case.prompt):  # A skip in the middle of a pass must not end the job.
        if net.model.layers[0].output.any() and case.text.condition == "fake":
            raise ks.Skip("a fake")
    twin = case.without_lead().as_control().twin("fake")
    with net.trace(twin.prompt):
        weights = net.model.layers[1].self_attn.output[1][0, :, -1, twin.span("context")].save()
    row = {"word": twin.word(5), "question": twin.text.question}
    return [row | {"gradient": weights.sum(1) + torch.tensor(shifts[case.key])}]


def test_a_whole_case_and_its_vectors_travel(twins):
    def main(step):
        cases = step.cases(("gold", "fake"), ("gold", "fake"))
        shifts = {case.key: np.arange(4.0) * len(case.question) for case in cases}
        step.each("mine", cases, whole_case, {"shifts": shifts}, attention_weights=True)
        step.finish()

    as_command(main)("--run", twins[0])
    assert "a fake" in as_command(main)("--run", twins[1], "--remote").output
    assert_same_results(*twins, ["mine"])


def with_the_heads_weights(net, case):
    with net.trace(case.prompt):
        logit = (net.model.norm.output[0] @ net.lm_head.weight.T)[-1, 7].save()
    return [{"value": logit}]


def test_a_product_with_a_weight_is_refused_in_the_sandbox(twins):
    script = as_command(
        lambda step: step.each("mine", step.cases(("gold",)), with_the_heads_weights)
    )
    assert "`.weight` holds no numbers" in script("--run", twins[1], "--remote").stderr
    assert not (twins[1] / "mine.parquet").exists()


def test_the_sandbox_falls_back_to_the_slow_way(twins, either_way):
    """These fail in a comparison, in the middle of a pass, and after one."""
    for name, trace, reason in (
        ("differs", own.end_of_the_row, "other numbers"),
        ("indexes", own.positions_as_index, "`variant.positions`"),
        ("raises", own.reading_backwards, "OutOfOrderError"),
    ):
        script = command(own.at_the_end, trace, (0.0, 1e-9))
        options = ("--as", name, "--kind", "fact", "--limit", 1)
        said = script("--run", twins[1], "--remote", *options).stderr
        assert SLOW in said and reason in said
        command(own.at_the_end, own.right, (0.0, 1e-9))("--run", twins[0], *options)
        here, there = (table(run, f"mine-{name}").results.map(json.loads) for run in twins)
        np.testing.assert_allclose(there.tolist(), here.tolist(), atol=1e-4)
    mistaken = command(own.at_the_end, own.layers_of_the_handle)
    assert "write `model.net.model`" in mistaken("--run", twins[1], "--remote").stderr


def test_an_edited_script_does_not_collect_the_old_ones_job(llama, own_cases, tmp_path):
    run, copy = tmp_path / "run", tmp_path / "lens.py"
    succeed("attention-flow", "--model", llama, "--cases", own_cases, "--run", run)
    succeed("logit-lens", "--run", run, "--as", "local")
    refused("logit-lens", "--run", run, "--remote", "--wait-seconds", 0.01)
    assert (run / ".state/jobs/logit_lens.json").exists()
    text = (ROOT / SCRIPTS["logit_lens"]).read_text()
    copy.write_text(text.replace("stack([logit, ", "stack([logit + 100, "))
    subprocess.run([sys.executable, copy, "--run", run, "--remote"], check=True)
    shift = table(run, "logit_lens").logit - table(run, "logit_lens-local").logit
    assert list(shift) == pytest.approx([100] * len(shift), abs=1e-3)


def test_effects_and_heads_saliency_where_there_are_gradients(llama, tmp_path, trusted):
    start = ("--model", llama, "--cases", conflicting_facts(llama, tmp_path, 10), "--kind", "fact")
    for name, *where in (("there", "--remote"), ("here",)):
        for step in (("dial", "--select", "effect"), ("heads", "--measure", "saliency")):
            succeed(*step, *start, "--max-new-tokens", 3, "--run", tmp_path / name, *where)
    assert_same_results(tmp_path / "there", tmp_path / "here", ["effect", "saliency_heads"])


@pytest.fixture
def benchmark(monkeypatch):
    """Imports a module of benchmarks/."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def assert_crossed(counted):
    """In the latest job. Its request and its result are one more message each way."""
    files = Path(os.environ["KNOWSTREAM_TEST_TRAFFIC"]).iterdir()
    real = json.loads(max(files, key=lambda file: file.stat().st_mtime_ns).read_text())
    assert counted.round_trips == real["from_sandbox"] - 1 == real["to_sandbox"] - 1
    assert counted.bytes == real["tensor_bytes"]


def test_the_benchmark_counts_our_traffic(llama, own_cases, tmp_path, benchmark, monkeypatch):
    succeed("logit-lens", "--model", llama, "--cases", own_cases, "--run", tmp_path)
    monkeypatch.setattr(jobs, "LOCAL_JOB_SECONDS", math.inf)
    works, cases = benchmark("works"), [c for c in Run(tmp_path).cases if c.condition == "gold"]
    net, weightless = load(llama, None, "cpu", "float32").model.net, load(llama, None, None, None)
    server = remote.Server(os.environ["NDIF_HOST"], llama, tmp_path, 600, 600)

    def measure(loaded, make, **where):
        work = make(loaded, [loaded.encoder.encode(case) for case in cases])
        assert list(work.ours(jobs.Runner(loaded.model, 4096, "float32", **where)))

    for make in (works.attention_flow, lambda *given: works.knockout(*given, "key>last", True)):
        with benchmark("traffic_counter").counting() as counted:
            measure(wrap(net, llama), make, caches=False)
        measure(weightless, make, server=server)
        assert_crossed(counted)


def plain_traces(plain, net):
    prompt, answer, edges, neurons = [*range(5, 45)], [7, 8], ([3, 4], [9, 10]), [[1], [], [2]]
    plain.respond_from(net, prompt, [[7], [8]])
    plain.respond_scaled(net, prompt, 3, neurons, 0)
    plain.flows(net, prompt, [edges], [3, 4])
    plain.ablate(net, prompt, answer, edges, 1)
    plain.knockout(net, prompt, answer, edges, range(3), 1)
    plain.patch(net, prompt, answer, "attention", range(2), 3)
    plain.lens(net, prompt, answer)


def test_the_benchmark_counts_plain_traffic(llama, benchmark, blocking):
    plain, options = benchmark("traffic_plain"), {"task": TASK, "attn_implementation": "eager"}
    with benchmark("traffic_counter").counting() as counted:
        plain_traces(plain, TransformersModel(llama, device="cpu", dispatch=True, **options))
    net = TransformersModel(llama, **options)
    nnsight.register(plain)  # The server does not have this module.
    with net.session(remote=True):
        plain_traces(plain, net)
    assert_crossed(counted)


def test_shards_and_pieces_with_an_ordinary_key(llama, own_cases, tmp_path):
    start = ("attention-flow", "--model", llama, "--cases", own_cases, "--max-new-tokens", 2)
    succeed("logit-lens", *start[1:], "--run", tmp_path / "there")
    for shard in ("0/2", "1/2"):
        succeed(
            *start, "--run", tmp_path / "there", "--remote", "--batch-tokens", 1, "--shard", shard
        )
    succeed(*start, "--run", tmp_path / "here")
    names = ["attention_flow", "attention_contribution"]
    assert_same_results(tmp_path / "there", tmp_path / "here", names)


def test_a_hundred_cases_take_few_jobs(llama, tmp_path, trusted, traffic):
    steps = {
        "build-passages": ("--model", llama, *SAMPLE, "--limit", 54),
        "causal-tracing": ("--samples", 1, "--components", "residual"),
        "kape": ("--find-share", 1, "--lowest", 0.2, "--limit", 25),
    }
    for step in (name.replace("_", "-") for name in SCRIPTS):
        traffic["jobs"].clear()
        arguments = (step, "--run", tmp_path, "--remote", *steps.get(step, ()))
        assert "assumed" in succeed(*arguments, "--dry-run") and not traffic["jobs"]
        succeed(*arguments)
        assert 1 <= len(traffic["jobs"]) <= 3, step
    for name in ("attention_flow", "saliency", "knockout", "causal_tracing", "deactivate"):
        assert table(tmp_path, name).groupby(["id", "condition"]).ngroups >= 100, name


def test_a_job_stops_inside_its_time(llama, own_cases, tmp_path, trusted, traffic):
    succeed("saliency", "--model", llama, "--cases", own_cases, "--run", tmp_path)
    succeed("logit-lens", "--run", tmp_path, "--remote", "--job-seconds", 1e-6, "--batch-tokens", 1)
    assert len(traffic["jobs"]) == table(tmp_path, "logit_lens").id.nunique() == 2


def test_results_grow_with_neither_vocabulary_nor_prompt(llama, tmp_path, trusted, traffic):
    wide = tiny.publish("tiny/wide", "llama-3", num_hidden_layers=4, vocab_size=20_000)
    sizes = []
    for model, repeats in ((llama, 1), (wide, 30)):
        passage = "It is very old. " * repeats + "Cairo lies on the Nile."
        row = {"question": "Is Cairo by it?", "passage": passage, "key": "Nile", "subject": "Cairo"}
        rows = [{**row, "id": n, "question": f"{n}. {row['question']}"} for n in range(6)]
        start = ("--cases", write_rows(tmp_path / "cases.jsonl", rows), "--max-new-tokens", 2)
        traffic["bytes"].clear()
        succeed("all", "--run", tmp_path / model, "--model", model, "--remote", *start, *SMALL)
        sizes.append(list(traffic["bytes"]))
    assert len(sizes[0]) >= 10
    assert all(large < 1.3 * small for small, large in zip(*sizes, strict=True)), sizes


def test_after_ctrl_c_the_same_command_collects_the_job(llama, own_cases, tmp_path, traffic):
    succeed("attention-flow", "--model", llama, "--cases", own_cases, "--run", tmp_path)
    arguments, stored = ("--run", tmp_path, "--remote"), tmp_path / ".state/jobs/logit_lens.json"
    command = [sys.executable, ROOT / SCRIPTS["logit_lens"], *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not stored.exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1] and process.returncode != 0
    job = json.loads(stored.read_text())["id"]
    assert f"Collecting job {job}" in succeed("logit-lens", *arguments)
    assert len(table(tmp_path, "logit_lens")) and not traffic["jobs"] and not stored.exists()


def test_past_its_deadline_a_job_that_is_gone_is_submitted_again(
    llama, own_cases, tmp_path, traffic, monkeypatch
):
    succeed("attention-flow", "--model", llama, "--cases", own_cases, "--run", tmp_path)
    command = ("logit-lens", "--run", tmp_path, "--remote")
    assert "--wait-seconds" in refused(*command, "--wait-seconds", 0.01)
    stored = tmp_path / ".state/jobs/logit_lens.json"
    stored.write_text(json.dumps({**json.loads(stored.read_text()), "id": str(uuid.uuid4())}))
    monkeypatch.setattr(remote, "UNKNOWN_JOB_SECONDS", 3)
    assert "submitting it again" in succeed(*command)
    assert len(traffic["jobs"]) == 2 and len(table(tmp_path, "logit_lens"))


def test_the_server_chooses_the_precision(llama, own_cases, tmp_path, trusted):
    start = ("--model", llama, "--cases", own_cases, "--dtype", "bfloat16")
    assert "are unused" in succeed("logit-lens", *start, "--run", tmp_path / "a", "--remote")
    assert info_of(tmp_path / "a")["precision"] == "float32"
    assert set(table(tmp_path / "a", "logit_lens").precision) == {"float32"}
    succeed("logit-lens", *start, "--run", tmp_path / "b")
    assert "never mixes precisions" in refused("knockout", "--run", tmp_path / "b", "--remote")
    assert not (tmp_path / "b/knockout.parquet").exists() and cases_of(tmp_path / "b")


@pytest.mark.parametrize(
    ("key", "said"),
    [("", "needs a key"), ("secret-of-no-form", "rejects"), (str(uuid.UUID(int=7)), "rejects")],
)
def test_a_bad_key(llama, own_cases, tmp_path, monkeypatch, key, said):
    monkeypatch.setenv("NDIF_API_KEY", key)
    monkeypatch.setattr(CONFIG.API, "APIKEY", None)
    line = refused("kape", "--model", llama, "--cases", own_cases, "--run", tmp_path, "--remote")
    assert said in line and "NDIF_API_KEY" in line and not (key and key in line)
    assert "FAIL key" in invoke("doctor", "--remote").output


def test_a_model_that_the_server_cannot_host(own_cases, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "FAULT_PAUSES", ())  # test_remote.py has the further tries
    name = tiny.publish("tiny/weightless", "phi-2")
    Path(os.environ["KNOWSTREAM_TEST_HUB"], name, "model.safetensors").unlink()
    line = refused("kape", "--model", name, "--cases", own_cases, "--run", tmp_path, "--remote")
    assert "could not start tiny/weightless" in line and "doctor --remote" in line


def test_doctor(llama):
    output = succeed("doctor", "--remote", "--model", llama)
    assert "has nnsight 0.8.1" in output and "tiny/llama passes the self-check in float32" in output
    assert "no gradients for this key" in output
    assert llama in succeed("doctor", "--remote")
