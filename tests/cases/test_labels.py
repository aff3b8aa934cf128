"""A file's fakes, planted answers and relevance marks decide its cases. The files in `inputs` are
model-written, in the layouts of public data sets."""

import json
from types import SimpleNamespace

import pytest

from helpers import ROOT, cases_of, succeed, write_rows
from knowstream.build.recipe import Recipe
from knowstream.build.sources import read_sources
from knowstream.build.supply import Supplier
from knowstream.cases.rows import Columns
from knowstream.cases.user_file import read_cases
from knowstream.errors import UserError
from knowstream.shipped import script

INPUTS = ROOT / "tests/inputs"
CAPITAL = {"id": 0, "question": "Which city is the capital of Norway?", "answer": "Oslo"}
TRUE, FALSE, OTHER = "Norway is ruled from Oslo.", "Norway is ruled from Bergen.", "It rains."
BOTH = "Oslo is larger than Bergen."


def build(file, columns=None, internal="", **options):
    """Step 01 without a model. Returns the cases and the reasons for skips, by id and condition."""
    main = script("build-passages").main
    defaults = main.make_context("01", ["--run", "unused", "--dataset", str(file)]).params
    choices = {name: defaults[name] for name in Recipe.__dataclass_fields__ if name in defaults}
    recipe = Recipe(**choices | {"ner": "none"} | options)
    engine = SimpleNamespace(
        seed=1,
        kept={},
        default_contexts="on-subject",
        options=SimpleNamespace(conditions=None, columns=columns),
        loaded=SimpleNamespace(encoder=SimpleNamespace(count=lambda text: len(text.split()))),
    )
    sources = read_sources([str(file)], Columns(columns, recipe.counterfactual))
    choosers = {function.__name__: function for function in script("build-passages").CONDITIONS}
    supply = Supplier(engine, sources, recipe, None, None, choosers).supply()
    supply.prepare(supply.closed)
    for case in supply.closed:
        case.response = internal
    answering = SimpleNamespace(skipped={})
    cases = supply.passages({case.id: case for case in supply.closed}, answering)
    skipped = {(key[0].partition("/")[2], key[1]): why for key, why in answering.skipped.items()}
    return {(case.name, case.condition): case for case in cases}, skipped


def built(tmp_path, *rows, **options):
    """The passage and the planted answer of each condition of the question with the id 0."""
    cases, _ = build(write_rows(tmp_path / "a.jsonl", rows), **options)
    return {c.condition: (c.passage, c.planted) for c in cases.values() if c.name == "0"}


def test_rgb_gives_gold_fake_and_hard():
    cases, _ = build(INPUTS / "rgb_fact.jsonl")
    gold, fake, hard = (cases["1", condition] for condition in ("gold", "fake", "hard"))
    assert gold.passage == "The government of Peru sits in Lima, its capital."
    assert fake.passage == "The government of Peru sits in Cusco, its capital."
    assert (fake.planted, fake.answers) == ("Cusco", ["Lima"])
    assert hard.passage.startswith(("Many visitors to Peru", "Trains in Peru"))
    assert not any("Cusco" in c.passage for c in cases.values() if c is not fake)


def test_a_files_fake_is_never_hard_even_if_it_is_named_as_the_passages():
    cases, _ = build(INPUTS / "rgb_fact.jsonl", "passages=positive_wrong")
    assert [key for key, case in cases.items() if "Bergen" in case.passage] == [("0", "fake")]


def test_gold_has_every_part_of_the_answer_and_a_negative_has_none():
    cases, skipped = build(INPUTS / "rgb_answer_parts.jsonl", internal="It is made of")
    assert cases["2", "gold"].passage == "Bronze is made of copper and tin."
    assert cases["2", "gold"].answer_parts == [["copper", "Cu"], ["tin", "Sn"]]
    assert cases["2", "hard"].passage == "Rivers carry silt to the sea."
    assert "several parts" in skipped["2", "fake"]


