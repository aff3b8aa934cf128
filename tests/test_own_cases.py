"""--cases files."""

import pandas as pd
import pytest

from helpers import OWN_CASES, cases_of, succeed, write_rows
from knowstream.cases.user_file import read_cases
from knowstream.errors import UserError


def test_own_cases_get_their_condition_twin_and_id(tmp_path):
    row = {"question": "Where?", "answers": ["Oslo"]}
    rows = [{**row, "passage": "In Oslo."}, {**row, "passage": "In Rome."}, {"prompt": "A is in"}]
    (one, question), (_, fact) = read_cases(write_rows(tmp_path / "a.jsonl", rows)).items()
    assert [case.condition for case in question] == ["closed_book", "gold", "retrieved"]
    assert [(case.condition, case.kind) for case in fact] == [("closed_book", "fact")]
    assert one in read_cases(write_rows(tmp_path / "b.jsonl", rows[::-1]))


def test_own_cases_from_a_spreadsheet(tmp_path):
    rows = [{"question": "Where?", "passage": "In Oslo; yes.", "answers": ["Oslo", "Norway"]}]
    sheet = "My cases\r\n\r\nQuestion;Passage;Answers\r\n;;\r\n"
    (tmp_path / "a.csv").write_text(sheet + "Where?;\"In Oslo; yes.\";['Oslo', 'Norway']\r\n")
    assert read_cases(tmp_path / "a.csv") == read_cases(write_rows(tmp_path / "a.jsonl", rows))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"key": "Os"}, "not in the passage"),
        ({"subject": "Ann"}, "not in the question"),
        ({"condition": "fake", "planted": "Rome"}, "'Rome' is not in the passage"),
        ({"condition": "best"}, "no condition is called"),
        ({"condition": "closed_book"}, "takes no `passage`"),
    ],
)
def test_own_cases_that_contradict_themselves(tmp_path, change, said):
    file = write_rows(tmp_path / "a.jsonl", [{"question": "Q?", "passage": "In Oslo.", **change}])
    with pytest.raises(UserError, match=said):
        read_cases(file)


def test_own_cases_from_parquet_under_other_names(model, own_cases, tmp_path, no_figures):
    names = {"question": "q", "answers": "Gold Answers", "passage": "doc"}
    pd.DataFrame(OWN_CASES).rename(columns=names).to_parquet(tmp_path / "mine.parquet")
    start = ("logit-lens", "--model", model, "--max-new-tokens", 2, "--run")
    succeed(*start, tmp_path / "a", "--cases", own_cases)
    columns = ("--columns", "question=q, answers=Gold Answers, passage=doc")
    succeed(*start, tmp_path / "b", "--cases", tmp_path / "mine.parquet", *columns)
    assert cases_of(tmp_path / "a") == cases_of(tmp_path / "b")


def test_doubtful_cases_are_run_with_a_warning(model, tmp_path, no_figures):
    rows = [
        {**OWN_CASES[0], "condition": "random"},
        {**OWN_CASES[1], "passage": "Paris has the Eiffel Tower."},
    ]
    file = write_rows(tmp_path / "a.jsonl", rows)
    output = succeed("logit-lens", "--run", tmp_path / "run", "--model", model, "--cases", file)
    assert "row 1: this random passage holds an answer" in output
    assert "in 1 cases the key opens the prompt" in output


def test_a_file_can_gain_its_first_subject(model, tmp_path, no_figures):
    start = ("--run", tmp_path / "run", "--model", model, "--cases", tmp_path / "a.jsonl")
    write_rows(tmp_path / "a.jsonl", OWN_CASES[2:])
    succeed("logit-lens", *start)
    write_rows(tmp_path / "a.jsonl", OWN_CASES[1:])
    assert "total" in succeed("causal-tracing", *start, "--roles", "last", "--samples", 1)
