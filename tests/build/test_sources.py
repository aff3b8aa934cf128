"""Reading data sets: every layout and every way of saving gives the same questions."""

import gzip
import json
import re
import sys
import tracemalloc
import uuid
from functools import partial
from http.server import SimpleHTTPRequestHandler

import datasets
import pandas as pd
import pytest

from helpers import cases_of, serving, succeed, write_rows
from knowstream.build import sources
from knowstream.build.sources import read_sources
from knowstream.cases import inputs
from knowstream.cases.documents import SAMPLE
from knowstream.cases.passages import Passage
from knowstream.cases.rows import Columns
from knowstream.errors import UserError

ROWS = [
    {
        "question": "Where is the caf\u00e9?",
        "answers": ["Oslo", "1905"],
        "ctxs": [{"title": "Oslo", "text": "It is in Oslo."}, {"title": "0", "text": 'No; "no".'}],
    },
    {"question": "Why?", "answers": ["So"], "ctxs": [{"title": "A & B", "text": "Just so."}]},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FRAME = pd.DataFrame(ROWS)
BY_PASSAGE = pd.DataFrame({**row, **ctx} for row in ROWS for ctx in row["ctxs"]).drop(
    columns="ctxs"
)
CSV = BY_PASSAGE.to_csv(index=False)


def read(tmp_path, content, **options):
    file = tmp_path / "data.json"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_sources([str(file)], **options)[0]


@pytest.fixture
def clean(tmp_path):
    questions = read(tmp_path, LINES).questions
    assert {q.question: (q.answers, q.passages) for q in questions} == {
        row["question"]: (row["answers"], [Passage(**ctx) for ctx in row["ctxs"]]) for row in ROWS
    }
    return questions


SAVED = {
    "list": json.dumps(ROWS, indent=1),
    "under data": json.dumps({"version": "1.1", "data": ROWS, "split": "dev"}),
    "gzip": gzip.compress(LINES.encode()),
    "bom, crlf, empty lines": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf-16": LINES.encode("utf-16"),
    "windows-1252": LINES.encode("cp1252"),
    "decomposed, no-break": LINES.replace("\u00e9", "e\u0301").replace("is in", "is\u00a0in"),
    "numbers, entities": LINES.replace('"1905"', "1905.0").replace("A & B", "A &amp; B"),
    "a string for a list": LINES.replace('["So"]', '"So"'),
    "other names": LINES.replace('"answers"', '"golden_answers"').replace('"quest', '"Quest'),
    "twice, reversed": LINES + "".join(LINES.splitlines(keepends=True)[::-1]),
    "parquet": FRAME.to_parquet(),
    "csv with python lists": FRAME.to_csv(),
    "lists as NumPy prints them": CSV.replace("'Oslo', '1905'", "'Oslo' '1905'"),
    "a tuple": CSV.replace("['Oslo', '1905']", "('Oslo', '1905')"),
    "aliases apart": LINES.replace('["Oslo", "1905"]', '"Oslo", "answer_aliases": ["1905"]'),
    "a line per passage": CSV,
    "tsv in utf-16": BY_PASSAGE.to_csv(index=False, sep="\t").encode("utf-16"),
    "a spreadsheet": (
        "Question\r\nMy set;;;\r\n\r\n"
        + BY_PASSAGE.rename(columns=str.upper).to_csv(index=False, sep=";", lineterminator="\r\n")
        + ";;;\r\n"
    ).encode("cp1252"),
    "two files joined": CSV + CSV,
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_saved_another_way_holds_the_same_questions(tmp_path, clean, way):
    assert read(tmp_path, SAVED[way]).questions == clean


def test_unusual_names_are_mapped(tmp_path, clean):
    renamed = CSV.replace("question,answers,title,text", "q,Gold,title,body", 1)
    columns = Columns("question=q,answers=gold,text=body")
    assert read(tmp_path, renamed, columns=columns).questions == clean


def test_the_cases_do_not_depend_on_a_files_name_or_order(model, tmp_path):
    rows = pd.read_json(SAMPLE / "questions.jsonl", lines=True).assign(Level=2)
    rows.to_json(tmp_path / "a.json", orient="records")
    rows[::-1].to_csv(tmp_path / "b.csv", sep=";", index=False, encoding="utf-16")
    loaded = []
    for name in ("a.json", "b.csv"):
        start = ("--dataset", tmp_path / name, "--corpus", SAMPLE / "passages.jsonl", "--limit", 3)
        succeed("build-passages", "--run", tmp_path / name[0], "--model", model, *start)
        loaded.append(
            [{**c, "id": c["id"][2:], "dataset": ""} for c in cases_of(tmp_path / name[0]).values()]
        )
    assert len(loaded[0]) == 18 and loaded[0] == loaded[1]
    assert all(case["columns"] == {"Level": 2, "row_id": case["id"]} for case in loaded[0])


def test_further_columns_are_kept_beside_the_records(tmp_path):
    lines = "ID,Question,Answer,Passage,Topic,score\n007,Why?,So,So.,Art,0.9\n"
    source = read(tmp_path, lines + "007,Why?,So,No.,Art,0.2\n7,Who?,Ann,Ann.,,3\n")
    assert source.columns == {
        "007": {"Topic": "Art", "row_id": "007"},
        "7": {"score": 3, "row_id": "7"},
    }
    assert source.digest() == "21bbd5b5ed329e20"  # as computed by 89b75f4
    assert [source.columns for source in read_sources(["sample"])] == [{}, {}]


WHO = {"question": "Who?"}
PARAGRAPHS = [["A", ["One.", " Two."]], ["B", ["Ann."]]]
BOTH = [Passage("A", "One. Two."), Passage("B", "Ann.")]
LAYOUTS = {
    "DPR's questions": ("Who?\t['Ann', \"O'Neil\"]\n", ["Ann", "O'Neil"], []),
    "DPR's training": (
        {
            **WHO,
            "answers": ["Ann"],
            "positive_ctxs": [vars(BOTH[0])],
            "negative_ctxs": [vars(BOTH[1])],
        },
        ["Ann"],
        BOTH,
    ),
    "one ctx": ({**WHO, "ground_truth": [True], "ctx": vars(BOTH[1])}, ["True"], BOTH[1:]),
    "FlashRAG": ({**WHO, "ctxs": [{"contents": '"B"\nAnn.'}, {"text": ""}]}, [], BOTH[1:]),
    "HotpotQA": ({**WHO, "answer": "Ann", "context": PARAGRAPHS}, ["Ann"], BOTH),
    "TriviaQA": (
        {"Data": [{"Question": "Who?", "Answer": {"Aliases": ["Annie", "Ann"], "Value": "Ann"}}]},
        ["Ann", "Annie"],
        [],
    ),
    "SQuAD": (
        {
            "data": [
                {
                    "title": "B",
                    "paragraphs": [
                        {"context": "Ann.", "qas": [{**WHO, "answers": [{"text": "Ann"}]}]}
                    ],
                }
            ]
        },
        ["Ann"],
        BOTH[1:],
    ),
    "SQuAD on the Hub": (
        {**WHO, "title": "B", "context": "Ann.", "answers": {"text": ["Ann"], "answer_start": [0]}},
        ["Ann"],
        BOTH[1:],
    ),
    "a year from pandas": ("question,answer\nWho?,1815.0\n", ["1815"], []),
    "one answer twice": ({**WHO, "answer": "Ann", "answers": ["Bo", "Ann"]}, ["Bo", "Ann"], []),
    "unspaced sentences": ({**WHO, "context": [["A", ["One.", "Two."]]]}, [], BOTH[:1]),
    "footnote marks": ({**WHO, "passage": "[1] Ann. [2]"}, [], [Passage("", "[1] Ann. [2]")]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, layout):
    content, answers, passages = LAYOUTS[layout]
    text = content if isinstance(content, str) else json.dumps(content)
    (question,) = read(tmp_path, text).questions
    assert (question.question, question.answers, question.passages) == ("Who?", answers, passages)


def test_popqa_gives_a_subject(tmp_path):
    row = {"question": "What is Ann Lee's job?", "s_wiki_title": "Ann Lee (singer)"}
    assert read(tmp_path, json.dumps(row)).questions[0].subject == "Ann Lee"


def test_a_folder_saved_by_datasets(tmp_path, clean):
    rows = datasets.Dataset.from_list(ROWS)
    rows.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=rows.select([0]), test=rows).save_to_disk(tmp_path / "two")
    one, two = read_sources([str(tmp_path / "one"), f"{tmp_path}/two:test"])
    assert one.questions == two.questions == clean and (one.name, two.name) == ("one", "two-test")
    for given in ("two", "two:dev"):
        with pytest.raises(UserError, match="has the splits train, test"):
            read_sources([f"{tmp_path}/{given}"])


HUB = {  # the columns that the Hub's copies have
    "google-research-datasets/nq_open": ("nq_open", {**WHO, "answer": ["Ann"]}),
    "mandarjoshi/trivia_qa": (
        "rc.nocontext",
        {**WHO, "question_id": "t", "answer": {"aliases": ["Ann"], "value": "Ann"}},
    ),
    "hotpotqa/hotpot_qa": (
        "distractor",
        {
            **WHO,
            "answer": "Ann",
            "supporting_facts": {"title": ["B", "A", "B"], "sent_id": [0, 0, 1]},
            "context": {"title": ["A", "B"], "sentences": [["One.", " Two."], ["Ann."]]},
        },
    ),
}


def test_hub_data_sets_from_local_copies(tmp_path, monkeypatch):
    """`datasets` takes a folder of a repository's name for that repository."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / uuid.uuid4().hex)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    for repository, (config, row) in HUB.items():
        (tmp_path / repository).mkdir(parents=True)
        datasets.Dataset.from_list([row]).to_parquet(f"{repository}/rows.parquet")
        splits = [{"split": "validation", "path": "rows.parquet"}]
        card = json.dumps({"configs": [{"config_name": config, "data_files": splits}]})
        (tmp_path / repository / "README.md").write_text(f"---\n{card}\n---\n")

    by_id = "hotpotqa/hotpot_qa:distractor:validation"
    loaded = read_sources(["nq", "triviaqa", "hotpotqa", by_id])
    assert [(s.name, s.questions[0].answers) for s in loaded] == [
        (name, ["Ann"])
        for name in ("nq", "triviaqa", "hotpotqa", "hotpot_qa-distractor-validation")
    ]
    (question,) = loaded[2].questions
    assert (question.passages, question.supporting, question.ranked) == (BOTH, ["B", "A"], False)
    with pytest.raises(UserError, match=r"Cannot load the data set .*fullwiki"):
        read_sources(["hotpotqa/hotpot_qa:fullwiki:validation"])


def test_a_data_set_at_a_url_is_fetched_once_and_without_aiohttp(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    facts = read_sources(["sample"])[1].facts
    with serving(partial(SimpleHTTPRequestHandler, directory=SAMPLE)) as host:
        monkeypatch.setitem(inputs.NAMED["knowns"], "data_files", f"{host}/gone.json")
        with pytest.raises(UserError, match="404"):
            read_sources(["knowns"])
        monkeypatch.setitem(inputs.NAMED["knowns"], "data_files", f"{host}/facts.json")
        assert read_sources(["knowns"])[0].facts == facts
    assert read_sources(["knowns"])[0].facts == facts


BAD = {
    "has no rows": " \n",
    "line 2: not valid JSON": LINES[:-9],
    "line 1: not valid JSON": json.dumps(ROWS)[:-1] + ",",
    "Cannot read": gzip.compress(LINES.encode())[:-20],
    "JSON starts in line 2": "```json\n" + LINES,
    "not a text file": b"\x00\x01\x02",
    "line 101 is not valid utf-8": LINES.encode() * 50 + LINES.encode("cp1252"),
    "--columns question=NAME": '{"query": "Why?"}',
    "goes to --corpus": '{"text": "So."}',
    "line 2: no `question`": "question,answers\n,Oslo\n",
    "line 2: more cells than": "question,answers\nWhy, then?,So\n",
    "two columns have one name": "question,answer,Answer\nWhy?,So,No\n",
    "line 2: `answers` looks like a broken list": "question,answers\nWhy?,[a or b]\n",
    "line 2: `passages` looks like a broken list": "question,ctxs\nWhy?,[{'text': 'cut of\n",
    "answers=ground_truth": '{"question": "Why?", "answer": "Mine", "ground_truth": "So"}',
    "sort the rows": "question,rank,passage\nWhy?,2,So.\nWhy?,1,No.\n",
    "one of several passage columns": "question,passage,passage_2\nWhy?,So.,No.\n",
    "orient='records'": FRAME.to_json(),
    "could be the passages": '{"question": "Why?", "ctxs": ["a"], "context": "b"}',
    "a passage needs a `text`": '{"question": "Why?", "ctxs": [{"body": "x"}]}',
    "must be text": '{"question": "Why?", "answers": [{"a": 1}]}',
    "row 2: an earlier, different row has the id": LINES.replace('{"q', '{"id": 1, "q'),
    "not in the prompt": '{"prompt": "A is in", "subject": "B", "attribute": "C"}',
    "a row is nested more than 20 deep": "[" * 100_000,
    "row 3 is nested more than 20 deep": LINES + '{"a": ' * 21 + "1" + "}" * 21,
    "line 3 is longer than 16,000,000": LINES + '{"question": "' + "a" * 17_000_000 + '"}',
    "line 2 is longer than 16,000,000": "question,answers\n" + "a" * 17_000_000,
}


@pytest.mark.parametrize("said", BAD)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(tmp_path, said):
    with pytest.raises(UserError, match=re.escape(said)) as error:
        read(tmp_path, BAD[said])
    assert "data.json" in error.value.message


def test_what_is_left_out_or_joined_is_counted(tmp_path, capsys):
    read(tmp_path, LINES + LINES.replace("Just so.", ""))
    said = capsys.readouterr().err
    assert "2 rows repeat a question" in said and "1 passages have no text" in said
    read(tmp_path, "question,gold,passage\nWhy?,So\n")
    said = capsys.readouterr().err
    assert "line 2: too few cells" in said and "--columns answers=NAME" in said


def numbered(tmp_path, count):
    rows = ({"question": f"Q{n}?", "answers": [n], "ctxs": ["word " * 200]} for n in range(count))
    return [str(write_rows(tmp_path / f"{count}.jsonl", rows))]


def test_a_limit_is_a_seeded_sample_that_a_larger_one_extends(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "POOL", 30)
    file = numbered(tmp_path, 200)
    (whole,), (few,), (more,) = (read_sources(file, limit=n) for n in (None, 5, 50))
    assert few.questions == whole.questions[:5] and more.questions == whole.questions[:50]
    assert few.pool == whole.pool and (few.read, len(few.pool)) == (200, 30)
    assert max(int(question.answers[0]) for question in few.questions) > 50
    assert read_sources(file, limit=5, seed=2)[0].questions != few.questions


def test_what_is_held_does_not_grow_with_the_file(tmp_path, monkeypatch):
    """benchmarks/reading.py measures the whole process on 1 GB."""
    monkeypatch.setattr(sources, "POOL", 50)
    peaks = []
    for file in (numbered(tmp_path, 1000), numbered(tmp_path, 10_000)):
        tracemalloc.start()
        read_sources(file, limit=10)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
