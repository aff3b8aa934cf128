"""What a CPU can show about GPUs: no tensor is on the wrong device, and few results are fetched."""

import re
import shutil
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import click
import gpu
import numpy as np
import pytest
import sample_cases
import speed
import torch
import transformers
import waits
import works
from click.testing import CliRunner
from nnsight.intervention.interleaver import Mediator
from nnsight.util import apply
from pretend_gpu import PretendGPUs

import knowstream as ks
import tiny
from devices import on_devices
from helpers import (
    TABLES,
    assert_same_results,
    conflict_run,
    conflicting_facts,
    measure,
    quick_only,
    refused,
    succeed,
    without_figures,
    write_rows,
)
from knowstream.model import jobs, unembedding
from knowstream.model.load import load
from rounding import allowing_for_bfloat16

SAMPLE = "--dataset sample --ner none --subjects given --limit 2 --max-new-tokens 2"
# For each run folder, its commands and the tables that they leave.
RUNS = {
    "sample": (
        f"""build-passages {SAMPLE} --conditions closed_book,gold,fake
        attention-flow --conditions gold
        saliency --conditions gold
        saliency --method ablation --conditions gold --kind question --limit 1
        knockout --conditions gold --limit 1
        causal-tracing --conditions gold --kind fact --limit 1 --samples 2 --roles last_subject,last
        logit-lens --conditions gold
        patching --kind fact --limit 1 --components residual
        heads --measure knockout --conditions gold""",
        [*{*TABLES} - {"kape", "deactivate"}, "patching", "knockout_heads"],
    ),
    "passages": (
        f"""build-passages {SAMPLE} --conditions closed_book,gold --passages 2 --gold-position 1
        many-passages --conditions gold
        sources --conditions gold""",
        ["passage_flow", "knockout_passages", "sources", "response_logp"],
    ),
    "facts": (
        """kape --cases {facts} --max-new-tokens 2 --lowest 0.2 --kind fact --find-share 0.3
        deactivate --kind fact --conditions gold
        dial --select effect --lowest 0.2 --kind fact
        gates --steps 1 --find-share 0.3
        peers --strength 1 --text {texts} --dial {run}/gates.json --dial {run}/kape.parquet""",
        ["kape", "deactivate", "effect", "peers", "peers_text"],
    ),
}
# The number of devices, and whether passes use a key-value cache.
SETUPS = {
    "one": (1, True),
    "two": (2, True),
    "one-without-caches": (1, False),
    "two-without-caches": (2, False),
}


def run_commands(commands, run, model):
    files = {name: model / f"{name}.jsonl" for name in ("facts", "texts")}
    with without_figures():
        for command in commands:
            words = [word.format(**files, run=run) for word in command.split()]
            succeed(*words, "--run", run, "--model", model)


def run_every_script(folder, model):
    for name, (commands, _) in RUNS.items():
        run_commands(commands.splitlines(), folder / name, model)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("model"), "llama-3", num_hidden_layers=4)
    conflicting_facts(folder, folder, 10)
    write_rows(folder / "texts.jsonl", [{"text": "Snow fell all night."}])
    return folder


@pytest.fixture(scope="module")
def on_cpu(model, tmp_path_factory):
    return run_every_script(tmp_path_factory.mktemp("cpu"), model)


@pytest.mark.parametrize("setup", quick_only(["two", "one-without-caches"], SETUPS))
def test_every_script_gives_on_pretend_gpus_what_it_gives_on_the_cpu(
    setup, model, on_cpu, tmp_path, monkeypatch, comparing
):
    count, caches = SETUPS[setup]
    monkeypatch.setattr(jobs, "Runner", partial(jobs.Runner, caches=caches))
    options = ("--dtype", "float32", "--batch-tokens", 4096)
    with on_devices(["cuda:0", "cuda:1"][:count], True, *options) as fetches:
        run_every_script(tmp_path, model)
        used = load(str(model.resolve()), None, "cuda:0", "float32").model  # it is loaded already
    assert used.precision and used.caches == caches
    assert used.more_rows > 1 and not used.shares_keys  # the branches that only a GPU takes
    in_every_layer = ("model/trace_batch.py", "model/attention.py", "model/edges.py")
    assert fetches and not [line for line in fetches if line.startswith(in_every_layer)]
    for name, (_, tables) in RUNS.items():
        assert_same_results(tmp_path / name, on_cpu / name, tables)


