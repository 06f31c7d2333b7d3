"""Qwen3.5 and its successors, dense or with experts: three Gated DeltaNet layers to one of attention."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxllm.checks import check_choice, check_integer
from jaxllm.families.builders import attention, experts, linear, mlp, rms_norm, rope
from jaxllm.families.family import WRAPPERS, Family, register_family
from jaxllm.families.frequencies import FULL, RECURRENT
from jaxllm.model.attention import Attention, Columns, LayerCache
from jaxllm.model.block import Block
from jaxllm.model.config import Settings
from jaxllm.model.context import Context
from jaxllm.model.delta_net import GatedDeltaNet
from jaxllm.model.part import Part, abstract, register
from jaxllm.model.sharding import Axis
from pallas_kernels.delta_rule import Sizes


@register("jaxllm.GatedAttention")
class GatedAttention(Attention):
    """`q` gives each head's query, and then a gate for its output."""

    def attend(
        self, q: Columns, k: Columns, v: Columns, cache: LayerCache, context: Context
    ) -> tuple[Columns, LayerCache]:
        q, gate = (
            x.reshape(len(q), -1) for x in jnp.unstack(q.reshape(len(q), -1, 2, self.head_dim), axis=2)
        )
        out, cache = Attention.attend(self, q, k, v, cache, context)
        return out * jax.nn.sigmoid(gate.astype(jnp.float32)), cache

    def whole_axes(self, shards: int) -> set[Axis]:
        return {"heads"} if self.heads % shards else Attention.whole_axes(self, shards)

    folds = Attention.folds


def block(s: Settings, index: int) -> Block:
    full = (index + 1) % s["full_attention_interval"] == 0
    full = s["layer_types"][index] == FULL if s.get("layer_types") else full
    return Block(rms_norm(s), _attention(s) if full else _delta_net(s), rms_norm(s), _ffn(s))


def _attention(s: Settings) -> GatedAttention:
    check_choice("attn_output_gate in the configuration", s["attn_output_gate"], [True])
    # Its sections share the frequencies out among an image's axes, on which a text's positions all agree.
    text_rope = rope(s, mrope_section=None, mrope_interleaved=None)
    usual = attention(s, bias=s["attention_bias"], qk_norm=True, rope=text_rope)
    q = linear(2 * usual.heads * usual.head_dim, s["hidden_size"], usual.q.axes, s["attention_bias"])
    return GatedAttention(**vars(usual)).replace(q=q)


def _delta_net(s: Settings) -> GatedDeltaNet:
    for name in ("hidden_act", "output_gate_type"):
        check_choice(f"{name} in the configuration", s[name], ["silu", "swish"])
    for name in SIZES:
        check_integer(f"{name} in the configuration", s[name], 1, 64 if name.endswith("kernel_dim") else 4096)
    sizes, hidden = Sizes(*(s[name] for name in SIZES)), s["hidden_size"]
    if sizes.value_heads % sizes.key_heads:
        raise ValueError(
            f"linear_num_key_heads is {sizes.key_heads}, "
            f"which does not divide the {sizes.value_heads} value heads"
        )
    keys, values = sizes.key_heads * sizes.key_dim, sizes.value_heads * sizes.value_dim
    key, value, gate = (linear(size, hidden, ("heads", None)) for size in (keys, values, sizes.value_heads))
    return GatedDeltaNet(
        query=key,
        key=key,
        value=value,
        z=value,
        decay=gate.replace(exact=True),
        beta=gate.replace(exact=True),
        out=linear(hidden, values, (None, "heads")),
        query_taps=abstract(keys, 1, sizes.taps),
        key_taps=abstract(keys, 1, sizes.taps),
        value_taps=abstract(values, 1, sizes.taps),
        log_rate=abstract(sizes.value_heads),
        decay_bias=abstract(sizes.value_heads),
        norm=abstract(sizes.value_dim),
        sizes=sizes,
        eps=s["rms_norm_eps"],
    )


def _ffn(s: Settings) -> Part:
    if not s.get("num_experts"):
        return mlp(s)
    shared = mlp(s, size=s["shared_expert_intermediate_size"])
    gate = linear(1, s["hidden_size"], (None, None)).replace(exact=True)
    return experts(s, size=s["moe_intermediate_size"], shared=shared, shared_gate=gate)


SIZES = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
DENSE = SIZES | {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "attn_output_gate": True,
    "output_gate_type": "swish",
}
SPARSE = DENSE | {
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
NAMES = {
    **{f"mixer.{name}": "linear_attn.in_proj_qkv" for name in ("query", "key", "value")},
    **{f"mixer.{name}_taps": "linear_attn.conv1d.weight" for name in ("query", "key", "value")},
    "mixer.z": "linear_attn.in_proj_z",
    "mixer.decay": "linear_attn.in_proj_a",
    "mixer.beta": "linear_attn.in_proj_b",
    "mixer.out": "linear_attn.out_proj",
    "mixer.log_rate": "linear_attn.A_log",
    "mixer.decay_bias": "linear_attn.dt_bias",
    "mixer.norm": "linear_attn.norm.weight",
}
FAMILY = Family(
    block,
    DENSE,
    names=NAMES,
    architecture="Qwen3_5ForCausalLM",
    norm_offset=1.0,
    layer_types=(FULL, RECURRENT),
)

register_family("qwen3_5_text", FAMILY)
register_family(
    "qwen3_5_moe_text",
    dataclasses.replace(FAMILY, defaults=SPARSE, architecture="Qwen3_5MoeForCausalLM", stacked=True),
)
WRAPPERS.update(qwen3_5="qwen3_5_text", qwen3_5_moe="qwen3_5_moe_text")
