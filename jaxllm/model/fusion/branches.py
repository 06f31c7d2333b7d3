"""The types that the schedule takes, and a block of them as it sees one: two branches off the stream."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxllm.model.attention import Attention
from jaxllm.model.block import Block, SandwichBlock, ScaledBlock
from jaxllm.model.linear import Linear
from jaxllm.model.mlp import MLP
from jaxllm.model.norm import RMSNorm


class Branch(NamedTuple):
    """`x + scale * out_norm(out(...(projections(norm(x)))))`."""

    norm: RMSNorm
    projections: tuple[Linear, ...]
    out: Linear
    out_norm: Any = None  # It is called, so it may be of any type.
    scale: float = 1.0


# Each type of block, and what it does to the outputs of its two branches.
_BLOCKS: dict[type, Callable[[Any], tuple[dict[str, Any], dict[str, Any]]]] = {
    Block: lambda block: ({}, {}),
    SandwichBlock: lambda block: ({"out_norm": block.mixer_out_norm}, {"out_norm": block.ffn_out_norm}),
    ScaledBlock: lambda block: ({"scale": block.branch_scale}, {"scale": block.branch_scale}),
}


def branches(block: Any) -> tuple[Branch, Branch] | None:
    """Attention's and the MLP's, or None if the block or one of its parts is of a type that is not listed."""
    if type(block) not in _BLOCKS or type(block.mixer) is not Attention or type(block.ffn) is not MLP:
        return None
    attention, mlp, outputs = block.mixer, block.ffn, _BLOCKS[type(block)](block)
    both = (
        Branch(block.mixer_norm, (attention.q, attention.k, attention.v), attention.o, **outputs[0]),
        Branch(block.ffn_norm, (mlp.up,) if mlp.gate is None else (mlp.gate, mlp.up), mlp.down, **outputs[1]),
    )
    return both if all(map(_is_listed, both)) else None


def _is_listed(branch: Branch) -> bool:
    linears = *branch.projections, branch.out
    if type(branch.norm) is not RMSNorm or any(type(linear) is not Linear for linear in linears):
        return False
    return all(linear.axes[1] is None for linear in branch.projections)