@pytest.fixture
def first_gpu(monkeypatch):
    """As in the sandbox of ndif 0.1.2, every value that a trace reads goes to the first GPU."""

    def handle(mediator, provider, value, handle=Mediator.handle):
        crosses = mediator.pending is not None and mediator.pending.provider == provider
        value = handle(mediator, provider, value)
        return apply(value, lambda t: t.to("cuda:0"), torch.Tensor) if crosses else value

    monkeypatch.setattr(Mediator, "handle", handle)
    monkeypatch.setattr(jobs, "Runner", partial(jobs.Runner, caches=False))
    with on_devices(["cuda:0", "cuda:1"], True, "--dtype", "float32", "--batch-tokens", 4096):
        yield


@pytest.mark.slow
def test_every_script_works_where_what_is_read_goes_to_the_first_gpu(
    model, on_cpu, tmp_path, first_gpu, comparing
):
    """That sandbox has no gradients, so those scripts are left out."""
    for name in ("sample", "facts"):
        commands = [line.strip() for line in RUNS[name][0].splitlines()]
        left_out = ("saliency --conditions", "dial", "gates", "heads")
        commands = [command for command in commands if not command.startswith(left_out)]
        if name == "facts":
            (tmp_path / name).mkdir()
            shutil.copy(on_cpu / name / "gates.json", tmp_path / name)
        run_commands(commands, tmp_path / name, model)
    tables = {*RUNS["sample"][1]} - {"saliency", "knockout_heads"}
    assert_same_results(tmp_path / "sample", on_cpu / "sample", tables)
    assert_same_results(tmp_path / "facts", on_cpu / "facts", ["kape", "deactivate", "peers"])


@pytest.mark.slow
def test_there_a_circuit_is_found_too(model, tmp_path, request):
    here = conflict_run(tmp_path / "here", model, 6)
    there = shutil.copytree(here, tmp_path / "there")
    commands = ["circuit --method exact", "patching --heads --span last --limit 1"]
    run_commands(commands, here, model)
    request.getfixturevalue("first_gpu")
    run_commands(commands, there, model)
    tables = ["direct_effects", "circuit_ranking", "circuit_tests", "patching_heads"]
    assert_same_results(there, here, tables)


def test_there_a_model_with_other_names_is_told_what_it_lacks(
    model_of, own_cases, tmp_path, first_gpu
):
    start = ("--run", tmp_path, "--model", model_of("phi-3"), "--cases", own_cases)
    with without_figures():
        said = succeed("knockout", *start, "--max-new-tokens", 1, "--edge", "key>query")
    assert said.count("05 and 12 need --components residual") == 1
    assert "its first GPU" in refused("logit-lens", *start)


def one_token_results(folder, device):
    """What the handles on attention give in passes of a single token."""

    def trace(model, batch):
        with model.trace(batch):
            for layer in batch.layers:
                change(model, layer, batch)
            scores.append(model.score(batch))
        assert batch.ids.shape[1] == 1
        return scores[-1]

    def read(model, batch):
        sums = []
        with model.trace(batch):
            attentions, outputs = [], []
            for layer in batch.layers:
                attentions.append(model.attention(layer))
                outputs.append(attentions[-1].output)
            gradients = batch.gradients(model.score(batch), outputs)
            for attention, gradient in zip(attentions, gradients, strict=True):
                edges = batch.on_edges(attention)
                sums.append(edges.total(edges.weights * edges.gradient(gradient)))
        return model.stack(sums, 1)

    def variants(**how):
        cases = [ks.Tokens((str(n), "", ""), [*range(20 + n, 30 + 2 * n)]) for n in range(2)]
        return [
            ks.Variant(c, edges=([2, 3], [len(c.prompt) - 1]), answer=[7], **how) for c in cases
        ]

    def cut_inside(model, layer, batch):
        model.attention(layer)
        model.cut(layer, batch.edges)

    module = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device)
    model = speed.both(module, tiny.tokenizer("bytes+bos"), "tiny")[0].model
    scores, results = [], [v.result for v in measure(model, variants(), read, gradients=True)]
    for change in (  # noqa: B007
        cut_inside,
        lambda model, layer, batch: model.scale_scores(layer, batch.edges, 3),
        lambda model, layer, batch: model.attention(layer).remove(batch.edges),
    ):
        changed = variants(windows=[range(2)], heads=[(0, 1), (1, 2)])
        results += [v.results[0] - v.result for v in measure(model, changed, trace)]
    return np.concatenate([np.ravel(result) for result in results])


