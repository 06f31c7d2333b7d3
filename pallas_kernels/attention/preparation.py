"""What happens to queries and keys between their projection and attention."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from pallas_kernels.rms import rms_norm


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Preparation:
    """An RMS norm of each head, then a rotation, then a factor on the queries. Each is optional."""

    norms: tuple[Float32[Array, " dim"], Float32[Array, " dim"]] | None = None  # The queries', the keys'.
    cos_sin: Float32[Array, "tokens 2*pairs"] | None = None  # Cosines, then sines.
    query_factors: Float32[Array, " tokens"] | None = None
    eps: float = dataclasses.field(default=1e-6, metadata={"static": True})

    def apply(
        self, q: Float[Array, "tokens heads dim"], k: Float[Array, "tokens kv_heads dim"]
    ) -> tuple[Float[Array, "tokens heads dim"], Float[Array, "tokens kv_heads dim"]]:
        dtype = q.dtype
        if self.norms is not None:
            q, k = rms_norm(q, self.norms[0], self.eps), rms_norm(k, self.norms[1], self.eps)
        if self.cos_sin is not None:
            q, k = rotate(q, self.cos_sin[:, None]), rotate(k, self.cos_sin[:, None])
        if self.query_factors is not None:
            q *= self.query_factors[:, None, None]
        return q.astype(dtype), k.astype(dtype)


def rotate(x: Float[Array, "... dim"], cos_sin: Float32[Array, "... 2*pairs"]) -> Float32[Array, "... dim"]:
    """RoPE: dimension i is paired with dimension i + pairs. Any after them are left alone."""
    x, pairs = x.astype(jnp.float32), cos_sin.shape[-1] // 2
    first, second, cos, sin = (a[..., start : start + pairs] for a in (x, cos_sin) for start in (0, pairs))
    rest = [x[..., 2 * pairs :]] if x.shape[-1] > 2 * pairs else []
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, *rest], axis=-1)
