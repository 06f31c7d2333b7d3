"""What a model is, whatever family's spelling it was read from."""

import dataclasses

from jaxllm.model.rope import Rope
from pallas_kernels.attention import Scoring


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    heads: int
    kv_heads: int
    head_dim: int
    mlp_size: int
    rope: Rope
    scoring: Scoring
    qkv_bias: bool = False
    o_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


@dataclasses.dataclass(frozen=True)
class Config:
    family: str
    vocab_size: int
    hidden_size: int
    max_len: int
    layers: tuple[LayerConfig, ...]
    norm_eps: float
    tied_head: bool = False
    eos_token_ids: tuple[int, ...] = ()
