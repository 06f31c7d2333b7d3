"""An adapter that has been read, and how it changes a model."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxllm.families.settings import head_spec
from jaxllm.lora import check_not_adapted, merge_linear, with_adapters
from jaxllm.model.assembly import placed
from jaxllm.model.heads import check_predicts_tokens
from jaxllm.model.linear import Linear, Lora
from jaxllm.model.specs import with_weights
from jaxllm.model.transformer import Model
from jaxllm.model.vocabulary import with_vocabulary_size


class PeftAdapter(NamedTuple):
    """Its dictionaries are by the weights' paths."""

    loras: dict[str, Lora]  # Of the layers' projections, beside which they stay.
    merged: dict[str, Lora]  # Of the embedding and the head. These are merged, so no step computes them.
    whole: dict[str, Any]
    vocab_size: int

    def onto(self, model: Model) -> Model:
        check_not_adapted(model)
        adapted = with_adapters(self._overwrite(placed(model, model.placement.automatic)), self.loras)
        return placed(adapted, dataclasses.replace(adapted.placement, mesh=model.mesh))

    def _overwrite(self, model: Model) -> Model:
        if not (paths := (*self.merged, *self.whole)):
            return model
        if "head" in paths:
            check_predicts_tokens(model.head)
        tied, config = model.head is None, model.config
        model = model.replace(head=model.head or head_spec(config).linear(model.embedding))
        if self.vocab_size != config.vocab_size:
            model = with_vocabulary_size(model, self.vocab_size)
        model = with_weights(model, self.whole)
        table: Linear = head_spec(model.config).linear(model.embedding)
        head: Any = model.head
        if lora := self.merged.get("embedding"):
            table = merge_linear(table.replace(lora=lora), model.placement)
        if lora := self.merged.get("head"):
            head = merge_linear(head.replace(lora=lora), model.placement)
        origin = dataclasses.replace(model.config.origin, overwritten=paths)
        return model.replace(
            embedding=table.weight,
            head=None if tied and jnp.array_equal(table.weight, head.weight) else head,  # type: ignore[arg-type]
            config=dataclasses.replace(model.config, origin=origin),
        )
