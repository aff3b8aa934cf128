"""What programs that were written for an earlier release import. Nothing new belongs here.

Python asks `find_spec` for a module of knowstream that has no file, and gets the one that has
taken its place.
"""

from __future__ import annotations

import importlib
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "begun": "legacy.begun",
    "building": "legacy.building",
    "closing": "legacy.closing",
    "filling": "legacy.filling",
    "step": "legacy.step",
    "supplying": "legacy.supplying",
    "tallies": "legacy.tallies",
    "writing": "legacy.writing",
    "answering": "run.answering",
    "command": "cli.main",
    "data.answer_types": "legacy.answer_types",
    "data.cases": "cases.case",
    "data.conditions": "legacy.conditions",
    "data.conflicts": "cases.conflicts",
    "data.cutting": "cases.cutting",
    "data.entities": "cases.entities",
    "data.facts": "cases.fact_contexts",
    "data.fakes": "cases.fakes",
    "data.names": "cases.names",
    "data.own_cases": "legacy.own_cases",
    "data.prompts": "cases.prompts",
    "data.subjects": "cases.subjects",
    "dial": "model.hooks",
    "doctor": "cli.doctor",
    "engine": "run.engine",
    "model.batch": "legacy.batch",
    "model.flows": "legacy.flows",
    "model.one_case": "legacy.one_case",
    "model.parts": "legacy.parts",
    "neurons": "run.neurons",
    "notebook": "cli.notebook",
    "options": "run.options",
    "planning": "run.dry_run",
    "recipe": "cases.recipe",
    "report.claims": "legacy.claims",
    "report.exhibits": "legacy.exhibits",
    "report.verdicts": "legacy.verdicts",
    "report.viewer": "legacy.viewer",
    "results.compact": "data.compact",
    "results.dial": "legacy.dial_report",
    "results.flows": "legacy.flow_report",
    "results.heads": "legacy.head_report",
    "results.parts": "run.parts",
    "results.passages": "legacy.passage_report",
    "results.replacement": "legacy.replacement",
    "results.run": "run.folder",
    "results.storage": "data.storage",
    "results.tracing": "legacy.tracing_report",
    "shards": "run.shards",
    "tables": "run.tables",
}


class Forwarder(Loader):
    def exec_module(self, module: ModuleType) -> None:
        moved_to = MOVED[module.__name__.removeprefix("knowstream.")]
        sys.modules[module.__name__] = importlib.import_module(f"knowstream.{moved_to}")


def find_spec(name: str) -> ModuleSpec | None:
    return ModuleSpec(name, Forwarder()) if name.removeprefix("knowstream.") in MOVED else None
