"""Say what would work, before a long job starts.

Checks versions, devices and, with --model, the memory that it needs and its self-check. With
--remote: the server, the key, hosted models, and with --model the precision and gradients there.
"""

from __future__ import annotations

import platform
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from knowstream import flags, start
from knowstream.errors import NoGradients, UserError
from knowstream.model.identity import model_name
from knowstream.run.engine import versions

GIGABYTE = 1e9
WAIT_SECONDS = 900
LONGEST_WINDOW = 4096  # a longer one takes long to check, which is left to a job that needs it


class Findings:
    def __init__(self) -> None:
        self.faults = 0

    def check(self, name: str, look: Callable[[], str]) -> bool:
        try:
            said, good = look(), True
        except UserError as error:
            said, good = error.message, False
        self.faults += not good
        click.echo(f"{'ok' if good else 'FAIL':<5}{name:<13}{said}")
        return good


@start.command(__doc__, flags.MODEL, "doctor")
def doctor(
    model: str | None,
    revision: str | None,
    remote: bool,
    host: str | None,
    device: str | None,
    dtype: str | None,
) -> None:
    findings, name = Findings(), model and model_name(model)
    findings.check("versions", local_versions)
    has_device = findings.check("devices", lambda: devices("cpu" if remote else device))
    if remote:
        from knowstream.model.remote import resolve_host

        url = resolve_host(host)
        if findings.check("server", lambda: server_versions(url)):
            has_key = findings.check("key", lambda: key_holder(url))
            findings.check("hosted", lambda: hosted(url))
            if name and has_key:
                findings.check("model", lambda: probe(name, revision, None, None, url))
    elif name and has_device:
        from knowstream.model.load import usual_precision

        precision = dtype or usual_precision(device)
        if findings.check("memory", lambda: memory(name, revision, device, precision)):
            findings.check("model", lambda: probe(name, revision, device, dtype, None))
    if not name:
        click.echo("Add --model to check a model's memory, self-check, precision and gradients.")
    if findings.faults:
        raise click.exceptions.Exit(1)


def local_versions() -> str:
    installed = {"python": platform.python_version(), **versions()}
    return ", ".join(f"{name} {number}" for name, number in installed.items())


def free_memory() -> dict[str, float]:
    import psutil
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = {f"cuda:{i}": torch.cuda.mem_get_info(i)[0] for i in range(count)}
    return {"cpu": psutil.virtual_memory().available, **gpus}


def devices(asked: str | None) -> str:
    from knowstream.model.load import usable_device

    usable_device(asked)
    return ", ".join(
        f"{name} ({free / GIGABYTE:.0f} GB free)" for name, free in free_memory().items()
    )


def memory(name: str, revision: str | None, device: str | None, precision: str) -> str:
    from knowstream.model.checkpoint import base_of, read_config
    from knowstream.model.load import default_device, skeleton

    config = read_config(*(base_of(name, revision) or (name, revision)))
    parameters = sum(weight.numel() for weight in skeleton(name, config).parameters())
    needed = parameters * (4 if precision == "float32" else 2)
    free, device = free_memory(), device or default_device()
    gpus = [room for where, room in free.items() if where != "cpu"]
    room = sum(gpus) if device == "auto" and gpus else free.get(device, max(gpus or [free["cpu"]]))
    said = f"the weights take {needed / GIGABYTE:.1f} GB in {precision}"
    said += f", of {room / GIGABYTE:.0f} GB"
    if getattr(config, "quantization_config", None):
        return f"{said}, and less while they stay quantised"
    if needed > room:
        raise UserError(f"{said}. Use --dtype float16, --device auto or --remote.")
    return f"{said}; --batch-tokens sets the rest"


def server_versions(host: str) -> str:
    from knowstream.dependencies import is_unsupported, requirement
    from knowstream.model.remote import ask

    theirs, ours = ask(host, "/env").get("packages", {}), versions()
    installed = {name: theirs.get(name, "unknown") for name in ("nnsight", "torch", "transformers")}
    said = f"{host} has " + ", ".join(f"{name} {number}" for name, number in installed.items())
    if needed := [requirement(n) for n, number in installed.items() if is_unsupported(n, number)]:
        raise UserError(
            f"{said}, but knowstream needs {' and '.join(needed)} there too. Give --host another "
            "server, or run without --remote."
        )
    for name in ("nnsight", "transformers"):  # the two ends must agree on the model's modules
        if name in theirs and theirs[name].split(".")[:2] != ours[name].split(".")[:2]:
            raise UserError(f"{said}, but here is {name} {ours[name]}. Install {theirs[name]}.")
    return said


def key_holder(host: str) -> str:
    from knowstream.model.remote import KEY_FIX, api_key, ask

    if not api_key():
        raise UserError(f"there is none. {KEY_FIX}")
    who = ask(host, "/whoami")
    if not (who.get("email") or who.get("tags")):
        raise UserError(f"{host} does not know it. {KEY_FIX}")
    return f"accepted; tags: {', '.join(who.get('tags', [])) or 'none'}"


def hosted(host: str) -> str:
    from knowstream.model.remote import hosted_models

    return ", ".join(hosted_models(host)) or "no model now; a server may load one on demand"


def nothing(model: Any, cases: list[Any], cells: list[Any]) -> list[dict[str, Any]]:
    return []


def probe(
    name: str, revision: str | None, device: str | None, precision: str | None, host: str | None
) -> str:
    """One job with no measurement in it: only the checks that jobs begin with."""
    from knowstream.model.check import reach
    from knowstream.model.jobs import Runner, Task
    from knowstream.model.load import default_precision, load
    from knowstream.model.remote import Server
    from knowstream.model.tokens import Tokens

    if not (host or precision):
        precision = default_precision(name, revision, device)
    model, case = load(name, revision, device, precision).model, Tokens(("", "", ""), [])
    if (window := reach(model)) and window <= LONGEST_WINDOW:  # so that the window is checked too
        case.prompt, case.spans = [0] * (window + 1), {"body": [0]}
    with tempfile.TemporaryDirectory() as folder:
        server = Server(host, name, Path(folder), 60, WAIT_SECONDS) if host else None
        runner, gradients = Runner(model, 64, precision, server), "gradients work"
        try:
            list(runner.map(Task("doctor", nothing, gradients=True, generates=True), [(case, [])]))
        except NoGradients:
            gradients = "no gradients for this key, so 03 needs --method ablation"
    neurons = "" if model.neurons else "; 06, 07 and 11 find no neurons in it"
    lacks = "; some steps cannot run there, as the warning says" if model.told else ""
    return f"{name} passes the self-check in {runner.precision}; {gradients}{neurons}{lacks}"
