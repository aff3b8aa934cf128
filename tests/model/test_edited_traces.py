"""Traces as users edit them give the right number or stop, with a cache and without one."""

import pytest
import torch

import knowstream as ks
from helpers import measure
from reference import Plain
from test_without_caches import cases, checked, scaled


@pytest.fixture(params=[True, False], ids=["cached", "remote"])
def loaded(request, model):
    return checked(model, caches=request.param)


def traced(in_layer, result=lambda model, batch: model.score(batch), before=lambda model: None):
    """A trace that calls `in_layer` in its loop, and returns the sum of what that gives, if any."""

    def trace(model, batch):
        results, sums = [], [torch.zeros(len(batch.variants))]
        with model.trace(batch):
            before(model)
            sums += [in_layer(model, batch, layer) for layer in batch.layers]
            results.append(result(model, batch))
        return results[0] + sum(term for term in sums if term is not None)

    return trace


def test_a_change_by_number_stops_unless_variants_go_alone(loaded, model):
    def in_layer(model, batch, layer):
        model.output("mlp", layer)[:, -1] = 0

    how = {"answer": [7], "windows": [range(1, 2)]}
    asked = [ks.Variant(case, positions=[45], **how) for case in cases()]
    with pytest.raises(RuntimeError, match="alone=True"):
        measure(loaded, asked, traced(in_layer), edited=True)
    plain = Plain(model)
    for variant in measure(loaded, asked, traced(in_layer), edited=True, alone=True):
        last = torch.tensor([len(variant.case.prompt) - 1])
        with plain.hooks({plain.parts["mlp"][1]: lambda x, at=last: x.index_fill_(1, at, 0)}):
            expected = float(plain.logprob(variant.case.prompt, [7]))
        assert variant.results == pytest.approx([expected], abs=1e-4)


def test_a_change_without_windows_stops(loaded):
    (case,) = cases(1)
    asked = [ks.Variant(case, edges=([*range(n, n + 15)], [49]), answer=[7]) for n in (5, 30)]
    trace = traced(lambda model, batch, layer: model.cut(layer, batch.edges))
    with pytest.raises(RuntimeError, match="alone=True"):
        measure(loaded, asked, trace, edited=True)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_several_losses_on_one_sequence_stop_unless_variants_go_alone(model, precision):
    def trace(model, batch):
        results = []
        with model.trace(batch):
            states = [model.output("mlp", layer) for layer in batch.layers]
            losses = model.score(batch, [[variant.foil] for variant in batch.variants])
            gradient = batch.gradients(losses, states)[0]
            results.append(batch.total(gradient[batch.positions].norm(dim=-1)))
        return results[0]

    loaded, (case,), how = checked(model, precision, True), cases(1), {"gradients": True}
    asked = [ks.Variant(case, positions=[45], answer=[7], foil=foil) for foil in (11, 222)]
    each = [measure(loaded, [variant], trace, **how)[0].result for variant in asked]
    with pytest.raises(RuntimeError, match="alone=True"):
        measure(loaded, asked, trace, edited=True, **how)
    assert [v.result for v in measure(loaded, asked, trace, alone=True, **how)] == each
    assert each[0] != each[1]


@pytest.mark.parametrize("together", [False, True])
def test_a_trace_can_read_in_its_window_and_then_cut(loaded, together):
    def in_layer(model, batch, layer):
        edges = batch.on_edges(model.attention(layer))
        model.cut(layer, batch.edges)
        return 100 * edges.total(edges.weights.sum(1))

    def results(windows):
        asked = [ks.Variant(cases(1)[0], edges=([33], [48]), answer=[7], windows=windows)]
        how = {"edited": True, "windows_together": together}
        return measure(loaded, asked, traced(in_layer), **how)[0].results

    windows = [range(3), range(2), range(1), range(1, 2)]
    assert results(windows) == pytest.approx([results([w])[0] for w in windows], abs=1e-3)


def test_a_change_of_shared_tokens_before_the_loop_stops(model):
    trace = traced(lambda *_: None, before=lambda model: model.embedding.output.mul_(0.5))
    asked = [ks.Variant(cases(1)[0], positions=[45], answer=[7], windows=[range(1)])]
    with pytest.raises(RuntimeError, match="before its variant's first position"):
        measure(checked(model), asked, trace, edited=True)


def test_what_cannot_be_measured_is_refused(loaded):
    noisy = cases(1)[0].corrupted([44], scaled, factor=0.0)
    with pytest.raises(ValueError, match="in one call"):
        noisy.corrupted([45], scaled, factor=0.0)
    how = {"donor": noisy.clean, "component": "residual", "windows": [range(2)]}
    asked = [ks.Variant(noisy, positions=[45], answer=[7], **how)]
    for flag, said in (("gradients", "no `windows`"), ("first_order", "has one layer")):
        with pytest.raises(RuntimeError, match=said):
            measure(loaded, asked, print, **{flag: True})
