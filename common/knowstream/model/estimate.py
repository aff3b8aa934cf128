"""A runner that counts what it is asked for and runs none of it."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from knowstream.model.jobs import CASES_PER_JOB, Item, Row, Runner, Task, in_order
from knowstream.model.past import NoPast
from knowstream.model.traced import Model

# A server cannot be timed without a job, so these stand for one GPU that is kept busy.
SERVER_FLOPS = 2e14
SERVER_SECONDS_PER_LAYER = 1e-3
SHORT, LONG, ROWS = 8, 128, 4


def timed_pass(model: Model, rows: int, length: int) -> float:
    started = time.perf_counter()
    with model.trace(NoPast(rows).then([list(range(length))] * rows)):
        model.norm.output.sum().item()
    return time.perf_counter() - started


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

    def map(self, task: Task, items: list[Item]) -> Iterator[tuple[list[Any], list[Row]]]:
        if not items:
            return iter(())
        if task.slowly and task.proof and task.proof.why_slow:
            task = task.slowly
        passes, tokens = self.work_of(task, items)
        seconds = passes * self.rates[0] + tokens * self.rates[1]
        jobs, basis = 0, "from a few short passes that were timed here"
        if self.server:
            jobs = math.ceil(max(len(items) / CASES_PER_JOB, seconds / self.server.job_seconds))
            jobs = min(jobs, len(self.batches(task, in_order(items, task))))
            basis = f"for an assumed {SERVER_FLOPS / 1e12:.0f} TFLOP/s, without queue or sandbox"
        self.estimates.append(
            {"work": task.name, "cases": len(items), "passes": passes, "tokens": round(tokens)}
            | {"remote jobs": jobs, "seconds": seconds, "basis": basis}
        )
        return iter(())
