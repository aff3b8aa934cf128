"""Opens a user's file as bytes or as text, gzipped or not, and within the limits of size."""

from __future__ import annotations

import codecs
import functools
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TextIO

import chardet
import pyarrow as pa

from knowstream.errors import UserError, gist, warn

CHUNK = 1 << 18  # how much is read at a time
LONGEST_ROW = 16_000_000  # characters
TOO_LONG = f"is longer than {LONGEST_ROW:,} characters; split it, or close its quotes and brackets"
LARGEST_EXPANSION = 100  # unpacked bytes for each packed byte
ALWAYS_UNPACKED = 32_000_000  # up to so many bytes, a file may expand by any factor
# With the code pages of DOS and mainframes, chardet takes some Windows-1252 files for one of those.
IN_USE = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO
# The value of --encoding. It holds for every file that a command reads.
DECLARED: ContextVar[str | None] = ContextVar("encoding", default=None)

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


def codec_name(name: str) -> str:
    """Python's name for an encoding, so that cp1251 and Windows-1251 count as one."""
    try:
        "a".encode(name)  # Python also has codecs, such as base64, that are not for text
    except (LookupError, ValueError):
        raise UserError(
            f"--encoding {name!r} is no encoding. Give one such as cp1251, shift_jis or gb18030."
        ) from None
    codec = codecs.lookup(name).name
    return "utf-8-sig" if codec == "utf-8" else codec  # it reads UTF-8 with or without a BOM


@contextmanager
def declaring(name: str | None) -> Iterator[None]:
    """Within this block, files that are not Unicode are read in the encoding `name`."""
    token = DECLARED.set(name and codec_name(name))
    try:
        yield
    finally:
        DECLARED.reset(token)


def sample_of(path: Path) -> bytes:
    """The part around the first byte that is not ASCII, which may stand far from the start."""
    with open_bytes(path) as file:
        while chunk := file.read(CHUNK):
            if not chunk.isascii():
                first = len(chunk) - len(chunk.lstrip(bytes(range(128))))
                sample: bytes = chunk + file.read(4096)
                return sample[max(0, first - 300) : first + 4096]
    return b""


def before_any_damage(sample: bytes) -> bytes:
    """If whole lines of UTF-8 come before a byte that is none, only those lines. That byte is then
    an error in its line, and does not make all of the file pass for a code page."""
    try:
        sample.decode()
    except UnicodeDecodeError as error:
        lines_before = sample[: error.start].rpartition(b"\n")[0]
        if not lines_before.isascii():
            return lines_before
    return sample


def encoding(path: Path) -> str:
    """What chardet sees. --encoding overrules it, unless it sees Unicode."""
    declared = DECLARED.get()
    sample = sample_of(path)
    if not declared:
        sample = before_any_damage(sample)
    found = chardet.detect(sample, encoding_era=IN_USE, prefer_superset=True, compat_names=False)
    guess = found["encoding"]
    if not sample or not guess:
        return declared or "utf-8-sig"
    if declared and not guess.startswith("utf"):
        return declared
    if declared and not declared.startswith("utf"):
        warn(f"{path} looks like {guess}, and is read as that in spite of --encoding {declared}.")
    return codec_name(guess)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    with reading(path):
        codec = encoding(path)
        try:
            with io.TextIOWrapper(open_bytes(path), codec, newline="") as text:
                if "\0" in text.read(CHUNK):
                    raise UserError(
                        f"{path} is not a text file. Save it in UTF-8, or as .xlsx or Parquet. If "
                        "it is UTF-16 with no byte-order mark, add --encoding utf-16-le."
                    )
                if not codec.startswith("utf") and not DECLARED.get():
                    warn_of_guess(path, codec)
                text.seek(0)
                yield text
        except UnicodeError:
            raise UserError(
                f"{path}, line {undecodable_line(path, codec)} is not valid "
                f"{codec.removesuffix('-sig')}. If the whole file has another encoding, name it "
                "with --encoding. Otherwise mend that line."
            ) from None


def warn_of_guess(path: Path, codec: str) -> None:
    sample = sample_of(path).decode(codec, "replace")
    examples = re.findall(r"[ -~]{0,15}[^\0-\x7f][^\0-\x1f]{0,25}", sample)[:2]
    warn(
        f"{path} is not valid UTF-8, and is read as {codec}: {' ... '.join(examples)!r}. If that "
        f"looks right, add --encoding {codec}. If not, name the file's encoding with --encoding."
    )


def undecodable_line(path: Path, codec: str) -> int:
    line = 1
    try:
        with io.TextIOWrapper(open_bytes(path), codec, "replace") as text:
            while chunk := text.read(CHUNK):
                before, fault, _ = chunk.partition("\ufffd")
                line += before.count("\n")
                if fault:
                    break
    except UnicodeError:  # "utf-16" finds no byte-order mark
        pass
    return line


def lines(path: Path, text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise UserError(f"{path}, line {number} {TOO_LONG}.")
        yield line
