"""A chain of matmuls in one launch on Hopper; `mosaic.stages` says how its blocks take turns.

A link is a stage whose blocks run the ordinary kernel, and start on their weights before they wait. Its
adapters' first product is another just before it, and the norm of its branch a small one after it.

Warp roles: those of `kernel`. Every block has as many warpgroups as the widest stage needs; spare ones only
pass the barriers and prefetch.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, BFloat16

from pallas_kernels.matmul.adapter import Adapter
from pallas_kernels.matmul.epilogue import Activation
from pallas_kernels.matmul.gpu.adapters import Shrink
from pallas_kernels.matmul.gpu.kernel import Kernel, Operands
from pallas_kernels.matmul.gpu.launch import blocks_of, first_operands, output_shapes, streamed
from pallas_kernels.matmul.gpu.norms import BranchNorm
from pallas_kernels.matmul.gpu.roles import BlockIndex
from pallas_kernels.matmul.gpu.tiling import Problem, beside_a_link, choose_tiling
from pallas_kernels.matmul.layouts.gpu import ROWS, split_outputs
from pallas_kernels.matmul.links import Chained, CompletionCounter, Link, with_upcoming
from pallas_kernels.matmul.norm import Normed, PartialNorm
from pallas_kernels.matmul.weight import Weight
from pallas_kernels.mosaic import MULTIPROCESSORS, Index, Ref, completion_counter, launcher
from pallas_kernels.mosaic.stages import CLUSTER, Grid, Stage, block_in_grid, blocks_in_grid
from pallas_kernels.mosaic.threads import pause
from pallas_kernels.padding import pad_to, round_up

_BRANCH_NORM_BLOCKS = 16
_HEAD_START = 1200  # Cycles. Later links' weights would otherwise hold up those of the first.


class Inputs(NamedTuple):
    """What a link reads. With `squares`, `x` is the PartialNorm of `residual`, or of the chain's input."""

    x: Ref
    squares: Ref
    residual: Ref


class Plan(Protocol):
    """How a link runs. Other operations join a chain with one of their own."""

    @property
    def stages(self) -> Sequence[Stage]: ...

    @property
    def warpgroups(self) -> int: ...

    def operands(self) -> Any:
        """All but its `Inputs`."""

    def output_shapes(self) -> Any: ...

    def place(self, grid: Grid, inputs: Inputs, operands: Any, outputs: Any) -> None: ...

    def result(self, outputs: Any) -> Sequence[Any]:
        """Of [1, tokens, outputs]; then its PartialNorm, if it is the residual stream."""

    def finish(self, outputs: Any, so_far: Chained) -> Chained: ...


@jax.jit
def multiply(
    x: BFloat16[Array, "tokens inputs"] | Normed,
    links: tuple[Link, ...],
    residual: BFloat16[Array, "tokens hidden"] | None,
    upcoming: tuple[Weight, ...],
    cleared: CompletionCounter,
) -> Chained:
    plans = list(plan_links(x.shape[0], x.eps if isinstance(x, Normed) else None, links, upcoming))
    return launch_chain(plans, Inputs(*first_operands(x), residual), cleared)[0]


