"""A served case has the user's own prompt. This finds its question and its passages in that.

`Case.served` holds
    form      "messages"; "prompt" for a whole prompt; or "parts" if the row has only its question
              and passages, which are then put one after the other
    messages  each with the `spans` that lie in its content
    named     whether the row says which texts are its passages. If not, they are looked for
    origins   each passage's `file` and `page`, if the row has any
    response  the one that was served, or None if the model is to answer
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from knowstream.cases.answers import read_answers
from knowstream.cases.logs import Document, documents, name_columns, read_response, unread, value_at
from knowstream.cases.messages import Message, exact, read_messages, system_messages, tool_results
from knowstream.cases.rows import Row
from knowstream.cases.sentences import lines, sentences, split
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
SUMMARISE = "Summarise this text."  # the question of a row that has only documents and a response
# How a prompt can set its documents apart: by tags, the innermost first, or by numbering them.
TAGS = ("document_content", "document", "doc", "passage", "chunk", "documents", "context")
NUMBERED = re.compile(
    r"(?im)^ *(?:\[\d+\]:?|\[?(?:document|doc|passage|source|chunk|context) ?\[?\d+[\]:]+)"
)


def read_served(row: Row) -> Served | None:
    """None for a row that is to be put into our template."""
    if "origin" in row.fields and "spans" in row.fields:  # a line of a run's cases.jsonl
        return row.structure("served")
    name_columns(row)
    response, named = read_response(row), documents(row)
    question = row.text("question")
    results = [m for name in row.names("response") for m in tool_results(row, value_at(row, name))]
    if row.get("messages"):
        form, messages = "messages", read_messages(row)
        if messages[-1]["role"] == "assistant":
            response = last_answer(row, messages.pop()["content"], response)
        else:
            messages += results
    elif response is not None and question and not named and (results or system_messages(row)):
        form, messages = "messages", [*system_messages(row), user_says(question), *results]
    elif is_whole_prompt(row, response, named):
        form, messages = "prompt", [user_says(exact(row, row.get("prompt"), "prompt"))]
    elif response is not None and question and holds_documents(question, named):
        form, messages = "prompt", [user_says(exact(row, row.get("question"), "question"))]
        question = None
    elif response is not None and (question or is_summary(row, named)):
        form, messages = "parts", []
    else:
        return None
    if named and form != "parts":
        for message in messages:
            message["spans"] = {}
        if not mark_passages(row, messages, named):
            form, question = "parts", question or short_question(row, messages, named)
    if form == "parts":
        messages = [put_together(named, question or SUMMARISE)]
    elif not named and not any(message["spans"] for message in messages):
        mark_tagged(messages)
    is_named = any("context" in message["spans"] for message in messages)
    if form != "parts":
        mark_question(row, messages, question, is_named)
    if form != "parts" and not named:
        mark_numbered(messages)
        if not any("context" in message["spans"] for message in messages):
            mark_lines(row, messages)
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
    could_be = row.names("question") or unread(row)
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


def mark_passages(row: Row, messages: list[Message], named: list[Document]) -> bool:
    """False if the prompt holds none of them, and so is not the whole of what was sent."""
    missing = []
    for title, text, _ in sorted(named, key=lambda d: -len(d.text)):  # one may hold another
        if not any(places(message["content"], text) for message in messages):
            missing.append(text)
        every = free_places(messages, text)
        every = [at for at in every if at[0]["role"] != "assistant"] or every  # it only quotes them
        if len(every) > sum((d.title, d.text) == (title, text) for d in named):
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
    if len(missing) == len(named):
        row.warn_once(
            "passages outside",
            "the prompt holds none of the row's passages as they are written, so such rows are "
            "read as their passages and then their question. To keep the prompt, add --columns "
            "passages=none",
        )
        return False
    if missing:
        raise not_in_prompt(row, missing[0])
    return True


def not_in_prompt(row: Row, text: str) -> Exception:
    return row.error(
        f"the passage {text[:40]!r} is not in the prompt; give it as it stands there, or add "
        "--columns passages=none"
    )


def short_question(row: Row, messages: list[Message], named: list[Document]) -> str:
    """The user's last message. One of several lines may hold the documents in other words."""
    asked = [message["content"] for message in messages if message["role"] == "user"]
    if not asked or len(lines(asked[-1])) != 1:
        raise not_in_prompt(row, named[0].text)
    return asked[-1].strip()


def mark_tagged(messages: list[Message]) -> None:
    """Marks what stands between tags such as <document> and </document>."""
    for tag in TAGS:
        pattern = re.compile(rf"(?is)<{tag}(?:\s[^>]*)?>\s*((?:(?!</?{tag}\b).)*?)\s*</{tag}>")
        found = [(m, match) for m in messages for match in pattern.finditer(m["content"])]
        found = [(message, match) for message, match in found if lines(match[1])]
        for message, match in found:
            mark(message, "context", match.span(1))
        if found:
            return


