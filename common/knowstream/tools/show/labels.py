"""Tokens as text that can be written into a figure."""

from __future__ import annotations

from knowstream.model.encode import Encoder

BROKEN = "\ufffd"  # what decoding gives for a part of a character
LONGEST_CHARACTER = 4  # in bytes, and so in tokens
SPACE = "\u00b7"


def printable(text: str) -> str:
    """Line breaks and other invisible characters as Python writes them, such as \\n."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def spelled(text: str) -> str:
    """The same with each space as a dot, since " Paris" and "Paris" are different tokens."""
    return printable(text).replace(" ", SPACE)


def text_of(encoder: Encoder, token: int) -> str:
    """One token's text. A part of a character goes by its name in the vocabulary."""
    text = "" if token in encoder.special | encoder.eos else encoder.written([token])
    if text and BROKEN not in text:
        return text
    return encoder.tokenizer.convert_ids_to_tokens(token) or f"<id {token}>"


def texts_of(encoder: Encoder, ids: list[int]) -> list[str]:
    """Each token's text. Tokens that spell a character together all show it, numbered."""
    texts: list[str] = []
    while len(texts) < len(ids):
        rest = ids[len(texts) : len(texts) + 2 * LONGEST_CHARACTER]
        whole = (n for n in range(1, len(rest) + 1) if BROKEN not in encoder.written(rest[:n]))
        if (count := next(whole, 1)) == 1:
            texts.append(text_of(encoder, rest[0]))
        else:
            texts += [f"{encoder.written(rest[:count])}({n + 1}/{count})" for n in range(count)]
    return texts


def quoted(encoder: Encoder, ids: list[int], longest: int = 60) -> str:
    """Several tokens as one text. Only a space at its start is spelled."""
    text = encoder.written(ids)
    if not text.strip() or BROKEN in text:
        text = "".join(texts_of(encoder, ids))
    rest = text.lstrip()
    return f'"{shortened(spelled(text.removesuffix(rest)) + printable(rest), longest)}"'


def in_quotes(text: str, longest: int = 70) -> str:
    return f'"{shortened(printable(text), longest)}"'


def shortened(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 1] + "\u2026"
