"""The small rules inside the scripts: roles, neurons, controls, and whom a response follows."""

from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import knowstream as ks
from knowstream.cases.case import Case
from knowstream.model.tokens import Tokens
from knowstream.shipped import script


@pytest.mark.parametrize(
    ("subject", "length", "roles"),
    [
        ([1, 2, 3], 7, "first_subject middle_subject last_subject first_following further last"),
        ([1], 4, "last_subject first_following last"),
        ([1, 2], 4, "first_subject last_subject last"),
        ([1, 2], 3, "first_subject last"),
    ],
)
def test_roles(subject, length, roles):
    case = Tokens(("a", "gold", ""), [0] * length)
    case.spans["subject"], case.answers["target"] = subject, [5]
    tracing, model, restored = script("causal-tracing"), SimpleNamespace(layers=2), []
    settings = tracing.USUAL | {"samples": 1, "noise": "1", "component": "residual"}
    for role in tracing.ROLES:
        experiment = ks.Experiment("causal_tracing", [], {"sigma": None}, role=role, **settings)
        with suppress(ks.Skip):
            restored += [(*v.positions, role) for v in tracing.variants(model, case, experiment)]
    assert sorted(restored) == [*enumerate(roles.split(), 1)]


@pytest.mark.parametrize(
    ("order", "kinds"), [("kape", ["", "", "ek", "", ""]), ("lape", ["", "", "ek", "ik", ""])]
)
def test_the_order_of_threshold_and_ranking(order, kinds):
    fired = {"fired_ik_a": [0, 5, 0, 80, 50], "fired_ek_a": [0, 0, 60, 20, 100]}
    options = {"threshold": 0.1, "lowest": 0.4, "order": order}
    table = script("kape").select(pd.DataFrame(fired), {"ik_a": 100, "ek_a": 200}, ("a",), options)
    assert list(table.kind) == kinds
    assert np.isnan(table.kape[0]) and table.kape[4] == pytest.approx(np.log(2))


def test_controls_have_as_many_other_neurons_in_each_layer():
    kinds = ["ik", "ik", "ek", *[""] * 17, "ek", *[""] * 19]
    neurons = pd.DataFrame(
        {"layer": [0] * 20 + [1] * 20, "neuron": [*range(20)] * 2, "kind": kinds}
    )
    chosen = ks.Neurons(Path("kape.parquet"), neurons, {"layers": 2, "questions": []})
    assert (chosen.of_kind("ik"), chosen.of_kind("ek")) == ([[0, 1], []], [[2], [0]])
    controls = [chosen.control(kind, seed=1) for kind in ("ik", "ek")]
    assert [[*map(len, control)] for control in controls] == [[2, 0], [1, 1]]
    assert min(controls[0][0] + controls[1][0]) > 2
    assert controls != [chosen.control(kind, seed=2) for kind in ("ik", "ek")]


@pytest.mark.parametrize(
    ("response", "whom"), [("in Lima", "passage"), ("Rome.", "memory"), ("Oslo", "neither")]
)
def test_whom_a_response_follows(response, whom):
    case = Case("a", "d", "fake", "Where?", ["Oslo"], planted="Lima", internal_answer="Rome")
    assert script("deactivate").follows(case, response) == whom
