"""Analyses on a model that the user has loaded, and the manual's Python examples."""

import re
import shutil

import pandas as pd
import pytest
import torch
from nnsight.modeling.transformers import TransformersModel

from helpers import OWN_CASES, ROOT, succeed, table
from knowstream.errors import UserError
from knowstream.tools.notebook import Results, analyse


def loaded(folder, **options):
    return TransformersModel(str(folder), task="text-generation", dispatch=True, **options)


def state(net):
    module = net._module
    with torch.no_grad():
        torch.manual_seed(0)
        logits = module(torch.tensor([[5, 6, 7]])).logits
    weights = [(w.requires_grad, w.grad, w.detach().tolist()) for w in module.parameters()]
    modules = [
        (m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in module.modules()
    ]
    settings = module.config.to_dict(), module.generation_config.to_dict(), net.attn_implementation
    tokenizer = net.tokenizer.padding_side, net.tokenizer.pad_token, len(net.tokenizer)
    return logits.tolist(), weights, modules, settings, tokenizer, torch.is_grad_enabled()


@pytest.mark.parametrize("family", ["gpt-2", "gemma-2"])
def test_it_gives_the_scripts_table_and_leaves_the_model_as_it_was(
    model_of, family, own_cases, tmp_path, no_figures
):
    net = loaded(model_of(family), attn_implementation="eager")
    net._module.train().requires_grad_()
    net._module.get_input_embeddings().eval().requires_grad_(False)
    start = ("--run", tmp_path, "--model", model_of(family), "--cases", own_cases)
    with torch.no_grad():
        before = state(net)
        tables = {
            "saliency": analyse("saliency", net, pd.DataFrame(OWN_CASES), max_new_tokens=3),
            "knockout": analyse(
                "knockout", net, OWN_CASES, edge=["key>last", "query>last"], max_new_tokens=3
            ),
        }
        with pytest.raises(UserError, match="no usable case"):
            analyse("knockout", net, OWN_CASES, edge="query>key")
        assert state(net) == before
    succeed("saliency", *start, "--max-new-tokens", 3)
    succeed("knockout", *start, "--edge", "key>last", "--edge", "query>last")
    for name, rows in tables.items():
        pd.testing.assert_frame_equal(rows, table(tmp_path, name), atol=1e-4)


def test_a_run_is_shared_with_the_scripts_unless_the_weights_were_edited(model, run, no_figures):
    net = loaded(model)
    neurons = analyse("kape", net, run=run, lowest=0.2)
    assert neurons.equals(table(run, "kape")) and len(analyse("deactivate", net, run=run))
    assert not analyse("kape", net, run=run, lowest=0.1).equals(neurons)
    with pytest.raises(UserError, match="row per neuron"):
        Results(run).rows("kape")
    assert "measured already" in succeed("deactivate", "--run", run)
    with torch.no_grad():
        net._module.model.layers[1].mlp.down_proj.weight[:, 3] = 0
    with pytest.raises(UserError, match="has changed since"):
        analyse("logit_lens", net, run=run)


@pytest.mark.parametrize("edit", ["shuffle", "copy"])
def test_weights_that_were_only_moved_count_as_edited(model, run, edit):
    net = loaded(model)
    first, second = (layer.mlp.down_proj.weight for layer in net._module.model.layers[:2])
    with torch.no_grad():
        second.copy_(first if edit == "copy" else second.roll(1, 0))
    with pytest.raises(UserError, match="has changed since"):
        analyse("logit_lens", net, run=run)


def test_gradients_under_inference_mode(model):
    net = loaded(model)
    with torch.inference_mode():
        assert analyse("saliency", net, OWN_CASES, max_new_tokens=3).value.gt(0).any()


def test_mistakes_are_named(model, run):
    net = loaded(model)
    for call, said in (
        (lambda: analyse("lens", net, OWN_CASES), "Choose one of"),
        (lambda: analyse("logit_lens", net._module, OWN_CASES), "not an nnsight model"),
        (lambda: analyse("logit_lens", net, OWN_CASES, windw=3), "no option windw"),
        (lambda: analyse("logit_lens", net), "Give cases"),
        (lambda: Results(run).table("knockout"), "run a step first"),
        (lambda: Results(run / "none"), "holds no run"),
    ):
        with pytest.raises(UserError, match=said):
            call()


PAGES = [p for p in (ROOT / "README.md", *ROOT.glob("docs/*.md")) if "```python" in p.read_text()]
PAGES.remove(ROOT / "docs/api.md")  # its example is a whole script, which test_experiments.py runs
PAGES.remove(ROOT / "docs/changing-a-script.md")  # and test_own_traces.py runs these
PAGES.remove(ROOT / "docs/models.md")  # its example names a layout, and shows nothing


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    """Word for word, and so on SmolLM2-135M. Each page ends with something to show."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests/fixtures/format-1", "runs/demo")
    shutil.copytree(ROOT / "figures", "figures")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        *statements, last = example.strip().splitlines()
        exec("\n".join(statements), names)
        shown = eval(last, names)
        assert len(shown.to_dict()) > 0
