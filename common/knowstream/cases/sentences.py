"""Where a text's sentences stand, and which of its characters are Markdown or citations.

The libraries pyromark (pulldown-cmark) and sentencex parse the Markdown and split the sentences.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import pyromark
import sentencex

from knowstream.cases.language import language_of
from knowstream.cases.text import Range, has_word

LINE = re.compile(r"\S(?:[^\n]*\S)?")
ITEM = re.compile(r"(\d{1,3})[.)](?!\S)")
ANSWER = re.compile(r"\d{4,}\.|\d+\.(?=\s*\Z)")  # such as "1998.", which Markdown takes for an item
JSON = re.compile(r'\s*[\[{][\[{\s]*"')
JSON_MARKS = str.maketrans('"{[]}', "    \n")
MARKDOWN = (
    pyromark.Options.ENABLE_TABLES
    | pyromark.Options.ENABLE_STRIKETHROUGH
    | pyromark.Options.ENABLE_TASKLISTS
)
# What a Markdown parser takes for text, though it says nothing about the world.
CITATION = re.compile(
    r"""(?ix)
      \[ [^\[\]"\n]* \] | \u3010 [^\u3011\n]* \u3011           # [1] or [report.pdf]
    | \( (?:sources?:|see:|pp?\.\ ?\d|page\ \d) [^()\n]* \)    # (Source: the report)
    | (?m:^\ *(?:sources?|references?|citations?|step\ \d+)\ *:)
    | \b (?:passage|doc|document|source|chunk)s? [ _]? \#? \d+ (?: (?:,?\ and\ |,\ ?|-) \d\d? )* \b
    | https?://\S*[^\s.,;:)]
    | (?<![\w./-]) [\w./-]+ \.(?:pdf|md|txt|html?|docx?) \b (?:\#\S*\w | ,?\ (?:page|p\.)\ ?\d+)?
    | \b (?:based\ on | according\ to | as\ (?:stated|mentioned)\ in) \ the\ (?:given\ |provided\ )?
      (?:context|passages?|documents?|sources?|information|text) (?:\ (?:given|provided))? (?=[,.:])
    | </?[a-z][^<>\n]*> | &\#?\w+;                             # HTML
    """
)


def lines(text: str, *within: int) -> list[Range]:
    """The lines that hold a word, without the white space around them. `within` is the start and
    the end of the part that is searched, if that is not the whole text."""
    return [line.span() for line in LINE.finditer(text, *within) if has_word(line[0])]


def events(text: str) -> Iterator[tuple[str, Any, Range]]:
    """The Markdown parser's events. Each has its kind, its content, and its range in characters."""
    at = [index for index, letter in enumerate(text) for _ in letter.encode()] + [len(text)]
    event: Any
    for event, place in pyromark.events_with_range(text, options=MARKDOWN):
        kind, content = (event, None) if isinstance(event, str) else next(iter(event.items()))
        yield kind, content, (at[place["start"]], at[place["end"]])


def claims_only(response: str) -> str:
    """The response with spaces in the place of its Markdown, its links and its citations."""
    kept = [letter if letter == "\n" else " " for letter in response]
    link_end = 0
    for kind, content, (start, end) in events(response):
        if kind == "Start" and ("Link" in content or "Image" in content):
            link_end = max(link_end, end)
        elif kind in ("Text", "Code", "Html") and start >= link_end:
            kept[start:end] = response[start:end]
        elif kind == "Start" and content == "Item" and (number := ANSWER.match(response, start)):
            kept[start : number.end()] = number[0]
    return CITATION.sub(lambda citation: " " * len(citation[0]), "".join(kept))


def unwrapped(document: str) -> str:
    """The document with spaces for the line breaks inside its paragraphs, such as a PDF has. In
    JSON the brackets and quotation marks go too, since sentencex splits nothing inside them."""
    letters = [*document]
    for kind, _, (start, end) in events(document):
        if kind == "SoftBreak":
            letters[start:end] = " " * (end - start)
    text = "".join(letters)
    return text.translate(JSON_MARKS) if JSON.match(text) else text


def split(text: str) -> list[Range]:
    """The sentences that hold a word. A line break ends one. An item's number goes with it."""
    ranges: list[Range] = []
    language = language_of(text)  # for its abbreviations and ordinals, which end no sentence
    for start, end in lines(text):
        for boundary in sentencex.get_sentence_boundaries(language, text[start:end]):
            first = start + boundary["start_index"]
            for a, b in lines(boundary["text"]):
                is_item = ranges and ranges[-1][0] >= start and ITEM.fullmatch(text, *ranges[-1])
                ranges.append((ranges.pop()[0] if is_item else first + a, first + b))
    return ranges


def sentences(document: str) -> list[Range]:
    """The sentences of a document. They can run over the line breaks inside a paragraph."""
    return split(unwrapped(document))


def response_sentences(response: str) -> list[Range]:
    """The sentences of a response. Markdown or a citation alone makes none."""
    claims = claims_only(response)
    ranges: list[Range] = []
    for start, end in split(claims):
        # Marks that touch the sentence, such as those of bold print, are shown with it.
        earliest = ranges[-1][1] if ranges else 0
        while start > earliest and claims[start - 1] == " " and not response[start - 1].isspace():
            start -= 1
        while claims[end : end + 1] == " " and not response[end].isspace():
            end += 1
        ranges.append((start, end))
    return ranges


def item_numbers(text: str) -> list[Range]:
    """Where the numbers 1, 2, 3 and so on open a list's items. They say nothing themselves."""
    numbers, last = [], 0
    for start, end in split(text):
        if (item := ITEM.match(text, start)) and item.end() < end and int(item[1]) in (1, last + 1):
            numbers.append(item.span(1))
            last = int(item[1])
    return numbers
