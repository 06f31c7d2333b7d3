"""gpt-oss: attention with sinks and a window on every other layer, and experts with a clamped gate."""

from jaxllm.families.builders import attention, experts, rms_norm, slides, window_and_rope
from jaxllm.families.family import Family, register_family
from jaxllm.families.frequencies import TRAINED_LEN
from jaxllm.model.activations import quick_gelu
from jaxllm.model.block import Block
from jaxllm.model.config import Settings


def block(s: Settings, index: int) -> Block:
    if s["swiglu_alpha"] != DEFAULTS["swiglu_alpha"]:  # It is the constant in quick_gelu.
        raise ValueError(f"the configuration has swiglu_alpha={s['swiglu_alpha']}, which is not supported")
    fields = window_and_rope(s, slides(s, index, index % 2 == 0))
    mixer = attention(s, bias=s["attention_bias"], sinks=True, **fields)
    ffn = experts(s, bias=True, activation=quick_gelu, limit=float(s["swiglu_limit"]), up_offset=1.0)
    return Block(rms_norm(s), mixer, rms_norm(s), ffn)


DEFAULTS = {
    "max_position_embeddings": 131072,
    "head_dim": 64,
    "num_key_value_heads": 8,
    "attention_bias": True,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1.5e5,
    "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "truncate": False, TRAINED_LEN: 4096},
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}

register_family(
    "gpt_oss",
    Family(
        block,
        DEFAULTS,
        aliases={"rope_scaling": "rope_parameters"},  # Either replaces the default whole.
        names={"mixer.sinks": "self_attn.sinks", "ffn.router": "mlp.router"},
        stacked=True,
        interleaved_stacks=True,
    ),
)
