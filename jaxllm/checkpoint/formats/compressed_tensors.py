"""compressed-tensors' packed integers, FP8 and FP4, alone or mixed by module."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxllm.checkpoint.formats.common import (
    bits_of,
    group_index,
    group_size_of,
    input_order,
    narrowest,
    require,
)
from jaxllm.checkpoint.formats.packed_ints import PackedInts, split_rows
from jaxllm.checkpoint.formats.scaled_floats import Block, open_fp4, open_fp8, read_block
from jaxllm.checkpoint.tensors import E4M3, Tensor, Tensors
from jaxllm.model.config import Settings
from jaxllm.quantization.rounding import FP8, MXFP4, NVFP4, PER_CHANNEL, Rounding
from pallas_kernels.matmul import Codes
from pallas_kernels.padding import cdiv

NAME = "compressed-tensors"
INTEGERS = "pack-quantized"
FLOATS = {
    "float-quantized": FP8,
    "naive-quantized": FP8,
    "mxfp8-quantized": FP8,
    "nvfp4-pack-quantized": NVFP4,
    "mxfp4-pack-quantized": MXFP4,
}


class CompressedTensors:
    markers: tuple[str, ...] = ".weight_packed", ".weight_scale"

    def __init__(self, q: Settings) -> None:
        require(NAME, "transform_config", q.get("transform_config") or None, None)
        # "dense" only records how many weights happen to be zero.
        sparsity = (q.get("sparsity_config") or {}).get("format", "dense")
        require(NAME, "sparsity_config.format", sparsity, "dense")
        self.schemes: list[Settings] = []  # Of integers.
        self.blocks: list[Block] = []  # Of FP8.
        roundings = []
        for label, group in (q.get("config_groups") or {}).items():
            if not isinstance(group, dict):
                raise ValueError(f"{NAME} with the preset {label} in place of its settings is not supported")
            require(NAME, "output_activations", group.get("output_activations"), None)
            if inputs := group.get("input_activations"):
                require(NAME, "input_activations.type", inputs.get("type", "int"), "float")
            if weights := group.get("weights"):
                roundings.append(self._add(weights, group.get("format") or q.get("format")))
        self.usual = narrowest(roundings)

    def _add(self, weights: Settings, format: Any) -> Rounding:
        require(NAME, "format", format, INTEGERS, *FLOATS)
        bits, size = weights.get("num_bits", 8), weights.get("group_size") or PER_CHANNEL
        require(
            f"{NAME}' {format}", "type", weights.get("type", "int"), "int" if format == INTEGERS else "float"
        )
        if format == INTEGERS:
            require(NAME, "num_bits", bits, 4, 8)
            require(NAME, "strategy", weights.get("strategy") or "group", "group", "channel")
            self.schemes.append(weights)
            return Rounding(bits, size)
        require(f"{NAME}' {format}", "num_bits", bits, FLOATS[format].bits)
        require(f"{NAME}' {format}", "symmetric", weights.get("symmetric", True), True)
        if bits == 4:
            return FLOATS[format]
        self.blocks.append(
            read_block(f"{NAME}' block_structure", weights.get("block_structure") or (1, size))
        )
        return Rounding(8, self.blocks[-1][1], "fp8")

    def open(self, tensors: Tensors, module: str, shape: tuple[int, ...]) -> Callable[[], PackedInts]:
        if f"{module}.weight_packed" not in tensors and f"{module}.weight" in tensors:
            return open_fp8(tensors, module, shape, ".weight_scale", self.blocks)
        if tensors.take_any(f"{module}.weight_packed").dtype == np.uint8:
            return open_fp4(tensors, module, shape, ".weight_packed", ".weight_global_scale", divides=True)
        return self._open_integers(tensors, module, shape)

    def _open_integers(
        self, tensors: Tensors, module: str, shape: tuple[int, ...]
    ) -> Callable[[], PackedInts]:
        outputs, inputs = shape
        words = tensors.take_words(f"{module}.weight_packed", outputs, None)
        bits = bits_of(f"{module}.weight_packed", words.shape[1], inputs)
        if f"{module}.weight_shape" in tensors:
            tensors.take(f"{module}.weight_shape", 2, integer=True)
        scales = tensors.take(f"{module}.weight_scale", outputs, None)
        groups, schemes = scales.shape[1], [s for s in self.schemes if s.get("num_bits", 8) == bits]
        size = group_size_of(f"{module}.weight_scale", groups, inputs, (s.get("group_size") for s in schemes))
        act_order = all(s.get("actorder") in ("group", "dynamic", True) for s in schemes)
        index = group_index(tensors, f"{module}.weight_g_idx", inputs, act_order)
        name, offset = f"{module}.weight_zero_point", 2 ** (bits - 1)
        if name not in tensors and any(s.get("symmetric", True) for s in schemes):
            zeros = Tensor.of(np.zeros((outputs, groups), np.int8))
        elif name in tensors and tensors.by_name[name].dtype == np.int8:  # Early versions did not pack them.
            zeros = tensors.take(name, outputs, groups, integer=True)
        else:
            zeros = tensors.take_words(name, cdiv(outputs * bits, 32), groups)

        def read() -> PackedInts:
            stored = zeros.read()
            points = (
                stored.astype(np.int32) + offset
                if stored.dtype == np.int8
                else split_rows(stored.T, bits).T[:outputs]
            )
            return PackedInts(
                words.read(),
                scales.read(),
                points.astype(np.uint8),
                "rows",
                bits,
                size,
                input_order(module, index, size),
            )

        return read


def fp8_settings(floats: Sequence[str]) -> Settings:
    """For FP8 with a scale for each output, in all but these modules. Activations are left as they are."""
    weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True, "dynamic": False}
    return {
        "quant_method": NAME,
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {"targets": ["Linear"], "format": "float-quantized", "weights": weights}
        },
        "ignore": list(floats),
    }


def fp8_tensors(codes: Codes, module: str) -> dict[str, np.ndarray]:
    return {
        f"{module}.weight": np.asarray(codes.values).view(E4M3),
        f"{module}.weight_scale": np.asarray(codes.scales),
    }
