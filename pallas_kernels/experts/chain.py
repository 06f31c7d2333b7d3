"""A mixture of experts within a chain of matmuls. For a few tokens, Hopper runs it all in one launch."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from pallas_kernels.backend import Backend
from pallas_kernels.experts import route, routed_experts
from pallas_kernels.experts.mixture import Mixture
from pallas_kernels.matmul import Normed, Weight
from pallas_kernels.matmul.chain import chain, cleared_counter, in_one_launch, links_suit_kernel
from pallas_kernels.matmul.layouts.gpu import ROWS
from pallas_kernels.matmul.links import Chained, CompletionCounter, Link, check_links
from pallas_kernels.matmul.norm import fuses_norm, materialize

MOST_TOKENS = 256  # Every block that routes does so for all of them.
MOST_EXPERTS, MOST_TOP_K = 512, 32  # A warp holds a token's logits, and a lane each of its choices.
MOST_HIDDEN = 8192  # A warp holds a token, and a block eight rows of the router.


def chain_with_experts(
    x: Float[Array, "tokens inputs"] | Normed,
    before: Sequence[Link],
    mixture: Mixture,
    after: Sequence[Link],
    *,
    backend: Backend,
    residual: Float[Array, "tokens hidden"] | None = None,
    upcoming: Sequence[Weight] = (),
    zero: CompletionCounter | None = None,
) -> tuple[Chained, Int32[Array, "tokens top_k"]]:
    """`chain`, and the experts that each token chose. Links must meet the mixture at a norm."""
    hidden = x.shape[0], mixture.router.weight.shape[1]
    if (before and before[-1].scale is None) or (after and mixture.scale is None):
        raise ValueError("a link before the mixture needs a scale, and so does a mixture before a link")
    if (before or mixture.scale is not None) and getattr(residual, "shape", None) != hidden:
        raise ValueError(f"a norm needs a residual of shape {hidden}")
    mixture.experts.check(hidden[1] if before else x.shape[1])
    for links, shape in (before, x.shape), (after, hidden):
        if links:
            check_links(shape, links, residual)
    one_by_one = functools.partial(_one_by_one, backend=backend)
    operands = x, tuple(before), mixture, tuple(after), residual, tuple(upcoming), cleared_counter(zero)
    if not takes_one_launch(x, before, mixture, after, residual, backend):
        return one_by_one(*operands)
    from pallas_kernels.experts.gpu.chain import multiply  # Mosaic GPU is not importable everywhere.

    return in_one_launch(multiply, one_by_one)(*operands)


def takes_one_launch(
    x: Array | Normed,
    before: Sequence[Link],
    mixture: Mixture,
    after: Sequence[Link],
    residual: Array | None,
    backend: Backend,
) -> bool:
    tokens, (experts, hidden) = x.shape[0], mixture.router.weight.shape
    fits = tokens <= MOST_TOKENS and experts <= MOST_EXPERTS and mixture.router.top_k <= MOST_TOP_K
    if backend != "hopper" or not fits or tokens % 8 or hidden % ROWS or hidden > MOST_HIDDEN:
        return False
    from pallas_kernels.experts.gpu.launch import fuses_gate

    if (before or mixture.scale is not None) and not (residual is not None and fuses_norm(residual, backend)):
        return False
    if (x.x if isinstance(x, Normed) else x).dtype != jnp.bfloat16 or x.dtype != jnp.bfloat16:
        return False
    return fuses_gate(mixture.experts, backend) and (
        not (before or after) or links_suit_kernel(x, [*before, *after], backend)
    )


def _one_by_one(
    x: Array | Normed,
    before: tuple[Link, ...],
    mixture: Mixture,
    after: tuple[Link, ...],
    residual: Array | None,
    upcoming: tuple[Weight, ...],
    zero: CompletionCounter,
    backend: Backend,
) -> tuple[Chained, Int32[Array, "tokens top_k"]]:
    stream = None
    if before:
        stream, _, zero = chain(x, before, backend=backend, residual=residual, zero=zero)
        assert stream
        x, residual = stream, stream.x
    routes = route(x := materialize(x), mixture.router, mixture.real)
    own = routes.experts - (0 if mixture.first_expert is None else mixture.first_expert)
    y = routed_experts(x, routes._replace(experts=own), mixture.experts, backend=backend)
    if mixture.scale is None:
        return Chained(stream, (y.astype(x.dtype),), zero), routes.experts
    assert residual is not None
    stream = Normed.of((residual + y).astype(residual.dtype), mixture.scale, mixture.eps, x.dtype, backend)
    if not after:
        return Chained(stream, (), zero), routes.experts
    last = chain(stream, after, backend=backend, residual=stream.x, upcoming=upcoming, zero=zero)
    return last._replace(stream=last.stream or stream), routes.experts
