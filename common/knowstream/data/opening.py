"""Opens a user's file as bytes, gzipped or not, and refuses one that would expand too far."""

from __future__ import annotations

import functools
import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from knowstream.errors import UserError, gist

CHUNK = 1 << 18  # how much is read at a time
LONGEST_ROW = 16_000_000  # characters
TOO_LONG = f"is longer than {LONGEST_ROW:,} characters; split it, or close its quotes and brackets"
LARGEST_EXPANSION = 100  # unpacked bytes for each packed byte
ALWAYS_UNPACKED = 32_000_000  # up to so many bytes, a file may expand by any factor

Record = tuple[str, Any]  # where in the file it stands, and its fields or why it has none


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read the file into one line for the user."""
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"There is no file {path}. Check the path.") from None
    except IsADirectoryError:
        raise UserError(f"{path} is a folder. Give the path of a file in it.") from None
    except (OSError, EOFError, zlib.error, UnicodeError, pa.ArrowException) as error:
        cause = gist(error)
        raise UserError(f"Cannot read {path} ({cause}). Check it, or fetch it again.") from None


def open_bytes(path: Path) -> Any:
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise UserError(f"{path} is a pipe or a device, and is read twice. Save it as a file.")
    with path.open("rb") as file:
        if file.read(2) != b"\x1f\x8b":
            return path.open("rb")
    status = path.stat()
    check_gzip(path, (status.st_ino, status.st_size, status.st_mtime_ns))
    return gzip.open(path)


@functools.lru_cache
def check_gzip(path: Path, version: tuple[int, ...]) -> None:
    """Unpack the file before any row is parsed, which is far slower. The cache lets this happen
    once for each `version` of the file."""
    with path.open("rb") as packed, gzip.open(packed) as unpacked:
        while unpacked.read(CHUNK):
            check_expansion(path, packed.tell(), unpacked.tell(), "unpack it with gunzip")


def check_expansion(path: Path, packed: int, unpacked: int, fix: str) -> None:
    if unpacked > max(ALWAYS_UNPACKED, LARGEST_EXPANSION * packed):
        raise UserError(
            f"{path} expands to more than {LARGEST_EXPANSION} times its size, and to more than "
            f"{ALWAYS_UNPACKED // 10**6} MB. If you trust it, {fix} and give that file."
        )
