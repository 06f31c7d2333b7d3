"""What every part is told about the step that it runs in."""

from collections.abc import Callable, Sequence
from typing import Any

from flax import struct
from jaxtyping import Array, Bool, Float, Int32

from jaxllm.model.part import static
from jaxllm.model.sharding import Placement


class Context(struct.PyTreeNode):
    """A step is a flat run of tokens from any number of sequences. Rows that hold none may be anything.

    For routing replay, a block's router takes `given_routes`, except in rows of -1, where it chooses. If
    there is a `report_routes`, it calls that once with the experts that it took, and -1 in rows that hold no
    token. Whatever routes in a Router's place must do both. transformer.py sets them for each block.
    """

    positions: Int32[Array, " tokens"]
    rope_lengths: Int32[Array, " tokens"]  # Of each token's prompt, for RoPE that depends on it.
    placement: Placement = static()
    wide: bool = static(False)  # Projections return float32, as for the logits.
    observe: Callable[[Sequence[Any], Array], None] | None = static(None)  # Sees what projections read.
    real: Bool[Array, " tokens"] | None = None  # The rows that hold a token, unless all may.
    adapters: Bool[Array, "tokens slots"] | None = None  # Each token's, where adapters are stacks of several.
    layer_input: Float[Array, "tokens size"] | None = None  # The block's per-layer embedding, if any.
    given_routes: Int32[Array, "tokens top_k"] | None = None
    report_routes: Callable[[Int32[Array, "tokens top_k"]], None] | None = static(None)

    def report(self, routes: Int32[Array, "tokens top_k"]) -> None:
        if self.report_routes:
            self.report_routes(routes)
