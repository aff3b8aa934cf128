"""Script 09 marks a sentence that follows its source but says something else."""

import json

import pytest

from helpers import ROOT, succeed, table, write_rows
from knowstream.shipped import script

LOGS = ROOT / "tests/inputs/logs"
SOURCES = [
    "Ann fired Bob.",
    "The Silver plan costs $1,500 a year.",
    "The Gold plan costs $500 a year.",
    "Dogs aren't allowed on the upper deck.",
    "Take the tablets without food.",
    "The film stars Ida Berg, Tom Lund and Eva Holm.",
    "Ingrid Solberg designed the Halden bridge, which opened on 5 May 1987.",
    "The lease runs for six years, from 1990 to 1996.",
    "Revenue was 10 million in 2020 and 12 million in 2021.",
    "The Basic plan is no longer sold in Canada.",
    "Turn the valve off before cleaning.",
    "The Harlow tunnel dates from 1932.",
    "It carries four lanes.",
    "Tolls are low.",
    "Hull defeated Leeds.",
    "The official religion of Hyder Ali is Islam.",
    "The Lexus is developed by Toyota.",
    "The Tamm tunnel carries two lanes.",
]


@pytest.mark.parametrize(
    ("said", "changes"),
    [
        ("Bob fired Ann.", [("name", "Ann", "Bob")]),
        ("The Gold plan costs $900 a year.", [("number", "900", "500")]),
        ("Dogs are allowed on the upper deck.", [("negation", "allowed", "aren't allowed")]),
        ("Ann did not fire Bob.", [("negation", "not fire", "fired")]),
        ("Take the tablets with food.", [("negation", "food", "without food")]),
        ("Maria Chen designed the Halden bridge.", [("name", "Maria Chen", "Ingrid Solberg")]),
        ("Ingrid Solberg destroyed the Halden bridge.", [("word", "destroyed", "designed")]),
        ("The lease runs for seven years.", [("number", "seven", "six")]),
        (
            "The lease runs from 1996 to 1990.",
            [("number", "1996", "1990"), ("number", "1990", "1996")],
        ),
        ("Revenue was 10 million in 2021.", [("number", "10", "12"), ("number", "2021", "2020")]),
        ("The Basic plan is sold in Canada.", [("negation", "sold", "no longer sold")]),
        ("Turn the valve on before cleaning.", [("word", "on", "off")]),
        ("Ann was fired by Bob.", [("name", "Ann", "Bob")]),
        ("From 1923 dates the Harlow tunnel.", [("number", "1923", "1932")]),
        ("Bob was fired by Ann.", []),
        ("Leeds were defeated by Hull.", []),
        ("Hull were defeated by Leeds.", [("name", "Hull", "Leeds")]),
        ("Hyder Ali follows the religion of Islam.", []),
        ("The Lexus, developed by Toyota.", []),
        ("Revenue was 12 million in 2021.", []),
        ("The Harlow tunnel carries four lanes.", []),
        ("The film stars Tom Lund, Eva Holm and Ida Berg.", []),
        ("No, dogs are not allowed on the upper deck.", []),
        ("The film stars Eva Holm.", []),
        ("The lease runs for 6 years.", []),
        ("The Halden bridge was designed by Solberg, and opened on May 5, 1987.", []),
        ("The Silver plan costs $1500 a year, and the Gold plan costs $500 a year.", []),
        ("The ferry has 3 saunas.", []),
    ],
)
def test_changes(said, changes):
    sources = script("sources")
    found = sources.changes_in(sources.Sentence(said), [*map(sources.Sentence, SOURCES)])
    assert [(change["kind"], change["said"], change["source_says"]) for change in found] == changes


def test_each_changed_sentence_of_three_logs_is_marked_and_no_other(model, tmp_path, no_figures):
    files = [LOGS / f"{name}.jsonl" for name in ("langchain", "llamaindex", "openai", "citations")]
    files += [LOGS / "markdown.jsonl", LOGS / "wrapped_lines.jsonl"]
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    log = "--cases", write_rows(tmp_path / "log.jsonl", rows), "--max-new-tokens", 1
    succeed("sources", "--run", tmp_path, "--model", model, *log, "--only", "verdicts")
    support = table(tmp_path, "support")
    changed = support[support.changes.map(len) > 0]
    says = {
        (row.changes[-1]["said"], row.changes[-1]["source_says"]) for row in changed.itertuples()
    }
    numbers = {("1,500", "500"), ("80", "20"), ("2019", "2009"), ("60", "14")}
    assert says == {
        ("covered", "not covered"),
        ("taken", "not be taken"),
        ("adds", "drops"),
        *numbers,
    }
    assert set(changed.verdict) == {"neither"} and changed.unsupported.min() > 1
    assert all(row.changes[0]["said"] in row.unsupported_words for row in changed.itertuples())
    dose = changed[changed.text.str.contains("80 mg")].iloc[0]
    assert (dose.file, dose.page) == ("leaflet.pdf", "0") and dose.source_text.endswith("20 mg.")
    faithful = support[support.id.isin(["true", "md", "pdf"])]
    assert set(faithful.verdict) == {"passage"} and not any(map(len, faithful.unsupported_words))
    assert list(support[support.id.str.startswith("invented")].verdict) == ["neither"] * 2
