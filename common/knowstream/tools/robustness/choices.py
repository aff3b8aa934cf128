"""The choices that `knowstream robustness` varies, and the commands that repeat a claim under one.

docs/report.md states them for the reader.
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from knowstream.build.recipe import Recipe
from knowstream.cases import prompts
from knowstream.cases.inputs import Input
from knowstream.errors import NotApplicable, NothingToDo
from knowstream.results import stages
from knowstream.run.folder import Run
from knowstream.shipped import as_arguments
from knowstream.tools import recorded
from knowstream.tools.report.columns import USUAL
from knowstream.tools.report.paper_claims import CLAIMS, tracing_of

NO_EXAMPLES = """\
Answer the question in a few words.

Passage: {passage}
Question: {question}
Answer:"""
OF_QUESTIONS = tuple(name for name in CLAIMS if name.startswith("W"))
OF_FACTS = tuple(name for name in CLAIMS if name.startswith("G"))
BY_KEY = tuple(name for name in OF_QUESTIONS if name not in ("W8", "W9"))
BY_STAGE = ("W1", "W2", "W3", "W4", "W6", "W7", "W10", "W11", "W12")
SHIFT = 1 / 16  # of the depth, by which the stages' borders move


class MissingFacts(NothingToDo):
    """The file of facts is not where step 01 found it."""


@dataclass(frozen=True)
class Choice:
    kind: str
    claims: tuple[str, ...]  # those that it can change
    setup: dict[str, Any] = field(default_factory=dict)  # questions are answered again with this
    recipe: dict[str, Any] = field(default_factory=dict)  # facts get their contexts again with this
    shift: int = 0  # -1 or 1: the direction in which the stages' borders move
    corrupts_context: bool = False

    def measures_again(self, claim: str) -> bool:
        """Other borders only group the layers anew, unless whole stages were cut."""
        return not self.shift or CLAIMS[claim].commands == ("knockout",)


CHOICES = {
    "examples": Choice("prompt", OF_QUESTIONS, {"template": prompts.DEFAULT_TEMPLATE}),
    "no-examples": Choice("prompt", OF_QUESTIONS, {"template": NO_EXAMPLES}),
    "chat": Choice("prompt", OF_QUESTIONS, {"chat": True}),
    "no-chat": Choice("prompt", OF_QUESTIONS, {"chat": False}),
    "response-key": Choice("key", BY_KEY, {"key": "response"}),
    "stated-key": Choice("key", BY_KEY, {"key": "stated"}),
    "earlier-stages": Choice("stages", BY_STAGE, shift=-1),
    "later-stages": Choice("stages", BY_STAGE, shift=1),
    "on-subject": Choice("context", OF_FACTS, recipe={"contexts": "on-subject"}),
    "other-subjects": Choice("context", OF_FACTS, recipe={"contexts": "other-subjects"}),
    "one-sentence": Choice("context", OF_FACTS, recipe={"contexts": "on-subject", "segments": 1}),
    "corrupt-context": Choice("corruption", ("G1",), corrupts_context=True),
}


def setup_of(run: Run) -> dict[str, Any]:
    info = {"key": "response", "revision": None, **run.info}
    names = "model", "revision", "template", "chat", "key", "max_new_tokens", "seed"
    return {name: info[name] for name in names}


def recorded_commands(run: Run, step: str) -> list[dict[str, Any]]:
    return list(run.info.get("steps", {}).get(step.replace("-", "_"), {}).get("commands", []))


def recorded_options(run: Run, step: str) -> list[dict[str, Any]]:
    return [command.get("options", {}) for command in recorded_commands(run, step)]


def with_full_paths(run: Run, command: dict[str, Any]) -> dict[str, Any]:
    """A command's options, with its files as they are found from any directory."""

    def full(name: str) -> str:
        path = (
            (run.path / command["directory"] / name).resolve() if "directory" in command else None
        )
        return str(path) if path and path.exists() else name

    options = dict(command.get("options", {}))
    options["dataset"] = [full(name) for name in options.get("dataset", [])]
    for name in options.keys() & {"corpus", "index", "cases_from"}:
        options[name] = full(options[name])
    return options


def recorded_limit(run: Run, step: str) -> int | None:
    """The largest --limit that a step has run with; None if it has run without one."""
    limits = [options.get("limit", 0) for options in recorded_options(run, step)]
    return max(limits) if limits and all(limits) else None


