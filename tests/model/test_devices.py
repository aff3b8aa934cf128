"""What the user is told about where the model runs."""

import pytest
import torch

from helpers import invoke, refused, succeed
from knowstream.model import load

pytestmark = pytest.mark.usefixtures("no_figures")


def test_the_device_is_said_once_for_each_load(model, own_cases, tmp_path):
    load.load.cache_clear()
    start = "--run", tmp_path, "--model", model, "--cases", own_cases, "--batch-tokens", 1500
    line = "The model runs on cpu, in bfloat16, with batches of up to 1,500 tokens.\n"
    assert invoke("logit-lens", *start, "--dtype", "bfloat16").stderr.count(line) == 1
    assert "runs on" not in succeed("attention-flow", *start)


@pytest.mark.parametrize(("cuda", "cause"), [(None, "built without CUDA"), ("13.0", "driver")])
def test_a_gpu_that_torch_cannot_use_is_not_passed_over(
    model, own_cases, tmp_path, monkeypatch, cuda, cause
):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(load, "NVIDIA_DEVICES", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for hidden in ("", "-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert load.usable_device(None) == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # as a scheduler sets it
    assert cause in invoke("doctor").output and invoke("doctor").exit_code == 1
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    load.load.cache_clear()
    start = "logit-lens", "--run", tmp_path / "run", "--model", model, "--cases", own_cases
    assert cause in refused(*start)
    assert "--device cpu" in refused(*start, "--device", "auto")
    succeed("doctor", "--device", "cpu")
