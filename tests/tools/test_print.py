"""`knowstream print`: figures of a given width, and tables with aligned digits."""

import json
import re
import shutil
from xml.etree import ElementTree

import pandas as pd
import pytest

from helpers import ROOT, refused, succeed
from knowstream.results import charts
from knowstream.tools.printing.figure import Layout
from knowstream.tools.printing.labels import Labels
from knowstream.version import __version__


@pytest.fixture(scope="module")
def measured(built, tmp_path_factory):
    run = shutil.copytree(built, tmp_path_factory.mktemp("print") / "run")
    succeed("knockout", "--run", run, "--kind", "fact")
    return run


def texts_of(svg):
    nodes = ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")
    return {" ".join(node.itertext()): node.get("font-size") for node in nodes}


@pytest.mark.parametrize(("width", "points"), [("3.25in", 234), ("16 cm", 453), ("219pt", 218)])
def test_a_figure_has_the_width_that_is_asked_for_and_its_caption(
    measured, tmp_path, width, points
):
    figure = measured / "figures/knockout_windows_facts.png"
    succeed("print", figure, "--width", width, "--out", tmp_path)
    pdf = (tmp_path / "knockout_windows_facts.pdf").read_bytes()
    assert re.search(rb"/MediaBox\s*\[0 0 ([\d.]+)", pdf)[1] == str(points).encode()
    tex = (tmp_path / "knockout_windows_facts.tex").read_text()
    assert r"\caption{Cutting attention in the 9 layers" in tex and r"a fall of 100\%)." in tex
    assert "n = 4 facts" in tex and ("{figure*}" in tex) == (points > 288)


def test_a_figures_text_is_plain_and_keeps_its_size(measured):
    stored = json.loads((measured / "figures/knockout_windows_facts.vl.json").read_text())
    layout = Layout(stored, 234, 7, Labels({"gold": "true passage"}))
    texts = texts_of(layout.svg())
    assert set(texts.values()) == {"7px"}
    assert {"closed book", "true passage", "key → last token, control"} <= set(texts)
    assert not any(re.search("[_>]|Cutting", text) for text in texts)
    layout.keep(("subject>last",))
    assert [text for text in texts_of(layout.svg()) if "→" in text] == ["subject → last token"]


def summary(tmp_path, **columns):
    rows = {"group": "questions", "dataset": "nq", "n": 30, "datasets": 1} | columns
    rows = pd.DataFrame(rows).eval("low = mean - 1\nhigh = mean + 1")
    rows.to_csv(tmp_path / "mine.csv", index=False)
    return tmp_path / "mine.csv"


def test_a_tables_numbers_are_the_files_and_align(tmp_path):
    names = {"condition": ["gold", "closed_book"] * 2, "span": ["R&D_50%"] * 2 + ["key"] * 2}
    succeed("print", summary(tmp_path, mean=[-12.34, 3, 0.5, 0.25], **names), "--out", tmp_path)
    tex = (tmp_path / "mine_table.tex").read_text()
    assert r"span & gold & closed book & n \\" in tex and "dataset: nq" in tex
    assert r"R\&D 50\% & ${-}12.3\phantom{00}$ & $3.0\phantom{00}$ & $30$" in tex
    assert r"key & $\phantom{{-}0}0.500$ & $0.250$ & $30$" in tex
    assert "$[{-}13.3, {-}11.3]$" in tex and r"95\% bootstrap intervals" in tex


def test_a_table_shows_no_more_than_is_known(tmp_path):
    columns = {"condition": ["gold", "fake"], "mean": [0.001, 5], "rounding": 0.01, "n": 12}
    succeed("print", summary(tmp_path, **columns), "--out", tmp_path)
    tex = (tmp_path / "mine_table.tex").read_text()
    assert "below 0.01 & $5.00$" in tex and "scriptsize" not in tex and "needs n = 20" in tex


