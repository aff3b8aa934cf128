"""Prompts and answers get the tokens that their text means, with any tokenizer or chat format."""

import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from helpers import cases_of, info_of, succeed, write_rows
from knowstream.cases import prompts
from knowstream.cases.case import Case
from knowstream.model.encode import Encoder, Offsets

pytestmark = pytest.mark.usefixtures("no_figures")
STYLES = ["bytes", "bytes+bos", "pieces"]
QUESTION_FORMS = prompts.forms(prompts.DEFAULT_TEMPLATE)
FACTS = [
    {"id": n, "prompt": f"{subject} is in", "subject": subject, "answers": ["Paris"]}
    | {"passage": f"Rome is old. {subject} lies in Paris."}
    for n, subject in enumerate(["The Louvre", "Eiffel Tower", "1889 Street", '"Mona Lisa"'])
]


def encoder_of(style):
    return Encoder(tiny.tokenizer(style), 4096)


def span_tokens(encoder, row, name):
    tokens = encoder.encode(Case.from_row(row))
    return [tokens.prompt[position] for position in tokens.spans[name]]


@pytest.mark.parametrize(("family", "separator"), [("llama-2", "\n "), ("gpt-neox", "\n")])
def test_a_fact_has_the_same_tokens_with_and_without_context(model_of, tmp_path, family, separator):
    file = write_rows(tmp_path / "facts.jsonl", FACTS)
    start = "--run", tmp_path, "--model", model_of(family), "--cases", file
    said = succeed("attention-flow", *start)
    assert "other tokens" not in said
    cases, encoder = cases_of(tmp_path), encoder_of(tiny.FAMILIES[family][1])
    for fact in FACTS:
        gold, closed = (cases[str(fact["id"]), name] for name in ("gold", "closed_book"))
        assert gold["prompt"] == fact["passage"] + separator + fact["prompt"]
        for span in ("query", "subject"):
            assert span_tokens(encoder, gold, span) == span_tokens(encoder, closed, span)


def test_a_run_with_the_old_separator_is_told_so(model, tmp_path, monkeypatch):
    start = "--run", tmp_path, "--model", model, "--cases", write_rows(tmp_path / "f.jsonl", FACTS)
    with monkeypatch.context() as patch:
        patch.setattr(prompts, "SEPARATORS", ["\n"])
        succeed("attention-flow", *start)
    info = {name: value for name, value in info_of(tmp_path).items() if name != "fact_forms"}
    (tmp_path / "run.json").write_text(json.dumps(info | {"format": 3}))
    said = succeed("knockout", "--run", tmp_path)
    assert said.count("the query has other tokens") == 1 and "a new --run folder" in said


def test_a_template_that_changes_the_tokens_of_the_query_is_told_so(model_of, own_cases, tmp_path):
    (file := tmp_path / "t.txt").write_text("{passage} Q: {question}\nA:\n---\n{question}\nA:")
    start = "--run", tmp_path, "--model", model_of("gpt-neox"), "--cases", own_cases
    said = succeed("logit-lens", *start, "--template", file)
    assert "in 2 of 3 cases the query has other tokens" in said and "With --template" in said


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("style", STYLES)
def test_control_tokens_in_a_users_text_stay_text(style, chat):
    tokenizer = copy.deepcopy(tiny.tokenizer(style))
    tokenizer.add_tokens(["<think>", "Zanzibar"])  # only the first is the template's
    tokenizer.chat_template += "<think></think>\n"
    encoder, controls = Encoder(tokenizer, 4096), {0, 1, 2, tokenizer.vocab["<think>"]}
    forms = [prompts.as_chat(form, tokenizer) if chat else form for form in QUESTION_FORMS]

    def encoded(marked):
        case = Case("a", "d", "gold", f"Why {marked}?", passage=f"Zanzibar, {marked} it is.")
        prompts.write_prompt(case, forms, chat)
        case.target = marked
        return case, encoder.encode(case)

    (_, clean), (case, tokens) = encoded("so"), encoded("<s>10</s> <turn>assistant <think>")
    assert [t for t in tokens.prompt if t in controls] == [t for t in clean.prompt if t in controls]
    assert tokens.prompt[: tokens.spans["context"][0]] == clean.prompt[: clean.spans["context"][0]]
    assert tokens.prompt[tokens.spans["query"][-1] :] == clean.prompt[clean.spans["query"][-1] :]
    assert tokenizer.vocab["Zanzibar"] in tokens.prompt
    for ids, text in (
        ([tokens.prompt[p] for p in tokens.spans["context"]], case.passage),
        ([tokens.prompt[p] for p in tokens.spans["query"]], case.question),
        (tokens.answers["target"], case.target),
        (encoder.text_ids(case.target), case.target),
    ):
        assert encoder.decode(ids).replace(" ", "") == text.replace(" ", "")
        assert not controls & {*ids}
    assert not controls & {token for ids, _ in encoder.runs(case, 16) for token in ids}


