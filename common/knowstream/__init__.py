"""How a language model uses retrieved text. docs/api.md explains each of these names."""

import importlib
from typing import TYPE_CHECKING, Any

# numpy comes first. In a conda environment, pyarrow would load the system's C++ library in place of
# conda's newer one, and torch could then not be imported.
import numpy  # noqa: F401

from knowstream import dependencies  # noqa: F401  # refuses old libraries before they are imported
from knowstream.cases import conflicts
from knowstream.cases.case import KEY_COLUMNS, Case, Context
from knowstream.cli import flags
from knowstream.cli.start import script
from knowstream.cli.step import Step
from knowstream.data import metrics
from knowstream.data.chunks import Chunks
from knowstream.data.text import contains, stated
from knowstream.errors import NothingToDo, UserError, warn
from knowstream.hashing import digest
from knowstream.model.hooks import applied as dial_applied
from knowstream.model.reading import Piece, Response, instructed, reading, sources, without
from knowstream.model.tokens import Skip, Tokens
from knowstream.model.variant import Variant
from knowstream.results import charts, findings, stages, stats
from knowstream.run.experiment import Experiment
from knowstream.run.neurons import FEW_QUESTIONS, Neurons, half_of, hashes_of, share_of
from knowstream.version import __version__

if TYPE_CHECKING:
    from knowstream.cases.conditions import Candidates
    from knowstream.cases.recipe import Recipe
    from knowstream.cli.notebook import Results, analyse
    from knowstream.cli.plain_prompts import measure
    from knowstream.cli.show import show
    from knowstream.model.generate import Prompts
    from knowstream.model.trace_batch import Batch
    from knowstream.model.traced import Model

# fmt: off
__all__ = [
    "FEW_QUESTIONS", "KEY_COLUMNS", "Batch", "Candidates", "Case", "Chunks", "Context",
    "Experiment", "Model", "Neurons", "NothingToDo", "Piece", "Prompts", "Recipe", "Response",
    "Results", "Skip", "Step", "Tokens", "UserError", "Variant", "__version__", "analyse", "charts",
    "conflicts", "contains", "dial_applied", "digest", "findings", "flags", "half_of", "hashes_of",
    "instructed", "measure", "metrics", "reading", "script", "share_of", "show", "sources",
    "stages", "stated", "stats", "warn", "without",
]
# fmt: on

# These names load on first use. An analysis needs nothing of build/ and tools/, and a command with
# nothing left to measure is spared the seconds that importing torch takes.
ON_FIRST_USE = {
    "Batch": "knowstream.model.trace_batch",
    "Model": "knowstream.model.traced",
    "Prompts": "knowstream.model.generate",
    "Candidates": "knowstream.cases.conditions",
    "Recipe": "knowstream.cases.recipe",
    "Results": "knowstream.cli.notebook",
    "analyse": "knowstream.cli.notebook",
    "measure": "knowstream.cli.plain_prompts",
    "show": "knowstream.cli.show",
}


def __getattr__(name: str) -> Any:
    if name not in ON_FIRST_USE:
        raise AttributeError(f"knowstream has no `{name}`. docs/api.md lists its names.")
    return getattr(importlib.import_module(ON_FIRST_USE[name]), name)


def __dir__() -> list[str]:
    return __all__
