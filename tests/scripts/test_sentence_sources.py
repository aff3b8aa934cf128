"""Script 09 against plain passes, and its verdicts on planted numbers."""

import runpy
import shutil

import pandas as pd
import pytest
import torch

from helpers import (
    ROOT,
    assert_same_results,
    cases_of,
    per_case,
    refused,
    succeed,
    table,
    without_figures,
    write_rows,
)
from knowstream.cases.case import KEY_COLUMNS, Case
from knowstream.shipped import script
from reference import Plain

DOCUMENTS = ["Oslo lies in Norway. It is cold.", "Bern is small."]
TEXT, QUESTION = "\n".join(DOCUMENTS), "Where is Oslo?"
PROMPTS = {"after": f"{TEXT}\n{QUESTION}", "before": f"{QUESTION}\n{TEXT}\nBe <b>brief</b>."}
SAID = ["In Norway.", "It has nine hills."]
ROWS = [
    {"id": name, "prompt": f"Read this.\n{prompt}\nAnswer:", "passages": DOCUMENTS}
    | {"response": " ".join(SAID)}
    for name, prompt in PROMPTS.items()
]
TABLES = ["sources", "response_logp", "sources_removed", "source_layers", "source_heads"]
EVERYTHING = "--remove", 2, "--heads", 1


def measured(folder, model, *options):
    start = "--model", model, "--cases", write_rows(folder / "log.jsonl", ROWS)
    with without_figures():
        succeed("sources", "--run", folder, *start, "--max-new-tokens", 2, *EVERYTHING, *options)
    return folder


@pytest.fixture(scope="module")
def explained(model, tmp_path_factory):
    return measured(tmp_path_factory.mktemp("explained"), model)


def sentence_logp(plain, case, sentence, hidden=(), layers=()):
    """By the chain rule, from passes that end after the sentence and before it."""
    span = case | {"spans": {"hidden": hidden, "documents": case["spans"].get("context", [])}}
    sources, after = plain.span(span, "hidden"), max(plain.span(span, "documents"), default=0) + 1

    def upto(count):
        text = " ".join(SAID[:count])
        rest = range(after, len(plain.prompt(case)) + len(plain.answer(case, text)) - 1)
        return plain.knockout(case, text, sources, rest, layers if sources else []) if text else 0

    case = case | {"lead": ""}
    return upto(sentence + 1) - upto(sentence)


@pytest.mark.parametrize("family", ["llama-2", pytest.param("gemma-2", marks=pytest.mark.slow)])
def test_every_effect_equals_the_plain_one(family, model_of, explained, tmp_path):
    run = explained if family == "llama-2" else measured(tmp_path, model_of(family))
    plain, stored = Plain(model_of(family)), {name: table(run, name) for name in TABLES}
    for case, rows in per_case(run, "sources"):
        whole = [sentence_logp(plain, case, n) for n in range(2)]
        said = rows[rows.sentence == 0].groupby("level").source_text.agg(list).to_dict()
        assert said["passage"] == DOCUMENTS
        assert said["sentence"] == ["Oslo lies in Norway.", "It is cold.", "Bern is small."]
        for row in rows.itertuples():
            cut = sentence_logp(plain, case, row.sentence, [(row.start, row.end)], plain.layers)
            expected = whole[row.sentence], whole[row.sentence] - cut
            assert (row.logp, row.effect) == pytest.approx(expected, abs=1e-4)
            documents = case["spans"]["context"]
            level = rows[(rows.level == row.level) & (rows.source != row.source)]
            rest = [*zip(level.start, level.end, strict=True)]
            alone, nothing = (
                sentence_logp(plain, case, row.sentence, hidden, plain.layers)
                for hidden in (rest, documents)
            )
            assert row.alone == pytest.approx(alone - nothing, abs=1e-4)
            assert row.effect_of_all == pytest.approx(whole[row.sentence] - nothing, abs=1e-4)
            assert row.score == pytest.approx((row.effect + row.alone) / 2)
        rows = rows[rows.level == "sentence"]
        places = {row.source: (row.start, row.end) for row in rows.itertuples()}
        best = rows.loc[rows.groupby("sentence").score.idxmax()].source.tolist()
        removed, layers, heads = (stored[n][stored[n].id == case["id"]] for n in TABLES[2:])
        assert {*best} <= {*removed.source} and len(layers) == 2 * len(plain.layers)
        for row in removed.itertuples():
            start, end = places[row.source]
            space = int(row.source == 0)  # it opens a line, and goes with the space after it
            left = case["prompt"][: start - 1 + space] + case["prompt"][end + space :]
            shorter = case | {"prompt": left}
            expected = whole[row.sentence] - sentence_logp(plain, shorter, row.sentence)
            assert row.effect == pytest.approx(expected, abs=1e-4)
        strongest = layers.loc[layers.groupby("sentence").effect.idxmax()].layer.tolist()
        assert heads.groupby("sentence").layer.agg(set).tolist() == [{n} for n in strongest]
        for row in [*layers.itertuples(), *heads.itertuples()]:
            where = {row.layer: [row.head] if hasattr(row, "head") else slice(None)}
            cut = sentence_logp(plain, case, row.sentence, [places[row.source]], where)
            assert row.source == best[row.sentence]
            assert row.effect == pytest.approx(whole[row.sentence] - cut, abs=1e-4)


