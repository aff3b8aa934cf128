"""`knowstream robustness`: the claims again, under other reasonable choices."""

from __future__ import annotations

import io
import shutil
from contextlib import redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from knowstream.cli import choices, flags, start
from knowstream.cli.choices import CHOICES, Choice
from knowstream.cli.scripts import as_arguments, script
from knowstream.data.storage import write_csv, write_file
from knowstream.errors import NotApplicable, NothingToDo, Stopped, UserError, warn
from knowstream.report import robustness
from knowstream.report.claim_table import examine
from knowstream.report.evidence import Evidence
from knowstream.report.paper_claims import CLAIMS
from knowstream.results import charts
from knowstream.run import copies, dry_run
from knowstream.run.folder import ROBUSTNESS, Run
from knowstream.run.options import Caller
from knowstream.run.seal import check_cases

PASSED_ON = ("remote", "host", "device", "batch_tokens", "job_seconds", "wait_seconds", "dry_run")
TAKEN = (*PASSED_ON, "run", "limit", "overwrite")
TITLE = "The claims under other choices"


class Sweep:
    """Measures each choice in a run of its own, so the user's run keeps its rows as they are."""

    def __init__(self, run: Run, shared: dict[str, Any], caller: Caller, scratch: Path) -> None:
        self.run, self.caller, self.scratch = run, caller, scratch
        self.limit, self.overwrite = shared["limit"], shared["overwrite"]
        self.is_dry, self.passed_on = shared["dry_run"], {n: shared[n] for n in PASSED_ON}

    def start(self, step: str, folder: Path, arguments: list[str]) -> None:
        """Run one script, without its tables. Of two limits, the lower one counts."""
        command = script(step).main
        arguments = [*arguments, *as_arguments(self.passed_on | {"run": folder})]
        limits = [command.make_context(step, [*arguments]).params["limit"], self.limit]
        arguments += as_arguments({"limit": min(filter(None, limits), default=None)})
        with redirect_stdout(io.StringIO()), suppress(Stopped):
            command(arguments, standalone_mode=False, obj=self.caller)

    def prepare(self, choice: Choice, claims: list[str], folder: Path) -> None:
        """Give the folder its cases. A dry run does so in a scratch copy."""
        place = dry_run.copy_of(folder, self.caller.scratch) if self.caller.scratch else folder
        if not (choice.setup or choice.recipe):
            copies.copy_cases(self.run, place, overwrite=False)
            return
        options = choices.building(choice, self.run, claims, self.scratch)
        options["dtype"] = None if self.passed_on["remote"] else self.run.info["precision"]
        words, was_built = options.pop("words", []), bool(Run(place).cases)
        self.start("build-passages", folder, [*words, *as_arguments(options)])
        if Run(place).info["commit"] != self.run.info["commit"]:
            raise UserError(
                f"{self.run.info['model']} has changed since {self.run.path} was made. Get that "
                "version back, or build the run again."
            )
        if self.is_dry and choice.recipe and not was_built:  # only answers show which are known
            shutil.rmtree(place)
            copies.copy_cases(self.run, place, overwrite=False)
        elif not self.is_dry and not differs(Run(place), self.run):
            raise NotApplicable("it changes no prompt and no key of this run.")

    def measure(self, name: str, claims: list[str]) -> robustness.Alternative:
        choice, folder = CHOICES[name], self.run.path / ROBUSTNESS / name
        borders = choices.borders(choice, self.run)
        again = [claim for claim in claims if choice.measures_again(claim)]
        if self.caller.scratch:
            shutil.rmtree(self.caller.scratch / "run", ignore_errors=True)
            self.caller.folder = folder = self.scratch / name if self.overwrite else folder
        elif self.overwrite and folder.exists():
            shutil.rmtree(folder)
        if again:
            self.prepare(choice, again, folder)
        for step, arguments in choices.measuring(choice, self.run, again) if again else ():
            try:
                self.start(step, folder, arguments)
            except NothingToDo as error:
                warn(f"under {name}: {error.message}")
        runs = {claim: Run(folder) if claim in again else self.run for claim in claims}
        evidence = {} if self.is_dry else runs
        return robustness.Alternative(
            name,
            choice.kind,
            {c: Evidence(run, borders, choice.corrupts_context) for c, run in evidence.items()},
        )


