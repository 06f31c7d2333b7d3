"""Mixtral: a Mistral with experts."""

from jaxllm.families.builders import attention, experts, rms_norm, window_and_rope
from jaxllm.families.family import Family, register_family
from jaxllm.model.block import Block
from jaxllm.model.config import Settings


def block(s: Settings, index: int) -> Block:
    return Block(rms_norm(s), attention(s, **window_and_rope(s, True)), rms_norm(s), experts(s))


DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
EXPERT_NAMES = {
    "ffn.gate": "block_sparse_moe.experts.{}.w1",
    "ffn.up": "block_sparse_moe.experts.{}.w3",
    "ffn.down": "block_sparse_moe.experts.{}.w2",
}
# transformers 5 has Qwen's names in memory, and tools that quantise with it save those.
RENAMES = {
    r"\.mlp\.gate\.": ".block_sparse_moe.gate.",
    r"\.mlp\.experts\.(\d+)\.gate_proj\.": r".block_sparse_moe.experts.\1.w1.",
    r"\.mlp\.experts\.(\d+)\.up_proj\.": r".block_sparse_moe.experts.\1.w3.",
    r"\.mlp\.experts\.(\d+)\.down_proj\.": r".block_sparse_moe.experts.\1.w2.",
}

register_family(
    "mixtral",
    Family(
        block,
        DEFAULTS,
        names={"ffn.router": "block_sparse_moe.gate"},
        expert_names=EXPERT_NAMES,
        renames=RENAMES,
    ),
)
