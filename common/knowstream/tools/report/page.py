"""The report's page, and the tables that go beside it. templates/ has its text and its script."""

from __future__ import annotations

import base64
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from knowstream.cases.case import KEY_COLUMNS
from knowstream.errors import warn
from knowstream.files.storage import as_csv, read_csv
from knowstream.results import charts
from knowstream.results.stats import SMALLEST_SET
from knowstream.run.derived import current
from knowstream.run.folder import Run
from knowstream.run.neurons import FEW_QUESTIONS
from knowstream.shipped import SCRIPTS
from knowstream.tools import recorded
from knowstream.tools.report import (
    answers,
    case_viewer,
    claim_figures,
    claim_table,
    embedding,
    opening,
    paper_figures,
    table2,
    terms,
)
from knowstream.tools.report.step_state import StepState

TEMPLATES = Path(__file__).parent / "templates"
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
    "circuit": "Which few heads and MLPs decide between the passage and memory?",
}
# The columns that hold documents' text, or responses, which can copy it.
QUOTING = [
    "source_text",
    "text",
    "unsupported_words",
    "changes",
    "file",
    "response",
    "response_normal",
]


def as_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def step_title(name: str) -> str:
    step, _, version = name.partition("-")
    title = step.replace("_", " ")
    if step in QUESTIONS:
        title = f"{list(QUESTIONS).index(step) + 1:02} {title}"
    return f"{title}, as {version}" if version else title


def step_files(run: Run, name: str, quotes: bool) -> dict[str, Any]:
    """What one run holds for one step. Without `quotes`, no table has text from a passage."""
    step = run.info.get("steps", {}).get(name, {})
    figures = []
    tables = []
    for file, caption in step.get("outputs", {}).items():
        path = current(run, file)
        if path and file.endswith(".svg"):
            figures.append({"file": file, "caption": caption, "data": as_base64(path.read_bytes())})
        elif path and file.endswith(".csv"):
            table = read_csv(path, numbers=False)
            hidden = [column for column in table if column in QUOTING]
            if hidden and not quotes:
                table = table.drop(columns=hidden)
                caption += f" --viewed 0 leaves out {', '.join(hidden)}."
            rows = table.to_numpy().tolist()
            tables.append({"file": file, "caption": caption, "header": [*table], "rows": rows})
    state = StepState.of(run, name)
    lacks_cases = state.is_behind and not (state.has_stopped or state.is_outdated)
    command = recorded.command_line(run, name, state.needs_running, on_all_cases=lacks_cases)
    if state.has_stopped:
        warn(f"{name} stopped early. Finish it: {command}")
    elif state.is_outdated:
        warn(f"{name} has files that are out of date, and are left out. Make them again: {command}")
    elif state.is_behind:
        warn(f"{name} lacks the run's newest cases. Measure them: {command}")
    command = recorded.without_paths(command, run)
    return {"run": run, "state": state, "command": command, "figures": figures, "tables": tables}


def introduction(run: Run, claims: pd.DataFrame) -> dict[str, Any]:
    """What the page says about one run as a whole."""
    is_tried = any(claims.choices) and "out of date" not in set(claims.robustness)
    figure = current(run, "figures/robustness.svg")
    controls = {}
    if not is_tried:
        controls["To try other choices"] = claim_table.command(run, "robustness")
    if not any(claims.untrained):
        controls["For the untrained control, add --untrained to a step"] = (
            claim_table.command(run, "attention-flow") + " --untrained"
        )
    return {
        "run": run,
        "name": f"{Path(run.model).name} ({run.label})",
        "uses_sample": opening.uses_sample(run),
        "sentences": opening.sentences(run),
        "tally": claim_figures.tally(claims.verdict),
        "robustness": as_base64(figure.read_bytes()) if is_tried and figure else "",
        "controls": {} if run.info.get("untrained") else controls,
    }


def compose(runs: list[Run], viewed: int) -> tuple[str, dict[str, str], list[list[dict[str, Any]]]]:
    """The page, the files that go beside it, and for each of its claims the row in every run."""
    names = set(SCRIPTS).union(*(run.info.get("steps", {}) for run in runs))
    steps = [
        {
            "name": name,
            "title": step_title(name),
            "question": QUESTIONS.get(name.partition("-")[0], ""),
            "columns": [step_files(run, name, viewed > 0) for run in runs],
        }
        for name in sorted(names, key=step_title)
    ]

    claims, tests = zip(*map(claim_table.judge, runs), strict=True)
    files = {"claims.csv": as_csv(pd.concat(claims)), "claims_tests.csv": as_csv(pd.concat(tests))}
    table = table2.table2(runs)
    if len(table):
        files["table2.csv"] = as_csv(table)
        files["table2.md"] = table2.as_markdown(table)
        files["table2.tex"] = table2.as_latex(table)

    introductions = list(map(introduction, runs, claims))
    by_claim = claim_figures.side_by_side(claims, tests)
    wang = [paper_figures.described(exhibit, runs) for exhibit in paper_figures.WANG]
    ghosh = [paper_figures.described(exhibit, runs) for exhibit in paper_figures.GHOSH]
    explained = [len(run.table("support").drop_duplicates(KEY_COLUMNS)) for run in runs]
    # A log's report leaves out the papers, unless something of theirs was measured on it.
    is_measured = any(map(len, tests)) or any(exhibit["views"] for exhibit in wang + ghosh)
    has_papers = is_measured or not any(explained)
    has_viewer = has_papers or not all(case.served for run in runs for case in run.cases)
    if not has_papers:
        by_claim, wang, ghosh = [], [], []
        steps = [s for s in steps if any(s["name"] in r.info.get("steps", {}) for r in runs)]
    questions = [case_viewer.questions(run, viewed if has_viewer else 0) for run in runs]
    for_script = {
        "runs": [
            {
                "id": run.label,
                "name": about["name"],
                "model": run.model,
                "sample": about["uses_sample"],
                "questions": shown,
                "total": len({case.id for case in run.cases}),
            }
            for run, about, shown in zip(runs, introductions, questions, strict=True)
        ],
        "claims": {row[0]["claim"]: [claim["figures"] for claim in row] for row in by_claim},
        "tested": paper_figures.TESTED,
        "exhibits": {exhibit["name"]: exhibit["views"] for exhibit in wang + ghosh},
    }

    loader = jinja2.FileSystemLoader(TEMPLATES)
    jinja = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    text = jinja.get_template("report.html.j2").render(
        runs=runs,
        introductions=introductions,
        steps=steps,
        claims=by_claim,
        has_papers=has_papers,
        has_viewer=has_viewer,
        explained=explained,
        tested=paper_figures.TESTED,
        wang=wang,
        ghosh=ghosh,
        viewer_terms=case_viewer.terms(questions),
        terms_in=terms.terms_in,
        answers=[answers.answers(run, viewed) for run in runs],
        table2=table2.cells(table) if len(table) else [],
        table2_command=claim_table.remedy(runs[0], False, "kape", "deactivate"),
        downloads={name: as_base64(text.encode()) for name, text in files.items()},
        json=embedding.as_json(for_script),
        vega=charts.vega_script(),
        few_questions=FEW_QUESTIONS,
        smallest_set=SMALLEST_SET,
    )
    return text, files, by_claim
