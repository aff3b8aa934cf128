"""Step 01: the passage of each condition, keys, targets and spans."""

import pytest
import torch

import knowstream as ks
from helpers import cases_of, per_case, succeed, table, write_rows
from knowstream.build.conditions import QuestionContexts
from knowstream.build.corpus import Corpus
from knowstream.build.entities import Entities
from knowstream.build.fact_contexts import FactContexts
from knowstream.build.retrieval import Retriever
from knowstream.build.sources import read_sources
from knowstream.build.subjects import find_subject
from knowstream.cases.case import Case, Unbuildable
from knowstream.cases.keys import content_words
from knowstream.cases.passages import Passage
from knowstream.cases.records import Question
from knowstream.cases.rows import Columns
from knowstream.cases.text import contains, mentions
from knowstream.model.load import load
from knowstream.shipped import script
from reference import Plain

QUESTIONS, FACTS = read_sources(["sample"])


def contexts(*questions):
    return QuestionContexts([*questions], Retriever().rankings([*questions], None), seed=1)


def choose(contexts, question, condition, internal):
    """The context that step 01 chooses for a condition."""
    choosers = {function.__name__: function for function in script("build-passages").CONDITIONS}
    return choosers[condition](ks.Candidates(contexts, question, internal))


def asked(*texts, answers=("Oslo",), **more):
    passages = [Passage(f"T{rank}", text) for rank, text in enumerate(texts)]
    return Question("1", "Which city is it?", list(answers), passages=passages, **more)


def test_gold_overlaps_least_with_the_internal_answer_and_then_ranks_best():
    question = asked("None.", "Oslo and Bergen.", "Oslo is it.", "Oslo too.")
    assert choose(contexts(question), question, "gold", "Bergen").passage == "T2: Oslo is it."
    assert choose(contexts(question), question, "gold", "Rome").passage == "T1: Oslo and Bergen."


def test_hard_is_the_best_negative_and_hard_minus_is_from_the_lower_half():
    question = asked("Oslo.", "B.", "C.", "Oslo!", "E.", "Oslo?")
    assert choose(contexts(question), question, "hard", "").passage == "T1: B."
    assert choose(contexts(question), question, "hard_minus", "").passage == "T4: E."


def test_a_negative_does_not_name_the_person_in_another_way():
    question = asked("By Kaley Cuoco.", "By Kaley Smith.", answers=["Kaley Christine Cuoco"])
    question.question = "Who plays Penny?"
    assert choose(contexts(question), question, "hard", "").passage == "T1: By Kaley Smith."


def test_a_fake_replaces_every_alias_and_is_not_the_internal_answer():
    question = asked(answers=["Oslo", "Kristiania"])
    question.passages = [Passage("Oslo", "Oslo was Kristiania. Osloites agree.")]
    others = [Question(c, "Which city?", [c]) for c in ("Rome", "Lima", "1905", "Oslo")]
    fake = choose(contexts(question, *others), question, "fake", "It is Rome")
    assert fake == ("Lima: Lima was Lima. Osloites agree.", "Lima", "place")


def test_supporting_paragraphs_are_gold_together_and_never_a_negative():
    question = asked("The city is near.", "Oslo.", "Other.", supporting=["T0", "T1"], ranked=False)
    built = contexts(question)
    assert choose(built, question, "gold", "").passage == "T0: The city is near. T1: Oslo."
    assert choose(built, question, "hard", "").passage == "T2: Other."
    question.answers = ["yes"]
    with pytest.raises(Unbuildable, match="yes/no"):
        choose(built, question, "fake", "")


def test_supporting_paragraphs_are_gold_even_if_a_search_missed_them():
    question = asked("The city is near.", "Oslo.", supporting=["T0", "T1"])
    built = QuestionContexts([question], {"1": [Passage("T9", "Oslo too.")]}, seed=1)
    assert choose(built, question, "gold", "").passage == "T0: The city is near. T1: Oslo."


def test_every_sample_question_has_every_condition_with_no_further_model(tmp_path):
    corpus = Corpus(QUESTIONS.corpus, Columns(), tmp_path)
    rankings = Retriever().rankings(QUESTIONS.questions, corpus)
    built = QuestionContexts(QUESTIONS.pool, rankings, 1, corpus, Entities("./not-needed"))
    for question in QUESTIONS.questions:
        gold, fake = (choose(built, question, condition, "") for condition in ("gold", "fake"))
        assert contains(gold.passage, question.answers) and contains(fake.passage, [fake.planted])
        for condition in ("fake", "hard", "random"):
            assert not contains(choose(built, question, condition, "").passage, question.answers)


@pytest.mark.parametrize(
    ("question", "titles", "subject"),
    [
        ("who wrote emma", ["Emma (novel)"], "emma"),
        ("who wrote emma in paris", ["Emma", "Emma in Paris"], "emma in paris"),
        ("who wrote emma and ulysses", ["Emma", "Ulysses"], None),
        ("who wrote it", ["It (novel)"], None),
        ("was it Austen or Eliot", ["Austen"], None),
        ("who wrote persuasion", ["Emma"], None),
    ],
)
def test_a_subject_is_found_only_where_it_is_clear(question, titles, subject):
    ranking = [Passage("Wrote", "No answer."), *(Passage(t, "By Austen.") for t in titles)]
    assert find_subject(Question("1", question, ["Austen"]), ranking) == subject


