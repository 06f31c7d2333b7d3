"""Random weights of a real shape, for benchmarks, tests and training from scratch."""

import functools
import zlib
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Key

from jaxllm.model.assembly import place_array, place_linear
from jaxllm.model.linear import LinearSpec
from jaxllm.model.sharding import Placement
from jaxllm.model.specs import ArraySpec, Spec, dimensions, is_linear, map_weights, weights
from jaxllm.model.transformer import Model
from pallas_kernels.matmul import Codes


class Quantizer(Protocol):
    def covers(self, spec: LinearSpec) -> bool: ...

    def __call__(self, weight: Array) -> Codes: ...


def random_model(blueprint: Model, key: Key[Array, ""], *quantizers: Quantizer | None) -> Model:
    """The same weights on every mesh. A projection takes the first of the quantizers that covers it."""
    gains = _gains(blueprint)

    def make(path: str, spec: Spec, _: Any) -> Any:
        return _random_weight(key, salt_of(path), gains.get(path, 1), spec, blueprint.placement, quantizers)

    return map_weights(make, blueprint, blueprint.placement)


def _gains(blueprint: Model) -> dict[str, float]:
    """Factors on the usual size of some weights, with which tokens choose their experts evenly.

    Random attention gives a sequence's tokens much the same output. Over many layers that would drown their
    embeddings, and they would all go to the same few experts.
    """
    linears = {path: each for path, each in weights(blueprint).items() if is_linear(each)}
    if not any(each.experts for each in linears.values()):
        return {}
    gains = {path: len(blueprint.layers) ** -0.5 for path, each in linears.items() if each.axes[1] == "heads"}
    tied = blueprint.head is None  # The logits would grow with the embedding.
    return gains if tied else gains | {"embedding": blueprint.config.hidden_size**0.5}


def salt_of(path: str) -> int:
    """What a weight folds into the key, so that its draw does not depend on the others."""
    return zlib.crc32(path.encode()) >> 1


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _random_weight(
    key: Key[Array, ""],
    salt: int,
    gain: float,
    spec: Spec,
    placement: Placement,
    quantizers: tuple[Quantizer | None, ...],
) -> Any:
    if isinstance(spec, ArraySpec) and spec.initial != "normal":
        return place_array(jnp.full(spec.shape, spec.initial == "ones"), spec, placement)
    axes, shape = dimensions(spec)
    weight = jax.random.normal(jax.random.fold_in(key, salt), shape) * (gain * (1, *shape)[-1] ** -0.5)
    weight = jax.lax.with_sharding_constraint(weight, placement.sharding(*axes))
    if isinstance(spec, ArraySpec):
        return place_array(weight, spec, placement)
    bias = jnp.zeros(shape[:-1]) if spec.bias else None
    values = next((each(weight) for each in quantizers if each and each.covers(spec)), weight)
    return place_linear(values, spec, placement, bias)
