"""From Hugging Face tensors to a model. Every name and shape is checked before any weight is moved."""

from collections.abc import Callable, Mapping

import numpy as np
from jaxtyping import Array

from jaxllm.checkpoint.formats import Format, is_packed, read_format
from jaxllm.checkpoint.formats.mxfp4 import Mxfp4
from jaxllm.checkpoint.formats.scaled_floats import ACTIVATION_SCALES
from jaxllm.checkpoint.hf.heads import with_stored_head
from jaxllm.checkpoint.hf.projections import open_projection
from jaxllm.checkpoint.hf.slots import Slot, slots_by_path, spellings
from jaxllm.checkpoint.tensors import Tensor, Tensors
from jaxllm.checkpoint.transfer import Loader, run_loaders, send_floats, send_words, upload
from jaxllm.families.family import FAMILIES
from jaxllm.model.linear import Linear, LinearSpec
from jaxllm.model.sharding import Placement
from jaxllm.model.specs import ArraySpec, with_weights
from jaxllm.model.transformer import Model
from jaxllm.quantization.rounding import ALREADY_QUANTIZED, Rounding


def import_model(blueprint: Model, stored: Mapping[str, Tensor], rounding: Rounding | None) -> Model:
    blueprint, loaders = plan_import(blueprint, stored, rounding)
    return with_weights(blueprint, run_loaders(loaders))


def plan_import(
    blueprint: Model, stored: Mapping[str, Tensor], rounding: Rounding | None
) -> tuple[Model, dict[str, Loader]]:
    """Checks the tensors, and gives the loader that reads each weight."""
    config, placement = blueprint.config, blueprint.placement
    format = read_format(config.origin)
    packed = format and any(name.endswith(format.markers) for name in stored)
    if packed and rounding and not isinstance(format, Mxfp4):  # That leaves all but the experts in floats.
        raise ValueError(ALREADY_QUANTIZED)
    named = {usual: stored[name] for usual, name in spellings(stored, config.family).items()}
    blueprint, named = with_stored_head(blueprint, named, format)
    tensors = Tensors(named)
    loaders = {
        path: open_weight(tensors, slot, format, placement, rounding)
        for path, slot in slots_by_path(blueprint).items()
    }
    skipped = tuple(FAMILIES[config.family].unused(blueprint))
    left = (name for name in tensors.untaken if not (format and ACTIVATION_SCALES.search(name)))
    if unused := sorted(name for name in left if not name.startswith(skipped)):
        raise ValueError(
            f"the checkpoint has {len(unused)} tensor(s) for which its {config.family} configuration "
            f"has no place: {', '.join(unused[:3])}{', ...' if unused[3:] else ''}"
        )
    return blueprint, loaders


def open_weight(
    tensors: Tensors, slot: Slot, format: Format | None, placement: Placement, rounding: Rounding | None
) -> Loader:
    if isinstance(slot.spec, ArraySpec):
        return _array(tensors, slot, slot.spec, format, placement)
    return _linear(tensors, slot, format, placement, None if slot.spec.exact else rounding)


def _array(
    tensors: Tensors, slot: Slot, spec: ArraySpec, format: Format | None, placement: Placement
) -> Loader:
    if spec.table:
        table = tensors.take(slot.name, *spec.shape)
        return lambda: send_floats(table, spec, placement)
    if format and len(spec.shape) == 2 and is_packed(tensors, slot.module, format):
        read = _dequantized(tensors, slot, format)
    else:
        read = tensors.take(slot.name, slot.outputs, *spec.shape[1:]).read

    def loader() -> Callable[[], Array]:
        own = read() if slot.rows is None else read()[slot.rows]
        array = upload(own.astype(spec.dtype) + slot.offset, placement, *spec.axes)
        return lambda: array

    return loader


def _dequantized(tensors: Tensors, slot: Slot, format: Format) -> Callable[[], np.ndarray]:
    """A router that a tool has quantised, perhaps giving it a bias of zeros."""
    read_words = format.open(tensors, slot.module, slot.spec.shape)
    if slot.bias in tensors and not tensors.by_name[slot.bias].read().any():
        tensors.take(slot.bias, slot.outputs)

    def read() -> np.ndarray:
        words = read_words()
        matrix = np.asarray(words.to_codes(slot.spec.shape[1]).dequantize(np.float32))
        return matrix if words.order is None else matrix[:, np.argsort(words.order)]

    return read


def _linear(
    tensors: Tensors, slot: Slot, format: Format | None, placement: Placement, rounding: Rounding | None
) -> Loader:
    spec, stored = slot.spec, open_projection(tensors, slot, format)
    assert isinstance(spec, LinearSpec)

    def loader() -> Callable[[], Linear]:
        if isinstance(weight := stored.weight(), Tensor):
            finish = send_floats(weight, spec, placement, rounding)
        else:
            finish = send_words(weight, spec, placement)
        bias: Array | None = None
        if stored.bias and ((values := stored.bias()).any() or spec.bias):
            bias = upload(values, placement, *spec.stacked_axes(spec.axes[0]))
        return lambda: finish().replace(bias=bias)

    return loader
