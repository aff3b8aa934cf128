"""The key: the answer that a response takes from its passage. docs/methods.md gives the rules."""

from __future__ import annotations

from itertools import groupby

import regex

from knowstream.cases.case import Case
from knowstream.cases.language import ENGLISH, language_of, stop_words
from knowstream.cases.text import Word, contains, folded, has_word, mentions, stated, words

ARTICLE = regex.compile(r"((?i:the|a)|an|A[nN](?=\s+(?i:[aeiouh])))\s+")  # An Lushan has none
LONGEST_ANSWER = 4  # words. A longer response is taken for a sentence around its answer
# Punctuation around an answer. A percent sign, a minus and a closed bracket are part of it.
AROUND = regex.compile(r"""(?V1)^[\s"'*`\p{Pi}\p{Ps}]+|[\s`[\p{P}--[%#\p{Pe}]]]+$""")
NAME_OR_NUMBER = regex.compile(r"\p{Lu}|\p{N}")


def stop_words_of(case: Case) -> frozenset[str]:
    return stop_words(language_of(f"{case.question}\n{case.passage or ''}"))


def is_content(word: Word, stop: frozenset[str] = ENGLISH) -> bool:
    return has_word(word.text) and word.text not in stop


def content_words(text: str, stop: frozenset[str] = ENGLISH) -> list[Word]:
    return [word for word in words(text) if is_content(word, stop)]


def bare(text: str) -> str:
    """Without the punctuation around it, and without an article unless too little would be left,
    as in "The Who"."""
    text = AROUND.sub("", text) or text
    if not regex.search(r"\p{Ps}", text):
        text = regex.sub(r"\p{Pe}+$", "", text) or text
    article = ARTICLE.match(text)
    return bare(rest) if article and content_words(rest := text[article.end() :]) else text


def known_answers(case: Case) -> list[str]:
    return [bare(answer) for answer in [*case.answers, case.planted] if answer]


def is_sentence(response: str, question: str, stop: frozenset[str]) -> bool:
    """Whether the response says more than its answer: it is long, has a verb like "is", or
    restates the question."""
    said = [word for word in words(response) if has_word(word.text)]
    repeated = {word.text for word in said if is_content(word, stop)} & {*folded(question)}
    has_verb = any(word.text in ("is", "are", "was", "were") for word in said)
    return len(said) > LONGEST_ANSWER or has_verb or len(repeated) > 1


def new_part(
    response: str, question: str, stop: frozenset[str], passage: str | None = None
) -> str | None:
    """The response's longest run of words that does not repeat the question, and is in the passage
    if one is given. It begins and ends with a content word. Names and numbers go first."""
    asked = {word.text for word in content_words(question, stop)}
    parts = []
    for repeats, group in groupby(words(response), lambda word: word.text in asked):
        content = [] if repeats else [word for word in group if is_content(word, stop)]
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
    whole, stop = bare(response), stop_words_of(case)
    is_copied, is_known = contains(passage, [whole]), folded(whole) in map(folded, answers)
    is_answer = content_words(whole, stop) and not is_sentence(whole, case.question, stop)
    if is_copied and (is_known or is_answer):
        return whole, "response"
    said = (
        response[start:end] for answer in answers for start, end in mentions(response, [answer])
    )
    if answer := max((a for a in said if contains(passage, [a])), key=len, default=None):
        return answer, "answer"
    if part := new_part(response, case.question, stop, passage):
        return part, "response" if part == whole else "overlap"
    return None


def constrained_key(case: Case, written: str) -> str | None:
    """The key in what constrained decoding wrote: from its first content word to its last."""
    content = content_words(written, stop_words_of(case))
    return written[content[0].start : content[-1].end] if content else None


def answer_within(case: Case) -> str | None:
    """The answer within a case's response, whether or not a passage has it."""
    response, answers = case.response or "", known_answers(case)
    whole, stop = bare(response), stop_words_of(case)
    if not is_sentence(whole, case.question, stop):
        return whole or None
    answers = [answer for answer in answers if not contains(case.question, [answer])]
    return stated(response, answers) or new_part(response, case.question, stop) or whole


def lead_of(written: str, key: str) -> str:
    """What a response says before its key, or nothing if it does not hold it."""
    return written[: next((start for start, _ in mentions(written, [key])), 0)]
