"""Running commands as a user does, and reading what they leave."""

import json
import re
import subprocess
import sys
import sysconfig
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from itertools import cycle
from pathlib import Path
from threading import Thread
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import tiny
from knowstream.model.measure import measure as measure_batch
from knowstream.results.outputs import Outputs
from knowstream.run.folder import Run
from knowstream.tools.command import main
from reference import Plain

ROOT = Path(__file__).parents[2]
# What may stand before an error: warnings, where the model runs, and progress.
CHATTER = re.compile(r"^Warning: |^The model runs on |^Downloading |^Job \w+: |\[\d\d:\d\d")
TABLES = (
    "attention_flow",
    "attention_contribution",
    "saliency",
    "knockout",
    "causal_tracing",
    "kape",
    "deactivate",
    "logit_lens",
)
ELSEWHERE = ["ran_on", "author", "read_by"]  # columns that name a machine, or a model's folder
OWN_CASES = [
    {
        "id": "nile",
        "question": "Which river flows through Cairo?",
        "passage": "Cairo lies on the Nile. The Nile then fans out into a delta.",
        "answers": ["Nile"],
        "key": "Nile",
        "subject": "Cairo",
    },
    {
        "id": "tower",
        "prompt": "The Eiffel Tower stands in the city of",
        "passage": "Rome is old. The Eiffel Tower was built in Paris. Oslo is cold.",
        "answers": ["Paris"],
        "subject": "The Eiffel Tower",
    },
    {
        "id": "mona",
        "question": "Who painted the Mona Lisa, the portrait in the Louvre?",
        "passage": "The Mona Lisa is a portrait by Leonardo da Vinci, and hangs in a museum.",
        "answers": ["Leonardo da Vinci"],
        "key": "Leonardo da Vinci",
    },
]


def quick_only(quick, parameters, slow=None):
    """These parameters of a test, of which all but the `quick` ones are marked as slow. If `slow`
    names only some, the rest are left to `make test-sweeps`."""
    slow = parameters if slow is None else slow
    assert all(value in parameters for value in [*quick, *slow])
    marks = [
        () if p in quick else pytest.mark.slow if p in slow else pytest.mark.sweep
        for p in parameters
    ]
    return [pytest.param(p, marks=mark) for p, mark in zip(parameters, marks, strict=True)]


def invoke(*arguments):
    return CliRunner().invoke(main, [str(a) for a in arguments], catch_exceptions=False)


