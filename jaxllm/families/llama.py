"""Llama 1 to 3, and SmolLM 1 and 2."""

from jaxllm.families.builders import attention, mlp, rms_norm
from jaxllm.families.family import Family, register_family
from jaxllm.model.block import Block
from jaxllm.model.config import Settings


def block(s: Settings, index: int) -> Block:
    return Block(rms_norm(s), attention(s, bias=s["attention_bias"]), rms_norm(s), mlp(s, bias=s["mlp_bias"]))


register_family("llama", Family(block))
