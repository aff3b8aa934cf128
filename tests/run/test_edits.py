"""An edited script, model or run folder never passes old numbers off as new ones."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

from helpers import (
    OWN_CASES,
    ROOT,
    cases_of,
    contents,
    info_of,
    invoke,
    per_case,
    quick_only,
    refused,
    succeed,
    table,
    write_rows,
)
from knowstream import Results
from knowstream.shipped import SCRIPTS
from reference import Plain, as_control

pytestmark = pytest.mark.usefixtures("no_figures")
GUIDE = (ROOT / "docs/changing-a-script.md").read_text()
LOWEST = ("--lowest", 0.2)
PLUS_100 = ("logit = logits[at, tokens]", "logit = logits[at, tokens] + 100")


def stops(result):
    (line,) = result.stderr.splitlines()
    return result.exit_code == 1 and "--overwrite" in line and "--as NAME" in line


def test_an_edit_stops_and_both_ways_on_work(run, edited):
    succeed("logit-lens", "--run", run, "--limit", 3)
    before, original, copy = contents(run), table(run, "logit_lens"), edited("logit_lens", PLUS_100)
    assert stops(copy("--run", run, "--limit", 3)) and stops(copy("--run", run))
    assert contents(run) == before

    assert copy("--run", run, "--limit", 3, "--as", "shifted").exit_code == 0
    np.testing.assert_allclose(
        table(run, "logit_lens-shifted").logit, original.logit + 100, atol=1e-4
    )
    means = [
        pd.read_csv(run / f"logit_lens_summary{n}.csv").query("measure == 'logit'")["mean"]
        for n in ("", "_as_shifted")
    ]
    np.testing.assert_allclose(means[1], means[0] + 100, atol=1e-3)
    assert "other code" in refused("logit-lens", "--run", run, "--as", "shifted")
    assert "measured already" in succeed("logit-lens", "--run", run, "--limit", 3)

    assert ".state/replaced" in copy("--run", run, "--overwrite", "--limit", 1).stderr
    assert table(run, "logit_lens").id.nunique() == 1 and table(run, "logit_lens").logit.min() > 50
    (kept,) = run.glob(".state/replaced/*.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(kept), original)
    assert copy("--run", run).exit_code == 0
    assert table(run, "logit_lens").id.nunique() == 4 and table(run, "logit_lens").logit.min() > 50
    assert "other code" in refused("logit-lens", "--run", run)


def test_comments_summaries_and_figures_recompute_nothing(run, edited):
    succeed("logit-lens", "--run", run)
    copy = edited(
        "logit_lens",
        ("# Answers that follow", "\n\n    # Those that follow"),
        ("The first token at which", "The token at which"),
        ("batch: ks.Batch) -> Any:", "batch):"),
        ('np.log10(table["rank"])', '0 * table["rank"]'),
        ('"logit": "Logit"', '"logit": "Score"'),
    )
    assert "measured already" in copy("--run", run).output
    assert set(
        pd.read_csv(run / "logit_lens_summary.csv").query("measure == 'log10_rank'")["mean"]
    ) == {0}


@pytest.mark.parametrize(
    ("name", "edit", "options"),
    [("logit_lens", PLUS_100, ()), ("kape", ("activations > 0", "activations > 1"), LOWEST)],
)
def test_an_edited_script_does_not_take_an_older_releases_rows(
    name, edit, options, edited, tmp_path
):
    run = shutil.copytree(ROOT / "tests/fixtures/format-2", tmp_path / "old")
    model = str((ROOT / "tests/fixtures/model").resolve())
    (run / "run.json").write_text(json.dumps({**info_of(run), "model": model}))
    assert stops(edited(name, edit)("--run", run, *options))
    assert "measured already" in succeed(name, "--run", run, *options)
    assert edited(name, edit)("--run", run, *options, "--overwrite").exit_code == 0


@pytest.mark.parametrize("code", ["case.twin('fake').twin('none')", "return []"])
def test_rows_can_skip_a_case(run, edited, code):
    change = f"    if case.key[1] == 'gold':\n        {code}\n    (variant,) = measured"
    copy = edited("logit_lens", ("    (variant,) = measured", change))
    assert re.search("gold +(no .* twin|`rows` gave no row) +4", copy("--run", run).stdout)
    assert set(table(run, "logit_lens").condition) == {"fake", "random"}
    again = copy("--run", run)
    assert "measured already" in again.stdout and "part of another" not in again.stderr


def test_rows_cannot_rename_a_case(run, edited):
    copy = edited("logit_lens", ('"rank": int(rank)', '"condition": "mine"'))
    assert "`condition`, which every row gets" in copy("--run", run).stderr


def test_skips_of_old_code_go_with_it(run, edited):
    skipping = (
        "    answer = case",
        "    if case.key[1] != 'gold':\n        raise ks.Skip('mine')\n    answer = case",
    )
    assert "mine" in edited("logit_lens", skipping)("--run", run).output
    assert "other code" in refused("logit-lens", "--run", run)
    succeed("logit-lens", "--run", run, "--overwrite", "--conditions", "gold")
    assert "mine" not in succeed("logit-lens", "--run", run)
    assert set(table(run, "logit_lens").condition) == {"gold", "fake", "random"}


def test_an_edit_to_one_method_leaves_the_other_alone(run, edited):
    start = ("--run", run, "--limit", 1, "--method")
    for method in ("gradient", "ablation"):
        succeed("saliency", *start, method)
    before, copy = table(run, "saliency"), edited("saliency", ("terms.abs()", "2 * terms.abs()"))
    assert "measured already" in copy(*start, "ablation").output and stops(copy(*start, "gradient"))
    copy(*start, "gradient", "--overwrite")
    ratio = (
        table(run, "saliency").groupby("method").value.sum() / before.groupby("method").value.sum()
    )
    assert ratio.to_dict() == pytest.approx({"ablation": 1, "gradient": 2})


def test_neuron_counts_and_conditions_notice_an_edit(run, edited, model):
    start = ("--run", run, "--find-share", 1, "--lowest", 0.2)
    succeed("kape", *start)
    before, copy = table(run, "kape"), edited("kape", ("(activations > 0)", "(activations <= 0)"))
    assert stops(copy(*start)) and copy(*start, "--as", "silent").exit_code == 0
    assert stops(edited("kape", ('"body": ["body"]', '"body": ["query"]'))(*start))
    np.testing.assert_allclose(table(run, "kape-silent").p_ek, 1 - before.p_ek, atol=1e-9)

    start = ("--model", model, "--dataset", "sample", "--limit", 4, "--max-new-tokens", 4, "--run")
    mine = "def shouted(candidates):\n    return ks.Context(gold(candidates).passage.upper())\n"
    mine += "CONDITIONS = [shouted, gold,"
    copy = edited("build_passages", ("CONDITIONS = [gold,", mine))
    assert "code" in copy(*start, run).stderr and copy(*start, run, "--overwrite").exit_code == 0
    cases = cases_of(run)
    shouted = [case for case in cases.values() if case["condition"] == "shouted"]
    assert (
        [c["passage"] for c in shouted]
        == [cases[c["id"], "gold"]["passage"].upper() for c in shouted]
        != []
    )
    assert "shouted" in succeed("logit-lens", "--run", run, "--conditions", "shouted")


def guides_edit(edited, name):
    """The copy with the edit that docs/changing-a-script.md makes to this script."""
    file = (ROOT / SCRIPTS[name]).name
    lines = re.search(rf"`{file}`:\n\n```diff\n(.*?)```", GUIDE, re.DOTALL)[1].splitlines(True)
    return edited(name, ["".join(s[1:] for s in lines if s[0] != sign) for sign in "+-"])


def test_the_guides_formula(run, edited, model):
    succeed("logit-lens", "--run", run, "--limit", 1)
    copy, plain = guides_edit(edited, "logit_lens"), Plain(model)
    said = copy("--run", run).stderr.replace(str(run), "runs/a")
    assert " ".join(said.split()) in " ".join(GUIDE.split())
    copy("--run", run, "--limit", 1, "--as", "raw")
    plain.norm = torch.nn.Identity()
    for case, rows in per_case(run, "logit_lens-raw"):
        for row in rows[rows.offset == 0].itertuples():
            logits = plain.lens(plain.prompt(case), row.component, row.layer)
            assert row.logit == pytest.approx(float(logits[row.token]), abs=1e-4)
    succeed("report", run)
    assert "logit_lens_summary_as_raw.csv" in (run / "report.html").read_text()


def test_the_guides_corruption(run, edited, model):
    options = ("--run", run, "--as", "swap", "--samples", 1, "--limit", 1, "--kind", "fact")
    options += ("--roles", "last", "--components", "residual", "--remote", "--host", "local")
    guides_edit(edited, "causal_tracing")(*options)
    plain = Plain(model)
    for case, rows in per_case(run, "causal_tracing-swap"):
        prompt, answer = plain.prompt(case), plain.answer(case, case["target"])
        for position in plain.span(case, "subject"):
            prompt[position] = plain.tokenizer(" thing")["input_ids"][-1]
        expected = float(plain.logprob(prompt, answer))
        np.testing.assert_allclose(np.log(rows.p_corrupt), expected, atol=1e-4)
        assert abs(np.log(rows.p_clean.iloc[0]) - expected) > 1e-3


def test_the_guides_span(run, edited, model):
    options = ("--run", run, "--limit", 2, "--edge", "commas>last", "--window", 1)
    copy, plain = guides_edit(edited, "knockout"), Plain(model)
    assert copy(*options).exit_code == 0
    for stored, rows in per_case(run, "knockout"):
        case = as_control(stored)
        words = [*map(plain.tokenizer.decode, plain.prompt(case))]
        commas = [p for p in plain.span(case, "context") if "," in words[p]]
        cut, control = (rows[rows.control == flag] for flag in (False, True))
        expected = [plain.knockout(case, case["target"], commas, "last", [n]) for n in cut.layer]
        assert list(cut.logp_cut) == pytest.approx(expected, abs=1e-4)
        assert list(control.edges) == list(cut.edges)
        assert list(control.logp_cut) != list(cut.logp_cut)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("attention_flow", "--flow SPAN>last"),
        ("causal_tracing", "--corrupt SPAN --samples 1 --roles last --noise-std 1 --kind fact"),
        ("heads", "--edge SPAN>last"),
        ("patching", "--span SPAN --components mlp"),
    ],
)
def test_a_computed_span_equals_the_built_in_one_that_it_copies(run, edited, name, options):
    added = "    step.add_span('mine', lambda case: case.span('key'))\n"
    first = "    ks.stages.check(" if name == "attention_flow" else "    step.check_spans("
    start = ("--run", run, "--limit", 2)
    succeed(name, *start, *options.replace("SPAN", "key").split())
    copy = edited(name, (first, added + first))
    assert copy(*start, *options.replace("SPAN", "mine").split(), "--as", "mine").exit_code == 0
    stored = "knockout_heads" if name == "heads" else name
    theirs, ours = (table(run, stored + end).select_dtypes("number") for end in ("", "-mine"))
    assert len(ours) > 0
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_an_edited_formula_is_not_added_up_over_a_long_prompts_pieces(run, edited, either_way):
    """The trace's other experiments are still sums, and a first command has needed no pieces."""
    total = "edges.total(edges.weights.sum(1) * edges.earlier)"
    copy = edited("attention_flow", (total, f"{total}.square()"))
    start = ("--run", run, "--flow", "key>context")
    succeed("attention-flow", *start, "--limit", 2)
    copy(*start, "--as", "squared", "--limit", 1)
    assert "in pieces" in copy(*start, "--as", "squared", "--limit", 2, "--batch-tokens", 32).stderr
    sums, squares = (table(run, f"attention_flow{end}").value for end in ("", "-squared"))
    np.testing.assert_allclose(squares, sums**2, rtol=1e-4)


