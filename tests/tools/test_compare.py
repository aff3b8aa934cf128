"""`knowstream compare`, on made-up runs."""

import json

import numpy as np
import pandas as pd
import pytest

import knowstream as ks
import planted
from helpers import info_of, refused, succeed, table
from knowstream.run.folder import Run
from knowstream.tools.report import comparison


def sloping(folder, layers, heads, slope):
    """A run whose flow per edge and head is `slope` times the relative depth, plus the question's
    number. Only a paired difference is free of that."""
    run = planted.run(folder, 1)
    for file in folder.glob("*.parquet"):
        file.unlink()
    ids = sorted({case.id for case in run.cases if case.kind == "question"})
    rows = planted.rows(ids, ["gold"], flow=["ka"], layer=range(layers))
    per_edge = slope * (rows.layer + 0.5) / layers + rows.id.map(ids.index)
    rows = rows.assign(value=per_edge * heads * 3, edges=3, key_tokens=1)
    rows.to_parquet(folder / "attention_flow.parquet")
    info = info_of(folder) | {"layers": layers, "heads": heads, "model": f"org/model-{layers}"}
    (folder / "run.json").write_text(json.dumps(info))
    return Run(folder)


def test_models_of_other_shapes_are_paired_on_relative_depth(tmp_path):
    runs = sloping(tmp_path / "a", 8, 2, 1), sloping(tmp_path / "b", 12, 5, 3)
    output = succeed("compare", *(run.path for run in runs))
    assert "share all of their 366 cases" in output
    out = tmp_path / "a/comparison"
    curves, differences = (pd.read_csv(out / f"{name}.csv") for name in ("curves", "differences"))
    for name, layers, slope in (("model-8", 8, 1), ("model-12", 12, 3)):
        rows = curves[curves.run == name]
        assert rows.depth.tolist() == pytest.approx((np.arange(layers) + 0.5) / layers, rel=1e-4)
        assert rows["mean"].tolist() == pytest.approx(19.5 + slope * rows.depth, rel=1e-4)
    assert len(differences) == 8 and set(differences.minus) == {"model-8"}
    for column in ("mean", "low", "high"):
        assert differences[column].tolist() == pytest.approx(2 * differences.depth, rel=1e-4)
    for stem in ("attention_flow", "attention_flow_differences"):
        assert all((out / f"{stem}.{kind}").stat().st_size > 1000 for kind in ("png", "svg", "pdf"))
    drawing = (out / "attention_flow.svg").read_text()
    assert "model-12" in drawing and "ka: key&gt;answer_prompt, gold" in drawing


@pytest.mark.parametrize(
    ("changed", "n", "words"), [(10, 30, "share 316 of"), (40, 40, "Only those")]
)
def test_only_the_same_passages_are_paired(tmp_path, changed, n, words):
    a, b = sloping(tmp_path / "a", 8, 2, 1), sloping(tmp_path / "b", 8, 2, 3)
    for case in b.cases:
        if case.id[0] == "q" and int(case.id[2:]) < changed and case.condition != "closed_book":
            case.passage = "Another passage."
    runs = {"a": a, "b": b}
    assert words in comparison.sharing([a, b])[0]
    curves, differences, notes = comparison.curves(comparison.MEASURES["attention_flow"], runs)
    is_paired = changed < 40
    assert (
        set(curves.n) == {n}
        and ("the runs differ in their questions or passages" in notes) != is_paired
    )
    assert set(differences.get("n", [])) == ({n} if is_paired else set())
    assert set(comparison.claims(runs).get("change_n", pd.Series()).dropna()) == set(
        differences.get("n", [])
    )


