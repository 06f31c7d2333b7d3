"""Model families: what each one's config.json means, and how its tensors are stored."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from jaxllm.checkpoint import naming

Settings = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Family:
    """The differences from a Llama without biases.

    `defaults` are what the family's own code assumes for keys that config.json leaves out, and `aliases` give
    Llama's word for the family's. `layer(settings, index)` returns fields of a LayerConfig or of its Scoring,
    `slides`, and `rope_parameters`; `model(settings)` returns fields of the Config.
    """

    defaults: Mapping[str, Any]
    layer: Callable[[Settings, int], Settings]
    model: Callable[[Settings], Settings] = lambda _: {}
    names: Mapping[str, str] = dataclasses.field(default_factory=naming.LLAMA.copy)
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    eos_token_ids: tuple[int, ...] = ()  # Those that only the family's own code knows.
    norm_offset: float = 0.0  # Added to a norm's stored weight.
    transposed: bool = False  # A layer's float matrices are stored as [inputs, outputs].
    fused_by_kv_head: bool = False  # The fused tensor has each KV head's queries, key and value in turn.


def _attention_bias(s: Settings, _: int) -> Settings:
    return {"qkv_bias": s["attention_bias"], "o_bias": s["attention_bias"]}


def _llama(s: Settings, index: int) -> Settings:
    return _attention_bias(s, index) | {"mlp_bias": s["mlp_bias"]}


def _windowed(s: Settings, _: int) -> Settings:
    return {"window": s["sliding_window"], "slides": True}


def _qwen1(s: Settings, _: int) -> Settings:
    ntk = {"rope_type": "stepped_ntk", "original_max_position_embeddings": s["seq_length"]}
    return {
        "mlp_size": s["intermediate_size"] // 2,
        "qkv_bias": True,
        **dict.fromkeys(("o_bias", "mlp_bias"), not s["no_bias"]),
        "log_n_base": s["seq_length"] if s["use_logn_attn"] else None,
        "rope_parameters": ntk if s["use_dynamic_ntk"] else {},
    }


def _qwen2(s: Settings, index: int) -> Settings:
    window = s["sliding_window"] if s["use_sliding_window"] else None
    return {"qkv_bias": True, "window": window, "slides": index >= (s["max_window_layers"] or 0)}


def _qwen3(s: Settings, index: int) -> Settings:
    return _qwen2(s, index) | _attention_bias(s, index) | {"qk_norm": True}


def _gemma(s: Settings, index: int) -> Settings:
    return _attention_bias(s, index) | {
        "out_norms": True,
        "scale": s["query_pre_attn_scalar"] ** -0.5,
        "soft_cap": s["attn_logit_softcapping"],
        "window": s["sliding_window"],
        "slides": (index + 1) % s["sliding_window_pattern"] != 0,
        "qk_norm": s["model_type"] == "gemma3_text",
    }


def _gemma_model(s: Settings) -> Settings:
    return {"embedding_scale": math.sqrt(s["hidden_size"]), "logit_cap": s["final_logit_softcapping"] or None}


def _gpt2(s: Settings, index: int) -> Settings:
    scale = (s["hidden_size"] // s["num_attention_heads"]) ** -0.5 if s["scale_attn_weights"] else 1.0
    return {
        **dict.fromkeys(("qkv_bias", "o_bias", "mlp_bias"), True),
        "mlp_size": s.get("intermediate_size") or 4 * s["hidden_size"],
        "gated": False,
        "rope": None,
        "scale": scale / (index + 1) if s["scale_attn_by_inverse_layer_idx"] else scale,
    }


def _minicpm_model(s: Settings) -> Settings:
    return {
        "embedding_scale": s["scale_emb"],
        "branch_scale": s["scale_depth"] / math.sqrt(s["num_hidden_layers"]),
        "logit_scale": s["dim_model_base"] / s["hidden_size"],
    }


def _fm9g7b_model(s: Settings) -> Settings:
    return _minicpm_model(s) if s.keys() & MINICPM_SCALINGS else {}


LLAMA = {
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
}
MISTRAL = LLAMA | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
PHI3 = LLAMA | {"rms_norm_eps": 1e-5, "sliding_window": None}
PHI3 |= {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
QWEN1 = LLAMA | {"max_position_embeddings": 8192, "head_dim": 128, "seq_length": 2048, "no_bias": True}
QWEN1 |= {"use_dynamic_ntk": True, "use_logn_attn": True}
QWEN2 = LLAMA | {"max_position_embeddings": 32768, "num_key_value_heads": 32}
QWEN2 |= {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
MINICPM_SCALINGS = {"scale_emb": 1, "scale_depth": 1, "dim_model_base": 1}
TIED = LLAMA | {"tie_word_embeddings": True}
GPT2 = TIED | {"hidden_act": "gelu_new", "max_position_embeddings": 1024, "rms_norm_eps": 1e-5}
GPT2 |= {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
GEMMA2 = TIED | {
    "hidden_act": "gelu_pytorch_tanh",
    "max_position_embeddings": 8192,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 2,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
GEMMA3 = GEMMA2 | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window_pattern": 6,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}

GEMMA_ALIASES = {"hidden_activation": "hidden_act"}
GPT2_ALIASES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
    "n_inner": "intermediate_size",
    "activation_function": "hidden_act",
    "layer_norm_epsilon": "rms_norm_eps",
}
QWEN1_ALIASES = {
    "kv_channels": "head_dim",
    "layer_norm_epsilon": "rms_norm_eps",
    "rotary_emb_base": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
}

FAMILIES = {
    "llama": Family(LLAMA, _llama),
    "mistral": Family(MISTRAL, _windowed),
    "qwen": Family(QWEN1, _qwen1, names=naming.QWEN1, aliases=QWEN1_ALIASES, eos_token_ids=(151643, 151645)),
    "qwen2": Family(QWEN2, _qwen2),
    "qwen3": Family(QWEN2 | {"head_dim": 128}, _qwen3),
    "minicpm": Family(TIED | MINICPM_SCALINGS, _attention_bias, _minicpm_model),
    "fm9g": Family(TIED, _attention_bias, _minicpm_model),
    "fm9g7b": Family(LLAMA, _attention_bias, _fm9g7b_model),
    "internlm2": Family(
        LLAMA | {"attention_bias": True},
        _attention_bias,
        names=naming.INTERNLM2,
        aliases={"bias": "attention_bias"},
        fused_by_kv_head=True,
    ),
    "phi3": Family(PHI3, _windowed, names=naming.PHI3),
    "gemma2": Family(GEMMA2, _gemma, _gemma_model, naming.GEMMA, GEMMA_ALIASES, norm_offset=1.0),
    "gemma3_text": Family(GEMMA3, _gemma, _gemma_model, naming.GEMMA, GEMMA_ALIASES, norm_offset=1.0),
    "gpt2": Family(
        GPT2,
        _gpt2,
        lambda _: {"layer_norm": True, "learned_positions": True},
        naming.GPT2,
        GPT2_ALIASES,
        transposed=True,
    ),
}
