"""Summaries, dials and verdicts are used only while what they were made from is the same."""

import json
import re
import shutil
from unittest import mock

import pandas as pd
import pytest

import faults
import knowstream as ks
from helpers import (
    OWN_CASES,
    conflicting_facts,
    contents,
    info_of,
    invoke,
    known_facts,
    refused,
    succeed,
    table,
    without_figures,
    write_rows,
)
from knowstream.results import charts
from knowstream.run.folder import Run
from knowstream.tools.report.claim_table import judge
from own_script import Project

DOUBLED = (
    "edges.total(edges.weights.sum(1) * edges.earlier)",
    "2 * edges.total(edges.weights.sum(1))",
)


def interrupted(*arguments, after=2):
    """Ctrl-C, once so many batches are done."""
    batches = []

    def stop(keys):
        batches.append(keys)
        if len(batches) > after:
            raise KeyboardInterrupt

    with faults.watched(finished=stop):
        assert invoke(*arguments, "--batch-tokens", 300).exit_code == 1


def claims_of(run):
    return judge(Run(run))[0].set_index("claim")


@pytest.mark.usefixtures("no_figures")
def test_an_unfinished_experiment_gets_no_verdict_and_its_summaries_say_so(run, monkeypatch):
    monkeypatch.chdir(run.parent)  # where the commands of a report are run
    start = ("attention-flow", "--run", run)
    interrupted(*start, after=12)
    said = succeed("report", run)
    assert len(table(run, "attention_flow")) and re.search("W1 +not run", said)
    assert "unfinished" in claims_of(run).note["W1"] and "stopped early" in said
    succeed(*start, "--flow", "key>last")
    summary = pd.read_csv(run / "attention_flow_summary.csv").set_index("flow").unfinished
    assert summary["kq"].str.fullmatch(r"\d+ of \d+ cases").all()
    assert summary["key>last"].isna().all()
    assert "nothing is concluded" in succeed(*start, "--limit", 1)
    succeed(*claims_of(run).command["W1"].split()[1:])
    assert "unfinished" not in pd.read_csv(run / "attention_flow_summary.csv")
    assert claims_of(run).n["W1"] and "stopped early" not in succeed("report", run)


@pytest.mark.usefixtures("no_figures")
def test_a_summary_goes_aside_when_its_table_grows_and_is_deleted_once_it_is_made_again(run):
    start, summary = ("logit-lens", "--run", run), "logit_lens_summary.csv"
    succeed(*start, "--limit", 1)
    before = (run / summary).read_bytes()
    interrupted(*start)
    assert (
        not (run / summary).exists() and (run / ".state/replaced" / summary).read_bytes() == before
    )
    with pytest.raises(ks.UserError, match="out of date"):
        ks.Results(run).summary("logit_lens_summary")
    succeed(*start)
    assert (run / summary).exists() and not [*run.glob(".state/replaced/*.csv")]
    (run / "logit_lens.parquet").unlink()  # to save room
    succeed("saliency", "--run", run, "--limit", 1)
    assert (run / summary).exists()


@pytest.mark.usefixtures("no_figures")
def test_an_edited_scripts_rows_are_named_and_never_subtracted(run, edited, tmp_path):
    other = shutil.copytree(run, tmp_path / "other")
    succeed("attention-flow", "--run", other)
    edited("attention_flow", DOUBLED)("--run", run)
    assert "edited script" in refused("robustness", "--run", run, "--choices", "stated-key")
    assert "measured by an edited script" in succeed("report", run)
    assert "edited" in claims_of(run).note["W1"] and "edited" not in claims_of(other).note["W1"]
    assert "other code" in succeed("compare", other, run, "--out", tmp_path / "both")
    assert not (tmp_path / "both/differences.csv").exists()
    assert "change_mean" not in pd.read_csv(tmp_path / "both/claims.csv")


@pytest.mark.usefixtures("no_figures")
def test_rows_from_an_edited_mains_data_count_as_edited_until_the_released_script_agrees(
    run, edited
):
    edited("attention_flow", ("Attention flow: weights", "My title: weights"))("--run", run)
    assert "edited" in claims_of(run).note["W1"]
    assert "edited script" in refused("robustness", "--run", run, "--claims", "W1")
    assert "measured already" in succeed("attention-flow", "--run", run)
    assert "edited" not in claims_of(run).note["W1"]