def test_a_run_without_fakes_leaves_the_others_fakes_paired(tmp_path):
    runs = {name: planted.run(tmp_path / name, 1) for name in "abc"}
    runs["c"].cases[:] = [case for case in runs["c"].cases if case.condition != "fake"]
    for run in runs.values():
        rows = table(run.path, "attention_flow").assign(edges=2)
        rows = rows[rows.condition.isin({case.condition for case in run.cases})]
        rows.to_parquet(run.path / "attention_flow.parquet")
    _, differences, notes = comparison.curves(comparison.MEASURES["attention_flow"], runs)
    assert "the runs differ in their questions or passages" not in notes
    fakes = differences[differences.condition == "fake"]
    assert set(fakes.run) == {"b"} and set(fakes.n) == {40}
    assert set(comparison.claims(runs).query("run == 'b' and claim == 'W4'").change_n) == {40}
    assert "may share more" in comparison.sharing([*runs.values()])[0]


def test_every_measure_and_claim_is_compared(tmp_path):
    runs = {name: planted.run(tmp_path / name, sign) for name, sign in (("a", 1), ("b", -1))}
    for run in runs.values():
        for name in ("attention_flow", "saliency"):
            table(run.path, name).assign(edges=2).to_parquet(run.path / f"{name}.parquet")
        lens = table(run.path, "logit_lens")
        residual = lens[lens.component == "mlp"].assign(component="residual")
        pd.concat([lens, residual]).eval("logprob = logit").to_parquet(
            run.path / "logit_lens.parquet"
        )
    differences = {name: comparison.curves(m, runs)[1] for name, m in comparison.MEASURES.items()}
    assert all(set(rows.n) == {40} for rows in differences.values())
    tracing = differences["causal_tracing"].groupby("condition")["mean"].mean().to_dict()
    assert tracing == pytest.approx({"closed_book": -0.2, "gold": 0})
    claims = comparison.claims(runs).query("run == 'b'").set_index("claim")
    assert set(claims.claim_verdict) == {"fails"}
    assert claims.change_mean["W1"] == pytest.approx(1.1 / 1.2 - 1.32)


def test_the_lens_is_compared_only_where_it_can_be_read(tmp_path):
    runs = {name: planted.run(tmp_path / name, 1) for name in "abc"}
    for run, first, slope in zip(runs.values(), (4, 6, 8), (1, 3, 5), strict=True):
        rows = table(run.path, "logit_lens")
        stream = rows[rows.component == "mlp"].assign(component="residual")
        rows = pd.concat([rows, stream]).eval(f"logprob = {slope} * layer")
        rows.to_parquet(run.path / "logit_lens.parquet")
        planted.lens_reads_from(run.path, first)
    curves, differences, notes = comparison.curves(comparison.MEASURES["logit_lens"], runs)
    assert curves.groupby("run").depth.min().to_dict() == {"a": 4.5 / 8, "b": 6.5 / 8}
    by_depth = differences.groupby("depth")["mean"].mean().to_dict()
    assert by_depth == pytest.approx({6.5 / 8: 12, 7.5 / 8: 14})
    assert "c: the lens beats guessing in no layer" in notes
    verdicts = comparison.claims(runs).query("claim == 'W10'").groupby("run").claim_verdict.first()
    assert verdicts.tolist() == ["holds", "holds", "undecided"]


def test_bad_arguments(tmp_path):
    a, b = (planted.run(tmp_path / name, 1).path for name in "ab")
    assert "only one run" in refused("compare", a, a)
    assert "holds no run" in refused("compare", a, tmp_path)
    before = (b / "run.json").read_bytes()
    assert "holds other files" in refused("compare", a, b, "--out", b)
    assert (b / "run.json").read_bytes() == before


def test_curves_take_their_colours_from_any_column():
    rows = pd.DataFrame({"layer": [0, 1] * 2, "topic": ["art", "art", "war", "war"], "mean": 1.0})
    rows = rows.assign(low=0.0, high=2.0, condition="gold")
    spec = ks.charts.curves({"": rows}, "y", 2, columns=1, colour_by="topic").to_dict()
    colour = spec["concat"][0]["layer"][1]["encoding"]["color"]
    assert (colour["field"], colour["scale"]["domain"]) == ("topic", ["art", "war"])
    with pytest.raises(ValueError, match="several rows"):
        ks.charts.curves({"": pd.concat([rows, rows])}, "y", 2, columns=1, colour_by="topic")
