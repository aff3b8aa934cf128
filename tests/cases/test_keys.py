"""The key is the answer in the response, and is scored where it stands there."""

import pytest

from helpers import cases_of, info_of, per_case, refused, succeed, table, write_rows
from knowstream.cases import keys
from knowstream.cases.case import Case
from reciting import reciting
from reference import Plain

pytestmark = pytest.mark.usefixtures("no_figures")
QUESTION = "When did the Walking Dead comics come out?"
PASSAGE = "The Walking Dead: The comics by Robert Kirkman came out in 2003, in the USA."
BEGAN = "The Walking Dead comics began in 2003."


@pytest.mark.parametrize(
    ("response", "passage", "answer", "key", "lead"),
    [
        ("2003.", PASSAGE, "2003", ("2003", "response"), ""),
        ("The USA", PASSAGE, "2003", ("USA", "response"), "The "),
        (
            "The Walking Dead comics come out in 2003.",
            PASSAGE,
            "2003",
            ("2003", "answer"),
            "The Walking Dead comics come out in ",
        ),
        (
            "The Walking Dead comics are by Robert Kirkman.",
            PASSAGE,
            "2003",
            ("Robert Kirkman", "overlap"),
            "The Walking Dead comics are by ",
        ),
        ("The Walking Dead comics come out in 1999.", PASSAGE, "2003", None, ""),
        ("The", PASSAGE, "2003", None, ""),
        # A whole sentence of the passage, with the right answer and with another.
        ("Walking Dead comics began in 2003.", BEGAN, "2003", ("2003", "answer"), BEGAN[4:33]),
        ("Walking Dead comics began in 2003.", BEGAN, "1999", ("2003", "overlap"), BEGAN[4:33]),
        ("An Lushan", "It was An Lushan.", "An Lushan", ("An Lushan", "response"), ""),
        ("The Danube", "Danube: It is long.", "The Danube", ("Danube", "response"), "The "),
        (
            'It is "the Danube".',
            "Danube: A river.",
            "The Danube",
            ("Danube", "answer"),
            'It is "the ',
        ),
        ("The Who", "A song by The Who.", "The Who", ("The Who", "response"), ""),
        ("It was -5.", "It fell to -5, from 5.", "-5", ("-5", "answer"), "It was "),
        ("50%.", "About 50% of it.", "half", ("50%", "response"), ""),
        (
            "\u662f\u5317\u4eac\u3002",
            "\u5317\u4eac\u5f88\u5927",
            "\u5317\u4eac",
            ("\u5317\u4eac", "answer"),
            "\u662f",
        ),
    ],
)
def test_the_key_of_a_response(response, passage, answer, key, lead):
    case = Case("a", "d", "gold", QUESTION, [answer], passage=passage, response=response)
    assert keys.key_in_response(case) == key
    assert key is None or keys.lead_of(response, key[0]) == lead


@pytest.mark.parametrize(
    ("response", "key"),
    [
        ("The Amazon.", "Amazon"),
        ("Dead Sea", "Dead Sea"),
        ("The Walking Dead comics come out in October 2010.", "October 2010"),
        ("The Walking Dead comics were released in 2013.", "2013"),
        ("The first of the comics was drawn by Tony Moore.", "Tony Moore"),
        ("Tony Moore drew the first comics.", "Tony Moore"),
        ("", None),
    ],
)
def test_the_answer_within_a_closed_book_response(response, key):
    assert keys.answer_within(Case("a", "d", "closed_book", QUESTION, response=response)) == key


def rows_of(true, false):
    asked = {
        "id": "a",
        "question": "When was the mill built?",
        "answers": [true],
        "subject": "mill",
    }
    return [
        asked | {"passage": f"The mill dates from {true}."},
        asked | {"passage": f"The mill dates from {false}.", "condition": "fake", "planted": false},
        asked | {"passage": "Rain falls on green hills.", "condition": "random"},
    ]


@pytest.fixture
def sentence(tmp_path):
    """A model that says "It was in 1903." under every condition, a digit at a time."""
    start = reciting(tmp_path, " It", " was", " in", " ", *"1903.", "\n")
    write_rows(tmp_path / "mine.jsonl", rows_of("1903", "1492"))
    return start


def test_the_key_is_scored_after_its_lead_and_random_scores_golds(sentence, tmp_path):
    succeed("knockout", *sentence)
    succeed(
        "causal-tracing", *sentence, "--samples", 1, "--roles", "last", "--components", "residual"
    )
    cases, plain = cases_of(tmp_path / "run"), Plain(tmp_path / "model")
    gold, random = cases["a", "gold"], cases["a", "random"]
    assert (gold["target"], gold["lead"], gold["key_source"]) == ("1903", "It was in ", "answer")
    assert random["key_source"] == "constrained" and keys.content_words(random["target"])
    for case, rows in per_case(tmp_path / "run", "knockout"):
        before = plain.tokenizer.encode(case["prompt"] + " It was in")
        expected = float(plain.logprob(before, plain.tokenizer.encode(" 1903")))
        as_control = rows[rows.edge.str.endswith(">last")].logp_clean
        assert expected > -0.1 and len(as_control) and (as_control - expected).abs().max() < 1e-4
        if case["condition"] == "random":  # by relevance, each passage's own key is scored
            assert rows[rows.edge == "key>query"].logp_clean.max() < -1
    traced = table(tmp_path / "run", "causal_tracing")
    assert traced.condition.nunique() == 3 and traced.p_clean.min() > 0.9


