"""The passes of a remote job, which use no key-value cache, against those of a local one."""

import shutil

import numpy as np
import pytest
import torch
import transformers

import knowstream as ks
import tiny
from helpers import assert_same_results, measure, quick_only, succeed
from knowstream.errors import UserError
from knowstream.model import generate, jobs, tree_passes
from knowstream.model.check import self_check
from knowstream.model.load import load
from knowstream.model.measure import measure as measure_batch
from knowstream.model.portions import Portions
from knowstream.model.traced import Model
from knowstream.shipped import script

pytestmark = pytest.mark.usefixtures("no_figures")
SIMULATED = ("--remote", "--host", "local")


def checked(folder, precision="float32", caches=False):
    model = load.__wrapped__(str(folder), None, "cpu", precision).model
    model.caches = caches
    assert self_check(model) is None
    return model


def cases(count=3):
    """Prompts of several lengths with a common beginning, longer than any sliding window."""
    draw = np.random.RandomState(0).randint
    opening = draw(20, 800, 30).tolist()
    return [
        ks.Tokens((str(n), "", ""), opening + draw(20, 800, 20 + 3 * n).tolist())
        for n in range(count)
    ]


def cuts(model, destination=-4):
    windows = [range(n, min(n + 3, model.layers)) for n in range(model.layers)]
    return [
        ks.Variant(
            case,
            edges=([33, 44, 45], [*range(len(case.prompt) + destination, len(case.prompt))]),
            answer=answer,
            windows=windows,
            heads=heads,
        )
        for case in cases()
        for answer, heads in (([7], None), ([8, 9], [(1, 0), (2, 3)]))
    ]


def patches(model):
    windows = [range(n, n + 1) for n in range(model.layers)]
    return [
        ks.Variant(noisy, positions=[at], donor=noisy.clean, answer=[7, 8], **how, windows=windows)
        for how in ({"component": "mlp"}, {"component": "residual"})
        for case in cases(2)
        for factor in (0.0, -1.0)
        for noisy in [case.corrupted([44, 45], scaled, factor=factor)]
        for at in (45, 47)
    ]


def scaled(embeddings, factor):
    return factor * embeddings


def numbers(variants):
    return np.array([[v.result, v.donor_result or 0, *v.results] for v in variants])


SLOW = ["llama-3", "gpt-j", "mixtral"]


@pytest.fixture
def widths(monkeypatch):
    """The tokens in each pass."""
    seen, trace = [], Model.trace
    monkeypatch.setattr(Model, "trace", lambda m, b: seen.append(b.ids.numel()) or trace(m, b))
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_passes_the_self_check_on_both_paths(model_of, family):
    for caches in (True, False):
        assert checked(model_of(family), caches=caches).precision == "float32"


@pytest.mark.parametrize("family", quick_only(["qwen-2.5", "gemma-2"], tiny.FAMILIES, SLOW))
def test_windows_in_one_pass_give_what_each_gives_alone(model_of, family, widths, monkeypatch):
    monkeypatch.setattr(tree_passes, "CROSSING", 0)  # or so few layers would get only one slot
    model = checked(model_of(family), caches=True)
    for variants, trace in (
        (cuts, script("knockout").trace),
        (cuts, script("saliency").trace_ablation),
        (patches, script("causal-tracing").trace),
    ):
        model.caches = True
        cached = numbers(measure(model, variants(model), trace))
        assert np.ptp(cached[:, 2:] - cached[:, :1]) > 0.01
        model.caches, passes = False, []
        for together in (True, False):
            widths.clear()
            ours = numbers(measure(model, variants(model), trace, windows_together=together))
            np.testing.assert_allclose(ours, cached, atol=1e-4)
            passes.append(len(widths))
        assert passes[0] < passes[1]


def test_in_16_bits_a_change_of_nothing_has_no_effect(model_of):
    def trace(model, batch):
        with model.trace(batch):
            for layer in batch.layers:
                model.cut(layer, batch.edges & False)
            scores.append(model.score(batch))
        return scores[-1]

    model, scores = checked(model_of("llama-3"), "bfloat16"), []
    for variant in measure(model, cuts(model, -1), trace):
        assert set(variant.results) == {variant.result}
    assert len(scores[0]) > 6  # so there were several slots


def test_a_tree_holds_common_tokens_once_and_stays_within_its_room(model, widths, monkeypatch):
    loaded = checked(model)
    asked = [ks.Variant(case, positions=range(25, 40)) for case in cases(8)]
    widths.clear()
    together = [v.result for v in measure(loaded, asked, script("kape").trace)]
    assert widths == [sum(len(v.case.prompt) for v in asked) - 7 * 30]
    widths.clear()
    loaded.batch_tokens = 60
    assert [v.result for v in measure(loaded, asked, script("kape").trace)] == together
    assert len(widths) > 2 and max(widths) <= 60 + len(asked[-1].case.prompt)


@pytest.mark.parametrize("family", quick_only(["gpt-2", "mistral"], tiny.FAMILIES, SLOW))
def test_responses_are_the_same(model_of, family):
    model, asked = checked(model_of(family), caches=True), cases(6)
    for case in asked[::2]:
        case.runs = [(case.prompt[n : n + 4], [2, 4]) for n in range(30, 45)]
    model.line_ends = [*range(1, 900, 5)]
    cached = generate.respond(model, asked, [], 5)
    assert len({len(row["tokens"]) for row in cached}) > 1
    model.caches = False
    settings = model.net.generation_config  # a checkpoint's, which must change nothing
    settings.repetition_penalty, settings.suppress_tokens = 0.1, cached[1]["tokens"]
    assert generate.respond(model, asked, [], 5) == cached


