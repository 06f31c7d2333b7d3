"""Calling a hook: with zeros for padding, and with its state carried through the pass."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float

from jaxllm.model.block import Stream
from jaxllm.model.context import Context
from jaxllm.model.fingerprint import Fingerprinted, fingerprint
from jaxllm.model.fsdp import gathered
from jaxllm.model.hooks.functions import AtAnyPlace, HookFunction, Positions, Rows, resolve
from jaxllm.model.hooks.places import INSIDE, Site
from jaxllm.model.hooks.state import RowState, check_rows, copied, is_same, row_by_row, unsharded
from jaxllm.model.hooks.taps import tapped
from jaxllm.model.transformer import Model, call_compiled, plain_block


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Hook:
    """Calls replace `state`. As a pytree, it is copied at the door of every `jit`, `shard_map` and loop."""

    state: Any
    function: AtAnyPlace = dataclasses.field(metadata={"static": True})
    sites: tuple[Site, ...] = dataclasses.field(metadata={"static": True})
    # The mesh axes along which rows are gathered for it.
    row_axis: tuple[str, ...] | None = dataclasses.field(default=None, metadata={"static": True})
    stops_gradient: bool = dataclasses.field(default=False, metadata={"static": True})

    @staticmethod
    def of(
        hook: HookFunction | None, state: Any, model: Model, *shapes: tuple[int, ...], cached: bool = False
    ) -> "Hook | None":
        """For passes over tokens of these `shapes`. It is traced here, so that `jit` sees it as it is now."""
        if hook is None and state is None:
            return None
        function, sites = resolve(hook, model, cached)
        batch, structures = shapes[0][0], []
        check_rows(state, batch)

        def every_call(state: Any, passes: list[tuple[dict, Positions]]) -> tuple[list[Rows], Any]:
            own, results = Hook(state, function, sites), []
            for arrays, positions in passes:
                own.repeat_rows(len(positions) // batch)
                results += [own.call(site, arrays[site.place, site.width], positions) for site in sites]
            structures.append(jax.tree.structure(own.state))  # A jaxpr does not name its results.
            return results, own.state

        kinds = {(site.place, site.width): site for site in sites}
        passes = [
            ({k: site.like(*shape) for k, site in kinds.items()}, _positions(*shape)) for shape in shapes
        ]
        key = fingerprint(every_call, unsharded(state), passes), *structures
        axis = None if isinstance(state, RowState) else model.placement.row_axis(batch)
        return Hook(state, Fingerprinted(function, key), sites, axis)

    def without_gradient(self) -> "Hook":
        """Nor does one come from what the function closes over."""
        return dataclasses.replace(self, stops_gradient=True)

    def repeat_rows(self, n: int) -> None:
        """Each row has become `n` samples."""
        if isinstance(self.state, RowState):
            self.state = self.state._replace(rows=jax.tree.map(lambda x: x.repeat(n, 0), self.state.rows))

    def at(self, positions: Positions) -> "HookedPass":
        """For a flat run that starts with this replica's rows."""
        return HookedPass(self, self.of_all_replicas(positions), positions[..., None] >= 0)

    def call(self, site: Site, x: Rows, positions: Positions) -> Rows:
        function = self.function
        if isinstance(self.state, RowState):
            function = functools.partial(row_by_row, function)
        result = function(site.place, self.state, site.layer, x, positions)
        x, self.state = lax.stop_gradient(result) if self.stops_gradient else result
        return x

    def is_idle(self, site: Site, rows: int, length: int) -> bool:
        """Whether a call there would give back what it was given, and do nothing else."""
        state, same = unsharded(self.state), []
        if isinstance(state, RowState):
            first = jax.tree.map(lambda array: array.update(shape=(1, *array.shape[1:])), state.rows)
            rows, state = 1, state._replace(rows=first)

        def call(x: Rows, state: Any, positions: Positions) -> None:
            result = self.function(site.place, copied(state), site.layer, x, positions)
            same.append(is_same(result, (x, state)))

        traced = jax.make_jaxpr(call)(site.like(rows, length), state, _positions(rows, length))
        return same[0] and not traced.effects

    def of_all_replicas(self, rows: Array) -> Array:
        return lax.all_gather(rows, self.row_axis, tiled=True) if self.row_axis else rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class HookedPass:
    """A hook during one pass through the layers."""

    hook: Hook
    positions: Positions  # Of all the rows that the hook sees.
    real: Bool[Array, "batch length 1"]  # Of this replica's.

    def __call__(self, place: str, layer: int, x: Float[Array, "tokens ..."]) -> Float[Array, "tokens ..."]:
        sites = [site for site in self.hook.sites if (site.place, site.layer) == (place, layer)]
        if not sites:
            return x
        hook, real, by_head = self.hook, self.real, place == "probabilities"
        rows = x[: real.size].reshape(*real.shape[:2], *x.shape[1:])
        if by_head:
            rows, real = rows.swapaxes(1, 2), real[:, None]
        whole = hook.of_all_replicas(jnp.where(real, rows, 0))  # Padding holds anything, even NaN.
        steered = hook.call(sites[0], whole, self.positions)
        if hook.row_axis:
            steered = jnp.reshape(steered, (-1, *rows.shape))[lax.axis_index(hook.row_axis)]
        steered = jnp.where(real, steered.astype(x.dtype), rows)
        steered = steered.swapaxes(1, 2) if by_head else steered
        return lax.dynamic_update_slice(x, steered.reshape(real.size, *x.shape[1:]), (0,) * x.ndim)

    def looks_inside(self, layer: int) -> bool:
        return not all(self.hook.is_idle(site, *self.positions.shape) for site in self._inside(layer))

    def run_block(
        self, layer: int, block: Any, x: Stream, cache: Any, context: Context, remat: bool
    ) -> tuple[Stream, Any]:
        result, self.hook.state = call_compiled(_hooked_block, remat, (self, block, x, cache), context, layer)
        return result

    @contextlib.contextmanager
    def tapping(self, layer: int, block: Any) -> Iterator[Any]:
        """Gives `block` with the hook inside it, to be called."""
        sites = {site.place: site for site in self._inside(layer)}
        missed = set(sites)

        def tap(place: str, x: Array) -> Array:
            missed.discard(place)
            return self(place, layer, x)

        heads = sites["probabilities"].width if "probabilities" in sites else 0
        yield tapped(block, {place: functools.partial(tap, place) for place in sites}, heads)
        if missed:
            raise ValueError(f"hook at {min(missed)!r} cannot run: layer {layer} never calls that part")

    def _inside(self, layer: int) -> list[Site]:
        return [site for site in self.hook.sites if site.layer == layer and site.place in INSIDE]


def _hooked_block(
    hooked: HookedPass, block: Any, x: Stream, cache: Any, context: Context, layer: int
) -> tuple[tuple[Stream, Any], Any]:
    """The state is a result, so that it leaves `jit` and `jax.checkpoint`."""
    with hooked.tapping(layer, gathered(block)) as block:
        return plain_block(block, x, cache, context), hooked.hook.state


def _positions(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def hook_spec(hook: Hook | None, rows: PartitionSpec) -> Any:
    """How `shard_map` splits a hook, where it splits the batch by `rows`."""
    if hook and isinstance(hook.state, RowState):
        return dataclasses.replace(hook, state=RowState(rows, PartitionSpec()))
    return PartitionSpec()


def anywhere(flag: Bool[Array, ""], hook: Hook | None) -> Bool[Array, ""]:
    """A loop's condition. Replicas meet in a hook, so with one they must all take the same steps."""
    return lax.psum(flag.astype(jnp.int32), hook.row_axis) > 0 if hook and hook.row_axis else flag


def with_state(result: Any, hook: Hook | None) -> Any:
    """A function's result, and after it the hook's last state if there is a hook."""
    if hook is None:
        return result
    return (*result, hook.state) if type(result) is tuple else (result, hook.state)
