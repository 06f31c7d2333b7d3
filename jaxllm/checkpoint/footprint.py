"""What a model will take on each device, known from its configuration alone."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.checkpoint.formats import read_format
from jaxllm.checkpoint.orbax.manifest import Manifest
from jaxllm.hub.weight_files import is_native
from jaxllm.model.assembly import shard_group_size
from jaxllm.model.config import Config
from jaxllm.model.devices import memory_fraction, total_bytes
from jaxllm.model.linear import LinearSpec
from jaxllm.model.placement import imagined_on
from jaxllm.model.sharding import EXPERT, MODEL, Placement
from jaxllm.model.specs import ArraySpec, Spec, describe, dimensions
from jaxllm.model.transformer import Model
from jaxllm.quantization.rounding import Rounding, choose_rounding, leaves_floats
from pallas_kernels.matmul import pack

_SHARE_FOR_WEIGHTS = 0.85  # What is suggested must leave room for a cache.
_WIDER_SPLITS = (2, 4, 8, 16, 32, 64)
# Shares of a GPU to suggest for JAX, and for each the most of it that the weights may take.
_LARGER_SHARES = {0.9: 0.9, 0.95: 0.97}

Roundings = tuple[Rounding | None, ...]  # A projection takes the first that covers it.


def stored_roundings(config: Config, blueprint: Model) -> tuple[Rounding, ...]:
    """How a checkpoint's projections are quantised."""
    if config.folder and is_native(config.folder):
        return Manifest.read(config.folder).roundings(blueprint)
    format = read_format(config.origin)
    return (format.usual,) if format and format.usual else ()


def weight_bytes(blueprint: Model, *roundings: Rounding | None) -> int:
    """On each device. Along `fsdp` it takes all to be split, since what is not is small."""
    placement = blueprint.placement
    specs = describe(blueprint, placement).values()
    return sum(_bytes(spec, placement, roundings) for spec in specs) // placement.fsdp


def read_bytes(blueprint: Model, *roundings: Rounding | None) -> int:
    """What a step of one token reads of the weights on each device, on average over its choices."""
    embedding = blueprint.embedding if blueprint.head is None else None  # Otherwise it reads one row.
    by_layer = blueprint.layer_embedding and blueprint.layer_embedding.replace(table=None)
    read = blueprint.replace(embedding=embedding, position_embedding=None, layer_embedding=by_layer)
    return _sums(read, lambda spec: _bytes(spec, blueprint.placement, roundings))[1]


def count_parameters(blueprint: Model) -> tuple[int, int]:
    """All of them, and the active ones."""
    return _sums(blueprint, _parameters)


def _sums(blueprint: Model, size: Callable[[Spec], int]) -> tuple[int, int]:
    """Over all weights, and over all but the experts that a token does not choose."""

    def total(tree: Any) -> int:
        return sum(map(size, describe(tree, blueprint.placement).values()))

    idle = (total(each.weights) * (each.experts - each.top_k) // each.experts for each in blueprint.choices())
    return (whole := total(blueprint)), whole - sum(idle)


def _parameters(spec: Spec) -> int:
    shape = dimensions(spec)[1]
    return math.prod(shape) + (math.prod(shape[:-1]) if isinstance(spec, LinearSpec) and spec.bias else 0)


@functools.lru_cache(maxsize=256)
def _bytes(spec: Spec, placement: Placement, roundings: Roundings) -> int:
    axes, shape = dimensions(spec)
    shard = placement.sharding(*axes).shard_shape(shape)
    if isinstance(spec, ArraySpec):
        return math.prod(shard) * spec.held_as(placement).itemsize
    bias = 4 * math.prod(shard[:-1]) if spec.bias else 0
    if not (rounding := next((each for each in roundings if each and each.covers(spec)), None)):
        return math.prod(shard) * placement.param_dtype.itemsize + bias
    group = shard_group_size(rounding.group_for(spec.shape[1]), spec, placement)
    on_shard = dataclasses.replace(rounding, group_size=group)
    packed = jax.eval_shape(lambda: pack(on_shard(jnp.zeros(shard)), placement.kernels))
    return total_bytes(packed.arrays) + bias


def check_fits(
    blueprint: Model,
    stored: tuple[Rounding, ...],
    rounding: Rounding | None,
    memory: tuple[int, int] | None,
) -> None:
    """Refuses weights larger than a device's free memory. `rounding` is what the user asked for, if any."""
    if memory is None:
        return
    free = memory[1]
    if (needed := weight_bytes(blueprint, *stored, rounding)) <= free:
        return
    fitting: dict[str, str] = {}
    if blueprint.mesh.devices.flat[0].platform != "tpu" and (setting := _larger_share(needed, *memory)):
        fitting["share"] = f"{setting} in the environment before JAX starts"
    for kind, change, size in _smaller(blueprint, stored, rounding):
        if size <= _SHARE_FOR_WEIGHTS * free:
            fitting.setdefault(kind, f"{change} ({size / 1e9:.1f} GB)")
    raise ValueError(
        f"the model takes {needed / 1e9:.1f} GB on each device, and {free / 1e9:.1f} GB are free of the "
        f"{memory[0] / 1e9:.1f} that JAX may use. "
        + (f"It would fit with {', or '.join(fitting.values())}" if fitting else "Use a smaller model")
    )


def _larger_share(needed: int, total: int, free: int) -> str | None:
    """The setting, if any, that gives JAX enough of a GPU."""
    name, now = memory_fraction()
    for share, for_weights in _LARGER_SHARES.items():
        if share > now and needed <= for_weights * (free + total * (share / now - 1)):
            return f"{name}={share}"
    return None


def _smaller(
    blueprint: Model, stored: tuple[Rounding, ...], rounding: Rounding | None
) -> Iterator[tuple[str, str, int]]:
    """Ways to take less memory, the mildest of each kind first: the kind, the option and the bytes."""
    if (placement := blueprint.placement).param_dtype == jnp.float32:
        halved = dataclasses.replace(placement, param_dtype=jnp.dtype(jnp.bfloat16))
        option = "dtype" if placement.dtype == jnp.float32 else "param_dtype"
        yield (
            "dtype",
            f"a 16-bit {option}",
            weight_bytes(blueprint.replace(placement=halved), *stored, rounding),
        )
    for name in ("int8", "int4") if leaves_floats(stored) else ():
        yield "quantize", f"quantize={name!r}", weight_bytes(blueprint, *stored, choose_rounding(name, None))
    axes = (MODEL, EXPERT) if blueprint.choices() else (MODEL,)
    for shards, axis in itertools.product(_WIDER_SPLITS, axes):
        size = weight_bytes(imagined_on(blueprint, shards, axis), *stored, rounding)
        yield "mesh", f"mesh=make_mesh({axis}={shards})", size
