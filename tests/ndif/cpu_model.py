"""NDIF's sandboxed model actor, changed to need no GPU or model hub, and to start jobs fast."""

import os

import ray
import torch
from forked_runners import Forker
from ndif.services.ray.sandbox import host
from ndif.services.ray.sandbox.model import SandboxModelDeployment
from nnsight.modeling.huggingface import HuggingFaceModel


class CpuDeployment(SandboxModelDeployment):
    """A plain class, because Ray lets nothing inherit from an actor."""

    # Caching moves a model from its GPU to main memory and back.
    CACHEABLE = False

    def __init__(self, *args, **kwargs):
        # NDIF calls this after every job, and it raises on a CPU build of torch.
        torch.cuda.synchronize = lambda device=None: None
        # Runners inherit only the variables listed here, and would otherwise ask the real hub.
        host.RUNNER_ENV += tuple(name for name in os.environ if name.startswith("HF_"))
        host.subprocess = Forker()
        super().__init__(*args, **kwargs)

    def load_from_disk(self):
        """Give up the pretended GPU, and load the frozen model into main memory."""
        self.gpu_mem_bytes_by_id = {}
        model = HuggingFaceModel.from_model_key(
            self.model_key, device="cpu", dtype=self.dtype_name, dispatch=True, **self.kwargs
        )
        model._module.requires_grad_(False)
        return model


@ray.remote(num_cpus=0, max_restarts=-1)
class CpuModel(CpuDeployment):
    """Takes none of Ray's CPUs, so their number does not limit how many models are deployed."""