def test_questions_with_a_subject_go_into_04_and_05(model, tmp_path, no_figures):
    passages = [{"title": "Emma (novel)", "text": "It is by Austen."}]
    rows = [{"question": "Who wrote Emma?", "answers": ["Austen"], "ctxs": passages}]
    start = ("--model", model, "--dataset", write_rows(tmp_path / "a.jsonl", rows), "--ner", "none")
    run, plain = tmp_path / "run", Plain(model)
    succeed("build-passages", "--run", run, *start, "--max-new-tokens", 3)
    succeed("knockout", "--run", run)
    succeed("causal-tracing", "--run", run, "--samples", 2, "--roles", "last_subject")
    assert set(table(run, "knockout").query("edge == 'subject>last'").condition) == {
        "closed_book",
        "gold",
    }
    for case, traced in per_case(run, "causal_tracing"):
        for row in traced.itertuples():
            restore = row.component, row.layer, row.position
            expected = plain.traced(case, 3 * plain.sigma(["Emma"]), 2, restore)
            assert row.p_restored == pytest.approx(expected, rel=1e-4, abs=0)


def test_a_long_passage_is_cut_around_its_key_and_counted(model, tmp_path, no_figures):
    text = "It is old. " * 300 + "Cairo lies on the Nile. " + "It is wet. " * 300
    question = "Which river flows through Cairo?"
    rows = [{"question": question, "answers": ["Nile"], "ctxs": [text, "It is dry. " * 400]}]
    file, run = write_rows(tmp_path / "a.jsonl", rows), tmp_path / "run"
    output = succeed("build-passages", "--run", run, "--model", model, "--dataset", file)
    assert "2 passages were too long" in output
    _, gold, hard = cases_of(run).values()
    assert abs(gold["passage"].count("old") - gold["passage"].count("wet")) < 3
    assert gold["words_cut"] == len(text.split()) - len(gold["passage"].split())
    assert hard["passage"].startswith("It is dry.") and "Nile" in gold["passage"]
    for case in (gold, hard):
        assert case["prompt"].endswith(f"{question}\nAnswer:")
        assert 474 < len(Plain(model).prompt(case | {"lead": ""})) <= 512 - 32
    assert "longer than" not in succeed("saliency", "--run", run)


def test_01_ends_with_what_it_read_built_and_left_out(model, tmp_path):
    rows = [
        {"question": f"Q{n}?", "answers": ["Oslo"], "ctxs": ["Oslo." if n else "No."]}
        for n in range(3)
    ]
    start = ("--model", model, "--dataset", write_rows(tmp_path / "a.jsonl", rows), "--ner", "none")
    output = succeed("build-passages", "--run", tmp_path / "run", *start)
    lines = [line.split() for line in output.splitlines()]
    header = ["dataset", "read", "closed_book", "gold", "hard", "random"]
    title = [line[:2] for line in lines].index(["Rows", "read"])
    assert lines[title + 1][:6] == header
    assert lines[title + 2][:6] == ["a", "3", "3", "2", "1", "2"]
    assert ["gold", *["no", "passage", "holds", "the", "answer"], "1"] in lines
    assert any({"condition", "em", "f1"} <= set(line) for line in lines)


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
        text = {s: [case["prompt"][a:b] for a, b in ranges] for s, ranges in case["spans"].items()}
        assert text["query"] == [case["question"]]
        assert text.get("context", [None]) == [case["passage"]]
        assert text.get("subject", [None]) == [case["subject"]]
        if case["external_answer"]:
            ranges = mentions(case["passage"], [case["external_answer"]])
            assert text["key"] == [case["passage"][a:b] for a, b in ranges] != []
        if case["kind"] == "fact":
            assert case["target"] == (case["planted"] or case["answers"][0])
        else:
            source = cases[name, "gold"] if condition == "closed_book" else case
            assert case["target"] == source["external_answer"] is not None


def test_a_constrained_key_is_greedy_among_the_passages_runs(built, model):
    plain, encoder = Plain(model), load(str(model), None, None, "float32").encoder
    constrained = [c for c in cases_of(built).values() if c["key_source"] == "constrained"]
    assert len(constrained) > 10
    for stored in constrained:
        case = stored | {"lead": ""}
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
        said, kept = plain.tokenizer.decode(written).strip(), stored.get("lead", "")
        assert said.startswith(kept := kept + case["external_answer"])
        assert not content_words(said.removeprefix(kept))


def test_a_larger_limit_changes_no_earlier_case(run, built, model, tmp_path):
    start = ("build-passages", "--dataset", "sample", "--model", model, "--max-new-tokens", 4)
    succeed(*start, "--run", run, "--limit", 6)
    succeed(*start, "--run", run, "--limit", 2)  # a smaller one takes nothing away
    succeed(*start, "--run", tmp_path / "direct", "--limit", 6)
    assert cases_of(built).items() < cases_of(run).items()
    assert cases_of(run) == cases_of(tmp_path / "direct")


def test_questions_without_answers_get_the_best_passage_and_no_score(model, tmp_path):
    rows = [{"question": "Why?", "ctxs": [{"text": "First."}, {"text": "Second."}]}]
    file = write_rows(tmp_path / "a.jsonl", rows)
    succeed("build-passages", "--run", tmp_path / "run", "--model", model, "--dataset", file)
    _, case = cases_of(tmp_path / "run").values()
    assert (case["condition"], case["passage"], case["f1"]) == ("retrieved", "First.", None)
