"""Widening int8 entries, two in one multiply-add: as a bfloat16, a byte b reads b * 2**-133."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels.mosaic import Ref
from pallas_kernels.mosaic.threads import multiply_pairs, ptx, word

WIDENED_UNIT = 2.0**33  # What a 1 in a widened entry stands for.
NEIGHBOURS, ALTERNATES = ("0x4140", "0x4342"), ("0x4240", "0x4341")  # Two ways to pair a word's bytes.


def widen(four: ir.Value, scales: tuple[ir.Value, ir.Value], pairs: tuple[str, str]) -> list[ir.Value]:
    """A word of entries -> two words of `entry * scale / WIDENED_UNIT`, with a scale for each half."""
    both = ptx("prmt.b32 $0, $1, $2, 0x7632;", *map(as_word, scales))
    factor = multiply_pairs(both, word(0x71807180))  # 2**100
    offset = multiply_pairs(both, word(0xB280B280))  # -128 * 2**-33
    unsigned = arith.xori(as_word(four), word(0x80808080))
    return [multiply_pairs(ptx(f"prmt.b32 $0, $1, 0, {pair};", unsigned), factor, offset) for pair in pairs]


def widen_matrix(entries: Ref, scales: Ref, target: Ref) -> None:
    """64 rows, from shared memory to shared memory."""
    layout = plgpu.Layout.WGMMA_UPCAST_2X
    result = plgpu.ShapeDtypeStruct(entries.shape, jnp.bfloat16, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout, layout.reduce(1)), return_type=result)
    def run(_: Any, entries: mgpu.FragmentedArray, scales: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = np.empty_like(entries.registers)
        for i, four in enumerate(entries.registers.flat):
            words = widen(four, (scales.registers.flat[i % 2],) * 2, NEIGHBOURS)
            wide = vector.from_elements(ir.VectorType.get((2,), words[0].type), words)
            registers.flat[i] = vector.bitcast(ir.VectorType.get((4,), ir.BF16Type.get()), wide)
        return mgpu.FragmentedArray(_registers=registers, _layout=entries.layout, _is_signed=None)

    target[...] = run(
        plgpu.load(entries, layout=layout), plgpu.load(scales, layout=layout.reduce(1), optimized=False)
    )


def as_word(register: ir.Value) -> ir.Value:
    return mgpu.utils.bitcast(register, ir.IntegerType.get_signless(32))
