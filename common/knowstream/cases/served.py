"""A served case has the user's own prompt. This makes it from a log's row.

`Case.served` holds
    form      "messages"; "prompt" for a whole prompt; or "parts" if the row has only its question
              and passages, which are then put one after the other
    messages  each with the `spans` that lie in its content
    named     whether the row says which texts are its passages. If not, they are looked for
    origins   each passage's `file` and `page`, if the row has any
    response  the one that was served, or None if the model is to answer
"""

from __future__ import annotations

from typing import Any

from knowstream.cases.answers import read_answers
from knowstream.cases.logs import (
    NAMES,
    Document,
    documents,
    name_columns,
    read_response,
    unread,
    value_at,
)
from knowstream.cases.marking import (
    mark,
    mark_passages,
    mark_question,
    mark_unnamed,
    not_in_prompt,
    places,
)
from knowstream.cases.messages import Message, exact, read_messages, system_messages, tool_results
from knowstream.cases.rows import Row
from knowstream.cases.sentences import lines
from knowstream.cases.text import cut_out

Served = dict[str, Any]
SUMMARISE = "Summarise this text."  # the question of a row that has only documents and a response


def read_served(row: Row) -> Served | None:
    """None for a row that is to be put into our template."""
    if row.is_stored_case:
        return row.structure("served")
    name_columns(row)
    response, named = read_response(row), documents(row)
    question = row.text("question")
    results = [m for name in row.names("response") for m in tool_results(row, value_at(row, name))]
    is_answered = response is not None
    if row.get("messages"):
        form, messages = "messages", read_messages(row)
        if messages[-1]["role"] == "assistant":
            response = last_answer(row, messages.pop()["content"], response)
        else:
            messages += results
    elif is_answered and question and not named and (results or system_messages(row)):
        form, messages = "messages", [*system_messages(row), user_says(question), *results]
    elif is_whole_prompt(row, response, named):
        form, messages = "prompt", [user_says(exact(row, row.get("prompt"), "prompt"))]
    elif is_answered and question and holds_documents(question, named):
        form, messages = "prompt", [user_says(exact(row, row.get("question"), "question"))]
        question = None
    elif is_answered and (question or is_summary(row, named)):
        form, messages = "parts", []
    else:
        return None

    if form != "parts" and named and not mark_passages(row, messages, named):
        form, question = "parts", question or short_question(row, messages, named)
    if form == "parts":
        messages, is_named = [put_together(named, question or SUMMARISE)], bool(named)
    elif named:
        is_named = True
        mark_question(row, messages, question, is_named)
    else:
        is_named = mark_unnamed(row, messages, question)
    served = {"form": form, "messages": messages, "named": is_named, "response": response}
    if any(document.origin for document in named):
        served["origins"] = origins(texts_of(served, "context"), named, form == "parts")
    return served


def last_answer(row: Row, last: str, response: str | None) -> str | None:
    """The response of a row whose messages end with the assistant's."""
    is_named = row.names("response") == ["response"] or "response" in row.columns.names
    if is_named and response is not None and response.strip() != last.strip():
        raise row.error("its last message and its `response` are two answers; keep one")
    return None if "response" in row.columns.absent else last


def is_summary(row: Row, named: list[Document]) -> bool:
    """Whether the row has documents, and no column that is or could be a question."""
    could_be = row.fields.keys() & {*NAMES["question"].split()} or unread(row)
    return bool(named) and ("question" in row.columns.absent or not could_be)


def origins(texts: list[str], named: list[Document], is_in_order: bool) -> list[dict[str, str]]:
    """For each passage of the prompt, its document's. One document's text can hold another's."""
    if is_in_order:
        return [document.origin for document in named]
    longest_first = sorted(named, key=lambda document: -len(document.text))
    return [next(d.origin for d in longest_first if places(text, d.text)) for text in texts]


def user_says(text: str) -> Message:
    return {"role": "user", "content": text, "spans": {}}


def holds_documents(text: str, named: list[Document]) -> bool:
    return any(places(text, d.text) and len(d.text) < len(text.strip()) for d in named)


def is_whole_prompt(row: Row, response: str | None, named: list[Document]) -> bool:
    """Otherwise a `prompt` is a cloze fact, such as "Oslo is in"."""
    prompt = row.get("prompt")
    if not isinstance(prompt, str):
        return False
    if holds_documents(prompt, named):
        return True
    if row.get("attribute") or row.get("subject"):
        return False
    has_lines = "\n" in prompt.strip() and not (named or row.get("question") or read_answers(row))
    return response is not None or has_lines


def short_question(row: Row, messages: list[Message], named: list[Document]) -> str:
    """The user's last message. One of several lines may hold the documents in other words."""
    asked = [message["content"] for message in messages if message["role"] == "user"]
    if not asked or len(lines(asked[-1])) != 1:
        raise not_in_prompt(row, named[0].text)
    return asked[-1].strip()


def put_together(named: list[Document], question: str) -> Message:
    message = user_says("")
    texts = [("context", f"{title}: {text}" if title else text) for title, text, _ in named]
    for span, text in [*texts, ("query", question)]:
        start = len(message["content"]) + 2 * bool(message["content"])
        message["content"] = f"{message['content']}\n\n{text}" if start else text
        mark(message, span, (start, start + len(text)))
    return message


def texts_of(served: Served, span: str) -> list[str]:
    return [m["content"][a:b] for m in served["messages"] for a, b in m["spans"].get(span, [])]


def without_documents(served: Served) -> Served:
    """The same prompt with its passages' text taken out."""
    messages = []
    for message in served["messages"]:
        spans = message["spans"]
        content, spans = cut_out(message["content"], spans, spans.get("context", []))
        if served["named"] or content.strip():
            messages.append(message | {"content": content, "spans": spans})
    return {
        "form": served["form"],
        "messages": messages,
        "named": served["named"],
        "response": None,
    }