@pytest.mark.usefixtures("no_figures")
def test_a_report_goes_when_rows_are_replaced_but_not_when_some_are_added(run):
    succeed("logit-lens", "--run", run, "--limit", 1)
    succeed("report", run)
    succeed("logit-lens", "--run", run)
    assert (run / "claims.csv").exists()
    assert "report.html" in succeed("logit-lens", "--run", run, "--overwrite")
    assert not (run / "claims.csv").exists()


@pytest.mark.usefixtures("no_figures")
def test_rows_of_an_earlier_selection_are_in_no_summary_and_no_verdict(run):
    select = ("kape", "--run", run, "--lowest", 0.2, "--order", "lape")
    succeed(*select, "--limit", 3)
    succeed("deactivate", "--run", run)
    first = {*table(run, "deactivate").neurons}
    (run / "kape.parquet").unlink()
    assert "deactivate_summary.csv" in succeed(*select, "--threshold", 0.3)
    assert claims_of(run).verdict["W8"] == "not run"
    succeed("deactivate", "--run", run)
    summarised = {*pd.read_csv(run / "deactivate_summary.csv").neurons}
    assert summarised == {*table(run, "deactivate").neurons} - first != set()


@pytest.mark.usefixtures("no_figures")
def test_so_are_those_of_another_runs_earlier_selection(run, tmp_path):
    other = shutil.copytree(run, tmp_path / "other")
    for lowest in (0.2, 0.3):
        (other / "kape.parquet").unlink(missing_ok=True)
        succeed("kape", "--run", other, "--lowest", lowest, "--order", "lape")
        succeed("deactivate", "--run", run, "--neurons", other / "kape.parquet")
    summarised = pd.read_csv(run / "deactivate_summary.csv").neurons
    assert summarised.nunique() == 1 < table(run, "deactivate").neurons.nunique()


@pytest.mark.usefixtures("no_figures")
def test_the_noise_of_questions_without_subjects_does_not_depend_on_the_limit(model, tmp_path):
    rows = [{**OWN_CASES[2], "id": n, "question": "Who? " * n + "Why?"} for n in range(3)]
    start = ("causal-tracing", "--model", model, "--cases", write_rows(tmp_path / "in.jsonl", rows))
    start += ("--max-new-tokens", 2, "--corrupt", "key", "--samples", 1, "--roles", "last")
    for name, limit in (("small", 1), ("large", 3)):
        succeed(*start, "--run", tmp_path / name, "--limit", limit)
    small, large = (table(tmp_path / name, "causal_tracing") for name in ("small", "large"))
    assert {*small.noise_std} == {*large.noise_std}


@pytest.fixture(scope="module")
def with_dials(model, tmp_path_factory):
    """A run in which 15 has exported a dial of gates, with its texts in a folder."""
    folder = tmp_path_factory.mktemp("dials")
    (folder / "texts").mkdir()
    (folder / "texts/a.txt").write_text("Cairo lies on the Nile.")
    start = ("--run", folder / "run", "--model", model, "--max-new-tokens", 3)
    with without_figures():
        succeed("gates", *start, "--cases", conflicting_facts(model, folder), "--steps", 1)
        succeed("dial", *start, "--select", "effect", "--lowest", 0.1)
        succeed(*PEERS, "--run", folder / "run", "--text", folder / "texts")
    return folder


PEERS = ("peers", "--strength", 1, "--max-f1-drop", 100)


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(
    "again",
    [
        ("gates", "--steps", 2),
        ("dial", "--select", "effect", "--lowest", 0.1, "--overwrite", "--limit", 20),
    ],
    ids=["gates", "neurons"],
)
def test_what_15_wrote_goes_with_its_gates_or_neurons(with_dials, tmp_path, again):
    run = shutil.copytree(with_dials / "run", tmp_path / "run")
    made = [run / "peers_chosen.json", run / "peers_report.csv", *run.glob("dial_*.json")]
    assert len(made) > 2
    moved = shutil.copytree(info_of(run)["model"], tmp_path / "moved")
    succeed("gates", "--run", run, "--steps", 1, "--model", moved)
    assert all(file.exists() for file in made)
    if again[0] == "dial":
        (run / "effect.parquet").unlink()
    succeed(*again, "--run", run)
    assert not any(file.exists() for file in made)
    assert all((run / ".state/replaced" / file.name).exists() for file in made)


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
def test_a_file_that_was_rewritten_by_hand_is_noticed_by_every_reader(with_dials, tmp_path):
    run = shutil.copytree(with_dials / "run", tmp_path / "run")
    gates = json.loads((run / "gates.json").read_text())
    gates["gates"]["memory"][0][0] = 5
    (run / "gates.json").write_text(json.dumps(gates))
    assert "peers has files that are out of date" in succeed("report", run)
    assert "peers_report.csv" not in (run / "report.html").read_text()
    assert "out of date" in refused("peers", "--run", with_dials / "run", "--chosen-in", run)


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
def test_an_edited_text_gets_its_own_perplexity(with_dials, tmp_path):
    folder = shutil.copytree(with_dials, tmp_path / "copy")
    start = (*PEERS, "--run", folder / "run", "--text", folder / "texts")
    perplexities = []
    for text in ("Cairo lies on the Nile.", "Oslo is cold in winter."):
        (folder / "texts/a.txt").write_text(text)
        succeed(*start)
        perplexities.append(pd.read_csv(folder / "run/peers_report.csv").perplexity[0])
    assert perplexities[0] == pd.read_csv(with_dials / "run/peers_report.csv").perplexity[0]
    assert abs(perplexities[1] - perplexities[0]) > 1


