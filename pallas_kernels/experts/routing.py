"""The router of a mixture of experts, in plain XLA and in float32."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, BFloat16, Bool, Float, Float32, Int32

from pallas_kernels.matmul.weight import STATIC
from pallas_kernels.matmul.xla import reference


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Router:
    """A softmax over all experts, of which a token takes the `top_k`; with `normalize`, over those alone."""

    weight: Float32[Array, "experts hidden"]
    bias: Float32[Array, " experts"] | None
    top_k: int = dataclasses.field(metadata=STATIC)
    normalize: bool = dataclasses.field(default=True, metadata=STATIC)


class Routes(NamedTuple):
    """Each token's experts, which all differ, and their weights. One outside the stack, as -1 is, adds 0."""

    experts: Int32[Array, "tokens top_k"]
    weights: Float32[Array, "tokens top_k"]


def route(
    x: Float[Array, "tokens hidden"],
    router: Router,
    real: Bool[Array, " tokens"] | None = None,
    given: Int32[Array, "tokens top_k"] | None = None,
) -> Routes:
    """Only `real` rows choose. A token takes the experts `given` to it, unless they are -1."""
    return choose(router_logits(x, router, real), router, real, given)


def router_logits(
    x: Float[Array, "tokens hidden"], router: Router, real: Bool[Array, " tokens"] | None
) -> Float32[Array, "tokens experts"]:
    x = x if real is None else jnp.where(real[:, None], x, 0)  # Or a NaN there would reach the gradient.
    logits = (_by_terms if x.dtype == jnp.bfloat16 else _in_float32)(x, router.weight)
    return logits if router.bias is None else logits + router.bias


def choose(
    logits: Float32[Array, "tokens experts"],
    router: Router,
    real: Bool[Array, " tokens"] | None,
    given: Int32[Array, "tokens top_k"] | None,
) -> Routes:
    experts = _best(logits, router.top_k)
    experts = experts if given is None else jnp.where(given[:, :1] < 0, experts, given)
    chosen = jnp.take_along_axis(logits, experts, axis=1)
    weights = jnp.exp(chosen - jax.nn.logsumexp(chosen if router.normalize else logits, 1, keepdims=True))
    return Routes(experts if real is None else jnp.where(real[:, None], experts, -1), weights)


def _in_float32(x: Float[Array, "tokens hidden"], weight: Array) -> Float32[Array, "tokens experts"]:
    return reference.matmul(x.astype(jnp.float32), (weight,), None, None, jnp.float32)[0]


@jax.custom_jvp
def _by_terms(x: BFloat16[Array, "tokens hidden"], weight: Array) -> Float32[Array, "tokens experts"]:
    """The same on the tensor cores, where it is far faster: a float32 is the sum of three bfloat16s."""
    terms, left = [], weight.astype(jnp.float32)
    for _ in range(3):
        terms.append(jax.lax.reduce_precision(left, exponent_bits=8, mantissa_bits=7))
        left -= terms[-1]
    (products,) = reference.matmul(x, (jnp.concatenate(terms).astype(x.dtype),), None, None, jnp.float32)
    return products.reshape(len(x), 3, -1).sum(1)


_by_terms.defjvp(
    lambda operands, tangents: (_by_terms(*operands), jax.jvp(_in_float32, operands, tangents)[1])
)


def _best(logits: Float32[Array, "tokens experts"], count: int) -> Int32[Array, "tokens count"]:
    """In order, and the first of equals. On a GPU, `top_k` would sort every row."""
    left, best = jnp.nan_to_num(jax.lax.stop_gradient(logits)), []
    for _ in range(count):
        best.append(left.argmax(1).astype(jnp.int32))
        left = jnp.where(jnp.arange(left.shape[1]) == best[-1][:, None], -jnp.inf, left)
    return jnp.stack(best, 1)
