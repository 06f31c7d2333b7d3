"""GPT-NeoX and Pythia, whose attention and MLP read the same stream."""

from jaxllm.families.builders import attention, layer_norm, mlp
from jaxllm.families.family import QKV, Family, register_family
from jaxllm.model.attention import LayerCache
from jaxllm.model.block import Block, Stream
from jaxllm.model.config import Settings
from jaxllm.model.context import Context
from jaxllm.model.part import register


@register("jaxllm.ParallelBlock")
class ParallelBlock(Block):
    def __call__(self, x: Stream, cache: LayerCache, context: Context) -> tuple[Stream, LayerCache]:
        y, cache = self.mixer(self.mixer_norm(x), cache, context)
        return x + y + self.ffn(self.ffn_norm(x), context), cache

    folds = Block.folds


def block(s: Settings, index: int) -> Block:
    kind = ParallelBlock if s["use_parallel_residual"] else Block
    return kind(
        layer_norm(s), attention(s, bias=s["attention_bias"]), layer_norm(s), mlp(s, gated=False, bias=True)
    )


DEFAULTS = {
    "hidden_act": "gelu",
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "partial_rotary_factor": 0.25,
    "use_parallel_residual": True,
}
ALIASES = {
    "layer_norm_eps": "rms_norm_eps",
    "rotary_emb_base": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
}
NAMES = {
    "embedding": "gpt_neox.embed_in.weight",
    "layers": "gpt_neox.layers",
    "final_norm": "gpt_neox.final_layer_norm",
    "head": "embed_out",
    "token_classifier": "classifier",
    **dict.fromkeys(QKV, "attention.query_key_value"),
    "mixer.o": "attention.dense",
    "ffn.up": "mlp.dense_h_to_4h",
    "ffn.down": "mlp.dense_4h_to_h",
}
RENAMES = {r"^lm_head\.": "embed_out."}  # As transformers 5 has it in memory.

register_family(
    "gpt_neox", Family(block, DEFAULTS, ALIASES, NAMES, RENAMES, layer_norm, fused_by_kv_head=True)
)
