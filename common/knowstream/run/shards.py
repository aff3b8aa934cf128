"""One process's share of the questions: from --shard, or from torchrun's and accelerate's ranks."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

from knowstream.errors import Stopped, UserError
from knowstream.run.folder import Run


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    @property
    def suffix(self) -> str:
        """For the names of its lock and its remote jobs."""
        return f"-{self.index}-of-{self.count}" if self.count > 1 else ""

    def of(self, ids: Iterable[str]) -> set[str]:
        """Its share of these ids. They are dealt out in turn, so that shares are even."""
        return set(sorted(set(ids))[self.index :: self.count])

    def and_others(self) -> list[Shard]:
        return [Shard((self.index + i) % self.count, self.count) for i in range(self.count)]


@dataclass
class Turns:
    """How one process takes turns with the others that work in a run folder."""

    run: Run
    shard: Shard
    estimates: list[dict[str, Any]]  # what --dry-run has counted so far

    def claimed(self, name: str) -> AbstractContextManager[None]:
        """Only one command at a time measures a table, unless they are shards."""
        return self.run.claimed(name) if self.shard.count == 1 else nullcontext()

    def shares(self, name: str, whole: bool = False, wait: bool = False) -> Iterator[Shard]:
        """The shard to work on, with its lock held. If the `whole` is needed, then each other one:
        when its process is done with it, or at once if that is not running."""
        for shard in self.shard.and_others() if whole else [self.shard]:
            lock, estimated = name + shard.suffix, len(self.estimates)
            with self.run.awaited(lock) if wait or shard.count > 1 else nullcontext():
                yield shard
            if shard != self.shard:  # a dry run counts this shard's work only
                del self.estimates[estimated:]

    def stop_short(self) -> NoReturn:
        raise Stopped(
            f"Shard {self.shard} is done, and others are not. The last to finish merges the "
            "results; the same command without shards computes whatever is missing."
        )


def launched() -> tuple[int, int, int] | None:
    """The rank, the number of processes and the rank on this machine, under a launcher."""
    values = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
    if not all(value.isdecimal() for value in values):
        return None
    rank, world, local = map(int, values)
    return (rank, world, local) if world > max(rank, 1) else None


def find_shard(given: str | None) -> Shard:
    """With both --shard and a launcher, each task's processes divide that task's share."""
    match = re.fullmatch(r"(\d+)/(\d+)", (given or "0/1").strip())
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(
            f"--shard takes I/N, with I from 0 to N - 1, not {given!r}. Four tasks are 0/4 to 3/4 "
            "(sbatch --array=0-3)."
        )
    rank, world, _ = launched() or (0, 1, 0)
    return Shard(int(match[1]) + int(match[2]) * rank, int(match[2]) * world)
