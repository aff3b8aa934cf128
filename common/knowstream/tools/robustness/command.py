"""`knowstream robustness`: the claims again, under other reasonable choices."""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from knowstream import flags, start
from knowstream.errors import NothingToDo, UserError, warn
from knowstream.files.storage import write_csv, write_file
from knowstream.results import charts
from knowstream.run.derived import editions, record_snapshot
from knowstream.run.folder import ROBUSTNESS, Run
from knowstream.tools.report import robustness
from knowstream.tools.report.claim_table import examine, untrained_evidence
from knowstream.tools.report.evidence import Evidence
from knowstream.tools.report.paper_claims import CLAIMS
from knowstream.tools.robustness import choices
from knowstream.tools.robustness.choices import CHOICES
from knowstream.tools.robustness.sweep import PASSED_ON, Sweep, stored

TAKEN = (*PASSED_ON, "run", "limit", "overwrite")
TITLE = "The claims under other choices"


def plan(run: Run, claims: list[str], asked: tuple[str, ...]) -> dict[str, list[str]]:
    """Each choice that the run was not made with, and the claims that it can change."""
    each = {name: [claim for claim in claims if claim in CHOICES[name].claims] for name in asked}
    return {n: some for n, some in each.items() if some and not choices.is_as_run(CHOICES[n], run)}


def conclude(run: Run, names: list[str]) -> None:
    """From every stored choice, so that a narrower command takes no outcome back."""
    alternatives = [stored(run, name, some) for name, some in plan(run, names, (*CHOICES,)).items()]
    claims, tests = robustness.judge(names, Evidence(run), alternatives, untrained_evidence(run))
    subtitle = (
        f"{run.model}; one test of each claim, with 95% bootstrap intervals; the claimed range "
        "is shaded"
    )
    files = charts.render(charts.finished(robustness.figure(claims, tests), TITLE, subtitle))
    write_csv(run.reserve("robustness.csv"), claims)
    write_csv(run.reserve("robustness_tests.csv"), tests.drop(columns=["has_interval", "is_large"]))
    for suffix in charts.FORMATS:  # A picture of older numbers must not stay.
        run.discard(f"figures/robustness.{suffix}")
    for suffix, content in files.items():
        write_file(run.reserve(f"figures/robustness.{suffix}"), content)
    written = [
        "robustness.csv",
        "robustness_tests.csv",
        *(f"figures/robustness.{s}" for s in files),
    ]
    record_snapshot(run, [run.path / name for name in written], editions(run))
    width = claims.robustness.str.len().max()
    click.echo("\nEach claim's verdict as run, whether that is robust, and under each choice")
    for claim in claims.itertuples():
        line = f"{claim.claim:<4}{claim.verdict:<11}{claim.robustness:<{width + 2}}{claim.choices}"
        click.echo(line.rstrip())
    figure = "figures/robustness.png" if "png" in files else "figures/robustness.vl.json"
    click.echo(f"\nWrote in {run.path}: robustness.csv, robustness_tests.csv, {figure}")


@start.command(
    """Repeat the run's claims under other choices, and say which verdicts depend on one.

The choices are of prompt, key, stage borders, kind of context, and corruption in the context.
docs/report.md states each. Only claims that the run has measured in full are repeated. The same
command goes on where it stopped, and --dry-run says what it would cost. The outcome takes in all
that earlier commands have measured.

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
        raise UserError(f"{run.path} holds no run of a trained model. `knowstream all` makes one.")
    if shared["overwrite"] and len(claims) < len(CLAIMS):
        raise UserError("--overwrite replaces a choice's rows for all claims. Leave --claims out.")
    evidence = Evidence(run)
    findings = {name: examine(evidence, name) for name in CLAIMS}
    edited = [name for name in claims if findings[name].edited]
    measured = [name for name, found in findings.items() if found.is_whole and not found.edited]
    if edited:
        message = (
            f"{', '.join(edited)}: an edited script has measured these, and robustness repeats "
            "only the released scripts. Run those on this folder first; they keep any rows "
            "that they would measure alike. Give your copy --as NAME."
        )
        if not set(claims) & set(measured):
            raise UserError(message)
        warn(message)
    if not (names := [name for name in claims if name in measured]):
        raise UserError(
            f"{run.path} has measured none of these claims in full. `knowstream report {run.path}` "
            "gives the command for each."
        )
    if lacking := [name for name in claims if name not in names + edited]:
        click.echo(f"Not measured in full in this run, so not repeated: {', '.join(lacking)}.")
    work = plan(run, names, asked)
    if not shared["dry_run"]:
        run.open_for_writing()
        run.reserve(ROBUSTNESS)
    with start.calling(shared["dry_run"]) as caller, TemporaryDirectory() as scratch:
        caller.in_all, caller.draws = True, False
        sweep = Sweep(run, shared, caller, Path(scratch))
        for name, changed in work.items():
            click.secho(f"== {name}: {', '.join(changed)}", bold=True)
            priced = len(caller.estimates)
            try:
                sweep.measure(name, changed)
            except NothingToDo as reason:
                click.echo(f"Left out. {reason.message}")
            for estimate in caller.estimates[priced:]:
                estimate["work"] = f"{name}: {estimate['work']}"
    if not shared["dry_run"]:
        conclude(run, measured)
