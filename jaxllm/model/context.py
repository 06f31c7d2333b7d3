"""What every part is told about the step that it runs in."""

from collections.abc import Callable, Sequence
from typing import Any

from flax import struct
from jaxtyping import Array, Bool, Int32

from jaxllm.model.part import static
from jaxllm.model.sharding import Placement


class Context(struct.PyTreeNode):
    """A step is a flat run of tokens from any number of sequences. Rows that hold none may be anything."""

    positions: Int32[Array, " tokens"]
    rope_lengths: Int32[Array, " tokens"]  # Of each token's prompt, for RoPE that depends on it.
    placement: Placement = static()
    wide: bool = static(False)  # Projections return float32, as for the logits.
    observe: Callable[[Sequence[Any], Array], None] | None = static(None)  # Sees what projections read.
    real: Bool[Array, " tokens"] | None = None  # The rows that hold a token, unless all may.
    adapters: Bool[Array, "tokens slots"] | None = None  # Each token's, where adapters are stacks of several.
