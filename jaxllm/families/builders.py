"""Blueprints of the usual parts, from the settings `s` of a config.json in Llama's words."""

from typing import Any

from jaxllm.families.frequencies import FULL, SLIDING, make_rope, rope_parameters
from jaxllm.model import activations
from jaxllm.model.attention import Attention
from jaxllm.model.config import Settings
from jaxllm.model.experts import Experts, Router
from jaxllm.model.linear import Linear, LinearSpec
from jaxllm.model.mlp import MLP
from jaxllm.model.norm import LayerNorm, RMSNorm
from jaxllm.model.part import abstract
from jaxllm.model.rope import Rope
from jaxllm.model.sharding import Axis

ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), activations.silu),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), activations.gelu_tanh),
    "gelu": activations.gelu,
    "relu": activations.relu,
}


def linear(outputs: int, inputs: int, axes: tuple[Axis | None, Axis | None], bias: bool = False) -> Linear:
    return LinearSpec((outputs, inputs), axes, bool(bias)).blueprint()


def rms_norm(s: Settings, size: int | None = None) -> RMSNorm:
    return RMSNorm(abstract(size or s["hidden_size"]), s["rms_norm_eps"])


def layer_norm(s: Settings) -> LayerNorm:
    return LayerNorm(abstract(s["hidden_size"]), abstract(s["hidden_size"]), s["rms_norm_eps"])


def mlp(s: Settings, *, size: int | None = None, gated: bool = True, bias: bool = False) -> MLP:
    if s["hidden_act"] not in list(ACTIVATIONS):
        raise ValueError(f"the activation {s['hidden_act']!r} is not supported; {', '.join(ACTIVATIONS)} are")
    hidden, size = s["hidden_size"], size or s["intermediate_size"]
    up, down = linear(size, hidden, ("mlp", None), bias), linear(hidden, size, (None, "mlp"), bias)
    return MLP(up if gated else None, up, down, ACTIVATIONS[s["hidden_act"]])


def experts(
    s: Settings, *, size: int | None = None, bias: bool = False, normalize: bool = True, **fields: Any
) -> Experts:
    """`num_experts` MLPs of this `size`, and their router. `fields` are those of Experts."""
    count, top_k, one = s["num_experts"], s["num_experts_per_tok"], mlp(s, size=size, bias=bias)
    if top_k > count:
        raise ValueError(f"num_experts_per_tok is {top_k}, but there are only {count} experts")
    router = Router(abstract(count, s["hidden_size"]), abstract(count) if bias else None, top_k, normalize)
    up, down = (
        LinearSpec(each.weight.shape, each.axes, bias, experts=count).blueprint()  # type: ignore[arg-type]
        for each in (one.up, one.down)
    )
    return Experts(router, up, up, down, one.activation).replace(**fields)


def attention(
    s: Settings,
    *,
    bias: bool = False,
    o_bias: bool | None = None,
    qk_norm: bool = False,
    sinks: bool = False,
    **fields: Any,
) -> Attention:
    """`fields` are Attention's. By default `o` has a bias if the others do, and RoPE is a full layer's."""
    hidden, heads, dim = s["hidden_size"], s["num_attention_heads"], head_dim(s)
    kv_heads = s.get("num_key_value_heads") or heads
    if heads % kv_heads:
        raise ValueError(
            f"num_key_value_heads is {kv_heads}, which does not divide the {heads} attention heads"
        )
    q = linear(heads * dim, hidden, ("heads", None), bias)
    k = v = linear(kv_heads * dim, hidden, ("kv_heads", None), bias)
    o = linear(hidden, heads * dim, (None, "heads"), bias if o_bias is None else o_bias)
    norm = rms_norm(s, dim) if qk_norm else None
    fields["rope"] = fields["rope"] if "rope" in fields else rope(s)
    return Attention(
        q, k, v, o, heads, kv_heads, dim, norm, norm, sinks=abstract(heads) if sinks else None, **fields
    )


def head_dim(s: Settings) -> int:
    return s.get("head_dim") or s["hidden_size"] // s["num_attention_heads"]


def rope(s: Settings, sliding: bool = False, **overrides: Any) -> Rope:
    parameters = rope_parameters(s, SLIDING if sliding else FULL) | overrides
    return make_rope(parameters, head_dim(s), s["max_position_embeddings"])


def slides(s: Settings, index: int, default: bool) -> bool:
    """Whether `layer_types`, or else the family's `default`, gives this layer a sliding window."""
    return s["layer_types"][index] == SLIDING if s.get("layer_types") else default


def window_and_rope(s: Settings, sliding: bool) -> Settings:
    """Those fields of Attention."""
    return {"window": (s["sliding_window"] or None) if sliding else None, "rope": rope(s, sliding)}
