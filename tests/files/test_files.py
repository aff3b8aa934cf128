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
from knowstream.build.corpus import Corpus
from knowstream.cases.inputs import Input
from knowstream.cases.prompts import read_template
from knowstream.cases.rows import Columns
from knowstream.errors import UserError
from knowstream.files import decoding, json_rows
from knowstream.files.decoding import declaring
from knowstream.files.delimited import Cells
from knowstream.files.formats import read_text, records_and_faults
from knowstream.tools.notebook import as_file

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
        return [fields for _, fields in records_and_faults(save(content), {word})]

    return rows


@pytest.fixture(params=["short", "long"])
def any_length(request, monkeypatch):
    """A JSON file that is longer than a row may be takes another way, through ijson."""
    if request.param == "long":
        monkeypatch.setattr(json_rows, "json_rows", streamed)


def streamed(path, text, words):
    return json_rows.LongFile(path, text).rows(words)


WESTERN = ["café", "café”", "“x”", "naïve", "5 °C", "€5", "São Paulo", "Søren", "£5"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [*WESTERN, "é", "Straße\n", "\x1b[0m ñ", "C++ +AGE- ~{abcd~}"])
def test_the_shortest_unicode_file_is_read_with_no_warning(save, capsys, text, encoding):
    assert read_text(save(text.encode(encoding))) == text
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("text", WESTERN)
def test_a_table_with_one_western_sign(read, text):
    table = f"question,answer\nWhat does the sign on the door say?,It says {text} in red.\n"
    assert read(table.encode("cp1252"))[0]["answer"] == f"It says {text} in red."


CODE_PAGES = [
    ("cp1250", "Gdzie leży Łódź?", "W środkowej Polsce"),
    ("iso8859-2", "Gdzie leży Łódź?", "W środkowej Polsce"),
    ("cp1253", "Ποιος έγραψε την Οδύσσεια;", "Όμηρος"),
    ("cp1251", "Кто написал роман?", "Толстой"),
    ("koi8-r", "Кто написал роман?", "Толстой"),
    ("cp1252", "Wo liegt die Straße?", "In München"),
]


@pytest.mark.parametrize("english_rows", [0, 10_000])
@pytest.mark.parametrize(("encoding", "question", "answer"), CODE_PAGES)
def test_a_code_page_is_recognised_and_named(
    read, capsys, encoding, question, answer, english_rows
):
    start = "question,answer\n" + "Who wrote the novel Emma?,Jane Austen\n" * english_rows
    rows = read((start + f"{question},{answer}\n" * 3).encode(encoding))
    assert rows[-1] == {"question": question, "answer": answer}
    assert re.search(f"read as {encoding}: .*{question[4:12]}", capsys.readouterr().err)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("before", [decoding.CHUNK - 1, 3 * decoding.CHUNK])
def test_the_first_accent_may_stand_anywhere(save, encoding, before):
    text = ("a" * before + " We met in the caf")[-before:] + "é" + ". Its crème is 5 €" * 5000
    assert read_text(save(text.encode(encoding))) == text


def test_a_charset_inside_a_passage_is_only_text(save):
    text = 'é <meta charset="windows-1252">'
    assert read_text(save(text)) == text


def test_the_option_overrules_the_guess_and_ends_the_warning(read, capsys):
    with declaring("cp1252"):
        assert read(RUSSIAN.encode("cp1251"))[0]["answer"] == "Òîëñòîé"
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("encoding", ["shift_jis", "gb18030", "iso2022_jp", "utf-16-le"])
def test_the_option_leaves_unicode_files_alone(read, encoding):
    with declaring(encoding):
        for saved_as in (encoding, "utf-8", "utf-16"):
            assert read("question\n東京\n".encode(saved_as)) == [{"question": "東京"}]


def test_a_damaged_line_is_named(read):
    with pytest.raises(UserError, match="line 1002 is not valid utf-8"):
        read(("question\n" + "café\n" * 1000).encode() + b"caf\xe9\n")


def test_early_damage_is_an_error_with_or_without_the_option(read):
    damaged = "question\ncafé\n".encode() + b"caf\xe9\n"
    for declared in (None, "utf-8"):
        with declaring(declared), pytest.raises(UserError, match="line 3 is not valid utf-8"):
            read(damaged)


def test_the_option_reaches_what_a_command_reads(save, tmp_path):
    @ks.script("show", "Prints the template.")
    def main(step):
        click.echo(read_template(step.options.template))

    template = save("Текст: {passage}\n{question}".encode("cp1251"))
    start = ["--run", str(tmp_path / "run"), "--template", str(template), "--encoding"]
    assert "Òåêñò" in CliRunner().invoke(main, [*start, "cp1252"]).stdout
    assert "Текст" in CliRunner().invoke(main, [*start, "Windows-1251"]).stdout
    for name in ("russian", "base64"):
        assert f"'{name}' is no encoding" in CliRunner().invoke(main, [*start, name]).stderr
    assert decoding.DECLARED.get() is None  # the option ends with its command