def test_a_pass_of_one_token_gives_on_a_gpu_what_it_gives_on_the_cpu(model_of):
    """There, transformers 5.23 and later fold the heads. `make test-pythons` has those."""
    expected = one_token_results(model_of("llama-3"), "cpu")
    with PretendGPUs():
        np.testing.assert_allclose(
            one_token_results(model_of("llama-3"), "cuda"), expected, atol=1e-4
        )
    assert np.abs(expected[-6:]).min() > 5e-4


@pytest.mark.parametrize("is_mended", [True, False])
def test_the_self_check_runs_the_float32_unembedding_which_a_t4_needs_otherwise(
    is_mended, monkeypatch
):
    if not is_mended:
        monkeypatch.setattr(unembedding, "multiplies_into_float32", lambda device: True)
    tokenizer = tiny.tokenizer("bytes")
    shape = waits.NARROW | {"num_hidden_layers": 2, "vocab_size": len(tokenizer)}
    fails = pytest.raises(click.ClickException, match="compute capability")
    with PretendGPUs(capability=(7, 5)), nullcontext() if is_mended else fails:
        loaded, _ = speed.both(speed.random_llama(shape, "cuda", "bfloat16"), tokenizer, "random")
        assert loaded.model.unembedding.matrix.dtype == torch.float32


def fetches_of_one_batch(layers, rows, caches):
    """By script, the number of fetches in knowstream's code."""
    tokenizer, fetches = tiny.tokenizer("bytes"), {}
    shape = waits.NARROW | {"num_hidden_layers": layers, "vocab_size": len(tokenizer)}
    with PretendGPUs() as gpus:
        module = speed.random_llama(shape, "cuda", "float32")
        loaded, _ = speed.both(module, tokenizer, "random")
        facts = [*map(loaded.encoder.encode, sample_cases.facts(rows, loaded.encoder, 24))]
        gold = [*map(loaded.encoder.encode, sample_cases.questions(rows, "gold", words=40))]
        for name, work in {
            "01": works.answers(loaded, facts),
            "02": works.attention_flow(loaded, gold),
            "03": works.saliency(loaded, gold),
            "04": works.knockout(loaded, gold, "key>query", windows=True),
            "05": works.tracing(loaded, facts, 0.1, 1),
            "06": works.kape(loaded, gold),
            "08": works.logit_lens(loaded, gold),
        }.items():
            counts = waits.Counts()
            runner = waits.counting_runner(gpus, module, counts, caches)
            speed.ours(work, runner(loaded.model, 10**6, "float32"))
            assert counts.batches == 1 and len(work.asked) == rows
            # transformers looks at the mask of some passes, and at every generated token.
            theirs = ("transformers/", "generation/")
            ours = sum(n for line, n in counts.fetches.items() if not line.startswith(theirs))
            assert counts.fetches.total() - ours <= 4 * counts.passes
            fetches[name] = ours
    return fetches


@pytest.mark.parametrize("caches", [True, False])
def test_the_fetches_of_a_batch_do_not_grow_with_its_rows_or_layers(caches):
    small, large = fetches_of_one_batch(2, 1, caches), fetches_of_one_batch(4, 3, caches)
    assert small == large
    assert 1 <= small.pop("01") <= works.LONGEST and all(1 <= n <= 2 for n in small.values())


