"""Where a response begins and ends, on models that are set by hand to write a fixed text."""

from dataclasses import replace

import pytest
from nnsight.modeling.transformers import TransformersModel

from helpers import cases_of, per_case, succeed
from knowstream.cases.case import Case
from knowstream.model.load import load, wrap
from knowstream.run.answering import share_gap
from reciting import reciting
from reference import Plain

pytestmark = pytest.mark.usefixtures("no_figures")
EITHER_WAY = pytest.mark.parametrize("way", [(), ("--remote", "--host", "local")])


@EITHER_WAY
@pytest.mark.parametrize("end", ["<turn>", "END"], ids=["special", "ordinary"])
def test_a_stop_token_of_the_generation_settings_ends_a_response(tmp_path, way, end):
    succeed("logit-lens", *reciting(tmp_path, " Oslo", end, "assistant", "\n", stop=[end]), *way)
    assert {case["response"] for case in cases_of(tmp_path / "run").values()} == {"Oslo"}


def test_a_client_without_weights_and_a_notebook_know_the_stop_tokens_too(tmp_path):
    reciting(tmp_path, " Oslo", "<turn>", stop=["<turn>"])
    name = str(tmp_path / "model")
    lent = wrap(TransformersModel(name, task="text-generation", dispatch=True), name)
    assert lent.model.line_ends[:2] == load(name, None, None, None).model.line_ends[:2] == [0, 2]


@EITHER_WAY
def test_line_breaks_before_a_response_are_passed_over_and_scored(tmp_path, way):
    said = succeed("knockout", *reciting(tmp_path, "\n\n", "\r", "Oslo", "\n", "more"), *way)
    assert "are empty" not in said and "cut off" not in said
    plain = Plain(tmp_path / "model")
    for case, rows in per_case(tmp_path / "run", "knockout"):
        assert (case["response"], case["gap"], case["key_source"]) == ("Oslo", "\n\n\r", "response")
        target = plain.tokenizer.encode("\n\n\rOslo")
        expected = float(plain.logprob(plain.prompt(case), target))
        assert expected > -0.1 and list(rows.logp_clean) == pytest.approx(
            [expected] * len(rows), abs=1e-4
        )


@EITHER_WAY
def test_a_key_is_chosen_after_the_line_break_too(tmp_path, way):
    start = reciting(tmp_path, "\n", "Oslo", "ish", "</s>")  # no word of the passage
    succeed("logit-lens", *start, *way)
    gold = cases_of(tmp_path / "run")["a", "gold"]
    assert gold["key_source"] == "constrained" and gold["external_answer"].startswith("Oslo")


@pytest.mark.parametrize(
    ("words", "warning"),
    [
        ((" ", "</s>"), "1 of 1 answers with a passage are empty"),
        (
            (" a", " b", " c", " d"),
            "1 of 1 answers with a passage were cut off at --max-new-tokens 3",
        ),
    ],
)
def test_poor_responses_are_warned_of(tmp_path, words, warning):
    assert warning in succeed("logit-lens", *reciting(tmp_path, *words), "--max-new-tokens", 3)


def test_a_fact_is_scored_alike_where_the_model_misses_it():
    closed = Case("a", "d", "closed_book", "Il vient d'", ["Italie"], "fact", response="Espagne")
    gold = replace(closed, condition="gold", response="Italie", gap="")
    share_gap([closed, gold])
    assert closed.gap == gold.gap == ""
