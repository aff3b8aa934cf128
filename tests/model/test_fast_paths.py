"""What makes the scripts fast and small, against the plain way. test_reference.py has the rest."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch

from helpers import assert_same_results, contents, per_case, quick_only, succeed, table
from knowstream.model import generate, jobs, traced
from knowstream.model.load import load
from knowstream.model.tokens import Tokens
from reference import Plain

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def passes(monkeypatch):
    """The rows, traced tokens and keys of each pass, and the layers that it ran."""
    seen, trace, resume = [], traced.Model.trace, traced.Model.resume

    def tracing(self, batch):
        rows, width = batch.ids.shape
        past = getattr(batch, "tokens", batch).past  # a script's batch wraps its tokens
        seen.append({"rows": rows, "width": width, "past": past.width, "layers": self.layers})
        return trace(self, batch)

    def resuming(self, layer, residual):
        seen[-1]["layers"] -= layer + 1
        resume(self, layer, residual)

    monkeypatch.setattr(traced.Model, "trace", tracing)
    monkeypatch.setattr(traced.Model, "resume", resuming)
    return seen


@pytest.mark.parametrize("family", ["llama-3", "gemma-2", "mistral"])
def test_a_long_prompt_goes_in_pieces(model_of, family, own_cases, tmp_path, passes, monkeypatch):
    steps = {"attention-flow": (), "saliency": (), "kape": ("--find-share", 1), "logit-lens": ()}
    start = ("--model", model_of(family), "--cases", own_cases, "--max-new-tokens", 2, "--run")
    for step, options in steps.items():
        succeed(step, *start, tmp_path / "whole", *options)
    assert max(each["width"] for each in passes) > 50
    passes.clear()
    monkeypatch.setattr(traced, "SHORTEST_PIECE", 13)
    for step, options in steps.items():
        succeed(step, *start, tmp_path / "pieces", *options, "--batch-tokens", 1)
    assert max(each["width"] for each in passes) == 13
    names = ["attention_flow", "attention_contribution", "saliency", "kape", "logit_lens"]
    assert_same_results(tmp_path / "pieces", tmp_path / "whole", names)


@pytest.mark.parametrize("family", quick_only(["llama-3"], ["llama-3", "gemma-2", "gpt-2"], []))
def test_long_prompts_share_their_passes(
    model_of, family, own_cases, tmp_path, passes, monkeypatch
):
    steps = ("attention-flow", "saliency")
    start = ("--model", model_of(family), "--cases", own_cases, "--max-new-tokens", 2, "--run")
    for step in steps:
        succeed(step, *start, tmp_path / "whole")
    monkeypatch.setattr(traced, "PIECE", 7)
    monkeypatch.setattr(traced, "SHORTEST_PIECE", 7)
    for step in steps:
        passes.clear()
        succeed(step, *start, tmp_path / "pieces")
        assert sum(each["rows"] > 1 and each["width"] == 7 for each in passes) > 2, step
    names = ["attention_flow", "attention_contribution", "saliency"]
    assert_same_results(tmp_path / "pieces", tmp_path / "whole", names)


@pytest.mark.parametrize("length", [950, 1150, 4000, 16000])
def test_prompts_of_any_length_are_batched_by_memory(length):
    items = [(Tokens((str(n), "", ""), [5] * length), []) for n in range(200)]
    (first, _), *_ = jobs.pack(items, 32_000, jobs.Task("test", print))
    assert len(first) == 32_000 // length


def test_the_examples_are_read_once_for_all_batches(run, passes):
    succeed("logit-lens", "--run", run, "--batch-tokens", 600)
    from_the_start = [each for each in passes if each["past"] == 0 and each["width"] > 50]
    assert len(passes) > 8 and len(from_the_start) == 1


def greedy(plain, case, ends, longest):
    written = []
    while len(written) < longest and not set(written) & set(ends):
        logits = plain.model(torch.tensor([case.prompt + written])).logits
        written.append(int(logits[0, -1].argmax()))
    return written


@pytest.fixture
def writing(monkeypatch):
    """For each call that generates: how many tokens each of its lines had by then."""
    seen = []

    def write(model, batch, lines, *rest, write=generate.write):
        seen.append([len(line.tokens) for line in lines])
        return write(model, batch, lines, *rest)

    monkeypatch.setattr(generate, "write", write)
    return seen


def prompts(count):
    draw = np.random.RandomState(0).randint
    return [Tokens((str(n), "", ""), [1, *draw(20, 800, 5 + n).tolist()]) for n in range(count)]


def test_long_prompts_are_read_together_before_they_generate(model, monkeypatch, passes):
    loaded, plain = load(str(model), None, "cpu", "float32").model, Plain(model)
    monkeypatch.setattr(traced.Model, "piece", 3)
    monkeypatch.setattr(loaded, "batch_tokens", 4096)
    cases = prompts(12)[6:]
    for case, row in zip(cases, generate.respond(loaded, cases, [], 3), strict=True):
        assert row["tokens"] == greedy(plain, case, loaded.line_ends, 3)
    assert [(each["rows"], each["width"]) for each in passes[-2:]] == [(6, 3), (6, 3)]


def test_finished_lines_are_dropped(model, monkeypatch, writing):
    loaded, plain = load(str(model), None, "cpu", "float32").model, Plain(model)
    monkeypatch.setattr(loaded, "line_ends", [*range(0, 900, 4)])
    monkeypatch.setattr(loaded, "batch_tokens", 4096)
    for case, row in zip(prompts(12), generate.respond(loaded, prompts(12), [], 8), strict=True):
        assert row["tokens"] == greedy(plain, case, loaded.line_ends, 8)
    rows = [*map(len, writing)]
    assert len(rows) > 2 and rows == sorted(set(rows), reverse=True)


@pytest.mark.parametrize("family", ["llama-3", "gpt-2", "gemma-2", "mistral"])
def test_waiting_cases_take_the_place_of_finished_ones(model_of, family, monkeypatch, writing):
    loaded, plain = load(str(model_of(family)), None, "cpu", "float32"), Plain(model_of(family))
    runner, cases = jobs.Runner(loaded.model, 100, "float32"), prompts(24)
    ends = [greedy(plain, case, [], 1)[0] for index, case in enumerate(cases) if index % 3]
    monkeypatch.setattr(loaded.model, "line_ends", ends)
    done = runner.map(jobs.answering_task("test", 5), [(case, []) for case in cases])
    written = {row["case"]: row["tokens"] for _, rows in done for row in rows}
    assert written == {case.key: greedy(plain, case, ends, 5) for case in cases}
    assert any(min(lines) == 0 < max(lines) for lines in writing)
    cut_off = any(len(line) == 5 and line[-1] not in ends for line in written.values())
    assert cut_off or family == "gpt-2"  # which knows too few tokens to go on for so long
    assert max(map(len, writing)) <= 100 // generate.generation_size(cases[0], 5)


def test_a_batch_ends_where_padding_costs_more_than_another_pass():
    items = [(Tokens((str(n), "", ""), [5] * n), []) for n in (20, 21, 22, 300, 301, 1100, 1100)]
    batches = jobs.pack(items, 4096, jobs.Task("test", print))
    assert [len(cases) for cases, _ in batches] == [3, 2, 2]


@pytest.mark.parametrize("family", ["llama-2", "gpt-2", "gemma-2"])
def test_attribution_is_the_slope_of_a_restoration(model_of, family, own_cases, tmp_path, passes):
    """Against a finite difference: each state is moved a little of the way to the clean one."""
    start = ("--run", tmp_path, "--model", model_of(family), "--cases", own_cases, "--kind", "fact")
    options = ("--samples", 2, "--noise-std", 1, "--method", "attribution")
    assert "first-order estimate" in succeed("causal-tracing", *start, *options)
    plain = Plain(model_of(family))
    plain.model.double()
    for case, rows in per_case(tmp_path, "causal_tracing"):
        assert set(rows.method) == {"attribution"} and rows.role.nunique() == 6
        assert np.log(rows.p_corrupt.iloc[0]) == pytest.approx(
            np.log(plain.traced(case, 1, 2)), abs=1e-4
        )
        assert np.log(rows.p_clean.iloc[0]) == pytest.approx(
            np.log(plain.traced(case, 0, 1)), abs=1e-4
        )
        for row in rows.sample(25, random_state=0).itertuples():
            cell = row.component, row.layer, row.position
            up, down = (plain.traced(case, 1, 2, cell, part=part) for part in (0.002, -0.002))
            slope = (up - down) / 0.004 / row.p_corrupt
            assert row.p_restored / row.p_corrupt - 1 == pytest.approx(slope, rel=0.01, abs=2e-3)


def test_attribution_is_kept_apart_and_compared_with_the_exact_grid(run):
    start = ("causal-tracing", "--run", run, "--samples", 2, "--limit", 1, "--kind", "fact")
    succeed(*start)
    exact = pd.read_csv(run / "causal_tracing_summary.csv")
    assert "Rank correlation" in succeed(*start, "--method", "attribution")
    both = pd.read_csv(run / "causal_tracing_summary.csv")
    assert len(both) == 2 * len(exact) == 2 * len(both.merge(exact[exact.method == "exact"]))
    rows = table(run, "causal_tracing").query("condition == 'gold' & component == 'mlp'")
    rows = rows.assign(effect=rows.p_restored - rows.p_corrupt)
    grid = rows.pivot(index=["position", "layer"], columns="method", values="effect")
    said = pd.read_csv(run / "causal_tracing_agreement.csv")
    (agreement,) = said.query("condition == 'gold' & component == 'mlp' & group == 'facts'")["mean"]
    assert agreement == pytest.approx(grid.corr("spearman").iloc[0, 1], abs=1e-5)


def estimates(output):
    """Cases, passes, tokens and remote jobs, by work."""
    lines = output.partition("remote jobs")[2].splitlines()[1:-1]
    return {" ".join(line.split()[:-6]): [*map(int, line.split()[-6:-2])] for line in lines}


@pytest.mark.parametrize(
    "step",
    [
        ("attention-flow",),
        ("saliency", "--method", "ablation"),
        ("knockout",),
        ("causal-tracing", "--samples", 2, "--kind", "fact"),
        ("logit-lens",),
    ],
    ids=lambda step: step[0],
)
def test_a_dry_run_foretells_the_work_and_does_none(run, passes, step):
    before = contents(run)
    ((cases, foretold, tokens, jobs),) = estimates(
        succeed(*step, "--run", run, "--dry-run")
    ).values()
    assert contents(run) == before and len(passes) <= 6 and jobs == 0
    passes.clear()
    succeed(*step, "--run", run)
    names = [file.stem for file in run.glob("*.parquet")]
    assert (
        cases == pd.concat(table(run, name) for name in names).groupby(["id", "condition"]).ngroups
    )
    assert len(passes) == pytest.approx(foretold, rel=0.3, abs=8)
    ran = sum(each["rows"] * each["width"] * each["layers"] / 4 for each in passes)
    assert 0.9 * tokens <= ran <= 1.7 * tokens  # padding and the examples come on top
    assert "measured already" in succeed(*step, "--run", run, "--dry-run")


def test_a_dry_run_of_all_needs_no_run_and_leaves_none(model, tmp_path):
    start = (
        "all",
        "--run",
        tmp_path / "run",
        "--model",
        model,
        "--dataset",
        "sample",
        "--limit",
        6,
    )
    work = estimates(succeed(*start, "--dry-run"))
    assert {"closed-book answers", "knockout", "kape", "deactivate", "logit_lens"} <= set(work)
    assert work["closed-book answers"][0] == 12
    assert work.pop("total") == [*np.sum([*work.values()], 0)] and not (tmp_path / "run").exists()


def test_a_dry_run_of_an_overwrite_replaces_nothing(run, tmp_path):
    before = contents(shutil.copytree(run, tmp_path / "copy"))
    start = ("all", "--run", run, "--dataset", "sample", "--limit", 2, "--overwrite", "--dry-run")
    assert "logit_lens" in estimates(succeed(*start)) and contents(run) == before
