"""Commands that run their model on real or pretend GPUs, on one device or split between two."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
import transformers
from accelerate.hooks import attach_align_device_hook_on_blocks
from pretend_gpu import PretendGPUs

import helpers
from knowstream.model import load
from reference import child


def split(model, first, second):
    """Give `second` the later half of the layers and what follows them, as `--device auto` does.

    accelerate's `dispatch_model` would only store the CPU's layers there and run them on the GPU.
    So this attaches the hooks that it gives to several GPUs, and each layer runs where it lies.
    """
    body = model.base_model
    blocks = child(body, "layers", "h")
    later = [*blocks[len(blocks) // 2 :]]
    later.append(child(body, "norm", "ln_f", "final_layernorm", "final_layer_norm"))
    head = model.get_output_embeddings()
    if head.weight is not model.get_input_embeddings().weight:
        later.append(head)
    parts = {*blocks, *body.children(), head} - {blocks}
    places = {
        name: second if part in later else first
        for name, part in model.named_modules()
        if part in parts
    }
    for name, device in places.items():
        model.get_submodule(name).to(device)
    attach_align_device_hook_on_blocks(
        model,
        execution_device={"": first, **places},
        offload=dict.fromkeys(places, False),
        skip_keys=model._skip_keys_device_placement,
    )
    model.hf_device_map = places
    assert {weight.device for weight in model.parameters()} == {*map(torch.device, (first, second))}


@contextmanager
def on_devices(devices, pretend, *options):
    """Inside, every command of a test runs its model on these devices, with these options.
    Yields the fetches that pretend GPUs count."""
    auto = transformers.AutoModelForCausalLM
    from_pretrained, invoke = auto.from_pretrained, helpers.invoke
    gpus = PretendGPUs(len(devices))

    def spread(name, device_map, **settings):
        model, report = from_pretrained(name, device_map="cpu", **settings)
        if len(devices) == 1:
            model.to(device_map)
        else:
            split(model, *devices)
        return model, report

    def placed(*arguments):
        # transformers loads in threads, in which a pretend GPU does not exist.
        by_hand = pretend or len(devices) > 1
        with (
            mock.patch.object(auto, "from_pretrained", spread) if by_hand else nullcontext(),
            gpus if pretend else nullcontext(),
        ):
            return invoke(*arguments, "--device", devices[0], *options)

    load.load.cache_clear()
    try:
        with mock.patch.object(helpers, "invoke", placed):
            yield gpus.fetches
    finally:
        load.load.cache_clear()
