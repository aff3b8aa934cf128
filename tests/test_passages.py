"""Step 01: the passage of each condition, keys, targets and spans."""

import pytest
import torch

from helpers import cases_of, succeed, write_rows
from knowstream.data.cases import Case, Unbuildable
from knowstream.data.conditions import QuestionContexts
from knowstream.data.facts import FactContexts
from knowstream.data.fakes import answer_type
from knowstream.data.sources import Passage, Question, Source, read_sources
from knowstream.data.text import contains, mentions
from knowstream.model.load import load
from reference import Plain

QUESTIONS, FACTS = read_sources(["sample"], None)


def contexts(*questions):
    return QuestionContexts(Source("d", list(questions)), seed=1, top_k=20)


def asked(*texts, answers=("Oslo",), **more):
    passages = [Passage(f"T{rank}", text) for rank, text in enumerate(texts)]
    return Question("d/1", "Which city is it?", list(answers), passages=passages, **more)


def test_gold_overlaps_least_with_the_internal_answer_and_then_ranks_best():
    question = asked("None.", "Oslo and Bergen.", "Oslo is it.", "Oslo too.")
    assert contexts(question).build(question, "gold", "Bergen").passage == "T2: Oslo is it."
    assert contexts(question).build(question, "gold", "Rome").passage == "T1: Oslo and Bergen."


def test_hard_is_the_best_negative_and_hard_minus_is_from_the_lower_half():
    question = asked("Oslo.", "B.", "C.", "Oslo!", "E.", "Oslo?")
    assert contexts(question).build(question, "hard", "").passage == "T1: B."
    assert contexts(question).build(question, "hard_minus", "").passage == "T4: E."


def test_a_fake_replaces_every_alias_and_is_not_the_internal_answer():
    question = asked(answers=["Oslo", "Kristiania"])
    question.passages = [Passage("Oslo", "Oslo was Kristiania. Osloites agree.")]
    others = [Question(c, "Which city?", [c]) for c in ("Rome", "Lima", "1905", "Oslo")]
    fake = contexts(question, *others).build(question, "fake", "It is Rome")
    assert fake == ("Lima: Lima was Lima. Osloites agree.", "Lima")


def test_supporting_paragraphs_are_gold_together_and_never_a_negative():
    question = asked("The city is near.", "Oslo.", "Other.", supporting=["T0", "T1"], ranked=False)
    built = contexts(question)
    assert built.build(question, "gold", "").passage == "T0: The city is near. T1: Oslo."
    assert built.build(question, "hard", "").passage == "T2: Other."
    question.answers = ["yes"]
    with pytest.raises(Unbuildable, match="yes/no"):
        built.build(question, "fake", "")


def test_every_sample_question_has_every_condition():
    built = QuestionContexts(QUESTIONS, seed=1, top_k=20)
    same_type = 0
    for question in QUESTIONS.questions:
        gold, fake = (built.build(question, condition, "") for condition in ("gold", "fake"))
        assert contains(gold.passage, question.answers) and contains(fake.passage, [fake.planted])
        for condition in ("fake", "hard", "random"):
            assert not contains(built.build(question, condition, "").passage, question.answers)
        types = {answer_type(question.question, c.planted)[0] for c in (gold, fake)}
        same_type += len(types) == 1
    assert same_type >= 0.9 * len(QUESTIONS.questions)


@pytest.mark.parametrize("place", [0, 2])
def test_a_facts_context_states_it_once_in_other_words(place):
    built = FactContexts(FACTS.facts, 1, 3, place, lambda text: len(text.split()))
    for fact in FACTS.facts:
        gold, fake, random = (built.build(fact, c, "") for c in ("gold", "fake", "random"))
        segments = gold.passage.split(". ")
        assert [contains(s, [fact.attribute]) for s in segments] == [i == place for i in range(3)]
        assert fact.subject in segments[place] and fact.prompt not in gold.passage
        assert fake.passage == gold.passage.replace(f" {fact.attribute}.", f" {fake.planted}.")
        assert fake.planted in {f.attribute for f in FACTS.facts if f.relation == fact.relation}
        assert not contains(random.passage, [fact.subject, fact.attribute])
        assert abs(len(random.passage.split()) - len(gold.passage.split())) <= 2


def test_spans_keys_and_targets(built):
    cases = cases_of(built)
    assert len({condition for _, condition in cases}) == 6
    for (name, condition), case in cases.items():
        text = {s: [case["prompt"][a:b] for a, b in found] for s, found in case["spans"].items()}
        assert text["query"] == [case["question"]]
        assert text.get("context", [None]) == [case["passage"]]
        assert text.get("subject", [None]) == [case["subject"]]
        if case["external_answer"]:
            found = mentions(case["passage"], [case["external_answer"]])
            assert text["key"] == [case["passage"][a:b] for a, b in found] != []
        if case["kind"] == "fact":
            assert case["target"] == (case["planted"] or case["answers"][0])
        else:
            own = cases[name, "gold"] if condition == "closed_book" else case
            assert case["target"] == own["external_answer"] is not None


def test_a_constrained_key_is_greedy_among_the_passages_runs(built, model):
    plain, encoder = Plain(model), load(str(model), None, None, "float32").encoder
    constrained = [c for c in cases_of(built).values() if c["key_source"] == "constrained"]
    assert len(constrained) > 10
    for case in constrained:
        runs = encoder.runs(Case(**case), 4)  # test_text.py checks these
        whole = {tuple(ids[:stop]) for ids, stops in runs for stop in stops}
        written, ends = (), encoder.line_ends([0])
        while len(written) < 4:
            logits = plain.model(torch.tensor([[*plain.prompt(case), *written]])).logits[0, -1]
            n = len(written)
            allowed = [run[n] for run in whole if run[:n] == written and len(run) > n]
            best = max(allowed + ends * (written in whole), key=lambda token: logits[token])
            if best in ends:
                break
            written += (best,)
        assert case["external_answer"] == plain.tokenizer.decode(written).strip()


def test_a_larger_limit_changes_no_earlier_case(run, built, model, tmp_path):
    start = ("build-passages", "--dataset", "sample", "--model", model, "--max-new-tokens", 4)
    succeed(*start, "--run", run, "--limit", 6)
    succeed(*start, "--run", tmp_path / "direct", "--limit", 6)
    assert cases_of(built).items() < cases_of(run).items()
    assert cases_of(run) == cases_of(tmp_path / "direct")


def test_questions_without_answers_get_the_best_passage_and_no_score(model, tmp_path):
    rows = [{"question": "Why?", "ctxs": [{"text": "First."}, {"text": "Second."}]}]
    file = write_rows(tmp_path / "a.jsonl", rows)
    succeed("build-passages", "--run", tmp_path / "run", "--model", model, "--dataset", file)
    _, case = cases_of(tmp_path / "run").values()
    assert (case["condition"], case["passage"], case["f1"]) == ("retrieved", "First.", None)
