"""Which models an NDIF server can run as they would run here."""

from __future__ import annotations

from pathlib import Path

from knowstream.dependencies import release
from knowstream.errors import UserError
from knowstream.model.checkpoint import base_of, optional_settings
from knowstream.model.hub import ADAPTER
from knowstream.model.remote import ask

# nnsight leaves an adapter's dropout to peft. This version switches it off in `inference_mode`.
TESTED_PEFT = "0.22"


def refuse_unhostable(name: str, revision: str | None, host: str) -> None:
    base = base_of(name, revision)
    for part in {name, base[0] if base else name}:
        if Path(part).is_dir():
            raise UserError(f"NDIF cannot run the folder {part}. Give --model a Hub id.")
    if not base:
        return
    if revision:
        raise UserError("NDIF takes only an adapter's newest version. Leave --revision out.")
    settings = optional_settings(name, revision, ADAPTER)
    if any(value for key, value in settings.items() if key.endswith("dropout")):
        peft = ask(host, "/env").get("packages", {}).get("peft", "")
        if not settings.get("inference_mode") or release(peft) < release(TESTED_PEFT):
            raise UserError(
                f"{host} may leave the dropout of {name} on, unless it has peft {TESTED_PEFT} or "
                f"later and {ADAPTER} sets inference_mode. Set the dropout to 0 in that file, or "
                "leave --remote out."
            )
