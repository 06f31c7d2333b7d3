"""A quantised matrix as it travels: still packed in words, which the device unpacks."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float32, Inexact, Int32, UInt8, UInt32

from pallas_kernels.matmul import Codes
from pallas_kernels.matmul.weight import Encoding, join_lanes, split_lanes, weight_name
from pallas_kernels.padding import pad_to, round_up

AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # The lane in which a word holds each of its outputs.

# "rows": [outputs, input words]; "columns": [input words, outputs]; "awq": [inputs, output words].
Layout = Literal["rows", "columns", "awq"]


class PackedInts(struct.PyTreeNode):
    """A quantised matrix with its values still packed as they were on disk, or a stack of them."""

    words: UInt32[Array | np.ndarray, "_ _"]
    scales: Inexact[Array | np.ndarray, "outputs groups"]
    zeros: UInt8[Array | np.ndarray, "outputs groups"] | None
    layout: Layout = struct.field(pytree_node=False)
    bits: int = struct.field(pytree_node=False)
    group_size: int = struct.field(pytree_node=False)
    order: Int32[Array | np.ndarray, " inputs"] | None = None
    encoding: Encoding = struct.field(pytree_node=False, default="int")
    row_scales: Float32[Array | np.ndarray, "outputs 1"] | None = None

    def select(self, outputs: np.ndarray) -> "PackedInts":
        """These outputs of a fused projection; they come in runs of whole words."""
        index = outputs[::8] // 8 if self.layout == "awq" else outputs
        words = self.words.take(index, axis=-2 if self.layout == "rows" else -1)
        return self.map_scales(lambda array: array.take(outputs, axis=-2)).replace(words=words)

    def map_scales(self, function: Callable) -> "PackedInts":
        """And its zeros: all the arrays that have a row for each output, whatever the layout."""
        scales, zeros, row_scales = jax.tree.map(function, (self.scales, self.zeros, self.row_scales))
        return self.replace(scales=scales, zeros=zeros, row_scales=row_scales)

    def to_codes(self, inputs: int) -> Codes:
        """With the inputs in `order`, in which each group's are adjacent."""
        if self.words.ndim > 2:
            return jax.vmap(lambda one: one.to_codes(inputs))(self)
        words = jnp.asarray(self.words if self.layout == "rows" else self.words.T)
        if self.layout == "awq":
            values = split_lanes(words, 4, AWQ_ORDER).swapaxes(1, 2).reshape(-1, inputs)
        else:
            values = split_rows(words, self.bits)[:, :inputs]
        if self.order is not None:
            values = values[:, self.order]
        scales, zeros, row_scales = jax.tree.map(jnp.asarray, (self.scales, self.zeros, self.row_scales))
        return Codes(values, scales, zeros, self.bits, self.group_size, self.encoding, row_scales)


def stack_words(experts: Sequence[PackedInts], names: Sequence[str]) -> PackedInts:
    """On the host. Each expert keeps its own order."""

    def kind(words: PackedInts) -> str:
        return f"{weight_name(words.bits, words.encoding)} in groups of {words.group_size}"

    first = experts[0]
    for each, name in zip(experts, names, strict=True):
        if kind(each) != kind(first):
            raise ValueError(
                f"{name} is {kind(each)}, but {names[0]} is {kind(first)}; "
                "a layer's experts must be stored alike"
            )
    if orders := [each.order for each in experts if each.order is not None]:
        plain = np.arange(len(orders[0]), dtype=np.int32)
        experts = [each.replace(order=plain) if each.order is None else each for each in experts]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *experts)


def split_rows(words: Any, bits: int, order: tuple[int, ...] | None = None) -> UInt8[Any, "rows values"]:
    """Of a NumPy array or a JAX one."""
    return split_lanes(words, bits, order).reshape(len(words), -1)


def row_words(values: UInt8[Array, "outputs inputs"], bits: int) -> UInt32[Array, "outputs input_words"]:
    lanes = 32 // bits
    return join_lanes(pad_to(values, round_up(values.shape[1], lanes)).reshape(len(values), -1, lanes), bits)


@jax.jit
def awq_words(values: UInt8[Array, "*experts outputs inputs"]) -> UInt32[Array, "*experts inputs words"]:
    lanes = values.mT.reshape(*values.mT.shape[:-1], -1, 8)
    return join_lanes(lanes[..., np.argsort(AWQ_ORDER)], 4)