@pytest.mark.slow
def test_the_gpu_benchmark_runs_and_both_sides_agree(model):
    arguments = ["--rehearse", "--only", "targets", "--tokenizer", str(model)]
    result = CliRunner().invoke(gpu.main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert len(re.findall(r" (50%|1\.5x|45x|80 GB) +\d", result.stdout)) == 5 + 2 + 1 + 4


def on(device, *shape):
    return torch.ones(shape, device=device)


FAULTS = {
    "a CPU tensor": lambda: on("cuda", 2) + on("cpu", 2),
    "another GPU": lambda: torch.cat([on("cuda:0", 2), on("cuda:1", 2)]),
    "a view": lambda: on("cuda", 2, 2).T[0] * on("cpu", 2),
    "an index on another GPU": lambda: on("cuda:1", 2)[on("cuda:0", 1).long()],
    "a GPU's index for the CPU": lambda: on("cpu", 2)[on("cuda", 1).long()],
    "a CPU index in a function": lambda: on("cuda", 2).gather(0, on("cpu", 1).long()),
    "scattered CPU values": lambda: on("cuda", 3).__setitem__([0, 1], on("cpu", 2)),
    "a sum that is kept on the CPU": lambda: on("cpu").add_(on("cuda")),
    "a module": lambda: torch.nn.Linear(2, 2).to("cuda:1")(on("cuda:0", 2)),
    "a third GPU": lambda: on("cuda:2", 1),
    "numpy": lambda: on("cuda", 1).numpy(),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_pretend_gpu_refuses_what_cuda_refuses(fault):
    with PretendGPUs(2), pytest.raises((RuntimeError, TypeError), match="device"):
        FAULTS[fault]()


@pytest.mark.parametrize(
    ("use", "fetches", "uploads"),
    [
        (lambda x: (x * torch.tensor(2.0)).sum().to("cuda:1"), 0, 0),
        (lambda x: x[torch.arange(2, device=x.device)], 0, 0),
        (lambda x: x + torch.ones(3).to(x.device, non_blocking=True), 0, 0),
        (lambda x: (x.cpu(), x.tolist(), x[0].item(), x.nonzero(), x[x > 0]), 5, 0),
        (lambda x: (bool(x[0]), int(x[0]), float(x[0]), x.unique(), torch.tensor([*x])), 7, 0),
        (lambda x: (x[[0, 1]], x[torch.arange(2)], x.new_tensor([1]), torch.ones(3).to(x)), 0, 4),
    ],
)
def test_a_pretend_gpu_counts_waits(use, fetches, uploads):
    with PretendGPUs(2) as gpus:
        use(on("cuda", 3))
    assert (gpus.fetches.total(), gpus.uploads.total()) == (fetches, uploads)
    assert all("test_pretend_gpu.py" in line for line in gpus.fetches + gpus.uploads)


def test_a_gradient_lies_where_its_tensor_does():
    with PretendGPUs(2):
        first, seen = on("cuda:0", 2).requires_grad_(), []
        second = first.to("cuda:1")
        second.register_hook(lambda gradient: seen.append((gradient * 2).device))
        (gradient,) = torch.autograd.grad(second.sum(), first)
        assert (gradient.device, *seen) == (first.device, second.device) and gradient.is_cuda


def test_the_ordinary_tests_and_their_processes_see_no_gpu():
    said = subprocess.check_output([sys.executable, "-c", "import os; print(dict(os.environ))"])
    assert b"'CUDA_VISIBLE_DEVICES': '-1'" in said and not torch.cuda.is_available()


def test_the_tolerance_for_bfloat16_allows_rounding_and_no_more():
    expected = torch.linspace(-20, -5, 50)

    def check(measured):
        with allowing_for_bfloat16():
            assert measured.tolist() == pytest.approx(expected.tolist(), abs=1e-4)

    check(expected.bfloat16())
    for wrong in (expected * 1.03, expected.index_fill(0, torch.tensor(7), torch.nan)):
        with pytest.raises(AssertionError, match="test_pretend_gpu"):
            check(wrong)
