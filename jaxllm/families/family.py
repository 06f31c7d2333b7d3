"""What a family is, and which ones are known."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxllm.families.builders import rms_norm
from jaxllm.families.frequencies import FULL, SLIDING
from jaxllm.model.config import Settings
from jaxllm.model.layer_embedding import LayerEmbedding
from jaxllm.model.part import Part

# What transformers assumes for keys that a Llama's config.json leaves out.
DEFAULTS = {
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
}
# Llama's module for each part of a model and of its blocks, or its tensor for a bare array.
NAMES = {
    "embedding": "model.embed_tokens.weight",
    "layers": "model.layers",
    "final_norm": "model.norm",
    "head": "lm_head",
    "sequence_classifier": "score",  # A Classifier with no bias,
    "token_classifier": "score",  # and one with.
    "mixer_norm": "input_layernorm",
    "mixer.q": "self_attn.q_proj",
    "mixer.k": "self_attn.k_proj",
    "mixer.v": "self_attn.v_proj",
    "mixer.o": "self_attn.o_proj",
    "mixer.q_norm": "self_attn.q_norm",
    "mixer.k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn.gate": "mlp.gate_proj",
    "ffn.up": "mlp.up_proj",
    "ffn.down": "mlp.down_proj",
    "ffn.router": "mlp.gate",
    "ffn.shared.gate": "mlp.shared_expert.gate_proj",
    "ffn.shared.up": "mlp.shared_expert.up_proj",
    "ffn.shared.down": "mlp.shared_expert.down_proj",
    "ffn.shared_gate": "mlp.shared_expert_gate",
}
# Experts are stored one by one, as modules with their number for {}; or else stacked, in these tensors.
EXPERT_NAMES = {
    "ffn.gate": "mlp.experts.{}.gate_proj",
    "ffn.up": "mlp.experts.{}.up_proj",
    "ffn.down": "mlp.experts.{}.down_proj",
}
STACK_NAMES = {
    "ffn.gate": "mlp.experts.gate_up_proj",
    "ffn.up": "mlp.experts.gate_up_proj",
    "ffn.down": "mlp.experts.down_proj",
}
QKV = "mixer.q", "mixer.k", "mixer.v"


@dataclasses.dataclass(frozen=True)
class Family:
    """How a family differs from Llama.

    `block(settings, index)` gives a layer's blueprint. The settings are config.json over `defaults`, with
    each key in `aliases` also under Llama's word for it. Projections that share a name are one fused tensor.
    """

    block: Callable[[Settings, int], Part]
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    renames: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Patterns for other spellings.
    final_norm: Callable[[Settings], Part] = rms_norm
    layer_embedding: Callable[[Settings], LayerEmbedding | None] = lambda _: None
    unused: Callable[[Any], Iterable[str]] = lambda _: ()  # Prefixes of tensors that a blueprint skips.
    config: Callable[[Settings], Settings] = lambda _: {}  # Fields of Config, such as `logit_cap`.
    # The settings that list a value for each layer, and how to read that from a block.
    per_layer: Mapping[str, Callable[[Any], Any]] = dataclasses.field(default_factory=dict)
    architecture: str | None = None  # Its class in transformers, if a multimodal model may hold it.
    layer_types: tuple[str, ...] = (FULL, SLIDING)  # Those that `block` knows.
    learned_positions: bool = False
    eos_token_ids: tuple[int, ...] = ()  # Those that only the family's own code knows.
    norm_offset: float = 0.0  # Added to a norm's stored weight.
    transposed: bool = False  # A layer's float matrices are stored as [inputs, outputs].
    fused_by_kv_head: bool = False  # The fused tensor has each KV head's queries, key and value in turn.
    expert_names: Mapping[str, str] = dataclasses.field(default_factory=EXPERT_NAMES.copy)
    stack_names: Mapping[str, str] = dataclasses.field(default_factory=STACK_NAMES.copy)
    stacked: bool = False  # Its experts are published stacked, and so are exported that way.
    # A fused stack has a gate's output and an up's in turn, and floats are [experts, inputs, outputs].
    interleaved_stacks: bool = False
    experts_module: str = "mlp.experts"  # Holds the stacks in transformers' memory, and so in PEFT's files.


FAMILIES: dict[str, Family] = {}
# Multimodal models, and the family of their `text_config` if that names none. Their images are not read.
WRAPPERS: dict[str, str] = {}


def register_family(model_type: str, family: Family) -> None:
    """Lets `load`, `init` and `LLM` take checkpoints with this `model_type` in their config.json."""
    if not (isinstance(model_type, str) and isinstance(family, Family)):
        raise ValueError("register_family takes a model_type and a Family")
    FAMILIES[model_type] = dataclasses.replace(
        family, defaults={**DEFAULTS, **family.defaults}, names={**NAMES, **family.names}
    )
