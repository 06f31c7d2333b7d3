"""A count in global memory of the blocks that have finished, which those that read their results wait on.

Every thread of a block calls these functions.
"""

from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir

from pallas_kernels.mosaic import Ref
from pallas_kernels.mosaic.threads import address, block_barrier, effect, instruction, word

# A spin wait. After about a minute it fails the launch, which is better than a GPU that hangs.
_WAIT = """{
    .reg .pred short, hopeless;
    .reg .b32 count, turns;
    mov.u32 turns, 0;
    again: ld.acquire.gpu.global.u32 count, [$0];
    add.u32 turns, turns, 1;
    setp.eq.u32 hopeless, turns, 0x8000000;
    @hopeless trap;
    setp.lt.u32 short, count, $1;
    @short bra again;
}"""


def clear(counter: Ref) -> None:
    _by_one_thread("st.global.u32 [$0], $1;", counter, 0)


def add_block(counter: Ref) -> None:
    """After its last store."""
    block_barrier()
    _by_one_thread("red.release.gpu.global.add.u32 [$0], $1;", counter, 1)


def wait(counter: Ref, blocks: int) -> None:
    """Afterwards, loads and bulk copies see what those blocks stored."""
    if blocks:
        _by_one_thread(_WAIT, counter, blocks)
        block_barrier()
        instruction("fence.proxy.async.global;")


def _by_one_thread(text: str, counter: Ref, value: int) -> None:
    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
    def run(_: Any, counter: ir.Value) -> None:
        with mgpu.single_thread(mgpu.ThreadSubset.BLOCK):
            effect(text, address(counter), word(value))

    run(counter)
