"""Matmuls that each read the one before. For a few tokens, Hopper runs them in one launch."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float

from pallas_kernels.backend import Backend
from pallas_kernels.matmul import Normed, PackedWeight, Weight, add_and_normalize, matmul
from pallas_kernels.matmul.adapter import add_adapter
from pallas_kernels.matmul.epilogue import apply_gate
from pallas_kernels.matmul.links import Chained, CompletionCounter, Link, check_links, with_upcoming
from pallas_kernels.matmul.norm import fuses_norm, materialize
from pallas_kernels.rms import rms_norm

MOST_CHAINED_TOKENS = 16  # Above this, or twice this for floats, separate launches are as fast.
MOST_ADAPTED_TOKENS = 64  # Apart, adapters take launches of their own, so a chain gains for longer.
MOST_RANK = 64  # An adapter's second product is unrolled, and its factors are held in registers.
MOST_STACKED_RANKS = 512  # Of all slots together.


def chain(
    x: Float[Array, "tokens inputs"] | Normed,
    links: Sequence[Link],
    *,
    backend: Backend,
    residual: Float[Array, "tokens hidden"] | None = None,
    upcoming: Sequence[Weight] = (),
    zero: CompletionCounter | None = None,
) -> Chained:
    """The links that normalise add to `residual` in turn. Only the last link may have several results.

    `upcoming` is a hint, as for `matmul`. `zero` is the cleared counter in an earlier chain's result.
    """
    check_links(x.shape, links, residual)
    one_by_one = functools.partial(_one_by_one, backend=backend)
    operands = x, tuple(links), residual, tuple(upcoming), cleared_counter(zero)
    if not takes_one_launch(x, links, residual, backend):
        return one_by_one(*operands)
    from pallas_kernels.matmul.gpu.chain import multiply  # Mosaic GPU is not importable everywhere.

    return in_one_launch(multiply, one_by_one)(*operands)


def cleared_counter(zero: CompletionCounter | None) -> CompletionCounter:
    if zero is not None and (zero.shape, zero.dtype) != ((1,), jnp.int32):
        raise ValueError("zero must be that of an earlier chain's result")
    return jnp.zeros(1, jnp.int32) if zero is None else zero


def in_one_launch(multiply: Callable, one_by_one: Callable) -> Callable:
    """`multiply`, with the derivative of `one_by_one`."""
    # The examples of a `vmap` would otherwise count their finished blocks together.
    run = jax.custom_jvp(lambda *operands: sequential_vmap(multiply)(*operands))
    run.defjvp(functools.partial(jax.jvp, one_by_one))
    return run


def takes_one_launch(
    x: Array | Normed, links: Sequence[Link], residual: Array | None, backend: Backend
) -> bool:
    packed = any(isinstance(link.weights[0], PackedWeight) for link in links)
    adapted = any(any(link.adapters) for link in links)
    most = MOST_ADAPTED_TOKENS if adapted else MOST_CHAINED_TOKENS * (1 if packed else 2)
    if backend != "hopper" or x.shape[0] > most or x.shape[0] % 8:
        return False
    return (residual is None or fuses_norm(residual, backend)) and links_suit_kernel(x, links, backend)


def links_suit_kernel(x: Array | Normed, links: Sequence[Link], backend: Backend) -> bool:
    from pallas_kernels.matmul.gpu.tiling import kind_of, suits_kernel

    if isinstance(x, Normed) and not x.partial_norm:
        return False
    adapters_fit = all(
        len(adapter.a) <= (MOST_RANK if link.chosen is None else MOST_STACKED_RANKS)
        and adapter.a.shape[1] % 64 == 0
        for link in links
        for adapter in filter(None, link.adapters)
    )
    return adapters_fit and all(
        suits_kernel(x, weight, backend) and kind_of(weight) == kind_of(link.weights[0])
        for link in links
        for weight in link.weights
    )


def _one_by_one(
    x: Array | Normed,
    links: tuple[Link, ...],
    residual: Array | None,
    upcoming: tuple[Weight, ...],
    zero: CompletionCounter,
    backend: Backend,
) -> Chained:
    stream: Normed | None = None
    products: tuple[Array, ...] = ()
    for link, hint in with_upcoming(links, upcoming):
        if link.scale is None:
            products = _products(x, link, hint, backend)
            x = products[0]
            continue
        assert residual is not None
        if any(link.adapters) or link.biases or link.branch_scale is not None:
            (y,) = _products(x, link, hint, backend)
            y = y if link.branch_scale is None else rms_norm(y, link.branch_scale, link.branch_eps)
            stream = Normed.of((residual + y).astype(residual.dtype), link.scale, link.eps, x.dtype, backend)
        else:
            operands = materialize(x), link.weights[0], residual, link.scale, link.eps
            stream = add_and_normalize(*operands, backend=backend, upcoming=hint)
        x, residual = stream, stream.x
    return Chained(stream, products, zero)


def _products(x: Array | Normed, link: Link, hint: tuple[Weight, ...], backend: Backend) -> tuple[Array, ...]:
    adapted = any(link.adapters)
    products = matmul(x, link.weights, backend=backend, gate=None if adapted else link.gate, upcoming=hint)
    if adapted:
        pairs = zip(products, link.adapters, strict=True)
        products = apply_gate(
            tuple(add_adapter(y, x, adapter, link.chosen) for y, adapter in pairs), link.gate
        )
    if link.biases:
        products = tuple((y + b).astype(y.dtype) for y, b in zip(products, link.biases, strict=True))
    return products
