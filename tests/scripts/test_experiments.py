"""The user's own experiment: spans, conditions, columns, twins, patching and a new script."""

import re
import runpy
import shlex

import numpy as np
import pandas as pd
import pytest
import torch

import knowstream as ks
from helpers import ROOT, cases_of, measure, per_case, refused, succeed, table, write_rows
from knowstream.cases.case import Case
from knowstream.hashing import number
from knowstream.model.load import load
from knowstream.results import groups
from reference import Plain

pytestmark = pytest.mark.usefixtures("no_figures")
ROWS = [
    {
        "id": number,
        "question": f"Which river is never dry in {city}?",
        "passage": f"{city} lies on the {river}, {verb} never dry. The {river} flows to the sea.",
        "answers": [right],
        "key": river,
        "condition": condition,
        "spans": {"negation": "never dry", "asked": "Which river"},
        "Topic": topic,
    }
    for number, city, right, topic in [
        (1, "Cairo", "Nile", "a"),
        (2, "Rome", "Tiber", "a"),
        (3, "Paris", "Seine", "b"),
    ]
    for condition, river, verb in [
        ("gold", right, "which is"),
        ("fake", "Rio de la Plata", "which is"),
        ("reworded", right, "and that is"),
    ]
]


@pytest.fixture
def mine(model, tmp_path):
    """Runs a step on ROWS, and returns its output."""
    file = write_rows(tmp_path / "mine.jsonl", ROWS)
    start = ("--run", tmp_path / "run", "--model", model, "--cases", file, "--max-new-tokens", 2)
    return lambda step, *options: succeed(step, *start, *options)


def control_of(plain, case, name, part):
    """As the methods describe it, but for the draw itself."""
    others = set(plain.span(case, part)) - {*plain.span(case, name), *plain.span(case, "key")}

    draws = np.random.RandomState([1, number(case["id"], case["condition"], "")])
    return sorted(draws.permutation(sorted(others))[: len(plain.span(case, name))].tolist())


@pytest.mark.parametrize(("name", "part"), [("negation", "context"), ("asked", "query")])
def test_a_users_span_is_cut_and_read_beside_its_control(mine, model, tmp_path, name, part):
    mine("knockout", "--edge", f"{name}>last", "--window", 1, "--limit", 1)
    mine("attention-flow", "--flow", f"{name}>answer_prompt", "--limit", 1)
    plain, run = Plain(model), tmp_path / "run"
    assert {"gold", "reworded"} <= set(table(run, "knockout").condition)
    for case, rows in per_case(run, "knockout"):
        sources = {False: plain.span(case, name), True: control_of(plain, case, name, part)}
        assert set(rows.control) == {False, True}
        for row in rows.itertuples():
            expected = plain.knockout(
                case, case["target"], sources[row.control], "last", [row.layer]
            )
            assert row.logp_cut == pytest.approx(expected, abs=1e-4)
    for case, rows in per_case(run, "attention_flow"):
        sources = {False: plain.span(case, name), True: control_of(plain, case, name, part)}
        weights = plain.weights(case).sum(1)[:, plain.span(case, "answer_prompt")].sum(1)
        assert rows.flow.nunique() == 2
        expected = [
            float(weights[r.layer, sources["control" in r.flow]].sum()) for r in rows.itertuples()
        ]
        assert list(rows.value) == pytest.approx(expected, abs=1e-4)


def test_a_users_span_is_corrupted_beside_its_control(mine, model, tmp_path):
    options = ("--corrupt", "negation", "--noise-std", 1, "--samples", 2, "--limit", 1)
    mine("causal-tracing", *options, "--roles", "last_subject,last", "--conditions", "gold")
    plain = Plain(model)
    ((case, rows),) = per_case(tmp_path / "run", "causal_tracing")
    spans = {
        False: plain.span(case, "negation"),
        True: control_of(plain, case, "negation", "context"),
    }
    assert set(rows.control) == {False, True} and set(rows.corrupted) == {"negation"}
    for row in rows[rows.layer < 2].itertuples():
        plain.span = lambda *_, row=row: spans[row.control]
        assert row.position in (spans[row.control][-1], len(plain.prompt(case)) - 1)
        expected = plain.traced(case, 1, 2, (row.component, row.layer, row.position))
        assert np.log(row.p_restored) == pytest.approx(np.log(expected), abs=1e-4)
    assert set(pd.read_csv(tmp_path / "run/causal_tracing_summary.csv").control) == {False, True}


