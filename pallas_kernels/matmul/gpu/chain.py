"""A chain of matmuls in one launch on Hopper.

The grid has the blocks of each stage in turn. A link is a stage whose blocks run the ordinary kernel. Its
adapters' first product is another just before it, and the norm of its branch a small one after it.

A block takes a multiprocessor as soon as one is free and starts on its weights; only then does it wait for
the earlier stages. Their blocks have all started by then, however few the GPU holds at once, provided that it
starts blocks in order. NVIDIA's do, although CUDA does not promise it.

Warp roles: those of `kernel`. One thread of a block also polls the completion counter before the block reads
its inputs, and adds to it after the block's last store. Every block has as many warpgroups as the widest
stage needs; spare ones only pass the barriers and prefetch.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, BFloat16

from pallas_kernels.matmul.adapter import Adapter
from pallas_kernels.matmul.gpu.adapters import Shrink
from pallas_kernels.matmul.gpu.kernel import Kernel, Operands
from pallas_kernels.matmul.gpu.launch import blocks_of, first_operands, output_shapes, streamed
from pallas_kernels.matmul.gpu.norms import BranchNorm
from pallas_kernels.matmul.gpu.roles import BlockIndex
from pallas_kernels.matmul.gpu.tiling import CHAINED_CLUSTER, Problem, choose_tiling
from pallas_kernels.matmul.layouts.gpu import ROWS, split_outputs
from pallas_kernels.matmul.links import Chained, CompletionCounter, Link, with_upcoming
from pallas_kernels.matmul.norm import Normed, PartialNorm
from pallas_kernels.matmul.weight import Weight
from pallas_kernels.mosaic import MULTIPROCESSORS, Index, Ref, completion_counter, launcher
from pallas_kernels.mosaic.threads import pause
from pallas_kernels.padding import pad_to, round_up

Stage = Shrink | Kernel | BranchNorm

_BRANCH_NORM_BLOCKS = 16
_HEAD_START = 1200  # Cycles. Later links' weights would otherwise hold up those of the first.


class Stages(NamedTuple):
    """A link's kernels, operands or outputs. A stage that it lacks has None."""

    shrink: Any
    product: Any
    branch_norm: Any


