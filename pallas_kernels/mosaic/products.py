"""Matrix products on the tensor cores."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import vector
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels.backend import Backend
from pallas_kernels.mosaic import WGMMA, WGMMA_ROWS, Index, Ref
from pallas_kernels.mosaic.threads import instruction

MMA = """mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
    {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"""


class Factors(NamedTuple):
    """`left @ right`, with each row times its scale if there are any."""

    left: Array | Ref
    right: Ref
    scales: Float32[Array, " 64"] | None
    sum: int = 0  # Which of several sums it adds to.


def zeros(columns: int) -> Float32[Array, "64 columns"]:
    return plgpu.layout_cast(jnp.zeros((WGMMA_ROWS, columns), jnp.float32), WGMMA)


def across(values: Float32[Array, " size"], like: Float32[Array, "64 columns"], axis: int) -> Array:
    """A value for each row or each column, spread over a matrix."""
    return plgpu.layout_cast(lax.broadcast_in_dim(values, like.shape, [axis]), WGMMA)


def add_product(
    total: Float32[Array, "64 columns"], left: Array | Ref, right: Ref, backend: Backend
) -> Float32[Array, "64 columns"]:
    if backend == "hopper":
        return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, left, right))(plgpu.ACC.init(total))
    # Not constants of the module, which must import under jax 0.10 too.
    on_left, on_right = plgpu.Layout.MMA_LHS(jnp.bfloat16), plgpu.Layout.MMA_RHS(jnp.bfloat16)
    held = _relabel(left, on_left) if isinstance(left, jax.Array) else plgpu.load(left, layout=on_left)
    return plgpu.mma(total, held, plgpu.load(right, layout=on_right))


def warp_product(sums: Any, left: Sequence[ir.Value], right: list[ir.Value]) -> list[ir.Value]:
    """One warp's `sums + left @ right` of 16 x 16 x 8, on pairs of floats and words of bfloat16."""
    before = [vector.extract(pair, [], [i]) for pair in sums for i in range(2)]
    after = mgpu.utils.inline_ptx(
        MMA, *left, *right, *before, result_types=[before[0].type] * 4, convergent=True
    )
    return [vector.from_elements(sums[0].type, list(after[i : i + 2])) for i in (0, 2)]


def sum_products(
    steps: Index,
    factors: Callable[[Index], Iterable[Factors]],
    release: Callable[[Index], None],
    columns: int,
    backend: Backend,
    *,
    overlap: bool,
    scaled: bool,
    sums: int = 1,
) -> list[Float32[Array, "64 columns"]]:
    """The sums of `left @ right` over each step's pairs. `release(step)` follows a step's last read.

    wgmma runs while a generator prepares the next pair; with `overlap`, from one step to the next too.
    Then a step is released during the next, and the last one never. `scaled` pairs wait for each product.
    """

    def visit(step: Index, totals: list[Array]) -> list[Array]:
        for left, right, scales, which in factors(step):
            if scales is None:
                totals[which] = add_product(totals[which], left, right, backend)
            else:
                # For eight columns, wgmma takes longer than mma.sync does.
                product = add_product(zeros(columns), left, right, "mma" if columns == 8 else backend)
                totals[which] += across(scales, product, 0) * product
        release(step)
        return totals

    def run_wgmma(*accumulators: Ref) -> list[Array]:
        @pl.loop(0, steps)
        def _(step: Index) -> None:
            for count, (left, right, _, which) in enumerate(factors(step)):
                if count == 0 and not isinstance(left, jax.Array):
                    # Mosaic fences only before the loop. In a chain, ptxas then serialises every wgmma.
                    instruction("wgmma.fence.sync.aligned;")
                plgpu.wgmma(accumulators[which], left, right)
                if overlap:
                    plgpu.wgmma_wait(1)
                if overlap and count == 0:
                    pl.when(step > 0)(lambda: release(step - 1))
            if not overlap:
                plgpu.wgmma_wait(0)
                release(step)

        return [accumulator[...] for accumulator in accumulators]

    if backend == "hopper" and not scaled:
        return pl.run_scoped(run_wgmma, *[plgpu.ACC((WGMMA_ROWS, columns), jnp.float32)] * sums)
    return lax.fori_loop(0, steps, visit, [zeros(columns)] * sums)


def _relabel(matrix: BFloat16[Array, "64 depth"], left_layout: Any) -> BFloat16[Array, "64 depth"]:
    """mma's left operand is wgmma's, register for register, but Mosaic has no cast between the two."""
    result = plgpu.ShapeDtypeStruct(matrix.shape, matrix.dtype, layout=left_layout)

    @plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=result)
    def run(_: Any, held: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        layout = left_layout.to_mgpu()
        registers = held.registers.reshape(layout.registers_shape(held.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return run(matrix)
