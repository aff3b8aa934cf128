"""A text's language, and the words of that language that carry no content."""

from __future__ import annotations

from functools import cache

from knowstream.cases.text import fold
from knowstream.dependencies import import_without_jax

CLEAR_LEAD = 20  # nats by which another language has to be likelier than English
# Published English lists hold words that can be an answer, such as "both", "once" and "won".
ENGLISH = frozenset(
    """a an the of in on at to for from by with as into about and or but not no is are was were be
    been being am has have had do does did will would can could it its this that these those he she
    they we you i his her their our your my him them there here who whom whose what which when where
    why how than then so if also s answer""".split()  # noqa: SIM905
)
# The lists of stop words in the library bm25s, which has them from NLTK.
LISTS = {
    "da": "DANISH",
    "de": "GERMAN",
    "es": "SPANISH",
    "fr": "FRENCH",
    "it": "ITALIAN",
    "nl": "DUTCH",
    "no": "NORWEGIAN",
    "pt": "PORTUGUESE",
    "ru": "RUSSIAN",
    "sv": "SWEDISH",
    "tr": "TURKISH",
}


def language_of(text: str) -> str:
    """A code such as "de". A few words or names are easily taken for another language, so a text
    counts as English unless the library py3langid is sure."""
    import py3langid  # which takes half a second

    scores = dict(py3langid.rank(text))
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] - scores["en"] > CLEAR_LEAD else "en"


@cache
def stop_words(language: str) -> frozenset[str]:
    """Without case and accents. English ones always count, since the prompt's cue is English."""
    if language not in LISTS:
        return ENGLISH
    lists = import_without_jax("bm25s.stopwords")
    return ENGLISH | {*map(fold, getattr(lists, f"STOPWORDS_{LISTS[language]}"))}
