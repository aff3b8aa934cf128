"""The CPU model actor, with KV caches kept out of the sandbox as in NDIF's code after 0.1.2.

It also counts what crosses the sandbox's socket, and writes each job's counts to
``$KNOWSTREAM_TEST_TRAFFIC/<job id>.json`` before the job is reported as done.
"""

import json
import os
from collections import Counter
from pathlib import Path
from unittest import mock

import ray
from cache_stand_in import KEPT, cache_or_stand_in
from cpu_model import CpuDeployment
from ndif.services.ray.sandbox import host, protocol
from transformers.cache_utils import Cache

COUNTS: Counter[str] = Counter()  # of the job that is running; an actor runs one at a time


def withhold(cache: Cache, pickle_protocol: int):
    KEPT[id(cache)] = cache
    return cache_or_stand_in, (id(cache),)


def refuse(cache: Cache, state: dict):
    raise RuntimeError("This server takes no KV cache from a block.")


def count_storage(storage, location: str):
    """As torch.load's ``map_location``, this sees each tensor storage of a message once."""
    COUNTS["tensor_bytes"] += storage.nbytes()
    return storage


class WithholdingConnection(host.Connection):
    """The host's end of the socket. It meets caches as they are pickled, however deep they lie."""

    def send(self, value) -> None:
        with mock.patch.object(Cache, "__reduce_ex__", withhold):
            frame = protocol.encode(value)
        COUNTS.update(to_sandbox=1, bytes=len(frame))
        protocol.decode(frame, count_storage)
        self.send_raw(frame)

    def recv(self, timeout=None):
        frame = self.recv_raw(timeout)
        COUNTS.update(from_sandbox=1, bytes=len(frame))
        with mock.patch.object(Cache, "__setstate__", refuse, create=True):
            return protocol.unpack(frame, count_storage)


class WithholdingDeployment(CpuDeployment):
    def __init__(self, *args, **kwargs):
        host.Connection = WithholdingConnection
        host.RUNNER_ENV += ("PYTHONPATH",)  # so that the sandbox can import the stand-in
        super().__init__(*args, **kwargs)

    def run_in_runner(self, request, seed):
        COUNTS.clear()
        try:
            return super().run_in_runner(request, seed)
        finally:
            KEPT.clear()
            file = Path(os.environ["KNOWSTREAM_TEST_TRAFFIC"], f"{request.id}.json")
            file.write_text(json.dumps(COUNTS))


@ray.remote(num_cpus=0, max_restarts=-1)
class WithholdingModel(WithholdingDeployment):
    """Ray copies an actor's class, and its globals with it, so the methods stand in the base."""