def recipe_of(run: Run) -> dict[str, Any]:
    """The options with which step 01 has built the run's facts; empty if it has not."""
    names = {case.dataset for case in run.cases if case.kind == "fact"}
    built: dict[str, Any] = {}
    for command in recorded_commands(run, "build-passages"):
        options = with_full_paths(run, command)
        if "cases_from" in options and Path(options["cases_from"]).resolve() != run.path.resolve():
            built = recipe_of(Run(options["cases_from"]))
        named = {d: "sample-facts" if d == "sample" else Input(d).name for d in options["dataset"]}
        if datasets := [dataset for dataset, name in named.items() if name in names]:
            kept = {"columns", "encoding", "corpus", "index", *(f.name for f in fields(Recipe))}
            built = {n: tuple(v) if isinstance(v, list) else v for n, v in options.items()}
            built = {name: built[name] for name in sorted(kept & built.keys())}
            built["dataset"] = datasets
    if built and (limit := recorded_limit(run, "build-passages")):
        built["limit"] = min(limit, built.get("limit", limit))
    return built


def is_as_run(choice: Choice, run: Run) -> bool:
    """Whether the run was made with this very choice."""
    if choice.recipe:
        recipe = recipe_of(run) | {"contexts": run.info.get("contexts", {}).get("kind")}
        return choice.recipe.items() <= recipe.items()
    return bool(choice.setup) and choice.setup.items() <= setup_of(run).items()


def borders(choice: Choice, run: Run) -> list[int]:
    layers = run.info["layers"]
    shift = choice.shift * max(round(SHIFT * layers), 1)
    cuts = [cut + shift for cut in stages.quarters(layers)]
    if choice.shift and not 0 < cuts[0] < cuts[1] < cuts[2] < layers:
        raise NotApplicable(f"{layers} layers leave the stages no room to move.")
    return cuts


def building(choice: Choice, run: Run, scratch: Path) -> dict[str, Any]:
    """The options of step 01 for a choice that needs new cases."""
    options = setup_of(run) | choice.setup
    (scratch / "template.txt").write_text(options["template"], encoding="utf-8")
    options["template"] = scratch / "template.txt"
    held = {case.condition for case in run.cases}
    wanted = held & {condition for claim in choice.claims for condition in CLAIMS[claim].conditions}
    options["conditions"] = tuple(sorted(wanted))
    if choice.setup:
        return options | {"cases_from": run.path}
    if not (recipe := recipe_of(run)):
        raise NothingToDo("Other contexts need a --dataset of facts, and this run names none.")
    recipe |= {"writer": None, "passages": None, "gold_position": None, **choice.recipe}
    if recipe["segments"] == 1:
        recipe["attribute_segment"] = None
    if prefixes := recipe.pop("prefixes", None):  # the one option that takes two words
        options["words"] = ["--prefixes", *prefixes]
    if lacking := [name for name in recipe["dataset"] if not is_there(name)]:
        raise MissingFacts(f"Other contexts need {lacking[0]}, as step 01 had it. Put it back.")
    return options | recipe


def is_there(dataset: str) -> bool:
    return dataset == "sample" or Input(dataset).is_dataset or Input(dataset).path.exists()


def measuring(choice: Choice, run: Run, claims: list[str]) -> list[tuple[str, list[str]]]:
    """Each step that the claims need, with options that measure no more than they do."""
    commands: list[tuple[str, list[str]]] = []
    is_of_facts = claims[0] in OF_FACTS
    needs = {claim: CLAIMS[claim].steps for claim in claims}
    for step in dict.fromkeys(step for steps in needs.values() for step in steps):
        conditions = {c for name in claims if step in needs[name] for c in CLAIMS[name].conditions}
        options: dict[str, Any] = {"kind": "known" if is_of_facts else "question"}
        options["conditions"] = tuple(sorted(conditions))
        if step == "knockout" and is_of_facts:
            options["edge"] = "subject>last"
        elif step == "knockout":
            options |= {"edge": "key>query", "stages": tuple(borders(choice, run))}
        elif step == "causal-tracing":
            options |= tracing(choice, run)
        if step == "kape" and not selects_neurons(run):
            continue
        if step in ("kape", "deactivate"):  # neurons are selected and tested as in the run
            narrowed = as_arguments(options) if step == "deactivate" else []
            entry = run.info.get("steps", {}).get(step)
            each = recorded.repeats(step, entry) if entry and entry.get("commands") else []
            commands += [(step, [*given, *narrowed]) for given in each]
            continue
        options["limit"] = recorded_limit(run, step)
        commands.append((step, as_arguments(options)))
    return commands


def selects_neurons(run: Run) -> bool:
    """Whether W8 and W9 rest on the run's own selection, and not on a file that 07 was given."""
    return any("neurons" not in given for given in recorded_options(run, "deactivate"))


def tracing(choice: Choice, run: Run) -> dict[str, Any]:
    """The options of the run's experiment on which G1 rests."""
    options = tracing_of(run) | {"roles": "last_subject", "components": "residual"}
    noise = options.pop("noise")
    options["noise_std"] = None if noise == USUAL["noise"] else noise
    return options | {"corrupt_context": choice.corrupts_context}
