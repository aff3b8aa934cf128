"""What commands set out to measure, so that half an experiment is never shown as a whole one."""

from __future__ import annotations

import json

import pandas as pd

from knowstream.files.storage import read_parquet
from knowstream.hashing import digest
from knowstream.run.folder import Run
from knowstream.run.parts import Parts, read_about
from knowstream.run.tables import Request, Table


class Unfinished:
    def __init__(self, run: Run, step: str) -> None:
        self.run, self.parts = run, Parts(run, f"begun-{step}")

    def add(self, requests: list[Request]) -> None:
        for request in requests:
            keys = [json.dumps(case.key) for case in request.cases]
            file = self.parts.folder / f"0{digest(request.table, request.cells, keys)}.parquet"
            self.parts.add(
                pd.DataFrame({"key": keys}), {"table": request.table, "cells": request.cells}, file
            )

    def lines(self) -> list[str]:
        """A line on each experiment that its table holds only in part. The others are forgotten."""
        lines = []
        with self.run.locked():
            for file in self.parts.files():
                if not (about := read_about(file)):
                    file.unlink()
                    continue
                rows, _ = read_parquet(file)
                cells, keys = about["cells"], [tuple(json.loads(key)) for key in rows.key]
                table = Table(self.run, about["table"], [*cells[0]], overwrite=False)
                done = sum(all(table.has(k, c) or table.reason(k, c) for c in cells) for k in keys)
                if done == len(keys):
                    file.unlink()
                elif done:
                    alike = (n for n, v in cells[0].items() if all(c[n] == v for c in cells))
                    named = "".join(f", {name} {cells[0][name]}" for name in alike)
                    lines.append(f"{table.name}{named}: {done} of {len(keys)} cases")
        return lines