def test_a_finished_step_notices_other_weights(model, own_cases, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    # So large that samples of the file miss an edit to a single number.
    save_file(weights | {"unused": torch.zeros(2**22)}, folder / "model.safetensors")
    start = ("logit-lens", "--run", tmp_path / "run")
    succeed(*start, "--model", folder, "--cases", own_cases, "--max-new-tokens", 2)
    (folder / "model.safetensors").touch()
    assert "measured already" in succeed(*start)
    unused = torch.zeros(2**22).index_fill(0, torch.tensor(2**21 + 2**17), 1)
    save_file(weights | {"unused": unused}, folder / "model.safetensors")
    assert "has changed" in refused(*start) and "has changed" in refused(
        *start, "--cases", own_cases
    )
    succeed(*start, "--cases", own_cases, "--overwrite")
    assert "measured already" in succeed(*start)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json"])
def test_a_finished_step_notices_other_settings_of_the_model(model, own_cases, tmp_path, file):
    folder, start = shutil.copytree(model, tmp_path / "model"), ("--run", tmp_path / "run")
    succeed("logit-lens", *start, "--model", folder, "--cases", own_cases, "--max-new-tokens", 2)
    (folder / "README.md").write_text("Notes.")
    assert "measured already" in succeed("logit-lens", *start)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | {"a": 1}))
    assert "has changed" in refused("logit-lens", *start)


