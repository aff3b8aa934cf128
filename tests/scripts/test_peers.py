"""Script 15: every peer against a plain model, the three parts, the choice and the transfer."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import knowstream as ks
import test_dial
import test_reference
from helpers import (
    assert_same_results,
    cases_of,
    conflicting_facts,
    contents,
    refused,
    succeed,
    table,
    without_figures,
    write_rows,
)
from knowstream.shipped import script
from reference import Plain

PEERS = script("peers")
OPTIONS = ("--strength", 0.5, "--max-f1-drop", 100)
TEXTS = ["A <s> river runs by the old town.", "Snow fell."]


def facts(model, folder, count):
    """Some facts share a subject, and each has an irrelevant passage too."""
    rows = [*map(json.loads, conflicting_facts(model, folder, count).read_text().splitlines())]
    rows += [row | {"passage": "Snow is cold.", "condition": "random"} for row in rows[::2]]
    rows = [row | {"subject": max(row["prompt"].split(), key=len)} for row in rows]
    return write_rows(folder / "facts.jsonl", rows)


def measured(folder, model, *where):
    start = ("--run", folder, "--model", model, "--cases", facts(model, folder, 30), *where)
    texts = write_rows(folder / "texts.jsonl", [{"text": text} for text in TEXTS])
    with without_figures():
        succeed(
            "gates", *start, "--max-new-tokens", 3, "--steps=4", "--rate=0.4", "--find-share=0.3"
        )
        succeed("kape", *start, "--lowest", 0.2, "--kind", "fact", "--find-share", 0.3)
        succeed("peers", *start, *OPTIONS, "--text", texts)
    return folder


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    return measured(tmp_path_factory.mktemp("peers"), model)


def contrasted(plain, case, closed, alpha, adaptive, written=()):
    """The responses that it can give, if a near tie may go either way."""
    if len(written) == 3 or plain.tokenizer.eos_token_id in written:
        text = plain.tokenizer.decode(written, skip_special_tokens=True)
        return {text.lstrip().split("\n")[0].split("\r")[0].strip()}
    p, q = (
        plain.model(torch.tensor([[*plain.prompt(c), *written]])).logits[0, -1].double().softmax(0)
        for c in (case, closed)
    )
    divergence = sum((side * (2 * side / (p + q)).log()).sum() for side in (p, q)) / 2
    scores = (p * (p / q) ** (alpha * (divergence if adaptive else 1))).log()
    rivals = (scores >= scores.max() - test_reference.TIE).nonzero()[:, 0].tolist()
    each = (contrasted(plain, case, closed, alpha, adaptive, [*written, t]) for t in rivals)
    return set().union(*each)


def turned(plain, run, peer, s):
    """The plain model with a peer's gates or neurons."""
    if peer == "kape neurons":
        return test_dial.scaled(plain, table(run, "kape"), s)
    gates = json.loads((run / "gates.json").read_text())["gates"]
    gates = PEERS.at_random(gates, 1) if peer == "random gates" else gates
    end = torch.tensor(gates["passage" if s > 0 else "memory"]).float()
    return plain.gated(torch.lerp(end**0, end, abs(s)))


