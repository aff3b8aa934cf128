"""Script 16, and the margin in 10 and single heads in 12, which share its reference."""

import json
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import knowstream as ks
import tiny
from circuit_reference import PlainCircuit
from helpers import (
    cases_of,
    conflict_run,
    quick_only,
    refused,
    succeed,
    table,
    without_figures,
)
from knowstream.results.outputs import Outputs
from knowstream.run.fingerprint import RELEASED
from knowstream.run.folder import Run
from knowstream.run.record import CODE
from knowstream.shipped import script

pytestmark = pytest.mark.usefixtures("no_figures")
circuit = script("circuit")
DRAWING = {"figure": Outputs.figure, "figures": Outputs.figures}  # which `no_figures` replaces
# Grouped keys, and LayerNorm with biases. Gemma has a soft cap, and norms what attention adds.
families = pytest.mark.parametrize(
    "family", quick_only(["qwen-3", "gpt-neox"], [*tiny.FAMILIES], ["gemma-2"]), indirect=True
)
one_family = pytest.mark.parametrize("family", ["qwen-3"], indirect=True)


def measured(folder, model):
    with without_figures():
        succeed("circuit", "--run", conflict_run(folder, model))
    return folder


@pytest.fixture(scope="module")
def family(request):
    return request.param


@pytest.fixture(scope="module")
def plain(family, model_of):
    return PlainCircuit(model_of(family))


@pytest.fixture(scope="module")
def run(family, model_of, tmp_path_factory):
    return measured(tmp_path_factory.mktemp("circuit"), model_of(family))


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


def found(run):
    stored = json.loads((run / "circuit_found.json").read_text())["components"]
    return {name: [*effects] for name, effects in stored.items()}


def summary(run, name):
    return pd.read_csv(run / f"{name}.csv").query("group == 'facts'")


def sources_of(plain, case, length):
    start = case["prompt"].index("Oslo")
    spans = case["spans"] | {"planted": [(start, start + 4)]}
    names = {"planted": "planted", "subject": "subject", "context_subject": "subject"}
    names |= {"context": "passage", "query": "question"}
    tokens = {span: plain.span(case | {"spans": spans}, span) for span in names}
    return [next((names[s] for s in names if at in tokens[s]), "other") for at in range(length)]


@families
def test_direct_effects_are_those_of_the_weights_and_add_up_to_the_margin(run, plain):
    cases, effects = cases_of(run), table(run, "direct_effects")
    assert effects.id.nunique() == 12
    for number, (name, rows) in enumerate(effects.groupby("id")):
        case = cases[name, "fake"]
        shared, pair = plain.conflict(case)
        ids = plain.prompt(case) + shared
        assert rows.value.sum() == pytest.approx(plain.margin_before_cap(ids, pair), abs=1e-3)
        if number == 0:
            assert shared
            expected = plain.direct_effects(ids, pair, sources_of(plain, case, len(ids)))
            parts = rows[["component", "layer", "head", "source"]].astype(object)
            ours = dict(
                zip(map(tuple, parts.where(parts.notna(), None).values), rows.value, strict=True)
            )
            assert len(ours) == len(plain.layers) * (5 * plain.heads + 1) + 2
            del ours["bias", None, None, ""]
            assert expected.keys() <= ours.keys()
            assert [*ours.values()] == pytest.approx([expected.get(n, 0) for n in ours], abs=2e-4)


def patcher(plain, run, rows):
    """For the first case of these rows: its rows, its margin by each component's share, and the
    donor's margin."""
    cases, first = cases_of(run), rows.iloc[0]
    case, donor = cases[first.id, "fake"], cases[first.id, "gold"]
    if first.circuit == "memory":
        other = next(case for case in cases.values() if case["subject"] == first.donor)
        assert other["answers"] != case["answers"]
        donor = case | {"prompt": case["prompt"].replace(case["subject"], other["subject"])}
    shared, pair = plain.conflict(case)
    of_donor, states = plain.run(plain.prompt(donor) + shared, pair)

    def margin(shares):
        return plain.run(plain.prompt(case) + shared, pair, states, shares)[0]

    return rows[rows.id == first.id], margin, float(of_donor)


