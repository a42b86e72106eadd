"""Model folders in the hub's format, and the views that fit their tensors to our model."""

import json
from pathlib import Path

import numpy as np

import paddle_dtensor_ext as dtx

from .text import WordTokenizer

# Five heads, an odd MLP and this vocabulary split unevenly over 2, 3 and 4 ranks.
SMALL_CONFIG = {
    "vocab_size": len(WordTokenizer.WORDS),
    "n_positions": 32,
    "n_embd": 40,
    "n_head": 5,
    "n_inner": 157,
    "n_layer": 2,
    "layer_norm_epsilon": 1e-5,
}


def find_folder(model):
    """The folder of `model`: itself, or a hub model's after downloading what is needed."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(
            model,
            allow_patterns=[
                "config.json",
                "tokenizer.json",
                "model*.safetensors",
                "model.safetensors.index.json",
            ],
        )
    )


def read_config(folder):
    config = json.loads(Path(folder, "config.json").read_text(encoding="utf-8"))
    expected = {
        "model_type": "gpt2",
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
    }
    for key, value in expected.items():
        if config.get(key, value) != value:
            raise ValueError(f"{folder} has {key}={config[key]!r}; this example runs only {value!r}.")
    return config


def load(model, folder, config):
    """Each rank reads only its own part of each tensor, straight into the parameter."""
    dtx.checkpoint.load(model, views(dtx.checkpoint.open(folder), config))


def views(checkpoint, config):
    """Our parameter names, each with a lazy view of the stored tensor. Nothing is read here."""
    stored = {key.removeprefix("transformer."): tensor for key, tensor in checkpoint.items()}
    width, heads = config["n_embd"], config["n_head"]
    by_head = (heads, width // heads)
    result = {
        "words": stored["wte.weight"],
        "positions": stored["wpe.weight"],
        "norm.weight": stored["ln_f.weight"],
        "norm.bias": stored["ln_f.bias"],
    }
    for index in range(config["n_layer"]):
        ours, theirs = f"blocks.{index}.", f"h.{index}."
        result |= {
            ours + "attention_norm.weight": stored[theirs + "ln_1.weight"],
            ours + "attention_norm.bias": stored[theirs + "ln_1.bias"],
            ours + "attention.qkv_weight": stored[theirs + "attn.c_attn.weight"].reshape(
                (width, 3, *by_head)
            ),
            ours + "attention.qkv_bias": stored[theirs + "attn.c_attn.bias"].reshape((3, *by_head)),
            ours + "attention.out_weight": stored[theirs + "attn.c_proj.weight"].reshape((*by_head, width)),
            ours + "attention.out_bias": stored[theirs + "attn.c_proj.bias"],
            ours + "mlp_norm.weight": stored[theirs + "ln_2.weight"],
            ours + "mlp_norm.bias": stored[theirs + "ln_2.bias"],
            ours + "mlp.up_weight": stored[theirs + "mlp.c_fc.weight"],
            ours + "mlp.up_bias": stored[theirs + "mlp.c_fc.bias"],
            ours + "mlp.down_weight": stored[theirs + "mlp.c_proj.weight"],
            ours + "mlp.down_bias": stored[theirs + "mlp.c_proj.bias"],
        }
    return result


def small_weights():
    """Seeded random arrays for SMALL_CONFIG, under the hub's names."""
    width, inner = SMALL_CONFIG["n_embd"], SMALL_CONFIG["n_inner"]
    shapes = {
        "wte.weight": (SMALL_CONFIG["vocab_size"], width),
        "wpe.weight": (SMALL_CONFIG["n_positions"], width),
    }
    layers = {"ln_f": (width,)}
    for index in range(SMALL_CONFIG["n_layer"]):
        layers |= {
            f"h.{index}.ln_1": (width,),
            f"h.{index}.attn.c_attn": (width, 3 * width),
            f"h.{index}.attn.c_proj": (width, width),
            f"h.{index}.ln_2": (width,),
            f"h.{index}.mlp.c_fc": (width, inner),
            f"h.{index}.mlp.c_proj": (inner, width),
        }
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    random = np.random.default_rng(0)
    return {
        name: random.normal(1.0 if "ln_" in name and name.endswith("weight") else 0.0, 0.1, shape).astype(
            "float32"
        )
        for name, shape in shapes.items()
    }


def write_small_model(folder):
    Path(folder, "config.json").write_text(json.dumps(SMALL_CONFIG))
    dtx.checkpoint.export(small_weights(), Path(folder, "model.safetensors"))
