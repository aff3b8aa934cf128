"""Running a test's own `variants` and `trace` as a command."""

import json

import pandas as pd
from click.testing import CliRunner

import knowstream as ks
from helpers import ROOT, per_case
from knowstream.files.storage import read_about

GROUPED = ROOT / "examples/tiny-model"
SIMULATED = ("--remote", "--host", "local")
SLOW = "is measured the slow way"


def rows(case, experiment, measured):
    return [
        {"number": number, "results": json.dumps([variant.result, *variant.results])}
        for number, variant in enumerate(measured)
    ]


def command(variants, trace, scales=(0.0,), conditions=("gold",), **how):
    """A script with an experiment for each scale. Call it with its options."""

    def main(step):
        cases = step.cases(conditions, conditions)
        experiments = [ks.Experiment("mine", cases, scale=scale) for scale in scales]
        step.measure(experiments, variants, trace, rows, **how)
        step.finish()

    return as_command(main)


def as_command(main):
    script = ks.script("mine", "")(main)
    return lambda *options: CliRunner().invoke(script, [*map(str, options)], catch_exceptions=False)


def results_of(run):
    """For each variant: its case, its row, and its results with no layer changed and by window."""
    return [
        (case, row, json.loads(row.results))
        for case, table in per_case(run, "mine")
        for row in table.itertuples()
    ]


def record_of(run, table="mine"):
    sources = read_about(run / f"{table}.parquet")["made_from"]
    return pd.DataFrame(sources, columns=["kind", "name", "hash", "scope"])
