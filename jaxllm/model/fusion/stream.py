"""How a branch leaves the residual stream and joins it again: by a matmul, or as a link of a chain."""

from collections.abc import Sequence
from types import NoneType
from typing import Any, NamedTuple

from jaxtyping import Array, Float

from jaxllm.model.attention import Columns
from jaxllm.model.block import Block, Stream, scaled
from jaxllm.model.context import Context
from jaxllm.model.fusion.branches import Branch
from jaxllm.model.linear import Linear, add_projection, reorder, weights_of
from jaxllm.model.norm import RMSNorm
from jaxllm.model.sharding import Placement
from pallas_kernels.matmul import Normed, add_and_normalize
from pallas_kernels.matmul.links import CompletionCounter, Link


class Carry(NamedTuple):
    """What a block hands to the next: the stream on its way into that one's norm, and a chain's leftovers."""

    stream: Normed
    qkv: tuple[Columns, ...] = ()
    counter: CompletionCounter | None = None

    @staticmethod
    def into(block: Block, x: Stream, placement: Placement) -> "Carry":
        return Carry(entering(block.mixer_norm, x, placement))


def end_branch(
    x: Stream, y: Float[Array, "tokens _"], branch: Branch, following: Branch, context: Context
) -> Normed:
    """Ends a branch, whose last projection reads `y`."""
    out, norm, placement = branch.out, following.norm, context.placement
    if branch.out_norm is not None or branch.scale != 1:
        y = add_projection(None, y, out, context, following.projections)
        return entering(norm, added(x, y, branch), placement)
    if out.axes[1] in placement.split_axes or out.bias is not None or out.lora is not None:
        return entering(norm, add_projection(x, y, out, context, following.projections), placement)
    y, upcoming = reorder(y.astype(placement.dtype), out), weights_of(following.projections)
    return add_and_normalize(
        y, out.weight, x, norm.scale, norm.eps, backend=placement.kernels, upcoming=upcoming
    )


def link(linears: Sequence[Linear], context: Context, **fields: Any) -> Link:
    biases = tuple(each.bias for each in linears if each.bias is not None)
    adapters = tuple(each.adapter for each in linears)
    fields |= {"adapters": adapters, "chosen": context.adapters} if any(adapters) else {}
    return Link(weights_of(linears), biases=biases, **fields)


def ending_link(branch: Branch, following: RMSNorm, context: Context) -> Link:
    own = (
        {"branch_scale": branch.out_norm.scale, "branch_eps": branch.out_norm.eps} if branch.out_norm else {}
    )
    return link([branch.out], context, scale=following.scale, eps=following.eps, **own)


def fit_link(linears: Sequence[Linear]) -> bool:
    return all(each.order is None for each in linears) and len({each.bias is None for each in linears}) == 1


def ends_in_link(branch: Branch) -> bool:
    return type(branch.out_norm) in (NoneType, RMSNorm) and branch.scale == 1 and fit_link([branch.out])


def added(x: Stream, y: Stream, branch: Branch) -> Stream:
    y = y if branch.out_norm is None else branch.out_norm(y)
    return (x + scaled(y, branch.scale)).astype(x.dtype)


def entering(norm: RMSNorm, x: Stream, placement: Placement) -> Normed:
    return Normed.of(x, norm.scale, norm.eps, placement.dtype, placement.kernels)
