"""Which weights a model's name stands for. Nothing here loads them, or imports torch."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

from knowstream.hashing import digest

# Beside the weights, the files that decide what a model computes:
SETTINGS = ["config.json", "generation_config.json", "tokenizer*", "vocab*", "merges.txt"]
SETTINGS += ["*_tokens*.json", "chat_template*", "adapter_config.json"]


def model_name(given: str) -> str:
    """A Hub id, or a folder's absolute path."""
    path = Path(given).expanduser()
    return str(path.resolve()) if path.is_dir() else given


def weight_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.safetensors"), *folder.glob("*_model*.bin")])


def fingerprint(folder: Path) -> str:
    """What stands for a Hub commit in a local folder. It reads only samples of the weights."""
    total = hashlib.sha256()
    for path in weight_files(folder):
        with path.open("rb") as file:
            for part in range(16):
                file.seek(path.stat().st_size * part // 16)
                total.update(file.read(65536))
    return total.hexdigest()[:16]


def whole_hash(folder: Path, earlier: dict[str, Any]) -> dict[str, Any]:
    """A `hash` of all weights and settings, which also notices an edit to one layer. The `earlier`
    one stands while the `files` have the sizes and times that they had then."""
    settings = sorted({p for pattern in SETTINGS for p in folder.glob(pattern) if p.is_file()})
    paths = weight_files(folder) + settings
    files = [(p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in paths]
    if earlier.get("files") == digest(files):
        return earlier
    hashes = []
    for path in paths:
        with path.open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return {"files": digest(files), "hash": digest(hashes)}
