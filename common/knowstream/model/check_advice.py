"""What to tell the user about a failed self-check: is the model the cause, or the server?"""

from __future__ import annotations

import re

SERVER_RULES = re.compile(
    r"sandbox|whitelist|not allowed|not permitted|refused|ImportError|ModuleNotFound|Permission"
)


def explained(fault: str, host: str | None) -> str:
    if host and SERVER_RULES.search(fault):
        return (
            f"The rules of {host} forbid something that knowstream's self-check does "
            f"({fault}). The model is not at fault. Ask the server's operators, or run locally."
        )
    if host and fault.startswith("tracing it failed"):
        return (
            f"knowstream's self-check does not run on {host}: {fault}. If docs/models.md "
            "lists this model's family, the cause is the server: `knowstream doctor --remote` "
            "compares its versions with yours."
        )
    return (
        f"This model fails knowstream's self-check: {fault}. docs/models.md lists the families "
        "that work."
    )