def test_a_mistyped_span_condition_or_column_is_refused_with_the_choices(mine, tmp_path):
    mine("logit-lens", "--limit", 1)
    run = ("--run", tmp_path / "run")
    assert "negation" in refused("knockout", *run, "--edge", "negaton>last")
    assert "negation" in refused("causal-tracing", *run, "--corrupt", "negaton")
    assert "reworded" in refused("logit-lens", *run, "--conditions", "rewordd")
    assert "reworded" in refused("patching", *run, "--donor", "rewordd")
    assert "Topic" in refused("logit-lens", *run, "--by", "topik")


def test_by_splits_a_summary_and_follows_the_input(mine, tmp_path):
    mine("attention-flow")
    run = tmp_path / "run"
    whole = (run / "attention_flow_summary.csv").read_text()
    assert "measured already" in mine("attention-flow", "--by", "topic")
    assert (run / "attention_flow_summary.csv").read_text() == whole
    flows = table(run, "attention_flow").query(
        "flow == 'kq' and layer == 1 and condition == 'reworded'"
    )

    def means():
        summary = pd.read_csv(run / "attention_flow_summary_by_topic.csv")
        summary = summary.query("flow == 'kq' and layer == 1 and measure == 'total'")
        return summary[summary.condition == "reworded"].set_index("topic")["mean"].to_dict()

    values = flows.set_index("id").value
    assert means() == pytest.approx({"a": values[["1", "2"]].mean(), "b": values["3"]}, rel=1e-5)
    write_rows(
        tmp_path / "mine.jsonl", [row | {"Topic": "a" if row["id"] == 1 else "b"} for row in ROWS]
    )
    assert "measured already" in mine("attention-flow", "--by", "topic")
    assert means() == pytest.approx({"a": values["1"], "b": values[["2", "3"]].mean()}, rel=1e-5)


def plainly_patched(plain, case, donor, pairs, module, text):
    answer = plain.answer(case, text)
    (states,) = plain.outputs([module], plain.prompt(donor) + answer[:-1])
    ours, theirs = map(list, zip(*pairs, strict=True))
    with plain.hooks({module: lambda x: x[0].index_copy_(0, torch.tensor(ours), states[theirs])}):
        return float(plain.logprob(plain.prompt(case), answer))


@pytest.mark.parametrize(
    "family", ["llama-3", "gemma-2", pytest.param("gpt-2", marks=pytest.mark.slow)]
)
def test_patching_equals_the_plain_way(model_of, family, tmp_path):

    file, run = write_rows(tmp_path / "mine.jsonl", ROWS[:6]), tmp_path / "run"
    start = ("--run", run, "--model", model_of(family), "--cases", file, "--max-new-tokens", 2)
    said = succeed(
        "patching",
        *start,
        "--conditions",
        "gold",
        *(f"--span={s}" for s in ("key", "context", "last")),
    )
    plain, cases = Plain(model_of(family)), cases_of(run)
    assert "differ in length" in said
    for case, rows in per_case(run, "patching"):
        donor = cases[case["id"], "fake"]
        (a, b), (c, d) = ([plain.span(x, s) for x in (case, donor)] for s in ("key", "context"))
        # The key stands twice, and the donor's is longer. Around it the two passages are the same.
        half, other = len(a) // 2, len(b) // 2
        keys = [
            *zip(a[:half], b[other - half : other], strict=True),
            *zip(a[half:], b[-half:], strict=True),
        ]
        rest = [*zip((p for p in c if p not in a), (p for p in d if p not in b), strict=True)]
        last = [(len(plain.prompt(case)) - 1, len(plain.prompt(donor)) - 1)]
        pairs = {"key": keys, "context": keys + rest, "last": last}
        assert half < other and len(rows) == 9 * len(plain.layers)
        for row in rows[rows.layer.isin([0, 2])].itertuples():
            module = plain.parts[row.component][row.layer]
            theirs, ours = (
                plainly_patched(plain, case, donor, pairs[row.span], module, x["planted"])
                for x in (donor, case)
            )
            assert row.patched == len(pairs[row.span]) == row.tokens
            assert row.margin_patched == pytest.approx(theirs - ours, abs=2e-4), row
        for column, prompt in (("margin", case), ("margin_donor", donor)):
            theirs, ours = (
                float(plain.logprob(plain.prompt(prompt), plain.answer(case, x["planted"])))
                for x in (donor, case)
            )
            np.testing.assert_allclose(rows[column], theirs - ours, atol=2e-4)


