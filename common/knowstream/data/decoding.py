"""Turns a file's bytes into text, in the encoding that chardet sees or that --encoding names."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TextIO

import chardet

from knowstream.data.opening import CHUNK, open_bytes, reading
from knowstream.errors import UserError, warn

# Among more code pages, a short Windows-1252 file would sometimes be taken for another.
UNICODE, WESTERN = ("utf-8", "utf-8-sig", "utf-16"), "cp1252"
SAMPLE_BYTES = 4096
ASCII_TO_SPACES = bytes.maketrans(bytes(range(128)), b" " * 128)
# The value of --encoding. It holds for every file that a command reads.
DECLARED: ContextVar[str | None] = ContextVar("encoding", default=None)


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
    """The file from its first byte that is not ASCII, which may stand far from the start."""
    with open_bytes(path) as file:
        for chunk in iter(lambda: file.read(CHUNK), b""):
            if not chunk.isascii():
                # Without the line breaks, a file's last bytes could pass for cut-off UTF-8.
                sample: bytes = chunk + file.read(SAMPLE_BYTES) + b"\n\n"
                return sample.lstrip(bytes(range(128)))[:SAMPLE_BYTES]
    return b""


def encoding(path: Path) -> str:
    declared, sample = DECLARED.get(), sample_of(path)
    if not sample:
        return declared or "utf-8-sig"
    if not declared:  # the first such line decides, so that a later, damaged one is an error
        sample = b"".join(sample.partition(b"\n")[:2])
    # Without ASCII, an HTML `charset` inside a passage cannot sway the guess.
    guess = chardet.detect(
        sample.translate(ASCII_TO_SPACES), include_encodings=[*UNICODE, WESTERN], compat_names=False
    )["encoding"]
    if guess not in UNICODE:
        return declared or WESTERN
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
                if codec == WESTERN and not DECLARED.get():
                    warn_of_guess(path)
                text.seek(0)
                yield text
        except UnicodeError:
            raise UserError(
                f"{path}, line {undecodable_line(path, codec)} is not valid "
                f"{codec.removesuffix('-sig')}. If the whole file has another encoding, name it "
                "with --encoding. Otherwise mend that line."
            ) from None


def warn_of_guess(path: Path) -> None:
    example = re.split(r"[\0-\x1f]", sample_of(path).decode(WESTERN, "replace"))[0][:30]
    warn(
        f"{path} is not Unicode, so it is read as Windows-1252: {example!r}. If that looks right, "
        "add --encoding cp1252. If not, name its encoding, as in --encoding cp1251."
    )


def undecodable_line(path: Path, codec: str) -> int:
    line = 1
    try:
        with io.TextIOWrapper(open_bytes(path), codec, "replace") as text:
            for chunk in iter(lambda: text.read(CHUNK), ""):
                before, fault, _ = chunk.partition("\ufffd")
                line += before.count("\n")
                if fault:
                    break
    except UnicodeError:  # "utf-16" finds no byte-order mark
        pass
    return line
