"""No quantised model has a weight that is NaN or infinite."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxllm.model.assembly import disassemble, unpack_linear
from jaxllm.model.parameters import Linear, Model, Spec
from jaxllm.model.placement import Placement


def check_finite(model: Model) -> None:
    parts = disassemble(model)
    verdicts = {path: _is_finite(spec, part, model.placement) for path, (spec, part) in parts.items()}
    for path, finite in verdicts.items():
        if not isinstance(finite, jax.core.Tracer) and not finite:
            raise ValueError(
                f"the model cannot be quantised: {path} has weights that are not finite, "
                f"or too large for {model.dtype.name} once rounded"
            )


@functools.partial(jax.jit, static_argnums=(0, 2))
def _is_finite(spec: Spec, part: Any, placement: Placement) -> Bool[Array, ""]:
    if isinstance(part, Linear) and part.group_size:
        weight = unpack_linear(part, spec, placement).dequantize(jnp.float32)
        part = part.replace(weight=jnp.where(jnp.abs(weight) <= jnp.finfo(placement.dtype).max, 0, jnp.nan))
    return jnp.array([jnp.isfinite(array).all() for array in jax.tree.leaves(part)]).all()
