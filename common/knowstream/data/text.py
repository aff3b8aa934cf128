"""Whether and where a text contains an answer.

DPR's rule (Karpukhin et al., 2020): the answer is a run of whole tokens, where a token is a run of
letters and digits or one other visible character. Case and accents are ignored.
"""

from __future__ import annotations

import functools
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import regex

# Chinese and Japanese put no spaces between words, so each of their characters is a token.
TOKEN = regex.compile(r"(?V1)[[\p{L}\p{N}\p{M}]--[\p{Han}\p{Hiragana}\p{Katakana}]]+|[^\p{Z}\p{C}]")
# Latin, Greek and Cyrillic accents go; the marks of other scripts tell words apart, and stay.
FOLD = {**dict.fromkeys(range(0x300, 0x370)), 0x2018: "'", 0x2019: "'", 0x201C: '"', 0x201D: '"'}

Range = tuple[int, int]


class Word(NamedTuple):
    text: str  # without case and accents
    start: int
    end: int


def tidy(text: str) -> str:
    """Composed accents, single plain spaces, Unix line ends, nothing blank at either end."""
    text = regex.sub(r"[\ufeff\u200b\p{Cs}]", "", unicodedata.normalize("NFC", text))
    return "\n".join(" ".join(line.split()) for line in text.strip().splitlines())


def fold(text: str) -> str:
    return unicodedata.normalize("NFD", text).translate(FOLD).casefold()


@functools.lru_cache(maxsize=4096)
def words(text: str) -> tuple[Word, ...]:
    return tuple(Word(fold(match[0]), *match.span()) for match in TOKEN.finditer(text))


def folded(text: str) -> tuple[str, ...]:
    return tuple(word.text for word in words(text))


def mentions(text: str, aliases: Iterable[str]) -> list[Range]:
    """Where the text holds an alias: in one pass from the left, longest alias first."""
    wanted = {folded(alias) for alias in aliases} - {()}
    firsts = {alias[0] for alias in wanted}
    if not any(map(fold(text).__contains__, firsts)):  # far cheaper than splitting the text
        return []
    lengths = sorted({len(alias) for alias in wanted}, reverse=True)
    places, tokens = words(text), folded(text)
    ranges, free = [], 0
    for at, token in enumerate(tokens):
        if at < free or token not in firsts:
            continue
        for length in lengths:
            if at + length <= len(tokens) and tokens[at : at + length] in wanted:
                free = at + length
                ranges.append((places[at].start, places[free - 1].end))
                break
    return ranges


def contains(text: str, aliases: Iterable[str]) -> bool:
    return bool(mentions(text, aliases))


def starts_with(text: str, aliases: Iterable[str]) -> bool:
    return any(start == 0 for start, _ in mentions(text, aliases))


def stated(text: str, aliases: Iterable[str]) -> str | None:
    """The longest alias that the text holds, spelled as it is there."""
    return max((text[start:end] for start, end in mentions(text, aliases)), key=len, default=None)


def replace(text: str, aliases: Iterable[str], replacement: str) -> str:
    for start, end in reversed(mentions(text, aliases)):
        text = text[:start] + replacement + text[end:]
    return text


def has_word(text: str) -> bool:
    return any(character.isalnum() for character in text)
