"""No quantised model has a weight that is NaN or infinite."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxllm.model.assembly import unpack_linear
from jaxllm.model.linear import Linear
from jaxllm.model.sharding import Placement
from jaxllm.model.specs import weights
from jaxllm.model.transformer import Model


def check_finite(model: Model) -> None:
    verdicts = {path: _is_finite(weight, model.placement) for path, weight in weights(model).items()}
    for path, finite in verdicts.items():
        if not isinstance(finite, jax.core.Tracer) and not finite:
            raise ValueError(
                f"the model cannot be quantised: {path} has weights that are not finite, "
                f"or too large for {model.dtype.name} once rounded"
            )


@functools.partial(jax.jit, static_argnums=1)
def _is_finite(part: Any, placement: Placement) -> Bool[Array, ""]:
    if isinstance(part, Linear) and part.group_size:
        weight = unpack_linear(part, placement).dequantize(jnp.float32)
        part = part.replace(weight=jnp.where(jnp.abs(weight) <= jnp.finfo(placement.dtype).max, 0, jnp.nan))
    return jnp.array([jnp.isfinite(array).all() for array in jax.tree.leaves(part)]).all()
