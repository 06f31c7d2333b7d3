"""A chain of matmuls in one launch on Hopper.

The grid has the blocks of each matmul in turn, and they run the ordinary kernel. A block takes a
multiprocessor as soon as one is free and starts on its weights; only then does it wait for the earlier
matmuls. A GPU starts blocks in order, so theirs have all started, however few it holds at once.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, BFloat16

from pallas_kernels.matmul.gpu import blocks_of, first_operands, output_shapes, streamed
from pallas_kernels.matmul.kernel import Kernel, Operands
from pallas_kernels.matmul.links import Chained, Link
from pallas_kernels.matmul.norm import Halfway, Normed
from pallas_kernels.matmul.records import ROWS, split_outputs
from pallas_kernels.matmul.roles import Block
from pallas_kernels.matmul.tiling import CHAINED_CLUSTER, Problem, choose_tiling
from pallas_kernels.matmul.weight import Weight
from pallas_kernels.mosaic import Ref, launcher
from pallas_kernels.mosaic.tally import Tally
from pallas_kernels.padding import pad_to, round_up


@jax.jit
def multiply(
    x: BFloat16[Array, "tokens inputs"] | Normed,
    links: tuple[Link, ...],
    residual: BFloat16[Array, "tokens hidden"] | None,
    upcoming: tuple[Weight, ...],
) -> Chained:
    kernel = ChainKernel(list(_kernels(x, links)))
    grid = {"clusters": kernel.first_blocks[-1] // CHAINED_CLUSTER, "split": CHAINED_CLUSTER}
    warpgroups = max(each.tiling.warpgroups for each in kernel.links)
    shapes = [
        output_shapes(each, x.shape[0], jnp.bfloat16, link.scale is not None)
        for each, link in zip(kernel.links, links, strict=True)
    ]
    hints = [*(link.weights for link in links[1:]), upcoming]
    run = launcher(kernel, "matmul_chain", grid, True, warpgroups, {}, [shapes])
    (outputs,) = run(*first_operands(x), residual, list(map(_own_operands, links, hints)))

    stream, products = Chained(None, ())
    for link, (out, *halfway) in zip(links, outputs, strict=True):
        if link.scale is None:
            products = split_outputs(out[0], link.weights[:1] if link.gate else link.weights)
        else:
            stream = Normed(out[0], link.scale, Halfway(*halfway), link.eps, out.dtype)
    return Chained(stream, products)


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
    links: list[Kernel]

    @property
    def first_blocks(self) -> list[int]:
        """Of each link; then the number of blocks. One that only fills a cluster repeats a tile."""
        sizes = (round_up(blocks_of(link) * link.tiling.split, CHAINED_CLUSTER) for link in self.links)
        return [0, *itertools.accumulate(sizes)]

    def __call__(
        self, x: Ref, squares: Ref, residual: Ref, own: list[Operands], outputs: list[list[Ref]]
    ) -> None:
        finished = Tally.new()
        for link, (out, *halfway) in enumerate(outputs):
            operands = own[link]._replace(x=x, squares=squares, residual=residual if halfway else None)
            self._run_if_own(link, operands, outputs[link], finished)
            x, squares = halfway or (out.at[0], None)
            residual = out.at[0] if halfway else residual

    def _run_if_own(self, link: int, operands: Operands, outputs: list[Ref], finished: Tally) -> None:
        kernel, (first, end) = self.links[link], self.first_blocks[link : link + 2]
        rank, t = lax.axis_index(("clusters", "split")) - first, kernel.tiling

        def run(**shared: Ref) -> None:
            block = Block(0, lax.div(rank, t.split), lax.rem(rank, t.split), rank, end - first)
            kernel.run(block, operands, outputs, shared, functools.partial(finished.wait, first))
            if link + 1 < len(self.links):
                finished.add_block()

        @pl.when((rank >= 0) & (rank < end - first))
        def _() -> None:
            pl.run_scoped(run, collective_axes="warpgroup", **kernel.shared_memory())
