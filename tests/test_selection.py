"""The small rules inside the scripts: roles, neurons, controls, and whom a response follows."""

import numpy as np
import pandas as pd
import pytest

from knowstream.cases.case import Case
from knowstream.cli.main import script
from knowstream.model.tokens import Tokens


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
    case.spans["subject"] = subject
    assert script("causal-tracing").roles_of(case) == dict(enumerate(roles.split(), 1))


@pytest.mark.parametrize(
    ("order", "kinds"), [("kape", ["", "", "ek", "", ""]), ("lape", ["", "", "ek", "ik", ""])]
)
def test_the_order_of_threshold_and_ranking(order, kinds):
    fired = {"fired_ik_a": [0, 5, 0, 80, 50], "fired_ek_a": [0, 0, 60, 20, 100]}
    options = {"threshold": 0.1, "lowest": 0.4, "order": order}
    found = script("kape").select(pd.DataFrame(fired), {"ik_a": 100, "ek_a": 200}, ("a",), options)
    assert list(found.kind) == kinds
    assert np.isnan(found.kape[0]) and found.kape[4] == pytest.approx(np.log(2))


def test_controls_have_as_many_other_neurons_in_each_layer():
    kinds = ["ik", "ik", "ek", *[""] * 17, "ek", *[""] * 19]
    neurons = pd.DataFrame(
        {"layer": [0] * 20 + [1] * 20, "neuron": [*range(20)] * 2, "kind": kinds}
    )
    sets = script("deactivate").neuron_sets(neurons, 2, seed=1)
    assert (sets["normal"], sets["no_ik"], sets["no_ek"]) == ([], [[0, 1], []], [[2], [0]])
    assert [[*map(len, sets[name])] for name in ("random_ik", "random_ek")] == [[2, 0], [1, 1]]
    assert min(sets["random_ik"][0] + sets["random_ek"][0]) > 2
    assert sets != script("deactivate").neuron_sets(neurons, 2, seed=2)


@pytest.mark.parametrize(
    ("response", "whom"), [("in Lima", "passage"), ("Rome.", "memory"), ("Oslo", "neither")]
)
def test_whom_a_response_follows(response, whom):
    case = Case("a", "d", "fake", "Where?", ["Oslo"], planted="Lima", internal_answer="Rome")
    assert script("deactivate").follows(case, response) == whom
