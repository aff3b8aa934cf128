"""Say which of the papers' claims hold in one or more runs, on a page that opens with no network.

Needs no model. The page has a summary in words, the claims with their evidence, the papers'
figures, Table 2, a viewer of single questions and every file of the steps. Several runs stand side
by side. Beside it go claims.csv, claims_tests.csv, and table2 as .csv, .md and .tex.

    knowstream report runs/a
    knowstream report runs/a runs/b --out both.html
"""

from __future__ import annotations

import base64
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import jinja2
import pandas as pd

from knowstream.cli import flags, recorded, start
from knowstream.data.storage import as_csv, read_csv, write_file
from knowstream.errors import UserError, warn
from knowstream.report import (
    answers,
    case_viewer,
    chart_data,
    claim_figures,
    claim_table,
    opening,
    paper_figures,
    table2,
    terms,
)
from knowstream.report.evidence import SMALLEST_SET
from knowstream.results import charts
from knowstream.run.folder import REPORT, UNTRAINED, Run
from knowstream.run.neurons import FEW_QUESTIONS
from knowstream.run.options import SCRIPTS
from knowstream.run.receipt import REDRAW, Receipt, code_state, stamps_of, state_of
from knowstream.run.seal import check_run

QUESTIONS = {  # in the order of the scripts' numbers
    "build_passages": "What does the model answer, with and without a passage?",
    "attention_flow": "Where does attention carry the model's answer from the passage?",
    "saliency": "Which of those flows does the answer depend on?",
    "knockout": "What happens when a flow is cut?",
    "causal_tracing": "Where is a fact recalled, with and without context?",
    "kape": "Which neurons fire only without a passage, or only with one?",
    "deactivate": "What does the model answer without those neurons?",
    "logit_lens": "In which layers does each answer come to the fore?",
    "sources": "Did each sentence of an answer come from the documents, and from which?",
    "heads": "Which attention heads carry the answer?",
    "dial": "Does scaling neurons move the answer between the passage and memory?",
    "patching": "Which activations carry the difference between two conditions?",
    "many_passages": "Which of several passages does the answer come from?",
    "gates": "Which heads turn the model towards the passage, and which towards its memory?",
    "peers": "Which way of turning the model works best, and at what cost?",
}
OPEN_ROWS = 24  # a longer table starts folded
SHOWN_ROWS = 200  # the page cuts a longer table short
VIEWED = 200  # questions per data set
# The columns that hold documents' text, or responses, which can copy it.
QUOTING = ["source_text", "text", "unsupported_words", "response", "response_normal"]


def step_command(run: Run, name: str) -> str:
    """The command that runs a step, with its recorded options if it is out of date. A name such
    as logit_lens-NAME was written by --as NAME."""
    step = run.info.get("steps", {}).get(name, {})
    start = ["knowstream", name.replace("_", "-")]
    if name not in QUESTIONS:
        start = ["python", step.get("script", "YOUR_SCRIPT.py")]
    end = ["--run", str(run.path), *(["--as", name.partition("-")[2]] if "-" in name else [])]
    each = recorded.repeats(name, step) if step.get("stale") or step.get("behind") else [[]]
    return " && ".join(shlex.join([*start, *options, *end]) for options in each)


def step_title(name: str) -> str:
    step, _, version = name.partition("-")
    number = f"{[*QUESTIONS].index(step) + 1:02} " if step in QUESTIONS else ""
    return number + step.replace("_", " ") + (f", as {version}" if version else "")


