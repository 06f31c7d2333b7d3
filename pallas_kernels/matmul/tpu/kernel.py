"""The int4 and int8 matmul on a TPU, in Pallas.

Pallas's pipeline brings a block of packed weights into VMEM while the last is multiplied. With few
tokens the vector unit would be the limit if it scaled every weight, so the matrix unit multiplies
the bare integers, and each group's sum is scaled. With many tokens there are more sums than
weights, so the weights are scaled. All vector arithmetic is on 32 bits: a v5e has no other.
"""

import functools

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
from pallas_kernels.matmul.tpu.tiling import CHUNK_SLABS, choose_tiling, suits_kernel
from pallas_kernels.matmul.weight import PackedWeight, Weight
from pallas_kernels.matmul.xla import reference
from pallas_kernels.padding import cdiv, pad_to, round_up
from pallas_kernels.tpu import Ref, compiler_params, dot

_TWO_128S = 0x4300_4300  # In bfloat16, where the lowest bit of 128 is worth 1.
_BIAS = {4: 128, 8: 0}  # What `_integers` adds to the values.


def matmul(
    x: Float[Array, "tokens inputs"],
    weights: tuple[Weight, ...],
    residual: Float[Array, "tokens outputs"] | None,
    gate: Activation | None,
    out_dtype: DTypeLike,
) -> tuple[Float[Array, "tokens _"], ...]:
    """A launch for each weight. The gate is left to XLA, which can compile any activation."""
    products = tuple(
        _product(x, weight, residual, jnp.dtype(out_dtype))
        if suits_kernel(x, weight)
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
    group, slabs = stored_group(weight.group_size, inputs), cdiv(inputs, DEPTH)
    word_rows, slab_groups = slab_rows(weight.bits), DEPTH // group
    multiply = _scale_sums if t.scales_sums else _scale_weights

    def kernel(x_ref: Ref, packed_ref: Ref, affine_ref: Ref, *refs: Ref) -> None:
        *residual_refs, out_ref, sums_ref = refs

        def add_chunk(chunk: Int32[Array, ""] | int, count: int = CHUNK_SLABS) -> None:
            def span(per_slab: int) -> pl.Slice:
                stride = CHUNK_SLABS * per_slab
                start = chunk * stride if isinstance(chunk, int) else pl.multiple_of(chunk * stride, stride)
                return pl.ds(start, round_up(count * per_slab, SUBLANES))

            packed_ints = _side_by_side(packed_ref[:, span(word_rows), :])
            affine = _side_by_side(affine_ref[:, span(slab_groups), :])
            scales = pltpu.bitcast(affine & ~0xFF, jnp.float32)
            zeros = ((affine & 0xFF) + _BIAS[weight.bits]).astype(jnp.float32)
            values = [_integers(slab, weight.bits) for slab in _split_rows(packed_ints, word_rows)]
            sums_ref[...] += multiply(x_ref[:, span(DEPTH)], values, scales, zeros, group)

        sums_ref[...] = (
            residual_refs[0][...].astype(jnp.float32) if residual_refs else jnp.zeros_like(sums_ref)
        )
        chunks, spare_slabs = divmod(slabs, CHUNK_SLABS)
        if chunks:
            pl.loop(0, chunks)(add_chunk)
        if spare_slabs:
            add_chunk(chunks, spare_slabs)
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
            pl.BlockSpec((t.tokens, slabs * DEPTH), lambda i, j: (i, 0)),
            *(pl.BlockSpec((t.tiles, *array.shape[1:]), lambda i, j: (j, 0, 0)) for array in packed),
            *(out_spec for _ in residuals),
        ],
        out_specs=out_spec,
        scratch_shapes=[pltpu.VMEM(block, jnp.float32)],
        compiler_params=compiler_params("parallel", "parallel"),
        name=f"int{weight.bits}_matmul",
    )(pad_to(x, rows, slabs * DEPTH), *packed, *residuals)
    return out[:tokens, :outputs]


def _side_by_side(tiles: Int32[Array, "tiles rows lanes"]) -> Int32[Array, "rows columns"]:
    return jnp.concatenate([tiles[i] for i in range(len(tiles))], axis=1)


def _split_rows(array: Array, rows: int) -> list[Array]:
    return [array[start : start + rows] for start in range(0, len(array), rows)]


def _integers(packed_ints: Int32[Array, "rows columns"], bits: int) -> Float[Array, "depth columns"]:
    """A slab's values plus their bias, which bfloat16 holds exactly."""
    shifted = [packed_ints >> bits * quarter if quarter else packed_ints for quarter in range(QUARTERS)]
    if bits == 8:
        return jnp.concatenate([(word & 0xFF).astype(jnp.float32) for word in shifted])
    return pltpu.bitcast(jnp.concatenate([word & 0x000F_000F | _TWO_128S for word in shifted]), jnp.bfloat16)


def _scale_sums(
    x: BFloat16[Array, "tokens inputs"],
    slabs: list[Float[Array, "depth columns"]],
    scales: Float32[Array, "groups columns"],
    zeros: Float32[Array, "groups columns"],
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
            total += scales[i : i + 1] * (products - zeros[i : i + 1] * copy.sum(1, keepdims=True))
    return total


def _scale_weights(
    x: BFloat16[Array, "tokens inputs"],
    slabs: list[Float[Array, "depth columns"]],
    scales: Float32[Array, "groups columns"],
    zeros: Float32[Array, "groups columns"],
    group: int,
) -> Float32[Array, "tokens columns"]:
    groups = _split_rows(jnp.concatenate(slabs).astype(jnp.float32), group)
    weights = [(values - zeros[i : i + 1]) * scales[i : i + 1] for i, values in enumerate(groups)]
    return dot(x, jnp.concatenate(weights))
