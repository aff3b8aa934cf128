"""Values are read as written, an odd row does not stop its file, and advice in an error works."""

import json
import re

import pytest

from helpers import ROOT, write_rows
from knowstream.build.sources import read_sources
from knowstream.cases import metrics
from knowstream.cases.answers import MOST_ALIASES
from knowstream.cases.passages import MOST_PASSAGES
from knowstream.cases.rows import Columns
from knowstream.cases.user_file import read_cases
from knowstream.errors import UserError

INPUTS = ROOT / "tests/inputs"
WHO = {"question": "Who?", "answer": "Ann"}


def questions(file, columns=None, **options):
    return read_sources([str(file)], Columns(columns), **options)[0].questions


def saved(tmp_path, content):
    (file := tmp_path / "a.txt").write_text(
        content if type(content) is str else json.dumps(content)
    )
    return file


def advice(message):
    return re.findall(r"--columns (\S+?)\.?(?:\s|$)", message)[-1]


@pytest.mark.parametrize(
    ("content", "answer"),
    [
        ({**WHO, "answer": "3.0"}, "3.0"),
        ({**WHO, "answer": "1815.0"}, "1815.0"),
        ({**WHO, "answer": 3.0, "passage": "USB 3.0 came."}, "3.0"),
        ({**WHO, "answer": 8.0, "passage": "It has 8 legs."}, "8"),
        ({**WHO, "answer": "[0, 1]"}, "[0, 1]"),
        ({**WHO, "answer": "[citation needed]"}, "[citation needed]"),
        ({"question": "Who?", "possible_answers": '["Ann"]'}, "Ann"),
        ("question,answer\nWhich USB?,3.0\n", "3.0"),
    ],
)
def test_an_answer_is_read_as_written(tmp_path, content, answer):
    assert questions(saved(tmp_path, content))[0].answers == [answer]


def test_a_passage_in_json_is_text():
    passage = '{"port": 8080} is the default config.'
    assert questions(INPUTS / "brace.jsonl")[0].passages[0].text == passage
    assert [cases[1].passage for cases in read_cases(INPUTS / "brace.jsonl").values()] == [passage]


def test_a_cell_in_brackets_is_a_list_with_a_warning_that_says_how_to_keep_it_whole(capsys):
    assert questions(INPUTS / "bracket.csv")[0].answers == ["0", "1"]
    said = capsys.readouterr().err
    assert "[0, 1] is read as a list of 2 aliases" in said
    assert questions(INPUTS / "bracket.csv", advice(said))[0].answers == ["[0, 1]"]
    assert not capsys.readouterr().err


def test_a_list_as_a_json_string_gets_one_warning_that_says_how_to_read_it(tmp_path, capsys):
    file = write_rows(
        tmp_path / "a.jsonl", [{**WHO, "id": n, "answer": "['A', 'B']"} for n in "12"]
    )
    assert questions(file)[0].answers == ["['A', 'B']"]
    (said,) = capsys.readouterr().err.splitlines()
    assert questions(file, advice(said))[0].answers == ["A", "B"]


@pytest.mark.parametrize("column", ["passage", "text"])
def test_the_advice_for_a_cell_that_only_looks_like_a_list_works(tmp_path, column):
    file = saved(tmp_path, f"question,answer,{column}\nWhich port?,80,{{'port': 80}} is it.\n")
    with pytest.raises(UserError, match="broken list") as error:
        questions(file, f"passages={column}")
    assert questions(file, advice(error.value.message))[0].passages[0].text == "{'port': 80} is it."


def test_a_subject_that_is_not_in_the_question_is_dropped_with_a_warning(capsys):
    (question,) = questions(INPUTS / "subject.csv")
    assert (question.question, question.subject) == ("Who wrote Emma?", None)
    assert "'Literature' is not in the question" in capsys.readouterr().err


def test_the_advice_for_nested_fields_works(tmp_path):
    file = tmp_path / "nested.jsonl"  # under a name by which RAGTruth's layout is not known
    file.write_text((INPUTS / "ragtruth_nested.jsonl").read_text().replace('"input"', '"sent"'))
    with pytest.raises(UserError) as error:
        questions(file)
    columns = f"{advice(error.value.message)},passages=context.passages,answers=output"
    (peru,) = (question for question in questions(file, columns) if question.answers == ["Lima"])
    assert peru.question == "which city is the capital of Peru" and "Lima" in peru.passages[0].text


def test_a_dotted_path_reaches_into_a_cell(tmp_path):
    file = saved(tmp_path, "input,answer\n{'q': 'Who?'},Ann\n")
    assert questions(file, "question=input.q")[0].question == "Who?"


def test_triples_are_told_that_they_lack_a_prompt():
    with pytest.raises(UserError, match="a fact needs a `prompt`") as error:
        questions(INPUTS / "trex_triples.jsonl")
    assert "question=" not in error.value.message


