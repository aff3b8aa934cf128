"""Means, intervals and stages, on tables whose answer is known."""

import itertools

import numpy as np
import pandas as pd
import pytest

from knowstream.cases.case import Case
from knowstream.data import storage
from knowstream.data.compact import categorical, compacted
from knowstream.data.storage import read_parquet, write_parquet
from knowstream.results import stages, stats


def rows(values, condition="gold", dataset="d", **more):
    ids = [f"{dataset}/{n}" for n in range(len(values))]
    about = {"group": "questions", "dataset": dataset, "condition": condition, **more}
    return pd.DataFrame({"id": ids, "value": values, **about})


def test_the_interval_is_that_of_a_plain_bootstrap():
    draws = np.random.RandomState(3)
    values = draws.exponential(size=60)
    plain = np.percentile(draws.choice(values, (20_000, 60)).mean(1), [2.5, 97.5])
    found = stats.summarise(rows(values), []).iloc[0]
    assert (found["mean"], found.n) == (pytest.approx(values.mean()), 60)
    assert [found.low, found.high] == pytest.approx(plain, abs=0.025)


def test_layers_and_variants_do_not_count_as_questions():
    one = stats.summarise(rows([1.0, 2, 6]), [])
    repeated = pd.concat(rows(np.array([1.0, 2, 6]) + shift) for shift in (-1, 0, 1))
    pd.testing.assert_frame_equal(stats.summarise(repeated, []), one)


def test_one_question_has_no_interval_and_a_missing_value_is_no_zero():
    found = stats.summarise(rows([4.0, np.nan]), []).iloc[0]
    assert (found["mean"], found.n) == (4, 1) and np.isnan(found.low)


def test_conditions_are_compared_on_the_questions_that_they_share():
    summary = stats.summarise(pd.concat([rows([1.0, 3, 50]), rows([2.0, 4], "fake")]), [])
    assert summary[["questions", "condition", "mean", "n"]].values.tolist() == [
        ["shared", "gold", 2, 2],
        ["shared", "fake", 3, 2],
        ["all", "gold", 18, 3],
        ["all", "fake", 3, 2],
    ]


def test_differences_are_paired():
    values = np.arange(30.0) ** 2
    both = pd.concat([rows(values), rows(values + 1, "fake").iloc[::-1]])
    found = stats.differences(both, [], "condition", "gold").iloc[0]
    assert [found["mean"], found.low, found.high, found.n] == pytest.approx([1, 1, 1, 30])


def test_each_data_set_weighs_the_same_in_the_average():
    summary = stats.summarise(pd.concat([rows([1.0] * 9), rows([3.0] * 2, dataset="e")]), [])
    assert stats.headline(summary)[["dataset", "mean", "n"]].values.tolist() == [["average", 2, 11]]


def test_questions_facts_and_retrieved_passages_stay_apart():
    cases = [
        Case("q", "d", "gold", "Q?", key_source="response"),
        Case("r", "d", "retrieved", "R?", key_source="constrained"),
        Case("f", "d", "gold", "F is", kind="fact", known=True, key_source="given"),
        Case("g", "d", "gold", "G is", kind="fact", known=False, key_source="given"),
    ]
    table = pd.DataFrame([case.key for case in cases], columns=["id", "condition", "variant"])
    assert stats.with_groups(table, cases, None).groupby("group").id.sum().to_dict() == {
        "questions": "q",
        "questions, retrieved": "r",
        "facts": "fg",
        "known facts": "f",
    }
    assert list(stats.with_groups(table, cases, "response").id) == ["q"]


@pytest.mark.parametrize(("layers", "cuts"), [(32, [8, 16, 24]), (30, [8, 15, 23]), (4, [1, 2, 3])])
def test_quarters(layers, cuts):
    assert stages.borders("quarters", layers, pd.DataFrame()) == cuts
    named = stages.with_stage(pd.DataFrame({"layer": range(layers)}), cuts).groupby("stage").layer
    assert [(own.min(), own.max()) for _, own in named] == [*stages.runs(cuts, layers).values()]


@pytest.mark.parametrize("seed", range(5))
def test_the_fit_is_the_best_of_all_splits(seed):
    curves = np.random.RandomState(seed).randn(13, 3) * [1, 100, 0.01]
    standard = (curves - curves.mean(0)) / curves.std(0)

    def residual(cuts):
        parts = np.split(standard, cuts)
        return np.inf if min(map(len, parts)) < 2 else sum(len(p) * p.var(0).sum() for p in parts)

    best = min(itertools.combinations(range(1, 13), 3), key=residual)
    assert stages.best_split(curves) == list(best)


def test_the_fit_finds_planted_borders():
    steps, draws = np.repeat([0.0, 3, 1, 4], [2, 5, 3, 4]), np.random.RandomState(0)
    flows = pd.concat(
        rows(level + 0.2 * draws.randn(25), layer=layer, flow=flow)
        for layer, level in enumerate(steps)
        for flow in ("kc", "kq", "ka")
    )
    spread = stages.fit_spread(flows)
    assert list(spread.first_layer) == list(spread.low) == list(spread.high) == [2, 7, 10]


