"""Model families: what their config.json means, and what their tensors are called."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

Settings = dict[str, Any]

LLAMA_NAMES = {
    "embedding": "model.embed_tokens",
    "final_norm": "model.norm",
    "head": "lm_head",
    "layer": "model.layers.{}",
    "attention_norm": "input_layernorm",
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "o": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}

# What transformers assumes for a key that config.json leaves out.
LLAMA_DEFAULTS = {
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
}
QWEN_DEFAULTS = LLAMA_DEFAULTS | {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


@dataclasses.dataclass(frozen=True)
class Family:
    """`traits` gives what the family has that a bias-free Llama has not, from its settings."""

    defaults: Mapping[str, Any]
    traits: Callable[[Settings], Settings]
    names: Mapping[str, str] = dataclasses.field(default_factory=lambda: LLAMA_NAMES)

    def module(self, path: str) -> str:
        """The name, less its `.weight`, of the part at `path`, such as "layers.3.q"."""
        *layer, part = path.split(".")
        return f"{self.names['layer'].format(layer[1])}.{self.names[part]}" if layer else self.names[part]


def _llama(s: Settings) -> Settings:
    return {"qkv_bias": s["attention_bias"], "o_bias": s["attention_bias"], "biased_mlp": s["mlp_bias"]}


def _mistral(s: Settings) -> Settings:
    return {"window": s["sliding_window"]}


def _qwen2(s: Settings) -> Settings:
    window = s["sliding_window"] if s["use_sliding_window"] else None
    return {"qkv_bias": True, "window": window, "slides": lambda layer: layer >= s["max_window_layers"]}


def _qwen3(s: Settings) -> Settings:
    return _qwen2(s) | {"qkv_bias": s["attention_bias"], "o_bias": s["attention_bias"], "qk_norm": True}


FAMILIES = {
    "llama": Family(LLAMA_DEFAULTS, _llama),
    "mistral": Family(
        LLAMA_DEFAULTS
        | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
        _mistral,
    ),
    "qwen2": Family(QWEN_DEFAULTS, _qwen2),
    "qwen3": Family(QWEN_DEFAULTS | {"head_dim": 128}, _qwen3),
}
