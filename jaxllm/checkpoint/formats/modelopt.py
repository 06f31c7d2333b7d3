"""NVIDIA ModelOpt's FP8 and NVFP4, alone or mixed by module."""

from collections.abc import Callable

import numpy as np

from jaxllm.checkpoint.formats.common import narrowest, require
from jaxllm.checkpoint.formats.packed_ints import PackedInts
from jaxllm.checkpoint.formats.scaled_floats import open_fp4, open_fp8
from jaxllm.checkpoint.tensors import Tensors
from jaxllm.model.config import Settings
from jaxllm.quantization.rounding import FP8, NVFP4, Rounding

BLOCK = 128
ALGORITHMS = {
    "FP8": FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    "FP8_PB_WO": Rounding(8, BLOCK, "fp8"),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}


class ModelOpt:
    markers: tuple[str, ...] = (".weight_scale",)

    def __init__(self, q: Settings) -> None:
        q = q | (q.get("quantization") or {})  # hf_quant_config.json nests its settings.
        mixed = q.get("quant_algo") == "MIXED_PRECISION"
        if mixed and not q.get("quantized_layers"):
            raise ValueError("ModelOpt's MIXED_PRECISION needs quantized_layers, which the settings lack")
        modules = [
            each for each in (q["quantized_layers"].values() if mixed else [q]) if each.get("quant_algo")
        ]
        for module in modules:
            require("ModelOpt", "quant_algo", module["quant_algo"], *ALGORITHMS)
        self.usual = narrowest(ALGORITHMS[module["quant_algo"]] for module in modules)
        self.blocks = [(size, size) for size in {module.get("group_size") or BLOCK for module in modules}]

    def open(self, tensors: Tensors, module: str, shape: tuple[int, ...]) -> Callable[[], PackedInts]:
        if tensors.take_any(f"{module}.weight").dtype == np.uint8:
            return open_fp4(tensors, module, shape, ".weight", ".weight_scale_2", divides=False)
        return open_fp8(tensors, module, shape, ".weight_scale", self.blocks)
