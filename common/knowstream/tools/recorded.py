"""The commands that run.json records for a step, as arguments that would run them again."""

from __future__ import annotations

import json
import re
import shlex
from pathlib import Path
from typing import Any

import click

from knowstream import flags, shipped
from knowstream.run.folder import Run
from knowstream.run.journal import stopped_commands

NOT_REPEATED = ("model", "overwrite", "shard", "version")  # the run or the step's name has them
OF_CASES = ("cases", "columns", "encoding")  # the run holds the cases that these have read
PATH = re.compile(r"^[/.~]|/.*/|\.[a-z]+$")  # A Hub id has one slash, and no suffix.
OF_SUMMARIES = ("split", "key_source")  # the report needs whole summaries; 06 selects by the second


def command_line(run: Run, name: str, with_options: bool = True, on_all_cases: bool = False) -> str:
    """The command that runs a step. A name such as logit_lens-NAME was written by --as NAME."""
    step = run.info.get("steps", {}).get(name, {})
    start = ["knowstream", name.replace("_", "-")]
    if start[1] not in shipped.FILES or "-" in name:
        start = ["python", step.get("script", "YOUR_SCRIPT.py")]
    end = ["--run", str(run.path)]
    if "-" in name:
        end += ["--as", name.partition("-")[2]]
    each = repeats(name, step, on_all_cases) if with_options else [[]]
    return " && ".join(shlex.join([*start, *options, *end]) for options in each)


def without_paths(command: str, run: Run) -> str:
    """A command for a file that is shared. It is to be run beside the run's folder, and a file
    outside that folder keeps only its own name."""
    words = []
    for word in shlex.split(command):
        if word == str(run.path) or is_path(word):
            file = Path(word)
            inside = Path(run.name_of(file))
            word = file.name if inside.is_absolute() else str(run.path.resolve().name / inside)
        words.append(word if word == "&&" else shlex.quote(word))
    return " ".join(words)


def is_path(word: str) -> bool:
    """Rather than a Hub id or a URL."""
    return "/" in word and "://" not in word and bool(PATH.search(word) or Path(word).exists())


def repeats(name: str, entry: dict[str, Any], on_all_cases: bool = False) -> list[list[str]]:
    """The options of the commands that stopped early, or else of each one that has measured
    something. `entry` is what run.json has under the step's name."""
    commands = stopped_commands(entry) or entry.get("commands", [])
    recorded = [command.get("options", {}) for command in commands]
    command = click.Command(name, params=[*flags.SHARED, *flags.ANALYSIS])
    if (step := name.partition("-")[0].replace("_", "-")) in shipped.FILES:
        command = shipped.script(step).main
    defaults = command.make_context(step, [], resilient_parsing=True).params
    defaults = json.loads(json.dumps(defaults, default=str))
    params, each = {param.name: param for param in command.params}, []
    for options in recorded:
        if "-" not in name and step in shipped.FILES and options.keys() - params.keys():
            continue  # it has options that this script does not take
        dropped: tuple[str, ...] = (
            NOT_REPEATED + OF_CASES * ("cases" in options) + OF_SUMMARIES * (step != "kape")
        )
        if on_all_cases:
            dropped += ("limit",)
        chosen = {n: v for n, v in options.items() if n not in dropped and v != defaults.get(n)}
        each.append(tuple(a for n, v in chosen.items() for a in arguments(n, v, params.get(n))))
    return [[*given] for given in dict.fromkeys(each)] or [[]]


def arguments(name: str, value: Any, param: click.Parameter | None) -> list[str]:
    flag = param.opts[0] if param else "--" + name.replace("_", "-")
    if isinstance(value, bool):
        return [flag] if value else param.secondary_opts[:1] if param else []
    if not isinstance(value, list):
        return [flag, str(value)]
    texts = [*map(str, value)]
    if not texts or (param and param.multiple):
        return [word for one in value for word in arguments(flag[2:], one, None)]
    if param and isinstance(param.type, flags.Names) and tuple(texts) == param.type.choices:
        return [flag, "all"]
    return [flag, *texts] if param and param.nargs > 1 else [flag, ",".join(texts)]
