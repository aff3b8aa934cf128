"""Traces as users write them give plain transformers' numbers, in whichever way they can run."""

import json
import re
import runpy
import shutil

import nnsight
import numpy as np
import pytest
import torch
from click.testing import CliRunner

import knowstream as ks
from helpers import ROOT, cases_of, quick_only, succeed, table
from knowstream.files.storage import write_parquet
from knowstream.model import comparison, slow_passes, traced
from own_traces import GROUPED, SIMULATED, SLOW, command, record_of, results_of
from reference import Plain
from released_runs import counting_passes

pytestmark = pytest.mark.usefixtures("either_way")
WINDOWS = [range(3), range(2), range(1, 2), range(2, 4)]
# The error that a result may have, in nats. Each mistake below moves some result by far more.
SLACK = {"float32": 1e-4, "bfloat16": 0.08}
WAYS = {"local": (), "remote": SIMULATED}
SETTINGS = [("float32", "local"), ("bfloat16", "remote"), ("bfloat16", "local")]
SETTINGS += [("float32", "remote")]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}
    for precision in SLACK:
        made[precision] = folder = tmp_path_factory.mktemp(precision)
        options = ("--dataset", "sample", "--limit", 3, "--conditions", "gold", "--ner", "none")
        options += ("--model", GROUPED, "--max-new-tokens", 3, "--dtype", precision)
        succeed("build-passages", "--run", folder, *options)
    return made


@pytest.fixture
def run(folders, tmp_path):
    return shutil.copytree(folders["float32"], tmp_path / "run")


@pytest.fixture(scope="module")
def plain():
    return Plain(GROUPED)


@pytest.fixture(params=quick_only(SETTINGS[:2], SETTINGS, slow=[]), ids="-".join)
def setting(request, folders, tmp_path):
    """A run folder, the options that go with it, and the slack of its precision."""
    precision, way = request.param
    folder = shutil.copytree(folders[precision], tmp_path / "run")
    return folder, ("--run", folder, *WAYS[way]), SLACK[precision]


def at_the_end(model, case, experiment):
    last = [len(case.prompt) - 2, len(case.prompt) - 1]
    how = {"answer": case.answer()[:1], "windows": WINDOWS, "scale": experiment.scale}
    return [ks.Variant(case, positions=last, at=last, **how)]


def right(model, batch):
    with model.trace(batch):
        for layer in batch.layers:
            output = model.output("mlp", layer)
            output[batch.positions] *= batch.per_position("scale", output)
        logp = nnsight.save(model.score(batch))
    return logp


def first_variants_option(model, batch):
    with model.trace(batch):
        for layer in batch.layers:
            model.output("mlp", layer)[batch.positions] *= batch.variants[0].scale
        logp = nnsight.save(model.score(batch))
    return logp


def positions_as_index(model, batch):
    with model.trace(batch):
        for layer in batch.layers:
            for variant in batch.variants:
                model.output("mlp", layer)[0, variant.positions] *= variant.scale
        logp = nnsight.save(model.score(batch))
    return logp


def label_as_index(model, batch):
    with model.trace(batch):
        for layer in batch.layers:
            for variant in batch.variants:
                model.output("mlp", layer)[0, variant.at] *= variant.scale
        logp = nnsight.save(model.score(batch))
    return logp


def end_of_the_row(model, batch):
    scale = min(variant.scale for variant in batch.variants)
    with model.trace(batch):
        for layer in batch.layers:
            model.output("mlp", layer)[:, -2:] *= scale
        logp = nnsight.save(model.score(batch))
    return logp


def reading_backwards(model, batch):
    """Beside other variants, it asks for a module that has run already."""
    scale = min(variant.scale for variant in batch.variants)
    with model.trace(batch):
        for layer in batch.layers:
            model.output("mlp", layer)[batch.positions] *= scale
        logp = nnsight.save(model.score(batch))
        if len(batch.variants) > 1:
            model.output("mlp", 0)
    return logp


def from_the_heads_logits(model, batch):
    scales = [variant.scale for variant in batch.variants]
    answers = [variant.answer[0] for variant in batch.variants]
    with model.trace(batch):
        for layer in batch.layers:
            model.output("mlp", layer)[batch.positions] *= scales[0]
        logps = model.net.lm_head.output[:, -1:].float().log_softmax(-1)
        logp = nnsight.save(logps.sum((0, 1))[answers])
    return logp


