"""Script 11, the flags of 06 and 07 that start it, and a dial on a plain transformers model."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import tiny
from helpers import (
    assert_same_results,
    cases_of,
    conflicting_facts,
    per_case,
    refused,
    succeed,
    table,
    without_figures,
)
from knowstream import dial_applied
from knowstream.cases import conflicts
from knowstream.cases.case import Case
from knowstream.errors import UserError
from knowstream.run.folder import Run
from knowstream.run.neurons import Neurons, equal_in_size, half_of, question_hash, read_neurons
from reference import Plain

FILES = ("kape", "effect")


def dial(folder):
    return "dial", "--run", folder, "--scale", "0,1,3", "--compare", folder / "effect.parquet"


def measured(folder, model, *options):
    cases = ("--cases", conflicting_facts(model, folder), "--model", model, "--max-new-tokens", 3)
    find = ("--run", folder, "--lowest", 0.2, "--kind", "fact", *cases)
    with without_figures():
        for step in (("kape", *find), ("dial", *find, "--select", "effect"), dial(folder)):
            for shard in options or [()]:
                succeed(*step, *shard)
    return folder


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    return measured(tmp_path_factory.mktemp("dial"), model)


def finding(case):
    return int(question_hash(case["question"]), 16) < 2**63


@pytest.mark.parametrize(
    "family", ["llama-3", *(pytest.param(f, marks=pytest.mark.slow) for f in ("gpt-2", "gemma-2"))]
)
def test_an_effect_is_the_rate_at_which_scaling_moves_the_margin(
    model_of, family, tmp_path, no_figures
):
    model = model_of(family)
    start = ("--cases", conflicting_facts(model, tmp_path, 8), "--model", model, "--run", tmp_path)
    succeed("dial", *start, "--select", "effect", "--find-share", 1, "--max-new-tokens", 3)
    cases = [c for c in cases_of(tmp_path).values() if c["condition"] == "fake" and c["known"]]
    plain, neurons = Plain(model), table(tmp_path, "effect")
    plain.model.double()

    def margin(neuron, scale):
        with plain.silenced({neuron.layer: [neuron.neuron]}, scale):
            each = [
                [
                    plain.logprob(plain.prompt(c), plain.answer(c, a))
                    for a in ("Oslo", *c["answers"])
                ]
                for c in cases
            ]
        return np.mean([float(external - internal) for external, internal in each])

    chosen = neurons[neurons.kind != ""]
    assert len(cases) > 1 and len(chosen) == len(neurons) // 100
    assert chosen.effect.abs().min() >= neurons.effect[neurons.kind == ""].abs().max()
    for neuron in chosen.head(3).itertuples():
        rate = (margin(neuron, 1 + 2**-6) - margin(neuron, 1 - 2**-6)) * 2**5
        assert neuron.effect == pytest.approx(rate, rel=5e-3)
        assert neuron.kind == ("ek" if rate > 0 else "ik")


def test_the_dial_equals_the_plain_one_on_unseen_questions(run, model):
    plain, rows = Plain(model), table(run, "dial")
    tables = equal_in_size([table(run, name) for name in FILES], None)
    assert tables[0].kind.value_counts().to_dict() == tables[1].kind.value_counts().to_dict()
    about, sets = {"questions": [], "layers": len(plain.layers)}, {("", "normal"): []}
    for name, neurons in zip(FILES, tables, strict=True):
        file = Neurons(run / name, neurons, about)
        for kind in ("ik", "ek"):
            sets[name, kind], sets[name, f"random_{kind}"] = (
                file.of_kind(kind),
                file.control(kind, 1),
            )
    assert rows.groupby(["neurons", "setting", "scale"]).ngroups == 1 + 2 * 4 * 2
    assert set(rows.condition) == {"closed_book", "gold", "fake"} and rows.response.nunique() > 30
    for case, its_rows in per_case(run, "dial")[:9]:
        assert not finding(case) and (case["known"] or case["condition"] != "fake")
        for row in its_rows.itertuples():
            neurons = sets[row.neurons.split(":")[0], row.setting]
            with plain.silenced(dict(enumerate(neurons)), row.scale):
                assert row.response == plain.respond(case, 3)


def test_the_cost_of_effect_neurons_is_not_thinned_by_unknown_facts(run, tmp_path, no_figures):
    folder = shutil.copytree(run, tmp_path / "run")
    (folder / "dial.parquet").unlink()
    succeed("dial", "--run", folder, "--scale", 0, "--neurons", folder / "effect.parquet")
    assert any(finding(case) and not case["known"] for case in cases_of(folder).values())
    assert not any(finding(case) for case, _ in per_case(folder, "dial"))


def test_a_smaller_set_keeps_the_strongest(run):
    kape, effect = (table(run, name) for name in FILES)
    small = equal_in_size([kape, effect], 2)
    assert {*small[1].query("kind == 'ik'").index} == {*effect.effect.nsmallest(2).index}
    assert (
        small[0].query("kind == 'ek'").kape.max()
        <= kape.query("kind == 'ek'").kape.nsmallest(2).max()
    )
    assert equal_in_size([kape, effect.assign(kind="")], None)[0].equals(kape)


@pytest.mark.slow
def test_shards_and_pieces(run, model, tmp_path, monkeypatch):
    monkeypatch.setattr("knowstream.model.traced.SHORTEST_PIECE", 7)
    measured(tmp_path, model, ("--shard", "1/2", "--batch-tokens", 1), ("--shard", "0/2"))
    assert_same_results(tmp_path, run, ["effect", "dial"])
    assert read_neurons(tmp_path / "effect.parquet")[1] == read_neurons(run / "effect.parquet")[1]


def test_one_half_chooses_and_the_other_reports(run, model, tmp_path):
    """On the first half, `ek` at 3 wins every conflict and `ik` at 0 too, but that one costs F1.
    On the second half `ek` wins either at 0, which was not chosen, or at 3."""
    folder = shutil.copytree(run, tmp_path / "run")
    rows = table(folder, "dial")
    half = rows.id.map({case.id: half_of(case.question) for case in Run(folder).cases})
    ek3, ek0, ik0 = (
        (rows.setting == name) & (rows.scale == scale) & rows.neurons.str.startswith("effect")
        for name, scale in (("ek", 3), ("ek", 0), ("ik", 0))
    )
    for second, aim, moved in ((ek0, "missed", 0), (ek3, "met", 1)):
        wins = ik0 | (ek3 & (half == 0)) | (second & (half == 1))
        planted = rows.assign(follows=np.where(wins, "passage", "memory"), f1=1.0 - ik0)
        planted.to_parquet(folder / "dial.parquet")
        succeed(*dial(folder))
        chosen = pd.read_csv(folder / "dial_choice.csv").query("measure == 'follows_passage'")
        (best,) = chosen[chosen.setting != "none"].itertuples()
        assert (best.setting, best.scale, best.towards, best.aim) == ("ek", 3, "passage", aim)
        assert best.mean == moved and set(chosen.query("towards == 'memory'").aim) == {"no room"}
    assert len(list(folder.glob("figures/dial_*.png"))) == 2

    (file,), plain = folder.glob("dial_*.json"), Plain(model)
    case, its_rows = per_case(run, "dial")[0]
    with dial_applied(plain.model, file):
        assert plain.respond(case, 3) == its_rows.response[ek3].item() != case["response"]
    assert plain.respond(case, 3) == case["response"]
    assert json.loads(file.read_text())["change"]["follows_passage"]["mean"] == 1

    planted.assign(follows=np.where(ik0, "passage", "memory")).to_parquet(folder / "dial.parquet")
    succeed(*dial(folder))
    chosen = pd.read_csv(folder / "dial_choice.csv").dropna(subset="mean").set_index("measure")
    assert set(chosen.chosen) == {"over the cost"} and not file.exists()
    assert chosen["mean"][["follows_passage", "gold_f1"]].tolist() == [1, -1]


@pytest.mark.parametrize("family", tiny.DENSE)
def test_a_file_scales_every_family(model_of, family, tmp_path):
    plain, ids = Plain(model_of(family)), torch.tensor([[5, 6, 7]])
    neurons = [[1, 4] * (layer == 1) for layer in plain.layers]
    dial = {"format": 1, "model": str(model_of(family)), "scale": 2, "neurons": neurons}
    (file := tmp_path / "dial.json").write_text(json.dumps(dial), encoding="utf-8-sig")
    before = plain.model(ids).logits
    with plain.silenced({1: [1, 4]}, -3.0):
        expected = plain.model(ids).logits
    with pytest.raises(KeyError), dial_applied(plain.model, file, scale=-3):
        assert plain.model(ids).logits.equal(expected) and not expected.equal(before)
        raise KeyError
    assert plain.model(ids).logits.equal(before)
    for change, said in (
        ({"neurons": neurons[1:]}, "another shape"),
        ({"neurons": [[10**6]] * len(neurons)}, "another shape"),
        ({"scale": "high"}, "is not a dial"),
        ({"format": 3}, "Upgrade"),
    ):
        file.write_text(json.dumps(dial | change))
        with pytest.raises(UserError, match=said), dial_applied(plain.model, file):
            pass


def test_a_fact_is_judged_by_its_beginning():
    fact = Case("a", "d", "fake", "It is in", ["New York"], "fact", planted="Oslo")
    said = ("Oslo, not New York", "New York and Oslo", "a city near Oslo")
    assert [conflicts.follows(fact, text) for text in said] == ["passage", "memory", "neither"]
    assert [conflicts.f1(fact, text) for text in ("New York, a city", "New Delhi", "")] == [
        1,
        0.5,
        0,
    ]


def test_the_old_flags_find_these_rows(run, tmp_path, no_figures):
    folder = shutil.copytree(run, tmp_path / "run")
    find = ("--run", folder, "--lowest", 0.2, "--kind", "fact", "--select", "effect")
    assert "measured already" in succeed("kape", *find)
    assert "measured already" in succeed("deactivate", *dial(folder)[1:])


def test_the_dial_leaves_the_summary_of_the_neurons(run):
    assert {*pd.read_csv(run / "kape_summary.csv").file} == {f"{name}.parquet" for name in FILES}


def test_each_group_of_a_split_gets_its_own_file(run, tmp_path, no_figures):
    folder = shutil.copytree(run, tmp_path / "run")
    rows = table(folder, "dial")
    wins = (rows.setting == "ek") & (rows.scale == 3) & rows.neurons.str.startswith("effect")
    planted = rows.assign(follows=np.where(wins, "passage", "memory"), f1=1.0)
    planted.to_parquet(folder / "dial.parquet")
    succeed(*dial(folder))
    succeed(*dial(folder), "--by", "kind")
    names = {file.stem.partition("_facts_")[2] for file in folder.glob("dial_effect*.json")}
    assert names == {"towards_passage", "by_kind-fact_towards_passage"}


@pytest.mark.slow
def test_a_named_version_as_a_job(run, tmp_path, no_figures):
    folder, job = shutil.copytree(run, tmp_path / "run"), ("--remote", "--host", "local")
    find = ("--run", folder, "--lowest", 0.2, "--kind", "fact", "--select", "effect")
    succeed("dial", *find, "--as", "job", "--overwrite", *job)
    succeed(*dial(folder), "--as", "job", *job)
    for name in ("effect", "dial"):
        (folder / f"{name}-job.parquet").replace(folder / f"{name}.parquet")
    assert_same_results(folder, run, ["effect", "dial"])


def test_mistakes_are_named_and_dry_runs_count(run, built):
    start = ("dial", "--run", run)
    assert "tokens" in succeed(*start, "--dry-run")
    assert "tokens" in succeed(*start, "--select", "effect", "--find-share", 1, "--dry-run")
    assert "other than 1" in refused(*start, "--scale", 1)
    assert "not a finite number" in refused(*start, "--scale", "0,nan")
    assert "only with --select" in refused(*start, "--lowest", 0.1)
    assert "not go with --select" in refused(*start, "--select", "effect", "--size", 2)
    assert "does not know" in refused("dial", "--run", built, "--select", "effect")
    assert "facts best" in refused("dial", "--run", built, "--neurons", run / "effect.parquet")
    assert "other than 1" in refused("deactivate", "--run", run, "--compare", run / "kape.parquet")
    assert "for --select kape" in refused(
        "kape", "--run", run, "--select", "effect", "--order", "lape"
    )


def test_an_analysis_can_take_the_known_facts_alone(run, tmp_path, no_figures):
    folder = shutil.copytree(run, tmp_path / "run")
    succeed("saliency", "--run", folder, "--kind", "known")
    known = {case["id"]: case["known"] for case in cases_of(folder).values()}
    assert set(table(folder, "saliency").id) == set(filter(known.get, known)) != set(known)