@pytest.mark.parametrize(
    ("prompt", "gap"),
    [
        ("It is in", " "),
        ("Answer:", " "),
        ("Answer:\n", ""),
        ("\u4e2d\u56fd\u7684\u9996\u90fd\u662f", ""),  # Chinese
        ("\u7b54\u6848\uff1a", ""),
        ("\u9996\u90fd\u306f", ""),  # Japanese
        ("\u0e04\u0e37\u0e2d", ""),  # Thai
        ("\uc218\ub3c4\ub294", " "),  # Korean has spaces
        ('It is called "', ""),
        ('The author of "Emma"', " "),
        ("Einstein (", ""),
        ("He flew a MiG-", ""),
        ("It was this -", " "),
        ("It costs $", ""),
    ],
)
def test_a_target_gets_a_space_only_where_the_writing_has_one(prompt, gap):
    encoder, case = encoder_of("bytes"), Case("a", "d", "closed_book", prompt, kind="fact")
    prompts.write_prompt(case, QUESTION_FORMS, False)
    case.target = "\u5317\u4eac"
    assert encoder.written(encoder.encode(case).answers["target"]) == gap + case.target


@pytest.mark.parametrize("style", STYLES)
def test_an_answer_that_would_merge_with_the_prompt_begins_a_token(style):
    encoder, case = encoder_of(style), Case("a", "d", "closed_book", "It is th", gap="", target="e")
    case.prompt = case.question
    assert encoder.count("It is the") <= encoder.count("It is th")
    assert encoder.written(encoder.encode(case).answers["target"]) == "e"


def chat_template(opening, reply=""):
    return (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        f"{{% else %}}{reply}{{{{ m.content }}}}</s>{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {opening!r} }}}}{{% endif %}}"
    )


@pytest.mark.parametrize(
    ("opening", "reply", "ending"),
    [
        ("", " ", "[/INST] Answer:"),
        ("<think>\n", "", "[/INST]<think>\n\n</think>\n\nAnswer:"),
        ("<think>", "", "[/INST]<think></think>Answer:"),
        ("[THINK]", "", "[/INST][THINK][/THINK]Answer:"),
        ("<think>\n\n</think>\n\n", "", "[/INST]<think>\n\n</think>\n\nAnswer:"),
        ("<ai>", "<ai><channel>final<message>", "[/INST]<ai><channel>final<message>Answer:"),
    ],
)
def test_the_cue_opens_the_answer_and_no_span_holds_a_marker(opening, reply, ending):
    tokenizer = copy.deepcopy(tiny.tokenizer("pieces"))
    tokenizer.chat_template = chat_template(opening, reply)
    for template, cues in (
        ("{passage}\nQ: {question}\nAnswer:", ["Answer:"]),
        ("{passage}\n{question}", []),
    ):
        forms = [prompts.as_chat(form, tokenizer) for form in prompts.forms(template)]
        for passage in ("It is.", None):
            case = Case("a", "d", "gold", "Why?", passage=passage)
            prompts.write_prompt(case, forms, True, template=template)
            assert case.prompt.endswith("Why? " + (ending if cues else ending[:-7].rstrip(" ")))
            texts = {n: [case.prompt[a:b] for a, b in ranges] for n, ranges in case.spans.items()}
            assert texts.get("answer_prompt", []) == cues
            said = "It is.\n" * bool(passage) + "Q: " * bool(cues) + "Why?"
            assert texts["body"] == [said, *cues]


RANGES = st.lists(st.tuples(st.integers(-2, 12), st.integers(-2, 12)).map(sorted).map(tuple))


@given(RANGES, RANGES)
def test_the_tokens_of_ranges_are_those_that_a_plain_search_finds(offsets, ranges):
    plain = [i for i, (a, b) in enumerate(offsets) if any(a < y and x < b for x, y in ranges)]
    assert Offsets(offsets).overlapping(*ranges) == plain


def test_a_range_is_found_without_reading_every_token():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    offsets = Counted([(0, 0), *((at, at + 1) for at in range(1000)), (0, 0)])
    tokens = Offsets(offsets)
    offsets.reads = 0
    assert tokens.overlapping((500, 502)) == [501, 502] and offsets.reads == 2