def test_where_and_across_choose_a_tables_rows_and_columns(measured, tmp_path):
    file = measured / "knockout_windows.csv"
    chosen = "--where", "edge=subject>last", "--where", "layer=0", "--where", "layer=3"
    succeed("print", file, *chosen, "--across", "layer", "--out", tmp_path)
    tex = (tmp_path / "knockout_windows_table.tex").read_text()
    assert r"condition & 0 & 3 & n \\" in tex and r"edge: subject $\rightarrow$ last token" in tex
    rows = pd.read_csv(file).query("edge == 'subject>last' and condition == 'gold' and layer == 3")
    printed = re.search(r"gold & .*? & (.*?) &", tex)[1]
    number = float(re.sub(r"\\phantom\{(\{-\})?[0.]*\}|[${}]", "", printed))
    assert number == pytest.approx(rows["mean"].item(), rel=0.01)


def test_columns_lists_some_of_a_files_columns(tmp_path):
    file = tmp_path / "claims.csv"
    file.write_text(f"claim,words,verdict,n\nW1,{'long ' * 50},holds,108\n")
    assert "--columns" in succeed("print", file, "--out", tmp_path)
    assert "Warning" not in succeed("print", file, "--columns", "verdict, claim", "--out", tmp_path)
    assert r"holds & W1 \\" in (tmp_path / "claims_table.tex").read_text()


@pytest.mark.parametrize(("layers", "n", "fits"), [(24, 30, True), (30, 30, False), (30, 9, True)])
def test_intervals_make_a_table_too_long_for_a_page_sooner(tmp_path, layers, n, fits):
    file = summary(tmp_path, condition="gold", layer=range(layers), mean=1.0, n=n)
    assert ("may not fit" not in succeed("print", file, "--out", tmp_path)) == fits


def test_labels_that_will_not_work_are_named(tmp_path):
    file = summary(tmp_path, condition=["gold", "fake"], mean=[1, 2])
    own = "--label", "gold=\u03b1", "--label", "glod=typo"
    said = succeed("print", file, *own, "--out", tmp_path)
    assert "needs XeLaTeX" in said and said.count("no label reads") == 1 and "'glod'" in said


def test_bad_requests_write_nothing(measured, tmp_path):
    figure, table = (
        measured / "figures/knockout_windows_facts.png",
        measured / "knockout_windows.csv",
    )
    for words, arguments in {
        "with its unit": [figure, "--width", "3.25"],
        "larger --width": [figure, "--width", "1cm"],
        "no such file": [figure, measured / "none.png"],
        "key → last token; ": [figure, "--panel", "kq"],
        "Choose from": [table, "--where", "condition=true"],
        "Give --columns some of": [table, "--columns", "edge,egde"],
        "no column": [table, "--across", "stage"],
    }.items():
        assert words in refused("print", *arguments, "--out", tmp_path / "paper")
    assert "another folder" in refused("print", figure, "--out", figure.parent)
    assert not (tmp_path / "paper").exists()


def test_a_file_that_is_out_of_date_is_refused(measured, tmp_path):
    run = shutil.copytree(measured, tmp_path / "run")
    pd.read_parquet(run / "knockout.parquet")[:9].to_parquet(run / "knockout.parquet")
    for name in ("figures/knockout_windows_facts.png", "knockout_windows.csv"):
        assert "out of date" in refused("print", run / name, "--out", tmp_path / "paper")


def test_a_caption_promises_intervals_only_if_the_chart_has_them():
    rows = pd.DataFrame({"layer": [0], "condition": "gold", "mean": 1, "low": 0, "high": 2})
    maps = [charts.heatmap(rows, "layer", "condition", "", 1, flag) for flag in (False, True)]
    drawn = [charts.grid({"": one}, 1) for one in maps]
    drawn.append(charts.curves({"": rows}, "", 2, columns=1))
    assert [*map(charts.shows_intervals, drawn)] == [False, True, True]


def test_the_citation_has_this_version():
    assert f"\nversion: {__version__}\n" in (ROOT / "CITATION.cff").read_text()
