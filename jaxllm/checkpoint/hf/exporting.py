"""From a model to safetensors that transformers reads: floats, int4 in AWQ's GEMM layout, FP8 or MXFP4."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxllm.checkpoint.formats.compressed_tensors import fp8_settings, fp8_tensors
from jaxllm.checkpoint.formats.mxfp4 import mxfp4_tensors
from jaxllm.checkpoint.formats.packed_ints import awq_words
from jaxllm.checkpoint.hf.slots import Slot, slots_by_path
from jaxllm.checkpoint.tensors import in_pieces, to_host, write_tensors
from jaxllm.families.family import FAMILIES
from jaxllm.hub.files import INDEX, WEIGHTS, write_json
from jaxllm.model.assembly import unpack_linear
from jaxllm.model.config import Settings
from jaxllm.model.linear import Linear
from jaxllm.model.placement import FLOAT_DTYPES
from jaxllm.model.specs import ArraySpec, weights
from jaxllm.model.transformer import Model
from jaxllm.progress import progress
from pallas_kernels.matmul import Codes, PackedWeight

Members = list[tuple[Slot, Any]]  # The weights that one module or tensor holds.


class Export:
    """Making one checks that the format can hold the model, and gives the `settings` for config.json."""

    def __init__(self, model: Model, blueprint: Model, settings: Settings) -> None:
        if jax.process_count() > 1:
            raise ValueError("format='hf' is written from one host; across hosts, use format='orbax'")
        self.model, parts, family = model, weights(model), FAMILIES[model.config.family]
        self.modules: dict[str, Members] = {}
        for path, slot in slots_by_path(blueprint).items():
            if slot.each_expert and not family.stacked:
                slot = Slot(slot.spec, slot.each_expert, slot.spec.shape[0], None, False, 0.0)
            self.modules.setdefault(slot.name, []).append((slot, part := parts[path]))
            if isinstance(part, Linear) and (obstacle := _obstacle(path, slot, part)):
                raise ValueError(f"format='hf' cannot hold {path}, which {obstacle}; use format='orbax'")
        for name, members in self.modules.items():
            if len({bool(getattr(part, "group_size", None)) for _, part in members}) > 1:
                raise ValueError(
                    f"format='hf' cannot hold {name}, which is partly quantised and partly floats; "
                    "use format='orbax'"
                )
        self.dtype = _storage_dtype(model, settings)
        self.settings = {key: value for key, value in settings.items() if key != "torch_dtype"}
        self.settings["dtype"] = self.dtype.name
        quantization = _quantization(list(itertools.chain(*self.modules.values())))
        self.settings |= {"quantization_config": quantization} if quantization else {}
        self.group_size = quantization.get("group_size", -1)

    def write_weights(self, folder: Path) -> None:
        files: dict[str, str] = {}
        total = 0
        for number, piece in enumerate(in_pieces(self._tensors()), 1):
            file = f"model-{number:05}.safetensors"
            write_tensors(folder / file, piece)
            files |= dict.fromkeys(piece, file)
            total += sum(tensor.nbytes for tensor in piece.values())
        if number == 1:
            (folder / file).rename(folder / WEIGHTS)
        else:
            write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": files})

    def _tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        for module in progress(self.modules, "Saving"):
            for name, tensor in self._module_tensors(self.modules[module]).items():
                numbered = enumerate(tensor) if "{}" in name else [(0, tensor)]  # Experts, one by one.
                yield from ((name.format(number), np.ascontiguousarray(each)) for number, each in numbered)

    def _module_tensors(self, members: Members) -> dict[str, Any]:
        slots, parts = zip(*members, strict=True)
        slot = slots[0]

        def fuse(*arrays: Array) -> np.ndarray:
            if slot.rows is None:
                return to_host(arrays[0])
            order, axis = (
                np.argsort(np.concatenate([each.rows for each in slots])),
                1 if slot.each_expert else 0,
            )
            return np.concatenate([to_host(array) for array in arrays], axis).take(order, axis)

        if isinstance(spec := slot.spec, ArraySpec):
            return {slot.name: fuse(*parts).astype(self.dtype) if spec.table else fuse(*parts) - slot.offset}
        tensors = {} if parts[0].bias is None else {slot.bias: fuse(*(part.bias for part in parts))}
        if not parts[0].group_size:
            weight = fuse(*(part.weight for part in parts)).astype(self.dtype)
            return tensors | {slot.weight: weight.swapaxes(-1, -2) if slot.transposed else weight}
        each = [unpack_linear(part, self.model.placement) for part in parts]
        codes = jax.tree.map(
            fuse, *(one if self.group_size == -1 else one.regroup(self.group_size) for one in each)
        )
        write = {"int": _awq_tensors, "fp8": fp8_tensors, "mxfp4": mxfp4_tensors}[codes.encoding]
        return tensors | write(codes, slot.module)


def _quantization(members: Members) -> Settings:
    """The quantization_config that describes these weights; empty for floats."""
    matrices = [(slot, part) for slot, part in members if len(slot.spec.shape) == 2]
    packed = [(slot, part) for slot, part in matrices if getattr(part, "group_size", None)]
    floats = [slot for slot, part in matrices if not getattr(part, "group_size", None)]
    if not packed:
        return {}
    unconverted = sorted({_listed_as(slot) for slot in floats if not getattr(slot.spec, "table", False)})
    if "mxfp4" in (names := sorted({part.weight.name for _, part in packed})):
        if any(slot.each_expert for slot in floats) or not all(slot.each_expert for slot, _ in packed):
            raise ValueError(
                "format='hf' has MXFP4 for all the experts and floats for the rest; use format='orbax'"
            )
        return {"quant_method": "mxfp4", "modules_to_not_convert": unconverted}
    if len(names) > 1:
        raise ValueError(f"format='hf' cannot hold both {' and '.join(names)}; use format='orbax'")
    if names == ["fp8"]:
        return fp8_settings(
            sorted({*unconverted, "lm_head"})
        )  # To transformers, even a tied head is so named.
    # AWQ has one group size, and it must divide every matrix's inputs. Smaller groups lose nothing.
    sizes = [(part.group_size, slot.spec.shape[1]) for slot, part in packed]
    return {
        "quant_method": "awq",
        "version": "gemm",
        "bits": 4,
        "group_size": -1 if all(size >= inputs for size, inputs in sizes) else math.gcd(*sum(sizes, ())),
        "zero_point": True,
        "modules_to_not_convert": unconverted or None,
    }


def _listed_as(slot: Slot) -> str:
    """A layer's experts are listed by what their names begin with."""
    return slot.module.partition(".{}")[0]