def test_logits_that_are_not_finite_give_no_response(model):
    loaded, asked = checked(model), cases(2)
    loaded.embedding.weight[asked[1].prompt[-1]] = torch.nan
    first, second = generate.respond(loaded, asked, [], 3)
    assert first["tokens"] and second["tokens"] is None


@pytest.mark.slow
def test_every_script_runs_without_a_cache(run, tmp_path, monkeypatch):
    steps = [
        ("attention-flow",),
        ("saliency",),
        ("knockout", "--limit", 1),
        ("causal-tracing", "--limit", 1, "--samples", 2, "--kind", "fact"),
        ("kape", "--lowest", 0.2),
        ("deactivate", "--limit", 3),
        ("logit-lens",),
    ]
    there = shutil.copytree(run, tmp_path / "there")
    for step in steps:
        succeed(*step, "--run", run)
    for name in ("cache", "then_filled"):  # the only ways in which we pass one in, or read one
        monkeypatch.delattr(f"knowstream.model.past.Past.{name}")
    monkeypatch.delattr("knowstream.model.past.Continuation.absorbed")
    for step in steps:
        succeed(*step, "--run", there, *SIMULATED)
    assert_same_results(there, run)


def test_a_large_case_is_measured_in_portions(run, tmp_path, monkeypatch):
    command = ("heads", "--measure", "ablation", "--limit", 1, "--conditions", "gold", "--run")
    whole, batches, work = shutil.copytree(run, tmp_path / "whole"), [], jobs.work

    def working(model, job):
        """One batch in each job."""
        batches.append([v for case in job["batches"][0][0] for v in case.variants])
        return work(model, {**job, "seconds": 0})

    succeed(*command, whole)
    monkeypatch.setattr(jobs, "WORK_PER_BATCH", 0.25)
    monkeypatch.setattr(jobs, "work", working)
    succeed(*command, run)
    assert_same_results(run, whole, ["saliency_heads"])
    assert len(batches) > 2 and sum(map(len, batches)) == 4 * 4  # flows and heads
    for variants in (variants for variants in batches if len(variants) > 1):
        assert sum((v.length - v.start) * len(v.windows) for v in variants) <= 1024


@pytest.mark.parametrize("family", ["llama-2", "phi-2", "gemma-2"])
def test_scored_logits_are_not_rounded_to_16_bits(model_of, family):
    model = checked(model_of(family), "bfloat16")
    head = transformers.AutoModelForCausalLM.from_pretrained(model_of(family), dtype="bfloat16")
    states, logits = (8 * torch.randn(5, model.width)).bfloat16(), []
    with model.net.trace(input_ids=torch.tensor([[5]])):
        logits.append(model.unembed(states))
    exact = head.lm_head.float()(states.float()).detach()
    exact = model.cap * torch.tanh(exact / model.cap) if model.cap else exact
    assert (logits[0] - exact).abs().max() < (exact.bfloat16() - exact).abs().max() / 10


@pytest.mark.parametrize(
    ("width", "shared", "traced", "expected"), [(1, 100, 250, 1), (1, 150, 3, 10), (9, 150, 3, 20)]
)
def test_a_long_variant_gets_few_slots_and_a_short_one_many(width, shared, traced, expected):
    """Every slot crosses the sandbox's socket, in each layer that any slot changes."""
    windows = tuple(range(n, min(n + width, 80)) for n in range(80))
    assert tree_passes.slots_for(windows, shared, traced, 10**6) == expected


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (AttributeError("under sandboxed execution this stays on the host"), "The rules of"),
        (KeyError("attn_mask"), "the cause is the server"),
    ],
    ids=["rules", "versions"],
)
def test_a_failed_self_check_names_the_server_where_that_is_the_cause(model, fault, said):
    def attention(layer):
        raise fault

    loaded = load.__wrapped__(str(model), None, "cpu", "float32").model
    loaded.attention = attention
    server = type("Server", (), {"host": "https://ndif.test", "forget": lambda *_: None})()
    runner = jobs.Runner(loaded, 64, None, server)
    with pytest.raises(UserError, match=said) as raised:
        runner.accept(jobs.Task("test", print), jobs.work(loaded, {}))
    assert "This model fails" not in str(raised.value)


def test_a_job_that_is_collected_later_holds_the_earlier_portions(model):
    loaded, (case,) = checked(model), cases(1)
    case.variants = [v for v in cuts(loaded) if v.case.key == case.key]
    portions, job = Portions(), {"precision": None, "gradients": False, "reduce": None}
    job |= {"batch_tokens": 99, "seconds": 0, "caches": False, "measure": measure_batch}
    job["settings"] = {"trace": script("knockout").trace}
    for collector, whole in ((portions, 0), (Portions(), 1)):  # the second is a new command's
        batches = [([portion], []) for portion in portions.left_of(case, 1)]
        rows = jobs.work(loaded, job | {"batches": batches, "rows": portions.rows()})["rows"]
        assert len(finished := collector.finished(rows, [case])) == whole
    expected = measure(loaded, case.variants, script("knockout").trace)
    assert [r[0] for r in finished[0]["results"]] == pytest.approx([v.result for v in expected])
