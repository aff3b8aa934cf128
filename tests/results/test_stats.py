"""Means, intervals and stages, on tables whose answer is known."""

import itertools
import json
import shutil

import numpy as np
import pandas as pd
import pytest

from helpers import ROOT
from knowstream.cases.case import Case
from knowstream.errors import UserError
from knowstream.files import storage
from knowstream.files.chunks import Chunks
from knowstream.files.storage import with_categories
from knowstream.results import charts, groups, stages, stats
from knowstream.results.outputs import Outputs
from knowstream.run.derived import Derived
from knowstream.run.folder import Run


def rows(values, condition="gold", dataset="d", **more):
    ids = [f"{dataset}/{n}" for n in range(len(values))]
    about = {"group": "questions", "dataset": dataset, "condition": condition, **more}
    return pd.DataFrame({"id": ids, "value": values, **about})


def test_the_interval_is_that_of_a_plain_bootstrap():
    draws = np.random.RandomState(3)
    values = draws.exponential(size=60)
    plain = np.percentile(draws.choice(values, (20_000, 60)).mean(1), [2.5, 97.5])
    result = stats.summarise(rows(values), []).iloc[0]
    assert (result["mean"], result.n) == (pytest.approx(values.mean()), 60)
    assert [result.low, result.high] == pytest.approx(plain, abs=0.025)


def test_layers_and_variants_do_not_count_as_questions():
    one = stats.summarise(rows([1.0, 2, 6]), [])
    repeated = pd.concat(rows(np.array([1.0, 2, 6]) + shift) for shift in (-1, 0, 1))
    pd.testing.assert_frame_equal(stats.summarise(repeated, []), one)


def test_one_question_has_no_interval_and_a_missing_value_is_no_zero():
    result = stats.summarise(rows([4.0, np.nan]), []).iloc[0]
    assert (result["mean"], result.n) == (4, 1) and np.isnan(result.low)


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
    result = stats.differences(both, [], "condition", "gold").iloc[0]
    assert [result["mean"], result.low, result.high, result.n] == pytest.approx([1, 1, 1, 30])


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
    assert [(part.min(), part.max()) for _, part in named] == [
        *stages.layer_ranges(cuts, layers).values()
    ]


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


@pytest.mark.parametrize("given", [pd.DataFrame, with_categories])
def test_intervals_are_those_of_questions_in_the_order_of_their_ids(given, monkeypatch):
    rows, used = ragged_rows()
    monkeypatch.setattr(stats, "CELLS_AT_ONCE", 5)
    result = stats.summarise(given(rows)[used], ["flow", "layer"]).query("questions == 'all'")
    result = result.set_index(["dataset", "condition", "flow", "layer"])
    for name, part in rows[used].groupby(result.index.names):
        values = part.sort_values("id").value.to_numpy()
        draws = stats.resampling(len(values), stats.RESAMPLES, "ab".index(name[0])) @ values
        expected = [values.mean(), *np.percentile(draws, [2.5, 97.5]), len(values)]
        assert result.loc[name, ["mean", "low", "high", "n"]].tolist() == pytest.approx(expected)
    assert len(result) == 3 * 12


@pytest.mark.parametrize(
    "summary",
    [
        lambda rows: stats.summarise(stats.long(rows, ["value"]), ["measure", "flow", "layer"]),
        lambda rows: stats.differences(rows, ["flow"], "condition", "gold"),
    ],
)
def test_text_as_categories_gives_the_same_plain_summary(summary):
    rows, used = ragged_rows()
    compact = with_categories(rows)
    assert compact.id.dtype == ("category" if pd.__version__ >= "3" else object)
    pd.testing.assert_frame_equal(summary(compact[used]), summary(rows[used]))


@pytest.mark.parametrize(
    "bins",
    [
        lambda layer: pd.cut(layer, 3),
        lambda layer: pd.cut(layer, 3, labels=["low", "mid", "high"]),
        lambda layer: pd.cut(layer, 3, labels=["low", "mid", "high"], ordered=False),
        lambda layer: layer.astype("category"),
    ],
)
@pytest.mark.parametrize("in_chunks", [False, True])
def test_a_users_categories_keep_their_kind_and_order(bins, in_chunks):
    rows = ragged_rows()[0].assign(bin=lambda part: bins(part.layer))
    chunks = Chunks(lambda: (of_question for _, of_question in rows.groupby("id")))
    result = stats.summarise(chunks if in_chunks else rows, ["bin"])
    expected = stats.summarise(rows, ["layer"])
    assert result.bin.dtype == rows.bin.dtype
    pd.testing.assert_frame_equal(result.drop(columns="bin"), expected.drop(columns="layer"))


