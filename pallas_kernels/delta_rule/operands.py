"""What the delta rule takes: a layer's weights, its pool of states, and where a step's sequences are."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32


@dataclasses.dataclass(frozen=True)
class Sizes:
    key_heads: int  # Queries have as many. Each serves several neighbouring value heads.
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # Of the convolution.

    @property
    def channels(self) -> int:
        """A token's queries, keys and values, which are convolved."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def columns(self) -> int:
        """A token's inputs: the channels, then each value head's logit for its decay, then for its beta."""
        return self.channels + 2 * self.value_heads


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeltaWeights:
    """log(decay) = -exp(log_rate) * softplus(logit + decay_bias)."""

    convolution: Float32[Array, "channels taps"]  # The last tap is the token's own.
    log_rate: Float32[Array, " value_heads"]
    decay_bias: Float32[Array, " value_heads"]
    sizes: Sizes = dataclasses.field(metadata={"static": True})


class States(NamedTuple):
    """A slot for each sequence. Devices that split the heads do so on the second axis of each array.

    A matrix cannot forget a token, so it takes only final ones. Drafts wait in `inputs`, behind the tokens
    that the convolution still needs, until the next step says how many of them were accepted.
    """

    # Flat, or XLA would transpose the whole pool to suit a product, and back, at every step.
    matrices: Float32[Array, "slots value_heads key_dim*value_dim"]
    inputs: Float[Array, "slots 1 taps-1+drafts columns"]
    lengths: Int32[Array, "slots 1"]  # The tokens that are in the matrices.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Runs:
    """Sequence s has `cached[s]` tokens in `slots[s]`, and `new[s]`, at most `max_new`, from row `starts[s]`.

    Its last `drafts[s]` tokens may yet be taken back. One with drafts has at most one other new token.
    A sequence with nothing cached starts afresh, whatever its slot holds.
    """

    slots: Int32[Array, " sequences"]
    starts: Int32[Array, " sequences"]
    cached: Int32[Array, " sequences"]
    new: Int32[Array, " sequences"]
    drafts: Int32[Array, " sequences"]
    max_new: int = dataclasses.field(metadata={"static": True})


def empty_states(slots: int, sizes: Sizes, dtype: DTypeLike, drafts: int = 0) -> States:
    """With room for this many `drafts` in each slot."""
    return States(
        jnp.zeros((slots, sizes.value_heads, sizes.key_dim * sizes.value_dim), jnp.float32),
        jnp.zeros((slots, 1, sizes.taps - 1 + drafts, sizes.columns), dtype),
        jnp.zeros((slots, 1), jnp.int32),
    )


def copy_states(pools: list[States], pairs: Int32[Array, "copies 2"]) -> list[States]:
    """From a slot to a slot, in order, so a copy may be copied again. A negative target is skipped."""
    wanted = pairs[:, 1] >= 0
    pairs = pairs[jnp.argsort(~wanted, stable=True)]

    def copy(index: Array, pools: list[States]) -> list[States]:
        source, target = pairs[index]
        return jax.tree.map(lambda pool: pool.at[target].set(pool[source]), pools)

    return lax.fori_loop(0, wanted.sum(), copy, pools)
