"""09's sources: for each sentence of a response, the passages painted by what it needs of them."""

from __future__ import annotations

import re
import textwrap
from dataclasses import replace
from typing import Any

import altair as alt
import pandas as pd

from knowstream.cases.case import Case
from knowstream.cases.sentences import response_sentences, split
from knowstream.errors import UserError
from knowstream.run.answering import Answering, unusual_gap
from knowstream.run.experiment import Experiment
from knowstream.tools.show import drawing, labels
from knowstream.tools.show.picture import Picture
from knowstream.tools.show.prompt import Prompt

FULL_COLOUR = 5.0  # nats at least, so that a weak best source stays pale
CUE = re.compile(r"\w+:")
LEGEND = "Gain in log p (nats)"


def with_passage(prompt: Prompt) -> Case:
    """In a string, the last sentence is the question, and all before it is the passage. A cue
    such as "Answer:" goes with the sentence before it."""
    case = prompt.case
    start, end = case.spans.get("query", case.spans["body"])[0]
    *passage, question = [(start + a, start + b) for a, b in split(case.prompt[start:end])]
    if len(passage) > 1 and CUE.fullmatch(case.prompt, *question):
        question = passage.pop()[0], question[1]
    if not passage:
        raise UserError(
            "The prompt is one sentence, so it has no sources. Put a passage before it, or give a "
            'case such as {"question": ..., "passage": ...}.'
        )
    spans = {"context": [(passage[0][0], passage[-1][1])], "query": [question]}
    return replace(case, spans=case.spans | spans)


def with_response(prompt: Prompt, case: Case, response: str | None) -> Case:
    if response is not None:
        prompt.answer(response)  # which refuses anything but a text
        return replace(case, response=response.strip())
    if case.response is None:
        answering = Answering(prompt.engine)
        case = replace(case, response=answering.decode("show", [case], False).get(case.key))
        for reason in answering.skipped.values():
            raise UserError(f"The model cannot answer the prompt: {reason}.")
        case.gap = unusual_gap(case, prompt.encoder.written(answering.written[case.key] or []))
    return case


def painted_passages(case: Case, rows: pd.DataFrame, scaled_by: pd.Series) -> Any:
    """The passages word by word, so that lines can break. A word has its sentence's value."""
    pieces: list[dict[str, Any]] = []
    for row in rows.to_dict("records"):
        if pieces:
            ends_line = "\n" in case.prompt[pieces[-1]["end"] : row["start"]]
            pieces.append({"text": " ", "value": None, "ends_line": ends_line})
        about = {"value": row["value"], "label": f"source {row['source']}", "end": row["end"]}
        words = re.findall(r"\S{1,20}\s?", row["source_text"])
        pieces += [{"text": word, "ends_line": False, **about} for word in words]
    table = pd.DataFrame(pieces).assign(marked=False).astype({"value": float})
    return drawing.painted(table, LEGEND, scaled_by)


def sources(prompt: Prompt, *, answer: str | None = None, sentence: int | None = None) -> Picture:
    case = with_passage(prompt) if prompt.is_text else prompt.case
    if "context" not in case.spans:
        raise UserError("This case has no passage, so it has no sources. Give it a `passage`.")
    prompt = replace(
        prompt, case=replace(with_response(prompt, case, answer), lead="", target=None)
    )
    text = prompt.case.response or ""
    response = [text[start:end] for start, end in response_sentences(text)]
    if sentence is not None and response and sentence >= len(response):
        raise UserError(f"The response has the sentences 0 to {len(response) - 1}. Choose one.")
    script, tokens = prompt.script("sources"), prompt.encode(lead="")
    experiment = Experiment("sources", [], method="hide")
    variants = script.variants(prompt.model, tokens, experiment)
    prompt.measure(tokens, variants, script.trace, "take fewer passages", unchanged=False)
    table = pd.DataFrame(script.rows(tokens, experiment, variants)).query("level == 'sentence'")
    table = table if sentence is None else table[table.sentence == sentence]
    table = table.drop(columns="level").rename(columns={"score": "value"})
    table = table.assign(sentence_text=[response[index] for index in table.sentence])

    panels = []
    caption = [
        f"{prompt.origin} Each panel is for one sentence of the response. It paints each sentence "
        "of the passages by how much it adds to the log p of that response sentence: the mean of "
        "what it adds to the other sources, and what it adds alone."
        f" Each panel's colours reach its largest value, or at least {FULL_COLOUR:g} nats."
    ]
    if prompt.is_text:
        ((start, end),) = prompt.case.spans["query"]
        caption[0] += f" The question is {labels.in_quotes(prompt.case.prompt[start:end])}."
    for index, rows in table.groupby("sentence"):
        heading = textwrap.wrap(labels.printable(f"Sentence {index}: {response[index]}"), 130)
        scaled_by = pd.Series([*rows.value, FULL_COLOUR])
        panels.append(drawing.titled(painted_passages(prompt.case, rows, scaled_by), heading))
        best = rows.loc[rows.value.idxmax()]
        source = labels.in_quotes(best.source_text, 90)
        caption.append(
            f"Sentence {index} needs most: {source} ({best.value:.1f} nats)."
            if best.value >= 0.05
            else f"Sentence {index} is made likelier by no source."
        )
    chart = alt.vconcat(*panels, spacing=24).resolve_scale(color="independent")
    return Picture(chart, table.reset_index(drop=True), "Sources of the response", caption)