def test_a_summary_can_be_by_question():
    summary = stats.summarise(rows([1.0, 2]), ["id"])
    assert summary[["id", "mean", "n"]].values.tolist() == [["d/0", 1, 1], ["d/1", 2, 1]]


def scored(cases, by, compact=False):
    """A random number for each case: as a plain table, and with its groups."""
    table = pd.DataFrame([case.key for case in cases], columns=["id", "condition", "variant"])
    table["value"] = np.random.RandomState(0).randn(len(table))
    return table, stats.with_groups(with_categories(table) if compact else table, cases, None, by)


def with_column(values, name="Topic", conditions=("gold",)):
    return [
        Case(f"d/{n:02}", "d", condition, "Q?", columns={name: value})
        for n, value in enumerate(values)
        for condition in conditions
    ]


@pytest.mark.parametrize("compact", [False, True])
def test_a_split_gives_each_values_mean(compact):
    topics = ["history", "C", None, "C++", ""] * 4
    table, split = scored(with_column(topics, conditions=("gold", "fake")), "TOPIC", compact)
    table["topic"] = [topic or "(no value)" for topic in np.repeat(topics, 2)]
    summary = stats.summarise(split, [])
    names = [f"questions, topic = {topic}" for topic in ("C", "C++", "history", "(no value)")]
    assert [*summary.group.unique()] == names and set(summary.questions) == {"shared"}
    for row in summary.itertuples():
        part = table[(table.topic == row.group[19:]) & (table.condition == row.condition)]
        assert (row.mean, row.n) == (pytest.approx(part.value.mean()), len(part))


@pytest.mark.parametrize("compact", [False, True])
def test_a_value_that_differs_between_conditions_loses_no_case_and_no_pair(compact):
    cases = [
        Case(f"d/{n:02}", "d", condition, "Q?", cem=float(n < right))
        for n in range(20)
        for condition, right in (("gold", 16), ("fake", 12))
    ]
    table, split = scored(cases, "right", compact)
    table["right"] = [bool(case.cem) for case in cases]
    shown = stats.headline(stats.summarise(split, [])).sort_values(["group", "condition"])
    expected = table.groupby(["right", "condition"]).value
    assert [*shown["mean"]] == pytest.approx([*expected.mean()])
    assert [*shown.n] == [*expected.size()] == [8, 4, 12, 16]
    assert stats.caveats(shown) == ["conditions differ in their questions"]

    wide = table.pivot(index="id", columns="condition", values="value")
    expected = (wide.fake - wide.gold).groupby(np.arange(20) < 12).mean()
    paired = stats.differences(split, [], "condition", "gold")
    assert [*paired["mean"]] == pytest.approx([*expected]) and [*paired.n] == [8, 12]


def test_a_difference_takes_the_baseline_of_the_same_value_where_there_is_one():
    named = [("closed_book", None), ("gold", 1), ("gold", 2), ("fake", 1), ("fake", 2)]
    cases = [Case("a", "d", c, "Q?", variant=str(p), gold_position=p) for c, p in named]
    table, split = scored(cases, "gold_position")
    closed, gold_1, gold_2, fake_1, fake_2 = table.value
    expected = [fake_1 - gold_1, fake_2 - gold_2, closed - (gold_1 + gold_2) / 2]
    assert [*stats.differences(split, [], "condition", "gold")["mean"]] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([str(n) for n in range(-4, 16)], ["-4 to 0", "1 to 5", "6 to 10", "11 to 15"]),
        ([10, 2.0, -1, 2, None], ["-1", "2", "10", "(no value)"]),
        ([0] * 90 + [*range(1, 11)], ["0", "1 to 10"]),
        ([99] * 90 + [*range(1, 11)], ["1 to 10", "99"]),
        ([1 + n / 1e6 for n in range(9)], ["1 to 1.000002", "1.000003 to 1.000004"]),
        ([n / 3 for n in range(12)], ["0 to 0.6667", "1 to 1.667", "2 to 2.667", "3 to 3.667"]),
    ],
)
def test_numbers_are_binned_and_sorted_by_size(values, expected):
    summary = stats.summarise(scored(with_column(values), "topic")[1], [])
    assert [group[19:] for group in summary.group][: len(expected)] == expected
    assert summary.n.sum() == len(values)