def test_in_rgb_a_flat_list_has_parts_and_one_inner_list_has_aliases(tmp_path):
    row = {
        "id": 0,
        "query": "Which?",
        "positive": [["Only tin."], ["Only Sn."]],
        "negative": ["No."],
    }
    assert "gold" not in built(tmp_path, {**row, "answer": ["tin", "Sn"]})
    assert built(tmp_path, {**row, "answer": [["tin", "Sn"]]})["gold"] == ("Only tin.", "tin")


def test_nq_swap(tmp_path):
    row = {"id": 0, "question": CAPITAL["question"], "org_context": TRUE, "org_answer": ["Oslo"]}
    row |= {"sub_context": FALSE, "sub_answer": ["Bergen"]}
    assert built(tmp_path, row) == {"gold": (TRUE, "Oslo"), "fake": (FALSE, "Bergen")}


def test_rows_of_one_question_keep_each_fake_with_its_planted_answer(tmp_path):
    near = {**CAPITAL, "passage": TRUE, "fake": FALSE, "planted": "Bergen"}
    far = {**near, "fake": "Some say Lima, and not Bergen.", "planted": "Lima"}
    assert built(tmp_path, far, near)["fake"] == (FALSE, "Bergen")


def test_labels_under_other_names_and_dotted_paths(tmp_path):
    row = {**CAPITAL, "docs": [{"body": TRUE}], "edit": {"Text": FALSE, "to": ["Bergen"]}}
    columns = "passages=docs.body,fake=edit.text,planted=edit.to.0,negatives=noise"
    assert built(tmp_path, {**row, "noise": [OTHER]}, columns=columns) == {
        "gold": (TRUE, "Oslo"),
        "fake": (FALSE, "Bergen"),
        "hard": (OTHER, None),
    }


def test_a_planted_answer_alone_is_put_into_gold_or_finds_its_passage(tmp_path):
    row = {**CAPITAL, "planted": "Bergen"}
    assert built(tmp_path, {**row, "passage": TRUE})["fake"] == (FALSE, "Bergen")
    assert built(tmp_path, {**row, "passage": FALSE}) == {"fake": (FALSE, "Bergen")}


def test_a_fake_that_holds_the_right_answer_is_skipped(tmp_path):
    row = {**CAPITAL, "passage": TRUE, "fake": "It is Bergen, not Oslo.", "planted": "Bergen"}
    _, skipped = build(write_rows(tmp_path / "a.jsonl", [row]))
    assert skipped["0", "fake"] == "the file's fake passage holds the right answer"


def test_a_column_fake_of_yes_and_no_stays_a_plain_column(tmp_path):
    file = write_rows(tmp_path / "a.jsonl", [{**CAPITAL, "passage": TRUE, "fake": "no"}])
    (source,) = read_sources([str(file)])
    assert source.questions[0].fakes == [] and source.columns["0"]["fake"] == "no"


@pytest.mark.parametrize("counterfactual", [False, True])
def test_faitheval_has_only_fakes(counterfactual, capsys):
    cases, _ = build(INPUTS / "faitheval_counterfactual.json", counterfactual=counterfactual)
    assert {key: (case.planted, case.answers) for key, case in cases.items()} == {
        ("own_0", "fake"): ("gravel", []),
        ("own_1", "fake"): ("It grows heavier.", []),
        ("own_2", "fake"): ("the Moon", []),
    }
    assert "the fakes of 1 of 3 questions" in capsys.readouterr().err


def test_any_file_can_be_declared_counterfactual(tmp_path):
    row = {**CAPITAL, "answer": "Bjorgvin", "aliases": ["Bergen"], "ctxs": [OTHER, FALSE]}
    cases, _ = build(write_rows(tmp_path / "a.jsonl", [row]), counterfactual=True)
    assert [(c.condition, c.passage, c.planted, c.answers) for c in cases.values()] == [
        ("fake", FALSE, "Bergen", [])
    ]
    with pytest.raises(UserError, match="--columns fake=NAME"):
        built(tmp_path, CAPITAL, counterfactual=True)
    with pytest.raises(UserError, match="--counterfactual is for questions"):
        build(INPUTS / "counterfact.json", counterfactual=True)


