"""A model that is set by hand to write a fixed text."""

import copy
from itertools import pairwise

import torch

import tiny
from helpers import write_rows

ROW = {
    "id": "a",
    "question": "Where?",
    "passage": "It is ruled from Oslo, a city.",
    "answers": ["Oslo"],
}


def reciting(folder, *words, stop=()):
    """A model that goes on after a colon with these tokens. Only its generation_config.json knows
    that the words in `stop` end a text. Returns the arguments that run it on one question."""
    tokenizer = copy.deepcopy(tiny.tokenizer("bytes"))
    tokenizer.add_tokens(
        [word for word in words if word.isdigit() or len(tokenizer.tokenize(word)) > 1]
    )
    model = tiny.build("llama", vocab_size=len(tokenizer))
    chain = [tokenizer.encode(word)[0] for word in (":", *words)]
    with torch.no_grad():
        for axis, (token, following) in enumerate(pairwise(chain)):
            model.model.embed_tokens.weight[token, axis] = 200
            model.lm_head.weight[following, axis] = 3
    model.generation_config.eos_token_id = [0, *(tokenizer.encode(word)[0] for word in stop)]
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    file = write_rows(folder / "mine.jsonl", [ROW])
    return "--run", folder / "run", "--model", folder / "model", "--cases", file
