"""A slot of weights in shared memory, as left operands of the tensor cores, whatever its encoding."""

from collections.abc import Iterator

from jax.experimental import pallas as pl
from jaxtyping import Array

from pallas_kernels.matmul.gpu.registers import dequantize
from pallas_kernels.matmul.gpu.unpacking import SHORTFALL
from pallas_kernels.matmul.layouts.affine import DEPTH
from pallas_kernels.matmul.layouts.gpu import affine_group
from pallas_kernels.matmul.weight import PackedWeight
from pallas_kernels.mosaic import Index, Ref


def pieces(
    slots: Ref, slot: Index, inputs: int, size: int, packed: PackedWeight | None, scales_sums: bool
) -> Iterator[tuple[pl.Slice, Array | Ref, Array | None]]:
    """Each piece's inputs among the slot's, its weights, and with `scales_sums` the scales of its product.

    A piece has `size` inputs, or then a group. If a step has more than two, ptxas serialises their products.
    """
    if scales_sums:
        assert packed
        size = affine_group(packed)
    for start in range(0, inputs, size):
        if packed:
            words = packed.arrays[0].shape[-1]
            record = slots.at[slot, pl.ds(start // DEPTH * words, words)]
            yield pl.ds(start, size), *dequantize(record, start % DEPTH, size, packed, scales_sums)
        else:
            yield pl.ds(start, size), slots.at[slot, :, pl.ds(start, size)], None


def finished(sums: Array, packed: PackedWeight | None) -> Array:
    """The true sums, from those of the pieces' products."""
    return sums * 2.0 ** SHORTFALL["mxfp4"] if packed and packed.encoding == "mxfp4" else sums
