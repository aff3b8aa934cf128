"""Tables that are read and merged a few questions at a time give what whole tables give."""

import itertools
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from helpers import ROOT, info_of, quick_only, succeed
from knowstream.cases.case import Case
from knowstream.errors import UserError
from knowstream.files import chunk_files, storage
from knowstream.files.chunk_files import read_chunks
from knowstream.files.chunks import Chunks
from knowstream.model.measure import add_up
from knowstream.model.proof import Proof
from knowstream.results import stats
from knowstream.run import sums
from knowstream.run.checks import Checks
from knowstream.run.folder import Run
from knowstream.run.made_from import Code, Data, Hashes, MadeFrom
from knowstream.run.reads import Reads
from knowstream.run.record import CODE, Record
from knowstream.run.tables import Table

FIXTURES = ROOT / "tests/fixtures"


def make_chunks_tiny(monkeypatch, rows):
    monkeypatch.setattr(storage, "ROWS_PER_GROUP", rows)
    monkeypatch.setattr(chunk_files, "ROWS_PER_CHUNK", rows)
    monkeypatch.setattr(stats, "CELLS_AT_ONCE", 50)


@pytest.fixture
def empty_run(tmp_path):
    shutil.copy(FIXTURES / "format-1/run.json", tmp_path)
    return Run(tmp_path)


OPTIONS = {
    "attention_flow": "--by right",
    "saliency": "",
    "knockout": "",
    "causal_tracing": "--samples 2 --limit 1 --kind fact --roles last_subject,last",
    "logit_lens": "",
    "report": "",
}


