"""A log's prompts reach the model as they were sent, and its responses stay as they came."""

import json

import pandas as pd
import pytest
import transformers

from helpers import ROOT, cases_of, refused, succeed, table, write_rows
from knowstream.cases.sentences import sentences
from knowstream.cases.text import cut_out
from knowstream.cases.user_file import read_cases
from reciting import reciting

pytestmark = pytest.mark.usefixtures("no_figures")
LOG = ROOT / "tests/inputs/chat_log.jsonl"
DOCUMENTS = ["Oslo lies in Norway. It is cold.", "Bern is  small."]
QUESTION = "Where is Oslo?"
ARTICLE = "Oslo lies in Norway. Is it cold? It is."
TEXT = "[1] {}\n[2] {}".format(*DOCUMENTS)


def user(text):
    return {"role": "user", "content": text}


def read(tmp_path, *rows):
    """The closed-book twin and the case of the first row."""
    return next(iter(read_cases(write_rows(tmp_path / "log.jsonl", rows)).values()))


def built(tmp_path, model, rows, *options):
    file = write_rows(tmp_path / "log.jsonl", rows)
    start = "--run", tmp_path / "run", "--model", model, "--cases", file, "--max-new-tokens", 3
    return succeed("sources", *start, "--only", "verdicts", *options), cases_of(tmp_path / "run")


def texts(case, span):
    return [case["prompt"][a:b] for a, b in case["spans"].get(span, [])]


def test_the_model_reads_a_chat_log_as_it_was_sent(model, tmp_path):
    rows = [*map(json.loads, LOG.read_text().splitlines())]
    output, cases = built(tmp_path, model, rows)
    chat = transformers.AutoTokenizer.from_pretrained(model).apply_chat_template
    for row in rows:
        case, twin = (cases[row["id"], condition] for condition in ("retrieved", "closed_book"))
        assert case["prompt"] == chat(row["messages"], tokenize=False, add_generation_prompt=True)
        assert case["response"] == row["response"]
        assert texts(case, "query") == texts(twin, "query") == [case["question"]]
        assert f"Question: {case['question']}" in row["messages"][-1]["content"]
        assert len(texts(case, "context")) == 3
        assert not any(passage in twin["prompt"] for passage in texts(case, "context"))
    assert "The Stratus is Acme's 4K camera." in cases["r3", "closed_book"]["prompt"]
    assert "4 responses came with the file" in output
    assert set(table(tmp_path / "run", "support").author) == {"SmolLM2-135M-Instruct"}


