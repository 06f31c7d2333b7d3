"""SmolLM3: a Llama in which every fourth layer has no RoPE."""

from jaxllm.families.builders import attention, mlp, rms_norm, rope, slides
from jaxllm.families.family import Family, register_family
from jaxllm.model.block import Block
from jaxllm.model.config import Settings


def block(s: Settings, index: int) -> Block:
    listed = s.get("no_rope_layers")  # Despite its name, 1 is a layer with RoPE.
    rotates = listed[index] if listed else (index + 1) % s["no_rope_layer_interval"]
    window = s["sliding_window"] if s["use_sliding_window"] and slides(s, index, not rotates) else None
    mixer = attention(s, bias=s["attention_bias"], window=window or None, rope=rope(s) if rotates else None)
    return Block(rms_norm(s), mixer, rms_norm(s), mlp(s, bias=s["mlp_bias"]))


DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
    "no_rope_layer_interval": 4,
    "use_sliding_window": False,
    "sliding_window": None,
}
PER_LAYER = {"no_rope_layers": lambda block: int(block.mixer.rope is not None)}

register_family("smollm3", Family(block, DEFAULTS, per_layer=PER_LAYER))
