"""One process's share of the questions: from --shard, or from torchrun's and accelerate's ranks."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from knowstream.errors import UserError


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


def launched() -> tuple[int, int, int] | None:
    """The rank, the number of processes and the rank on this machine, under a launcher."""
    found = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
    if not all(value.isdecimal() for value in found):
        return None
    rank, world, local = map(int, found)
    return (rank, world, local) if world > max(rank, 1) else None


def find_shard(given: str | None) -> Shard:
    """With both --shard and a launcher, each task's processes divide that task's share."""
    found = re.fullmatch(r"(\d+)/(\d+)", (given or "0/1").strip())
    if not found or int(found[1]) >= int(found[2]):
        raise UserError(
            f"--shard takes I/N, with I from 0 to N - 1, not {given!r}. Four tasks are 0/4 to 3/4 "
            "(sbatch --array=0-3)."
        )
    rank, world, _ = launched() or (0, 1, 0)
    return Shard(int(found[1]) + int(found[2]) * rank, int(found[2]) * world)