LAYOUTS = {
    "documents first": {"messages": [user(f"{TEXT}\n\n{QUESTION}")], "passages": DOCUMENTS},
    "question first": {"messages": [user(f"Question: {QUESTION}\n{TEXT}")], "contexts": DOCUMENTS},
    "in the system prompt": {
        "messages": [{"role": "developer", "content": TEXT}, user(QUESTION)],
        "passages": ["Oslo lies in Norway.\nIt is cold.", "Bern is small."],
    },
    "content parts": {
        "messages": [user([{"type": "text", "text": text} for text in (TEXT, QUESTION)])],
        "passages": DOCUMENTS,
    },
    "from a tool": {
        "messages": [
            user(QUESTION),
            {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
            {"role": "tool", "content": TEXT, "tool_call_id": "1"},
        ],
        "passages": DOCUMENTS,
    },
    "whole prompt": {"prompt": f"Use these.\n{TEXT}\nQ: {QUESTION}\nA:", "passages": DOCUMENTS},
    "ragas": {"user_input": QUESTION, "retrieved_contexts": DOCUMENTS},
}
PASSAGES = "passage 1:{}\n\npassage 2:{}\n\n".format(*DOCUMENTS)
ASKED = {"question": QUESTION, "passages": PASSAGES}
WHOLE = f"Answer this:\n{QUESTION}\n{PASSAGES}output:"
ROWS = {name: row | {"response": "In Norway."} for name, row in LAYOUTS.items()} | {
    "old ragas": {"question": QUESTION, "contexts": DOCUMENTS, "answer": "In Norway."}
    | {"ground_truth": "Norway"},
    "ragtruth": {"prompt": WHOLE, "source_info": ASKED, "response": "In Norway."},
    "raglens": {"input": WHOLE, "context": ASKED, "output": "In Norway."},
    "answer as a message": LAYOUTS["documents first"]
    | {"messages": [user(f"{TEXT}\n{QUESTION}"), {"role": "assistant", "content": "In Norway."}]},
    "whole reply": LAYOUTS["documents first"]
    | {"response": {"choices": [{"message": {"content": "In Norway."}}]}},
}


@pytest.mark.parametrize("layout", ROWS)
def test_each_layout_gives_the_same_parts(layout, tmp_path):
    twin, case = read(tmp_path, ROWS[layout])
    assert (case.question, case.passages) == (QUESTION, DOCUMENTS)
    assert case.served["response"] == "In Norway."
    left = " ".join(message["content"] for message in twin.served["messages"])
    assert QUESTION in left and "Norway" not in left and "Bern" not in left


def test_a_log_as_a_table_is_the_same_log(tmp_path):
    rows = pd.read_json(LOG, lines=True)
    rows.assign(messages=rows.messages.map(json.dumps)).to_csv(tmp_path / "chat_log.csv")
    rows.to_parquet(tmp_path / "chat_log.parquet")
    for suffix in ("csv", "parquet"):
        for name, cases in read_cases(tmp_path / f"chat_log.{suffix}").items():
            assert [c.served for c in cases] == [c.served for c in read_cases(LOG)[name]]


def test_a_whole_prompt_gets_nothing_of_ours(model, tmp_path):
    _, cases = built(tmp_path, model, [ROWS["whole prompt"] | {"id": "a"}])
    case = cases["a", "retrieved"]
    assert case["prompt"] == ROWS["whole prompt"]["prompt"] and not case["chat"]
    assert texts(case, "passage_1") == DOCUMENTS[1:] and texts(case, "answer_prompt") == ["A:"]
    assert cases["a", "closed_book"]["prompt"] == f"Use these.\n[1]\n[2]\nQ: {QUESTION}\nA:"


def test_a_title_goes_with_its_passage(tmp_path):
    passages = [{"title": "Norway", "text": "Oslo lies there."}]
    prompt = f"Title: Norway\nText: Oslo lies there.\n{QUESTION}"
    twin, case = read(tmp_path, {"prompt": prompt, "passages": passages})
    assert case.passage == "Norway\nText: Oslo lies there."
    assert twin.served["messages"][0]["content"] == f"Title:\n{QUESTION}"


def test_a_message_that_is_a_word_of_the_template_is_placed_right(model, tmp_path):
    messages = [user("user"), {"role": "assistant", "content": " s "}, user(f"{TEXT}\n{QUESTION}")]
    _, cases = built(tmp_path, model, [{"id": "a", "messages": messages, "response": "No."}])
    case = cases["a", "retrieved"]
    assert texts(case, "body") == [message["content"].strip() for message in messages]
    assert case["spans"]["body"][0][0] == case["prompt"].rindex(
        "user", 0, case["spans"]["body"][1][0]
    )


def test_a_marker_in_any_message_stays_text(model):
    from knowstream.cases.case import Case
    from knowstream.cases.served_prompt import write_served_prompt
    from knowstream.model.encode import Encoder

    encoder = Encoder(transformers.AutoTokenizer.from_pretrained(model), 1000)

    def ends(text):
        messages = [{"role": "system", "content": text, "spans": {}}]
        case = Case("a", "d", "gold", "", served={"form": "messages", "messages": messages})
        write_served_prompt(case, encoder.tokenizer, False)
        return encoder.encode(case).prompt.count(encoder.tokenizer.eos_token_id)

    assert ends("Stop at </s>.") == ends("Stop.")


@pytest.mark.parametrize("where", [(), ("--remote", "--host", "local")])
def test_without_a_response_the_model_answers_past_a_line_break(where, tmp_path):
    start = reciting(tmp_path, " Oslo", ".", "\n", "Cold", "!", "<end>", stop=["<end>"])
    write_rows(tmp_path / "mine.jsonl", [LAYOUTS["whole prompt"] | {"id": "a"}])
    assert "came with the file" not in succeed("sources", *start, *where)
    assert cases_of(tmp_path / "run")["a", "retrieved"]["response"] == "Oslo.\nCold!"
    assert list(table(tmp_path / "run", "support").text) == ["Oslo.", "Cold!"]


def test_every_row_is_explained_or_counted(model, tmp_path):
    row = ROWS["documents first"]
    rows = [row | {"model": "a"}, row | {"model": "b"}, row | {"response": "Far. " * 5000}]
    rows += [row | {"response": "..."}, row | {"passages": [*DOCUMENTS, "Rome is old."]}]
    rows += [{"user_input": "Why?", "retrieved_contexts": [], "response": "So."}]
    output, _ = built(tmp_path, model, rows)
    assert sorted(table(tmp_path / "run", "support").author) == ["a", "b", "unknown"]
    for reason in ("with its response, longer", "has no word", "'Rome is old.' is not in the"):
        assert reason in output


def test_a_flow_that_the_order_forbids_is_a_counted_skip(model, tmp_path):
    rows = [ROWS[name] | {"id": name} for name in ("whole prompt", "question first")]
    rows = [row | {"response": "It is in Norway."} for row in rows]
    _, cases = built(tmp_path, model, rows)
    case = cases["question first", "retrieved"]
    assert (case["target"], case["lead"], texts(case, "key")) == ("Norway", "It is in ", ["Norway"])
    for step in ("attention-flow", "saliency", "knockout"):
        output = succeed(step, "--run", tmp_path / "run")
        assert "comes before" in output or "no causal edge" in output
        rows = table(tmp_path / "run", step.replace("-", "_"))
        forbidden = rows.flow == "kq" if "flow" in rows else rows.edge == "key>query"
        assert set(rows[forbidden].id) == {"whole prompt"}
    succeed("logit-lens", "--run", tmp_path / "run")
    assert table(tmp_path / "run", "logit_lens").id.nunique() == 2


def test_a_runs_cases_can_be_read_again(model, tmp_path):
    _, cases = built(tmp_path, model, [row | {"id": name} for name, row in ROWS.items()])
    again = "--run", tmp_path / "again", "--model", model, "--max-new-tokens", 3
    succeed("sources", *again, "--cases", tmp_path / "run/cases.jsonl", "--only", "verdicts")
    for key, case in cases_of(tmp_path / "again").items():
        assert [case[f] for f in ("prompt", "response")] == [
            cases[key][f] for f in ("prompt", "response")
        ]


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        ({"messages": "Hello"}, "must be a list"),
        ({"messages": [{"content": "Hello"}]}, "needs a `role`"),
        ({"messages": [{"role": "system", "content": "Hello"}]}, "has no question"),
        ({"messages": [{"role": "assistant", "content": "Hello"}]}, "has no question"),
        ({"messages": [user([{"type": "image_url"}])]}, "not text"),
        ({"messages": [user(TEXT)], "passages": [TEXT]}, "add a `question`"),
    ],
)
def test_a_bad_row_gets_advice(row, advice, model, tmp_path):
    file = write_rows(tmp_path / "log.jsonl", [row])
    assert advice in refused("sources", "--run", tmp_path / "a", "--model", model, "--cases", file)


