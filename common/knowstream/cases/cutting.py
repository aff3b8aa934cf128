"""Shorten a passage by whole words, around the part that has to stay."""

from __future__ import annotations

import bisect
from collections.abc import Callable

from knowstream.cases.text import Range, mentions, words


def cut(passage: str, keep: list[str], fits: Callable[[str], bool], most: int) -> str | None:
    kept = kept_range(passage, keep, fits, most)
    return passage[slice(*kept)] if kept else None


def kept_range(text: str, keep: list[str], fits: Callable[[str], bool], most: int) -> Range | None:
    """The longest part of the text that `fits` and has at most `most` words, or None. It is
    centred on the first mention of `keep`, or starts where the text does if there is none."""
    tokens = words(text)
    if not tokens:
        return None
    start, end = next(iter(mentions(text, keep)), (0, tokens[0].end))
    first = bisect.bisect_left(tokens, start, key=lambda word: word.start)
    length = bisect.bisect_right(tokens, end, key=lambda word: word.end) - first

    def stretch(size: int) -> Range:
        at = max(min(first - (size - length) // 2, len(tokens) - size), 0)
        return tokens[at].start, tokens[at + size - 1].end

    sizes = range(length, min(len(tokens), most) + 1)
    fitting = bisect.bisect_left(
        sizes, True, key=lambda size: not fits(text[slice(*stretch(size))])
    )
    return stretch(sizes[fitting - 1]) if fitting else None
