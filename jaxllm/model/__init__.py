"""The transformer, as parts that you can read, replace and write yourself; see docs/changing-a-model.md."""

from jaxllm.model.attention import Attention, KVSpec
from jaxllm.model.block import Block, SandwichBlock, ScaledBlock
from jaxllm.model.context import Context
from jaxllm.model.delta_net import GatedDeltaNet
from jaxllm.model.experts import Experts, Router
from jaxllm.model.heads import Classifier, NoHead
from jaxllm.model.linear import Linear
from jaxllm.model.mlp import MLP
from jaxllm.model.norm import LayerNorm, RMSNorm
from jaxllm.model.part import Fold, Part, abstract, parameter, register, static
from jaxllm.model.rope import Rope
from jaxllm.model.transformer import Model

__all__ = [
    "MLP",
    "Attention",
    "Block",
    "Classifier",
    "Context",
    "Experts",
    "Fold",
    "GatedDeltaNet",
    "KVSpec",
    "LayerNorm",
    "Linear",
    "Model",
    "NoHead",
    "Part",
    "RMSNorm",
    "Rope",
    "Router",
    "SandwichBlock",
    "ScaledBlock",
    "abstract",
    "parameter",
    "register",
    "static",
]
