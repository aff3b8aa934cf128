"""09. Did an answer come from the documents, from which sentence, or did the model make it up?

Reads a log of prompts and responses, or any run's cases. For each sentence r of a response, and
each sentence or passage s of the documents, in nats:

    effect(s, r) = log p(r) - log p(r, with s hidden from all that follows the documents)
    alone(s, r)  = log p(r, with all documents hidden but s) - log p(r, with all of them hidden)

Their mean ranks the sources. Then it scores every word with the documents and without them. That
gives each sentence a verdict: `passage` if the documents support it, `memory` if the model would
say it anyway, `both` or `neither`. A sentence that follows a source but has another number, name or
word, or differs by a negation, is not supported. It does not check that a sentence is true.
docs/sources.md says how well this works.

    python analyses/09_sources.py --run runs/log --cases log.jsonl \\
        --model HuggingFaceTB/SmolLM2-135M-Instruct
    python analyses/09_sources.py --run runs/log --remove 3 --heads 2

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it. docs/api.md explains each name that it takes from there.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise, product, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import pandas as pd

import knowstream as ks

WITH_PASSAGE = ("gold", "fake", "hard", "hard_minus", "random")
SENTENCE = [*ks.KEY_COLUMNS, "sentence"]
VERDICTS = ["neither", "passage", "memory", "both"]
BEST = ["source", "passage", "source_text", "effect", "score"]
SUPPORT = [*SENTENCE, "start", "end", "text", "verdict", "unsupported", "unsupported_words"]
SUPPORT += ["unsupported_spans", "changes", *BEST, "file", "page", "sufficient"]
SUPPORT += ["logp_with", "logp_without", "author", "read_by"]
NO_CLAIM = ["Yes", "yes", "may", "might", "must", "should"]  # no document has to hold these
# These were chosen on half 0 of the questions; docs/sources.md reports on the other half.
RAISED = 3.0  # nats by which the documents must raise a word that they do not hold
KNOWN = 0.1  # nats by which remembered words may trail the model's first choices, together
SUPPORTED = 0.5  # the share of a sentence that the documents must support
HALVES = 10.0  # nats by which the documents must raise a sentence to halve its `unsupported`
CHANGED = 2.0  # what a change adds to `unsupported`: as much as an invented name
SUFFICES = 0.8  # the share of all documents' effect that a passage must have alone
CLOSE = 0.5  # a sentence follows a source if they share this much of the shorter one's words
NEGATION = re.compile(
    r"(?i)\b(\w+n['\u2019]t|cannot|not(?! only)|never|no longer|no(?![,.!:])|neither|nor|without)\b"
)
AFFIRMED = {"can't": "can", "cannot": "can", "won't": "will", "without": "with", "nor": "or"}
IGNORED = {"a", "an", "the", "do", "does", "did", "yes"}  # when two sentences are compared
IGNORED |= {"no", "no longer", "not", "never", "neither"}
# Small words that matter, as in "turn it on", "9 am" and "Vitamin A", and signs of currencies.
TELLING = {"on", "am", "A", "$", "\u20ac", "\u00a3"}
PASSIVE = {"is", "are", "was", "were"}
NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
DIGITS = {word: str(number) for number, word in enumerate(NUMBERS.split())}


def hiding(case: ks.Tokens, response: ks.Response, hidden: list[int], **more: Any) -> ks.Variant:
    """The case in which no token after the documents attends to these. A question that follows
    most of the documents counts as after them. Heads park on the first token, so that stays."""
    context, query = case.positions("context"), case.span("query")
    is_after = 2 * sum(position < query[0] for position in context) > len(context)
    after = max((p for p in context if p < query[0] or not is_after), default=len(case.prompt)) + 1
    rest = range(min(after, len(case.prompt) - 1), len(case.prompt) + len(response.ids) - 1)
    edges = [p for p in hidden if p], sorted({*rest} - {*hidden} | {len(case.prompt) - 1})
    return ks.Variant(case, edges=edges, positions=rest[:1], answer=response.ids, **more)


def others(case: ks.Tokens, kept: ks.Piece | None = None) -> tuple[int, ...]:
    """The tokens of the documents, without those of one source."""
    return tuple(sorted({*case.positions("context")} - {*(kept.tokens if kept else [])}))


def variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    """The first is the case as it is. All are computed alike, so that rounding cannot differ."""
    case = case.without_lead()
    response, everywhere = ks.Response(case), [range(model.layers)]

    def whole(prompt: ks.Tokens, **labels: Any) -> ks.Variant:
        last = [len(prompt.prompt) - 1]
        return ks.Variant(prompt, answer=response.ids, positions=last, windows=everywhere, **labels)

    if experiment.table == "response_logp":
        return [whole(case), whole(case.twin("closed_book"))]
    if not (sources := ks.sources(case)):
        raise ks.Skip("the prompt has no documents")
    if experiment.table == "sources":
        sets: list[tuple[int, ...]] = [(), others(case)]
        for source in sources + ks.sources(case, "passage"):
            sets += [tuple(source.tokens), others(case, source)]
        distinct = dict.fromkeys(sets)
        return [hiding(case, response, [*s], windows=everywhere, source=s) for s in distinct]
    chosen = experiment.chosen.get(case.key, [])
    if experiment.table == "sources_removed":
        numbers = sorted({row["source"] for row in chosen})
        return [whole(case), *(whole(ks.without(case, [sources[n]]), source=n) for n in numbers)]
    cuts = []
    for row in chosen:  # a sentence and its best source; for heads, also a layer
        hidden = sources[row["source"]].tokens
        if experiment.table == "source_layers":
            windows = [range(layer, layer + 1) for layer in range(model.layers)]
            cuts.append(hiding(case, response, hidden, windows=windows, about=row))
        for head in range(model.heads) if experiment.table == "source_heads" else ():
            one = {
                "windows": [range(row["layer"], row["layer"] + 1)],
                "about": row | {"head": head},
            }
            cuts.append(hiding(case, response, hidden, heads=[(row["layer"], head)], **one))
    return cuts


def trace(model: ks.Model, batch: ks.Batch) -> Any:
    """For each token of the response: its log p, and that of the model's first choice there."""
    import nnsight

    with model.trace(batch):
        for layer in batch.layers:
            model.cut(layer, batch.edges)  # minus infinity before the softmax
        logp = nnsight.save(model.score_tokens(batch))
    return logp


