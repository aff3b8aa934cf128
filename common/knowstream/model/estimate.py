"""A runner that counts what it is asked for and runs none of it."""

from __future__ import annotations

import math
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from knowstream.model.jobs import CASES_PER_JOB, Item, Row, Runner, Task, in_order
from knowstream.model.past import NoPast
from knowstream.model.traced import Model

# A server cannot be timed without a job, so these stand for one GPU that is kept busy.
SERVER_FLOPS = 2e14
SERVER_SECONDS_PER_LAYER = 1e-3
SOCKET_BYTES_PER_SECOND = 3e8  # of ndif 0.1.2's sandbox, as measured on one CPU core
SHORT, LONG, ROWS = 8, 128, 4


def timed_pass(model: Model, rows: int, length: int) -> float:
    started = time.perf_counter()
    with model.trace(NoPast(rows).then([list(range(length))] * rows)):
        model.norm.output.sum().item()
    return time.perf_counter() - started


def crossing_bytes(model: Model, task: Task, items: list[Item]) -> float:
    """What crosses a sandbox's socket, judged by the handles that the code names. Whatever is read
    goes there and back. benchmarks/traffic.py sets this beside the true counts."""
    config = model.config
    has_windows = any(variant.windows for variant in items[0][0].variants)
    key_share = (getattr(config, "num_key_value_heads", None) or model.heads) / model.heads
    neurons = getattr(config, "intermediate_size", None) or 4 * model.width
    states = {  # for one token in one layer, in units of that token's state
        "cut": 2,
        "gate": 3,
        "output": 2 if has_windows else 6,  # all three components, at most
        "activations": 2 * neurons / model.width,
        "attention": 2 + 4 * key_share,
        "remove": 8,  # Under a mask, keys and values are as large as the queries.
        "scale_scores": 6,
    }
    if task.gradients or {"activations", "attention"} & {*task.names}:
        del states["output"]  # which is then an attribute of one of those
    most = max((states[name] for name in task.names if name in states), default=0)
    each = most * (2 if task.gradients else 1) * model.width * 2  # bytes, in 16 bits
    return each * sum(task.handed(case) * (1 + case.is_measured_twice) for case, _ in items)


@dataclass
class DryRunner(Runner):
    estimates: list[dict[str, Any]] = field(default_factory=list)

    @cached_property
    def rates(self) -> tuple[float, float]:
        """Seconds per pass, and per token."""
        if self.server:
            weights = sum(parameter.numel() for parameter in self.model.net.parameters())
            return SERVER_SECONDS_PER_LAYER * self.model.layers, 2 * weights / SERVER_FLOPS
        short = min(timed_pass(self.model, 1, SHORT) for _ in range(2))
        long = min(timed_pass(self.model, ROWS, LONG) for _ in range(2))
        return short, long / (ROWS * LONG)

    def map(self, task: Task, items: list[Item]) -> Generator[tuple[list[Any], list[Row]]]:
        if items:
            self.count(task, items)
        yield from ()

    def count(self, task: Task, items: list[Item]) -> None:
        if task.slowly and task.proof and task.proof.why_slow:
            task = task.slowly
        passes, tokens = self.work_of(task, items)
        seconds = passes * self.rates[0] + tokens * self.rates[1]
        estimate: dict[str, Any] = {"work": task.name, "cases": len(items), "passes": passes}
        estimate["tokens"] = round(tokens)
        jobs, basis = 0, "from a few short passes that were timed here"
        if self.server:
            crossing = crossing_bytes(self.model, task, items)
            estimate["sandbox GB"] = crossing / 1e9
            seconds += crossing / SOCKET_BYTES_PER_SECOND
            jobs = math.ceil(max(len(items) / CASES_PER_JOB, seconds / self.server.job_seconds))
            jobs = min(jobs, len(self.batches(task, in_order(items, task))))
            basis = (
                f"for an assumed {SERVER_FLOPS / 1e12:.0f} TFLOP/s, an ordinary key's sandbox at "
                f"{SOCKET_BYTES_PER_SECOND / 1e6:.0f} MB/s, and no queue"
            )
        self.estimates.append(estimate | {"remote jobs": jobs, "seconds": seconds, "basis": basis})
