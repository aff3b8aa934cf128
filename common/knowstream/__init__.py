"""How a language model uses retrieved text: what the scripts share."""

import importlib
import sys
from typing import Any

__version__ = "0.1.0"


class OldPaths:
    """Python's last resort for an import: a module path of an earlier release."""

    @staticmethod
    def find_spec(name: str, *_: Any) -> Any:
        if name.startswith("knowstream."):
            return importlib.import_module("knowstream.legacy").find_spec(name)
        return None


sys.meta_path.append(OldPaths)
