"""Every analysis the slow, plain way: transformers, eager attention, hooks, one pass per cell.

Nothing here comes from knowstream. A case is a line of cases.jsonl, as a dict.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch
import transformers

FLOWS = {
    "kc": ("key", "context"),
    "ck": ("context", "key"),
    "kq": ("key", "query"),
    "ka": ("key", "answer_prompt"),
}


def child(module, *names):
    return next(getattr(module, name) for name in names if hasattr(module, name))


def as_control(case):
    """A `random` question scores gold's target in 02's contributions, 04's windows and 05."""
    control = case | case.get("control", {})
    return {name: value for name, value in control.items() if (name, value) != ("gap", None)}


def first(output):
    return output[0] if isinstance(output, tuple) else output


class Plain:
    def __init__(self, name):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        config = transformers.AutoConfig.from_pretrained(name)
        auto = transformers.AutoModelForCausalLM
        if hasattr(config, "vision_config"):
            auto, config = transformers.AutoModelForImageTextToText, config.text_config
        self.model = auto.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
        self.model.eval().requires_grad_(False)
        self.config, body = config, self.model.base_model
        body = getattr(body, "language_model", body)
        self.blocks = child(body, "layers", "h")
        self.norm = child(body, "norm", "ln_f", "final_layernorm", "final_layer_norm")
        self.embedding = self.model.get_input_embeddings()
        self.attentions = [child(b, "self_attn", "attn", "attention") for b in self.blocks]
        self.has_experts = hasattr(self.blocks[-1].mlp, "experts")
        dense = [] if self.has_experts else self.blocks
        self.activations = [child(b.mlp, "act_fn", "activation_fn", "act") for b in dense]
        gemma = hasattr(self.blocks[0], "post_feedforward_layernorm")
        self.parts = {
            "residual": list(self.blocks),
            "attention": [
                block.post_attention_layernorm if gemma else attention
                for block, attention in zip(self.blocks, self.attentions, strict=True)
            ],
            "mlp": [b.post_feedforward_layernorm if gemma else b.mlp for b in self.blocks],
        }
        self.layers = range(len(self.blocks))
        self.clean_ids, self.clean = None, {}

    # Text to tokens

    def encode(self, case, text=""):
        return self.tokenizer(
            case["prompt"] + text, return_offsets_mapping=True, add_special_tokens=not case["chat"]
        )

    def prompt(self, case):
        """With the words that the response says before its key."""
        lead = case.get("lead", "").rstrip()
        led = self.after(case, case.get("gap", " ") + lead) if lead else []
        return self.encode(case)["input_ids"] + led

    def answer(self, case, text):
        lead, gap = case.get("lead", ""), case.get("gap", " ")
        if lead:
            case = {**case, "prompt": case["prompt"] + gap + lead.rstrip()}
            gap = lead.removeprefix(lead.rstrip())
        return self.after(case, gap + text)

    def after(self, case, text):
        """Where the text would share a token with the prompt, it is split as after a line break."""
        for front in (case, {**case, "prompt": "\n"}):
            before, whole = (self.encode(front, more)["input_ids"] for more in ("", text))
            if whole[: len(before)] == before:
                return whole[len(before) :]

    def span(self, case, name):
        characters = {c for start, end in case["spans"].get(name, []) for c in range(start, end)}
        offsets = self.encode(case)["offset_mapping"]
        tokens = self.tokenizer.convert_ids_to_tokens(self.prompt(case))
        return [
            i
            for i, (start, end) in enumerate(offsets)
            if characters & set(range(start, end)) and (tokens[i], start) != ("\u2581", 0)
        ]

    # Passes

    @contextmanager
    def hooks(self, changes):
        """`changes` maps a module to a function that may read or change its output in place."""
        with ExitStack() as stack:
            for module, change in changes.items():

                def hook(module, inputs, output, change=change):
                    change(first(output))

                stack.enter_context(module.register_forward_hook(hook))
            yield

    @contextmanager
    def attention(self, before=None, after=None):
        """Yields each layer's weights. `before(layer, scores)` and `after(layer, weights)` return
        what is to stand in their place."""
        softmax, seen = torch.nn.functional.softmax, []

        def edited(scores, *args, **options):
            if scores.ndim < 4:  # a router's
                return softmax(scores, *args, **options)
            length = scores.shape[2]  # gpt-oss has one more column, its sink
            scores, sink = scores[..., :length], scores[..., length:]
            scores = torch.cat([before(len(seen), scores) if before else scores, sink], -1)
            weights, sink = softmax(scores, *args, **options).split([length, sink.shape[-1]], -1)
            seen.append(after(len(seen), weights) if after else weights)
            return torch.cat([seen[-1], sink], -1)

        with mock.patch("torch.nn.functional.softmax", edited):
            yield seen
        assert len(seen) == len(self.blocks)

    def logprob(self, prompt, target, copies=1):
        ids = torch.tensor([prompt + target[:-1]] * copies)
        logprobs = self.model(ids, use_cache=False).logits[:, len(prompt) - 1 :].log_softmax(-1)
        return logprobs[:, range(len(target)), target].sum(-1)

    def outputs(self, modules, ids):
        states = {}
        with self.hooks({m: lambda x, m=m: states.update({m: x.clone()}) for m in modules}):
            self.model(torch.tensor([ids]), use_cache=False)
        return [states[module][0] for module in modules]

    def clean_output(self, ids, module):
        """With no hook on the model. The outputs on the last tokens are kept for the next call."""
        if ids != self.clean_ids:
            modules = [module for part in self.parts.values() for module in part]
            self.clean = dict(zip(modules, self.outputs(modules, ids), strict=True))
            self.clean_ids = [*ids]
        return self.clean[module]

    def edges(self, sources, destinations, length):
        mask = torch.zeros(length, length, dtype=torch.bool)
        for destination in destinations:
            mask[destination, [source for source in sources if source < destination]] = True
        return mask

    def flow_edges(self, case, flow, length):
        return self.edges(*(self.span(case, name) for name in FLOWS[flow]), length)

    # 01 and 07

    def silenced(self, neurons, scale=0.0):
        """`neurons` maps a layer to a list."""

        def change(x, chosen):
            return x.mul_(torch.ones(x.shape[-1]).index_fill(0, torch.tensor(chosen), scale))

        return self.hooks(
            {
                self.activations[layer]: lambda x, chosen=chosen: change(x, chosen)
                for layer, chosen in neurons.items()
                if chosen
            }
        )

    @contextmanager
    def gated(self, gates):
        """Each head's attention weights times its gate, (layer, head), in all passes."""
        layers = len(self.blocks)
        with self.attention(after=lambda n, w: w * gates[n % layers][:, None, None]) as seen:
            yield
            del seen[layers:]

    def respond(self, case, longest):
        ids, written = self.encode(case)["input_ids"], []
        while len(written) < longest and self.tokenizer.eos_token_id not in written:
            logits = self.model(torch.tensor([ids + written]), use_cache=False).logits
            written.append(int(logits[0, -1].argmax()))
        text = self.tokenizer.decode(written, skip_special_tokens=True)
        return text.lstrip().split("\n")[0].split("\r")[0].strip()

    def loss(self, case, text):
        target = self.answer(case, text)
        return -self.logprob(self.prompt(case), target)[0] / len(target)

    # 02

    def weights(self, case):
        """(layer, head, query, key)."""
        with self.attention() as weights:
            self.model(torch.tensor([self.prompt(case)]), use_cache=False)
        return torch.cat(weights)

    def flows(self, case):
        with self.attention() as weights:
            self.model(torch.tensor([self.prompt(case)]), use_cache=False)
        return self.totals(case, [layer[0].sum(0) for layer in weights])

    def totals(self, case, matrices):
        masks = {flow: self.flow_edges(case, flow, len(matrices[0])) for flow in FLOWS}
        return {
            (flow, layer): (float(matrix[mask].sum()), int(mask.sum()))
            for flow, mask in masks.items()
            for layer, matrix in enumerate(matrices)
        }

    def contributions(self, case):
        """Per layer, (token, d_model)."""
        cache, vectors = transformers.DynamicCache(), []
        with self.attention() as weights:
            self.model(torch.tensor([self.prompt(case)]), past_key_values=cache)
        for layer in self.layers:
            paid, values = weights[layer][0, :, -1], cache.layers[layer].values[0]
            projection = child(self.attentions[layer], "o_proj", "dense", "c_proj", "out_proj")
            linear = isinstance(projection, torch.nn.Linear)
            w_o = (projection.weight.T if linear else projection.weight).chunk(len(paid))
            group = len(paid) // len(values)
            vectors.append(
                sum(paid[h, :, None] * values[h // group] @ w_o[h] for h in range(len(paid)))
            )
        return vectors

    # 03

    def saliency(self, case, summed_first, heads=slice(None)):
        with self.hooks({self.embedding: torch.Tensor.requires_grad_}), self.attention() as weights:
            loss = self.loss(case, case["target"])
        gradients = torch.autograd.grad(loss, weights)
        terms = [(a * g)[0, heads].detach() for a, g in zip(weights, gradients, strict=True)]
        return self.totals(
            case, [t.sum(0).abs() if summed_first else t.abs().sum(0) for t in terms]
        )

    def scaled(self, case, flow, at, factor, heads=slice(None)):
        """The change in loss when one flow's weights in one layer are multiplied."""

        def after(layer, weights):
            if layer != at:
                return weights
            mask = torch.zeros_like(weights, dtype=torch.bool)
            mask[:, heads] = self.flow_edges(case, flow, weights.shape[-1])
            return torch.where(mask, factor * weights, weights)

        with self.attention(after=after):
            loss = self.loss(case, case["target"])
        return float(loss - self.loss(case, case["target"]))

    # 04

    def knockout(self, case, text, sources, destinations, layers):
        """`layers` lists layers, or maps each to some of its heads."""
        prompt, target = self.prompt(case), self.answer(case, text)
        length = len(prompt) + len(target) - 1
        if destinations == "last":
            destinations = range(len(prompt) - 1, length)
        mask = self.edges(sources, destinations, length)

        def before(layer, scores):
            cut = torch.zeros_like(scores, dtype=torch.bool)
            if layer in layers:
                cut[:, layers[layer] if isinstance(layers, dict) else slice(None)] = mask
            return scores.masked_fill(cut, -torch.inf)

        with self.attention(before):
            return float(self.logprob(prompt, target))

    # 05

    def sigma(self, subjects):
        ids = self.tokenizer(subjects, add_special_tokens=False)["input_ids"]
        return float(self.embedding(torch.tensor([token for name in ids for token in name])).std())

    def traced(self, case, std, samples, restore=None, spans=("subject",), part=None):
        """The mean p(target) under noise. `restore` is a component, a layer and a position. With
        `part`, only that share of its difference from the corrupted run is added."""
        prompt, target = self.prompt(case), self.answer(case, case["target"])
        draws, noise = np.random.RandomState(1), []
        for positions in (self.span(case, name) for name in spans):
            drawn = draws.randn(samples, len(positions), self.embedding.embedding_dim)
            noise.append((positions, torch.from_numpy(std * drawn).float()))

        def corrupt(embeddings):
            for positions, drawn in noise:
                embeddings[:, positions] += drawn

        changes = {self.embedding: corrupt}
        if restore:
            component, layer, position = restore
            near = [layer] if component == "residual" else range(layer - 5, layer + 5)
            modules = [self.parts[component][at] for at in near if at in self.layers]
            at = slice(position, None if position == len(prompt) - 1 else position + 1)
            clean = [self.clean_output(prompt + target[:-1], module) for module in modules]
            for module, states in zip(modules, clean, strict=True):
                changes[module] = lambda x, states=states: x[:, at].copy_(states[at])
            if part is not None:
                noisy = {}
                keep = {m: lambda x, m=m: noisy.update({m: x.clone()}) for m in modules}
                with self.hooks({self.embedding: corrupt, **keep}):
                    self.logprob(prompt, target, samples)
                for module, states in zip(modules, clean, strict=True):
                    step = part * (states - noisy[module])[:, at]
                    changes[module] = lambda x, step=step: x[:, at].add_(step)
        with self.hooks(changes):
            return float(self.logprob(prompt, target, samples).double().exp().mean())

    # 06

    def firing(self, cases, spans):
        """Each neuron's share of the tokens of these spans on which it fires: (layer, neuron)."""
        fired = []
        for case in cases:
            counted = sorted({p for name in spans for p in self.span(case, name)})
            fired.append(torch.stack(self.outputs(self.activations, self.prompt(case)))[:, counted])
        return (torch.cat(fired, 1) > 0).double().mean(1).numpy()

    # 08

    def lens(self, ids, component, layer):
        state = self.clean_output(ids, self.parts[component][layer])[-1]
        logits = self.model.get_output_embeddings()(self.norm(state))
        logits = logits * getattr(self.config, "logit_scale", 1)
        logits = logits / getattr(self.config, "logits_scaling", 1)
        cap = getattr(self.config, "final_logit_softcapping", None)
        return cap * torch.tanh(logits / cap) if cap else logits

    # 12

    def margin(self, case, answers):
        first, second = (float(self.logprob(self.prompt(case), answer)) for answer in answers)
        return first - second

    def patched(self, module, positions, states):
        return self.hooks({module: lambda x: x[0].index_copy_(0, torch.tensor(positions), states)})
