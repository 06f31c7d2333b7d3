"""The quantised matmul on a TPU, in Pallas.

Pallas's pipeline brings a block of packed weights into VMEM while the last is multiplied. With few
tokens the vector unit would be the limit if it scaled every weight, so the matrix unit multiplies
the bare values, and each group's sum is scaled. With many tokens there are more sums than
weights, so the weights are scaled. All vector arithmetic is on 32 bits: a v5e has no other.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Float, Float32, Int32

from pallas_kernels.backend import LANES, SUBLANES
from pallas_kernels.matmul.epilogue import Activation, apply_gate
from pallas_kernels.matmul.layouts.affine import DEPTH, stored_group
from pallas_kernels.matmul.layouts.tpu import QUARTERS, slab_rows
from pallas_kernels.matmul.tpu.tiling import CHUNK_SLABS, Tiling, choose_tiling, suits_kernel
from pallas_kernels.matmul.weight import PackedWeight, Weight, decode
from pallas_kernels.matmul.xla import reference
from pallas_kernels.padding import cdiv, pad_to, round_up
from pallas_kernels.tpu import Ref, compiler_params, dot

_HALVES = 0x0001_0001  # Times a number, it has that in both halves of a word.


def matmul(
    x: Float[Array, "tokens inputs"],
    weights: tuple[Weight, ...],
    residual: Float[Array, "tokens outputs"] | None,
    gate: Activation | None,
    out_dtype: DTypeLike,
) -> tuple[Float[Array, "tokens _"], ...]:
    """A launch for each weight. XLA is as fast for floats, and can compile any activation of a gate."""
    products = tuple(
        _product(x, weight, residual, jnp.dtype(out_dtype))
        if isinstance(weight, PackedWeight) and suits_kernel(x, weight)
        else reference.matmul(x, (weight,), residual, None, out_dtype)[0]
        for weight in weights
    )
    return apply_gate(products, gate)


@functools.partial(jax.jit, static_argnames="out_dtype")
def _product(
    x: BFloat16[Array, "tokens inputs"],
    weight: PackedWeight,
    residual: Float[Array, "tokens outputs"] | None,
    out_dtype: DTypeLike,
) -> Float[Array, "tokens outputs"]:
    tokens, (outputs, inputs) = len(x), weight.shape
    t = choose_tiling(tokens, weight)
    depth = round_up(inputs, DEPTH)

    def kernel(x_ref: Ref, packed_ref: Ref, affine_ref: Ref, *refs: Ref) -> None:
        *residual_refs, out_ref, sums_ref = refs
        sums_ref[...] = (
            residual_refs[0][...].astype(jnp.float32) if residual_refs else jnp.zeros_like(sums_ref)
        )
        add_product(sums_ref, x_ref, (packed_ref, affine_ref), weight, t)
        out_ref[...] = sums_ref[...].astype(out_dtype)

    rows, columns = round_up(tokens, SUBLANES), round_up(outputs, LANES)
    block = (t.tokens, t.tiles * LANES)
    out_spec = pl.BlockSpec(block, lambda i, j: (i, j))
    packed = weight.arrays[:2]
    residuals = [] if residual is None else [pad_to(residual, rows, columns)]
    out = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((rows, columns), out_dtype),
        grid=(cdiv(rows, block[0]), cdiv(columns, block[1])),
        in_specs=[
            pl.BlockSpec((t.tokens, depth), lambda i, j: (i, 0)),
            *(pl.BlockSpec((t.tiles, *array.shape[1:]), lambda i, j: (j, 0, 0)) for array in packed),
            *(out_spec for _ in residuals),
        ],
        out_specs=out_spec,
        scratch_shapes=[pltpu.VMEM(block, jnp.float32)],
        compiler_params=compiler_params("parallel", "parallel"),
        name=f"{encoding_name(weight)}_matmul",
    )(pad_to(x, rows, depth), *packed, *residuals)
    return out[:tokens, :outputs]


def add_product(
    sums_ref: Ref, x_ref: Ref, weight_refs: Sequence[Ref], weight: PackedWeight, tiling: Tiling
) -> None:
    """Adds a block of x times a block of `weight`, whose packed and affine words are in `weight_refs`."""
    (packed_ref, affine_ref), inputs = weight_refs, weight.shape[1]
    group, word_rows = stored_group(weight.group_size, inputs), slab_rows(weight.bits)
    multiply = _scale_sums if tiling.scales_sums else _scale_weights
    widen, bias = _DECODERS[encoding_name(weight)]

    def add_chunk(chunk: Int32[Array, ""] | int, count: int = CHUNK_SLABS) -> None:
        def span(per_slab: int) -> pl.Slice:
            stride = CHUNK_SLABS * per_slab
            start = chunk * stride if isinstance(chunk, int) else pl.multiple_of(chunk * stride, stride)
            return pl.ds(start, round_up(count * per_slab, SUBLANES))

        packed_ints = _side_by_side(packed_ref[:, span(word_rows), :])
        affine = _side_by_side(affine_ref[:, span(DEPTH // group), :])
        scales = pltpu.bitcast(affine & ~0xFF, jnp.float32)
        zeros = None if bias is None else ((affine & 0xFF) + bias).astype(jnp.float32)
        values = [widen(_quarters(slab, weight.bits)) for slab in _split_rows(packed_ints, word_rows)]
        sums_ref[...] += multiply(x_ref[:, span(DEPTH)], values, scales, zeros, group)

    chunks, spare_slabs = divmod(cdiv(inputs, DEPTH), CHUNK_SLABS)
    if chunks:
        pl.loop(0, chunks)(add_chunk)
    if spare_slabs:
        add_chunk(chunks, spare_slabs)


def encoding_name(weight: Weight) -> str:
    return weight.name if isinstance(weight, PackedWeight) else "float"


def _side_by_side(tiles: Int32[Array, "tiles rows lanes"]) -> Int32[Array, "rows columns"]:
    return jnp.concatenate([tiles[i] for i in range(len(tiles))], axis=1)


def _split_rows(array: Array, rows: int) -> list[Array]:
    return [array[start : start + rows] for start in range(0, len(array), rows)]


def _quarters(slab: Int32[Array, "rows columns"], bits: int) -> Int32[Array, "words columns"]:
    """In order of inputs, with a value at the bottom of each word, or for 4 bits of each half of a word."""
    return jnp.concatenate([slab >> bits * quarter if quarter else slab for quarter in range(QUARTERS)])


def _int8(words: Int32[Array, "depth columns"]) -> Float32[Array, "depth columns"]:
    return (words & 0xFF).astype(jnp.float32)


def _int4(words: Int32[Array, "words columns"]) -> BFloat16[Array, "depth columns"]:
    """128 more than the value: 0x4300 is 128 in bfloat16, where its lowest bit is worth 1."""
    return pltpu.bitcast(words & 0xF * _HALVES | 0x4300 * _HALVES, jnp.bfloat16)


def _e2m1(words: Int32[Array, "words columns"]) -> BFloat16[Array, "depth columns"]:
    """A magnitude m from 2 up is the bfloat16 0x3F00 + (m << 6). A magnitude of 1 is 0x3F00, which is 0.5."""
    normal = (words >> 1 | words >> 2) & _HALVES
    nonzero = (normal | words) & _HALVES
    magnitude = nonzero * 0x3F00 + ((words & (normal | 6 * _HALVES)) << 6)
    return pltpu.bitcast(magnitude | (words & 8 * _HALVES) << 12, jnp.bfloat16)


# Each with what it adds to the values, if they have zero points.
_DECODERS: dict[str, tuple[Callable[[Array], Array], int | None]] = {
    "int8": (_int8, 0),
    "int4": (_int4, 128),
    "fp8": (functools.partial(decode, encoding="fp8"), None),
    "mxfp4": (_e2m1, None),
    "nvfp4": (_e2m1, None),
}


def _scale_sums(
    x: BFloat16[Array, "tokens inputs"],
    slabs: list[Float[Array, "depth columns"]],
    scales: Float32[Array, "groups columns"],
    zeros: Float32[Array, "groups columns"] | None,
    group: int,
) -> Float32[Array, "tokens columns"]:
    """The sum over groups of `scale * (x @ values - zero * sum(x))`."""
    tokens, x = len(x), x.astype(jnp.float32)
    lane = lax.broadcasted_iota(jnp.int32, (tokens, DEPTH), 1)
    total = jnp.zeros((tokens, scales.shape[1]), jnp.float32)
    for slab, values in enumerate(slabs):
        copies = [x[:, slab * DEPTH : (slab + 1) * DEPTH]]
        if group < DEPTH:
            # A copy of x for each group, zero elsewhere: one pass of the slab then gives all their sums.
            copies = [
                jnp.where((lane >= i) & (lane < i + group), copies[0], 0) for i in range(0, DEPTH, group)
            ]
        sums = _split_rows(dot(jnp.concatenate(copies), values), tokens)
        for i, (copy, products) in enumerate(zip(copies, sums, strict=True), slab * len(copies)):
            centred = products if zeros is None else products - zeros[i : i + 1] * copy.sum(1, keepdims=True)
            total += scales[i : i + 1] * centred
    return total


def _scale_weights(
    x: BFloat16[Array, "tokens inputs"],
    slabs: list[Float[Array, "depth columns"]],
    scales: Float32[Array, "groups columns"],
    zeros: Float32[Array, "groups columns"] | None,
    group: int,
) -> Float32[Array, "tokens columns"]:
    groups = _split_rows(jnp.concatenate(slabs).astype(jnp.float32), group)
    if zeros is not None:
        groups = [values - zeros[i : i + 1] for i, values in enumerate(groups)]
    weights = [values * scales[i : i + 1] for i, values in enumerate(groups)]
    return dot(x, jnp.concatenate(weights))