def test_words_and_sentences_are_scored_with_and_without_the_documents(explained, model):
    plain, cases = Plain(model), cases_of(explained)
    for case, rows in per_case(explained, "response_logp"):
        assert list(rows[rows.unit == "sentence"].text) == SAID
        assert {"Norway", "nine", "hills"} <= {*rows.text} and "It" not in {*rows.text}
        for side, read in (("with", case), ("without", cases[case["id"], "closed_book"])):
            read = read | {"lead": ""}
            for row in rows[rows.unit == "sentence"].to_dict("records"):
                expected = sentence_logp(plain, read, row["sentence"])
                assert row[f"logp_{side}"] == pytest.approx(expected, abs=1e-4)
            before, upto = (plain.answer(read, text) for text in ("In", "In Norway"))
            logits = plain.model(torch.tensor([plain.prompt(read) + upto[:-1]])).logits[0]
            logprobs = logits[len(before) - len(upto) :].log_softmax(-1)
            word = rows[rows.text == "Norway"].iloc[0]
            written = sum(
                float(row[t]) for row, t in zip(logprobs, upto[len(before) :], strict=True)
            )
            assert word[f"logp_{side}"] == pytest.approx(written, abs=1e-4)
            assert word[f"best_{side}"] == pytest.approx(float(logprobs.amax(1).sum()), abs=1e-4)


def test_a_citation_is_in_no_score(model, tmp_path, no_figures):
    said = {"bare": "In Norway", "cited": "In Norway [oslo.pdf]"}
    rows = [ROWS[0] | {"id": name, "response": response} for name, response in said.items()]
    log = write_rows(tmp_path / "log.jsonl", rows)
    succeed("sources", "--run", tmp_path, "--model", model, "--cases", log, "--max-new-tokens", 1)
    bare, cited = (rows for _, rows in table(tmp_path, "sources").groupby("id"))
    assert list(cited.score) == pytest.approx(list(bare.score), abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [("--remote", "--host", "local"), pytest.param(("--batch-tokens", 1), marks=pytest.mark.slow)],
)
def test_a_job_and_small_batches_change_nothing(options, explained, model, tmp_path):
    assert_same_results(measured(tmp_path, model, *options), explained, TABLES)


def test_shards_finish_what_is_left(explained, tmp_path, no_figures):
    folder = shutil.copytree(explained, tmp_path / "run")
    for name in (*TABLES, "support"):
        (folder / f"{name}.parquet").unlink()
    succeed("sources", "--run", folder, "--only", "verdicts", "--limit", 1)
    assert table(folder, "support").id.nunique() == 1 and not (folder / "sources.parquet").exists()
    for shard in ("1/2", "0/2"):
        succeed("sources", "--run", folder, *EVERYTHING, "--shard", shard)
    assert_same_results(folder, explained, TABLES)
    assert list(table(folder, "support").verdict) == list(table(explained, "support").verdict)
    assert "Leave --only" in refused("sources", "--run", folder, "--only", "verdicts", "--heads", 1)


