"""From a model to safetensors that transformers reads: floats, or int4 in AWQ's GEMM layout."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxllm.checkpoint.formats.packed_ints import awq_words
from jaxllm.checkpoint.hf.slots import Slot, slots_by_path
from jaxllm.checkpoint.tensors import in_pieces, to_host, write_tensors
from jaxllm.hub.files import INDEX, WEIGHTS, write_json
from jaxllm.model.assembly import unpack_linear
from jaxllm.model.config import Settings
from jaxllm.model.linear import Linear, LinearSpec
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
        self.model, parts = model, weights(model)
        self.modules: dict[str, Members] = {}
        sizes, floats = [], []
        for path, slot in slots_by_path(blueprint).items():
            spec, part = slot.spec, parts[path]
            self.modules.setdefault(slot.name, []).append((slot, part))
            if not isinstance(spec, LinearSpec):
                continue
            if obstacle := _obstacle(path, slot, part):
                raise ValueError(f"format='hf' cannot hold {path}, which {obstacle}; use format='orbax'")
            if part.group_size:
                sizes.append((part.group_size, spec.shape[1]))
            else:
                floats.append(slot.name)
        self.dtype = _storage_dtype(model, settings)
        self.settings = {key: value for key, value in settings.items() if key != "torch_dtype"}
        self.settings["dtype"] = self.dtype.name
        # AWQ has one group size, and it must divide every matrix's inputs. Smaller groups lose nothing.
        self.group_size = None if all(size >= inputs for size, inputs in sizes) else math.gcd(*sum(sizes, ()))
        if sizes:
            self.settings["quantization_config"] = {
                "quant_method": "awq",
                "version": "gemm",
                "bits": 4,
                "group_size": self.group_size or -1,
                "zero_point": True,
                "modules_to_not_convert": sorted(set(floats)) or None,
            }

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
            for suffix, tensor in self._module_tensors(self.modules[module]).items():
                yield module + suffix, np.ascontiguousarray(tensor)

    def _module_tensors(self, members: Members) -> dict[str, Any]:
        slots, parts = zip(*members, strict=True)

        def fuse(*arrays: Array) -> np.ndarray:
            if slots[0].rows is None:
                return to_host(arrays[0])
            order = np.argsort(np.concatenate([slot.rows for slot in slots]))
            return np.concatenate([to_host(array) for array in arrays])[order]

        if isinstance(spec := slots[0].spec, ArraySpec):
            return {"": fuse(*parts).astype(self.dtype) if spec.table else fuse(*parts) - slots[0].offset}
        tensors = {} if parts[0].bias is None else {".bias": fuse(*(part.bias for part in parts))}
        if not parts[0].group_size:
            weight = fuse(*(part.weight for part in parts)).astype(self.dtype)
            return tensors | {".weight": weight.T if slots[0].transposed else weight}
        each = [unpack_linear(part, self.model.placement) for part in parts]
        codes = jax.tree.map(fuse, *(one.regroup(self.group_size or one.group_size) for one in each))
        return tensors | _awq_tensors(codes, slots[0].name)


def _awq_tensors(codes: Codes, module: str) -> dict[str, np.ndarray]:
    scales, zeros = np.asarray(codes.scales, np.float32), np.asarray(codes.zeros, np.float32)
    if not (np.abs(scales) * np.maximum(zeros, 15 - zeros) <= np.finfo(np.float16).max).all():
        raise ValueError(f"the scales of {module} overflow the float16 of AWQ; use format='orbax'")
    return {
        ".qweight": np.asarray(awq_words(codes.values)).view(np.int32),
        ".qzeros": np.asarray(awq_words(codes.zeros)).view(np.int32),
        ".scales": scales.T.astype(np.float16),
    }


def _obstacle(path: str, slot: Slot, linear: Linear) -> str | None:
    if linear.lora:
        raise ValueError("format='hf' holds no adapters: merge_lora(model) first, or use format='peft'")
    obstacles = {}
    if isinstance(linear.weight, PackedWeight):
        obstacles = {
            "has 8 bits": linear.weight.bits != 4,
            "is in act-order": linear.order is not None,
            "transformers reads only as floats": path == "head" or slot.transposed,
            "has outputs that do not fill words of eight": slot.outputs % 8 != 0,
        }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


def _storage_dtype(model: Model, settings: Settings) -> np.dtype:
    """The checkpoint's own dtype if that loses nothing: a CPU holds 16-bit weights in float32."""
    name = settings.get("dtype") or settings.get("torch_dtype")
    if name in FLOAT_DTYPES and model.placement.param_dtype == jnp.float32:
        floats = [getattr(each, "weight", each) for each in weights(model).values()]
        matrices = (to_host(each) for each in floats if isinstance(each, jax.Array) and each.ndim == 2)
        if all((matrix.astype(jnp.dtype(name)) == matrix).all() for matrix in matrices):
            return jnp.dtype(name)
    return model.placement.param_dtype
