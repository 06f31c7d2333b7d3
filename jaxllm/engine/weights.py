"""Checking the weights that an engine borrows against those that its programs were compiled for."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.engine.execution.compiler import describe_arrays
from jaxllm.model.transformer import Model


class Signature:
    """A model's structure, shapes and shardings, without its arrays."""

    def __init__(self, model: Model) -> None:
        self._tree: Any = jax.tree.structure(model)
        self._arrays, self._config = describe_arrays(model), model.config

    def conform(self, model: Model) -> Model:
        """A training step's results are sharded as XLA saw fit, so some arrays may have to move."""
        tree, arrays = self._tree, self._arrays
        if model.config != self._config and model.config.agrees_with(self._config):
            model = model.replace(config=self._config)  # The engine keeps its tokenizer.
        if jax.tree.structure(model) != tree:
            raise ValueError(
                "update() needs a model with the same configuration, mesh, dtype, quantisation and adapters"
            )
        in_place = True
        for (path, new), old in zip(jax.tree.leaves_with_path(model), arrays, strict=True):
            if (np.shape(new), new.dtype if isinstance(new, jax.Array) else jnp.result_type(new)) != (
                old.shape,
                old.dtype,
            ):
                name = f"model{jax.tree_util.keystr(path)}"
                raise ValueError(f"{name} must be an array of {old.dtype}{list(old.shape)}, as before")
            in_place &= isinstance(new, jax.Array) and new.sharding.is_equivalent_to(old.sharding, new.ndim)
        return model if in_place else jax.device_put(model, tree.unflatten(old.sharding for old in arrays))


def not_donated(model: Model) -> Model:
    for path, array in jax.tree.leaves_with_path(model):
        if isinstance(array, jax.Array) and array.is_deleted():
            raise ValueError(
                f"model{jax.tree_util.keystr(path)} was donated or deleted; "
                "give LLM() or update() the model that replaced it"
            )
    return model