def section(run: Run, name: str, quotes: bool = True) -> dict[str, Any]:
    """What one run holds for one step. Without `quotes`, no table has text from a passage."""
    step = run.info.get("steps", {}).get(name, {})
    figures, tables = [], []
    for file, caption in step.get("outputs", {}).items():
        path = run.path / file
        if file.endswith(".svg") and path.is_file():
            data = base64.b64encode(path.read_bytes()).decode()
            figures.append({"file": file, "caption": caption, "data": data})
        elif file.endswith(".csv") and path.is_file():
            table = read_csv(path, numbers=False)
            if not quotes and (hidden := [column for column in table if column in QUOTING]):
                table = table.drop(columns=hidden)
                caption += f" --viewed 0 leaves out {', '.join(hidden)}."
            rows = table.to_numpy().tolist()
            tables.append({"file": file, "caption": caption, "header": [*table], "rows": rows})
    command = step_command(run, name)
    if stale := step.get("stale", False):
        warn(f"{name} stopped early, so its summaries lack its newest rows. Finish it: {command}")
    if behind := step.get("behind", False):
        warn(f"{name} lacks the run's newest cases. Measure them: {command}")
    about = {"command": command, "stale": stale, "behind": behind}
    about["unfinished"] = step.get("unfinished", [])
    return {"run": run, "figures": figures, "tables": tables, **about}


def introduction(run: Run, claims: pd.DataFrame, tests: pd.DataFrame) -> dict[str, Any]:
    """What the top of the page says about one run."""
    figure, drawn, controls = run.path / "figures/robustness.svg", any(claims.choices), {}
    if (is_late := "out of date" in {*claims.robustness}) or not drawn:
        controls["To try other choices"] = claim_table.command(run, "robustness")
    if not any(claims.untrained):
        folder = shlex.quote(str(run.path))
        controls["For the untrained control, add --untrained to a step"] = (
            f"knowstream attention-flow --run {folder} --untrained"
        )
    is_shown = drawn and not is_late and figure.is_file()
    return {
        "robustness": base64.b64encode(figure.read_bytes()).decode() if is_shown else "",
        "controls": {} if run.info.get("untrained") else controls,
        "run": run,
        "name": f"{Path(run.model).name} ({run.path})",
        "uses_sample": opening.uses_sample(run),
        "sentences": opening.sentences(run),
        "tally": claim_figures.tally(claims.verdict),
        "claims": claim_figures.with_evidence(claims, tests),
    }


def page(runs: list[Run]) -> str:
    return compose(runs, VIEWED)[0]


def compose(runs: list[Run], viewed: int) -> tuple[str, dict[str, str], list[pd.DataFrame]]:
    """The page, the files that go beside it, and each run's claims."""
    names = {*SCRIPTS, *(name for run in runs for name in run.info.get("steps", {}))}
    steps = [
        {
            "name": name,
            "title": step_title(name),
            "question": QUESTIONS.get(name.partition("-")[0], ""),
            "columns": [section(run, name, viewed > 0) for run in runs],
        }
        for name in sorted(names, key=step_title)
    ]
    claims, tests = zip(*map(claim_table.judge, runs), strict=True)
    files = {"claims.csv": as_csv(pd.concat(claims)), "claims_tests.csv": as_csv(pd.concat(tests))}
    if len(table := table2.table2(runs)):
        files["table2.csv"] = as_csv(table)
        files |= {"table2.md": table2.as_markdown(table), "table2.tex": table2.as_latex(table)}
    introductions = [*map(introduction, runs, claims, tests)]
    by_claim = [*zip(*(about["claims"] for about in introductions), strict=True)]
    exhibits = {
        paper: [paper_figures.figure(exhibit, runs) for exhibit in of_paper]
        for paper, of_paper in (("wang", paper_figures.WANG), ("ghosh", paper_figures.GHOSH))
    }
    questions = [case_viewer.questions(run, viewed) for run in runs]
    for_scripts = {
        "runs": [
            {"id": str(run.path), "name": about["name"], "model": run.model}
            | {"sample": about["uses_sample"], "questions": shown}
            | {"total": len({case.id for case in run.cases})}
            for run, about, shown in zip(runs, introductions, questions, strict=True)
        ],
        "claims": {row[0]["claim"]: [claim["figures"] for claim in row] for row in by_claim},
        "exhibits": {e["name"]: e["views"] for of_paper in exhibits.values() for e in of_paper},
    }
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    text = environment.get_template("report.html.j2").render(
        runs=runs,
        introductions=introductions,
        steps=steps,
        claims=by_claim,
        any_tested=any(map(len, tests)),
        exhibits=exhibits,
        viewer_terms=case_viewer.terms(questions),
        terms_in=terms.terms_in,
        answers=[answers.answers(run, viewed) for run in runs],
        table2=table2.cells(table) if len(table) else [],
        table2_command=claim_table.remedy(runs[0], False, "kape", "deactivate"),
        downloads={name: base64.b64encode(text.encode()).decode() for name, text in files.items()},
        json=chart_data.as_json(for_scripts),
        vega=charts.vega_script(),
        few_questions=FEW_QUESTIONS,
        smallest_set=SMALLEST_SET,
        open_rows=OPEN_ROWS,
        shown_rows=SHOWN_ROWS,
    )
    return text, files, [*claims]


