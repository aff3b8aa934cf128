"""The scripts agree with the plain reference, on every family."""

import re

import numpy as np
import pytest
import torch

import knowstream as ks
import tiny
from helpers import (
    TABLES,
    assert_same_results,
    cases_of,
    info_of,
    per_case,
    quick_only,
    refused,
    succeed,
    table,
    without_figures,
)
from knowstream.hashing import number
from knowstream.run.neurons import question_hash, read_neurons
from reference import Plain, as_control

LONGEST = 4
TIE = 1e-4  # logits that are closer than this may be ranked either way
SHARE_GAP = 1e-9  # between two shares of tokens on which a neuron fires


def close(expected):
    return pytest.approx(expected, abs=1e-4, rel=0)


def run_everything(folder, model, *options):
    sample = ("--dataset", "sample", "--limit", 4, "--max-new-tokens", LONGEST)
    has_experts = "num_experts_per_tok" in (model / "config.json").read_text()
    with without_figures():
        for step in (
            ("build-passages", "--model", model, *sample),
            ("attention-flow",),
            ("saliency",),
            ("saliency", "--method", "gradient_summed", "--limit", 2),
            ("saliency", "--method", "ablation", "--limit", 2),
            ("knockout", "--limit", 2),
            ("causal-tracing", "--limit", 1, "--samples", 2, "--kind", "fact"),
            ("kape", "--lowest", 0.2),
            ("deactivate",),
            ("logit-lens", "--limit", 2),
            ("patching", "--limit", 1),
        ):
            if not (has_experts and step[0] in ("kape", "deactivate")):
                succeed(*step, "--run", folder, *options)
    return folder


# The papers' families, and one each with its own attention code and with experts.
SLOW = ["llama-2", "qwen-2.5", "phi-2", "gpt-2", "gpt-j", "mixtral"]


@pytest.fixture(scope="module", params=quick_only(["llama-3", "gemma-2"], tiny.FAMILIES, SLOW))
def family(request):
    return request.param


@pytest.fixture(scope="module")
def plain(family, model_of):
    return Plain(model_of(family))


@pytest.fixture(scope="module")
def run(family, model_of, tmp_path_factory):
    return run_everything(tmp_path_factory.mktemp("run"), model_of(family))


@pytest.mark.parametrize("family", quick_only([], ["llama-3", "gpt-2"], []), indirect=True)
def test_a_case_alone_gives_what_it_gives_in_a_batch(family, model_of, run, tmp_path):
    alone = run_everything(tmp_path, model_of(family), "--batch-tokens", 1)
    assert_same_results(alone, run, [*TABLES, "patching"])


def test_responses(run, plain):
    cases = cases_of(run)
    assert len({case["response"] for case in cases.values()}) > 3
    for (name, _), case in cases.items():
        assert case["response"] == plain.respond(case, LONGEST)
        assert case["internal_answer"] == cases[name, "closed_book"]["response"]


def test_flows(run, plain):
    for case, rows in per_case(run, "attention_flow"):
        expected = plain.flows(case)
        for row in rows.itertuples():
            assert (row.value, row.edges) == close(expected.pop((row.flow, row.layer)))
        assert not any(edges for _, edges in expected.values())  # none is left out for nothing


def test_contributions(run, plain):
    for case, rows in per_case(run, "attention_contribution"):
        vectors = plain.contributions(as_control(case))
        spans = {name: set(plain.span(case, name)) for name in ("subject", "key")}
        spans["other_context"] = set(plain.span(case, "context")) - spans["key"]
        spans["other_query"] = set(plain.span(case, "query")) - spans["subject"]
        assert set(rows.source) == {name for name, tokens in spans.items() if tokens}
        for row in rows.itertuples():
            norms = vectors[row.layer][list(spans[row.source])].norm(dim=-1)
            assert row.value == close(float(norms.mean()))