def assert_scaled_mlps(run, plain, slack):
    effects = []
    for case, row, results in results_of(run):
        prompt, token = plain.prompt(case), plain.answer(case, case["target"])[:1]
        expected = []
        for window in [range(0), *WINDOWS]:
            hooks = {
                plain.parts["mlp"][n]: lambda x, s=row.scale: x[:, -2:].mul_(s) for n in window
            }
            with plain.hooks(hooks):
                expected.append(float(plain.logprob(prompt, token)))
        assert results == pytest.approx(expected, abs=slack)
        if row.scale == 1:
            assert set(results) == {results[0]}
        effects.append(np.ptp(expected))
    assert max(effects) > 5 * slack


def test_a_right_trace_stays_on_the_fast_way(setting, plain):
    run, options, slack = setting
    said = command(at_the_end, right, (0.0, 1.0))(*options).output
    assert SLOW not in said
    assert_scaled_mlps(run, plain, slack)


@pytest.mark.parametrize(
    ("trace", "scales", "reason"),
    [
        (first_variants_option, (1.0, 0.0), "reads `scale` from only some"),
        (positions_as_index, (0.0,), r"test_own_traces.py, line \d+: .* `variant.positions`"),
        (label_as_index, (0.0,), "IndexError|other numbers"),
        (end_of_the_row, (0.0, 1e-9), "other numbers .* with the window range"),
        (reading_backwards, (0.0, 1e-9), "OutOfOrderError"),
        (from_the_heads_logits, (0.0,), "other numbers"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_trace_that_is_right_only_alone_goes_the_slow_way(setting, plain, trace, scales, reason):
    run, options, slack = setting
    said = command(at_the_end, trace, scales)(*options).output
    (line,) = [line for line in said.splitlines() if SLOW in line]
    assert re.search(reason, line) and re.search(r"about \d+ passes in place of \d+", line)
    assert_scaled_mlps(run, plain, slack)


def to_read(model, case, experiment):
    return [ks.Variant(case, positions=[len(case.prompt) - 1])]


def inputs_and_queries(model, batch):
    with model.trace(batch):
        norms = nnsight.save([])
        for layer in batch.layers:
            block = model.net.model.layers[layer]
            for states in (block.input, block.self_attn.q_proj.output):
                norms.append(states[batch.positions].norm(dim=-1))
    return torch.stack(norms, 1)


def test_every_module_can_be_reached_where_keys_are_grouped(run, plain):
    assert plain.config.num_key_value_heads < plain.config.num_attention_heads
    assert "OutOfOrderError" in command(to_read, inputs_and_queries)("--run", run).output
    below = [plain.embedding, *plain.blocks[:-1]]
    pairs = zip(below, plain.attentions, strict=True)
    modules = [module for block, attention in pairs for module in (block, attention.q_proj)]
    for case, _, (result,) in results_of(run):
        outputs = plain.outputs(modules, plain.prompt(case))
        assert result == pytest.approx([float(x[-1].norm()) for x in outputs], rel=1e-4)


def test_ks_measure_gets_whole_prompts_too(plain):
    def variants(model, case, index):
        return [ks.Variant(case, positions=[2], at=2)]

    def trace(model, batch):
        with model.trace(batch):
            norms = nnsight.save([])
            for layer in batch.layers:
                output = model.output("residual", layer)
                norms.append(torch.stack([output[0, v.at].norm() for v in batch.variants]))
        return norms[-1]

    prompts = ["The Eiffel Tower stands in the city of", "Cairo lies on the river called the"]
    for (variant,) in ks.measure(str(GROUPED), prompts, variants, trace):
        (states,) = plain.outputs(plain.blocks[-1:], variant.case.prompt)
        assert variant.result == pytest.approx(float(states[2].norm()), rel=1e-4)


def over_the_passage(model, case, experiment):
    return [ks.Variant(case, positions=case.span("context"))]


def root_of_a_sum(model, batch):
    with model.trace(batch):
        sums = nnsight.save([])
        for layer in batch.layers:
            sums.append(batch.total(model.output("mlp", layer)[batch.positions].square().sum(1)))
    return sums[-1].sqrt()


def test_pieces_are_compared_when_a_later_command_first_needs_them(run, plain, monkeypatch):
    script = command(over_the_passage, root_of_a_sum, additive=True)
    assert SLOW not in script("--run", run, "--limit", 1).output
    monkeypatch.setattr(traced, "SHORTEST_PIECE", 13)
    assert "in pieces" in script("--run", run, "--batch-tokens", 1).output
    for case, _, (result,) in results_of(run):
        (states,) = plain.outputs(plain.parts["mlp"][-1:], plain.prompt(case))
        assert result == pytest.approx(float(states[plain.span(case, "context")].norm()), rel=1e-4)


def first_layer_of_the_window(model, batch):
    with model.trace(batch):
        for count, layer in enumerate(batch.layers):
            if count == 0:
                model.output("mlp", layer)[batch.positions] = 0
        logp = nnsight.save(model.score(batch))
    return logp


def test_windows_together_are_compared(run, plain):
    script = command(at_the_end, first_layer_of_the_window)
    assert "beside other windows" in script("--run", run, *SIMULATED).output
    apart = command(at_the_end, first_layer_of_the_window, windows_together=False)
    assert SLOW not in apart("--run", run, *SIMULATED, "--as", "apart").output
    for case, _, results in results_of(run):
        prompt, token = plain.prompt(case), plain.answer(case, case["target"])[:1]
        for window, result in zip(WINDOWS, results[1:], strict=True):
            with plain.hooks({plain.parts["mlp"][window[0]]: lambda x: x[:, -2:].zero_()}):
                assert result == pytest.approx(float(plain.logprob(prompt, token)), abs=1e-4)


def with_foils(model, case, experiment):
    last = [len(case.prompt) - 1]
    return [ks.Variant(case, positions=last, answer=[7], foil=foil) for foil in (11, 222)]


def gradient_of_the_foil(model, batch):
    with model.trace(batch):
        states = [model.output("mlp", layer) for layer in batch.layers]
        losses = model.score(batch, [[variant.foil] for variant in batch.variants])
        gradient = batch.gradients(losses, states)[0]
        norms = nnsight.save(batch.total(gradient[batch.positions].float().norm(dim=-1)))
    return norms


def test_several_losses_on_one_sequence_each_get_their_gradient(setting, plain):
    run, options, slack = setting
    assert SLOW in command(with_foils, gradient_of_the_foil, gradients=True)(*options).output
    for case, row, (result,) in results_of(run):
        states = []
        with plain.hooks({plain.parts["mlp"][0]: lambda x, s=states: s.append(x.requires_grad_())}):
            logp = plain.logprob(plain.prompt(case), [(11, 222)[row.number]])
        (gradient,) = torch.autograd.grad(logp, states)
        assert result == pytest.approx(float(gradient[0, -1].norm()), rel=slack)


def to_generate(model, case, experiment):
    return [ks.Variant(case, scale=len(case.prompt) % 2)]


def steering_the_last_token(model, batch):
    def change(layer):
        model.output("mlp", layer)[:, -1] *= 0

    return batch.respond(change)


def first_cases_option(model, batch):
    def change(layer):
        model.output("mlp", layer)[:, -1] *= batch.variants[0].case.salt % 1

    return batch.respond(change)


@pytest.mark.parametrize(
    ("trace", "reason"),
    [(steering_the_last_token, "other numbers"), (first_cases_option, "reads `case`")],
    ids=["by number", "from the first"],
)
def test_generating_is_compared(run, plain, trace, reason):
    assert reason in command(to_generate, trace, generates=True)("--run", run).output
    for case, _, (result,) in results_of(run):
        last = len(plain.encode(case)["input_ids"]) - 1
        with plain.hooks({mlp: lambda x, n=last: x[:, n:].zero_() for mlp in plain.parts["mlp"]}):
            assert result["response"] == plain.respond(case, 3)


def test_a_change_that_leaves_the_responses_as_they_are_is_seen_too(run):
    def trace(model, batch):
        return batch.respond(lambda layer: model.output("mlp", layer)[:, -1].mul_(0.97))

    assert "other numbers" in command(to_generate, trace, generates=True)("--run", run).output


def test_the_check_is_done_once_for_a_table(run, monkeypatch):
    compared, start = [], slow_passes.SlowPasses.run

    def noting(passes):
        compared.append(passes.variants[0].experiment)
        return start(passes)

    monkeypatch.setattr(slow_passes.SlowPasses, "run", noting)
    counts = []
    for scales, options in [
        ((0.0,), ("--kind", "fact")),
        ((0.0,), ()),
        ((0.0, 0.5), ("--kind", "fact")),
        ((0.0,), ("--overwrite",)),
    ]:
        compared.clear()
        with counting_passes() as passes:
            command(at_the_end, right, scales)("--run", run, *options)
        assert passes["passes"]
        counts.append([sum(str(scale) in name for name in compared) for scale in (0.0, 0.5)])
    first, more_cases, new_experiment, replaced = counts
    assert first[0] >= 2 and replaced[0] >= 2
    assert more_cases[0] <= 1 and new_experiment == [0, 2]


def test_a_run_of_one_case_proves_nothing_of_larger_batches(run, plain):
    def trace(model, batch):
        with model.trace(batch):
            states = [model.output("mlp", layer) for layer in batch.layers]
            norms = nnsight.save(states[-1][0, -1].norm().repeat(len(batch.variants)))
        return norms

    script = command(to_read, trace)
    assert SLOW not in script("--run", run, "--limit", 1).output
    assert SLOW in script("--run", run).output
    for case, _, (result,) in results_of(run):
        (states,) = plain.outputs(plain.parts["mlp"][-1:], plain.prompt(case))
        assert result == pytest.approx(float(states[-1].norm()), rel=1e-4)


def test_a_later_command_knows_of_the_slow_way(run, monkeypatch):
    script = command(at_the_end, end_of_the_row, (0.0, 1e-9))
    assert SLOW in script("--run", run, "--kind", "fact").output
    monkeypatch.delattr("knowstream.model.passes.Passes.change")
    for options in ((), ("--overwrite",)):
        assert "other numbers" in script("--run", run, *options).output
    assert "measured already" in (said := script("--run", run).output) and SLOW not in said


@pytest.mark.parametrize("way", WAYS)
def test_an_edited_04_takes_the_passes_of_the_original(run, edited, no_figures, way):
    copy = edited("knockout", ("    return logp\n", "    return logp + 0\n"))
    options = ("--run", run, "--limit", 2, *WAYS[way])
    with counting_passes() as original:
        assert SLOW not in succeed("knockout", *options)
    with counting_passes() as copied:
        assert SLOW not in copy(*options, "--as", "copy").output
    assert copied == original and original["passes"] > 20


def test_both_scripts_of_the_guide_give_the_same_rows(run, tmp_path, no_figures):
    guide = (ROOT / "docs/changing-a-script.md").read_text()
    plain_way, fast_way, _ = re.findall(r"(?s)```python\n(.*?)```", guide)
    for name, text in (("plain", plain_way), ("fast", f"import knowstream as ks\n{fast_way}")):
        (file := tmp_path / f"{name}.py").write_text(text)
        main = runpy.run_path(str(file))["main"]
        said = CliRunner().invoke(main, ["--run", run, "--as", name], catch_exceptions=False).output
        assert "One MLP halved" in said and SLOW not in said
    values = [table(run, f"mlp_halved-{name}").value for name in ("plain", "fast")]
    np.testing.assert_allclose(*values, atol=1e-4)
    assert values[0].abs().max() > 0.01


def test_the_guides_reading_trace(run, plain, tmp_path):
    guide = (ROOT / "docs/changing-a-script.md").read_text()
    (file := tmp_path / "reading.py").write_text(
        "import knowstream as ks\n" + re.findall(r"(?s)```python\n(.*?)```", guide)[2]
    )
    names = runpy.run_path(str(file))
    assert SLOW not in command(names["variants"], names["trace"])("--run", run).output
    for case, _, (result,) in results_of(run):
        with plain.attention() as weights:
            plain.logprob(plain.prompt(case), [7])
        expected = torch.cat(weights)[:, :, -1, plain.span(case, "key")].sum(2)
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_rows_of_an_earlier_release_are_named_until_they_are_checked(run):
    def as_in_format_3():
        (run / ".state/skipped/mine.parquet").unlink()
        (code,) = record_of(run).query("kind == 'code'").hash
        write_parquet(run / "mine.parquet", table(run, "mine"), {"code": {"": code}})

    script = command(at_the_end, right)
    script("--run", run, "--limit", 1)
    as_in_format_3()
    assert "hardly checked" in (said := script("--run", run)).stderr and said.exit_code == 0
    script("--run", run, "--overwrite")
    assert not script("--run", run).stderr

    script = command(at_the_end, first_variants_option, (0.0, 1.0))
    script("--run", run, "--limit", 1, "--overwrite")
    as_in_format_3()
    assert "is measured again" in script("--run", run).stderr
    assert not script("--run", run).stderr


SHIPPED = [
    "attention-flow",
    "saliency",
    "saliency --method ablation --limit 1",
    "knockout --limit 1",
    "causal-tracing --limit 1 --samples 2 --kind fact --roles last",
    "causal-tracing --limit 1 --samples 2 --kind fact --roles last --method attribution",
    "kape --lowest 0.2",
    "deactivate --limit 2",
    "logit-lens",
    "heads --limit 1",
    "sources --limit 1",
]


@pytest.mark.slow
def test_the_numbered_scripts_pass_their_checks(setting, no_figures):
    _, options, _ = setting
    for words in SHIPPED:
        assert SLOW not in succeed(*words.split(), *options), words


def with_single_layers(model, case, experiment):
    windows = [range(layer, layer + 1) for layer in range(model.layers)]
    return [ks.Variant(case, positions=[len(case.prompt) - 1], answer=[7], windows=windows)]


def test_in_16_bits_a_change_that_misses_is_found_however_small_it_is(folders, tmp_path):
    def trace(model, batch):
        with model.trace(batch):
            for layer in batch.layers:
                model.output("mlp", layer)[0, -1] *= 0.98
            logp = nnsight.save(model.score(batch))
        return logp

    run = shutil.copytree(folders["bfloat16"], tmp_path / "run")
    assert "its change has no effect" in command(with_single_layers, trace)("--run", run).stderr
    effects = np.array([np.ptp(results) for *_, results in results_of(run)])
    assert effects.all() and np.median(effects) < SLACK["bfloat16"]


def test_a_gap_is_not_capped_where_the_right_number_is_near_zero():
    right, jittered, wrong = torch.tensor([[-0.015], [-0.02], [0.8]])
    allowed = comparison.TIMES_THE_ROUNDING * comparison.relative_gap(jittered, right)
    assert comparison.relative_gap(wrong, right) > 10 * allowed


def test_noise_in_a_trace_is_not_taken_for_rounding(run):
    def trace(model, batch):
        with model.trace(batch):
            for layer in batch.layers:
                model.output("mlp", layer)[0, -1] += torch.randn(model.width)
            logp = nnsight.save(model.score(batch))
        return logp

    assert "other numbers each time" in command(with_single_layers, trace)("--run", run).stderr
    assert all(np.ptp(results) for *_, results in results_of(run))


def adding_the_mean(model, batch):
    """The mean should be that of one variant's positions."""
    with model.trace(batch):
        for layer in batch.layers:
            output = model.output("mlp", layer)
            mean = output[batch.positions].mean(0)
            output[batch.positions] += batch.per_position("scale", output) * mean
        logp = nnsight.save(model.score(batch))
    return logp


def assert_as_alone(run, variants, trace, *scales):
    command(variants, trace, *scales, alone=True)("--run", run, "--as", "alone")
    ours, alone = (table(run, name).sort_values(["id", "scale"]) for name in ("mine", "mine-alone"))
    results = [rows.results.map(json.loads).tolist() for rows in (ours, alone)]
    np.testing.assert_allclose(*results, atol=1e-4)


def test_a_change_without_an_effect_proves_nothing(run, monkeypatch):
    def variants(model, case, experiment):
        (variant,) = at_the_end(model, case, experiment)
        variant.scale = float(len(case.prompt) >= longest_two)
        return [variant]

    cases = [c for c in cases_of(run).values() if (c["kind"], c["condition"]) == ("fact", "gold")]
    longest_two = sorted(len(Plain(GROUPED).prompt(case)) for case in cases)[1]
    script = command(variants, adding_the_mean)
    monkeypatch.setattr("knowstream.model.jobs.pack", first_apart)
    assert "other numbers" in script("--run", run).stderr
    assert_as_alone(run, variants, adding_the_mean)


def first_apart(items, *_):
    """In place of `pack`: the shortest case, then the next two, and then one at a time."""
    cases = [case for case, _ in items]
    batches = [cases[:1], cases[1:3], *([case] for case in cases[3:])]
    return [(batch, items[0][1]) for batch in batches if batch]


@pytest.mark.parametrize("options", [(), ("--overwrite",)], ids=["adding", "replacing"])
def test_rows_from_before_a_difference_are_measured_again(run, monkeypatch, options):
    """The first command's wrong rows pass, as if its sample had missed the mistake."""
    with monkeypatch.context() as blind:
        blind.setattr(comparison.SlowWay, "compare", lambda *_: None)
        assert not command(at_the_end, adding_the_mean, (1.0,))("--run", run).stderr
    script = command(at_the_end, adding_the_mean, (1.0, 2.0))
    assert "other numbers" in script("--run", run, *options).stderr
    assert_as_alone(run, at_the_end, adding_the_mean, (1.0, 2.0))
    assert "measured already" in (said := script("--run", run)).output and not said.stderr


def test_sums_from_before_a_difference_are_counted_again(run, edited, no_figures):
    change = ("counts.append(batch.total(fired))", "counts.append(batch.total(fired).sqrt())")
    options = ("--lowest", 0.2, "--find-share", 1, "--run")
    copy, other = edited("kape", change), shutil.copytree(run, run.with_name("other"))
    assert SLOW not in copy(*options, other).stderr
    assert "in pieces" in copy(*options, run, "--batch-tokens", 64).stderr
    ours, whole = (table(folder, "kape").filter(like="fired") for folder in (run, other))
    assert ours.size
    np.testing.assert_allclose(ours, whole, atol=1e-3)


def test_a_loop_that_carries_state_is_found_among_sliding_windows(run):
    def variants(model, case, experiment):
        windows = [range(max(n - 1, 0), min(n + 2, model.layers)) for n in range(model.layers)]
        return [ks.Variant(case, positions=case.span("key"), answer=[7], windows=windows)]

    command(variants, first_layer_of_the_window)("--run", run, *SIMULATED)
    assert_as_alone(run, variants, first_layer_of_the_window)


def test_alone_asks_for_the_slow_way(run, plain):
    assert SLOW not in command(at_the_end, label_as_index, alone=True)("--run", run).output
    assert_scaled_mlps(run, plain, SLACK["float32"])


def test_a_prompt_that_is_too_long_for_the_slow_way_is_measured_and_named(run, plain, monkeypatch):
    def without_memory(passes):
        raise MemoryError

    monkeypatch.setattr(slow_passes.SlowPasses, "run", without_memory)
    assert "was not compared" in command(at_the_end, right)("--run", run).output
    assert_scaled_mlps(run, plain, SLACK["float32"])
    assert "compared" not in set(record_of(run).kind)


def layers_of_the_handle(model, batch):
    with model.trace(batch):
        for layer in batch.layers:
            model.model.layers[layer].mlp.output[batch.positions] = 0
        logp = nnsight.save(model.score(batch))
    return logp


def invoking(model, batch):
    with model.trace(batch) as tracer:  # noqa: SIM117
        with tracer.invoke("Paris"):
            list(batch.layers)


def opening_an_empty_trace(model, batch):
    with model.trace() as tracer:  # noqa: SIM117
        with tracer.invoke("Paris"):
            list(batch.layers)


def without_the_loop(model, batch):
    with model.trace(batch):
        logp = nnsight.save(model.score(batch))
    return logp


def one_number(model, batch):
    return right(model, batch).sum()


@pytest.mark.parametrize(
    ("trace", "advice"),
    [
        (layers_of_the_handle, r"test_own_traces.py, line \d+: .* write `model.net.model`"),
        (invoking, r"line \d+: .*`tracer.invoke` .* step.each"),
        (opening_an_empty_trace, r"line \d+: Write `with model.trace\(batch\):`.* step.each"),
        (without_the_loop, "for layer in batch.layers"),
        (one_number, "one result for each variant"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_mistake_gets_one_line_that_says_what_to_write(run, trace, advice):
    result = command(at_the_end, trace)("--run", run)
    assert result.exit_code == 1 and re.fullmatch(f"Error: .*{advice}.*\n", result.stderr)


def test_what_cannot_be_measured_is_refused(run):
    def variants(model, case, experiment):
        noisy = case.corrupted([4], torch.neg)
        with pytest.raises(ValueError, match="in one call"):
            noisy.corrupted([5], torch.neg)
        how = {"donor": noisy.clean, "component": "residual", "windows": [range(2)]}
        return [ks.Variant(noisy, positions=[5], answer=[7], **how)]

    for flag, said in (("gradients", "no `windows`"), ("first_order", "has one layer")):
        assert said in command(variants, right, **{flag: True})("--run", run).stderr


def test_a_trace_that_fails_in_both_ways_leaves_no_mark(run):
    def trace(model, batch):
        return 1 / 0

    with pytest.raises(ZeroDivisionError):
        command(at_the_end, trace)("--run", run)
    assert not any(b"fast way" in file.read_bytes() for file in run.rglob("*.parquet"))
