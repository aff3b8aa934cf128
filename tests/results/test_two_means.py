"""Ratios of means, and differences between two sets of questions."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import bootstrap

import knowstream as ks


def rows_of(dataset="a", **columns):
    rows = pd.DataFrame(columns).assign(group="facts", condition="fake", dataset=dataset)
    return rows.assign(id=[f"{dataset}/{number:03}" for number in rows.index])


def interval(samples, statistic, paired):
    how = {"paired": paired, "method": "percentile", "vectorized": False}
    return [*bootstrap(samples, statistic, n_resamples=4000, rng=0, **how).confidence_interval]


def test_a_ratio_resamples_both_means_together():
    draws = np.random.RandomState(0)
    gap = draws.exponential(5, 80)
    effect = 0.8 * gap + draws.normal(0, 0.3, 80)
    (row,) = ks.ratios(rows_of(effect=effect, gap=gap), [], "effect", "gap").iloc
    assert (row["mean"], row.n) == (pytest.approx(effect.mean() / gap.mean()), 80)
    expected = interval((effect, gap), lambda a, b: a.mean() / b.mean(), True)
    assert [row.low, row.high] == pytest.approx(expected, abs=0.002)


def test_data_sets_weigh_the_same_in_a_ratio():
    rows = pd.concat([rows_of("a", e=[1.0, 3], g=[4.0, 4]), rows_of("b", e=[9.0], g=[10.0])])
    means = ks.ratios(rows, [], "e", "g").set_index("dataset")["mean"]
    assert means.to_dict() == pytest.approx({"a": 0.5, "b": 0.9, "average": 0.7})


def test_a_contrast_resamples_each_side_alone():
    values = np.random.RandomState(0).normal(0, 1, 100) + np.repeat([2, 0, 9], [50, 40, 10])
    rows = rows_of(value=values, side=np.repeat(["x", "y", "neither"], [50, 40, 10]))
    (row,) = ks.contrast(rows, [], "side", "x", "y").iloc
    assert (row["mean"], row.n) == (pytest.approx(values[:50].mean() - values[50:90].mean()), 90)
    expected = interval((values[:50], values[50:90]), lambda a, b: a.mean() - b.mean(), False)
    assert [row.low, row.high] == pytest.approx(expected, abs=0.04)
    assert ks.contrast(rows[45:], [], "side", "x", "y").low.isna().all()
    assert ks.contrast(rows[50:], [], "side", "x", "y").empty
