"""An nnsight model with the same handles for every family. Travels to the server."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from knowstream.model.attention import Attention, cut
from knowstream.model.batch import Batch, Past


class Model:
    """`net` is the nnsight model. `trace`, `read` and `extend` start a trace; the other methods
    are for use inside one, in the order in which the model runs.

    A component is "residual" (a block's output), "attention" or "mlp" (what they add to it).
    """

    def __init__(self, net: Any, parts: dict[str, Any], line_ends: list[int]) -> None:
        self.net = net
        self.embedding, self.norm, self.head = parts["embedding"], parts["norm"], parts["head"]
        self.attentions, self.projections = parts["attention"], parts["projection"]
        self.activations = parts["activation"]
        self.components = {
            "attention": parts["attention_output"],
            "mlp": parts["mlp_output"],
            "residual": parts["blocks"],
        }
        self.layers = len(parts["blocks"])
        self.eager = net.attn_implementation == "eager"
        self.cap = getattr(net.config, "final_logit_softcapping", None)
        window = getattr(net.config, "sliding_window", None)
        self.windows = [getattr(part, "sliding_window", window) for part in self.attentions]
        self.line_ends = line_ends  # the tokens that end a response
        self.batch_tokens = 0  # set by each job, for measurements that batch within a case
        self.precision = ""  # set by the self-check, as is:
        self.blocks_return_tuples = False

    def trace(self, batch: Batch) -> Any:
        """An nnsight trace of one forward pass. It makes no logits: `score` unembeds its rows."""
        return self.net.trace(**batch.inputs(), logits_to_keep=torch.zeros(0, dtype=torch.long))

    def read(self, sequences: list[list[int]], during: Callable[[], None] | None = None) -> Past:
        """Run the tokens that come before a measurement. Their common beginning runs only once.

        `during` is called inside each trace, to intervene.
        """
        shared = 0
        for column in zip(*sequences, strict=False):
            if len(set(column)) > 1:
                break
            shared += 1
        past = self.extend(Past([], [0]), [sequences[0][:shared]], during)
        return self.extend(past.rows([0] * len(sequences)), sequences, during)

    def extend(
        self, past: Past, sequences: list[list[int]], during: Callable[[], None] | None = None
    ) -> Past:
        """The past of these whole sequences, which begin with `past`."""
        if [len(ids) for ids in sequences] == past.lengths:
            return past
        batch, caches = past.then(sequences), []
        with self.trace(batch):
            if during is not None:
                during()
            caches.append(self.net.output.past_key_values)
        return batch.absorbed(caches.pop())

    def attention(self, layer: int) -> Attention:
        return Attention(self.attentions[layer], self.eager)

    def cut(self, layer: int, edges: Tensor) -> None:
        """Knock out `edges`, booleans (batch, query, key), in every head of a layer."""
        cut(self.attentions[layer], self.eager, edges)

    def output(self, component: str, layer: int) -> Tensor:
        """(batch, query, d_model). Changing it in place changes the rest of the pass."""
        output = self.components[component][layer].output
        return output[0] if isinstance(output, tuple) else output

    def resume(self, layer: int, residual: Tensor) -> None:
        """Skip the blocks up to and including `layer`, whose output is given."""
        unused = residual.new_zeros(0)
        for index, block in enumerate(self.components["residual"][: layer + 1]):
            output = residual if index == layer else unused
            block.skip((output,) if self.blocks_return_tuples else output)

    def unembed(self, normalised: Tensor) -> Tensor:
        """Logits in float32, with the model's soft cap."""
        logits = self.head(normalised).float()
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits

    def logprob(self, normalised: Tensor, tokens: Tensor) -> Tensor:
        """The log-probability of one token for each state (..., d_model)."""
        logprobs = self.unembed(normalised).log_softmax(-1)
        return logprobs.gather(-1, tokens[..., None].to(logprobs.device))[..., 0]

    def score(self, batch: Batch, targets: list[list[int]]) -> Tensor:
        """log p(target) of each row, which ends with its teacher-forced target."""
        final = self.norm.output
        states = [
            final[row, length - len(target) : length]
            for row, (length, target) in enumerate(zip(batch.lengths, targets, strict=True))
        ]
        tokens = torch.tensor([token for target in targets for token in target])
        each = self.logprob(torch.cat(states), tokens).split([len(t) for t in targets])
        return torch.stack([part.sum() for part in each])
