"""--cases files."""

import datetime
import json

import pandas as pd
import pytest

from helpers import OWN_CASES, cases_of, succeed, write_rows
from knowstream.cases import prompts
from knowstream.cases.case import Case
from knowstream.cases.cutting import kept_range
from knowstream.cases.targets import borrow_target
from knowstream.cases.user_file import read_cases
from knowstream.errors import UserError
from knowstream.hashing import digest

ROW = {"question": "Who never left?", "answers": ["Ann"], "passage": "Ann did not go. Not once."}


def read(tmp_path, *rows):
    return with_prompts(write_rows(tmp_path / "a.jsonl", rows))


def with_prompts(file):
    cases = [case for group in read_cases(file).values() for case in group]
    for case in cases:
        prompts.write_prompt(case, prompts.forms(prompts.DEFAULT_TEMPLATE), False, "Passage: ")
    return cases


def covered(case, span):
    return [case.prompt[start:end] for start, end in case.spans.get(span, [])]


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
        ({"condition": "fake", "planted": "Rome"}, "'Rome' is not in the passage"),
        ({"condition": "mine", "passage": None}, "a mine row needs a `passage`"),
        ({"condition": "mine", "planted": "Rome"}, "'Rome' is not in the passage"),
        ({"spans": {"a": "Os"}}, "row 1: 'Os' of the span 'a' matches nothing"),
        ({"spans": {"a": ["Oslo", "Rome"]}}, "'Rome' of the span 'a' matches nothing"),
        ({"spans": {"a": [2, 3]}}, "matches nothing"),
        ({"spans": {"a": [3, 9]}}, "give 0 <= start < end <= 8"),
        ({"spans": {"a": [-1, 2]}}, "give 0 <= start"),
        ({"spans": {"a": [3, 3]}}, "give 0 <= start"),
        ({"spans": {"a": [0, 1]}, "passage": None}, "needs a passage's `text`"),
        ({"spans": {"a": [0, 1, 2]}}, "give a text or"),
        ({"spans": '{"a": Oslo}'}, "`spans` looks like a broken"),
        *(({"spans": {name: "Oslo"}}, "built-in") for name in ("key", "passage_0", "target")),
        *(({"spans": {name: "Oslo"}}, "--edge cannot") for name in ("a>b", "a,b", "a b", "")),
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


@pytest.mark.parametrize(
    ("value", "in_gold", "in_twin"),
    [
        ("not", ["not", "Not"], []),
        (["once", "did not"], ["did not", "once"], []),
        ([4, 11], ["did not"], []),
        ([[16, 19], [0, 2]], ["An", "Not"], []),
        ("never", ["never"], ["never"]),
        (["never", "go"], ["go", "never"], ["never"]),
    ],
)
def test_named_spans_cover_their_words(tmp_path, value, in_gold, in_twin):
    twin, gold = read(tmp_path, {**ROW, "spans": {"mine": value}})
    assert (covered(gold, "mine"), covered(twin, "mine")) == (in_gold, in_twin)


def test_a_text_in_the_passage_is_not_looked_for_in_the_question(tmp_path):
    twin, gold = read(tmp_path, {**ROW, "passage": "Ann never did.", "spans": {"a": "never"}})
    assert gold.spans["a"] == prompts.find(gold, "context", "never") and "a" not in twin.spans


@pytest.mark.parametrize("title", [None, "Ann &amp; Bo"])
def test_ranges_count_the_characters_as_written(tmp_path, title):
    texts = ["\ufeff  Cafe\u0301 \u00a0 one,\r\n\r\n\u200btwo \u1112\u1161\u11ab ", " three  Ann"]
    words = {"Cafe\u0301": "Caf\u00e9", " one,": "one,", "two": "two", "three  Ann": "three Ann"}
    words["\u1112\u1161\u11ab"] = "\ud55c"
    written = "\n".join(texts)
    ranges = [[written.index(word), written.index(word) + len(word)] for word in words]
    spans = {f"s{n}": at for n, at in enumerate(ranges)} | {"both": [ranges[4][0], len(written)]}
    passages = [{"title": title, "text": text} for text in texts]
    _, gold = read(tmp_path, {**ROW, "passage": passages, "spans": spans})
    assert [covered(gold, f"s{n}") for n in range(5)] == [[word] for word in words.values()]
    assert covered(gold, "both") == ["\ud55c", "three Ann"]


def test_spans_from_csv_and_parquet(tmp_path):
    spans = [{"a": "go"}, {"b": [[0, 3]]}, None]
    table = pd.DataFrame({**ROW, "id": str(n), "spans": value} for n, value in enumerate(spans))
    table.to_parquet(tmp_path / "a.parquet")
    table.assign(spans=[s and json.dumps(s) for s in spans]).to_csv(tmp_path / "a.csv", index=False)
    for file in ("a.parquet", "a.csv"):
        cases = with_prompts(tmp_path / file)[1::2]
        assert [(covered(c, "a"), covered(c, "b")) for c in cases] == [
            (["go"], []),
            ([], ["Ann"]),
            ([], []),
        ]


def test_rows_of_one_id_must_agree_on_a_span_of_the_question(tmp_path):
    with pytest.raises(UserError, match=r"row 2: .* the span 'a' on other words"):
        read(tmp_path, {**ROW, "spans": {"a": "never"}}, {**ROW, "spans": {"a": "left"}})


