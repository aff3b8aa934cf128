"""Measure the claims under one choice, and read back what is stored of it.

Each choice has a run of its own, so the user's run keeps its rows as they are.
"""

from __future__ import annotations

import io
import shutil
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from knowstream.errors import NotApplicable, NothingToDo, Stopped, UserError, warn
from knowstream.files.storage import write_file
from knowstream.hashing import digest
from knowstream.run import building, copies
from knowstream.run.folder import ROBUSTNESS, Run
from knowstream.run.options import Caller
from knowstream.run.record import CASES
from knowstream.shipped import as_arguments, script
from knowstream.tools.report import robustness
from knowstream.tools.report.evidence import Evidence
from knowstream.tools.report.paper_claims import CLAIMS, tracing_of
from knowstream.tools.robustness import choices
from knowstream.tools.robustness.choices import CHOICES, OF_FACTS, Choice

PASSED_ON = ("remote", "host", "device", "batch_tokens", "job_seconds", "wait_seconds", "dry_run")
LEFT_OUT = "left_out.txt"  # in a choice's folder: why the model does not allow it


class Sweep:
    def __init__(self, run: Run, shared: dict[str, Any], caller: Caller, scratch: Path) -> None:
        self.run, self.caller, self.scratch = run, caller, scratch
        self.limit, self.overwrite = shared["limit"], shared["overwrite"]
        self.is_dry, self.passed_on = shared["dry_run"], {n: shared[n] for n in PASSED_ON}
        self.is_whole = False  # whether the last choice was measured to its end

    def start(self, step: str, folder: Path, arguments: list[str]) -> None:
        """Run one script, without its tables. Of two limits, the lower one counts."""
        command = script(step).main
        arguments = [*arguments, *as_arguments(self.passed_on | {"run": folder})]
        limits = [command.make_context(step, [*arguments]).params["limit"], self.limit]
        arguments += as_arguments({"limit": min(filter(None, limits), default=None)})
        with redirect_stdout(io.StringIO()), suppress(Stopped):
            command(arguments, standalone_mode=False, obj=self.caller)

    def prepare(self, choice: Choice, folder: Path) -> Run:
        """Give the folder its cases."""
        run_at = self.caller.run_at
        if not (choice.setup or choice.recipe):
            return copies.copy_cases(self.run, run_at(folder))
        options = choices.building(choice, self.run, self.scratch)
        options["dtype"] = None if self.passed_on["remote"] else self.run.info["precision"]
        words, was_built = options.pop("words", []), bool(run_at(folder).cases)
        try:
            self.start("build-passages", folder, [*words, *as_arguments(options)])
        except UserError as error:
            if choice.recipe and building.OTHER_INPUT in error.message:
                raise self.other_facts() from None
            raise
        built = run_at(folder)
        if not built.identity.is_same(self.run.identity):
            raise UserError(
                f"{self.run.info['model']} has changed since {self.run.path} was made. Get that "
                "version back, or build the run again."
            )
        if choice.recipe:
            self.check_facts(built, was_built)
        if self.is_dry and choice.recipe and not was_built:  # only answers show which are known
            built.write_cases(self.run.cases)
        return built

    def check_facts(self, built: Run, was_built: bool) -> None:
        """Other contexts are built from the user's file, which may have changed."""
        facts = [case for case in self.run.cases if case.kind == "fact"]
        ids = building.sample(facts, self.limit, self.run.info["seed"])
        if ids <= {case.id for case in built.cases} and has_inputs_of(built, self.run):
            return
        if not (self.is_dry or was_built):
            shutil.rmtree(built.path)
        raise self.other_facts()

    def other_facts(self) -> UserError:
        return UserError(
            f"The file of facts has changed since {self.run.path} was built. Restore it, or name "
            "other --choices."
        )

    def measure(self, name: str, claims: list[str]) -> None:
        """Raises `NothingToDo`, with the reason, if the choice cannot be tried. With --overwrite,
        what is stored of it stays until the new results are whole."""
        folder = self.run.path / ROBUSTNESS / name
        if not (self.overwrite and (folder / "run.json").exists()):
            self.measure_in(folder, name, claims)
            return
        cases = self.run.ledger.source(CASES, cases=len(self.run.cases))
        staged = folder / ".state/next" / digest(cases.hash, self.limit)
        try:
            self.measure_in(staged, name, claims)
        except choices.MissingFacts as error:
            raise UserError(f"{error.message} The stored results of {name} are kept.") from None
        finally:
            if self.is_whole and not self.is_dry:
                Run(folder).replace_with(staged)

    def measure_in(self, folder: Path, name: str, claims: list[str]) -> None:
        choice = CHOICES[name]
        self.is_whole = False
        if self.limit and choices.selects_neurons(self.run) and {*claims} & {"W8", "W9"}:
            warn("--limit would select the neurons on fewer questions, so W8 and W9 are not tried.")
            claims = [claim for claim in claims if claim not in ("W8", "W9")]
        try:
            choices.borders(choice, self.run)
            if not (claims := [claim for claim in claims if choice.measures_again(claim)]):
                return
            built = self.prepare(choice, folder)
        except NotApplicable as reason:
            if not self.is_dry:
                write_file(folder / LEFT_OUT, reason.cause)
            raise NothingToDo(reason.cause) from None
        if not self.is_dry:
            claims = [claim for claim in claims if changes(choice, claim, built, self.run)]
        for step, arguments in choices.measuring(choice, self.run, claims) if claims else ():
            try:
                self.start(step, folder, arguments)
            except NothingToDo as error:
                warn(f"under {name}: {error.message}")
        self.is_whole = True
        if not claims:
            raise NothingToDo("It changes none of the cases that these claims take.")