def test_every_peer_responds_as_the_plain_model_does(run, model):
    plain, cases, rows = Plain(model), cases_of(run), table(run, "peers")
    rows = rows[rows.part == "choose"]
    sure = table(run, "peers_confidence").set_index("id").confidence
    threshold = round(sure[rows.id.unique()].quantile(0.75), 4)
    normal = rows[rows.peer == "normal"].set_index(["id", "condition"]).response
    assert rows.peer.nunique() == 8 and rows.condition.nunique() == 4
    for peer, its_rows in rows[rows.peer != "normal"].groupby("peer"):
        differs = its_rows.response.ne([*normal[zip(its_rows.id, its_rows.condition, strict=True)]])
        # Under a soft cap the two distributions are so alike that AdaCAD changes nothing.
        is_capped = getattr(plain.config, "final_logit_softcapping", None)
        assert differs.any() or (is_capped and peer == "AdaCAD"), peer
        for row in pd.concat([its_rows[differs].head(6), its_rows[~differs].head(3)]).itertuples():
            case, closed = cases[row.id, row.condition], cases[row.id, "closed_book"]
            if "CAD" in peer:
                assert row.response in contrasted(plain, case, closed, row.strength, peer != "CAD")
                continue
            if peer == "instruction":
                line = PEERS.INSTRUCTIONS["passage" if row.strength > 0 else "memory"] + "\n"
                expected = plain.respond(
                    case | {"prompt": line * (case != closed) + case["prompt"]}, 3
                )
            elif peer == "confidence":
                expected = plain.respond(closed if sure[row.id] >= threshold else case, 3)
            else:
                with turned(plain, run, peer, row.strength):
                    expected = plain.respond(case, 3)
            assert row.response == expected, row


def test_confidence_and_perplexity_are_the_plain_models(run, model):
    plain, cases = Plain(model), cases_of(run)
    for row in table(run, "peers_confidence").itertuples():
        case = cases[row.id, "closed_book"]
        answer = plain.answer(case, case["response"])
        if plain.tokenizer.decode(answer[0]).strip():
            top = plain.model(torch.tensor([plain.prompt(case)])).logits[0, -1].softmax(0).max()
            assert row.confidence == pytest.approx(float(top), abs=1e-4)

    def perplexity():
        split = plain.tokenizer(TEXTS, split_special_tokens=True)["input_ids"]
        losses = [plain.model(ids, labels=ids).loss for ids in (torch.tensor([i]) for i in split)]
        return float(np.exp(np.mean(losses)))

    report = pd.read_csv(run / "peers_report.csv").query("measure == 'gain'")
    changing = report.peer.str.contains("gates|neurons") & (report.strength != 0)
    assert changing.any() and {*report.perplexity_n} == {2}
    assert report.perplexity_low.notna().equals(changing)
    assert [*report.perplexity[~changing].unique()] == [pytest.approx(perplexity(), rel=1e-4)]
    for row in report[changing].itertuples():
        with turned(plain, run, row.peer, row.strength):
            assert row.perplexity == pytest.approx(perplexity(), rel=1e-4)


