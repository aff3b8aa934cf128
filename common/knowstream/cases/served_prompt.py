"""Write a served case's prompt for one model, and place its spans in that."""

from __future__ import annotations

import re
from typing import Any

import jinja2

from knowstream.cases.case import Case, Unbuildable
from knowstream.cases.messages import Message
from knowstream.cases.prompts import add_further_spans, open_reply
from knowstream.cases.text import Range

STAND_IN = re.compile(r"\U0010fffd(\d+)\U0010fffd")  # for a message's text: a private character


def write_served_prompt(case: Case, tokenizer: Any, chat: bool) -> None:
    """Messages go into the model's chat template, if it has one; a whole prompt with `chat`."""
    messages = case.served["messages"]
    case.chat = bool(tokenizer.chat_template) and (chat or case.served["form"] != "prompt")
    if case.chat:
        case.prompt, starts = in_chat(messages, tokenizer)
    else:
        contents = [message["content"] for message in messages]
        case.prompt = "\n\n".join(contents)
        starts = [sum(len(text) + 2 for text in contents[:index]) for index in range(len(contents))]
    spans: dict[str, list[Range]] = {}
    for message, start in zip(messages, starts, strict=True):
        text = message["content"]
        body = [(len(text) - len(text.lstrip()), len(text.rstrip()))] if text.strip() else []
        for name, ranges in {**message["spans"], "body": body}.items():
            for a, b in ranges:
                spans.setdefault(name, []).append((start + a, start + b))
    case.spans = spans
    add_further_spans(case)


def in_chat(messages: list[Message], tokenizer: Any) -> tuple[str, list[int]]:
    """The prompt, and where each message's content begins in it.

    A short message could also match the template's own words. So the template first gets a stand-in
    for each, with the same white space around it, which some templates trim.
    """
    turns = [{name: value for name, value in m.items() if name != "spans"} for m in messages]
    texts = [turn["content"].strip() for turn in turns]
    marked = [
        turn
        | {"content": turn["content"].replace(text, f"\U0010fffd{index}\U0010fffd" * bool(text), 1)}
        for index, (turn, text) in enumerate(zip(turns, texts, strict=True))
    ]
    try:
        rendered, skeleton = open_reply(turns, tokenizer), open_reply(marked, tokenizer)
    except (jinja2.TemplateError, TypeError) as error:
        raise Unbuildable(f"the model's chat template refuses these messages: {error}") from None
    prompt, starts = "", {index: 0 for index, text in enumerate(texts) if not text}
    for place, piece in enumerate(STAND_IN.split(skeleton)):
        if place % 2:
            index, piece = int(piece), texts[int(piece)]
            starts[index] = len(prompt) - turns[index]["content"].index(piece)
        prompt += piece
    if prompt != rendered or len(starts) < len(turns):
        raise Unbuildable("the model's chat template rewrites or drops one of the messages")
    return prompt, [starts[index] for index in range(len(turns))]