def has_inputs_of(built: Run, run: Run) -> bool:
    """Whether a choice's questions and facts are the run's, as those are now."""
    ours = {case.key: (case.question, case.answers, case.subject) for case in run.cases}
    inputs = {case.key: (case.question, case.answers, case.subject) for case in built.cases}
    return all(ours[key] == inputs[key] for key in ours.keys() & inputs.keys())


def is_made_from(choice: Choice, built: Run, run: Run) -> bool:
    """Whether the choice's cases are still made from the run's."""
    if choice.recipe:
        return has_inputs_of(built, run)
    if not choice.setup:
        return copies.is_copy(built, run)
    passages = {case.key: case.passage or "" for case in run.cases}
    # Under a longer prompt, a passage can be cut.
    has_passages = all((case.passage or "") in passages.get(case.key, "") for case in built.cases)
    return has_passages and has_inputs_of(built, run)


def changes(choice: Choice, claim: str, built: Run, run: Run) -> bool:
    """Whether the choice makes a difference to any case that the claim takes."""
    cases = [case for case in built.cases if case.condition in CLAIMS[claim].conditions]
    cases = [c for c in cases if (c.known if claim in OF_FACTS else c.kind == "question")]
    if choice.corrupts_context:
        return any("context_subject" in case.spans for case in cases)
    before = {case.key: (case.prompt, case.external_answer) for case in run.cases}
    is_new = (before.get(c.key) not in (None, (c.prompt, c.external_answer)) for c in cases)
    return bool(choice.shift) or not cases or any(is_new)


def stored(run: Run, name: str, claims: list[str]) -> robustness.Alternative:
    """What this and earlier commands have measured under a choice, for the claims it applies to."""
    choice, folder = CHOICES[name], run.path / ROBUSTNESS / name
    alternative = robustness.Alternative(name, choice.kind, {})
    with suppress(NotApplicable):
        borders, built = choices.borders(choice, run), Run(folder)
        if not built.cases and (folder / LEFT_OUT).exists():
            return alternative
        for claim in claims:
            if not choice.measures_again(claim):
                alternative.evidence[claim] = Evidence(run, borders)
            elif not built.cases or not is_made_from(choice, built, run):
                alternative.evidence[claim] = None
            elif changes(choice, claim, built, run):
                tracing = tracing_of(run) if claim == "G1" else {}
                tracing["corrupt_context"] = choice.corrupts_context
                alternative.evidence[claim] = Evidence(built, borders, tracing)
    return alternative
