"""A model as a Flax NNX module."""

from typing import Any

import jax
from flax import nnx
from jax.typing import ArrayLike

from jaxllm.lora import adapters, combine, split
from jaxllm.model.transformer import Model
from jaxllm.scoring import forward, score


class Frozen(nnx.Variable):
    """An array that is not trained."""


class Module(nnx.Module):
    """Holds `split(model)`'s trainable arrays as `nnx.Param`s, `nnx.LoRAParam`s if they are adapters."""

    def __init__(self, model: Model) -> None:
        trainable, frozen = split(model)
        self.trainable = nnx.data(jax.tree.map(nnx.LoRAParam if adapters(model) else nnx.Param, trainable))
        self.frozen = nnx.data(jax.tree.map(Frozen, frozen))

    @property
    def model(self) -> Model:
        """The present weights, not copied, for `generate`, `LLM.update` or `save`."""
        sides = self.trainable, self.frozen
        return combine(*jax.tree.map(lambda each: each.get_value(), sides, is_leaf=_is_variable))

    def __call__(self, tokens: ArrayLike, **options: Any) -> Any:
        return forward(self.model, tokens, **options)

    def score(self, tokens: ArrayLike, lengths: ArrayLike | None = None, **options: Any) -> Any:
        return score(self.model, tokens, lengths, **options)


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)
