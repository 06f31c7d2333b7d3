"""Mistral, Ministral and Ministral 3, alone or as the text model of Mistral 3."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from jaxllm.families.builders import attention, mlp, rms_norm, rope, slides, window_and_rope
from jaxllm.families.family import WRAPPERS, Family, register_family
from jaxllm.families.frequencies import FULL, TRAINED_LEN, rope_parameters
from jaxllm.model.block import Block
from jaxllm.model.config import Settings
from jaxllm.model.part import register


def block(s: Settings, index: int) -> Block:
    return Block(rms_norm(s), attention(s, **window_and_rope(s, slides(s, index, True))), rms_norm(s), mlp(s))


@register("jaxllm.Llama4Scaling")
@dataclasses.dataclass(frozen=True)
class Llama4Scaling:
    """Sharpens attention a little with each multiple of the trained length."""

    beta: float
    trained_len: int

    def __call__(self, positions: Int32[Array, " tokens"]) -> Float32[Array, " tokens"]:
        return 1 + self.beta * jnp.log1p((positions // self.trained_len).astype(jnp.float32))


def ministral3_block(s: Settings, index: int) -> Block:
    given = rope_parameters(s, FULL)
    mixer = attention(
        s,
        window=s["sliding_window"] or None,
        rope=rope(s, llama_4_scaling_beta=None, max_position_embeddings=None),
        query_scale=Llama4Scaling(given["llama_4_scaling_beta"], given[TRAINED_LEN]),
    )
    return Block(rms_norm(s), mixer, rms_norm(s), mlp(s))


MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
YARN = {"rope_type": "yarn", "factor": 16.0, TRAINED_LEN: 16384, "mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL3 = MISTRAL | {
    "max_position_embeddings": 262144,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "rope_parameters": YARN | {"rope_theta": 1e6, "llama_4_scaling_beta": 0.1},
}

register_family("mistral", Family(block, MISTRAL, architecture="MistralForCausalLM"))
register_family("ministral", Family(block, MISTRAL, architecture="MinistralForCausalLM"))
register_family("ministral3", Family(ministral3_block, MINISTRAL3, architecture="Ministral3ForCausalLM"))
WRAPPERS["mistral3"] = "mistral"
