"""Gemma 4's text model: Gemma 3's block, with wider heads in the full layers and a few optional parts."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from jaxllm.checks import check_choice, check_integer, check_names
from jaxllm.families import gemma
from jaxllm.families.builders import attention, experts, linear, mlp, rms_norm, slides, window_and_rope
from jaxllm.families.family import EXPERT_NAMES, STACK_NAMES, WRAPPERS, Family, register_family
from jaxllm.families.frequencies import FULL, SLIDING
from jaxllm.model.attention import Attention, LayerCache
from jaxllm.model.block import SandwichBlock, Stream
from jaxllm.model.config import Settings
from jaxllm.model.context import Context
from jaxllm.model.experts import Experts
from jaxllm.model.layer_embedding import LayerEmbedding
from jaxllm.model.linear import Linear, project
from jaxllm.model.norm import RMSNorm
from jaxllm.model.part import Fold, Part, abstract, parameter, register, static
from jaxllm.model.shared_attention import SharedAttention, SharedSpec
from jaxllm.model.transformer import Model
from pallas_kernels.matmul import Activation


@register("jaxllm.Gemma4Block")
class Gemma4Block(SandwichBlock):
    output_scale: Float32[Array, " 1"] = parameter(initial="ones")  # A constant, which has no gradient.
    layer_input: Any = None

    def __call__(self, x: Stream, cache: LayerCache, context: Context) -> tuple[Stream, LayerCache]:
        y, cache = self.mixer(self.mixer_norm(x), cache, context)
        x = x + self.mixer_out_norm(y)
        x = x + self.ffn_out_norm(self.ffn(self.ffn_norm(x) if self.ffn_norm else x, context))
        if self.layer_input:
            x = x + self.layer_input(x, context)
        return (x * lax.stop_gradient(self.output_scale)).astype(x.dtype), cache

    folds = SandwichBlock.folds


@register("jaxllm.ValueNormAttention")
class ValueNormAttention(Attention):
    """Values have a norm without weights. With no `v`, they come from the keys' projection."""

    def __call__(self, x: Stream, cache: LayerCache, context: Context) -> tuple[Stream, LayerCache]:
        q, k, *own = project(x, [*self._projections().values()], context)
        heads = (own[0] if own else k).reshape(len(x), -1, self.head_dim)
        v = RMSNorm(jnp.float32(1), self.k_norm.eps)(heads).reshape(k.shape)
        attended, cache = self.attend(q, k, v, cache, context)
        return self.o(attended, context), cache

    def folds(self) -> list[Fold]:
        return [Fold(None, tuple(self._projections()))]  # A scale does not pass through the values' norm.

    def _projections(self) -> dict[str, Linear]:
        return {name: getattr(self, name) for name in "qkv" if getattr(self, name) is not None}


@register("jaxllm.ExpertsBesideMLP")
class ExpertsBesideMLP(Experts, kw_only=True):
    """It takes the stream as it is: the router, the experts and the `shared` MLP have their own norms."""

    router_norm: RMSNorm
    routed_norm: RMSNorm
    routed_out_norm: RMSNorm
    shared_norm: RMSNorm
    shared_out_norm: RMSNorm
    expert_scales: Float32[Array, " experts"] = parameter(initial="ones")

    def __call__(self, x: Stream, context: Context) -> Stream:
        assert self.shared
        routes = self.router(self.router_norm(x.astype(jnp.float32)) * x.shape[1] ** -0.5, context)
        routes = routes._replace(weights=routes.weights * self.expert_scales[routes.experts])
        routed = self.routed_out_norm(self.routed(self.routed_norm(x), routes, context))
        return (routed + self.shared_out_norm(self.shared(self.shared_norm(x), context))).astype(x.dtype)


@register("jaxllm.LayerInput")
class LayerInput(Part):
    """What a layer adds to the stream of its per-layer embedding, through a gate."""

    input_gate: Linear
    output: Linear
    norm: RMSNorm
    activation: Activation = static()

    def __call__(self, x: Stream, context: Context) -> Stream:
        assert context.layer_input is not None
        (gate,) = project(x, [self.input_gate], context, out_dtype=jnp.float32)
        return self.norm(self.output(self.activation(gate) * context.layer_input, context))


def block(s: Settings, index: int) -> Gemma4Block:
    check_choice("use_bidirectional_attention", s["use_bidirectional_attention"] or None, [None, "vision"])
    layers = s["num_hidden_layers"]
    check_integer("num_kv_shared_layers in the configuration", s["num_kv_shared_layers"] or 0, 0, layers - 1)
    shares = index >= layers - (s["num_kv_shared_layers"] or 0)
    # The last layer is a full one, whatever the configuration says.
    sliding = slides(s, index, (index + 1) % 6 != 0) and index < layers - 1
    dense = mlp(s, size=s["intermediate_size"] * (2 if shares and s["use_double_wide_mlp"] else 1))
    norm, ffn, layer_input = rms_norm(s), None, None
    if s["enable_moe_block"]:
        usual = experts(s, size=s["moe_intermediate_size"], shared=dense)
        norms: Any = dict.fromkeys(("router_norm", *EXPERT_NORMS), norm)
        ffn = ExpertsBesideMLP(**vars(usual), **norms, expert_scales=abstract(s["num_experts"]))
    if size := s["hidden_size_per_layer_input"]:
        sizes = (size, s["hidden_size"]), (s["hidden_size"], size)
        gate, output = (linear(*each, (None, None)) for each in sizes)
        layer_input = LayerInput(gate, output, norm, dense.activation)
    mixer = _attention(s | _own_settings(s, index, sliding), sliding, shares)
    return Gemma4Block(norm, mixer, None if ffn else norm, ffn or dense, norm, norm, abstract(1), layer_input)


