"""Model folders in the hub's format, and the mapping that fits their tensors to our model."""

import json
from pathlib import Path

import numpy as np

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.checkpoint import WeightMap, WeightRule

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
    stored = dtx.checkpoint.open(folder)
    prefix = "transformer." if "transformer.wte.weight" in stored else ""
    dtx.checkpoint.load(model, stored, mapping=mapping(config, prefix), ignore="lm_head")


def mapping(config, prefix="transformer."):
    """For `load` and `export`. Our attention has a dim for its heads. Some folders store no `prefix`."""
    width, block = config["n_embd"], f"{prefix}h.*."
    by_head = (config["n_head"], width // config["n_head"])
    return WeightMap(
        ("words", f"{prefix}wte.weight"),
        ("positions", f"{prefix}wpe.weight"),
        ("norm.*", f"{prefix}ln_f.*"),
        ("blocks.*.attention_norm.*", f"{block}ln_1.*"),
        WeightRule(
            "blocks.*.attention.qkv_weight",
            f"{block}attn.c_attn.weight",
            shapes=((width, 3, *by_head), (width, -1)),
        ),
        WeightRule("blocks.*.attention.qkv_bias", f"{block}attn.c_attn.bias", shapes=((3, *by_head), (-1,))),
        WeightRule(
            "blocks.*.attention.out_weight",
            f"{block}attn.c_proj.weight",
            shapes=((*by_head, width), (-1, width)),
        ),
        ("blocks.*.attention.out_bias", f"{block}attn.c_proj.bias"),
        ("blocks.*.mlp_norm.*", f"{block}ln_2.*"),
        ("blocks.*.mlp.up_*", f"{block}mlp.c_fc.*"),
        ("blocks.*.mlp.down_*", f"{block}mlp.c_proj.*"),
    )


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
