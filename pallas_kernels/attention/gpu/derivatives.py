"""What JAX runs when it differentiates the GPU's attention: kernels the first time, and XLA after that."""

import functools
from collections.abc import Callable

import jax
from jax.tree_util import Partial

from pallas_kernels.attention.gpu import backward
from pallas_kernels.attention.gpu.backward import Heads
from pallas_kernels.attention.scoring import Scoring, Sinks
from pallas_kernels.backend import Backend

Attention = Callable[[Heads, Heads, Heads, Sinks | None], Heads]


def differentiable(kernel: Attention, plain: Attention, scoring: Scoring, backend: Backend) -> Attention:
    forward = _with_derivative_of(kernel, lambda *inputs: jax.vjp(plain, *inputs)[0])
    gradients = _with_derivative_of(
        functools.partial(backward.gradients, scoring=scoring, backend=backend),
        lambda q, keys, values, sinks, _, d_out: jax.vjp(plain, q, keys, values, sinks)[1](d_out),
    )

    def vjp(q: Heads, keys: Heads, values: Heads, sinks: Sinks | None) -> tuple[Heads, Callable]:
        if q.shape[-1] > backward.LARGEST_HEAD:
            return jax.vjp(plain, q, keys, values, sinks)
        out = forward(q, keys, values, sinks)
        return out, Partial(gradients, q, keys, values, sinks, out)

    attention = jax.custom_vjp(kernel)
    attention.defvjp(vjp, lambda from_d_out, d_out: from_d_out(d_out))
    return attention


def _with_derivative_of(kernel: Callable, in_xla: Callable) -> Callable:
    function = jax.custom_jvp(lambda *arrays: kernel(*arrays))
    function.defjvp(functools.partial(jax.jvp, in_xla))
    return function