@pytest.mark.parametrize("spans", [[[0, 3]], ["Ann"], {"start": [0, 4], "end": [3, 7]}])
def test_an_unrelated_spans_column_is_passed_over_with_one_warning(tmp_path, spans, capsys):
    assert read(tmp_path, *[{**ROW, "spans": spans}] * 2) == read(tmp_path, ROW)
    assert capsys.readouterr().err.count("`spans` is not like") == 1


def test_a_cut_knows_where_it_starts():
    assert kept_range("Oslo has an Os", ["Os"], lambda text: len(text) < 3, 9) == (12, 14)


def test_spans_and_columns_survive_a_cut_and_a_second_run(model, tmp_path, no_figures):
    passage = "Gone early. " + "So it is. " * 900 + "Ann did not go. " + "So it is. " * 900
    spans = {"a": ["Gone", "not"], "cut": "early", "half": [0, passage.index("Ann")], "q": "never"}
    row = {**ROW, "id": 7, "passage": passage, "spans": spans, "condition": "long", "Level": 2}
    start = ("logit-lens", "--model", model, "--max-new-tokens", 2, "--run", tmp_path / "run")
    succeed(*start, "--cases", write_rows(tmp_path / "a.jsonl", [row, ROW]))
    rows = [row for row in cases_of(tmp_path / "run").values() if row["id"] == "7"]
    again = [case for case in with_prompts(tmp_path / "run/cases.jsonl") if case.id == "7"]
    for twin, case in ([Case(**row) for row in rows], again):
        assert [covered(case, name) for name in spans] == [["not"], [], [], ["never"]]
        assert covered(twin, "q") == ["never"]
        assert twin.columns == case.columns == {"Level": 2, "row_id": 7}
    assert rows[1]["words_cut"] > 0 and rows[0]["target"] == rows[1]["target"]
    with pytest.raises(UserError, match="its text was edited"):
        read(tmp_path, {**rows[1], "passage": "Well. " + rows[1]["passage"]})


def test_conditions_of_any_name(tmp_path, capsys):
    rows = [
        {**ROW, "condition": "Paraphrased"},
        {**ROW, "condition": "swapped", "passage": ["Ann went.", "Bo stayed."], "planted": "Bo"},
        {**ROW, "condition": "glod", "passage": "Nobody."},
    ]
    twin, *cases = read(tmp_path, *rows)
    assert [(case.condition, case.planted, case.gold_position) for case in cases] == [
        ("paraphrased", "Ann", None),
        ("swapped", "Bo", 1),
        ("glod", None, None),
    ]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "row 3: 'glod' counts as a new condition. Did you mean gold?" in warning
    cases[0].target, cases[1].target = "Ann", "Bo"
    borrow_target(twin, cases[::-1])
    assert twin.target == "Ann"


def test_columns_keep_plain_values_under_their_names(tmp_path):
    kept = {"Hop Count": 2, "p": 0.5, "Hard": False, "zip": "007", "kind": "bridge"}
    gone = {"gap": float("nan"), "blank": " ", "tags": ["a"], "essay": "a" * 501}
    table = pd.DataFrame([{**ROW, **kept, **gone, "day": datetime.date(2020, 1, 2)}])
    table.to_parquet(tmp_path / "a.parquet")
    table.to_csv(tmp_path / "a.csv", na_rep="NaN")
    for file in ("a.parquet", "a.csv"):
        for case in with_prompts(tmp_path / file):
            assert json.dumps(case.columns) == json.dumps({**kept, "day": "2020-01-02"})


def test_the_twin_has_the_columns_of_its_row_or_those_that_all_rows_share(tmp_path):
    rows = [{**ROW, "a": 1, "b": 1}, {**ROW, "passage": "Bo.", "a": 1, "b": 2}]
    assert [case.columns.get("b") for case in read(tmp_path, *rows)] == [None, 1, 2]
    assert read(tmp_path, *rows)[0].columns == {"a": 1}
    assert read(tmp_path, *rows, {**ROW, "passage": None, "b": 3})[0].columns == {"b": 3}


def test_columns_change_no_hash_and_add_no_case(tmp_path):
    file = write_rows(tmp_path / "a.jsonl", [{**ROW, "a": 1, "b": 1}, {**ROW, "a": 1, "b": 2}])
    (cases,) = read_cases(file).values()
    assert [case.columns for case in cases] == [{"a": 1}] * 2
    rows = [{n: v for n, v in case.as_row().items() if n != "columns"} for case in cases]
    assert digest(rows) == "731228751ed96025"  # as computed by 89b75f4


@pytest.mark.parametrize(
    ("given", "case_id", "columns"),
    [
        ({"id": "007"}, "007", {}),
        ({"id": 7}, "7", {"row_id": 7}),
        ({"id": "a  b"}, "a b", {"row_id": "a  b"}),
        ({"id": "a", "question_id": "b"}, "a", {"question_id": "b"}),
        ({"id": 7, "row_id": "x"}, "7", {"row_id": "x", "row_id_": 7}),
    ],
)
def test_the_users_id_survives(tmp_path, given, case_id, columns):
    assert [(c.id, c.columns) for c in read(tmp_path, ROW | given)] == [(case_id, columns)] * 2
