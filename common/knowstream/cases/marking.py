"""Find the question and the documents in a served prompt's messages, and mark them as spans."""

from __future__ import annotations

import re

from knowstream.cases.logs import Document
from knowstream.cases.messages import Message
from knowstream.cases.rows import Row
from knowstream.cases.sentences import lines, sentences, split
from knowstream.cases.text import Range

LABELLED_QUESTION = re.compile(
    r"(?im)(?:\b(?:question|query)|^q)\**:\**\s*(\S.*?)"
    r"(?=\s+answer:\s*\Z|\s+(?:context|documents?|passages?):|\s*$)"
    r"|<(?:question|query)>\s*(\S.*?)\s*</(?:question|query)>"
)
ASKS = re.compile(r"[?\uff1f\u061f]\W*\Z")
CUE = re.compile(r"(?i)(?:^|(?<=\s))(?:answer|output|response|a)\s*:(?=\s*\Z)")
TITLE_REACH = 24  # characters between a passage's title and its text, at most
# How a prompt can set its documents apart: by tags, the innermost first, or by numbering them.
TAGS = ("document_content", "document", "doc", "passage", "chunk", "documents", "context")
NUMBERED = re.compile(
    r"(?im)^ *(?:\[\d+\]:?|\[?(?:document|doc|passage|source|chunk|context) ?\[?\d+[\]:]+)"
)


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
    for message in messages:
        message["spans"] = {}  # a tool's result is no document then, unless the row names it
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


def has_documents(messages: list[Message]) -> bool:
    return any("context" in message["spans"] for message in messages)


def mark_unnamed(row: Row, messages: list[Message], question: str | None) -> bool:
    """Marks the question and the documents of a row that names none. True if tools or tags set
    those apart beyond doubt."""
    if not has_documents(messages):
        mark_tagged(messages)
    is_named = has_documents(messages)
    mark_question(row, messages, question, is_named)
    mark_numbered(messages)
    if not has_documents(messages):
        mark_lines(row, messages)
    return is_named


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
    for message in (message for message in messages if message["role"] != "assistant"):
        text, ranges = message["content"], []
        for start, end in free_ranges(message):
            labels = [*NUMBERED.finditer(text, start, end)]
            ends = [*(label.start() for label in labels[1:]), end]
            for label, until in zip(labels, ends, strict=False):
                if inside := lines(text, label.end(), until):
                    ranges.append((inside[0][0], inside[-1][1]))
        free = sum(end - start for start, end in free_lines(message))
        if 2 * sum(b - a for a, b in ranges) >= free:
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
    if has_documents(messages):
        row.warn_once(
            "lines",
            "nothing says which part of the prompt is documents, so every line but the question "
            "counts as one, instructions too. To name the documents, give such rows `passages`",
        )


def mark_question(row: Row, messages: list[Message], question: str | None, is_named: bool) -> None:
    """Also marks a closing cue. If the user sent only documents, an instruction stands in."""
    asking = [message for message in messages if message["role"] == "user"]
    if not asking or not lines(asking[-1]["content"]):
        raise row.error("the prompt has no question; end `messages` with what the user asked")
    if not free_lines(asking[-1]):
        asking = [m for m in messages if m["role"] in ("system", "user") and free_lines(m)]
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
    text, free = message["content"], free_lines(message)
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


def free_lines(message: Message) -> list[Range]:
    return [line for free in free_ranges(message) for line in lines(message["content"], *free)]