def test_bins_are_those_of_the_runs_questions():
    cases = with_column(range(20)) + with_column(range(5), conditions=("fake", "hard", "random"))
    table, _ = scored(cases, None)
    split = stats.with_groups(table[table.id < "d/07"], cases, None, "topic")
    assert {group[19:] for group in split.group} == {"0 to 4", "5 to 9"}


def test_a_fact_is_right_by_its_beginning_and_known_facts_stay_the_headline():
    cases = [
        Case(name, "d", "gold", "", ["Oslo"], "fact", response=response, cem=1.0, known=name == "a")
        for name, response in (("a", "Oslo, a city"), ("b", "not Oslo"))
    ]
    assert groups.labels(cases, "right") == ["yes", "no"]
    shown = stats.headline(stats.summarise(scored(cases, "right")[1], []))
    assert [*shown.group] == ["known facts, right = yes"]
    assert groups.labels(with_column(["mine"], "Right"), "right") == ["mine"]


def test_a_useless_column_is_refused_with_the_others_listed():
    cases = with_column([f"text {n}" for n in range(21)])
    for by, problem in (("topic", "21 different"), ("topik", "no case has"), ("spans", "no case")):
        with pytest.raises(UserError, match=f"{problem}.*are: Topic, dataset"):
            groups.check(cases, by)
    groups.check(cases[:20], "topic")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty run, in which a figure is only its Vega-Lite text."""
    monkeypatch.setattr(charts, "render_spec", lambda spec: {"vl.json": spec})
    shutil.copy(ROOT / "tests/fixtures/format-1/run.json", tmp_path)
    return Run(tmp_path)


def bars(shown):
    return charts.bars(shown, "condition", "condition", "")


def test_every_value_and_version_has_files_of_its_own(folder):
    topics = ["C", "c", "C++", "-1", "1", "历史", "地理", "мир", "a b", "a_b", "x" * 300, "../=1"]
    summary = stats.summarise(scored(with_column(topics), "topic")[1], [])
    outputs = Outputs(Derived(folder), None, by="Topic", version="v2")
    outputs.summary("lens_summary", summary, "Lens.")
    outputs.figures("lens", "Lens", summary, bars)
    assert outputs.files["lens_summary_by_topic_as_v2.csv"] == "Lens. By topic. (version v2)"
    written = storage.read_csv(folder.path / "lens_summary_by_topic_as_v2.csv")
    assert [*written][:2] == ["group", "topic"] and sorted(written.topic) == sorted(topics)
    assert len({file.name.lower() for file in (folder.path / "figures").iterdir()}) == len(topics)
    figure = folder.path / "figures/lens_questions_by_topic_as_v2-a_b.vl.json"
    assert (
        "version v2; questions, topic = a_b" in json.loads(figure.read_text())["title"]["subtitle"]
    )
    names = {Outputs(Derived(folder), None, version=version).stem("lens") for version in topics}
    assert len(names) == len(topics) and Outputs(Derived(folder), None, by="a_as_b").stem(
        "lens"
    ) not in (Outputs(Derived(folder), None, by="a", version="b").stem("lens"))


def test_usual_file_names_stay_and_experiments_never_share_one(folder):
    edges = ["key>query", "key>last", "C>last", "C++>last", "否>last", "不>last"]
    summary = stats.summarise(pd.concat(rows([1.0, 2], edge=edge) for edge in edges), ["edge"])
    outputs = Outputs(Derived(folder), "exact")
    outputs.figures("cut", "Cut", summary, bars, {"edge": "key>query"})
    assert len(outputs.files) == len(edges)
    for name in ("cut", "cut_key_to_last"):
        assert f"figures/{name}_questions_key_source_exact.vl.json" in outputs.files


def test_the_users_conditions_come_last_in_colours_of_their_own():
    mine = ["Zulu", "passage", *(f"mine {n:02}" for n in range(12))]
    summary = stats.summarise(pd.concat(rows([1.0], name) for name in [*mine, "fake", "gold"]), [])
    assert [*summary.condition] == ["gold", "fake", *mine[2:], "passage", "Zulu"]
    scale = charts.colour(summary[::-1], "condition").to_dict()["scale"]
    assert scale["domain"] == [*summary.condition] and len(set(scale["range"])) == len(summary)
    assert [shade for shade in scale["range"] if shade in charts.PALETTE] == charts.PALETTE[:2]
