"""What is known so far about the fast way, for one trace on one model. Travels to the server."""

from __future__ import annotations

from typing import Any

ANY_EXPERIMENT = "*"
TWO_VARIANTS = ("one variant", "a second variant")
# These are compared in every experiment, since a trace can treat each in its own way. Any other
# trait of a result is compared in only one.
OF_EACH_EXPERIMENT = {
    *TWO_VARIANTS,
    "after another case",
    "in pieces",
    "with its tokens in several pieces",
    "beside a window that starts earlier",
    "beside a window that ends later",
}
NO_EFFECT = ", with no effect"  # ends a trait that was compared on a change that did nothing
DIFFERS = "The fast way gives other numbers"  # how the reason begins if a comparison has failed


Mark = tuple[str, str]  # an experiment's name or ANY_EXPERIMENT, and a trait: see sampling.py


def mark_of(experiment: str, trait: str) -> Mark:
    is_of_each = trait.removesuffix(NO_EFFECT) in OF_EACH_EXPERIMENT
    return experiment if is_of_each else ANY_EXPERIMENT, trait


class Proof:
    def __init__(self) -> None:
        self.compared: set[Mark] = set()  # what has been equal to the slow way's result
        self.too_long = 0  # the length of a prompt that did not fit in memory when it was whole
        self.why_slow = ""  # set once the trace has gone on the slow way

    @property
    def differs(self) -> bool:
        """If so, whatever the fast way has measured before cannot be trusted either."""
        return DIFFERS in self.why_slow

    def fits(self, length: int) -> bool:
        return not self.too_long or length < self.too_long

    def findings(self) -> dict[str, Any]:
        """What a job sends back."""
        compared = sorted(self.compared)
        return {"compared": compared, "too_long": self.too_long}

    def take_in(self, findings: dict[str, Any]) -> None:
        self.compared.update(findings["compared"])
        self.too_long = findings["too_long"]