@pytest.mark.parametrize(("name", "header"), [("a.csv", "text\n"), ("a.txt", "")])
def test_an_index_is_not_reused_under_another_encoding(save, tmp_path, name, header):
    def corpus(file, encoding):
        with declaring(encoding):
            opened = Corpus(file, Columns(), tmp_path / "index")
            return opened[0].text, opened.fingerprint

    file = save(f"{header}Толстой написал\n".encode("cp1251"), name)
    texts = [corpus(file, encoding)[0] for encoding in ("cp1252", None, "koi8-r")]
    assert [text.split()[0] for text in texts] == ["Òîëñòîé", "Толстой", "рНКЯРНИ"]
    assert corpus(file, None) == corpus(file, "cp1251")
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
def test_rows_under_a_wrapper(read, any_length, layout, indent):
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


def test_rows_under_two_keys_are_refused(read, any_length):
    with pytest.raises(UserError, match="both `train` and `test`"):
        read(json.dumps({"train": [WHO], "test": [WHY]}))


def test_a_fault_in_a_wrapper_names_its_line(read):
    with pytest.raises(UserError, match="line 3: not valid JSON"):
        read('{"rows": [\n{"question": "Who?"},\n{"question": Why}]}')


ONE, TWO = json.dumps(WHO), json.dumps(WHY)
LOOSE = {
    "indented objects": json.dumps(WHO, indent=2) + "\n" + json.dumps(WHY, indent=2),
    "no line break": ONE + TWO,
    "a comma after each line": f"{ONE},\n{TWO},\n",
    "a comma after the last row": f"[\n{ONE},\n{TWO},\n]\n",
    "commas first": f'{{"rows": [{ONE}\n, {TWO}\n]}}',
    "a row on each line of a wrapper": f'{{"rows": [\n{ONE},\n{TWO}\n]}}',
    "two lists": f"[{ONE}]\n[{TWO}]\n",
    "two wrappers": f'{{"data": [{ONE}]}}\n{{"data": [{TWO}]}}\n',
}


@pytest.mark.parametrize("way", LOOSE)
def test_json_that_was_joined_or_edited(read, way):
    assert read(LOOSE[way]) == [WHO, WHY]


def test_numbers_print_as_written(read, any_length):
    (row,) = read('[{"question": 3.10, "id": 12345678901234567890123, "list": [0.50]}]')
    assert [*map(str, [row["question"], row["id"], *row["list"]])] == [
        "3.10",
        "12345678901234567890123",
        "0.50",
    ]


@pytest.mark.parametrize("text", ["[%s]", "%s\n" + ONE])
def test_pythons_nan_is_read(read, text):
    assert np.isnan(read(text % '{"question": NaN}')[0]["question"])


@pytest.mark.parametrize("at", [0, 1, 2])
def test_a_broken_line_costs_no_other_row(save, at):
    lines = [ONE, TWO, ONE]
    lines.insert(at, '{"question": "Wh')
    rows = [row for _, row in records_and_faults(save("\n".join(lines)), {"question"})]
    assert f"line {at + 1}: not valid JSON" in rows.pop(at).message
    assert rows == [WHO, WHY, WHO]


