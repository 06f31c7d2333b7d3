"""One block, with each norm left to the matmuls on either side of it and each matmul told what comes next."""

from typing import Any

from jaxllm.model.activations import IN_KERNELS
from jaxllm.model.attention import Columns, LayerCache
from jaxllm.model.block import Block
from jaxllm.model.context import Context
from jaxllm.model.fusion.branches import Branch, branches
from jaxllm.model.fusion.experts import after_attention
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
from jaxllm.model.linear import project, weights_of
from jaxllm.model.sharding import Placement
from pallas_kernels.matmul import Activation
from pallas_kernels.matmul.chain import chain, takes_one_launch


def takes(block: Any, placement: Placement) -> bool:
    """Plain XLA has nothing to gain."""
    return placement.kernels != "xla" and branches(block) is not None


def fused_block(
    carry: Carry, block: Block, following: Block, cache: LayerCache, context: Context, chains: bool
) -> tuple[Carry, LayerCache]:
    """The schedule must take both blocks. `chains` lets it start on the `following` one's projections."""
    own, next_ones = branches(block), branches(following)
    assert own and next_ones
    (mixer, ffn), next_mixer = own, next_ones[0]
    q, k, v = carry.qkv or project(carry.stream, mixer.projections, context, upcoming=[mixer.out])
    attended, cache = block.mixer.attend(q, k, v, cache, context)
    if not ffn.projections:
        return after_attention(carry, attended, mixer, ffn, block.ffn, next_mixer, context, chains), cache
    if chains and (chained := _chain(carry, attended, mixer, ffn, block.ffn.activation, next_mixer, context)):
        return chained, cache
    stream = end_branch(carry.stream.x, attended, mixer, ffn, context)
    activations = block.ffn.activations(stream, context, upcoming=[ffn.out])
    return Carry(end_branch(stream.x, activations, ffn, next_mixer, context)), cache


def _chain(
    carry: Carry,
    attended: Columns,
    mixer: Branch,
    ffn: Branch,
    activation: Activation,
    following: Branch,
    context: Context,
) -> Carry | None:
    """The projections from one attention to the next in one launch, if the back end has one for them."""
    if activation not in IN_KERNELS or not _fits_links(mixer, ffn, following):
        return None
    placement, x = context.placement, carry.stream.x
    backend, gated = placement.kernels, link(ffn.projections, context, gate=activation)
    next_weights = weights_of(following.projections)

    if (axis := ffn.out.axes[1]) in placement.split_axes:  # Only the MLP lies between two all-reduces.
        if not takes_one_launch(carry.stream, links := [gated, link([ffn.out], context)], None, backend):
            return None
        stream = end_branch(x, attended, mixer, ffn, context)
        _, (y,), counter = chain(stream, links, backend=backend, upcoming=next_weights, zero=carry.counter)
        x = added(stream.x, placement.all_reduce(y, axis), ffn)
        return Carry(entering(following.norm, x, placement), (), counter)

    links = [
        ending_link(mixer, ffn.norm, context),
        gated,
        ending_link(ffn, following.norm, context),
        link(following.projections, context),
    ]
    if mixer.out.axes[1] in placement.split_axes or not takes_one_launch(attended, links, x, backend):
        return None
    after, qkv, counter = chain(
        attended, links, backend=backend, residual=x, upcoming=[following.out.weight], zero=carry.counter
    )
    assert after
    return Carry(after, qkv, counter)


def _fits_links(mixer: Branch, ffn: Branch, following: Branch) -> bool:
    inner = mixer.out, *ffn.projections, ffn.out
    return (
        len(ffn.projections) == 2
        and ends_in_link(mixer)
        and ends_in_link(ffn)
        and all(linear.bias is None for linear in inner)
        and fit_link(ffn.projections)
        and fit_link(following.projections)
    )