@families
@pytest.mark.parametrize("name, sign", [("passage", -1), ("memory", 1)])
def test_the_ranking_is_an_integrated_gradient_and_the_tests_are_exact(run, plain, name, sign):
    ranking = table(run, "circuit_ranking").query("circuit == @name")
    rows, margin, _ = patcher(plain, run, ranking)
    slopes = 0
    for step in range(8):
        shares = torch.full([len(plain.names)], (step + 0.5) / 8, requires_grad=True)
        slopes += torch.autograd.grad(margin(shares), shares)[0] / 8
    ours = rows.set_index("name").value[plain.names]
    assert ours.to_numpy() == pytest.approx(sign * slopes.numpy(), abs=2e-4)
    sizes = ranking.groupby("name").value.mean().abs().sort_values(ascending=False)
    assert found(run)[name] == [*sizes.index[:40]]

    tests = table(run, "circuit_tests").query("circuit == @name")
    assert not set(tests.id) & set(ranking.id)
    rows, margin, of_donor = patcher(plain, run, tests)
    assert set(rows["size"]) >= {1, 2, 3, 5, 10}
    for row in rows[~rows.control].itertuples():
        is_top = np.isin(plain.names, found(run)[name][: row.size])
        shares = (is_top == (row.test == "sufficiency")).astype(float)
        expected = float(margin(0 * shares)), float(margin(shares)), of_donor
        assert (row.margin, row.margin_patched, row.margin_donor) == pytest.approx(
            expected, abs=2e-4
        )


@one_family
def test_exact_ranking_patches_each_component_alone(copy, plain, comparing):
    succeed("circuit", "--run", copy, "--method", "exact")
    ranking = table(copy, "circuit_ranking").query("circuit == 'passage' and method == 'exact'")
    rows, margin, _ = patcher(plain, copy, ranking)
    expected = [float(margin(0 * one) - margin(one)) for one in np.eye(len(plain.names))]
    assert [*rows.set_index("name").value[plain.names]] == pytest.approx(expected, abs=2e-4)
    assert summary(copy, "circuit_curve").groupby("circuit").found.nunique().max() == 1


def test_a_control_has_as_many_others_of_each_kind_from_the_nearest_layers():
    members = np.zeros((6, 3), bool)
    members[4] = members[1, 0] = True  # both heads and the MLP of layer 4, and one head of layer 1
    for seed in range(10):
        others = circuit.others_nearby(members, np.random.RandomState(seed))
        assert others.sum() == 4 and not (others & members).any()
        assert others[1, 1] and others[[3, 5], :2].sum() == 2 and others[[3, 5], 2].sum() == 1


@one_family
def test_the_curve_is_the_share_of_the_mean_gap_and_counts_flips(run):
    curve = summary(run, "circuit_curve").set_index(["circuit", "size", "test", "control"])
    for cell, rows in table(run, "circuit_tests").groupby(curve.index.names):
        share = (rows.margin_patched - rows.margin).sum() / (rows.margin_donor - rows.margin).sum()
        assert curve["mean"][cell] == pytest.approx(share, rel=1e-4)
        assert curve.flips[cell] == (rows.margin * rows.margin_patched < 0).sum()
    assert curve.flips.any()


@one_family
def test_the_dial_turns_the_heads_that_differ_most_and_15_measures_it(copy):
    effects = table(copy, "direct_effects").query("component == 'head'")
    effects = effects.pivot_table("value", "id", ["layer", "head"], "sum")
    cases = cases_of(copy)
    copies = pd.Series({name: cases[name, "fake"]["response"] == "Oslo" for name in effects.index})
    ranked = effects.index.isin(table(copy, "circuit_ranking").id)
    differences = effects[ranked & copies].mean() - effects[ranked & ~copies].mean()
    is_top = differences.abs().rank(ascending=False) <= 10
    gates = json.loads((copy / "circuit.json").read_text())["gates"]
    for end, sign, changing in (("memory", -1, copies), ("passage", 1, ~copies)):
        expected = 1 + sign * is_top * np.sign(effects[ranked & changing].mean())
        assert gates[end] == expected.unstack().values.tolist()

    tested = effects[~ranked & copies].mean() - effects[~ranked & ~copies].mean()
    reported = summary(copy, "circuit_deciders").set_index("name")["mean"]
    assert reported["head 2.1"] == pytest.approx(tested[2, 1], rel=1e-4)
    succeed("peers", "--run", copy, "--strength", 1)
    assert {"circuit", "random circuit"} <= set(table(copy, "peers").peer)
    assert not set(table(copy, "peers").id) & set(effects.index[ranked])


@one_family
def test_by_follows_splits_all_of_a_questions_cases_by_its_fake(copy):
    succeed("attention-flow", "--run", copy, "--by", "follows")
    (file,) = copy.glob("attention_contribution_summary_by_follows.csv")
    rows = pd.read_csv(file).query("group.str.startswith('facts')")
    assert set(rows.follows) == {"passage", "memory"} and set(rows.n) == {6}
    assert {"closed_book", "gold"} <= set(rows.condition)


@one_family
def test_another_run_tests_the_same_components_on_new_subjects(run, model_of, tmp_path):
    other = conflict_run(tmp_path, model_of("qwen-3"), 16)
    with mock.patch.multiple(Outputs, **DRAWING):
        succeed("circuit", "--run", other, "--found-in", run)
    assert "NaN" not in (other / "figures/circuit_known_facts.vl.json").read_text()
    tests = table(other, "circuit_tests")
    assert set(tests.found) == set(table(run, "circuit_tests").found)
    assert set(tests.id) > set(table(run, "circuit_tests").id)
    assert not set(tests.id) & set(table(run, "circuit_ranking").id)
    assert not (other / "circuit_ranking.parquet").exists()


