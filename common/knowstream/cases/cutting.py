"""Shorten a passage by whole words, around the part that has to stay."""

from __future__ import annotations

import bisect
from collections.abc import Callable

from knowstream.data.text import mentions, words


def cut(passage: str, keep: list[str], fits: Callable[[str], bool], most: int) -> str | None:
    """The longest stretch that `fits`, of at most `most` words, with the first mention of `keep` in
    its middle; without a mention, from the passage's start. None if not even that fits."""
    found = words(passage)
    if not found:
        return None
    start, end = next(iter(mentions(passage, keep)), (0, found[0].end))
    first = bisect.bisect_left(found, start, key=lambda word: word.start)
    length = bisect.bisect_right(found, end, key=lambda word: word.end) - first

    def stretch(size: int) -> str:
        at = max(min(first - (size - length) // 2, len(found) - size), 0)
        return passage[found[at].start : found[at + size - 1].end]

    sizes = range(length, min(len(found), most) + 1)
    fitting = bisect.bisect_left(sizes, True, key=lambda size: not fits(stretch(size)))
    return stretch(sizes[fitting - 1]) if fitting else None
