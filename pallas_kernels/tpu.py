"""What the TPU kernels share: the memory that they may take, and the matrix unit's product."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels.backend import LANES, SUBLANES
from pallas_kernels.padding import round_up

Ref = Any

VMEM_LIMIT = 60 << 20  # A core has 128 MiB on v5e and v6e, and 64 MiB on v5p.
VMEM_BUDGET = 48 << 20  # What a tiling may plan for. The rest is for spills that it cannot foresee.
SMEM_BUDGET = 512 << 10  # Half of a core's scalar memory.


def vmem_bytes(shape: Sequence[int], dtype: DTypeLike) -> int:
    """The size of an array whose last two axes are padded to whole registers."""
    *leading, rows, columns = shape
    itemsize = jnp.dtype(dtype).itemsize
    return math.prod(leading) * round_up(rows * itemsize, 4 * SUBLANES) * round_up(columns, LANES)


def compiler_params(*dimension_semantics: Any) -> pltpu.CompilerParams:
    return pltpu.CompilerParams(dimension_semantics=dimension_semantics, vmem_limit_bytes=VMEM_LIMIT)


def dot(
    x: Float[Array, "rows depth"], y: Float[Array, "_ _"], transposed: bool = False
) -> Float32[Array, "rows columns"]:
    """`x @ y` or `x @ y.T` in one bfloat16 pass, whatever default precision the caller has set."""
    axes = ((1,), (1 if transposed else 0,)), ((), ())
    x, y = x.astype(jnp.bfloat16), y.astype(jnp.bfloat16)
    return lax.dot_general(x, y, axes, lax.Precision.DEFAULT, preferred_element_type=jnp.float32)
