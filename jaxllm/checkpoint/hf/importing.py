"""From Hugging Face tensors to a model. Every name and shape is checked before any weight is moved."""

from collections.abc import Callable, Mapping

import numpy as np
from jaxtyping import Array

from jaxllm.checkpoint.formats import Format, read_format
from jaxllm.checkpoint.hf.slots import Slot, slots_by_path, spellings
from jaxllm.checkpoint.tensors import Tensor, Tensors
from jaxllm.checkpoint.transfer import Loader, run_loaders, send_floats, send_words, upload
from jaxllm.families.family import FAMILIES
from jaxllm.families.settings import head_spec
from jaxllm.model.config import Config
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
    if format and rounding and any(name.endswith(format.marker) for name in stored):
        raise ValueError(ALREADY_QUANTIZED)
    named = {usual: stored[name] for usual, name in spellings(stored, config.family).items()}
    if blueprint.head is None and not _share_head(config, named, format):
        blueprint = blueprint.replace(head=head_spec(config).blueprint())
    tensors = Tensors(named)
    loaders = {
        path: _array(tensors, slot, slot.spec, placement)
        if isinstance(slot.spec, ArraySpec)
        else _linear(tensors, slot, format, placement, None if slot.spec.exact else rounding)
        for path, slot in slots_by_path(blueprint).items()
    }
    if unused := sorted(tensors.untaken):
        raise ValueError(
            f"the checkpoint has {len(unused)} tensor(s) for which its {config.family} configuration "
            f"has no place: {', '.join(unused[:3])}{', ...' if unused[3:] else ''}"
        )
    return blueprint, loaders


def _share_head(config: Config, named: dict[str, Tensor], format: Format | None) -> bool:
    """Whether a head that is said to be tied really is. If so, only the embedding is left in `named`."""
    names = FAMILIES[config.family].names
    embedding, head = names["embedding"], f"{names['head']}.weight"
    if format and f"{names['head']}{format.marker}" in named:
        return False
    if head in named:
        if embedding in named and not _equal(named[embedding], named[head]):
            return False
        named[embedding] = named.pop(head)
    return True


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and all(
        (first.read_rows(*rows) == second.read_rows(*rows)).all() for rows in first.blocks()
    )


def _array(tensors: Tensors, slot: Slot, spec: ArraySpec, placement: Placement) -> Loader:
    tensor = tensors.take(slot.name, *spec.shape)
    if spec.table:
        return lambda: send_floats(tensor, spec, placement)

    def loader() -> Callable[[], Array]:
        array = upload(tensor.read().astype(spec.dtype) + slot.offset, placement, *spec.axes)
        return lambda: array

    return loader


def _linear(
    tensors: Tensors, slot: Slot, format: Format | None, placement: Placement, rounding: Rounding | None
) -> Loader:
    spec, module = slot.spec, slot.name
    assert isinstance(spec, LinearSpec)
    shape = (slot.outputs, spec.shape[1])
    if format and f"{module}{format.marker}" in tensors:
        read_words = format.open(tensors, module, *shape)
        # AutoGPTQ gave every projection a bias, of zeros where the model has none.
        biased = spec.bias or f"{module}.bias" in tensors
    else:
        read_words, biased = None, spec.bias
        weight = tensors.take(f"{module}.weight", *(shape[::-1] if slot.transposed else shape))
    stored_bias = tensors.take(f"{module}.bias", slot.outputs) if biased else None

    def loader() -> Callable[[], Linear]:
        if read_words is None:
            finish = send_floats(_own_rows(weight, slot), spec, placement, rounding)
        else:
            finish = send_words(
                read_words() if slot.rows is None else read_words().select(slot.rows), spec, placement
            )
        bias: Array | None = None
        if stored_bias and ((vector := _vector(stored_bias, slot)).any() or spec.bias):
            bias = upload(vector, placement, spec.axes[0])
        return lambda: finish().replace(bias=bias)

    return loader


def _own_rows(tensor: Tensor, slot: Slot) -> Tensor:
    if slot.rows is None and not slot.transposed:
        return tensor
    matrix = tensor.read().T if slot.transposed else tensor.read()
    return Tensor.of(matrix if slot.rows is None else matrix[slot.rows])


def _vector(tensor: Tensor, slot: Slot) -> np.ndarray:
    return _own_rows(tensor, slot).read().astype(np.float32)