def launch_chain(plans: Sequence[Plan], inputs: Inputs, cleared: CompletionCounter) -> tuple[Chained, list]:
    """Also all the outputs of each link."""
    blocks = [sum(map(blocks_in_grid, plan.stages)) for plan in plans]

    def kernel(inputs: Inputs, own: list, counter: Ref, outputs: list, next_counter: Ref) -> None:
        block, grid = block_in_grid(), Grid(sum(blocks), counter)
        pl.when(block == 0)(lambda: completion_counter.clear(next_counter))
        pl.when((block >= blocks[0]) & (block < MULTIPROCESSORS))(lambda: pause(_HEAD_START))
        for plan, operands, out in zip(plans, own, outputs, strict=True):
            plan.place(grid, inputs, operands, out)
            result, *partial_norm = plan.result(out)
            x, squares = partial_norm or (result.at[0], None)
            inputs = Inputs(x, squares, result.at[0] if partial_norm else inputs.residual)

    grid = {"clusters": sum(blocks) // CLUSTER, "split": CLUSTER}
    shapes, warpgroups = [plan.output_shapes() for plan in plans], max(plan.warpgroups for plan in plans)
    run = launcher(kernel, "matmul_chain", grid, True, warpgroups, {}, [shapes, jax.typeof(cleared)])
    own_operands = [plan.operands() for plan in plans]

    def launch(counter: Ref) -> Any:
        counter[...] = cleared
        return run(inputs, own_operands, counter)

    # Not `jax.new_ref`, whose effect a `custom_jvp` cannot hold.
    outputs, next_counter = pl.run_scoped(launch, pl.ANY(cleared.shape, cleared.dtype))
    chained = Chained(None, (), next_counter)
    for plan, out in zip(plans, outputs, strict=True):
        chained = plan.finish(out, chained)
    return chained, outputs


def plan_links(
    tokens: int, eps: float | None, links: Sequence[Link], upcoming: tuple[Weight, ...]
) -> Iterator["LinkPlan"]:
    """`eps` is that of a norm before the first."""
    for link, hint in with_upcoming(links, upcoming) if links else ():
        product = _product(tokens, link.weights, link.gate, eps)
        branch_norm = None if link.branch_scale is None else BranchNorm(link.branch_eps, _BRANCH_NORM_BLOCKS)
        kernels = Stages(
            _shrink(tokens, link, MULTIPROCESSORS - blocks_in_grid(product)), product, branch_norm
        )
        yield LinkPlan(link, hint, tokens, kernels)
        eps = link.eps


def _product(
    tokens: int, weights: tuple[Weight, ...], gate: Activation | None, eps: float | None
) -> "Product":
    problem = Problem.of(tokens, weights, gate is not None)._replace(chained=True)
    return Product(Kernel.of(weights, gate, eps, "hopper", choose_tiling(problem, "hopper")))


def _shrink(tokens: int, link: Link, spare_blocks: int) -> "Shrink | Product | None":
    factors = tuple(adapter.a for adapter in _rounded_adapters(link) if adapter)
    if not factors or link.chosen is None:
        return Shrink(tokens, sum(map(len, factors))) if factors else None
    tiling = beside_a_link(Problem.of(tokens, factors, False), spare_blocks)
    return Product(Kernel.of(factors, None, None, "hopper", tiling))


def _rounded_adapters(link: Link) -> list[Adapter | None]:
    return [
        each and (each.rounded() if link.chosen is None else each.rounded(ROWS)) for each in link.adapters
    ]


def with_stream(so_far: Chained, result: Sequence[Array], scale: Array, eps: float) -> Chained:
    out, *partial_norm = result
    return so_far._replace(stream=Normed(out[0], scale, PartialNorm(*partial_norm), eps, out.dtype))


class Stages(NamedTuple):
    """A link's kernels, operands or outputs. A stage that it lacks has None."""

    shrink: Any
    product: Any
    branch_norm: Any


@dataclasses.dataclass(frozen=True)
class Product:
    """The ordinary kernel as a stage. A block that only fills a cluster repeats a tile."""

    kernel: Kernel

    @property
    def blocks(self) -> int:
        return blocks_of(self.kernel) * self.kernel.tiling.split

    def shared_memory(self) -> dict[str, Ref]:
        return self.kernel.shared_memory()

    def run(self, rank: Index, shared: Ref, *arguments: Any) -> None:
        split = self.kernel.tiling.split
        block = BlockIndex(0, lax.div(rank, split), lax.rem(rank, split), rank, blocks_in_grid(self))
        self.kernel.run(block, shared, *arguments)


@dataclasses.dataclass(frozen=True)
class LinkPlan:
    link: Link
    upcoming: tuple[Weight, ...]
    tokens: int
    kernels: Stages

    @property
    def stages(self) -> list[Stage]:
        return list(filter(None, self.kernels))

    @property
    def warpgroups(self) -> int:
        return max(each.kernel.tiling.warpgroups for each in self.kernels if isinstance(each, Product))

    def operands(self) -> Stages:
        def in_tiles(adapter: Adapter) -> Adapter:
            outputs, rank = adapter.b.shape
            return dataclasses.replace(adapter, a=None, b=pad_to(adapter.b, round_up(outputs, ROWS), rank))  # type: ignore[arg-type]

        link = self.link
        scale, branch_scale = jax.tree.map(lambda s: s.astype(jnp.float32), (link.scale, link.branch_scale))
        product = Operands(
            None,
            streamed(link.weights),
            scale=scale if branch_scale is None else branch_scale,
            upcoming=streamed(self.upcoming),
            biases=[pad_to(bias.astype(jnp.float32), round_up(len(bias), ROWS)) for bias in link.biases],
        )
        adapters = _rounded_adapters(link)
        shrink: Any = [adapter.a for adapter in adapters if adapter]
        if shrink and link.chosen is not None:
            product = product._replace(
                adapter_stacks=[adapter and in_tiles(adapter).b for adapter in adapters]
            )
            own = (
                link.chosen.repeat(len(each.a) // link.chosen.shape[1], 1) * jnp.float32(each.scale)
                for each in link.adapters
                if each
            )
            shrink = Operands(
                None,
                shrink,
                multipliers=jnp.hstack([pad_to(each, round_up(each.shape[1], ROWS)) for each in own]),
            )
        else:
            product = product._replace(adapters=[adapter and in_tiles(adapter) for adapter in adapters])
        return Stages(shrink, product, None if branch_scale is None else scale)

    def output_shapes(self) -> Stages:
        shrink, product, branch_norm = self.kernels
        shapes = output_shapes(
            product.kernel.out_tiles, self.tokens, jnp.bfloat16, self.link.scale is not None
        )
        if isinstance(shrink, Product):
            shrunk: Any = output_shapes(shrink.kernel.out_tiles, self.tokens, jnp.bfloat16, False)
        else:
            shrunk = shrink and shrink.result
        return Stages(shrunk, shapes, branch_norm and shapes)

    def place(self, grid: Grid, inputs: Inputs, operands: Stages, outputs: Stages) -> None:
        kernels, await_inputs = self.kernels, grid.all_so_far()
        product = operands.product._replace(x=inputs.x, squares=inputs.squares)
        if isinstance(kernels.shrink, Product):
            grid.place(kernels.shrink, operands.shrink._replace(x=inputs.x), outputs.shrink, await_inputs)
            product = product._replace(shrunk=outputs.shrink[0].at[0])
        elif kernels.shrink:
            grid.place(kernels.shrink, inputs.x, operands.shrink, outputs.shrink, await_inputs)
            product = product._replace(shrunk=outputs.shrink)
        if product.scale is not None and not kernels.branch_norm:
            product = product._replace(residual=inputs.residual)
        grid.place(kernels.product, product, outputs.product, await_inputs, grid.all_so_far())
        if kernels.branch_norm:
            branch = outputs.product[1:], inputs.residual, operands.branch_norm
            grid.place(kernels.branch_norm, *branch, outputs.branch_norm, grid.all_so_far())

    def result(self, outputs: Stages) -> Sequence[Any]:
        return outputs.branch_norm or outputs.product

    def finish(self, outputs: Stages, so_far: Chained) -> Chained:
        link, result = self.link, self.result(outputs)
        if link.scale is not None:
            return with_stream(so_far, result, link.scale, link.eps)
        return so_far._replace(products=split_outputs(result[0][0], link.weights[: 1 if link.gate else None]))
