"""`knowstream.data.answer_types`."""

from __future__ import annotations

from knowstream.cases.answer_types import *  # noqa: F403
from knowstream.cases.answer_types import NOUNS_AS_TYPES as OWN_TYPE  # noqa: F401
