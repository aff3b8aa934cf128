"""Script 16 the slow, plain way, with hooks and with the weights that it may not read."""

from contextlib import ExitStack
from itertools import product

import torch

from reference import Plain, child, first


class PlainCircuit(Plain):
    def __init__(self, name):
        super().__init__(name)
        self.heads = self.config.num_attention_heads
        self.projections = [
            child(module, "o_proj", "c_proj", "dense", "out_proj") for module in self.attentions
        ]
        self.names = [
            f"head {layer}.{head}" if head < self.heads else f"MLP {layer}"
            for layer, head in product(self.layers, range(self.heads + 1))
        ]

    def conflict(self, case):
        """The tokens that both answers begin with, and the two that come next."""
        planted, remembered = (self.answer(case, t) for t in (case["planted"], case["answers"][0]))
        at = next(n for n, (a, b) in enumerate(zip(planted, remembered, strict=False)) if a != b)
        return planted[:at], (planted[at], remembered[at])

    def run(self, ids, pair, donor=None, shares=None):
        """The margin, and each component's state at the last token, by its name. With `shares`,
        each component moves its share of the way to the donor's state."""
        states = {}

        def moved(name, state):
            states[name] = state.detach()
            if shares is None:
                return state
            return state + shares[self.names.index(name)] * (donor[name] - state)

        def before_projection(layer, gathered):
            heads = gathered[0, -1].chunk(self.heads)
            last = torch.cat([moved(f"head {layer}.{n}", head) for n, head in enumerate(heads)])
            return torch.cat([gathered[:, :-1], last[None, None]], 1)

        def after_mlp(layer, output):
            last = moved(f"MLP {layer}", first(output)[0, -1])
            whole = torch.cat([first(output)[:, :-1], last[None, None]], 1)
            return (whole, *output[1:]) if isinstance(output, tuple) else whole

        with ExitStack() as stack:
            for n, projection, mlp in zip(
                self.layers, self.projections, self.parts["mlp"], strict=True
            ):
                before = lambda _, inputs, n=n: before_projection(n, inputs[0])  # noqa: E731
                after = lambda _, __, output, n=n: after_mlp(n, output)  # noqa: E731
                stack.enter_context(projection.register_forward_pre_hook(before))
                stack.enter_context(mlp.register_forward_hook(after))
            logits = self.model(torch.tensor([ids]), use_cache=False).logits[0, -1]
        return logits[pair[0]] - logits[pair[1]], states

    def frozen(self, norm, whole, part):
        """What a norm makes of one part of its input, without its bias."""
        if "LayerNorm" in type(norm).__name__:
            whole, part = whole - whole.mean(), part - part.mean()
        weight = norm.weight + ("Gemma" in type(norm).__name__)
        return (
            weight * part / (whole.square().mean() + child(norm, "eps", "variance_epsilon")).sqrt()
        )

    def direct_effects(self, ids, pair, sources):
        """By (component, layer, head, source), but for the biases. `sources` names each token's."""
        final = self.clean_output(ids, self.blocks[-1])[-1]
        rows = self.model.get_output_embeddings().weight
        scale = getattr(self.config, "logit_scale", 1) / getattr(self.config, "logits_scaling", 1)
        multiplier = getattr(self.config, "residual_multiplier", 1)

        def effect(part):
            return float(
                scale * (rows[pair[0]] - rows[pair[1]]) @ self.frozen(self.norm, final, part)
            )

        entering = []
        with self.blocks[0].register_forward_pre_hook(lambda _, inputs: entering.append(inputs[0])):
            _, whole = self.run(ids, pair)
        effects = {("embedding", None, None, ""): effect(entering[0][0, -1])}
        for layer, projection in zip(self.layers, self.projections, strict=True):
            effects["mlp", layer, None, ""] = multiplier * effect(whole[f"MLP {layer}"])
            is_linear = isinstance(projection, torch.nn.Linear)
            blocks = (projection.weight if is_linear else projection.weight.T).chunk(self.heads, 1)
            total = projection(torch.cat([whole[f"head {layer}.{n}"] for n in range(self.heads)]))
            for source in set(sources):
                kept = torch.tensor([name == source for name in sources])
                with self.attention(after=lambda n, w, at=layer, k=kept: w * k if n == at else w):
                    _, states = self.run(ids, pair)
                for head, block in enumerate(blocks):
                    written = block @ states[f"head {layer}.{head}"]
                    if self.parts["attention"][layer] is not self.attentions[layer]:
                        written = self.frozen(self.parts["attention"][layer], total, written)
                    effects["head", layer, head, source] = multiplier * effect(written)
        return effects

    def margin_before_cap(self, ids, pair):
        logits = self.model(torch.tensor([ids])).logits[0, -1].double()
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = cap * torch.atanh(logits / cap)
        return float(logits[pair[0]] - logits[pair[1]])
