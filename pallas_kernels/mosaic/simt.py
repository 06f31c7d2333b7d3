"""Code for one thread, as in CUDA. To Mosaic a scalar is a register, so it may differ between threads.

Every thread of a warp must call the `warp_` functions together.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int32, Shaped

from pallas_kernels.mosaic import Index, Ref
from pallas_kernels.mosaic.products import MMA
from pallas_kernels.mosaic.threads import SCALAR, address

WARP = 32

Scalar = Shaped[Array, ""]
Word = Int32[Array, ""]  # It may hold two bfloat16s.
Float = Float32[Array, ""]


def inline(
    text: str, results: Sequence[DTypeLike], *operands: Scalar | int, at: Ref = None, collective: bool = False
) -> list[Scalar]:
    """PTX whose registers are the results, then the address of the reference `at`, then the operands."""
    types = [plgpu.ShapeDtypeStruct((), np.dtype(dtype), layout=SCALAR) for dtype in results]
    refs = [] if at is None else [at]

    @plgpu.inline_mgpu(arg_types=([plgpu.RefType()] * len(refs), [SCALAR] * len(operands)), return_type=types)
    def run(_: Any, refs: list[ir.Value], operands: list[mgpu.FragmentedArray]) -> list[mgpu.FragmentedArray]:
        values = mgpu.utils.inline_ptx(
            text,
            *map(address, refs),
            *(each.registers.item() for each in operands),
            result_types=[mgpu.utils.dtype_to_ir_type(dtype) for dtype in results],
            has_side_effects=bool(refs),
            convergent=collective,
        )
        signs = map(mgpu.utils.is_signed, results)
        return [
            mgpu.FragmentedArray.splat(v, (), is_signed=s) for v, s in zip(values or (), signs, strict=True)
        ]

    return run(refs, [jnp.asarray(each) for each in operands])


def thread_in_block() -> Word:
    return inline("mov.u32 $0, %tid.x;", [jnp.int32])[0]


def warp_and_lane() -> tuple[Word, Word]:
    thread = thread_in_block()
    return lax.shift_right_logical(thread, 5), thread & WARP - 1


def block_warps() -> int:
    return 4 * lax.axis_size("warpgroup")


def load_words(ref: Ref, *place: Index) -> list[Scalar]:
    """16 aligned bytes of global memory: four floats, or four words of a bfloat16 array."""
    dtype = jnp.float32 if ref.dtype == jnp.float32 else jnp.int32
    return inline("ld.global.v4.b32 {$0, $1, $2, $3}, [$4];", [dtype] * 4, at=ref.at[place])


def load_eight(ref: Ref, *place: Index) -> list[Float]:
    if ref.dtype == jnp.float32:
        return load_words(ref, *place) + load_words(ref, *place[:-1], place[-1] + 4)
    return unpacked(load_words(ref, *place))


def store_words(words: Sequence[Word], ref: Ref, *place: Index) -> None:
    inline("st.global.v4.b32 [$0], {$1, $2, $3, $4};", [], *words, at=ref.at[place])


def unpacked(words: Sequence[Word]) -> list[Float]:
    halves = (half for word in words for half in (lax.shift_left(word, 16), word & ~0xFFFF))
    return [lax.bitcast_convert_type(half, jnp.float32) for half in halves]


def packed(values: Sequence[Float]) -> list[Word]:
    """Rounded to bfloat16."""
    pairs = zip(values[::2], values[1::2], strict=True)
    return [inline("cvt.rn.bf16x2.f32 $0, $2, $1;", [jnp.int32], *pair)[0] for pair in pairs]


def total(values: Iterable[Scalar]) -> Scalar:
    """In order, and without the zero that `sum` starts from."""
    return functools.reduce(jnp.add, values)


def count_ones(word: Word) -> Word:
    return inline("popc.b32 $0, $1;", [jnp.int32], word)[0]


def atomic_or(bits: Word, shared: Ref, *place: Index) -> None:
    inline("red.shared.or.b32 [$0], $1;", [], bits, at=shared.at[place])


def warp_reduce(operation: str, value: Word) -> Word:
    """The "add", "min" or "max" of integers."""
    return inline(f"redux.sync.{operation}.s32 $0, $1, -1;", [jnp.int32], value, collective=True)[0]


def warp_sum(value: Float, lanes: int = WARP) -> Float:
    """Over each run of so many lanes."""
    for bit in range((lanes - 1).bit_length()):
        shuffle = f"shfl.sync.bfly.b32 $0, $1, {1 << bit}, 31, -1;"
        value += inline(shuffle, [jnp.float32], value, collective=True)[0]
    return value


def warp_mma(sums: Sequence[Float], left: Sequence[Word], right: Sequence[Word]) -> list[Float]:
    """`sums + left @ right` of 16 x 16 x 8."""
    return inline(MMA, [jnp.float32] * 4, *left, *right, *sums, collective=True)
