"""How a language model uses retrieved text. docs/api.md explains each of these names."""

import importlib
import sys
import types
from typing import TYPE_CHECKING, Any

# numpy comes first. In a conda environment, pyarrow would load the system's C++ library in place of
# conda's newer one, and torch could then not be imported.
import numpy  # noqa: F401

from knowstream import (
    dependencies,  # noqa: F401  # refuses old libraries before they are imported
    flags,
)
from knowstream.cases import conflicts, metrics
from knowstream.cases.case import KEY_COLUMNS, Case, Context
from knowstream.cases.keys import is_content
from knowstream.cases.sentences import claims_only, sentences
from knowstream.cases.text import contains, stated, words
from knowstream.errors import NothingToDo, UserError, warn
from knowstream.files.chunks import Chunks
from knowstream.hashing import digest
from knowstream.model.reading import Piece, Response, about, instructed, reading, sources, without
from knowstream.model.tokens import Skip, Tokens
from knowstream.model.variant import Variant
from knowstream.results import charts, findings, stages, stats
from knowstream.results.two_means import contrast, ratios
from knowstream.run.experiment import Experiment
from knowstream.run.neurons import FEW_QUESTIONS, Neurons, half_of, hashes_of, share_of
from knowstream.start import script
from knowstream.step import Step
from knowstream.version import __version__

if TYPE_CHECKING:
    from knowstream.build.conditions import Candidates
    from knowstream.build.recipe import Recipe
    from knowstream.model.generate import Prompts
    from knowstream.model.trace_batch import Batch
    from knowstream.model.traced import Model
    from knowstream.tools.applied_dial import dial_applied
    from knowstream.tools.notebook import Results, analyse
    from knowstream.tools.plain_prompts import measure
    from knowstream.tools.show.command import show

# fmt: off
__all__ = [
    "FEW_QUESTIONS", "KEY_COLUMNS", "Batch", "Candidates", "Case", "Chunks", "Context",
    "Experiment", "Model", "Neurons", "NothingToDo", "Piece", "Prompts", "Recipe", "Response",
    "Results", "Skip", "Step", "Tokens", "UserError", "Variant", "__version__", "about", "analyse",
    "charts", "claims_only", "conflicts", "contains", "contrast", "dial_applied", "digest",
    "findings", "flags", "half_of", "hashes_of", "instructed", "is_content", "measure", "metrics",
    "ratios", "reading", "script", "sentences", "share_of", "show", "sources", "stages", "stated",
    "stats", "warn", "without", "words",
]
# fmt: on

# These names load on first use. An analysis needs nothing of build/ and tools/, and a command with
# nothing left to measure is spared the seconds that importing torch takes.
ON_FIRST_USE = {
    "Batch": "knowstream.model.trace_batch",
    "Model": "knowstream.model.traced",
    "Prompts": "knowstream.model.generate",
    "Candidates": "knowstream.build.conditions",
    "Recipe": "knowstream.build.recipe",
    "Results": "knowstream.tools.notebook",
    "analyse": "knowstream.tools.notebook",
    "dial_applied": "knowstream.tools.applied_dial",
    "measure": "knowstream.tools.plain_prompts",
    "show": "knowstream.tools.show.command",
}


def __getattr__(name: str) -> Any:
    if name not in ON_FIRST_USE:
        raise AttributeError(f"knowstream has no `{name}`. docs/api.md lists its names.")
    return getattr(importlib.import_module(ON_FIRST_USE[name]), name)


def __dir__() -> list[str]:
    return __all__


class Package(types.ModuleType):
    def __reduce__(self) -> tuple[Any, ...]:
        """What a server gets as `ks`. The other names need libraries that it may lack."""
        return types.SimpleNamespace, (), {"Skip": Skip, "Variant": Variant}


sys.modules[__name__].__class__ = Package
