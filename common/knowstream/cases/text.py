"""Whether and where a text contains an answer.

DPR's rule (Karpukhin et al., 2020): the answer is a run of whole tokens, where a token is a run of
letters and digits or one other visible character. Case and accents are ignored. `TOKEN` extends
that to numbers, and to scripts in which a word does not stand between spaces.
"""

from __future__ import annotations

import functools
import unicodedata
from collections.abc import Iterable
from itertools import accumulate, compress
from typing import NamedTuple

import regex

IDEOGRAPH = r"[\p{Han}\p{Hiragana}\p{Katakana}\u30fc]"
SOUTHEAST_ASIAN = r"[[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]--\p{N}]"
SPACELESS = rf"[{IDEOGRAPH}{SOUTHEAST_ASIAN}]"
LETTER = rf"[[\p{{L}}\p{{N}}\p{{M}}]--[{SPACELESS}\p{{Hangul}}]]"
# The syllables of Korean's particles and of its endings for "to be" and "to do".
KOREAN_ENDING = "[이가은는을를의에서와과도만로으라였었입니다인부터까지보처럼"
KOREAN_ENDING += "께한테랑나며고요야들게써하했해된되됐습]"
# Arabic's "and", "so", "with", "like", "for" and "the", which are written onto the next word.
ARABIC_PREFIX = r"(?:[\u0648\u0641\u0628\u0643\u0644]|\u0627\p{M}*\u0644)\p{M}*+"
TOKEN = regex.compile(
    rf"""(?xV1)
      (?=[^\0-\x7f]) (?:
          (?={SPACELESS}) \X                                     # one character as readers see it
        | \p{{Hangul}}+? (?={KOREAN_ENDING}{{0,8}} (?!\p{{Hangul}}))  # a stem, or one ending
        | {ARABIC_PREFIX} (?=(?:\p{{Arabic}}\p{{M}}*+){{2}}) )
    | [A-Za-z]{{1,2}} [+\#]++ (?!{LETTER})                       # C++, or the blood group O+
    | (?: (?<! [{LETTER}\p{{Pe}}\p{{Pd}}] [%.'"]* | \d\s )      # a sign, but no dash of a range
          (?:[\-\u2212\u2013\uff0d]\.?|(?<!\S)\.) (?=\d) )?
      {LETTER}+                                                  # a word, or a number's decimals
      (?: (?<=\d) (?: [.\uff0e\u066b\u066c] | ,(?!\d{{4}}(?!\d)) ) (?=\d) {LETTER}+ )*
    | [^\p{{Z}}\p{{C}}]
    """
)
THOUSANDS = regex.compile(r"(?<=\d),(?=\d{3}(?!\d))")
LEADING_ZERO = regex.compile(r"(?<![0-9a-z.,])0(?=\.\d)")
OTHER_DIGIT = regex.compile(r"(?V1)[\d--0-9]")
# Full-width letters and marks, the en dash, and Arabic's decimal and thousands marks.
PLAIN_FORMS = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
PLAIN_FORMS |= {0x2013: "-", 0x66B: ".", 0x66C: ","}
# Chinese numerals, Japanese loan words and Korean words are several tokens each.
NUMERAL, KATAKANA = "[零一二三四五六七八九十百千万萬亿億]", r"[\p{Katakana}\u30fc]"
STARTS_INSIDE = regex.compile("|".join(f"(?<={c}){c}" for c in (NUMERAL, KATAKANA, r"\p{Hangul}")))
ENDS_INSIDE = regex.compile(f"(?<={KATAKANA}){KATAKANA}|(?<={NUMERAL}){NUMERAL}")
PAUSE = regex.compile(r"(?<=[\s\u3001\u3002\uff01\uff0c\uff1f])\S")
PAUSE_REACH = 60  # characters by which a piece may run on to end at a pause
ARABIC_ARTICLE = "\u0627\u0644"
# Latin, Greek, Cyrillic and Arabic accents go; other scripts' marks tell words apart, and stay.
ACCENTS = [*range(0x300, 0x370), *range(0x64B, 0x660), 0x640, 0x670]
FOLD = {**dict.fromkeys(ACCENTS), 0x2018: "'", 0x2019: "'", 0x201C: '"', 0x201D: '"', 0x2212: "-"}
# What counts as one word when a text is cut into passages. Without spaces, a word's usual length.
WORD_LENGTH = regex.compile(
    rf"(?V1){IDEOGRAPH}{{1,2}}|(?:(?={SOUTHEAST_ASIAN})\X){{1,3}}|[\S--{SPACELESS}]+"
)
FEW_ALIASES = 50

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
    text = unicodedata.normalize("NFD", text).translate(FOLD).casefold()
    return THOUSANDS.sub("", text) if "," in text else text


