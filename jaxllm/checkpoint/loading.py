"""`load` and `init`: the two ways to get a model."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Key

from jaxllm.checkpoint.configuration import ConfigSource, read_config, read_settings, to_config
from jaxllm.checkpoint.families import FAMILIES
from jaxllm.checkpoint.files import open_tensors
from jaxllm.checkpoint.formats import read_format
from jaxllm.checkpoint.hub import locate
from jaxllm.checkpoint.transfer import Job, run_jobs, send_floats, send_words, upload
from jaxllm.model.assembly import assemble
from jaxllm.model.parameters import Model, Norm, NormSpec, Spec, TableSpec
from jaxllm.model.placement import place
from jaxllm.model.random_weights import random_model
from jaxllm.quantization.rounding import choose_rounding


def init(
    config: ConfigSource,
    key: Key[Array, ""],
    *,
    mesh: Mesh | str | None = None,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    kernels: str = "auto",
) -> Model:
    """Random weights. `config` is a shape's name, such as "qwen3-8b", a config.json, or its contents."""
    config = read_config(config)
    return random_model(
        config, place(config, mesh, dtype, kernels), key, choose_rounding(quantize, group_size)
    )


def load(
    source: str | os.PathLike,
    *,
    mesh: Mesh | str | None = None,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    revision: str | None = None,
    kernels: str = "auto",
) -> Model:
    """The model of a hub id or a folder. `quantize` rounds a float checkpoint's projections as they arrive."""
    rounding = choose_rounding(quantize, group_size)
    folder = locate(source, revision)
    settings = read_settings(folder)
    config, format = to_config(settings), read_format(settings.get("quantization_config"))
    placement, family, tensors = (
        place(config, mesh, dtype, kernels),
        FAMILIES[config.family],
        open_tensors(folder),
    )
    jobs: dict[str, Job] = {}

    def plan(path: str, spec: Spec) -> None:
        module = family.module(path)
        if isinstance(spec, NormSpec):
            scale = tensors.take(f"{module}.weight", spec.size)
            jobs[path] = lambda: lambda: Norm(upload(scale.read().astype(np.float32), placement, None))
            return
        if isinstance(spec, TableSpec):
            table = tensors.take(f"{module}.weight", *spec.shape)
            jobs[path] = lambda: send_floats(table, spec, placement)
            return
        bias = tensors.take(f"{module}.bias", spec.shape[0]) if spec.bias else None
        words = (
            format.open(tensors, module, *spec.shape)
            if format and f"{module}.{format.marker}" in tensors
            else None
        )
        weight: Any = None if words else tensors.take(f"{module}.weight", *spec.shape)

        def job() -> Callable:
            finish = (
                send_words(words(), spec, placement)
                if words
                else send_floats(weight, spec, placement, None if path == "head" else rounding)
            )
            vector = bias and upload(bias.read().astype(np.float32), placement, spec.axes[0])
            return lambda: finish().replace(bias=vector)

        jobs[path] = job

    assemble(config, placement, plan)
    parts = run_jobs(jobs)
    return assemble(config, placement, lambda path, _: parts[path])
