"""A dial acts on a compiled model as on a plain one."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import knowstream as ks
from knowstream.tools.in_memory import commit_in_memory, weight_hashes


@pytest.mark.parametrize("in_place", [False, True])
def test_a_model_that_was_compiled_and_run_is_turned_and_turned_back(model, tmp_path, in_place):
    plain, compiled = (AutoModelForCausalLM.from_pretrained(model) for _ in range(2))
    graphs_run = []

    def backend(graph, inputs):
        return lambda *given: graphs_run.append(graph) or graph(*given)

    if in_place:
        compiled.model.layers[0].compile(backend=backend)
    else:
        compiled = torch.compile(compiled, backend=backend)
    gates = [[2, 0, 1, 1.5]] * plain.config.num_hidden_layers
    dial = {"format": 2, "model": "tiny", "commit": commit_in_memory(weight_hashes(plain))}
    dial |= {"strength": 1.0, "gates": {"memory": gates, "passage": gates}}
    (file := tmp_path / "dial.json").write_text(json.dumps(dial))

    @torch.no_grad()
    def logits(of):
        return of(input_ids=torch.tensor([[1, 20, 31, 42]]), use_cache=False).logits

    before = logits(compiled)
    with ks.dial_applied(plain, file):
        turned = logits(plain)
    with ks.dial_applied(compiled, file):
        torch.testing.assert_close(logits(compiled), turned)
    graphs_run.clear()
    torch.testing.assert_close(logits(compiled), before)
    assert graphs_run and not torch.allclose(turned, before, atol=0.01)