def test_a_long_file_is_streamed(save, monkeypatch):
    monkeypatch.setattr(json_rows, "LONGEST_ROW", 500_000)
    file = save(json.dumps({"rows": [{"question": "word " * 1000}] * 4000}))  # 20 MB
    tracemalloc.start()
    count = sum(1 for _ in records_and_faults(file, {"question"}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 4000 and peak < 4_000_000


@pytest.mark.parametrize("indent", [None, 2])
def test_the_stream_gives_what_json_gives(read, any_length, indent):
    rows = [
        {"question": 'é"\\😀' * (n * 7), "b": [None, True, [-1.5e-8]] * n} for n in range(0, 150, 5)
    ]
    assert read(json.dumps(rows, indent=indent)) == rows
    wrapped = {"before": [{"a": [1]}] * 150, "rows": rows, "after": [[]]}
    assert read(json.dumps(wrapped, indent=indent)) == rows


LONG_AND_BAD = {
    "a row is nested more than 20 deep": "[" * 300_000,
    "a row is longer than": json.dumps([WHO, {"question": "a" * 300_000}]),
    "has no list of rows.*--columns": json.dumps({"rows": [{"q": "a" * 1000}] * 200}),
    "premature EOF": json.dumps([{"question": "a" * 1000}] * 200)[:-1],
    "must be JSON Lines": json.dumps({"question": "a" * 1000}, indent=1) * 200,
    "2,000 digits": "[" + "1" * 100_001 + "]",
}


@pytest.mark.parametrize("said", LONG_AND_BAD)
def test_a_long_file_has_the_same_limits(read, monkeypatch, said):
    monkeypatch.setattr(json_rows, "LONGEST_ROW", 100_000)
    with pytest.raises(UserError, match=said):
        read(LONG_AND_BAD[said])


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
    rows = [(place, row["text"]) for place, row in records_and_faults(file, {"text"})]
    assert rows == [(f"line {line}", text) for line, text in enumerate(texts, 2)]
    assert capsys.readouterr().err.count("line 2: a quote opens no quoted cell") == 1


@pytest.mark.parametrize("text", ["Beyoncé", "Gdzie leży Łódź?"])
def test_one_damaged_byte_in_utf_8_is_an_error_at_its_line(read, text):
    with pytest.raises(UserError, match="line 3 is not valid utf-8"):
        read(f"question\n{text}\n".encode() + b"It\x92s\n")


SWALLOWING = {
    "a middle column": 'id,text,title\n1,"Heroes,A\n2,second,B\n3,6 ft 2",C\n4,last,D\n',
    "the last column": 'id,text\n1,"Heroes, a song\n2,second\n\n3,6 ft 2"\n4,last\n',
    "the next row": 'text;id\r\n"Heroes;1\r\n6 ft 2";2\r\n',
    "two columns": 'id,text,title\n1,a,"Heroes\n2,6 ft 2",B\n',
    "numbers": 'id,size,text\n1,100,"Heroes\n2,200,second\n3,300,6 ft 2"\n',
    "a year before a number": 'id,year,text\n1,A,"Heroes\n2,1969,100 men\n3,1970,200 of 12"\n',
    "never closed": 'id,text\n1,"Heroes\n2,second\n',
    "closed by a quoted cell": 'id,text\n1,"Heroes\n2,"one, two"\n',
}


@pytest.mark.parametrize("place", SWALLOWING)
def test_a_quote_that_would_swallow_rows_is_an_error_at_its_line(read, place):
    with pytest.raises(UserError, match=r"line 2: .*quote"):
        read(SWALLOWING[place], "text")


def test_swallowed_rows_are_refused_after_a_real_line_break_too(read):
    with pytest.raises(UserError, match="line 4: a quote swallows the rows up to line 6"):
        read('id,text\n1,"one\ntwo"\n2,"Heroes\n3,second\n4,6 ft 2"\n', "text")


@pytest.mark.parametrize(
    "texts",
    [
        ["Troy\nIt had 1,000 men."],
        ["Troy\nIn Ilium,a city, they fought."],
        ["Troy\nA city.", "Gas\nIt is 1,2-dichloroethane."],
    ],
)
def test_a_cell_with_line_breaks_and_commas_is_no_stray_quote(read, texts):
    rows = [{"id": "1", "text": text} for text in texts]
    assert read(pd.DataFrame(rows).to_csv(index=False), "text") == rows


@pytest.mark.parametrize(
    "table", ['text, id\n"Heroes, 1\n6 ft 2", 2\n', 'id\ttext\tx\n1\t"A\n2\t6"\tC\n']
)
def test_rows_that_a_quote_may_have_merged_are_named(read, capsys, table):
    read(table, "text")
    assert "line 2: a quoted cell runs over lines that look like rows" in capsys.readouterr().err


def test_no_row_is_taken_for_a_comment_or_a_title(save, capsys):
    file = save("id,text\r\n#1,a\n2\r\n3,'c'\n4,d,e\n5,f,g\n", "[a]*.csv")
    rows = [row for _, row in records_and_faults(file, {"text"})]
    assert rows[:3] == [{"id": "#1", "text": "a"}, {"id": "2"}, {"id": "3", "text": "'c'"}]
    assert [isinstance(row, UserError) for row in rows[3:]] == [True, True]
    assert "line 3: too few cells" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("table", "line"),
    [("q,a\nWho?,Ann\nquestion,answer\nWhy?,So\n", 3), ("My set\nWhy?\t['So']\n", 2)],
)
def test_lines_above_a_table_are_not_left_out_silently(read, capsys, table, line):
    assert [row["question"] for row in read(table)] == ["Why?"]
    assert f"line {line}: the table starts here" in capsys.readouterr().err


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
    records = [*records_and_faults(file, {"question"})]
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
    rows = [row for _, row in records_and_faults(file, set())]
    assert rows == [{"day": "1989-11-09", "mass": 4.9}, {"day": None, "mass": None}]
    assert "00:00" not in read_text(as_file([{"day": FALL}], file))


def test_a_gzip_past_the_limit_is_refused_before_its_first_row(save):
    row = gzip.compress(f"{ONE}\n{TWO}\n".encode())
    megabyte = gzip.compress(b"\n" * 10**6)
    assert next(records_and_faults(save(row + megabyte * 31), {"question"}))[1] == WHO
    with pytest.raises(UserError, match=r"more than 100 times its size.*gunzip"):
        next(records_and_faults(save(row + megabyte * 10_000), {"question"}))


def test_a_large_gzip_that_expands_little_is_read(read, monkeypatch):
    monkeypatch.setattr(decoding, "ALWAYS_UNPACKED", 10)
    assert read(gzip.compress(json.dumps(WHO).encode())) == [WHO]


def test_a_workbook_past_the_limit_is_refused(read):
    file = io.BytesIO(workbook(one=[["question"], ["Who?"]]))
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/padding.xml", b" " * 33_000_000)
    with pytest.raises(UserError, match=r"more than 100 times its size.*as CSV"):
        read(file.getvalue())