@pytest.mark.parametrize(("pilot", "drawn", "n"), [(5, "shared", [5, 5]), (4, "all", [10, 4])])
def test_a_small_pilot_does_not_shrink_the_headline(pilot, drawn, n):
    summary = stats.summarise(pd.concat([rows([1.0] * 10), rows([2.0] * pilot, "hard")]), [])
    shown = stats.headline(summary)
    assert set(shown.questions) == {drawn} and list(shown.n) == n
    table = stats.brief(summary.assign(measure="m"), ["condition"], "measure").to_string()
    assert ("conditions differ in their questions" in table) == (drawn == "all")


def test_an_average_says_how_many_data_sets_are_in_it():
    parts = [rows([1.0] * 4), rows([2.0] * 4, "fake"), rows([9.0] * 2, dataset="e")]
    shown = stats.headline(stats.summarise(pd.concat(parts), []))
    assert list(shown["mean"]) == [1, 2] and stats.caveats(shown) == ["data sets averaged: 1"]


def test_a_closed_book_case_is_compared_only_with_the_twin_whose_target_it_scores():
    named = [("a", "closed_book"), ("a", "gold"), ("a", "retrieved")]
    named += [("b", "closed_book"), ("b", "retrieved")]
    cases = [Case(name, "d", condition, "Q?") for name, condition in named]
    table = pd.DataFrame([case.key for case in cases], columns=["id", "condition", "variant"])
    closed = stats.with_groups(table, cases, None).query("condition == 'closed_book'")
    assert list(closed.group) == ["questions", "questions, retrieved"]


def ragged_rows():
    """Two data sets whose questions come in no order and lack some cells, and are not all used."""
    draws = np.random.RandomState(0)
    rows = pd.DataFrame(
        {"group": "questions", "dataset": dataset, "id": f"{dataset}/{n}", "condition": condition}
        | {"flow": flow, "layer": layer, "value": draws.randn()}
        for dataset in "ba"
        for n in draws.permutation(14)
        for condition in ("hard", "gold")
        for flow in ("kq", "ka")
        for layer in range(3)
    )
    rows = rows[draws.rand(len(rows)) > 0.2]
    return rows, rows.id != "a/3"


def test_intervals_are_those_of_questions_in_the_order_of_their_ids(monkeypatch):
    rows, used = ragged_rows()
    monkeypatch.setattr(stats, "CELLS_AT_ONCE", 5)
    found = stats.means(compacted(rows)[used], ["group", "condition", "flow", "layer"], "value")
    found = found.set_index(["dataset", "condition", "flow", "layer"])
    for name, own in rows[used].groupby(found.index.names):
        values = own.sort_values("id").value.to_numpy()
        draws = stats.resampling(len(values), stats.RESAMPLES, "ab".index(name[0])) @ values
        expected = [values.mean(), *np.percentile(draws, [2.5, 97.5]), len(values)]
        assert found.loc[name, ["mean", "low", "high", "n"]].tolist() == pytest.approx(expected)
    assert len(found) == 3 * 12


@pytest.mark.parametrize(
    "summary",
    [
        lambda rows: stats.summarise(stats.long(rows, ["value"]), ["measure", "flow", "layer"]),
        lambda rows: stats.differences(rows, ["flow"], "condition", "gold"),
    ],
)
def test_a_compact_table_gives_the_same_plain_summary(summary, tmp_path):
    rows, used = ragged_rows()
    write_parquet(tmp_path / "rows.parquet", compacted(rows))
    compact, _ = read_parquet(tmp_path / "rows.parquet", compact=True)
    assert compact.id.dtype == "category" and not categorical(summary(compact))
    pd.testing.assert_frame_equal(summary(compact[used.to_numpy()]), summary(rows[used]))


@pytest.mark.parametrize(
    "bins",
    [
        lambda layer: pd.cut(layer, 3),
        lambda layer: pd.cut(layer, 3, labels=["low", "mid", "high"]),
        lambda layer: pd.cut(layer, 3, labels=["low", "mid", "high"], ordered=False),
        lambda layer: layer.astype("category"),
    ],
)
def test_a_users_categories_keep_their_kind_and_order(bins):
    rows = ragged_rows()[0].assign(bin=lambda own: bins(own.layer))
    found, expected = stats.summarise(rows, ["bin"]), stats.summarise(rows, ["layer"])
    assert found.bin.dtype == rows.bin.dtype
    pd.testing.assert_frame_equal(found.drop(columns="bin"), expected.drop(columns="layer"))


def test_means_refuses_several_rows_for_a_question():
    with pytest.raises(ValueError, match="several rows"):
        stats.means(ragged_rows()[0], ["group", "condition"], "value")


def test_a_compact_table_is_stored_plainly_in_several_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "ROWS_PER_GROUP", 7)
    rows = ragged_rows()[0].reset_index(drop=True)
    rows = rows.assign(count=rows.layer.astype("Int64").where(rows.layer > 0))
    rows = rows.assign(
        note=rows.flow.where(rows.index > 20), nothing=rows.flow.where(rows.layer < 0)
    )
    write_parquet(tmp_path / "rows.parquet", compacted(rows))
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "rows.parquet"), rows)
    compact, _ = read_parquet(tmp_path / "rows.parquet", compact=True)
    pd.testing.assert_frame_equal(compact, compacted(rows))
