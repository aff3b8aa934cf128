"""The commands that made `fixtures/runs-3520f13.zip`. Between them they run all 15 scripts."""

from collections import Counter
from contextlib import contextmanager

import torch

from knowstream.model.load import load

SAMPLE = "build-passages --dataset sample --max-new-tokens 3 --ner none"
TRACED = "causal-tracing --samples 2 --limit 1 --kind fact"
COMMANDS = {
    "sample": [
        f"{SAMPLE} --limit 5",
        "attention-flow",
        "attention-flow --by right",
        "saliency",
        "saliency --method ablation --limit 1",
        "saliency --method gradient_summed",
        "knockout",
        "knockout --edge context>last --window 3 --target internal --limit 2",
        TRACED,
        f"{TRACED} --corrupt-context --noise-std 0.5 --roles last_subject",
        f"{TRACED} --method attribution",
        "kape --lowest 0.2",
        "deactivate",
        "logit-lens",
        "heads",
        "heads --measure flow",
        "heads --measure saliency",
        "heads --measure ablation --limit 1",
        "heads --rank-by flow --top-heads 2",
        "patching --limit 2",
        "logit-lens --untrained",
    ],
    "passages": [
        f"{SAMPLE} --limit 3 --passages 3",
        "many-passages",
        "attention-flow",
        "knockout",
        "sources --limit 1 --remove 1",
    ],
    "dial": [
        "dial --select effect --lowest 0.1 --cases {facts} --max-new-tokens 3",
        "gates --steps 1",
        "peers --strength 0.5",
    ],
}


def commands(name, run, model, facts):
    """Each command of one run: its text, and the arguments of `knowstream`."""
    for command in COMMANDS[name]:
        words = [word.format(facts=facts) for word in command.split()]
        yield command, [*words, "--run", str(run), "--model", str(model)]


@contextmanager
def counting_passes():
    """Counts the model's forward passes, and the tokens that go through a layer."""
    load.cache_clear()  # so that the model's self-check counts, whatever ran before
    counts = Counter(passes=0, layer_tokens=0)

    def count(module, inputs, output):
        if type(module).__name__ == "LlamaModel":
            counts["passes"] += 1
        if type(module).__name__ == "LlamaMLP":
            counts["layer_tokens"] += output.shape[:-1].numel()

    with torch.nn.modules.module.register_module_forward_hook(count):
        yield counts
