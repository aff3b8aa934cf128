"""How many tokens go into a batch, unless the user says."""

from __future__ import annotations

import gc

import torch

from knowstream.model.traced import Model

USUAL = 4096  # on a CPU, and on a server, whose memory is not known
FEWEST, MOST = 256, 65_536
SHARE = 0.5  # of the free memory; the rest is for logits, masks and gaps between tensors


def bytes_per_token(model: Model) -> int:
    """What a sweep holds for one token: three copies of its keys and values, two of the residual
    stream in every layer, and one layer's MLP in float32."""
    config, weight = model.config, next(model.net.parameters())
    key_heads = getattr(config, "num_key_value_heads", None) or model.heads
    key_width = key_heads * (getattr(config, "head_dim", None) or model.width // model.heads)
    neurons = getattr(config, "intermediate_size", None) or 4 * model.width
    return model.layers * (6 * key_width + 2 * model.width) * weight.element_size() + 16 * neurons


def release_memory() -> None:
    """Hand unused memory back to the GPU, where libraries such as cuBLAS look for theirs."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def batch_tokens_for(model: Model) -> int:
    """As many as fit into the fullest of the model's GPUs."""
    gpus = {weight.device for weight in model.net.parameters() if weight.is_cuda}
    if not gpus:
        return USUAL
    release_memory()  # or what an earlier step has freed would count as taken
    free = min(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)
    return min(max(int(SHARE * free / bytes_per_token(model)), FEWEST), MOST)