ODD = [None, {"answer": "Ann"}, {**WHO, "answer": {"a": 1}}, {**WHO, "ctxs": [{"body": "Ann."}]}]


@pytest.mark.parametrize("odd", ODD)
def test_an_odd_row_is_counted_and_changes_no_other(tmp_path, odd, capsys):
    rows = [{"question": f"Who is {n}?", "answer": "Ann", "passage": "Ann."} for n in range(3)]
    clean, mixed = write_rows(tmp_path / "a.jsonl", rows), tmp_path / "odd/a.jsonl"
    mixed.parent.mkdir()
    mixed.write_text(f"{clean.read_text()}{json.dumps(odd)}\n")
    for seed in range(8):
        assert questions(mixed, limit=2, seed=seed) == questions(clean, limit=2, seed=seed)
    assert read_cases(mixed) == read_cases(clean)
    assert capsys.readouterr().err.count("1 of 4 rows cannot be read") == 9


def test_an_odd_first_row_does_not_decide_between_facts_and_questions(tmp_path):
    fact = {"prompt": "Oslo is in", "subject": "Oslo", "attribute": "Norway"}
    (source,) = read_sources([str(write_rows(tmp_path / "a.jsonl", [{"note": "v2"}, fact]))])
    assert (source.read, source.odd, source.facts[0].attribute) == (2, 1, "Norway")


def test_rival_answer_columns_stop_the_file_or_only_right_responses_would_stay(tmp_path):
    rows = [{**WHO, "ground_truth": "Ann"}, {**WHO, "question": "And?", "ground_truth": "Bo"}]
    with pytest.raises(UserError, match=r"row 2: .*answers=ground_truth"):
        questions(write_rows(tmp_path / "a.jsonl", rows))


@pytest.mark.parametrize(
    ("field", "most"), [("answers", MOST_ALIASES), ("passages", MOST_PASSAGES)]
)
def test_a_row_has_limits(tmp_path, field, most):
    row = {"question": "Who?", field: [f"a{n}" for n in range(most)]}
    assert len(vars(questions(saved(tmp_path, row))[0])[field]) == most
    row[field].append("one more")
    with pytest.raises(UserError, match=f"row 2: it has {most + 1:,} .* may have {most:,}"):
        questions(saved(tmp_path, [WHO, row]))


@pytest.mark.parametrize("depth", [21, 900, 100_000])
def test_a_deeply_nested_cell_is_refused(tmp_path, depth):
    with pytest.raises(UserError, match="nested more than 20 deep"):
        questions(saved(tmp_path, f"question,answer\nWho?,{'[' * depth}1{']' * depth}\n"))


@pytest.mark.parametrize(
    "given",
    [
        {"answers": [{"text": "Dan", "answer_start": 7}]},
        {"answers": {"text": ["Dan"], "answer_start": [7]}},
        {"answer": "Dan", "answer_start": "7"},
    ],
)
def test_an_answer_is_stated_where_answer_start_says(tmp_path, given):
    def answers(context):
        return questions(saved(tmp_path, {"question": "Who?", "context": context, **given}))[
            0
        ].answers

    assert answers("It  is Danish.") == ["Dan", "Danish"]
    assert answers("It  is Danish, Dan.") == answers("Danish is another word.") == ["Dan"]


@pytest.mark.parametrize(
    ("response", "answer", "covered"),
    [
        ("15 metres", "1.5", False),
        ("5", "-5", False),
        ("5", ".5", False),
        ("34", "3/4", False),
        ("C", "C++", False),
        ("vitamin C", "vitamin A", False),
        ("It is 1.5.", "1.5", True),
        ("1000 men", "1,000", True),
        ("5 dollars", "$5", True),
        ("Beatles", "The Beatles", True),
        ("in the U.S.", "US", True),
    ],
)
def test_a_cover_keeps_numbers_whole(response, answer, covered):
    assert metrics.covers(response, [answer]) == covered


@pytest.mark.parametrize(
    ("response", "answer", "em", "f1"),
    [
        ("15", "1.5", 1, 1),  # SQuAD's published rule
        ("北京市。", "北京", 0, 0.8),
        ("北京。", "北京", 1, 1),
        ("東京タワー", "タワー", 0, 0.75),
        ("กรุงเทพ", "กรุง", 0, 8 / 11),
    ],
)
def test_em_and_f1_by_words_or_by_characters(response, answer, em, f1):
    scores = metrics.scores(response, [answer])
    assert (scores["em"], scores["f1"]) == (em, pytest.approx(f1))


@pytest.mark.parametrize(
    ("response", "em", "cem", "f1"),
    [("Tin and Cu.", 1, 1, 1), ("copper", 0, 0, 2 / 3), ("copper, tin, zinc", 0, 1, 0.8)],
)
def test_scores_need_every_part(response, em, cem, f1):
    scores = metrics.scores(response, ["copper", "Cu", "tin"], [["copper", "Cu"], ["tin"]])
    assert scores == pytest.approx({"em": em, "cem": cem, "f1": f1})