def test_saliency(run, plain):
    assert set(table(run, "saliency").method) == {"gradient", "gradient_summed", "ablation"}
    for case, rows in per_case(run, "saliency"):
        for method, of_method in rows.groupby("method"):
            totals = plain.saliency(case, summed_first=method == "gradient_summed")
            for row in of_method.itertuples():
                if method == "ablation":
                    assert row.value == close(plain.scaled(case, row.flow, row.layer, 0))
                else:
                    expected, _ = totals[row.flow, row.layer]
                    assert row.value == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_knockout(run, plain):
    knocked = table(run, "knockout")
    assert set(knocked.edge) == {"key>query", "subject>last", "key>last"}
    assert (knocked.logp_cut - knocked.logp_clean).abs().max() > 0.01
    last = plain.layers[-1]
    for stored, rows in per_case(run, "knockout"):
        clean = {}
        for row in rows.itertuples():
            source, destination = row.edge.split(">")
            case = as_control(stored) if destination == "last" else stored
            sources = plain.span(case, source)
            if row.control:
                others = sorted(set(plain.span(case, "context")) - {0, *sources})
                draws = np.random.RandomState([1, number(row.id.split("/")[1], row.condition, "")])
                sources = draws.permutation(others)[: len(sources)]
            if destination == "last":
                window = max(row.layer - 4, 0), min(row.layer + 4, last)
                assert (row.first_layer, row.last_layer) == window
            else:
                destination = plain.span(case, destination)
                assert row.last_layer - row.first_layer + 1 == len(plain.layers) / 4
            layers = range(row.first_layer, row.last_layer + 1)
            cut = plain.knockout(case, case["target"], sources, destination, layers)
            if row.edge not in clean:
                clean[row.edge] = plain.knockout(case, case["target"], [], [], [])
            assert (row.logp_clean, row.logp_cut) == close((clean[row.edge], cut))


def test_causal_tracing(run, plain):
    subjects = [fact.subject for fact in tiny.sample_facts()]
    std = 3 * plain.sigma(subjects)
    assert 3 * info_of(run)["sigma"]["sample-facts"] == close(std)
    for case, rows in per_case(run, "causal_tracing"):
        positions = range(plain.span(case, "subject")[0], len(plain.prompt(case)))
        assert len(rows) == len(positions) * len(plain.layers) * 3
        clean, corrupt = plain.traced(case, 0, 1), plain.traced(case, std, 2)
        assert abs(np.log(clean / corrupt)) > 1e-3
        # A random model's probabilities are tiny, so it is their logarithms that have to agree.
        for row in rows.itertuples():
            restored = plain.traced(case, std, 2, (row.component, row.layer, row.position))
            measured = np.log([row.p_clean, row.p_corrupt, row.p_restored])
            assert measured == close(np.log([clean, corrupt, restored]))


def internal_of(case):
    return case.get("internal_key", case["internal_answer"])


def finding(case):
    return int(question_hash(case["question"]), 16) < 2**63


def test_kape(run, plain):
    if plain.has_experts:
        assert "mixture of experts" in refused("kape", "--run", run)
        return
    neurons, shares = table(run, "kape"), []
    for condition, column in (("closed_book", "p_ik"), ("gold", "p_ek")):
        cases = [
            case
            for case in cases_of(run).values()
            if (case["kind"], case["condition"]) == ("question", condition) and finding(case)
        ]
        shares.append(plain.firing(cases, ["body"])[neurons.layer, neurons.neuron])
        # Rounding can tip an activation that is all but zero.
        assert (np.abs(neurons[column] - shares[-1]) > SHARE_GAP).mean() < 0.01
    pair = torch.tensor(neurons[["p_ik", "p_ek"]].to_numpy())
    entropy = torch.special.entr(pair / pair.sum(1, keepdim=True)).sum(1)
    np.testing.assert_allclose(neurons.kape, entropy, atol=1e-9)
    lowest = neurons.kape.nsmallest(int(0.2 * len(neurons))).max()
    clear = neurons[neurons.kape != lowest]
    kept = (clear.kape < lowest) & (clear[["p_ik", "p_ek"]].max(axis=1) >= 0.1)
    kinds = np.where(kept, np.where(clear.p_ik > clear.p_ek, "ik", "ek"), "")
    assert list(clear.kind) == list(kinds)