def comparable(text: str) -> str:
    """Folded, and with each number in one spelling, whatever its script's digits."""
    if not text.isascii():
        text = OTHER_DIGIT.sub(
            lambda digit: str(unicodedata.decimal(digit[0], 0)), text.translate(PLAIN_FORMS)
        )
    return LEADING_ZERO.sub("", fold(text)) if "0." in text else fold(text)


@functools.lru_cache(maxsize=4096)
def words(text: str) -> tuple[Word, ...]:
    return tuple(Word(comparable(match[0]), *match.span()) for match in TOKEN.finditer(text))


def folded(text: str) -> tuple[str, ...]:
    return tuple(word.text for word in words(text))


@functools.lru_cache(maxsize=64)
def sought(aliases: tuple[str, ...]) -> tuple[set[tuple[str, ...]], set[str], list[int]]:
    """The aliases as tokens, their first tokens, and their lengths from the longest down."""
    wanted = {folded(alias) for alias in aliases} - {()}
    # After "for", Arabic writes its article in another way.
    wanted |= {alias[1:] for alias in wanted if alias[0] == ARABIC_ARTICLE and alias[1:]}
    return wanted, {alias[0] for alias in wanted}, sorted({*map(len, wanted)}, reverse=True)


def mentions(text: str, aliases: Iterable[str]) -> list[Range]:
    """Where the text holds an alias: in one pass from the left, longest alias first."""
    wanted, firsts, lengths = sought(tuple(aliases))
    if len(firsts) <= FEW_ALIASES and not any(map(comparable(text).__contains__, firsts)):
        return []  # far cheaper than splitting the text
    places, tokens = words(text), folded(text)
    ranges, free = [], 0
    for at, token in enumerate(tokens):
        if at < free or token not in firsts or STARTS_INSIDE.match(text, places[at].start):
            continue
        for length in lengths:
            if at + length > len(tokens) or tokens[at : at + length] not in wanted:
                continue
            if not ENDS_INSIDE.match(text, places[at + length - 1].end):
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


def cut_out(
    text: str, spans: dict[str, list[Range]], removed: list[Range]
) -> tuple[str, dict[str, list[Range]]]:
    """The text without these ranges, and what is left of its spans. A range goes with the white
    space before it, or with that after it if it opens the text, a message or a longer line."""
    openings = [0, *(start for start, _ in spans.get("body", []))]
    # A flag for each character. Bytes can be searched at once, however much has been removed.
    kept = bytearray([True]) * len(text)
    is_ink = bytearray(not character.isspace() for character in text)  # and is kept
    for start, end in sorted(removed):
        start = kept.rfind(True, 0, start) + 1  # neighbours go as one
        opening = max(at for at in openings if at <= start)
        is_first = is_ink.find(True, opening, start) < 0
        if is_first or (text[start - 1] == "\n" and text[end : end + 1] == " "):
            end = len(text) - len(text[end:].lstrip())
        else:
            start = len(text[:start].rstrip())
        kept[start:end] = is_ink[start:end] = bytes(end - start)
    at = [0, *accumulate(kept)]
    moved = {
        name: [(at[a], at[b]) for a, b in ranges if at[a] < at[b]] for name, ranges in spans.items()
    }
    return "".join(compress(text, kept)), {name: ranges for name, ranges in moved.items() if ranges}


def has_word(text: str) -> bool:
    return any(character.isalnum() for character in text)


def has_spaceless_text(text: str) -> bool:
    return bool(regex.search(f"(?V1){SPACELESS}", text))


def pieces(text: str, length: int) -> list[str]:
    """The text in pieces of so many words, each on one line. Where words stand without spaces, a
    piece runs on to a space or a punctuation mark nearby, so that it does not end inside a word."""
    starts = [word.start() for word in WORD_LENGTH.finditer(text)][::length]
    pauses = ((PAUSE.search(text, at, at + PAUSE_REACH), at) for at in starts[1:])
    starts[1:] = sorted({pause.start() if pause else at for pause, at in pauses})
    return [" ".join(text[a:b].split()) for a, b in zip(starts, [*starts[1:], None], strict=False)]
