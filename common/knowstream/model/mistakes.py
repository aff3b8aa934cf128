"""Mistakes in a user's trace, and what to write instead. Travels to the server."""

from __future__ import annotations

from typing import Any

PLAIN_WAY = "To open traces of your own, measure with step.each."
# nnsight's and torch's own words for a mistake, and our advice on it.
KNOWN = {
    "Cannot invoke while the model is already running": (
        "`tracer.invoke` needs a trace that has no prompt yet. In step.measure, give a second "
        "prompt as a variant's `donor`. In step.each, write `with net.trace() as tracer:`."
    ),
    "does not require grad": (
        "The weights are frozen, so call `.requires_grad_()` on the embedding's output, first "
        "thing in the trace."
    ),
    "'NoneType' object is not subscriptable": (
        "If that is an attention's weights, give step.each the argument attention_weights=True, "
        "or in step.measure use `model.attention(layer)`."
    ),
    "'types.SimpleNamespace' object has no attribute": (
        "On a server, `ks` has only `ks.Skip` and `ks.Variant`, and `case.text` only its fields. "
        "Compute the rest beforehand, and pass it as `data` or as a variant's label."
    ),
    "device-side assert": (
        "An index was out of range on the GPU, which cannot go on after that. If the trace finds "
        "tokens by number, give step.measure the argument alone=True. --device cpu shows the line."
    ),
}
NOT_THE_USERS = ("knowstream/model/", "site-packages", "dist-packages")  # parts of file names
# What a trace can lack, in words that follow "no". check_advice.py explains each.
NEURONS = "neurons"
WHOLE_ATTENTION = "view of all heads"
OTHER_GPUS = "access to the layers on other GPUs"


class Lacking(RuntimeError):
    """The model or its server lacks something that a trace needs, and the message names it."""


class Mistake(RuntimeError):
    """A script's code can run in neither way. The message says what to write."""


class Unproven(RuntimeError):
    """The fast way is not right for this trace, or may not be. The message says why."""


def advice_on(error: Exception, model: Any) -> str | None:
    """For a known mistake: where it is, and what to write instead."""
    advice = None
    for words in KNOWN:
        if words in str(error):
            first_sentence = str(error).splitlines()[0].split(". ")[0].rstrip(".")
            advice = f"{first_sentence}. {KNOWN[words]}"
    if isinstance(error, Mistake):
        advice = str(error)
    name = error.name if isinstance(error, AttributeError) and error.obj is model else None
    if name and hasattr(model.net, name):
        advice = (
            f"`model` is knowstream's handle, and has no `{name}`. The nnsight model is "
            f"`model.net`, so write `model.net.{name}`."
        )
    return advice and f"{place_of(error)}{advice}"


def place_of(error: BaseException) -> str:
    """The line of the user's code in which an error arose, as the start of a message."""
    place = ""
    step = error.__traceback__
    while step:
        file = step.tb_frame.f_code.co_filename.replace("\\", "/")
        if not any(part in file for part in NOT_THE_USERS):
            place = f"{file.rpartition('/')[2]}, line {step.tb_lineno}: "
        step = step.tb_next
    return place
