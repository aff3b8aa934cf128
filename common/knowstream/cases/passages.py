"""A row's passages, and whether the file marks each one as relevant."""

from __future__ import annotations

import html
import re
from dataclasses import dataclass
from typing import Any

from knowstream.cases.rows import MORE_PASSAGES, PROSE, Row, filled, literal, truth

MOST_PASSAGES = 10_000  # in one column of one row
TRAINING_LISTS = ("positive_ctxs", "hard_negative_ctxs", "negative_ctxs")  # DPR's; unranked
# The columns that say of all their passages whether they are relevant.
MARKED_LISTS = {name: "positive" in name for name in (*TRAINING_LISTS, "positives", "negatives")}
WRITE_MARKS = "Write true or false, or a whole number where 0 is not relevant"
NUMBERED = re.compile(r"(passage|ctx|context)_?\d+")


@dataclass(frozen=True)
class Passage:
    title: str
    text: str

    def __str__(self) -> str:
        return f"{self.title}: {self.text}" if self.title else self.text


def passage_rows(row: Row) -> list[Row]:
    """The passages that one prompt of --cases, or a fact's context, is made of."""
    entries = marked_rows(row, TRAINING_LISTS) or marked_rows(row, ("positives",))
    return [entry for entry, _ in entries]


def marked_rows(row: Row, lists: tuple[str, ...]) -> list[tuple[Row, bool | None]]:
    """The row's passages and those of further `lists`, each with whether it is relevant.
    That is None where the file does not say."""
    numbered = min(filter(NUMBERED.fullmatch, row.fields.keys() - row.mapped.values()), default="")
    if numbered and not row.mapped.keys() & {"passages", "text"}:
        raise row.refusal(
            f"`{numbered}` is one of several passage columns; give each passage a line of its own, "
            "or choose one with --columns passages=NAME"
        )
    unmarked = listed_in(row, "passages")
    marked = [(entry, MARKED_LISTS[name]) for name in lists for entry in listed_in(row, name)]
    if not unmarked and not any(map(row.get, TRAINING_LISTS)) and row.get("text"):
        unmarked = [row]
    return [*((entry, relevance(entry)) for entry in unmarked), *marked]


def relevance(entry: Row) -> bool | None:
    supports = truth(entry.get("is_supporting"))
    if supports is None and (mark := entry.get("relevant")) is not None and truth(mark) is None:
        entry.warn_once("mark", f"the relevance mark {str(mark)[:40]!r} is not read. {WRITE_MARKS}")
    return truth(entry.get("relevant")) if supports is None else supports


def marks_beside(row: Row, count: int) -> list[dict[str, Any]]:
    """What lists in the row's other columns say of each of its `count` passages."""
    beside: list[dict[str, Any]] = [{} for _ in range(count)]
    for field in ("relevant", "is_supporting", *["title"] * ("title" in row.mapped)):
        values = row.get(field)
        values = literal(values) if row.has_cells and isinstance(values, str) else values
        if isinstance(values, list) and len(values) == count:
            for given, value in zip(beside, values, strict=True):
                given[field] = value
        elif isinstance(values, list):
            row.warn_once(
                field,
                f"`{row.names(field)[0]}` has {len(values)} values for {count} passages, and is "
                "not read. Give one for each passage",
            )
    return beside


def listed_in(row: Row, name: str) -> list[Row]:
    listed = row.structure(name)
    if listed is None:
        if name in MORE_PASSAGES and name not in row.mapped.values():
            unused = row.fields.get(name)
            if filled(unused) and truth(unused) is None:
                row.warn_once(name, f"`{name}` is not read, as it holds no passages' texts")
        return []
    if not isinstance(listed, list | dict):  # one text, whose title is a column of its own
        beside = {field: row.get(field) for field in ("title", "relevant", "is_supporting")}
        given = {field: value for field, value in beside.items() if value is not None}
        return [row.entry({**given, "text": listed})]
    if isinstance(listed, dict) and all(isinstance(v, list) for v in listed.values()):
        if len({len(values) for values in listed.values()}) != 1:  # the Hub stores columns
            raise row.error("the passages' titles and texts differ in number")
        cells = zip(*listed.values(), strict=True)
        listed = [dict(zip(listed, entry, strict=True)) for entry in cells]
    listed = listed if isinstance(listed, list) else [listed]
    if name != "passages":  # RGB can have a list of passages for each part of the answer
        listed = [one for entry in listed for one in (entry if is_texts(entry) else [entry])]
    if len(listed) > MOST_PASSAGES:
        raise row.refusal(
            f"it has {len(listed):,} passages, and a row may have {MOST_PASSAGES:,}; keep the "
            "best ones, or put them all in a --corpus"
        )
    if len(listed) > 1 and not PROSE.search(str(listed[:5])):
        row.warn_once(f"ids in {name}", f"the {name} look like ids. Give their texts")
    is_main = name == "passages" or (name == "fake" and row.columns.counterfactual)
    entries, each = [], marks_beside(row, len(listed)) if is_main else [{}] * len(listed)
    for entry, marks in zip(listed, each, strict=True):
        if isinstance(entry, list | tuple):
            if len(entry) != 2 or not isinstance(entry[1], list):
                raise row.error("a paragraph must be [title, [sentences]]")
            entry = {"title": entry[0], "sentences": entry[1]}
        if isinstance(entry, dict) and isinstance(entry.get("sentences"), list):
            sentences = [*map(str, entry["sentences"])]  # HotpotQA's begin with a space
            text = ("" if any(s.startswith(" ") for s in sentences[1:]) else " ").join(sentences)
            entry = {"is_supporting": None, **entry, "text": text}  # which marks them as unranked
        entries.append(row.entry(marks | (entry if isinstance(entry, dict) else {"text": entry})))
    return entries


def is_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(text, str) for text in value)


def supporting_titles(row: Row) -> list[str]:
    facts = row.structure("supporting_facts") or []
    try:
        titles = facts["title"] if isinstance(facts, dict) else [title for title, _ in facts]
    except (KeyError, TypeError, ValueError):
        raise row.error("`supporting_facts` must be a list of [title, sentence number]") from None
    return [html.unescape(row.as_text(title, "title")) for title in titles]


def read_passage(row: Row) -> Passage | None:
    """None for a passage with no text, which some retrievers return."""
    if not (row.names("text") or row.names("contents")):
        raise row.error(
            f"a passage needs a `text`, and this one has {', '.join(row.paths()[:8]) or 'nothing'}"
            "; name yours with --columns text=NAME"
        )
    title, text = row.line("title"), row.line("text")
    if text is None and (contents := row.text("contents")):  # FlashRAG: title, line break, text
        first, _, rest = contents.partition("\n")
        title, text = (first.strip('"'), " ".join(rest.split())) if rest else (title, first)
    return Passage(html.unescape(title or ""), text) if text else None
