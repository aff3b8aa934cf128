"""Where a text's sentences stand, by the library sentencex. A line break always ends one."""

from __future__ import annotations

import re

import sentencex

from knowstream.data.text import Range, has_word

LINE = re.compile(r"\S(?:[^\n]*\S)?")


def lines(text: str) -> list[Range]:
    """The lines that hold a word, without the white space around them."""
    return [line.span() for line in LINE.finditer(text) if has_word(line[0])]


def sentences(text: str) -> list[Range]:
    """The sentences that hold a word. Abbreviations are English ones, and full stops any script's."""
    ranges = []
    for start, end in lines(text):
        for boundary in sentencex.get_sentence_boundaries("en", text[start:end]):
            first = start + boundary["start_index"]
            ranges += [(first + a, first + b) for a, b in lines(boundary["text"])]
    return ranges
