"""Which share of a matmul a block of the GPU kernel has, and each of its warpgroups."""

from typing import NamedTuple

from jax import lax
from jaxtyping import Array, Bool

from pallas_kernels.matmul.gpu.tiling import Tiling
from pallas_kernels.mosaic import Index


class BlockIndex(NamedTuple):
    """Its place along each axis of a matmul's blocks, and among all that have the same tokens."""

    tokens: Index
    tiles: Index
    split: Index
    rank: Index
    peers: int


class Role(NamedTuple):
    """Of one warpgroup."""

    out_tile: Index  # Which of the block's tiles of the result it works on.
    side: Index  # 0 for a gate, and 1 for what the gate multiplies.
    part: Index  # Of the inputs.
    box: Index  # Of the block's mailbox.
    run: Index  # The run of tokens whose parts it adds up, if the tiling has that many runs.
    # A launch may have more than the tiling needs. Those only pass the barriers, and prefetch.
    works: Bool[Array, ""] | bool

    @staticmethod
    def of(t: Tiling, split: Index) -> "Role":
        wg = lax.axis_index("warpgroup")
        # `apart` is 2 where a gate and what it multiplies are in neighbouring blocks.
        split_k_group, member, apart = lax.div(wg, t.tiles), lax.rem(wg, t.tiles), t.sides // t.sides_together
        out_tile, side = lax.div(member, t.sides_together), lax.rem(member, t.sides_together)
        part, box = (
            lax.div(split, apart) * t.split_k_groups + split_k_group,
            split_k_group * t.sides_together + side,
        )
        works = lax.axis_size("warpgroup") == t.warpgroups or wg < t.warpgroups
        return Role(out_tile, side + lax.rem(split, apart), part, box, box * t.split + split, works)