def test_a_run_of_3520f13_opens_and_keeps_its_effects_when_it_is_measured_again(
    tmp_path, no_figures
):
    shutil.unpack_archive(ROOT / "tests/fixtures/runs-3520f13.zip", tmp_path)
    shutil.unpack_archive(ROOT / "tests/fixtures/scripts-3520f13.zip", tmp_path / "scripts")
    run = tmp_path / "passages"
    then, said = table(run, "sources"), table(run, "support")
    succeed("report", run)
    assert (run / "report.html").read_text().count('<div class="sentence">') == len(said) > 0
    options = "--run", run, "--model", ROOT / "tests/fixtures/model", "--limit", 1, "--remove", 1
    assert "Add --overwrite" in refused("sources", *options)
    assert len(table(run, "sources")) == len(then)
    copy = runpy.run_path(str(tmp_path / "scripts/analyses/09_sources.py"))
    copy["main"]([*map(str, options), "--as", "old"], standalone_mode=False)
    succeed("sources", *options[:6], "--only", "verdicts", "--overwrite")
    succeed("report", run)
    assert 'class="source"' not in (run / "report.html").read_text()  # those are the old ones
    succeed("sources", *options, "--overwrite")
    for name in ("sources", "sources-old"):
        both = then.merge(table(run, name), on=[*KEY_COLUMNS, "level", "source", "sentence"])
        assert len(both) == len(then)
        assert list(both.effect_x) == pytest.approx(list(both.effect_y), abs=1e-4)


def test_it_explains_the_cases_of_step_01(run, no_figures):
    succeed("sources", "--run", run, "--conditions", "gold", "--limit", 2)
    for case, rows in per_case(run, "sources"):
        assert list(rows[rows.level == "passage"].source_text.unique()) == [case["passage"]]


# A word, its log p with and without the documents, and the best log p in its place without them.
COPIED, RECALLED = ("Norway", -0.1, -5, -1), ("Europe", -0.2, -0.3, -0.3)
INVENTED, COMMON = ("1048", -9, -9, -1), ("hills", -9, -9, -1)


@pytest.mark.parametrize(
    ("words", "verdict", "marked", "unsupported"),
    [
        ([COPIED], "passage", [], 0),
        ([("Norway", -0.1, -1, -1)], "both", [], 0),
        ([RECALLED], "memory", [], 2 * 0.181),
        ([INVENTED, COMMON], "neither", ["1048", "hills"], 3),
        ([("Norway", -0.1, -12, -1), COMMON], "passage", ["hills"], 1),  # half invented
        ([("Oslo", -9, -9, -1), COPIED], "passage", [], 0),  # the question's word decides nothing
        ([("brief", -9, -9, -1), RECALLED], "memory", [], 2 * 0.181),  # nor does an instruction's
        ([("Oslo", -1, -9, -1)], "passage", [], 0),  # unless there is no other
        ([("chilly", -1, -9, -1)], "passage", [], 0),  # a paraphrase
        ([("freezing", -9, -9, -1)], "passage", [], 0),  # another form of a word
        ([("Norwalk", -9, -9, -1)], "neither", ["Norwalk"], 2),  # a name has only one form
        ([("freezer", -9, -9, -1)], "neither", ["freezer"], 1),
        ([("Gehry", -0.1, -0.1, -0.1), ("Oslo", -1, -1, -1)], "neither", ["Gehry"], 2),  # a premise
        ([("Gehry", -0.1, -0.1, -0.1), COPIED], "passage", ["Gehry"], 2),
        ([("Gehry", -0.1, -0.1, -0.1), RECALLED], "memory", [], 2 * 0.181),
        ([("fjords", -0.1, -0.1, -0.1)], "neither", ["fjords"], 1),  # from an earlier answer
        ([("Yes", -9, -9, -1), COPIED], "passage", [], 0),
        ([], "neither", [], 0),
    ],
)
def test_verdicts_on_planted_numbers(words, verdict, marked, unsupported):
    case = Case("a", "d", "retrieved", "Did Gehry build Oslo?", passage="Oslo, in Norway, freezes.")
    case.served = {"messages": [{"role": "assistant", "content": "It has fjords."}]}
    case.served["messages"].append({"role": "user", "content": f"Be brief. {case.passage}"})
    case.response = " ".join(word for word, *_ in words)
    rows = pd.DataFrame(words, columns=["text", "logp_with", "logp_without", "best_without"])
    rows = rows.astype(dict.fromkeys(rows.columns[1:], float))
    rows = rows.assign(start=[case.response.index(word) for word in rows.text], end=0)
    row = script("sources").judge_sentence(script("sources").judge_words(rows, case))
    assert (row["verdict"], row["unsupported_words"]) == (verdict, marked)
    assert row["unsupported"] == pytest.approx(unsupported, abs=0.01)
