"""A case's sources and response as sentences and words, each with its tokens."""

from __future__ import annotations

from dataclasses import dataclass, replace

from knowstream.cases.keys import is_content
from knowstream.cases.prompts import find
from knowstream.cases.sentences import claims_only, item_numbers, response_sentences, sentences
from knowstream.cases.text import cut_out, words
from knowstream.cases.text import replace as replace_mentions
from knowstream.model.encode import Offsets, gap, users_ranges
from knowstream.model.tokens import Skip, Tokens


@dataclass(frozen=True)
class Piece:
    """A passage, a sentence or a word. `start` and `end` count the characters of the prompt, or of
    the response. `tokens` are positions in the prompt, or indices into the response's tokens."""

    text: str
    start: int
    end: int
    tokens: list[int]
    part_of: int  # the number of a source's passage, or of a word's sentence


def sources(case: Tokens, level: str = "sentence") -> list[Piece]:
    """The passages in the prompt's order, or their sentences."""
    prompt, offsets = case.text.prompt, case.encoder.split_prompt(case.text)[1]
    opening = len(case.without_lead().prompt) - len(offsets)
    in_prompt = Offsets(offsets)
    pieces = []
    for number, (start, end) in enumerate(case.text.spans.get("context", [])):
        inside = sentences(prompt[start:end]) if level == "sentence" else [(0, end - start)]
        for a, b in ((start + a, start + b) for a, b in inside):
            tokens = [opening + index for index in in_prompt.overlapping((a, b))]
            pieces.append(Piece(prompt[a:b], a, b, tokens, number))
    return pieces


def without(case: Tokens, removed: list[Piece]) -> Tokens:
    """The case with the text of these sources taken out of its prompt."""
    ranges = [(source.start, source.end) for source in removed]
    prompt, spans = cut_out(case.text.prompt, case.text.spans, ranges)
    return case.encoder.encode(replace(case.text, prompt=prompt, spans=spans, lead=""))


def instructed(case: Tokens, instruction: str) -> Tokens:
    """The case with this text on a line of its own, where its `body` begins."""
    at, added = case.text.spans["body"][0][0], f"{instruction}\n"
    spans = {
        name: [(a + len(added), b + len(added)) if a >= at else (a, b) for a, b in ranges]
        for name, ranges in case.text.spans.items()
    }
    prompt = case.text.prompt[:at] + added + case.text.prompt[at:]
    return case.encoder.encode(replace(case.text, prompt=prompt, spans=spans))


def about(case: Tokens, subject: str) -> Tokens:
    """The case with this subject, wherever its passage, its question or its lead names its own."""
    text, own = case.text, case.text.subject or ""
    places = sorted(find(text, "context", own) + find(text, "query", own))
    if not own or not places:
        raise Skip("no subject span")

    def moved(at: int) -> int:
        return at + sum(len(subject) - (end - start) for start, end in places if end <= at)

    prompt = text.prompt
    for start, end in reversed(places):
        prompt = prompt[:start] + subject + prompt[end:]
    spans = {name: [(moved(a), moved(b)) for a, b in ranges] for name, ranges in text.spans.items()}
    lead = replace_mentions(text.lead, [own], subject)
    other = case.encoder.encode(replace(text, prompt=prompt, spans=spans, lead=lead))
    if reason := case.encoder.too_long(other):
        raise Skip(f"with another subject, {reason}")
    return other


def reading(case: Tokens, text: str, longest: int) -> Tokens:
    """A case whose `target` is a text, up to so many tokens, after its first token alone."""
    encoder = case.encoder
    ids = (encoder.opening + encoder.text_ids(text))[: min(longest + 1, encoder.longest)]
    if len(ids) < 2:
        raise Skip("its text is a single token")
    read = Tokens(case.key, ids[:1])
    read.answers["target"] = ids[1:]
    return read


class Response:
    """A case's whole response: its token `ids`, its `sentences` and its `words`.

    A sentence has all tokens up to the next one's first, so theirs add up to the response's. The
    tokens of Markdown, links and citations are its `markup`. The words leave those out, and
    punctuation, a list's numbers, and words such as "the" and "of".
    """

    def __init__(self, case: Tokens) -> None:
        self.text: str = case.text.response or ""
        if not (ranges := response_sentences(self.text)):
            raise Skip("the response has no word")
        encoder, prompt, space = case.encoder, case.text.prompt, gap(case.text)
        before = encoder.split_prompt(case.text)[0]
        self.ids, ends = encoder.after(prompt, before, space + self.text, users_ranges(case.text))
        if reason := encoder.too_long(case.without_lead(), len(self.ids)):
            raise Skip(f"with its response, {reason}")
        # The tokens of one character share its range.
        earlier = dict(zip(sorted({*ends}), [0, *sorted({*ends})], strict=False))
        offsets = Offsets([(earlier[end] - len(space), end - len(space)) for end in ends])
        held = [offsets.overlapping(at) for at in ranges]
        if not all(held):
            raise Skip("the model has no tokens for a sentence of the response")
        firsts = [0, *(tokens[0] for tokens in held[1:]), len(self.ids)]
        claims = claims_only(self.text)
        blanks = [(at, at + 1) for at, letter in enumerate(self.text) if claims[at] != letter]
        blanks += [(at - 1, at) for at, _ in blanks if self.text[at - 1 : at] == " "]
        letters = [(at, at + 1) for at, letter in enumerate(claims) if not letter.isspace()]
        self.markup = {*offsets.overlapping(*blanks)} - {*offsets.overlapping(*letters)}
        self.sentences, self.words, numbering = [], [], item_numbers(claims)
        for number, (start, end) in enumerate(ranges):
            tokens = [*range(*firsts[number : number + 2])]
            self.sentences.append(Piece(self.text[start:end], start, end, tokens, 0))
            for word in filter(is_content, words(claims[start:end])):
                a, b = start + word.start, start + word.end
                if (a, b) not in numbering:
                    tokens = offsets.overlapping((a, b))
                    self.words.append(Piece(self.text[a:b], a, b, tokens, number))
