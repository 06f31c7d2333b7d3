"""Other tools' quantised formats. Only packed words travel to the device, which unpacks them."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int32, UInt8, UInt32

from jaxllm.checkpoint.files import Tensors
from pallas_kernels.matmul import Codes
from pallas_kernels.matmul.weight import split_lanes

AWQ_LANES = (0, 4, 1, 5, 2, 6, 3, 7)  # The lane that holds each of a word's eight outputs.

# "rows": [outputs, input words]; "columns": [input words, outputs]; "awq": [inputs, output words].
Layout = Literal["rows", "columns", "awq"]


class Words(struct.PyTreeNode):
    """A quantised matrix with its values still packed as they were on disk."""

    words: UInt32[Array | np.ndarray, "_ _"]
    scales: Float[Array | np.ndarray, "outputs groups"]
    zeros: UInt8[Array | np.ndarray, "outputs groups"]
    layout: Layout = struct.field(pytree_node=False)
    bits: int = struct.field(pytree_node=False)
    group_size: int = struct.field(pytree_node=False)
    order: Int32[Array | np.ndarray, " inputs"] | None = None

    def select(self, outputs: np.ndarray) -> "Words":
        """These outputs of a fused projection; they come in runs of whole words."""
        index = outputs[::8] // 8 if self.layout == "awq" else outputs
        words = self.words.take(index, axis=0 if self.layout == "rows" else 1)
        return self.replace(words=words, scales=self.scales[outputs], zeros=self.zeros[outputs])

    def to_codes(self, inputs: int) -> Codes:
        """With the inputs in `order`, in which each group's are adjacent."""
        words = jnp.asarray(self.words if self.layout == "rows" else self.words.T)
        if self.layout == "awq":
            shifts = 4 * np.array(AWQ_LANES, np.uint32)[:, None]
            values = (words[:, None] >> shifts & 15).astype(jnp.uint8).reshape(-1, inputs)
        else:
            values = split_lanes(words, self.bits).reshape(words.shape[0], -1)[:, :inputs]
        if self.order is not None:
            values = values[:, self.order]
        return Codes(values, jnp.asarray(self.scales), jnp.asarray(self.zeros), self.bits, self.group_size)


@dataclasses.dataclass(frozen=True)
class Format:
    """`open(tensors, module, outputs, inputs)` checks a module's tensors, and returns what reads them."""

    marker: str  # The tensor that a quantised module has and a float one has not.
    open: Callable[[Tensors, str, int, int], Callable[[], Words]]


def read_format(q: dict[str, Any] | None) -> Format | None:
    if not q:
        return None
    if q.get("quant_method") != "awq" or q.get("version", "gemm").lower() != "gemm":
        raise ValueError(f"the quantisation {q.get('quant_method')!r} is not supported")

    def open_module(tensors: Tensors, module: str, outputs: int, inputs: int) -> Callable[[], Words]:
        group = q.get("group_size", 128)
        group = inputs if group == -1 else group
        groups = -(-inputs // group)
        words = tensors.take(f"{module}.qweight", inputs, outputs // 8, integer=True)
        zeros = tensors.take(f"{module}.qzeros", groups, outputs // 8, integer=True)
        scales = tensors.take(f"{module}.scales", groups, outputs)

        def read() -> Words:
            lanes = zeros.read().view(np.uint32)[..., None] >> 4 * np.array(AWQ_LANES, np.uint32) & 15
            points = lanes.astype(np.uint8).reshape(groups, -1)
            return Words(words.read().view(np.uint32), scales.read().T, points.T, "awq", 4, group)

        return read

    return Format("qweight", open_module)