def _own_settings(s: Settings, index: int, sliding: bool) -> Settings:
    """A layer's heads. Early files give those of all the full layers, and later ones list each."""
    if s["per_layer_config"] is not None:
        own = {int(layer): each for layer, each in dict(s["per_layer_config"]).items()}.get(index, {})
    elif sliding:
        own = {}
    else:
        kv_heads = s["num_global_key_value_heads"] if s["attention_k_eq_v"] else None
        own = {"head_dim": s["global_head_dim"], "num_key_value_heads": kv_heads or s["num_key_value_heads"]}
    check_names("per-layer setting", own, ["head_dim", "num_key_value_heads"])
    for key in own:
        check_integer(f"{key} of layer {index}", own[key], 1, 4096)
    return own


def _attention(s: Settings, sliding: bool, shares: bool) -> Attention:
    s = s | {"rope_parameters": s["rope_parameters"] or ROPE}
    usual = attention(s, bias=s["attention_bias"], qk_norm=True, scale=1.0, **window_and_rope(s, sliding))
    if shares:
        return SharedAttention(**vars(usual)).replace(k=None, v=None, k_norm=None)
    mixer = ValueNormAttention(**vars(usual))
    return mixer.replace(v=None) if s["attention_k_eq_v"] and not sliding else mixer


def layer_embedding(s: Settings) -> LayerEmbedding | None:
    if not (size := s["hidden_size_per_layer_input"]):
        return None
    check_choice("vocab_size_per_layer_input", s["vocab_size_per_layer_input"], [s["vocab_size"]])
    columns = size * s["num_hidden_layers"]
    projection = linear(columns, s["hidden_size"], (None, None)).replace(exact=True)
    return LayerEmbedding(projection, rms_norm(s, size), abstract(s["vocab_size"], columns))


def unused(blueprint: Model) -> list[str]:
    """Published files keep the projections of keys and values in the layers that share another's."""
    sharing = [index for index, spec in enumerate(blueprint.cache_specs) if isinstance(spec, SharedSpec)]
    return [f"model.layers.{index}.self_attn.{name}_" for index in sharing for name in "kv"]


ROPE = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
DEFAULTS = {
    "vocab_size": 262144,
    "hidden_act": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "use_bidirectional_attention": "vision",  # Which leaves text causal.
    **dict.fromkeys(("attention_k_eq_v", "enable_moe_block", "use_double_wide_mlp"), False),
    **dict.fromkeys(("num_global_key_value_heads", "num_kv_shared_layers", "final_logit_softcapping")),
    **dict.fromkeys(("num_experts", "per_layer_config", "rope_parameters")),
}
UNIFIED = DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
EXPERT_NORMS = {
    "routed_norm": "pre_feedforward_layernorm_2",
    "routed_out_norm": "post_feedforward_layernorm_2",
    "shared_norm": "pre_feedforward_layernorm",
    "shared_out_norm": "post_feedforward_layernorm_1",
}
NAMES = {
    **gemma.NAMES,
    **{f"ffn.{field}": name for field, name in EXPERT_NORMS.items()},
    **{f"ffn.shared.{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "ffn.router": "router.proj",
    "ffn.router_norm.scale": "router.scale",
    "ffn.expert_scales": "router.per_expert_scale",
    "output_scale": "layer_scalar",
    "layer_input.input_gate": "per_layer_input_gate",
    "layer_input.output": "per_layer_projection",
    "layer_input.norm": "post_per_layer_input_norm",
    "layer_embedding.table": "model.embed_tokens_per_layer.weight",
    "layer_embedding.projection": "model.per_layer_model_projection",
    "layer_embedding.norm": "model.per_layer_projection_norm",
}
ALIASES = {
    "hidden_activation": "hidden_act",
    "top_k_experts": "num_experts_per_tok",
    "expert_intermediate_size": "moe_intermediate_size",
}
FAMILY = Family(
    block,
    DEFAULTS,
    ALIASES,
    NAMES,
    config=gemma.config,
    layer_embedding=layer_embedding,
    unused=unused,
    architecture="Gemma4ForCausalLM",
    expert_names={path: name.removeprefix("mlp.") for path, name in EXPERT_NAMES.items()},
    stack_names={path: name.removeprefix("mlp.") for path, name in STACK_NAMES.items()},
    stacked=True,
    experts_module="experts",
)

register_family("gemma4_text", FAMILY)
register_family(
    "gemma4_unified_text",
    dataclasses.replace(FAMILY, defaults=UNIFIED, architecture="Gemma4UnifiedForCausalLM"),
)
WRAPPERS.update(gemma4="gemma4_text", gemma4_unified="gemma4_unified_text")
