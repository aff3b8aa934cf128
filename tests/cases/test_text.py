"""Matching, replacing and scoring answers, and mapping spans to tokens."""

import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from knowstream.build import bm25
from knowstream.cases import metrics, prompts
from knowstream.cases.case import Case
from knowstream.cases.cutting import cut
from knowstream.cases.passages import Passage
from knowstream.cases.text import contains, mentions, pieces, replace
from knowstream.model.encode import Encoder

seeded = settings(derandomize=True, deadline=None, max_examples=150)
WORDS = ["US", "Russia", "New", "York", "caf\u00e9", "1969", "19", "\u4eac", "bus", ",", "("]
texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map(" ".join)
aliases = st.lists(st.sampled_from(WORDS[:8]), min_size=1, max_size=2).map(" ".join)


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("Russia is large", "US", False),
        ("Made in the us.", "US", True),
        ("in 19690", "1969", False),
        ("on May 18, 2018", "May 18 , 2018", True),
        ("on May\u00a018", "May 18", True),
        ("a cafe\u0301 here", "Caf\u00e9", True),
        ("O\u2019Brien said", "O'Brien", True),
        ("\u9996\u90fd\u662f\u5317\u4eac\u3002", "\u5317\u4eac", True),
        ("anything", " ", False),
        ("It weighs 4.9 kg.", "9", False),
        ("It weighs 4.9 kg.", "4", False),
        ("It weighs 4.9 kg.", "4.9", True),
        ("It has 9.", "9", True),
        ("It is 15 m long", "1.5", False),
        ("It is 3,5 m long", "5", False),
        ("a .45 bullet", "45", False),
        ("at -5 degrees", "5", False),
        ("at 5 degrees", "-5", False),
        ("at \u22125 degrees", "-5", True),
        ("in 1990-1995", "1995", True),
        ("the F-5 jet", "5", True),
        ("at \u20135 degrees", "5", False),
        ("at \u20135 degrees", "-5", True),
        ("in 1990\u20131995", "1990-1995", True),
        ('it read "-7" then', "7", False),
        ("by 5%-7%", "7", True),
        ("pi is 3,14159", "3", False),
        ("on May 18,2018", "2018", True),
        ("a .5 share", "0.5", True),
        ("a 0.5 share", ".5", True),
        ("a 10.5 share", ".5", False),
        ("\uff11\uff19\uff16\uff19年", "1969", True),  # full-width digits
        ("\uff14\uff0e\uff19", "9", False),
        ("عام ١٩٦٩", "1969", True),
        ("written in C++.", "C", False),
        ("written in C++.", "C++", True),
        ("a+b", "a", True),
        ("有十五个", "五", False),
        ("有五十个", "五", False),
        ("有十五个", "十五", True),
        ("インドネシアにある", "インド", False),
        ("インドにある", "インド", True),
        ("확인도 했다", "인도", False),
        ("인도에서", "인도", True),
        ("some 1,000 men", "1", False),
        ("some 1,000 men", "1000", True),
        ("กรุงเทพเป็นเมืองหลวง", "เมืองหลวง", True),  # Thai
        ("กรุงเทพเป็นเมืองหลวง", "เม", False),  # half a syllable
        ("ในปี2563มี", "2563", True),
        ("首都は東京です", "東京", True),
        ("한국의 수도는 서울이다.", "서울", True),  # Korean, with an ending
        ("캐나다에서는 춥다", "캐나다", True),
        ("1969년에", "1969", True),
        ("김치를 먹다", "김", False),
        ("ولد بالقاهرة", "القاهرة", True),  # Arabic, with a prefix
        ("ذهب للقاهرة", "القاهرة", True),
        ("سوريا ولبنان", "لبنان", True),
        ("في مِصْر", "مصر", True),
        ("هو مصري", "مصر", False),
        ("राजधानी दिल्ली है।", "दिल्ली", True),  # Hindi
        ("राजधानी दिल्ली है।", "दिल", False),
    ],
)
def test_an_answer_is_a_run_of_whole_words(text, answer, expected):
    assert contains(text, [answer]) is expected


@pytest.mark.parametrize(
    ("question", "passages"),
    [
        ("中国的首都是哪里", ["长江是一条河。", "中国的首都是北京。"]),
        ("日本の首都はどこ", ["富士山が高い。", "東京は日本の首都です。"]),
        ("เมืองหลวงคืออะไร", ["แม่น้ำยาวมาก", "กรุงเทพเป็นเมืองหลวง"]),
        ("한국의 수도는?", ["김치는 맵다.", "서울이 한국에서 수도이다."]),
        ("أين القاهرة", ["النيل نهر طويل", "ولد بالقاهرة"]),
        ("राजधानी क्या", ["गंगा नदी", "दिल्ली राजधानी"]),
    ],
)
def test_bm25_ranks_in_any_script(question, passages):
    ranked = bm25.rank([Passage("", text) for text in passages], question)
    assert ranked[0].text == passages[1]