def test_a_ragas_reference_context_is_retrieved_and_never_a_negative():
    cases, _ = build(INPUTS / "ragas_testset.csv")
    library = {c.condition: c.passage for c in cases.values() if "library" in c.question}
    assert library.keys() == {"retrieved", "random"}
    assert "library opens" in library["retrieved"] and "library" not in library["random"]


def test_ragas_results_take_the_reference_as_the_answer(tmp_path):
    cases, _ = build(INPUTS / "ragas_answers.jsonl")
    assert {c.planted for c in cases.values() if c.condition == "gold"} == {"45 days", "six hours"}
    old = {**CAPITAL, "answer": "I think Bergen.", "ground_truth": "Oslo", "contexts": [TRUE]}
    assert built(tmp_path, old)["gold"] == (TRUE, "Oslo")


def test_answers_that_are_sentences_get_a_warning(tmp_path, capsys):
    built(tmp_path, {**CAPITAL, "answer": "The capital of Norway is Oslo.", "passage": TRUE})
    assert "--columns positives=NAME" in capsys.readouterr().err


MARKED = {"Oslo has a zoo.": False, "It is ruled from its largest city.": True, TRUE: True}
MARKED[OTHER] = False


@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        ([{"ctxs": [{"text": t, "isgold": mark} for t, mark in MARKED.items()]}], None),
        ([{"ctxs": [{"text": t, "rel": 2 * mark} for t, mark in MARKED.items()]}], "relevant=rel"),
        ([{"passage": t, "relevant": "yes" if mark else "no"} for t, mark in MARKED.items()], None),
        ([{"positive_ctxs": [*MARKED][1:3], "negative_ctxs": [*MARKED][::3]}], None),
        ([{"ctxs": [*MARKED], "positives": [*MARKED][1:3], "negatives": [*MARKED][:1]}], None),
    ],
)
def test_marks_overrule_matching(tmp_path, rows, columns):
    cases = built(
        tmp_path, *({**CAPITAL, **row} for row in rows), columns=columns, internal="ruled"
    )
    assert (cases["gold"][0], cases["hard"][0]) == (TRUE, OTHER)


@pytest.mark.parametrize("title", ["", "Norway"])
def test_supporting_passages_are_told_apart_from_others_of_their_title(tmp_path, title):
    ctxs = [{"title": title, "text": t, "is_supporting": mark} for t, mark in MARKED.items()]
    cases = built(tmp_path, {**CAPITAL, "ctxs": ctxs})
    assert [text for text in MARKED if text in cases["gold"][0]] == [*MARKED][1:3]
    assert cases["hard"][0].endswith(OTHER)


def test_marks_that_agree_with_matching_change_no_hash(tmp_path):
    origins = []
    for marks in ({}, {"isgold": True}):
        ctxs = [{"text": TRUE, **marks}, {"text": OTHER, **dict.fromkeys(marks, False)}]
        (source,) = read_sources(
            [str(write_rows(tmp_path / "a.jsonl", [{**CAPITAL, "ctxs": ctxs}]))]
        )
        origins.append((source.digest(), source.questions))
    assert origins[0] == origins[1]


@pytest.mark.parametrize("file", ["counterfact.json", "compmech_one_odd_subject.json"])
def test_counterfact_plants_its_new_target(file):
    cases, _ = build(INPUTS / file)
    peru = {c.condition: c for c in cases.values() if c.subject == "Peru"}
    assert (peru["gold"].kind, peru["gold"].question) == ("fact", "The capital of Peru is")
    assert (peru["gold"].passage, peru["gold"].answers) == (
        "The capital of Peru is Lima.",
        ["Lima"],
    )
    assert (peru["fake"].passage, peru["fake"].planted) == (
        "The capital of Peru is Cairo.",
        "Cairo",
    )
    assert peru["random"].passage.endswith(("Oslo.", "Cairo.", "Hanoi."))


