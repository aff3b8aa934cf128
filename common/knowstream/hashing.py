"""Stable hashes, so that a case's random choices depend on the seed and its id alone."""

import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def digest(*parts: object) -> str:
    """Sixteen hex digits that name plain values, the same on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def number(*parts: object) -> int:
    """A 32-bit number that is fixed by plain values."""
    return int(digest(*parts)[:8], 16)


def ranker(*seed: object) -> Callable[[object], int]:
    """Gives any item its place in a seeded order."""
    salt = digest(*seed)
    return lambda item: int.from_bytes(hashlib.sha256(f"{salt}{item}".encode()).digest()[:8])


def shuffled(items: Iterable[T], *seed: object) -> list[T]:
    """The items in a seeded order that does not depend on the order in which they came."""
    return sorted(items, key=ranker(*seed))