def rows(case: ks.Tokens, experiment: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    case = case.without_lead()
    response, first = ks.Response(case), measured[0]

    def logp(result: list[list[float]], piece: ks.Piece, of_best: bool = False) -> float:
        return sum(result[token][of_best] for token in piece.tokens if token not in response.markup)

    def effects(changed: ks.Variant) -> list[dict]:
        pairs = [[logp(v.results[0], s) for v in (first, changed)] for s in response.sentences]
        return [{"sentence": n, "logp": a, "effect": a - b} for n, (a, b) in enumerate(pairs)]

    if experiment.table == "response_logp":
        pieces = [("sentence", n, piece) for n, piece in enumerate(response.sentences)]
        pieces += [("word", word.part_of, word) for word in response.words]
        sides = {"with": first.results[0], "without": measured[1].results[0]}
        return [
            {
                "unit": unit,
                "sentence": n,
                "start": piece.start,
                "end": piece.end,
                "text": piece.text,
            }
            | {f"logp_{side}": logp(result, piece) for side, result in sides.items()}
            | {f"best_{side}": logp(result, piece, True) for side, result in sides.items()}
            for unit, n, piece in pieces
        ]
    if experiment.table == "sources":
        by_hidden = {variant.source: variant.results[0] for variant in measured}
        all_hidden = by_hidden[others(case)]

        def about(source: ks.Piece) -> Iterator[dict[str, float]]:
            """For each sentence of the response."""
            hidden = (), tuple(source.tokens), others(case, source)
            results = [*(by_hidden[tokens] for tokens in hidden), all_hidden]
            for sentence in response.sentences:
                whole, without, alone, nothing = (logp(result, sentence) for result in results)
                both = {"effect": whole - without, "alone": alone - nothing}
                score = (both["effect"] + both["alone"]) / 2
                yield {"logp": whole, **both, "score": score, "effect_of_all": whole - nothing}

        return [
            {"level": level, "source": n, "passage": s.part_of, "start": s.start, "end": s.end}
            | {"source_text": s.text, "sentence": number, **scores}
            for level in ("sentence", "passage")
            for n, s in enumerate(ks.sources(case, level))
            for number, scores in enumerate(about(s))
        ]
    if experiment.table == "sources_removed":
        return [{"source": v.source} | effect for v in measured[1:] for effect in effects(v)]
    return [
        v.about | {"layer": window.start, "effect": logp(v.result, sentence) - logp(cut, sentence)}
        for v in measured
        for sentence in [response.sentences[v.about["sentence"]]]
        for window, cut in zip(v.windows, v.results, strict=True)
    ]


def strongest(table: pd.DataFrame, count: int) -> pd.DataFrame:
    """For each sentence of each response, the rows with the largest scores or effects."""
    measure = "score" if "score" in table else "effect"
    return table.sort_values(measure, ascending=False, kind="stable").groupby(SENTENCE).head(count)


def measure_strongest(
    step: ks.Step, name: str, cases: list[ks.Case], of: str, count: int, **columns: Any
) -> None:
    """Measure the table `name` on each sentence's `count` strongest rows of the table `of`."""
    table, chosen = step.gathered(of, cases), dict[tuple, list[dict]]()
    table = table[table.level == "sentence"] if "level" in table else table
    for row in strongest(table, count).to_dict("records") if len(table) else ():
        about = {column: row[column] for column in ("sentence", "source", "layer") if column in row}
        chosen.setdefault(tuple(row[column] for column in ks.KEY_COLUMNS), []).append(about)
    experiment = ks.Experiment(name, cases, {"chosen": chosen}, top=count)
    step.measure([experiment], variants, trace, rows, whole=True, **columns)


def stem(word: str) -> str:
    """A word without its English ending, so that "refunded" is a copy of "refunds"."""
    return DIGITS.get(word) or re.sub(r"(?<=[a-z]{3})(ing|ed|es|ly|e|s)$|(?<=\d)\.0+$", "", word)


def stems(text: str) -> set[str]:
    mended = re.sub(r"-\n", "", text)  # a PDF breaks words at the end of a line
    return {stem(word.text) for word in (*ks.words(text), *ks.words(mended))}


class Term(NamedTuple):
    """A word, as it is compared with a source's. A sentence's two borders are terms too."""

    stem: str
    kind: str = ""  # "number", "name" or "word"; empty for a border and for a word such as "of"
    start: int = 0
    end: int = 0
    negated_at: int | None = None  # where a "not" stands between the last content word and this one


BORDER = Term("|")


class Sentence:
    """A sentence's terms. Each of its `places` is a whole name, or another content word."""

    def __init__(self, text: str, passage: int | None = None) -> None:
        self.text, self.passage = text, passage
        self.terms = [BORDER, *in_active_voice([*terms_of(text)]), BORDER]
        self.content = {term.stem for term in self.terms if term.kind}
        self.places: list[Place] = []
        for at, term in enumerate(self.terms):
            before = self.terms[at - 1]
            if term.kind == before.kind == "name" and term.start == before.end + 1:
                self.places[-1] = Place(self, self.places[-1].first, at)
            elif term.kind:
                self.places.append(Place(self, at, at))


class Place:
    """The terms `first` to `last`, with those before and after them, nearest first."""

    def __init__(self, sentence: Sentence, first: int, last: int) -> None:
        terms = sentence.terms[first : last + 1]
        self.sentence, self.first = sentence, first
        self.before, self.after = sentence.terms[:first][::-1], sentence.terms[last + 1 :]
        self.stems = {term.stem for term in terms}
        self.kind, self.is_negated = terms[0].kind, terms[0].negated_at is not None
        self.start = terms[0].start if terms[0].negated_at is None else terms[0].negated_at
        self.end = terms[-1].end
        # The names of a list, such as "Oslo and Rome", can stand in any order.
        sides = (takewhile(is_of_list, side) for side in (self.before, self.after))
        listed = [term.stem for side in sides for term in side] if self.kind == "name" else []
        self.listed = self.stems | {*listed} if {"and", "or"} & {*listed} else self.stems
        # A sentence's first word has a capital anyway.
        is_opening = first == last == 1 and not re.search(r"\w", sentence.text[: terms[0].start])
        self.may_be_word = self.kind == "word" or (self.kind == "name" and is_opening)


def is_of_list(term: Term) -> bool:
    return term.kind == "name" or term.stem in ("and", "or")


def in_active_voice(terms: list[Term]) -> list[Term]:
    """Turns "Bob was fired by Ann" into "Ann fired Bob", where both are names. To find that, each
    term gets a letter: N for a name, V for another content word, p for "was" and b for "by"."""
    codes = {"name": "N", "word": "V", "by": "b"} | dict.fromkeys(map(stem, PASSIVE), "p")
    letters = "".join(codes.get(term.kind or term.stem, "-") for term in terms)
    if not (passive := re.search("(N+)p?(V)b(N+)", letters)):
        return terms
    patient, verb, agent = (terms[slice(*passive.span(part))] for part in (1, 2, 3))
    return terms[: passive.start()] + agent + verb + patient + terms[passive.end() :]


def terms_of(text: str) -> Iterator[Term]:
    negations = {match.start(): match for match in NEGATION.finditer(text)}
    negated_at, done = None, 0
    for word in ks.words(text):
        if word.start < done:
            continue  # the rest of a word such as "isn't"
        if negation := negations.get(word.start):
            written = negation[0].lower().replace("\u2019", "'")
            verb = AFFIRMED.get(written, written.removesuffix("n't"))
            if verb not in IGNORED:
                yield Term(stem(verb))
            negated_at, done = negation.span()
        elif text[word.start : word.end] in TELLING and word.start > 0:
            yield Term(word.text, "name" if word.text == "a" else "word", word.start, word.end)
        elif word.text in IGNORED or not re.search(r"\w", word.text):
            continue
        elif not ks.is_content(word):
            yield Term(stem(word.text))
        else:
            kind = "name" if text[word.start].isupper() else "word"
            kind = "number" if re.search(r"\d", stem(word.text)) else kind
            yield Term(stem(word.text), kind, word.start, word.end, negated_at)
            negated_at = None


def alike(ours: list[Term], theirs: list[Term]) -> list[Term]:
    """The terms with which two lists begin alike."""
    pairs = zip(ours, theirs, strict=False)
    return [term for term, _ in takewhile(lambda pair: pair[0].stem == pair[1].stem, pairs)]


def compare(ours: Place, theirs: Place, is_copy: bool) -> tuple[int, str] | None:
    """How many terms stand alike around two places, and how the places differ: by a "negation", a
    "number", a "name" or a "word", or "" if not at all. None if they have too little in common.
    `is_copy` says that the rest of our sentence has no new word."""
    before, after = alike(ours.before, theirs.before), alike(ours.after, theirs.after)
    around = before + after
    # A number weighs more, since it says which of several is meant, as a year does.
    fit = len(around) + 2 * sum(term.kind == "number" for term in around)
    is_same = ours.stems <= theirs.listed or theirs.stems <= ours.stems
    if is_same and ours.is_negated == theirs.is_negated:
        return fit, ""
    is_anchored = any(term.kind for term in around) or (is_copy and before and after)
    if len(around) < 2 or not is_anchored:
        # A copy's only new number replaces the one that it lacks, wherever the two stand.
        is_new = ours.stems.isdisjoint(theirs.sentence.content)
        is_lost = theirs.stems.isdisjoint(ours.sentence.content)
        is_only_difference = is_copy and is_new and is_lost and ours.kind == theirs.kind == "number"
        return (0, "number") if is_only_difference else None
    if is_same:
        return (fit, "negation") if before else None
    if ours.may_be_word or theirs.may_be_word:  # any paraphrase has other words, so ask for more
        is_swapped = before and after and len(around) >= (3 if is_copy else 8)
        is_alike = ours.kind == theirs.kind or (ours.may_be_word and theirs.may_be_word)
        return (fit, "word") if is_swapped and is_alike else None
    # In a shortened sentence, a later name or number of the source can take an earlier one's place.
    is_moved = ours.stems <= theirs.sentence.content and theirs.stems - ours.sentence.content
    is_framed = all(any(t.kind or t is BORDER for t in side) for side in (before, after))
    is_fixed = is_framed or (ours.kind == "number" and fit > len(around))
    if ours.kind != theirs.kind or (is_moved and not is_fixed):
        return None
    return None if is_reworded(ours, theirs) and not is_framed else (fit, ours.kind)


def is_reworded(ours: Place, theirs: Place) -> bool:
    """Whether both sentences have both names, though these have not swapped places. An example is
    "Ann follows the faith of Islam" for "The faith of Ann is Islam"."""
    ours_there = [place for place in theirs.sentence.places if place.stems == ours.stems]
    theirs_here = [place for place in ours.sentence.places if place.stems == theirs.stems]
    pairs = [*product(theirs_here, ours_there)]
    is_swapped = any(alike(a.before, b.before) or alike(a.after, b.after) for a, b in pairs)
    return bool(pairs) and not is_swapped


def own_sources(sentence: Sentence, sources: list[Sentence]) -> list[Sentence]:
    """Those that hold all of a sentence's words, alone or else with a neighbour. Without any, all
    that share two words with it."""
    alone = [source for source in sources if sentence.content <= source.content]
    pairs = [(a, b) for a, b in pairwise(sources) if a.passage == b.passage]
    paired = [one for a, b in pairs if sentence.content <= a.content | b.content for one in (a, b)]
    chosen = dict.fromkeys(alone or paired or sources)
    return [source for source in chosen if len(sentence.content & source.content) >= 2]


def changes_in(sentence: Sentence, sources: list[Sentence]) -> list[dict[str, Any]]:
    """Where a sentence follows a source closely, but says something else. Each of its places is
    compared with that place of the sources which has most of the same words around it."""
    shared = {source: len(sentence.content & source.content) for source in sources}
    related = own_sources(sentence, sources)
    followed = [
        source
        for source in related
        if shared[source] >= CLOSE * min(len(sentence.content), len(source.content))
    ]
    new = sentence.content.difference(*(source.content for source in followed))
    changes = []
    for ours in sentence.places:
        readings = []
        for theirs in (place for source in related for place in source.places):
            fit, kind = compare(ours, theirs, is_copy=new <= ours.stems) or (0, None)
            if kind == "" or (kind and theirs.sentence in followed):
                readings.append((fit, kind, theirs))
        if not readings:
            continue
        _, kind, theirs = max(readings, key=lambda found: (found[0], found[1] == ""))
        if kind:
            source = theirs.sentence
            change = {"kind": kind, "start": ours.start, "end": ours.end}
            change["said"] = " ".join(sentence.text[ours.start : ours.end].split())
            change["source_says"] = source.text[theirs.start : theirs.end]
            change["source_text"] = source.text
            changes.append(change | {"source": sources.index(source), "passage": source.passage})
    return changes


def judge_words(words: pd.DataFrame, case: ks.Case) -> pd.DataFrame:
    """Adds what is known of each word of one response. A name or a number has to match exactly."""
    words = words[~words.text.isin(NO_CLAIM)]
    is_name = np.array([word != word.lower() or not word.isalpha() for word in words.text], bool)

    def stands_in(text: str) -> np.ndarray:
        held = stems(text)
        exactly = np.array([ks.contains(text, [word]) for word in words.text], bool)
        return exactly | (~is_name & np.array([stems(word) <= held for word in words.text], bool))

    def said(by_assistant: bool) -> np.ndarray:
        messages = case.served.get("messages", [])
        chosen = [m["content"] for m in messages if (m["role"] == "assistant") == by_assistant]
        return stands_in(" ".join(chosen))

    copied, asked = stands_in(case.passage or ""), stands_in(case.question)
    return words.assign(
        is_name=is_name,
        repeated=asked | (said(by_assistant=False) & ~copied),
        hinted=asked | said(by_assistant=True),  # it can be copied even without the documents
        supported=copied | (words.logp_with - words.logp_without > RAISED),
    )


def judge_sentence(words: pd.DataFrame, raised: float = 0.0) -> dict[str, Any]:
    """Words that repeat the question or the instructions decide only if there are no others, as in
    the answer to "Ann or Bob?". But a name that no document has may be a false premise.
    The more the documents have `raised` the sentence's log p, the likelier it is a paraphrase."""
    premise = words.repeated & words.hinted & words.is_name & ~words.supported
    new = next((words[rows] for rows in (~words.repeated, premise) if rows.any()), words)
    surprise = 1e-3 - new.logp_without  # never zero, so that it can be a weight
    from_passage = len(new) > 0 and np.average(new.supported, weights=surprise) >= SUPPORTED
    behind = (new.best_without - new.logp_without).sum()
    from_memory = len(new) > 0 and behind <= KNOWN and not (new.hinted | new.repeated).any()
    lacking = words[(~words.supported & ~words.repeated) | (premise & (not from_memory))]
    doubt = 1 - np.exp(lacking.logp_with) * ~lacking.hinted
    marked = lacking[(doubt > 0.5) & (not from_memory)]
    return {
        "unsupported": float((doubt * (1 + lacking.is_name)).sum()) / (1 + max(raised, 0) / HALVES),
        "verdict": VERDICTS[from_passage + 2 * from_memory],
        "unsupported_words": marked.text.tolist(),
        "unsupported_spans": marked[["start", "end"]].to_numpy().tolist(),
    }


def with_changes(verdict: dict[str, Any], changes: list[dict], response: str) -> dict[str, Any]:
    """A changed sentence does not rest on the documents, however much of it is copied."""
    if not changes:
        return verdict | {"changes": []}
    spans = [[change["start"], change["end"]] for change in changes]
    for start, end in verdict["unsupported_spans"]:
        if not any(a < end and start < b for a, b in spans):
            spans.append([start, end])
    return {
        "verdict": "memory" if verdict["verdict"] in ("memory", "both") else "neither",
        "unsupported": verdict["unsupported"] + CHANGED,
        "unsupported_words": [response[start:end] for start, end in sorted(spans)],
        "unsupported_spans": sorted(spans),
        "changes": changes,
    }


def sources_of(case: ks.Case) -> list[Sentence]:
    """The documents' sentences, in the order of `ks.sources`."""
    sources = []
    for number, (start, end) in enumerate(case.spans.get("context", [])):
        passage = case.prompt[start:end]
        sources += [Sentence(passage[a:b], number) for a, b in ks.sentences(passage)]
    return sources


def judged(rows: pd.DataFrame, case: ks.Case, reader: str) -> Iterator[dict]:
    """A row for each sentence of one response."""
    words = judge_words(rows[rows.unit == "word"], case)
    is_given = case.served.get("response") is not None
    author = str(case.columns.get("model", "unknown")) if is_given else reader
    response, sources = case.response or "", sources_of(case)
    claims = ks.claims_only(response)
    for sentence in rows[rows.unit == "sentence"].to_dict("records"):
        start = sentence["start"]
        changes = changes_in(Sentence(claims[start : sentence["end"]]), sources)
        changes = [c | {"start": start + c["start"], "end": start + c["end"]} for c in changes]
        raised = sentence["logp_with"] - sentence["logp_without"]
        verdict = judge_sentence(words[words.sentence == sentence["sentence"]], raised)
        names = {"author": author, "read_by": reader}
        yield sentence | names | with_changes(verdict, changes, response)


def chosen_sources(row: dict, sources: pd.DataFrame, removed: pd.DataFrame) -> dict[str, Any]:
    """A sentence's best source, and one from each passage that would suffice alone. Where the best
    few were removed, that decides. A changed sentence's source is the one that it differs from."""
    ranked = sources[sources.level == "sentence"].sort_values("score", ascending=False)
    if row["changes"]:
        measured = ranked[ranked.source == row["changes"][0]["source"]].to_dict("records")
        return next(iter(measured), row["changes"][0])
    ranked = ranked[ranked.score > 0]
    if row["verdict"] not in ("passage", "both") or ranked.empty:
        return {}
    passages = sources[(sources.level == "passage") & (sources.effect_of_all > RAISED)]
    enough = passages.passage[passages.alone >= SUFFICES * passages.effect_of_all]
    sufficient = ranked[ranked.passage.isin(enough)].drop_duplicates("passage").source.tolist()
    refined = ranked.drop(columns="effect").merge(removed[["source", "effect"]])
    if (refined.effect > 0).any():
        ranked = refined.sort_values("effect", ascending=False, kind="stable")
    return ranked.iloc[0].to_dict() | {"sufficient": sufficient}


def support_of(step: ks.Step, cases: list[ks.Case]) -> pd.DataFrame:
    by_key = {case.key: case for case in cases}
    columns = [*SENTENCE, "level", *BEST, "alone", "effect_of_all"]
    sources = step.gathered("sources", cases).reindex(columns=columns)
    removed = step.gathered("sources_removed", cases).reindex(columns=columns)
    sources_at, removed_at = sources.groupby(SENTENCE).indices, removed.groupby(SENTENCE).indices
    support = []
    for key, words in step.gathered("response_logp", cases).groupby(ks.KEY_COLUMNS):
        origins = by_key[key].served.get("origins")
        for row in judged(words, by_key[key], step.run.model):
            at = (*key, row["sentence"])
            of_row = sources.iloc[sources_at.get(at, [])], removed.iloc[removed_at.get(at, [])]
            best = chosen_sources(row, *of_row)
            row |= {name: best[name] for name in BEST if name in best}
            row |= origins[best["passage"]] if origins and best else {}
            support.append(row | {"sufficient": best.get("sufficient", [])})
    texts = ["source_text", "file", "page"]
    table = pd.DataFrame(support, columns=SUPPORT).astype(dict.fromkeys(texts, object))
    types = {"source": "Int64", "passage": "Int64", "effect": float, "score": float}
    return table.fillna(dict.fromkeys(texts, "")).astype(types | dict.fromkeys(texts, str))


def finding(summary: pd.DataFrame) -> list[str]:
    if summary.empty:
        return ["No verdict is measured. The table `sources` has each source's score, in nats."]
    wording = (
        "as this model reads them, the average response has {passage} of its sentences resting on "
        "the passages alone, {memory} on memory alone, {both} on both and {neither} on neither. "
        "These are means of each response's shares, so a short one weighs as much as a long one"
    )
    return ks.findings.shares(summary, "measure", wording)


def in_words(changes: list[dict]) -> str:
    return "; ".join(f'"{change["said"]}" for "{change["source_says"]}"' for change in changes)


def summarise(step: ks.Step, support: pd.DataFrame) -> dict[str, pd.DataFrame]:
    groups = step.rows("response_logp", compact=False)[[*ks.KEY_COLUMNS, "group", "dataset"]]
    table = support.merge(groups.drop_duplicates())
    table = table.assign(**{verdict: table.verdict == verdict for verdict in VERDICTS})
    summary = ks.stats.summarise(ks.stats.long(table, VERDICTS), ["measure"])
    title = "Share of a response's sentences with each verdict, as a mean over the responses"
    step.summary("support_summary", summary, f"{title}.")

    def plot(shown: pd.DataFrame) -> Any:
        return ks.charts.bars(shown.assign(verdict=shown.measure), "condition", "verdict", "Share")

    step.figures("support", title, summary, plot)
    step.conclude(finding, summary)
    shown = support[["id", "variant", "sentence", "verdict", "unsupported", "text", "source_text"]]
    shown = shown.assign(unsupported_words=support.unsupported_words.map(", ".join))
    shown = shown.assign(
        changes=support.changes.map(in_words), file=support.file, page=support.page
    )
    shown = shown.assign(sufficient_sources=support.sufficient.map(len))
    step.summary("support_sentences", shown, "Each sentence, its verdict and its best source.")
    doubtful = shown.assign(is_changed=shown.changes != "")
    doubtful = doubtful.sort_values(["is_changed", "unsupported"], ascending=False, kind="stable")
    short = {
        name: doubtful[name].str.slice(0, 50) for name in ("text", "unsupported_words", "changes")
    }
    doubtful = doubtful[["id", "variant", "sentence", "verdict", "unsupported"]].assign(**short)
    first = "The most doubtful sentences (unsupported: about how many words lack support)"
    first += f"\nsupport_sentences{step.suffix}.csv has all sentences, with their sources."
    return {
        title: ks.stats.brief(summary, ["condition"], "measure"),
        first: doubtful.head(8).round(1),
    }


@ks.script("sources", __doc__, reads_log=True)
@click.option(
    "--only",
    type=click.Choice(["sources", "verdicts"]),
    help="Measure only each source's effect, or only the verdicts, which are much cheaper.",
)
@click.option(
    "--remove",
    type=ks.flags.COUNT,
    metavar="K",
    help="Check each sentence's K best sources by taking their text out of the prompt.",
)
@click.option(
    "--heads",
    type=ks.flags.COUNT,
    metavar="N",
    help="Hide each sentence's best source in one layer at a time, and then in each head of the N "
    "layers where that costs most.",
)
def main(step: ks.Step, only: str | None, remove: int | None, heads: int | None) -> None:
    if only == "verdicts" and (remove or heads):
        raise ks.UserError("--remove and --heads need the sources. Leave --only verdicts out.")
    cases = step.cases(WITH_PASSAGE)
    experiments = [ks.Experiment("sources", cases, method="hide")] * (only != "verdicts")
    experiments += [ks.Experiment("response_logp", cases, twin="closed_book")] * (only != "sources")
    step.measure(experiments, variants, trace, rows, unchanged=False)
    if count := sum(case.served.get("response") is None for case in cases):
        ks.warn(f"{count} cases came with no `response`, so the model's own answers are explained.")
    if remove:
        measure_strongest(step, "sources_removed", cases, "sources", remove, unchanged=False)
    if heads:
        measure_strongest(step, "source_layers", cases, "sources", 1)
        measure_strongest(step, "source_heads", cases, "source_layers", heads)

    results = {}
    if len(step.rows("response_logp")):
        support = support_of(step, step.run.cases)
        step.export(f"support{step.suffix}.parquet", support.to_parquet(index=False))
        results = summarise(step, support)
        reader = Path(step.run.model).name
        others = support[[Path(name).name.lower() != reader.lower() for name in support.author]]
        if count := len(others.drop_duplicates(ks.KEY_COLUMNS)):
            ks.warn(
                f"{count} responses came with the file, which does not name {reader} as their "
                "`model`. These results are its reading of them, not their writer's."
            )
    else:
        step.conclude(finding, pd.DataFrame())
    if len(table := step.rows("source_heads", compact=False)):
        best = strongest(table.drop_duplicates([*SENTENCE, "layer", "head"]), 3)
        best = best.sort_values(SENTENCE, kind="stable")[
            [*SENTENCE, "source", "layer", "head", "effect"]
        ]
        caption = "The heads in which hiding a sentence's best source costs it most, in nats"
        step.summary("source_heads_strongest", best, f"{caption}.")
        results[caption] = best.head(9).round(2)
    step.finish(results)


if __name__ == "__main__":
    main()