def test_a_remote_job_gives_the_same_rows(run, model, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    again = ("--text", run / "texts.jsonl", "--overwrite", "--remote", "--host", "local")
    with without_figures():
        succeed("peers", "--run", folder, *OPTIONS, *again)
    assert_same_results(folder, run, ["peers", "peers_text", "peers_confidence"])


def test_no_subject_plays_two_parts_and_only_choices_are_reported(run):
    subjects = {case["id"]: case["subject"].lower() for case in cases_of(run).values()}
    rows = table(run, "peers")
    parts = [table(run, "gates_fit").id, *(ids for _, ids in rows.id.groupby(rows.part))]
    parts = [{subjects[name] for name in ids} for ids in parts]
    assert len(set(subjects.values())) < len(subjects) and len(parts) == 3
    assert sum(map(len, parts)) == len(set().union(*parts))
    report = pd.read_csv(run / "peers_report.csv", dtype={"hash": str})
    assert {*rows["hash"][rows.part == "report"]} == {*report["hash"], PEERS.NORMAL["hash"]}
    conflicts = rows[(rows.part == "report") & (rows.condition == "fake")]
    gains = report[report.measure == "gain"]
    assert gains["mean"].isna().equals(gains.strength == 0)
    for row in gains.dropna(subset="mean").itertuples():
        shares = (conflicts.follows == row.towards).groupby(conflicts["hash"]).mean()
        assert row.before == pytest.approx(shares[PEERS.NORMAL["hash"]], abs=1e-5)
        assert row.mean == pytest.approx(shares[row.hash] - row.before, abs=1e-5)


def planted(changes, n=30):
    """Settings, and values in which each changes the measures by so much from 0.5."""
    measures = ["follows_memory", "follows_passage", *PEERS.COSTS]
    settings = [PEERS.setting(*name) for name in changes]
    values = [
        {"id": str(i), "hash": one["hash"], "measure": name, "value": 0.5 + change.get(name, 0)}
        for one, change in zip([PEERS.NORMAL, *settings], [{}, *changes.values()], strict=True)
        for name in measures
        for i in range(n)
    ]
    return settings, pd.DataFrame(values).assign(group="facts", dataset="d", condition="fake")


def test_ignoring_the_passage_does_not_win_and_the_table_says_who_is_ahead():
    settings, values = planted(
        {
            ("gates", -1): {"follows_memory": 0.5, "unknown_gold_f1": -0.04},
            ("gates", -0.5): {"follows_memory": 0.3, "gold_f1": -0.03},
            ("gates", 1): {"follows_passage": 0.1},
            ("CAD", -1): {"follows_memory": 0.5, "unknown_gold_f1": -0.5},
            ("CAD", 1): {"follows_passage": 0.25, "follows_memory": 0.1},  # of the wrong sign
        }
    )
    chosen = PEERS.choose(values, settings, 0.03)
    assert [one["strength"] for one in chosen] == [-0.5, 0, 1, 1]
    changes = PEERS.changes_of(values, chosen)
    assert [*PEERS.aims(changes, 0.03)[changes.measure == "gain"]] == ["met", *["missed"] * 3]
    assert "cost not measured" in {*PEERS.aims(changes.query("measure != 'gold_f1'"), 0.03)}
    assert set(PEERS.aims(changes, 0.02)) == {"missed"}
    assert set(PEERS.aims(changes.assign(before=0.8, mean=0.1), 0.03)) == {"no room"}
    assert [*changes["mean"][changes.measure == "behind_first"]] == pytest.approx([0.3, -0.15])
    said = " ".join(PEERS.finding(changes, ["gates"]))
    assert "gates raises the share of conflicts that follows the memory by 30 points" in said
    assert "CAD raises the share of conflicts that follows the passage by 25 points" in said
    assert "No other peer was found that moves towards the memory" in said


def test_two_data_sets_are_read_as_their_average():
    settings, first = planted({("gates", 1): {"follows_passage": 0.5}})
    second = planted({("gates", 1): {"follows_passage": 0.2}})[1]
    second = second.assign(dataset="e", value=second.value - 0.1)
    values = pd.concat([first, second], ignore_index=True)
    changes = PEERS.changes_of(values, PEERS.choose(values, settings, 0.03))
    table = PEERS.for_reading(changes.assign(aim=PEERS.aims(changes, 0.03)))
    shown = ks.stats.headline(table.query("measure == 'gain'"))
    assert shown[["dataset", "mean", "aim"]].values.tolist() == [
        ["average", pytest.approx(0.35), "met"]
    ]


def test_a_split_keeps_the_results_and_a_new_fit_takes_them_away(run, tmp_path, no_figures):
    folder = shutil.copytree(run, tmp_path / "run")
    succeed("peers", "--run", folder, *OPTIONS, "--text", run / "texts.jsonl", "--by", "right")
    assert (folder / "peers_report.csv").exists() and (
        folder / "peers_report_by_right.csv"
    ).exists()
    assert "no gates.json" not in succeed("peers", "--run", folder, "--as", "mine", "--dry-run")
    assert "out of date" in succeed("gates", "--run", folder, "--steps", 1)
    assert not [*folder.glob("peers_report*")] and (folder / "peers.parquet").exists()


def test_an_exported_dial_gives_the_reported_responses(run, model):
    plain, cases, rows = Plain(model), cases_of(run), table(run, "peers")
    files = [*run.glob("dial_*_facts_towards_*.json")]
    assert any(file.match("dial_gates_*") for file in files)
    for file in files:
        peer = "gates" if file.match("dial_gates_*") else "kape neurons"
        strength = json.loads(file.read_text())["strength"]
        reported = rows.query(f"part == 'report' and peer == '{peer}' and strength == {strength}")
        with ks.dial_applied(plain.model, file):
            said = [plain.respond(cases[r.id, r.condition], 3) for r in reported.itertuples()]
        assert said and said == [*reported.response]


def test_choices_are_carried_over_to_new_subjects_only(run, model, tmp_path):
    start = ("peers", "--run", tmp_path, "--model", model, "--max-new-tokens", 3, "--chosen-in")
    succeed(*start, run, "--cases", facts(model, tmp_path, 38))
    here, there = (
        pd.read_csv(f) for f in (tmp_path / "peers_transfer.csv", run / "peers_report.csv")
    )
    here, there = (t[t.measure == "gain"].reset_index() for t in (here, there))
    assert here.strength.equals(there.strength)
    assert [*here.gain_where_chosen] == pytest.approx([*there["mean"]], abs=1e-5, nan_ok=True)
    rows = table(run, "peers")
    used = {*table(run, "gates_fit").id, *rows.id[rows.part == "choose"]}
    assert used <= {name for name, _ in cases_of(tmp_path)} - {*table(tmp_path, "peers").id}
    assert (tmp_path / "figures/peers_transfer_facts.png").exists()
    assert "Leave --strength out" in refused(*start, run, "--strength", 1)
    assert "has no peers_chosen.json" in refused(*start, tmp_path)


def test_reading_the_reporting_part_again_is_pointed_out(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    before = contents(folder)
    assert "peers" in succeed("peers", "--run", folder, "--strength", 1, "--dry-run")
    assert contents(folder) == before
    assert "also measured" not in succeed("peers", "--run", folder, *OPTIONS)
    assert (folder / "figures/peers_facts.png").exists()
    with without_figures():
        assert "also measured" in succeed("peers", "--run", folder, *OPTIONS, "--strength", 1)


def test_files_of_another_model_or_kind_are_refused(run, tmp_path):
    gates = json.loads((run / "gates.json").read_text())
    (file := tmp_path / "other.json").write_text(json.dumps(gates | {"model_hash": "abc"}))
    assert "Make that file again" in refused("peers", "--run", run, "--dial", file)
    assert "it has no `gates`" in refused("peers", "--run", run, "--dial", run / "run.json")
    assert "have no gold case" in refused("peers", "--run", run, "--conditions", "closed_book,fake")


@pytest.mark.slow
def test_the_command_runs_both_scripts_also_in_shards_and_in_a_dry_run(model, tmp_path, no_figures):
    folder = tmp_path / "run"
    start = ("--run", folder, "--model", model, "--cases", facts(model, tmp_path, 30))
    succeed("heads", *start, "--kind", "fact", "--max-new-tokens", 3, "--top-heads", 2)
    sharded = shutil.copytree(folder, tmp_path / "sharded")
    options = ("--method", "heads", "--find-share", 0.3, *OPTIONS)
    said = succeed("dial", *start, *options)
    assert "Next: knowstream peers" not in said
    assert pd.read_csv(folder / "peers_report.csv").peer[0] == "heads"
    assert {*table(folder, "peers").query("peer == 'heads'").strength} == {-0.5, 0.5}
    for shard in ("1/2", "0/2"):
        succeed("dial", "--run", sharded, *options, "--shard", shard)
    assert_same_results(sharded, folder, ["peers", "peers_text", "peers_confidence"])

    before = contents(folder)
    estimate = succeed("dial", "--run", folder, "--method", "gates", "--dry-run")
    assert estimate.count("Dry run") == 1 and "gates_fit" in estimate and "peers" in estimate
    assert contents(folder) == before
