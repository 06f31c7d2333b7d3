"""Gemma 2, and the text model of Gemma 3: four norms a layer, and sliding layers between the full ones."""

import dataclasses
import math

from jaxllm.families.builders import attention, mlp, rms_norm, slides, window_and_rope
from jaxllm.families.family import WRAPPERS, Family, register_family
from jaxllm.model.block import SandwichBlock
from jaxllm.model.config import Settings


def block(s: Settings, index: int) -> SandwichBlock:
    mixer = attention(
        s,
        bias=s["attention_bias"],
        qk_norm=s["model_type"] == "gemma3_text",
        scale=s["query_pre_attn_scalar"] ** -0.5,
        soft_cap=s["attn_logit_softcapping"] or None,
        **window_and_rope(s, slides(s, index, (index + 1) % s["sliding_window_pattern"] != 0)),
    )
    return SandwichBlock(rms_norm(s), mixer, rms_norm(s), mlp(s), rms_norm(s), rms_norm(s))


def config(s: Settings) -> Settings:
    return {"embedding_scale": math.sqrt(s["hidden_size"]), "logit_cap": s["final_logit_softcapping"] or None}


GEMMA2 = {
    "hidden_act": "gelu_pytorch_tanh",
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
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
NAMES = {
    "mixer_out_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "ffn_out_norm": "post_feedforward_layernorm",
}
FAMILY = Family(block, GEMMA2, {"hidden_activation": "hidden_act"}, NAMES, config=config, norm_offset=1.0)

register_family("gemma2", FAMILY)
register_family("gemma3_text", dataclasses.replace(FAMILY, defaults=GEMMA3, architecture="Gemma3ForCausalLM"))
WRAPPERS["gemma3"] = "gemma3_text"