def test_an_edited_donor_takes_its_twins_rows_with_it(run):
    start = ("patching", "--run", run, "--span", "last", "--components", "mlp")
    succeed(*start)
    before, cases = table(run, "patching"), cases_of(run)
    cases[before.id[0], "fake"]["planted"] = "Bern"
    write_rows(run / "cases.jsonl", cases.values())
    assert "cases.jsonl was edited" in refused(*start)
    assert {*Results(run).table("patching").id} == {*before.id} - {before.id[0]}
    succeed(*start, "--overwrite")
    changed = (table(run, "patching").margin - before.margin).abs() > 1e-3
    assert list(changed) == list(before.id == before.id[0])


@pytest.mark.parametrize("by_hand", [False, True])
def test_new_values_of_a_column_take_its_summaries_with_them(model, tmp_path, by_hand):
    rows, run = [{**row, "topic": row["id"]} for row in OWN_CASES], tmp_path / "run"
    start = ("--run", run, "--model", model, "--cases", write_rows(tmp_path / "in.jsonl", rows))
    succeed("logit-lens", *start, "--by", "topic")
    write_rows(tmp_path / "in.jsonl", rows := [{**row, "added": 1} for row in rows])
    assert "out of date" not in succeed("logit-lens", *start) and [*run.glob("*_by_topic.csv")]
    if by_hand:
        write_rows(run / "cases.jsonl", [c | {"columns": {}} for c in cases_of(run).values()])
    else:
        write_rows(tmp_path / "in.jsonl", [{**row, "topic": "law"} for row in rows])
    assert "out of date" in succeed("attention-flow", *start[: 2 if by_hand else 6])
    assert not [*run.glob("*_by_topic.csv")] and (run / "logit_lens_summary.csv").exists()
    assert "measured already" in succeed("logit-lens", "--run", run)


