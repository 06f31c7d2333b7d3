"""`load` and `init`, the two ways to get a model, and `load_adapter`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Key

from jaxllm.checkpoint.configuration import ConfigSource, read_blueprint, read_config
from jaxllm.checkpoint.footprint import check_fits, stored_roundings
from jaxllm.checkpoint.formats.mxfp4 import declares_mxfp4
from jaxllm.checkpoint.hf.importing import import_model
from jaxllm.checkpoint.orbax.weights import read_model
from jaxllm.checkpoint.peft import PeftAdapter, read_adapter
from jaxllm.checkpoint.replacing import reading
from jaxllm.checkpoint.tensors import Tensor, open_tensors
from jaxllm.errors import InputError
from jaxllm.families.settings import family_blueprint
from jaxllm.hub.companions import remember_companions
from jaxllm.hub.download import fetch_adapter, fetch_weights
from jaxllm.hub.sources import Source, find_adapter, find_sources, with_companions_of
from jaxllm.hub.weight_files import is_native
from jaxllm.inputs import check_key
from jaxllm.model.assembly import placed
from jaxllm.model.devices import device_memory
from jaxllm.model.placement import place
from jaxllm.model.random_weights import random_model
from jaxllm.model.sharding import no_context_mesh
from jaxllm.model.transformer import Model, check_whole
from jaxllm.quantization.finite import check_finite
from jaxllm.quantization.rounding import MXFP4_EXPERTS, Rounding, choose_rounding


@no_context_mesh()
def init(
    config: ConfigSource,
    key: Key[Array, ""],
    *,
    mesh: Mesh | str | None = None,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    kernels: str = "auto",
) -> Model:
    """Random weights. `config` is a shape's name, such as "qwen3-8b", a config.json, or its contents."""
    check_key(key)
    config = remember_companions(read_config(config))
    blueprint = place(read_blueprint(config), mesh, dtype, kernels, param_dtype)
    rounding = choose_rounding(quantize, group_size)
    stored = (MXFP4_EXPERTS,) if declares_mxfp4(config.origin) else ()
    if not isinstance(jax.random.key_data(key) + 0, jax.core.Tracer):  # A trace takes no memory.
        check_fits(blueprint, stored, rounding, device_memory(blueprint.mesh))
    return placed(random_model(_automatic(blueprint), key, *stored, rounding), blueprint.placement)


@no_context_mesh()
def load(
    source: str | os.PathLike | Mapping[str, Any],
    *,
    config: ConfigSource | None = None,
    mesh: Mesh | str | None = None,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    revision: str | None = None,
    adapter: str | os.PathLike | None = None,
    kernels: str = "auto",
) -> Model:
    """The model of a hub id or a folder, or of Hugging Face tensor names mapped to arrays, with `config`.

    `quantize` rounds a float checkpoint's projections as they arrive, so the float model is never held.
    `adapter` is the hub id or folder of a LoRA adapter in PEFT's files. Its tokenizer, chat template and
    generation defaults, if it has any, replace the model's.
    """
    rounding = choose_rounding(quantize, group_size)
    if isinstance(source, Mapping) != (config is not None):
        raise ValueError("config= goes with a mapping of tensors, and only with that")
    with reading(source), reading(adapter):
        base: Any = None
        if not isinstance(source, Mapping):
            base, lora = find_sources(source, revision, adapter)
        elif revision is None:
            lora = find_adapter(adapter)
        else:
            raise InputError(
                f"revision={revision!r} applies to a hub id, not to a mapping of tensors", "revision"
            )
        config = with_companions_of(lora, read_config(base.folder if config is None else config))
        config = remember_companions(config)
        parts = read_blueprint(config) if base else family_blueprint(config)
        target = place(parts, mesh, dtype, kernels, param_dtype)
        blueprint = _automatic(target)
        # These come before the weights, which can take minutes.
        tuned = _read_adapter(lora, blueprint) if lora else None
        if isinstance(source, Mapping):
            model = import_model(blueprint, _from_arrays(source), rounding)
        else:
            check_fits(
                blueprint, stored_roundings(config, blueprint), rounding, device_memory(blueprint.mesh)
            )
            model = _from_files(fetch_weights(base.name, base.folder), blueprint, rounding)
    if rounding:
        check_finite(model)
    model = placed(model, target.placement)
    return tuned.onto(model) if tuned else model


@no_context_mesh()
def load_adapter(model: Model, source: str | os.PathLike) -> Model:
    """The model with the LoRA adapter of a PEFT folder or hub id, as `load`'s `adapter=` gives it.

    The base weights that it does not change are shared, and `model` stays as it is.
    """
    check_whole(model)
    with reading(source):
        adapter = Source.of_adapter(source)
        config = with_companions_of(adapter, model.config)
        tuned = _read_adapter(adapter, _automatic(model.replace(config=config)))
    return tuned.onto(model.replace(config=config))


def _read_adapter(adapter: Source, model: Model) -> PeftAdapter:
    return read_adapter(fetch_adapter(adapter.name, adapter.folder), model)


def _automatic(blueprint: Model) -> Model:
    return blueprint.replace(placement=blueprint.placement.automatic)


def _from_files(folder: Path, blueprint: Model, rounding: Rounding | None) -> Model:
    if is_native(folder):
        return read_model(folder, blueprint, rounding)
    return import_model(blueprint, open_tensors(folder), rounding)


def _from_arrays(arrays: Mapping[str, Any]) -> dict[str, Tensor]:
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray | jax.Array):
            raise ValueError(f"{name} must be a NumPy or JAX array, not {type(array).__name__}")
    return {name: Tensor.of(array) for name, array in arrays.items()}
