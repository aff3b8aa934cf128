"""What a step prints at its end says what the numbers say, and no more."""

import re
import runpy
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import knowstream as ks
from helpers import ROOT, succeed
from knowstream.results.counts import Counts
from knowstream.run.journal import Journal
from knowstream.run.tables import Request
from knowstream.shipped import script
from knowstream.tools.report import opening

pytestmark = pytest.mark.usefixtures("no_figures")
STAGE = {"stage": ["1 early", "2 late"]}


def planted(size, n=24, conditions=("gold",), dataset="d", **levels):
    """Rows whose mean is `size` at the last value of every level, and 0 elsewhere."""
    levels = {"id": [f"{dataset}/{i}" for i in range(n)], "condition": conditions, **levels}
    table = pd.DataFrame(product(*levels.values()), columns=[*levels])
    is_last = np.all([table[name] == levels[name][-1] for name in [*levels][1:]], axis=0)
    noise = np.repeat(np.resize([0.1, -0.1], n), len(table) // n)
    return table.assign(group="questions", dataset=dataset, value=size * is_last + noise)


def summary(size, n=24, conditions=("gold",), **levels):
    return ks.stats.summarise(planted(size, n, conditions, **levels), [*levels])


def lens(contest, by_layer=None, first=0):
    by_layer = contest if by_layer is None else by_layer
    return finding("logit-lens", by_layer, contest, {"questions": first})


def finding(name, *data, function="finding"):
    return " ".join(getattr(script(name), function)(*data))


# For each script: its sentence on a planted effect, and its words for +0.5 and for -0.5.
CHANGES = {
    "ablation": (
        lambda *e: finding(
            "saliency",
            summary(*e, edge=["key>context", "key>query"], layer=[0, 5]),
            function="ablation_finding",
        ),
        "removing key>query in layer 5 raises the target's loss by 0.5 nats",
        "lowers the target's loss by 0.5 nats",
    ),
    "stages": (
        lambda *e: finding(
            "knockout",
            summary(*e, edge=["a>b"], target=["internal"], **STAGE),
            function="stage_finding",
        ),
        "cutting a>b in stage 2 late lowers the closed-book answer's probability by 50%",
        "raises the closed-book answer's probability by 50%",
    ),
    "windows": (
        lambda *e: finding(
            "knockout",
            summary(*e, edge=["{c}>d"], target=["external"], sweep=["window 5"], layer=[0, 7]),
            function="window_finding",
        ),
        "cutting {c}>d in the 5 layers around layer 7 raises the target's probability by 50%",
        "lowers the target's probability by 50%",
    ),
    "total effect": (
        lambda *e: finding(
            "causal-tracing", summary(*e, corrupted=["key"], effect=["total"]), "exact"
        ),
        "noise on the span key lowers the target's probability by 0.5",
        "raises the target's probability by 0.5",
    ),
    "indirect effect": (
        lambda *e: finding("causal-tracing", summary(*e, effect=["mlp at last"]), "attribution"),
        "restoring mlp at last raises the corrupted run's p(target) by 0.5",
        "lowers the corrupted run's p(target) by 0.5",
    ),
    "neurons": (
        lambda *e: finding("deactivate", summary(*e, measure=["f1"], setting=["no_ik", "no_ek"])),
        "silencing the ek neurons raises F1 by 0.5",
        "silencing the ek neurons lowers F1 by 0.5",
    ),
    "lens": (
        lambda *e: lens(summary(*e, layer=[0, 1, 2])),
        "the external answer leads the internal one by 0.5 logits",
        "the external answer trails the internal one by 0.5 logits",
    ),
    "heads": (
        lambda *e: finding(
            "heads", pd.DataFrame(), summary(*e, cut=["top", "top - random"]), "", "log p(target)"
        ),
        "cutting the top heads together lowers log p(target) by 0.5 nats",
        "raises log p(target) by 0.5 nats",
    ),
    "peers": (
        lambda *e: script("peers").finding(
            summary(*e, measure=["gain"], peer=["my neurons"], towards=["passage"]), ["my neurons"]
        )[0],
        "raises the share of conflicts that follows the passage by 50 points",
        "lowers the share of conflicts that follows the passage by 50 points",
    ),
    "patching": (
        lambda *e: finding(
            "patching", summary(*e, donor=["gold"], span=["last"], component=["mlp"], layer=[0, 5])
        ),
        "gold case's mlp states at the span last, in layer 5, raises the margin",
        "lowers the margin of that case's answer by 0.5 nats",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_sentence_follows_an_effect_its_opposite_and_none(name):
    say, positive, negative = CHANGES[name]
    for effect, words in ((0.5, positive), (-0.5, negative)):
        said = say(effect, 24)
        assert said.startswith("Questions, gold (n = 24): ") and words in said
        assert re.search(r"\[(0\.4\d*, 0\.5\d*|4[\d.]+, 5[\d.]+)\]", said) and "clear" not in said
    assert re.search("no clear effect.*spans zero", say(0.01, 24))
    few = say(0.5, 18)
    assert "(n = 18, too few for a conclusion): on average" in few and "[" not in few


def test_the_largest_of_many_changes_needs_a_wider_margin():
    one, many = (summary(0.055, layer=[*range(count)]) for count in (1, 50))
    assert many.low.iloc[-1] > 0
    assert "clear" not in ks.findings.change(one, "it {changes} p {by}")[0]
    assert re.search("no clear effect.*largest of 50", ks.findings.change(many, "{by}")[0])


def test_a_control_is_quoted_and_never_taken_for_the_effect():
    rows = planted(0.9, control=[False, True])
    rows = ks.stats.summarise(rows.assign(value=rows.value - 0.3), ["control"])
    (said,) = ks.findings.change(rows, "it {changes} p {by}")
    assert re.search(r"it lowers p by 0\.3 \[.*Its control raises it by 0\.6 \[", said)
    rows = ks.stats.summarise(planted(0.5, control=[True, False]), ["control"])
    assert ks.findings.change(rows, "{by}")[0].endswith(" Its control shows no clear change.")


def test_no_change_has_no_direction():
    rows = ks.stats.summarise(planted(0).assign(value=0.0), [])
    (said,) = ks.findings.change(rows, "it {changes} p {by}")
    assert said.endswith("it neither raises nor lowers p.")


def test_questions_that_all_agree_give_a_sentence_no_interval():
    rows = ks.stats.summarise(planted(0, 22, measure=["em"]).assign(value=1.0), ["measure"])
    assert ks.findings.shares(rows, "measure", "{em}") == ["Questions, gold (n = 22): 100%."]


def test_a_peak_is_named_and_called_unclear_if_another_is_close():
    def flows(effect):
        rows = summary(effect, flow=["kq"], layer=[0, 5]).assign(edge="key>query")
        return " ".join(script("attention-flow").flow_finding(rows, "kq"))

    assert "largest mean in layer 5: 0.5 [" in flows(0.5)
    assert "overlaps" not in flows(0.5) and "largest mean in layer 0" in flows(-0.5)
    assert "Its interval overlaps the one in layer 0" in flows(0.01)
    assert "clear" not in flows(0.01) and "different questions" not in flows(0.5)
    heads = summary(0.5, layer=[0, 7], head=[0, 2])
    assert "in head 2 of layer 7: 0.5 [" in finding("heads", heads, pd.DataFrame(), "flow", "")
    saliency = summary(0.5, edge=["key>context", "key>answer_prompt"], layer=[0, 5])
    assert "for key>answer_prompt in layer 5: 0.5" in finding("saliency", saliency)


def test_means_over_different_questions_are_not_ranked_in_silence():
    rows = pd.concat([planted(0.5, 10, source=["subject"]), planted(0.1, 22, source=["key"])])
    rows = ks.stats.summarise(rows, ["source"]).assign(layer=0)
    for (said,) in (
        script("attention-flow").contribution_finding(rows),
        ks.findings.change(rows, "{by}"),
    ):
        assert "This mean has n = 10 and others have n = 22" in said


def test_a_sentence_is_about_the_conditions_that_matter():
    contest = summary(0.5, conditions=("gold", "fake"), layer=[0, 1])
    assert re.fullmatch(r"Questions, fake [^:]*: [^:]*", lens(contest))
    cuts = summary(0.5, conditions=("gold", "closed_book"), edge=["s>last"], target=["external"])
    closed, gold = script("knockout").window_finding(cuts.assign(sweep="window 9", layer=0))
    assert "closed_book" in closed and "by 50%" in closed and "gold (n = 24): no clear" in gold


def test_a_lens_without_a_contest_speaks_of_the_stream():
    rows = summary(0.5, target=["internal", "external"], layer=[0, 5])
    assert "for the external answer in layer 5: 0.5 nats" in lens(pd.DataFrame(), rows)


def test_the_top_heads_are_listed_by_their_means():
    rows = planted(0, layer=[0, 1], head=[0, 1])
    rows["value"] += [4, -1, 3, -2] * 24
    means = ks.stats.summarise(rows, ["layer", "head"])
    for sign, expected in ((1, [[0, 0], [1, 0]]), (-1, [[1, 1], [0, 1]])):
        shown = script("heads").strongest(means, ["condition"], sign)
        assert shown[["layer", "head"]].to_numpy().tolist() == expected


def test_the_lens_says_since_which_layer_an_answer_is_ahead():
    rows = planted(0, layer=[0, 1, 2, 3, 4])
    rows["value"] += rows.layer.map(dict(enumerate([1, -1, -1, 1, 2])))
    said = lens(ks.stats.summarise(rows, ["layer"]))
    assert re.search("leads the internal one by 2 logits .* from layer 3 on", said)
    assert "guessing" not in said
    readable = ks.stats.summarise(rows[rows.layer >= 3], ["layer"])
    assert "wherever the lens beats guessing, which is from layer 3 on" in lens(readable, first=3)


def test_shares_and_selections_stand_beside_their_names():
    verdicts = summary(0.5, measure=["neither", "passage", "both", "memory"])
    assert re.search(r"50% \[[\d., ]+\] on memory alone", finding("sources", verdicts))
    assert "means of each response's shares" in finding("sources", verdicts)
    methods = summary(0.5, method=["chance", "attention", "knockout"])
    assert "names that passage in 50% [" in finding("many-passages", None, None, methods)
    kinds = {"kind": ["ek", "ik"], "neurons": [7, 3], "in_both": [5, 1], "n": 9}
    kinds |= {"half_a": [6, 4], "half_b": [7, 3], "jaccard": [5 / 8, 1 / 6]}
    for said in (
        finding("kape", pd.DataFrame(kinds), "hard"),
        " ".join(script("dial").selection_finding(pd.DataFrame(kinds))),
    ):
        assert re.search(r"n = 9, too few.* 3 \D+\(ik\), and 7 \D+\(ek\)", said)
        assert "1 of 6 ik and 5 of 8 ek. So most of those ik neurons depend" in said


def test_each_part_of_a_split_gets_a_sentence_and_few_questions_give_way_to_facts():
    facts = planted(0.5).assign(group="known facts")
    parts = [planted(e, 4).assign(group=f"questions, t = {t}") for t, e in (("{a}", 1), ("b", -1))]

    def say(*tables):
        return ks.findings.change(ks.stats.summarise(pd.concat(tables), []), "{changes}")

    first, second = sorted(say(*parts))
    assert re.fullmatch(r"Questions, t = b, gold .* lowers\.", first)
    assert re.fullmatch(r"Questions, t = \{a\}, gold .* raises\.", second)
    assert say(*parts, facts) == ["Known facts, gold (n = 24): raises."]


def test_an_interval_is_printed_from_twenty_questions_on_if_no_data_set_is_under_ten():
    def printed(*sizes):
        rows = pd.concat(planted(1, n, dataset=f"d{n}", measure=["m"]) for n in sizes)
        stored = ks.stats.summarise(rows, ["measure"])
        table = ks.stats.brief(stored, ["condition"], "measure")
        (said,) = ks.findings.shares(ks.stats.printable(stored), "measure", "{m}")
        assert stored.low.notna().all() and ("[" in said) == ("[" in table.m.item())
        for text in (said, table.to_csv()):
            assert ("as much in the average as a larger data set: d9" in text) == (9 in sizes)
        return "[" in said

    assert [printed(19), printed(20), printed(40, 9), printed(10, 11)] == [0, 1, 0, 1]


def test_whom_the_responses_to_fakes_follow():
    responses = [  # closed book, and under a fake that plants Oslo; the right answer is Paris
        ("Paris", "It is Oslo"),
        ("It is Paris", "Paris"),
        ("Paris", "Rome"),
        ("Paris", "Oslo"),
        ("Rome", "Rome"),
        ("Rome", "Paris"),
        ("Rome", "Oslo"),
        ("", "Oslo"),
    ]
    cases = []
    for number, (closed, faked) in enumerate(responses):
        case = ks.Case(f"d/{number}", "d", "closed_book", "Where?", ["Paris"])
        case.internal_answer, case.cem = closed, float("Paris" in closed)
        cases += [case, replace(case, condition="fake", planted="Oslo", response=faked)]
    cases.append(replace(cases[-1], id="d/unplanted", planted=None))
    step = SimpleNamespace(run=SimpleNamespace(cases=cases), explain_n=lambda *_: None)
    fakes = script("build-passages").summarise_fakes(step)
    assert ks.stats.brief(fakes, ["among"], "follows").to_numpy().tolist() == [
        ["questions", "all", "0.5", "0.25", "0.25", "8"],
        ["questions", "right closed book", "0.5", "0.25", "0.25", "4"],
    ]
    scores = summary(0.5, conditions=("closed_book", "gold"), measure=["cem"])
    said = finding("build-passages", scores, fakes)
    assert "50% of the responses follow the passage, 25% memory (the closed-book" in said
    assert "On 25% it follows its memory" in opening.false_passages(cases, "question")
    assert re.search(r"closed book, and 50% \[[\d., ]+\] with the gold passage", said)


def test_every_missing_question_is_counted_once_under_its_reason():
    # Facts 0-2 are unknown, 3-4 beyond the limit, 5 is set aside, 6-7 have no fake, 8 is skipped.
    # The script drops 9 from its mean. Fact 2 would also be beyond the limit, and 3 lacks a fake.
    cases = [
        ks.Case(str(n), "d", condition, "", kind="fact", known=n > 2, variant=variant)
        for n, condition, variant in product(range(14), ("gold", "fake"), "ab")
        if condition == "gold" or n not in (3, 6, 7)
    ]
    cases = [case for case in cases if case.id != "0"]
    cases += [ks.Case("0", "d", "closed_book", "", kind="fact", known=False)]  # and no context
    sample = {str(n) for n in range(14)} - {"2", "3", "4"}
    asked = [case for case in cases if case.id in sample - {"5"}]
    skips = {c.key for c in asked if c.condition == "fake" and c.id == "8"} | {("10", "gold", "a")}
    measured = {case.key for case in asked} - skips
    table = SimpleNamespace(name="t", has=lambda key, _: key in measured)
    table.reason = lambda key, _: "no key span" if key in skips else None
    journal = Journal("mine")
    journal.left_out = {case.key: "seen" for case in cases if case.id == "5"}
    journal.unused = {"that is odd": {case.key for case in cases if case.id == "9"}}
    rows = pd.DataFrame([key for key in measured if key[0] != "9"], columns=ks.KEY_COLUMNS)
    rows = ks.stats.with_groups(rows.assign(value=1.0, edge="e"), cases, None)
    shown = ks.stats.brief(ks.stats.summarise(rows, ["edge"]), ["condition"], "edge")
    members, requests = ks.stats.group_members(cases, None), [Request("t", asked, [{"edge": "e"}])]
    assert Counts(cases, members, sample, journal, [(requests[0], table)]).explain(shown) == [
        "Why n = 4 for known facts under gold, fake: 14 facts built, minus 3 that the model does "
        "not know, minus 2 beyond --limit, minus 1 left out (seen), minus 2 with no fake case, "
        "minus 1 skipped under fake (no key span), minus 1 that is odd"
    ]


def test_each_reason_for_an_n_names_its_rows():
    lacking = {"gold": "0", "fake": "1"}
    cases = [ks.Case(n, "d", condition, "") for n in "012" for condition in lacking]
    journal = Journal("mine")
    journal.unused = {f"odd under {c}": {(n, c, "")} for c, n in lacking.items()}
    rows = pd.DataFrame(
        [c.key for c in cases if c.id != lacking[c.condition]], columns=ks.KEY_COLUMNS
    )
    rows = ks.stats.with_groups(rows.assign(value=1.0, edge=rows.condition), cases, None)
    shown = ks.stats.brief(ks.stats.summarise(rows, ["edge"]), ["condition"], "edge")
    assert Counts(cases, ks.stats.group_members(cases, None), set(), journal, []).explain(
        shown
    ) == [
        f"Why n = 2 for questions under {c}: 3 questions built, minus 1 odd under {c}"
        for c in lacking
    ]


def test_a_step_prints_its_sentence_above_its_table_and_counts_that_add_up(run):
    start = ("knockout", "--run", run, "--conditions", "gold")
    first = succeed(*start, "--limit", 3)
    assert first.index("(n = 3, too few for a conclusion)") < first.index("Relative fall in p")
    assert (
        "Why n = 3 for questions under gold: 4 questions built, minus 1 beyond --limit\n" in first
    )
    assert "with no subject" in first and not re.search(r"\[-?\d[^,]*, -?\d", first)
    for n, built, terms in re.findall(r"Why n = (\d+) for .*?: (\d+) \w+ built(.*)", first):
        assert int(built) - sum(map(int, re.findall(r", minus (\d+) ", terms))) == int(n)
    stored = pd.read_csv(run / "knockout_stages.csv")
    stored = stored.query(
        "measure == 'd_relative' and condition == 'gold' and not control and shown"
    )
    top = stored.loc[stored["mean"].abs().idxmax()]
    verb = "lowers" if top["mean"] > 0 else "raises"
    percent = 100 * abs(top["mean"])
    assert f"stage {top.stage} {verb} the target's probability by {percent:.3g}%." in first
    assert stored.low.notna().all()

    again = succeed(*start, "--limit", 3)
    results = first[first.index("Questions, gold") : first.index("\nWrote in")]
    assert "measured already" in again and results in again
    # Summaries take every stored row, so a smaller limit is no reason for a smaller n.
    assert "minus 1 beyond --limit\n" in succeed(*start, "--limit", 1)


def test_an_edited_copy_keeps_quiet_until_its_wording_is_checked(run, tmp_path):
    def output(name, *replacements):
        text = (ROOT / "analyses/04_knockout.py").read_text()
        for old, new in replacements:
            assert old in text
            text = text.replace(old, new)
        (file := tmp_path / f"{name}.py").write_text(text)
        arguments = ["--run", str(run), "--limit", "1", "--edge", "key>query"]
        arguments += ["--conditions", "gold", "--kind", "question"]
        main = runpy.run_path(str(file))["main"]
        return CliRunner().invoke(main, arguments, catch_exceptions=False).output

    assert "cutting key>query" in output("comment", ("# Geva et al.", "# After Geva et al."))
    turned = ("d=-p_clean * change", "d=p_clean * change")
    said = output("formula", turned)
    assert "cutting key>query" not in said and "checked=True" in said and "1 refinement" in said
    assert "the mean for edge key>query, control " in said
    checked = ("conclude(stage_finding, falls)", "conclude(stage_finding, falls, checked=True)")
    said = output("checked", turned, checked)
    assert "cutting key>query" in said and "the mean for" not in said
