"""Olmo 3: norms after each branch and none before, and a QK norm over all the heads together."""

from jaxllm.families.builders import attention, mlp, rms_norm, rope, slides
from jaxllm.families.family import Family, register_family
from jaxllm.families.frequencies import SLIDING
from jaxllm.model.attention import Attention, Columns, LayerCache
from jaxllm.model.block import Block, Stream
from jaxllm.model.config import Settings
from jaxllm.model.context import Context
from jaxllm.model.part import Fold, register


@register("jaxllm.PostNormBlock")
class PostNormBlock(Block):
    def __call__(self, x: Stream, cache: LayerCache, context: Context) -> tuple[Stream, LayerCache]:
        y, cache = self.mixer(x, cache, context)
        x = x + self.mixer_norm(y)
        return x + self.ffn_norm(self.ffn(x, context)), cache

    def folds(self) -> list[Fold]:
        return []  # No norm comes before a projection, but the parts' own folds hold.


@register("jaxllm.WholeNormAttention")
class WholeNormAttention(Attention):
    def attend(
        self, q: Columns, k: Columns, v: Columns, cache: LayerCache, context: Context
    ) -> tuple[Columns, LayerCache]:
        placement = context.placement
        q = placement.own_columns(self.q_norm(placement.all_gather(q, "heads")), "heads")
        k = placement.own_columns(self.k_norm(placement.all_gather(k, "kv_heads")), "kv_heads")
        return Attention.attend(self.replace(q_norm=None, k_norm=None), q, k, v, cache, context)

    folds = Attention.folds


def block(s: Settings, index: int) -> Block:
    sliding = slides(s, index, (index + 1) % 4 != 0)
    # Scaled RoPE is for the full layers alone, unless the sliding ones have settings of their own.
    plain = {"rope_type": "default"} if sliding and SLIDING not in (s.get("rope_parameters") or {}) else {}
    window = s["sliding_window"] if sliding else None
    usual = attention(s, bias=s["attention_bias"], window=window or None, rope=rope(s, sliding, **plain))
    mixer = WholeNormAttention(**vars(usual))
    mixer = mixer.replace(
        q_norm=rms_norm(s, usual.q.weight.shape[0]), k_norm=rms_norm(s, usual.k.weight.shape[0])
    )
    return PostNormBlock(rms_norm(s), mixer, rms_norm(s), mlp(s))


DEFAULTS = {"rms_norm_eps": 1e-5, "rope_theta": 5e5, "sliding_window": 4096}
NAMES = {"mixer_norm": "post_attention_layernorm", "ffn_norm": "post_feedforward_layernorm"}

register_family("olmo3", Family(block, DEFAULTS, names=NAMES))
