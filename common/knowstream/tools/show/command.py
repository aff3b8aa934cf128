"""`ks.show` and `knowstream show`: their options, and the model that they run on."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from knowstream import flags, start
from knowstream.cases.case import Case
from knowstream.cases.inputs import FROM_PYTHON
from knowstream.cases.rows import Columns
from knowstream.cases.user_file import read_cases
from knowstream.errors import UserError, warn
from knowstream.files.decoding import declaring
from knowstream.model.tokens import Skip
from knowstream.run.engine import Engine
from knowstream.run.folder import Run
from knowstream.run.options import Caller, Options
from knowstream.shipped import as_arguments, script
from knowstream.tools.notebook import as_file
from knowstream.tools.show import choosing, edges, lens, sources, states
from knowstream.tools.show.picture import Picture, check_format
from knowstream.tools.show.prompt import Prompt

ANALYSES: dict[str, Callable[..., Picture]] = {
    "lens": lens.lens,
    "tracing": states.tracing,
    "patching": states.patching,
    "attention": edges.attention,
    "saliency": edges.saliency,
    "knockout": edges.knockout,
    "sources": sources.sources,
}
SCRIPT_NAMES = {"logit_lens": "lens", "causal_tracing": "tracing", "attention_flow": "attention"}
TYPES: dict[str, click.ParamType] = {
    "components": flags.Names(states.COMPONENTS),
    "samples": flags.COUNT,
    "noise_std": flags.Number(min=0),
    "head": click.IntRange(min=0),
    "sentence": click.IntRange(min=0),
}
OF_RUNS = ("run", "limit", "conditions", "overwrite", "dry_run", "shard", "untrained")
SHARED = [option for option in flags.SHARED if option.name not in OF_RUNS]
OF_CASES = ("template", "max_new_tokens", "key", "chat")  # a stored case has these already


def show(analysis: str, model: Any, prompt: Any, **options: Any) -> Picture:
    """Draw one analysis of one prompt: lens, tracing, patching, attention, saliency, knockout or
    sources. docs/show.md lists each one's options.

    `model` is a name, or an nnsight model, which is left as it was found. `prompt` is a string, a
    case as --cases takes it, or the Path of a file of cases or of a run folder.
    """
    name = str(analysis).replace("-", "_")
    if not (draw := ANALYSES.get(SCRIPT_NAMES.get(name, name))):
        raise UserError(f"There is no picture {analysis!r}. Choose one of {', '.join(ANALYSES)}.")
    options = {option: value for option, value in options.items() if value is not None}
    question, condition = options.pop("id", None), options.pop("condition", None)
    is_spaced = options.pop("space", True)
    shared = {o.name: options.pop(o.name) for o in SHARED if o.name in options}
    asked = checked(draw, options)
    with TemporaryDirectory() as folder, ExitStack() as stack:
        settings = parsed(shared, Path(folder))
        stack.enter_context(declaring(settings.encoding))

        def cases_in(given: Any) -> list[Case]:
            if isinstance(given, str):
                return []
            rows = choosing.unread_cases(given, lambda rows: read(rows, settings))
            return choosing.one_question(rows, question)

        def opened(given: Any, cases: list[Case], condition: str | None) -> Prompt:
            if isinstance(given, str):
                return Prompt(engine, choosing.text_case(engine, given), [], script)
            cases = choosing.answered(engine, cases)
            return Prompt(engine, choosing.one_case(cases, condition), cases, script)

        cases = cases_in(prompt)  # a mistake in the input fails before the model is loaded
        if cases:
            choosing.one_case(cases, condition)
            if cases[0].prompt and (unused := shared.keys() & {*OF_CASES}):
                raise UserError(f"A run's case keeps its prompt. Leave `{min(unused)}` out.")
        elif question or condition:
            raise UserError("`id` and `condition` choose among cases, and the prompt is a string.")
        if draw is states.patching and not cases and "donor" not in asked:
            raise UserError("Patching copies states from a second prompt. Give it as `donor`.")
        engine = stack.enter_context(engine_for(model, settings, choosing.stored_run(prompt)))
        shown = opened(prompt, cases, condition)
        if not is_spaced:
            lead = shown.case.lead.rstrip()  # a case's `gap` comes before its lead, if it has one
            shown.case = replace(shown.case, lead=lead, gap=shown.case.gap if lead else "")
        if draw is states.patching:
            donor = asked.get("donor", "gold" if shown.case.condition == "fake" else "fake")
            if cases and isinstance(donor, str):
                asked["donor"] = replace(shown, case=choosing.one_case(shown.twins, donor))
            else:
                asked["donor"] = opened(donor, cases_in(donor), None)
        try:
            return draw(shown, **asked)
        except Skip as reason:
            raise UserError(f"This prompt cannot be shown: {reason}.") from None


def checked(draw: Callable, options: dict[str, Any]) -> dict[str, Any]:
    known = [*inspect.signature(draw).parameters][1:]
    for name, value in options.items():
        if name not in known:
            raise UserError(f"{draw.__name__} has no option `{name}`. It has {', '.join(known)}.")
        if name in TYPES:
            text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
            try:
                options[name] = TYPES[name].convert(text, None, None)
            except click.BadParameter as error:
                raise UserError(f"The option `{name}`: {error.message}") from None
    return options


def parsed(shared: dict[Any, Any], folder: Path) -> Options:
    """The options that all scripts have, for a run in a temporary folder."""
    parser = start.Command("show", params=[*flags.SHARED])
    arguments = as_arguments({**shared, "run": folder})
    return Options(**parser.make_context("show", arguments).params)


def read(rows: Any, settings: Options) -> list[Case]:
    by_id = read_cases(as_file(rows, settings.run / FROM_PYTHON), Columns(settings.columns))
    return [case for cases in by_id.values() for case in cases]


@contextmanager
def engine_for(model: Any, settings: Options, run: Run | None) -> Iterator[Engine]:
    """Without a `model`, a run's cases are shown on the run's."""
    with ExitStack() as stack:
        if model is None and run:
            revision, dtype = settings.revision or run.info.get("revision"), settings.dtype
            dtype = dtype or (None if settings.remote else run.info["precision"])
            settings = replace(settings, model=run.info["model"], revision=revision, dtype=dtype)
        elif model is None or isinstance(model, str | Path):
            settings = replace(settings, model=str(model) if model else None)
        else:
            from knowstream.model.borrow import borrowed

            if settings.revision or settings.device or settings.dtype:
                raise UserError("A loaded model keeps its revision, device and dtype. Give none.")
            hosted = settings.remote and settings.host != "local"
            loaded, dtype = stack.enter_context(borrowed(model, hosted))
            caller, dtype = Caller(loaded=loaded), None if hosted else dtype
            settings = replace(settings, model=loaded.name, dtype=dtype, caller=caller)
        engine = Engine(settings, Run(settings.run))
        if run and engine.setup["model"] != run.info["model"]:
            warn(f"the prompt, response and key of this case are those of {run.info['model']}.")
        try:
            yield engine
        finally:
            engine.close()


def as_span(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    """Positions stand in brackets, as in the figures, since a number can also be a word."""
    if text and re.fullmatch(r"\[-?\d+(, ?-?\d+)*\]", text):
        return [int(number) for number in text[1:-1].split(",")]
    return text


def as_case(text: str) -> Any:
    if not text.lstrip().startswith("{"):
        return Path(text).expanduser()
    try:
        return json.loads(text)
    except ValueError as error:
        raise UserError(f"--case is not JSON ({error}). Put its texts in double quotes.") from None


@start.command(
    """Draw one analysis of one prompt, with no run folder. docs/show.md explains each picture.

    knowstream show lens "The Eiffel Tower is in" --model HuggingFaceTB/SmolLM2-135M --answer Paris
    knowstream show knockout --case runs/a --id ID --condition fake --span key --out cut.pdf""",
    SHARED,
    "show",
)
@click.argument("analysis", metavar=f"{{{'|'.join(ANALYSES)}}}")
@click.argument("prompt", required=False)
@click.option("--case", help="In place of PROMPT: a case as JSON, a --cases file, or a run folder.")
@click.option("--id", help="Which question of that file or run.")
@click.option("--condition", help="Which of its cases. [default: the first with a passage]")
@click.option(
    "--out",
    type=flags.PATH,
    multiple=True,
    help="A .png, .svg, .pdf, .html or .csv file. Can be repeated. [default: ANALYSIS.png]",
)
@click.option(
    "--answer",
    multiple=True,
    help="The text to score after the prompt. The lens takes several. [default: the case's, or "
    "the likeliest next token]",
)
@click.option(
    "--space/--no-space",
    default=True,
    help="Whether a space may come before the answer. Without, it goes on the prompt's last word.",
)
@click.option(
    "--span",
    callback=as_span,
    help="The tokens to look at: words of the prompt, a span's name, or positions such as [3,4].",
)
@click.option("--subject", callback=as_span, help="For tracing: the span that gets noise.")
@click.option("--samples", help="For tracing: draws of noise. [default: 10]")
@click.option("--noise-std", help="For tracing. [default: 3 times the subject embeddings' spread]")
@click.option("--donor", help="For patching: a second prompt, or a case's condition such as fake.")
@click.option("--donor-answer", help="For patching: the donor's answer.")
@click.option(
    "--components",
    help="For the lens, tracing and patching: residual, mlp, attention or all. [default: residual]",
)
@click.option("--layers", help="For attention, saliency and knockout: one, or some such as 20-25.")
@click.option("--head", help="For the same three: one head of each of those layers.")
@click.option("--sentence", help="For sources: one sentence of the response, counted from 0.")
def command(
    analysis: str, prompt: str | None, case: str | None, out: tuple[Path, ...], **options: Any
) -> None:
    if (prompt is None) == (case is None):
        raise UserError("Give either a prompt in quotes, or --case.")
    for file in (files := out or (Path(f"{analysis}.png"),)):
        check_format(file)
    answers = options.pop("answer")
    options["answer"] = [*answers] if len(answers) > 1 else next(iter(answers), None)
    options["chat"] = options["chat"] or None
    picture = show(analysis, options.pop("model"), as_case(case) if case else prompt, **options)
    written = dict.fromkeys(picture.save(file) for file in files)
    click.echo(f"{picture.caption}\n\nWrote {', '.join(map(str, written))}")