def test_cases_that_were_cut_short_are_noticed(run):
    succeed("logit-lens", "--run", run)
    succeed("attention-flow", "--run", run)
    lines = (run / "cases.jsonl").read_text().splitlines(keepends=True)
    (run / "cases.jsonl").write_text("\ufeff" + "".join(lines), newline="\r\n")
    assert "measured already" in succeed("logit-lens", "--run", run)
    (run / "cases.jsonl").write_text("".join(lines[: len(lines) // 4]))
    said = succeed("report", run)
    assert "edited or cut short" in said and re.search("W1 +not run", said)
    assert "edited or cut short" in refused("logit-lens", "--run", run)
    (run / "cases.jsonl").write_text("".join(lines))
    assert "measured already" in succeed("logit-lens", "--run", run)
    (run / "cases.jsonl").write_text("".join(lines[: len(lines) // 4]))
    succeed("logit-lens", "--run", run, "--overwrite")
    assert {*table(run, "logit_lens").id} == {name for name, *_ in cases_of(run)}


DAMAGES = [b"", b"[1]", b"\xff\x00{"]


@pytest.mark.parametrize(
    "damage", quick_only([], DAMAGES, [b"[1]"]), ids=["empty", "list", "bytes"]
)
def test_a_damaged_file_gets_advice_that_works(run, damage, tmp_path):
    steps = [
        ("causal-tracing", "--samples", 1, "--limit", 1, "--roles", "last", "--kind", "fact"),
        ("kape", "--lowest", 0.2),
        ("deactivate", "--limit", 2),
    ]
    for step in steps:
        succeed(*step, "--run", run)
    files = [file for file in contents(run) if file.suffix != ".csv" or "summary" in file.name]
    assert len(files) > 12
    for index, file in enumerate(files):
        copy = shutil.copytree(run, tmp_path / str(index))
        (copy / file).write_bytes(damage)
        for step in [*(s + ("--run", copy) for s in steps), ("report", copy)]:  # noqa: RUF005
            if (result := invoke(*step)).exit_code == 0:
                continue
            advice = result.stderr.splitlines()[-1]
            assert file.name in advice, (file, advice)
            if file.name in ("run.json", "cases.jsonl"):
                assert "Restore it" in advice
                break
            if "Run its step again" in advice:
                assert step[0] == "report" and file.name == "cases_summary.csv"
                succeed("build-passages", "--run", copy, "--dataset", "sample", "--limit", 4)
            else:
                assert "--overwrite" in advice
                succeed(*step, "--overwrite")
            succeed(*step)