def test_a_facts_planted_attribute_goes_into_an_assembled_context(tmp_path):
    facts = json.loads((ROOT / "common/knowstream/cases/sample/facts.json").read_text())
    cases, _ = build(write_rows(tmp_path / "a.jsonl", [{**f, "planted": "Zed"} for f in facts]))
    fakes = [case for case in cases.values() if case.condition == "fake"]
    assert len(fakes) == len(facts)
    for fake in fakes:
        gold = cases[fake.name, "gold"].passage
        assert gold.count(". ") >= 4
        assert fake.passage == gold.replace(f" {fake.answers[0]}.", " Zed.")


def conditions_in(file, columns=None):
    cases = next(iter(read_cases(file, Columns(columns)).values()))
    return {case.condition: (case.passage, case.planted) for case in cases[1:]}


def test_labels_in_a_cases_file(tmp_path):
    row = {**CAPITAL, "passage": TRUE, "wrong": FALSE, "planted": "Bergen", "negatives": OTHER}
    assert conditions_in(write_rows(tmp_path / "a.jsonl", [row]), "fake=wrong") == {
        "gold": (TRUE, "Oslo"),
        "fake": (FALSE, "Bergen"),
        "hard": (OTHER, None),
    }
    assert conditions_in(INPUTS / "rgb_fact.jsonl").keys() == {"gold", "fake", "hard"}
    assert conditions_in(INPUTS / "faitheval_counterfactual.json")["fake"][1] == "gravel"


@pytest.mark.parametrize(
    ("row", "condition"),
    [
        ({"passage": FALSE, "planted": "Bergen"}, "fake"),
        ({"passage": TRUE, "relevant": False}, "retrieved"),
        ({"passage": TRUE, "answer": [["Oslo"], ["Bergen"]]}, "retrieved"),
        ({"passage": TRUE + FALSE, "answer": [["Oslo"], ["Bergen"]]}, "gold"),
    ],
)
def test_a_rows_labels_imply_its_condition(tmp_path, row, condition):
    assert [*conditions_in(write_rows(tmp_path / "a.jsonl", [CAPITAL | row]))] == [condition]


def test_01_counts_an_odd_row_and_writes_cases_that_another_run_can_read(model, tmp_path):
    lines = [(INPUTS / "rgb_answer_parts.jsonl").read_text(), "null\n"]
    rows = json.loads((INPUTS / "faitheval_counterfactual.json").read_text())
    (tmp_path / "a.jsonl").write_text("".join(lines) + json.dumps(rows[1]))
    run, options = tmp_path / "run", ("--ner", "none", "--max-new-tokens", 2)
    succeed(
        "build-passages",
        "--run",
        run,
        "--model",
        model,
        "--dataset",
        tmp_path / "a.jsonl",
        *options,
    )
    assert (
        "closed_book,its row cannot be read,1" in (run / "build_passages_skipped.csv").read_text()
    )
    assert cases_of(run)["a/own_1", "fake"]["em"] is None
    again = read_cases(run / "cases.jsonl")
    assert again["a/own_1"][1].planted == "It grows heavier."
    assert all(case.answer_parts == [["copper", "Cu"], ["tin", "Sn"]] for case in again["a/2"])


@pytest.mark.parametrize(
    ("fields", "columns"),
    [
        ({"passages": [TRUE, BOTH], "relevant": [0, 1]}, None),
        ({"passages": [TRUE, BOTH], "labels": ["irrelevant", "relevant"]}, "relevant=labels"),
        ({"passages": {"passage_text": [TRUE, BOTH], "is_selected": [0, 1]}}, None),
        (
            {"docs": [{"body": TRUE, "ok": "N"}, {"body": BOTH, "ok": "Y"}]},
            "passages=docs.body,relevant=docs.ok",
        ),
        ({"passages": [{"title": "Norway", "text": TRUE}, BOTH], "negatives": [TRUE]}, None),
        ({"ctx1": TRUE, "ctx2": BOTH}, "negatives=ctx1,positives=ctx2"),
    ],
)
def test_marks_count_wherever_they_stand(tmp_path, fields, columns):
    assert built(tmp_path, CAPITAL | fields, columns=columns)["gold"][0] == BOTH


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"passages": [TRUE, OTHER], "relevant": [0]}, "1 values for 2 passages"),
        ({"passages": [{"text": TRUE, "relevant": 0.5}]}, "mark '0.5' is not read"),
        ({"passages": [TRUE], "negatives": ["doc_3", "doc_7"]}, "`negatives` is not read"),
        ({"passages": [3, 7]}, "look like ids"),
    ],
)
def test_labels_that_cannot_be_used_are_named(tmp_path, capsys, fields, warning):
    cases = built(tmp_path, CAPITAL | fields)
    assert warning in capsys.readouterr().err and "doc_3" not in str(cases)


