"""GPT-2: LayerNorm, learned positions, and an MLP with no gate."""

from jaxllm.families.builders import attention, head_dim, layer_norm, mlp
from jaxllm.families.family import QKV, Family, register_family
from jaxllm.model.block import Block
from jaxllm.model.config import Settings


def block(s: Settings, index: int) -> Block:
    scale = head_dim(s) ** -0.5 if s["scale_attn_weights"] else 1.0
    scale /= index + 1 if s["scale_attn_by_inverse_layer_idx"] else 1
    ffn = mlp(s, size=s.get("intermediate_size") or 4 * s["hidden_size"], gated=False, bias=True)
    return Block(layer_norm(s), attention(s, bias=True, rope=None, scale=scale), layer_norm(s), ffn)


DEFAULTS = {
    "hidden_act": "gelu_new",
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}
ALIASES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
    "n_inner": "intermediate_size",
    "activation_function": "hidden_act",
    "layer_norm_epsilon": "rms_norm_eps",
}
NAMES = {
    "embedding": "transformer.wte.weight",
    "position_embedding": "transformer.wpe.weight",
    "layers": "transformer.h",
    "final_norm": "transformer.ln_f",
    "token_classifier": "classifier",
    "mixer_norm": "ln_1",
    **dict.fromkeys(QKV, "attn.c_attn"),
    "mixer.o": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn.up": "mlp.c_fc",
    "ffn.down": "mlp.c_proj",
}
RENAMES = {r"^(?=(wte|wpe|h|ln_f)\.)": "transformer."}  # The original files have no prefix.

register_family(
    "gpt2",
    Family(block, DEFAULTS, ALIASES, NAMES, RENAMES, layer_norm, learned_positions=True, transposed=True),
)
