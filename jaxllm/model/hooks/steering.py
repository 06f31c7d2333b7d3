"""A hook as part of a model's layers, for the engine, whose steps are flat runs of unrelated tokens."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from jaxllm.errors import InputError
from jaxllm.model.block import Stream
from jaxllm.model.context import Context
from jaxllm.model.hooks.calls import Hook
from jaxllm.model.hooks.functions import AtAnyPlace, HookFunction, Positions, Rows, resolve
from jaxllm.model.hooks.places import Site
from jaxllm.model.hooks.state import RowState, copied, is_same, unsharded
from jaxllm.model.part import Part, static
from jaxllm.model.sharding import no_context_mesh
from jaxllm.model.transformer import BEFORE_BLOCKS, Model

Steer = Callable[[Model], Model]


class Steered(Part):
    """A block, with a hook that sees each token as a row of its own."""

    block: Any
    hook: Hook
    layer: int = static()

    def __call__(self, x: Stream, cache: Any, context: Context) -> tuple[Stream, Any]:
        positions = (
            context.positions if context.real is None else jnp.where(context.real, context.positions, -1)
        )
        hooked = copied(self.hook).at(positions[:, None])
        with hooked.tapping(self.layer, self.block) as block:
            y, cache = block(hooked("embedding", BEFORE_BLOCKS, x), cache, context)
        return hooked("block", self.layer, y), cache


def unsteered(model: Model) -> Model:
    return model


@no_context_mesh()
def steering(hook: HookFunction | None, state: Any, model: Model) -> Steer:
    """What puts `hook` into the layers of models like this one. Those that it leaves alone stay as they are.

    The hook is traced now, and its state and the arrays that it closes over are copied: programs that are
    compiled later must agree with cached pages.
    """
    if hook is None and state is None:
        return unsteered
    if isinstance(state, RowState) and jax.tree.leaves(state.rows):
        raise InputError.of_option("hook_state", "can have no rows in an LLM, whose batch keeps changing")
    function, sites = resolve(hook, model, cached=True)

    def kept(tree: Any) -> Any:
        return jax.device_put(jax.tree.map(jnp.array, tree), model.placement.sharding())

    state = kept(state)
    traced = {
        site: _traced(function, site, state)
        for site in sites
        if not Hook(state, function, sites).is_idle(site, 1, 1)
    }
    sites_by_name = {(site.place, site.layer): site for site in traced}
    constants = {site: kept(each.consts) for site, each in traced.items()}

    def frozen(place: str, own: RowState, layer: int, x: Rows, positions: Positions) -> tuple[Rows, RowState]:
        site, (given, closed_over) = sites_by_name[place, layer], own.shared
        arguments = x.astype(site.dtype), positions, *jax.tree.leaves(given)
        return jax.core.eval_jaxpr(traced[site].jaxpr, closed_over[place], *arguments)[0], own

    def steered(index: int, block: Any) -> Any:
        own = tuple(site for site in traced if max(site.layer, 0) == index)
        shared = state, {site.place: constants[site] for site in own}
        return Steered(block, Hook(RowState(shared=shared), frozen, own), index) if own else block

    return lambda model: model.replace(layers=[steered(*each) for each in enumerate(model.layers)])


def _traced(function: AtAnyPlace, site: Site, state: Any) -> ClosedJaxpr:
    def call(x: Rows, positions: Positions, state: Any) -> Rows:
        x, new = function(site.place, copied(state), site.layer, x, positions)
        if not is_same(new, state):
            raise InputError.of_option("hook", "must return its state unchanged, since an LLM only reads it")
        return x

    positions = jax.ShapeDtypeStruct((1, 1), jnp.int32)
    return jax.make_jaxpr(call)(site.like(1, 1), positions, unsharded(state))