def _awq_tensors(codes: Codes, module: str) -> dict[str, np.ndarray]:
    scales, zeros = np.asarray(codes.scales, np.float32), np.asarray(codes.zeros, np.float32)
    if not (np.abs(scales) * np.maximum(zeros, 15 - zeros) <= np.finfo(np.float16).max).all():
        raise ValueError(f"the scales of {module} overflow the float16 of AWQ; use format='orbax'")
    return {
        f"{module}.qweight": np.asarray(awq_words(codes.values)).view(np.int32),
        f"{module}.qzeros": np.asarray(awq_words(codes.zeros)).view(np.int32),
        f"{module}.scales": scales.swapaxes(-1, -2).astype(np.float16),
    }


def _obstacle(path: str, slot: Slot, linear: Linear) -> str | None:
    if linear.lora:
        raise ValueError("format='hf' holds no adapters: merge_lora(model) first, or use format='peft'")
    obstacles = {}
    if isinstance(linear.weight, PackedWeight) and linear.weight.encoding == "mxfp4":
        obstacles = {
            "is in MXFP4, where transformers reads that only for gpt-oss": not slot.transposed,
            "has inputs that do not fill groups of 32": slot.spec.shape[1] % 32 != 0,
        }
    elif isinstance(linear.weight, PackedWeight):
        name, grouped = linear.weight.name, (linear.group_size or 0) < slot.spec.shape[1]
        obstacles = {
            "has 8 bits": name == "int8",
            "is in NVFP4": name == "nvfp4",
            "is in FP8 with several scales in a row": name == "fp8" and grouped,
            "is in act-order": linear.order is not None,
            "transformers reads only as floats": path == "head" or slot.transposed or bool(slot.each_expert),
            "has outputs that do not fill words of eight": name == "int4" and slot.outputs % 8 != 0,
        }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


def _storage_dtype(model: Model, settings: Settings) -> np.dtype:
    """The checkpoint's own dtype if that loses nothing: a CPU holds 16-bit weights in float32."""
    name = settings.get("dtype") or settings.get("torch_dtype")
    if name in FLOAT_DTYPES and model.placement.param_dtype == jnp.float32:
        floats = [getattr(each, "weight", each) for each in weights(model).values()]
        matrices = (to_host(each) for each in floats if isinstance(each, jax.Array) and each.ndim >= 2)
        if all((matrix.astype(jnp.dtype(name)) == matrix).all() for matrix in matrices):
            return jnp.dtype(name)
    return model.placement.param_dtype
