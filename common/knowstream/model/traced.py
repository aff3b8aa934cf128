"""An nnsight model with the same handles for every family. Travels to the server."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from knowstream.model.attention import Attention, cut, cut_in_mask, scale_scores, share_keys, upload
from knowstream.model.first_gpu import FirstGpu, Prepared
from knowstream.model.line import Line
from knowstream.model.mistakes import NEURONS, PLAIN_WAY, WHOLE_ATTENTION, Lacking, Mistake
from knowstream.model.past import Continuation, NoPast, Past, joined, without_last
from knowstream.model.readout import FrozenNorm
from knowstream.model.tokens import Tokens
from knowstream.model.unembedding import Unembedding

COMPONENTS = ("heads", "attention", "mlp", "residual")  # in the order in which a layer makes them
PIECE = 1024  # tokens of one sequence in one pass, at most; its mask grows with their square
SHORTEST_PIECE = 32
PADDING_PER_PASS = 64  # tokens that cost a CPU about as much as one more pass does
LENS_ROWS = 160  # states at a time: fewer would wait for the weights, more would take memory
SCORED_ROWS = 128  # states that are unembedded at a time
# A GPU computes about 1,000 tokens of an 8B model while Python starts one pass. So there the three
# numbers above are larger by these factors. They are estimates; benchmarks/gpu.py tests them.
GPU_PADDING, GPU_ROWS = 16, 4


def common_length(sequences: list[list[int]]) -> int:
    columns = enumerate(zip(*sequences, strict=False))
    return next((at for at, column in columns if len(set(column)) > 1), min(map(len, sequences)))


def alike_in_length(
    sequences: list[list[int]], per_pass: int = PADDING_PER_PASS
) -> list[list[int]]:
    """Their indices, in groups that are cheaper to read apart than to pad to one length."""
    order = sorted(range(len(sequences)), key=lambda row: len(sequences[row]))
    best: list[tuple[int, list[list[int]]]] = [(0, [])]  # the cost and groups of the first n
    for end, longest in enumerate((len(sequences[row]) for row in order), 1):
        costs = [best[n][0] + per_pass + (end - n) * longest for n in range(end)]
        start = costs.index(min(costs))
        best.append((costs[start], [*best[start][1], sorted(order[start:end])]))
    return best[-1][1]


class Model:
    """`net` is the nnsight model. `trace`, `read` and `extend` start a trace; `keep` and the
    methods from `walk` on are for use inside one, in the order in which the model runs.

    A component is "residual" (a block's output), "attention" or "mlp" (what they add to it), or
    "heads" (what all heads have gathered, side by side, before W_O).
    """

    def __init__(
        self, net: Any, parts: dict[str, Any], line_ends: list[int], blanks: Iterable[int] = ()
    ) -> None:
        self.net = net
        self.embedding, self.norm, self.head = parts["embedding"], parts["norm"], parts["head"]
        self.attentions, self.projections = parts["attention"], parts["projection"]
        self.neurons = parts["activation"]  # empty if the model has none; see `activations`
        self.components = {
            "attention": parts["attention_output"],
            "mlp": parts["mlp_output"],
            "residual": parts["blocks"],
        }
        self.layers = len(parts["blocks"])
        config = self.config
        self.heads, self.width = config.num_attention_heads, config.hidden_size
        self.eager = net.attn_implementation == "eager"
        self.cap = getattr(config, "final_logit_softcapping", None)
        self.logit_scale = getattr(config, "logit_scale", None) or 1  # Cohere
        self.logit_scale /= getattr(config, "logits_scaling", None) or 1  # Granite
        self.output_scale = getattr(config, "residual_multiplier", 1)  # Granite
        self.norms_attention = "Norm" in type(parts["attention_output"][0]._module).__name__
        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * self.layers
        self.windows = [window if kind == "sliding_attention" else None for kind in kinds]
        self.checked: set[str] = set()  # the further checks of check.py that it has passed
        self.told: set[str] = set()  # the `lacks` that jobs have found, and the user was told of
        self.line_ends = line_ends  # the tokens that end a response
        self.blanks = {*blanks}  # and those of white space
        self.batch_tokens = 0  # set by each job, for measurements that batch within a case
        self.opening: list[tuple[list[int], Past]] | None = None  # a job's one cached prefix
        self.beyond: dict[Any, Tensor] = {}  # the edges outside a sliding window: see `Fork`
        self.corrupted: Tensor | None = None  # embeddings: see `with_corruptions`
        self.caches = True  # whether passes may use a key-value cache; remote jobs do not
        self.has_mask = False  # whether the running trace was given a whole attention mask
        self.entered = -1  # the last layer whose attention function that trace has entered
        self.unembedding: Unembedding | None = None
        on_gpu = next(net.parameters()).device.type not in ("cpu", "meta")
        self.padding_per_pass = PADDING_PER_PASS * (GPU_PADDING if on_gpu else 1)
        self.more_rows = GPU_ROWS if on_gpu else 1
        self.precision = ""  # set by the self-check, as are:
        self.blocks_return_tuples = False
        self.shares_keys = False
        self.lacks: set[str] = set()  # what its devices or its server keep from a trace
        self.first_gpu = FirstGpu(self.components, parts["mlp"])
        self.home = torch.device("cpu")  # for indices and masks: the model's device, if it has one

    @property
    def config(self) -> Any:
        """Of a model of images and text, the text side's."""
        return self.net.config.get_text_config()

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.precision or "float32")

    @property
    def sees_all_heads(self) -> bool:
        """A trace does not under tensor parallelism."""
        return WHOLE_ATTENTION not in self.lacks

    @property
    def activations(self) -> list[Any]:
        """Each layer's module whose output is its MLP's neurons."""
        if not self.neurons:
            raise Lacking(NEURONS)
        modules = Prepared(self.neurons)
        modules.prepare = lambda layer: self.first_gpu.prepare(layer, "neurons")
        return modules

    def line(self, case: Tokens, max_new_tokens: int) -> Line:
        """A response that is yet to be written."""
        return Line(case.runs, case.ends or self.line_ends, max_new_tokens, self.blanks)

    def trace(self, batch: Any = None, **others: Any) -> Any:
        """An nnsight trace of one forward pass. In the fast way it makes no logits, since `score`
        unembeds only the rows that it needs."""
        if others or not hasattr(batch, "inputs"):
            raise Mistake(f"Write `with model.trace(batch):`, which holds the prompts. {PLAIN_WAY}")
        beyond = getattr(batch, "beyond", {})
        self.beyond = {window: upload(edges, self.home) for window, edges in beyond.items()}
        inputs, self.entered = batch.inputs(), -1
        self.has_mask = getattr(inputs.get("attention_mask"), "ndim", 0) == 4
        inputs["input_ids"] = inputs["input_ids"].clamp(min=0)
        inputs |= {name: upload(t, self.home) for name, t in inputs.items() if torch.is_tensor(t)}
        # An empty tensor would be put on the first GPU, and could not index a state on the last.
        kept = getattr(batch, "logits_to_keep", slice(0))
        return self.net.trace(**inputs, logits_to_keep=kept)

    def read(self, sequences: list[list[int]], during: Callable[[], None] | None = None) -> Past:
        """Run the tokens that come before a measurement. Their common beginning runs only once,
        and within a job the next batch takes what it can of that.

        `during` is called inside each trace, to intervene. The next batch may intervene otherwise,
        so then nothing is kept for it.
        """
        opening, past = sequences[0][: common_length(sequences)], Past([], [0])
        kept = [] if during or self.opening is None else self.opening
        for earlier, its_past in kept:
            past = its_past.without_last(len(earlier) - common_length([opening, earlier]))
        past = self.extend_by_pieces(past, [opening], during)
        if past.width:
            kept[:] = [(opening, past)]
        groups = alike_in_length(sequences, self.padding_per_pass)
        pasts = [
            self.extend_by_pieces(past.rows([0] * len(rows)), [sequences[r] for r in rows], during)
            for rows in groups
        ]
        return joined(pasts, groups) if len(groups) > 1 else pasts[0]

    @property
    def piece(self) -> int:
        """The most tokens of one sequence that the fast way reads in one pass."""
        return max(min(self.batch_tokens or PIECE, PIECE), SHORTEST_PIECE)

    def stops(self, past: Past, sequences: list[list[int]]) -> list[int]:
        """Where to stop on the way from `past` to the end, so that memory stays bounded. A stop is
        the number of tokens that every sequence still has after it, so the last one is 0."""
        fewest = min(len(ids) - done for ids, done in zip(sequences, past.lengths, strict=True))
        return [*range(0, max(fewest, 1), self.piece)][::-1]

    def extend_by_pieces(
        self, past: Past, sequences: list[list[int]], during: Callable[[], None] | None = None
    ) -> Past:
        for left in self.stops(past, sequences):
            past = self.extend(past, without_last(sequences, left), during)
        return past

    def pieces(self, past: Past, sequences: list[list[int]]) -> Iterator[Continuation]:
        """What is left of these sequences: one batch, or for long ones several. The trace of each
        must end with `keep`."""
        for left in self.stops(past, sequences):
            batch = past.then(without_last(sequences, left))
            batch.followed = left > 0
            yield batch
            past = batch.after or past

    def keep(self, batch: Continuation) -> None:
        """Hand on the keys and values of a piece to the next, if there is one."""
        if batch.followed:
            batch.after = batch.absorbed(self.net.output.past_key_values)

    def extend(
        self, past: Past, sequences: list[list[int]], during: Callable[[], None] | None = None
    ) -> Past:
        """The past of these whole sequences, which begin with `past`."""
        if [len(ids) for ids in sequences] == past.lengths:
            return past
        batch, caches = past.then(sequences), []
        with self.trace(batch):
            self.corrupt(batch.ids)
            if during is not None:
                during()
            caches.append(self.net.output.past_key_values)
        return batch.absorbed(caches.pop())

    def with_corruptions(self, cases: list[Tokens]) -> dict[Tokens, list[int]]:
        """Each case's prompt, in which the n-th corrupted token has the id -n. Its embedding is
        kept in `corrupted`, from where `corrupt` puts it in."""
        prompts, states, count = {case: [*case.prompt] for case in cases}, [], 0
        if corruptions := [(case, *case.corruption) for case in cases if case.corruption]:
            ids = [case.prompt[p] for case, positions, *_ in corruptions for p in positions]
            embeddings = self.embed(ids)
            for case, positions, change, arguments in corruptions:
                clean = embeddings[count : count + len(positions)]
                if change and "embedded" in arguments:
                    arguments = arguments | {"embedded": self.embed([*arguments["embedded"]])}
                changed = change(clean.clone(), **arguments) if change else clean
                states.append(changed.to(clean).expand_as(clean))
                for position in positions:
                    count += 1
                    prompts[case][position] = -count
        self.corrupted = torch.cat(states) if states else None
        return prompts

    def embed(self, ids: list[int]) -> Tensor:
        """(token, d_model). A remote job can call a module only inside a trace."""
        embeddings = []
        with self.trace(NoPast(1).then([[0]])):
            device = self.embedding.output.device
            embeddings.append(self.embedding(torch.tensor(ids, device=device)))
        return embeddings[0]

    def corrupt(self, ids: Tensor) -> None:
        if self.corrupted is not None and (changed := ids < 0).any():
            rows, columns, which = self.index(
                [*changed.nonzero().T.tolist(), (-1 - ids[changed]).tolist()]
            )
            self.embedding.output[rows, columns] = self.corrupted[which]

    def index(self, numbers: Any) -> Tensor:
        """Whole numbers as a tensor that can index any activation without a wait."""
        return upload(torch.as_tensor(numbers, dtype=torch.long), self.home)

    def stack(self, tensors: list[Tensor], dim: int = 0) -> Tensor:
        """torch.stack, also for tensors from layers on several devices."""
        return torch.stack([tensor.to(tensors[-1].device) for tensor in tensors], dim)

    def walk(self, first: int = 0) -> Iterator[int]:
        """The layers from `first` on. Like `range`, but it prepares each one's attention."""
        for layer in range(first, self.layers):
            self.first_gpu.begin()
            if self.shares_keys and self.caches:
                share_keys(self.enter(layer))
            if self.windows[layer] in self.beyond:
                self.cut(layer, self.beyond[self.windows[layer]])
            yield layer
            self.first_gpu.prepare(layer, "residual")
        self.beyond = {}

    def enter(self, layer: int) -> Any:
        """A layer's attention module, for code that goes inside its attention function."""
        if not self.sees_all_heads:
            raise Lacking(WHOLE_ATTENTION)
        self.entered = layer
        return self.attentions[layer]

    def attention(self, layer: int) -> Attention:
        return Attention(self.enter(layer), self.eager, self.heads, layer)

    def cut(self, layer: int, edges: Tensor) -> None:
        """Knock out `edges`, booleans (batch, query, key) or (batch, head, query, key)."""
        edges = edges[:, None] if edges.ndim == 3 else edges
        suits_mask = self.sees_all_heads or edges.shape[1] == 1
        if self.has_mask and layer > self.entered and suits_mask:
            cut_in_mask(self.attentions[layer], edges)
        else:
            cut(self.enter(layer), self.eager, self.heads, edges)

    def scale_scores(self, layer: int, edges: Tensor, factor: float | Tensor) -> None:
        """Multiply the scores on `edges` before the softmax. A tensor of factors has to broadcast
        to (batch, head, query, key)."""
        scale_scores(self.enter(layer), self.eager, self.heads, edges, factor)

    def output(self, component: str, layer: int) -> Tensor:
        """(batch, query, d_model). Changing it in place changes the rest of the pass."""
        self.first_gpu.prepare(layer, component)
        if component == "heads":
            return self.projections[layer].input
        output = self.components[component][layer].output
        return output[0] if isinstance(output, tuple) else output

    def replace(self, component: str, layer: int, value: Tensor) -> None:
        """After `output`: put another tensor in its place. Gradients need that, since autograd may
        have kept the old one."""
        if component == "heads":
            self.projections[layer].input = value
            return
        module = self.components[component][layer]
        output = module.output
        module.output = (value, *output[1:]) if isinstance(output, tuple) else value

    def gate(self, layer: int, gates: Tensor) -> tuple[Tensor, Tensor]:
        """Multiply what each head has gathered by its number in `gates`, at every token. Returns
        W_O's input before and after that, as (row, query, head * d_head)."""
        before = self.projections[layer].input
        by_head = before.unflatten(-1, (self.heads, -1)) * upload(gates, before.device)[:, None]
        self.projections[layer].input = after = by_head.flatten(-2).to(before.dtype)
        return before, after

    def project(self, layer: int, gathered: Tensor) -> Tensor:
        """W_O times each (..., head * d_head) vector, without the bias, in float32.

        A remote job cannot read weights, so this calls the projection. A row of zeros gives its
        bias, and the inputs are scaled up so that in 16 bits they outweigh it.
        """
        inputs = gathered.flatten(0, -2)
        scale = inputs.abs().amax(1, keepdim=True).clamp(min=1e-30) / 16
        padded = torch.nn.functional.pad(inputs / scale, (0, 0, 0, 1))
        projected = self.projections[layer](padded.to(self.dtype)).float()
        projected = (projected[:-1] - projected[-1]) * scale.to(projected.device)
        return projected.unflatten(0, gathered.shape[:-1])

    def written(self, layer: int, gathered: Tensor) -> Tensor:
        """What each head adds to the attention's output, without any bias. `gathered` holds the
        parts of all that one token gathers, (part, head, d_head). Returns (part, head, d_model)."""
        alone = torch.eye(self.heads, device=gathered.device)[:, :, None] * gathered[:, None]
        written = self.project(layer, alone.flatten(2))
        if not self.norms_attention:
            return written
        whole = self.projections[layer](gathered.sum(0).view(1, -1).to(self.dtype))
        return FrozenNorm(self.components["attention"][layer], whole)(written)

    def readout(self, states: Tensor, tokens: list[int]) -> tuple[Tensor, Tensor]:
        """For the last layer's states (n, d_model) and a token for each: the `vectors` and `biases`
        with which that token's logit is `vector . state + bias`, before any soft cap."""
        norm = FrozenNorm(self.norm, states.to(self.dtype))
        rows, biases = (t.to(norm.bias) for t in self.unembedding_for(states).of_tokens(tokens))
        biases = biases + (rows * norm.bias).sum(1)
        return norm.reading(rows) * self.logit_scale, biases * self.logit_scale

    def lens(self, states: list[Tensor]) -> Iterator[Tensor]:
        """The logit lens: each (row, d_model) state's logits, as if it were the last layer's."""
        stacked = self.stack(states)
        for some in stacked.split(max(self.more_rows * LENS_ROWS // stacked.shape[1], 1)):
            yield from self.unembed(self.norm(some))

    def resume(self, layer: int, residual: Tensor) -> None:
        """Skip the blocks up to and including `layer`, whose output is given."""
        unused = residual.new_zeros(0)
        for index, block in enumerate(self.components["residual"][: layer + 1]):
            output = residual if index == layer else unused
            block.skip((output,) if self.blocks_return_tuples else output)

    def unembed(self, normalised: Tensor) -> Tensor:
        """Logits in float32, with the model's scale and soft cap."""
        if self.dtype == torch.float32:
            return self.scaled(self.head(normalised).float())
        return self.scaled(self.unembedding_for(normalised)(normalised))

    def unembedding_for(self, states: Tensor) -> Unembedding:
        if self.unembedding is None:
            self.unembedding = Unembedding(self.head, states.detach().to(self.dtype))
        return self.unembedding

    def scaled(self, logits: Tensor) -> Tensor:
        """From the output of the model's head, the logits that its softmax gets."""
        logits = logits if self.logit_scale == 1 else logits * self.logit_scale
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits

    def logprob(self, normalised: Tensor, tokens: Tensor) -> Tensor:
        """The log-probability of one token for each state (..., d_model)."""
        logprobs = self.unembed(normalised).log_softmax(-1)
        return logprobs.gather(-1, tokens[..., None].to(logprobs.device))[..., 0]

    def score(self, batch: Any, targets: list[list[int]] | None = None) -> Tensor:
        """log p(answer) of each variant; or log p(target) of each row or branch that ends in it."""
        if not targets and batch.answers is None:  # an early piece of a long prompt
            return torch.zeros(len(batch.ends), device=self.home)
        return self.by_token(batch, targets, self.logprob).sum(1)

    def margins(self, batch: Any, rivals: list[int]) -> Tensor:
        """Each variant's logit of its answer's last token, minus that of a rival in its place."""
        rows, columns = self.index([(row, end - 1) for row, end in batch.ends]).T
        states = self.norm.output[rows, columns]
        logits = []
        for tokens in ([answer[-1] for answer in batch.answers], rivals):
            vectors, biases = self.unembedding_for(states).of_tokens(tokens)
            logits.append(self.scaled((states.to(vectors) * vectors).sum(1) + biases))
        return logits[0] - logits[1]

    def score_tokens(self, batch: Any) -> Tensor:
        """(variant, token, 2): the log-probability of each token of the answer, and that of the
        likeliest token in its place. After a shorter answer's end, both are 0."""

        def with_best(normalised: Tensor, tokens: Tensor) -> Tensor:
            logprobs = self.unembed(normalised).log_softmax(-1)
            written = logprobs.gather(1, tokens[:, None].to(logprobs.device))
            return torch.cat([written, logprobs.amax(1, keepdim=True)], 1)

        return self.by_token(batch, None, with_best)

    def distributions(self, batch: Any) -> Tensor:
        """(variant, token, vocabulary): the log-probability of every token, in each place of the
        answer. After a shorter answer's end, all are 0."""
        return self.by_token(batch, None, lambda states, _: self.unembed(states).log_softmax(-1))

    def by_token(self, batch: Any, targets: list[list[int]] | None, measure: Callable) -> Tensor:
        """(target, token, ...) from `measure(states, tokens)`."""
        if self.beyond:
            raise RuntimeError("A Fork's trace has to go through all layers with model.walk().")
        places = self.scored_places(batch.ends, targets) if targets else batch.scored_places
        rows, columns, tokens, owners, offsets = places
        states, at_once = self.norm.output[rows, columns], self.more_rows * SCORED_ROWS
        each = torch.cat([*map(measure, states.split(at_once), tokens.split(at_once))])
        longest = max(map(len, targets or batch.answers))
        by_target = each.new_zeros(len(batch.ends), longest, *each.shape[1:])
        by_target[owners, offsets] = each
        return by_target

    def scored_places(self, ends: list[tuple[int, int]], targets: list[list[int]]) -> Tensor:
        """For each token of each target: the row and column that predict it, its id, its target's
        index, and its place in the target."""
        if not all(targets):
            raise Mistake("To score a Variant, give it an `answer`.")
        places = [
            (row, end - len(target) + offset, token, owner, offset)
            for owner, ((row, end), target) in enumerate(zip(ends, targets, strict=True))
            for offset, token in enumerate(target)
        ]
        return self.index(places).T