def inputs(runs: list[Run]) -> list[Path]:
    """The files that a report is made from."""
    patterns: tuple[str, ...] = "run.json", "cases.jsonl", "*.parquet", "*.csv", "figures/*.svg"
    patterns += (f"{UNTRAINED}/cases.jsonl", f"{UNTRAINED}/*.parquet")
    files = [file for run in runs for pattern in patterns for file in run.path.glob(pattern)]
    templates = Path(__file__).parent.glob("report.*")
    return [file for file in [*files, *templates] if not file.name.endswith(REPORT)]


def verdict_lines(claims: list[pd.DataFrame]) -> Iterator[str]:
    """A line per claim with each run's verdict, and under it whatever qualifies one."""
    for rows in zip(*(of_run.to_dict("records") for of_run in claims), strict=True):
        verdicts = ((r["verdict"] + (r["n"] and f" (n = {r['n']})")).ljust(24) for r in rows)
        yield " ".join([f"{rows[0]['claim']:<4}", *verdicts, rows[0]["words"]])
        for row in rows:
            if remarks := claim_figures.remarks(row):
                yield " " * 7 + f"{row['run']}: " * (len(rows) > 1) + remarks


def report(runs: list[Run], out: Path | None, viewed: int) -> list[Path]:
    """Write the page and the files beside it, and print the verdicts. Returns those files."""
    for run in runs:
        check_run(run)
    out = out or runs[0].path / "report.html"
    if out.is_dir():
        raise UserError(f"{out} is a folder. Give --out a file, such as {out / 'report.html'}.")
    if out.suffix in (".csv", ".json", ".jsonl", ".parquet", ".md", ".tex"):
        raise UserError(f"--out is the page. Give it a name such as {out.with_suffix('.html')}.")
    text, files, claims = compose(runs, viewed)
    write_file(out, text)
    prefix = "" if out.stem == "report" else f"{out.stem}_"
    for name, content in files.items():
        write_file(out.with_name(prefix + name), content)
    if "table2.csv" not in files and (old := out.with_name(f"{prefix}table2.csv")).exists():
        warn(f"this report has no Table 2, so {old} and its .md and .tex are another report's.")
    click.echo("\n" + "\n".join(verdict_lines(claims)))
    click.echo(f"\nBeside the report: {', '.join(prefix + name for name in files)}\nReport: {out}")
    return [out, *(out.with_name(prefix + name) for name in files)]


@start.command(__doc__, [REDRAW], "report")
@click.argument("folders", nargs=-1, required=True, type=flags.PATH, metavar="RUN...")
@click.option(
    "--out",
    type=flags.PATH,
    help="The page to write. With NAME.html, the files beside it begin with NAME_. "
    "[default: report.html in the first run folder]",
)
@click.option(
    "--viewed",
    type=click.IntRange(min=0),
    default=VIEWED,
    show_default=True,
    help="Questions per data set in the viewer, which holds their passages; and answers of 09. "
    "With 0, the page holds no passage and no response.",
)
def main(
    folders: tuple[Path, ...], out: Path | None, viewed: int = VIEWED, redraw: bool = False
) -> None:
    runs = [Run(folder) for folder in {path.resolve(): path for path in folders}.values()]
    receipt, given = Receipt(runs[0], "report"), [str(Path.cwd()), repr([folders, out, viewed])]
    settings = given, code_state(report), state_of(inputs(runs))
    if redraw or not receipt.replay("The report is up to date.", *settings):
        with receipt.listening():
            written = report(runs, out, viewed)
        receipt.write(stamps_of(written), *settings)


if __name__ == "__main__":
    main()
