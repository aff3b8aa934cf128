"""The values of the options that the scripts share. `cli.py` says what each one means."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

# Step names, in order, and their scripts.
SCRIPTS = {
    "build_passages": "data_prep/01_build_passages.py",
    "attention_flow": "analyses/02_attention_flow.py",
    "saliency": "analyses/03_saliency.py",
    "knockout": "analyses/04_knockout.py",
    "causal_tracing": "analyses/05_causal_tracing.py",
    "kape": "analyses/06_kape.py",
    "deactivate": "analyses/07_deactivate.py",
    "logit_lens": "analyses/08_logit_lens.py",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    run: Path
    model: str | None
    revision: str | None
    remote: bool
    host: str | None
    device: str | None
    dtype: str | None
    limit: int | None
    seed: int | None
    conditions: tuple[str, ...] | None
    overwrite: bool
    template: Path | None
    chat: bool
    max_new_tokens: int | None
    batch_tokens: int
    job_seconds: float
    wait_seconds: float
    columns: str | None = None
    cases: Path | None = None
    kind: str | None = None
    key_source: str | None = None
