"""What a model will take on each device, known from its configuration alone."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jaxllm.checkpoint.formats import read_format
from jaxllm.checkpoint.orbax.manifest import Manifest
from jaxllm.hub.weight_files import is_native
from jaxllm.model.assembly import shard_group_size
from jaxllm.model.config import Config
from jaxllm.model.devices import total_bytes
from jaxllm.model.placement import imagined_on
from jaxllm.model.sharding import Placement
from jaxllm.model.specs import ArraySpec, Spec, describe, dimensions
from jaxllm.model.transformer import Model
from jaxllm.quantization.rounding import BITS, Rounding, choose_rounding
from pallas_kernels.matmul import pack

_SHARE_FOR_WEIGHTS = 0.85  # What is suggested must leave room for a cache.
_WIDER_SPLITS = (2, 4, 8, 16, 32, 64)


def stored_rounding(config: Config) -> Rounding | None:
    """The bits and groups of most of a quantised checkpoint's projections."""
    if config.folder and is_native(config.folder):
        first = next(iter(Manifest.read(config.folder).quantized.values()), None)
        return Rounding(first["bits"], first["group_size"]) if first else None
    format = read_format(config.origin)
    return format.usual if format else None


def weight_bytes(blueprint: Model, rounding: Rounding | None) -> int:
    """On each device."""
    placement = blueprint.placement
    return sum(_bytes(spec, placement, rounding) for spec in describe(blueprint, placement).values())


@functools.lru_cache(maxsize=256)
def _bytes(spec: Spec, placement: Placement, rounding: Rounding | None) -> int:
    axes, shape = dimensions(spec)
    shard = placement.sharding(*axes).shard_shape(shape)
    if isinstance(spec, ArraySpec):
        return math.prod(shard) * spec.held_as(placement).itemsize
    bias = 4 * math.prod(shard[:-1]) if spec.bias else 0
    if rounding is None or not rounding.covers(spec):
        return math.prod(shard) * placement.param_dtype.itemsize + bias
    group = shard_group_size(rounding.group_for(spec.shape[1]), spec, placement)
    on_shard = dataclasses.replace(rounding, group_size=group)
    packed = jax.eval_shape(lambda: pack(on_shard(jnp.zeros(shard)), placement.kernels))
    return total_bytes(packed.arrays) + bias


def check_fits(
    blueprint: Model,
    stored: Rounding | None,
    rounding: Rounding | None,
    memory: tuple[int, int] | None,
) -> None:
    """Refuses weights larger than a device's free memory. `rounding` is what the user asked for, if any."""
    if memory is None:
        return
    free = memory[1]
    if (needed := weight_bytes(blueprint, stored or rounding)) <= free:
        return
    fitting: dict[str, str] = {}
    for kind, change, size in _smaller(blueprint, stored, rounding):
        if size <= _SHARE_FOR_WEIGHTS * free:
            fitting.setdefault(kind, f"{change} ({size / 1e9:.1f} GB)")
    raise ValueError(
        f"the model takes {needed / 1e9:.1f} GB on each device, and {free / 1e9:.1f} GB are free of the "
        f"{memory[0] / 1e9:.1f} that JAX may use. "
        + (f"It would fit with {', or '.join(fitting.values())}" if fitting else "Use a smaller model")
    )


def _smaller(
    blueprint: Model, stored: Rounding | None, rounding: Rounding | None
) -> Iterator[tuple[str, str, int]]:
    """Ways to take less memory, the mildest of each kind first: the kind, the option and the bytes."""
    if (placement := blueprint.placement).param_dtype == jnp.float32:
        halved = dataclasses.replace(placement, param_dtype=jnp.dtype(jnp.bfloat16))
        option = "dtype" if placement.dtype == jnp.float32 else "param_dtype"
        yield (
            "dtype",
            f"a 16-bit {option}",
            weight_bytes(blueprint.replace(placement=halved), stored or rounding),
        )
    for name in () if stored else reversed(BITS):
        yield "quantize", f"quantize={name!r}", weight_bytes(blueprint, choose_rounding(name, None))
    for shards in _WIDER_SPLITS:
        size = weight_bytes(imagined_on(blueprint, shards), stored or rounding)
        yield "mesh", f"mesh=make_mesh(model={shards})", size
