"""The options that every script shares, and types for a script's own."""

from __future__ import annotations

import functools
import math
import re
from pathlib import Path
from typing import Any

import click

from knowstream.cases.case import CONDITIONS

# Step 01's default models.
ENCODER = "intfloat/e5-small-v2"
NAME_FINDER = "dslim/bert-base-NER"


class Number(click.FloatRange):
    """A range that `nan` and `inf` do not slip through."""

    def convert(self, value: Any, param: Any, ctx: Any) -> float:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


PATH = click.Path(path_type=Path)
COUNT = click.IntRange(min=1)
SECONDS = Number(min=0, min_open=True)


class Names(click.ParamType):
    """Some of a few names, with commas between them, or `all`."""

    name = "names"

    def __init__(self, choices: tuple[str, ...]) -> None:
        self.choices = choices

    def get_metavar(self, param: Any, ctx: Any) -> str:
        return f"[all|{','.join(self.choices)}]"

    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[str, ...]:
        given = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
        if given == ["all"]:
            return self.choices
        for name in given:
            if name not in self.choices:
                self.fail(f"{name!r} is not one of {', '.join(self.choices)}.", param, ctx)
        return tuple(name for name in self.choices if name in given)


class Numbers(click.ParamType):
    """Numbers of one type, with commas between them."""

    name = "numbers"

    def __init__(self, each: click.ParamType) -> None:
        self.each = each

    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[Any, ...]:
        given = value.split(",") if isinstance(value, str) else value
        return tuple(sorted({self.each.convert(number, param, ctx) for number in given}))


class Conditions(Names):
    """Names of conditions. Unknown ones pass, since the run may hold the user's own."""

    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[str, ...]:
        given = value.lower().split(",") if isinstance(value, str) else value
        further = sorted({name.strip() for name in given} - {*self.choices, "all"})
        return Names((*self.choices, *further)).convert([*map(str.strip, given)], param, ctx)


class Edge(click.ParamType):
    """Two spans, as SOURCE>DESTINATION."""

    name = "'SOURCE>DESTINATION'"

    def convert(self, value: Any, param: Any, ctx: Any) -> str:
        if not re.fullmatch(r"[^>]+>[^>]+", edge := value.replace(" ", "")):
            advice = "Put it in quotes, or the shell takes > for itself."
            self.fail(f"{value!r} is not 'source>destination'. {advice}", param, ctx)
        return str(edge)


def check_version(ctx: click.Context, param: click.Parameter, name: str | None) -> str | None:
    if name is not None and not re.fullmatch(r"[a-z0-9]+(_[a-z0-9]+)*", name):
        raise click.BadParameter("It goes into file names, so use a to z, digits and _.")
    return name


def option(*names: str, **settings: Any) -> click.Option:
    return click.Option(names, show_default=True, **settings)


MODEL = [
    option("--model", help="A Hub id or a folder. The run folder remembers it."),
    option("--revision", help="A branch, tag or commit of the model."),
    option("--remote", is_flag=True, help="Run on NDIF. This sends the prompts to the host."),
    option(
        "--host",
        help="The NDIF server, or `local` to simulate one. [default: NDIF_HOST, or nnsight's]",
    ),
    option("--device", help="cpu, cuda, cuda:1, or auto to spread over the GPUs. [default: a GPU]"),
    option(
        "--dtype",
        type=click.Choice(["float32", "bfloat16", "float16"]),
        help="[default: the run's; else float32 on a CPU, and float16 on a GPU if that suits]",
    ),
]
SHARED = [
    option("--run", type=PATH, required=True, help="The run folder."),
    *MODEL,
    option(
        "--limit",
        type=COUNT,
        help="Compute only so many questions per data set. Summaries still take all stored rows.",
    ),
    option("--seed", type=click.IntRange(0, 2**32 - 1), help="[default: the run's, or 1]"),
    option(
        "--conditions",
        type=Conditions(CONDITIONS),
        help=f"Compute only some of {','.join(CONDITIONS)}, or of your own.",
    ),
    option("--overwrite", is_flag=True, help="Compute again and replace what is there."),
    option(
        "--columns",
        help="Your input's names for fields, such as question=q,answers=gold. With "
        "response=none, no column is read as the response.",
    ),
    option(
        "--encoding",
        metavar="NAME",
        help="The encoding of your files that are not Unicode, such as cp1251 or shift_jis. "
        "[default: a guess, with a warning]",
    ),
    option("--template", type=PATH, help="A prompt with {passage} and {question}."),
    option("--chat", is_flag=True, help="Put questions in the model's chat template."),
    option(
        "--key",
        type=click.Choice(["response", "stated"]),
        help="The span of the passage that the analyses follow: the model's answer, or the answer "
        "that the passage states, whatever the model says. [default: the run's, or response]",
    ),
    option(
        "--max-new-tokens",
        type=COUNT,
        help="The longest response. [default: 16, or 256 to a served prompt]",
    ),
    option(
        "--batch-tokens",
        type=click.IntRange(min=0),
        default=0,
        help="Tokens per batch. Fewer need less memory. With 0 they are chosen from a local GPU's "
        "free memory, or else 4096.",
    ),
    option("--job-seconds", type=SECONDS, default=1200, help="How long a remote job may work."),
    option("--wait-seconds", type=SECONDS, default=7200, help="How long to wait for a remote job."),
    option(
        "--untrained",
        is_flag=True,
        help="A control: measure the same cases on the same architecture with random weights. The "
        "results go to the run's folder `untrained`.",
    ),
    option("--dry-run", is_flag=True, help="Only print the cases, passes, jobs and likely time."),
    option(
        "--shard",
        metavar="I/N",
        help="Compute share I of N, from 0. torchrun and accelerate need no such flag.",
    ),
]
REDRAW = option(
    "--redraw", is_flag=True, help="Draw every figure again, also one whose numbers are the same."
)
ANALYSIS = [
    REDRAW,
    option("--cases", type=PATH, help="Your own questions and passages, in place of step 01."),
    option(
        "--kind",
        type=click.Choice(["question", "fact", "known"]),
        help="Take questions, facts or known facts, whether or not this analysis does by default. "
        "--limit then counts only those.",
    ),
    option(
        "--key-source",
        type=click.Choice(["response", "answer", "overlap", "constrained", "stated", "given"]),
        help="Summarise only cases whose key (the answer's span in the passage) came from there.",
    ),
    option(
        "--by",
        "split",
        metavar="COLUMN",
        help="Split summaries and figures by a column of your input; by `right`, which is whether "
        "the model's answer was right; or by `follows`, which is whether it followed the fake "
        "passage or its memory.",
    ),
    option(
        "--as",
        "version",
        metavar="NAME",
        callback=check_version,
        help="Keep an edited script's results beside the original's, in files with this name.",
    ),
]

stages = click.option(
    "--stages",
    metavar="RULE",
    help="quarters, fit (to 02's flows), or three borders such as 8,15,23. [default: quarters]",
)
dataset = functools.partial(
    click.option,
    "--dataset",
    multiple=True,
    help="Questions or facts: a file, a saved `datasets` folder, ORG/NAME:CONFIG:SPLIT, or one of "
    "sample (bundled), nq, triviaqa, hotpotqa, knowns. Can be repeated.",
)
cases_from = click.option(
    "--cases-from",
    type=PATH,
    metavar="RUN",
    help="In place of --dataset: take another run's questions, passages, fakes and stated keys.",
)
corpus = click.option(
    "--corpus", help="Passages to search: as --dataset, a folder of documents, or `wikipedia`."
)
