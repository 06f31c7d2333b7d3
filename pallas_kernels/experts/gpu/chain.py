"""A mixture of experts as a link of a chain on Hopper: its stages, from its norm to the next one."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, BFloat16, Float32, Int32

from pallas_kernels.experts.gpu.choose import Choose
from pallas_kernels.experts.gpu.dispatch import Dispatch, Own
from pallas_kernels.experts.gpu.grouped import Grouped
from pallas_kernels.experts.gpu.logits import Logits, RouterOperands
from pallas_kernels.experts.gpu.rows import Combine
from pallas_kernels.experts.gpu.tiling import MOST_CHAINED_ROWS, WARPGROUPS, group_rows
from pallas_kernels.experts.mixture import Mixture
from pallas_kernels.matmul.gpu.chain import Inputs, Plan, launch_chain, plan_links, with_stream
from pallas_kernels.matmul.gpu.launch import first_operands, output_shapes
from pallas_kernels.matmul.layouts.gpu import ROWS
from pallas_kernels.matmul.links import Chained, CompletionCounter, Link
from pallas_kernels.matmul.norm import Normed
from pallas_kernels.matmul.weight import Weight
from pallas_kernels.mosaic.stages import Grid, Stage


class Stages(NamedTuple):
    """Their kernels, operands or outputs."""

    logits: Any
    choose: Any  # None where one block has a warp for each token: `dispatch` then chooses.
    dispatch: Any
    up: Any
    down: Any
    combine: Any


@jax.jit
def multiply(
    x: BFloat16[Array, "tokens inputs"] | Normed,
    before: tuple[Link, ...],
    mixture: Mixture,
    after: tuple[Link, ...],
    residual: BFloat16[Array, "tokens hidden"] | None,
    upcoming: tuple[Weight, ...],
    cleared: CompletionCounter,
) -> tuple[Chained, Int32[Array, "tokens top_k"]]:
    tokens, normed = x.shape[0], x if isinstance(x, Normed) else None
    scale, eps = (last.scale, last.eps) if (last := before[-1] if before else normed) else (None, 0.0)
    plans: list[Plan] = [
        *plan_links(tokens, normed.eps if normed else None, before, ()),
        MixturePlan.of(mixture, tokens, scale, eps),
        *plan_links(tokens, mixture.eps, after, upcoming),
    ]
    first = first_operands(x) if before else (x.x if isinstance(x, Normed) else x, None)
    chained, outputs = launch_chain(plans, Inputs(*first, residual), cleared)
    return chained, outputs[len(before)].dispatch.chosen


@dataclasses.dataclass(frozen=True)
class MixturePlan:
    mixture: Mixture
    scale: Float32[Array, " hidden"] | None  # Of the norm before.
    kernels: Stages
    warpgroups: int = WARPGROUPS

    @staticmethod
    def of(mixture: Mixture, tokens: int, scale: Array | None, eps: float) -> "MixturePlan":
        router, experts = mixture.router, mixture.experts
        count, hidden = router.weight.shape
        rows = min(group_rows(tokens * router.top_k, count, "hopper"), MOST_CHAINED_ROWS)
        # The shortest step is most often one token and padding.
        groups = round(experts.count * (1 - (1 - router.top_k / count) ** (tokens if tokens > 8 else 1)))
        choose = Choose(tokens, router.top_k, router.normalize)
        stages = Stages(
            Logits(tokens, count, eps),
            choose if choose.blocks > 1 else None,
            Dispatch(choose, experts.count, rows, eps),
            Grouped.of(experts.gate, experts.glu, rows, max(groups, 1), "hopper"),
            Grouped.of(experts.down, None, rows, max(groups, 1), "hopper"),
            Combine(tokens, hidden),
        )
        return MixturePlan(mixture, scale, stages)

    @property
    def stages(self) -> list[Stage]:
        return list(filter(None, self.kernels))

    def operands(self) -> Stages:
        m, experts = self.mixture, self.mixture.experts
        floats = m.router.weight, m.router.bias, self.scale, m.scale
        *router, next_scale = jax.tree.map(lambda array: array.astype(jnp.float32), floats)
        own = jax.tree.map(lambda array: array.astype(jnp.int32).reshape(-1), Own(m.real, m.first_expert))
        return Stages(
            RouterOperands(*router),
            None,
            own,
            self.kernels.up.stacks(experts.gate, experts.up),
            self.kernels.down.stacks(experts.down),
            next_scale,
        )

    def output_shapes(self) -> Stages:
        logits, choose, dispatch, up, down, combine = self.kernels
        return Stages(
            logits.result,
            choose and choose.result,
            dispatch.result(combine.hidden),
            up.result(dispatch.groups),
            down.result(dispatch.groups),
            output_shapes(
                combine.hidden // ROWS, combine.tokens, jnp.bfloat16, self.mixture.scale is not None
            ),
        )

    def place(self, grid: Grid, inputs: Inputs, operands: Stages, outputs: Stages) -> None:
        logits, choose, dispatch, up, down, combine = self.kernels
        x, router = inputs.x if inputs.squares is None else inputs.residual, operands.logits
        own, routes, await_inputs = operands.dispatch, outputs.dispatch, grid.all_so_far()
        grid.place(logits, x, router, outputs.logits, await_inputs)
        if choose:
            grid.place(choose, outputs.logits, own.real, outputs.choose, grid.all_so_far())
        chosen = outputs.logits, outputs.choose, own
        grid.place(dispatch, x, router.scale, *chosen, routes, await_inputs, grid.all_so_far())
        await_routes = grid.all_so_far()
        grid.place(up, routes.rows, operands.up, routes.table, outputs.up, await_routes)
        awaits = await_routes, grid.all_so_far()
        grid.place(down, outputs.up, operands.down, routes.table, outputs.down, *awaits)
        summed, stream = (outputs.down, routes.places, routes.weights), (inputs.residual, operands.combine)
        grid.place(combine, *summed, outputs.combine, *stream, await_routes, grid.all_so_far())

    def result(self, outputs: Stages) -> Sequence[Any]:
        return outputs.combine

    def finish(self, outputs: Stages, so_far: Chained) -> Chained:
        if self.mixture.scale is None:
            return so_far._replace(products=(outputs.combine[0][0],))
        return with_stream(so_far, outputs.combine, self.mixture.scale, self.mixture.eps)
