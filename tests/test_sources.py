"""Reading data sets, corpora and --cases files."""

import gzip
import json
import re

import pytest

from helpers import write_rows
from knowstream.data.own_cases import read_cases
from knowstream.data.sources import Passage, read_corpus, read_sources
from knowstream.errors import UserError

ROWS = [
    {
        "question": "Where is the caf\u00e9?",
        "answers": ["Oslo", "1905"],
        "ctxs": [{"title": "Oslo", "text": "It is in Oslo.", "score": "1.5"}],
    },
    {"question": "Why?", "answers": ["So"], "ctxs": [{"title": "A & B", "text": "Just so."}]},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def questions(tmp_path, content, name="data.json"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_sources([str(tmp_path / name)], None)[0].questions


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ROWS, indent=1),
        gzip.compress(LINES.encode()),
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.encode("cp1252"),
        LINES.replace("\u00e9", "e\u0301").replace("is in", "is\u00a0in"),
        LINES.replace('"1905"', "1905").replace("A & B", "A &amp; B"),
        LINES.replace('"answers"', '"golden_answers"').replace('"question"', '"Question"'),
        LINES + LINES,
    ],
)
def test_a_file_saved_another_way_holds_the_same_questions(tmp_path, content):
    clean = questions(tmp_path, LINES)
    assert clean[0].passages == [Passage("Oslo", "It is in Oslo.")]
    assert clean[0].answers == ["Oslo", "1905"]
    assert questions(tmp_path, content) == clean


def test_hotpotqa(tmp_path):
    row = {
        "_id": "x",
        "question": "Who?",
        "answer": "Ann",
        "supporting_facts": [["B", 0], ["A", 1], ["A", 0]],
        "context": [["A", ["One.", " Two."]], ["B", ["Ann."]], ["C", ["Other."]]],
    }
    (question,) = questions(tmp_path, json.dumps([row]))
    assert (question.id, question.answers, question.supporting) == ("data/x", ["Ann"], ["B", "A"])
    assert question.passages[0] == Passage("A", "One. Two.") and not question.ranked


def test_a_corpus_in_dprs_tsv(tmp_path):
    (tmp_path / "psgs.tsv").write_text('id\ttext\ttitle\n1\t"He said ""a\tb""."\t0\n')
    assert read_corpus(tmp_path / "psgs.tsv") == [Passage("0", 'He said "a b".')]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "has no rows"),
        (LINES[:-9], "line 2"),
        (gzip.compress(LINES.encode())[:-20], "Cannot read"),
        (b"\x00\x01\x02", "not a text file"),
        ('{"query": "Why?"}', "row 1: no `question`"),
        ('{"question": "Why?"}', "--corpus"),
        ('{"question": "Why?", "ctxs": [{"body": "x"}]}', "a passage needs a `text`"),
        ('{"question": "Why?", "answers": [{"a": 1}]}', "must be text"),
        (LINES.replace('{"q', '{"id": 1, "q'), "row 2: an earlier, different row has the id"),
        ('{"prompt": "A is in", "subject": "B", "attribute": "C"}', "not in the prompt"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(tmp_path, content, said):
    with pytest.raises(UserError, match=re.escape(said)) as error:
        questions(tmp_path, content)
    assert "data.json" in error.value.message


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
        ({"condition": "best"}, "no condition is called"),
        ({"condition": "closed_book"}, "takes no `passage`"),
    ],
)
def test_own_cases_that_contradict_themselves(tmp_path, change, said):
    file = write_rows(tmp_path / "a.jsonl", [{"question": "Q?", "passage": "In Oslo.", **change}])
    with pytest.raises(UserError, match=said):
        read_cases(file)
