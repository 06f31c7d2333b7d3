"""`info`: the kernels that this machine gets, and the memory that a model would take on it."""

import dataclasses
import os
from typing import Any, get_args

from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxllm.cache.pages import page_bytes, state_bytes
from jaxllm.checkpoint.configuration import ConfigSource, named_shapes, read_blueprint, read_config
from jaxllm.checkpoint.footprint import (
    check_fits,
    count_parameters,
    read_bytes,
    stored_roundings,
    weight_bytes,
)
from jaxllm.checkpoint.peft import read_settings
from jaxllm.checks import check_names
from jaxllm.engine.limits import MAX_DRAFTS, EngineOptions, Limits, Speculate
from jaxllm.errors import InputError
from jaxllm.hub.download import is_hub_id
from jaxllm.hub.files import local_path
from jaxllm.hub.sources import find_adapter, find_sources
from jaxllm.model.config import Config
from jaxllm.model.devices import device_memory
from jaxllm.model.placement import place
from jaxllm.quantization.rounding import ALREADY_QUANTIZED, choose_rounding, leaves_floats
from pallas_kernels.backend import Backend, unmet_need


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Info:
    """Bytes are those of one device, with a draft model's if there is one."""

    device: str
    mesh: dict[str, int]
    dtype: str
    kernels: Backend
    unmet_needs: dict[Backend, str]  # Why the other kernels cannot run.
    free_bytes: int | None  # None on CPU.
    parameters: int  # Of the whole model, without a draft model's.
    active_parameters: int  # Without the experts that a token does not choose.
    model_bytes: int
    read_bytes: int  # Of the model's own weights, in a step of one token.
    replicated: list[str]  # What does not divide over its mesh axis, and so is whole on each device.
    token_bytes: int  # Of the KV cache, while the token is within every window.
    state_bytes: int  # Of a sequence's states in the recurrent layers.
    cache_bytes: int  # Pages and states together.
    limits: Limits | None  # What an LLM would choose, or None if `problem` stops it.
    problem: str | None

    def __repr__(self) -> str:
        free = "" if self.free_bytes is None else f", {self.free_bytes / 1e9:.2f} GB free"
        whole = f"; not split: {', '.join(self.replicated)}" if self.replicated else ""
        sparse = self.active_parameters < self.parameters
        active = f", {self.active_parameters / 1e9:.2f} B of them active" if sparse else ""
        lines = [
            ("device", f"{self.device}{free}"),
            ("mesh", ", ".join(f"{name}={size}" for name, size in self.mesh.items())),
            ("kernels", f"{self.kernels}, in {self.dtype}"),
            *(("", f"{backend} needs {need}") for backend, need in self.unmet_needs.items()),
            ("model", f"{self.model_bytes / 1e9:.2f} GB a device{whole}"),
            ("", f"{self.parameters / 1e9:.2f} B parameters{active}"),
            ("", f"{self.read_bytes / 1e9:.2f} GB a device read in a step of one token"),
            ("cache", f"{self.token_bytes / 1e3:,.1f} kB a token on each device"),
        ]
        if self.state_bytes:
            lines.append(("", f"{self.state_bytes / 1e6:,.1f} MB a sequence for its recurrent states"))
        if limits := self.limits:
            states = limits.state_slots * self.state_bytes
            held = f"{(self.cache_bytes - states) / 1e9:.2f} GB a device for {limits.cache_tokens:,} tokens"
            held += f" and {states / 1e9:.2f} GB for {limits.state_slots} states" if states else ""
            lines.append(("engine", f"{held}; max_len {limits.max_len:,}, max_batch {limits.max_batch}"))
            lines += [
                (
                    "",
                    f"{count / limits.tables:.0%} of the layers keep only the last {window:,} tokens",
                )
                for window, count in limits.groups
                if window
            ]
        if self.problem:
            lines.append(("problem", self.problem))
        return "\n".join(f"{name:9}{text}" for name, text in lines)


def info(
    source: ConfigSource,
    *,
    mesh: Mesh | str | None = None,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    revision: str | None = None,
    adapter: str | os.PathLike | None = None,
    kernels: str = "auto",
    speculate: ConfigSource | None = None,
    **engine_options: Any,
) -> Info:
    """What `LLM(source, ...)` would run on and take. `source` may also be anything that `init` takes.

    No weights are downloaded or read, so an adapter's settings are checked but its size is not counted.
    """
    check_names("engine option", engine_options, [field.name for field in dataclasses.fields(EngineOptions)])
    options, rounding = EngineOptions(**engine_options), choose_rounding(quantize, group_size)
    config = _configuration(source, revision, adapter)
    model = place(read_blueprint(config), mesh, dtype, kernels, param_dtype)
    stored = stored_roundings(config, model)
    if rounding and not leaves_floats(stored):
        raise ValueError(ALREADY_QUANTIZED)
    model = model.replace(placement=dataclasses.replace(model.placement, fsdp=1))  # An engine gathers them.
    placement, memory = model.placement, device_memory(model.mesh)
    options.check_against(model)
    size = weight_bytes(model, *stored, rounding)
    parameters, active_parameters = count_parameters(model)
    token_bytes = page_bytes(model, options.page_size, options.kv_dtype) // options.page_size
    drafts = 0 if speculate is None else MAX_DRAFTS
    slot_bytes = state_bytes(model, drafts)
    drafter: Speculate = "ngram" if speculate == "ngram" else None
    if speculate is not None and drafter is None:
        draft = _configuration(speculate, None, None)
        drafter = place(read_blueprint(draft), placement.mesh, placement.dtype, placement.kernels)
        size += weight_bytes(drafter, *stored_roundings(draft, drafter))
        token_bytes += page_bytes(drafter, options.page_size, options.kv_dtype) // options.page_size
        slot_bytes += state_bytes(drafter, drafts)
    limits = problem = None
    try:
        check_fits(model, stored, rounding, memory)
        limits = Limits.choose(model, options, memory and (memory[0], memory[1] - size), drafter)
    except ValueError as error:
        problem = str(error)
    device = placement.mesh.devices.flat[0]
    needs = {backend: unmet_need(backend, device, placement.dtype) for backend in get_args(Backend)}
    return Info(
        device=device.device_kind,
        mesh=dict(placement.mesh.shape),
        dtype=placement.dtype.name,
        kernels=placement.kernels,
        unmet_needs={backend: need for backend, need in needs.items() if need},
        free_bytes=memory[1] if memory else None,
        parameters=parameters,
        active_parameters=active_parameters,
        model_bytes=size,
        read_bytes=read_bytes(model, *stored, rounding),
        replicated=placement.replicated_axes,
        token_bytes=token_bytes,
        state_bytes=slot_bytes,
        cache_bytes=limits.cache_tokens * token_bytes + limits.state_slots * slot_bytes if limits else 0,
        limits=limits,
        problem=problem,
    )


def _configuration(source: ConfigSource, revision: str | None, adapter: str | os.PathLike | None) -> Config:
    if isinstance(source, str | os.PathLike) and (
        local_path(source).is_dir() or (source not in named_shapes() and is_hub_id(source))
    ):
        base, lora = find_sources(source, revision, adapter)
        source = base.folder
    elif revision is None:
        lora = find_adapter(adapter)
    else:
        raise InputError(f"revision={revision!r} applies only to a hub id", "revision")
    config = read_config(source)
    if lora:
        read_settings(lora.folder)
    return config
