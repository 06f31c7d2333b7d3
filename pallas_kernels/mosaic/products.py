"""Matrix products on the tensor cores."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels.backend import Backend
from pallas_kernels.mosaic import WGMMA, WGMMA_ROWS, Ref

MMA_LEFT, MMA_RIGHT = plgpu.Layout.MMA_LHS(jnp.bfloat16), plgpu.Layout.MMA_RHS(jnp.bfloat16)


def zeros(columns: int) -> Float32[Array, "64 columns"]:
    return plgpu.layout_cast(jnp.zeros((WGMMA_ROWS, columns), jnp.float32), WGMMA)


def add_products(
    total: Float32[Array, "64 columns"], factors: Iterable[tuple[Array | Ref, Ref]], backend: Backend
) -> Float32[Array, "64 columns"]:
    """`total + left @ right` for each pair. A generator can prepare a pair while the last one is multiplied."""
    if backend == "hopper":

        def issue(accumulator: Ref) -> None:
            for left, right in factors:
                plgpu.wgmma(accumulator, left, right)

        return pl.run_state(issue)(plgpu.ACC.init(total))
    for left, right in factors:
        held = _relabel(left) if isinstance(left, jax.Array) else plgpu.load(left, layout=MMA_LEFT)
        total = plgpu.mma(total, held, plgpu.load(right, layout=MMA_RIGHT))
    return total


def _relabel(matrix: BFloat16[Array, "64 depth"]) -> BFloat16[Array, "64 depth"]:
    """mma's left operand is wgmma's, register for register, but Mosaic has no cast between the two."""
    result = plgpu.ShapeDtypeStruct(matrix.shape, matrix.dtype, layout=MMA_LEFT)

    @plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=result)
    def run(_: Any, held: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        layout = MMA_LEFT.to_mgpu()
        registers = held.registers.reshape(layout.registers_shape(held.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return run(matrix)
