"""Which model a name stands for: its weights, configuration and tokenizer, wherever they lie.

Nothing here loads the weights. For a plain folder, nothing here imports torch or transformers.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from knowstream.errors import UserError
from knowstream.hashing import digest, file_hash
from knowstream.model import checkpoint, hub

# Beside the weights, the files that decide what a model computes:
SETTINGS = ["config.json", "generation_config.json", "tokenizer*", "vocab*", "merges.txt"]
SETTINGS += ["*_tokens*.json", "chat_template*", "adapter_config.json"]
# The same in a snapshot, to which other programs may add any file of the repository.
HUB_SETTINGS = ["added_tokens.json", "special_tokens_map.json", "merges.txt"]
HUB_SETTINGS += ["adapter_config.json", "config.json", "generation_config.json"]
HUB_SETTINGS += ["chat_template.jinja", "chat_template.json", "vocab.json", "vocab.txt"]
HUB_SETTINGS += ["tokenizer.json", "tokenizer.model", "tokenizer_config.json"]

IN_MEMORY = "in-memory"  # begins the commit of a model that its user has changed since loading it
HASHES: dict[str, str] = {}  # those that this process has found; a run keeps its own in run.json
ON_HUB = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")  # the name of a commit or of a file's content


@dataclass(frozen=True)
class Identity:
    """A model can have several parts, such as an adapter and its base. Then `commit` and
    `model_hash` name each part, with a + between them."""

    model: str  # where it was found
    commit: str  # the Hub's commit, or a hash of samples of a folder's weights
    model_hash: str = ""  # of all its files; empty where that is not known

    def __str__(self) -> str:
        return f"{self.model} ({self.commit})"

    @classmethod
    def stated_in(cls, stored: Mapping[str, Any]) -> Identity:
        """From run.json, a neuron file or a dial."""
        return cls(stored["model"], stored["commit"], stored.get("model_hash", ""))

    def untrained(self, seed: int) -> Identity:
        """The same architecture, with the random weights of this seed."""
        model_hash = self.model_hash and f"{self.model_hash}+seed {seed}"
        return Identity(self.model, f"{self.commit}+untrained", model_hash)

    def is_same(self, other: Identity) -> bool:
        """The hashes decide. Where one is not known, or on the Hub, equal commits are enough."""
        commits = zip_longest(self.commit.split("+"), other.commit.split("+"))
        hashes = zip(self.model_hash.split("+"), other.model_hash.split("+"), strict=False)
        for of_commit, of_hash in zip_longest(commits, hashes, fillvalue=("", "")):
            ours, theirs = of_hash if all(of_hash) else of_commit
            is_same_commit = of_commit[0] == of_commit[1] and ON_HUB.fullmatch(of_commit[0])
            if ours != theirs and not is_same_commit:
                return False
        return True

    def is_same_as_stored(self, stored: Identity) -> bool:
        """If only the stored model's commit is known, this asks the Hub for that commit's files."""
        is_on_hub = ON_HUB.fullmatch(stored.commit)
        if is_on_hub and not stored.model_hash and stored.commit != self.commit:
            with suppress(UserError):
                stored = identify(stored.model, stored.commit)
        return self.is_same(stored)


@dataclass(frozen=True)
class Folder:
    path: Path

    def files(self) -> list[Path]:
        settings = {file for pattern in SETTINGS for file in self.path.glob(pattern)}
        return checkpoint.weight_files(self.path) + sorted(filter(Path.is_file, settings))

    def version(self) -> str:
        """Changes whenever one of the files is written."""
        return digest([(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in self.files()])

    def commit(self) -> str:
        total = hashlib.sha256()
        for path in checkpoint.weight_files(self.path):
            with path.open("rb") as file:
                for part in range(16):
                    file.seek(path.stat().st_size * part // 16)
                    total.update(file.read(65536))
        return total.hexdigest()[:16]

    def hash(self) -> str:
        return digest([file_hash(file) for file in self.files()])


@dataclass(frozen=True)
class Snapshot:
    """One commit of a model on the Hub. Its weights need not have been fetched."""

    name: str
    path: Path  # in the Hub's cache, where each commit has a folder of its name

    def commit(self) -> str:
        return self.path.name

    version = commit

    def hash(self) -> str:
        """The same as that of a folder with these files. Empty if the weights cannot be found."""
        names = hub.weight_names(self.path, [file.name for file in self.path.iterdir()])
        weights: list[Any]
        if names and all((self.path / name).is_file() for name in names):
            weights = [hash_in_cache(self.path / name) for name in names]
        else:
            weights = self.hashes_on_hub()
        if not weights or not all(weights):
            return ""
        files = [self.path / name for name in sorted(HUB_SETTINGS)]
        return digest(weights + [file_hash(file) for file in files if file.is_file()])

    def hashes_on_hub(self) -> list[str | None]:
        try:
            files = hub.record(self.name, self.commit()).siblings
        except UserError:
            return []
        hashes = {file.rfilename: file.lfs.sha256 if file.lfs else file.blob_id for file in files}
        return [hashes.get(name) for name in hub.weight_names(self.path, hashes)]


def hash_in_cache(file: Path) -> str:
    """The Hub states a large file's SHA-256, and its cache stores the file under that name."""
    if file.is_symlink() and ON_HUB.fullmatch(file.readlink().name):
        return file.readlink().name
    return file_hash(file)


def model_name(given: str) -> str:
    """A Hub id, or a folder's absolute path."""
    path = Path(given).expanduser()
    return str(path.resolve()) if path.is_dir() else given


def label_of(name: str) -> str:
    """For files that are shared, which hold no path: the Hub id, or the folder's own name."""
    return Path(name).name if Path(name).is_absolute() else name


def parts_of(name: str, revision: str | None) -> list[Folder | Snapshot]:
    """The checkpoint; and if it is an adapter, then its base."""
    base = checkpoint.base_of(name, revision)
    first: Folder | Snapshot = Folder(Path(name))
    if not Path(name).is_dir():
        first = Snapshot(name, hub.folder_of(name, revision))
    return [first, *parts_of(*base)] if base else [first]


def version_of(name: str, revision: str | None) -> str:
    """Quick to find, and new whenever the model may have changed."""
    return "+".join(part.version() for part in parts_of(name, revision))


def identify(name: str, revision: str | None, known: dict[str, str] | None = None) -> Identity:
    """`known` has the hashes that were found before, and gets those of this model."""
    known = {} if known is None else known
    commits = []
    hashes = []
    for part in parts_of(name, revision):
        commits.append(part.commit())
        key = digest(name, part.version(), commits[-1])
        hashes.append(known.get(key) or HASHES.get(key) or part.hash())
        known[key] = HASHES[key] = hashes[-1]
    return Identity(name, "+".join(commits), "+".join(hashes))