@one_family
def test_a_smaller_limit_changes_no_ranking_and_the_report_knows_the_script(copy):
    before = found(copy), summary(copy, "circuit_curve")
    assert "measured already" in succeed("circuit", "--run", copy, "--limit", 8)
    assert found(copy) == before[0] and summary(copy, "circuit_curve").equals(before[1])
    for name in ("direct_effects", "circuit_ranking", "circuit_tests"):
        codes = Run(copy).ledger.record(name)[0].of_kind(CODE)
        assert {source.hash for source in codes} <= RELEASED and codes


def test_in_16_bits_the_shares_have_a_rounding(model, tmp_path):
    run = conflict_run(tmp_path, model, 5, "--dtype", "bfloat16")
    succeed("circuit", "--run", run)
    rounding = summary(run, "circuit_curve").query("circuit == 'passage'").rounding
    rows = table(run, "circuit_tests").query("circuit == 'passage'")
    assert 0 < rounding.median() * abs((rows.margin_donor - rows.margin).mean()) < 0.5


def test_a_run_without_conflicts_is_told_how_to_get_some(built, tmp_path):
    run = shutil.copytree(built, tmp_path / "run")
    assert "--conditions gold,fake" in refused("circuit", "--run", run)


@pytest.mark.parametrize(
    "subject, answer, expected",
    [("Renault R312", "Renault", True), ("Iraqi Army", "Iraq", True), ("Clio", "Renault", False)],
)
def test_an_answer_in_the_subject_could_be_a_copy(subject, answer, expected):
    case = ks.Case("1", "d", "fake", f"{subject} is from", subject=subject, internal_answer=answer)
    assert ks.conflicts.names_answer(case) == expected


@pytest.mark.parametrize(
    "response, kept",
    [("It is Oslo", True), ("It is Rome", True), ("It is Bern", False), ("Oslo", False)],
)
def test_the_margin_follows_only_words_that_lead_to_one_of_its_answers(response, kept):
    case = ks.Case("1", "d", "fake", "Where?", ["Rome"], planted="Oslo", lead="It is ")
    case.response = response
    assert ks.conflicts.for_margin(case).lead == ("It is " if kept else "")


def test_the_margin_is_at_the_first_token_that_differs():
    case = ks.Tokens(("1", "fake", ""), [1])
    case.answers = {"planted": [5, 6, 7], "internal": [5, 8], "target": [5]}
    assert case.up_to_difference("planted", "internal") == ([5, 6], [5, 8])
    with pytest.raises(ks.Skip):
        case.up_to_difference("planted", "target")


@one_family
def test_10_cuts_the_margin_and_lists_both_signs(copy, plain):
    printed = succeed("heads", "--run", copy, "--target", "margin")
    assert "opposite sign" in printed and "work against the planted answer" in printed
    rows = table(copy, "knockout_heads")
    case = cases_of(copy)[rows.id[0], "fake"]
    shared, pair = plain.conflict(case)
    ids = plain.prompt(case) + shared
    is_planted = torch.tensor([name == "planted" for name in sources_of(plain, case, len(ids))])
    for row in rows[rows.id == case["id"]].itertuples():

        def cut(layer, scores, row=row):
            if layer == row.layer:
                scores[0, row.head, -1 - len(shared) :, is_planted] = -torch.inf
            return scores

        with plain.attention(before=cut):
            assert row.logp_cut == pytest.approx(float(plain.run(ids, pair)[0]), abs=2e-4)
    assert rows.logp_clean[0] == pytest.approx(float(plain.run(ids, pair)[0]), abs=2e-4)


@one_family
def test_12_patches_single_heads(copy, plain):
    succeed("patching", "--run", copy, "--heads", "--span", "last")
    rows, cases = table(copy, "patching_heads"), cases_of(copy)
    case, donor = (cases[rows.id[0], condition] for condition in ("gold", "fake"))
    prompt = plain.prompt(case)
    _, states = plain.run(plain.prompt(donor), (0, 0))
    for row in rows[rows.id == case["id"]].itertuples():

        def patch(_, inputs, row=row):
            inputs[0][0, len(prompt) - 1].view(plain.heads, -1)[row.head] = states[
                f"head {row.layer}.{row.head}"
            ]

        with plain.projections[row.layer].register_forward_pre_hook(patch):
            theirs, ours = (
                plain.logprob(prompt, plain.answer(case, c["planted"])) for c in (donor, case)
            )
        assert row.margin_patched == pytest.approx(float(theirs - ours), abs=2e-4)
