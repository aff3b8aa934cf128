"""What a job does beside the model: its checks, and then its batches. Travels to the server."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

from knowstream.model.check import further_checks, has_gradients, self_check
from knowstream.model.mistakes import Lacking, Unproven, advice_on, place_of
from knowstream.model.sandbox import is_in_sandbox, raising_after_the_pass
from knowstream.model.traced import Model


def work(model: Model, job: dict[str, Any]) -> dict[str, Any]:
    """The job's result. It has the keys of the cases that are `done`, and their `rows`."""
    model.caches = job.get("caches", True)
    if not model.precision and (fault := self_check(model)):
        return {"fault": fault}
    result: dict[str, Any] = {"precision": model.precision, "done": []}
    result["lacks"] = sorted(model.lacks)
    result["rows"] = [*job.get("rows", [])]
    if job["precision"] not in (None, model.precision):
        return result
    model.batch_tokens = 0
    if fault := further_checks(model, job.get("checks", {})):
        return {"fault": fault}
    result["checked"] = [*job.get("checks", {})]
    if job["gradients"] and not has_gradients(model):
        return {**result, "no_gradients": True}
    model.batch_tokens, model.opening = job["batch_tokens"], job.get("opening", [])
    started, slowest = time.monotonic(), 0.0
    try:
        for cases, cells in job["batches"]:
            before = time.monotonic()
            measure = partial(job["measure"], model, cases, cells, **job["settings"])
            result["rows"] += raising_after_the_pass(measure) if is_in_sandbox(model) else measure()
            result["done"] += [case.key for case in cases]
            if job["reduce"] is not None:
                result["rows"] = job["reduce"](result["rows"])
            now = time.monotonic()
            slowest = max(slowest, now - before)
            if now - started + slowest > job["seconds"]:
                break
    except Lacking as error:
        result["lacking"] = str(error)
    except Unproven as error:
        result["unproven"] = f"{place_of(error)}{error}"
    except Exception as error:
        if not result["done"]:  # or else those are kept, and the next job meets the error first
            result["mistake"] = advice_on(error, model)
            if not result["mistake"]:
                raise
    finally:
        model.opening = None
    if proof := job["settings"].get("proof"):
        result["findings"] = proof.findings()
    return result
