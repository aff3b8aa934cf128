"""Script 11, the command `knowstream dial`, and a dial of neurons on a plain model."""

import json
import shutil
from contextlib import ExitStack
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import knowstream as ks
import tiny
from helpers import (
    assert_same_results,
    cases_of,
    conflicting_facts,
    contents,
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
from knowstream.run.neurons import equal_in_size, half_of, question_hash, read_neurons
from reference import Plain

FILES = ("kape", "effect")
pytestmark = pytest.mark.usefixtures("no_figures")


def dial(folder):
    return "dial", "--run", folder, "--strength", 1, "--compare", folder / "effect.parquet"


def measured(folder, model, *options):
    cases = ("--cases", conflicting_facts(model, folder), "--model", model, "--max-new-tokens", 3)
    find = ("--run", folder, "--lowest", 0.2, "--kind", "fact", *cases)
    turn = (*dial(folder), "--max-f1-drop", 100)
    with without_figures():
        for step in (("kape", *find), ("dial", *find, "--select", "effect"), turn):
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


def scaled(plain, neurons, strength):
    """The plain model with a neuron file's `ek` neurons times 1 + s, and `ik` times 1 - s."""
    factors = neurons.kind.map({"ek": 1 + strength, "ik": 1 - strength}).fillna(1)
    by_module = {
        plain.activations[n]: torch.tensor([*f]) for n, f in factors.groupby(neurons.layer)
    }
    return plain.hooks({module: lambda x, f=f: x.mul_(f) for module, f in by_module.items()})


def test_the_dial_equals_the_plain_one_on_unseen_questions(run, model):
    plain, rows = Plain(model), table(run, "peers")
    rows = rows[rows.peer.isin(["kape neurons", "effect neurons"])]
    assert rows.groupby(["peer", "strength"]).ngroups == 2 * 2 and rows.response.nunique() > 15
    assert set(rows.condition) == {"closed_book", "gold", "fake"}
    cases = cases_of(run)
    for (peer, strength), its_rows in rows.groupby(["peer", "strength"]):
        with scaled(plain, table(run, peer.split()[0]), strength):
            for row in its_rows.head(9).itertuples():
                case = cases[row.id, row.condition]
                assert not finding(case) and (case["known"] or case["condition"] != "fake")
                assert row.response == plain.respond(case, 3)


def test_the_cost_of_effect_neurons_is_not_thinned_by_unknown_facts(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    (folder / "peers.parquet").unlink()
    succeed("dial", "--run", folder, "--strength", 1, "--neurons", folder / "effect.parquet")
    assert "kape neurons" not in set(table(folder, "peers").peer)
    assert any(finding(case) and not case["known"] for case in cases_of(folder).values())
    assert not any(finding(case) for case, _ in per_case(folder, "peers"))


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
    assert_same_results(tmp_path, run, ["effect", "peers"])
    assert read_neurons(tmp_path / "effect.parquet")[1] == read_neurons(run / "effect.parquet")[1]


def test_random_neurons_are_measured_as_a_control_and_never_exported(run, model, tmp_path):
    about = {"layers": Run(run).info["layers"], "questions": []}
    neurons = ks.Neurons(run / "kape.parquet", table(run, "kape"), about)
    factors = {"ek": 2, "ik": 0}
    plain, cases = Plain(model), cases_of(run)
    rows = table(run, "peers").query("peer == 'random kape neurons' and strength == 1")
    with ExitStack() as hooks:
        for kind, factor in factors.items():
            for block, chosen in zip(
                plain.model.model.layers, neurons.control(kind, 1), strict=True
            ):
                scales = torch.ones(plain.config.intermediate_size)
                scales[chosen] = factor
                hook = partial(lambda scales, module, inputs, output: output * scales, scales)
                hooks.enter_context(block.mlp.act_fn.register_forward_hook(hook))
        expected = [plain.respond(cases[row.id, row.condition], 3) for row in rows.itertuples()]
    assert len(rows) and expected == [*rows.response]

    folder = planted_copy(run, tmp_path / "run", winner="random kape neurons")
    succeed(*dial(folder))
    assert "random kape neurons" in set(table(folder, "peers").query("part == 'report'").peer)
    assert not list(folder.glob("dial_*.json"))


def planted_copy(run, folder, cost=0, winner="effect neurons"):
    """A copy of the run in which `winner` at strength 1, and no other setting, wins every
    conflict of the choosing half. It costs so much F1. The other half is not measured yet."""
    shutil.copytree(run, folder)
    for file in folder.glob("dial_*.json"):
        file.unlink()
    rows = table(folder, "peers").query("part == 'choose'")
    wins = (rows.peer == winner) & (rows.strength == 1)
    planted = rows.assign(follows=np.where(wins, "passage", "memory"), f1=1 - cost * wins)
    planted.to_parquet(folder / "peers.parquet")
    return folder


def test_one_half_chooses_and_the_file_gives_the_responses_of_the_other(run, model, tmp_path):
    folder = planted_copy(run, tmp_path / "run", cost=0.25)
    said = succeed(*dial(folder), "--max-f1-drop", 25)
    assert "No strength of kape neurons was found that moves towards the passage" in said
    assert "turning by effect neurons" in said
    (file,) = folder.glob("dial_*.json")
    assert file.match("dial_effect_neurons_*_facts_towards_passage.json")

    rows = table(folder, "peers").query("part == 'report'")
    assert {half_of(case.question) for case in Run(folder).cases if case.id in {*rows.id}} == {1}
    turned, normal = (rows[rows.peer == peer] for peer in ("effect neurons", "normal"))
    assert len(turned) + len(normal) == len(rows) and {*turned.response} != {*normal.response}
    plain, cases = Plain(model), cases_of(folder)

    def responses(some):
        return [plain.respond(cases[row.id, row.condition], 3) for row in some.itertuples()]

    with dial_applied(plain.model, file):
        assert responses(turned) == [*turned.response]
    assert responses(normal) == [*normal.response]
    other_end = table(run, "peers").query("peer == 'effect neurons' and strength == -1")
    with dial_applied(plain.model, file, strength=-1):
        assert len(other_end) and responses(other_end) == [*other_end.response]

    # The planted win was on the half that chose, so the file must not claim it.
    after, before = (
        (some.follows[some.condition == "fake"] == "passage").mean() for some in (turned, normal)
    )
    stored = json.loads(file.read_text())
    assert stored["change"]["gain"]["mean"] == pytest.approx(after - before) != 1
    assert (stored["format"], stored["strength"], stored["aim"]) == (3, 1, "missed")

    succeed(*dial(folder), "--max-f1-drop", 24)
    assert not file.exists()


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
        ({"format": 4}, "Upgrade"),
    ):
        file.write_text(json.dumps(dial | change))
        with pytest.raises(UserError, match=said), dial_applied(plain.model, file):
            pass


def test_a_strength_turns_the_two_kinds_of_neurons_in_opposite_ways(model, tmp_path):
    plain, ids = Plain(model), torch.tensor([[5, 6, 7]])
    none = [[] for _ in plain.layers[2:]]
    neurons = {"ek": [[2], [1, 4], *none], "ik": [[], [3], *none]}
    dial = {"format": 3, "model": str(model), "strength": 0.5, "neurons": neurons}
    (file := tmp_path / "dial.json").write_text(json.dumps(dial))
    before = plain.model(ids).logits
    for strength, ek, ik in ((None, 1.5, 0.5), (-1, 0, 2), (0, 1, 1)):
        with plain.silenced({0: [2], 1: [1, 4]}, ek), plain.silenced({1: [3]}, ik):
            expected = plain.model(ids).logits
        with dial_applied(plain.model, file, strength=strength):
            assert plain.model(ids).logits.equal(expected)
        assert expected.equal(before) == (strength == 0)
    assert plain.model(ids).logits.equal(before)
    for change, given, said in (
        ({}, {"scale": 2}, "turned by its strength"),
        ({"neurons": neurons | {"ik": [[3]]}}, {}, "another shape"),
        ({"neurons": neurons | {"ik": [[], [10**6], *none]}}, {}, "another shape"),
        ({"neurons": neurons | {"ik": [[], [-1], *none]}}, {}, "is not a dial"),
        ({"neurons": neurons["ek"]}, {}, "is not a dial"),
    ):
        file.write_text(json.dumps(dial | change))
        with pytest.raises(UserError, match=said), dial_applied(plain.model, file, **given):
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


def test_the_dial_leaves_the_summary_of_the_neurons(run):
    assert {*pd.read_csv(run / "kape_summary.csv").file} == {f"{name}.parquet" for name in FILES}


def test_each_group_of_a_split_gets_its_own_file(run, tmp_path):
    folder = planted_copy(run, tmp_path / "run")
    succeed(*dial(folder))
    succeed(*dial(folder), "--by", "kind")
    names = {file.stem.partition("_facts_")[2] for file in folder.glob("dial_effect*.json")}
    assert names == {"towards_passage", "by_kind-fact_towards_passage"}


@pytest.mark.slow
def test_a_named_version_as_a_job(run, tmp_path):
    folder, job = shutil.copytree(run, tmp_path / "run"), ("--remote", "--host", "local")
    find = ("--run", folder, "--lowest", 0.2, "--kind", "fact", "--select", "effect")
    succeed("dial", *find, "--as", "job", "--overwrite", *job)
    succeed(*dial(folder), "--max-f1-drop", 100, "--as", "job", *job)
    for name in ("peers", "effect"):  # in this order, since 15's rows are made from the neurons
        (folder / f"{name}-job.parquet").replace(folder / f"{name}.parquet")
        assert_same_results(folder, run, [name])


@pytest.mark.slow
def test_the_untrained_control_takes_its_own_neurons(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    start = ("--run", folder, "--untrained")
    assert "untrained/kape.parquet. Run 06" in refused("dial", *start)
    succeed("kape", *start, "--lowest", 0.2, "--kind", "fact")
    succeed("dial", *start, "--strength", 1)
    assert "kape neurons" in set(table(folder / "untrained", "peers").peer)
    assert table(folder, "peers").equals(table(run, "peers"))


@pytest.mark.slow
def test_the_files_of_two_runs_are_named_by_their_folders(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "here")
    (tmp_path / "there").mkdir()
    other = shutil.copy(run / "effect.parquet", tmp_path / "there/kape.parquet")
    succeed("dial", "--run", folder, "--strength", 1, "--compare", other)
    rows = table(folder, "peers").query("part == 'choose'").sort_values(["id", "condition"])
    responses = rows[rows.strength == 1].groupby("peer").response.agg(list)
    assert responses["here kape neurons"] == responses["kape neurons"]
    assert responses["there kape neurons"] == responses["effect neurons"]


@pytest.mark.slow
def test_from_python_the_dial_gives_the_table_of_the_script_that_ran_last(run, model, tmp_path):
    from nnsight import TransformersModel

    net = TransformersModel(str(model), task="text-generation")
    folder = shutil.copytree(run, tmp_path / "run")
    neurons = ks.analyse("dial", net, run=folder, select="effect", lowest=0.2, kind="fact")
    options = {"compare": folder / "effect.parquet", "strength": 1, "max_f1_drop": 100}
    rows = ks.analyse("dial", net, run=folder, **options)
    assert neurons.kind.tolist() == table(run, "effect").kind.tolist()
    assert rows.response.tolist() == table(run, "peers").response.tolist()


def test_mistakes_are_named_and_dry_runs_count(run, built):
    start, before = ("dial", "--run", run), contents(run)
    assert "tokens" in succeed(*start, "--dry-run")
    assert "tokens" in succeed(*start, "--select", "effect", "--find-share", 1, "--dry-run")
    assert "not a finite number" in refused(*start, "--strength", "1,nan")
    assert "--strength" in refused(*start, "--method", "gates", "--strength", 0)  # before the fit
    assert "--key-source does not" in refused(*start, "--method", "gates", "--key-source", "given")
    assert "--lowest does not go with --method neurons" in refused(*start, "--lowest", 0.1)
    assert "not go with --select" in refused(*start, "--select", "effect", "--max-f1-drop", 0)
    assert "Leave one of them out" in refused(*start, "--select", "effect", "--method", "heads")
    assert "the same name" in refused(*start, "--compare", run / "kape.parquet")
    assert contents(run) == before
    assert "does not know" in refused("dial", "--run", built, "--select", "effect")
    assert "facts best" in refused("dial", "--run", built, "--neurons", run / "effect.parquet")
    assert "has no conflicts" in refused("dial", "--run", built, "--method", "gates")


def test_an_analysis_can_take_the_known_facts_alone(run, tmp_path, no_figures):
    folder = shutil.copytree(run, tmp_path / "run")
    succeed("saliency", "--run", folder, "--kind", "known")
    known = {case["id"]: case["known"] for case in cases_of(folder).values()}
    assert set(table(folder, "saliency").id) == set(filter(known.get, known)) != set(known)
