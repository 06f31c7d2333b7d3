"""A caller's function that reads or steers the residual stream after each block."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxllm.checks import must_be
from jaxllm.model.fingerprint import Fingerprinted, fingerprint
from jaxllm.model.transformer import AfterBlock, Model

Stream = Float[Array, "batch length hidden"]
Positions = Int32[Array, "batch length"]  # -1 where a row has no token.
HookFunction = Callable[[Any, int, Stream, Positions], tuple[Stream, Any]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Hook:
    """Calls replace `state`. As a pytree, it is copied at the door of every `jit`, `shard_map` and loop."""

    state: Any
    function: HookFunction = dataclasses.field(metadata={"static": True})
    row_axis: tuple[str, ...] | None = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(
        function: HookFunction | None, state: Any, model: Model, *shapes: tuple[int, ...]
    ) -> "Hook | None":
        """For passes over tokens of these `shapes`. It is traced here, so that `jit` sees it as it is now."""
        if function is None and state is None:
            return None
        if not callable(function):
            raise must_be("hook", "a function of (state, layer, x, positions)", function)

        def every_call(state: Any, passes: list[tuple[Stream, Positions]]) -> tuple[list[Stream], Any]:
            hook, layers = Hook(state, function, None), range(len(model.layers))
            return [hook._call(layer, *given) for given in passes for layer in layers], hook.state

        hidden, dtype, like = model.config.hidden_size, model.placement.stream_dtype, jax.ShapeDtypeStruct
        passes = [(like((*shape, hidden), dtype), like(shape, jnp.int32)) for shape in shapes]
        unsharded = jax.tree.map(
            lambda leaf: like((t := jax.typeof(leaf)).shape, t.dtype, weak_type=t.weak_type), state
        )
        key = fingerprint(every_call, unsharded, passes)
        return Hook(state, Fingerprinted(function, key), model.placement.row_axis(shapes[0][0]))

    def without_gradient(self) -> "Hook":
        """Nor does one come from what the function closes over."""
        return dataclasses.replace(self, function=lambda *given: lax.stop_gradient(self.function(*given)))

    def at(self, positions: Positions) -> AfterBlock:
        """For a flat run that starts with this replica's rows. The function sees those of all replicas."""
        all_positions = self._of_all_replicas(positions)
        real = positions[..., None] >= 0

        def after_block(layer: int, x: Array) -> Array:
            rows = x[: positions.size].reshape(*positions.shape, -1)
            whole = self._of_all_replicas(jnp.where(real, rows, 0))  # Padding holds anything, even NaN.
            steered = self._call(layer, whole, all_positions)
            if self.row_axis:
                steered = jnp.reshape(steered, (-1, *rows.shape))[lax.axis_index(self.row_axis)]
            steered = jnp.where(real, steered.astype(x.dtype), rows)
            return lax.dynamic_update_slice(x, steered.reshape(positions.size, -1), (0, 0))

        return after_block

    def _call(self, layer: int, x: Stream, positions: Positions) -> Stream:
        try:
            result = self.function(self.state, layer, x, positions)
        except NotImplementedError as error:
            if "Closing over" not in str(error):
                raise
            raise ValueError(
                "hook closes over an array on a mesh with Explicit axes; pass that array in hook_state"
            ) from error
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise ValueError(f"hook must return (x, state), not {type(result).__name__}")
        steered, self.state = result
        if (shape := getattr(steered, "shape", None)) != x.shape:
            raise ValueError(f"hook was given an x of shape {x.shape}, but returned {shape}")
        return steered

    def _of_all_replicas(self, rows: Array) -> Array:
        return lax.all_gather(rows, self.row_axis, tiled=True) if self.row_axis else rows


def anywhere(flag: Bool[Array, ""], hook: Hook | None) -> Bool[Array, ""]:
    """A loop's condition. Replicas meet in a hook, so with one they must all take the same steps."""
    return lax.psum(flag.astype(jnp.int32), hook.row_axis) > 0 if hook and hook.row_axis else flag


def with_state(result: Any, hook: Hook | None) -> Any:
    """A function's result, and after it the hook's last state if there is a hook."""
    if hook is None:
        return result
    return (*result, hook.state) if type(result) is tuple else (result, hook.state)
