"""From Hugging Face tensors to a model. Every name and shape is checked before any weight is moved."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from jaxtyping import Array

from jaxllm.checkpoint import naming
from jaxllm.checkpoint.families import FAMILIES
from jaxllm.checkpoint.files import Tensor, Tensors
from jaxllm.checkpoint.formats import Format, read_format
from jaxllm.checkpoint.modules import Slot, slots_by_path
from jaxllm.checkpoint.transfer import Job, run_jobs, send_floats, send_words, upload
from jaxllm.model.assembly import assemble
from jaxllm.model.config import Config
from jaxllm.model.parameters import Linear, LinearSpec, Model, Norm, NormSpec, TableSpec
from jaxllm.model.placement import Placement
from jaxllm.quantization.rounding import ALREADY_QUANTIZED, Rounding


def import_model(
    config: Config, stored: Mapping[str, Tensor], placement: Placement, rounding: Rounding | None
) -> Model:
    config, jobs = plan_import(config, stored, placement, rounding)
    parts = run_jobs(jobs)
    return assemble(config, placement, lambda path, _: parts[path])


def plan_import(
    config: Config, stored: Mapping[str, Tensor], placement: Placement, rounding: Rounding | None
) -> tuple[Config, dict[str, Job]]:
    """Checks the tensors, and gives the job that reads each part."""
    format = read_format(config.origin)
    if format and rounding and any(name.endswith(f".{format.marker}") for name in stored):
        raise ValueError(ALREADY_QUANTIZED)
    named = {usual: stored[name] for usual, name in spellings(stored).items()}
    if config.tied_head:
        config = dataclasses.replace(config, tied_head=_share_head(config, named, format))
    tensors = Tensors(named)
    jobs: dict[str, Job] = {}
    for path, slot in slots_by_path(config, placement).items():
        if isinstance(slot.spec, NormSpec):
            jobs[path] = _norm(tensors, slot, FAMILIES[config.family].norm_offset, placement)
        elif isinstance(slot.spec, TableSpec):
            jobs[path] = _table(tensors, slot.module, slot.spec, placement)
        else:
            jobs[path] = _linear(tensors, slot, format, placement, None if path == "head" else rounding)
    if unused := sorted(tensors.untaken):
        raise ValueError(
            f"the checkpoint has {len(unused)} tensor(s) for which its {config.family} configuration "
            f"has no place: {', '.join(unused[:3])}{', ...' if unused[3:] else ''}"
        )
    return config, jobs


def spellings(names: Iterable[str]) -> dict[str, str]:
    """The stored name of each tensor that is used, by its usual name."""
    found: dict[str, str] = {}
    for name in names:
        if (
            not naming.UNUSED.search(name)
            and (first := found.setdefault(naming.usual_name(name), name)) != name
        ):
            raise ValueError(f"the checkpoint has both {first} and {name}, which name the same weight")
    return found


def _share_head(config: Config, named: dict[str, Tensor], format: Format | None) -> bool:
    """Whether a head that is said to be tied really is. If so, only the embedding is left in `named`."""
    names = FAMILIES[config.family].names
    embedding, head = f"{names['embedding']}.weight", f"{names['head']}.weight"
    if format and f"{names['head']}.{format.marker}" in named:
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


def _norm(tensors: Tensors, slot: Slot, offset: float, placement: Placement) -> Job:
    assert isinstance(slot.spec, NormSpec)
    scale = tensors.take(f"{slot.module}.weight", slot.outputs)
    bias = tensors.take(f"{slot.module}.bias", slot.outputs) if slot.spec.bias else None

    def job() -> Callable[[], Norm]:
        norm = Norm(
            upload(_vector(scale, slot) + offset, placement),
            upload(_vector(bias, slot), placement) if bias else None,
        )
        return lambda: norm

    return job


def _table(tensors: Tensors, module: str, spec: TableSpec, placement: Placement) -> Job:
    table = tensors.take(f"{module}.weight", *spec.shape)
    return lambda: send_floats(table, spec, placement)


def _linear(
    tensors: Tensors, slot: Slot, format: Format | None, placement: Placement, rounding: Rounding | None
) -> Job:
    spec, module = slot.spec, slot.module
    assert isinstance(spec, LinearSpec)
    shape = (slot.outputs, spec.shape[1])
    if format and f"{module}.{format.marker}" in tensors:
        read_words = format.open(tensors, module, *shape)
        # AutoGPTQ gave every projection a bias, of zeros where the model has none.
        biased = spec.bias or f"{module}.bias" in tensors
    else:
        read_words, biased = None, spec.bias
        weight = tensors.take(f"{module}.weight", *(shape[::-1] if slot.transposed else shape))
    stored_bias = tensors.take(f"{module}.bias", slot.outputs) if biased else None

    def job() -> Callable[[], Linear]:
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

    return job


def _own_rows(tensor: Tensor, slot: Slot) -> Tensor:
    if slot.rows is None and not slot.transposed:
        return tensor
    matrix = tensor.read().T if slot.transposed else tensor.read()
    return Tensor.of(matrix if slot.rows is None else matrix[slot.rows])


def _vector(tensor: Tensor, slot: Slot) -> np.ndarray:
    return _own_rows(tensor, slot).read().astype(np.float32)
