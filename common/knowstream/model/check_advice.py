"""What to tell the user about the self-check: why it has failed, or what it has found lacking."""

from __future__ import annotations

import re

from knowstream.errors import NothingToDo
from knowstream.model.mistakes import NEURONS, OTHER_GPUS, WHOLE_ATTENTION

LACKS = {
    NEURONS: (
        "This model has no MLP neurons that knowstream can name, so 06, 07 and 11 cannot run. In a "
        "mixture of experts, each token goes to other neurons. If it is a dense model, name its "
        "activation module in a Layout (docs/models.md)."
    ),
    WHOLE_ATTENTION: (
        "This model's heads are divided between GPUs (tensor parallelism), and a trace sees only "
        "some of them. So 02, 03, 10, 13 and 16 cannot run, since they look inside attention. "
        "For those, use a deployment that divides the model by layers, as --device auto does."
    ),
    OTHER_GPUS: (
        "The server moves whatever a trace reads to its first GPU, as ndif 0.1.2 does. In this "
        "model's other layers, no trace can then reach the neurons, or what attention and MLP add. "
        "So 06, 07, 08, 11 and 16 cannot run, and 05 and 12 need --components residual."
    ),
}
SERVER_RULES = re.compile(
    r"sandbox|whitelist|not allowed|not permitted|refused|ImportError|ModuleNotFound|Permission"
)


class CannotRun(NothingToDo):
    """The model or its server lacks something that a step needs."""

    def __init__(self, lack: str) -> None:
        super().__init__(LACKS[lack])
        self.lack = lack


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