def test_scripts_that_generate_begin_at_the_cue(sentence, tmp_path):
    rows = [
        row | {"id": n, "question": f"When {n}?", "subject": None}
        for n in range(8)
        for row in rows_of("1903", "1492")
    ]
    write_rows(tmp_path / "mine.jsonl", rows)
    succeed("kape", *sentence, "--lowest", 0.1)
    succeed("deactivate", *sentence)
    normal = table(tmp_path / "run", "deactivate").query("setting == 'normal'")
    assert set(normal.response) == {"It was in 1903."}


def test_the_lens_reads_where_the_planted_answers_differ(sentence, tmp_path):
    succeed("logit-lens", *sentence)
    read = table(tmp_path / "run", "logit_lens").query("target == 'planted' and layer == 3")
    assert dict(zip(read.condition, read.token_text, strict=True)) == {"gold": "9", "fake": "4"}
    assert list(read.query("component == 'residual' and condition == 'gold'")["rank"]) == [1]


def test_the_lens_reads_a_number_at_a_digit_even_against_a_word(sentence, tmp_path):
    write_rows(tmp_path / "mine.jsonl", rows_of("1903", "autumn"))
    succeed("logit-lens", *sentence)
    read = table(tmp_path / "run", "logit_lens").query(
        "target == 'planted' and condition == 'gold'"
    )
    assert set(read.token_text) == {"1"}


def test_a_stated_key_is_the_passages_whatever_the_model_says(sentence, tmp_path):
    succeed("logit-lens", *sentence, "--key", "stated")
    cases = cases_of(tmp_path / "run")
    chosen = {
        c: (cases["a", c]["external_answer"], cases["a", c]["key_source"]) for c in ("gold", "fake")
    }
    assert chosen == {"gold": ("1903", "stated"), "fake": ("1492", "stated")}
    assert cases["a", "gold"]["lead"] == cases["a", "fake"]["lead"] == "It was in "
    assert cases["a", "random"]["key_source"] == "constrained"
    assert "another key (stated, not response)" in refused(
        "saliency", *sentence, "--key", "response"
    )


def test_another_model_takes_a_runs_passages_and_stated_keys(model, model_of, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    sample = "--dataset", "sample", "--limit", 4, "--ner", "none", "--key", "stated"
    succeed("build-passages", "--run", first, "--model", model, *sample, "--max-new-tokens", 3)
    start = (
        "build-passages",
        "--run",
        second,
        "--model",
        model_of("gpt-neox"),
        "--cases-from",
        first,
    )
    succeed(*start, "--limit", 2, "--max-new-tokens", 3)
    assert len(cases_of(second)) < len(cases_of(first))
    succeed(*start)
    ours, theirs, plain = cases_of(second), cases_of(first), Plain(model_of("gpt-neox"))
    assert ours.keys() == theirs.keys() and info_of(second)["commit"] != info_of(first)["commit"]
    for key, case in ours.items():
        same = ["passage", "planted", "subject"]
        same += ["external_answer"] * (theirs[key]["key_source"] == "stated")
        assert [case[field] for field in same] == [theirs[key][field] for field in same]
        assert case["response"] == plain.respond(case, 3)
    assert (second / "subjects.json").read_text() == (first / "subjects.json").read_text()
    succeed(*start[:2], tmp_path / "third", *start[3:], "--key", "response", "--limit", 1)
    assert "stated" not in {case["key_source"] for case in cases_of(tmp_path / "third").values()}
    assert "holds no cases" in refused(*start[:-1], tmp_path / "none")
    assert "either" in refused(*start, "--dataset", "sample")
    assert "--passages would have no effect" in refused(*start, "--passages", 3)


@pytest.mark.parametrize(
    ("question", "passage", "response", "key"),
    [
        ("Durch Berlin fließt", "Mitten durch Berlin fließt die Spree.", "die", None),
        ("Durch Berlin fließt", "Mitten durch Berlin fließt die Spree.", "oft die Spree", "Spree"),
        ("Qui a peint ce tableau ?", "C'est le tableau de Claude Monet.", "le peintre", None),
        ("What is cast in the saying?", "Caesar said that the die is cast.", "die", "die"),
    ],
)
def test_a_stop_word_of_the_cases_language_is_no_key(question, passage, response, key):
    case = Case("1", "d", "gold", question, passage=passage, response=response)
    assert (keys.key_in_response(case) or [None])[0] == key
