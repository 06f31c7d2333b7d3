"""Phi-3 and Phi-4: Mistral's block, stored with fused projections."""

from jaxllm.families.family import QKV, Family, register_family
from jaxllm.families.mistral import block

DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
}
NAMES = dict.fromkeys(QKV, "self_attn.qkv_proj") | dict.fromkeys(("ffn.gate", "ffn.up"), "mlp.gate_up_proj")

register_family("phi3", Family(block, DEFAULTS, names=NAMES))
