"""A fact's context on its subject, or from the user's file, a corpus or a writer."""

import json

import pytest

import tiny
from helpers import cases_of, info_of, refused, succeed, write_rows
from knowstream.build.fact_contexts import FactContexts
from knowstream.build.writer import compose, first_sentence
from knowstream.cases.case import Unbuildable
from knowstream.cases.documents import SAMPLE
from knowstream.cases.records import Fact
from knowstream.cases.text import contains, mentions
from reference import Plain

FACTS = [
    {"subject": subject, "prompt": f"{subject} stands in", "attribute": city, "relation": "city"}
    for subject, city in (("The Eiffel Tower", "Paris"), ("The Colosseum", "Rome"), ("Zog", "Oslo"))
]


def build(model, tmp_path, file, *options):
    start = ("--run", tmp_path / "run", "--model", model, "--max-new-tokens", 2)
    output = succeed("build-passages", *start, "--dataset", file, *options)
    return {(c["subject"], c["condition"]): c for c in cases_of(tmp_path / "run").values()}, output


def assert_three_conditions(cases, subject, model):
    gold, fake, random = (cases[subject, name] for name in ("gold", "fake", "random"))
    (attribute,), tokenizer = gold["answers"], Plain(model).tokenizer
    assert gold["target"] == attribute != fake["target"] and "key" in gold["spans"]
    assert fake["passage"] == gold["passage"].replace(attribute, fake["target"])
    assert not contains(random["passage"], [subject, attribute])
    lengths = [len(tokenizer(case["passage"])["input_ids"]) for case in (gold, random)]
    assert 0 <= lengths[0] - lengths[1] <= 5


@pytest.mark.parametrize(("segments", "place"), [(1, 0), (3, 0), (5, 2), (60, 59)])
def test_a_context_stays_on_its_subject(segments, place):
    facts = tiny.sample_facts()
    built = FactContexts(facts, 1, segments, place, lambda text: len(text.split()), on_subject=True)
    for fact in facts:
        gold, fake, random = (built.build(fact, c, "") for c in ("gold", "fake", "random"))
        sentences = gold.passage.split(". ")
        assert all(fact.subject in sentence for sentence in sentences)
        stating = [contains(sentence, [fact.attribute]) for sentence in sentences]
        assert stating == [index == place for index in range(segments)]
        assert len({*sentences}) >= min(segments, 40)
        assert fake.passage == gold.passage.replace(f" {fact.attribute}.", f" {fake.planted}.")
        assert not contains(random.passage, [fact.subject, fact.attribute])
        assert any(random.passage.count(other.subject) == segments for other in facts)
        assert abs(len(random.passage.split()) - len(gold.passage.split())) <= max(segments, 2)


def test_fillers_never_give_the_attribute_away():
    facts = [
        Fact("1", "Toyota {Camry} is made by", "Toyota {Camry}", "Toyota", "a", "{} is made by"),
        Fact("2", "Zog is built by", "Zog", "students", "a", "{} is built by"),
    ]
    built = FactContexts(facts, 1, 30, 0, len, on_subject=True)
    for fact in facts:
        fillers = built.build(fact, "gold", "").passage.partition(". ")[2]
        assert fillers.count(".") == 29 and not contains(fillers, [fact.attribute])


def test_a_stored_run_keeps_its_kind_of_context(model, tmp_path):
    def passages(folder, limit, *options):
        cases, _ = build(
            model, tmp_path / folder, SAMPLE / "facts.json", "--limit", limit, *options
        )
        return {subject: c["passage"] for (subject, name), c in cases.items() if name == "gold"}

    others = passages("named", 2, "--contexts", "template")
    assert passages("named", 2, "--contexts", "other-subjects") == others
    assert [text.count(subject) for subject, text in others.items()] == [1, 1]
    assert [text.count(subject) for subject, text in passages("new", 2).items()] == [5, 5]
    with pytest.MonkeyPatch.context() as patch:  # as an earlier release built it
        patch.setattr("knowstream.run.engine.Engine.default_contexts", "other-subjects")
        passages("old", 1)
    info = info_of(tmp_path / "old/run")
    del info["default_contexts"]
    info["format"] = 3
    (tmp_path / "old/run/run.json").write_text(json.dumps(info))
    assert passages("old", 2) == others


def test_from_the_users_file(model, tmp_path):
    contexts = [
        ["It is tall.", "It is in Paris."],
        "It is old, round and found in Rome.",
        "It is far.",
    ]
    rows = [{**fact, "context": text} for fact, text in zip(FACTS, contexts, strict=True)]
    cases, _ = build(model, tmp_path, write_rows(tmp_path / "f.jsonl", rows))
    assert cases["The Eiffel Tower", "gold"]["passage"] == "It is tall. It is in Paris."
    assert_three_conditions(cases, "The Eiffel Tower", model)
    assert [name for subject, name in cases if subject == "Zog"] == ["closed_book", "retrieved"]


