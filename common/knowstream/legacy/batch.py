"""`knowstream.model.batch`."""

from knowstream.model.attention import CHUNK
from knowstream.model.past import Continuation as Batch
from knowstream.model.past import Edges, Layers, Past, joined, taken

__all__ = ["CHUNK", "Batch", "Edges", "Layers", "Past", "joined", "taken"]
