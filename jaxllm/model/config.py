"""What a model is, whatever family's spelling it was read from."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from jaxllm.model.rope import Rope, Stretch
from pallas_kernels.attention import Scoring


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    heads: int
    kv_heads: int
    head_dim: int
    mlp_size: int
    rope: Rope | None
    scoring: Scoring
    qkv_bias: bool = False
    o_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    out_norms: bool = False  # Attention's and the MLP's outputs are normalised too.
    gated: bool = True
    activation: Literal["silu", "gelu_tanh"] = "silu"
    log_n_base: int | None = None  # The nth query is multiplied by the logarithm of n, once that passes 1.


@dataclasses.dataclass(frozen=True)
class Origin:
    """A model's config.json and folders. `companion_files` finds its tokenizer and generation defaults."""

    settings: Mapping[str, Any]
    folder: Path | None = None
    adapter: Path | None = None
    # The path and the contents of each of those files at loading, since a folder may be replaced or deleted.
    companions: Mapping[str, tuple[Path, bytes]] | None = dataclasses.field(default=None, repr=False)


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
    layer_norm: bool = False  # LayerNorm in place of RMSNorm.
    learned_positions: bool = False
    embedding_scale: float = 1.0
    branch_scale: float = 1.0  # On what attention and the MLP add to the residual stream.
    logit_scale: float = 1.0
    logit_cap: float | None = None
    origin: Origin | None = dataclasses.field(default=None, compare=False, repr=False)

    @property
    def folder(self) -> Path | None:
        """Where this was read from."""
        return self.origin.folder if self.origin else None

    @property
    def stretch(self) -> Stretch | None:
        """How RoPE depends on a sequence's length. All layers where it does have one kind and length."""
        return next((layer.rope.stretch for layer in self.layers if layer.rope and layer.rope.stretch), None)

    def __post_init__(self) -> None:
        stretches = [layer.rope.stretch for layer in self.layers if layer.rope and layer.rope.stretch]
        if len({(each.kind, each.trained_len) for each in stretches}) > 1:
            raise ValueError("layers whose RoPE depends on the length in different ways are not supported")
