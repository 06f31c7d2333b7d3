"""A hook's state, and the kind that is split by rows as the batch is."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxllm.errors import InputError
from jaxllm.model.hooks.functions import AtAnyPlace, Positions, Rows


class RowState(NamedTuple):
    """As `hook_state`, it makes the hook see one row at a time, so that replicas exchange nothing for it."""

    rows: Any = None  # Arrays of [batch, ...]. The hook gets its row of each, and may change it.
    shared: Any = None  # It is only read.


def row_by_row(
    function: AtAnyPlace, place: str, state: RowState, layer: int, x: Rows, positions: Positions
) -> tuple[Rows, RowState]:
    """It gets batches of one row, so it cannot tell how the rows are spread over replicas."""

    def on_row(rows: Any, x: Rows, positions: Positions) -> tuple[Rows, Any]:
        x, new = function(place, RowState(rows, copied(state.shared)), layer, x, positions)
        if not (isinstance(new, RowState) and is_same(new.shared, state.shared)):
            raise ValueError("hook must return a RowState, and may change its rows but not what is shared")
        check_rows(new, 1)
        return x, new.rows

    batches = jax.tree.map(lambda array: array[:, None], (state.rows, x, positions))
    x, rows = jax.tree.map(lambda array: array[:, 0], jax.vmap(on_row)(*batches))
    return x, state._replace(rows=rows)


def check_rows(state: Any, batch: int) -> None:
    for path, array in jax.tree.leaves_with_path(state.rows if isinstance(state, RowState) else None):
        if jnp.shape(array)[:1] != (batch,):
            raise InputError(
                f"hook_state.rows{jax.tree_util.keystr(path)} must have a first axis of {batch}, like the "
                f"batch, not the shape {list(jnp.shape(array))}",
                "hook_state",
            )


def copied(tree: Any) -> Any:
    """The same arrays in new containers, since a hook may change a dictionary in place."""
    return jax.tree.map(lambda leaf: leaf, tree)


def is_same(new: Any, old: Any) -> bool:
    """Whether two trees hold the very same objects."""
    (ours, structure), (theirs, other) = jax.tree.flatten(new), jax.tree.flatten(old)
    return list(map(id, ours)) == list(map(id, theirs)) and structure == other  # type: ignore[operator]


def unsharded(tree: Any) -> Any:
    def like(leaf: Any) -> jax.ShapeDtypeStruct:
        kind = jax.typeof(leaf)
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)

    return jax.tree.map(like, tree)
