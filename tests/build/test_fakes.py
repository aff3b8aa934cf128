"""Fakes keep the type, read naturally, and leave no trace of the right answer."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from knowstream.build.answer_types import answer_type
from knowstream.build.entities import Entities
from knowstream.build.fakes import Fakes
from knowstream.build.names import substitute
from knowstream.cases.case import Context, Unbuildable
from knowstream.cases.passages import Passage
from knowstream.cases.records import Question
from knowstream.cases.text import contains
from knowstream.errors import UserError


@pytest.mark.parametrize(
    ("question", "answer", "kind"),
    [
        ("when did it end", "1945", "year"),
        ("how many people live there", "1945", "number"),
        ("which novel is it", "1984", "work"),
        ("when did it end", "8 May 1945", "date"),
        ("when did it end", "Friday, 16 February", "date"),
        ("what is the rate", "20%", "amount"),
        ("Which long river flows through Cairo?", "Nile", "place"),
        ("What is Ann Lee's occupation?", "singer", "occupation"),
        ("Which club play at Anfield?", "Liverpool", "organisation"),
        ("Which country is she from?", "Swiss", "nationality"),
        ("who sang it", "June Carter", None),
        ("who sang in which city", "June Carter", None),
        ("Which country's leader is he?", "Ann Lee", None),
        ("what do bees make", "honey", None),
    ],
)
def test_what_patterns_can_tell(question, answer, kind):
    assert answer_type(question, answer)[0] == kind


@pytest.mark.parametrize(
    ("question", "right", "wrong", "kind", "text", "expected"),
    [
        (
            "Who wrote Emma?",
            "Jane Austen",
            "Ann Lee",
            "person",
            'Jane Austen, or Jane "J" C. Austen. Austen\'s book. Jane met Jane Grey in Austenland.',
            "Ann Lee, or Ann Lee. Lee's book. Ann met Jane Grey in Austenland.",
        ),
        (
            "Who is Bill Clinton's wife?",
            "Hillary Clinton",
            "Ann Lee",
            "person",
            "Bill Clinton married Hillary Clinton.",
            "Bill Clinton married Ann Lee.",
        ),
        (
            "Which team won?",
            "the Boston Celtics",
            "Chicago Bulls",
            "organisation",
            "So the Boston Celtics won. The Celtics play in Boston.",
            "So the Chicago Bulls won. The Bulls play in Boston.",
        ),
        ("When?", "in 1982", "2001", "year", "It began in 1982.", "It began in 2001."),
    ],
)
def test_leftovers_go_too(question, right, wrong, kind, text, expected):
    assert substitute(text, Question("1", question, [right]), right, wrong, kind) == expected


@settings(derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from(["Jane", "Austen", "AUSTEN", "C.", "the", "wrote", "J", ","]), max_size=12
    )
)
def test_no_alias_and_no_surname_is_left(words):
    question = Question("1", "Who?", ["Jane Austen", "J Austen"])
    text = substitute(" ".join(words), question, "Jane Austen", "Ann Lee", "person")
    assert not contains(text, question.answers) and "Austen" not in text
    assert text.count("wrote") == words.count("wrote")


def asked(answer, text, question="What was it called?"):
    return Question(answer, question, [answer], passages=[Passage("", text)])


def fake(question, pool, entities=None, untyped=False):
    true = Context(question.passages[0].text, question.answers[0])
    return Fakes([question, *pool], 1, entities, untyped).build(question, true, "")


def test_a_fake_keeps_the_sort_the_article_and_the_unit():
    pool = [
        asked("Peru", "It is in Peru.", "Which country?"),
        asked("Netherlands", "It is in the Netherlands.", "Which country?"),
        asked("Nile", "It is on the Nile.", "Which river?"),
        asked("3 km", "It is 3 km."),
        asked("5%", "It is 5%."),
    ]
    for right, text, wrong in (("Chad", "In Chad.", "Peru"), ("UK", "In the UK.", "Netherlands")):
        assert fake(asked(right, text, "Which country?"), pool).planted == wrong
    assert fake(asked("20%", "About 20% do."), pool).passage == "About 5% do."
    with pytest.raises(Unbuildable, match="no usable wrong answer"):
        fake(asked("7 kg", "It is 7 kg."), pool)


def test_no_fake_is_better_than_a_bad_one():
    pool = [asked("Ann Lee", "By Ann Lee.", "Who?"), asked("wax", "It is wax.")]
    with pytest.raises(Unbuildable, match="type is not known"):
        fake(asked("honey", "Bees make honey."), pool)
    assert fake(asked("honey", "Bees make honey."), pool, untyped=True)[1:] == ("wax", "phrase")
    with pytest.raises(Unbuildable, match="itself names the answer"):
        fake(asked("Bob Day", "It is Bob Day.", "Who is older, Bob Day or Sue Fox?"), pool)
    mixed = asked("1954", "In 1954 the USSR did.")
    mixed.answers.append("USSR")
    with pytest.raises(Unbuildable, match="different types"):
        fake(mixed, pool)
    listed = asked("Bob Day", "It stars Bob Day and Sue Fox.", "Who is in it?")
    listed.answers.append("Sue Fox")
    with pytest.raises(Unbuildable, match="lists several answers"):
        fake(listed, pool)


def test_the_named_entity_model_types_what_patterns_cannot():
    entities = Entities()
    pool = [
        asked("Marie Curie", "The prize went to Marie Curie, who studied radium."),
        asked("Lisbon", "She moved to Lisbon, where she lived for years."),
        asked("Siemens", "He was hired by Siemens, a maker of trains."),
    ]
    for right, text, expected in (
        (
            "Dickens",
            "It is by Charles Dickens. Dickens died.",
            "It is by Marie Curie. Marie Curie died.",
        ),
        (
            "Jordan",
            "The ruins lie in Jordan, south of here.",
            "The ruins lie in Lisbon, south of here.",
        ),
        (
            "Nokia",
            "She is the head of Nokia, a phone maker.",
            "She is the head of Siemens, a phone maker.",
        ),
    ):
        assert fake(asked(right, text), pool, entities).passage == expected
    with pytest.raises(UserError, match="--ner none"):
        fake(pool[0], pool, Entities("./gone"))
