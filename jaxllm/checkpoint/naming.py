"""What each family calls the model's parts."""

import re
from collections.abc import Mapping

# Parts that share a name are one fused tensor.
LLAMA = {
    "embedding": "model.embed_tokens",
    "final_norm": "model.norm",
    "head": "lm_head",
    "layer": "model.layers.{}",
    "attention_norm": "input_layernorm",
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "o": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
PHI3 = {
    **LLAMA,
    **dict.fromkeys("qkv", "self_attn.qkv_proj"),
    **dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
}
GEMMA = {
    **LLAMA,
    "attention_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}
GPT2 = {
    "embedding": "transformer.wte",
    "position_embedding": "transformer.wpe",
    "final_norm": "transformer.ln_f",
    "head": "lm_head",
    "layer": "transformer.h.{}",
    "attention_norm": "ln_1",
    **dict.fromkeys("qkv", "attn.c_attn"),
    "o": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}
QWEN1 = {**GPT2, "gate": "mlp.w2", "up": "mlp.w1"}
INTERNLM2 = {
    **LLAMA,
    "embedding": "model.tok_embeddings",
    "head": "output",
    "attention_norm": "attention_norm",
    **dict.fromkeys("qkv", "attention.wqkv"),
    "o": "attention.wo",
    "mlp_norm": "ffn_norm",
    "gate": "feed_forward.w1",
    "up": "feed_forward.w3",
    "down": "feed_forward.w2",
}

# Buffers that follow from the configuration, and Gemma 3's image encoder.
UNUSED = re.compile(
    r"\.rotary_emb\.|\.attn\.(masked_)?bias$|^(model\.)?(vision_tower|multi_modal_projector)\."
)

RENAMES = (
    (r"^(language_model\.model|model\.language_model)\.", "model."),
    (r"^language_model\.", ""),
    (r"^(?=(wte|wpe|h|ln_f)\.)", "transformer."),
)


def usual_name(stored: str) -> str:
    """A tensor's name without a multimodal wrapper's prefix, and with the one that GPT-2 may leave out."""
    for pattern, replacement in RENAMES:
        stored = re.sub(pattern, replacement, stored)
    return stored


def module_name(names: Mapping[str, str], path: str) -> str:
    """The name, less its `.weight`, of the part at a path such as "layers.3.q"."""
    *layer, part = path.split(".")
    return f"{names['layer'].format(layer[1])}.{names[part]}" if layer else names[part]
