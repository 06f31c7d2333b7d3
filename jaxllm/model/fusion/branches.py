"""The types that the schedule takes, and a block of them as it sees one: two branches off the stream."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxllm.model.attention import Attention
from jaxllm.model.block import Block, SandwichBlock, ScaledBlock
from jaxllm.model.experts import Experts, Router
from jaxllm.model.linear import Linear
from jaxllm.model.mlp import MLP
from jaxllm.model.norm import RMSNorm


class Branch(NamedTuple):
    """`x + scale * out_norm(out(...(projections(norm(x)))))`. Experts have neither of those projections."""

    norm: RMSNorm
    projections: tuple[Linear, ...]
    out: Any
    out_norm: Any = None  # It is called, so it may be of any type.
    scale: float = 1.0


# Each type of block, and what it does to the outputs of its two branches.
_BLOCKS: dict[type, Callable[[Any], tuple[dict[str, Any], dict[str, Any]]]] = {
    Block: lambda block: ({}, {}),
    SandwichBlock: lambda block: ({"out_norm": block.mixer_out_norm}, {"out_norm": block.ffn_out_norm}),
    ScaledBlock: lambda block: ({"scale": block.branch_scale}, {"scale": block.branch_scale}),
}


def branches(block: Any) -> tuple[Branch, Branch] | None:
    """Attention's and the other, or None if the block or one of its parts is of a type that is not listed."""
    if (
        type(block) not in _BLOCKS
        or type(block.mixer) is not Attention
        or type(block.ffn) not in (MLP, Experts)
    ):
        return None
    attention, ffn, outputs = block.mixer, block.ffn, _BLOCKS[type(block)](block)
    first = Branch(block.mixer_norm, (attention.q, attention.k, attention.v), attention.o, **outputs[0])
    if type(ffn) is Experts:
        second = Branch(block.ffn_norm, (), None, **outputs[1])
    else:
        second = Branch(
            block.ffn_norm, (ffn.up,) if ffn.gate is None else (ffn.gate, ffn.up), ffn.down, **outputs[1]
        )
    return (first, second) if _is_listed(first) and _is_listed(second) else None


def routes_in_kernel(experts: Experts) -> bool:
    """Otherwise the part is called as it is written, within the schedule."""
    return type(experts.router) is Router and experts.shared is None


def _is_listed(branch: Branch) -> bool:
    linears = (*branch.projections, branch.out) if branch.projections else ()
    if type(branch.norm) is not RMSNorm or any(type(linear) is not Linear for linear in linears):
        return False
    return all(linear.axes[1] is None for linear in branch.projections)
