"""Each group of rows times its own expert's weight. `lax.ragged_dot` would multiply by all on a GPU."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.experts.groups import Groups
from pallas_kernels.matmul.weight import Weight
from pallas_kernels.matmul.xla import reference


def group_rows(choices: int, experts: int) -> int:
    """About what an expert gets."""
    return min(1 << max(choices // experts, 1).bit_length() - 1, 512)


def grouped_matmul(
    x: Float[Array, "groups rows inputs"], weight: Weight, groups: Groups
) -> Float[Array, "groups rows outputs"]:
    def multiply(group: tuple[Array, Array]) -> Array:
        own = jax.tree.map(lambda array: array[group[1]], weight)
        return reference.matmul(group[0], (own,), None, None, x.dtype)[0]

    return lax.map(multiply, (x, groups.experts)).astype(jnp.result_type(x))