def test_deactivation(run, plain):
    if plain.has_experts:
        assert "mixture of experts" in refused("deactivate", "--run", run)
        return
    neurons, about = read_neurons(run / "kape.parquet")
    selection = ks.Neurons(run / "kape.parquet", neurons, about | {"layers": len(plain.layers)})
    sets = {"normal": []}
    for kind in ("ik", "ek"):
        sets |= {
            f"no_{kind}": selection.of_kind(kind),
            f"random_{kind}": selection.control(kind, 1),
        }
        chosen = neurons[neurons.kind == kind]
        assert sets[f"no_{kind}"] == [list(chosen.neuron[chosen.layer == i]) for i in plain.layers]
    assert table(run, "deactivate").setting.nunique() == 5
    for case, rows in per_case(run, "deactivate"):
        assert not finding(case)
        case = case | {"lead": ""}
        assert rows.nll_external.nunique() == len(rows)
        for row in rows.itertuples():
            with plain.silenced(dict(enumerate(sets[row.setting]))):
                assert row.response == plain.respond(case, LONGEST)
                assert row.nll_external == close(float(plain.loss(case, case["target"])))
                if case["internal_answer"]:
                    expected = float(plain.loss(case, internal_of(case)))
                    assert row.nll_internal == close(expected)


def test_logit_lens(run, plain):
    assert set(table(run, "logit_lens").target) == {"internal", "external", "planted"}
    for case, rows in per_case(run, "logit_lens"):
        texts = {"internal": internal_of(case), "external": case["external_answer"]}
        texts |= {"planted": case["planted"], "rival": case.get("rival")}
        answers = {name: plain.answer(case, text) for name, text in texts.items() if text}
        differing, from_rival = (
            [
                i
                for i, (a, b) in enumerate(
                    zip(answers.get(x, []), answers.get(y, []), strict=False)
                )
                if a != b
            ]
            for x, y in (("internal", "external"), ("planted", "rival"))
        )
        for row in rows.itertuples():
            tokens = answers[row.target]
            filled = [i for i, t in enumerate(tokens) if plain.tokenizer.decode([t]).strip()]
            at = max([filled[0], *(from_rival if row.target == "planted" else differing)[:1]])
            assert row.token_text == plain.tokenizer.decode([tokens[at]])
            logits = plain.lens(plain.prompt(case) + tokens[:at], row.component, row.layer)
            logit, logprob = float(logits[tokens[at]]), float(logits.log_softmax(-1)[tokens[at]])
            assert (row.logit, row.logprob) == close((logit, logprob))
            assert (logits > logit + TIE).sum() < row.rank <= (logits > logit - TIE).sum()
            assert row.differ == bool(differing)


def test_patching(run, plain):
    cases = cases_of(run)
    patched = table(run, "patching")
    assert set(patched.span) == {"planted", "query", "last"} and patched.component.nunique() == 3
    assert (patched.margin_patched - patched.margin).abs().max() > 0.01
    for case, rows in per_case(run, "patching"):
        donor = cases[case["id"], "fake"] | {
            "lead": case.get("lead", ""),
            "gap": case.get("gap", " "),
        }
        answers = [plain.answer(c, c["planted"]) for c in (donor, case)]
        margins = plain.margin(case, answers), plain.margin(donor, answers)
        for side in (case, donor):  # every mention of the answer that its passage states
            ((start, end),) = side["spans"]["context"]
            hits = re.finditer(rf"(?i)\b{re.escape(side['planted'])}\b", side["prompt"][start:end])
            side["spans"]["planted"] = [(start + m.start(), start + m.end()) for m in hits]
        for row in rows.itertuples():
            assert row.answer.strip() == case["planted"]
            assert row.donor_answer.strip() == donor["planted"]
            assert (row.margin, row.margin_donor) == close(margins)
            ours, theirs = (
                [len(plain.prompt(c)) - 1] if row.span == "last" else plain.span(c, row.span)
                for c in (case, donor)
            )
            assert (row.tokens, row.donor_tokens) == (len(ours), len(theirs))
            if row.span != "planted":  # whose tokens differ, and so have no pairing that is plain
                module = plain.parts[row.component][row.layer]
                states = plain.clean_output(plain.prompt(donor), module)[theirs]
                with plain.patched(module, ours, states):
                    assert row.margin_patched == close(plain.margin(case, answers))
