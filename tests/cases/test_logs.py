"""Logs as frameworks write them are read with no option, or else the command stops.

The files of inputs/logs are model-written, with invented content.
"""

import json

import pandas as pd
import pytest

from helpers import ROOT, refused, write_rows
from knowstream.cases.rows import Columns
from knowstream.cases.sentences import claims_only, response_sentences, sentences
from knowstream.cases.user_file import read_cases
from knowstream.errors import UserError

LOGS = ROOT / "tests/inputs/logs"
FERRY = "The Varnholt ferry leaves pier 4 at 07:15. It carries 62 cars."
TICKETS = "Tickets for the Varnholt ferry cost 18 crowns. Dogs travel free."
BOTH, ASKED, SAID = [FERRY, TICKETS], "What does it cost?", "It costs 18 crowns."
TELL = "Tell me about the Varnholt ferry."


def read(file, columns=None):
    by_id = read_cases(file, Columns(columns), is_log=True)
    return [case for cases in by_id.values() for case in cases[1:]]


def parts(case):
    return case.question, case.passages or [case.passage], case.served["response"]


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "deepeval_cases.json",
            ("What does a ferry ticket cost?", BOTH, "Tickets cost 18 crowns."),
        ),
        ("nested_rows.json", ("How many cars fit?", BOTH, "It carries 62 cars.")),
        ("anthropic_tool_result.jsonl", (TELL, [FERRY], "It carries 62 cars.")),
        ("sharegpt.json", (TELL, [FERRY], "It carries 62 cars.")),
        ("role_model.jsonl", ("Where is Oslo?", ["Oslo lies in Norway."], "In Sweden.")),
        ("thinking.jsonl", (TELL, BOTH, "Tickets cost 18 crowns.")),
        (
            "text_parts.jsonl",
            ("How many cars?", [FERRY], "The ferry carries 62 cars on each crossing."),
        ),
    ],
)
def test_each_text_is_what_it_was_in_the_log(name, expected):
    assert parts(read(LOGS / name)[-1]) == expected


def test_three_frameworks_give_the_same_documents():
    langchain, llamaindex, openai = (
        read(LOGS / f"{name}.jsonl") for name in ("langchain", "llamaindex", "openai")
    )
    assert openai[0].passages == langchain[0].passages and len(openai[0].passages) == 5
    assert openai[1].passages == llamaindex[1].passages and len(openai[1].passages) == 6
    assert openai[0].question == "Can I get a refund if I cancel?"
    assert langchain[0].served["origins"][2] == {"file": "policy.pdf", "page": "2"}
    assert llamaindex[0].served["origins"][0] == {"file": "bridge.md"}
    assert langchain[1].served["response"].startswith("Velatrix is taken")


