"""Model families, a file each. A family builds a model's parts from its config.json, and names their tensors.

Importing a family's file registers it. docs/changing-a-model.md shows how to add your own.
"""

from jaxllm.families import (  # noqa: F401
    gemma,
    gemma4,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite_moe,
    internlm2,
    llama,
    minicpm,
    mistral,
    mixtral,
    olmo3,
    phi3,
    qwen,
    qwen3_5,
    qwen_moe,
    smollm3,
)
from jaxllm.families.builders import attention, experts, layer_norm, linear, mlp, rms_norm, rope
from jaxllm.families.family import Family, register_family

__all__ = [
    "Family",
    "attention",
    "experts",
    "layer_norm",
    "linear",
    "mlp",
    "register_family",
    "rms_norm",
    "rope",
]
