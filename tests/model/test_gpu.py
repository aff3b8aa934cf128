"""Every script agrees with the plain reference on a GPU. `make test-gpu` runs this file.

The checks are those of the ordinary tests, and the reference stays on the CPU in float32. The
environment variable KNOWSTREAM_TEST_GPU chooses the device: `real`, or `pretend` to try this file
on a machine that has no GPU, which says nothing about CUDA's kernels.
"""

import os
from contextlib import nullcontext

import pytest
import torch

import test_circuit
import test_dial
import test_gates
import test_heads
import test_many_passages
import test_peers
import test_reference
import tiny
from circuit_reference import PlainCircuit
from devices import on_devices
from helpers import info_of
from reference import Plain
from rounding import allowing_for_bfloat16

pytestmark = pytest.mark.gpu

# The family, the precision, the number of devices, and further options.
SETUPS = {
    "float32": ("llama-3", "float32", 1, ()),
    "bfloat16": ("llama-3", "bfloat16", 1, ()),
    "float16": ("llama-3", "float16", 1, ()),
    "float32-split": ("llama-3", "float32", 2, ()),
    "bfloat16-split": ("llama-3", "bfloat16", 2, ()),
    "float32-split-eager": ("gemma-2", "float32", 2, ()),
    "bfloat16-split-without-caches": ("llama-3", "bfloat16", 2, ("--remote", "--host", "local")),
}
OF_01_TO_08_AND_12 = [
    test_reference.test_responses,
    test_reference.test_flows,
    test_reference.test_contributions,
    test_reference.test_saliency,
    test_reference.test_knockout,
    test_reference.test_causal_tracing,
    test_reference.test_kape,
    test_reference.test_deactivation,
    test_reference.test_logit_lens,
    test_reference.test_patching,
]


@pytest.fixture(scope="module")
def pretend():
    kind = os.environ.get("KNOWSTREAM_TEST_GPU")
    if kind not in ("real", "pretend"):
        pytest.exit("The tests hide the GPU unless `make test-gpu` starts them.", returncode=1)
    if kind == "real" and not torch.cuda.is_available():
        said = f"`make test-gpu` needs a CUDA device, and torch {torch.__version__} finds none."
        pytest.exit(f"{said} Nothing was tested.", returncode=1)
    return kind == "pretend"


@pytest.fixture(scope="module", params=SETUPS)
def model(request, pretend, tmp_path_factory):
    """A model's folder. While it is in use, every command runs as the setup says."""
    family, dtype, count, options = SETUPS[request.param]
    second = "cuda:1" if not pretend and torch.cuda.device_count() > 1 else "cpu"
    with on_devices(["cuda:0", second][:count], pretend, "--dtype", dtype, *options):
        folder = tmp_path_factory.mktemp(request.param)
        tiny.save(folder, family, num_hidden_layers=4)
        # Both sides get the same weights, so that only the arithmetic is rounded.
        Plain(folder).model.to(getattr(torch, dtype)).save_pretrained(folder)
        yield folder


@pytest.fixture
def dtype(request, model):
    return SETUPS[request.node.callspec.params["model"]][1]


@pytest.fixture
def tolerance(dtype):
    return nullcontext() if dtype == "float32" else allowing_for_bfloat16()


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    return test_reference.run_everything(tmp_path_factory.mktemp("run"), model)


@pytest.mark.parametrize("check", OF_01_TO_08_AND_12, ids=lambda check: check.__name__[5:])
def test_01_to_08_and_12(check, run, model, dtype, tolerance):
    assert info_of(run)["precision"] == dtype
    with tolerance:
        check(run, Plain(model))


def test_09(model, tolerance, tmp_path):
    with tolerance:
        test_many_passages.test_flow_and_knockout_equal_the_plain_ones(
            lambda family: model, "", tmp_path
        )


def test_10(model, tolerance, tmp_path, no_figures):
    run, plain = test_heads.measured(tmp_path / "heads", model), Plain(model)
    with tolerance:
        test_heads.test_flows_and_saliencies(run, plain)
        test_heads.test_ablation(run, plain, tmp_path, no_figures)
        test_heads.test_single_cuts(run, plain)
        test_heads.test_one_half_ranks_the_heads_and_the_other_tests_them(run, plain)


def test_11_effects(model, tolerance, tmp_path, no_figures):
    with tolerance:
        test_dial.test_an_effect_is_the_rate_at_which_scaling_moves_the_margin(
            lambda family: model, "", tmp_path, no_figures
        )


def test_15_neurons(model, tolerance, tmp_path):
    run = test_dial.measured(tmp_path, model)
    with tolerance:
        test_dial.test_the_dial_equals_the_plain_one_on_unseen_questions(run, model)


def test_14_gates(model, tolerance, tmp_path):
    run = test_gates.fitted(tmp_path, model)
    with tolerance:
        test_gates.assert_fits_as_torch_does(run, model)


def test_15_peers(model, tolerance, tmp_path):
    run = test_peers.measured(tmp_path, model)
    with tolerance:
        test_peers.test_every_peer_responds_as_the_plain_model_does(run, model)


def test_16_circuit(model, tolerance, tmp_path):
    run, plain = test_circuit.measured(tmp_path, model), PlainCircuit(model)
    with tolerance:
        test_circuit.test_direct_effects_are_those_of_the_weights_and_add_up_to_the_margin(
            run, plain
        )
        test_circuit.test_the_ranking_is_an_integrated_gradient_and_the_tests_are_exact(
            run, plain, "passage", -1
        )
