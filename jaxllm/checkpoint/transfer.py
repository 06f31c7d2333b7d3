"""Moving a checkpoint to its devices: a few parts at a time, read and compiled for in threads."""

import collections
import concurrent.futures
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxllm.checkpoint.formats.packed_ints import PackedInts
from jaxllm.checkpoint.tensors import Tensor
from jaxllm.model.assembly import place_array, place_linear
from jaxllm.model.linear import Linear, LinearSpec
from jaxllm.model.sharding import Axis, Placement
from jaxllm.model.specs import ArraySpec, dimensions
from jaxllm.progress import progress
from jaxllm.quantization.rounding import Rounding

PARTS_IN_FLIGHT = 6

# Runs in a worker thread. What it returns runs in the caller's, in order, because every device and
# every host must launch programs that communicate in the same order.
Loader = Callable[[], Callable[[], Any]]


def run_loaders(loaders: Mapping[str, Loader]) -> dict[str, Any]:
    parts = {}
    waiting = iter(loaders.values())
    with concurrent.futures.ThreadPoolExecutor(PARTS_IN_FLIGHT) as pool:
        started: collections.deque[concurrent.futures.Future] = collections.deque()
        for path in progress(loaders, "Loading"):
            while len(started) < PARTS_IN_FLIGHT and (loader := next(waiting, None)):
                started.append(pool.submit(loader))
            parts[path] = jax.block_until_ready(started.popleft().result()())
    return parts


def fitting_sharding(shape: tuple[int, ...], placement: Placement, *axes: Axis | None) -> jax.NamedSharding:
    """An axis that does not divide over its devices is left whole."""
    pairs = zip(axes, shape, strict=False)
    return placement.sharding(*(axis if size % placement.shards(axis) == 0 else None for axis, size in pairs))


def upload(host: Any, placement: Placement, *axes: Axis | None) -> Array:
    """Each device gets only its share."""
    sharding = fitting_sharding(host.shape, placement, *axes)
    copy = isinstance(host, np.memmap) or None  # A CPU's array must not alias a file.
    return jax.make_array_from_callback(
        host.shape, sharding, lambda i: np.array(host[i], copy=copy)
    ).block_until_ready()


def send_floats(
    tensor: Tensor, spec: ArraySpec | LinearSpec, placement: Placement, rounding: Rounding | None = None
) -> Callable[[], Any]:
    """The table, or a Linear with no bias."""
    blocks = [upload(tensor.read_rows(*rows), placement, *dimensions(spec)[0]) for rows in tensor.blocks()]
    if (
        len(blocks) == 1
        and blocks[0].dtype == placement.param_dtype
        and rounding is None
        and placement.fsdp == 1
    ):
        return lambda: blocks[0] if isinstance(spec, ArraySpec) else spec.linear(blocks[0])
    return _compile_ahead(blocks, spec, placement, rounding)


def send_words(host: PackedInts, spec: LinearSpec, placement: Placement) -> Callable[[], Linear]:
    outputs, inputs = spec.axes

    def send(array: Any, *axes: Axis | None) -> Array:
        return upload(array, placement, *spec.stacked_axes(*axes))

    stored = host.map_scales(lambda array: send(array, outputs)).replace(
        words=send(host.words, *(spec.axes if host.layout == "rows" else (inputs, outputs))),
        order=None if host.order is None else send(host.order, inputs),
    )
    return _compile_ahead(stored, spec, placement, None)


def _compile_ahead(stored: Any, *static: Any) -> Callable[[], Any]:
    return functools.partial(convert.lower(stored, *static).compile(), stored)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def convert(
    stored: PackedInts | list[Array],
    spec: ArraySpec | LinearSpec,
    placement: Placement,
    rounding: Rounding | None,
) -> Any:
    """The table or Linear, with no bias, of packed words or of a float matrix's blocks of rows."""
    if isinstance(stored, PackedInts):
        assert isinstance(spec, LinearSpec)
        return place_linear(stored.to_codes(spec.shape[1]), spec, placement, order=stored.order)
    weight = jax.lax.with_sharding_constraint(
        jnp.concatenate(stored), placement.sharding(*dimensions(spec)[0])
    )
    if isinstance(spec, ArraySpec):
        return place_array(weight, spec, placement)
    return place_linear(rounding(weight) if rounding else weight, spec, placement)