def mark_numbered(messages: list[Message]) -> None:
    """Marks the documents that open with a label such as [1], each up to the next label or the
    question. If they are less than half of a message, its labels may be a document's footnotes."""
    for message in messages:
        text, ranges = message["content"], []
        for start, end in free_ranges(message):
            labels = [*NUMBERED.finditer(text, start, end)]
            ends = [*(label.start() for label in labels[1:]), end]
            for label, until in zip(labels, ends, strict=False):
                if inside := lines(text[label.end() : until]):
                    ranges.append((label.end() + inside[0][0], label.end() + inside[-1][1]))
        free = sum(end - start for start, end in free_lines(message))
        if message["role"] != "assistant" and 2 * sum(b - a for a, b in ranges) >= free:
            for place in ranges:
                mark(message, "context", place)


def mark_lines(row: Row, messages: list[Message]) -> None:
    """Marks every line that is free. Lines that share a sentence are one passage. An earlier answer
    is no document, since it may be invented too."""
    for message in (message for message in messages if message["role"] != "assistant"):
        for start, end in free_ranges(message):
            text = message["content"][start:end]
            ranges: list[Range] = []
            inside = sentences(text)
            for a, b in lines(text):
                if any(first < a < last for first, last in inside):
                    a = ranges.pop()[0] if ranges else a
                ranges.append((a, b))
            for a, b in ranges:
                mark(message, "context", (start + a, start + b))
    if any("context" in message["spans"] for message in messages):
        row.warn_once(
            "lines",
            "nothing says which part of the prompt is documents, so every line but the question "
            "counts as one, instructions too. To name the documents, give such rows `passages`",
        )


def put_together(named: list[Document], question: str) -> Message:
    message = user_says("")
    texts = [("context", f"{title}: {text}" if title else text) for title, text, _ in named]
    for span, text in [*texts, ("query", question)]:
        start = len(message["content"]) + 2 * bool(message["content"])
        message["content"] = f"{message['content']}\n\n{text}" if start else text
        mark(message, span, (start, start + len(text)))
    return message


def mark_question(row: Row, messages: list[Message], question: str | None, is_named: bool) -> None:
    """Also marks a closing cue. If the user sent only documents, an instruction stands in."""
    asking = [message for message in messages if message["role"] == "user"]
    if not asking or not lines(asking[-1]["content"]):
        raise row.error("the prompt has no question; end `messages` with what the user asked")
    if not any(free_lines(asking[-1])):
        asking = [m for m in messages if m["role"] in ("system", "user") and any(free_lines(m))]
    if not asking:
        raise row.error("the prompt has passages but no question or instruction; add a `question`")
    if (cue := CUE.search(messages[-1]["content"])) and is_free(messages[-1], cue.span()):
        mark(messages[-1], "answer_prompt", cue.span())
    given = free_places(asking, question or "")
    if question and not given:
        row.warn_once("question outside", "the `question` is not in the prompt, and is not used")
    labelled = {
        m.start(m.lastindex or 0) for m in LABELLED_QUESTION.finditer(asking[-1]["content"])
    }
    given.sort(key=lambda at: at[0] is not asking[-1] or at[1][0] not in labelled)
    message, place = given[0] if given else (asking[-1], likely_question(row, asking[-1], is_named))
    mark(message, "query", place)


def likely_question(row: Row, message: Message, is_named: bool) -> Range:
    """In the user's last message: what follows "Question:", else all of it if the passages are
    elsewhere, else a sentence that asks, else the last sentence."""
    text, free = message["content"], [*free_lines(message)]
    if not free:
        raise row.error("the user's last message has a cue but no question; add a `question`")
    said = [(start + a, start + b) for start, end in free for a, b in split(text[start:end])]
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


def free_ranges(message: Message) -> list[Range]:
    """The stretches of a message that are in no span and are not the question's label."""
    text, taken = message["content"], [at for ranges in message["spans"].values() for at in ranges]
    for start, end in message["spans"].get("query", []):
        taken += [m.span() for m in LABELLED_QUESTION.finditer(text) if m.start() < start < m.end()]
        taken.append((start, end))
    ranges = []
    free = 0
    for start, end in [*sorted(taken), (len(text), len(text))]:
        ranges.append((free, max(free, start)))
        free = max(free, end)
    return ranges


def free_lines(message: Message) -> Iterator[Range]:
    for start, end in free_ranges(message):
        yield from ((start + a, start + b) for a, b in lines(message["content"][start:end]))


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
