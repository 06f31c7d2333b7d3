"""An RMS norm that is shared out between the matmuls on either side of it, and needs no launch.

The first one, which adds to the residual stream, also writes `x * scale` and each tile's sum of squares.
The second multiplies that, and divides its product by the root mean square.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Float, Float32

from pallas_kernels.backend import Backend
from pallas_kernels.matmul.layouts.gpu import ROWS
from pallas_kernels.matmul.weight import STATIC
from pallas_kernels.padding import pad_to, round_up
from pallas_kernels.rms import rms_norm

MOST_TOKENS = 64  # Above this, its sums cost more than the launch.
SCRATCH = 256  # A warpgroup's floats in shared memory: a pair for each thread, and then one for each token.


class PartialNorm(NamedTuple):
    """All of an RMS norm but the division: `x * scale`, and the sum of squares of each tile of `x`."""

    scaled: BFloat16[Array, "tokens inputs"]
    squares: Float32[Array, "padded_tiles tokens"]  # Undefined beyond the last tile.

    @staticmethod
    def of(x: Float[Array, "tokens inputs"], scale: Float32[Array, " inputs"]) -> "PartialNorm":
        tiles = x.astype(jnp.float32).reshape(len(x), -1, ROWS)
        squares = pad_to(jnp.square(tiles).sum(-1).T, round_up(tiles.shape[1], ROWS), len(x))
        return PartialNorm((x * scale).astype(jnp.bfloat16), squares)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Normed:
    """Stands for `rms_norm(x, scale, eps).astype(dtype)` as the input of a matmul."""

    x: Float[Array, "tokens inputs"]
    scale: Float32[Array, " inputs"]
    partial_norm: PartialNorm | None
    eps: float = dataclasses.field(metadata=STATIC)
    dtype: np.dtype = dataclasses.field(metadata=STATIC)

    @staticmethod
    def of(x: Array, scale: Array, eps: float, dtype: DTypeLike, backend: Backend) -> "Normed":
        """In the form that a kernel would leave, so that what reads either is compiled once."""
        partial_norm = PartialNorm.of(x, scale) if fuses_norm(x, backend) else None
        return Normed(x, scale, partial_norm, eps, np.dtype(dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape


def fuses_norm(x: Float[Array, "tokens inputs"], backend: Backend) -> bool:
    """Whether the matmuls on either side compute this norm, by way of a PartialNorm."""
    whole_tiles = len(x) % 8 == 0 and x.shape[1] % ROWS == 0
    return backend == "hopper" and x.dtype == jnp.bfloat16 and len(x) <= MOST_TOKENS and whole_tiles


def materialize(x: Float[Array, "tokens inputs"] | Normed) -> Float[Array, "tokens inputs"]:
    return rms_norm(x.x, x.scale, x.eps).astype(x.dtype) if isinstance(x, Normed) else x
