"""Random weights of a real shape, for benchmarks, tests and training from scratch."""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Key

from jaxllm.model.assembly import assemble, place_linear, place_norm, place_table
from jaxllm.model.config import Config
from jaxllm.model.parameters import Model, NormSpec, Spec, TableSpec
from jaxllm.model.placement import Placement
from pallas_kernels.matmul import Codes

Quantizer = Callable[[Array], Codes]


def random_model(
    config: Config, placement: Placement, key: Key[Array, ""], quantizer: Quantizer | None
) -> Model:
    """The same weights on every mesh. `quantizer` is applied to the layers' projections."""

    def make(path: str, spec: Spec) -> Any:
        own = quantizer if path.startswith("layers.") else None
        return _random_part(key, salt_of(path), spec, placement, own)

    return assemble(config, placement, make)


def salt_of(path: str) -> int:
    """What a part folds into the key, so that its draw does not depend on the other parts."""
    return zlib.crc32(path.encode()) >> 1


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _random_part(
    key: Key[Array, ""], salt: int, spec: Spec, placement: Placement, quantizer: Quantizer | None
) -> Any:
    if isinstance(spec, NormSpec):
        return place_norm(jnp.ones(spec.size), placement, jnp.zeros(spec.size) if spec.bias else None)
    weight = jax.random.normal(jax.random.fold_in(key, salt), spec.shape) * spec.shape[1] ** -0.5
    weight = jax.lax.with_sharding_constraint(weight, placement.sharding(*spec.axes))
    if isinstance(spec, TableSpec):
        return place_table(weight, spec, placement)
    bias = jnp.zeros(spec.shape[0]) if spec.bias else None
    return place_linear(quantizer(weight) if quantizer else weight, spec, placement, bias)
