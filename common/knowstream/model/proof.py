"""What is known so far about the fast way, for one trace on one model. Travels to the server."""

from __future__ import annotations

from typing import Any

ANY_EXPERIMENT = ""
OF_EACH_EXPERIMENT = ("one variant", "a second variant")  # what is compared in every experiment
DIFFERS = "The fast way gives other numbers"  # how the reason begins if a comparison has failed


class Proof:
    def __init__(self) -> None:
        # What has been compared with the slow way and found equal, as pairs of an experiment's
        # name and a description. sampling.py makes them.
        self.compared: set[tuple[str, str]] = set()
        # In 16 bits: by experiment, how far rounding alone moves a result, in its own unit.
        self.rounding: dict[str, float] = {}
        self.too_long = 0  # the length of a prompt that did not fit in memory when it was whole
        self.why_slow = ""  # set once the trace has gone on the slow way

    def findings(self) -> dict[str, Any]:
        """What a job sends back."""
        compared = sorted(self.compared)
        return {"compared": compared, "rounding": self.rounding, "too_long": self.too_long}

    def take_in(self, findings: dict[str, Any]) -> None:
        self.compared.update(findings["compared"])
        self.rounding.update(findings["rounding"])
        self.too_long = findings["too_long"]