def differs(ours: Run, theirs: Run) -> bool:
    before = {case.key: (case.prompt, case.external_answer) for case in theirs.cases}
    return any(before.get(c.key) != (c.prompt, c.external_answer) for c in ours.cases)


def conclude(run: Run, names: list[str], alternatives: list[robustness.Alternative]) -> None:
    control = copies.untrained_of(run)
    claims, tests = robustness.judge(
        names, Evidence(run), alternatives, Evidence(control) if control else None
    )
    subtitle = (
        f"{run.model}; one test of each claim, with 95% bootstrap intervals; the dashed line is "
        "the claim's bound"
    )
    files = charts.render(charts.finished(robustness.figure(claims, tests), TITLE, subtitle))
    write_csv(run.reserve("robustness.csv"), claims)
    write_csv(run.reserve("robustness_tests.csv"), tests.drop(columns=["has_interval", "is_large"]))
    for suffix, content in files.items():
        write_file(run.reserve(f"figures/robustness.{suffix}"), content)
    width = claims.robustness.str.len().max()
    click.echo("\nEach claim's verdict as run, whether that is robust, and under each choice")
    for claim in claims.itertuples():
        line = f"{claim.claim:<4}{claim.verdict:<11}{claim.robustness:<{width + 2}}{claim.choices}"
        click.echo(line.rstrip())
    click.echo(
        f"\nWrote in {run.path}: robustness.csv, robustness_tests.csv, figures/robustness.png"
    )


@start.command(
    """Repeat the run's claims under other choices, and say which verdicts depend on one.

The choices are of prompt, key, stage borders, kind of context, and corruption in the context.
docs/robustness.md states each. Only claims that the run has measured are repeated. The same command
goes on where it stopped, and --dry-run says what it would cost.

    knowstream robustness --run runs/a --dry-run
    knowstream robustness --run runs/a --claims G1,G4 --limit 200""",
    [option for option in flags.SHARED if option.name in TAKEN],
    "robustness",
)
@click.option("--claims", type=flags.Names((*CLAIMS,)), default="all", help="The claims to repeat.")
@click.option(
    "--choices", "asked", type=flags.Names((*CHOICES,)), default="all", help="The choices to try."
)
def command(claims: tuple[str, ...], asked: tuple[str, ...], **shared: Any) -> None:
    if not (run := Run(shared["run"])).cases or run.info.get("untrained"):
        raise UserError(
            f"{run.path} holds no run of a trained model. Make one with `knowstream all`."
        )
    check_cases(run)
    evidence = Evidence(run)
    if not (names := [name for name in claims if examine(evidence, name).results]):
        raise UserError(
            f"{run.path} has measured none of these claims. `knowstream report {run.path}` gives "
            "the command for each."
        )
    if lacking := [name for name in claims if name not in names]:
        click.echo(f"Not measured in this run, so not repeated: {', '.join(lacking)}.")
    plan = {name: [claim for claim in names if claim in CHOICES[name].claims] for name in asked}
    plan = {n: some for n, some in plan.items() if some and not choices.is_as_run(CHOICES[n], run)}
    if not shared["dry_run"]:
        run.reserve(ROBUSTNESS)
    alternatives = []
    with start.calling(shared["dry_run"]) as caller, TemporaryDirectory() as scratch:
        caller.in_all, caller.draws = True, False
        sweep = Sweep(run, shared, caller, Path(scratch))
        for name, changed in plan.items():
            click.secho(f"== {name}: {', '.join(changed)}", bold=True)
            priced = len(caller.estimates)
            try:
                alternatives.append(sweep.measure(name, changed))
            except NotApplicable as reason:
                click.echo(f"Left out: {reason.cause}")
            for estimate in caller.estimates[priced:]:
                estimate["work"] = f"{name}: {estimate['work']}"
    if not shared["dry_run"]:
        conclude(run, names, alternatives)
