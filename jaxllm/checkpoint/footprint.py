"""What a model will take on each device, known from its configuration alone."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jaxllm.checkpoint.files import MANIFEST, read_json
from jaxllm.checkpoint.formats import read_format
from jaxllm.checkpoint.weight_files import is_native
from jaxllm.model.assembly import shard_group_size, specs_by_path
from jaxllm.model.config import Config
from jaxllm.model.devices import total_bytes
from jaxllm.model.parameters import LinearSpec, NormSpec, Spec
from jaxllm.model.placement import Placement
from jaxllm.quantization.rounding import BITS, Rounding, choose_rounding, round_to_nearest
from pallas_kernels.matmul import pack

_SHARE_FOR_WEIGHTS = 0.85  # What is suggested must leave room for a cache.
_WIDER_SPLITS = (2, 4, 8, 16, 32, 64)


def stored_rounding(config: Config) -> Rounding | None:
    """The bits and groups of most of a quantised checkpoint's projections."""
    if config.folder and is_native(config.folder):
        first = next(iter(read_json(config.folder / MANIFEST).get("quantized", {}).values()), None)
        return Rounding(first["bits"], first["group_size"]) if first else None
    format = read_format(config.origin)
    return Rounding(*format.usual) if format else None


def weight_bytes(config: Config, placement: Placement, rounding: Rounding | None) -> int:
    """On each device. `rounding` applies to the layers' projections."""
    return sum(
        _part_bytes(spec, placement, rounding if path.startswith("layers.") else None)
        for path, spec in specs_by_path(config, placement).items()
    )


@functools.lru_cache(maxsize=256)
def _part_bytes(spec: Spec, placement: Placement, rounding: Rounding | None) -> int:
    if isinstance(spec, NormSpec):
        return 4 * spec.size * (1 + spec.bias)
    shard = [size // placement.shards(axis) for size, axis in zip(spec.shape, spec.axes, strict=True)]
    bias = 4 * shard[0] if isinstance(spec, LinearSpec) and spec.bias else 0
    if rounding is None:
        return math.prod(shard) * placement.param_dtype.itemsize + bias
    assert isinstance(spec, LinearSpec)
    group = shard_group_size(rounding.group_for(spec.shape[1]), spec, placement)
    packed = jax.eval_shape(
        lambda: pack(round_to_nearest(jnp.zeros(shard), rounding.bits, group), placement.kernels)
    )
    return total_bytes(packed.arrays) + bias


def check_fits(
    config: Config,
    placement: Placement,
    stored: Rounding | None,
    rounding: Rounding | None,
    memory: tuple[int, int] | None,
) -> None:
    """Refuses weights larger than a device's free memory. `rounding` is what the user asked for, if any."""
    if memory is None:
        return
    free = memory[1]
    if (needed := weight_bytes(config, placement, stored or rounding)) <= free:
        return
    fitting: dict[str, str] = {}
    for kind, change, size in _smaller(config, placement, stored, rounding):
        if size <= _SHARE_FOR_WEIGHTS * free:
            fitting.setdefault(kind, f"{change} ({size / 1e9:.1f} GB)")
    raise ValueError(
        f"the model takes {needed / 1e9:.1f} GB on each device, and {free / 1e9:.1f} GB are free of the "
        f"{memory[0] / 1e9:.1f} that JAX may use. "
        + (f"It would fit with {', or '.join(fitting.values())}" if fitting else "Use a smaller model")
    )


def _smaller(
    config: Config, placement: Placement, stored: Rounding | None, rounding: Rounding | None
) -> Iterator[tuple[str, str, int]]:
    """Ways to take less memory, the mildest of each kind first: the kind, the option and the bytes."""
    if placement.param_dtype == jnp.float32:
        halved = dataclasses.replace(placement, param_dtype=jnp.dtype(jnp.bfloat16))
        option = "dtype" if placement.dtype == jnp.float32 else "param_dtype"
        yield "dtype", f"a 16-bit {option}", weight_bytes(config, halved, stored or rounding)
    for name in () if stored else reversed(BITS):
        yield "quantize", f"quantize={name!r}", weight_bytes(config, placement, choose_rounding(name, None))
    for shards in _WIDER_SPLITS:
        size = weight_bytes(config, placement.imagined_on(shards, config), stored or rounding)
        yield "mesh", f"mesh=make_mesh(model={shards})", size
