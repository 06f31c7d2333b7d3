"""The models whose insides are recorded from transformers, in data/hooks.npz."""

import numpy as np
from checkpoints import write_variant

TOKENS = np.random.default_rng(0).integers(256, size=(1, 10))
MASKED = "qwen3"
# Each one's checkpoint, and its changes. Windows are shorter than the tokens.
CASES = {
    MASKED: ("qwen3", {}),
    "gemma2": (
        "gemma3",
        {"model_type": "gemma2", "sliding_window": 4, "attn_logit_softcapping": 1.5, "rope_parameters": None},
    ),
    "gpt2": ("gpt2", {}),
    "gpt-neox": ("gpt-neox", {}),
    "olmo3": ("olmo3", {"sliding_window": 4}),
    "gpt-oss": ("gpt-oss", {"sliding_window": 4}),
    "qwen2-moe": ("qwen2-moe", {"sliding_window": 4}),
    "granite-moe": ("granite-moe", {}),
}


def every_other_key(queries, keys):
    return (queries - keys) % 2 == 0


def write_case(folder, name):
    base, settings = CASES[name]
    return write_variant(folder, base, settings, drop_tensors="[qk]_norm" if name == "gemma2" else "^$")
