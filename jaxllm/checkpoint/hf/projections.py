"""Finding a projection among a checkpoint's tensors: one matrix, or its experts' stacked or one by one."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxllm.checkpoint.formats import Format, is_packed
from jaxllm.checkpoint.formats.mxfp4 import Mxfp4
from jaxllm.checkpoint.formats.packed_ints import PackedInts, stack_words
from jaxllm.checkpoint.hf.slots import Slot
from jaxllm.checkpoint.tensors import Tensor, Tensors
from jaxllm.model.linear import LinearSpec


class Stored(NamedTuple):
    """What reads a projection's own rows, whose tensors have been checked."""

    weight: Callable[[], Tensor | PackedInts]
    bias: Callable[[], np.ndarray] | None


def open_projection(tensors: Tensors, slot: Slot, format: Format | None) -> Stored:
    assert isinstance(slot.spec, LinearSpec)
    if not (count := slot.spec.experts):
        return _open(tensors, slot, format)
    experts = [slot.of_expert(index) for index in range(count)]
    packed = [is_packed(tensors, each.module, format) for each in experts]
    if any(packed) or any(each.weight in tensors for each in experts):
        floats = (
            each for each, own in zip(experts, packed, strict=True) if not own and each.weight in tensors
        )
        if any(packed) and (odd := next(floats, None)):
            raise ValueError(
                f"{odd.name} is in floats, but {experts[packed.index(True)].name} is quantised; "
                "a layer's experts must be stored alike"
            )
        if any(packed) and not all(packed):
            raise ValueError(f"the checkpoint has no tensors of {experts[packed.index(False)].name}")
        return _stacked([_open(tensors, each, format) for each in experts], experts, all(packed))
    if is_packed(tensors, slot.module, format):
        if not isinstance(format, Mxfp4):
            raise ValueError(f"{slot.module} is a quantised stack of experts, which is read only in MXFP4")
    elif slot.weight not in tensors:
        raise ValueError(f"the checkpoint has neither {slot.weight} nor {experts[0].weight}")
    return _open(tensors, slot, format)


def _open(tensors: Tensors, slot: Slot, format: Format | None) -> Stored:
    spec = slot.spec
    assert isinstance(spec, LinearSpec)
    shape, biased = (slot.outputs, spec.shape[1]), spec.bias
    weight: Callable[[], Tensor | PackedInts]
    if format and is_packed(tensors, slot.module, format):
        weight = functools.partial(_own_words, format.open(tensors, slot.module, spec.stacked(*shape)), slot)
        biased |= slot.bias in tensors  # AutoGPTQ gave every projection a bias, of zeros if it had none.
    else:
        floats = tensors.take(slot.weight, *spec.stacked(*(shape[::-1] if slot.transposed else shape)))
        weight = functools.partial(_own_floats, floats, slot)
    bias = tensors.take(slot.bias, *spec.stacked(slot.outputs)) if biased else None
    rows = slice(None) if slot.rows is None else slot.rows
    return Stored(weight, None if bias is None else lambda: bias.read()[..., rows].astype(np.float32))


def _own_words(read: Callable[[], PackedInts], slot: Slot) -> PackedInts:
    return read() if slot.rows is None else read().select(slot.rows)


def _own_floats(tensor: Tensor, slot: Slot) -> Tensor:
    def own(array: np.ndarray) -> np.ndarray:
        array = array.swapaxes(-1, -2) if slot.transposed else array
        return array if slot.rows is None else array.take(slot.rows, axis=-2)

    if slot.rows is None and not slot.transposed:
        return tensor
    if len(tensor.shape) == 2:
        return Tensor.of(own(tensor.read()))
    shape = tensor.shape[0], *slot.spec.shape
    return Tensor(shape, tensor.dtype, lambda *experts: own(tensor.read_rows(*experts)), tensor.on_device)


def _stacked(experts: Sequence[Stored], slots: Sequence[Slot], packed: bool) -> Stored:
    """On the host, so that a device gets many experts in a transfer and converts them all in one program."""

    def weight() -> Tensor | PackedInts:
        each: list = [expert.weight() for expert in experts]
        return stack_words(each, [slot.name for slot in slots]) if packed else Tensor.stack(each)

    def bias() -> np.ndarray:
        none = np.zeros(slots[0].outputs, np.float32)
        return np.stack([expert.bias() if expert.bias else none for expert in experts])

    return Stored(weight, bias if any(expert.bias for expert in experts) else None)
