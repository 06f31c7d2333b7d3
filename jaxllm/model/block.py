"""Blocks: how a layer wires its parts to the residual stream. They define what every schedule computes."""

from typing import Any

from jaxtyping import Array, Float

from jaxllm.model.attention import LayerCache
from jaxllm.model.context import Context
from jaxllm.model.part import Fold, Part, register, static

Stream = Float[Array, "tokens hidden"]


@register("jaxllm.Block")
class Block(Part):
    """To change it, subclass it or replace a part: fusion/ has its own schedule for these exact types."""

    mixer_norm: Any
    mixer: Any  # Attention, or any part that is called alike.
    ffn_norm: Any
    ffn: Any  # An MLP, likewise.

    def __call__(self, x: Stream, cache: LayerCache, context: Context) -> tuple[Stream, LayerCache]:
        y, cache = self.mixer(self.mixer_norm(x), cache, context)
        x = x + y
        return x + self.ffn(self.ffn_norm(x), context), cache

    def folds(self) -> list[Fold]:
        return [Fold("mixer_norm", ("mixer",)), Fold("ffn_norm", ("ffn",))]


@register("jaxllm.SandwichBlock")
class SandwichBlock(Block):
    """Gemma's, with a norm on each branch's output too."""

    mixer_out_norm: Any
    ffn_out_norm: Any

    def __call__(self, x: Stream, cache: LayerCache, context: Context) -> tuple[Stream, LayerCache]:
        y, cache = self.mixer(self.mixer_norm(x), cache, context)
        x = x + self.mixer_out_norm(y)
        return x + self.ffn_out_norm(self.ffn(self.ffn_norm(x), context)), cache

    folds = Block.folds


@register("jaxllm.ScaledBlock")
class ScaledBlock(Block):
    """MiniCPM's, with a factor on what each branch adds."""

    branch_scale: float = static()

    def __call__(self, x: Stream, cache: LayerCache, context: Context) -> tuple[Stream, LayerCache]:
        y, cache = self.mixer(self.mixer_norm(x), cache, context)
        x = x + scaled(y, self.branch_scale)
        return x + scaled(self.ffn(self.ffn_norm(x), context), self.branch_scale), cache

    folds = Block.folds


def scaled(x: Array, factor: float) -> Array:
    """In float32, since the factor would otherwise be rounded to 16 bits."""
    return x if factor == 1 else (x.astype("float32") * factor).astype(x.dtype)