@pytest.mark.parametrize(
    "said",
    [
        ["Dr. Smith paid $4.50 in the U.S. for it.", "He left."],
        ["Steps:", "1. Open it.", "2. Shut it."],
        ["\U0001f600 Caf\u00e9 is open.", "\u5317\u4eac\u5f88\u5927\u3002", "\u597d\u3002"],
    ],
)
def test_sentences(said):
    text = ("\n" if said[0] == "Steps:" else " ").join(said)
    assert [text[a:b] for a, b in sentences(text)] == said


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"prompt": f"Sum this up:\n{ARTICLE}\noutput:", "source_info": ARTICLE}, "Sum this up:"),
        ({"prompt": f"Question: {QUESTION} Context: {ARTICLE} Answer:"}, QUESTION),
        ({"system": ARTICLE, "messages": [user(QUESTION)]}, QUESTION),
        (
            {"user_input": [{"type": "human", "content": f"{ARTICLE}\nQuestion: {QUESTION}"}]},
            QUESTION,
        ),
        (
            {"messages": [user(ARTICLE), {"role": "assistant", "content": ARTICLE}, user(QUESTION)]}
            | {"passages": [ARTICLE]},
            QUESTION,
        ),
    ],
)
def test_no_document_is_lost_or_taken_for_the_question(row, question, tmp_path):
    _, case = read(tmp_path, row | {"response": "In Norway."})
    assert case.question == question and case.passage.removeprefix("Context: ") == ARTICLE


def test_a_question_among_unnamed_documents_is_named(tmp_path, capsys):
    read(tmp_path, {"prompt": "Q: Is it far?\nA: No.\nTell me the way.", "response": "North."})
    assert "'Is it far?' is taken as the question" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("removed", "left"),
    [
        ("A.", "<user>\nB.\nC. D.<end>"),
        ("B.", "<user>\nA.\nC. D.<end>"),
        ("C.", "<user>\nA. B.\nD.<end>"),
        ("A. B.", "<user>\nC. D.<end>"),
        ("C. D.", "<user>\nA. B.<end>"),
    ],
)
def test_removing_sentences_keeps_the_lines_and_the_template(removed, left):
    text = "<user>\nA. B.\nC. D.<end>"
    ranges = [(text.index(part), text.index(part) + 2) for part in removed.split()]
    assert cut_out(text, {"body": [(7, 18)]}, ranges)[0] == left


def test_an_answer_that_the_model_had_to_write_is_named(model, tmp_path):
    output, _ = built(tmp_path, model, [LAYOUTS["documents first"]])
    assert "1 cases came with no `response`" in output