DOCUMENTS = [{"page_content": text, "metadata": {}} for text in BOTH]
THINKS = {"type": "thinking", "thinking": "Maybe 25?"}
FORMS = {
    "retrieval chain": {"input": ASKED, "context": DOCUMENTS, "answer": SAID},
    "chat chain": {"question": ASKED, "source_documents": DOCUMENTS, "answer": SAID},
    "a chain of one's own": {"question": ASKED, "context": DOCUMENTS, "answer": SAID},
    "a search on OpenAI's server": {
        "instructions": "Be brief.",
        "input": ASKED,
        "output": [
            {"type": "file_search_call", "results": [{"text": text} for text in BOTH]},
            {"type": "message", "content": [{"type": "output_text", "text": SAID}]},
        ],
        "output_text": SAID,
    },
    "a tool on Anthropic's server": {
        "messages": [
            user(ASKED),
            {
                "role": "assistant",
                "content": [
                    {"type": "text", "text": "I will look."},
                    {"type": "mcp_tool_use", "input": {}},
                    {"type": "mcp_tool_result", "content": [{"text": text} for text in BOTH]},
                    {"type": "text", "text": SAID},
                ],
            },
        ],
        "result": "passed",
    },
    "a trace": {
        "inputs": {"question": ASKED},
        "outputs": {"answer": SAID, "documents": [{"kwargs": one} for one in DOCUMENTS]},
    },
    "a whole reply of LlamaIndex": {
        "query": ASKED,
        "response": {"response": SAID, "source_nodes": [{"node": {"text": t}} for t in BOTH]},
    },
    "tags": {
        "prompt": f"Be brief.\n<doc id=1>\n{FERRY}\n</doc><doc>{TICKETS}</doc>\n{ASKED}",
        "completion": SAID,
    },
    "a prompt as the input": {
        "input": f"{FERRY}\n{TICKETS}\nQuestion: {ASKED}",
        "docs": BOTH,
        "output": SAID,
    },
    "documents beside the messages": {"messages": [user(ASKED)], "chunks": BOTH, "reply": SAID},
    "Anthropic's documents": {
        "request": {
            "system": [{"type": "text", "text": "Be brief."}],
            "messages": [
                user(
                    [{"type": "document", "source": {"type": "text", "data": t}} for t in BOTH]
                    + [{"type": "text", "text": ASKED}]
                )
            ],
        },
        "response": {"role": "assistant", "content": [THINKS, {"type": "text", "text": SAID}]},
    },
    "OpenAI's items": {
        "input": [
            user(ASKED),
            {"type": "function_call", "name": "search", "arguments": "{}"},
            *({"type": "function_call_output", "output": text} for text in BOTH),
        ],
        "output": [
            {"type": "reasoning", "summary": [{"text": "Maybe 25?"}]},
            {"type": "message", "content": [{"type": "output_text", "text": SAID}]},
        ],
    },
    "Gemini": {
        "contents": [
            {
                "role": "user",
                "parts": [{"text": f"Source 1: {FERRY}\nSource 2: {TICKETS}\n{ASKED}"}],
            },
            {"role": "model", "parts": [{"text": "Maybe 25?", "thought": True}, {"text": SAID}]},
        ]
    },
    "LangChain's messages": {
        "messages": [
            {"type": "human", "data": {"content": f"{FERRY}\n{TICKETS}\nQuestion: {ASKED}"}},
            {"type": "ai", "data": {"content": f"Maybe 25?</think>\n{SAID}"}},
        ]
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_parts_also_as_a_table(form, tmp_path):
    row = FORMS[form]
    row = {"request": row} if form == "Gemini" else row
    cells = {name: v if isinstance(v, str) else json.dumps(v) for name, v in row.items()}
    pd.DataFrame([cells]).to_csv(tmp_path / "log.csv", index=False)
    for file in (write_rows(tmp_path / "log.jsonl", [row]), tmp_path / "log.csv"):
        (case,) = read(file)
        assert parts(case) == (ASKED, BOTH, SAID)


def test_documents_that_pandas_has_printed_are_read(tmp_path):
    printed = ", ".join(f"Document(metadata={{}}, page_content={text!r})" for text in BOTH)
    row = {"query": ASKED, "source_documents": f"[{printed}]", "result": SAID}
    pd.DataFrame([row]).to_csv(tmp_path / "log.csv")
    assert parts(read(tmp_path / "log.csv")[0]) == (ASKED, BOTH, SAID)


def test_neither_an_instruction_nor_an_earlier_answer_passes_for_the_documents(tmp_path):
    earlier = {"role": "assistant", "content": TICKETS}
    row = {"system": "Be a helpful assistant.", "messages": [earlier, user(ASKED)], "reply": SAID}
    with pytest.raises(UserError, match="no documents were found"):
        read(write_rows(tmp_path / "log.jsonl", [row]))
    (case,) = read(write_rows(tmp_path / "log.jsonl", [row | {"system": TICKETS}]))
    assert case.passage == TICKETS


def test_escapes_in_a_tools_json_change_nothing():
    escaped, plain = read(LOGS / "escaped_tool_json.jsonl")
    assert escaped.passage == plain.passage and "\u00c5sa" in plain.passage


def test_a_summary_needs_no_question(tmp_path):
    (case,) = read(LOGS / "summaries.csv", "passages=source,response=summary")
    assert case.passage.startswith("The Varnholt ferry is old.")
    rows = [{"passages": [text], "response": SAID} for text in BOTH]
    assert len({case.id for case in read(write_rows(tmp_path / "log.jsonl", rows))}) == 2


@pytest.mark.parametrize(
    ("row", "cause", "columns"),
    [
        ({"query": ASKED, "hits": BOTH, "result": SAID}, "could be the", "passages=hits"),
        ({"query": ASKED, "hit": TICKETS, "result": SAID}, "no documents", None),
        ({"query": ASKED, "docs": BOTH, "said": SAID}, "response=said", "response=said"),
        (
            {"question": ASKED, "contexts": BOTH, "answer": SAID},
            "response=answer",
            "response=answer",
        ),
        (
            {"query": ASKED, "docs": BOTH, "result": SAID, "output": "It is free."},
            "both `result` and `output`",
            "response=result",
        ),
        (
            {"query": ASKED, "docs": BOTH, "context": "It is free.", "result": SAID},
            "both `context` and `docs`",
            "passages=docs",
        ),
        (
            {"system": "Be kind.", "messages": [user(ASKED)], "hits": BOTH, "response": SAID},
            "`hits` could be the documents",
            "passages=hits",
        ),
        ({"asked": ASKED, "passages": BOTH, "response": SAID}, "among asked", "question=asked"),
    ],
)
def test_what_is_not_found_or_could_be_two_things_stops_the_file(row, cause, columns, tmp_path):
    file = write_rows(tmp_path / "log.jsonl", [row])
    with pytest.raises(UserError, match=cause):
        read(file)
    assert not columns or parts(read(file, columns)[0]) == (ASKED, BOTH, SAID)


def test_a_log_with_a_column_named_origin_is_checked_like_any_other(tmp_path):
    row = {"query": ASKED, "docs": BOTH, "said": SAID, "origin": "web"}
    with pytest.raises(UserError, match="no served response was found"):
        read(write_rows(tmp_path / "log.jsonl", [row]))


def test_the_script_stops_before_it_makes_a_run_and_names_the_columns(model, tmp_path):
    file = write_rows(tmp_path / "log.jsonl", [{"query": ASKED, "docs": BOTH, "said": SAID}])
    error = refused("sources", "--run", tmp_path / "run", "--model", model, "--cases", file)
    assert "the columns query, docs, said" in error and not (tmp_path / "run/cases.jsonl").exists()
    assert not read(file, "response=none")[0].served


def test_the_model_does_not_answer_for_a_row_that_lost_its_response(tmp_path, capsys):
    rows = [{"query": ASKED, "docs": BOTH, "result": SAID}]
    rows.append({"query": TELL, "docs": BOTH, "result": None})
    assert [case.question for case in read(write_rows(tmp_path / "log.jsonl", rows))] == [ASKED]
    assert "row 2: it has no response" in capsys.readouterr().err
    rows[1] = {"query": None, "docs": BOTH, "result": SAID}  # nor is this one a summary
    assert len(read(write_rows(tmp_path / "log.jsonl", rows))) == 1


def test_an_ordinary_case_keeps_a_column_with_a_responses_name(tmp_path):
    row = {"question": ASKED, "passage": TICKETS, "output": SAID, "article": "The ferry"}
    ((_, case),) = read_cases(write_rows(tmp_path / "cases.jsonl", [row])).values()
    assert not case.served and case.columns == {"output": SAID, "article": "The ferry"}


def test_footnotes_do_not_hide_the_document_that_they_end(tmp_path):
    prompt = f"{FERRY} {TICKETS}\n[1] Timetable.\nQuestion: {ASKED}"
    (case,) = read(write_rows(tmp_path / "log.jsonl", [{"prompt": prompt, "response": SAID}]))
    assert FERRY in case.passage


@pytest.mark.parametrize(
    ("response", "claims"),
    [
        (
            "### 1. Fares\n**Dogs go free.** So do cats.",
            ["1. Fares", "Dogs go free.", "So do cats."],
        ),
        ("It is old [a.pdf#page=2]. See [fares](https://a.example/7).", ["It is old .", "See ."]),
        ("It is old.[1] It is new (Passage 2).", ["It is old.", "It is new ( )."]),
        ("- It is old\n- It is new\n\n**Sources:**\n1. fleet.pdf", ["It is old", "It is new"]),
        ("Based on the provided context, it is old.", [", it is old."]),
        ("1998.", ["1998."]),
        ("<answer>\nIt is old.\n</answer>", ["It is old."]),
        ("Okonde et al. [2011] counted 62.", ["Okonde et al. counted 62."]),
        (
            "Die F\u00e4hre f\u00e4hrt ab dem 3. Mai. Sie fasst 62 Autos bzw. 300 G\u00e4ste.",
            ["Die F\u00e4hre f\u00e4hrt ab dem 3. Mai.", "Sie fasst 62 Autos bzw. 300 G\u00e4ste."],
        ),
    ],
)
def test_markdown_and_citations_are_no_claims(response, claims):
    text = claims_only(response)
    assert [" ".join(text[a:b].split()) for a, b in response_sentences(response)] == claims


@pytest.mark.parametrize(
    ("document", "count"),
    [
        ("The ferry leaves\npier 4 and car-\nries 62 cars. Dogs\ntravel free.", 2),
        ("Fares\n\n- dogs 0\n- cats 2", 3),
        ('{"text": "It is old. It carries 62 cars. Dogs travel free."}', 3),
    ],
)
def test_a_documents_sentences(document, count):
    assert len(sentences(document)) == count