@pytest.mark.usefixtures("no_figures")
def test_an_export_takes_the_summaries_of_the_step_that_reads_it(model, tmp_path):
    project = Project(tmp_path, model)
    export = '    step.export("mine.txt", settings["topic"], read_by="logit_lens")\n    step.finish'
    for topic, stays in (("x", None), ("x", True), ("y", False)):
        project.write(topic=topic)
        project.script.write_text(project.script.read_text().replace("    step.finish", export))
        project()
        assert stays in (None, (project.run / "logit_lens_summary.csv").exists())
        succeed("logit-lens", "--run", project.run)


def test_a_figure_is_drawn_again_only_if_it_changes_or_on_request(model, tmp_path):
    project = Project(tmp_path, model)
    project()
    for options, is_drawn in (((), False), (("--redraw",), True)):
        with mock.patch.object(charts, "render_spec", wraps=charts.render_spec) as render:
            project(*options)
        assert render.called == is_drawn
    before = contents(project.run / "figures")
    project.write(scale=3)
    project("--overwrite")
    assert all(contents(project.run / "figures")[name] != old for name, old in before.items())


@pytest.fixture
def with_a_choice(model, tmp_path, monkeypatch, no_figures):
    """A run of facts from a file with a relative name, and one choice of `robustness`."""
    monkeypatch.chdir(tmp_path)
    facts = known_facts(model, tmp_path).name
    start = ("--model", model, "--max-new-tokens", 2, "--dataset", facts, "--limit", 3)
    succeed("build-passages", "--run", "run", *start)
    succeed("attention-flow", "--run", "run")
    return ("robustness", "--run", tmp_path / "run", "--choices", "other-subjects")


def test_other_attributes_in_the_file_of_facts_are_refused(with_a_choice, tmp_path):
    file = tmp_path / "facts.jsonl"
    text = file.read_text()
    rows = [json.loads(line) for line in text.splitlines()]
    write_rows(file, [row | {"attribute": f"{row['attribute']}s"} for row in rows])
    assert "file of facts has changed" in refused(*with_a_choice)
    file.write_text(text)
    assert "other-subjects: undecided" in succeed(*with_a_choice)
    write_rows(file, [row | {"attribute": f"{row['attribute']}s"} for row in rows])
    assert "file of facts has changed" in refused(*with_a_choice)


def test_overwrite_keeps_a_choice_until_the_new_one_is_whole(with_a_choice, tmp_path, monkeypatch):
    choice = tmp_path / "run/robustness/other-subjects"
    succeed(*with_a_choice)
    before = table(choice, "attention_contribution")
    edition = Run(choice).ledger.record("attention_contribution")[0].edition
    monkeypatch.chdir(tmp_path / "run")
    interrupted(*with_a_choice, "--overwrite")
    (tmp_path / "facts.jsonl").rename(tmp_path / "away.jsonl")
    assert "are kept" in refused(*with_a_choice, "--overwrite")
    assert table(choice, "attention_contribution").equals(before)
    (tmp_path / "away.jsonl").rename(tmp_path / "facts.jsonl")
    assert "other-subjects: undecided" in succeed(*with_a_choice, "--overwrite")
    assert Run(choice).ledger.record("attention_contribution")[0].edition != edition
    pd.testing.assert_frame_equal(table(choice, "attention_contribution"), before, atol=1e-4)