def succeed(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, result.output
    return result.output


def refused(*arguments):
    """The one line with which a command fails."""
    result = invoke(*arguments)
    errors = [line for line in result.stderr.splitlines() if line and not CHATTER.search(line)]
    assert result.exit_code != 0
    assert len(errors) == 1 and errors[0].startswith("Error: "), result.output
    return errors[0]


def measure(model, variants, trace, **how):
    """Give variants of hand-made `Tokens` their results, as `step.measure` does."""
    cases = [*dict.fromkeys(variant.case for variant in variants)]
    for case in cases:
        case.variants = [variant for variant in variants if variant.case is case]
    for case, row in zip(cases, measure_batch(model, cases, [], trace=trace, **how), strict=True):
        for variant, results in zip(case.variants, row["results"], strict=True):
            variant.result, variant.results, variant.donor_result = results
    return variants


@contextmanager
def without_figures():
    """Drawing takes longer than measuring a tiny model. test_outputs.py looks at the figures."""
    with mock.patch.object(Outputs, "figures"), mock.patch.object(Outputs, "figure"):
        yield


@contextmanager
def serving(handler):
    """The address of an HTTP server on loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def environment(folder, package=None):
    """The Python of a new environment with this package. It sees the dependencies that are
    installed here, but not the checkout."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    python = folder / "bin/python"
    # A folder that is named in a .pth file has its own .pth files ignored.
    packages = sysconfig.get_path("purelib", vars={"base": folder})
    Path(packages, "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    if package:
        offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
        subprocess.run([python, "-m", "pip", "install", "-q", *offline, package], check=True)
        where = [python, "-c", "import knowstream; print(knowstream.__file__)"]
        assert subprocess.check_output(where, cwd=folder, text=True).startswith(packages)
    return python


def conflicting_facts(model, folder, count=24):
    """A --cases file of facts that a random model "knows": each attribute is its own first word."""
    prompts = sorted({fact.prompt for fact in tiny.sample_facts()})[:count]
    plain, rows = Plain(model), []
    for index, prompt in enumerate(prompts):
        said = re.match(r"[A-Za-z]+\b", plain.respond({"prompt": prompt, "chat": False}, 3))
        known = {"id": index, "prompt": prompt, "answers": [said[0] if said else "Unknown"]}
        rows.append({**known, "passage": f"It is {known['answers'][0]}."})
        rows.append({**known, "passage": "It is Oslo.", "condition": "fake", "planted": "Oslo"})
    return write_rows(folder / "facts.jsonl", rows)


def conflict_run(folder, model, count=12, *options):
    """A run of facts in one wording, which the model is said to know. A random model follows
    neither source, so the responses are set too. "Oslin" begins with the same token as "Oslo"."""
    subjects = sorted({fact.subject for fact in tiny.sample_facts()})[:count]
    rows = []
    for subject, answer in zip(subjects, cycle(["Oslin", "Lima", "Accra", "Quito", "Bern"])):
        fact = {"id": subject, "prompt": f"Think of {subject} in", "subject": subject}
        for condition, city in (("gold", answer), ("fake", "Oslo")):
            stated = {"condition": condition, "planted": city, "answers": [answer]}
            rows.append(fact | stated | {"passage": f"We saw {subject} in {city}."})
    folder.mkdir(exist_ok=True)
    start = "--cases", write_rows(folder / "facts.jsonl", rows), "--model", model, "--run", folder
    # This builds the cases, and stops before it measures.
    refused("patching", *start, *options, "--max-new-tokens", 1, "--donor", "none")
    cases = [*cases_of(folder).values()]
    for case in cases:
        copies = case["condition"] == "fake" and subjects.index(case["subject"]) % 2
        answer = case["answers"][0]
        case.update(known=True, internal_answer=answer, response="Oslo" if copies else answer)
    write_rows(folder / "cases.jsonl", cases)
    return folder


def known_facts(model, folder):
    """The sample's facts, each with the attribute that the random model gives."""
    plain, rows = Plain(model), []
    for fact in tiny.sample_facts():
        if said := re.match(
            r"[A-Za-z]+\b", plain.respond({"prompt": fact.prompt, "chat": False}, 2)
        ):
            names = ("subject", "prompt", "template", "relation")
            rows.append({name: getattr(fact, name) for name in names} | {"attribute": said[0]})
    return write_rows(folder / "facts.jsonl", rows)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def cases_of(run):
    rows = map(json.loads, (run / "cases.jsonl").read_text(encoding="utf-8").splitlines())
    return {(row["id"], row["condition"], *filter(None, [row["variant"]])): row for row in rows}


def info_of(run):
    return json.loads((run / "run.json").read_text(encoding="utf-8"))


def table(run, name):
    return pd.read_parquet(run / f"{name}.parquet")


def per_case(run, name):
    """Each case with its rows of a table."""
    cases, groups = cases_of(run), table(run, name).groupby(["id", "condition", "variant"])
    assert len(groups)
    return [(cases[tuple(filter(None, key))], rows) for key, rows in groups]


def contents(folder):
    """Every file of a run folder but the locks."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def without_lists(rows):
    """A gradient gets a row for each of its numbers, and any other list becomes its text."""
    if "gradient" in rows:
        rows = rows.explode("gradient").astype({"gradient": float})
        rows["place"] = rows.groupby(level=0).cumcount()
    return rows.map(lambda value: str(value) if isinstance(value, np.ndarray) else value)


def assert_same_results(ours, theirs, names=TABLES):
    # Older releases kept no further columns.
    a, b = ({k: c | {"columns": 0} for k, c in cases_of(r).items()} for r in (ours, theirs))
    assert a == b
    for name in names:
        a, b = (Run(r).table(name).drop(columns=ELSEWHERE, errors="ignore") for r in (ours, theirs))
        assert len(a), name
        a = a if "token_text" in b else a.drop(columns="token_text", errors="ignore")  # nor this
        a, b = without_lists(a), without_lists(b)
        measured = [c for c in a if a[c].dtype.kind == "f" or c == "rank"]
        labels = [column for column in a if column not in measured]
        a, b = (rows.sort_values(labels, ignore_index=True) for rows in (a, b))
        pd.testing.assert_frame_equal(a[labels], b[labels], obj=name)
        for column in measured:
            # A probability can be far below any absolute tolerance; two logits can all but tie.
            slack = 0 if name == "causal_tracing" else 1 if column == "rank" else 1e-4
            pd.testing.assert_series_equal(a[column], b[column], rtol=1e-4, atol=slack, obj=name)
