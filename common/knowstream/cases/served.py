"""A served case has the user's own prompt. This finds its question and its passages in that.

`Case.served` holds
    form      "messages"; "prompt" for a whole prompt; or "parts" if the row has only its question
              and passages, which are then put one after the other
    messages  each with the `spans` that lie in its content
    named     whether the row gives its passages apart. If not, every other line is one
    response  the one that was served, or None if the model is to answer
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from knowstream.cases.answers import read_answers
from knowstream.cases.messages import (
    Message,
    documents,
    exact,
    name_log_columns,
    read_messages,
    read_response,
)
from knowstream.cases.rows import Row
from knowstream.cases.sentences import lines, sentences
from knowstream.cases.text import Range, cut_out

Served = dict[str, Any]
LABELLED_QUESTION = re.compile(
    r"(?im)(?:\b(?:question|query)|^q)\**:\**\s*(\S.*?)"
    r"(?=\s+answer:\s*\Z|\s+(?:context|documents?|passages?):|\s*$)"
    r"|<(?:question|query)>\s*(\S.*?)\s*</(?:question|query)>"
)
ASKS = re.compile(r"[?\uff1f\u061f]\W*\Z")
CUE = re.compile(r"(?i)(?:^|(?<=\s))(?:answer|output|response|a)\s*:(?=\s*\Z)")
TITLE_REACH = 24  # characters between a passage's title and its text, at most


def read_served(row: Row) -> Served | None:
    """None for a row that is to be put into our template."""
    if "origin" in row.fields and "spans" in row.fields:  # a line of a run's cases.jsonl
        return row.structure("served")
    name_log_columns(row)
    response = read_response(row)
    if row.get("messages"):
        form, messages = "messages", read_messages(row)
        if messages[-1]["role"] == "assistant":
            last = messages.pop()["content"]
            if response is not None and response.strip() != last.strip():
                raise row.error("its last message and its `response` are two answers; keep one")
            response = last
    elif is_whole_prompt(row, response):
        form, messages = "prompt", [user_says(exact(row, row.get("prompt"), "prompt"))]
    elif response is not None and row.get("question"):
        form, messages = "parts", []
    else:
        return None
    for message in messages:
        message["spans"] = {}
    named = documents(row)
    if form == "parts" or not mark_passages(row, messages, named):
        form, messages = "parts", [put_together(row, named)]
    else:
        mark_question(row, messages, bool(named))
    return {"form": form, "messages": messages, "named": bool(named), "response": response}


def user_says(text: str) -> Message:
    return {"role": "user", "content": text, "spans": {}}


def is_whole_prompt(row: Row, response: str | None) -> bool:
    """Otherwise a `prompt` is a cloze fact, such as "Oslo is in"."""
    prompt = row.get("prompt")
    if not isinstance(prompt, str):
        return False
    named = documents(row)
    if any(places(prompt, text) and len(text) < len(prompt.strip()) for _, text in named):
        return True
    if row.get("attribute") or row.get("subject"):
        return False
    has_lines = "\n" in prompt.strip() and not (named or row.get("question") or read_answers(row))
    return response is not None or has_lines


def places(text: str, sought: str) -> list[Range]:
    """Where a text stands in another, whatever white space each has."""
    letters = [at for at, letter in enumerate(text) if not letter.isspace()]
    matches = re.finditer(re.escape("".join(sought.split())), "".join(text[at] for at in letters))
    return [(letters[m.start()], letters[m.end() - 1] + 1) for m in matches if m[0]]


def is_free(message: Message, place: Range) -> bool:
    taken = (other for ranges in message["spans"].values() for other in ranges)
    return not any(place[0] < end and start < place[1] for start, end in taken)


def free_places(messages: list[Message], sought: str) -> list[tuple[Message, Range]]:
    """Where a text stands outside of all spans, from the last message to the first."""
    every = ((m, place) for m in reversed(messages) for place in places(m["content"], sought))
    return [(message, place) for message, place in every if is_free(message, place)]


def mark(message: Message, span: str, place: Range) -> None:
    message["spans"][span] = sorted([*message["spans"].get(span, []), place])


def mark_passages(row: Row, messages: list[Message], named: list[tuple[str, str]]) -> bool:
    """False if the prompt holds none of them, and so is not the whole of what was sent."""
    missing = []
    for title, text in sorted(named, key=lambda passage: -len(passage[1])):  # one may hold another
        if not any(places(message["content"], text) for message in messages):
            missing.append(text)
        every = free_places(messages, text)
        every = [at for at in every if at[0]["role"] != "assistant"] or every  # it only quotes them
        if len(every) > named.count((title, text)):
            row.warn_once(
                "passage twice",
                f"the passage {text[:40]!r} stands in the prompt {len(every)} times, and each "
                "counts as a passage",
            )
        for message, (start, end) in every:
            before = [
                a for a, b in places(message["content"][:start], title) if b > start - TITLE_REACH
            ]
            titled = (min(before, default=start), end)
            mark(message, "context", titled if is_free(message, titled) else (start, end))
    if missing and len(missing) == len(named) and row.get("question"):
        row.warn_once(
            "passages outside",
            "the prompt holds none of the row's passages as they are written, so such rows are "
            "read as their passages and then their question. To keep the prompt, give no passages",
        )
        return False
    if missing:
        raise row.error(
            f"the passage {missing[0][:40]!r} is not in the prompt; give it as it stands there, or "
            "give no passages"
        )
    return True


def put_together(row: Row, named: list[tuple[str, str]]) -> Message:
    message = user_says("")
    texts = [("context", f"{title}: {text}" if title else text) for title, text in named]
    for span, text in [*texts, ("query", row.text("question") or "")]:
        start = len(message["content"]) + 2 * bool(message["content"])
        message["content"] = f"{message['content']}\n\n{text}" if start else text
        mark(message, span, (start, start + len(text)))
    return message


def mark_question(row: Row, messages: list[Message], is_named: bool) -> None:
    """Also marks a closing cue, and the passages if the row names none."""
    asking = [message for message in messages if message["role"] == "user"]
    if not asking or not lines(asking[-1]["content"]):
        raise row.error("the prompt has no question; end `messages` with what the user asked")
    if (cue := CUE.search(messages[-1]["content"])) and is_free(messages[-1], cue.span()):
        mark(messages[-1], "answer_prompt", cue.span())
    given = free_places(asking, row.text("question") or "")
    if row.get("question") and not given:
        row.warn_once("question outside", "the `question` is not in the prompt, and is not used")
    labelled = {
        m.start(m.lastindex or 0) for m in LABELLED_QUESTION.finditer(asking[-1]["content"])
    }
    given.sort(key=lambda at: at[0] is not asking[-1] or at[1][0] not in labelled)
    message, place = given[0] if given else (asking[-1], likely_question(row, asking[-1], is_named))
    mark(message, "query", place)
    if not is_named:
        for other in messages:
            for line in [*free_lines(other)]:
                mark(other, "context", line)


def likely_question(row: Row, message: Message, is_named: bool) -> Range:
    """In the user's last message: what follows "Question:", else all of it if the passages are
    elsewhere, else a sentence that asks, else the last sentence."""
    text, free = message["content"], [*free_lines(message)]
    if not free:
        raise row.error("the user's last message has passages but no question; add a `question`")
    said = [(start + a, start + b) for start, end in free for a, b in sentences(text[start:end])]
    labelled = [match.span(match.lastindex or 0) for match in LABELLED_QUESTION.finditer(text)]
    whole = [(free[0][0], free[-1][1])] * (is_named and "context" not in message["spans"])
    asking = [(start, end) for start, end in said if ASKS.search(text[start:end])]
    likely = [at for at in labelled if is_free(message, at)] or whole or asking or said
    # Among unnamed documents, a question mark or a "Q:" may well be a document's.
    is_plain = is_named or len(said) == 1 or re.search(r"(?i)\b(question|query)\**[:>]", text)
    if len(likely) > 1 or not is_plain:
        row.warn_once(
            "question guessed",
            f"{text[slice(*likely[-1])][:60]!r} is taken as the question. If that is wrong, give "
            "such rows a `question`",
        )
    return likely[-1]


def free_lines(message: Message) -> Iterator[Range]:
    """The lines, or parts of lines, that are in no span and are not the question's label."""
    text, taken = message["content"], [at for ranges in message["spans"].values() for at in ranges]
    for start, end in message["spans"].get("query", []):
        taken += [m.span() for m in LABELLED_QUESTION.finditer(text) if m.start() < start < m.end()]
        taken.append((start, end))
    free = 0
    for start, end in [*sorted(taken), (len(text), len(text))]:
        yield from ((free + a, free + b) for a, b in lines(text[free:start]))
        free = max(free, end)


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
    return served | {"messages": messages, "response": None}