def test_retrieved(model, tmp_path):
    options = ("--contexts", "retrieve", "--corpus", SAMPLE / "passages.jsonl")
    cases, output = build(model, tmp_path, write_rows(tmp_path / "f.jsonl", FACTS), *options)
    assert cases["The Colosseum", "gold"]["passage"].startswith("Colosseum: ")
    assert_three_conditions(cases, "The Colosseum", model)
    assert "no passage ties the attribute to the subject" in output


@pytest.mark.slow
def test_generated(model, tmp_path):
    options = ("--contexts", "generate", "--writer", "HuggingFaceTB/SmolLM2-135M-Instruct")
    options += ("--segments", 3, "--attribute-segment", 2, "--limit", 2)
    cases, _ = build(model, tmp_path, SAMPLE / "facts.json", *options)
    written = [case for (_, name), case in cases.items() if name == "gold"]
    assert written
    for case in written:
        ((start, _),) = mentions(case["passage"], case["answers"])
        assert case["passage"][:start].count(". ") >= 2
        assert_three_conditions(cases, case["subject"], model)


def test_a_writer_that_fails_the_checks_gives_a_counted_skip(model, tmp_path):
    file = write_rows(tmp_path / "f.jsonl", FACTS[:1])
    cases, output = build(model, tmp_path, file, "--contexts", "generate", "--writer", model)
    assert len(cases) == 1 and "the writer did not name the subject" in output


@pytest.mark.parametrize(
    ("reply", "sentence"),
    [
        ('"It was built by Dr. J. Smith in 1889." It is', "It was built by Dr. J. Smith in 1889."),
        ("Here is the sentence that you asked for:", ""),
        ("It is tall and was built in the year", ""),
        ("Of course!", ""),
    ],
)
def test_only_a_whole_sentence_is_a_segment(reply, sentence):
    assert first_sentence(reply) == sentence


def test_a_context_is_checked_for_count_length_and_one_mention():
    fact = Fact("1", "Zog is in", "Zog", "Oslo", "city", "{} is in")
    stating, plain = "You find Zog up in Oslo.", ["It is a tall one.", "It is an old one."]
    others = ["It is loved in Oslo.", "It is " + "very " * 12 + "big.", *plain, plain[0]]
    twice = "Zog of Oslo is in Oslo."
    assert compose(fact, [twice, stating], others, 3, 1) == f"{plain[0]} {stating} {plain[1]}"
    for said, segments, reason in (
        ([twice], 3, "once"),
        ([stating], 4, "length"),
        ([stating], 5, "few"),
    ):
        with pytest.raises(Unbuildable, match=reason):
            compose(fact, said, others, segments, 1)


def test_facts_without_a_relation_swap_attributes_only_within_a_wording(model, tmp_path):
    rows = [
        {**fact, "relation": None, "context": f"It is {fact['attribute']}."} for fact in FACTS[:2]
    ]
    rows.append(
        {"subject": "Bo", "prompt": "Bo plays", "attribute": "golf", "context": "It is golf."}
    )
    cases, _ = build(model, tmp_path, write_rows(tmp_path / "f.jsonl", rows))
    fakes = {subject: case["planted"] for (subject, name), case in cases.items() if name == "fake"}
    assert fakes == {"The Eiffel Tower": "Rome", "The Colosseum": "Paris"}


def test_english_fillers_are_refused_for_german_facts(model, tmp_path):
    wordings = {
        "fluss": ["Durch die Stadt {} fließt die", "Der wichtigste Fluss von {} ist die"],
        "land": ["Die Stadt {} liegt in", "Wer nach {} will, der reist nach"],
    }
    facts = [("Berlin", "Spree"), ("Wien", "Donau"), ("Bern", "Europa"), ("Oslo", "Norwegen")]
    templates = [(name, template) for name, some in wordings.items() for template in some]
    rows = [
        {"subject": subject, "attribute": attribute, "prompt": template, "relation": relation}
        for (subject, attribute), (relation, template) in zip(facts, templates, strict=True)
    ]
    file = write_rows(tmp_path / "fakten.jsonl", rows)
    error = refused(
        "build-passages", "--run", tmp_path / "run", "--model", model, "--dataset", file
    )
    assert "`de`" in error and "--contexts other-subjects" in error
    cases, _ = build(model, tmp_path, file, "--contexts", "other-subjects", "--segments", 2)
    assert "Der wichtigste Fluss von Berlin ist die Spree." in cases["Berlin", "gold"]["passage"]
