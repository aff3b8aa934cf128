"""Where a text's sentences stand, by the library sentencex. A line break always ends one."""

from __future__ import annotations

import re

import sentencex

from knowstream.cases.text import Range, has_word

LINE = re.compile(r"\S(?:[^\n]*\S)?")
ITEM = re.compile(r"(\d{1,3})[.)](?!\S)")


def lines(text: str) -> list[Range]:
    """The lines that hold a word, without the white space around them."""
    return [line.span() for line in LINE.finditer(text) if has_word(line[0])]


def sentences(text: str) -> list[Range]:
    """The sentences that hold a word. Abbreviations are English ones, and full stops any script's.
    The number of a list's item goes with that item."""
    ranges: list[Range] = []
    for start, end in lines(text):
        for boundary in sentencex.get_sentence_boundaries("en", text[start:end]):
            first = start + boundary["start_index"]
            for a, b in lines(boundary["text"]):
                is_item = ranges and ranges[-1][0] >= start and ITEM.fullmatch(text, *ranges[-1])
                ranges.append((ranges.pop()[0] if is_item else first + a, first + b))
    return ranges


def item_numbers(text: str) -> list[Range]:
    """Where the numbers 1, 2, 3 and so on open a list's items. They say nothing themselves."""
    numbers, last = [], 0
    for start, end in sentences(text):
        if (item := ITEM.match(text, start)) and item.end() < end and int(item[1]) in (1, last + 1):
            numbers.append(item.span(1))
            last = int(item[1])
    return numbers
