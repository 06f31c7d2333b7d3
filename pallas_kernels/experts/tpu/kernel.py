"""The grouped matmul on a TPU: the matmul's block, with the weight of each group's expert.

The grid ends at the last group in use. Groups are its inner axis, so an expert's block of weights stays in
VMEM for all of its groups and is read once.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from pallas_kernels.backend import LANES
from pallas_kernels.experts.groups import Groups
from pallas_kernels.experts.xla import grouped
from pallas_kernels.matmul.layouts.affine import DEPTH
from pallas_kernels.matmul.tpu.kernel import add_product, encoding_name
from pallas_kernels.matmul.tpu.tiling import choose_tiling, suits_kernel
from pallas_kernels.matmul.weight import PackedWeight, Weight
from pallas_kernels.padding import cdiv, pad_to, round_up
from pallas_kernels.tpu import Ref, compiler_params, dot


@jax.jit
def grouped_matmul(
    x: Float[Array, "groups rows inputs"], weight: Weight, groups: Groups
) -> Float[Array, "groups rows outputs"]:
    """The results of unused groups are not written."""
    if not suits_kernel(x, weight):
        return grouped.grouped_matmul(x, weight, groups)
    t, (outputs, inputs) = choose_tiling(groups.rows, weight), weight.shape[-2:]
    block, columns = (t.tokens, t.tiles * LANES), round_up(outputs, LANES)
    if isinstance(weight, PackedWeight):
        arrays, first, depth = weight.arrays[:2], t.tiles, round_up(inputs, DEPTH)
    else:
        arrays, first, depth = (weight,), block[1], inputs

    def kernel(_: Ref, x_ref: Ref, *refs: Ref) -> None:
        *weight_refs, out_ref, sums_ref = refs
        if isinstance(weight, PackedWeight):
            sums_ref[...] = jnp.zeros_like(sums_ref)
            add_product(sums_ref, x_ref, weight_refs, weight, t)
        else:
            sums_ref[...] = dot(x_ref[...], weight_refs[0][...], transposed=True)
        out_ref[...] = sums_ref[...].astype(x.dtype)

    def of_expert(stack: Array) -> pl.BlockSpec:
        rest = stack.shape[2:]
        return pl.BlockSpec((None, first, *rest), lambda j, g, _, owners: (owners[g], j, *[0] * len(rest)))

    out = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((*x.shape[:2], columns), x.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(cdiv(columns, block[1]), jnp.maximum(groups.used[0], 1), cdiv(groups.rows, t.tokens)),
            in_specs=[
                pl.BlockSpec((None, t.tokens, depth), lambda j, g, i, _: (g, i, 0)),
                *map(of_expert, arrays),
            ],
            out_specs=pl.BlockSpec((None, *block), lambda j, g, i, _: (g, i, j)),
            scratch_shapes=[pltpu.VMEM(block, jnp.float32)],
        ),
        compiler_params=compiler_params("parallel", "arbitrary", "arbitrary"),
        name=f"{encoding_name(weight)}_grouped_matmul",
    )(groups.experts, pad_to(x, depth), *arrays)
    return out[..., :outputs]
