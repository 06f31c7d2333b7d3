"""`load` and `init`: the two ways to get a model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Key

from jaxllm.checkpoint import native
from jaxllm.checkpoint.companions import remember_companions
from jaxllm.checkpoint.configuration import ConfigSource, read_config
from jaxllm.checkpoint.files import Tensor
from jaxllm.checkpoint.footprint import check_fits, stored_rounding
from jaxllm.checkpoint.formats import read_format
from jaxllm.checkpoint.hub import fetch_adapter, fetch_weights
from jaxllm.checkpoint.importing import import_model
from jaxllm.checkpoint.peft import read_adapters
from jaxllm.checkpoint.replacing import reading
from jaxllm.checkpoint.sources import find_adapter, find_sources, with_companions_of
from jaxllm.checkpoint.weight_files import is_native, open_tensors
from jaxllm.inputs import check_key
from jaxllm.lora import with_adapters
from jaxllm.model.assembly import retyped
from jaxllm.model.config import Config
from jaxllm.model.devices import device_memory
from jaxllm.model.parameters import Model
from jaxllm.model.placement import Placement, no_context_mesh, place
from jaxllm.model.random_weights import random_model
from jaxllm.quantization.finite import check_finite
from jaxllm.quantization.rounding import Rounding, choose_rounding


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
    placement = place(config, mesh, dtype, kernels, param_dtype)
    rounding = choose_rounding(quantize, group_size)
    if not isinstance(jax.random.key_data(key) + 0, jax.core.Tracer):  # A trace takes no memory.
        check_fits(config, placement, None, rounding, device_memory(placement.mesh))
    return retyped(random_model(config, placement.automatic, key, rounding), placement)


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
            raise ValueError(f"revision={revision!r} applies to a hub id, not to a mapping of tensors")
        config = with_companions_of(lora, read_config(base.folder if config is None else config))
        config = remember_companions(config)
        placement = place(config, mesh, dtype, kernels, param_dtype)
        # Before the weights, which can take minutes.
        loras = (
            read_adapters(fetch_adapter(lora.name, lora.folder), config, placement.automatic) if lora else {}
        )
        if isinstance(source, Mapping):
            model = import_model(config, _from_arrays(source), placement.automatic, rounding)
        else:
            check_fits(config, placement, stored_rounding(config), rounding, device_memory(placement.mesh))
            model = _from_files(fetch_weights(base.name, base.folder), config, placement.automatic, rounding)
    if rounding:
        check_finite(model)
    return retyped(with_adapters(model, loras) if loras else model, placement)


def _from_files(folder: Path, config: Config, placement: Placement, rounding: Rounding | None) -> Model:
    if is_native(folder):
        return native.read_model(folder, config, placement, rounding)
    read_format(config.origin)  # Says more about a format that is refused than its tensors do.
    return import_model(config, open_tensors(folder), placement, rounding)


def _from_arrays(arrays: Mapping[str, Any]) -> dict[str, Tensor]:
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray | jax.Array):
            raise ValueError(f"{name} must be a NumPy or JAX array, not {type(array).__name__}")
    return {name: Tensor.of(array) for name, array in arrays.items()}
