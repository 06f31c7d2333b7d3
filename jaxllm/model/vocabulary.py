"""Changing the size of a model's vocabulary."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm.checks import check_count
from jaxllm.model.assembly import placed
from jaxllm.model.heads import Classifier, NoHead
from jaxllm.model.linear import Linear
from jaxllm.model.sharding import no_context_mesh
from jaxllm.model.transformer import Model, check_whole


@no_context_mesh()
def resize_vocabulary(model: Model, size: int) -> Model:
    """A model with `size` token ids. A new one's rows of the embedding and the head are the old mean."""
    check_whole(model)
    check_count("size", size)
    head = None if isinstance(model.head, Classifier | NoHead) else model.head  # Those have no row for an id.
    if head and (not isinstance(head, Linear) or head.group_size or head.lora):
        raise ValueError("resize_vocabulary needs a float head with no adapter; quantise after resizing")

    def resized(rows: Float[Array, "vocab ..."]) -> Float[Array, "size ..."]:
        mean = rows.mean(0, jnp.float32, keepdims=True).astype(rows.dtype)
        return jnp.concatenate([rows[:size], mean.repeat(max(size - len(rows), 0), 0)])

    model, mesh = placed(model, model.placement.automatic), model.mesh
    sized = with_vocabulary_size(model, size).replace(embedding=resized(model.embedding))
    if by_layer := model.layer_embedding:
        sized = sized.replace(layer_embedding=by_layer.replace(table=resized(by_layer.table)))
    if head:
        sized = sized.replace(head=jax.tree.map(resized, model.head))
    return placed(sized, dataclasses.replace(sized.placement, mesh=mesh))


def with_vocabulary_size(model: Model, size: int) -> Model:
    """Only its configuration and placement change: the caller gives it the embedding and the head."""
    config, placement = model.config, model.placement
    if (last := max(config.eos_token_ids, default=0)) >= size:
        raise ValueError(f"a vocabulary of {size} ids would lose the EOS, which is id {last}")
    settings = {**config.origin.settings, "vocab_size": size}
    settings |= {"vocab_size_per_layer_input": size} if model.layer_embedding else {}
    for key in ("pad_token_id", "bos_token_id"):  # transformers refuses one that is outside the vocabulary.
        if isinstance(settings.get(key), int) and settings[key] >= size:
            settings[key] = None
    origin = dataclasses.replace(config.origin, settings=settings, structure=None)
    shards = placement.devices_for("vocab")
    axes: Any = (
        placement.split_axes - {"vocab"} if shards == 1 or size % shards else placement.split_axes | {"vocab"}
    )
    return model.replace(
        config=dataclasses.replace(config, vocab_size=size, origin=origin),
        placement=dataclasses.replace(placement, split_axes=axes),
    )
