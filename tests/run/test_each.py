"""`step.each`, and the examples that are written with it, against plain transformers."""

import runpy
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner

import knowstream as ks
from helpers import ROOT, assert_same_results, cases_of, per_case, succeed, table
from own_traces import GROUPED, SIMULATED, as_command
from reference import Plain
from released_runs import counting_passes

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    options = ("--dataset", "sample", "--limit", 4, "--conditions", "gold,fake", "--ner", "none")
    succeed("build-passages", "--run", folder, "--model", GROUPED, "--max-new-tokens", 3, *options)
    return folder


@pytest.fixture(scope="module")
def plain():
    return Plain(GROUPED)


def example(name, *options):
    main = runpy.run_path(str(ROOT / f"examples/{name}.py"))["main"]
    result = CliRunner().invoke(main, [*map(str, options)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def last_states(plain, modules, case):
    return torch.stack([states[-1] for states in plain.outputs(modules, plain.prompt(case))])


def logits(plain, case):
    return plain.model(torch.tensor([plain.prompt(case)])).logits[0, -1]


def test_mean_ablation(run, plain):
    example("mean_ablation", "--run", run)
    measured = per_case(run, "mean_ablation")
    means = torch.stack([last_states(plain, plain.parts["mlp"], c) for c, _ in measured]).mean(0)
    assert len(measured) == 8
    for case, rows in measured:
        token = plain.answer(case, case["target"])[:1]
        usual = plain.logprob(plain.prompt(case), token)
        for layer, value in zip(rows.layer, rows.value, strict=True):
            mean = means[layer]
            with plain.hooks({plain.parts["mlp"][layer]: lambda x, m=mean: x[0, -1].copy_(m)}):
                change = plain.logprob(plain.prompt(case), token) - usual
            assert value == pytest.approx(float(change), abs=1e-4)


def test_direct_attribution(run, plain):
    example("direct_attribution", "--run", run)
    for case, rows in per_case(run, "direct_attribution"):
        token = plain.answer(case, case["target"])[0]
        embedding, stream = last_states(plain, [plain.embedding, plain.blocks[-1]], case)
        scale = (stream.square().mean() + plain.config.rms_norm_eps).rsqrt()
        direction = plain.model.lm_head.weight[token] * plain.norm.weight * scale
        for component in ("attention", "mlp"):
            expected = last_states(plain, plain.parts[component], case) @ direction
            values = rows[rows.component == component].value
            np.testing.assert_allclose(values, expected, atol=1e-4)
        whole = rows.value.sum() + float(embedding @ direction)
        assert whole == pytest.approx(float(logits(plain, case)[token]), abs=1e-4)


def test_path_patching(run, plain):
    """The reference patches one attention, and holds all that follows at its usual output."""
    example("path_patching", "--run", run)
    writers = [*plain.attentions, *plain.parts["mlp"]]
    for case, rows in per_case(run, "path_patching"):
        true, planted = (plain.answer(case, case[name])[0] for name in ("rival", "planted"))
        gold = cases_of(run)[case["id"], "gold"] | {"lead": case.get("lead", "")}
        donated = last_states(plain, plain.attentions, gold | {"gap": case.get("gap", " ")})
        usual = dict(zip(writers, last_states(plain, writers, case), strict=True))
        before = logits(plain, case)
        for layer, value in zip(rows.layer, rows.value, strict=True):
            held = usual | {plain.attentions[layer]: donated[layer]}
            with plain.hooks({m: lambda x, s=s: x[0, -1].copy_(s) for m, s in held.items()}):
                moved = logits(plain, case) - before
            assert value == pytest.approx(float(moved[true] - moved[planted]), abs=1e-4)
        assert rows.value.abs().max() > 1e-3


def test_probe(run, plain):
    example("probe", "--run", run)
    fitted, tested = per_case(run, "states"), per_case(run, "probe")
    assert not {case["question"] for case, _ in fitted} & {case["question"] for case, _ in tested}
    means = {}
    for condition in ("gold", "fake"):
        cases = [case for case, _ in fitted if case["condition"] == condition]
        means[condition] = torch.stack([last_states(plain, plain.blocks, c) for c in cases]).mean(0)
    for case, rows in tested:
        states = last_states(plain, plain.blocks, case)
        gold, fake = ((states - means[name]).norm(dim=1) for name in ("gold", "fake"))
        assert rows.value.tolist() == (fake < gold).float().tolist()
    assert set(table(run, "probe").value) == {0, 1}


def key_state(net, case, layer=0):
    with net.trace(case.prompt):
        state = net.model.layers[layer].output[0, case.span("key")].mean(0).save()
    return [{"layer": layer, "value": state.norm()}]


def script(measure, *data, **columns):
    def main(step):
        step.each("mine", step.cases(("gold", "fake"), ("gold", "fake")), measure, *data, **columns)
        step.report("mine", "Mine", step.rows("mine"), "Size")
        step.finish()

    return as_command(main)


def test_it_resumes_and_takes_shards_and_the_remote_path(run, tmp_path):
    others = [shutil.copytree(run, tmp_path / name) for name in ("grown", "sharded", "remote")]
    script(key_state)("--run", run)
    passes = []
    for options in (("--limit", 1), (), ()):
        with counting_passes() as counts:
            script(key_state)("--run", others[0], *options)
        passes.append(counts["passes"])
    assert passes[1] - passes[0] == 12 - 4 and passes[2] == 0
    assert "others are not" in script(key_state)("--run", others[1], "--shard", "0/2").output
    script(key_state)("--run", others[1], "--shard", "1/2")
    script(key_state)("--run", others[2], *SIMULATED)
    for other in others:
        assert_same_results(other, run, ["mine"])


def test_a_second_measurement_covers_all_shards(run, tmp_path):
    sharded = shutil.copytree(run, tmp_path / "sharded")
    example("mean_ablation", "--run", run)
    assert "Dry run" in example("mean_ablation", "--run", sharded, "--dry-run")
    for shard in ("0/2", "1/2"):
        example("mean_ablation", "--run", sharded, "--shard", shard)
    assert_same_results(sharded, run, ["mean_ablation"])


def test_it_takes_untrained_and_by(run):
    script(key_state)("--run", run, "--by", "key_source")
    script(key_state)("--run", run, "--untrained")
    assert not np.allclose(table(run, "mine").value, table(run / "untrained", "mine").value)
    (summary,) = run.glob("mine_by_key_source.csv")
    assert pd.read_csv(summary).group.str.contains("key_source").all()


def test_columns_make_experiments_and_changed_data_stops(run):
    def measure(net, case, shift, depth):
        return [{"layer": 0, "value": key_state(net, case, depth)[0]["value"] + shift}]

    for depth in (0, 1):
        assert script(measure, {"shift": 0}, depth=depth)("--run", run).exit_code == 0
    means = table(run, "mine").groupby("depth").value.mean()
    assert len(means) == 2 and means[0] != means[1]
    assert "`shift` has changed" in script(measure, {"shift": 1}, depth=1)("--run", run).stderr
    assert "by other code" in script(key_state, layer=1)("--run", run).stderr


def test_vectors_come_back_as_they_were(run):
    def measure(net, case):
        block = torch.arange(24.0).view(2, 3, 4) + len(case.prompt)
        row = {"block": block.bfloat16(), "ids": torch.tensor(case.prompt), "n": len(case.prompt)}
        return [row | {"mixed": [torch.tensor(1.0), 2.0], "array": np.ones((2, 2))}]

    def main(step):
        cases = step.cases(("gold",))
        step.each("mine", cases, measure)
        arrays.update({name: step.array("mine", cases, name) for name in names})
        step.array("mine", cases, "ids")

    arrays, names = {}, ("block", "n", "mixed", "array")
    for options in (("--limit", 2), ()):
        assert "differ in length" in as_command(main)("--run", run, *options).stderr
    expected = np.arange(24).reshape(2, 3, 4) + arrays["n"][:, None, None, None]
    assert arrays["block"].dtype == np.float32 and np.array_equal(arrays["block"], expected)
    assert arrays["mixed"].tolist() == [[1, 2]] * 4 and arrays["array"].shape == (4, 2, 2)


def test_an_array_is_of_this_commands_experiment(run):
    def main(step):
        cases = step.cases(("gold",))
        for scale in scales:
            step.each("mine", cases, lambda net, case, scale: [{"v": scale}], scale=scale)
        arrays.append(step.array("mine", cases, "v").tolist())
        step.finish()

    arrays = []
    for scales in ([1], [np.int64(3)], [1, 3]):  # noqa: B007
        said = as_command(main)("--run", run).stderr
    assert arrays == [[1] * 4, [3] * 4] and "several experiments" in said


def test_a_column_can_change_its_type_with_the_code_but_not_within_a_table(run):
    def rows_with(value):
        return lambda net, case, k: [{"layer": 0, "value": 1.0, "v": value}]

    assert script(rows_with(1.0), k=1)("--run", run).exit_code == 0
    assert "`k` of mine.parquet" in script(rows_with(1.0), k="all")("--run", run).stderr
    assert "measured already" in script(rows_with(1.0), k=1)("--run", run).output
    assert script(rows_with({"a": torch.ones(2)}), k=1)("--run", run, "--overwrite").exit_code == 0
    assert table(run, "mine").v[0]["a"].tolist() == [1, 1]


def test_attention_weights_on_request(run, plain):
    def measure(net, case):
        with net.trace(case.prompt):
            weights = net.model.layers[2].self_attn.output[1].save()
        return [{"layer": 2, "value": weights[0, :, -1, case.span("key")].sum()}]

    assert "attention_weights=True" in script(measure)("--run", run).stderr
    script(measure, attention_weights=True)("--run", run)
    for case, rows in per_case(run, "mine"):
        with plain.attention() as weights:
            logits(plain, case)
        expected = weights[2][0, :, -1, plain.span(case, "key")].sum()
        assert rows.value.item() == pytest.approx(float(expected), abs=1e-5)
    succeed("attention-flow", "--run", run, "--limit", 1)


def test_cases_without_rows_are_counted(run):
    def measure(net, case):
        if case.text.kind == "fact" and case.text.condition == "gold":
            raise ks.Skip("a gold fact")
        if case.text.kind == "fact":
            return []
        vector = torch.tensor([0.0, float("nan" if case.text.condition == "fake" else 1)])
        return {"layer": 0, "value": 1.0, "vector": vector}

    script(measure)("--run", run)
    skipped = pd.read_csv(run / "mine_skipped.csv").set_index("reason").cases.to_dict()
    assert skipped == {"a gold fact": 4, "the function gave no row": 4, "a value was not finite": 4}
    assert len(table(run, "mine")) == 4


def without_requires_grad(net, case):
    with net.trace(case.prompt):  # noqa: SIM117
        with net.lm_head.output.sum().backward():
            print("never")


@pytest.mark.parametrize(
    ("measure", "columns", "advice"),
    [
        (lambda net, case: 0.5, {}, "a list of dicts"),
        (lambda net, case: [{"layer": 0, "value": torch.ones(1)}], {}, "holds vectors"),
        (lambda net, case: [{"id": 0}], {}, "`id`, which every row gets"),
        (lambda net, case: [], {"scale": 2}, "has to take (net, case, scale)"),
        (lambda net, case, layer: [{"layer": 3}], {"layer": 2}, "its own `layer`"),
        (lambda net, case: case.span("passage"), {}, "No case has a span 'passage'"),
        (lambda net, case: case.answer("gold"), {}, "No case has an answer 'gold'"),
        (lambda net, case: case.twin("gold").corrupted([3], abs), {}, "only in step.measure"),
        (lambda net, case, layers: [], {"layers": [1, 2]}, "anything else as data"),
        (lambda net, case: [{"layer": 0}, {"layer": "last"}], {}, "only numbers, only texts"),
        (without_requires_grad, {}, "requires_grad_()"),
    ],
    ids=[
        "number",
        "vector",
        "taken",
        "argument",
        "column",
        "span",
        "answer",
        "corrupted",
        "list",
        "mixed",
        "gradient",
    ],
)
def test_a_mistake_gets_one_line(run, measure, columns, advice):
    result = script(measure, **columns)("--run", run)
    assert result.exit_code == 1 and advice in result.stderr.splitlines()[-1]
