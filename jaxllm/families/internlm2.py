"""InternLM2: a Llama under other names, with Q, K and V fused by KV head."""

from jaxllm.families.family import QKV, Family, register_family
from jaxllm.families.llama import block

NAMES = {
    "embedding": "model.tok_embeddings.weight",
    "head": "output",
    "mixer_norm": "attention_norm",
    **dict.fromkeys(QKV, "attention.wqkv"),
    "mixer.o": "attention.wo",
    "ffn_norm": "ffn_norm",
    "ffn.gate": "feed_forward.w1",
    "ffn.up": "feed_forward.w3",
    "ffn.down": "feed_forward.w2",
}

register_family(
    "internlm2",
    Family(block, {"attention_bias": True}, {"bias": "attention_bias"}, NAMES, fused_by_kv_head=True),
)
