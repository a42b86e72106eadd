"""Llama folders in the hub's format."""

import json
from pathlib import Path

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.checkpoint import WeightMap, WeightRule

HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Its 6 heads, 3 key heads and other sizes split unevenly over 2, 3 or 4 ranks.
SMALL_CONFIG = {
    "vocab_size": 131,
    "hidden_size": 48,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
}
# The hub's linear layers are stored transposed.
HUB = WeightMap(
    WeightRule("*_proj.weight", "model.*_proj.weight", transpose=True),
    WeightRule("lm_head.weight", "lm_head.weight", transpose=True, tied="model.embed_tokens.weight"),
    ("*", "model.*"),
)
PADDLENLP = WeightMap(("lm_head.weight", "lm_head.weight"), ("*", "llama.*"))


def find_folder(model):
    """The folder of `model`: itself, or a hub model's after downloading what is needed."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    files = ["config.json", "tokenizer.json", "model*.safetensors", "model.safetensors.index.json"]
    return Path(snapshot_download(model, allow_patterns=files))


def read_config(folder):
    config = json.loads(Path(folder, "config.json").read_text(encoding="utf-8"))
    expected = {"model_type": "llama", "hidden_act": "silu", "rope_scaling": None, "attention_bias": False}
    for key, value in (expected | {"mlp_bias": False}).items():
        if config.get(key, value) != value:
            raise ValueError(f"{folder} has {key}={config[key]!r}; this example runs only {value!r}.")
    return config


def load(model, folder):
    """Each rank reads only its own part of each tensor."""
    dtx.checkpoint.load(model, folder, mapping=HUB)
