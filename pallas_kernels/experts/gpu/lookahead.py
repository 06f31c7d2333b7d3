"""Keeping memory busy while the experts are being chosen, from the blocks that wait to multiply them.

Warp roles: all warpgroups ask L2 for the weights of the link after. Then the first warp finds the first
token's experts, a stage or two before the groups are known, and asks for its block's share of those.
"""

import dataclasses
import math
from collections.abc import Sequence

from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.experts.gpu.choose import Choose
from pallas_kernels.experts.gpu.dispatch import Own
from pallas_kernels.mosaic import Index, Ref, simt
from pallas_kernels.mosaic.prefetch import prefetch
from pallas_kernels.mosaic.stages import Wait

# Bytes: about what memory delivers while the logits are made, and from then until the first copies.
_OF_UPCOMING, _OF_EXPERTS = 12e6, 14e6
_LINE = 128
_PREFETCH = "{ .reg .b64 at; mad.wide.u32 at, $1, 1, $0; cp.async.bulk.prefetch.L2.global [at], $2; }"
_FEWEST_BLOCKS = 32  # A multiprocessor can ask for only about a twentieth of what memory delivers.


@dataclasses.dataclass(frozen=True)
class Lookahead:
    choose: Choose
    blocks: int  # Those that have a multiprocessor by then.

    def run(
        self,
        block: Index,
        upcoming: Sequence[Ref],
        logits: Ref,
        own: Own,
        stacks: Sequence[Ref],
        await_inputs: Wait,
        await_logits: Wait,
    ) -> None:
        def ask() -> None:
            if upcoming:
                await_inputs()
                worker, workers = (
                    lax.axis_index("warpgroup") * self.blocks + block,
                    lax.axis_size("warpgroup") * self.blocks,
                )
                prefetch(upcoming, worker, workers, _OF_UPCOMING if _bytes(upcoming) > _OF_UPCOMING else None)
            await_logits()
            pl.when(simt.warp_and_lane()[0] == 0)(lambda: self._first_experts(block, logits, own, stacks))

        if self.blocks >= _FEWEST_BLOCKS:
            pl.when(block < self.blocks)(ask)

    def _first_experts(self, block: Index, logits: Ref, own: Own, stacks: Sequence[Ref]) -> None:
        count, top_k = stacks[0].shape[0], self.choose.top_k
        expert = self.choose.for_token(logits, own.real, 0).experts - own.offset()

        @pl.when((simt.warp_and_lane()[1] < top_k) & (expert >= 0) & (expert < count))
        def _() -> None:
            left = int(_OF_EXPERTS) // (top_k * self.blocks)
            for stack in stacks:
                share = _bytes([stack]) // count // self.blocks // _LINE * _LINE
                if size := min(share, left // _LINE * _LINE):
                    simt.inline(_PREFETCH, [], block * share, size, at=stack.at[expert])
                left -= size


def _bytes(refs: Sequence[Ref]) -> int:
    return sum(math.prod(ref.shape) * ref.dtype.itemsize for ref in refs)
