"""Let the model answer new cases, and work out their keys and targets."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from knowstream.cases import keys, metrics, prompts
from knowstream.cases.case import Case, Unbuildable
from knowstream.cases.cutting import kept_range
from knowstream.cases.served_prompt import write_served_prompt
from knowstream.cases.targets import borrow_target, choose_attribute, pair_with_gold
from knowstream.cases.text import contains, starts_with
from knowstream.errors import UserError, warn
from knowstream.hashing import digest
from knowstream.run.dry_run import stand_in_answer
from knowstream.run.engine import Engine
from knowstream.run.parts import Parts

if TYPE_CHECKING:
    from knowstream.model.jobs import Item

ANSWERS = "cases/answers"


def refuse_overflow(engine: Engine, key: Iterable[str]) -> None:
    """Of a case whose result is not finite. In float16 the precision may be the cause, and to skip
    such cases would leave out just those with the largest activations."""
    if engine.runner.precision == "float16":
        raise UserError(
            f"A value for the case {' '.join(key).strip()} is not finite, most likely since it is "
            "too large for float16. No case is left out for that. Build the run in a new --run "
            "folder with --dtype bfloat16, which has the range of float32."
        )


class Answering:
    """`skipped` gathers the reason for each case that was left out."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.skipped: dict[tuple[str, str, str], str] = {}
        self.written: dict[tuple, list[int] | None] = {}  # the tokens that `decode` last got

    def closed_book(self, cases: list[Case]) -> dict[str, Case]:
        """Answer the cases that have no passage. Returns those that were answered, by id."""
        answered = {case.id: case for case in self.respond("closed-book answers", cases)}
        for case in answered.values():
            case.internal_answer = case.response
            if is_cloze(case):
                case.known = starts_with(case.response or "", case.answers)
            elif (key := keys.answer_within(case)) != case.response:
                case.internal_key = key
        return answered

    def with_passages(self, closed: dict[str, Case], cases: list[Case]) -> list[Case]:
        """Answer the cases that have a passage, and return all cases, finished."""
        cases = [case for case in cases if case.id in closed]
        usual = self.respond("answers with a passage", [case for case in cases if not case.served])
        answered = {
            case.key for case in usual + self.respond_in_full([c for c in cases if c.served])
        }
        cases = [case for case in cases if case.key in answered]
        by_id = {name: [case] for name, case in closed.items()}
        for case in cases:
            for name in ("internal_answer", "internal_key", "known"):
                setattr(case, name, getattr(closed[case.id], name))
            self.choose_key(case)
            by_id[case.id].append(case)
        # A served response that takes nothing from its passages has no key.
        keyless = [c for c in cases if c.key_source is None and not (is_cloze(c) or c.served)]
        copied = self.decode("constrained answers", keyless, constrained=True)
        for case in cases:
            written = case.response or ""
            if case.key in copied and (key := keys.constrained_key(case, copied[case.key])):
                case.external_answer, case.key_source, written = (
                    key,
                    "constrained",
                    copied[case.key],
                )
            if case.external_answer:
                if ranges := prompts.find(case, "context", case.external_answer):
                    case.spans["key"] = ranges
                if case.target is None:
                    case.target, case.target_source = case.external_answer, "external"
                    is_unsaid = case.key_source == "stated" and not contains(written, [case.target])
                    said = keys.answer_within(case) if is_unsaid else case.target
                    case.lead = keys.lead_of(written, said or "")
        for case, *others in by_id.values():
            borrow_target(case, others)
            share_gap([case, *others])
            pair_with_gold(others)
        return [case for group in by_id.values() for case in group]

    def choose_key(self, case: Case) -> None:
        """Every rule but the last, which needs the model."""
        if is_cloze(case):
            choose_attribute(case)
        elif case.key_source is None and case.planted and self.engine.setup["key"] == "stated":
            case.external_answer, case.key_source = keys.bare(case.planted), "stated"
        elif case.key_source is None and (chosen := keys.key_in_response(case)):
            case.external_answer, case.key_source = chosen

    def respond(self, name: str, cases: list[Case]) -> list[Case]:
        cases = self.with_prompts(cases)
        responses = self.decode(name, cases, constrained=False)
        for case in cases:
            if case.key in responses:
                case.response = responses[case.key]
                vars(case).update(metrics.scores(case.response, case.answers, case.answer_parts))
            if tokens := self.written.get(case.key):
                case.gap = unusual_gap(case, self.engine.loaded.encoder.written(tokens))
        answered = [case for case in cases if case.key in responses]
        self.warn_of_poor_responses(
            name, [case for case in answered if case.key in self.written and not case.served]
        )
        return answered

    def respond_in_full(self, cases: list[Case]) -> list[Case]:
        """Give served cases the response that came with them, or else the model's whole one."""
        encoder, longest = self.engine.loaded.encoder, self.engine.setup["whole_tokens"]
        items: list[Item] = []
        for case in (cases := self.with_prompts(cases)):
            tokens, given = encoder.encode(case), case.served["response"]
            tokens.ends = sorted(encoder.eos)
            if reason := encoder.too_long(
                tokens, longest if given is None else encoder.count(given)
            ):
                self.skipped[case.key] = f"with its response, {reason}"
            elif given is None:
                items.append((tokens, []))
        written = self.generate("whole answers", items, longest) if items else {}
        for case in (case for case in cases if case.key not in self.skipped):
            if (text := case.served["response"]) is None:
                if (ids := written.get(case.key, [])) is None:
                    self.skip_not_finite(case)
                    continue
                text = encoder.written(ids) if ids else stand_in_answer(case)
            case.response, space = text.strip(), text[: len(text) - len(text.lstrip())]
            if space or case.key in written or case.prompt.endswith(">"):  # which ends a marker
                case.gap = space
            vars(case).update(metrics.scores(case.response, case.answers, case.answer_parts))
        if cut := sum(bool(ids) and ids[-1] not in encoder.eos for ids in written.values()):
            warn(
                f"{cut} of {len(written)} responses were cut off at {longest} tokens. For longer "
                "ones, raise --max-new-tokens in a new --run folder."
            )
        return [case for case in cases if case.key not in self.skipped]

    def with_prompts(self, cases: list[Case]) -> list[Case]:
        """Those whose prompt could be written."""
        for case in cases:
            try:
                self.write_prompt(case)
            except Unbuildable as reason:
                self.skipped[case.key] = str(reason)
        if any(c.served.get("form") == "messages" and c.passage and not c.chat for c in cases):
            warn(
                "this model has no chat template, so it reads the messages one after the other, "
                "with a blank line between them. An instruction-tuned model reads them as sent."
            )
        return [case for case in cases if case.key not in self.skipped]

    def warn_of_poor_responses(self, name: str, cases: list[Case]) -> None:
        """Only questions can be cut off: a fact's sentence may well go on after its attribute."""
        ends, longest = {*self.engine.loaded.model.line_ends}, self.engine.setup["max_new_tokens"]
        questions = [case for case in cases if case.kind == "question"]
        empty = sum(not case.response for case in cases)
        cut = sum((self.written[case.key] or [-1])[-1] not in ends for case in questions)
        if 2 * empty > len(cases):
            warn(
                f"{empty} of {len(cases)} {name} are empty, so their keys and scores say little. "
                "Check that --template ends with a cue, and give a tuned model --chat."
            )
        elif 2 * cut > len(questions):
            warn(
                f"{cut} of {len(questions)} {name} were cut off at --max-new-tokens {longest}. "
                "Raise it in a new --run folder, or ask for short answers with --template."
            )

    def write_prompt(self, case: Case) -> None:
        """A passage that is too long for the model is cut around its key. A question is never cut,
        nor is a list of passages, since that would move the gold one."""
        encoder, setup = self.engine.loaded.encoder, self.engine.setup
        is_ours = setup["template"] == prompts.DEFAULT_TEMPLATE
        if case.served and (is_ours or case.served["form"] != "parts"):
            write_served_prompt(case, encoder.tokenizer, setup["chat"])
            is_guessed = not (case.chat or case.served["named"])
            if is_guessed and encoder.controls.pattern.search(case.prompt):
                raise Unbuildable(
                    "the prompt has a chat's markers: name its passages, or give `messages`"
                )
            return

        def write(case: Case) -> None:
            forms, facts, template = self.engine.forms, self.engine.fact_forms, setup["template"]
            prompts.write_prompt(
                case, forms, setup["chat"], prompts.lead(template), facts, template
            )

        def fits(passage: str | None) -> bool:
            write(trial := replace(case, passage=passage))
            # Leave twice the room: a response can have more tokens when it is tokenised again.
            return not encoder.too_long(encoder.encode(trial), 2 * setup["max_new_tokens"])

        if case.passage and not (case.passages or case.served) and not fits(case.passage):
            keep = [*filter(None, [case.external_answer or case.planted])]
            if kept := kept_range(case.passage, keep, fits, encoder.longest):
                start, end = kept
                shorter = case.passage[start:end]
                moved = {
                    name: [(a - start, b - start) for a, b in ranges if start <= a and b <= end]
                    for name, ranges in case.passage_spans.items()
                }
                case.passage_spans = {name: ranges for name, ranges in moved.items() if ranges}
                case.words_cut = len(case.passage.split()) - len(shorter.split()) or 1
                case.passage = shorter
                case.planted = case.planted if contains(shorter, [case.planted or ""]) else None
        write(case)

    def decode(self, name: str, cases: list[Case], constrained: bool) -> dict[tuple, str]:
        encoder, longest = self.engine.loaded.encoder, self.engine.setup["max_new_tokens"]
        items: list[Item] = []
        for case in cases:
            tokens = encoder.encode(case)
            if reason := encoder.too_long(tokens, longest):
                self.skipped[case.key] = reason
                continue
            tokens.runs = encoder.runs(case, longest) if constrained else None
            if tokens.runs != []:  # a passage without a word has no key
                items.append((tokens, []))
        written = self.written = self.generate(name, items)
        texts = {}
        for case in cases:
            if written.get(case.key) is not None:
                texts[case.key] = encoder.decode(written[case.key])
            elif case.key in written and not constrained:
                self.skip_not_finite(case)
            elif self.engine.options.dry_run and case.key not in self.skipped:
                texts[case.key] = stand_in_answer(case)
        return texts

    def skip_not_finite(self, case: Case) -> None:
        refuse_overflow(self.engine, case.key)
        self.skipped[case.key] = "the model's logits were not finite"

    def generate(self, name: str, items: list[Item], longest: int = 0) -> dict[tuple, Any]:
        """The tokens of each response. They are stored at once, so a later command reuses them."""
        from knowstream.model.jobs import answering_task

        engine, longest = self.engine, longest or self.engine.setup["max_new_tokens"]
        parts = Parts(engine.run, f"{ANSWERS}/{digest(engine.signature())}")
        stored = {
            asked: tokens
            for records, about in parts.records()
            if engine.adopts(about["precision"])
            for asked, tokens in records
        }
        asked = {
            case.key: digest(case.prompt, case.runs, *([longest] if case.ends else []))
            for case, _ in items
        }
        left = [item for item in items if asked[item[0].key] not in stored]
        task = answering_task(name, longest)
        for _, rows in engine.runner.map(task, left):
            records = [(asked[row["case"]], row["tokens"]) for row in rows]
            parts.add_records(records, {"precision": engine.runner.precision})
            stored.update(records)
        return {key: stored[prompt] for key, prompt in asked.items() if prompt in stored}


