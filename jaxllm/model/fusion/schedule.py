"""One block, with each norm left to the matmuls on either side of it and each matmul told what comes next."""

from collections.abc import Sequence
from types import NoneType
from typing import Any, NamedTuple

from jaxtyping import Array, Float

from jaxllm.model.activations import IN_KERNELS
from jaxllm.model.attention import Columns, LayerCache
from jaxllm.model.block import Block, Stream, scaled
from jaxllm.model.context import Context
from jaxllm.model.fusion.branches import Branch, branches
from jaxllm.model.linear import Linear, add_projection, project, reorder, weights_of
from jaxllm.model.norm import RMSNorm
from jaxllm.model.sharding import Placement
from pallas_kernels.matmul import Activation, Normed, add_and_normalize
from pallas_kernels.matmul.chain import chain, takes_one_launch
from pallas_kernels.matmul.links import CompletionCounter, Link


class Carry(NamedTuple):
    """What a block hands to the next: the stream on its way into that one's norm, and a chain's leftovers."""

    stream: Normed
    qkv: tuple[Columns, ...] = ()
    counter: CompletionCounter | None = None

    @staticmethod
    def into(block: Block, x: Stream, placement: Placement) -> "Carry":
        return Carry(_entering(block.mixer_norm, x, placement))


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
    if chains and (chained := _chain(carry, attended, mixer, ffn, block.ffn.activation, next_mixer, context)):
        return chained, cache
    stream = _add(carry.stream.x, attended, mixer, ffn, context)
    activations = block.ffn.activations(stream, context, upcoming=[ffn.out])
    return Carry(_add(stream.x, activations, ffn, next_mixer, context)), cache


def _add(
    x: Stream, y: Float[Array, "tokens _"], branch: Branch, following: Branch, context: Context
) -> Normed:
    """Ends a branch, whose last projection reads `y`."""
    out, norm, placement = branch.out, following.norm, context.placement
    if branch.out_norm is not None or branch.scale != 1:
        y = add_projection(None, y, out, context, following.projections)
        return _entering(norm, _added(x, y, branch), placement)
    if out.axes[1] in placement.split_axes or out.bias is not None or out.lora is not None:
        return _entering(norm, add_projection(x, y, out, context, following.projections), placement)
    y, upcoming = reorder(y.astype(placement.dtype), out), weights_of(following.projections)
    return add_and_normalize(
        y, out.weight, x, norm.scale, norm.eps, backend=placement.kernels, upcoming=upcoming
    )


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
    if activation not in IN_KERNELS or context.adapters is not None or not _fits_links(mixer, ffn, following):
        return None
    placement, x = context.placement, carry.stream.x
    backend, gated = placement.kernels, _link(ffn.projections, gate=activation)
    next_weights = weights_of(following.projections)

    if (axis := ffn.out.axes[1]) in placement.split_axes:  # Only the MLP lies between two all-reduces.
        if not takes_one_launch(carry.stream, links := [gated, _link([ffn.out])], None, backend):
            return None
        stream = _add(x, attended, mixer, ffn, context)
        _, (y,), counter = chain(stream, links, backend=backend, upcoming=next_weights, zero=carry.counter)
        x = _added(stream.x, placement.all_reduce(y, axis), ffn)
        return Carry(_entering(following.norm, x, placement), (), counter)

    links = [_ending(mixer, ffn.norm), gated, _ending(ffn, following.norm), _link(following.projections)]
    if mixer.out.axes[1] in placement.split_axes or not takes_one_launch(attended, links, x, backend):
        return None
    after, qkv, counter = chain(
        attended, links, backend=backend, residual=x, upcoming=[following.out.weight], zero=carry.counter
    )
    assert after
    return Carry(after, qkv, counter)


def _link(linears: Sequence[Linear], **fields: Any) -> Link:
    biases = tuple(each.bias for each in linears if each.bias is not None)
    adapters = tuple(each.adapter for each in linears)
    return Link(weights_of(linears), biases=biases, adapters=adapters if any(adapters) else (), **fields)


def _ending(branch: Branch, following: RMSNorm) -> Link:
    own = (
        {"branch_scale": branch.out_norm.scale, "branch_eps": branch.out_norm.eps} if branch.out_norm else {}
    )
    return _link([branch.out], scale=following.scale, eps=following.eps, **own)


def _fits_links(mixer: Branch, ffn: Branch, following: Branch) -> bool:
    inner = mixer.out, *ffn.projections, ffn.out
    return (
        len(ffn.projections) == 2
        and all(type(branch.out_norm) in (NoneType, RMSNorm) and branch.scale == 1 for branch in (mixer, ffn))
        and all(linear.order is None for linear in (*inner, *following.projections))
        and all(linear.bias is None for linear in inner)
        and len({linear.bias is None for linear in following.projections}) == 1
    )


def _added(x: Stream, y: Stream, branch: Branch) -> Stream:
    y = y if branch.out_norm is None else branch.out_norm(y)
    return (x + scaled(y, branch.scale)).astype(x.dtype)


def _entering(norm: RMSNorm, x: Stream, placement: Placement) -> Normed:
    return Normed.of(x, norm.scale, norm.eps, placement.dtype, placement.kernels)
