"""Whether a name is a person's, a place's or an organisation's, by a named-entity model."""

from __future__ import annotations

from functools import cache, cached_property
from typing import Any, NamedTuple

from knowstream.cases.text import Range
from knowstream.errors import UserError, gist
from knowstream.flags import NAME_FINDER
from knowstream.model import hub

TYPES = {"PER": "person", "LOC": "place", "GPE": "place", "ORG": "organisation"}
AROUND = 120  # characters that the model reads on each side of a mention
SURE = 0.8


class Entity(NamedTuple):
    type: str
    text: str  # it can be longer than the mention: "Jane Austen" for "Austen"


class Entities:
    """The model is small, and is loaded when it is first needed."""

    def __init__(self, model: str = NAME_FINDER, device: str | None = None) -> None:
        self.model, self.device = model, device or "cpu"
        self.tag = cache(lambda text: self.pipeline(text))

    @cached_property
    def pipeline(self) -> Any:
        import transformers

        transformers.logging.set_verbosity_error()
        try:
            folder = hub.folder_of(self.model, weights=True)
            transformers.logging.disable_progress_bar()
            pipeline = transformers.pipeline(
                "token-classification",
                str(folder),
                aggregation_strategy="first",
                device=self.device,
                model_kwargs={**hub.NO_KERNELS},
            )
            if not any("PER" in label for label in pipeline.model.config.label2id):
                raise ValueError("it has no label for persons")
        except (OSError, ValueError, KeyError, UserError) as error:
            cause = gist(error.__cause__ or error)
            raise UserError(
                f"Cannot load the named-entity model {self.model} ({cause}). "
                "Check --ner and the network, or type answers by patterns alone with --ner none."
            ) from None
        except (AssertionError, RuntimeError) as error:  # torch raises these for a device
            raise UserError(
                f"Cannot put the named-entity model {self.model} on {self.device} ({gist(error)}). "
                "Check --device, or type answers by patterns alone with --ner none."
            ) from None
        return pipeline

    def at(self, text: str, mention: Range) -> Entity | None:
        """The entity that covers a mention, if the model is sure of it."""
        first = text.rfind(" ", 0, max(mention[0] - AROUND, 0)) + 1
        window = text[first : mention[1] + AROUND]
        start, end = mention[0] - first, mention[1] - first
        tagged = [e for e in self.tag(window) if e["start"] < end and start < e["end"]]
        labels = {TYPES.get(entity["entity_group"][:3]) for entity in tagged}
        if len(labels) != 1 or None in labels or min(e["score"] for e in tagged) < SURE:
            return None
        covered = sum(min(e["end"], end) - max(e["start"], start) for e in tagged)
        if covered < 0.6 * (end - start):  # "Battle of Hastings" is no place
            return None
        whole = window[min(tagged[0]["start"], start) : max(tagged[-1]["end"], end)]
        return Entity(str(labels.pop()), whole)
