"""From Python: run an analysis on a model that is loaded already, and read a run folder.

docs/show.md has examples.
"""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import altair as alt
import click
import pandas as pd

from knowstream.cases.inputs import FROM_PYTHON
from knowstream.errors import UserError, warn
from knowstream.files.storage import write_file
from knowstream.files.typed_values import shortest, without_midnight
from knowstream.results import stats
from knowstream.run.folder import Run
from knowstream.run.options import Caller
from knowstream.run.record import EDITION, cause
from knowstream.shipped import script
from knowstream.tools import dial

# Each table that `analyse` gives: the script that measures it, and the options that choose it.
ANALYSES: dict[str, tuple[str, dict[str, Any]]] = {
    "attention_flow": ("attention-flow", {}),
    "attention_contribution": ("attention-flow", {}),
    "saliency": ("saliency", {}),
    "knockout": ("knockout", {}),
    "causal_tracing": ("causal-tracing", {}),
    "kape": ("kape", {}),
    "deactivate": ("deactivate", {}),
    "logit_lens": ("logit-lens", {}),
    "sources": ("sources", {}),
    "support": ("sources", {}),
    "attention_flow_heads": ("heads", {"measure": "flow"}),
    "saliency_heads": ("heads", {"measure": "saliency"}),
    "knockout_heads": ("heads", {"measure": "knockout"}),
    "dial": ("dial", {}),
    "patching": ("patching", {}),
    "patching_heads": ("patching", {"heads": True}),
    "passage_flow": ("many-passages", {"method": "attention"}),
    "knockout_passages": ("many-passages", {"method": "knockout"}),
    "gates_fit": ("gates", {}),
    "peers": ("peers", {}),
    "direct_effects": ("circuit", {}),
    "circuit_ranking": ("circuit", {}),
    "circuit_tests": ("circuit", {}),
}
OF_THE_MODEL = ("revision", "device", "dtype", "shard", "dry_run", "untrained")
FOR_A_PROMPT = 'If you have a prompt, draw it with ks.show, or give [{"prompt": "..."}].'

Cases: TypeAlias = Iterable[Mapping[str, Any]] | pd.DataFrame | str | Path


def analyse(
    name: str, model: Any, cases: Cases | None = None, run: str | Path | None = None, **options: Any
) -> pd.DataFrame:
    """The per-case table `name`, measured on an nnsight model, which is left as it was found.

    `cases` are rows as `--cases` takes them, or a file of them. With `run`, results, summaries and
    figures are kept in that folder, whose own cases are taken if none are given. `options` are the
    script's flags, such as `window=5`.
    """
    name = name.replace("-", "_")
    if options.pop("per_head", False):
        name += "_heads"
    if name == "saliency_heads" and options.get("method") in ("gradient", "ablation"):
        options["measure"] = "ablation" if options.pop("method") == "ablation" else "saliency"
    if name not in ANALYSES:
        raise UserError(f"There is no analysis {name!r}. Choose one of {', '.join(ANALYSES)}.")
    if cases is None and run is None:
        raise UserError("Give cases, or a run folder that has some.")
    step, choosing = ANALYSES[name]
    command = script(step).main
    if name == "dial":  # Unless that command only selects neurons, it ends with 15.
        command = dial.command
        name = "peers"
    arguments = as_arguments(command, choosing | options)
    from knowstream.model.borrow import borrowed
    from knowstream.tools.in_memory import identity_in_memory

    hosted = bool(options.get("remote")) and options.get("host") != "local"
    with TemporaryDirectory() as scratch, borrowed(model, hosted) as (loaded, dtype):
        if run:
            loaded.identity = identity_in_memory(model, loaded.name, hosted)
        arguments += [f"--run={run or Path(scratch, 'run')}", f"--model={loaded.name}"]
        arguments += [] if hosted else [f"--dtype={dtype}"]
        if cases is not None:
            arguments.append(f"--cases={as_file(cases, Path(scratch, FROM_PYTHON))}")
        caller = Caller(loaded=loaded, draws=run is not None)
        with nullcontext() if run else redirect_stdout(io.StringIO()):
            command(arguments, standalone_mode=False, obj=caller)
        assert caller.step is not None
        rows = caller.step.run.table(caller.step.selection or name + caller.step.suffix)
        skipped = [(*what, count) for what, count in sorted(caller.step.journal.skipped.items())]
    if not run:  # with a run, the script has printed them
        for condition, reason, count in skipped:
            click.echo(f"Left out, wholly or in part: {count} {condition} ({reason})", err=True)
    return rows