def is_cloze(case: Case) -> bool:
    """Whether it is a fact with an attribute, which is then its key and its target."""
    return case.kind == "fact" and bool(case.answers)


def unusual_gap(case: Case, written: str) -> str | None:
    """The white space before the response, if an answer would begin there and it is not the usual.
    A comma shows nothing about that, nor does a fact's sentence that goes on in another way."""
    gap, response = written[: len(written) - len(written.lstrip())], case.response or ""
    if case.kind == "fact":
        is_answer = begins_with_attribute(case)
    else:
        is_answer = bool(response) and (bool(gap) or response[0].isalnum())
    return gap if is_answer and gap != prompts.joint(case.prompt) else None


def begins_with_attribute(fact: Case) -> bool:
    return starts_with(fact.response or "", [*fact.answers, fact.planted or ""])


def share_gap(cases: list[Case]) -> None:
    """Of one fact's cases, those that miss the attribute score it as another has written it."""
    shown = next((case.gap for case in cases if case.gap is not None), None)
    for case in cases:
        if case.kind == "fact" and not begins_with_attribute(case):
            case.gap = shown


def warn_of_unlike_queries(engine: Engine, cases: list[Case], all_cases: list[Case]) -> None:
    """Conditions are compared token by token, so a query must have the same tokens in each."""
    query_ids, ids = engine.loaded.encoder.query_ids, {case.id for case in cases}
    alone = {c.id: query_ids(c) for c in all_cases if c.id in ids and c.passage is None}
    paired = [c for c in cases if c.passage is not None and c.id in alone and not c.served]
    if unlike := [case for case in paired if query_ids(case) != alone[case.id]]:
        if unlike[0].kind == "question":
            fix = "With --template, put the same characters around {question} in both of its parts."
        elif has_unsuited_forms(engine):
            fix = (
                "Build the cases in a new --run folder, which chooses what stands between the two."
            )
        else:
            fix = "Reword its start."
        warn(
            f"in {len(unlike)} of {len(paired)} cases the query has other tokens after the passage "
            f"than in closed book (first in {unlike[0].id}), so conditions differ in more than the "
            f"passage. {fix}"
        )


def has_unsuited_forms(engine: Engine) -> bool:
    """Whether the run joins a fact to its context in another way than its tokenizer calls for."""
    return engine.fact_forms != prompts.fact_forms(engine.loaded.encoder.query_ids)


def warn_of_unsuited_forms(engine: Engine, cases: list[Case]) -> None:
    if has_unsuited_forms(engine):
        warn_of_unlike_queries(engine, cases, engine.run.cases)
