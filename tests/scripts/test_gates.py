"""Script 14, and a dial of gates on a plain transformers model."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import knowstream as ks
from helpers import (
    cases_of,
    conflicting_facts,
    contents,
    quick_only,
    refused,
    succeed,
    table,
    without_figures,
)
from knowstream.errors import UserError
from knowstream.model import jobs
from knowstream.run.folder import Run
from reference import Plain

pytestmark = pytest.mark.usefixtures("no_figures")
FIT = ("--steps", 3, "--cases-per-step", 3, "--rate", 0.2, "--pull", 0.05)


def fitted(folder, model, *options):
    start = ("--cases", conflicting_facts(model, folder, 12), "--model", model, "--run", folder)
    with without_figures():
        succeed("gates", *start, "--max-new-tokens", 3, *FIT, *options)
    return folder


def stored(folder, name="gates"):
    return json.loads((folder / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    return fitted(tmp_path_factory.mktemp("gates"), model)


def plain_loss(plain, case, towards, gates):
    prompt = plain.prompt(case)
    if case["condition"] != "closed_book":
        follows_passage = (case["condition"], towards) == ("fake", "passage")
        answer = plain.answer(case, "Oslo" if follows_passage else case["answers"][0])
        with plain.gated(gates):
            return -plain.logprob(prompt, answer)[0]
    ids = torch.tensor([prompt + plain.answer(case, case["response"])[:-1]])
    usual = plain.model(ids).logits[0, len(prompt) - 1 :].log_softmax(-1)
    with plain.gated(gates):
        now = plain.model(ids).logits[0, len(prompt) - 1 :].log_softmax(-1)
    return torch.nn.functional.kl_div(now, usual, reduction="sum", log_target=True)


def assert_fits_as_torch_does(folder, model):
    plain, cases, fit = Plain(model), cases_of(folder), table(folder, "gates_fit")
    for towards, steps in fit.groupby("towards"):
        gates = torch.ones(len(plain.layers), plain.config.num_attention_heads, requires_grad=True)
        adam = torch.optim.Adam([gates], lr=0.2)
        for _, rows in steps.groupby("step"):
            assert rows.condition.nunique() == 3
            total = 0.05 * (gates - 1).abs().sum()
            for row in rows.itertuples():
                loss = plain_loss(plain, cases[row.id, row.condition], towards, gates)
                assert row.loss == pytest.approx(loss.item(), abs=5e-3)
                total = total + loss / (rows.condition == row.condition).sum()
            adam.zero_grad()
            total.backward()
            adam.step()
        assert (gates - 1).abs().max() > 0.3
        ours = np.array(stored(folder)["gates"][towards])
        assert ours == pytest.approx(gates.detach().numpy(), abs=2e-3)


@pytest.mark.parametrize(
    "family", quick_only(["llama-3"], ["llama-3", "gpt-2", "gemma-2", "gpt-oss"], ["gpt-2"])
)
def test_the_fit_equals_torchs_adam_on_the_plain_model(model_of, family, tmp_path):
    assert_fits_as_torch_does(fitted(tmp_path, model_of(family)), model_of(family))


@pytest.mark.parametrize(("seconds", "expected"), [(600, 2), (0, 2 * 3)])
def test_a_remote_job_takes_as_many_steps_as_it_has_time_for(
    model, tmp_path, monkeypatch, seconds, expected
):
    names, run = [], jobs.Runner.run
    monkeypatch.setattr(
        jobs.Runner, "run", lambda *given: names.append(given[1].name) or run(*given)
    )
    monkeypatch.setattr(jobs, "LOCAL_JOB_SECONDS", seconds)
    assert_fits_as_torch_does(fitted(tmp_path, model, "--remote", "--host", "local"), model)
    assert names.count("gates_fit") == expected


def test_a_fit_goes_on_from_its_stored_steps_and_a_changed_one_takes_none_of_them(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    assert "measured already" in succeed("gates", "--run", folder, *FIT, "--redraw")
    succeed("gates", "--run", folder, *FIT, "--steps", 4)
    assert table(folder, "gates_fit").groupby(["towards", "step", "hash"]).ngroups == 2 * 4
    succeed("gates", "--run", folder, *FIT, "--rate", 0.1)  # only the first step has the same gates
    assert table(folder, "gates_fit").groupby(["towards", "step", "hash"]).ngroups == 2 * (4 + 2)
    assert stored(folder) != stored(run)
    succeed("gates", "--run", folder, *FIT, "--overwrite")
    assert stored(folder) == stored(run)


@pytest.mark.slow
def test_shards_fit_the_same_gates_and_a_dry_run_changes_nothing(run, model, tmp_path):
    folder = fitted(tmp_path, model, "--steps", 1)
    before = contents(folder)
    said = succeed("gates", "--run", folder, *FIT, "--dry-run")
    assert said.count("gates_fit") == 1 and contents(folder) == before
    for shard in ("0/2", "1/2"):
        succeed("gates", "--run", folder, *FIT, "--shard", shard)
        for end, gates in stored(run)["gates"].items():
            assert stored(folder)["gates"][end] == pytest.approx(np.array(gates), abs=2e-4)


def test_heads_are_those_with_the_largest_effects_on_the_fitting_share(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    heads = ("gates", "--run", folder, "--method", "heads", "--top-heads", 2)
    assert "`knowstream heads --kind fact`" in refused(*heads)
    succeed("heads", "--run", folder, "--kind", "fact")
    cuts = table(folder, "knockout_heads")
    fitting = {case.id for case in ks.share_of(Run(folder).cases, 0.5)}
    effects = {(1, 2): 3.0, (0, 1): -2.0, (1, 0): 1.0}
    planted = np.array([effects.get(at, 0) for at in zip(cuts.layer, cuts["head"], strict=True)])
    planted = np.where(cuts.id.isin(fitting), planted, 100 * (planted == 0))
    cuts.assign(logp_cut=cuts.logp_clean - planted).to_parquet(folder / "knockout_heads.parquet")
    succeed(*heads)
    memory, passage = (np.array(stored(folder, "heads")["gates"][e]) for e in ("memory", "passage"))
    assert (memory[1, 2], memory[0, 1], (memory != 1).sum()) == (0, 2, 2)
    assert (passage == 2 - memory).all()
    assert set(pd.read_csv(folder / "gates.csv").gates) == {"gates", "heads"}


def test_a_subject_has_one_side_and_a_lone_question_keeps_its_usual_one():
    cases = [
        ks.Case(f"{s}/{q}", "d", "gold", f"{q} of town {s}?", subject=spelled)
        for s in range(60)
        for q, spelled in enumerate((f"Town {s}", f"town {s}", f"the Town {s}"))
    ]
    chosen = pd.Series([case.id.split("/")[0] for case in ks.share_of(cases, 0.5, by_subject=True)])
    assert set(chosen.value_counts()) == {3} and 20 < chosen.nunique() < 40
    assert ks.share_of(cases[::3], 0.5, by_subject=True) == ks.share_of(cases[::3], 0.5)


@pytest.mark.parametrize("family", quick_only(["llama-3"], ["llama-3", "gpt-2", "gemma-2"]))
def test_a_dial_of_gates_moves_smoothly_and_comes_off_again(model_of, family, tmp_path):
    plain, ids = Plain(model_of(family)), torch.tensor([[5, 9, 7, 11]])
    shape = len(plain.layers), plain.config.num_attention_heads
    memory, passage = 2 * torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))
    gates = {"memory": memory.tolist(), "passage": passage.tolist()}
    dial = {"format": 2, "model": str(model_of(family)), "strength": -1, "gates": gates}
    (file := tmp_path / "dial.json").write_text(json.dumps(dial))
    before = plain.model(ids).logits
    for strength, expected in ((None, memory), (0, memory**0), (0.5, (1 + passage) / 2)):
        with plain.gated(expected):
            logits = plain.model(ids).logits
        with ks.dial_applied(plain.model, file, strength=strength):
            assert torch.allclose(plain.model(ids).logits, logits, atol=1e-4)
        assert logits.equal(before) == (strength == 0)
    assert plain.model(ids).logits.equal(before)
    for change, given, said in (
        ({}, {"scale": 2}, "turned by its strength"),
        ({}, {"strength": float("nan")}, "finite"),
        ({"gates": {end: values[1:] for end, values in gates.items()}}, {}, "another shape"),
        ({"gates": {"memory": gates["memory"]}}, {}, "is not a dial"),
        ({"strength": "far"}, {}, "is not a dial"),
    ):
        file.write_text(json.dumps(dial | change))
        with pytest.raises(UserError, match=said), ks.dial_applied(plain.model, file, **given):
            pass


def test_bad_options_and_cases_get_one_line(run, built):
    assert "--top-heads does not go with" in refused("gates", "--run", run, "--top-heads", 3)
    assert "--lowest does not go" in refused("dial", "--run", run, "--method=gates", "--lowest", 1)
    assert "has no conflicts" in refused("gates", "--run", built)