def as_arguments(command: click.Command, options: dict[str, Any]) -> list[str]:
    known = {p.name: p for p in command.params if p.name not in (*OF_THE_MODEL, "model")}
    known = {p.opts[0][2:]: p for p in known.values() if p.name == "split"} | known  # by=
    arguments = []
    for name, value in options.items():
        if name not in known:
            raise UserError(f"{command.name} has no option {name} here. It has {', '.join(known)}.")
        flag = known[name].opts[0]
        values = [str(part) for part in (value if isinstance(value, list | tuple) else [value])]
        if value is True:
            arguments.append(flag)
        elif value is not None and value is not False:
            values = values if known[name].multiple else [",".join(values)]
            arguments += [f"{flag}={text}" for text in values]
    return arguments


def as_file(cases: Cases, file: Path) -> Path:
    if isinstance(cases, str) and re.search(r"\s", cases) and not os.path.exists(cases):  # noqa: PTH110
        raise UserError(f"There is no file {cases[:80]!r}. {FOR_A_PROMPT}")
    if isinstance(cases, str | Path):
        return Path(cases)
    if isinstance(cases, pd.DataFrame):
        text = with_written_values(cases).to_json(orient="records", lines=True)
    else:
        rows = [cases] if isinstance(cases, Mapping) else [*cases]
        if not all(isinstance(row, Mapping) for row in rows):
            raise UserError(f"Each case is a dict. {FOR_A_PROMPT}")
        text = "".join(json.dumps(row, default=written_text) + "\n" for row in rows)
    write_file(file, text.encode("utf-8-sig"))  # the BOM keeps --encoding from applying to it
    return file


def written_text(value: Any) -> str:
    return str(without_midnight(value))


def with_written_values(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame with its dates and float32 numbers as a person would write them."""
    frame = frame.copy()
    for name, column in frame.items():
        if pd.api.types.infer_dtype(column) in ("date", "datetime", "datetime64"):
            frame[name] = column.astype(object).map(written_text, na_action="ignore")
        elif column.dtype in ("float32", "float16"):
            frame[name] = [shortest(number) for number in column.to_numpy()]
    return frame


class Results:
    """What a run folder holds. Reading it needs no model, and changes nothing."""

    def __init__(self, folder: str | Path) -> None:
        self.run = Run(folder)
        self.run.check()

    @property
    def info(self) -> dict[str, Any]:
        """run.json."""
        return self.run.info

    @property
    def cases(self) -> pd.DataFrame:
        return pd.DataFrame(map(vars, self.run.cases))

    def table(self, name: str) -> pd.DataFrame:
        """A per-case table, such as "knockout", without the rows that are out of date."""
        file = self.file("", name, ".parquet")
        if earlier := [s for s in self.run.ledger.outdated(name) if s.kind == EDITION]:
            warn(f"a part of {file} {cause(earlier)}, and is left out. pandas reads all of it.")
        return self.run.table(name)

    def rows(self, name: str) -> pd.DataFrame:
        """The same with `dataset`, `key_source` and `group`, as `stats.summarise` takes it. A known
        fact's rows are in two groups, so never average across them."""
        if "id" not in (table := self.table(name)):
            raise UserError(f"{name} has a row per neuron, not per case. Use table({name!r}).")
        return stats.with_groups(table, self.run.cases, None)

    def summary(self, name: str) -> pd.DataFrame:
        """A summary, such as "knockout_stages"."""
        return pd.read_csv(self.file("", name, ".csv"), dtype={"dataset": str, "id": str})

    def chart(self, name: str) -> Any:
        """A figure as an Altair chart, to show, restyle or save."""
        spec = self.file("figures", name, ".vl.json").read_text(encoding="utf-8")
        try:
            return alt.Chart.from_json(spec)
        except ValueError:
            raise UserError(f"The figure {name} is damaged. Run its step again.") from None

    def file(self, folder: str, name: str, suffix: str) -> Path:
        files = {
            f.name.removesuffix(suffix): f for f in (self.run.path / folder).glob(f"*{suffix}")
        }
        if not self.run.ledger.is_current(Path(folder, name + suffix).as_posix()):
            raise UserError(
                f"{name}{suffix} is out of date, since what it was made from has changed. Run its "
                "step again."
            )
        if name not in files:
            held = ", ".join(sorted(files)) or "none; run a step first"
            raise UserError(f"{self.run.path / folder} has no {name}{suffix}. It has: {held}.")
        return files[name]
