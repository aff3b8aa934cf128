"""Getting records out of files: encodings, wrappers, quotes, workbooks, typed values and limits."""

import datetime as dt
import gzip
import io
import json
import re
import tracemalloc
import zipfile

import click
import datasets
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import knowstream as ks
from knowstream.cases.prompts import read_template
from knowstream.cli.notebook import as_file
from knowstream.data import json_stream, opening
from knowstream.data.corpus import Corpus
from knowstream.data.decoding import declaring
from knowstream.data.files import Cells, read_records, read_text
from knowstream.data.inputs import Input
from knowstream.data.rows import Columns
from knowstream.errors import UserError

WHO = {"question": "Who?", "answer": "Ann"}
WHY = {"question": "Why?", "answer": "So"}
RUSSIAN = "question,answer\nКто написал роман?,Толстой\n"  # noqa: RUF001


@pytest.fixture
def save(tmp_path):
    def write(content, name="data"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.fixture
def read(save):
    def rows(content, word="question"):
        return [fields for _, fields in read_records(save(content), {word})]

    return rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text", ["é", "café”", "“x”", "naïve", "5 °C", "€5", "Straße\n", "\x1b[0m ñ"]
)
def test_short_files_are_read_and_only_a_code_page_is_named(save, capsys, text, encoding):
    assert read_text(save(text.encode(encoding))) == text
    assert ("Windows-1252" in capsys.readouterr().err) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("before", [opening.CHUNK - 1, 3 * opening.CHUNK])
def test_the_first_accent_may_stand_anywhere(save, encoding, before):
    text = "a" * before + "é" + "€" * 5000
    assert read_text(save(text.encode(encoding))) == text


def test_a_charset_inside_a_passage_is_only_text(save):
    text = 'é <meta charset="windows-1252">'
    assert read_text(save(text)) == text


def test_a_wrong_guess_is_shown_and_the_option_mends_it(read, capsys):
    read(RUSSIAN.encode("cp1251"))
    assert re.search("Windows-1252: 'Êòî.*--encoding cp1251", capsys.readouterr().err)
    with declaring("cp1251"):
        assert read(RUSSIAN.encode("cp1251"))[0]["answer"] == "Толстой"
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("encoding", ["shift_jis", "gb18030", "iso2022_jp", "utf-16-le"])
def test_the_option_leaves_unicode_files_alone(read, encoding):
    with declaring(encoding):
        for saved_as in (encoding, "utf-8", "utf-16"):
            assert read("question\n東京\n".encode(saved_as)) == [{"question": "東京"}]


def test_a_damaged_line_is_named(read):
    with pytest.raises(UserError, match="line 3 is not valid utf-8"):
        read("question\ncafé\n".encode() + b"caf\xe9\n")


def test_the_option_reaches_what_a_command_reads(save, tmp_path):
    @ks.script("show", "Prints the template.")
    def main(step):
        click.echo(read_template(step.options.template))

    template = save("Текст: {passage}\n{question}".encode("cp1251"))
    start = ["--run", str(tmp_path / "run"), "--template", str(template), "--encoding"]
    assert "Текст" in CliRunner().invoke(main, [*start, "Windows-1251"]).stdout
    for name in ("russian", "base64"):
        assert f"'{name}' is no encoding" in CliRunner().invoke(main, [*start, name]).stderr
    assert "Текст" not in read_text(template)  # the option ends with its command


@pytest.mark.parametrize(("name", "header"), [("a.csv", "text\n"), ("a.txt", "")])
def test_an_index_is_not_reused_under_another_encoding(save, tmp_path, name, header):
    def corpus(file, encoding):
        with declaring(encoding):
            opened = Corpus(file, Columns(), tmp_path / "index")
            return opened[0].text, opened.fingerprint

    file = save(f"{header}Толстой\n".encode("cp1251"), name)
    texts = [corpus(file, encoding)[0] for encoding in (None, "cp1251", "koi8-r")]
    assert texts == ["Òîëñòîé", "Толстой", "рНКЯРНИ"]
    assert corpus(file, None) == corpus(file, "cp1252")
    file = save(f"{header}Толстой\n", name)
    assert corpus(file, None) == corpus(file, "cp1251")


WRAPPED = {
    "any key": {"questions": [WHO, WHY]},
    "among other values": {"info": {"n": 2}, "tags": [{"a": 1}], "rows": [WHO, WHY], "b": [1]},
    "TriviaQA": {"Data": [WHO, WHY], "Domain": "Web", "Version": 1.0},
    "a key that is a field's name": {"question": [WHO, WHY]},
}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("layout", WRAPPED)
def test_rows_under_a_wrapper(read, layout, indent):
    assert read(json.dumps(WRAPPED[layout], indent=indent)) == [WHO, WHY]


def test_wrapped_rows_with_nested_fields_and_joined_files(read):
    rows = [{"case": {"question": "Who?"}}]
    assert read(json.dumps({"rows": rows}), "case.question") == rows
    assert read(json.dumps({"data": [WHO]}) + json.dumps({"data": [WHY]})) == [WHO, WHY]


@pytest.mark.parametrize(
    "rows",
    [
        [{"ctxs": [{"text": "So.", "question": "Which?"}], "Question": "Why?"}],
        [{"data": [{"text": "So."}], "question": "Why?"}],
        [{"q": "Why?", "ctxs": [{"text": "So."}]}],
        [{"title": "A", "paragraphs": [{"context": "Ann.", "qas": [WHO]}]}],
        [{"qas": [WHO]}, {"qas": [WHY]}],
    ],
)
def test_a_row_that_has_a_list_is_no_wrapper(read, rows):
    assert read("\n".join(map(json.dumps, rows))) == rows


def test_faults_in_a_wrapper_name_the_place(read):
    with pytest.raises(UserError, match="both `train` and `test`"):
        read(json.dumps({"train": [WHO], "test": [WHY]}))
    with pytest.raises(UserError, match=r"line 3 \(row 2\): not valid JSON"):
        read('{"rows": [\n{"question": "Who?"},\n{"question": Why}]}')


def test_a_wrapper_is_streamed(save):
    file = save(json.dumps({"rows": [{"question": "word " * 1000}] * 4000}))  # 20 MB
    tracemalloc.start()
    count = sum(1 for _ in read_records(file, {"question"}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 4000 and peak < 4_000_000


@pytest.mark.parametrize("indent", [None, 2])
def test_rows_that_straddle_what_is_read_at_a_time(read, monkeypatch, indent):
    monkeypatch.setattr(json_stream, "CHUNK", 1031)
    rows = [{"question": 'é"\\' * (n * 7), "b": [None, True, -1.5e-8] * n} for n in range(150)]
    assert read(json.dumps(rows, indent=indent)) == rows
    assert read(json.dumps({"before": rows[-1], "rows": rows}, indent=indent)) == rows


@pytest.mark.parametrize(
    "texts",
    [
        ['"Heroes" is a song by Bowie.'],
        ['"Heroes is a song', "second passage", 'He is 6 ft 2"'],
        ['"never closed', "second passage"],
        ['"one', '"two', "three"],
    ],
)
def test_stray_quotes_in_a_tsv_are_text(save, capsys, texts):
    file = save("id\ttext\ttitle\n" + "".join(f"1\t{text}\tA\n" for text in texts))
    rows = [(place, row["text"]) for place, row in read_records(file, {"text"})]
    assert rows == [(f"line {line}", text) for line, text in enumerate(texts, 2)]
    assert capsys.readouterr().err.count("line 2: a quote opens no quoted cell") == 1


@pytest.mark.parametrize(
    "table",
    ['id,text,title\n1,"Heroes,A\n2,second,B\n3,6 ft 2",C\n', 'id\ttext\tx\n1\t"A\n2\t6"\tC\n'],
)
def test_rows_that_a_quote_may_have_merged_are_named(read, capsys, table):
    read(table, "text")
    assert "line 2: a quoted cell runs over lines that look like rows" in capsys.readouterr().err


@pytest.mark.parametrize("delimiter", ",;\t")
def test_real_quoting_reads_with_no_warning(read, capsys, delimiter):
    texts = ["one\ntwo, three", '"Heroes" is\r\n\r\na song', "a\tb; c", '6 ft 2"']
    rows = [{"id": "1", "title": "A", "text": text} for text in texts]
    assert read(pd.DataFrame(rows).to_csv(index=False, sep=delimiter), "text") == rows
    assert capsys.readouterr().err == ""


def workbook(number_format=None, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        if number_format:
            sheet["B2"].number_format = number_format
    book.save(file := io.BytesIO())
    return file.getvalue()


FALL = dt.datetime(1989, 11, 9)
SHOWN = [
    (1905, "General", "1905"),
    (0.1 + 0.2, "General", "0.3"),
    (0.00001, "General", "0.00001"),
    ("3.0", "General", "3.0"),
    ("a_x000D_\nb", "General", "a\r\nb"),
    (True, "General", "TRUE"),
    (3, "0.0", "3.0"),
    (2.675, "0.00", "2.68"),
    (1.5, "0.###", "1.5"),
    (0.25, "0%", "25%"),
    (501, "00000", "00501"),
    (-1234.5, "#,##0.00", "-1,234.50"),
    (1200, '_("$"* #,##0_);_("$"* \\(#,##0\\)', "$1,200"),
    (5, "0.00\\ [$€-407]", "5.00 €"),
    (70, '0 "kg"', "70 kg"),
    (12345, "0.00E+00", "12345"),
    (1500, "#,##0,", "1500"),
    (FALL, "mm-dd-yy", "1989-11-09"),
    (FALL, "YYYY-MM-DD HH:MM:SS", "1989-11-09"),
    (FALL.replace(hour=18), "m/d/yy h:mm", "1989-11-09 18:00:00"),
    (FALL, "[$-409]mmmm\\ d\\,\\ yyyy;@", "November 9, 1989"),
    (FALL, "yyyy", "1989"),
    (dt.time(9, 30), "h:mm", "9:30"),
    (dt.time(21, 30), "h:mm AM/PM", "9:30 PM"),
    (dt.time(9, 30), "hh:mm", "09:30"),
    (dt.time(0, 3, 43), "mm:ss", "03:43"),
    (dt.timedelta(hours=30), "[h]:mm:ss", "30:00:00"),
]


@pytest.mark.parametrize(("value", "number_format", "shown"), SHOWN)
def test_a_cell_reads_as_it_is_shown(read, value, number_format, shown):
    rows = read(workbook(number_format, one=[["question", "answer"], ["What?", value]]))
    assert rows == [{"question": "What?", "answer": shown}]


def test_a_workbook_with_notes_titles_and_gaps(save, capsys):
    table = [["Question"], [], ["question", "answer"], ["Who?", "Ann"], [], ["Why?"]]
    file = save(workbook(notes=[["Read me"]], dev=table, test=table), "quiz.xlsx")
    records = [*read_records(file, {"question"})]
    assert records == [("row 4", WHO), ("row 6", {"question": "Why?", "answer": ""})]
    assert isinstance(records[0][1], Cells) and Input(file).name == "quiz"
    assert "only the sheet 'dev' is read" in capsys.readouterr().err


def test_a_bad_workbook_is_refused(read):
    with pytest.raises(UserError, match=r"No sheet .* `question`"):
        read(workbook(one=[["q", "a"]]))
    with pytest.raises(UserError, match=r"as an \.xlsx workbook"):
        read(workbook(one=[["question"]])[:-100])


TYPED = {
    "day": (pa.array([FALL], pa.timestamp("ns")), "1989-11-09"),
    "time": (pa.array([FALL.replace(hour=18)]), "1989-11-09 18:00:00"),
    "date": (pa.array([FALL.date()]), "1989-11-09"),
    "float32": (pa.array([4.9], pa.float32()), "4.9"),
    "float64": (pa.array([0.123456789012]), "0.123456789012"),
    "gap": (pa.array([None], pa.float32()), "None"),
    "nested": (
        pa.array([{"a": [0.1]}], pa.struct([("a", pa.list_(pa.float32()))])),
        "{'a': [0.1]}",
    ),
}


def test_typed_values_read_as_a_person_writes_them(tmp_path):
    table = pa.table({name: column for name, (column, _) in TYPED.items()})
    pq.write_table(table, tmp_path / "a.parquet")
    datasets.Dataset(table).save_to_disk(tmp_path / "saved")
    for name in ("a.parquet", "saved"):
        ((_, row),) = Input(tmp_path / name).records(set())
        assert [*map(str, row.values())] == [text for _, text in TYPED.values()]


def test_a_notebooks_dates_and_floats(tmp_path):
    frame = pd.DataFrame({"day": [FALL, None], "mass": np.float32([4.9, np.nan])})
    file = as_file(frame, tmp_path / "a.jsonl")
    rows = [row for _, row in read_records(file, set())]
    assert rows == [{"day": "1989-11-09", "mass": 4.9}, {"day": None, "mass": None}]
    assert "00:00" not in read_text(as_file([{"day": FALL}], file))


def test_a_gzip_past_the_limit_is_refused_before_its_first_row(save):
    row, megabyte = gzip.compress(json.dumps(WHO).encode()), gzip.compress(b"\n" * 10**6)
    assert next(read_records(save(row + megabyte * 31), {"question"}))[1] == WHO
    with pytest.raises(UserError, match=r"more than 100 times its size.*gunzip"):
        next(read_records(save(row + megabyte * 10_000), {"question"}))


def test_a_large_gzip_that_expands_little_is_read(read, monkeypatch):
    monkeypatch.setattr(opening, "ALWAYS_UNPACKED", 10)
    assert read(gzip.compress(json.dumps(WHO).encode())) == [WHO]


def test_a_workbook_past_the_limit_is_refused(read):
    file = io.BytesIO(workbook(one=[["question"], ["Who?"]]))
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/padding.xml", b" " * 33_000_000)
    with pytest.raises(UserError, match=r"more than 100 times its size.*as CSV"):
        read(file.getvalue())
