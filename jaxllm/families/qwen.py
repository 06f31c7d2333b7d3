"""Qwen 1, Qwen2 and 2.5, and Qwen3."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from jaxllm.families import gpt2
from jaxllm.families.builders import attention, mlp, rms_norm, rope, slides, window_and_rope
from jaxllm.families.family import Family, register_family
from jaxllm.families.frequencies import TRAINED_LEN
from jaxllm.model.block import Block
from jaxllm.model.config import Settings
from jaxllm.model.part import register


def qwen3_block(s: Settings, index: int) -> Block:
    return _block(s, index, bias=s["attention_bias"], qk_norm=True)


def qwen2_block(s: Settings, index: int) -> Block:
    return _block(s, index, bias=True, o_bias=False)


def _block(s: Settings, index: int, **options: Any) -> Block:
    sliding = s["use_sliding_window"] and slides(s, index, index >= (s["max_window_layers"] or 0))
    return Block(rms_norm(s), attention(s, **window_and_rope(s, sliding), **options), rms_norm(s), mlp(s))


@register("jaxllm.LogN")
@dataclasses.dataclass(frozen=True)
class LogN:
    """The nth query is multiplied by the logarithm of n, once that passes 1."""

    base: int

    def __call__(self, positions: Int32[Array, " tokens"]) -> Float32[Array, " tokens"]:
        return jnp.maximum(jnp.log1p(positions) / math.log(self.base), 1)


def qwen1_block(s: Settings, index: int) -> Block:
    ntk = {"rope_type": "stepped_ntk", TRAINED_LEN: s["seq_length"]} if s["use_dynamic_ntk"] else {}
    log_n = LogN(s["seq_length"]) if s["use_logn_attn"] else None
    mixer = attention(s, bias=True, o_bias=not s["no_bias"], rope=rope(s, **ntk), query_scale=log_n)
    ffn = mlp(s, size=s["intermediate_size"] // 2, bias=not s["no_bias"])
    return Block(rms_norm(s), mixer, rms_norm(s), ffn)


QWEN2 = {"max_position_embeddings": 32768, "num_key_value_heads": 32}
QWEN2 |= {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
QWEN1 = {"max_position_embeddings": 8192, "head_dim": 128, "seq_length": 2048, "no_bias": True}
QWEN1 |= {"use_dynamic_ntk": True, "use_logn_attn": True}

register_family("qwen3", Family(qwen3_block, QWEN2 | {"head_dim": 128}))
register_family("qwen2", Family(qwen2_block, QWEN2))
register_family(
    "qwen",
    Family(
        qwen1_block,
        QWEN1,
        aliases={
            "kv_channels": "head_dim",
            "layer_norm_epsilon": "rms_norm_eps",
            "rotary_emb_base": "rope_theta",
            "rotary_pct": "partial_rotary_factor",
        },
        names=gpt2.NAMES | {"ffn.gate": "mlp.w2", "ffn.up": "mlp.w1"},
        renames=gpt2.RENAMES,
        eos_token_ids=(151643, 151645),
    ),
)