def test_a_text_without_spaces_is_cut_into_pieces_too():
    assert pieces("One two\nthree, four five", 2) == ["One two", "three, four", "five"]
    assert pieces("中国的首都是北京", 2) == ["中国的首", "都是北京"]
    assert pieces("中国的首都是北京。长江是河。", 2)[0] == "中国的首都是北京。"
    thai = "กรุงเทพเป็นเมืองหลวง" * 9
    assert "".join(parts := pieces(thai, 5)) == thai and len(parts) == 11
    assert not any(unicodedata.category(part[0]) == "Mn" for part in parts)


def test_replacement_takes_the_longest_alias_first_in_one_pass():
    text = "New York: New York City is not York Minster or Yorkshire."
    said = replace(text, ["York", "New York", "New York City"], "Old York")
    assert said == "Old York: Old York is not Old York Minster or Yorkshire."


@seeded
@given(texts, st.lists(aliases, min_size=1, max_size=3))
def test_matching_and_replacing(text, names):
    assert contains(text, names) == any(f" {name} " in f" {text} " for name in names)
    assert all(text[start:end] in names for start, end in mentions(text, names))
    replaced = replace(text, names, "Zed")
    assert not contains(replaced, names)
    assert replaced.count("Zed") == len(mentions(text, names))


@pytest.mark.parametrize(
    ("response", "answers", "em", "cem", "f1"),
    [
        ("The Nile.", ["Amazon", "nile"], 1, 1, 1),
        ("the river Nile", ["Nile"], 0, 1, 2 / 3),
        ("Leonardo", ["Leonardo da Vinci"], 0, 0, 0.5),
        ("Russia", ["US"], 0, 0, 0),
        ("U.S.", ["US"], 1, 1, 1),
        ("O+", ["O-"], 1, 0, 1),  # SQuAD's EM drops the sign
        ("", ["A"], 0, 0, 0),
        ("Nile", [], None, None, None),
    ],
)
def test_scores(response, answers, em, cem, f1):
    assert metrics.scores(response, answers) == pytest.approx({"em": em, "cem": cem, "f1": f1})


@seeded
@given(texts, texts)
def test_em_never_exceeds_cem(response, answer):
    for said in (response, answer.upper() + "!"):
        scores = metrics.scores(said, [answer])
        assert scores["em"] <= min(scores["cem"], scores["f1"])


@seeded
@given(texts, texts, aliases, st.integers(0, 60))
def test_a_cut_passage_fits_and_keeps_its_key(before, after, key, room):
    passage = f"{before} Q {key} {after}"
    shorter = cut(passage, [f"Q {key}"], lambda text: len(text) <= room, 1000)
    assert (shorter is None) == (room < len(key) + 2)
    if shorter:
        assert f" {shorter} " in f" {passage} " and f"Q {key}" in shorter
        assert min(room, len(passage)) - 7 <= len(shorter) <= room  # no further word would fit


@pytest.mark.parametrize("style", ["bytes", "bytes+bos", "pieces"])
@seeded
@given(passage=texts, question=texts)
def test_a_span_holds_the_tokens_that_overlap_it(style, passage, question):
    tokenizer = tiny.tokenizer(style)
    case = Case("a", "d", "gold", question, passage=passage)
    prompts.write_prompt(case, prompts.forms(prompts.DEFAULT_TEMPLATE), chat=False)
    tokens = Encoder(tokenizer, 512).encode(case)
    assert tokens.prompt == tokenizer(case.prompt)["input_ids"]
    for name, text in (("context", passage), ("query", question), ("answer_prompt", "Answer:")):
        if style != "pieces" or text.isascii():  # that tokenizer drops what it has not seen
            assert tokenizer.decode([tokens.prompt[p] for p in tokens.spans[name]]).strip() == text


def test_constrained_decoding_may_write_just_the_runs_of_whole_words():
    tokenizer = tiny.tokenizer("bytes")
    case = Case("a", "d", "hard", "Why?", passage="Caf\u00e9 Zqx, 1969", prompt="Answer:")
    runs = Encoder(tokenizer, 512).runs(case, 30)
    written = {tokenizer.decode(ids[:stop]).strip() for ids, stops in runs for stop in stops}
    assert written == {
        *("Caf\u00e9", "Caf\u00e9 Zqx", "Caf\u00e9 Zqx,", "Caf\u00e9 Zqx, 1969"),
        *("Zqx", "Zqx,", "Zqx, 1969", "1969"),
    }
