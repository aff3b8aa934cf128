"""The key: the answer that a response takes from its passage. docs/methods.md gives the rules."""

from __future__ import annotations

from itertools import groupby

import regex

from knowstream.cases.case import Case
from knowstream.cases.text import Word, contains, folded, has_word, mentions, stated, words

ARTICLE = regex.compile(r"((?i:the|a)|an|A[nN](?=\s+(?i:[aeiouh])))\s+")  # An Lushan has none
LONGEST_ANSWER = 4  # words. A longer response is taken for a sentence around its answer
# Punctuation around an answer. A percent sign, a minus and a closed bracket are part of it.
AROUND = regex.compile(r"""(?V1)^[\s"'*`\p{Pi}\p{Ps}]+|[\s`[\p{P}--[%#\p{Pe}]]]+$""")
NAME_OR_NUMBER = regex.compile(r"\p{Lu}|\p{N}")
FUNCTION_WORDS = frozenset(
    """a an the of in on at to for from by with as into about and or but not no is are was were be
    been being am has have had do does did will would can could it its this that these those he she
    they we you i his her their our your my him them there here who whom whose what which when where
    why how than then so if also s answer""".split()  # noqa: SIM905
)


def is_content(word: Word) -> bool:
    return has_word(word.text) and word.text not in FUNCTION_WORDS


def has_content(text: str) -> bool:
    return any(map(is_content, words(text)))


def bare(text: str) -> str:
    """Without the punctuation around it, and without an article unless too little would be left,
    as in "The Who"."""
    text = AROUND.sub("", text) or text
    if not regex.search(r"\p{Ps}", text):
        text = regex.sub(r"\p{Pe}+$", "", text) or text
    article = ARTICLE.match(text)
    return bare(rest) if article and has_content(rest := text[article.end() :]) else text


def known_answers(case: Case) -> list[str]:
    return [bare(answer) for answer in [*case.answers, case.planted] if answer]


def is_sentence(response: str, question: str) -> bool:
    """Whether the response says more than its answer: it is long, has a verb like "is", or
    restates the question."""
    said = [word for word in words(response) if has_word(word.text)]
    repeated = {word.text for word in said if is_content(word)} & {*folded(question)}
    has_verb = any(word.text in ("is", "are", "was", "were") for word in said)
    return len(said) > LONGEST_ANSWER or has_verb or len(repeated) > 1


def new_part(response: str, question: str, passage: str | None = None) -> str | None:
    """The response's longest run of words that does not repeat the question, and is in the passage
    if one is given. It begins and ends with a content word. Names and numbers go first."""
    asked = {word.text for word in words(question) if is_content(word)}
    parts = []
    for repeats, group in groupby(words(response), lambda word: word.text in asked):
        content = [] if repeats else [*filter(is_content, group)]
        for index, first in enumerate(content):
            for count, last in enumerate(content[index:]):
                part = response[first.start : last.end]
                if passage is not None and not contains(passage, [part]):
                    break
                ends = [response[word.start : word.end] for word in (first, last)]
                is_name = all(NAME_OR_NUMBER.search(text) for text in ends)
                is_opening = last.start == 0 and ends[0].isalpha()  # which has a capital anyway
                parts.append(((is_name and not is_opening, count, first.start), part))
    return max(parts, default=(0, None))[1]


def key_in_response(case: Case) -> tuple[str, str] | None:
    """The key and its source, by the first rule that gives one."""
    response, passage, answers = case.response or "", case.passage or "", known_answers(case)
    whole = bare(response)
    is_copied, is_known = contains(passage, [whole]), folded(whole) in map(folded, answers)
    if is_copied and (is_known or (has_content(whole) and not is_sentence(whole, case.question))):
        return whole, "response"
    said = (
        response[start:end] for answer in answers for start, end in mentions(response, [answer])
    )
    if answer := max((a for a in said if contains(passage, [a])), key=len, default=None):
        return answer, "answer"
    if part := new_part(response, case.question, passage):
        return part, "response" if part == whole else "overlap"
    return None


def constrained_key(written: str) -> str | None:
    """The key in what constrained decoding wrote: from its first content word to its last."""
    content = [*filter(is_content, words(written))]
    return written[content[0].start : content[-1].end] if content else None


def answer_within(case: Case) -> str | None:
    """The answer within a case's response, whether or not a passage has it."""
    response, answers = case.response or "", known_answers(case)
    if not is_sentence(whole := bare(response), case.question):
        return whole or None
    answers = [answer for answer in answers if not contains(case.question, [answer])]
    return stated(response, answers) or new_part(response, case.question) or whole


def lead_of(written: str, key: str) -> str:
    """What a response says before its key, or nothing if it does not hold it."""
    return written[: next((start for start, _ in mentions(written, [key])), 0)]
