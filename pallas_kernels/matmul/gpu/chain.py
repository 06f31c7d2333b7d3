"""A chain of matmuls in one launch on Hopper.

The grid has the blocks of each matmul in turn, and they run the ordinary kernel. A block takes a
multiprocessor as soon as one is free and starts on its weights; only then does it wait for the earlier
matmuls. Their blocks have all started by then, however few the GPU holds at once, provided that it starts
blocks in order. NVIDIA's do, although CUDA does not promise it.

Warp roles: those of `kernel`. One thread of a block also polls the completion counter before the block reads
its inputs, and adds to it after the block's last store. Every block has as many warpgroups as the widest
link needs; spare ones only pass the barriers and prefetch.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, BFloat16

from pallas_kernels.matmul.gpu.kernel import Kernel, Operands
from pallas_kernels.matmul.gpu.launch import blocks_of, first_operands, output_shapes, streamed
from pallas_kernels.matmul.gpu.roles import BlockIndex
from pallas_kernels.matmul.gpu.tiling import CHAINED_CLUSTER, Problem, choose_tiling
from pallas_kernels.matmul.layouts.gpu import ROWS, split_outputs
from pallas_kernels.matmul.links import Chained, CompletionCounter, Link, with_upcoming
from pallas_kernels.matmul.norm import Normed, PartialNorm
from pallas_kernels.matmul.weight import Weight
from pallas_kernels.mosaic import Ref, completion_counter, launcher
from pallas_kernels.padding import pad_to, round_up


@jax.jit
def multiply(
    x: BFloat16[Array, "tokens inputs"] | Normed,
    links: tuple[Link, ...],
    residual: BFloat16[Array, "tokens hidden"] | None,
    upcoming: tuple[Weight, ...],
    cleared: CompletionCounter,
) -> Chained:
    chain = ChainKernel(list(_kernels(x, links)))
    grid = {"clusters": chain.first_blocks[-1] // CHAINED_CLUSTER, "split": CHAINED_CLUSTER}
    warpgroups = max(kernel.tiling.warpgroups for kernel in chain.kernels)
    shapes = [
        output_shapes(kernel, x.shape[0], jnp.bfloat16, link.scale is not None)
        for kernel, link in zip(chain.kernels, links, strict=True)
    ]
    run = launcher(chain, "matmul_chain", grid, True, warpgroups, {}, [shapes, jax.typeof(cleared)])
    operands = (
        *first_operands(x),
        residual,
        list(itertools.starmap(_own_operands, with_upcoming(links, upcoming))),
    )

    def launch(counter: Ref) -> Any:
        counter[...] = cleared
        return run(*operands, counter)

    # Not `jax.new_ref`, whose effect a `custom_jvp` cannot hold.
    outputs, next_counter = pl.run_scoped(launch, pl.ANY(cleared.shape, cleared.dtype))
    stream: Normed | None = None
    products: tuple[Array, ...] = ()
    for link, (out, *partial_norm) in zip(links, outputs, strict=True):
        if link.scale is None:
            products = split_outputs(out[0], link.weights[:1] if link.gate else link.weights)
        else:
            stream = Normed(out[0], link.scale, PartialNorm(*partial_norm), link.eps, out.dtype)
    return Chained(stream, products, next_counter)


def _kernels(x: Array | Normed, links: Sequence[Link]) -> Iterator[Kernel]:
    eps = x.eps if isinstance(x, Normed) else None
    for link in links:
        problem = Problem.of(x.shape[0], link.weights, link.gate is not None)._replace(chained=True)
        yield Kernel.of(link.weights, link.gate, eps, "hopper", choose_tiling(problem, "hopper"))
        eps = link.eps


def _own_operands(link: Link, upcoming: tuple[Weight, ...]) -> Operands:
    """All but what the link takes from those before it."""
    return Operands(
        None,
        streamed(link.weights),
        scale=None if link.scale is None else link.scale.astype(jnp.float32),
        upcoming=streamed(upcoming),
        biases=[pad_to(bias.astype(jnp.float32), round_up(len(bias), ROWS)) for bias in link.biases],
    )


@dataclasses.dataclass(frozen=True)
class ChainKernel:
    kernels: list[Kernel]

    @property
    def first_blocks(self) -> list[int]:
        """Of each link; then the number of blocks. One that only fills a cluster repeats a tile."""
        sizes = (
            round_up(blocks_of(kernel) * kernel.tiling.split, CHAINED_CLUSTER) for kernel in self.kernels
        )
        return [0, *itertools.accumulate(sizes)]

    def __call__(
        self,
        x: Ref,
        squares: Ref,
        residual: Ref,
        own: list[Operands],
        counter: Ref,
        outputs: list[list[Ref]],
        next_counter: Ref,
    ) -> None:
        pl.when(lax.axis_index(("clusters", "split")) == 0)(lambda: completion_counter.clear(next_counter))
        for index, (out, *partial_norm) in enumerate(outputs):
            operands = own[index]._replace(x=x, squares=squares, residual=residual if partial_norm else None)
            self._run_if_own(index, operands, outputs[index], counter)
            x, squares = partial_norm or (out.at[0], None)
            residual = out.at[0] if partial_norm else residual

    def _run_if_own(self, index: int, operands: Operands, outputs: list[Ref], counter: Ref) -> None:
        kernel, (first, end) = self.kernels[index], self.first_blocks[index : index + 2]
        rank, split = lax.axis_index(("clusters", "split")) - first, kernel.tiling.split

        def run(**shared: Ref) -> None:
            block = BlockIndex(0, lax.div(rank, split), lax.rem(rank, split), rank, end - first)
            kernel.run(
                block, operands, outputs, shared, functools.partial(completion_counter.wait, counter, first)
            )
            if index + 1 < len(self.kernels):
                completion_counter.add_block(counter)

        @pl.when((rank >= 0) & (rank < end - first))
        def _() -> None:
            pl.run_scoped(run, collective_axes="warpgroup", **kernel.shared_memory())
