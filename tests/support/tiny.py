"""Tiny random models of every supported family, with tokenizers trained on the spot."""

import functools
import os
from pathlib import Path

import tokenizers
import torch
import transformers
from tokenizers import decoders, pre_tokenizers, processors

from knowstream.build.sources import read_sources
from knowstream.cases.documents import SAMPLE
from knowstream.cases.prompts import DEFAULT_TEMPLATE

VOCABULARY = 900
CHAT = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
GROUPED = {"num_key_value_heads": 2}
ODD_HEADS = {**GROUPED, "head_dim": 12}  # not width / heads
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
SOME_WINDOWS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"] * 2}
GRANITE_SCALES = {"residual_multiplier": 0.4, "logits_scaling": 1.5, "embedding_multiplier": 2.0}
GRANITE_SCALES |= {"attention_multiplier": 0.2}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 8}
VISION |= {"num_attention_heads": 2, "patch_size": 4}
# Models of images and text: the type of their text side, and their other settings.
WITH_VISION = {
    "gemma3": ("gemma3_text", {"mm_tokens_per_image": 4}),
    "mistral3": ("mistral", {}),
}
# Model type, tokenizer, settings. Twelve layers are more than the windows of 04 and 05 cover.
FAMILIES = {
    "llama-3": (
        "llama",
        "bytes+bos",
        {**ODD_HEADS, "num_hidden_layers": 12, "rope_parameters": LLAMA_3_ROPE},
    ),
    "gpt-2": ("gpt2", "bytes", {"num_hidden_layers": 12, "scale_attn_by_inverse_layer_idx": True}),
    "llama-2": ("llama", "pieces", {"attention_bias": True, "mlp_bias": True}),
    "qwen-2.5": (
        "qwen2",
        "bytes",
        {**GROUPED, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2},
    ),
    "qwen-3": ("qwen3", "bytes", ODD_HEADS),
    "mistral": ("mistral", "pieces", {**GROUPED, "sliding_window": 40}),
    "gemma-2": (
        "gemma2",
        "pieces",
        {
            **ODD_HEADS,
            "sliding_window": 9,
            "query_pre_attn_scalar": 7,
            "tie_word_embeddings": False,  # or it only ever repeats its last token
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 4.0,
        },
    ),
    "phi-2": ("phi", "bytes", {}),
    "phi-3": ("phi3", "pieces", {**GROUPED, "sliding_window": 40}),
    "gpt-neox": ("gpt_neox", "bytes", {}),
    "gpt-j": ("gptj", "bytes", {"rotary_dim": 4}),
    "exaone-4": ("exaone4", "bytes", {**GROUPED, **SOME_WINDOWS}),
    "gemma-3": ("gemma3", "pieces", {**ODD_HEADS, **SOME_WINDOWS, "tie_word_embeddings": False}),
    "mistral-3": ("mistral3", "bytes+bos", {**ODD_HEADS, "tie_word_embeddings": False}),
    "granite": ("granite", "bytes", {**GROUPED, **GRANITE_SCALES}),
    "cohere": (
        "cohere",
        "bytes+bos",
        {**GROUPED, "logit_scale": 0.6, "tie_word_embeddings": False},
    ),
    "mixtral": ("mixtral", "pieces", {**GROUPED, **EXPERTS}),
    "qwen-3-moe": (
        "qwen3_moe",
        "bytes",
        {**ODD_HEADS, **EXPERTS, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
    ),
    "gpt-oss": ("gpt_oss", "bytes", {**ODD_HEADS, **EXPERTS, "sliding_window": 9}),
}
DENSE = [name for name, (*_, settings) in FAMILIES.items() if "num_local_experts" not in settings]


@functools.cache
def tokenizer(style):
    """`bytes` is GPT-2's kind, `bytes+bos` Llama 3's, and `pieces` SentencePiece's."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    if style == "pieces":
        inner.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Metaspace(prepend_scheme="first"),
                pre_tokenizers.Split("\n", "isolated"),
            ]
        )
        inner.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [chr(code) for code in range(33, 127)]
    else:
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["</s>", "<s>", "<turn>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    texts = [(SAMPLE / "passages.jsonl").read_text(encoding="utf-8"), DEFAULT_TEMPLATE * 5]
    inner.train_from_iterator(texts, trainer)
    if style != "bytes":
        inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=CHAT
    )


def build(model_type, draw=0, **settings):
    """No norm is 1 and no bias 0, and attention is far from even, so forgetting one shows."""
    shape = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 4}
    shape["n_inner" if model_type in ("gpt2", "gptj") else "intermediate_size"] = 48
    ids = {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": None, "vocab_size": VOCABULARY}
    settings = {**shape, **ids, "max_position_embeddings": 512, **settings}
    torch.manual_seed(draw)
    auto = transformers.AutoModelForCausalLM
    if model_type in WITH_VISION:
        auto, (text_type, more) = transformers.AutoModelForImageTextToText, WITH_VISION[model_type]
        text = {**settings, "model_type": text_type}
        settings = {"text_config": text, "vision_config": dict(VISION), **more}
        settings["tie_word_embeddings"] = False
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            else:
                parameter.normal_(std=0.5 if "embed" in name or "wte" in name else 0.2)
    assert model.num_parameters() < 2_000_000
    return model.eval()


def save(folder, family, **changes):
    model_type, style, settings = FAMILIES[family]
    build(model_type, **{**settings, **changes}).save_pretrained(folder)
    tokenizer(style).save_pretrained(folder)
    return folder


def save_adapter(folder, base):
    """A LoRA adapter that changes every linear layer of the model `base`."""
    import peft

    settings = {"target_modules": "all-linear", "init_lora_weights": False, "lora_dropout": 0.5}
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(1)
    peft.get_peft_model(model, peft.LoraConfig(r=2, **settings)).save_pretrained(folder)
    return folder


def sample_facts():
    return read_sources(["sample"])[1].facts


def publish(name, family, **changes):
    """Put a model on the test server's stand-in for the Hub."""
    save(Path(os.environ["KNOWSTREAM_TEST_HUB"]) / name, family, **changes)
    return name
