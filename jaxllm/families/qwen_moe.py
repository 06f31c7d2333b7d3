"""Qwen's mixtures of experts: Qwen3's, and Qwen 1.5's and 2's, which add a shared expert."""

from typing import Any

from jaxllm.checks import must_be
from jaxllm.families.builders import attention, experts, linear, mlp, rms_norm, slides, window_and_rope
from jaxllm.families.family import Family, register_family
from jaxllm.model.block import Block
from jaxllm.model.config import Settings
from jaxllm.model.part import Part


def qwen3_block(s: Settings, index: int) -> Block:
    fields = window_and_rope(s, s["use_sliding_window"])
    mixer = attention(s, bias=s["attention_bias"], qk_norm=True, **fields)
    return Block(rms_norm(s), mixer, rms_norm(s), _ffn(s, index))


def qwen2_block(s: Settings, index: int) -> Block:
    alternate = index % 2 == 0 and index < (s["max_window_layers"] or 0)
    fields = window_and_rope(s, s["use_sliding_window"] and slides(s, index, alternate))
    mixer = attention(s, bias=s["qkv_bias"], o_bias=False, **fields)
    shared = mlp(s, size=s["shared_expert_intermediate_size"])
    gate = linear(1, s["hidden_size"], (None, None)).replace(exact=True)
    return Block(rms_norm(s), mixer, rms_norm(s), _ffn(s, index, shared=shared, shared_gate=gate))


def _ffn(s: Settings, index: int, **shared: Any) -> Part:
    if not isinstance(dense := s["mlp_only_layers"] or [], list | tuple):
        raise must_be("mlp_only_layers in the configuration", "a list of layers' indices", dense)
    if index in dense or (index + 1) % s["decoder_sparse_step"]:
        return mlp(s)
    return experts(s, size=s["moe_intermediate_size"], normalize=s["norm_topk_prob"], **shared)


QWEN3 = {
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "decoder_sparse_step": 1,
    "norm_topk_prob": False,
    "mlp_only_layers": [],
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
QWEN2 = QWEN3 | {
    "num_key_value_heads": 16,
    "max_window_layers": 28,
    "qkv_bias": True,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
    "num_experts": 60,
    "num_experts_per_tok": 4,
}

register_family("qwen3_moe", Family(qwen3_block, QWEN3))
register_family("qwen2_moe", Family(qwen2_block, QWEN2))