@pytest.mark.parametrize("name", quick_only(["causal_tracing", "logit_lens"], OPTIONS))
def test_tiny_chunks_give_the_same_files_as_one(name, tmp_path, monkeypatch, no_figures):
    options = OPTIONS[name].split()
    shutil.copytree(FIXTURES / "format-2", folder := tmp_path / "run")
    info = info_of(folder) | {"model": str((FIXTURES / "model").resolve())}
    (folder / "run.json").write_text(json.dumps(info))

    def written():
        for file in folder.glob("*.csv") if name != "report" else ():
            file.unlink()
        succeed(name, *["--run"] * (name != "report"), folder, *options, "--redraw")
        return {f.name: f.read_text() for f in [*folder.glob("*.csv"), *folder.glob("*.html")]}

    whole = written()
    for file in folder.glob("*.parquet"):
        rows, about = storage.read_parquet(file)
        make_chunks_tiny(monkeypatch, len(rows) // 5 + 1)
        storage.write_parquet(file, rows, about)
    make_chunks_tiny(monkeypatch, 1)
    assert len([*Run(folder).chunks("attention_flow")]) > 1
    assert written() == whole and len(whole) > 2


def ragged_rows():
    """Conditions, and so cells, that only some of the questions have."""
    draws = np.random.RandomState(0)
    rows = pd.DataFrame(
        {"id": f"{n:02}", "dataset": "ab"[n % 2], "group": "questions", "condition": condition}
        | {"layer": layer, "value": draws.randn()}
        for n in range(30)
        for condition in ("gold", "hard", "fake")[: 2 + (n > 12)]
        for layer in range(3)
    )
    return rows[draws.rand(len(rows)) > 0.2].reset_index(drop=True)


@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_chunk_holds_whole_questions_even_if_the_file_is_not_sorted(
    is_sorted, empty_run, monkeypatch
):
    make_chunks_tiny(monkeypatch, 20)
    rows = ragged_rows() if is_sorted else ragged_rows().sort_values("layer")
    storage.write_parquet(empty_run.path / "mine.parquet", rows)
    chunks = empty_run.chunks("mine")
    assert [name for chunk in chunks for name in sorted(set(chunk.id))] == sorted(set(rows.id))
    assert not is_sorted or max(map(len, chunks)) < 30
    for summary in (
        lambda rows: stats.summarise(rows, ["layer"]),
        lambda rows: stats.differences(rows, ["layer"], "condition", "gold"),
    ):
        pd.testing.assert_frame_equal(summary(chunks), summary(rows))


def test_a_small_table_is_read_once_until_its_file_changes():
    reads, version = [], [0]

    def read():
        reads.append(1)
        yield pd.DataFrame({"value": [version[0]]})

    chunks = Chunks(read).kept_if_small(lambda: version[0])
    for _ in range(3):
        for rows in chunks:
            assert rows.value[0] == 0
            rows.loc[0, "value"] = 9
    version[0] = 1
    assert chunks.collect().value[0] == 1 and len(reads) == 2
    several = Chunks(lambda: [*read(), *read()]).kept_if_small(int)
    assert len(several.collect()) == len(several.collect()) == 2


def test_resamples_in_blocks_are_those_of_one_draw():
    plain = np.random.RandomState(1).multinomial(300, np.full(300, 1 / 300), 250) / 300
    assert (stats.resampling(300, 250, 1) == plain).all()


def my_table(run):
    data = [Data({}, {"edge": None}, [], Hashes([]), False)]
    checks = Checks(Proof(), "mine", "", False)
    made_from = MadeFrom(run, Code([], ["it's mine"], {}), data, Reads(), checks)
    return Table(run, "mine", made_from)


def test_merging_keeps_the_newest_rows_of_each_case_and_cell(empty_run, monkeypatch):
    make_chunks_tiny(monkeypatch, 8)
    draws, newest = np.random.RandomState(0), {}
    for turn in range(3):
        table = my_table(empty_run)
        for part in range(6):
            for n, edge in zip(draws.permutation(20)[:5], "ababa", strict=True):
                row = {"id": f"q{n:02}", "condition": "gold", "variant": "", "edge": edge}
                # Whole numbers become fractions, text is missing from some parts, a column is new.
                row |= {"value": turn + part / 8 if turn else part, "note": "x" if part else None}
                row |= {"later": n} if turn == 2 else {}
                newest.pop((n, edge), None)
                newest[n, edge] = [row | {"layer": layer} for layer in (2, 0, 1)]
                table.add(newest[n, edge])
            table.flush()
        table.save()
    stored = empty_run.table("mine")
    expected = pd.DataFrame(row for rows in newest.values() for row in rows)[[*stored]]
    assert not table.parts.folder.exists()
    expected = expected.sort_values("id", kind="stable", ignore_index=True)
    pd.testing.assert_frame_equal(stored, expected)
    table = my_table(empty_run)
    for n, edge in itertools.product(range(21), "ab"):
        assert table.has((f"q{n:02}", "gold", ""), {"edge": edge}) == ((n, edge) in newest)


def merged(run, *parts):
    """Merge each list of rows as a part of its own. They are all of gold cases."""
    table = my_table(run)
    for rows in parts:
        table.add([{"condition": "gold", "variant": "", "edge": None} | row for row in rows])
        table.flush()
    table.save()
    return pq.read_table(table.file, partitioning=None)


def test_merging_keeps_every_columns_name_and_type(empty_run):
    names = ["Topic", 'a "b"; c', "part", "line", "c1", "filename", "a.b", "主题"]
    first = {"id": "b", **dict(zip(names, names, strict=True))}
    first |= {"count": 2**60 + 1, "mixed": 1, "flag": True, "nothing": None, "late": None}
    first |= {"tokens": [], "never": [], "date": "2020-01-01", "pair": {"a": 1, "b": "x"}}
    second = {"id": "a", "topic": 7, "count": 1, "mixed": 0.5, "late": "x", "tokens": [3, 4]}
    merged(empty_run, [first])
    stored = merged(empty_run, [second])
    expected = [dict.fromkeys(first | second) | row for row in (second, first)]
    assert stored.select([*expected[0]]).to_pylist() == expected
    kinds = {"count": pa.int64(), "topic": pa.int64(), "mixed": pa.float64(), "flag": pa.bool_()}
    kinds |= {"nothing": pa.float64(), "tokens": pa.list_(pa.int64())}
    assert {name: stored[name].type for name in kinds} == kinds
    record = Record.stated_in(storage.read_about(empty_run.path / "mine.parquet"))
    assert [source.name for source in record.of_kind(CODE)] == ["""[[], ["it's mine"]]"""]


def test_a_folders_name_is_no_pattern(tmp_path):
    runs = [tmp_path / name for name in ("r1x", "r[1]*", 'it\'s "r"?', "layer=3")]
    for value, folder in enumerate(runs):
        folder.mkdir()
        shutil.copy(FIXTURES / "format-1/run.json", folder)
        merged(Run(folder), [{"id": "a", "layer": value}])
        stored = merged(Run(folder), [{"id": "b", "layer": value}])
        assert stored["layer"].to_pylist() == [value, value]


@pytest.mark.parametrize("error", [UserError("It is damaged."), KeyboardInterrupt(), OSError()])
def test_a_failure_while_merging_is_passed_on_and_loses_nothing(error, empty_run, monkeypatch):
    def failing(*arguments):
        yield from read_chunks(*arguments)
        raise error

    before = merged(empty_run, [{"id": "a"}])
    table = my_table(empty_run)
    table.add([{"id": "b", "condition": "gold", "variant": "", "edge": None}])
    with monkeypatch.context() as patch, pytest.raises(type(error)) as raised:
        patch.setattr("knowstream.run.folder.read_chunks", failing)
        table.save()
    assert raised.value is error and pq.read_table(table.file) == before
    assert merged(empty_run)["id"].to_pylist() == ["a", "b"]


@pytest.mark.slow
def test_rows_that_do_not_fit_in_memory_are_sorted_on_disk(tmp_path, monkeypatch):
    monkeypatch.setitem(chunk_files.DUCKDB_SETTINGS, "memory_limit", "100MB")
    ids = np.random.RandomState(0).permutation(1_000_000).reshape(20, -1)
    parts = (pd.DataFrame({"id": "q", "n": some, "text": "x" * 100}) for some in ids)
    schema = pa.schema({"id": pa.string(), "n": pa.int64(), "text": pa.string()})
    tables = chunk_files.newest_rows([], parts, schema, ["id", "n"], [], tmp_path / "spill")
    first = next(tables)
    assert any((tmp_path / "spill").iterdir())
    stored = np.concatenate([table["n"] for table in itertools.chain([first], tables)])
    assert (stored == np.arange(ids.size)).all() and not (tmp_path / "spill").exists()


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_sums_are_saved_seldom_and_no_finished_job_is_lost(is_interrupted, empty_run, monkeypatch):
    """On a made-up clock, on which a job takes three seconds and a save takes two."""
    cases, clock, saves = [Case(str(n), "d", "gold", "Q?") for n in range(100)], [0], []

    def jobs(task, items):
        for case in items:
            clock[0] += 3
            yield [case.key], [{"tally": "a", "fired": torch.ones(2, 3), "tokens": 1, "bad": []}]
        if is_interrupted:
            raise KeyboardInterrupt

    def slowly(counts, about, file):
        clock[0] += 2
        saves.append(len(about["cases"]))
        return add(counts, about, file)

    options, runner = SimpleNamespace(overwrite=False), SimpleNamespace(map=jobs)
    engine = SimpleNamespace(run=empty_run, options=options, runner=runner, ran=dict)
    added = sums.Sums(
        engine, SimpleNamespace(), "fired", {"a": cases}, my_table(empty_run).made_from
    )
    add, added.parts.add = added.parts.add, slowly
    monkeypatch.setattr(sums, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    try:
        added.add(SimpleNamespace(reduce=add_up), cases)
    except KeyboardInterrupt:
        assert is_interrupted
    ((counts, _),), left = added.usable()
    assert set(counts.fired_a) == {100} and left == []
    assert saves[0] == 1 and len(saves) < 10 and max(np.diff(saves)) < 15
