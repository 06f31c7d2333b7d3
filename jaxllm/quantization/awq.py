"""AWQ (Lin et al., 2023): scale up the inputs that matter before rounding, and clip each group's range.

Both searches minimise the squared error of a projection's output over the calibration text. For an error E
in the weight that is trace(E G E.T), so of all the text only G, the inputs' Gram matrix, is needed.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32

from jaxllm.quantization.rounding import Rounding, in_groups
from pallas_kernels.matmul import Codes
from pallas_kernels.padding import pad_to

EXPONENTS = np.linspace(0, 0.95, 20, dtype=np.float32)
SHRINKAGES = np.linspace(1, 0.5, 11, dtype=np.float32)

Matrix = Float32[Array, "outputs inputs"]
Gram = Float32[Array, "inputs inputs"]


@functools.partial(jax.jit, static_argnums=3)
def search_scales(
    weights: list[Float[Array, "_ inputs"]],
    gram: Gram,
    magnitudes: Float32[Array, " inputs"],
    rounding: Rounding,
) -> Float32[Array, " inputs"]:
    """The power of the inputs' `magnitudes` by which to multiply the columns of weights that share them."""
    # Only their ratios matter. Inputs that are all zeros have none, and are left as they are.
    ratios = magnitudes / magnitudes.mean()
    ratios = jnp.where(jnp.isfinite(ratios).all(), jnp.maximum(ratios, 1e-4), 1)

    def scales_for(exponent: Array) -> Array:
        scales = ratios**exponent
        return scales / jnp.sqrt(scales.max() * scales.min())

    def loss(exponent: Array) -> Array:
        scales = scales_for(exponent)
        errors = [rounding(weight * scales).dequantize(jnp.float32) / scales - weight for weight in weights]
        return jnp.array([(error @ gram * error).sum() for error in errors]).sum()

    return scales_for(jnp.asarray(EXPONENTS)[_best(lax.map(loss, EXPONENTS))])


@functools.partial(jax.jit, static_argnums=2)
def clip_and_round(weight: Matrix, gram: Gram, rounding: Rounding) -> Codes:
    """Pulls in the top of each group's range as far as helps, then the bottom."""
    inputs = weight.shape[1]
    size = rounding.group_for(inputs)
    groups = in_groups(weight, size)
    count = groups.shape[1]
    blocks = jnp.einsum(
        "gigj->gij", pad_to(gram, count * size, count * size).reshape(count, size, count, size)
    )

    def rounded(bounds: Float32[Array, "2 outputs groups 1"]) -> Codes:
        return rounding(jnp.clip(groups, *bounds).reshape(len(weight), -1)[:, :inputs])

    def loss(bounds: Array) -> Float32[Array, "outputs groups"]:
        error = in_groups(rounded(bounds).dequantize(jnp.float32) - weight, size)
        return (jnp.einsum("ogi,gij->ogj", error, blocks) * error).sum(-1)

    def shrink(bounds: Array, side: Array) -> tuple[Array, None]:
        losses = lax.map(lambda shrinkage: loss(bounds.at[side].multiply(shrinkage)), SHRINKAGES)
        return bounds.at[side].multiply(jnp.asarray(SHRINKAGES)[_best(losses)][..., None]), None

    full = jnp.stack([groups.min(-1, keepdims=True, initial=0), groups.max(-1, keepdims=True, initial=0)])
    return rounded(lax.scan(shrink, full, jnp.array([1, 0]))[0])


def _best(losses: Float32[Array, "candidates ..."]) -> Array:
    """A loss that overflowed never wins. If all did, the first candidate does, which is plain rounding."""
    return jnp.where(jnp.isfinite(losses), losses, jnp.inf).argmin(0)
