"""The ways to multiply by a slot: first queries by its keys, then weights by its values.

Each returns the first product and a function that adds the second to a total, and sees to it that
`release` is called. Keys and values are entries, then any scales.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels.attention import warps
from pallas_kernels.attention.widening import widen_matrix
from pallas_kernels.mosaic import WGMMA_ROWS, Ref
from pallas_kernels.mosaic.products import add_product
from pallas_kernels.mosaic.threads import block_barrier, warpgroup_barrier

Total = Float32[Array, "64 dim"]
Weights = BFloat16[Array, "64 keys"]
Products = tuple[Float32[Array, "64 keys"], Callable[[Total, Weights], Total]]
Action = Callable[[], None]


def by_warps(queries: Ref, keys: list[Ref], values: list[Ref], release: Action) -> Products:
    return warps.times_keys(queries, keys), _then(functools.partial(warps.add_values, values=values), release)


def by_warpgroup(queries: Ref, keys: list[Ref], values: list[Ref], release: Action) -> Products:
    return _times_keys(queries, keys[0]), _then(
        functools.partial(add_product, right=values[0], backend="hopper"), release
    )


def through(widened: Ref, queries: Ref, keys: list[Ref], values: list[Ref], release: Action) -> Products:
    """wgmma reads a bfloat16 copy of an int8 slot."""
    for half, (entries, scales) in enumerate((keys, values)):
        widen_matrix(entries, scales, widened.at[half])
    plgpu.commit_smem()
    release()
    return by_warpgroup(queries, [widened.at[0]], [widened.at[1]], lambda: None)


def in_turns(queries: Ref, keys: list[Ref], values: list[Ref], release: Action) -> Products:
    """One of two warpgroups has the tensor cores while the other computes its weights.

    `release` is of the slot before. A loop of these lies between `sit_out(0)` and `sit_out(1)`, so
    that the warpgroup that refills a slot is the last to read it.
    """

    def add_values(total: Total, weights: Weights) -> Total:
        def run(accumulator: Ref) -> None:
            plgpu.wgmma(accumulator, weights, values[0])
            block_barrier()  # Before the wgmma, ptxas would move it ahead of the weights.

        return pl.run_state(run)(plgpu.ACC.init(total))

    return _times_keys(queries, keys[0], block_barrier, release), add_values


def sit_out(warpgroup: int) -> None:
    pl.when(lax.axis_index("warpgroup") == warpgroup)(lambda: block_barrier())


def _times_keys(queries: Ref, keys: Ref, *meanwhile: Action) -> Float32[Array, "64 keys"]:
    def run(accumulator: Ref) -> Array:
        plgpu.wgmma(accumulator, queries, keys.transpose((1, 0)))
        for action in meanwhile:
            action()
        return accumulator[...]

    return pl.run_scoped(run, plgpu.ACC((WGMMA_ROWS, keys.shape[0]), jnp.float32))


def _then(
    add_values: Callable[[Total, Weights], Total], release: Action
) -> Callable[[Total, Weights], Total]:
    def run(total: Total, weights: Weights) -> Total:
        total = add_values(total, weights)
        warpgroup_barrier()
        release()
        return total

    return run