@jax.jit
def multiply(
    x: BFloat16[Array, "tokens inputs"] | Normed,
    links: tuple[Link, ...],
    residual: BFloat16[Array, "tokens hidden"] | None,
    upcoming: tuple[Weight, ...],
    cleared: CompletionCounter,
) -> Chained:
    tokens, links = x.shape[0], tuple(map(_with_rounded_adapters, links))
    chain = ChainKernel(list(_kernels(x, links)))
    grid = {"clusters": chain.blocks // CHAINED_CLUSTER, "split": CHAINED_CLUSTER}
    shapes = [_output_shapes(own, link, tokens) for own, link in zip(chain.links, links, strict=True)]
    run = launcher(chain, "matmul_chain", grid, True, chain.warpgroups, {}, [shapes, jax.typeof(cleared)])
    own_operands = list(itertools.starmap(_own_operands, with_upcoming(links, upcoming)))

    def launch(counter: Ref) -> Any:
        counter[...] = cleared
        return run(*first_operands(x), residual, own_operands, counter)

    # Not `jax.new_ref`, whose effect a `custom_jvp` cannot hold.
    outputs, next_counter = pl.run_scoped(launch, pl.ANY(cleared.shape, cleared.dtype))
    stream: Normed | None = None
    products: tuple[Array, ...] = ()
    for link, stages in zip(links, outputs, strict=True):
        out, *partial_norm = stages.branch_norm or stages.product
        if link.scale is None:
            products = split_outputs(out[0], link.weights[:1] if link.gate else link.weights)
        else:
            stream = Normed(out[0], link.scale, PartialNorm(*partial_norm), link.eps, out.dtype)
    return Chained(stream, products, next_counter)


def _with_rounded_adapters(link: Link) -> Link:
    return dataclasses.replace(link, adapters=tuple(each and each.rounded() for each in link.adapters))


def _kernels(x: Array | Normed, links: Sequence[Link]) -> Iterator[Stages]:
    tokens, eps = x.shape[0], x.eps if isinstance(x, Normed) else None
    for link in links:
        problem = Problem.of(tokens, link.weights, link.gate is not None)._replace(chained=True)
        ranks = sum(len(adapter.a) for adapter in link.adapters if adapter)
        yield Stages(
            Shrink(tokens, ranks) if ranks else None,
            Kernel.of(link.weights, link.gate, eps, "hopper", choose_tiling(problem, "hopper")),
            None if link.branch_scale is None else BranchNorm(link.branch_eps, _BRANCH_NORM_BLOCKS),
        )
        eps = link.eps


def _output_shapes(kernels: Stages, link: Link, tokens: int) -> Stages:
    product = output_shapes(kernels.product, tokens, jnp.bfloat16, link.scale is not None)
    return Stages(kernels.shrink and kernels.shrink.result, product, kernels.branch_norm and product)


def _own_operands(link: Link, upcoming: tuple[Weight, ...]) -> Stages:
    """All but what a stage takes from those before it."""

    def in_tiles(adapter: Adapter) -> Adapter:
        outputs, rank = adapter.b.shape
        return dataclasses.replace(adapter, a=None, b=pad_to(adapter.b, round_up(outputs, ROWS), rank))  # type: ignore[arg-type]

    scale, branch_scale = jax.tree.map(lambda s: s.astype(jnp.float32), (link.scale, link.branch_scale))
    product = Operands(
        None,
        streamed(link.weights),
        scale=scale if branch_scale is None else branch_scale,
        upcoming=streamed(upcoming),
        biases=[pad_to(bias.astype(jnp.float32), round_up(len(bias), ROWS)) for bias in link.biases],
        adapters=[adapter and in_tiles(adapter) for adapter in link.adapters],
    )
    return Stages(
        [adapter.a for adapter in link.adapters if adapter], product, None if branch_scale is None else scale
    )


def _blocks(kernel: Stage) -> int:
    """One that only fills a cluster repeats a tile."""
    blocks = blocks_of(kernel) * kernel.tiling.split if isinstance(kernel, Kernel) else kernel.blocks
    return round_up(blocks, CHAINED_CLUSTER)


@dataclasses.dataclass(frozen=True)
class ChainKernel:
    links: list[Stages]

    @property
    def blocks(self) -> int:
        return sum(_blocks(kernel) for stages in self.links for kernel in stages if kernel)

    @property
    def warpgroups(self) -> int:
        return max(each.tiling.warpgroups for link in self.links for each in link if isinstance(each, Kernel))

    def __call__(
        self,
        x: Ref,
        squares: Ref,
        residual: Ref,
        own: list[Stages],
        counter: Ref,
        outputs: list[Stages],
        next_counter: Ref,
    ) -> None:
        block, first_link = (
            lax.axis_index(("clusters", "split")),
            sum(map(_blocks, filter(None, self.links[0]))),
        )
        pl.when(block == 0)(lambda: completion_counter.clear(next_counter))
        pl.when((block >= first_link) & (block < MULTIPROCESSORS))(lambda: pause(_HEAD_START))
        placed = 0

        def after_all_so_far() -> Callable[[], None]:
            return functools.partial(completion_counter.wait, counter, placed)

        def place(kernel: Stage, *arguments: Any) -> None:
            nonlocal placed
            first, placed = placed, placed + _blocks(kernel)
            _run_if_own(kernel, first, arguments, counter if placed < self.blocks else None)

        for kernels, operands, out in zip(self.links, own, outputs, strict=True):
            await_inputs, product = after_all_so_far(), operands.product._replace(x=x, squares=squares)
            if kernels.shrink:
                place(kernels.shrink, x, operands.shrink, out.shrink, await_inputs)
                product = product._replace(shrunk=out.shrink)
            if product.scale is not None and not kernels.branch_norm:
                product = product._replace(residual=residual)
            place(kernels.product, product, out.product, await_inputs, after_all_so_far())
            if kernels.branch_norm:
                inputs = out.product[1:], residual, operands.branch_norm
                place(kernels.branch_norm, *inputs, out.branch_norm, after_all_so_far())
            result, *partial_norm = out.branch_norm or out.product
            x, squares = partial_norm or (result.at[0], None)
            residual = result.at[0] if partial_norm else residual


def _run_if_own(kernel: Stage, first: int, arguments: tuple[Any, ...], counter: Ref) -> None:
    """Without a `counter`, no stage waits for this one."""
    rank, blocks = lax.axis_index(("clusters", "split")) - first, _blocks(kernel)

    def run(**shared: Ref) -> None:
        block: BlockIndex | Index = rank
        if isinstance(kernel, Kernel):
            split = kernel.tiling.split
            block = BlockIndex(0, lax.div(rank, split), lax.rem(rank, split), rank, blocks)
        kernel.run(block, shared, *arguments)  # type: ignore[arg-type]
        if counter is not None:
            completion_counter.add_block(counter)

    @pl.when((rank >= 0) & (rank < blocks))
    def _() -> None:
        pl.run_scoped(run, collective_axes="warpgroup", **kernel.shared_memory())
