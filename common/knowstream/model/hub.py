"""From a model's name to a folder on this machine. Every model is read from such a folder, so the
Hugging Face Hub is asked only for what its cache lacks."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from knowstream.errors import UserError, gist

CONFIG, ADAPTER, GENERATION = "config.json", "adapter_config.json", "generation_config.json"
MODULES = "modules.json"  # says how a sentence-transformers model pools its tokens
WEIGHTS = ["model.safetensors", "pytorch_model.bin"]  # in the order that transformers prefers
ADAPTER_WEIGHTS = ["adapter_model.safetensors", "adapter_model.bin"]
VOCABULARY = re.compile(r"tokenizer\.json|vocab\.\w+|.*\.model")
# All that a model needs beside its weights. sentence-transformers has parts such as 1_Pooling.
SMALL_FILE = re.compile(r"[^/]+\.(json|txt|model|jinja)|\d+_\w+/.+")
ANSWER_SECONDS = 10
# From 5.25 on, transformers would replace parts of a model with kernels that it downloads.
NO_KERNELS = {"use_kernels": False}


def folder_of(
    name: str, revision: str | None = None, *, weights: bool = False, needed: str = ""
) -> Path:
    """The model's own folder, or its snapshot in the Hub's cache, which is named by its commit.
    A snapshot that lacks the tokenizer, the `weights` or the `needed` file is completed."""
    if Path(name).is_dir():
        return Path(name)
    if Path(name).is_absolute() or name.startswith("."):
        raise UserError(
            f"There is no model folder {name}. Give a folder or a Hub id. If you have moved a "
            "run's model, give any script its new place once, with --model."
        )
    folder = cached(name, revision)
    if folder and is_complete(name, folder, weights, needed):
        return folder
    return download(name, folder.name if folder else revision, weights)


def look_up(name: str, revision: str | None, file: str) -> Any:
    """A cached file's path; None if the cache knows nothing of it, not even that there is none."""
    import huggingface_hub

    with suppress(ValueError):  # for a name that no repository can have
        return huggingface_hub.try_to_load_from_cache(name, file, revision=revision)


def cached(name: str, revision: str | None) -> Path | None:
    paths = (look_up(name, revision, file) for file in (ADAPTER, CONFIG, MODULES))
    return next((Path(path).parent for path in paths if isinstance(path, str)), None)


def is_complete(name: str, folder: Path, weights: bool, needed: str) -> bool:
    """Other programs cache only what they read. Those that read weights read `GENERATION` too."""
    held = [file.name for file in folder.iterdir() if file.exists()]
    if ADAPTER not in held and not any(map(VOCABULARY.fullmatch, held)):
        return False
    if needed and not look_up(name, folder.name, needed):
        return False
    files = weight_names(folder, held)
    if files and all(file in held for file in files):
        return True
    return not weights and bool(look_up(name, folder.name, GENERATION))


def weight_names(folder: Path, files: Collection[str]) -> list[str]:
    """The files that hold a snapshot's weights, in the best format that its `files` offer."""
    for name in ADAPTER_WEIGHTS if (folder / ADAPTER).exists() else WEIGHTS:
        if name in files:
            return [name]
        if (index := folder / f"{name}.index.json").exists():
            return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    return []


def record(name: str, revision: str | None) -> Any:
    """The Hub's record of a revision and its files. Unlike a download, this is tried only once."""
    import huggingface_hub

    try:
        return huggingface_hub.model_info(
            name, revision=revision, files_metadata=True, timeout=ANSWER_SECONDS
        )
    except Exception as error:  # its errors come from another HTTP library in each major version
        raise cannot_fetch(name, revision, error) from error


def download(name: str, revision: str | None, weights: bool) -> Path:
    """The files by which `is_complete` judges come last, so a download can be interrupted."""
    import huggingface_hub

    about = record(name, revision)
    sizes = {file.rfilename: file.size or 0 for file in about.siblings}
    settings = next((file for file in (ADAPTER, CONFIG, MODULES) if file in sizes), CONFIG)

    def fetch(file: str, at: str | None = about.sha) -> Path:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=at))

    huggingface_hub.utils.enable_progress_bars()  # transformers switches them off with its own
    try:
        small = sizes.keys() - {GENERATION, MODULES}
        for file in sorted(filter(SMALL_FILE.fullmatch, small), key=is_vocabulary):
            fetch(file)
        for file in (MODULES, GENERATION):
            if file in sizes:
                fetch(file)
            else:
                with suppress(huggingface_hub.errors.EntryNotFoundError):
                    fetch(file)  # so that the cache notes that there is none
        folder = fetch(settings).parent
        fetch(settings, revision)  # The cache notes which commit the revision stands for.
        if weights:
            files = weight_names(folder, sizes)
            gigabytes = sum(sizes[file] for file in files) / 1e9
            size = f" ({gigabytes:.2f} GB)" if gigabytes else ""  # A mirror may not know it.
            click.echo(f"Downloading {name}{size} to {folder.parents[2]}.", err=True)
            for file in files:
                fetch(file)
    except Exception as error:
        raise cannot_fetch(name, revision, error) from error
    return folder


def is_vocabulary(file: str) -> bool:
    return bool(VOCABULARY.fullmatch(file))


def cannot_fetch(name: str, revision: str | None, error: Exception) -> UserError:
    return UserError(
        f"Cannot load the model {name}{f' at {revision}' if revision else ''}: it is not wholly in "
        f"the cache, and the Hub does not give it ({gist(error)}). Check the name and the network, "
        f"or run `hf download {name}` where there is one; a gated model needs `hf auth login`."
    )