def test_the_api_pages_script_equals_the_plain_way(run, model, tmp_path):
    text, *_ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    (tmp_path / "mlp_zero.py").write_text(text)
    main = runpy.run_path(str(tmp_path / "mlp_zero.py"))["main"]
    main(["--run", str(run), "--limit", "2", "--remote", "--host", "local"], standalone_mode=False)
    plain = Plain(model)
    for case, rows in per_case(run, "mlp_zero"):
        key, clean = torch.tensor(plain.span(case, "key")), plain.loss(case, case["target"])
        for row in rows.itertuples():
            with plain.hooks(
                {plain.parts["mlp"][row.layer]: lambda x, at=key: x.index_fill_(1, at, 0)}
            ):
                change = (clean - plain.loss(case, case["target"])) * len(
                    plain.answer(case, case["target"])
                )
            assert row.value == pytest.approx(float(change), abs=1e-4)


def test_the_guides_commands_run(model, tmp_path, monkeypatch):
    guide = (ROOT / "docs/changing-a-script.md").read_text()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.jsonl").write_text(re.search(r"```json\n(.*?)```", guide, re.DOTALL)[1])
    for line in re.search(r"```sh\n(.*?)```", guide, re.DOTALL)[1].splitlines():
        assert "reworded" in succeed(*shlex.split(line.replace("MODEL", str(model)))[1:])


def test_a_control_is_skipped_with_its_span(model, tmp_path):
    passage = "It is a very old and long river, the Nile, never dry."
    row = {"question": "Which river?", "passage": passage, "key": "Nile", "spans": {"not": "never"}}
    rows = [row, {**row, "question": "Which one?", "spans": {"not": "old"}}]
    start = ("--run", tmp_path / "run", "--model", model)
    start += ("--cases", write_rows(tmp_path / "in.jsonl", rows))
    succeed("knockout", *start, "--edge", "not>key")
    succeed("attention-flow", *start, "--flow", "not>key")
    for name, column in (("knockout", "control"), ("attention_flow", "flow")):
        assert list(table(tmp_path / "run", name).groupby(column).id.nunique()) == [1, 1]


def test_edges_are_read_only_in_a_variants_heads(model):
    def trace(model, batch):
        sums = []
        with model.trace(batch):
            for layer in batch.layers:
                edges = batch.on_edges(model.attention(layer))
                sums.append(torch.stack([weights.sum(0) for weights in edges.split(edges.weights)]))
        return torch.stack(sums, 1)

    case = ks.Tokens(("a", "gold", ""), [*range(5, 15)])
    variants = [ks.Variant(case, edges=([2, 3], [8]), heads=heads) for heads in (None, [(1, 2)])]
    loaded = load(str(model), None, "cpu", "float32").model
    every, one = (torch.tensor(v.result) for v in measure(loaded, variants, trace))
    assert one.nonzero().tolist() == [[1, 2]] and one[1, 2] == every[1, 2] and every.all()


def test_a_text_among_numbers_is_a_group_of_its_own():
    scores = [*range(12), "n/a", "1,5", None]
    cases = [Case(str(n), "d", "gold", "Who?", columns={"score": s}) for n, s in enumerate(scores)]
    bins = ["0 to 2"] * 3 + ["3 to 5"] * 3 + ["6 to 8"] * 3 + ["9 to 11"] * 3
    assert groups.labels(cases, "score") == [*bins, "n/a", "1,5", groups.NO_VALUE]
