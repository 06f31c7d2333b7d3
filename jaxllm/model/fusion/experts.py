"""The schedule of a block with experts, from its attention to the next."""

import dataclasses

import jax.numpy as jnp

from jaxllm.model.attention import Columns
from jaxllm.model.context import Context
from jaxllm.model.experts import Experts
from jaxllm.model.fusion.branches import Branch, routes_in_kernel
from jaxllm.model.fusion.stream import (
    Carry,
    added,
    end_branch,
    ending_link,
    ends_in_link,
    entering,
    fit_link,
    link,
)
from jaxllm.model.linear import weights_of
from pallas_kernels.experts.chain import chain_with_experts, takes_one_launch
from pallas_kernels.experts.mixture import Mixture
from pallas_kernels.matmul.norm import materialize


def after_attention(
    carry: Carry,
    attended: Columns,
    mixer: Branch,
    ffn: Branch,
    experts: Experts,
    following: Branch,
    context: Context,
    chains: bool,
) -> Carry:
    """In one launch if it can be; or else the experts in one; or else with the part called as it is."""
    placement, mixture = context.placement, _mixture(experts, context)
    summed = placement.split_axes & {"experts", experts.down.axes[1]}
    if (
        mixture
        and chains
        and not summed
        and (whole := _chain(carry, attended, mixer, ffn, mixture, following, context))
    ):
        return whole
    stream, counter = end_branch(carry.stream.x, attended, mixer, ffn, context), carry.counter
    if mixture and takes_one_launch(stream, (), mixture, (), None, placement.kernels):
        (_, (y,), counter), chosen = chain_with_experts(
            stream, (), mixture, (), backend=placement.kernels, zero=counter
        )
        context.report(chosen)
        y = placement.all_reduce(y, "experts", experts.down.axes[1])
    else:
        y = experts(materialize(stream), context)
    return Carry(entering(following.norm, added(stream.x, y, ffn), placement), (), counter)


def _mixture(experts: Experts, context: Context) -> Mixture | None:
    """None if the kernel would route otherwise than the part does."""
    if not routes_in_kernel(experts) or context.given_routes is not None:
        return None
    placement = context.placement
    weights = experts.operands(placement)
    split = "experts" in placement.split_axes
    first = jnp.int32(placement.shard_index("experts") * weights.count) if split else None
    return Mixture(experts.router.operands, weights, context.real, first)


def _chain(
    carry: Carry,
    attended: Columns,
    mixer: Branch,
    ffn: Branch,
    mixture: Mixture,
    following: Branch,
    context: Context,
) -> Carry | None:
    placement, x = context.placement, carry.stream.x
    if mixer.out.axes[1] in placement.split_axes:
        return None
    if not (ends_in_link(mixer) and fit_link(following.projections)) or ffn.out_norm or ffn.scale != 1:
        return None
    mixture = dataclasses.replace(mixture, scale=following.norm.scale, eps=following.norm.eps)
    links = attended, [ending_link(mixer, ffn.norm, context)], mixture, [link(following.projections, context)]
    if not takes_one_launch(*links, x, placement.kernels):
        return None
    (stream, qkv, counter), chosen = chain_with_experts(
        *links,
        backend=placement.kernels,
        residual=x,
        upcoming=weights_of([following.out]),
        zero=carry.counter,
    )
    context.report(chosen)
    assert stream
    return Carry(stream, qkv, counter)