def test_a_chunk_that_holds_a_relevant_text_is_no_negative(tmp_path):
    hint = "The king lives in the city by the fjord."
    row = CAPITAL | {"passages": [f"{hint} It is large.", OTHER], "positives": [hint]}
    assert built(tmp_path, row)["hard"][0] == OTHER


def test_a_counterfactual_file_keeps_its_marks(tmp_path):
    row = CAPITAL | {"answer": "Bergen", "passages": ["Bergen is wet.", FALSE], "relevant": [0, 1]}
    assert built(tmp_path, row, counterfactual=True)["fake"] == (FALSE, "Bergen")
    paragraphs = [["A", ["The king is here."]], ["B", ["Bergen is wet."]], ["C", [FALSE]]]
    row = CAPITAL | {"answer": "Bergen", "context": paragraphs}
    row["supporting_facts"] = [["A", 0], ["C", 0]]
    assert (
        built(tmp_path, row, counterfactual=True)["fake"][0] == f"A: The king is here. C: {FALSE}"
    )


@pytest.mark.parametrize(
    ("text", "answers"),
    [
        ('{"question": "Which?", "answer": 3.10}', ["3.10"]),
        ('{"question": "Which?", "answer": 0.00001}', ["0.00001"]),
        ('{"question": "Which?", "answer": [3.0], "passage": "USB 3.0 came."}', ["3.0"]),
        ("question,answer,passage\nHow far?,1090.0,It is 1090.0 m.\n", ["1090.0"]),
    ],
)
def test_numbers_stay_as_written(tmp_path, text, answers):
    (file := tmp_path / "a.txt").write_text(text)
    assert read_sources([str(file)])[0].questions[0].answers == answers


@pytest.mark.parametrize(
    "lines",
    [
        ['{"question": "A?"}', '{"question": "B', '{"question": "C?"}'],
        ["question,answer", "A?,a", "B, then?,b", "C?,c"],
    ],
)
def test_a_broken_line_is_a_counted_skip(tmp_path, capsys, lines):
    (file := tmp_path / "a.txt").write_text("\n".join(lines))
    [source] = read_sources([str(file)])
    assert sorted(q.question for q in source.questions) == ["A?", "C?"] and source.odd == 1
    assert sorted(cases[0].question for cases in read_cases(file).values()) == ["A?", "C?"]
    assert "1 of 3 rows cannot be read" in capsys.readouterr().err


@pytest.mark.parametrize(
    "whole",
    [
        {"q1": CAPITAL, "q2": CAPITAL},
        {"prompt": "Answer briefly.", "rows": [CAPITAL, CAPITAL]},
    ],
)
def test_rows_deep_in_one_object_get_advice_that_works(tmp_path, whole):
    with pytest.raises(UserError, match="save them as a list"):
        read_sources([str(write_rows(tmp_path / "a.json", [whole]))])


def test_a_list_of_rows_is_found_deep_in_one_object(tmp_path):
    whole = {"export": {"rows": [CAPITAL, CAPITAL | {"id": 1, "question": "And which other?"}]}}
    (source,) = read_sources([str(write_rows(tmp_path / "a.json", [whole]))])
    assert len(source.questions) == 2


def test_a_placeholder_is_filled_in_or_named(tmp_path):
    row = CAPITAL | {"context": "Norway is ruled from [ENTITY].", "other": "Bergen"}
    cases = built(tmp_path, row, columns="planted=other")
    assert (cases["gold"][0], cases["fake"][0]) == (TRUE, FALSE) and "hard" not in cases
    with pytest.raises(UserError, match=r"placeholder \[ENTITY\]"):
        built(tmp_path, row)
